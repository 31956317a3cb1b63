//! CM ports, shared out among the nodes on one address.
//!
//! A claim is two names: one for the port, which gives `EADDRINUSE`, and one that adds the slot, by
//! which a connection request finds the listener.

use std::io;
use std::net::SocketAddr;

use super::os::{Name, Prober};
use super::slot::SLOTS;

/// A CM port: the UDP base port of its address, and its port space and number as in a service id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CmPort {
    pub base: SocketAddr,
    pub service: u32,
}

impl CmPort {
    fn name(self) -> String {
        // SAFETY: `getuid` has no precondition.
        let user = unsafe { libc::getuid() };
        let Self { base, service } = self;
        format!("softverbs1/cm/{user}/{}/{}/{service:08x}", base.ip(), base.port())
    }

    /// Claims it for the node in `slot`. Fails with `EADDRINUSE` if another has it.
    pub fn claim(self, slot: u8) -> io::Result<[Name; 2]> {
        let name = self.name();
        let exclusive = Name::claim(&name)?;
        // In this order they drop with the port's own name last.
        Ok([Name::claim(&format!("{name}/{slot}"))?, exclusive])
    }

    /// The slot of the node that has claimed this port.
    pub fn holder(self) -> Option<u8> {
        let (prober, name) = (Prober::new().ok()?, self.name());
        let slots = if prober.is_held(&name) { SLOTS as u8 } else { 0 };
        (0..slots).find(|slot| prober.is_held(&format!("{name}/{slot}")))
    }
}

//! CM ports, shared out among the nodes on one address.
//!
//! A claim is two names: one for the port, which gives `EADDRINUSE`, and one that adds the process index, by
//! which a connection request finds the listener.

use std::io;
use std::net::SocketAddr;

use super::system::{Name, NameLookup};
use crate::engine::numbering::MAX_PROCESSES;

/// A CM port: the UDP base port of its address, and its port space and number as in a service id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CmPort {
    pub base: SocketAddr,
    pub service: u32,
}

impl CmPort {
    fn name(self) -> String {
        let user = rustix::process::getuid().as_raw();
        let Self { base, service } = self;
        format!("softverbs1/cm/{user}/{}/{}/{service:08x}", base.ip(), base.port())
    }

    /// Claims it for the node in `process`. Fails with `EADDRINUSE` if another has it.
    pub fn claim(self, process: u8) -> io::Result<[Name; 2]> {
        let name = self.name();
        let exclusive = Name::claim(&name)?;
        // In this order they drop with the port's own name last.
        Ok([Name::claim(&format!("{name}/{process}"))?, exclusive])
    }

    /// The process of the node that has claimed this port.
    pub fn holder(self) -> Option<u8> {
        let (names, name) = (NameLookup::new().ok()?, self.name());
        let processes = if names.is_held(&name) { MAX_PROCESSES } else { 0 };
        (0..processes).find(|process| names.is_held(&format!("{name}/{process}")))
    }
}

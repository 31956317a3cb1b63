//! The CM ports that the nodes on one address share.
//!
//! A claim holds two names. One stands for the port, and makes a second claim fail with
//! `EADDRINUSE`. The other adds the process index, by which a connection request finds the
//! listener.

use std::io;
use std::net::SocketAddr;

use super::system::{Name, NameLookup};
use crate::engine::numbering::MAX_PROCESSES;

/// A CM port: its address with the base port, and its port space and number as in a service id.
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

    /// Claims the port for this process index. Fails with `EADDRINUSE` if another node has it.
    pub fn claim(self, process: u8) -> io::Result<[Name; 2]> {
        let name = self.name();
        let exclusive = Name::claim(&name)?;
        // In this order the port's own name is dropped last.
        Ok([Name::claim(&format!("{name}/{process}"))?, exclusive])
    }

    /// Returns the process index of the node that has claimed this port.
    pub fn holder(self) -> Option<u8> {
        let (names, name) = (NameLookup::new().ok()?, self.name());
        let processes = if names.is_held(&name) { MAX_PROCESSES } else { 0 };
        (0..processes).find(|process| names.is_held(&format!("{name}/{process}")))
    }
}

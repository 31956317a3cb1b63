//! Names that have one holder at a time on this machine. They are abstract Unix addresses.
//!
//! They need no daemon and no file, and the kernel frees them when their holder ends.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// A name, held until this is dropped.
#[derive(Debug)]
pub(crate) struct Name {
    _socket: UnixDatagram,
}

impl Name {
    /// Claims a name. Fails with `EADDRINUSE` if it is held.
    pub fn claim(name: &str) -> io::Result<Self> {
        Ok(Self { _socket: UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)? })
    }
}

/// Tells whether names are held, without disturbing their holders.
pub(crate) struct NameLookup(UnixDatagram);

impl NameLookup {
    pub fn new() -> io::Result<Self> {
        UnixDatagram::unbound().map(Self)
    }

    pub fn is_held(&self, name: &str) -> bool {
        SocketAddr::from_abstract_name(name).and_then(|name| self.0.connect_addr(&name)).is_ok()
    }
}

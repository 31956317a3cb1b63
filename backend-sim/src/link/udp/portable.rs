//! The same services as on Linux, from what every Unix has.
//!
//! Each datagram takes a system call. Names hold within the process alone, and nothing tells when
//! another node has gone.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::RawFd;
use std::sync::{Mutex, MutexGuard};

use super::socket::{Received, Socket, Train};
use crate::engine::Silence;
use crate::time::Time;

pub(super) const WIDE_LOOPBACK: bool = cfg!(target_os = "linux");
pub(super) const NAMES_SPAN_PROCESSES: bool = false;

pub(super) fn configure(socket: &socket2::Socket, local: SocketAddr) -> io::Result<()> {
    // The BSDs let sockets share a multicast address only with this.
    if local.ip().is_multicast() { socket.set_reuse_port(true) } else { Ok(()) }
}

pub(super) fn can_segment(_: &socket2::Socket) -> bool {
    false
}

/// Systems ask for it in different ways, so Ethernet's is assumed.
pub(super) fn interface_mtu(_: &CStr) -> io::Result<usize> {
    Ok(1500)
}

pub(super) fn send(socket: &Socket, buffer: &[u8], trains: &[Train]) -> io::Result<usize> {
    let train = &trains[0];
    socket.inner.send_to(&buffer[train.bytes.clone()], &train.to.into()).map(|_| 1)
}

pub(super) struct Inbox(Box<[u8]>);

impl Inbox {
    pub fn new() -> Self {
        Self(vec![0; 1 << 16].into())
    }

    pub fn receive<'a>(
        &'a mut self,
        socket: &Socket,
    ) -> (impl ExactSizeIterator<Item = Received<'a>> + use<'a>, bool) {
        use std::os::fd::FromRawFd;
        // SAFETY: the descriptor is an open UDP socket, and this view never closes it.
        let view = std::mem::ManuallyDrop::new(unsafe { UdpSocket::from_raw_fd(socket.fd()) });
        let received = view.recv_from(&mut self.0).ok().map(|(len, from)| Received {
            from: (from.ip(), from.port()).into(),
            traffic_class: 0,
            hop_limit: 64,
            bytes: &self.0[..len],
            segment: len,
            overflows: None,
        });
        let more = received.is_some();
        (received.into_iter(), more)
    }
}

fn names() -> MutexGuard<'static, BTreeSet<String>> {
    static NAMES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    crate::sys::lock(&NAMES)
}

#[derive(Debug)]
pub(super) struct Name(String);

impl Name {
    pub fn claim(name: &str) -> io::Result<Self> {
        let fresh = names().insert(name.to_owned());
        fresh.then(|| Self(name.to_owned())).ok_or(io::Error::from_raw_os_error(libc::EADDRINUSE))
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        names().remove(&self.0);
    }
}

pub(super) struct Prober;

impl Prober {
    pub fn new() -> io::Result<Self> {
        Ok(Self)
    }

    pub fn is_held(&self, name: &str) -> bool {
        names().contains(name)
    }
}

pub(super) struct Lifelines;

impl Lifelines {
    pub fn new() -> io::Result<Self> {
        Ok(Self)
    }

    pub fn fd(&self) -> Option<RawFd> {
        None
    }

    pub fn offer(&mut self, _: SocketAddr) -> io::Result<()> {
        Ok(())
    }

    pub fn is_watching(&self, _: SocketAddr) -> bool {
        false
    }

    pub fn watch(&mut self, _: SocketAddr) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn tug(&mut self, _: Time, _: SocketAddr) -> Silence {
        Silence::Unexplained
    }

    pub fn serve(&mut self, _: u32, _: &mut Vec<SocketAddr>) {}
}

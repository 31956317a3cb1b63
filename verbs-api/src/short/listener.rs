//! The accepting side of the short path.

use std::net::SocketAddr;
use std::time::Duration;

use super::{ConnOptions, Connection};
use crate::cm::{CmId, Event};
use crate::host::Deadline;
use crate::{CmEventKind, ErrorKind, Host, Pd, PortSpace, Result};

/// Waits for [`Connection`]s on one address.
#[derive(Debug)]
pub struct Listener {
    host: Host,
    id: CmId,
    addr: SocketAddr,
    options: ConnOptions,
}

/// A peer that asks to connect. Dropping it refuses the peer.
#[derive(Debug)]
pub struct ConnRequest {
    event: Event,
    peer: SocketAddr,
    options: ConnOptions,
}

impl Host {
    /// Listens on a local or wildcard address. Port 0 picks a free port.
    pub fn listen(&self, addr: impl Into<SocketAddr>) -> Result<Listener> {
        self.listen_with(addr, ConnOptions::new())
    }

    /// As [`listen`](Self::listen), with `options` for the connections.
    pub fn listen_with(
        &self,
        addr: impl Into<SocketAddr>,
        options: ConnOptions,
    ) -> Result<Listener> {
        let id = self.create_event_channel()?.create_id(PortSpace::Tcp)?;
        id.bind_addr(addr)?;
        id.listen(0)?;
        Ok(Listener { host: self.clone(), addr: id.local_addr()?, id, options })
    }
}

impl Listener {
    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// Accepts the next peer, waiting up to `timeout` for one to ask, or for ever with `None`. Peers
    /// that go away while connecting are passed over.
    pub fn accept(&self, timeout: impl Into<Option<Duration>>) -> Result<Connection> {
        use ErrorKind::{Rejected, TimedOut, Unreachable};
        let mut deadline = Deadline::new(&**self.host.provider(), timeout.into());
        loop {
            match self.next(&mut deadline)?.accept(&self.options.private_data) {
                Err(error) if matches!(error.kind(), Rejected(_) | TimedOut | Unreachable) => {
                    tracing::debug!(%error, "a peer went away while connecting");
                }
                outcome => return outcome,
            }
        }
    }

    /// Takes the next request, to look at before answering. Waits as [`accept`](Self::accept) does.
    pub fn request(&self, timeout: impl Into<Option<Duration>>) -> Result<ConnRequest> {
        self.next(&mut Deadline::new(&**self.host.provider(), timeout.into()))
    }

    fn next(&self, deadline: &mut Deadline<'_>) -> Result<ConnRequest> {
        loop {
            let event = self.id.channel().wait_until(deadline, "a peer to connect")?;
            match event.kind() {
                CmEventKind::CONNECT_REQUEST => {
                    event.id().migrate(Some(&self.host.create_event_channel()?))?;
                    let (peer, options) = (event.id().peer_addr()?, self.options.clone());
                    return Ok(ConnRequest { event, peer, options });
                }
                CmEventKind::DEVICE_REMOVAL if *event.id() == self.id => {
                    let why = "the listener's device is gone";
                    return Err(crate::Error::new(ErrorKind::NotFound, why).in_verb("accept"));
                }
                _ => {}
            }
        }
    }
}

impl ConnRequest {
    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// The peer's private data, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.event.private_data()
    }

    /// The PD that the connection will have: register here what the private data is to name.
    pub fn pd(&self) -> Result<Pd> {
        self.options.pd.clone().map_or_else(|| self.event.id().pd(), Ok)
    }

    /// Accepts, with at most 196 bytes for the peer, and waits until the connection stands.
    pub fn accept(self, private_data: impl AsRef<[u8]>) -> Result<Connection> {
        Connection::accept(&self.event, &self.options.private_data(private_data))
    }

    /// Refuses, with at most 148 bytes for the peer. Text shows in the peer's error.
    pub fn reject(self, private_data: impl AsRef<[u8]>) -> Result<()> {
        self.event.id().reject(private_data)
    }
}

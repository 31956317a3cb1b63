//! The accepting side of a [`Connection`].

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::{ConnOptions, Connection};
use crate::cm::{CmId, Event};
use crate::host::{Deadline, Mode, Notify, block_on};
use crate::{CmEventKind, ErrorKind, Host, Pd, PortSpace, Result};

/// A listener that accepts [`Connection`]s on one address. It is created by [`Host::listen`].
pub struct Listener {
    host: Host,
    id: CmId,
    addr: SocketAddr,
    options: ConnOptions,
    /// Connections whose accept was cancelled after it had replied to the peer. Those peers may
    /// already have sent messages, so later accepts return these first. There is at most one for
    /// each accept that ran concurrently.
    half_open: Mutex<VecDeque<Connection>>,
    closed: AtomicBool,
    notify: Notify,
}

/// A guard that returns its connection to the listener's queue if the accept is cancelled.
struct RequeueOnCancel<'a>(&'a Listener, Option<Connection>);

impl Drop for RequeueOnCancel<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.1.take() {
            self.0.half_open.lock().push_back(connection);
            self.0.notify.notify_waiters();
        }
    }
}

/// A peer's request to connect, from [`Listener::request`]. Dropping it rejects the peer.
#[derive(Debug)]
pub struct ConnRequest {
    event: Event,
    peer: SocketAddr,
    options: ConnOptions,
}

impl Host {
    /// Listens on a local or wildcard address, with the default [`ConnOptions`]. Port 0 picks a
    /// free port.
    pub fn listen(&self, addr: impl Into<SocketAddr>) -> Result<Listener> {
        self.listen_with(addr, ConnOptions::new())
    }

    /// Listens like [`listen`](Self::listen), and applies `options` to each accepted connection.
    pub fn listen_with(
        &self,
        addr: impl Into<SocketAddr>,
        options: ConnOptions,
    ) -> Result<Listener> {
        let id = self.create_event_channel()?.create_id(PortSpace::Tcp)?;
        id.bind_addr(addr)?;
        id.listen(0)?;
        let (half_open, closed, notify) = Default::default();
        Ok(Listener {
            host: self.clone(),
            addr: id.local_addr()?,
            id,
            options,
            half_open,
            closed,
            notify,
        })
    }
}

impl Listener {
    /// Returns the address that the listener is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// Waits for a peer to connect, and accepts it. Fails with `TimedOut` if no peer asks within
    /// `timeout`; `None` waits indefinitely. Peers that go away during the handshake are skipped.
    ///
    /// A peer that stops responding during the handshake blocks this call for
    /// [`ConnOptions::timeout`](field@ConnOptions::timeout). To serve other peers meanwhile, call
    /// [`request`](Self::request) and accept each request on its own thread.
    pub fn accept(&self, timeout: impl Into<Option<Duration>>) -> Result<Connection> {
        block_on(self.accept_in(Mode::Blocking, timeout.into()))
    }

    /// Waits for the next connect request and returns it, so that you can inspect it before
    /// accepting or rejecting. `timeout` works as in [`accept`](Self::accept).
    pub fn request(&self, timeout: impl Into<Option<Duration>>) -> Result<ConnRequest> {
        block_on(self.request_in(Mode::Blocking, timeout.into()))
    }

    /// Closes the listener. Calls that are waiting on it, and all later calls, fail with
    /// `Disconnected`. The address is released when the listener is dropped.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Release);
        self.notify.notify_waiters();
    }

    /// Returns the host that the listener belongs to.
    pub fn host(&self) -> &Host {
        &self.host
    }

    pub(crate) async fn accept_in(
        &self,
        mode: Mode,
        timeout: Option<Duration>,
    ) -> Result<Connection> {
        use ErrorKind::{Rejected, TimedOut, Unreachable};
        let mut deadline = mode.deadline(&**self.host.provider(), timeout);
        loop {
            let outcome = match self.poll_until(&mut deadline, || self.next_half_open()).await? {
                Ok(connection) => self.confirm(mode, connection).await,
                Err(error) => Err(error),
            };
            match outcome {
                Err(error) if matches!(error.kind(), Rejected(_) | TimedOut | Unreachable) => {
                    tracing::debug!(%error, "a peer went away while connecting");
                }
                outcome => return outcome,
            }
        }
    }

    pub(crate) async fn request_in(
        &self,
        mode: Mode,
        timeout: Option<Duration>,
    ) -> Result<ConnRequest> {
        let mut deadline = mode.deadline(&**self.host.provider(), timeout);
        self.poll_until(&mut deadline, || self.poll()).await
    }

    /// Returns the next connection whose peer has been sent an accept. The outer error is a failure
    /// of the listener, and the inner one concerns only that peer.
    fn next_half_open(&self) -> Result<Option<Result<Connection>>> {
        if let Some(connection) = self.half_open.lock().pop_front() {
            return Ok(Some(Ok(connection)));
        }
        Ok(self.poll()?.map(|request| Connection::send_accept(&request.event, &self.options)))
    }

    async fn confirm(&self, mode: Mode, connection: Connection) -> Result<Connection> {
        let mut guard = RequeueOnCancel(self, None);
        let outcome = guard.1.insert(connection).wait_established(mode).await;
        let connection = guard.1.take().expect("it was put there above");
        outcome.map(|()| connection)
    }

    /// Calls `take` until it returns a value. Between attempts, sleeps until the listener has an
    /// event or is notified.
    async fn poll_until<T>(
        &self,
        deadline: &mut Deadline<'_>,
        take: impl Fn() -> Result<Option<T>>,
    ) -> Result<T> {
        let (channel, waiter) = (self.id.channel(), self.notify.register(&**self.host.provider())?);
        loop {
            waiter.clear();
            if self.closed.load(Ordering::Acquire) {
                let why = "the listener was closed";
                return Err(crate::Error::new(ErrorKind::Disconnected, why).in_verb("accept"));
            }
            if let Some(found) = take()? {
                return Ok(found);
            }
            deadline.sleep(&[channel.ready(), waiter.flag()], "a peer to connect").await?;
        }
    }

    fn poll(&self) -> Result<Option<ConnRequest>> {
        while let Some(event) = self.id.channel().poll()? {
            match event.kind() {
                CmEventKind::CONNECT_REQUEST => {
                    event.id().migrate(Some(&self.host.create_event_channel()?))?;
                    let (peer, options) = (event.id().peer_addr()?, self.options.clone());
                    return Ok(Some(ConnRequest { event, peer, options }));
                }
                CmEventKind::DEVICE_REMOVAL if *event.id() == self.id => {
                    let why = "the listener's device is gone";
                    return Err(crate::Error::new(ErrorKind::NotFound, why).in_verb("accept"));
                }
                _ => {}
            }
        }
        Ok(None)
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("addr", &self.addr).finish_non_exhaustive()
    }
}

impl ConnRequest {
    /// Returns the peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// Returns the peer's private data, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.event.private_data()
    }

    /// Returns the PD that the connection will use. Register memory here if you want to send its
    /// address in the private data of the accept.
    pub fn pd(&self) -> Result<Pd> {
        self.options.pd.clone().map_or_else(|| self.event.id().pd(), Ok)
    }

    /// Accepts the request, and waits until the connection is established. `private_data` goes to
    /// the peer, and is limited to 196 bytes.
    pub fn accept(self, private_data: impl AsRef<[u8]>) -> Result<Connection> {
        block_on(self.accept_in(Mode::Blocking, private_data.as_ref()))
    }

    pub(crate) async fn accept_in(self, mode: Mode, private_data: &[u8]) -> Result<Connection> {
        let connection =
            Connection::send_accept(&self.event, &self.options.private_data(private_data))?;
        connection.wait_established(mode).await.map(|()| connection)
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn host(&self) -> Host {
        self.event.id().channel().host().clone()
    }

    /// Rejects the request. `private_data` goes to the peer, and is limited to 148 bytes. If it is
    /// text, it appears in the peer's error message.
    pub fn reject(self, private_data: impl AsRef<[u8]>) -> Result<()> {
        self.event.id().reject(private_data)
    }
}

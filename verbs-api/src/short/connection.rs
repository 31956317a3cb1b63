//! A reliable connection, and its blocking calls.

mod setup;
mod transfer;

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;

use super::ConnOptions;
use crate::cm::{CmId, EventChannel};
use crate::host::{Mode, Turnstile, block};
use crate::{BufPool, Completion, Cq, Host, Pd, Qp, RemoteAddr, Result, SendRequest};

/// An RC connection with blocking calls, from [`Host::connect`] or a [`Listener`](super::Listener).
///
/// Each message is one plain send, so the peer can be any verbs program. Data is copied through
/// buffers of the connection's own; [`execute`](Self::execute) takes yours. Threads may share it: one
/// can send while another receives.
///
/// A request that fails or times out ends the connection; a refused argument, or the timeout of a
/// receive, does not. After the end the messages that had arrived can still be received, and all
/// else fails with `Disconnected`. Dropping it disconnects.
///
/// There is no keep-alive: if the peer's machine dies, a receive goes on waiting.
pub struct Connection {
    id: CmId,
    events: EventChannel,
    qp: Qp,
    pd: Pd,
    sends: Cq,
    receives: Cq,
    /// The one buffer of the send queue, which whoever has the turn may use.
    staging: BufPool,
    turnstile: Turnstile,
    /// Whether a request is posted and not completed. A cancelled call leaves one behind.
    in_flight: AtomicBool,
    max_message: usize,
    timeout: Duration,
    addrs: (SocketAddr, SocketAddr),
    private_data: Vec<u8>,
    /// Why it has ended.
    ended: Mutex<Option<String>>,
}

impl Host {
    /// Connects to a listener. Unlike TCP's, it returns only once the listener has accepted.
    pub fn connect(&self, addr: impl Into<SocketAddr>) -> Result<Connection> {
        self.connect_with(addr, ConnOptions::new())
    }

    /// As [`connect`](Self::connect), with `options`.
    pub fn connect_with(
        &self,
        addr: impl Into<SocketAddr>,
        options: ConnOptions,
    ) -> Result<Connection> {
        block(Connection::connect(self, Mode::Blocking, addr.into(), &options))
    }
}

impl Connection {
    /// Sends one message, and returns once it is in one of the peer's receive buffers. While all of
    /// those are full it waits.
    pub fn send(&self, message: impl AsRef<[u8]>) -> Result<()> {
        block(self.send_in(Mode::Blocking, message.as_ref()))
    }

    /// Takes the next message, waiting up to `timeout`, or for ever with `None`.
    pub fn recv(&self, timeout: impl Into<Option<Duration>>) -> Result<Vec<u8>> {
        block(self.recv_in(Mode::Blocking, timeout.into()))
    }

    /// Writes `data`, of any length, to the peer's memory.
    pub fn write(&self, data: impl AsRef<[u8]>, to: RemoteAddr) -> Result<()> {
        block(self.write_in(Mode::Blocking, data.as_ref(), to))
    }

    /// Fills `into`, of any length, from the peer's memory.
    pub fn read(&self, into: &mut [u8], from: RemoteAddr) -> Result<()> {
        block(self.read_in(Mode::Blocking, into, from))
    }

    /// Adds to the peer's aligned `u64`, and gives the value that it had.
    pub fn fetch_add(&self, at: RemoteAddr, add: u64) -> Result<u64> {
        block(self.fetch_add_in(Mode::Blocking, at, add))
    }

    /// Replaces the peer's aligned `u64` with `swap` if it equals `compare`, and gives the value that
    /// it had.
    pub fn compare_swap(&self, at: RemoteAddr, compare: u64, swap: u64) -> Result<u64> {
        block(self.compare_swap_in(Mode::Blocking, at, compare, swap))
    }

    /// Posts a request with one buffer from [`pd`](Self::pd), or none, and waits until it succeeds.
    pub fn execute(&self, request: SendRequest<'_>) -> Result<Completion> {
        block(self.execute_in(Mode::Blocking, request))
    }

    /// The PD for memory that this connection's requests, or its peer, are to use.
    pub fn pd(&self) -> &Pd {
        &self.pd
    }

    /// The private data that the peer connected or accepted with, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Its own address.
    pub fn local_addr(&self) -> SocketAddr {
        self.addrs.0
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.addrs.1
    }

    /// Ends the connection now, which also wakes the threads that are blocked on it.
    pub fn disconnect(&self) {
        self.end("this side disconnected".into());
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (local, peer) = &self.addrs;
        f.debug_struct("Connection").field("local", local).field("peer", peer).finish()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.disconnect();
    }
}

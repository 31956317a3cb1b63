//! A socket-like API on top of the CM and the verbs: listen, connect, send, receive, read and
//! write.

mod listener;
mod options;
mod setup;
mod transfer;

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;

pub use listener::{ConnRequest, Listener};
pub use options::ConnOptions;

use crate::cm::{CmId, EventChannel};
use crate::host::{AsyncMutex, Mode, block_on};
use crate::{BufPool, Completion, Cq, Host, Pd, Qp, RemoteAddr, Result, SendRequest};

/// An RC connection with blocking calls, created by [`Host::connect`] or a [`Listener`].
///
/// Each message is one ordinary send, so the peer can be any verbs program. Data is copied through
/// the connection's internal buffers; use [`execute`](Self::execute) to post your own buffer
/// instead. Threads may share a connection, and one can send while another receives.
///
/// If a request fails or times out, the connection is closed. An invalid argument or a timeout in
/// [`recv`](Self::recv) does not close it. After it is closed, messages that had already arrived
/// can still be received, and everything else fails with `Disconnected`. Dropping the connection
/// disconnects it.
///
/// There is no keep-alive. If the peer's machine dies, `recv` keeps waiting.
pub struct Connection {
    id: CmId,
    events: EventChannel,
    qp: Qp,
    pd: Pd,
    sends: Cq,
    receives: Cq,
    /// The single buffer for send work requests. Only the holder of `send_lock` may use it.
    staging: BufPool,
    send_lock: AsyncMutex,
    /// Whether a send work request is outstanding. This stays true if its call is cancelled.
    in_flight: AtomicBool,
    max_message: usize,
    timeout: Duration,
    addrs: (SocketAddr, SocketAddr),
    private_data: Vec<u8>,
    /// The reason why the connection was closed, or `None` while it is open.
    close_reason: Mutex<Option<String>>,
}

impl Host {
    /// Connects to a listener, with the default [`ConnOptions`]. Unlike a TCP connect, this returns
    /// only after the listener has accepted.
    pub fn connect(&self, addr: impl Into<SocketAddr>) -> Result<Connection> {
        self.connect_with(addr, ConnOptions::new())
    }

    /// Connects like [`connect`](Self::connect), with the given options.
    pub fn connect_with(
        &self,
        addr: impl Into<SocketAddr>,
        options: ConnOptions,
    ) -> Result<Connection> {
        block_on(Connection::connect(self, Mode::Blocking, addr.into(), &options))
    }
}

impl Connection {
    /// Sends one message of at most [`max_message`](field@ConnOptions::max_message) bytes, and
    /// returns once it is in one of the peer's receive buffers. The call blocks while all of those
    /// buffers are full.
    pub fn send(&self, message: impl AsRef<[u8]>) -> Result<()> {
        block_on(self.send_in(Mode::Blocking, message.as_ref()))
    }

    /// Waits for the next message and returns it. Fails with `TimedOut` if `timeout` expires first;
    /// `None` waits indefinitely.
    pub fn recv(&self, timeout: impl Into<Option<Duration>>) -> Result<Vec<u8>> {
        block_on(self.recv_in(Mode::Blocking, timeout.into()))
    }

    /// Writes `data` to the peer's memory with RDMA writes. `data` may have any length.
    pub fn write(&self, data: impl AsRef<[u8]>, to: RemoteAddr) -> Result<()> {
        block_on(self.write_in(Mode::Blocking, data.as_ref(), to))
    }

    /// Fills `into` from the peer's memory with RDMA reads. `into` may have any length.
    pub fn read(&self, into: &mut [u8], from: RemoteAddr) -> Result<()> {
        block_on(self.read_in(Mode::Blocking, into, from))
    }

    /// Atomically adds `add` to the aligned `u64` at `at` in the peer's memory, and returns the
    /// previous value.
    pub fn fetch_add(&self, at: RemoteAddr, add: u64) -> Result<u64> {
        block_on(self.fetch_add_in(Mode::Blocking, at, add))
    }

    /// Atomically replaces the aligned `u64` at `at` in the peer's memory with `swap` if it equals
    /// `compare`. Returns the previous value.
    pub fn compare_swap(&self, at: RemoteAddr, compare: u64, swap: u64) -> Result<u64> {
        block_on(self.compare_swap_in(Mode::Blocking, at, compare, swap))
    }

    /// Posts `request`, waits for it to succeed, and returns its completion. The request may have
    /// at most one buffer, which must be registered in [`pd`](Self::pd).
    pub fn execute(&self, request: SendRequest<'_>) -> Result<Completion> {
        block_on(self.execute_in(Mode::Blocking, request))
    }

    /// Returns the connection's PD. Register here any memory that the connection's requests or its
    /// peer will use.
    pub fn pd(&self) -> &Pd {
        &self.pd
    }

    /// Returns the private data that the peer passed when it connected or accepted, padded with
    /// zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Returns the local address.
    pub fn local_addr(&self) -> SocketAddr {
        self.addrs.0
    }

    /// Returns the peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.addrs.1
    }

    /// Closes the connection immediately, and wakes any threads that are blocked on it.
    pub fn disconnect(&self) {
        self.close("this side disconnected".into());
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

//! The `async` twin of each call that waits, for tokio. The bodies are those of the blocking calls.

use std::net::SocketAddr;

use crate::cm::{Event, EventChannel};
use crate::host::{Deadline, Mode};
use crate::raw::Provider;
use crate::{AsyncEvent, CompChannel, Completion, ConnOptions, ConnRequest, Connection, Context};
use crate::{Cq, Host, Listener, RemoteAddr, Result, SendRequest};

async fn for_ever(provider: &dyn Provider) -> Result<Deadline<'_>> {
    Ok(Mode::tokio(provider).await?.deadline(provider, None))
}

impl Cq {
    /// As [`wait`](Self::wait), in a tokio task. If it is cancelled, no completion was taken.
    pub async fn wait_async(&self) -> Result<Completion> {
        self.next(for_ever(self.context().provider()).await?).await
    }
}

impl CompChannel {
    /// As [`wait`](Self::wait), in a tokio task. If it is cancelled, no event was taken.
    pub async fn wait_async(&self) -> Result<Cq> {
        self.next(for_ever(self.context().provider()).await?).await
    }
}

impl Context {
    /// As [`wait_event`](Self::wait_event), in a tokio task. If it is cancelled, no event was taken.
    pub async fn wait_event_async(&self) -> Result<AsyncEvent> {
        self.next_event(for_ever(self.provider()).await?).await
    }
}

impl EventChannel {
    /// As [`wait`](Self::wait), in a tokio task. If it is cancelled, no event was taken.
    pub async fn wait_async(&self) -> Result<Event> {
        self.wait_until(&mut for_ever(&**self.host().provider()).await?, "a CM event").await
    }
}

impl Host {
    /// As [`connect`](Self::connect), in a tokio task. Cancelling it withdraws the request.
    pub async fn connect_async(&self, addr: impl Into<SocketAddr>) -> Result<Connection> {
        self.connect_with_async(addr, ConnOptions::new()).await
    }

    /// As [`connect_async`](Self::connect_async), with `options`.
    pub async fn connect_with_async(
        &self,
        addr: impl Into<SocketAddr>,
        options: ConnOptions,
    ) -> Result<Connection> {
        let addr = addr.into();
        Connection::connect(self, Mode::tokio(&**self.provider()).await?, addr, &options).await
    }
}

impl Listener {
    /// As [`accept`](Self::accept), in a tokio task. If it is cancelled after answering a peer, the
    /// next accept gives that connection, with whatever the peer has sent.
    pub async fn accept_async(&self) -> Result<Connection> {
        self.accept_in(Mode::tokio(&**self.host().provider()).await?, None).await
    }

    /// As [`request`](Self::request), in a tokio task. If it is cancelled, no request was taken.
    pub async fn request_async(&self) -> Result<ConnRequest> {
        self.request_in(Mode::tokio(&**self.host().provider()).await?, None).await
    }
}

impl ConnRequest {
    /// As [`accept`](Self::accept), in a tokio task. It owns the request, so cancelling it refuses
    /// or disconnects the peer.
    pub async fn accept_async(self, private_data: impl AsRef<[u8]>) -> Result<Connection> {
        let mode = Mode::tokio(&**self.host().provider()).await?;
        self.accept_in(mode, private_data.as_ref()).await
    }
}

/// The calls for tokio tasks. Cancelling one leaves the connection usable.
///
/// A request cannot be called back once it is posted. So a cancelled send or atomic takes effect
/// whole or not at all, and before any later request. If it fails, the next call says so.
impl Connection {
    /// As [`send`](Self::send). If it is cancelled, the message goes out once or not at all.
    pub async fn send_async(&self, message: impl AsRef<[u8]>) -> Result<()> {
        self.send_in(self.mode().await?, message.as_ref()).await
    }

    /// As [`recv`](Self::recv). If it is cancelled, no message was taken.
    pub async fn recv_async(&self) -> Result<Vec<u8>> {
        self.recv_in(self.mode().await?, None).await
    }

    /// As [`write`](Self::write). If it is cancelled, some first part of `data` may be written.
    pub async fn write_async(&self, data: impl AsRef<[u8]>, to: RemoteAddr) -> Result<()> {
        self.write_in(self.mode().await?, data.as_ref(), to).await
    }

    /// As [`read`](Self::read). If it is cancelled, some first part of `into` may be filled, and
    /// nothing touches it afterwards.
    pub async fn read_async(&self, into: &mut [u8], from: RemoteAddr) -> Result<()> {
        self.read_in(self.mode().await?, into, from).await
    }

    /// As [`fetch_add`](Self::fetch_add).
    pub async fn fetch_add_async(&self, at: RemoteAddr, add: u64) -> Result<u64> {
        self.fetch_add_in(self.mode().await?, at, add).await
    }

    /// As [`compare_swap`](Self::compare_swap).
    pub async fn compare_swap_async(&self, at: RemoteAddr, compare: u64, swap: u64) -> Result<u64> {
        self.compare_swap_in(self.mode().await?, at, compare, swap).await
    }

    /// As [`execute`](Self::execute). If it is cancelled, the buffer returns to its pool by the end
    /// of the connection's next request.
    pub async fn execute_async(&self, request: SendRequest<'_>) -> Result<Completion> {
        self.execute_in(self.mode().await?, request).await
    }

    async fn mode(&self) -> Result<Mode> {
        Mode::tokio(self.pd().context().provider()).await
    }
}

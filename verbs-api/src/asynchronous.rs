//! The tokio versions of the calls that wait. They share their implementation with the blocking
//! calls.

use std::net::SocketAddr;

use crate::cm::{Event, EventChannel};
use crate::host::{Deadline, Mode};
use crate::raw::Provider;
use crate::{AsyncEvent, CompChannel, Completion, ConnOptions, ConnRequest, Connection, Context};
use crate::{Cq, Host, Listener, RemoteAddr, Result, SendRequest};

async fn no_deadline(provider: &dyn Provider) -> Result<Deadline<'_>> {
    Ok(Mode::tokio(provider).await?.deadline(provider, None))
}

impl Cq {
    /// The async version of [`wait`](Self::wait), without a timeout. Cancelling it does not lose a
    /// completion.
    pub async fn wait_async(&self) -> Result<Completion> {
        self.next(no_deadline(self.context().provider()).await?).await
    }

    /// Waits until the CQ has a completion, and then works like [`poll_many`](Self::poll_many).
    /// Cancelling it does not lose a completion.
    ///
    /// It returns 0 only if `max` is 0, and fails as [`wait`](Self::wait) does.
    pub async fn wait_many_async(&self, out: &mut Vec<Completion>, max: usize) -> Result<usize> {
        let poll = || Ok(Some(self.poll_many(out, max)?).filter(|count| *count > 0 || max == 0));
        self.wait_for(no_deadline(self.context().provider()).await?, poll).await
    }
}

impl CompChannel {
    /// The async version of [`wait`](Self::wait), without a timeout. Cancelling it does not lose an
    /// event.
    pub async fn wait_async(&self) -> Result<Cq> {
        self.next(no_deadline(self.context().provider()).await?).await
    }
}

impl Context {
    /// The async version of [`wait_event`](Self::wait_event), without a timeout. Cancelling it does
    /// not lose an event.
    pub async fn wait_event_async(&self) -> Result<AsyncEvent> {
        self.next_event(no_deadline(self.provider()).await?).await
    }
}

impl EventChannel {
    /// The async version of [`wait`](Self::wait), without a timeout. Cancelling it does not lose an
    /// event.
    pub async fn wait_async(&self) -> Result<Event> {
        self.wait_until(&mut no_deadline(&**self.host().provider()).await?, "a CM event").await
    }
}

impl Host {
    /// The async version of [`connect`](Self::connect). Cancelling it withdraws the connect
    /// request.
    pub async fn connect_async(&self, addr: impl Into<SocketAddr>) -> Result<Connection> {
        self.connect_with_async(addr, ConnOptions::new()).await
    }

    /// The async version of [`connect_with`](Self::connect_with). Cancelling it withdraws the
    /// connect request.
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
    /// The async version of [`accept`](Self::accept), without a timeout.
    ///
    /// If it is cancelled after it has replied to a peer, the next accept returns that connection,
    /// including any messages that the peer has sent.
    pub async fn accept_async(&self) -> Result<Connection> {
        self.accept_in(Mode::tokio(&**self.host().provider()).await?, None).await
    }

    /// The async version of [`request`](Self::request), without a timeout. Cancelling it does not
    /// lose a request.
    pub async fn request_async(&self) -> Result<ConnRequest> {
        self.request_in(Mode::tokio(&**self.host().provider()).await?, None).await
    }
}

impl ConnRequest {
    /// The async version of [`accept`](Self::accept). The future owns the request, so cancelling it
    /// rejects or disconnects the peer.
    pub async fn accept_async(self, private_data: impl AsRef<[u8]>) -> Result<Connection> {
        let mode = Mode::tokio(&**self.host().provider()).await?;
        self.accept_in(mode, private_data.as_ref()).await
    }
}

/// The async versions of the connection's calls, for tokio. The connection stays usable if one of
/// them is cancelled.
///
/// A work request cannot be withdrawn once it is posted. A cancelled send or atomic therefore takes
/// effect completely or not at all, and before any later request. If it fails, the next call
/// reports the failure.
impl Connection {
    /// The async version of [`send`](Self::send). If it is cancelled, the message is sent once or
    /// not at all.
    pub async fn send_async(&self, message: impl AsRef<[u8]>) -> Result<()> {
        self.send_in(self.mode().await?, message.as_ref()).await
    }

    /// The async version of [`recv`](Self::recv), without a timeout. Cancelling it does not lose a
    /// message.
    pub async fn recv_async(&self) -> Result<Vec<u8>> {
        self.recv_in(self.mode().await?, None).await
    }

    /// The async version of [`write`](Self::write). If it is cancelled, a prefix of `data` may be
    /// written.
    pub async fn write_async(&self, data: impl AsRef<[u8]>, to: RemoteAddr) -> Result<()> {
        self.write_in(self.mode().await?, data.as_ref(), to).await
    }

    /// The async version of [`read`](Self::read). If it is cancelled, a prefix of `into` may have
    /// been filled, and `into` is not accessed afterwards.
    pub async fn read_async(&self, into: &mut [u8], from: RemoteAddr) -> Result<()> {
        self.read_in(self.mode().await?, into, from).await
    }

    /// The async version of [`fetch_add`](Self::fetch_add).
    pub async fn fetch_add_async(&self, at: RemoteAddr, add: u64) -> Result<u64> {
        self.fetch_add_in(self.mode().await?, at, add).await
    }

    /// The async version of [`compare_swap`](Self::compare_swap).
    pub async fn compare_swap_async(&self, at: RemoteAddr, compare: u64, swap: u64) -> Result<u64> {
        self.compare_swap_in(self.mode().await?, at, compare, swap).await
    }

    /// The async version of [`execute`](Self::execute). If it is cancelled, the request's buffer
    /// returns to its pool by the time the connection's next request finishes.
    pub async fn execute_async(&self, request: SendRequest<'_>) -> Result<Completion> {
        self.execute_in(self.mode().await?, request).await
    }

    async fn mode(&self) -> Result<Mode> {
        Mode::tokio(self.pd().context().provider()).await
    }
}

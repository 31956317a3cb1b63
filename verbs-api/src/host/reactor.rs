//! Waits for event sources in tokio's reactor.
//!
//! Each wait registers its own duplicates of the descriptors. Registration reports a descriptor
//! that is already readable, so no edge is missed. It also lets any number of tasks wait on one
//! queue, and ties no object to a runtime.

use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::task::Poll;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Mode;
use crate::raw::{Provider, Waitable};
use crate::{Error, ErrorKind, Result};

impl Mode {
    /// Starts an `async` call, and fails if the provider runs in simulated time. It yields
    /// occasionally, so that a busy queue cannot starve other tasks.
    pub async fn tokio(provider: &dyn Provider) -> Result<Self> {
        if provider.takes_turns() {
            let backend = provider.backend();
            let why =
                format!("tokio cannot wait in the simulated time of `{backend}`; use `memory`");
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        tokio::task::coop::consume_budget().await;
        Ok(Self::Tokio)
    }
}

/// Waits until one of the sources in `on` is ready or `timeout` expires.
pub(super) async fn wait(on: &[&dyn Waitable], timeout: Option<Duration>) -> Result<()> {
    let mut fds = SmallVec::<[_; 3]>::new();
    for waitable in on {
        fds.push(register(*waitable).map_err(os_error)?);
    }
    let readable = poll_fn(|task| {
        let mut states = fds.iter().map(|fd| fd.poll_read_ready(task).map_ok(drop));
        states.find(Poll::is_ready).unwrap_or(Poll::Pending)
    });
    let outcome = match timeout {
        Some(timeout) => tokio::time::timeout(timeout, readable).await.unwrap_or(Ok(())),
        None => readable.await,
    };
    outcome.map_err(os_error)
}

fn register(waitable: &dyn Waitable) -> io::Result<AsyncFd<OwnedFd>> {
    let fd = waitable.fd().ok_or_else(|| io::Error::other("the queue has no descriptor"))?;
    let fd = fd.try_clone_to_owned()?;
    // SAFETY: the `AsyncFd` owns the descriptor, so that stays open and unchanged until the
    // `AsyncFd` is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

fn os_error(error: io::Error) -> Error {
    const WHY: &str = "tokio cannot watch the queue";
    match error.raw_os_error() {
        Some(errno) => Error::from_errno(errno, WHY),
        None => Error::new(ErrorKind::Other, format!("{WHY}: {error}")),
    }
}

//! Lets a blocking call and its `async` version share one implementation.
//!
//! Code that waits is written once, as an `async fn` that awaits only a
//! [`Deadline`](super::Deadline). In blocking mode the deadline blocks the thread, so the future
//! never suspends.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

/// The way in which a call waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// The call blocks its thread in [`Provider::wait`](crate::raw::Provider::wait).
    Blocking,
    /// The call suspends its tokio task.
    #[cfg(feature = "tokio")]
    Tokio,
}

/// Runs a future to completion. All of its waits must use [`Mode::Blocking`].
#[inline]
pub(crate) fn block_on<T>(body: impl Future<Output = T>) -> T {
    match pin!(body).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("a blocking wait never suspends"),
    }
}

//! One body for a blocking call and its `async` twin.
//!
//! Code that waits is written once, as an `async fn` whose only await is on a
//! [`Deadline`](super::Deadline). In blocking mode that blocks the thread and never suspends.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

/// How a call sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// In [`Provider::wait`](crate::raw::Provider::wait).
    Blocking,
    /// By suspending its task.
    #[cfg(feature = "tokio")]
    Tokio,
}

/// Runs a body that is in [`Mode::Blocking`].
#[inline]
pub(crate) fn block<T>(body: impl Future<Output = T>) -> T {
    match pin!(body).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("a blocking wait never suspends"),
    }
}

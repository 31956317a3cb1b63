//! Asynchronous events.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::{Context, Cq, Qp, Srq};
use crate::Result;
use crate::host::{Deadline, block_on};
use crate::raw::{AsyncEvent, Element};

impl Context {
    /// Returns the next asynchronous event without blocking, or `None` if there is none. The event
    /// does not have to be acknowledged.
    pub fn poll_event(&self) -> Result<Option<AsyncEvent>> {
        self.raw().get_async_event()
    }

    /// Waits for the next asynchronous event and returns it. Fails with `TimedOut` if `timeout`
    /// expires first; `None` waits indefinitely.
    #[doc(alias = "ibv_get_async_event", alias = "ibv_ack_async_event")]
    pub fn wait_event(&self, timeout: impl Into<Option<Duration>>) -> Result<AsyncEvent> {
        block_on(self.next_event(Deadline::new(self.provider(), timeout.into())))
    }

    pub(crate) async fn next_event(&self, mut deadline: Deadline<'_>) -> Result<AsyncEvent> {
        deadline.poll_until(self.events(), "an asynchronous event", || self.poll_event()).await
    }

    /// Returns a file descriptor that is readable while an asynchronous event is queued, or `None`
    /// in simulated time. Poll the descriptor, but do not read from it.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.events().fd()
    }
}

impl AsyncEvent {
    /// Returns whether the event refers to `object`, which is a `&Qp`, `&Cq` or `&Srq`. The object
    /// must belong to the context that reported the event.
    pub fn is_about(&self, object: impl Into<Element>) -> bool {
        self.element == object.into()
    }
}

macro_rules! elements {
    ($($name:ident)*) => {$(
        impl From<&$name> for Element {
            fn from(object: &$name) -> Self {
                Self::$name(object.handle())
            }
        }
    )*};
}

elements!(Cq Qp Srq);

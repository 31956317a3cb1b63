//! Asynchronous events.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::{Context, Cq, Qp, Srq};
use crate::Result;
use crate::host::{Deadline, block};
use crate::raw::{AsyncEvent, Element};

impl Context {
    /// Takes the next asynchronous event, if there is one. It needs no acknowledgement.
    pub fn poll_event(&self) -> Result<Option<AsyncEvent>> {
        self.raw().get_async_event()
    }

    /// Takes the next asynchronous event, waiting up to `timeout`, or for ever with `None`.
    #[doc(alias = "ibv_get_async_event", alias = "ibv_ack_async_event")]
    pub fn wait_event(&self, timeout: impl Into<Option<Duration>>) -> Result<AsyncEvent> {
        block(self.next_event(Deadline::new(self.provider(), timeout.into())))
    }

    pub(crate) async fn next_event(&self, mut deadline: Deadline<'_>) -> Result<AsyncEvent> {
        deadline.find(self.events(), "an asynchronous event", || self.poll_event()).await
    }

    /// A descriptor that is readable while an asynchronous event is queued; `None` where time is
    /// simulated. Poll it, but do not read it.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.events().fd()
    }
}

impl AsyncEvent {
    /// Whether it is about this `&Qp`, `&Cq` or `&Srq` of the context that it came from.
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

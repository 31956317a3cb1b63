//! Completion channels.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::{Context, Cq, cq, destroyed};
use crate::Result;
use crate::host::{Deadline, block_on};
use crate::raw::{CompChannelHandle, CqHandle, Waitable};

/// A completion channel. It reports which of its armed CQs has a completion, so that one thread can
/// serve many CQs.
///
/// After each event, [`arm`](Cq::arm) that CQ again, and then poll it until it is empty. If you
/// wait on only one CQ, [`Cq::wait`] does all of this for you.
#[doc(alias = "ibv_comp_channel")]
#[derive(Clone)]
pub struct CompChannel(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub context: Context,
    pub handle: CompChannelHandle,
    pub ready: Arc<dyn Waitable>,
    pub cqs: Mutex<BTreeMap<CqHandle, Weak<cq::Inner>>>,
}

object!(CompChannel: handle);

impl Context {
    /// Creates a completion channel. Set it as the `channel` of a [`CqInit`](crate::CqInit) to
    /// attach a CQ.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn create_comp_channel(&self) -> Result<CompChannel> {
        let handle = self.raw().create_comp_channel()?;
        let ready = self.raw().comp_channel_waitable(handle).inspect_err(|_| {
            destroyed(self.raw().destroy_comp_channel(handle));
        })?;
        let (context, cqs) = (self.clone(), Mutex::default());
        Ok(CompChannel(Arc::new(Inner { context, handle, ready, cqs })))
    }
}

impl CompChannel {
    /// Returns the CQ of the next event without blocking, or `None` if the channel is empty. The
    /// event does not have to be acknowledged.
    pub fn poll(&self) -> Result<Option<Cq>> {
        while let Some(handle) = self.0.context.raw().get_cq_event(self.0.handle)? {
            if let Some(cq) = self.0.cqs.lock().get(&handle).and_then(Weak::upgrade) {
                return Ok(Some(Cq(cq)));
            }
        }
        Ok(None)
    }

    /// Waits for the next event and returns its CQ. Fails with `TimedOut` if `timeout` expires
    /// first; `None` waits indefinitely.
    #[doc(alias = "ibv_get_cq_event", alias = "ibv_ack_cq_events")]
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Cq> {
        block_on(self.next(Deadline::new(self.0.context.provider(), timeout.into())))
    }

    pub(crate) async fn next(&self, mut deadline: Deadline<'_>) -> Result<Cq> {
        deadline.poll_until(&*self.0.ready, "a completion event", || self.poll()).await
    }

    /// Returns the context that the channel was created in.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Returns a file descriptor that is readable while an event is queued, or `None` in simulated
    /// time. Poll the descriptor, but do not read from it.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.ready.fd()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        destroyed(self.context.raw().destroy_comp_channel(self.handle));
    }
}

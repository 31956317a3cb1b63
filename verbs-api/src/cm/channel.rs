//! CM event channels.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{CmId, Event};
use crate::host::{Deadline, block_on};
use crate::raw::{Cm, CmChannelHandle, CmEvent, Waitable};
use crate::verbs::destroyed;
use crate::{CmEventKind, Host, PortSpace, QpType, Result};

/// A channel that delivers the events of any number of [`CmId`]s.
///
/// An id's own QP changes state when the corresponding event is taken from the channel. The program
/// must therefore keep calling [`poll`](Self::poll) or [`wait`](Self::wait).
#[doc(alias = "rdma_event_channel")]
#[derive(Clone)]
pub struct EventChannel(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub host: Host,
    pub cm: Arc<dyn Cm>,
    pub handle: CmChannelHandle,
    ready: Arc<dyn Waitable>,
    /// Keeps events in order: it is held from taking an event until the event has been applied to
    /// its id. It is `None` if the backend runs one thread at a time.
    order: Option<Mutex<()>>,
}

object!(EventChannel: handle);

impl Host {
    /// Creates an event channel for event-driven CM ids.
    #[doc(alias = "rdma_create_event_channel")]
    pub fn create_event_channel(&self) -> Result<EventChannel> {
        let cm = self.provider().cm()?;
        let handle = cm.create_channel()?;
        let ready = cm.channel_waitable(handle).inspect_err(|_| {
            destroyed(cm.destroy_channel(handle));
        })?;
        let order = (!self.provider().takes_turns()).then(Mutex::default);
        Ok(EventChannel(Arc::new(Inner { host: self.clone(), cm, handle, ready, order })))
    }
}

impl EventChannel {
    /// Creates an event-driven id on this channel, with the default transport of `port_space`.
    #[doc(alias = "rdma_create_id")]
    pub fn create_id(&self, port_space: PortSpace) -> Result<CmId> {
        CmId::create(self, false, port_space, port_space.qp_type())
    }

    /// Creates an event-driven id in [`PortSpace::Ib`], which allows any transport.
    pub fn create_ib_id(&self, qp_type: QpType) -> Result<CmId> {
        CmId::create(self, false, PortSpace::Ib, qp_type)
    }

    /// Returns the next event without blocking, or `None` if the channel is empty.
    pub fn poll(&self) -> Result<Option<Event>> {
        let _order = self.0.order.as_ref().map(Mutex::lock);
        while let Some(raw) = self.0.cm.get_event(self.0.handle)? {
            if let found @ Some(_) = self.deliver(raw) {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Applies an event to its id. Returns `None` if the id has been dropped or suppresses the
    /// event.
    fn deliver(&self, raw: CmEvent) -> Option<Event> {
        let registry = self.0.host.cm_registry();
        if raw.kind != CmEventKind::CONNECT_REQUEST {
            let id = registry.find(raw.id)?;
            return Some(Event { raw: id.on_event(raw)?, id, listener: None });
        }
        let listener = raw.listener.and_then(|listener| registry.find(listener));
        if listener.is_none() {
            destroyed(self.0.cm.destroy_id(raw.id));
        }
        Some(Event { id: listener.as_ref()?.child(self, &raw), raw, listener })
    }

    /// Waits for the next event and returns it. Fails with `TimedOut` if `timeout` expires first;
    /// `None` waits indefinitely.
    #[doc(alias = "rdma_get_cm_event")]
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Event> {
        let mut deadline = Deadline::new(&**self.0.host.provider(), timeout.into());
        block_on(self.wait_until(&mut deadline, "a CM event"))
    }

    pub(crate) async fn wait_until(
        &self,
        deadline: &mut Deadline<'_>,
        awaited: &str,
    ) -> Result<Event> {
        deadline.poll_until(self.ready(), awaited, || self.poll()).await
    }

    /// Returns the host that the channel belongs to.
    pub fn host(&self) -> &Host {
        &self.0.host
    }

    pub(crate) fn ready(&self) -> &dyn Waitable {
        &*self.0.ready
    }

    /// Returns a file descriptor that is readable while an event is queued, or `None` in simulated
    /// time. Poll the descriptor, but do not read from it.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.ready.fd()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        destroyed(self.cm.destroy_channel(self.handle));
    }
}

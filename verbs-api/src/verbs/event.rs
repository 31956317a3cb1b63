//! Asynchronous events.
//!
//! The safe layer needs two events itself: `CQ_ERR` to end the waits on a CQ that has overrun, and
//! `QP_LAST_WQE_REACHED` to drain a QP. A device offers no way to look at an event without taking
//! it. So the events that the safe layer takes are queued here until the program asks for them.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::event_fd::EventFd;
use super::{Context, Cq, Qp, Srq, cq};
use crate::host::{Deadline, Notify, block_on};
use crate::raw::{AsyncEvent, CqHandle, Element, QpHandle};
use crate::{AsyncEventKind, QpState, Result};

/// The maximum number of events that a context queues. Beyond it, the oldest are dropped.
const MAX_QUEUED: usize = 1 << 16;

/// A context's queued events, and the objects that its events are about.
#[derive(Default)]
pub(super) struct EventQueue {
    state: Mutex<State>,
    /// The descriptor, once the program has asked for it.
    fd: OnceLock<EventFd>,
    notify: Notify,
}

#[derive(Default)]
struct State {
    queued: VecDeque<AsyncEvent>,
    /// The maps are never iterated, so their order cannot affect a simulation.
    qps: FxHashMap<QpHandle, QpRecord>,
    cqs: FxHashMap<CqHandle, Weak<cq::Inner>>,
    /// Whether the device raises `QP_LAST_WQE_REACHED`, once that is known.
    raises_last_wqe: Option<bool>,
}

#[derive(Default)]
struct QpRecord {
    qp_num: u32,
    last_wqe_reached: bool,
    /// Whether a reset or a drop is moving the QP through the error state.
    stopping: bool,
    /// The number of such moves whose `QP_LAST_WQE_REACHED` has not been taken from the device.
    hidden_last_wqes: u32,
}

impl QpRecord {
    /// Records a `QP_LAST_WQE_REACHED`, and returns whether the program gets it.
    ///
    /// A device need not raise the event if the reset follows at once. So the count alone never
    /// hides an event from a program whose QP has failed since.
    fn on_last_wqe(&mut self, is_in_error: impl FnOnce() -> bool) -> bool {
        let hidden = self.hidden_last_wqes > 0 && (self.stopping || !is_in_error());
        self.hidden_last_wqes -= u32::from(hidden);
        self.last_wqe_reached |= self.stopping || !hidden;
        !hidden
    }
}

impl EventQueue {
    /// Calls `change` on the queued events, and keeps the descriptor in step with them.
    fn with_queued<T>(&self, change: impl FnOnce(&mut VecDeque<AsyncEvent>) -> T) -> T {
        let queued = &mut self.state.lock().queued;
        let outcome = change(queued);
        if let Some(fd) = self.fd.get() {
            fd.queued.set(!queued.is_empty());
        }
        outcome
    }

    pub fn add_qp(&self, handle: QpHandle, qp_num: u32) {
        self.state.lock().qps.insert(handle, QpRecord { qp_num, ..QpRecord::default() });
    }

    pub fn add_cq(&self, handle: CqHandle, cq: Weak<cq::Inner>) {
        self.state.lock().cqs.insert(handle, cq);
    }

    /// Forgets an object that is about to be destroyed, and discards its events as a device does.
    pub fn remove(&self, element: Element) {
        self.with_queued(|queued| queued.retain(|event| event.element != element));
        let mut state = self.state.lock();
        match element {
            Element::Qp(handle) => drop(state.qps.remove(&handle)),
            Element::Cq(handle) => drop(state.cqs.remove(&handle)),
            _ => {}
        }
    }

    /// Returns whether `QP_LAST_WQE_REACHED` is still to come for a QP in the error state.
    pub fn expects_last_wqe(&self, qp: QpHandle) -> bool {
        let state = self.state.lock();
        state.raises_last_wqe != Some(false)
            && state.qps.get(&qp).is_some_and(|qp| !qp.last_wqe_reached)
    }

    /// Records that a wait for `QP_LAST_WQE_REACHED` timed out. Unless the device has raised the
    /// event before, later waits are skipped until it does.
    pub fn last_wqe_missed(&self) {
        self.state.lock().raises_last_wqe.get_or_insert(false);
    }

    /// Records that a reset or a drop is about to move a QP to the error state. The program did not
    /// ask for that, so it does not get the `QP_LAST_WQE_REACHED`.
    pub fn hide_last_wqe(&self, qp: QpHandle) {
        if let Some(qp) = self.state.lock().qps.get_mut(&qp) {
            qp.stopping = true;
            qp.hidden_last_wqes = qp.hidden_last_wqes.saturating_add(1);
        }
    }

    /// Records that a QP has been reset, so that its next drain waits for a new event.
    pub fn clear_last_wqe(&self, qp: QpHandle) {
        if let Some(qp) = self.state.lock().qps.get_mut(&qp) {
            (qp.last_wqe_reached, qp.stopping) = (false, false);
        }
    }
}

impl Context {
    /// Returns the next asynchronous event without blocking, or `None` if there is none. The event
    /// does not have to be acknowledged.
    pub fn poll_event(&self) -> Result<Option<AsyncEvent>> {
        let queued = self.event_queue().with_queued(VecDeque::pop_front);
        queued.map_or_else(|| self.take_event(), |event| Ok(Some(event)))
    }

    /// Waits for the next asynchronous event and returns it. Fails with `TimedOut` if `timeout`
    /// expires first; `None` waits indefinitely.
    #[doc(alias = "ibv_get_async_event", alias = "ibv_ack_async_event")]
    pub fn wait_event(&self, timeout: impl Into<Option<Duration>>) -> Result<AsyncEvent> {
        block_on(self.next_event(Deadline::new(self.provider(), timeout.into())))
    }

    pub(crate) async fn next_event(&self, mut deadline: Deadline<'_>) -> Result<AsyncEvent> {
        const AWAITED: &str = "an asynchronous event";
        if self.provider().takes_turns() {
            return deadline.poll_until(self.events(), AWAITED, || self.poll_event()).await;
        }
        let waiter = self.event_queue().notify.register(self.provider())?;
        loop {
            waiter.clear();
            if let Some(event) = self.poll_event()? {
                return Ok(event);
            }
            deadline.sleep(&[self.events(), waiter.flag()], AWAITED).await?;
        }
    }

    /// Returns a file descriptor that is readable while an asynchronous event is queued, or `None`
    /// in simulated time. Poll the descriptor, but do not read from it.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        let queue = self.event_queue();
        if queue.fd.get().is_none() {
            let fd = EventFd::new(self)?;
            queue.with_queued(|_| queue.fd.get_or_init(|| fd));
        }
        queue.fd.get().map(EventFd::fd)
    }

    /// Returns whether the safe layer may take events from the device. In a simulation that would
    /// switch threads.
    pub(super) fn collects_events(&self) -> bool {
        !self.provider().takes_turns()
    }

    /// Moves the device's events to the queue, if that is allowed.
    pub(super) fn collect_events(&self) -> Result<()> {
        let queue = self.event_queue();
        while self.collects_events()
            && let Some(event) = self.take_event()?
        {
            let lost = queue.with_queued(|queued| {
                queued.push_back(event);
                (queued.len() > MAX_QUEUED).then(|| queued.pop_front())
            });
            queue.notify.notify_waiters();
            if let Some(event) = lost.flatten() {
                tracing::warn!(?event, "{MAX_QUEUED} events are unread, so the oldest is dropped");
            }
        }
        Ok(())
    }

    /// Takes events from the device until one is for the program.
    fn take_event(&self) -> Result<Option<AsyncEvent>> {
        while let Some(event) = self.raw().get_async_event()? {
            if let Some(event) = self.record_event(event) {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    /// Records what an event says about its object, and returns it if it is for the program.
    fn record_event(&self, mut event: AsyncEvent) -> Option<AsyncEvent> {
        let mut state = self.event_queue().state.lock();
        match event.element {
            Element::Qp(handle) => {
                let is_last_wqe = event.kind == AsyncEventKind::QP_LAST_WQE_REACHED;
                if is_last_wqe {
                    state.raises_last_wqe = Some(true);
                }
                if let Some(qp) = state.qps.get_mut(&handle) {
                    let state = || self.raw().query_qp(handle).ok().and_then(|attr| attr.state);
                    let is_in_error = || state().is_none_or(|state| state == QpState::Error);
                    if is_last_wqe && !qp.on_last_wqe(is_in_error) {
                        return None;
                    }
                    event.qp_num = Some(qp.qp_num);
                }
            }
            Element::Cq(handle) if event.kind == AsyncEventKind::CQ_ERR => {
                let cq = state.cqs.get(&handle).and_then(Weak::upgrade);
                drop(state);
                cq.inspect(|cq| cq.mark_overrun());
            }
            _ => {}
        }
        Some(event)
    }
}

impl AsyncEvent {
    /// Returns whether the event refers to `object`, which is a `&Qp`, `&Cq` or `&Srq`. The object
    /// must belong to the context that reported the event.
    pub fn is_about(&self, object: impl Into<Element>) -> bool {
        self.element == object.into()
    }

    /// Returns the number of the QP that the event refers to. Returns `None` if it refers to
    /// something else, or did not come from a [`Context`] that still had the QP.
    pub fn qp_num(&self) -> Option<u32> {
        self.qp_num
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

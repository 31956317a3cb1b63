//! Completion queues.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use parking_lot::{Mutex, MutexGuard};

use super::cq_state::CqState;
use super::{CompChannel, Completion, Context, Pd, destroyed};
use crate::host::Notify;
use crate::raw::{CqDesc, CqHandle, Element, Verbs, Wc};
use crate::{Error, ErrorKind, Result};

/// The maximum number of completions to take from the device in one call.
const BATCH: usize = 16;

/// The parameters for creating a completion queue. A plain number of entries converts to this type.
#[doc(alias = "ibv_cq_init_attr_ex")]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CqInit {
    /// The minimum number of completions that the CQ must hold.
    pub entries: u32,
    /// A completion channel to share with other CQs. With `None` the CQ gets a private channel,
    /// which [`Cq::wait`] requires.
    pub channel: Option<CompChannel>,
    /// The interrupt vector for the CQ's completion events.
    pub comp_vector: u32,
    /// Whether completions carry a timestamp.
    pub timestamps: bool,
    /// The parent domain whose allocator provides the CQ's memory.
    pub parent_domain: Option<Pd>,
}

impl CqInit {
    /// Describes a CQ of at least `entries` completions, with a private channel and no options.
    pub fn new(entries: u32) -> Self {
        Self { entries, channel: None, comp_vector: 0, timestamps: false, parent_domain: None }
    }

    setters!(cloned channel: CompChannel, parent_domain: Pd);
    setters!(comp_vector: u32, timestamps: bool);
}

impl From<u32> for CqInit {
    fn from(entries: u32) -> Self {
        Self::new(entries)
    }
}

/// A completion queue. Any number of threads may poll it and wait on it.
///
/// Completions that are still in the CQ when their QP is reset or destroyed are never returned.
#[doc(alias = "ibv_cq", alias = "ibv_cq_ex")]
#[derive(Clone)]
pub struct Cq(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub context: Context,
    pub handle: CqHandle,
    entries: AtomicU32,
    pub channel: CompChannel,
    pub init: CqInit,
    /// The lock is held from polling the device until the completions' requests have left their
    /// tables, because that must happen in the CQ's order. It is taken before a table's lock.
    pub state: Mutex<CqState>,
    /// Whether the backend runs one thread at a time. An empty poll may then switch threads, so
    /// `state` must not be locked during the poll.
    pub takes_turns: bool,
    /// Whether the device has raised `CQ_ERR`.
    pub overrun: AtomicBool,
    pub notify: Notify,
}

object!(Cq: handle, entries);

impl Context {
    /// Creates a completion queue. `init` is a number of entries or a [`CqInit`].
    #[doc(alias = "ibv_create_cq", alias = "ibv_create_cq_ex")]
    pub fn create_cq(&self, init: impl Into<CqInit>) -> Result<Cq> {
        let init = init.into();
        let channel = init.channel.clone().map_or_else(|| self.create_comp_channel(), Ok)?;
        self.check_same(&channel.0.context, "completion channel", "create_cq")?;
        let desc = CqDesc::new(init.entries).channel(channel.0.handle);
        let mut desc = desc.comp_vector(init.comp_vector).timestamps(init.timestamps);
        if let Some(pd) = &init.parent_domain {
            self.check_same(pd.context(), "parent domain", "create_cq")?;
            desc.parent_domain = Some(pd.handle());
        }
        let info = self.raw().create_cq(&desc)?;
        let cq = Arc::new(Inner {
            context: self.clone(),
            handle: info.handle,
            entries: info.entries.into(),
            channel,
            init,
            state: Mutex::default(),
            takes_turns: self.provider().takes_turns(),
            overrun: false.into(),
            notify: Notify::default(),
        });
        cq.channel.0.cqs.lock().insert(info.handle, Arc::downgrade(&cq));
        self.event_queue().add_cq(info.handle, Arc::downgrade(&cq));
        Ok(Cq(cq))
    }
}

impl Cq {
    /// Returns the next completion without blocking, or `None` if the CQ is empty.
    #[doc(alias = "ibv_poll_cq", alias = "ibv_start_poll")]
    #[inline]
    pub fn poll(&self) -> Result<Option<Completion>> {
        let (cq, mut wcs) = (&*self.0, [Wc::default()]);
        loop {
            let (taken, mut state) = cq.take(&mut wcs, |verbs, cq, wcs| verbs.poll_cq(cq, wcs))?;
            if state.must_sort() {
                state.sort(&cq.context, &wcs[..taken], cq.init.timestamps);
                match state.pop() {
                    None if taken > 0 => {}
                    found => return Ok(found),
                }
            } else if taken == 0 {
                return Ok(None);
            } else if let Some(entry) = state.tables.complete(&cq.context, wcs[0].wr_id) {
                drop(state);
                return Ok(Some(Completion::new(&cq.context, &wcs[0], cq.init.timestamps, entry)));
            }
        }
    }

    /// Appends up to `max` completions to `out` without blocking, and returns how many it appended.
    pub fn poll_many(&self, out: &mut Vec<Completion>, max: usize) -> Result<usize> {
        let (cq, mut wcs, before) = (&*self.0, [Wc::default(); BATCH], out.len());
        loop {
            let missing = max - (out.len() - before);
            let wanted = BATCH.min(missing);
            let (taken, mut state) =
                cq.take(&mut wcs[..wanted], |verbs, cq, wcs| verbs.poll_cq(cq, wcs))?;
            if state.must_sort() {
                state.sort(&cq.context, &wcs[..taken], cq.init.timestamps);
                out.extend(std::iter::from_fn(|| state.pop()).take(missing));
            } else {
                out.extend(wcs[..taken].iter().filter_map(|wc| {
                    let entry = state.tables.complete(&cq.context, wc.wr_id)?;
                    Some(Completion::new(&cq.context, wc, cq.init.timestamps, entry))
                }));
            }
            if taken < wanted || out.len() - before == max {
                return Ok(out.len() - before);
            }
        }
    }

    /// Arms the CQ, so that the next completion raises one event on its channel. With
    /// `solicited_only`, only a solicited or failed completion raises it.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.0.context.raw().req_notify_cq(self.0.handle, solicited_only)
    }

    /// Returns the CQ's completion channel, whose descriptor can be added to an event loop.
    pub fn channel(&self) -> &CompChannel {
        &self.0.channel
    }

    /// Returns the number of completions that the CQ can hold.
    pub fn capacity(&self) -> u32 {
        self.0.capacity()
    }

    /// Resizes the CQ to hold at least `entries` completions. The completions in it are preserved.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&self, entries: u32) -> Result<()> {
        let entries = self.0.context.raw().resize_cq(self.0.handle, entries)?;
        self.0.entries.store(entries, Ordering::Relaxed);
        Ok(())
    }

    /// Returns the context that the CQ was created in.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Returns the raw handle, for calls on [`Context::verbs`].
    pub fn handle(&self) -> CqHandle {
        self.0.handle
    }
}

impl Inner {
    pub fn capacity(&self) -> u32 {
        self.entries.load(Ordering::Relaxed)
    }

    /// Polls the device through `poll`. Returns the number of completions, and the lock under which
    /// to look up their requests.
    #[inline]
    fn take(
        &self,
        wcs: &mut [Wc],
        poll: impl Fn(&dyn Verbs, CqHandle, &mut [Wc]) -> Result<usize>,
    ) -> Result<(usize, MutexGuard<'_, CqState>)> {
        if self.takes_turns {
            let taken = poll(self.context.raw(), self.handle, wcs)?;
            return Ok((taken, self.state.lock()));
        }
        let mut state = self.state.lock();
        let taken = poll(self.context.raw(), self.handle, wcs)?;
        state.count(taken, wcs.len());
        Ok((taken, state))
    }

    /// Takes at least the completions that the device has now, through `poll`, and returns their
    /// number. Each goes to its submission or to the backlog.
    ///
    /// Fails if the backlog is longer than the CQ, which would have overrun the device's CQ.
    pub fn collect(
        &self,
        poll: impl Fn(&dyn Verbs, CqHandle, &mut [Wc]) -> Result<usize>,
    ) -> Result<usize> {
        let (capacity, mut wcs, mut total) = (self.capacity() as usize, [Wc::default(); BATCH], 0);
        if self.state.lock().backlog_len() > capacity {
            let why = format!("more than the CQ's {capacity} completions are waiting to be polled");
            return Err(Error::new(ErrorKind::Exhausted, why).in_verb("poll_cq"));
        }
        loop {
            let (taken, mut state) = self.take(&mut wcs, &poll)?;
            let before = state.backlog_len();
            state.sort(&self.context, &wcs[..taken], self.init.timestamps);
            let has_grown = state.backlog_len() > before;
            drop(state);
            if has_grown {
                self.notify.notify_waiters();
            }
            total += taken;
            if taken < BATCH || total > capacity {
                return Ok(total);
            }
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.wake_dispatchers();
        self.channel.0.cqs.lock().remove(&self.handle);
        self.context.event_queue().remove(Element::Cq(self.handle));
        destroyed(self.context.raw().destroy_cq(self.handle));
    }
}

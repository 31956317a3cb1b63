//! Completion queues.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::shared_wr_table::WrTableCache;
use super::{CompChannel, Completion, Context, Pd, destroyed};
use crate::host::{Deadline, Mode, Notify, block_on};
use crate::raw::{CqDesc, CqHandle, Waitable, Wc};
use crate::{Error, Result};

/// The maximum number of completions to take from the device in one call.
const BATCH: usize = 16;

/// The time for which a wait polls before it sleeps. It is roughly the cost of sleeping and being
/// woken.
const SPIN: Duration = Duration::from_micros(30);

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
    context: Context,
    handle: CqHandle,
    entries: AtomicU32,
    channel: CompChannel,
    init: CqInit,
    /// The lock is held from polling the device until the completions' requests have left their
    /// tables, because that must happen in the CQ's order.
    tables: Mutex<WrTableCache>,
    /// Whether the backend runs one thread at a time. An empty poll may then switch threads, so
    /// `tables` must not be locked during the poll.
    takes_turns: bool,
    notify: Notify,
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
            tables: Mutex::default(),
            takes_turns: self.provider().takes_turns(),
            notify: Notify::default(),
        });
        cq.channel.0.cqs.lock().insert(info.handle, Arc::downgrade(&cq));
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
            let Some((_, mut tables)) = cq.take(&mut wcs)? else { return Ok(None) };
            if let Some(entry) = tables.complete(&cq.context, wcs[0].wr_id) {
                drop(tables);
                return Ok(Some(Completion::new(&cq.context, &wcs[0], cq.init.timestamps, entry)));
            }
        }
    }

    /// Appends up to `max` completions to `out` without blocking, and returns how many it appended.
    pub fn poll_many(&self, out: &mut Vec<Completion>, max: usize) -> Result<usize> {
        let (cq, mut wcs, before) = (&*self.0, [Wc::default(); BATCH], out.len());
        loop {
            let wanted = BATCH.min(max - (out.len() - before));
            let Some((taken, mut tables)) = cq.take(&mut wcs[..wanted])? else { break };
            out.extend(wcs[..taken].iter().filter_map(|wc| {
                let entry = tables.complete(&cq.context, wc.wr_id)?;
                Some(Completion::new(&cq.context, wc, cq.init.timestamps, entry))
            }));
            if taken < wanted || out.len() - before == max {
                break;
            }
        }
        Ok(out.len() - before)
    }

    /// Waits for the next completion and returns it. Fails with `TimedOut` if `timeout` expires
    /// first; `None` waits indefinitely.
    ///
    /// The call polls briefly, and then sleeps on the CQ's channel. It fails with `InvalidInput` if
    /// the CQ was created on a shared channel, because it would consume the events of the other
    /// CQs. Use [`CompChannel::wait`] in that case.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        block_on(self.next(Deadline::new(self.0.context.provider(), timeout.into())))
    }

    pub(crate) async fn next(&self, deadline: Deadline<'_>) -> Result<Completion> {
        if self.0.init.channel.is_some() {
            return Err(invalid!("poll_cq", "the CQ shares its channel: wait on the channel"));
        }
        let outcome = self.wait_until(deadline, None, "a completion", |_| self.poll()).await;
        outcome.map_err(|error| self.explain(error))
    }

    /// Extends the error of a failed wait with the reason why no completion could arrive, if the
    /// backend knows one.
    #[cold]
    fn explain(&self, error: Error) -> Error {
        let Some(cause) = self.0.context.raw().explain_cq(self.0.handle) else { return error };
        let why = format!("{cause}; {}", error.explanation());
        error.explained(why)
    }

    /// Calls `check` until it returns a value, and sleeps while neither the CQ nor `also` is ready.
    ///
    /// `check` may return `None` only after it has found the CQ empty. If its argument is true, it
    /// must also have drained `also`.
    pub(crate) async fn wait_until<T>(
        &self,
        mut deadline: Deadline<'_>,
        also: Option<&dyn Waitable>,
        awaited: &str,
        mut check: impl FnMut(bool) -> Result<Option<T>>,
    ) -> Result<T> {
        let (cq, provider) = (&*self.0, self.0.context.provider());
        let spins = !cq.takes_turns && deadline.mode() == Mode::Blocking;
        let mut spin = Deadline::new(provider, Some(SPIN));
        loop {
            if let Some(found) = check(false)? {
                return Ok(found);
            }
            if !spins || spin.is_expired() || deadline.is_expired() {
                break;
            }
        }
        let waiter = cq.notify.register(provider)?;
        let on = [&*cq.channel.0.ready, waiter.flag(), also.unwrap_or(waiter.flag())];
        loop {
            waiter.clear();
            while cq.context.raw().get_cq_event(cq.channel.0.handle)?.is_some() {}
            // A completion that arrived before the CQ was armed raises no event, so the check must
            // come after arming.
            self.arm(false)?;
            if let Some(found) = check(true)? {
                return Ok(found);
            }
            deadline.sleep(&on[..2 + usize::from(also.is_some())], awaited).await?;
            if let Some(found) = check(false)? {
                return Ok(found);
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
        self.0.entries.load(Ordering::Relaxed)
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
    /// Polls the device. If there are completions, returns their number and the lock under which to
    /// look up their requests.
    #[inline]
    fn take(&self, wcs: &mut [Wc]) -> Result<Option<(usize, MutexGuard<'_, WrTableCache>)>> {
        let mut poll = || self.context.raw().poll_cq(self.handle, wcs);
        if self.takes_turns {
            let taken = poll()?;
            Ok((taken > 0).then(|| (taken, self.tables.lock())))
        } else {
            let (tables, taken) = (self.tables.lock(), poll()?);
            Ok((taken > 0).then_some((taken, tables)))
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.channel.0.cqs.lock().remove(&self.handle);
        destroyed(self.context.raw().destroy_cq(self.handle));
    }
}

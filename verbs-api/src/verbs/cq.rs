//! Completion queues.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::ledger::Recent;
use super::{CompChannel, Completion, Context, Pd, destroyed};
use crate::host::{Baton, Deadline, Mode, block};
use crate::raw::{CqDesc, CqHandle, Waitable, Wc};
use crate::{Error, Result};

/// The most completions taken from the device in one call.
const BATCH: usize = 16;

/// How long a wait polls before it sleeps: about what going to sleep and waking up would cost.
const SPIN: Duration = Duration::from_micros(30);

/// A completion queue to make. A plain number converts to one.
#[doc(alias = "ibv_cq_init_attr_ex")]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CqInit {
    /// The least number of completions that it must hold.
    pub entries: u32,
    /// The channel that it shares with other CQs. With `None` it gets one of its own.
    pub channel: Option<CompChannel>,
    /// The interrupt vector of its events.
    pub comp_vector: u32,
    /// Whether its completions carry the time.
    pub timestamps: bool,
    /// The parent domain whose allocator holds its entries.
    pub parent_domain: Option<Pd>,
}

impl CqInit {
    /// A plain CQ of at least `entries`.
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
/// Completions that a QP leaves behind when it is reset or destroyed are never reported.
#[doc(alias = "ibv_cq", alias = "ibv_cq_ex")]
#[derive(Clone)]
pub struct Cq(pub(super) Arc<Inner>);

pub(super) struct Inner {
    context: Context,
    handle: CqHandle,
    entries: AtomicU32,
    channel: CompChannel,
    init: CqInit,
    /// Held from a poll until its requests are retired, which must happen in the CQ's order.
    order: Mutex<Recent>,
    /// Whether only one thread runs at a time. An empty poll then yields, so it must not hold `order`.
    takes_turns: bool,
    baton: Baton,
}

object!(Cq: handle, entries);

impl Context {
    /// Makes a completion queue from a number of entries, or a [`CqInit`].
    #[doc(alias = "ibv_create_cq", alias = "ibv_create_cq_ex")]
    pub fn create_cq(&self, init: impl Into<CqInit>) -> Result<Cq> {
        let init = init.into();
        let channel = init.channel.clone().map_or_else(|| self.create_comp_channel(), Ok)?;
        self.owns(&channel.0.context, "completion channel", "create_cq")?;
        let desc = CqDesc::new(init.entries).channel(channel.0.handle);
        let mut desc = desc.comp_vector(init.comp_vector).timestamps(init.timestamps);
        if let Some(pd) = &init.parent_domain {
            self.owns(pd.context(), "parent domain", "create_cq")?;
            desc.parent_domain = Some(pd.handle());
        }
        let info = self.raw().create_cq(&desc)?;
        let cq = Arc::new(Inner {
            context: self.clone(),
            handle: info.handle,
            entries: info.entries.into(),
            channel,
            init,
            order: Mutex::default(),
            takes_turns: self.provider().takes_turns(),
            baton: Baton::default(),
        });
        cq.channel.0.cqs.lock().insert(info.handle, Arc::downgrade(&cq));
        Ok(Cq(cq))
    }
}

impl Cq {
    /// Takes the next completion, if there is one.
    #[doc(alias = "ibv_poll_cq", alias = "ibv_start_poll")]
    #[inline(always)]
    pub fn poll(&self) -> Result<Option<Completion>> {
        let (cq, mut wcs) = (&*self.0, [Wc::default()]);
        loop {
            let Some((_, mut order)) = cq.take(&mut wcs)? else { return Ok(None) };
            let ([wc], ticket) = (&wcs, wcs[0].wr_id);
            let Some(mut book) = order.book(&cq.context, ticket) else { continue };
            let Some(entry) = book.retire(ticket).map(ManuallyDrop::new) else { continue };
            drop(book);
            drop(order);
            return Ok(Some(Completion::new(&cq.context, wc, cq.init.timestamps, entry)));
        }
    }

    /// [`poll`](Self::poll), where a call is better than a copy of it.
    #[inline(never)]
    pub(crate) fn look(&self) -> Result<Option<Completion>> {
        self.poll()
    }

    /// Appends up to `max` completions to `out`, and gives their number.
    pub fn poll_many(&self, out: &mut Vec<Completion>, max: usize) -> Result<usize> {
        let (cq, mut wcs, before) = (&*self.0, [Wc::default(); BATCH], out.len());
        loop {
            let wanted = BATCH.min(max - (out.len() - before));
            let Some((taken, mut order)) = cq.take(&mut wcs[..wanted])? else { break };
            out.extend(wcs[..taken].iter().filter_map(|wc| {
                let entry = ManuallyDrop::new(order.book(&cq.context, wc.wr_id)?.retire(wc.wr_id)?);
                Some(Completion::new(&cq.context, wc, cq.init.timestamps, entry))
            }));
            if taken < wanted || out.len() - before == max {
                break;
            }
        }
        Ok(out.len() - before)
    }

    /// Takes the next completion, waiting up to `timeout`, or for ever with `None`.
    ///
    /// It polls briefly and then sleeps. A CQ on a shared channel cannot do this, for it would take
    /// the events of the others: wait on that channel.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        block(self.next(Deadline::new(self.0.context.provider(), timeout.into())))
    }

    pub(crate) async fn next(&self, deadline: Deadline<'_>) -> Result<Completion> {
        if self.0.init.channel.is_some() {
            return Err(invalid!("poll_cq", "the CQ shares its channel: wait on the channel"));
        }
        let outcome = self.wait_until(deadline, None, "a completion", |_| self.look()).await;
        outcome.map_err(|error| self.explain(error))
    }

    /// Adds to the error of a wait why no completion could have come.
    #[cold]
    fn explain(&self, error: Error) -> Error {
        let Some(cause) = self.0.context.raw().explain_cq(self.0.handle) else { return error };
        let why = format!("{cause}; {}", error.explanation());
        error.explained(why)
    }

    /// Calls `look` until it finds something, sleeping while neither the CQ nor `also` is ready.
    ///
    /// `look` finds nothing only if it has emptied the CQ, and `also` too if its argument is true.
    pub(crate) async fn wait_until<T>(
        &self,
        mut deadline: Deadline<'_>,
        also: Option<&dyn Waitable>,
        awaited: &str,
        mut look: impl FnMut(bool) -> Result<Option<T>>,
    ) -> Result<T> {
        let (cq, provider) = (&*self.0, self.0.context.provider());
        let spins = !cq.takes_turns && deadline.mode() == Mode::Blocking;
        let mut spin = Deadline::new(provider, Some(SPIN));
        loop {
            if let Some(found) = look(false)? {
                return Ok(found);
            }
            if !spins || spin.is_over() || deadline.is_over() {
                break;
            }
        }
        let sleeper = cq.baton.enter(provider)?;
        let on = [&*cq.channel.0.ready, sleeper.flag(), also.unwrap_or(sleeper.flag())];
        loop {
            sleeper.take();
            while cq.context.raw().get_cq_event(cq.channel.0.handle)?.is_some() {}
            // What arrived before the CQ was armed raises no event, so look only afterwards.
            self.arm(false)?;
            if let Some(found) = look(true)? {
                return Ok(found);
            }
            deadline.pause(&on[..2 + usize::from(also.is_some())], awaited).await?;
            if let Some(found) = look(false)? {
                return Ok(found);
            }
        }
    }

    /// Asks for one event on its channel at the next completion, or the next solicited or failed one.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.0.context.raw().req_notify_cq(self.0.handle, solicited_only)
    }

    /// Where its events go. This has the descriptor for an event loop.
    pub fn channel(&self) -> &CompChannel {
        &self.0.channel
    }

    /// The number of completions that it holds.
    pub fn capacity(&self) -> u32 {
        self.0.entries.load(Ordering::Relaxed)
    }

    /// Makes it hold at least `entries`, keeping its completions.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&self, entries: u32) -> Result<()> {
        let entries = self.0.context.raw().resize_cq(self.0.handle, entries)?;
        self.0.entries.store(entries, Ordering::Relaxed);
        Ok(())
    }

    /// The context that it was made in.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Its name in [`Context::verbs`].
    pub fn handle(&self) -> CqHandle {
        self.0.handle
    }
}

impl Inner {
    /// Polls the device. If it has completions, gives their number and the right to retire them.
    #[inline(always)]
    fn take(&self, wcs: &mut [Wc]) -> Result<Option<(usize, MutexGuard<'_, Recent>)>> {
        let mut poll = || self.context.raw().poll_cq(self.handle, wcs);
        if self.takes_turns {
            let taken = poll()?;
            Ok((taken > 0).then(|| (taken, self.order.lock())))
        } else {
            let (order, taken) = (self.order.lock(), poll()?);
            Ok((taken > 0).then_some((taken, order)))
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.channel.0.cqs.lock().remove(&self.handle);
        destroyed(self.context.raw().destroy_cq(self.handle));
    }
}

//! Waits on a completion queue.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::cq::Inner;
use super::{Completion, Cq};
use crate::host::{Deadline, Mode, block_on};
use crate::raw::Waitable;
use crate::{Error, Result};

/// The time for which a wait polls before it sleeps. It is roughly the cost of sleeping and being
/// woken.
pub(super) const SPIN: Duration = Duration::from_micros(30);

impl Cq {
    /// Waits for the next completion and returns it. Fails with `TimedOut` if `timeout` expires
    /// first; `None` waits indefinitely.
    ///
    /// The call polls briefly, and then sleeps on the CQ's channel. It fails with `InvalidInput` if
    /// the CQ was created on a shared channel, because it would consume the events of the other
    /// CQs. Use [`CompChannel::wait`](crate::CompChannel::wait) in that case.
    ///
    /// If the CQ has overrun, the call fails with `EOVERFLOW` once the CQ is empty.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        block_on(self.next(Deadline::new(self.context().provider(), timeout.into())))
    }

    pub(crate) async fn next(&self, deadline: Deadline<'_>) -> Result<Completion> {
        self.wait_for(deadline, || self.poll()).await
    }

    /// Calls `poll` until it returns a value, and sleeps while the CQ is empty. Fails if the CQ has
    /// overrun.
    pub(crate) async fn wait_for<T>(
        &self,
        deadline: Deadline<'_>,
        mut poll: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        self.0.check_private_channel()?;
        // This poll spares a ready CQ the look at its history, which a simulation does not keep.
        if !self.0.takes_turns
            && let Some(found) = poll()?
        {
            return Ok(found);
        }
        let events = self.0.overrun_events();
        self.wait_until(deadline, events, "a completion", |will_sleep| match poll()? {
            None if will_sleep => self.0.check_overrun().map(|()| None),
            found => Ok(found),
        })
        .await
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
        let (cq, provider) = (&*self.0, self.context().provider());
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
            // An event may stand for a submission's completion, which `check` need not reach.
            cq.rearm(|| cq.wake_dispatchers())?;
            // A completion that arrived before the CQ was armed raises no event, so the check must
            // come after arming.
            if let Some(found) = check(true)? {
                return Ok(found);
            }
            deadline.sleep(&on[..2 + usize::from(also.is_some())], awaited).await?;
            if let Some(found) = check(false)? {
                return Ok(found);
            }
        }
    }
}

impl Inner {
    pub fn check_private_channel(&self) -> Result<()> {
        match self.init.channel {
            Some(_) => Err(invalid!("poll_cq", "the CQ shares its channel: wait on the channel")),
            None => Ok(()),
        }
    }

    /// Consumes the events of the CQ's private channel, calls `on_event` for each, and arms the CQ.
    pub fn rearm(&self, on_event: impl Fn()) -> Result<()> {
        while self.context.raw().get_cq_event(self.channel.0.handle)?.is_some() {
            on_event();
        }
        self.context.raw().req_notify_cq(self.handle, false)
    }

    /// Returns the source of asynchronous events if a wait must watch it for `CQ_ERR`. A CQ that
    /// was never full cannot have overrun, which spares most waits that cost.
    pub fn overrun_events(&self) -> Option<&dyn Waitable> {
        let watched =
            self.context.collects_events() && self.state.lock().may_have_filled(self.capacity());
        watched.then(|| self.context.events())
    }

    /// Fails if the CQ has overrun. The caller must have found the CQ empty.
    pub fn check_overrun(&self) -> Result<()> {
        if self.overrun_events().is_some() {
            self.context.collect_events()?;
        }
        let reported = || {
            let why = || format!("the CQ overran its {} entries", self.capacity());
            self.overrun.load(Ordering::Acquire).then(why)
        };
        match self.context.raw().explain_cq(self.handle).or_else(reported) {
            Some(why) => Err(Error::from_errno(libc::EOVERFLOW, why).in_verb("poll_cq")),
            None => Ok(()),
        }
    }

    /// Records that the device has raised `CQ_ERR`, and wakes everything that waits on the CQ.
    pub fn mark_overrun(&self) {
        self.overrun.store(true, Ordering::Release);
        self.notify.notify_waiters();
        self.wake_dispatchers();
    }

    /// Makes the tasks that serve the CQ's submissions look at the CQ again.
    pub fn wake_dispatchers(&self) {
        #[cfg(feature = "tokio")]
        self.state.lock().submissions.wake_dispatchers();
    }
}

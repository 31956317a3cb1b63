//! Collects the completions of a QP that is being stopped.
//!
//! A receive that a QP has taken from an SRQ comes back only through its completion, and a device
//! may remove a QP's completions when the QP is reset or destroyed. So such a QP first moves to the
//! error state, which flushes a receive that is partly filled, and its CQs are emptied into their
//! backlogs.

use std::time::Duration;

use super::cq_state::Unpolled;
use super::qp::Inner;
use super::{Completion, Cq};
use crate::host::{Mode, block_on};
use crate::{QpAttr, QpState, Result};

/// The longest wait for `QP_LAST_WQE_REACHED`, which some devices never raise.
const LAST_WQE_TIMEOUT: Duration = Duration::from_millis(100);

/// The longest wait for the device to flush a QP's own queues.
#[cfg(feature = "tokio")]
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);

/// The time between two looks at a QP that is flushing. A drain does not sleep on the CQs' channels,
/// because other CQs may share them.
const INTERVAL: Duration = Duration::from_millis(1);

impl Inner {
    fn cqs(&self) -> impl Iterator<Item = &Cq> {
        self.init.iter().flat_map(|init| {
            let other = init.recv_cq.as_ref().filter(|cq| **cq != init.send_cq);
            [&init.send_cq].into_iter().chain(other)
        })
    }

    fn has_srq(&self) -> bool {
        self.init.as_ref().is_some_and(|init| init.srq.is_some())
    }

    /// Moves the completions of the receives that the QP has taken from its SRQ to the backlog.
    /// Call it before the QP is reset or destroyed.
    pub fn flush_srq_receives(&self) {
        // A simulated thread that is unwinding must not give up its turn.
        let unwinding = std::thread::panicking() && self.context.provider().takes_turns();
        if self.has_srq()
            && !unwinding
            && let Err(error) = self.try_flush_srq_receives()
        {
            tracing::debug!(%error, "the SRQ may keep the receives that a QP had taken");
        }
    }

    fn try_flush_srq_receives(&self) -> Result<()> {
        let verbs = self.context.raw();
        let state = verbs.query_qp(self.info.handle).ok().and_then(|attr| attr.state);
        if matches!(state, Some(QpState::Reset | QpState::Init)) {
            return Ok(());
        }
        self.collect()?;
        // Unsignalled sends are flushed too, and must not overrun a CQ that other QPs use.
        let sends = self.sends.lock().len();
        if self.cqs().next().is_some_and(|send_cq| sends < send_cq.capacity() as usize) {
            if state != Some(QpState::Error) {
                self.context.event_queue().hide_last_wqe(self.info.handle);
            }
            verbs.modify_qp(self.info.handle, &QpAttr::to(QpState::Error))?;
            block_on(self.wait_for_last_wqe(Mode::Blocking))?;
            self.collect()?;
        }
        Ok(())
    }

    /// Empties the QP's CQs into their backlogs.
    fn collect(&self) -> Result<()> {
        self.cqs().try_for_each(|cq| {
            // A device may hold completions back until the CQ is armed. If it has failed, it may
            // refuse that, and still has completions.
            let _ = cq.arm(false);
            cq.0.collect(|verbs, cq, wcs| verbs.poll_cq_without_yield(cq, wcs)).map(drop)
        })
    }

    /// Waits until a QP in the error state has completed the last receive that it took from its
    /// SRQ, as far as the device tells.
    async fn wait_for_last_wqe(&self, mode: Mode) -> Result<()> {
        let (context, events) = (&self.context, self.context.event_queue());
        if !self.has_srq() || !context.collects_events() {
            return Ok(());
        }
        let mut deadline = mode.deadline(context.provider(), Some(LAST_WQE_TIMEOUT));
        loop {
            context.collect_events()?;
            if !events.expects_last_wqe(self.info.handle) {
                return Ok(());
            }
            if deadline.is_expired() {
                events.last_wqe_missed();
                return Ok(());
            }
            self.pause(mode).await?;
        }
    }

    async fn pause(&self, mode: Mode) -> Result<()> {
        mode.deadline(self.context.provider(), Some(INTERVAL)).sleep(&[], "a QP to flush").await
    }

    /// Removes the completions that `pick` accepts from the backlogs of the QP's CQs. `pick` also
    /// gets the id of the request's table.
    pub fn extract(&self, pick: impl Fn(u64, &Completion) -> bool) -> Vec<Unpolled> {
        let mut found = Vec::new();
        self.cqs().for_each(|cq| cq.0.state.lock().extract(&mut found, &pick));
        found
    }

    /// Removes the QP's completions from the backlogs. The QP must still exist, because another one
    /// may get its number afterwards.
    pub fn extract_own(&self) -> Vec<Unpolled> {
        self.extract(|_, completion| completion.qp_num() == self.info.qp_num)
    }
}

#[cfg(feature = "tokio")]
impl super::Qp {
    /// Moves the QP to the error state, waits until its requests have ended, and returns all of its
    /// completions that have not been polled. Those of each queue are in their order.
    ///
    /// They include the receives that the QP took from an SRQ, so no message that arrived is lost,
    /// and every buffer can be posted again. A [`Submission`](crate::Submission) still gets its own
    /// completion, and those of other QPs stay in the CQs.
    ///
    /// If the call is cancelled, the QP may be in the error state, and no completion was taken. It
    /// fails with `TimedOut` if the device has not flushed the QP after 30 s.
    pub async fn drain_async(&self) -> Result<Vec<Completion>> {
        let (qp, provider) = (&*self.0, self.context().provider());
        let mode = Mode::tokio(provider).await?;
        match self.state() {
            Ok(QpState::Reset) => return Ok(Vec::new()),
            _ => self.modify(&QpAttr::to(QpState::Error))?,
        }
        qp.wait_for_last_wqe(mode).await?;
        let mut deadline = mode.deadline(provider, Some(FLUSH_TIMEOUT));
        loop {
            qp.collect()?;
            let sending = qp.will_complete(&qp.sends.lock());
            if !sending && qp.receives.lock().len() == 0 {
                return Ok(qp
                    .extract_own()
                    .into_iter()
                    .map(|(_, completion)| completion)
                    .collect());
            }
            qp.cqs().try_for_each(|cq| cq.0.check_overrun())?;
            if deadline.is_expired() {
                return Err(deadline.expired("the device to flush the QP"));
            }
            qp.pause(mode).await?;
        }
    }
}

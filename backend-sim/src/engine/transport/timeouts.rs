//! A reliable QP's timer: the ACK timeout, the wait after an RNR NAK, and early retries.

use std::time::Duration;

use super::Qp;
use crate::engine::shared::{Actor, Shared};
use crate::engine::{Silence, WhySilent};
use crate::time::{Time, ib_timeout, nanos};

/// Retries taken early, on a real-time link that is losing packets.
///
/// When the last packet of a window is lost nothing asks for it, and the ACK timeout is thousands of
/// round trips. A probe is a retry like any other, only sooner: it uses up one of `retry_cnt`, and
/// the time saved is waited out before the last retry. So a QP tries no more often than hardware
/// does, and gives up no sooner or later.
#[derive(Debug, Default)]
pub(super) struct Probes {
    /// Whether the timer runs for a probe.
    armed: bool,
    /// The probes since the last answer, each of which owes a timeout.
    taken: u8,
    /// When the timer last started.
    since: Time,
    /// Near the longest of the latest waits for an answer.
    usual_wait: Duration,
}

impl Probes {
    const MOST: u8 = 2;
    /// The retries that are kept for real timeouts.
    const RESERVE: u8 = 4;
    /// Added to each wait, for the jitter that the latest waits have not shown.
    const SLACK: Duration = Duration::from_micros(50);

    #[inline]
    pub fn note_answer(&mut self, now: Time) {
        if std::mem::take(&mut self.armed) {
            self.usual_wait = (now - self.since).max(self.usual_wait - self.usual_wait / 8);
        }
        self.taken = 0;
    }

    /// In nanoseconds.
    #[cold]
    fn delay(&self) -> u64 {
        nanos((self.usual_wait * 2 + Self::SLACK) * (1 << (3 * self.taken)))
    }
}

impl Qp {
    /// In nanoseconds.
    #[inline]
    pub(super) fn ack_timeout(&self, dev: &Shared) -> u64 {
        ib_timeout(self.attr.timeout.unwrap_or(0)).max(dev.min_ack_timeout)
    }

    #[inline]
    pub(super) fn restart_ack_timer(&mut self, dev: &mut Shared) {
        if self.attr.timeout.unwrap_or(0) == 0 {
            return;
        }
        let (mut wait, requester) = (self.ack_timeout(dev), &mut self.requester);
        if dev.real_time {
            let probes = &mut requester.probes;
            probes.armed = requester.window.is_reduced(dev)
                && probes.taken < Probes::MOST
                && requester.retries_left > Probes::RESERVE
                && probes.delay() < wait / 4;
            probes.since = dev.now;
            // Senders that lost packets to one full socket must not all try again at one instant.
            let spread = (wait >> 8) * u64::from(self.id.num % 64);
            wait = if probes.armed { probes.delay() } else { wait + spread };
        }
        let deadline = Time(dev.now.0.saturating_add(wait));
        dev.timers.set(Actor::Qp(self.id.index), &mut requester.timer, deadline);
    }

    /// Looks at its timer, which the queue has found due.
    pub fn handle_timeout(&mut self, dev: &mut Shared, why_silent: WhySilent<'_>) {
        let requester = &mut self.requester;
        if !dev.timers.fires(Actor::Qp(self.id.index), &mut requester.timer, dev.now) {
            return;
        }
        if std::mem::take(&mut requester.rnr_wait) {
            self.schedule(dev);
        } else if requester.probes.armed {
            requester.probes.taken += 1;
            self.retry(dev, true);
        } else if requester.retries_left <= 1 && requester.probes.taken > 0 {
            requester.probes.taken -= 1;
            self.restart_ack_timer(dev);
        } else {
            match why_silent(self.route.dst, self.peer_qp()) {
                Silence::Stalled => return self.restart_ack_timer(dev),
                Silence::Overflowed => self.requester.retries_left += 1,
                Silence::Unexplained => {}
            }
            dev.counters.timeouts += 1;
            self.retry(dev, true);
        }
    }
}

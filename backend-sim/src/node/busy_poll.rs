//! Who receives packets: the runtime, or a program that busy-polls.
//!
//! While the background thread waits on a socket, each packet wakes it, which costs more than
//! handling the packet. So once a program has polled often enough, the runtime leaves the link to
//! it, and only checks now and then whether the polls go on. A packet that arrives just after they
//! stop waits for that check. Each time this happens the threshold rises, so a program that polls
//! briefly and then spins on its own memory is soon served by the runtime alone.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::time::Time;

/// The time between two checks doubles from the first interval to the longest.
pub(super) const FIRST_INTERVAL: Duration = Duration::from_micros(250);
const MAX_DOUBLINGS: u32 = 3;
/// The threshold is at most 2 to this power times the policy's.
const MAX_PENALTY: u32 = 12;

/// The runtime calls [`extend`](Self::extend) without the node's lock, so that it does not hold up
/// the poller. Everything else is called under that lock. A lost update only moves a check.
#[derive(Debug, Default)]
pub(super) struct BusyPoll {
    active: AtomicBool,
    /// Whether there has been a poll since the last check.
    polled: AtomicBool,
    /// The number of polls since it was last active.
    polls: AtomicU32,
    /// The threshold is 2 to this power times the policy's.
    penalty: AtomicU32,
    next_check: AtomicU64,
    doublings: AtomicU32,
}

impl BusyPoll {
    pub fn is_active(&self) -> bool {
        self.active.load(Relaxed)
    }

    /// Counts a poll, and returns whether that has made it active.
    pub fn count_poll(&self, now: Time, threshold: u32) -> bool {
        self.polled.store(true, Relaxed);
        if self.is_active() {
            return false;
        }
        let polls = self.polls.load(Relaxed) + 1;
        self.polls.store(polls, Relaxed);
        if polls >> self.penalty.load(Relaxed) >= threshold {
            self.check_after(now, 0);
            self.active.store(true, Relaxed);
        }
        self.is_active()
    }

    /// Makes it inactive, and returns whether it was active.
    pub fn end(&self) -> bool {
        self.polls.store(0, Relaxed);
        self.active.swap(false, Relaxed)
    }

    /// Returns when the runtime must next call [`extend`](Self::extend).
    pub fn next_check(&self) -> Option<Time> {
        self.is_active().then(|| Time(self.next_check.load(Relaxed)))
    }

    /// Makes the check if it is due. Returns whether the program still counts as busy-polling.
    pub fn extend(&self, now: Time) -> bool {
        let Some(due) = self.next_check() else { return false };
        if due <= now && self.polled.swap(false, Relaxed) {
            self.penalty.store(self.penalty.load(Relaxed).saturating_sub(1), Relaxed);
            self.check_after(now, self.doublings.load(Relaxed) + 1);
            return true;
        }
        now < due
    }

    /// Raises the threshold, because the polls have stopped and left work waiting.
    pub fn penalise(&self) {
        self.penalty.store((self.penalty.load(Relaxed) + 4).min(MAX_PENALTY), Relaxed);
    }

    fn check_after(&self, now: Time, doublings: u32) {
        let doublings = doublings.min(MAX_DOUBLINGS);
        self.doublings.store(doublings, Relaxed);
        self.next_check.store((now + FIRST_INTERVAL * (1 << doublings)).0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn polls_to_start(busy_poll: &BusyPoll) -> u32 {
        busy_poll.end();
        (1..).find(|_| busy_poll.count_poll(Time::ZERO, 16)).unwrap()
    }

    fn check(busy_poll: &BusyPoll) -> bool {
        busy_poll.extend(busy_poll.next_check().unwrap())
    }

    #[test]
    fn it_lasts_while_the_polls_go_on_and_is_checked_ever_less_often() {
        let busy_poll = BusyPoll::default();
        assert_eq!(polls_to_start(&busy_poll), 16);
        for micros in [250, 750, 1750, 3750, 5750] {
            assert_eq!(busy_poll.next_check(), Some(Time(micros * 1000)));
            assert!(!busy_poll.count_poll(Time::ZERO, 16) && check(&busy_poll));
            assert!(busy_poll.extend(Time(micros * 1000 + 1)));
        }
        assert!(!check(&busy_poll));
        assert!(busy_poll.end() && !busy_poll.end());
    }

    #[test]
    fn work_left_waiting_raises_the_threshold_and_steady_polling_lowers_it() {
        let busy_poll = BusyPoll::default();
        for _ in 0..8 {
            polls_to_start(&busy_poll);
            assert!(check(&busy_poll) && !check(&busy_poll));
            busy_poll.penalise();
        }
        assert_eq!(polls_to_start(&busy_poll), 1 << 16);
        for _ in 0..12 {
            assert!(!busy_poll.count_poll(Time::ZERO, 16) && check(&busy_poll));
        }
        assert_eq!(polls_to_start(&busy_poll), 16);
    }
}

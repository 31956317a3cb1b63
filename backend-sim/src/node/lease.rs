//! Who reads the sockets: the background thread, or a program that keeps polling.
//!
//! While the thread waits on a socket, each packet wakes it, which costs more than the packet. So
//! a program that polls takes a lease, and the thread only looks in now and then to see whether
//! the polls go on. A packet that comes just after they stop waits for that look. Each time that
//! this happens the lease gets harder to take, so a program that polls briefly and then spins on
//! its own memory is soon left to the thread.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// The polls that it takes to earn the lease, at best and at worst.
const LEAST_PRICE: u32 = 16;
const GREATEST_PRICE: u32 = 1 << 16;

/// Changed under the node's lock, but for `renewed` and `price`, which can bear a lost update.
#[derive(Debug)]
pub(super) struct Lease {
    held: AtomicBool,
    /// Whether there has been a poll since the thread last looked.
    renewed: AtomicBool,
    /// The polls since the lease last ended.
    polls: AtomicU32,
    price: AtomicU32,
}

impl Lease {
    /// The time between the thread's looks. It doubles from the first to the longest.
    pub const FIRST_TERM: Duration = Duration::from_micros(250);
    pub const LONGEST_TERM: Duration = Duration::from_millis(2);

    pub fn new() -> Self {
        let (held, renewed, polls) = Default::default();
        Self { held, renewed, polls, price: LEAST_PRICE.into() }
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.held.load(Relaxed)
    }

    /// Counts a poll, and says whether it has just earned the lease.
    #[inline]
    pub fn poll(&self) -> bool {
        self.renewed.store(true, Relaxed);
        if self.is_held() {
            return false;
        }
        let polls = self.polls.load(Relaxed) + 1;
        self.polls.store(polls, Relaxed);
        self.held.store(polls >= self.price.load(Relaxed), Relaxed);
        self.is_held()
    }

    /// Ends the lease, and says whether it was held.
    pub fn end(&self) -> bool {
        self.polls.store(0, Relaxed);
        self.held.swap(false, Relaxed)
    }

    /// The thread's look: whether the polls have gone on.
    pub fn renew(&self) -> bool {
        let renewed = self.renewed.swap(false, Relaxed);
        if renewed {
            self.price.store((self.price.load(Relaxed) / 2).max(LEAST_PRICE), Relaxed);
        }
        renewed
    }

    /// The polls have stopped, and work was left waiting.
    pub fn penalise(&self) {
        self.price.store((self.price.load(Relaxed) * 16).min(GREATEST_PRICE), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn polls_to_earn(lease: &Lease) -> u32 {
        lease.end();
        (1..).find(|_| lease.poll()).unwrap()
    }

    #[test]
    fn a_lease_lasts_while_the_polls_go_on() {
        let lease = Lease::new();
        assert_eq!(polls_to_earn(&lease), LEAST_PRICE);
        assert!(lease.renew() && !lease.poll() && lease.renew());
        assert!(!lease.renew());
        assert!(lease.end() && !lease.end());
    }

    #[test]
    fn stalls_raise_the_price_and_steady_polling_lowers_it() {
        let lease = Lease::new();
        for _ in 0..8 {
            polls_to_earn(&lease);
            assert!(lease.renew() && !lease.renew());
            lease.penalise();
        }
        assert_eq!(polls_to_earn(&lease), GREATEST_PRICE);
        for _ in 0..12 {
            assert!(!lease.poll() && lease.renew());
        }
        assert_eq!(polls_to_earn(&lease), LEAST_PRICE);
    }
}

//! Timers that are cheap to postpone and cost nothing while idle.

use std::collections::BTreeSet;

use crate::time::Time;

/// One deadline, kept in the object that it belongs to.
#[derive(Debug, Default)]
pub(crate) struct Timer {
    deadline: Option<Time>,
    /// When the queue will look at the timer, which is never after the deadline.
    queued: Option<Time>,
}

impl Timer {
    pub fn is_running(&self) -> bool {
        self.deadline.is_some()
    }

    /// Stops the timer without touching the queue, which will look at it once more.
    pub fn stop(&mut self) {
        self.deadline = None;
    }
}

/// The queue of all [`Timer`]s, each named by a key. Ties go to the lesser key.
#[derive(Debug)]
pub(crate) struct Timers<K>(BTreeSet<(Time, K)>);

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Copy + Ord> Timers<K> {
    /// Starts or moves a timer. Moving it later does not touch the queue.
    #[inline]
    pub fn set(&mut self, key: K, timer: &mut Timer, deadline: Time) {
        if timer.queued.is_none_or(|queued| deadline < queued) {
            self.queue(key, timer, deadline);
        }
        timer.deadline = Some(deadline);
    }

    #[cold]
    fn queue(&mut self, key: K, timer: &mut Timer, at: Time) {
        self.cancel(key, timer);
        self.0.insert((at, key));
        timer.queued = Some(at);
    }

    /// Stops a timer and removes it from the queue. This must be done before its object is dropped.
    pub fn cancel(&mut self, key: K, timer: &mut Timer) {
        if let Some(queued) = std::mem::take(timer).queued {
            self.0.remove(&(queued, key));
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.0.first().map(|entry| entry.0)
    }

    /// Takes the next timer to look at, which the caller must pass to [`fires`](Self::fires).
    pub fn pop_due(&mut self, now: Time) -> Option<K> {
        self.next_deadline().filter(|due| *due <= now)?;
        self.0.pop_first().map(|entry| entry.1)
    }

    /// Returns whether a timer from [`pop_due`](Self::pop_due) has expired. Requeues a moved one.
    pub fn fires(&mut self, key: K, timer: &mut Timer, now: Time) -> bool {
        match std::mem::take(timer).deadline {
            Some(deadline) if deadline > now => {
                self.set(key, timer, deadline);
                false
            }
            deadline => deadline.is_some(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_fires_once_at_its_last_deadline() {
        let (mut timers, mut timer) = (Timers::default(), Timer::default());
        for deadline in [20, 10, 30] {
            timers.set((), &mut timer, Time(deadline));
        }
        let mut fired = Vec::new();
        while let Some(now) = timers.next_deadline() {
            timers.pop_due(now).unwrap();
            fired.extend(timers.fires((), &mut timer, now).then_some(now));
        }
        assert_eq!(fired, [Time(30)]);
    }
}

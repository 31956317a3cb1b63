//! The tasks that wait for a counted resource, such as a buffer or room in a queue.

use std::collections::VecDeque;
use std::task::Waker;

/// A first-come, first-served list of tasks. It lives under the lock of the resource.
///
/// While `n` units are available, the first `n` tasks may each take one. A task that is no longer
/// polled therefore holds back one unit, and does not block the tasks behind it.
#[derive(Default)]
pub(crate) struct WaitList {
    /// Each task's ticket, in ascending order, and its waker unless it has been woken.
    tasks: VecDeque<(u64, Option<Waker>)>,
    #[cfg(feature = "tokio")]
    last_ticket: u64,
}

impl WaitList {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Wakes the tasks that may take one of the `available` units. Call it whenever that number
    /// grows.
    #[cold]
    pub fn wake(&mut self, available: usize) {
        self.tasks
            .iter_mut()
            .take(available)
            .filter_map(|task| task.1.take())
            .for_each(Waker::wake);
    }
}

#[cfg(feature = "tokio")]
impl WaitList {
    /// Returns whether the task may take a unit. If it may, it leaves the list. Otherwise it joins
    /// the list or keeps its place. `ticket` records that place, and must start as `None`.
    pub fn poll_turn(&mut self, ticket: &mut Option<u64>, available: usize, waker: &Waker) -> bool {
        let place = self.place(*ticket);
        if place.unwrap_or(self.tasks.len()) < available {
            place.map(|place| self.tasks.remove(place));
            *ticket = None;
            return true;
        }
        match place {
            Some(place) => self.tasks[place].1 = Some(waker.clone()),
            None => {
                self.last_ticket += 1;
                *ticket = Some(self.last_ticket);
                self.tasks.push_back((self.last_ticket, Some(waker.clone())));
            }
        }
        false
    }

    /// Removes a task that gives up, and passes its turn on.
    pub fn leave(&mut self, ticket: u64, available: usize) {
        self.place(Some(ticket)).map(|place| self.tasks.remove(place));
        self.wake(available);
    }

    fn place(&self, ticket: Option<u64>) -> Option<usize> {
        self.tasks.binary_search_by_key(&ticket?, |task| task.0).ok()
    }
}

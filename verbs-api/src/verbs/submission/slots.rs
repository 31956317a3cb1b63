//! The state that a CQ's submissions and dispatchers share. It lives under the CQ's lock.

use std::mem;
use std::task::{Poll, Waker};

use crate::host::reactor::RuntimeId;
use crate::{Completion, Error, ErrorKind, Result};

/// The maximum number of submissions that one CQ has at a time.
const MAX_SLOTS: usize = 1 << 24;

#[derive(Clone, Copy)]
pub(in crate::verbs) struct SlotId(u32);

enum Slot {
    Vacant,
    /// The request is in flight or waits for room. A task of this runtime may be waiting.
    Pending(Option<(RuntimeId, Waker)>),
    /// The request is as in `Pending`, but the dispatcher of the waiting task has failed.
    Interrupted(Error),
    /// The request is in flight, and its submission has been dropped.
    Abandoned,
    Done(Completion),
}

struct Dispatcher {
    runtime: RuntimeId,
    waker: Option<Waker>,
    /// Whether something has changed since the dispatcher last looked.
    woken: bool,
}

#[derive(Default)]
pub(in crate::verbs) struct Slots {
    slots: Vec<Slot>,
    vacant: Vec<SlotId>,
    /// The number of slots that are neither `Vacant` nor `Done`.
    in_flight: usize,
    dispatchers: Vec<Dispatcher>,
}

impl Slots {
    #[inline]
    pub fn any_in_flight(&self) -> bool {
        self.in_flight > 0
    }

    /// Takes a slot for a request that is about to be posted.
    pub(super) fn reserve(&mut self) -> Result<SlotId> {
        let id = match self.vacant.pop() {
            Some(id) => id,
            None if self.slots.len() < MAX_SLOTS => {
                self.slots.push(Slot::Vacant);
                self.vacant.reserve(self.slots.len());
                SlotId(self.slots.len() as u32 - 1)
            }
            None => {
                let why = format!("a CQ has at most {MAX_SLOTS} submissions");
                return Err(Error::new(ErrorKind::Exhausted, why));
            }
        };
        self.replace(id, Slot::Pending(None));
        self.wake_dispatchers();
        Ok(id)
    }

    /// Changes a slot, keeps the count and the vacant list in step, and returns the old state.
    fn replace(&mut self, id: SlotId, new: Slot) -> Slot {
        let in_flight = |slot: &Slot| usize::from(!matches!(slot, Slot::Vacant | Slot::Done(_)));
        if matches!(new, Slot::Vacant) {
            self.vacant.push(id);
        }
        self.in_flight += in_flight(&new);
        let old = mem::replace(&mut self.slots[id.0 as usize], new);
        self.in_flight -= in_flight(&old);
        old
    }

    fn get(&self, id: SlotId) -> &Slot {
        &self.slots[id.0 as usize]
    }

    /// Stores the completion of a slot's request, and wakes the task that waits for it.
    pub fn finish(&mut self, id: SlotId, completion: Completion) {
        if matches!(self.get(id), Slot::Abandoned) {
            self.replace(id, Slot::Vacant);
        } else if let Slot::Pending(Some((_, waker))) = self.replace(id, Slot::Done(completion)) {
            waker.wake();
        }
    }

    /// Takes the slot's completion, which vacates the slot, or the error that interrupted the wait.
    /// If there is neither, records the waiting task.
    pub(super) fn poll(
        &mut self,
        id: SlotId,
        runtime: RuntimeId,
        waker: &Waker,
    ) -> Poll<Result<Completion>> {
        let next = match self.get(id) {
            Slot::Done(_) => Slot::Vacant,
            Slot::Interrupted(_) => Slot::Pending(None),
            _ => Slot::Pending(Some((runtime, waker.clone()))),
        };
        match self.replace(id, next) {
            Slot::Done(completion) => Poll::Ready(Ok(completion)),
            Slot::Interrupted(error) => Poll::Ready(Err(error)),
            _ => Poll::Pending,
        }
    }

    /// Forgets a wait that was cancelled, and any error that was meant for it.
    pub(super) fn forget_waiter(&mut self, id: SlotId) {
        if !matches!(self.get(id), Slot::Done(_)) {
            self.replace(id, Slot::Pending(None));
        }
    }

    /// Gives up the slot of a submission that is being dropped, and returns its completion if that
    /// has arrived.
    pub(super) fn release(&mut self, id: SlotId, posted: bool) -> Option<Completion> {
        let in_flight = posted && !matches!(self.get(id), Slot::Done(_));
        match self.replace(id, if in_flight { Slot::Abandoned } else { Slot::Vacant }) {
            Slot::Done(completion) => Some(completion),
            _ => None,
        }
    }

    /// Records a dispatcher for `runtime`. Returns false if it already has one.
    pub(super) fn add_dispatcher(&mut self, runtime: RuntimeId) -> bool {
        let is_new = self.dispatchers.iter().all(|dispatcher| dispatcher.runtime != runtime);
        if is_new {
            self.dispatchers.push(Dispatcher { runtime, waker: None, woken: false });
        }
        is_new
    }

    /// Removes a dispatcher that has ended, and gives `error` to the tasks that relied on it.
    pub(super) fn remove_dispatcher(&mut self, runtime: RuntimeId, error: &Error) {
        self.dispatchers.retain(|dispatcher| dispatcher.runtime != runtime);
        for slot in &mut self.slots {
            if let Slot::Pending(Some((its_runtime, waker))) = slot
                && *its_runtime == runtime
            {
                waker.wake_by_ref();
                *slot = Slot::Interrupted(error.clone());
            }
        }
        // It may have consumed an event that the others were waiting for.
        self.wake_dispatchers();
    }

    pub fn wake_dispatchers(&mut self) {
        for dispatcher in &mut self.dispatchers {
            dispatcher.woken = true;
            if let Some(waker) = dispatcher.waker.take() {
                waker.wake();
            }
        }
    }

    /// Returns whether a dispatcher has been woken since its last call. If not, `waker` is the one
    /// to wake.
    pub(super) fn take_wake_up(&mut self, runtime: RuntimeId, waker: Option<&Waker>) -> bool {
        let mut dispatchers = self.dispatchers.iter_mut();
        dispatchers.find(|dispatcher| dispatcher.runtime == runtime).is_some_and(|dispatcher| {
            dispatcher.waker = waker.filter(|_| !dispatcher.woken).cloned();
            mem::take(&mut dispatcher.woken)
        })
    }
}

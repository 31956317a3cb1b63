//! Wakes the threads that wait on one event source when there may be work for them.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Result;
use crate::raw::{Flag, Provider, Waitable};

/// A wake-up signal for threads that wait on the same event source.
///
/// One event can stand for several items of work. A thread that consumes the event and takes only
/// one item would leave the other threads asleep. Each [`Waiter`] therefore notifies the remaining
/// ones when it is dropped.
#[derive(Default)]
pub(crate) struct Notify(Mutex<State>);

#[derive(Default)]
struct State {
    flag: Option<Arc<dyn Flag>>,
    waiters: usize,
    notified: bool,
}

/// A thread's registration with a [`Notify`].
pub(crate) struct Waiter<'a> {
    notify: &'a Notify,
    flag: Arc<dyn Flag>,
}

impl Notify {
    pub fn register(&self, provider: &dyn Provider) -> Result<Waiter<'_>> {
        let mut state = self.0.lock();
        let flag = match &state.flag {
            Some(flag) => flag.clone(),
            None => state.flag.insert(provider.flag("another thread on the same queue")?).clone(),
        };
        state.waiters += 1;
        Ok(Waiter { notify: self, flag })
    }

    /// Wakes the registered waiters. If there are none, the notification is not stored.
    pub fn notify_waiters(&self) {
        let mut state = self.0.lock();
        if state.waiters > 0 && !std::mem::replace(&mut state.notified, true) {
            state.flag.iter().for_each(|flag| flag.set(true));
        }
    }
}

impl Waiter<'_> {
    /// Returns the flag to wait on, in addition to the event source itself.
    pub fn flag(&self) -> &dyn Waitable {
        &*self.flag
    }

    /// Consumes a pending notification. The caller must check the event source afterwards.
    pub fn clear(&self) {
        let mut state = self.notify.0.lock();
        if std::mem::take(&mut state.notified) {
            self.flag.set(false);
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.notify.0.lock().waiters -= 1;
        self.notify.notify_waiters();
    }
}

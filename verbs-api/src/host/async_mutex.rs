//! A lock that may be held across a wait.

use std::sync::atomic::{AtomicBool, Ordering};

use super::{Deadline, Notify};
use crate::Result;
use crate::raw::Provider;

/// A mutex whose waiters sleep on a [`Deadline`]. An ordinary mutex would block a tokio worker, or
/// stall a simulation, if its holder waited.
#[derive(Default)]
pub(crate) struct AsyncMutex {
    locked: AtomicBool,
    notify: Notify,
}

pub(crate) struct AsyncMutexGuard<'a>(&'a AsyncMutex);

impl AsyncMutex {
    pub async fn lock(
        &self,
        provider: &dyn Provider,
        deadline: &mut Deadline<'_>,
    ) -> Result<AsyncMutexGuard<'_>> {
        let try_lock =
            || (!self.locked.swap(true, Ordering::Acquire)).then(|| AsyncMutexGuard(self));
        if let Some(guard) = try_lock() {
            return Ok(guard);
        }
        let waiter = self.notify.register(provider)?;
        deadline
            .poll_until(waiter.flag(), "other callers to finish with the connection", || {
                waiter.clear();
                Ok(try_lock())
            })
            .await
    }
}

impl Drop for AsyncMutexGuard<'_> {
    fn drop(&mut self) {
        self.0.locked.store(false, Ordering::Release);
        self.0.notify.notify_waiters();
    }
}

//! A lock that may be held across a wait.

use std::sync::atomic::{AtomicBool, Ordering};

use super::{Baton, Deadline};
use crate::Result;
use crate::raw::Provider;

/// A mutex whose waiters sleep on a [`Deadline`]. An ordinary mutex would block a tokio worker, or
/// stall a simulation, if its holder waited.
#[derive(Default)]
pub(crate) struct Turnstile {
    taken: AtomicBool,
    baton: Baton,
}

pub(crate) struct Turn<'a>(&'a Turnstile);

impl Turnstile {
    pub async fn enter(
        &self,
        provider: &dyn Provider,
        deadline: &mut Deadline<'_>,
    ) -> Result<Turn<'_>> {
        let try_enter = || (!self.taken.swap(true, Ordering::Acquire)).then(|| Turn(self));
        if let Some(turn) = try_enter() {
            return Ok(turn);
        }
        let sleeper = self.baton.enter(provider)?;
        deadline
            .find(sleeper.flag(), "other callers to finish with the connection", || {
                sleeper.take();
                Ok(try_enter())
            })
            .await
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.taken.store(false, Ordering::Release);
        self.0.baton.pass();
    }
}

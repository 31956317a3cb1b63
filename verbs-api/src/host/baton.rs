//! Lets several threads sleep on one source of events.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Result;
use crate::raw::{Flag, Provider, Waitable};

/// A thread that takes an event and leaves may leave work behind that raises no further event. So
/// on leaving it passes the baton, which wakes those who still sleep.
#[derive(Default)]
pub(crate) struct Baton(Mutex<State>);

#[derive(Default)]
struct State {
    flag: Option<Arc<dyn Flag>>,
    sleepers: usize,
    passed: bool,
}

/// One thread's place among the sleepers.
pub(crate) struct Sleeper<'a> {
    baton: &'a Baton,
    flag: Arc<dyn Flag>,
}

impl Baton {
    pub fn enter(&self, provider: &dyn Provider) -> Result<Sleeper<'_>> {
        let mut state = self.0.lock();
        let flag = match &state.flag {
            Some(flag) => flag.clone(),
            None => state.flag.insert(provider.flag("another thread on the same queue")?).clone(),
        };
        state.sleepers += 1;
        Ok(Sleeper { baton: self, flag })
    }

    /// Wakes the sleepers, if there are any.
    pub fn pass(&self) {
        let mut state = self.0.lock();
        if state.sleepers > 0 && !std::mem::replace(&mut state.passed, true) {
            state.flag.iter().for_each(|flag| flag.set(true));
        }
    }
}

impl Sleeper<'_> {
    /// What to sleep on, beside the source itself.
    pub fn flag(&self) -> &dyn Waitable {
        &*self.flag
    }

    /// Takes the baton, and with it the duty to look at the source again.
    pub fn take(&self) {
        let mut state = self.baton.0.lock();
        if std::mem::take(&mut state.passed) {
            self.flag.set(false);
        }
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.baton.0.lock().sleepers -= 1;
        self.baton.pass();
    }
}

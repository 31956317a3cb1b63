//! Threads that pass their result or panic to the thread that joins them.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::{fmt, thread};

use parking_lot::Mutex;

use super::Host;
use crate::raw::Flag;
use crate::{Error, ErrorKind, Result};

type Outcome<T> = Mutex<Option<thread::Result<T>>>;

/// A handle to a thread that [`Host::spawn`] started. Dropping the handle detaches the thread.
///
/// In simulated time, dropping the handle of a thread that has panicked resumes that panic. This
/// ensures that a failed assertion is not missed.
pub struct JoinHandle<T> {
    host: Host,
    ended: Arc<dyn Flag>,
    outcome: Arc<Outcome<T>>,
}

/// Sets the flag when dropped. That happens however the thread ends, even if the backend drops the
/// thread's body without running it.
struct SetOnDrop(Arc<dyn Flag>);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.set(true);
    }
}

impl<T: Send + 'static> JoinHandle<T> {
    pub(super) fn spawn(
        host: &Host,
        name: &str,
        body: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Self> {
        let ended = host.provider().flag(&format!("the end of thread {name}"))?;
        let outcome = Arc::new(Outcome::default());
        let (set_ended, joiner) = (SetOnDrop(ended.clone()), Arc::downgrade(&outcome));
        let run = move || {
            let _set_ended = set_ended;
            match (panic::catch_unwind(AssertUnwindSafe(body)), joiner.upgrade()) {
                (result, Some(outcome)) => *outcome.lock() = Some(result),
                // The handle is gone and nobody will join, so the backend gets the panic.
                (Err(payload), None) => panic::resume_unwind(payload),
                (Ok(_), None) => {}
            }
        };
        host.provider().spawn(name, Box::new(run))?;
        Ok(Self { host: host.clone(), ended, outcome })
    }

    /// Waits for the thread to finish, and returns its result.
    ///
    /// # Panics
    ///
    /// If the thread panicked, `join` panics with the same payload.
    pub fn join(self) -> Result<T> {
        while self.host.provider().wait(&[&*self.ended], None)?.is_none() {}
        let outcome = self.outcome.lock().take();
        match outcome {
            Some(Ok(value)) => Ok(value),
            Some(Err(payload)) => panic::resume_unwind(payload),
            None => Err(Error::new(ErrorKind::Other, "the thread was never run").in_verb("join")),
        }
    }

    /// Returns whether the thread has returned or panicked.
    pub fn is_finished(&self) -> bool {
        self.outcome.lock().is_some()
    }
}

impl<T> Drop for JoinHandle<T> {
    fn drop(&mut self) {
        if !self.host.provider().takes_turns() || thread::panicking() {
            return;
        }
        let outcome = self.outcome.lock().take();
        // A payload without a message means that the backend unwound the thread to stop it.
        if let Some(Err(payload)) = outcome
            && (payload.is::<&str>() || payload.is::<String>())
        {
            panic::resume_unwind(payload);
        }
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle").finish_non_exhaustive()
    }
}

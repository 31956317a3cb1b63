//! Keeps the destructors that run after a failure out of its ladder diagram.
//!
//! A test that fails with `?` has destroyed its objects before anyone learns of the failure. So the
//! journal is frozen whenever a thread starts to destroy things, and is thawed when the program
//! turns out to go on.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::threads::token;
use crate::observe::Logs;
use crate::time::Time;

/// The verbs that destroy something start like this.
const DESTROYING: [&str; 6] = ["destroy", "dealloc", "dereg", "detach", "disconnect", "leave"];
/// A destructor may also call verbs that start like this, but they do not show that one is running.
const NEUTRAL: [&str; 6] = ["close", "free", "modify_qp", "poll_cq", "query", "relax"];

pub(crate) struct Teardown {
    logs: Arc<Logs>,
    /// The token of the thread that last destroyed something, or 0 if the program has gone on since.
    thread: AtomicU64,
}

impl Teardown {
    pub(super) fn new(logs: Arc<Logs>) -> Self {
        Self { logs, thread: 0.into() }
    }

    /// Notes that the calling thread is about to destroy or stop something.
    pub fn begin(&self, now: Time) {
        self.thread.store(token(), Relaxed);
        self.logs.journal.freeze(now);
    }

    /// Notes a call of the running thread. Internal calls have an empty name.
    pub(super) fn note_call(&self, verb: &str, now: Time) {
        let is_among = |prefixes: &[&str]| prefixes.iter().any(|prefix| verb.starts_with(prefix));
        match self.thread.load(Relaxed) {
            _ if is_among(&DESTROYING) => self.begin(now),
            0 => {}
            thread if thread == token() && (verb.is_empty() || is_among(&NEUTRAL)) => {}
            _ => {
                self.thread.store(0, Relaxed);
                self.logs.journal.thaw();
            }
        }
    }
}

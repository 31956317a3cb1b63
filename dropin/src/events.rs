//! What the three kinds of event share: a descriptor to block on, and acknowledgements.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use softverbs_api::raw::Waitable;
use softverbs_api::{Error, Result};

use crate::boundary::{guard, last_errno, or_null};
use crate::object::lock;
use crate::report;

// Declared here because a thread that is cancelled in one unwinds.
unsafe extern "C-unwind" {
    fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
    safe fn pause() -> c_int;
}

/// The descriptor that the program polls, and may make non-blocking.
pub fn descriptor(events: &dyn Waitable) -> Result<c_int> {
    let none = || Error::from_errno(libc::EMFILE, "there is no descriptor left for its events");
    events.fd().map(|fd| fd.as_raw_fd()).ok_or_else(none)
}

/// The outcome of one try to take an event.
pub enum Taken<T> {
    Event(T),
    /// There is none until this descriptor is readable.
    NoneUntil(c_int),
}

/// What `check` makes of a call's arguments, or else the reason in `errno`. A call that takes an
/// event checks them first, so that a refusal neither waits nor loses one.
pub fn checked<T>(verb: &'static str, check: impl FnOnce() -> Result<T>) -> Option<T> {
    or_null(verb, || check().map(Some))
}

/// Calls `take` until it has an event, or else leaves the reason in `errno`.
///
/// The C libraries block in `read`. Peeking at the descriptor behaves the same towards
/// `O_NONBLOCK`, signals and `pthread_cancel`. Cancellation unwinds through the callers, so they
/// are `extern "C-unwind"` and hold nothing that needs dropping, as `Copy` ensures here.
pub fn take_blocking<T: Copy>(
    verb: &'static str,
    take: impl Copy + Fn() -> Result<Taken<T>>,
) -> Option<T> {
    loop {
        let fd = match guard(|| take().map_err(|error| error.in_verb(verb))).ok()? {
            Taken::Event(event) => return Some(event),
            Taken::NoneUntil(fd) => fd,
        };
        let mut byte = 0u8;
        // SAFETY: the buffer is one writable byte.
        match unsafe { recv(fd, (&raw mut byte).cast(), 1, libc::MSG_PEEK) } {
            1.. => {}
            -1 if last_errno() != libc::EBADF => return None,
            // Another thread has closed it. A `read` would go on waiting, and programs exit so.
            _ => loop {
                pause();
            },
        }
    }
}

/// Counts the events of one object that the program has taken and not acknowledged.
#[derive(Default)]
pub struct Unacked {
    count: Mutex<i64>,
    settled: Condvar,
}

impl Unacked {
    /// How long another thread gets to acknowledge before the wait is reported.
    const PATIENCE: Duration = Duration::from_secs(1);

    pub fn taken(&self) {
        *lock(&self.count) += 1;
    }

    pub fn acknowledged(&self, events: u32) {
        let mut count = lock(&self.count);
        *count -= i64::from(events);
        if *count == 0 {
            self.settled.notify_all();
        }
    }

    /// Blocks, as the C libraries do, until the program has acknowledged exactly what it took.
    pub fn settle(&self, call: &str, ack: &str) {
        let open = |count: &mut i64| *count != 0;
        let waited = self.settled.wait_timeout_while(lock(&self.count), Self::PATIENCE, open);
        let (count, _) = waited.unwrap_or_else(PoisonError::into_inner);
        match *count {
            0 => return,
            n @ 1.. => report::say(format_args!(
                "{call} is blocked until {ack} acknowledges {n} more of the events that were taken"
            )),
            n => report::say(format_args!(
                "{call} is blocked for ever: {ack} acknowledged {} more than were taken",
                -n
            )),
        }
        drop(self.settled.wait_while(count, open));
    }
}

//! What the three kinds of event share: a descriptor to block on, and acknowledgements.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::{Duration, Instant};

use softverbs_api::raw::Waitable;
use softverbs_api::{Error, Result};

use crate::boundary::{guard, last_errno, or_null};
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
///
/// It has no lock, which a wait would have to hold against a fork.
#[derive(Default)]
pub struct Unacked(AtomicI32);

impl Unacked {
    /// How long another thread gets to acknowledge before the wait is reported.
    const PATIENCE: Duration = Duration::from_secs(1);

    pub fn taken(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub fn acknowledged(&self, events: u32) {
        let (word, events) = (self.0.as_ptr(), events as i32);
        if self.0.fetch_sub(events, Ordering::Release) == events {
            let wake = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
            // SAFETY: a waiter may have freed the word by now, but waking uses only its address.
            unsafe { libc::syscall(libc::SYS_futex, word, wake, c_int::MAX) };
        }
    }

    /// Blocks, as the C libraries do, until the program has acknowledged exactly what it took.
    pub fn settle(&self, call: &str, ack: &str) {
        let mut unreported = Some(Instant::now());
        while let count @ (..=-1 | 1..) = self.0.load(Ordering::Acquire) {
            match unreported.take_if(|since| since.elapsed() >= Self::PATIENCE) {
                None => self.wait_while(count),
                Some(_) if count > 0 => report::say(format_args!(
                    "{call} is blocked until {ack} acknowledges {count} more of the events that \
                     were taken"
                )),
                Some(_) => report::say(format_args!(
                    "{call} is blocked for ever: {ack} acknowledged {} more than were taken",
                    count.unsigned_abs()
                )),
            }
        }
    }

    /// Sleeps if the count is still `count`, until it is settled or the patience is spent.
    fn wait_while(&self, count: i32) {
        let wait = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
        let limit = libc::timespec { tv_sec: Self::PATIENCE.as_secs() as _, tv_nsec: 0 };
        // SAFETY: the word and the limit are live.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), wait, count, &raw const limit) };
    }
}

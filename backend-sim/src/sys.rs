//! Small helpers over the operating system.

use std::ffi::c_int;
use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::RawFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use softverbs_api::Error;

use crate::time::Time;

/// The system's monotonic clock, from some start. Each post and empty poll reads it, and `Instant`
/// takes three times the instructions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    start: u64,
}

impl Clock {
    pub fn start() -> Self {
        Self { start: Self { start: 0 }.now().0 }
    }

    #[inline]
    pub fn now(self) -> Time {
        // Neither runs while the machine sleeps.
        #[cfg(target_vendor = "apple")]
        let clock = libc::CLOCK_UPTIME_RAW;
        #[cfg(not(target_vendor = "apple"))]
        let clock = libc::CLOCK_MONOTONIC;
        // SAFETY: zeros are a valid `timespec`, and the call fills one in.
        let time = unsafe {
            let mut time: libc::timespec = std::mem::zeroed();
            libc::clock_gettime(clock, &mut time);
            time
        };
        Time((time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64).saturating_sub(self.start))
    }
}

/// Turns the return value of a system call into a result.
pub(crate) fn check(returned: c_int) -> io::Result<c_int> {
    if returned < 0 { Err(io::Error::last_os_error()) } else { Ok(returned) }
}

/// An error with the errno of `cause`, and `what` failed as its explanation.
pub(crate) fn failed(cause: &io::Error, what: impl Display) -> Error {
    Error::from_errno(cause.raw_os_error().unwrap_or(libc::EIO), what.to_string())
}

/// Blocks until one of `fds` is readable, `timeout` passes or a signal comes.
pub(crate) fn poll(fds: &mut [libc::pollfd], timeout: Option<Duration>) {
    /// Callers loop, so a longer wait may end early.
    const LONGEST: Duration = Duration::from_secs(86_400);
    let timeout = timeout.map(|timeout| timeout.min(LONGEST));
    fds.iter_mut().for_each(|entry| entry.revents = 0);
    let (entries, count) = (fds.as_mut_ptr(), fds.len() as libc::nfds_t);
    #[cfg(linux_io)]
    {
        let spec = timeout.map(|it| libc::timespec {
            tv_sec: it.as_secs() as _,
            tv_nsec: it.subsec_nanos() as _,
        });
        let spec = spec.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: `entries` and `count` describe `fds`, and `spec` is null or valid.
        unsafe { libc::ppoll(entries, count, spec, std::ptr::null()) };
    }
    #[cfg(not(linux_io))]
    {
        let millis = timeout.map_or(-1, |it| it.as_nanos().div_ceil(1_000_000) as c_int);
        // SAFETY: `entries` and `count` describe `fds`.
        unsafe { libc::poll(entries, count, millis) };
    }
}

/// An entry for [`poll`].
pub(crate) fn readable(fd: RawFd) -> libc::pollfd {
    libc::pollfd { fd, events: libc::POLLIN, revents: 0 }
}

/// A number that differs from call to call, and between forked processes too.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

/// Locks `mutex` even if a thread has panicked with it: we live in someone else's process.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Explanations on standard error, at a pace that leaves the program's own output readable.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::settings::settings;

/// This many lines may come at once. After that, one a second.
const BURST: u64 = 20;

/// The second at which the lines so far are paid for. No lock, since a fork may come at any time.
static PAID_AT: AtomicU64 = AtomicU64::new(0);
static LEFT_OUT: AtomicU64 = AtomicU64::new(0);
static WARNED: AtomicBool = AtomicBool::new(false);

/// Writes a line, unless the run is quiet or lines come too fast.
#[cold]
pub fn say(message: fmt::Arguments<'_>) {
    if settings().quiet {
        return;
    }
    let now = seconds();
    let pay = |paid_at: u64| (paid_at < now + BURST).then(|| paid_at.max(now) + 1);
    let note = match PAID_AT.fetch_update(Relaxed, Relaxed, pay).map(|_| LEFT_OUT.swap(0, Relaxed))
    {
        Ok(0) => String::new(),
        Ok(count) => format!(" ({count} earlier messages were left out)"),
        Err(_) if LEFT_OUT.fetch_add(1, Relaxed) == 0 && !WARNED.swap(true, Relaxed) => {
            return write("too many messages: from here on, at most one a second");
        }
        Err(_) => return,
    };
    write(&format!("{message}{note}"));
}

fn seconds() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is a valid place.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64
}

/// One system call, so that the lines of several processes do not mix.
fn write(text: &str) {
    let line = format!("softverbs[{}]: {text}\n", std::process::id());
    // SAFETY: the pointer and the length are the string's.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

//! Blocking in real time.

use std::any::Any;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use softverbs_api::raw::Waitable;
use softverbs_api::{Error, ErrorKind, Result};

use crate::signal::Signal;
use crate::sys::{self, lock};

/// Blocks until one of `on` is ready and gives its index, or gives `None` after `timeout`.
pub(super) fn until_ready(
    on: &[&dyn Waitable],
    timeout: Option<Duration>,
) -> Result<Option<usize>> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let signals: Option<SmallVec<[&Signal; 4]>> =
        on.iter().map(|&waitable| (waitable as &dyn Any).downcast_ref()).collect();
    match signals {
        Some(signals) => Ok(on_signals(&signals, left)),
        None => on_descriptors(on, left),
    }
}

/// Not the thread's own parker, whose one token belongs to the program.
#[derive(Default)]
struct Sleeper {
    woken: Mutex<bool>,
    changed: Condvar,
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        *lock(&self.woken) = true;
        self.changed.notify_one();
    }
}

impl Sleeper {
    fn sleep(&self, timeout: Option<Duration>) {
        let (woken, timeout) = (lock(&self.woken), timeout.unwrap_or(Duration::MAX));
        let outcome = self.changed.wait_timeout_while(woken, timeout, |woken| !*woken);
        *outcome.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}

fn on_signals(signals: &[&Signal], left: impl Fn() -> Option<Duration>) -> Option<usize> {
    let ready = || signals.iter().position(|signal| signal.is_ready());
    if let Some(index) = ready() {
        return Some(index);
    }
    let sleeper = Arc::new(Sleeper::default());
    let waker = Waker::from(sleeper.clone());
    signals.iter().for_each(|signal| signal.subscribe(&waker));
    let found = loop {
        match (left(), ready()) {
            (left, None) if left != Some(Duration::ZERO) => sleeper.sleep(left),
            (_, found) => break found,
        }
    };
    signals.iter().for_each(|signal| signal.unsubscribe(&waker));
    found
}

/// For a set that has another backend's waitables in it.
fn on_descriptors(
    on: &[&dyn Waitable],
    left: impl Fn() -> Option<Duration>,
) -> Result<Option<usize>> {
    let entry = |waitable: &&dyn Waitable| match waitable.fd() {
        Some(fd) => Ok(sys::readable(fd.as_raw_fd())),
        None => Err(Error::new(ErrorKind::InvalidInput, format!("{waitable:?} has no descriptor"))),
    };
    let mut fds = on.iter().map(entry).collect::<Result<Vec<_>>>()?;
    loop {
        let left = left();
        sys::poll(&mut fds, left);
        let found = fds.iter().position(|entry| entry.revents != 0);
        if found.is_some() || left == Some(Duration::ZERO) {
            return Ok(found);
        }
    }
}

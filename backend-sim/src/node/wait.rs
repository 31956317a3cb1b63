//! Blocking in real time.

use std::any::Any;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use crossbeam::sync::{Parker, Unparker};
use rustix::event::{PollFd, PollFlags};
use smallvec::SmallVec;
use softverbs_api::raw::Waitable;
use softverbs_api::{Error, ErrorKind, Result};

use crate::node::signal::Signal;
use crate::os;

/// Blocks until one of `on` is ready and returns its index, or returns `None` after `timeout`.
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

/// Wakes a [`Parker`]. `thread::park` cannot be used, as its one token belongs to the program.
struct Unpark(Unparker);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn on_signals(signals: &[&Signal], left: impl Fn() -> Option<Duration>) -> Option<usize> {
    let ready = || signals.iter().position(|signal| signal.is_ready());
    if let Some(index) = ready() {
        return Some(index);
    }
    let parker = Parker::new();
    let waker = Waker::from(Arc::new(Unpark(parker.unparker().clone())));
    signals.iter().for_each(|signal| signal.subscribe(&waker));
    let found = loop {
        match (left(), ready()) {
            (left, None) if left != Some(Duration::ZERO) => {
                parker.park_timeout(left.unwrap_or(Duration::MAX))
            }
            (_, found) => break found,
        }
    };
    signals.iter().for_each(|signal| signal.unsubscribe(&waker));
    found
}

/// Waits on descriptors, which is needed if some of `on` belong to another backend.
fn on_descriptors(
    on: &[&dyn Waitable],
    left: impl Fn() -> Option<Duration>,
) -> Result<Option<usize>> {
    let mut fds = Vec::new();
    for waitable in on {
        let none =
            || Error::new(ErrorKind::InvalidInput, format!("{waitable:?} has no descriptor"));
        fds.push(PollFd::from_borrowed_fd(waitable.fd().ok_or_else(none)?, PollFlags::IN));
    }
    loop {
        let left = left();
        os::poll(&mut fds, left);
        let found = fds.iter().position(|entry| !entry.revents().is_empty());
        if found.is_some() || left == Some(Duration::ZERO) {
            return Ok(found);
        }
    }
}

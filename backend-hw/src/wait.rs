//! Implements waiting. On hardware, everything that can be waited for is a descriptor.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;
use softverbs_api::Result;
use softverbs_api::raw::{Flag, Waitable};

use crate::failure::Verb;

/// Owns a descriptor that is readable while a queue has events, so it may outlive the queue.
#[derive(Debug)]
pub(crate) struct EventQueue(pub OwnedFd);

impl Waitable for EventQueue {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }
}

/// Makes the descriptor of an event queue non-blocking, and returns a duplicate to wait on.
///
/// # Safety
///
/// `fd` is open.
pub(crate) unsafe fn event_queue(verb: Verb, fd: RawFd) -> Result<Arc<dyn Waitable>> {
    // SAFETY: the caller guarantees that the descriptor is open.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    fcntl_setfl(fd, OFlags::NONBLOCK).map_err(verb.os_error())?;
    Ok(Arc::new(EventQueue(fd.try_clone_to_owned().map_err(verb.os_error())?)))
}

/// A pipe that holds one byte while the flag is ready.
#[derive(Debug)]
pub(crate) struct PipeFlag {
    ready: Mutex<bool>,
    pub reader: PipeReader,
    writer: PipeWriter,
}

impl PipeFlag {
    pub fn new() -> Result<Self> {
        let (reader, writer) = io::pipe().map_err(Verb::plain("flag").os_error())?;
        Ok(Self { ready: Mutex::new(false), reader, writer })
    }
}

impl Waitable for PipeFlag {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.reader.as_fd())
    }
}

impl Flag for PipeFlag {
    fn set(&self, ready: bool) {
        let mut was_ready = self.ready.lock();
        let changed = match (*was_ready, ready) {
            (false, true) => (&self.writer).write_all(&[1]),
            (true, false) => (&self.reader).read_exact(&mut [0]),
            _ => return,
        };
        if changed.is_ok() {
            *was_ready = ready;
        }
    }
}

/// Blocks until one of `on` is ready, or `timeout` has passed.
pub(crate) fn wait(on: &[&dyn Waitable], timeout: Option<Duration>) -> Result<Option<usize>> {
    const VERB: Verb = Verb("wait", "there are more things to wait for than open descriptors");
    let mut fds = smallvec::SmallVec::<[_; 8]>::new();
    for waitable in on {
        let fd = waitable.fd().ok_or_else(|| VERB.invalid("it belongs to a simulated network"))?;
        fds.push(PollFd::from_borrowed_fd(fd, PollFlags::IN));
    }
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match poll(&mut fds, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Ok(_) => return Ok(fds.iter().position(|fd| !fd.revents().is_empty())),
            Err(Errno::INTR) => {}
            Err(errno) => return Err(VERB.error(errno.raw_os_error())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_is_ready_until_cleared_however_often_it_was_set() {
        let (idle, flag) = (PipeFlag::new().unwrap(), PipeFlag::new().unwrap());
        let ready = || wait(&[&idle, &flag], Some(Duration::ZERO)).unwrap();
        assert_eq!(ready(), None);
        flag.set(true);
        flag.set(true);
        assert_eq!((ready(), ready()), (Some(1), Some(1)));
        assert_eq!(wait(&[&flag], Some(Duration::MAX)).unwrap(), Some(0));
        flag.set(false);
        flag.set(false);
        assert_eq!(ready(), None);
    }
}

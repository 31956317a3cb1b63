//! Waiting, which on hardware is always for descriptors.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use softverbs_api::raw::{Flag, Waitable};
use softverbs_api::{Error, Result};

use crate::failure::Verb;

fn os_error(verb: Verb) -> impl Fn(io::Error) -> Error {
    move |error| verb.error(error.raw_os_error().unwrap_or(0))
}

/// A descriptor of its own for a queue of events, so that it can outlive the queue.
#[derive(Debug)]
pub(crate) struct EventQueue(pub OwnedFd);

impl Waitable for EventQueue {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }
}

/// # Safety
///
/// `fd` is open.
pub(crate) unsafe fn set_nonblocking(verb: Verb, fd: RawFd) -> Result<()> {
    // SAFETY: the caller's promise.
    verb.status(unsafe { libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK) })
}

/// Makes the descriptor of an event queue non-blocking, and gives what waits for it.
///
/// # Safety
///
/// `fd` is open.
pub(crate) unsafe fn event_queue(verb: Verb, fd: RawFd) -> Result<Arc<dyn Waitable>> {
    // SAFETY: the caller's promise.
    let fd = unsafe {
        set_nonblocking(verb, fd)?;
        BorrowedFd::borrow_raw(fd)
    };
    Ok(Arc::new(EventQueue(fd.try_clone_to_owned().map_err(os_error(verb))?)))
}

/// A pipe that holds one byte while the flag is ready.
#[derive(Debug)]
pub(crate) struct PipeFlag {
    ready: Mutex<bool>,
    reader: PipeReader,
    writer: PipeWriter,
}

impl PipeFlag {
    pub fn new() -> Result<Self> {
        let (reader, writer) = io::pipe().map_err(os_error(Verb::plain("flag")))?;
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
    let mut fds = smallvec::SmallVec::<[libc::pollfd; 8]>::new();
    for waitable in on {
        let fd = waitable.fd().ok_or_else(|| VERB.invalid("it belongs to a simulated network"))?;
        fds.push(libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 });
    }
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    loop {
        let left = deadline.map(|deadline| {
            let left = deadline.saturating_duration_since(Instant::now());
            libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() }
        });
        let left = left.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the array has that length, and the timeout is null or valid.
        if unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, left, std::ptr::null()) } >= 0 {
            return Ok(fds.iter().position(|fd| fd.revents != 0));
        }
        let error = VERB.last_error();
        if error.errno() != libc::EINTR {
            return Err(error);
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

//! The one thing that threads wait on: a level that the engine or the program sets.

use std::fmt;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;

use softverbs_api::raw::{Flag, Waitable};

/// A level-triggered flag that wakes its subscribers when it becomes ready.
pub(crate) struct Signal {
    name: String,
    ready: AtomicBool,
    /// Also held while the level and the descriptor change, so that the two agree.
    wakers: Mutex<Vec<Waker>>,
    /// Whether time is real, so that a descriptor makes sense.
    pollable: bool,
    /// The end that programs poll and the end that we write: one byte is queued while ready.
    pipe: OnceLock<(UnixStream, UnixStream)>,
}

impl Signal {
    /// `name` completes the sentence "the thread waits for …".
    pub fn new(name: impl Into<String>, pollable: bool) -> Arc<Self> {
        let (ready, wakers, pipe) = Default::default();
        Arc::new(Self { name: name.into(), ready, wakers, pollable, pipe })
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Acquire)
    }

    /// Has `waker` woken whenever this becomes ready. Check [`is_ready`](Self::is_ready) after.
    ///
    /// The waker may run under an engine's lock, so it must not take one.
    pub fn subscribe(&self, waker: &Waker) {
        self.lock().push(waker.clone());
    }

    /// Undoes one [`subscribe`](Self::subscribe).
    pub fn unsubscribe(&self, waker: &Waker) {
        let mut wakers = self.lock();
        if let Some(at) = wakers.iter().position(|other| other.data() == waker.data()) {
            wakers.remove(at);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Waker>> {
        self.wakers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn mirror(&self, ready: bool) {
        if let Some((polled, written)) = self.pipe.get() {
            // Neither can block or fail, as the pipe holds a byte exactly while we are ready.
            let _ = if ready { (&*written).write(&[1]) } else { (&*polled).read(&mut [0]) };
        }
    }
}

impl Flag for Signal {
    fn set(&self, ready: bool) {
        let wakers = self.lock();
        if self.ready.swap(ready, Ordering::AcqRel) != ready {
            self.mirror(ready);
            if ready {
                wakers.iter().for_each(Waker::wake_by_ref);
            }
        }
    }
}

impl Waitable for Signal {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        if self.pollable && self.pipe.get().is_none() {
            let _level = self.lock();
            if self.pipe.set(UnixStream::pair().ok()?).is_ok() && self.is_ready() {
                self.mirror(true);
            }
        }
        self.pipe.get().map(|(polled, _)| polled.as_fd())
    }
}

impl fmt::Debug for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

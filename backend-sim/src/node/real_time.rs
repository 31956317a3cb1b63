//! The runtime of the `udp` and `memory` links: the system's clock, and one background thread.
//!
//! The thread serves one-sided operations and timers while the program makes no calls. It starts
//! when it is first needed, never spins, and does not wake while there is nothing to do.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use softverbs_api::Result;
use softverbs_api::raw::Waitable;

use super::{Core, Runtime, State, wait};
use crate::os::{self, Clock, WakeFd, failed};
use crate::sync::lock;
use crate::time::Time;

/// A poller yields its core once in this many empty polls, in case its peer needs that core.
const POLLS_PER_YIELD: u32 = 128;

pub(crate) struct RealTime {
    this: Weak<Self>,
    clock: Clock,
    /// This is locked under the node's lock, so a fork finds it held only if the node is closing.
    worker: Mutex<Option<Worker>>,
}

struct Worker {
    thread: JoinHandle<()>,
    /// The thread has only this descriptor's number, because a forked child must be able to close it.
    wake_fd: WakeFd,
}

impl RealTime {
    pub fn new(clock: Clock) -> Arc<Self> {
        Arc::new_cyclic(|this| Self { this: this.clone(), clock, worker: Mutex::new(None) })
    }

    fn start(&self, core: &Arc<Core>) -> io::Result<Worker> {
        let wake_fd = WakeFd::new()?;
        let (this, core, fd) = (self.this.clone(), core.clone(), wake_fd.as_fd().as_raw_fd());
        let body = move || this.upgrade().map_or((), |this| this.run(&core, fd));
        let thread =
            without_signals(|| thread::Builder::new().name("softverbs".into()).spawn(body))?;
        Ok(Worker { thread, wake_fd })
    }

    fn run(&self, core: &Arc<Core>, wake_fd: RawFd) {
        // SAFETY: the descriptors are only polled. The link closes one only while it wakes this
        // thread or after this thread has ended, so a stale number costs at most a spare turn.
        let entry =
            |fd| PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(fd) }, PollFlags::IN);
        let (mut fds, mut has_control_fd) = (vec![entry(wake_fd)], false);
        loop {
            let is_ready = |index: usize| !fds[index].revents().is_empty();
            let (woken, signalled) = (is_ready(0), has_control_fd && is_ready(1));
            let plan = |state: &State| {
                if let Some(worker) = lock(&self.worker).as_ref().filter(|_| woken) {
                    worker.wake_fd.clear();
                }
                fds.truncate(1);
                fds.extend(state.link.control_fd().map(entry));
                has_control_fd = fds.len() > 1;
                if !core.busy_poll.is_active() {
                    state.link.data_fds(&mut |fd| fds.push(entry(fd)));
                }
                state.alarm
            };
            let Some(alarm) = core.turn(signalled, plan) else { return };
            let timeout = || core.next_wake(alarm).map(|at| at - self.now());
            while !os::poll(&mut fds, timeout()) && !core.needs_turn(alarm) {}
        }
    }
}

impl Runtime for RealTime {
    fn now(&self) -> Time {
        self.clock.now()
    }

    fn wake_at(&self, core: &Arc<Core>, _: Time) -> Result<()> {
        match &mut *lock(&self.worker) {
            Some(worker) => worker.wake_fd.set(),
            none => {
                let started = self.start(core);
                *none = Some(
                    started.map_err(|error| failed(&error, "cannot start the device's thread"))?,
                );
            }
        }
        Ok(())
    }

    fn idle(&self, streak: u32) {
        if streak.is_multiple_of(POLLS_PER_YIELD) {
            thread::yield_now();
        }
    }

    fn wait(&self, on: &[&dyn Waitable], timeout: Option<Duration>) -> Result<Option<usize>> {
        wait::until_ready(on, timeout)
    }

    fn spawn(&self, name: &str, body: Box<dyn FnOnce() + Send>) -> Result<()> {
        let spawned = thread::Builder::new().name(name.replace('\0', "")).spawn(body);
        spawned.map(drop).map_err(|error| failed(&error, "no thread could be started"))
    }

    fn after_fork(&self) {
        // The thread does not exist here, so it can be neither joined nor detached.
        if let Some(Worker { thread, .. }) =
            self.worker.try_lock().ok().and_then(|mut it| it.take())
        {
            std::mem::forget(thread);
        }
    }

    fn stop(&self) {
        let Some(Worker { thread, wake_fd }) = lock(&self.worker).take() else { return };
        wake_fd.set();
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}

/// Runs `body` with all signals blocked, so that a thread which it starts takes none of the
/// program's.
fn without_signals<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are a valid signal set, and each call gets valid pointers or null.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        // Faults are the thread's own, and blocking them would bypass the program's handlers.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(&mut all, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        let result = body();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        result
    }
}

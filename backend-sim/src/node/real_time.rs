//! The runtime of the `udp` and `memory` links: the system's clock, and one background thread.
//!
//! The thread serves one-sided operations and timers while the program makes no calls. It starts
//! when it is first needed, never spins, and does not wake while there is nothing to do.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use softverbs_api::Result;
use softverbs_api::raw::Waitable;

use super::lease::Lease;
use super::{Core, Runtime, State, wait};
use crate::bell::Bell;
use crate::sys::{self, Clock, failed, lock};
use crate::time::Time;

/// A poller gives up its core this often, in case the peer that it waits for needs it.
const POLLS_PER_YIELD: u32 = 128;

pub(crate) struct RealTime {
    this: Weak<Self>,
    clock: Clock,
    /// Only a link with sockets has a use for one.
    lease: Option<Lease>,
    /// Taken under the node's lock, so a fork finds it held only if the node is being dropped.
    worker: Mutex<Option<Worker>>,
}

struct Worker {
    thread: JoinHandle<()>,
    /// Wakes the thread, which has only its number: a forked child must be able to close it.
    bell: Bell,
}

impl RealTime {
    pub fn new(clock: Clock, has_sockets: bool) -> Arc<Self> {
        let lease = has_sockets.then(Lease::new);
        Arc::new_cyclic(|this| Self { this: this.clone(), clock, lease, worker: Mutex::new(None) })
    }

    fn ring(&self) {
        if let Some(worker) = &*lock(&self.worker) {
            worker.bell.ring();
        }
    }

    fn start(&self, core: &Arc<Core>) -> io::Result<Worker> {
        let bell = Bell::new()?;
        let (this, core, fd) = (self.this.clone(), core.clone(), bell.as_fd().as_raw_fd());
        let body = move || this.upgrade().map_or((), |this| this.run(&core, fd));
        let thread =
            without_signals(|| thread::Builder::new().name("softverbs".into()).spawn(body))?;
        Ok(Worker { thread, bell })
    }

    fn run(&self, core: &Arc<Core>, bell: RawFd) {
        // The bell, the link's control descriptor, and its sockets unless they are leased.
        let mut fds = vec![sys::readable(bell), sys::readable(-1)];
        let mut lapsed = false;
        loop {
            let (rung, signalled) = (fds[0].revents != 0, fds[1].revents != 0);
            let plan = |state: &State, busy: bool| {
                if let Some(worker) = lock(&self.worker).as_ref().filter(|_| rung) {
                    worker.bell.silence();
                }
                if let Some(lease) = self.lease.as_ref().filter(|_| lapsed) {
                    lease.end();
                    if busy {
                        lease.penalise();
                    }
                }
                fds.truncate(1);
                fds.push(sys::readable(state.link.control_fd().unwrap_or(-1)));
                let lease = self.lease.as_ref().filter(|lease| lease.is_held());
                if lease.is_none() {
                    state.link.data_fds(&mut |fd| fds.push(sys::readable(fd)));
                }
                (state.alarm, lease)
            };
            let Some((alarm, lease)) = core.turn(signalled, plan) else { return };
            lapsed = self.sleep(&mut fds, alarm, lease);
        }
    }

    /// Sleeps until a turn is due, and says whether that is because the lease has lapsed.
    ///
    /// Renewing takes no lock, so it does not hold up the poller.
    fn sleep(&self, fds: &mut [libc::pollfd], alarm: Option<Time>, lease: Option<&Lease>) -> bool {
        let mut term = Lease::FIRST_TERM;
        loop {
            let left = alarm.map(|alarm| alarm - self.now());
            let Some(lease) = lease.filter(|_| left.is_none_or(|left| left > term)) else {
                sys::poll(fds, left);
                // Frequent timers must not keep alive a lease that nobody uses.
                return lease.is_some_and(|lease| !lease.renew());
            };
            sys::poll(fds, Some(term));
            if fds.iter().any(|entry| entry.revents != 0) {
                return false;
            }
            if !lease.renew() {
                return true;
            }
            term = (term * 2).min(Lease::LONGEST_TERM);
        }
    }
}

impl Runtime for RealTime {
    fn is_real(&self) -> bool {
        true
    }

    fn now(&self) -> Time {
        self.clock.now()
    }

    fn wake_at(&self, core: &Arc<Core>, _: Time) -> Result<()> {
        match &mut *lock(&self.worker) {
            Some(worker) => worker.bell.ring(),
            none => {
                let started = self.start(core);
                *none = Some(
                    started.map_err(|error| failed(&error, "cannot start the device's thread"))?,
                );
            }
        }
        Ok(())
    }

    fn polled(&self) -> bool {
        let Some(lease) = &self.lease else { return false };
        if lease.poll() {
            self.ring();
        }
        lease.is_held()
    }

    fn is_leased(&self) -> bool {
        self.lease.as_ref().is_some_and(Lease::is_held)
    }

    fn end_lease(&self) {
        if self.lease.as_ref().is_some_and(Lease::end) {
            self.ring();
        }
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
        if let Some(lease) = &self.lease {
            lease.end();
        }
    }

    fn stop(&self) {
        let Some(Worker { thread, bell }) = lock(&self.worker).take() else { return };
        bell.ring();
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

//! The driver: one host's engine, link and runtime behind one lock.
//!
//! The caller does the work: a post transmits, and an empty poll drains the link. The runtime takes
//! a [turn](Core::turn) for whatever happens while the program makes no calls. No thread ever holds
//! two nodes' locks, but for a fork, which takes them all.

mod fork;
mod lease;
mod provider;
mod real_time;
mod simulated;
mod state;
mod wait;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use smallvec::SmallVec;
use softverbs_api::Result;
use softverbs_api::raw::Waitable;

pub use fork::install_fork_hooks;
pub(crate) use provider::SimProvider;
pub(crate) use real_time::RealTime;
pub(crate) use simulated::{SimulatedTime, World};
pub(crate) use state::State;

use crate::engine::Engine;
use crate::fault::CallFaults;
use crate::link::{Intake, Link};
use crate::sys::lock;
use crate::time::Time;

/// What gives one node its clock, its threads and its turns.
pub(crate) trait Runtime: Send + Sync {
    /// Whether the clock is real, so that descriptors and forks make sense.
    fn is_real(&self) -> bool;

    fn now(&self) -> Time;

    /// Refuses a thread that may not call the node.
    fn enter(&self) -> Result<()> {
        Ok(())
    }

    /// Promises `core` a turn by `at`, which is sooner than any promised. Called under its lock.
    fn wake_at(&self, core: &Arc<Core>, at: Time) -> Result<()>;

    /// Notes that a poll drains the link, and says whether the program now holds the lease on it.
    /// If so, a turn follows soon after the polls stop. Called under the node's lock.
    fn polled(&self) -> bool;

    /// Whether the program holds the lease. Called under the node's lock.
    fn is_leased(&self) -> bool {
        false
    }

    /// Ends the lease. Called under the node's lock.
    fn end_lease(&self);

    /// The `streak`th poll in a row has found nothing at all. Called with no lock.
    fn idle(&self, streak: u32);

    fn wait(&self, on: &[&dyn Waitable], timeout: Option<Duration>) -> Result<Option<usize>>;

    fn spawn(&self, name: &str, body: Box<dyn FnOnce() + Send>) -> Result<()>;

    /// In a forked child: forgets the parent's threads.
    fn after_fork(&self) {}

    /// Ends the turns of a node that is closed. Called with no lock.
    fn stop(&self);
}

/// The nodes that a caller is to run once it has dropped its lock.
#[derive(Default)]
pub(crate) struct Errands(SmallVec<[Arc<Core>; 4]>);

impl Errands {
    pub fn add(&mut self, node: &Weak<Core>) {
        if !self.0.iter().rev().any(|queued| Arc::as_ptr(queued) == node.as_ptr())
            && let Some(node) = node.upgrade()
        {
            self.0.push(node);
        }
    }

    /// Has each node receive and transmit, and then the nodes that it sent to, until all is quiet.
    #[inline(always)]
    fn run(self, now: Time) {
        // While empty it owns nothing, and dropping it would take a call.
        if self.0.is_empty() { std::mem::forget(self) } else { self.run_all(now) }
    }

    fn run_all(mut self, mut now: Time) {
        /// A message and its ACK are so quick that they share the caller's reading of the clock.
        const FREE_HOPS: usize = 2;
        let mut hops = 0;
        while !self.0.is_empty() {
            let core = self.0.remove(0);
            let mut state = core.lock();
            if state.is_attached() {
                hops += 1;
                now = state.tick(if hops > FREE_HOPS { core.runtime.now() } else { now });
                if state.receive(now) == Intake::More {
                    self.add(&Arc::downgrade(&core));
                }
                state.settle(&core, now, &mut self);
            }
        }
    }
}

/// The part of a node that its runtime and its peers share with it.
pub(crate) struct Core {
    state: Mutex<State>,
    runtime: Arc<dyn Runtime>,
    call_faults: CallFaults,
}

impl Core {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Transmits what a call has left to send, drops the lock, and delivers.
    #[inline]
    fn finish(self: &Arc<Self>, mut state: MutexGuard<'_, State>, now: Time, mut errands: Errands) {
        state.settle(self, now, &mut errands);
        drop(state);
        errands.run(now);
    }

    /// Does all that is due: receives, fires timers and transmits. `signalled` says that the link's
    /// control descriptor is readable.
    ///
    /// Then, still under the lock, shows `plan` the state, whose alarm is when the next turn is due,
    /// and whether this turn had anything to do. Gives `None` once the node is closed.
    pub fn turn<T>(
        self: &Arc<Self>,
        signalled: bool,
        plan: impl FnOnce(&State, bool) -> T,
    ) -> Option<T> {
        let mut state = self.lock();
        if !state.is_attached() {
            return None;
        }
        let (now, mut errands) = (state.tick(self.runtime.now()), Errands::default());
        let busy = state.turn(self, now, signalled, &mut errands);
        let planned = plan(&state, busy);
        drop(state);
        errands.run(now);
        Some(planned)
    }
}

/// One host. Dropping it joins its thread and closes its descriptors.
pub(crate) struct Node(Arc<Core>);

impl Node {
    /// A node that takes its place on the link at its first [`call`](Self::call).
    pub fn new(engine: Engine, link: Box<dyn Link>, runtime: Arc<dyn Runtime>) -> Arc<Self> {
        let state = Mutex::new(State::new(engine, link));
        let core = Arc::new(Core { state, runtime, call_faults: CallFaults::default() });
        if core.runtime.is_real() {
            fork::register(&core);
        }
        Arc::new(Self(core))
    }

    pub fn runtime(&self) -> &dyn Runtime {
        &*self.0.runtime
    }

    /// Runs a verb that sends nothing, sets no timer and destroys no QP. It reads no clock, and does
    /// not start the link.
    #[inline]
    pub fn query<T>(
        &self,
        verb: &'static str,
        body: impl FnOnce(&mut Engine) -> Result<T>,
    ) -> Result<T> {
        let entered = self.enter(verb);
        entered.and_then(|()| body(&mut self.0.lock().engine)).map_err(|error| error.in_verb(verb))
    }

    /// Looks at the engine from outside any verb, so from any thread and at any time.
    pub fn inspect<T>(&self, look: impl FnOnce(&Engine) -> T) -> T {
        look(&self.0.lock().engine)
    }

    /// Runs any verb, then transmits and sets the timer.
    pub fn call<T>(
        &self,
        verb: &'static str,
        body: impl FnOnce(&mut Engine, Time) -> Result<T>,
    ) -> Result<T> {
        self.call_linked(verb, |engine, _, now| body(engine, now))
    }

    /// As [`call`](Self::call), for a verb that claims ports or asks for routes.
    pub fn call_linked<T>(
        &self,
        verb: &'static str,
        body: impl FnOnce(&mut Engine, &mut dyn Link, Time) -> Result<T>,
    ) -> Result<T> {
        let (mut state, now) = self.begin(verb)?;
        let mut errands = Errands::default();
        // The verb may destroy the QP that owes an ACK.
        state.send_held(&self.0, now, &mut errands);
        let State { engine, link, .. } = &mut *state;
        let result = body(engine, &mut **link, now);
        self.0.finish(state, now, errands);
        result.map_err(|error| error.in_verb(verb))
    }

    /// As [`call`](Self::call), for posting sends. An ACK that a poll held back leaves with them.
    /// The outer error is the node's, and means that `body` has not run.
    ///
    /// `body` also says whether its packets can wait. If so, and the program is polling, they leave
    /// at its next empty poll, in one system call with those that it posts until then.
    #[inline]
    pub fn post<T>(
        &self,
        verb: &'static str,
        body: impl FnOnce(&mut Engine, Time) -> (T, bool),
    ) -> Result<T> {
        let (mut state, now) = self.begin(verb)?;
        let (result, can_wait) = body(&mut state.engine, now);
        // A program that always finds completions waiting seldom polls in vain. Its stream of posts
        // stands for polls, or the background thread would wake for every ACK.
        let runtime = self.runtime();
        let leased = (can_wait || runtime.is_leased()) && runtime.polled();
        if leased && state.is_due_to_receive(now) {
            state.advance(now);
            self.0.finish(state, now, Errands::default());
        } else if leased && can_wait {
            state.hold_back();
        } else {
            self.0.finish(state, now, Errands::default());
        }
        Ok(result)
    }

    /// Runs `take`, which must send nothing. If it finds nothing, drains the link and runs it again.
    #[inline]
    pub fn poll<T>(
        &self,
        verb: &'static str,
        mut take: impl FnMut(&mut Engine) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (core, runtime) = (&self.0, self.runtime());
        self.enter(verb)?;
        let mut state = core.lock();
        let mut taken = take(&mut state.engine);
        if !matches!(taken, Ok(None)) {
            return taken.map_err(|error| error.in_verb(verb));
        }
        if !state.is_attached() {
            drop(state);
            runtime.idle(1);
            return Ok(None);
        }

        let (now, mut errands) = (state.tick(runtime.now()), Errands::default());
        let leased = runtime.polled();
        state.send_held(core, now, &mut errands);
        let busy = state.advance(now);
        if busy {
            taken = take(&mut state.engine);
            if leased && matches!(taken, Ok(Some(_))) {
                state.hold_back();
            } else {
                state.settle(core, now, &mut errands);
            }
        }
        let streak = state.count_poll(busy);
        drop(state);
        errands.run(now);
        if streak > 0 {
            runtime.idle(streak);
        }
        taken.map_err(|error| error.in_verb(verb))
    }

    /// Destroys objects whose owner is going. It cannot fail, and does not start the link.
    pub fn tear_down(&self, body: impl FnOnce(&mut Engine)) {
        let (mut state, mut errands) = (self.0.lock(), Errands::default());
        if !state.is_attached() {
            return body(&mut state.engine);
        }
        let now = state.tick(self.runtime().now());
        state.send_held(&self.0, now, &mut errands);
        body(&mut state.engine);
        self.0.finish(state, now, errands);
    }

    /// Gives the link back to the runtime, because the caller has armed a CQ or is about to wait.
    pub fn end_lease(&self) {
        let _state = self.0.lock();
        self.runtime().end_lease();
    }

    pub fn call_faults(&self) -> &CallFaults {
        &self.0.call_faults
    }

    /// Leaves the network without a word. The program can still destroy its objects.
    pub fn crash(&self) {
        let mut state = self.0.lock();
        let now = state.tick(self.runtime().now());
        state.engine.devices.iter_mut().for_each(|device| device.crash(now));
        state.engine.cm.remove_devices();
        state.crashed = true;
        self.close(state);
    }

    fn close(&self, mut state: MutexGuard<'_, State>) {
        state.close();
        drop(state);
        // The thread may be waiting on the link's descriptors, so it ends before they close.
        self.runtime().stop();
        self.0.lock().link.detach();
    }

    /// Refuses a foreign thread, and a call that is to fail.
    #[inline]
    fn enter(&self, verb: &'static str) -> Result<()> {
        let entered = self.runtime().enter().and_then(|()| self.0.call_faults.check(verb));
        entered.map_err(|error| error.in_verb(verb))
    }

    #[inline]
    fn begin(&self, verb: &'static str) -> Result<(MutexGuard<'_, State>, Time)> {
        self.enter(verb)?;
        let mut state = self.0.lock();
        if !state.is_attached() && !state.crashed {
            state.attach(&self.0).map_err(|error| error.in_verb(verb))?;
        }
        let now = state.tick(self.runtime().now());
        Ok((state, now))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let (mut state, mut errands) = (self.0.lock(), Errands::default());
        let now = state.tick(self.runtime().now());
        state.send_last(&self.0, now, &mut errands);
        self.close(state);
        errands.run(now);
        if self.runtime().is_real() {
            fork::unregister(&self.0);
        }
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").finish_non_exhaustive()
    }
}

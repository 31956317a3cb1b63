//! The runtime of the `virtual` link: simulated time, and threads that take turns.
//!
//! There is no scheduler thread. Whoever blocks works through the agenda itself, running nodes in
//! passing, until it comes to a thread: if that is its own, it returns without any switch.

mod agenda;
mod threads;
mod world;

use std::any::Any;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use softverbs_api::raw::Waitable;
use softverbs_api::{Error, ErrorKind, Result};

pub(crate) use world::World;

use super::{Core, Runtime};
use crate::signal::Signal;
use crate::time::Time;

/// One node's share of a [`World`].
pub(crate) struct SimulatedTime {
    world: Arc<World>,
    /// Its place in the agenda.
    index: usize,
    /// What reports call it.
    address: IpAddr,
}

impl SimulatedTime {
    pub fn new(world: &Arc<World>, address: IpAddr) -> Arc<Self> {
        Arc::new(Self { world: world.clone(), index: world.add_node(), address })
    }
}

impl Runtime for SimulatedTime {
    fn is_real(&self) -> bool {
        false
    }

    #[inline]
    fn now(&self) -> Time {
        self.world.now()
    }

    #[inline]
    fn enter(&self) -> Result<()> {
        self.world.enter()
    }

    fn wake_at(&self, core: &Arc<Core>, at: Time) -> Result<()> {
        self.world.set_alarm(self.index, Some((at, core)));
        Ok(())
    }

    fn polled(&self) -> bool {
        false
    }

    fn end_lease(&self) {}

    fn idle(&self, _streak: u32) {
        self.world.idle(self.address);
    }

    fn wait(&self, on: &[&dyn Waitable], timeout: Option<Duration>) -> Result<Option<usize>> {
        self.world.enter()?;
        let signals = on.iter().map(|&waitable| {
            (waitable as &dyn Any).downcast_ref().ok_or_else(|| {
                let why =
                    format!("{waitable:?} is of another backend, whose time is not simulated");
                Error::new(ErrorKind::InvalidInput, why)
            })
        });
        let signals: SmallVec<[&Signal; 4]> = signals.collect::<Result<_>>()?;
        self.world.wait(self.address, &signals, timeout)
    }

    fn spawn(&self, name: &str, body: Box<dyn FnOnce() + Send>) -> Result<()> {
        self.world.enter()?;
        self.world.spawn(name, body)
    }

    fn stop(&self) {
        self.world.set_alarm(self.index, None);
    }
}

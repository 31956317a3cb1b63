//! A barrier that blocks in the provider, so that it works in simulated time.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Host;
use crate::Result;
use crate::raw::Flag;

/// A reusable barrier for a fixed number of threads, created by [`Host::barrier`]. Clones refer to
/// the same barrier.
#[derive(Clone, Debug)]
pub struct Barrier {
    host: Host,
    parties: usize,
    round: Arc<Mutex<Round>>,
}

/// One use of the barrier. Each round has its own flag, so that a slow thread cannot miss its
/// release.
#[derive(Debug, Default)]
struct Round {
    arrived: usize,
    release: Option<Arc<dyn Flag>>,
}

impl Barrier {
    pub(super) fn new(host: &Host, parties: usize) -> Self {
        Self { host: host.clone(), parties, round: Arc::default() }
    }

    /// Blocks until all of the barrier's threads have called `wait`.
    pub fn wait(&self) -> Result<()> {
        let mut round = self.round.lock();
        if round.arrived + 1 >= self.parties {
            std::mem::take(&mut *round).release.inspect(|flag| flag.set(true));
            return Ok(());
        }
        let release = match &round.release {
            Some(flag) => flag.clone(),
            None => round.release.insert(self.host.provider().flag("a barrier")?).clone(),
        };
        round.arrived += 1;
        drop(round);
        while self.host.provider().wait(&[&*release], None)?.is_none() {}
        Ok(())
    }
}

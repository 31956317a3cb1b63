//! Networks in simulated time.

use std::env::{self, VarError};
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;
use std::{error, fmt, thread};

use softverbs_api::Result;

use super::{Fabric, Network, NetworkBuilder, config};
use crate::node::Simulator;

const SEED_VARIABLE: &str = "SOFTVERBS_SEED";
const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(3600);

/// A [`Network`] on the `virtual` link: time is simulated, and a seed makes every choice.
///
/// The same seed, version and program give the same run. Blocking code works as on any backend, if
/// it takes time, threads and synchronisation from [`Host`](softverbs_api::Host). One thread runs at
/// a time, and time jumps when all wait.
///
/// ```
/// use std::time::Duration;
///
/// let simulation = softverbs_sim::Simulation::new(7);
/// let host = simulation.host()?;
/// host.sleep(Duration::from_secs(60))?; // returns at once
/// assert_eq!(host.now(), Duration::from_secs(60));
/// # Ok::<(), softverbs_api::Error>(())
/// ```
///
/// The thread that makes the simulation gets the report of a deadlock, as the error of its wait,
/// and the panics of threads that nobody joins. Dropping the simulation unwinds the threads that
/// are left. If a panic drops it, it prints its seed and its [ladder](Network::ladder).
pub struct Simulation {
    network: Network,
    simulator: Arc<Simulator>,
    seed: u64,
    quiet: bool,
    /// A simulation must be dropped on the thread that made it.
    not_send: PhantomData<*const ()>,
}

impl NetworkBuilder {
    /// Makes a network in simulated time. See [`Simulation`].
    pub fn simulation(self, seed: u64) -> Simulation {
        let simulator = Simulator::new(seed, DEFAULT_TIME_LIMIT);
        let network = Network::new(Fabric::Virtual(Arc::default(), simulator.clone()), &self);
        network.record_ladder();
        Simulation { network, simulator, seed, quiet: false, not_send: PhantomData }
    }
}

impl Simulation {
    /// Makes a simulation at time zero, with no hosts. Hosts get 10.0.0.1, 10.0.0.2 and so on.
    pub fn new(seed: u64) -> Self {
        Network::builder().simulation(seed)
    }

    /// Makes a simulation with the seed in `SOFTVERBS_SEED`, or with 0 if that is not set.
    pub fn from_env() -> Result<Self> {
        Ok(Self::new(seed_from_env()?.unwrap_or(0)))
    }

    /// Returns the seed.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Returns the network, which can be cloned for another thread.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// Returns the next random number from the seed, for a test's own choices.
    pub fn random(&self) -> u64 {
        self.simulator.random()
    }

    /// Returns a hash of every packet delivered and every turn of a thread, with their times.
    pub fn trace_hash(&self) -> u64 {
        self.simulator.activity.trace_hash()
    }

    /// Sets the simulated time at which the simulation stops. The default is an hour.
    ///
    /// The limit ends a run that would retry or poll for ever. A wait then fails with `TimedOut`
    /// and says what each thread waits for, and a poll panics with the same message.
    pub fn set_time_limit(&self, limit: Duration) {
        self.simulator.set_limit(limit);
    }

    /// Stops the simulation from printing its seed and ladder when a panic drops it.
    #[must_use]
    pub fn quiet(mut self) -> Self {
        self.quiet = true;
        self
    }
}

impl Deref for Simulation {
    type Target = Network;

    fn deref(&self) -> &Network {
        &self.network
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        if thread::panicking() && !self.quiet {
            let (seed, ladder) = (self.seed, self.ladder());
            eprintln!("\n{ladder}\nseed {seed} failed; replay it with {SEED_VARIABLE}={seed}");
        }
        self.simulator.end_threads();
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation").field("seed", &self.seed).finish_non_exhaustive()
    }
}

/// Runs `test` in a new [`Simulation`] for each seed from 0 to `runs` − 1, or only for the seed in
/// `SOFTVERBS_SEED` if that is set.
///
/// ```
/// softverbs_sim::simulate(100, |simulation| {
///     let host = simulation.host()?;
///     let worker = host.spawn("worker", || 6 * 7)?;
///     assert_eq!(worker.join()?, 42);
///     Ok(())
/// });
/// ```
///
/// # Panics
///
/// Panics at the first run that panics or returns an error, after printing its ladder and seed.
#[track_caller]
pub fn simulate(runs: u64, mut test: impl FnMut(&Simulation) -> Result<(), Box<dyn error::Error>>) {
    let (first, runs) = match seed_from_env() {
        Ok(Some(seed)) => (seed, 1),
        Ok(None) => (0, runs),
        Err(error) => panic!("{error}"),
    };
    for seed in (0..runs).map(|run| first + run) {
        let simulation = Simulation::new(seed);
        if let Err(error) = test(&simulation) {
            panic!("seed {seed}: {error}");
        }
    }
}

fn seed_from_env() -> Result<Option<u64>> {
    match env::var(SEED_VARIABLE) {
        Err(VarError::NotPresent) => Ok(None),
        Ok(text) if text.is_empty() => Ok(None),
        Ok(text) => text.parse().map(Some).or_else(|_| {
            config::invalid(format!("{SEED_VARIABLE}: {text:?} is not a whole number below 2^64"))
        }),
        Err(error) => config::invalid(format!("{SEED_VARIABLE}: {error}")),
    }
}

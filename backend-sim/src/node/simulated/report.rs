//! The report of a simulation that cannot go on.

use softverbs_api::{Error, ErrorKind};

use super::Simulator;
use crate::engine::{Device, Engine};
use crate::sync::lock;
use crate::time::Time;

/// A report lists at most this many threads, and this many queues.
const MAX_LINES: usize = 32;

impl Simulator {
    /// Says why nothing more will run, what each thread waits for, and what the queues hold.
    /// The caller must not hold the simulator's lock, because this takes the nodes' locks.
    #[cold]
    pub(super) fn report(&self) -> Error {
        let state = lock(&self.state);
        let (kind, headline) = if state.tasks.is_empty() {
            let now = self.now() - Time::ZERO;
            (ErrorKind::Deadlock, format!("deadlock at {now:?}, with nothing left to happen"))
        } else {
            let limit = state.limit - Time::ZERO;
            (ErrorKind::TimedOut, format!("the simulation has reached its time limit of {limit:?}"))
        };
        let threads =
            state.threads.live().map(|it| format!("thread {:?} {}", it.name, it.waits_for));
        let threads = first_lines(threads, "and more threads");
        drop(state);

        let nodes = self.nodes();
        let describe = |lines: fn(&Engine) -> Vec<String>| {
            nodes.iter().flat_map(move |core| lines(&core.lock_with_time().engine))
        };
        let pending = describe(|engine| {
            let of_devices = engine.devices.iter().flat_map(Device::describe_pending);
            of_devices.chain(engine.cm.describe_pending()).take(MAX_LINES + 1).collect()
        });
        let receivers = describe(|engine| {
            engine.devices.iter().flat_map(Device::describe_receivers).take(MAX_LINES + 1).collect()
        });
        let queues = first_lines(pending.chain(receivers), "and more queues");
        Error::new(kind, format!("{headline}{threads}{queues}\n"))
    }
}

/// Indents the first lines, and adds `more` if any are left out.
fn first_lines(mut lines: impl Iterator<Item = String>, more: &str) -> String {
    let mut shown: Vec<_> = lines.by_ref().take(MAX_LINES).collect();
    shown.extend(lines.next().map(|_| more.to_owned()));
    shown.iter().flat_map(|line| ["\n  ", line]).collect()
}

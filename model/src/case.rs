//! Generating, running and shrinking cases.

use std::fmt::{self, Debug};
use std::panic::{self, AssertUnwindSafe};

use rand_core::{RngCore, SeedableRng};
use rand_pcg::Pcg32;

use crate::choices::{Block, Choices, Decode, DecodeFor};
use crate::harness::Harness;
use crate::transport_settings::TransportSettings;
use crate::verdict::Verdict;
use crate::{Coverage, Failure, Subject, cm, forgery, qp, transport};

/// A case has at most this many steps.
pub(crate) const MAX_STEPS: usize = 64;

/// The kind of operations that a [`Case`] makes, and the model that checks them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Machine {
    /// Calls legal and illegal verbs, with no faults. The model predicts every errno, state,
    /// completion, event and byte of memory.
    Qp,
    /// Manages connections while messages are lost or repeated and hosts crash. The model allows
    /// only legal sequences of events, and no leak.
    Cm,
    /// Sends traffic under faults. Each message must arrive once, in order and intact, or fail with
    /// the right status.
    Transport,
    /// Sends forged packets into live connections. They must not change any memory to which no key
    /// gives access.
    Forgery,
}

/// Carries out the steps of one machine, and checks their results.
pub(crate) trait Runner<'a>: Sized {
    type Setup: Decode + Debug;
    type Step: DecodeFor<Self::Setup> + Debug;

    fn start(harness: &'a Harness<'a>, setup: &Self::Setup) -> Verdict<Self>;
    fn step(&mut self, step: &Self::Step) -> Verdict;
    /// Waits for all work to end, makes the final checks and destroys every object.
    fn finish(&mut self) -> Verdict;
}

/// A setup and a list of operations and faults. `Debug` prints them in a form meant for people.
#[derive(Clone, PartialEq, Eq)]
pub struct Case {
    machine: Machine,
    /// The first block decides the setup, and each of the others decides one step.
    blocks: Vec<Block>,
}

/// The summary of a run that agreed with the model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// A digest of the run. In a simulation it covers every packet and its time, and one version of
    /// this crate always gives the same digest for a case.
    pub trace: u64,
    /// The transitions, statuses, states and events that the run reached.
    pub coverage: Coverage,
}

impl Report {
    /// Adds the report of the next run, so that `self` summarises a series of runs.
    pub fn extend(&mut self, next: &Self) {
        self.trace = mix(self.trace, next.trace);
        self.coverage.merge(&next.coverage);
    }
}

pub(crate) fn mix(digest: u64, word: u64) -> u64 {
    (digest.rotate_left(23) ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Case {
    /// Generates the case for `seed`. The seed also picks one of the machines that `subject` can
    /// run.
    pub fn from_seed(seed: u64, subject: &Subject) -> Self {
        use Machine::*;
        let machines: &[Machine] = match subject.is_simulated() {
            true => &[Qp, Qp, Qp, Qp, Cm, Cm, Transport, Transport, Transport, Forgery],
            false => &[Qp, Qp, Cm],
        };
        let mut rng = Pcg32::seed_from_u64(seed);
        let machine = machines[rng.next_u32() as usize % machines.len()];
        let mut blocks = vec![[0; _]; 9 + rng.next_u32() as usize % (MAX_STEPS - 7)];
        rng.fill_bytes(blocks.as_flattened_mut());
        Self { machine, blocks }
    }

    /// Decodes a case from arbitrary bytes. Another version may decode the same bytes differently.
    pub fn from_bytes(machine: Machine, bytes: &[u8]) -> Self {
        let count = bytes.len().div_ceil(size_of::<Block>()).clamp(1, 1 + MAX_STEPS);
        let mut blocks = vec![[0; _]; count];
        blocks.as_flattened_mut().iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        Self { machine, blocks }
    }

    /// Returns the machine that the case is for.
    pub fn machine(&self) -> Machine {
        self.machine
    }

    /// Runs the case on `subject`. A panic in the subject is reported as a failure.
    ///
    /// # Errors
    ///
    /// Returns the first disagreement with the model. [`Machine::Transport`] and
    /// [`Machine::Forgery`] fail at once on a subject that is not [simulated](Subject::simulated).
    pub fn run(&self, subject: &Subject) -> Result<Report, Failure> {
        let (harness, mut at) = (Harness::new(subject, self.seed(), self.settings()), None);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| match self.machine {
            Machine::Qp => self.drive::<qp::Run>(&harness, &mut at),
            Machine::Cm => self.drive::<cm::Run>(&harness, &mut at),
            Machine::Transport => self.drive::<transport::Run>(&harness, &mut at),
            Machine::Forgery => self.drive::<forgery::Run>(&harness, &mut at),
        }));
        let outcome = outcome.unwrap_or_else(|payload| {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied());
            fail!("panicked: {}", text.unwrap_or("with no message"))
        });
        match outcome {
            Ok(()) => Ok(harness.report()),
            Err(failure) => Err(Failure { step: at, ladder: harness.ladder(), ..failure }),
        }
    }

    fn drive<'a, D: Runner<'a>>(
        &self,
        harness: &'a Harness<'a>,
        at: &mut Option<usize>,
    ) -> Verdict {
        let (setup, steps) = self.decode::<D>();
        let mut runner = D::start(harness, &setup)?;
        for (index, step) in steps.iter().enumerate() {
            *at = Some(index);
            runner.step(step)?;
        }
        *at = None;
        runner.finish()
    }

    /// Returns the seed of the simulation: the last bytes of the setup's block, which no setup reads.
    fn seed(&self) -> u64 {
        u64::from_le_bytes(*self.blocks[0].last_chunk().expect("a block has over 8 bytes"))
    }

    fn settings(&self) -> TransportSettings {
        TransportSettings::from_seed(self.seed(), self.machine == Machine::Transport)
    }

    fn decode<'a, D: Runner<'a>>(&self) -> (D::Setup, Vec<D::Step>) {
        let setup = D::Setup::decode(&mut Choices::new(&self.blocks[0]));
        let steps =
            self.blocks[1..].iter().map(|block| D::Step::decode(&mut Choices::new(block), &setup));
        let steps = steps.collect();
        (setup, steps)
    }

    fn show<'a, D: Runner<'a>>(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (setup, steps) = self.decode::<D>();
        write!(f, "{:?} machine, {setup:?}", self.machine)?;
        write!(f, "\nin a simulation, {:?}", self.settings())?;
        steps.iter().enumerate().try_for_each(|(index, step)| write!(f, "\n{index:3}: {step:?}"))
    }

    /// Returns a shorter and simpler case for which `fails` is still true. It calls `fails` at most
    /// `tries` times.
    #[must_use]
    pub fn shrink(&self, mut tries: usize, mut fails: impl FnMut(&Self) -> bool) -> Self {
        let mut best = self.clone();
        let mut attempt = |best: &mut Self, change: &dyn Fn(&mut Vec<Block>)| {
            let mut other = best.clone();
            change(&mut other.blocks);
            if other != *best && tries > 0 {
                tries -= 1;
                if fails(&other) {
                    *best = other;
                }
            }
        };
        loop {
            let before = best.clone();
            for size in [16, 4, 1] {
                for start in (1..best.blocks.len()).step_by(size).rev() {
                    attempt(&mut best, &|blocks| {
                        drop(blocks.drain(start..blocks.len().min(start + size)))
                    });
                }
            }
            if best.blocks.len() == before.blocks.len() {
                for byte in 0..size_of_val(&best.blocks[..]) {
                    attempt(&mut best, &|blocks| blocks.as_flattened_mut()[byte] = 0);
                }
            }
            if best == before {
                return best;
            }
        }
    }
}

impl Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.machine {
            Machine::Qp => self.show::<qp::Run>(f),
            Machine::Cm => self.show::<cm::Run>(f),
            Machine::Transport => self.show::<transport::Run>(f),
            Machine::Forgery => self.show::<forgery::Run>(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shrinking_keeps_only_what_the_failure_needs() {
        let mut bytes = vec![9; 20 * size_of::<Block>()];
        bytes[7 * size_of::<Block>() + 3] = 200;
        let fails = |case: &Case| case.blocks.as_flattened().contains(&200);
        let small = Case::from_bytes(Machine::Qp, &bytes).shrink(usize::MAX, fails);
        let mut needed = [0; _];
        needed[3] = 200;
        assert_eq!(small.blocks, [[0; _], needed]);
    }

    #[test]
    fn shrinking_stops_at_its_limit() {
        let mut calls = 0;
        let _ = Case::from_seed(1, &Subject::simulated()).shrink(5, |_| {
            calls += 1;
            false
        });
        assert_eq!(calls, 5);
    }
}

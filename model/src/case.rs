//! Cases: making, running and shrinking them.

use std::fmt::{self, Debug};
use std::panic::{self, AssertUnwindSafe};

use rand_core::{RngCore, SeedableRng};
use rand_pcg::Pcg32;

use crate::choices::{Block, Choices, Decode, DecodeFor};
use crate::harness::Harness;
use crate::verdict::Verdict;
use crate::{Coverage, Failure, Subject, cm, forgery, qp, transport};

/// The most steps in a case.
pub(crate) const MAX_STEPS: usize = 64;

/// What a [`Case`] exercises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Machine {
    /// Verbs, legal or not, with no faults. The model predicts every errno, state, completion, event
    /// and byte of memory.
    Qp,
    /// Connection management under lost and repeated messages and crashes. The model allows only
    /// legal event sequences, and no leak.
    Cm,
    /// Traffic under faults: delivery exactly once, in order and intact, or the right failure.
    Transport,
    /// Forged packets into live connections, which must not reach memory that no key opens.
    Forgery,
}

/// One machine: its steps as data, and what carries them out.
pub(crate) trait Runner<'a>: Sized {
    type Setup: Decode + Debug;
    type Step: DecodeFor<Self::Setup> + Debug;

    fn start(harness: &'a Harness<'a>, setup: &Self::Setup) -> Verdict<Self>;
    fn step(&mut self, step: &Self::Step) -> Verdict;
    /// Lets all work end, makes the last checks and destroys everything.
    fn finish(&mut self) -> Verdict;
}

/// A setup and a list of operations and faults. `Debug` prints them, for people to read.
#[derive(Clone, PartialEq, Eq)]
pub struct Case {
    machine: Machine,
    /// The first is the setup's.
    blocks: Vec<Block>,
}

/// What a run that agreed with the model did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// A digest of the run. In a simulation it covers every packet and its time, and is the same
    /// whenever this version runs the case.
    pub trace: u64,
    /// What it reached.
    pub coverage: Coverage,
}

impl Report {
    /// Adds the next run to this summary of runs.
    pub fn extend(&mut self, next: &Self) {
        self.trace = mix(self.trace, next.trace);
        self.coverage.merge(&next.coverage);
    }
}

pub(crate) fn mix(digest: u64, word: u64) -> u64 {
    (digest.rotate_left(23) ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Case {
    /// The case of a seed, for one of the machines that `subject` can run.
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

    /// The case that any bytes stand for. What they mean may change with the version.
    pub fn from_bytes(machine: Machine, bytes: &[u8]) -> Self {
        let count = bytes.len().div_ceil(size_of::<Block>()).clamp(1, 1 + MAX_STEPS);
        let mut blocks = vec![[0; _]; count];
        blocks.as_flattened_mut().iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        Self { machine, blocks }
    }

    /// Its machine.
    pub fn machine(&self) -> Machine {
        self.machine
    }

    /// Runs it. A panic of the subject's is a failure too.
    ///
    /// # Errors
    ///
    /// The first disagreement with the model. [`Machine::Transport`] and [`Machine::Forgery`] fail at
    /// once on a subject that is not [simulated](Subject::simulated).
    pub fn run(&self, subject: &Subject) -> Result<Report, Failure> {
        // The seed of a simulation is the end of the setup's gene, which no setup reads.
        let seed = u64::from_le_bytes(*self.blocks[0].last_chunk().expect("a gene is long"));
        let (harness, mut at) = (Harness::new(subject, seed), None);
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
        steps.iter().enumerate().try_for_each(|(index, step)| write!(f, "\n{index:3}: {step:?}"))
    }

    /// A shorter and plainer case that `fails` too, found in at most `tries` calls of it.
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

//! Where Soft-RoCE departs from the specification or the man pages.

use crate::{Outcome, Rig};

/// A case that Soft-RoCE is known to fail. There it counts as skipped, if it fails in the known way.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Deviation {
    /// The case's name.
    pub case: &'static str,
    /// Part of its failure message; `None` if it is not run, because it harms the kernel.
    pub symptom: Option<&'static str>,
    /// What Soft-RoCE does.
    pub what: &'static str,
}

/// The deviations of Soft-RoCE in Linux 6.1. `docs/fidelity.md` has the evidence for each.
pub const SOFT_ROCE_DEVIATIONS: &[Deviation] = &[];

/// The vendor number that Soft-RoCE reports, which no vendor owns.
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

pub(crate) fn find(rig: &Rig, case: &str) -> Option<&'static Deviation> {
    let soft_roce = rig.a.provider.backend() == "hw" && rig.a.attr.vendor_id == SOFT_ROCE_VENDOR;
    SOFT_ROCE_DEVIATIONS.iter().find(|deviation| soft_roce && deviation.case == case)
}

impl Deviation {
    /// Whether the symptom is that something never comes.
    pub(crate) fn is_silence(&self) -> bool {
        self.symptom.is_some_and(|symptom| symptom.ends_with("never came"))
    }

    /// A pass stays a pass, since later kernels mend these; another failure stays a failure.
    pub(crate) fn judge(&self, run: impl FnOnce() -> Outcome) -> Outcome {
        let skipped = Outcome::Skipped(format!("Soft-RoCE deviates: {}", self.what));
        let Some(symptom) = self.symptom else { return skipped };
        match run() {
            Outcome::Failed(why) if why.contains(symptom) => skipped,
            outcome => outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_known_failure_is_excused() {
        let known = Deviation { case: "x", symptom: Some("got B"), what: "it says B" };
        let failed = |why: &str| Outcome::Failed(why.into());
        let skipped = Outcome::Skipped("Soft-RoCE deviates: it says B".into());
        assert_eq!(known.judge(|| failed("wanted A, got B")), skipped);
        assert_eq!(known.judge(|| failed("wanted A, got C")), failed("wanted A, got C"));
        assert_eq!(known.judge(|| Outcome::Passed), Outcome::Passed);
        assert_eq!(Deviation { symptom: None, ..known }.judge(|| unreachable!()), skipped);
    }

    #[test]
    fn every_deviation_names_a_case() {
        for deviation in SOFT_ROCE_DEVIATIONS {
            assert!(crate::cases().any(|case| case.name() == deviation.case), "{}", deviation.case);
        }
    }
}

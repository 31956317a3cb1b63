//! Cases that a device is known to fail. They count as skipped, if they fail in the known way.

use crate::{Deviation, Outcome, Rig};

pub(crate) fn find(rig: &Rig, case: &str) -> Option<&'static Deviation> {
    let known = Deviation::of_hardware(&rig.a.attr).iter();
    known.filter(|_| rig.a.provider.backend() == "hw").find(|it| it.cases.contains(&case))
}

/// Whether the symptom is that something never comes.
pub(crate) fn is_silence(deviation: &Deviation) -> bool {
    deviation.symptoms.iter().any(|symptom| symptom.ends_with("never came"))
}

/// A pass stays a pass, since later kernels mend these; another failure stays a failure.
pub(crate) fn judge(deviation: &Deviation, run: impl FnOnce() -> Outcome) -> Outcome {
    let skipped = Outcome::Skipped(format!("Soft-RoCE deviates: {}", deviation.what));
    if deviation.symptoms.is_empty() {
        return skipped;
    }
    match run() {
        Outcome::Failed(why) if deviation.symptoms.iter().any(|known| why.contains(known)) => {
            skipped
        }
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SOFT_ROCE_DEVIATIONS;

    #[test]
    fn only_the_known_failure_is_excused() {
        let mut known = SOFT_ROCE_DEVIATIONS[0];
        (known.what, known.symptoms) = ("it says B", &["got B"]);
        let failed = |why: &str| Outcome::Failed(why.into());
        let skipped = Outcome::Skipped("Soft-RoCE deviates: it says B".into());
        assert_eq!(judge(&known, || failed("wanted A, got B")), skipped);
        assert_eq!(judge(&known, || failed("wanted A, got C")), failed("wanted A, got C"));
        assert_eq!(judge(&known, || Outcome::Passed), Outcome::Passed);
        known.symptoms = &[];
        assert_eq!(judge(&known, || unreachable!()), skipped);
    }

    #[test]
    fn every_deviation_names_a_case() {
        for name in SOFT_ROCE_DEVIATIONS.iter().flat_map(|deviation| deviation.cases) {
            assert!(crate::cases().any(|case| case.name() == *name), "{name}");
        }
    }
}

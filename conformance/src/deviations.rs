//! Excuses the failures that a device is known to have, and no others.
//!
//! A failure is known if the first line of its message is a symptom of a [`Deviation`] that names
//! the running case. A case that has only known failures counts as skipped.

use std::cell::RefCell;

use crate::{Deviation, Outcome, Rig};

thread_local! {
    /// The deviations that name the running case, and whether each has shown itself.
    static EXPECTED: RefCell<Vec<(Deviation, bool)>> = const { RefCell::new(Vec::new()) };
}

/// Returns the deviations of the rig's device that name `case`.
pub(crate) fn of_case(rig: &Rig, case: &str) -> Vec<Deviation> {
    let known = if rig.a.is_hardware() { Deviation::of_hardware(&rig.a.attr) } else { &[] };
    known.iter().filter(|deviation| deviation.cases.contains(&case)).copied().collect()
}

/// Returns whether the running case is known to fail with this first line.
pub(crate) fn is_known(symptom: &str) -> bool {
    EXPECTED.with_borrow(|expected| expected.iter().any(|it| it.0.symptoms.contains(&symptom)))
}

/// Fails the case with `message`, unless that failure is known.
///
/// After a known failure the case goes on, so that its remaining checks still apply to the device.
#[track_caller]
pub(crate) fn fail_unless_known(message: &str) {
    assert!(record(message), "{message}");
}

/// Marks the deviation that explains `message` as seen. Returns false if there is none.
fn record(message: &str) -> bool {
    let line = message.lines().next().unwrap_or_default();
    let symptom = line.split_once(" (at ").map_or(line, |(symptom, _location)| symptom);
    EXPECTED.with_borrow_mut(|expected| {
        let found = expected.iter_mut().find(|it| it.0.symptoms.contains(&symptom));
        found.map(|(_, seen)| *seen = true).is_some()
    })
}

/// Runs a case that `deviations` name. A case that shows none of them keeps its own outcome, since
/// a later kernel may have fixed them.
pub(crate) fn run_excusing(deviations: &[Deviation], case: impl FnOnce() -> Outcome) -> Outcome {
    let skipped = |what: &str| Outcome::Skipped(format!("Soft-RoCE deviates: {what}"));
    if let Some(race) = deviations.iter().find(|deviation| deviation.symptoms.is_empty()) {
        return skipped(race.what);
    }
    EXPECTED.set(deviations.iter().map(|deviation| (*deviation, false)).collect());
    let outcome = case();
    let unexcused = matches!(&outcome, Outcome::Failed(message) if !record(message));
    let seen = Vec::from_iter(EXPECTED.take().iter().filter(|it| it.1).map(|it| it.0.what));
    if unexcused || seen.is_empty() { outcome } else { skipped(&seen.join("; ")) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SOFT_ROCE_DEVIATIONS;

    fn deviation(what: &'static str, symptoms: &'static [&'static str]) -> Deviation {
        let mut deviation = SOFT_ROCE_DEVIATIONS[0];
        (deviation.what, deviation.symptoms) = (what, symptoms);
        deviation
    }

    fn failed(message: &str) -> Outcome {
        Outcome::Failed(message.into())
    }

    fn skipped(what: &str) -> Outcome {
        Outcome::Skipped(format!("Soft-RoCE deviates: {what}"))
    }

    #[test]
    fn only_the_whole_symptom_is_excused() {
        let known = [deviation("it says B", &["got B"])];
        for same in ["got B", "got B (at a.rs:1)", "got B\nin request 3 (at a.rs:1)"] {
            assert_eq!(run_excusing(&known, || failed(same)), skipped("it says B"));
        }
        for other in ["got C", "got B twice", "it got B", "got C\ngot B", ""] {
            assert_eq!(run_excusing(&known, || failed(other)), failed(other));
        }
        assert_eq!(run_excusing(&known, || Outcome::Passed), Outcome::Passed);
    }

    #[test]
    fn a_case_goes_on_after_a_known_failure_and_may_still_fail() {
        let known = [deviation("it says B", &["got B"]), deviation("it says C", &["got C"])];
        let after_b = |outcome: Outcome| {
            run_excusing(&known, || {
                fail_unless_known("got B");
                outcome
            })
        };
        assert_eq!(after_b(Outcome::Passed), skipped("it says B"));
        assert_eq!(after_b(failed("got C")), skipped("it says B; it says C"));
        assert_eq!(after_b(failed("got D")), failed("got D"));
        assert!(!is_known("got B"), "the next case must not inherit the excuse");
    }

    #[test]
    fn a_case_that_a_race_decides_is_not_run() {
        let outcome = run_excusing(&[deviation("it races", &[])], || unreachable!());
        assert_eq!(outcome, skipped("it races"));
    }

    #[test]
    fn every_case_that_a_deviation_names_exists() {
        let names = Vec::from_iter(crate::cases().map(crate::Case::name));
        for name in SOFT_ROCE_DEVIATIONS.iter().flat_map(|deviation| deviation.cases) {
            assert!(names.iter().any(|case| case == name), "{name}");
        }
    }
}

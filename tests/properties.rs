//! Checks the emulator against the models, with fixed seeds.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use softverbs::sim::{Fault, Network, Simulation};
use softverbs_model::{Case, Machine, Report, Subject, strategy};

fn agrees(case: &Case) -> Result<(), TestCaseError> {
    case.run(&Subject::simulated())
        .map(drop)
        .map_err(|failure| TestCaseError::fail(failure.to_string()))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(4791),
        failure_persistence: None,
        max_shrink_iters: 10_000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn verbs_do_what_the_model_predicts(case in strategy::case(Machine::Qp)) {
        agrees(&case)?;
    }

    #[test]
    fn the_cm_gives_legal_events_and_leaks_nothing(case in strategy::case(Machine::Cm)) {
        agrees(&case)?;
    }

    #[test]
    fn transports_keep_their_promises_under_faults(case in strategy::case(Machine::Transport)) {
        agrees(&case)?;
    }

    #[test]
    fn forged_packets_do_no_harm(case in strategy::case(Machine::Forgery)) {
        agrees(&case)?;
    }

    #[test]
    fn a_simulation_takes_the_exported_faults_and_heals(faults in strategy::faults(3, 0..8)) {
        let simulation = Simulation::new(0);
        let _hosts = [simulation.host()?, simulation.host()?, simulation.host()?];
        faults.into_iter().chain([Fault::Heal]).try_for_each(|fault| simulation.inject(fault))?;
        prop_assert_eq!(simulation.unfired_faults(), []);
    }
}

/// Runs the first `runs` seeds, as `softverbs fuzz` does.
fn sweep(subject: &Subject, runs: u64) -> Report {
    let mut report = Report::default();
    for seed in 0..runs {
        let case = Case::from_seed(seed, subject);
        report.extend(
            &case.run(subject).unwrap_or_else(|failure| panic!("seed {seed} {failure}\n{case:?}")),
        );
    }
    report
}

#[test]
fn the_first_seeds_agree_and_reach_everything() {
    for tally in sweep(&Subject::simulated(), 5_000).coverage.tallies() {
        assert!(tally.missed.is_empty(), "{} not reached: {:?}", tally.title, tally.missed);
    }
}

#[test]
fn a_trace_depends_on_the_seeds_alone() {
    let trace = |runs| sweep(&Subject::simulated(), runs).trace;
    assert_eq!(trace(40), std::thread::scope(|scope| scope.spawn(|| trace(40)).join().unwrap()));
    assert_ne!(trace(40), trace(41));
}

#[test]
fn the_real_time_links_agree() {
    for network in [Network::memory(), Network::udp().unwrap()] {
        let hosts = [network.host().unwrap(), network.host().unwrap()];
        sweep(&Subject::hosts(hosts.each_ref(), None).unwrap(), 30);
    }
}

#[test]
fn a_machine_with_faults_refuses_real_time() {
    let host = Network::memory().host().unwrap();
    let subject = Subject::hosts([&host, &host], None).unwrap();
    let failure = Case::from_bytes(Machine::Transport, &[]).run(&subject).unwrap_err();
    assert_eq!(failure.to_string(), "this machine needs a simulation");
}

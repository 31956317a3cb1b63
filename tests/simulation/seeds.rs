//! What a seed decides, and replaying it.

use std::collections::BTreeSet;
use std::process::Command;

use softverbs::sim::{Conditions, Direction, Fault, simulate};

use super::*;

/// Races three clients to a counter over a bad network. Returns the order in which they got there.
fn race(simulation: &Simulation) -> Result<Vec<u64>> {
    let bad = Conditions::new().loss(0.05).duplication(0.05).reordering(0.1).corruption(0.02);
    let server = simulation.host()?;
    let (mut clients, mut kept) = (Vec::new(), Vec::new());
    let counter = server.create_id(PortSpace::Tcp).and_then(|id| {
        id.bind_addr((server.ip()?, 0))?;
        Ok((id.pd()?.alloc_shared(8, Access::READ_WRITE_ATOMIC)?, id))
    })?;
    let (start, at) = (server.barrier(4), counter.0.remote());
    for _ in 0..3 {
        let (host, start) = (simulation.host()?, start.clone());
        let (connection, far_end) = connect(&host, &server)?;
        kept.push(far_end);
        clients.push(host.spawn("client", move || {
            start.wait()?;
            connection.send([7; 9000])?;
            connection.fetch_add(at, 1)
        })?);
    }
    simulation.inject(Fault::Conditions(Direction::All, bad.jitter(Duration::from_micros(5))))?;
    start.wait()?;
    clients.into_iter().map(|client| client.join()?).collect()
}

fn outcome(seed: u64) -> (Vec<u64>, u64) {
    let simulation = Simulation::new(seed);
    (race(&simulation).unwrap(), simulation.trace_hash())
}

#[test]
fn a_seed_gives_one_run_and_other_seeds_give_others() {
    let outcomes: Vec<_> = (0..40).map(outcome).collect();
    assert_eq!(outcomes, (0..40).map(outcome).collect::<Vec<_>>());
    let (orders, hashes): (BTreeSet<_>, BTreeSet<_>) = outcomes.into_iter().unzip();
    assert_eq!((orders.len(), hashes.len()), (6, 40));
}

/// With `SIMULATION_TEST_STRICT` set, this fails at the first seed by which the last client wins.
#[test]
fn three_clients_each_count_once() {
    let strict = std::env::var_os("SIMULATION_TEST_STRICT").is_some();
    simulate(40, |simulation| {
        let mut order = race(simulation)?;
        println!("trace {:x} of seed {}.", simulation.trace_hash(), simulation.seed());
        assert!(!strict || order[2] != 0, "the last client won");
        order.sort_unstable();
        assert_eq!(order, [0, 1, 2]);
        Ok(())
    });
}

#[test]
fn a_failure_prints_its_ladder_and_a_seed_that_replays_in_another_process() {
    let run = |seed: &str| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "seeds::three_clients_each_count_once"]);
        command.env("SIMULATION_TEST_STRICT", "1").env("SOFTVERBS_SEED", seed);
        let output = command.output().unwrap();
        assert!(!output.status.success());
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let (seed, (_, hash)) =
        (0..).map(|seed| (seed, outcome(seed))).find(|run| run.1.0[2] == 0).unwrap();
    let (search, replay) = (run(""), run(&seed.to_string()));
    for output in [&search, &replay] {
        assert!(output.contains(&format!("replay it with SOFTVERBS_SEED={seed}\n")), "{output}");
        assert!(output.contains(&format!("trace {hash:x} of seed {seed}.")), "{output}");
        assert!(output.contains("FETCH_ADD"), "{output}");
    }
    assert_eq!(replay.matches("trace ").count(), 1);
    assert!(run("seven").contains(r#"SOFTVERBS_SEED: "seven" is not a whole number"#));
}

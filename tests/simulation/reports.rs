//! What a failed simulation reports: stuck queues, the ladder, and the seeds that ran.

use std::process::Command;

use softverbs::raw::{MrDesc, SendOp, SendWr};
use softverbs::sim::{Direction, Fault, simulate_seeds};

use super::*;

/// Connects two ends, and posts no receives.
fn bare_pair(simulation: &Simulation) -> Result<(End, End)> {
    let (a, b) = (End::new(simulation, QpType::Rc)?, End::new(simulation, QpType::Rc)?);
    a.qp.connect(&b.qp.endpoint()?)?;
    b.qp.connect(&a.qp.endpoint()?)?;
    Ok((a, b))
}

fn name(end: &End) -> String {
    format!("QP {:#x} at {}", end.qp.qp_num(), end.ip)
}

#[track_caller]
fn assert_says(report: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(report.contains(part), "no {part:?} in\n{report}"));
}

#[test]
fn a_forgotten_receive_is_a_deadlock_that_names_both_qps_after_few_retries() -> Result<()> {
    let simulation = Simulation::new(0);
    let (a, b) = bare_pair(&simulation)?;
    a.post(b"anyone?")?;
    let error = a.cq.wait(None).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Deadlock);
    let held_up = format!("{} is held up by its send of 7 B, which has had RNR NAKs for", name(&a));
    assert_says(error.explanation(), &[&held_up, &format!(": {} has no receive posted", name(&b))]);
    assert!(b.counters()?.rnr_naks_sent <= 2000);
    Ok(())
}

#[test]
fn a_program_that_spins_on_a_forgotten_receive_reaches_the_time_limit_with_few_retries() {
    let simulation = Simulation::new(0).quiet();
    let (a, b) = bare_pair(&simulation).unwrap();
    a.post(b"anyone?").unwrap();
    let spin = std::panic::AssertUnwindSafe(|| while a.cq.poll().unwrap().is_none() {});
    let report = std::panic::catch_unwind(spin).unwrap_err().downcast::<String>().unwrap();
    assert_says(&report, &["time limit", "RNR NAKs for 3600.0s"]);
    assert!(b.counters().unwrap().rnr_naks_sent <= 2000);
}

#[test]
fn paused_rnr_retries_go_on_within_one_rnr_wait_of_anything_that_changes_their_answer() -> Result<()>
{
    type Change = fn(&Simulation, &End) -> Result<()>;
    let changes: [(Change, _); 3] = [
        (|_, b| Ok(b.qp.post_recv(0, b.pd.alloc_buf(64)?)?), WcStatus::SUCCESS),
        (|_, b| b.qp.modify(&QpAttr::to(QpState::Error)), WcStatus::RETRY_EXC_ERR),
        (|sim, _| sim.inject(Fault::Partition(Direction::All)), WcStatus::RETRY_EXC_ERR),
    ];
    for (change, status) in changes {
        let simulation = Simulation::new(0);
        let (a, b) = bare_pair(&simulation)?;
        a.post(b"anyone?")?;
        a.host.sleep(Duration::from_secs(600))?;
        let sent = a.counters()?.tx_packets;
        change(&simulation, &b)?;
        a.host.sleep(Duration::from_micros(640 + 5))?;
        assert_eq!(a.counters()?.tx_packets, sent + 1);
        assert_eq!(a.status()?, status);
    }
    Ok(())
}

#[test]
fn a_paused_send_fails_once_its_memory_is_deregistered() -> Result<()> {
    let simulation = Simulation::new(0);
    let (a, _b) = bare_pair(&simulation)?;
    let mut data = *b"anyone?";
    // SAFETY: `data` outlives the region, and nothing else uses it.
    let region = unsafe { a.pd.register(&MrDesc::new(data.as_mut_ptr(), 7, Access::empty())) }?;
    let sges = [region.sge(..)?];
    // SAFETY: the emulator checks the key each time that it reads the memory.
    unsafe { a.qp.post_send_raw(&SendWr::new(0, SendOp::Send, &sges).flags(SendFlags::SIGNALED)) }?;
    a.host.sleep(Duration::from_secs(600))?;
    region.deregister()?;
    assert_eq!(a.status()?, WcStatus::LOC_PROT_ERR);
    Ok(())
}

#[test]
fn a_deadlock_says_what_each_queue_holds_or_waits_for() -> Result<()> {
    let simulation = Simulation::new(0);
    let (a, b) = End::pair(&simulation, QpType::Rc)?;
    a.qp.post_send(SendRequest::send(a.pd.buf_from(b"early")?).signaled(false))?;
    a.host.sleep(Duration::from_millis(1))?;
    let listener = b.host.listen((b.ip, 7))?;
    let (caller, address) = (a.host.clone(), listener.local_addr());
    let _calling = a.host.spawn("caller", move || caller.connect(address).map(drop))?;
    b.cq.arm(false)?;
    let error = b.cq.channel().wait(None).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Deadlock);
    let completion = format!(
        "a CQ at {} holds an unpolled completion (SUCCESS, QP {:#x}); it was armed too late",
        b.ip,
        b.qp.qp_num()
    );
    let unsignalled = format!("{} has finished 1 unsignalled request", name(&a));
    let receives = format!("{} waits for a message, with 255 receives posted", name(&b));
    let request = format!("a CM channel at {} holds an unread CONNECT_REQUEST event", b.ip);
    assert_says(error.explanation(), &[&completion, &unsignalled, &receives, &request]);
    Ok(())
}

/// Sends one message over each of 20 connections, and drops them all, as a test that fails would.
fn send_and_tear_down(simulation: &Simulation) -> Result<()> {
    let (client, server) = (simulation.host()?, simulation.host()?);
    let pairs = (0..20).map(|_| connect(&client, &server)).collect::<Result<Vec<_>>>()?;
    pairs.iter().try_for_each(|(near, _)| near.send("the last message"))
}

#[test]
fn the_ladder_of_a_failure_ends_before_the_destructors() -> Result<()> {
    let simulation = Simulation::new(0);
    send_and_tear_down(&simulation)?;
    let (whole, frozen) = (simulation.ladder(), simulation.failure_ladder());
    assert!(whole.contains("DREQ") && !whole.contains("RC_SEND_ONLY"), "{whole}");
    assert!(frozen.contains("RC_SEND_ONLY") && !frozen.contains("DREQ"), "{frozen}");
    assert!(frozen.ends_with("(the teardown that followed is not shown)\n"), "{frozen}");
    Ok(())
}

#[test]
fn a_teardown_that_the_program_outlives_is_in_the_ladder_of_a_failure() -> Result<()> {
    let simulation = Simulation::new(0);
    let (client, server) = (simulation.host()?, simulation.host()?);
    let (near, far) = connect(&client, &server)?;
    let _closer = client.spawn("closer", move || drop(near))?;
    far.recv(None).unwrap_err();
    drop(far);
    assert_says(&simulation.failure_ladder(), &["DREQ"]);
    Ok(())
}

#[test]
fn the_ladder_has_the_length_that_was_set() -> Result<()> {
    for length in [0, 5, 200] {
        let simulation = Simulation::new(0);
        simulation.set_ladder_length(length);
        send_and_tear_down(&simulation)?;
        let entries = |ladder: String| ladder.lines().filter(|line| line.contains(" 0.0")).count();
        assert_eq!(
            [entries(simulation.ladder()), entries(simulation.failure_ladder())],
            [length; 2]
        );
    }
    Ok(())
}

/// Tells a peer where `memory` lies, and has it write there. Returns the trace hash.
fn hash_with_own_memory(seed: u64, memory: &mut [u8]) -> Result<u64> {
    let simulation = Simulation::new(seed);
    let (a, b) = End::pair(&simulation, QpType::Rc)?;
    let desc = MrDesc::new(memory.as_mut_ptr(), memory.len(), Access::READ_WRITE_ATOMIC);
    // SAFETY: the memory outlives the region, and nothing else uses it meanwhile.
    let region = unsafe { b.pd.register(&desc) }?;
    b.post(&region.remote().addr.to_ne_bytes())?;
    a.recv()?;
    a.qp.post_send(SendRequest::write(a.pd.buf_from(b"data")?, region.remote()).signaled(true))?;
    assert_eq!(a.status()?, WcStatus::SUCCESS);
    Ok(simulation.trace_hash())
}

#[test]
fn the_trace_hash_does_not_depend_on_where_the_programs_memory_lies() -> Result<()> {
    let (mut here, mut there) = (vec![0; 64], vec![0; 64]);
    assert_eq!(hash_with_own_memory(0, &mut here)?, hash_with_own_memory(0, &mut there)?);
    assert_ne!(hash_with_own_memory(0, &mut here)?, hash_with_own_memory(1, &mut here)?);
    Ok(())
}

#[test]
fn the_trace_hash_covers_payloads_otherwise() -> Result<()> {
    let hash = |message: &[u8]| {
        let simulation = Simulation::new(0);
        let (a, _b) = End::pair(&simulation, QpType::Rc)?;
        a.post(message).and_then(|()| a.status()).map(|_| simulation.trace_hash())
    };
    assert_ne!(hash(b"one")?, hash(b"two")?);
    Ok(())
}

/// The next test runs this one in other environments, and reads what it prints.
#[test]
fn a_range_runs_each_of_its_seeds() {
    let mut runs = Vec::new();
    simulate_seeds(7..=9, |simulation| {
        End::pair(simulation, QpType::Rc)?;
        runs.push((simulation.seed(), simulation.ladder().lines().count() - 1));
        Ok(())
    });
    println!("ran {runs:?}.");
    assert!(!runs.is_empty() && runs.is_sorted());
}

#[test]
fn the_environment_chooses_the_seeds_and_the_length_of_the_ladder() {
    for (variables, expected) in [
        (["", "", ""], "ran [(7, 8), (8, 8), (9, 8)]."),
        (["", " 20..22\r", "3"], "ran [(20, 3), (21, 3)]."),
        (["5", "20..22", ""], "ran [(5, 8)]."),
        (["", "20-22", ""], r#"SOFTVERBS_SEEDS: "20-22" is not a range with at least one seed"#),
        (["", "", "long"], r#"SOFTVERBS_LADDER: "long" is not a whole number"#),
    ] {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "reports::a_range_runs_each_of_its_seeds", "--nocapture"]);
        let names = ["SOFTVERBS_SEED", "SOFTVERBS_SEEDS", "SOFTVERBS_LADDER"];
        let output = command.envs(names.into_iter().zip(variables)).output().unwrap();
        assert_says(
            &String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
            &[expected],
        );
    }
}

//! The clock and the scheduler of a simulation.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use softverbs::sim::{Direction, Fault};

use super::*;

fn spin(host: &Host) {
    loop {
        host.relax();
    }
}

#[test]
fn time_jumps_when_all_wait_and_sleepers_wake_in_order() -> Result<()> {
    let simulation = Simulation::new(0);
    let host = simulation.host()?;
    let (sender, receiver) = host.channel(3)?;
    for minutes in [30, 10, 20] {
        let (own, sender) = (host.clone(), sender.clone());
        host.spawn("sleeper", move || {
            own.sleep(Duration::from_secs(60 * minutes))?;
            sender.send(own.now().as_secs() / 60)
        })?;
    }
    assert_eq!([(); 3].map(|()| receiver.recv(None).unwrap()), [10, 20, 30]);
    Ok(())
}

#[test]
fn a_few_empty_polls_invent_no_timeout_but_a_spin_gets_to_one() -> Result<()> {
    let simulation = Simulation::new(0);
    let (a, _b) = End::pair(&simulation, QpType::Rc)?;
    simulation.inject(Fault::Partition(Direction::All))?;
    a.post(b"lost")?;
    (0..100).try_for_each(|_| a.cq.poll().map(|polled| assert!(polled.is_none())))?;
    assert!(a.host.now() < Duration::from_millis(1));
    let completion = std::iter::repeat_with(|| a.cq.poll()).find_map(Result::transpose).unwrap()?;
    assert_eq!(completion.status(), WcStatus::RETRY_EXC_ERR);
    // This is the time of eight tries of 4.096 µs × 2^14.
    assert!((536..540).contains(&a.host.now().as_millis()), "{:?}", a.host.now());
    Ok(())
}

#[test]
fn a_deadlock_says_who_waits_for_what() -> Result<()> {
    let simulation = Simulation::new(0);
    let (a, b) = (simulation.host()?, simulation.host()?);
    let listener = b.listen((b.ip()?, 7))?;
    let server = b.spawn("server", move || listener.accept(None).map(drop))?;
    let barrier = a.barrier(2);
    a.spawn("loner", move || barrier.wait())?;
    let error = server.join().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Deadlock);
    for line in [
        r#"thread "main" waits on 10.0.0.2 for the end of thread server"#,
        r#"thread "server" waits on 10.0.0.2 for a CM event"#,
        r#"thread "loner" waits on 10.0.0.1 for a barrier"#,
    ] {
        assert!(error.explanation().contains(line), "{error}");
    }
    Ok(())
}

#[test]
fn the_time_limit_ends_a_run_that_would_go_on_for_ever() -> Result<()> {
    let simulation = Simulation::new(0).quiet();
    simulation.set_time_limit(Duration::from_secs(1));
    let host = simulation.host()?;
    let own = host.clone();
    let spinner = host.spawn("spinner", move || spin(&own))?;
    let error = spinner.join().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.explanation().contains(r#"thread "spinner" polls on 10.0.0.1"#), "{error}");
    let spin = AssertUnwindSafe(|| spin(&host));
    assert!(catch_unwind(spin).unwrap_err().downcast::<String>().unwrap().contains("time limit"));
    Ok(())
}

#[test]
fn other_threads_are_refused() -> Result<()> {
    let simulation = Simulation::new(0);
    let (host, network) = (simulation.host()?, simulation.network());
    let attempts = || {
        let (spawned, opened) = (host.spawn("x", || ()).map(drop), host.open_default().map(drop));
        [
            spawned,
            opened,
            host.sleep(PATIENCE),
            network.host().map(drop),
            network.inject(Fault::Heal),
        ]
    };
    for refused in std::thread::scope(|scope| scope.spawn(attempts).join().unwrap()) {
        assert!(refused.unwrap_err().explanation().contains("Host::spawn"));
    }
    Ok(())
}

#[test]
fn a_panic_reaches_the_joiner_or_else_the_first_thread() -> Result<()> {
    let simulation = Simulation::new(0);
    let host = simulation.host()?;
    let joined = host.spawn("joined", || std::panic::resume_unwind(Box::new(1)))?;
    let payload = catch_unwind(AssertUnwindSafe(|| joined.join())).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&1));

    let forgotten = host.spawn("forgotten", || std::panic::resume_unwind(Box::new("3")))?;
    host.sleep(Duration::from_millis(1))?;
    let payload = catch_unwind(AssertUnwindSafe(|| drop(forgotten))).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"3"));

    drop(host.spawn("detached", || std::panic::resume_unwind(Box::new(2)))?);
    let payload = catch_unwind(AssertUnwindSafe(|| host.sleep(PATIENCE))).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&2));
    assert!(host.now() < PATIENCE);
    Ok(())
}

#[test]
fn the_end_of_a_simulation_unwinds_every_thread() -> Result<()> {
    let held = Arc::new(());
    let simulation = Simulation::new(0);
    let host = simulation.host()?;
    let spawn = |body: fn(&Host)| {
        let (own, held) = (host.clone(), held.clone());
        host.spawn("lingerer", move || (body(&own), held)).map(drop)
    };
    spawn(|host| drop(host.listen((host.ip().unwrap(), 7)).unwrap().accept(None)))?;
    spawn(spin)?;
    host.sleep(Duration::from_millis(1))?;
    spawn(|_| unreachable!("it has had no turn"))?;
    assert_eq!(Arc::strong_count(&held), 4);
    drop(simulation);
    assert_eq!((Arc::strong_count(&held), host.cm_stats()?.live_objects()), (1, 0));
    Ok(())
}

#[test]
fn the_virtual_backend_is_one_machine_for_a_thread_and_those_that_it_spawns() {
    let program = || -> Result<Vec<u8>> {
        let host = Backend::Virtual.open()?;
        let listener = host.listen((host.ip()?, 7))?;
        let address = listener.local_addr();
        host.spawn("client", move || -> Result<()> {
            let connection = Backend::Virtual.open()?.connect(address)?;
            connection.send("hello")?;
            connection.recv(None).map(drop)
        })?;
        listener.accept(None)?.recv(None)
    };
    for thread in [(); 2].map(|()| std::thread::spawn(program)) {
        assert_eq!(thread.join().unwrap().unwrap(), b"hello");
    }
}

#[test]
fn every_one_of_256_hosts_writes_to_every_other() -> Result<()> {
    const HOSTS: usize = 256;
    let simulation = Simulation::new(0);
    let mut nodes = Vec::new();
    for _ in 0..HOSTS {
        let context = simulation.host()?.open_default()?;
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(HOSTS as u32)?);
        let init = QpInit::new(QpType::Rc, &cq, QpCap::new(1, 1).max_inline_data(1));
        let qps = (0..HOSTS).map(|_| pd.create_qp(&init)).collect::<Result<Vec<_>>>()?;
        let endpoints = qps.iter().map(Qp::endpoint).collect::<Result<Vec<_>>>()?;
        nodes.push((pd.alloc_shared(HOSTS, Access::READ_WRITE_ATOMIC)?, cq, qps, endpoints));
    }
    for (me, (_, _, qps, endpoints)) in nodes.iter().enumerate() {
        for (peer, (inbox, _, _, theirs)) in nodes.iter().enumerate() {
            qps[peer].bring_up(&endpoints[peer].qp_attr(&theirs[me]))?;
            let to = inbox.slice(me..=me)?.remote();
            qps[peer]
                .post_send(SendRequest::write_inline(&[(me ^ peer) as u8], to).signaled(true))?;
        }
    }
    for (me, (inbox, cq, ..)) in nodes.iter().enumerate() {
        (0..HOSTS).try_for_each(|_| cq.wait(None)?.result().map(drop))?;
        assert!(
            inbox.to_vec()?.iter().enumerate().all(|(peer, byte)| usize::from(*byte) == me ^ peer)
        );
    }
    Ok(())
}

/// A program may hold a `std` lock while it drops or resets a QP. Other threads run whenever time
/// passes, and would block on that lock outside the simulation.
#[test]
fn stopping_a_qp_on_an_srq_takes_no_simulated_time() -> Result<()> {
    let simulation = Simulation::new(0);
    let a = End::new(&simulation, QpType::Rc)?;
    let srq = a.pd.create_srq(SrqAttr::new(4, 1))?;
    let qp = a.pd.create_qp(&QpInit::new(QpType::Rc, &a.cq, QpCap::new(1, 0)).srq(&srq))?;
    qp.connect(&a.qp.endpoint()?)?;
    let before = a.host.now();
    qp.reset()?;
    qp.connect(&a.qp.endpoint()?)?;
    drop(qp);
    assert_eq!(a.host.now(), before);
    Ok(())
}

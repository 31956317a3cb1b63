//! Faults of hosts and devices.

use softverbs::sim::Fault;

use super::*;

#[test]
fn a_port_goes_down_and_up_with_its_events() -> Result<()> {
    on_every_link(|network| {
        let (a, b) = End::pair(network, QpType::Rc)?;
        let context = b.qp.context();
        network.inject(Fault::PortDown(b.ip))?;
        assert_eq!(context.wait_event(PATIENCE)?.kind, AsyncEventKind::PORT_ERR);
        assert_eq!(context.query_port(1)?.state, PortState::DOWN);
        let id = b.host.create_id(PortSpace::Tcp)?;
        assert_eq!(
            id.resolve_addr(None, (a.ip, 7), PATIENCE).unwrap_err().kind(),
            ErrorKind::Unreachable
        );
        network.inject(Fault::PortUp(b.ip))?;
        assert_eq!(context.wait_event(PATIENCE)?.kind, AsyncEventKind::PORT_ACTIVE);
        a.post(b"through")?;
        assert_eq!(b.recv()?, b"through");
        Ok(())
    })
}

#[test]
fn rc_rides_out_a_port_that_is_briefly_down() -> Result<()> {
    let simulation = Simulation::new(0);
    let (a, b) = End::pair(&simulation, QpType::Rc)?;
    simulation.inject(Fault::PortDown(b.ip))?;
    a.post(b"patient")?;
    assert!(b.cq.wait(Duration::from_millis(300)).is_err());
    simulation.inject(Fault::Heal)?;
    assert_eq!((b.recv()?, a.status()?), (b"patient".into(), WcStatus::SUCCESS));
    Ok(())
}

#[test]
fn a_fatal_error_flushes_the_device_for_good() -> Result<()> {
    on_every_link(|network| {
        let (_a, b) = End::pair(network, QpType::Rc)?;
        network.inject(Fault::DeviceFatal(b.ip))?;
        network.inject(Fault::Heal)?;
        assert_eq!(b.qp.context().wait_event(PATIENCE)?.kind, AsyncEventKind::DEVICE_FATAL);
        assert_eq!(b.status()?, WcStatus::WR_FLUSH_ERR);
        assert_eq!(b.qp.context().alloc_pd().unwrap_err().errno(), libc::EIO);
        Ok(())
    })
}

#[test]
fn a_crashed_host_fails_its_peers_and_comes_back_empty() -> Result<()> {
    on_every_link(|network| {
        let (client, server) = (network.host()?, network.host()?);
        let address = (server.ip()?, 7471);
        let (near, far) = connect(&client, &server)?;
        let listener = server.listen(address)?;
        let acceptor = server.spawn("acceptor", move || listener.accept(None).map(drop))?;
        let receiver = server.spawn("receiver", move || far.recv(None))?;

        network.inject(Fault::Crash(address.0))?;
        assert!(acceptor.join()?.is_err() && receiver.join()?.is_err());
        assert_eq!(server.cm_stats()?.live_objects(), 0);
        assert!(server.listen(address).is_err());
        assert!(
            near.send("anyone?").and_then(|()| near.recv(PATIENCE)).unwrap_err().kind()
                != ErrorKind::TimedOut
        );

        let reborn = network.restart(address.0)?;
        assert_eq!(reborn.ip()?, address.0);
        let (near, far) = connect(&client, &reborn)?;
        near.send("again")?;
        assert_eq!(far.recv(PATIENCE)?, b"again");
        Ok(())
    })
}

#[test]
fn the_nth_call_of_a_verb_fails_and_has_no_effect() -> Result<()> {
    on_every_link(|network| {
        let (a, b) = End::pair(network, QpType::Rc)?;
        let fail = |verb: &str, nth| Fault::FailCall {
            host: a.ip,
            verb: verb.into(),
            nth,
            errno: libc::ENOMEM,
        };
        for (verb, nth) in [("reg_mr", 2), ("post_send", 1), ("listen", 1), ("misspelt", 1)] {
            network.inject(fail(verb, nth))?;
        }
        b.pd.alloc_buf(8).and(b.pd.alloc_buf(8))?;
        let errnos = [(); 3].map(|()| a.pd.alloc_buf(8).err().map(|error| error.errno()));
        assert_eq!(errnos, [None, Some(libc::ENOMEM), None]);
        assert_eq!(a.post(b"first").unwrap_err().verb(), "post_send");
        a.post(b"second")?;
        assert_eq!(b.recv()?, b"second");
        assert_eq!(a.host.listen((a.ip, 7)).unwrap_err().errno(), libc::ENOMEM);
        assert_eq!(network.unfired_faults(), [fail("misspelt", 1)]);
        network.inject(Fault::Heal)?;
        assert_eq!(network.unfired_faults(), []);
        Ok(())
    })
}

#[test]
fn a_late_completion_shows_after_its_time_or_between_poll_and_arm() -> Result<()> {
    let simulation = Simulation::new(0);
    let (a, b) = End::pair(&simulation, QpType::Rc)?;
    let late = Duration::from_millis(5);
    simulation.inject(Fault::LateCompletions(b.ip, late))?;
    a.post(b"late")?;
    a.status()?;
    assert!(b.cq.poll()?.is_none());
    b.host.sleep(late)?;
    assert!(b.cq.poll()?.is_some());

    // A program that arms and then waits without polling again misses this one.
    a.post(b"in between")?;
    a.status()?;
    assert!(b.cq.poll()?.is_none());
    b.cq.arm(false)?;
    assert_eq!(b.cq.channel().wait(2 * late).unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(b.cq.poll()?.is_some());
    Ok(())
}

#[test]
fn a_crash_shows_the_completions_that_were_to_be_late() -> Result<()> {
    on_every_link(|network| {
        let (a, b) = End::pair(network, QpType::Rc)?;
        network.inject(Fault::LateCompletions(b.ip, Duration::from_secs(3600)))?;
        a.post(b"late")?;
        a.status()?;
        network.inject(Fault::Crash(b.ip))?;
        assert!(b.cq.poll()?.is_some());
        assert_eq!(b.status()?, WcStatus::WR_FLUSH_ERR);
        Ok(())
    })
}

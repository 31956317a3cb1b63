//! Faults that act on packets.

use softverbs::sim::{
    Action, CmTimeouts, Conditions, Direction, DropReason, Fault, HostConfig, PacketKind, Rule,
};

use super::*;

const MILLISECOND: Duration = Duration::from_millis(1);

/// Sends 200 numbered datagrams at once. Returns the numbers that arrive, and their times.
fn burst(conditions: Conditions) -> Result<(Vec<u8>, Vec<Duration>, [Counters; 2])> {
    let simulation = Simulation::new(3);
    let (a, b) = (End::new(&simulation, QpType::Ud)?, End::new(&simulation, QpType::Ud)?);
    for end in [&a, &b] {
        end.qp.bring_up(&QpAttr::default().qkey(1))?;
    }
    (0..256).try_for_each(|_| Ok::<_, Error>(b.qp.post_recv(0, b.pd.alloc_buf(2000)?)?))?;
    simulation.inject(Fault::Conditions(Direction::From(a.ip), conditions))?;
    let ah = a.pd.create_ah(&a.qp.endpoint()?.ah_attr(&b.qp.endpoint()?))?;
    for n in 0..200 {
        // With its headers, the datagram takes 1,250 bytes on the wire, or two more.
        let request = SendRequest::send(a.pd.buf_from([n; 1160])?);
        a.qp.post_send(request.to(&ah, b.qp.qp_num(), 1))?;
    }
    let arrivals = std::iter::from_fn(|| Some((b.recv().ok()?[GRH_LEN], b.host.now())));
    let (numbers, times) = arrivals.unzip();
    Ok((numbers, times, [a.counters()?, b.counters()?]))
}

#[test]
fn loss_and_corruption_take_their_share_and_are_counted() -> Result<()> {
    let (arrived, _, [sender, receiver]) = burst(Conditions::new().loss(0.2).corruption(0.25))?;
    let (lost, damaged) =
        (sender.dropped(DropReason::Injected), receiver.dropped(DropReason::BadIcrc));
    assert!((20..60).contains(&lost) && (20..60).contains(&damaged), "{lost}, {damaged}");
    assert!(arrived.len() as u64 + lost + damaged == 200 && arrived.is_sorted());
    Ok(())
}

#[test]
fn duplication_repeats_and_reordering_only_shuffles() -> Result<()> {
    let (mut arrived, ..) = burst(Conditions::new().duplication(0.1))?;
    assert!((208..235).contains(&arrived.len()), "{}", arrived.len());
    arrived.dedup();
    assert!(arrived.into_iter().eq(0..200));

    let (mut arrived, ..) = burst(Conditions::new().reordering(0.1))?;
    assert!(!arrived.is_sorted());
    arrived.sort_unstable();
    assert!(arrived.into_iter().eq(0..200));
    Ok(())
}

#[test]
fn delay_jitter_and_bandwidth_set_the_times_and_keep_the_order() -> Result<()> {
    let slack = Duration::from_micros(10);
    for (conditions, first, last) in [
        (Conditions::new().delay(MILLISECOND), 1..=1, 1),
        (Conditions::new().delay(MILLISECOND).jitter(4 * MILLISECOND), 1..=5, 5),
        (Conditions::new().bandwidth(10_000_000), 1..=1, 200),
    ] {
        let (arrived, times, _) = burst(conditions)?;
        assert!(arrived.into_iter().eq(0..200), "{conditions:?}");
        assert!(first.contains(&times[0].as_millis()), "{conditions:?}: {:?}", times[0]);
        let (last, slack) = (last * MILLISECOND, slack + conditions.jitter / 20);
        assert!(times[199].abs_diff(last) < slack, "{conditions:?}: {:?}", times[199]);
    }
    Ok(())
}

#[test]
fn rc_delivers_once_and_in_order_through_everything_on_every_link() -> Result<()> {
    on_every_link(|network| {
        let (a, b) = End::pair(network, QpType::Rc)?;
        let bad = Conditions::new().loss(0.01).duplication(0.05).reordering(0.02).corruption(0.01);
        let slow = bad.delay(Duration::from_micros(50)).jitter(Duration::from_micros(20));
        network.inject(Fault::Conditions(Direction::All, slow.bandwidth(1_000_000_000)))?;
        for action in [Action::Drop, Action::Corrupt, Action::Duplicate, Action::Delay(MILLISECOND)]
        {
            let nth = 1 + 5 * network.unfired_faults().len() as u64;
            network.inject(Fault::Rule(Rule::new(action, PacketKind::Send).nth(nth).times(3)))?;
        }
        (0..50).try_for_each(|n| a.post(&[n; 3000]))?;
        for n in 0..50 {
            assert_eq!((b.recv()?, a.status()?), (vec![n; 3000], WcStatus::SUCCESS));
        }
        assert_eq!(network.unfired_faults(), []);
        assert!(a.counters()?.retransmits > 0 && b.counters()?.dropped(DropReason::BadIcrc) > 0);
        Ok(())
    })
}

#[test]
fn a_one_way_partition_delivers_the_message_and_fails_its_sender() -> Result<()> {
    on_every_link(|network| {
        let (a, b) = End::pair(network, QpType::Rc)?;
        network.inject(Fault::Partition(Direction::OneWay(b.ip, a.ip)))?;
        a.post(b"unacknowledged")?;
        assert_eq!((b.recv()?, a.status()?), (b"unacknowledged".into(), WcStatus::RETRY_EXC_ERR));
        Ok(())
    })
}

#[test]
fn each_direction_cuts_what_it_names_until_it_is_undone() -> Result<()> {
    let simulation = Simulation::new(0);
    let (a, b) = End::pair(&simulation, QpType::Uc)?;
    let elsewhere = simulation.host()?.ip()?;
    let passes = || {
        [(&a, &b), (&b, &a)].map(|(from, to)| {
            from.post(b"?").and_then(|()| from.status()).unwrap();
            to.cq.wait(MILLISECOND).is_ok()
        })
    };
    for (direction, expected) in [
        (Direction::All, [false, false]),
        (Direction::From(a.ip), [false, true]),
        (Direction::To(a.ip), [true, false]),
        (Direction::Around(b.ip), [false, false]),
        (Direction::OneWay(a.ip, b.ip), [false, true]),
        (Direction::Between(b.ip, a.ip), [false, false]),
        (Direction::Between(a.ip, elsewhere), [true, true]),
    ] {
        simulation.inject(Fault::Partition(direction))?;
        assert_eq!(passes(), expected, "{direction:?}");
        simulation.inject(Fault::Reconnect(direction))?;
    }
    simulation.inject(Fault::Conditions(Direction::All, Conditions::new().loss(1.0)))?;
    simulation.inject(Fault::Conditions(Direction::From(a.ip), Conditions::new()))?;
    assert_eq!(passes(), [true, false]);
    simulation.inject(Fault::Heal)?;
    assert_eq!(passes(), [true, true]);
    Ok(())
}

#[test]
fn a_failure_by_injected_loss_says_so() -> Result<()> {
    let simulation = Simulation::new(0);
    let (a, b) = End::pair(&simulation, QpType::Rc)?;
    let rule = Rule::new(Action::Drop, PacketKind::Any);
    simulation.inject(Fault::Rule(rule.dest_qp(b.qp.qp_num())))?;
    simulation.inject(Fault::Rule(rule.dest_qp(1)))?;
    a.post(b"lost")?;
    let error = a.cq.wait(None)?.result().unwrap_err();
    assert!(error.explanation().contains("injected fault"), "{error}");
    assert_eq!(simulation.unfired_faults(), [Fault::Rule(rule.dest_qp(1))]);
    Ok(())
}

#[test]
fn a_rule_drops_the_second_rtu_and_the_cm_recovers() -> Result<()> {
    on_every_link(|network| {
        let hasty = HostConfig::new().cm_timeouts(CmTimeouts::default().response(16));
        let (client, server) = (network.host_with(hasty)?, network.host()?);
        network.inject(Fault::Rule(Rule::new(Action::Drop, PacketKind::Rtu).nth(2)))?;
        let mut dropped = Vec::new();
        for _ in 0..3 {
            connect(&client, &server)?;
            dropped.push(client.counters("sim0")?.dropped(DropReason::Injected));
        }
        // On a busy machine the first connection may need a second RTU.
        assert!(dropped == [0, 1, 1] || !client.provider().takes_turns() && dropped == [1, 1, 1]);
        assert!(server.cm_stats()?.retransmissions >= 1);
        Ok(())
    })
}

#[test]
fn rules_know_every_kind_of_packet_of_a_connection() -> Result<()> {
    use PacketKind::*;
    let simulation = Simulation::new(0);
    let (client, server) = (simulation.host()?, simulation.host()?);
    let met = [
        Cm,
        Req,
        Rep,
        Rtu,
        Dreq,
        Drep,
        Send,
        Write,
        ReadRequest,
        ReadResponse,
        Atomic,
        AtomicAck,
        Ack,
    ];
    let unmet = [Mra, Rej, SidrReq, SidrRep, Nak, RnrNak];
    let rule = |kind| Fault::Rule(Rule::new(Action::Delay(Duration::ZERO), kind));
    met.into_iter().chain(unmet).try_for_each(|kind| simulation.inject(rule(kind)))?;
    let (near, far) = connect(&client, &server)?;
    let memory = far.pd().alloc_shared(8, Access::READ_WRITE_ATOMIC)?;
    near.send("x")?;
    near.write("x", memory.remote())?;
    near.read(&mut [0], memory.remote())?;
    near.fetch_add(memory.remote(), 1)?;
    drop((near, far));
    client.sleep(MILLISECOND)?;
    assert_eq!(simulation.unfired_faults(), unmet.map(rule));
    Ok(())
}

#[test]
fn a_host_that_ends_sends_what_was_delayed() -> Result<()> {
    on_every_link(|network| {
        let (a, b) = End::pair(network, QpType::Uc)?;
        network
            .inject(Fault::Conditions(Direction::All, Conditions::new().delay(10 * PATIENCE)))?;
        a.post(b"last message")?;
        a.status()?;
        drop(a);
        assert_eq!(b.recv()?, b"last message");
        Ok(())
    })
}

#[test]
fn a_fault_that_makes_no_sense_is_refused() -> Result<()> {
    let network = Network::memory();
    let (host, nobody) = (network.host()?, IpAddr::from([10, 9, 9, 9]));
    let call =
        |nth, errno| Fault::FailCall { host: host.ip().unwrap(), verb: "x".into(), nth, errno };
    for (fault, words) in [
        (Fault::Conditions(Direction::All, Conditions::new().loss(5.0)), "loss is 5"),
        (Fault::Conditions(Direction::All, Conditions::new().reordering(f64::NAN)), "reordering"),
        (Fault::Rule(Rule::new(Action::Drop, PacketKind::Any).nth(0)), "from 1"),
        (Fault::PortDown(nobody), "10.9.9.9"),
        (Fault::Crash(nobody), "10.9.9.9"),
        (call(0, libc::EIO), "from 1"),
        (call(1, 0), "errno"),
    ] {
        let error = network.inject(fault).unwrap_err();
        assert!(error.explanation().contains(words), "{error}");
    }
    assert_eq!(network.restart(host.ip()?).unwrap_err().kind(), ErrorKind::NotFound);
    Ok(())
}

//! Connections and look-ups, with messages lost, repeated and crossed.

use softverbs_api::{Access, CmOption, Ece, QpState, QpType, RejectReason, UDP_QKEY};

use super::*;
use crate::engine::cm::CmState;
use crate::wire::mad::{Message, Req};

#[test]
fn both_sides_learn_what_the_other_offered() {
    let mut p = Pair::listening();
    let client = p.client.id(PortSpace::Tcp);
    p.client.cm.set_process(0x55);
    p.client.cm.set_option(client, CmOption::Tos(0x20)).unwrap();
    p.client.cm.set_option(client, CmOption::AckTimeout(10)).unwrap();
    p.client.cm.set_local_ece(client, Ece::new(0xabcdef, 3)).unwrap();
    p.client.route(client, SERVICE);
    let offer = qp(10).retry_count(5).rnr_retry_count(6);
    assert_eq!(
        errno(p.client.cm.connect(p.now, client, &offer.clone().private_data([1; 57]))),
        libc::EINVAL
    );
    p.client.cm.connect(p.now, client, &offer.private_data(b"hi")).unwrap();
    assert_eq!(errno(p.client.cm.init_qp_attr(client, QpState::Rtr)), libc::EINVAL);
    let req = p.client.sent("REQ");
    assert!(matches!(req.1.message, Message::Req(Req { local_id, .. }) if local_id >> 25 == 0x55));
    p.server.take(p.now, &req).unwrap();

    let CmEvent { id: server, param, .. } = p.server.expect(Kind::CONNECT_REQUEST);
    assert_eq!((param.private_data.len(), &param.private_data[..3]), (56, &b"hi\0"[..]));
    assert_eq!((param.qp_num, param.responder_resources, param.initiator_depth), (10, 2, 4));
    assert_eq!(p.server.cm.get_remote_ece(server), Ok(Ece::new(0xabcdef, 3)));
    assert_eq!(
        p.server.cm.query_id(server).unwrap().peer,
        p.client.cm.query_id(client).unwrap().local
    );
    p.server.cm.set_local_ece(server, Ece::new(0x123456, 1)).unwrap();
    let answer = qp(20).responder_resources(1).rnr_retry_count(3).private_data([7; 196]);
    p.server.cm.accept(p.now, server, &answer).unwrap();
    p.flush();
    assert_eq!(p.client.expect(Kind::CONNECT_RESPONSE).param.private_data, [7; 196]);
    assert_eq!(p.client.cm.get_remote_ece(client), Ok(Ece::new(0x123456, 1)));

    let attrs = |side: &Side, id| {
        [QpState::Init, QpState::Rtr, QpState::Rts]
            .map(|state| side.cm.init_qp_attr(id, state).unwrap())
    };
    let ([init, rtr, rts], [_, their_rtr, their_rts]) =
        (attrs(&p.client, client), attrs(&p.server, server));
    assert_eq!(
        init.access,
        Some(Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC)
    );
    assert_eq!((rtr.dest_qp_num, their_rtr.dest_qp_num), (Some(20), Some(10)));
    assert_eq!((rtr.rq_psn, rts.sq_psn), (their_rts.sq_psn, their_rtr.rq_psn));
    assert_eq!(
        (rts.max_rd_atomic, rts.rnr_retry, their_rts.rnr_retry),
        (Some(1), Some(3), Some(6))
    );
    assert_eq!(
        (rts.timeout, their_rts.timeout, their_rts.retry_cnt),
        (Some(10), Some(10), Some(5))
    );
    assert_eq!(their_rtr.av.unwrap().grh.unwrap().traffic_class, 0x20);
}

#[test]
fn a_disconnect_waits_for_the_peers_program_and_then_lingers() {
    let mut p = Pair::listening();
    let (client, server) = p.established(SERVICE, 10);
    assert_eq!((p.client.cm.next_deadline(), p.server.cm.next_deadline()), (None, None));
    p.client.cm.disconnect(p.now, client).unwrap();
    assert_eq!(p.flush(), ["DREQ"]);
    p.server.expect(Kind::DISCONNECTED);
    p.client.expect_nothing();
    p.server.cm.disconnect(p.now, server).unwrap();
    let drep = p.server.sent("DREP");
    p.client.take(p.now, &drep).unwrap();
    assert_eq!(p.client.take(p.now, &drep), Err(DropReason::CmUntimely));
    p.client.expect(Kind::DISCONNECTED);
    for side in [&mut p.client, &mut p.server] {
        side.expire(&mut p.now);
        assert_eq!(p.now - Time::ZERO, Duration::from_millis(512));
        side.expect(Kind::TIMEWAIT_EXIT);
    }
}

#[test]
fn crossing_disconnects_give_each_side_one_event() {
    let mut p = Pair::listening();
    let (client, server) = p.established(SERVICE, 10);
    p.client.cm.disconnect(p.now, client).unwrap();
    p.server.cm.disconnect(p.now, server).unwrap();
    assert_eq!(p.flush(), ["DREQ", "DREQ"]);
    p.server.cm.destroy_id(p.now, server).unwrap();
    assert_eq!(p.flush(), ["DREP"]);
    p.client.expect(Kind::DISCONNECTED);
    p.client.expect_nothing();
}

#[test]
fn every_message_may_be_lost_once() {
    let mut p = Pair::listening();
    let client = p.dial(PortSpace::Tcp, SERVICE, &qp(10));
    p.client.sent("REQ");
    p.client.expire(&mut p.now);
    assert_eq!(p.flush(), ["REQ"]);
    let server = p.server.expect(Kind::CONNECT_REQUEST).id;
    p.server.cm.accept(p.now, server, &qp(20)).unwrap();
    p.server.sent("REP");
    p.server.expire(&mut p.now);
    assert_eq!(p.flush(), ["REP"]);
    p.client.expect(Kind::CONNECT_RESPONSE);
    p.client.cm.establish(p.now, client).unwrap();
    p.client.sent("RTU");
    p.server.expire(&mut p.now);
    assert_eq!(p.flush(), ["REP", "RTU"]);
    p.server.expect(Kind::ESTABLISHED);
    p.client.cm.disconnect(p.now, client).unwrap();
    p.client.sent("DREQ");
    p.client.expire(&mut p.now);
    p.flush();
    p.server.cm.destroy_id(p.now, server).unwrap();
    p.server.sent("DREP");
    p.client.expire(&mut p.now);
    assert_eq!(p.flush(), ["DREQ", "DREP"]);
    assert_eq!(p.client.expect(Kind::DISCONNECTED).status, 0);
}

#[test]
fn silence_ends_each_wait_after_sixteen_tries() {
    let give_up = |side: &mut Side, now: &mut Time, name, kind| {
        for _ in 0..16 {
            side.sent(name);
            side.expire(now);
        }
        let event = side.expect(kind);
        assert_eq!(event.status, -libc::ETIMEDOUT);
        assert!(event.explanation.unwrap().contains(&format!("the {name}, sent 16 times")));
    };
    let mut p = Pair::listening();
    p.dial(PortSpace::Tcp, SERVICE, &qp(10));
    give_up(&mut p.client, &mut p.now, "REQ", Kind::UNREACHABLE);
    assert_eq!(p.now - Time::ZERO, 16 * Duration::from_millis(4096 + 2 * 256));
    p.dial(PortSpace::Udp, SERVICE, &qp(10));
    give_up(&mut p.client, &mut p.now, "SIDR_REQ", Kind::UNREACHABLE);
    let (client, _) = p.established(SERVICE, 20);
    p.client.cm.disconnect(p.now, client).unwrap();
    give_up(&mut p.client, &mut p.now, "DREQ", Kind::DISCONNECTED);
    p.accepted(SERVICE, 30);
    give_up(&mut p.server, &mut p.now, "REP", Kind::UNREACHABLE);
}

#[test]
fn slow_programs_are_covered_by_mras() {
    let mut p = Pair::listening();
    let client = p.dial(PortSpace::Tcp, SERVICE, &qp(10));
    p.client.expire(&mut p.now);
    assert_eq!(p.flush(), ["REQ", "REQ", "MRA"]);
    assert!(p.client.cm.next_deadline().unwrap() - p.now > 60 * SECOND);
    let server = p.server.expect(Kind::CONNECT_REQUEST).id;
    p.server.expect_nothing();
    p.server.cm.accept(p.now, server, &qp(20)).unwrap();
    p.server.expire(&mut p.now);
    assert_eq!(p.flush(), ["REP", "REP", "MRA"]);
    p.client.expect(Kind::CONNECT_RESPONSE);
    p.client.cm.establish(p.now, client).unwrap();
    p.flush();
    p.server.expect(Kind::ESTABLISHED);
    let reached: Vec<_> = p.client.cm.stats().states_reached().collect();
    use CmState::*;
    assert_eq!(reached, [ReqSent, MraReqReceived, RepReceived, MraRepSent, Established]);
}

#[test]
fn the_first_packet_can_stand_in_for_the_rtu() {
    let mut p = Pair::listening();
    let (client, server) = p.accepted(SERVICE, 10);
    p.flush();
    p.client.cm.establish(p.now, client).unwrap();
    p.server.cm.notify_established(p.now, server).unwrap();
    p.server.expect(Kind::ESTABLISHED);
    assert_eq!(p.server.take(p.now, &p.client.sent("RTU")), Err(DropReason::CmUntimely));
    assert_eq!(errno(p.server.cm.notify_established(p.now, server)), libc::EISCONN);
}

#[test]
fn refusals_carry_their_reason() {
    let mut p = Pair::listening();
    let rejected = |p: &mut Pair, RejectReason(reason)| {
        p.flush();
        let event = p.client.expect(Kind::REJECTED);
        assert_eq!((event.status, event.param.private_data.len()), (reason.into(), 148));
        event
    };
    p.dial(PortSpace::Tcp, "10.0.0.2:1", &qp(10));
    let why = rejected(&mut p, RejectReason::INVALID_SERVICE_ID).explanation;
    assert_eq!(why.unwrap(), "nobody listens on 10.0.0.2:1");

    p.dial(PortSpace::Tcp, SERVICE, &qp(10));
    p.flush();
    let (server, reason) =
        (p.server.expect(Kind::CONNECT_REQUEST).id, RejectReason::CONSUMER_DEFINED);
    assert_eq!(errno(p.server.cm.reject(p.now, server, reason, &[1; 149])), libc::EINVAL);
    p.server.cm.reject(p.now, server, reason, &[1; 148]).unwrap();
    assert_eq!(rejected(&mut p, reason).param.private_data, [1; 148]);

    p.dial(PortSpace::Tcp, SERVICE, &qp(10));
    p.flush();
    let server = p.server.expect(Kind::CONNECT_REQUEST).id;
    assert_eq!(
        errno(p.server.cm.accept(p.now, server, &qp(20).private_data([0; 197]))),
        libc::EINVAL
    );
    rejected(&mut p, reason);

    // A QP that is offered twice has lost its first connection.
    p.established(SERVICE, 30);
    p.dial(PortSpace::Tcp, SERVICE, &qp(30));
    assert_eq!(p.flush(), ["REQ", "DREQ", "REJ"]);
    p.client.expect(Kind::DISCONNECTED);
    rejected(&mut p, RejectReason::STALE_CONN);
}

#[test]
fn a_full_backlog_leaves_the_request_to_be_repeated() {
    let mut p = Pair::new();
    p.server.listen(PortSpace::Tcp, SERVICE, 1);
    p.dial(PortSpace::Tcp, SERVICE, &qp(10));
    p.flush();
    p.dial(PortSpace::Tcp, SERVICE, &qp(20));
    let second = p.client.sent("REQ");
    assert_eq!(p.server.take(p.now, &second), Err(DropReason::CmBacklog));
    assert_eq!(p.flush(), [""; 0]);
    p.server.expect(Kind::CONNECT_REQUEST);
    p.server.take(p.now, &second).unwrap();
    assert_eq!(p.server.expect(Kind::CONNECT_REQUEST).param.qp_num, 20);
}

/// Stops a connection after `steps` of its set-up, and returns both ids.
fn half_made(p: &mut Pair, steps: usize) -> (CmIdHandle, CmIdHandle) {
    let client = p.dial(PortSpace::Tcp, SERVICE, &qp(10));
    p.flush();
    let server = p.server.expect(Kind::CONNECT_REQUEST).id;
    if steps >= 1 {
        p.server.cm.accept(p.now, server, &qp(20)).unwrap();
        p.flush();
        p.client.expect(Kind::CONNECT_RESPONSE);
    }
    if steps >= 2 {
        p.client.cm.establish(p.now, client).unwrap();
        p.flush();
        p.server.expect(Kind::ESTABLISHED);
    }
    (client, server)
}

#[test]
fn the_peer_hears_the_same_of_a_destroyed_id_as_of_a_dead_process() {
    let expected = [None, Some((Kind::REJECTED, 28)), Some((Kind::DISCONNECTED, 0))];
    for (steps, heard) in expected.into_iter().enumerate() {
        for dies in [false, true] {
            let mut p = Pair::listening();
            p.client.cm.set_process(3);
            let (client, server) = half_made(&mut p, steps);
            p.server.cm.peer_died(p.now, at("10.0.0.1:0").ip(), 2);
            p.server.expect_nothing();
            if dies {
                p.server.cm.peer_died(p.now, at("10.0.0.1:0").ip(), 3);
            } else {
                p.client.cm.destroy_id(p.now, client).unwrap();
                assert_eq!(p.client.cm.stats().live_objects(), 1, "only the channel");
                p.flush();
            }
            match heard {
                Some((kind, status)) => assert_eq!(p.server.expect(kind).status, status),
                None => assert!(p.server.cm.accept(p.now, server, &qp(20)).is_err()),
            }
            p.server.expect_nothing();
            p.server.cm.destroy_id(p.now, server).unwrap();
            assert_eq!(p.server.cm.stats().live_objects(), 3, "channel, listener and its port");
        }
    }
}

#[test]
fn the_client_hears_of_a_destroyed_server_id() {
    for (steps, kind) in
        [Kind::REJECTED, Kind::REJECTED, Kind::DISCONNECTED].into_iter().enumerate()
    {
        let mut p = Pair::listening();
        let (_, server) = half_made(&mut p, steps);
        p.server.cm.destroy_id(p.now, server).unwrap();
        p.flush();
        p.client.expect(kind);
    }
}

#[test]
fn messages_of_strangers_change_nothing() {
    let mut p = Pair::listening();
    let (client, _) = p.established(SERVICE, 10);
    p.client.cm.disconnect(p.now, client).unwrap();
    let (envelope, mad) = p.client.sent("DREQ");
    let stranger = Envelope { src: at("10.0.0.9:0").ip(), ..envelope };
    assert_eq!(p.server.take(p.now, &(stranger, mad.clone())), Err(DropReason::CmForeign));
    let Message::Dreq(mut dreq) = mad.message else { panic!("not a DREQ") };
    dreq.remote_qp_num += 1;
    let other_qp = (envelope, Mad::new(0, Message::Dreq(dreq)));
    assert_eq!(p.server.take(p.now, &other_qp), Err(DropReason::CmForeign));
    p.server.expect_nothing();
}

#[test]
fn no_damage_to_a_message_panics_or_leaks() {
    for step in 0..3 {
        for byte in 16..200 {
            let mut p = Pair::listening();
            let client = p.dial(PortSpace::Tcp, SERVICE, &qp(10));
            let pass = |from: &mut Side, to: &mut Side, damaged: bool| {
                let Some((envelope, mad)) = from.cm.poll_transmit(true) else { return };
                let mut bytes = mad.to_bytes();
                bytes[byte] ^= if damaged { 0xff } else { 0 };
                let _ = Mad::parse(&bytes).map(|mad| to.take(Time::ZERO, &(envelope, mad)));
            };
            pass(&mut p.client, &mut p.server, step == 0);
            let server = p.server.cm.get_event(p.server.channel).unwrap().map(|event| event.id);
            server.inspect(|id| p.server.cm.accept(p.now, *id, &qp(20)).unwrap());
            pass(&mut p.server, &mut p.client, step == 1);
            let _ = p.client.cm.establish(p.now, client);
            pass(&mut p.client, &mut p.server, step == 2);
            server.inspect(|id| p.server.cm.destroy_id(p.now, *id).unwrap());
            p.client.cm.destroy_id(p.now, client).unwrap();
            assert_eq!(
                (p.client.cm.stats().live_objects(), p.server.cm.stats().live_objects()),
                (1, 3)
            );
        }
    }
}

#[test]
fn a_look_up_finds_the_qp_or_says_why_not() {
    let mut p = Pair::new();
    p.dial(PortSpace::Udp, "[fd00::2]:7", &qp(0));
    p.flush();
    assert_eq!(p.client.expect(Kind::UNREACHABLE).status, 1);

    p.server.listen(PortSpace::Udp, "[::]:7", 0);
    p.dial(PortSpace::Udp, "[fd00::2]:7", &qp(0).private_data([3; 180]));
    p.client.expire(&mut p.now);
    assert_eq!(p.flush(), ["SIDR_REQ", "SIDR_REQ"]);
    let request = p.server.expect(Kind::CONNECT_REQUEST);
    p.server.expect_nothing();
    assert_eq!(request.param.private_data, [3; 180]);
    p.server.cm.accept(p.now, request.id, &qp(77).private_data([4; 136])).unwrap();
    p.flush();
    let found = p.client.expect(Kind::ESTABLISHED);
    let (ud, route) = (found.ud.unwrap(), found.ud.unwrap().ah_attr.grh.unwrap());
    assert_eq!((ud.qp_num, ud.qkey, found.param.private_data), (77, UDP_QKEY, vec![4; 136]));
    assert_eq!((route.dgid.to_ip(), route.sgid_index), (at("[fd00::2]:0").ip(), 1));

    p.dial(PortSpace::Udp, "10.0.0.2:7", &qp(0));
    p.flush();
    let server = p.server.expect(Kind::CONNECT_REQUEST).id;
    p.server.cm.destroy_id(p.now, server).unwrap();
    p.flush();
    assert_eq!(p.client.expect(Kind::UNREACHABLE).status, 2);
}

#[test]
fn the_ib_port_space_connects_uc_and_xrc() {
    for (active, passive) in [(QpType::Uc, QpType::Uc), (QpType::XrcSend, QpType::XrcRecv)] {
        let mut p = Pair::new();
        let listener = p.server.cm.create_id(p.server.channel, PortSpace::Ib, passive).unwrap();
        p.server.cm.bind_addr(&mut Link, listener, at(SERVICE)).unwrap();
        p.server.cm.listen(&mut Link, listener, 0).unwrap();
        p.dial(PortSpace::Ib, SERVICE, &qp(5));
        p.flush();
        assert_eq!(p.client.expect(Kind::REJECTED).status, 28, "RC is not what it listens for");

        let client = p.client.cm.create_id(p.client.channel, PortSpace::Ib, active).unwrap();
        p.client.route(client, SERVICE);
        p.client.cm.connect(p.now, client, &qp(10)).unwrap();
        p.flush();
        let server = p.server.expect(Kind::CONNECT_REQUEST).id;
        p.server.cm.accept(p.now, server, &qp(20)).unwrap();
        p.flush();
        assert_eq!(p.client.expect(Kind::CONNECT_RESPONSE).param.qp_num, 20);
        let rtr = p.client.cm.init_qp_attr(client, QpState::Rtr).unwrap();
        assert_eq!((rtr.dest_qp_num, rtr.min_rnr_timer), (Some(20), None));
    }
}

#[test]
fn more_connections_than_ephemeral_ports_stand_idle_without_timers() {
    let mut p = Pair::listening();
    p.server.listen(PortSpace::Tcp, "10.0.0.2:7472", 0);
    for n in 0..30_000 {
        p.established(if n < 15_000 { SERVICE } else { "10.0.0.2:7472" }, 2 * n);
    }
    let stats = p.client.cm.stats();
    assert_eq!((stats.connections, stats.ports, stats.timers), (30_000, 28_232, 0));
    assert!(
        size_of::<crate::engine::cm::Id>() + size_of::<crate::engine::cm::exchange::Connection>()
            <= 400
    );
}

//! XRC QPs, where each request names the SRQ that receives it.

use super::*;

/// Returns a receiving QP, and the number of an SRQ in its domain that holds receive 1.
fn target() -> (Script, u32) {
    let mut s = Script::new(QpType::XrcRecv, EXACT, attr());
    let srq = s.srq(Some(s.xrcd), 1..2).srq_num.unwrap();
    (s, srq)
}

fn refused(psn: u32, code: Nak, kind: Event) -> [Item; 3] {
    [nak(psn, code), event(kind), event(Event::QP_LAST_WQE_REACHED)]
}

#[test]
fn every_request_packet_names_the_srq_and_is_retried_as_on_rc() {
    let mut s = Script::new(QpType::XrcSend, EXACT, attr());
    let mut packets = send_packets(300, &[1]);
    packets.push(read_request(2, REMOTE, 8));
    let packets = packets.into_iter().map(|packet| packet.xrceth(0x55));
    s.post([send(1).len(300), read(2)].map(|request| request.target(Target::XrcSrq(0x55))));
    s.expect(packets.clone()).wait(TIMEOUT).expect(packets);
    s.receive([response_only(2)]).expect([sent(1), read_done(2, 8)]);
}

#[test]
fn a_sending_qp_takes_no_requests_and_a_receiving_qp_no_responses() {
    let mut s = Script::new(QpType::XrcSend, EXACT, attr());
    s.receive([send_only(100)]).expect([dropped(WrongTransport)]);
    target().0.receive([ack(0)]).expect([dropped(WrongTransport)]);
}

#[test]
fn a_send_takes_a_receive_of_the_srq_that_it_names() {
    let (mut s, first) = target();
    let second = s.srq(Some(s.xrcd), 2..3).srq_num.unwrap();
    s.receive([send_only(100).xrceth(second)]).expect([ack(100).msn(1), received(2, 8)]);
    s.receive([send_only(101).xrceth(second)])
        .expect([rnr_nak(101, 12).msn(1), dropped(NoReceive)]);
    s.receive([send_only(101).xrceth(first)]).expect([ack(101).msn(2), received(1, 8)]);
}

#[test]
fn an_rkey_must_be_of_the_srqs_pd() {
    let (mut s, srq) = target();
    s.receive([read_request(100, s.source, 8).xrceth(srq)]).expect([response_only(100).msn(1)]);

    let (mut s, _) = target();
    s.pd = s.call(|device, owner| device.alloc_pd(owner));
    let foreign = s.srq(Some(s.xrcd), 0..0).srq_num.unwrap();
    s.receive([read_request(100, s.source, 8).xrceth(foreign)]);
    s.expect(refused(100, Nak::RemoteAccess, Event::QP_ACCESS_ERR)).because("another PD");
}

#[test]
fn an_srq_that_is_unknown_or_of_another_domain_is_invalid() {
    let numbers: [fn(&mut Script, u32) -> u32; 3] = [
        |_, srq| srq + 1,
        |_, srq| srq | 1 << 23,
        |s, _| {
            let other = s.call(|device, owner| device.open_xrcd(owner, None, true, false));
            s.srq(Some(other), 2..3).srq_num.unwrap()
        },
    ];
    for number in numbers {
        let (mut s, srq) = target();
        let request = send_only(100).xrceth(number(&mut s, srq));
        s.receive([request]).expect(refused(100, Nak::InvalidRequest, Event::QP_REQ_ERR));
        s.because("XRC domain");
    }
}

#[test]
fn a_send_whose_srq_is_destroyed_midway_is_invalid() {
    let (mut s, other) = target();
    let srq = s.srq(Some(s.xrcd), 2..3);
    s.receive([packet(Op::SEND_FIRST, 100).data(0..256).xrceth(srq.srq_num.unwrap())]);
    s.call(|device, owner| device.destroy_srq(owner, srq.handle));
    s.receive([packet(Op::SEND_LAST, 101).data(256..300).xrceth(other)]);
    s.expect(refused(101, Nak::InvalidRequest, Event::QP_REQ_ERR)).because("destroyed");
}

#[test]
fn every_handle_of_a_receiving_qp_gets_its_events() {
    let (mut s, _) = target();
    let (xrcd, qp_num) = (s.xrcd, s.qp.qp_num);
    s.call(|device, owner| device.open_qp(owner, xrcd, qp_num));
    s.move_to(QpState::Error).expect([Event::QP_LAST_WQE_REACHED; 2].map(event));
}

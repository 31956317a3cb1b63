//! What ACKs and NAKs do to a requester's outstanding requests.

use super::*;

/// Returns a QP that has sent requests 0, 1 and 2, with those PSNs.
fn three_sends() -> Script {
    let mut s = rc();
    s.post((0..3).map(send)).expect((0..3).map(send_only));
    s
}

#[test]
fn an_ack_completes_every_request_up_to_its_psn() {
    let mut s = three_sends();
    s.receive([ack(1)]).expect([sent(0), sent(1)]);
    s.receive([ack(2)]).expect([sent(2)]);
    s.wait(HOUR).expect([]);
}

#[test]
fn an_ack_within_a_message_completes_nothing_but_is_not_sent_again() {
    let mut s = rc();
    s.post([send(1).len(600)]).expect(send_packets(600, &[2]));
    s.receive([ack(1)]).expect([]);
    s.wait(TIMEOUT).expect([packet(Op::SEND_LAST, 2).data(512..600).ack_req()]);
}

#[test]
fn a_duplicate_or_older_ack_is_dropped() {
    let mut s = three_sends();
    s.receive([ack(1)]).expect([sent(0), sent(1)]);
    s.receive([ack(1), ack(0)]).expect([dropped(Stale), dropped(Stale)]);
}

#[test]
fn an_ack_for_a_psn_that_was_never_sent_is_dropped() {
    rc().receive([ack(0)]).expect([dropped(Stale)]);
    three_sends().receive([ack(3)]).expect([dropped(Stale)]);
}

#[test]
fn a_stale_nak_is_dropped() {
    let mut s = three_sends();
    s.receive([ack(0)]).expect([sent(0)]);
    for stale in [sequence_nak(0), rnr_nak(0, 1), nak(0, Nak::RemoteAccess), sequence_nak(3)] {
        s.receive([stale]).expect([dropped(Stale)]);
    }
}

#[test]
fn a_sequence_nak_acknowledges_what_precedes_it_and_has_the_rest_sent_again() {
    let mut s = three_sends();
    s.receive([sequence_nak(1)]).expect([send_only(1), send_only(2), sent(0)]);
    assert_eq!((s.counters().retransmits, s.counters().timeouts), (2, 0));
}

#[test]
fn a_sequence_nak_resumes_a_write_in_its_middle() {
    let mut s = rc();
    let first = packet(Op::WRITE_FIRST, 0).reth(REMOTE, 300).data(0..256);
    let last = packet(Op::WRITE_LAST, 1).data(256..300).ack_req();
    s.post([write(1).len(300)]).expect([first, last.clone()]);
    s.receive([sequence_nak(1)]).expect([last]);
}

#[test]
fn one_loss_costs_one_retry_however_many_naks_report_it() {
    let mut s = three_sends();
    s.receive([sequence_nak(0)]).expect((0..3).map(send_only));
    s.receive([0, 0, 0].map(sequence_nak)).expect([]);
    s.wait(TIMEOUT).expect((0..3).map(send_only));
    s.wait(TIMEOUT).expect([failed(0, Status::RETRY_EXC_ERR), flushed(1), flushed(2)]);
}

#[test]
fn a_sequence_nak_for_a_later_psn_is_a_new_loss() {
    let mut s = three_sends();
    s.receive([sequence_nak(0)]).expect((0..3).map(send_only));
    s.receive([sequence_nak(2)]).expect([send_only(2), sent(0), sent(1)]);
}

#[test]
fn a_sequence_nak_fails_a_request_that_has_no_retry() {
    let mut s = rc_with(attr().retry_cnt(0));
    s.post((0..3).map(send)).expect((0..3).map(send_only));
    s.receive([sequence_nak(1)]).expect([sent(0), failed(1, Status::RETRY_EXC_ERR), flushed(2)]);
    s.because("its packets kept getting lost");
}

#[test]
fn a_late_ack_spares_the_packets_that_were_about_to_be_sent_again() {
    three_sends().wait(TIMEOUT).receive([ack(1)]).expect([send_only(2), sent(0), sent(1)]);

    let mut s = rc();
    s.post([send(1).len(600)]).expect(send_packets(600, &[2]));
    s.wait(TIMEOUT).receive([ack(1)]).expect([packet(Op::SEND_LAST, 2).data(512..600).ack_req()]);
}

#[test]
fn a_fatal_nak_completes_earlier_requests_fails_its_own_and_flushes_the_rest() {
    for (code, status) in [
        (Nak::InvalidRequest, Status::REM_INV_REQ_ERR),
        (Nak::RemoteAccess, Status::REM_ACCESS_ERR),
        (Nak::RemoteOperational, Status::REM_OP_ERR),
        (Nak::InvalidRdRequest, Status::REM_INV_RD_REQ_ERR),
    ] {
        let mut s = three_sends();
        s.post_recv(9, 8).receive([nak(1, code)]);
        s.expect([sent(0), failed(1, status), flushed(2), flushed(9)]);
        s.expect_state(QpState::Error).wait(HOUR).expect([]);
    }
}

#[test]
fn an_invalid_request_is_explained_by_what_its_kind_needs() {
    for (request, packet, why) in [
        (send(1), send_only(0), "too long for the receive"),
        (write(1), write_only(0, REMOTE), "REMOTE_WRITE"),
        (read(1), read_request(0, REMOTE, 8), "REMOTE_READ"),
        (fetch_add(1), fetch_add_request(0, REMOTE), "not aligned"),
    ] {
        let mut s = rc();
        s.post([request]).expect([packet]).receive([nak(0, Nak::InvalidRequest)]);
        s.expect([failed(1, Status::REM_INV_REQ_ERR)]).because(why);
    }
}

#[test]
fn a_response_to_a_send_is_a_bad_response() {
    for response in [response_only(1), atomic_ack(1, 0)] {
        let mut s = three_sends();
        s.receive([response]).expect([sent(0), failed(1, Status::BAD_RESP_ERR), flushed(2)]);
    }
}

#[test]
fn a_responder_in_the_same_process_explains_why_it_refused_or_dropped_a_request() {
    let local =
        |packet: Item, qp: QpInfo| packet.envelope(Envelope::new(HOST, HOST)).dest_qp(qp.qp_num);
    let to_host = attr().av(route_to(HOST)).retry_cnt(0).rq_psn(0);
    let mut s = rc();
    let requester = s.qp;
    let responder = s.add_rc(to_host.dest_qp_num(requester.qp_num)).qp;
    let request = local(write_only(0, REMOTE), responder);
    let send_request = |s: &mut Script| {
        s.on(requester).move_to(QpState::Reset);
        s.connect(to_host.dest_qp_num(responder.qp_num), QpState::Rts);
        s.post([write(1)]).expect([request.clone()]).receive([request.clone()]);
    };

    send_request(&mut s);
    let answer = local(nak(0, Nak::RemoteAccess), requester);
    s.expect([answer.clone(), event(Event::QP_ACCESS_ERR)]).receive([answer]);
    s.expect([failed(1, Status::REM_ACCESS_ERR)]).because("names no registered region");

    send_request(&mut s);
    s.expect([dropped(QpNotReady)]).wait(TIMEOUT).expect([failed(1, Status::RETRY_EXC_ERR)]);
    s.because("its QP is not in a state that receives");
}

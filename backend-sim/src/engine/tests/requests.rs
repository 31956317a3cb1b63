//! The packets that a requester makes of each request, and the requests that it cannot send.

use super::*;

#[test]
fn a_send_up_to_the_mtu_is_one_packet() {
    for len in [0, 1, 255, 256] {
        let mut s = rc();
        s.post([send(1).len(len)]).expect([packet(Op::SEND_ONLY, 0).data(0..len).ack_req()]);
        s.receive([ack(0)]).expect([sent(1)]);
    }
}

#[test]
fn a_longer_send_is_cut_at_the_mtu_and_its_last_packet_asks_for_an_ack() {
    rc().post([send(1).len(513), send(2).len(512)]).expect([
        packet(Op::SEND_FIRST, 0).data(0..256),
        packet(Op::SEND_MIDDLE, 1).data(256..512),
        packet(Op::SEND_LAST, 2).data(512..513).ack_req(),
        packet(Op::SEND_FIRST, 3).data(0..256),
        packet(Op::SEND_LAST, 4).data(256..512).ack_req(),
    ]);
}

#[test]
fn only_the_first_packet_of_a_write_names_its_target_and_whole_length() {
    let mut s = rc();
    s.post([write(1).len(600)]).expect([
        packet(Op::WRITE_FIRST, 0).reth(REMOTE, 600).data(0..256),
        packet(Op::WRITE_MIDDLE, 1).data(256..512),
        packet(Op::WRITE_LAST, 2).data(512..600).ack_req(),
    ]);
    s.receive([ack(2)]).expect([completed(1, WcOpcode::RDMA_WRITE, 0)]);
}

#[test]
fn immediate_data_and_an_rkey_to_invalidate_go_in_the_last_packet() {
    let [imm, inv, write_imm] =
        [SendOp::SendWithImm(7), SendOp::SendWithInv(8), SendOp::WriteWithImm(REMOTE, 9)];
    let requests = [request(1, imm), request(2, inv), request(3, write_imm)];
    rc().post(requests).expect([
        packet(Op::SEND_ONLY_IMM, 0).imm(7).data(0..8).ack_req(),
        packet(Op::SEND_ONLY_INV, 1).ieth(8).data(0..8).ack_req(),
        packet(Op::WRITE_ONLY_IMM, 2).reth(REMOTE, 8).imm(9).data(0..8).ack_req(),
    ]);
    rc().post(requests.map(|request| request.len(300))).expect([
        packet(Op::SEND_FIRST, 0).data(0..256),
        packet(Op::SEND_LAST_IMM, 1).imm(7).data(256..300).ack_req(),
        packet(Op::SEND_FIRST, 2).data(0..256),
        packet(Op::SEND_LAST_INV, 3).ieth(8).data(256..300).ack_req(),
        packet(Op::WRITE_FIRST, 4).reth(REMOTE, 300).data(0..256),
        packet(Op::WRITE_LAST_IMM, 5).imm(9).data(256..300).ack_req(),
    ]);
}

#[test]
fn only_a_packet_that_completes_a_receive_is_solicited() {
    let requests =
        [send(1).len(300), request(2, SendOp::WriteWithImm(REMOTE, 9)), write(3), read(4)];
    rc().post(requests.map(|request| request.flag(SendFlags::SOLICITED))).expect([
        packet(Op::SEND_FIRST, 0).data(0..256),
        packet(Op::SEND_LAST, 1).data(256..300).ack_req().solicited(),
        packet(Op::WRITE_ONLY_IMM, 2).reth(REMOTE, 8).imm(9).data(0..8).ack_req().solicited(),
        write_only(3, REMOTE),
        read_request(4, REMOTE, 8),
    ]);
}

#[test]
fn psns_wrap_within_a_message() {
    let mut s = rc_with(attr().sq_psn(0xff_ffff));
    s.post([send(1).len(300), send(2)]).expect([
        packet(Op::SEND_FIRST, 0xff_ffff).data(0..256),
        packet(Op::SEND_LAST, 0).data(256..300).ack_req(),
        send_only(1),
    ]);
    s.receive([ack(0xff_ffff)]).expect([]);
    s.receive([ack(1)]).expect([sent(1), sent(2)]);
    assert_eq!(s.query().sq_psn, Some(2));
}

#[test]
fn inline_data_needs_no_lkey_and_is_cut_at_the_mtu() {
    let inline = send(1).len(300).flag(SendFlags::INLINE).bad_lkey();
    rc().post([inline]).expect(send_packets(300, &[1]));
}

#[test]
fn a_bad_lkey_fails_a_request_before_any_of_it_is_sent() {
    for len in [8, 600] {
        let mut s = rc();
        s.post([send(1).len(len).bad_lkey().unsignalled(), send(2)]);
        s.expect([failed(1, Status::LOC_PROT_ERR), flushed(2)]).expect_state(QpState::Error);
    }
}

#[test]
fn a_retry_fails_if_its_buffer_was_deregistered() {
    let mut s = rc();
    s.post([send(1)]).expect([send_only(0)]);
    s.deregister().wait(TIMEOUT).expect([failed(1, Status::LOC_PROT_ERR)]);
}

#[test]
fn a_message_over_max_msg_sz_fails() {
    rc().post([read(1).len(MAX_MSG_SZ)]).expect([read_request(0, REMOTE, 256 * MTU)]);
    rc().post([read(1).len(MAX_MSG_SZ + 1)]).expect([failed(1, Status::LOC_LEN_ERR)]);
}

#[test]
fn an_atomic_needs_a_buffer_of_exactly_8_bytes() {
    for len in [4, 16] {
        rc().post([fetch_add(1).len(len)]).expect([failed(1, Status::LOC_LEN_ERR)]);
    }
}

#[test]
fn reads_and_atomics_fail_if_max_rd_atomic_is_0() {
    for request in [read(1), fetch_add(1)] {
        let mut s = rc_with(attr().max_rd_atomic(0));
        s.post([request]).expect([failed(1, Status::LOC_QP_OP_ERR)]).because("max_rd_atomic");
    }
}

#[test]
fn an_unsignalled_request_keeps_its_slot_until_a_later_completion_is_polled() {
    let mut s = rc();
    let mut desc = s.desc(QpType::Rc);
    desc.cap.max_send_wr = 2;
    s.create_qp(desc).connect(attr(), QpState::Rts);
    s.post([send(1).unsignalled(), send(2)]).expect([send_only(0), send_only(1)]);
    for answers in [None, Some(ack(1))] {
        let error = s.receive(answers).try_post(send(3)).unwrap_err();
        assert!(error.explanation().contains("one frees when"), "{error}");
    }
    s.expect([sent(2)]);
    s.post([send(3), send(4)].map(Request::unsignalled)).expect([send_only(2), send_only(3)]);
    s.receive([ack(3)]).expect([]);
    assert!(s.try_post(send(5)).unwrap_err().explanation().contains("none will ever free"));
}

#[test]
fn sq_sig_all_signals_every_request() {
    let mut s = rc();
    s.create_qp(s.desc(QpType::Rc).sq_sig_all(true)).connect(attr(), QpState::Rts);
    s.post([send(1).unsignalled()]).expect([send_only(0)]);
    s.receive([ack(0)]).expect([sent(1)]);
}

#[test]
fn a_request_that_its_qp_cannot_carry_is_refused_when_it_is_posted() {
    for (qp_type, request, why) in [
        (QpType::Uc, read(1), "cannot carry"),
        (QpType::Rc, read(1).flag(SendFlags::INLINE), "cannot be inline"),
        (QpType::Rc, send(1).len(513).flag(SendFlags::INLINE), "max_inline_data is 512"),
        (QpType::Ud, send(1), "needs an address handle"),
        (QpType::XrcSend, send(1), "the peer's SRQ"),
    ] {
        let error = Script::new(qp_type, EXACT, attr()).try_post(request).unwrap_err();
        assert!(error.explanation().contains(why), "{error}");
    }
}

//! How a reliable responder answers requests that it has carried out before.

use super::*;

#[test]
fn a_duplicate_send_takes_no_receive_and_has_the_latest_psn_acknowledged() {
    let mut s = rc();
    s.post_recv(1, 8).post_recv(2, 8).post_recv(3, 8).receive([send_only(100), send_only(101)]);
    s.expect([ack(101).msn(2), received(1, 8), received(2, 8)]);
    s.receive([send_only(100)]).expect([ack(101).msn(2)]);
    assert_eq!(s.counters().duplicates, 1);
}

#[test]
fn a_duplicate_write_writes_nothing() {
    let mut s = rc();
    s.receive([write_only(99, s.inbox)]).expect([ack(99)]).expect_inbox([]);
}

#[test]
fn a_duplicate_is_acknowledged_only_if_it_asks_or_ends_its_message() {
    let (mut s, first) = (rc(), packet(Op::SEND_FIRST, 98).data(0..256));
    s.receive([first.clone()]).expect([]);
    s.receive([first.ack_req()]).expect([ack(99)]);
    s.receive([packet(Op::SEND_LAST, 99).data(256..300)]).expect([ack(99)]);
}

#[test]
fn a_duplicate_does_not_earn_a_gap_another_nak() {
    let mut s = rc();
    s.receive([send_only(101)]).expect([sequence_nak(100), dropped(OutOfSequence)]);
    s.receive([send_only(99), send_only(101)]).expect([ack(99), dropped(OutOfSequence)]);
}

#[test]
fn a_duplicate_read_is_carried_out_again_from_its_own_psn() {
    let mut s = rc();
    s.receive([read_request(100, s.source, 600)]).expect(responses(100, 0..600, 1));
    s.receive([read_request(101, s.source.offset(256), 344)]).expect(responses(101, 256..600, 1));
    assert_eq!(s.query().rq_psn, Some(103));
}

#[test]
fn a_duplicate_read_replaces_what_is_left_of_its_first_answer_in_psn_order() {
    let mut s = rc();
    s.receive([read_request(100, s.source, 300), read_request(102, s.source, 8), send_only(104)]);
    s.receive([read_request(101, s.source.offset(256), 44)]).expect([
        packet(Op::READ_RESPONSE_ONLY, 101).msn(2).data(256..300),
        response_only(102).msn(2),
        sequence_nak(103).msn(2),
        dropped(OutOfSequence),
    ]);
}

#[test]
fn a_duplicate_read_that_reaches_the_expected_psn_is_dropped() {
    let mut s = rc();
    s.receive([read_request(99, s.source, 257)]).expect([dropped(Stale)]);
}

#[test]
fn a_duplicate_read_is_dropped_if_the_qp_allows_no_reads() {
    let mut s = rc_with(attr().access(Access::REMOTE_WRITE));
    s.receive([read_request(99, s.source, 8)]).expect([dropped(Stale)]);
}

#[test]
fn a_duplicate_read_whose_region_has_gone_gets_a_nak_and_leaves_the_qp_up() {
    let mut s = rc();
    let request = read_request(100, s.source, 8);
    s.receive([request.clone()]).expect([response_only(100).msn(1)]);
    s.deregister().receive([request]).expect([nak(100, Nak::RemoteAccess).msn(1)]);
    s.expect_state(QpState::Rts);
}

#[test]
fn duplicate_reads_do_not_count_against_max_dest_rd_atomic() {
    let mut s = rc();
    let source = s.source;
    s.receive((98..102).map(|psn| read_request(psn, source, 8)));
    s.expect([(98, 0), (99, 0), (100, 1), (101, 2)].map(|(psn, msn)| response_only(psn).msn(msn)));
}

#[test]
fn a_duplicate_atomic_gets_its_first_result_and_changes_nothing() {
    let mut s = rc();
    let both = [100, 101].map(|psn| fetch_add_request(psn, s.inbox));
    s.receive(both.clone()).expect([atomic_ack(100, 0).msn(1), atomic_ack(101, 1).msn(2)]);
    s.receive(both).expect([atomic_ack(100, 0).msn(2), atomic_ack(101, 1).msn(2)]);
    s.expect_inbox(2_u64.to_ne_bytes());
}

#[test]
fn only_the_last_max_dest_rd_atomic_results_are_kept() {
    let mut s = rc_with(attr().max_dest_rd_atomic(1));
    s.receive([fetch_add_request(100, s.inbox)]).expect([atomic_ack(100, 0).msn(1)]);
    s.receive([fetch_add_request(101, s.inbox)]).expect([atomic_ack(101, 1).msn(2)]);
    s.receive([fetch_add_request(100, s.inbox)]).expect([dropped(Stale)]);
}

#[test]
fn a_duplicate_atomic_write_is_answered_and_writes_nothing() {
    let mut s = rc();
    s.receive([atomic_write_request(99, s.inbox)]);
    s.expect([packet(Op::READ_RESPONSE_ONLY, 99)]).expect_inbox([]);
}

#[test]
fn a_full_queue_of_responses_takes_only_a_fatal_nak() {
    let mut s = rc_with(attr().rq_psn(300));
    let source = s.source;
    s.receive((0..289).map(|psn| read_request(psn, source, 8)));
    s.receive([send_only(301), send_only(300), packet(Op::SEND_LAST, 300).data(0..8)]);
    s.expect((0..288).map(response_only).chain([
        nak(300, Nak::InvalidRequest),
        event(Event::QP_REQ_ERR),
        dropped(NoReceive),
        dropped(OutOfSequence),
        dropped(Stale),
    ]));
}

//! UC QPs, which acknowledge nothing and lose a whole message to any gap.

use super::*;

fn uc() -> Script {
    Script::new(QpType::Uc, EXACT, attr())
}

fn first(psn: u32) -> Item {
    packet(Op::SEND_FIRST, psn).data(0..256)
}

fn last(psn: u32) -> Item {
    packet(Op::SEND_LAST, psn).data(256..300)
}

#[test]
fn a_request_asks_for_no_ack_and_completes_once_it_is_sent() {
    let mut s = uc();
    s.post([send(1).len(300)]).expect([first(0), last(1), sent(1)]);
    s.wait(HOUR).expect([]);
}

#[test]
fn no_budget_holds_a_request_back() {
    let mut s = Script::new(QpType::Uc, TransportPolicy { budget: 0, ..EXACT }, attr());
    s.post([send(1).len(100 * MTU).unsignalled()]).expect(send_packets(100 * MTU, &[]));
}

#[test]
fn a_failed_request_stops_only_the_send_queue_until_the_qp_returns_to_rts() {
    let mut s = uc();
    s.post_recv(9, 8).post([send(1).len(300).bad_lkey(), send(2)]);
    s.expect([failed(1, Status::LOC_PROT_ERR), flushed(2)]).expect_state(QpState::Sqe);
    s.post([send(3)]).receive([send_only(100)]).expect([flushed(3), received(9, 8)]);
    s.move_to(QpState::Rts).post([send(4)]).expect([send_only(0).no_ack_req(), sent(4)]);
}

#[test]
fn a_message_may_start_at_any_psn_and_is_never_acknowledged() {
    let mut s = uc();
    s.post_recv(1, 300).post_recv(2, 300).receive([first(500), last(501).ack_req(), send_only(7)]);
    s.expect([received(1, 300), received(2, 8)]).expect_inbox(pattern(0..300));
}

#[test]
fn a_gap_loses_the_rest_of_its_message_and_leaves_the_receive_for_the_next() {
    let mut s = uc();
    s.post_recv(1, 600).post_recv(2, 600).receive([first(100), last(102), last(101)]);
    s.expect([dropped(OutOfSequence), dropped(OutOfSequence)]);
    s.receive([send_only(103)]).expect([received(1, 8)]);
}

#[test]
fn a_new_message_replaces_one_that_has_lost_its_end() {
    let mut s = uc();
    s.post_recv(1, 600).receive([first(100), first(102), last(103)]).expect([received(1, 300)]);
}

#[test]
fn a_message_with_no_receive_is_dropped_whole() {
    let mut s = uc();
    s.receive([first(100)]).post_recv(1, 600).receive([last(101)]);
    s.expect([dropped(NoReceive), dropped(OutOfSequence)]);
}

#[test]
fn an_invalid_or_forbidden_request_is_dropped_and_the_qp_goes_on() {
    let mut s = uc();
    let forbidden = packet(Op::WRITE_ONLY_IMM, 100).reth(REMOTE, 8).data(0..8);
    s.post_recv(1, 600).receive([forbidden]).expect([dropped(Refused)]);
    s.receive([first(101), last(102).data(0..0), last(102)]);
    s.expect([dropped(OutOfSequence), dropped(Refused)]);
    s.receive([send_only(103)]).expect([received(1, 8)]);
}

#[test]
fn a_receive_that_is_too_short_fails_the_qp_with_no_nak() {
    let mut s = uc();
    s.post_recv(1, 4).receive([send_only(100)]).expect([failed(1, Status::LOC_LEN_ERR)]);
    s.expect_state(QpState::Error);
}

#[test]
fn a_request_that_fails_midway_leaves_nothing_behind_for_the_next() {
    let (mut s, len) = (uc(), 300 * MTU);
    s.post([send(1).len(len)]).expect_batches(1, send_packets(len, &[]).drain(..256));
    s.deregister().expect([failed(1, Status::LOC_PROT_ERR)]).move_to(QpState::Rts);
    s.post([send(2).flag(SendFlags::INLINE)]).expect([send_only(300).no_ack_req(), sent(2)]);
}

#[test]
fn a_write_leaves_alone_the_receive_that_a_lost_send_took() {
    let mut s = uc();
    let inbox = s.post_recv(1, 600).inbox;
    s.receive([first(100), write_only(102, inbox)]).expect([]);
    s.receive([send_only(103)]).expect([received(1, 8)]);
}

//! How much may be in flight: a QP's turn, its congestion window, and the budget that QPs share.

use std::ops::Range;

use super::*;

/// Eight sends of this length cost as much as the largest packet, by which the window grows.
const LEN: u32 = 148;
/// How long QPs wait for a budget before it is reset.
const BUDGET_TIMEOUT: Duration = Duration::from_millis(20);
/// The peers of a second and a third QP, in the same process as the first QP's.
const SECOND: u32 = PEER_QP + 1;
const THIRD: u32 = PEER_QP + 2;

/// Returns a QP whose path has a budget of this many [`sends`].
fn with_budget(sends: u32, attr: QpAttr) -> Script {
    let budget = sends * TransportPolicy::packet_cost(LEN);
    rc_under(TransportPolicy { budget, ..EXACT }, attr)
}

fn sends(count: u32) -> impl Iterator<Item = Request> {
    (0..count).map(|id| send(id).len(LEN).unsignalled())
}

fn packets(psns: Range<u32>) -> impl Iterator<Item = Item> {
    packets_to(PEER_QP, psns)
}

fn packets_to(qp: u32, psns: Range<u32>) -> impl Iterator<Item = Item> {
    psns.map(move |psn| send_only(psn).data(0..LEN).dest_qp(qp))
}

/// Returns a script whose first QP has spent the whole budget of 8 sends, and never times out.
fn spent_budget() -> (Script, QpInfo) {
    let mut s = with_budget(8, attr().timeout(0));
    let first = s.post(sends(8)).expect(packets(0..8)).qp;
    s.add_rc(attr().dest_qp_num(SECOND).timeout(0));
    (s, first)
}

#[test]
fn a_full_window_opens_by_as_much_as_is_acknowledged() {
    let mut s = with_budget(8, attr());
    s.post(sends(20)).expect(packets(0..8));
    s.receive([ack(2)]).expect(packets(8..11));
}

#[test]
fn a_budget_is_never_less_than_the_largest_packet() {
    with_budget(0, attr()).post(sends(20)).expect(packets(0..8));
}

#[test]
fn an_ack_is_requested_in_each_quarter_of_the_window_and_when_it_fills() {
    let budget = 10 * TransportPolicy::packet_cost(MTU);
    let mut s = rc_under(TransportPolicy { budget, ..EXACT }, attr());
    let mut all = send_packets(12 * MTU, &[2, 5, 8, 9, 11]);
    s.post([send(0).len(12 * MTU)]).expect(all.drain(..10));
    s.receive([ack(2)]).expect(all);
}

#[test]
fn qps_take_turns_of_64_packets_and_the_last_of_a_turn_asks_for_an_ack() {
    let (mut s, mut expected) = (rc(), send_packets(66 * MTU, &[63, 65]));
    expected.insert(64, send_only(0).dest_qp(SECOND));
    s.post([send(0).len(66 * MTU)]);
    s.add_rc(attr().dest_qp_num(SECOND)).post([send(1)]).expect(expected);
}

#[test]
fn a_responder_takes_turns_too() {
    let (mut s, mut expected) = (rc(), responses(100, 0..66 * MTU, 1));
    expected.insert(64, send_only(0).dest_qp(SECOND));
    s.receive([read_request(100, s.source, 66 * MTU)]);
    s.add_rc(attr().dest_qp_num(SECOND)).post([send(1)]).expect(expected);
}

#[test]
fn the_packet_that_fills_a_batch_asks_for_an_ack() {
    let (mut s, mut expected) = (rc(), send_packets(260 * MTU, &[63, 127, 191, 254, 259]));
    expected.insert(0, send_only(0));
    s.post([send(0)]).add_rc(attr()).post([send(1).len(260 * MTU)]);
    s.expect_batches(1, expected.drain(..256)).expect(expected);
}

#[test]
fn a_responder_stops_when_the_batch_is_full() {
    let (mut s, mut expected) = (rc(), responses(100, 0..260 * MTU, 1));
    expected.insert(0, send_only(0));
    s.receive([read_request(100, s.source, 260 * MTU)]).post([send(0)]);
    s.expect_batches(1, expected.drain(..256)).expect(expected);
}

#[test]
fn a_read_counts_its_responses_against_the_window() {
    let mut s = with_budget(8, attr());
    s.post([read(0).len(6 * MTU)]).post(sends(2));
    s.expect([read_request(0, REMOTE, 6 * MTU)].into_iter().chain(packets(6..7)));
    s.receive(responses(0, 0..6 * MTU, 1).drain(..1)).expect(packets(7..8));
}

#[test]
fn a_sequence_nak_halves_the_window_which_then_grows_by_one_large_packet_a_round_trip() {
    let mut s = with_budget(128, attr());
    s.post(sends(300)).expect(packets(0..128));
    s.receive([sequence_nak(0)]).expect(packets(0..64));
    s.receive([ack(63)]).expect(packets(64..64 + 72));
}

#[test]
fn a_loss_leaves_a_window_of_at_least_four_large_packets() {
    let mut s = with_budget(48, attr());
    s.post(sends(48)).expect(packets(0..48));
    s.receive([sequence_nak(0)]).expect(packets(0..32));
}

#[test]
fn a_timeout_leaves_one_large_packet_which_doubles_up_to_half_the_old_window() {
    let mut s = with_budget(128, attr());
    s.post(sends(300)).expect(packets(0..128)).wait(TIMEOUT);
    let mut next = 0;
    for window in [8, 16, 32, 64] {
        s.expect(packets(next..next + window)).receive([ack(next + window - 1)]);
        next += window;
    }
    s.expect(packets(next..next + 72));
}

#[test]
fn an_rnr_nak_leaves_the_window_as_it_was() {
    let mut s = with_budget(128, attr());
    s.post(sends(200)).expect(packets(0..128));
    s.receive([rnr_nak(0, 1)]).wait(Duration::from_micros(10)).expect(packets(0..128));
}

#[test]
fn qps_to_one_process_share_a_budget() {
    let (mut s, first) = spent_budget();
    s.post(sends(8)).expect([]);
    s.on(first).receive([ack(2)]).expect(packets_to(SECOND, 0..3));
}

#[test]
fn the_packet_that_spends_a_shared_budget_asks_for_an_ack() {
    let mut s = with_budget(64, attr());
    s.post(sends(62)).expect(packets(0..62));
    s.add_rc(attr()).post([send(0).len(3 * MTU)]).expect(send_packets(3 * MTU, &[1]).drain(..2));
}

#[test]
fn another_process_or_host_has_a_budget_of_its_own() {
    let (mut s, _) = spent_budget();
    let (far_qp, far_host) = (1 << 23 | PEER_QP, [10, 0, 0, 3].into());
    s.add_rc(attr().dest_qp_num(far_qp)).post(sends(8)).expect(packets_to(far_qp, 0..8));
    s.add_rc(attr().av(route_to(far_host))).post(sends(8));
    s.expect(packets(0..8).map(|packet| packet.envelope(Envelope::new(HOST, far_host))));
}

#[test]
fn qps_get_the_budget_in_the_order_in_which_they_began_to_wait() {
    let (mut s, first) = spent_budget();
    s.post(sends(2)).expect([]);
    s.on(first).receive([ack(0)]).expect(packets_to(SECOND, 0..1));
    s.add_rc(attr().dest_qp_num(THIRD)).post(sends(2));
    s.on(first).receive([ack(2)]).expect(packets_to(SECOND, 1..2).chain(packets_to(THIRD, 0..1)));
}

#[test]
fn a_qp_has_one_place_among_the_waiters_however_often_it_posts() {
    let (mut s, first) = spent_budget();
    s.post(sends(1)).expect([]).post(sends(1)).expect([]);
    s.add_rc(attr().dest_qp_num(THIRD)).post(sends(1)).expect([]);
    s.on(first).receive([ack(0)]).expect(packets_to(SECOND, 0..1));
    s.receive([ack(1)]).expect(packets_to(THIRD, 0..1));
}

#[test]
fn waiters_that_find_the_batch_full_are_served_in_the_next() {
    let mut s = with_budget(320, attr());
    let first = s.post(sends(320)).expect(packets(0..320)).qp;
    for peer in SECOND..SECOND + 5 {
        s.add_rc(attr().dest_qp_num(peer)).post(sends(64)).expect([]);
    }
    s.on(first).receive([ack(319)]);
    s.expect((SECOND..SECOND + 5).flat_map(|peer| packets_to(peer, 0..64)));
}

#[test]
fn a_path_leaves_no_timer_behind_its_last_qp() {
    let (mut s, first) = spent_budget();
    s.post(sends(1)).expect([]).destroy().on(first).destroy();
    assert_eq!(s.next_deadline(), None);
}

#[test]
fn a_stopped_qp_gives_its_share_of_the_budget_back() {
    for (stop, flushes) in STOPS.into_iter().zip([8, 0, 0]) {
        let (mut s, first) = spent_budget();
        s.post(sends(8)).expect([]);
        stop(s.on(first)).expect(packets_to(SECOND, 0..8).chain((0..flushes).map(flushed)));
    }
}

#[test]
fn a_qp_that_is_stopped_while_it_waits_gives_up_its_place() {
    for (stop, flushes) in STOPS.into_iter().zip([1, 0, 0]) {
        let (mut s, first) = spent_budget();
        let second = s.post(sends(1)).qp;
        s.add_rc(attr().dest_qp_num(THIRD)).post(sends(1)).expect([]);
        stop(s.on(second)).expect((0..flushes).map(flushed));
        s.on(first).receive([ack(0)]).expect(packets_to(THIRD, 0..1));
    }
}

#[test]
fn a_budget_of_which_none_comes_back_is_reset() {
    let (mut s, _) = spent_budget();
    s.post(sends(8)).wait(BUDGET_TIMEOUT).expect(packets_to(SECOND, 0..8));
}

#[test]
fn a_later_waiter_does_not_put_off_the_reset() {
    let (mut s, _) = spent_budget();
    s.post(sends(1)).wait(BUDGET_TIMEOUT / 2).add_rc(attr().dest_qp_num(THIRD)).post(sends(1));
    s.wait(BUDGET_TIMEOUT / 2).expect(packets_to(SECOND, 0..1).chain(packets_to(THIRD, 0..1)));
}

#[test]
fn budget_that_comes_back_puts_off_the_reset() {
    let (mut s, first) = spent_budget();
    s.post(sends(8)).wait(BUDGET_TIMEOUT / 2);
    s.add_rc(attr().dest_qp_num(THIRD)).post(sends(1)).expect([]);
    s.on(first).receive([ack(0)]).expect(packets_to(SECOND, 0..1));
    s.wait(BUDGET_TIMEOUT).expect(packets_to(THIRD, 0..1).chain(packets_to(SECOND, 1..8)));
}

#[test]
fn what_was_in_flight_before_a_reset_is_not_given_back_again() {
    let (mut s, first) = spent_budget();
    let second = s.post(sends(8)).wait(BUDGET_TIMEOUT).expect(packets_to(SECOND, 0..8)).qp;
    s.on(first).post(sends(8)).receive([ack(7)]).expect([]);
    s.on(second).receive([ack(1)]).expect(packets(8..10));
}

#[test]
fn waiting_for_the_budget_costs_no_retry() {
    let (mut s, _) = spent_budget();
    s.add_rc(attr().retry_cnt(0)).post(sends(1)).wait(BUDGET_TIMEOUT).expect(packets(0..1));
}

#[test]
fn a_uc_qp_does_not_wait_for_the_budget() {
    let (mut s, _) = spent_budget();
    s.create_qp(s.desc(QpType::Uc)).connect(attr(), QpState::Rts);
    s.post([send(1)]).expect([send_only(0).no_ack_req(), sent(1)]);
}

//! A requester's reads and atomics: their responses, and what it does when some are lost.

use super::*;

/// A policy under which a read is requested ten packets at a time.
const TEN_PACKETS: TransportPolicy =
    TransportPolicy { budget: 10 * TransportPolicy::packet_cost(MTU), ..EXACT };

#[test]
fn a_read_takes_a_psn_for_each_response_and_completes_with_the_last() {
    let mut s = rc();
    s.post([read(1).len(600), send(2)]).expect([read_request(0, REMOTE, 600), send_only(3)]);
    let mut all = responses(0, 0..600, 1);
    s.receive(all.drain(..2)).expect([]);
    s.receive(all).expect([read_done(1, 600)]).expect_inbox(pattern(0..600));
}

#[test]
fn an_empty_read_takes_one_psn() {
    let mut s = rc();
    s.post([read(1).len(0), send(2)]).expect([read_request(0, REMOTE, 0), send_only(1)]);
    s.receive([packet(Op::READ_RESPONSE_ONLY, 0)]).expect([read_done(1, 0)]);
}

#[test]
fn an_atomic_carries_its_operands_and_returns_the_original_value() {
    let swap = request(1, SendOp::CompareSwap { remote: REMOTE, compare: 5, swap: 6 });
    for (request, packet, opcode) in [
        (swap, packet(Op::COMPARE_SWAP, 0).atomic(REMOTE, 6, 5).ack_req(), WcOpcode::COMP_SWAP),
        (fetch_add(1), fetch_add_request(0, REMOTE), WcOpcode::FETCH_ADD),
    ] {
        let mut s = rc();
        s.post([request]).expect([packet]);
        s.receive([atomic_ack(0, 0x0102)]).expect([completed(1, opcode, 8)]);
        s.expect_inbox(0x0102_u64.to_ne_bytes());
    }
}

#[test]
fn an_atomic_write_is_answered_by_an_empty_read_response() {
    let mut s = rc();
    let op = SendOp::AtomicWrite(REMOTE, pattern(0..8).try_into().unwrap());
    s.post([request(1, op).len(0)]).expect([atomic_write_request(0, REMOTE)]);
    s.receive([packet(Op::READ_RESPONSE_ONLY, 0)]);
    s.expect([completed(1, WcOpcode::ATOMIC_WRITE, 8)]);
}

#[test]
fn a_response_acknowledges_the_requests_before_it() {
    let mut s = rc();
    s.post([send(0), read(1)]).expect([send_only(0), read_request(1, REMOTE, 8)]);
    s.receive([response_only(1)]).expect([sent(0), read_done(1, 8)]);
}

#[test]
fn an_answer_past_a_missing_response_is_an_implied_nak() {
    for (request, packet) in
        [(read(1), read_request(1, REMOTE, 8)), (fetch_add(1), fetch_add_request(1, REMOTE))]
    {
        for answer in [ack(1), ack(2), rnr_nak(2, 1), nak(2, Nak::RemoteAccess)] {
            let mut s = rc();
            s.post([send(0), request, send(2)]).expect([
                send_only(0),
                packet.clone(),
                send_only(2),
            ]);
            s.receive([answer]).expect([packet.clone(), send_only(2), sent(0)]);
        }
    }
}

#[test]
fn a_gap_in_the_responses_has_the_rest_of_the_read_requested_once() {
    let mut s = rc_with(attr().retry_cnt(1));
    s.post([read(1).len(1000)]).expect([read_request(0, REMOTE, 1000)]);
    let [first, _lost, third, last] = responses(0, 0..1000, 1).try_into().unwrap();
    s.receive([first, third]).expect([read_request(1, REMOTE.offset(256), 744)]);
    s.receive([last]).expect([]).expect_inbox(pattern(0..256));
    s.receive(responses(1, 256..1000, 1)).expect([read_done(1, 1000)]);
    s.expect_inbox(pattern(0..1000));
}

#[test]
fn a_duplicate_response_is_dropped_and_writes_nothing() {
    let mut s = rc();
    s.post([read(1).len(300)]).expect([read_request(0, REMOTE, 300)]);
    s.receive([0..256, 1..257].map(|bytes| packet(Op::READ_RESPONSE_FIRST, 0).data(bytes)));
    s.expect([dropped(Stale)]).expect_inbox(pattern(0..256));
}

#[test]
fn a_response_of_the_wrong_length_or_kind_is_a_bad_response() {
    for response in [response_only(0).data(0..4), response_only(0).data(0..12), atomic_ack(0, 1)] {
        let mut s = rc();
        s.post([read(1)]).expect([read_request(0, REMOTE, 8)]);
        s.receive([response]).expect([failed(1, Status::BAD_RESP_ERR)]).expect_inbox([]);
    }
    let mut s = rc();
    s.post([fetch_add(1)]).expect([fetch_add_request(0, REMOTE)]);
    s.receive([response_only(0)]).expect([failed(1, Status::BAD_RESP_ERR)]);
}

#[test]
fn the_buffer_of_a_read_is_checked_only_when_its_response_comes() {
    let mut s = rc();
    s.post([read(1).len(300).bad_lkey()]).expect([read_request(0, REMOTE, 300)]);
    s.receive([packet(Op::READ_RESPONSE_FIRST, 0).data(0..256)]);
    s.expect([failed(1, Status::LOC_PROT_ERR)]);
}

#[test]
fn a_long_read_is_requested_256_packets_at_a_time_and_holds_back_later_requests() {
    let (mut s, piece, len) = (rc(), 256 * MTU, 256 * MTU + 300);
    s.post([read(1).len(len), send(2)]).expect([read_request(0, REMOTE, piece)]);
    let mut first = responses(0, 0..piece, 1);
    s.receive(first.drain(..255)).expect([]);
    s.receive(first).expect([read_request(256, REMOTE.offset(piece.into()), 300), send_only(258)]);
    s.receive(responses(256, piece..len, 2)).expect([read_done(1, len)]);
    s.expect_inbox(pattern(0..len));
}

#[test]
fn a_piece_fits_the_budget_and_keeps_its_end_when_it_is_resumed() {
    let mut s = rc_under(TEN_PACKETS, attr());
    s.post([read(1).len(25 * MTU)]).expect([read_request(0, REMOTE, 10 * MTU)]);
    s.receive(responses(0, 0..10 * MTU, 1).drain(..3));
    s.wait(TIMEOUT).expect([read_request(3, REMOTE.offset(3 * 256), 7 * MTU)]);
    s.receive(responses(3, 3 * MTU..10 * MTU, 1));
    s.expect([read_request(10, REMOTE.offset(10 * 256), 10 * MTU)]);
}

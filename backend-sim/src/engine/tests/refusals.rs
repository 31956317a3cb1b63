//! The checks that a reliable responder makes, and how it fails when one does not pass.

use super::*;

/// Checks that the request at `psn` has been refused as invalid, with no receive to fail.
#[track_caller]
fn expect_invalid(s: &mut Script, psn: u32, why: &str) {
    s.expect([nak(psn, Nak::InvalidRequest), event(Event::QP_REQ_ERR)]);
    s.because(why).expect_state(QpState::Error);
}

/// Checks that the request at `psn` has been refused access, with no receive to fail.
#[track_caller]
fn expect_forbidden(s: &mut Script, psn: u32, why: &str) {
    s.expect([nak(psn, Nak::RemoteAccess), event(Event::QP_ACCESS_ERR)]);
    s.because(why).expect_state(QpState::Error);
}

/// Makes the packet of a request for 8 bytes, given its PSN and target.
type MakeRequest = fn(u32, RemoteAddr) -> Item;

/// Each request that names memory, with the right that it needs.
const ACCESSES: [(MakeRequest, Access); 4] = [
    (write_only, Access::REMOTE_WRITE),
    (|psn, at| read_request(psn, at, 8), Access::REMOTE_READ),
    (fetch_add_request, Access::REMOTE_ATOMIC),
    (atomic_write_request, Access::REMOTE_WRITE),
];

fn write_first(at: RemoteAddr, len: u32) -> Item {
    packet(Op::WRITE_FIRST, 100).reth(at, len).data(0..256)
}

#[test]
fn a_message_must_begin_with_a_first_packet() {
    for opcode in [Op::SEND_MIDDLE, Op::SEND_LAST, Op::WRITE_MIDDLE, Op::WRITE_LAST] {
        expect_invalid(rc().receive([packet(opcode, 100).data(0..256)]), 100, "order");
    }
}

#[test]
fn a_message_must_end_before_another_begins_and_keep_its_operation() {
    for opcode in [Op::WRITE_FIRST, Op::SEND_ONLY, Op::SEND_LAST] {
        let mut s = rc();
        s.receive([write_first(s.inbox, 512), packet(opcode, 101).data(0..256)]);
        expect_invalid(&mut s, 101, "order");
    }
}

#[test]
fn an_invalid_packet_within_a_send_fails_its_receive_and_raises_no_event() {
    let mut s = rc();
    s.post_recv(1, 600).post_recv(2, 600);
    s.receive([packet(Op::SEND_FIRST, 100).data(0..256), send_only(101)]);
    s.expect([nak(101, Nak::InvalidRequest), failed(1, Status::REM_INV_REQ_ERR), flushed(2)]);
}

#[test]
fn a_packet_must_suit_the_path_mtu() {
    for (opcode, len) in [(Op::SEND_FIRST, 252), (Op::SEND_FIRST, 260), (Op::SEND_ONLY, 257)] {
        expect_invalid(rc().receive([packet(opcode, 100).data(0..len)]), 100, "path MTU");
    }
    for (opcode, len) in [(Op::WRITE_MIDDLE, 252), (Op::WRITE_LAST, 0)] {
        let mut s = rc();
        s.receive([write_first(s.inbox, 600), packet(opcode, 101).data(0..len)]);
        expect_invalid(&mut s, 101, "path MTU");
    }
}

#[test]
fn a_write_must_carry_the_length_that_it_announces() {
    for (opcode, announced) in
        [(Op::WRITE_ONLY, 255), (Op::WRITE_ONLY, 257), (Op::WRITE_FIRST, 256)]
    {
        let mut s = rc();
        s.receive([packet(opcode, 100).reth(s.inbox, announced).data(0..256)]).expect_inbox([]);
        expect_invalid(&mut s, 100, "another amount");
    }
}

#[test]
fn an_atomic_write_must_carry_8_bytes() {
    let mut s = rc();
    s.receive([packet(Op::ATOMIC_WRITE, 100).reth(s.inbox, 4).data(0..4)]);
    expect_invalid(&mut s, 100, "exactly 8 B");
}

#[test]
fn a_message_must_not_be_over_max_msg_sz() {
    let mut s = rc();
    expect_invalid(s.receive([read_request(100, s.source, MAX_MSG_SZ + 1)]), 100, "max_msg_sz");

    let mut s = rc_with(attr().rq_psn(0));
    s.post_recv(1, MAX_MSG_SZ + 1).receive(send_packets(MAX_MSG_SZ + 1, &[]));
    s.expect([nak(MAX_MSG_SZ / MTU, Nak::InvalidRequest), failed(1, Status::REM_INV_REQ_ERR)]);
}

#[test]
fn a_request_that_the_qps_access_flags_forbid_is_invalid() {
    for (request, right) in ACCESSES {
        let mut s = rc_with(attr().access(Access::READ_WRITE_ATOMIC - right));
        s.receive([request(100, s.inbox)]).expect_inbox([]);
        expect_invalid(&mut s, 100, "access flags");
    }
}

#[test]
fn a_request_that_the_region_forbids_is_an_access_error() {
    for (request, right) in ACCESSES {
        let mut s = rc();
        let mr = s.register(0..8, Access::READ_WRITE_ATOMIC - right);
        s.receive([request(100, RemoteAddr::new(mr.iova, mr.rkey))]);
        expect_forbidden(&mut s, 100, &format!("needs {right}"));
    }
}

#[test]
fn an_unknown_rkey_is_an_access_error() {
    for (request, _) in ACCESSES {
        let mut s = rc();
        s.receive([request(100, RemoteAddr::new(s.inbox.addr, s.inbox.rkey ^ 1))]).expect_inbox([]);
        expect_forbidden(&mut s, 100, "names no registered region");
    }
}

#[test]
fn a_request_must_lie_within_its_region() {
    for (request, _) in ACCESSES {
        for (offset, why) in [(-8, "starts before"), (8, "passes the end")] {
            let mut s = rc();
            let mr = s.register(8..23, Access::READ_WRITE_ATOMIC);
            s.receive([request(
                100,
                RemoteAddr::new(mr.iova.wrapping_add_signed(offset), mr.rkey),
            )]);
            expect_forbidden(&mut s, 100, why);
        }
    }
}

#[test]
fn the_whole_range_of_a_write_is_checked_at_each_packet() {
    let mut s = rc();
    let mr = s.register(0..299, Access::READ_WRITE_ATOMIC);
    s.receive([write_first(RemoteAddr::new(mr.iova, mr.rkey), 300)]);
    expect_forbidden(&mut s, 100, "passes the end");

    let mut s = rc();
    s.receive([write_first(s.inbox, 300)]).deregister();
    s.receive([packet(Op::WRITE_LAST, 101).data(256..300)]).expect_inbox(pattern(0..256));
    expect_forbidden(&mut s, 101, "write of 300 B");
}

#[test]
fn an_access_error_fails_the_receive_that_its_request_took() {
    let write = packet(Op::WRITE_ONLY_IMM, 100).reth(REMOTE, 8).data(0..8);
    for request in [write, packet(Op::SEND_ONLY_INV, 100).ieth(REMOTE.rkey)] {
        let mut s = rc();
        s.post_recv(1, 8).receive([request]);
        s.expect([nak(100, Nak::RemoteAccess), failed(1, Status::LOC_ACCESS_ERR)]);
    }
}

#[test]
fn an_atomic_must_be_aligned_in_its_address_and_in_memory() {
    for request in [fetch_add_request, atomic_write_request] {
        let mut s = rc();
        expect_invalid(s.receive([request(100, s.inbox.offset(4))]), 100, "which is not aligned");

        let mut s = rc();
        let mr = s.register(4..20, Access::READ_WRITE_ATOMIC | Access::ZERO_BASED);
        s.receive([request(100, RemoteAddr::new(0, mr.rkey))]);
        expect_invalid(&mut s, 100, "the memory is not aligned");
    }
}

#[test]
fn a_send_that_is_longer_than_its_receive_is_invalid() {
    let mut s = rc_with(attr().rq_psn(0));
    s.post_recv(1, 299).post_recv(2, 300).receive(send_packets(300, &[]));
    s.expect([nak(1, Nak::InvalidRequest), failed(1, Status::LOC_LEN_ERR), flushed(2)]);
}

#[test]
fn a_bad_receive_buffer_is_a_remote_operational_error() {
    let mut s = rc();
    s.post_recv(1, 8).deregister().receive([send_only(100)]);
    s.expect([nak(100, Nak::RemoteOperational), failed(1, Status::LOC_PROT_ERR)]);
}

#[test]
fn one_read_or_atomic_more_than_max_dest_rd_atomic_is_invalid() {
    let mut s = rc();
    let (source, inbox) = (s.source, s.inbox);
    s.receive([read_request(100, source, 8), fetch_add_request(101, inbox)]);
    s.receive([fetch_add_request(102, inbox)]).expect([
        response_only(100).msn(1),
        atomic_ack(101, 0).msn(2),
        nak(102, Nak::InvalidRequest).msn(2),
        event(Event::QP_REQ_ERR),
    ]);
    s.because("max_dest_rd_atomic of 2").expect_inbox(1_u64.to_ne_bytes());

    let mut s = rc_with(attr().max_dest_rd_atomic(0));
    expect_invalid(s.receive([fetch_add_request(100, s.inbox)]), 100, "max_dest_rd_atomic of 0");
}

#[test]
fn a_queued_nak_does_not_count_against_max_dest_rd_atomic() {
    let mut s = rc_with(attr().max_dest_rd_atomic(1));
    s.receive([send_only(101), read_request(100, s.source, 8)]);
    s.expect([sequence_nak(100), response_only(100).msn(1), dropped(OutOfSequence)]);
}

#[test]
fn a_refusal_flushes_the_qps_own_requests_and_ends_its_receiving() {
    let mut s = rc();
    s.post([send(0)]).expect([send_only(0)]);
    s.receive([write_only(100, REMOTE), write_only(101, s.inbox)]).expect_inbox([]).expect([
        nak(100, Nak::RemoteAccess),
        flushed(0),
        event(Event::QP_ACCESS_ERR),
        dropped(QpNotReady),
    ]);
}

#[test]
fn a_read_whose_region_goes_ends_in_a_nak_and_nothing_after_it_is_answered() {
    let mut s = rc();
    let (read, atomic) = (read_request(100, s.source, 300 * MTU), fetch_add_request(400, s.inbox));
    s.receive([read, atomic, write_only(401, s.inbox)]);
    s.expect_batches(1, responses(100, 0..300 * MTU, 1).drain(..256));
    s.deregister().expect([nak(356, Nak::RemoteAccess).msn(1), event(Event::QP_ACCESS_ERR)]);
    assert_eq!(s.expect_state(QpState::Error).counters().naks_sent, 1);
}

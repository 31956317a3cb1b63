//! What holds a request back behind earlier ones: the read depth, fences and local operations.

use super::*;

#[test]
fn reads_and_atomics_beyond_max_rd_atomic_wait_with_all_behind_them() {
    let mut s = rc();
    s.post([read(0), fetch_add(1), send(2), read(3), send(4)]);
    s.expect([read_request(0, REMOTE, 8), fetch_add_request(1, REMOTE), send_only(2)]);
    s.receive([response_only(0)]);
    s.expect([read_request(3, REMOTE, 8), send_only(4), read_done(0, 8)]);
}

#[test]
fn a_retry_is_not_held_back_by_the_depth_that_it_already_has() {
    let (mut s, both) = (rc(), [0, 1].map(|psn| read_request(psn, REMOTE, 8)));
    s.post((0..3).map(read)).expect(both.clone());
    s.wait(TIMEOUT).expect(both);
}

#[test]
fn a_fence_waits_for_every_earlier_read_and_atomic() {
    let mut s = rc();
    s.post([read(0), fetch_add(1), send(2).flag(SendFlags::FENCE)]);
    s.expect([read_request(0, REMOTE, 8), fetch_add_request(1, REMOTE)]);
    s.receive([response_only(0)]).expect([read_done(0, 8)]);
    s.receive([atomic_ack(1, 0)]).expect([send_only(2), completed(1, WcOpcode::FETCH_ADD, 8)]);
}

#[test]
fn a_fence_does_not_wait_for_sends_or_writes() {
    let mut s = rc();
    s.post([send(0), write(1), send(2).flag(SendFlags::FENCE)]);
    s.expect([send_only(0), write_only(1, REMOTE), send_only(2)]);
}

#[test]
fn a_local_operation_waits_until_it_is_the_oldest_and_takes_no_psn() {
    let mut s = rc();
    let (bind, rkey) = s.window();
    s.post([send(0), request(1, bind), request(2, SendOp::LocalInv(rkey)), send(3)]);
    s.expect([send_only(0)]).receive([ack(0)]).expect([
        send_only(1),
        sent(0),
        completed(1, WcOpcode::BIND_MW, 0),
        completed(2, WcOpcode::LOCAL_INV, 0),
    ]);
}

#[test]
fn a_local_operation_that_fails_takes_the_qp_to_error() {
    let mut s = rc();
    let (_, unbound) = s.window();
    s.post([request(1, SendOp::LocalInv(unbound)), send(2)]);
    s.expect([failed(1, Status::MW_BIND_ERR), flushed(2)]).expect_state(QpState::Error);
}

#[test]
fn a_bad_request_fails_only_once_those_before_it_have_completed() {
    for len in [8, 600] {
        let mut s = rc();
        s.post([send(0), send(1).len(len).bad_lkey(), send(2)]).expect([send_only(0)]);
        s.wait(TIMEOUT).expect([send_only(0)]);
        s.receive([ack(0)]).expect([sent(0), failed(1, Status::LOC_PROT_ERR), flushed(2)]);
    }
}

#[test]
fn a_qp_sends_its_requests_before_its_responses() {
    let mut s = rc();
    s.receive([write_only(100, s.inbox)]).post([send(0)]).expect([send_only(0), ack(100).msn(1)]);
}

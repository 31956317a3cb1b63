//! Cases for peers that are not ready or are gone. They check only lower bounds on time.

use std::time::Duration;

use WcStatus as S;

use crate::support::*;

cases![
    no_rnr_retry_fails_at_the_first_nak,
    rnr_retries_wait_for_the_responders_timer,
    seven_rnr_retries_never_run_out,
    a_late_receive_gets_a_long_message_once,
    a_write_with_immediate_needs_a_receive,
    an_rnr_nak_holds_back_later_requests,
    rnr_failure_spares_the_responder,
    retries_wait_for_the_ack_timeout,
    a_destroyed_peer_fails_every_operation,
    a_closed_context_is_a_silent_peer,
    a_peer_in_error_is_silent,
    a_peer_in_init_is_silent,
    a_timeout_of_zero_waits_for_ever,
    a_peer_that_comes_up_late_gets_the_message,
    a_psn_from_the_future_is_never_taken,
    a_duplicate_send_is_acknowledged_and_dropped,
    a_duplicate_read_is_carried_out_again,
    a_duplicate_atomic_gets_its_first_answer,
];

fn no_rnr_retry_fails_at_the_first_nak(rig: &Rig) {
    let (a, _b) = rig.pair(Setup { rnr_retry: 0, ..RC });
    a.run_fails(SendOp::Send, &[a.mr.sge(0, 8)], &[S::RNR_RETRY_EXC_ERR]);
    a.leaves_rts_for(QpState::Error);
}

/// Requires that a send ends with `status`, and not before `least`. A tenth of that is allowed for
/// coarse timers.
#[track_caller]
fn gives_up_after(a: &End, status: WcStatus, least: Duration) {
    let start = a.dev.host.provider.now();
    a.run_fails(SendOp::Send, &[a.mr.sge(0, 8)], &[status]);
    let took = a.dev.host.provider.now() - start;
    assert!(took >= least * 9 / 10, "it gave up after {took:?}; wanted {least:?}");
    a.leaves_rts_for(QpState::Error);
}

fn rnr_retries_wait_for_the_responders_timer(rig: &Rig) {
    let (a, b) = rig.pair(Setup { rnr_retry: 2, rnr_timer: 1, ..RC });
    b.modify(QpAttr::default().min_rnr_timer(26));
    gives_up_after(&a, S::RNR_RETRY_EXC_ERR, 2 * Duration::from_micros(81_920));
}

fn seven_rnr_retries_never_run_out(rig: &Rig) {
    let (a, b) = rig.pair(Setup { rnr_timer: 12, ..RC });
    a.send(1, 8);
    (0..3).for_each(|_| a.sends_nothing());
    b.recv(1);
    a.sent(1);
    b.got(1, 8, 1);
}

fn a_late_receive_gets_a_long_message_once(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    a.send(1, 9000);
    a.sends_nothing();
    b.recv(1);
    b.recv(2);
    a.sent(1);
    b.got(1, 9000, 1);
    b.receives_nothing();
}

fn a_write_with_immediate_needs_a_receive(rig: &Rig) {
    let (a, b) = rig.pair(Setup { rnr_retry: 1, ..RC });
    let write = SendOp::WriteWithImm(b.mr.remote(0), 1);
    a.run_fails(write, &[a.mr.sge(0, 3000)], &[S::RNR_RETRY_EXC_ERR]);
}

fn an_rnr_nak_holds_back_later_requests(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    a.post(1, SendOp::Send, &[]);
    a.post(2, SendOp::Write(b.mr.remote(0)), &[a.mr.filled(0, 8, 1)]);
    a.sends_nothing();
    b.mr.untouched(0, 8);
    b.recv_into(1, &[]);
    a.sent(1);
    a.sent(2);
    b.mr.has(0, 8, 1);
}

fn rnr_failure_spares_the_responder(rig: &Rig) {
    let (a, b) = rig.pair(Setup { rnr_retry: 1, ..RC });
    (1..=2).for_each(|id| a.post(id, SendOp::Send, &[]));
    a.send_ends(1, &[S::RNR_RETRY_EXC_ERR]);
    a.send_ends(2, &[S::WR_FLUSH_ERR]);
    assert_eq!(b.state(), QpState::Rts);
}

fn retries_wait_for_the_ack_timeout(rig: &Rig) {
    let (a, b) = rig.pair(Setup { timeout: 14, retry_cnt: 2, ..RC });
    b.destroy();
    gives_up_after(&a, S::RETRY_EXC_ERR, 3 * Duration::from_nanos(4096 << 14));
}

fn a_destroyed_peer_fails_every_operation(rig: &Rig) {
    for op in [|_| SendOp::Send, SendOp::Write, SendOp::Read] {
        let (a, b) = rig.pair(FEW_RETRIES);
        b.destroy();
        let data = [a.mr.sge(0, 8)];
        a.post_all(&[1, 2, 3].map(|id| a.wr(id, op(b.mr.remote(0)), &data)));
        a.send_ends(1, &[S::RETRY_EXC_ERR]);
        (2..=3).for_each(|id| _ = a.send_ends(id, &[S::WR_FLUSH_ERR]));
    }
}

fn a_closed_context_is_a_silent_peer(rig: &Rig) {
    let (a, b) = rig.pair(FEW_RETRIES);
    let (write, memory) = (SendOp::Write(b.mr.remote(0)), b.mr.memory.clone());
    drop(b);
    a.run_fails(write, &[a.mr.filled(0, 8, 1)], &[S::RETRY_EXC_ERR]);
    memory.untouched(0, 8);
}

fn silent_in(rig: &Rig, state: QpState) {
    let (a, b) = rig.ends(FEW_RETRIES);
    a.bring_to(QpState::Rts, &b);
    b.bring_to(state, &a);
    a.run_fails(SendOp::Write(b.mr.remote(0)), &[a.mr.filled(0, 8, 1)], &[S::RETRY_EXC_ERR]);
    b.mr.untouched(0, 8);
}

fn a_peer_in_error_is_silent(rig: &Rig) {
    silent_in(rig, QpState::Error);
}

fn a_peer_in_init_is_silent(rig: &Rig) {
    silent_in(rig, QpState::Init);
}

fn a_timeout_of_zero_waits_for_ever(rig: &Rig) {
    let (a, b) = rig.pair(Setup { timeout: 0, retry_cnt: 0, ..RC });
    b.destroy();
    a.send(1, 8);
    (0..5).for_each(|_| a.sends_nothing());
    assert_eq!(a.state(), QpState::Rts);
}

fn a_peer_that_comes_up_late_gets_the_message(rig: &Rig) {
    let (a, b) = rig.ends(Setup { timeout: 17, ..RC });
    a.bring_to(QpState::Rts, &b);
    b.bring_to(QpState::Init, &a);
    b.recv(1);
    a.send(1, 3000);
    b.receives_nothing();
    b.modify(b.step(QpState::Rtr, &a));
    a.sent(1);
    b.got(1, 3000, 1);
}

fn a_psn_from_the_future_is_never_taken(rig: &Rig) {
    let (mut a, b) = rig.pair(FEW_RETRIES);
    restart_at(&mut a, &b, RC.psn + 100);
    b.recv(1);
    a.run_fails(SendOp::Send, &[], &[S::RETRY_EXC_ERR]);
    b.receives_nothing();
}

/// Resets the requester, and connects it again from `psn`. If that is its first PSN, its next
/// requests are duplicates.
fn restart_at(a: &mut End, b: &End, psn: u32) {
    a.move_to(QpState::Reset);
    a.setup.psn = psn;
    a.bring_to(QpState::Rts, b);
}

fn a_duplicate_send_is_acknowledged_and_dropped(rig: &Rig) {
    let (mut a, b) = rig.pair(RC);
    a.deliver(&b, 8, 1);
    restart_at(&mut a, &b, RC.psn);
    b.recv(2);
    a.run(SendOp::Send, &[a.mr.sge(0, 8)]);
    a.send(2, 16);
    b.got(2, 16, 2);
}

fn a_duplicate_read_is_carried_out_again(rig: &Rig) {
    let (mut a, b) = rig.pair(RC);
    for seed in [1, 2] {
        b.mr.filled(0, 3000, seed);
        a.run(SendOp::Read(b.mr.remote(0)), &[a.mr.sge(0, 3000)]);
        a.mr.has(0, 3000, seed);
        restart_at(&mut a, &b, RC.psn);
    }
}

fn a_duplicate_atomic_gets_its_first_answer(rig: &Rig) {
    need_atomics(rig);
    let (mut a, b) = rig.pair(RC);
    b.mr.write(0, &7u64.to_ne_bytes());
    for at in [0, 8] {
        a.run(SendOp::FetchAdd(b.mr.remote(0), 1), &[a.mr.sge(at, 8)]);
        assert_eq!((a.mr.word(at), b.mr.word(0)), (7, 8));
        restart_at(&mut a, &b, RC.psn);
    }
}

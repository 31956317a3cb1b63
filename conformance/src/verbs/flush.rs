//! Cases for what happens to posted work when a QP fails, is reset or is destroyed.

use WcStatus as S;

use crate::support::*;

cases![
    receives_flush_in_order,
    sends_flush_in_order,
    unsignalled_sends_flush_too,
    a_failure_lies_between_successes_and_flushes,
    a_send_failure_flushes_receives,
    a_send_posted_in_error_flushes,
    a_receive_posted_in_error_flushes,
    earlier_completions_survive_the_error,
    reset_discards_work_without_completions,
    a_failed_qp_recovers_through_reset,
    a_destroyed_qp_leaves_its_buffers_alone,
    a_destroyed_qp_leaves_a_shared_cq_in_order,
];

const FLUSHED: &[WcStatus] = &[S::WR_FLUSH_ERR];

fn receives_flush_in_order(rig: &Rig) {
    for setup in transports(rig) {
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            let (a, b) = rig.ends(setup);
            a.bring_to(state, &b);
            (0..8).for_each(|id| a.recv(id));
            a.move_to(QpState::Error);
            (0..8).for_each(|id| _ = a.recv_ends(id, FLUSHED));
        }
    }
}

/// The peer has no receive, so the sends stay in their queue until it is flushed.
fn flush_sends(rig: &Rig, flags: SendFlags) {
    let (a, _b) = rig.pair(RC);
    (0..8).for_each(|id| a.post_with(id, SendOp::Send, &[], flags));
    a.move_to(QpState::Error);
    (0..8).for_each(|id| _ = a.send_ends(id, FLUSHED));
    a.sends_nothing();
}

fn sends_flush_in_order(rig: &Rig) {
    flush_sends(rig, SendFlags::SIGNALED);
}

fn unsignalled_sends_flush_too(rig: &Rig) {
    flush_sends(rig, SendFlags::empty());
}

fn a_failure_lies_between_successes_and_flushes(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let data = [a.mr.filled(0, 8, 1)];
    let write = |(id, at)| a.wr(id, SendOp::Write(b.mr.remote(at)), &data);
    a.post_all(&[(0, 0), (1, 8), (2, b.mr.len), (3, 16), (4, 24)].map(write));
    let wanted = [S::SUCCESS, S::SUCCESS, S::REM_ACCESS_ERR, S::WR_FLUSH_ERR, S::WR_FLUSH_ERR];
    (0..).zip(wanted).for_each(|(id, status)| _ = a.send_ends(id, &[status]));
    b.mr.has(8, 8, 1);
    b.mr.untouched(16, 16);
}

fn a_send_failure_flushes_receives(rig: &Rig) {
    let (a, _b) = rig.pair(RC);
    (0..3).for_each(|id| a.recv(id));
    fail_a_send(&a);
    (0..3).for_each(|id| _ = a.recv_ends(id, FLUSHED));
}

fn a_send_posted_in_error_flushes(rig: &Rig) {
    for setup in transports(rig) {
        let (a, b) = rig.pair(setup);
        b.recv(1);
        a.move_to(QpState::Error);
        a.run_fails(SendOp::Send, &[], FLUSHED);
        b.receives_nothing();
    }
}

fn a_receive_posted_in_error_flushes(rig: &Rig) {
    let (a, _b) = rig.pair(RC);
    a.recv(1);
    a.move_to(QpState::Error);
    a.recv_ends(1, FLUSHED);
    a.receives_nothing();
    a.recv(2);
    a.recv_ends(2, FLUSHED);
}

fn earlier_completions_survive_the_error(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    (1..=2).for_each(|id| b.recv(id));
    a.send(1, 8);
    a.sent(1);
    b.move_to(QpState::Error);
    b.got(1, 8, 1);
    b.recv_ends(2, FLUSHED);
}

fn reset_discards_work_without_completions(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    a.recv(1);
    a.post(1, SendOp::Send, &[]);
    a.move_to(QpState::Reset);
    a.sends_nothing();
    a.receives_nothing();
    let (a, c) = connect(a, End::new(&b.dev, Setup { psn: 0x40_0000, ..RC }));
    c.deliver(&a, 8, 2);
    a.deliver(&c, 8, 3);
}

fn a_failed_qp_recovers_through_reset(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    a.run_fails(SendOp::Write(b.mr.remote(b.mr.len)), &[a.mr.sge(0, 8)], &[S::REM_ACCESS_ERR]);
    a.leaves_rts_for(QpState::Error);
    refused(a.try_modify(QpAttr::to(QpState::Rts)), &[EINVAL]);
    a.move_to(QpState::Reset);
    b.move_to(QpState::Reset);
    let (a, b) = connect(a, b);
    a.deliver(&b, 3000, 1);
}

fn a_destroyed_qp_leaves_its_buffers_alone(rig: &Rig) {
    let len = 1 << 19;
    let (a, b) = rig.pair(Setup { len, ..RC });
    b.mr.filled(0, len, 1);
    a.post(1, SendOp::Read(b.mr.remote(0)), &[a.mr.sge(0, len)]);
    a.destroy();
    a.mr.filled(0, len, 2);
    rig.a.sleep(QUIET_PERIOD);
    a.mr.has(0, len, 2);
}

fn a_destroyed_qp_leaves_a_shared_cq_in_order(rig: &Rig) {
    let dev = Device::open(&rig.b);
    let cq = dev.cq(16);
    let pairs = [(); 2].map(|()| rig.pair_into(&dev, RC, |desc| desc.recv_cq(cq)));
    for id in 0..6 {
        let (a, b) = &pairs[id % 2];
        b.recv(id as u64);
        a.run(SendOp::Send, &[]);
    }
    pairs[0].1.destroy();
    let kept = std::iter::repeat_with(|| dev.next(cq).wr_id).filter(|id| id % 2 == 1);
    assert_eq!(Vec::from_iter(kept.take(3)), [1, 3, 5]);
}

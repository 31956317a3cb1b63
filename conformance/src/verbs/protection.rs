//! Cases for keys, bounds, rights and PDs. Each fault is tried with each operation that it can
//! affect.

use WcStatus as S;

use crate::support::*;

cases![
    a_wrong_rkey_is_refused,
    an_rkey_with_a_wrong_low_byte_is_refused,
    a_deregistered_rkey_is_refused,
    an_rkey_of_another_pd_is_refused,
    a_remote_range_before_the_region_is_refused,
    a_remote_range_past_the_region_is_refused,
    a_remote_range_that_wraps_is_refused,
    a_long_write_past_the_region_writes_nothing,
    the_region_must_grant_the_remote_right,
    the_qp_must_grant_the_remote_right,
    an_lkey_is_not_an_rkey,
    a_remote_fault_fails_both_qps,
    an_access_fault_raises_an_event_at_the_responder,
    a_right_that_the_qp_lacks_raises_an_event_at_the_responder,
    a_wrong_lkey_is_refused,
    a_deregistered_lkey_is_refused,
    an_lkey_of_another_pd_is_refused,
    a_local_range_past_the_region_is_refused,
    a_local_range_before_the_region_is_refused,
    a_wrong_lkey_in_a_later_sge_is_refused,
    a_read_needs_a_sound_buffer,
    a_read_needs_local_write,
    an_atomic_needs_local_write,
    a_local_fault_spares_the_peer,
    a_receive_with_a_wrong_lkey_fails_both_ends,
    a_receive_needs_local_write,
    a_receive_past_its_region_fails_both_ends,
    a_receive_of_another_pd_fails_both_ends,
    a_receive_whose_region_is_gone_fails_both_ends,
    a_send_whose_region_is_gone_fails,
];

/// A one-sided operation, and the right that it needs.
type Remote = (fn(RemoteAddr) -> SendOp, Access);

fn remote_ops(rig: &Rig) -> Vec<Remote> {
    let swap = |remote| SendOp::CompareSwap { remote, compare: 0, swap: 1 };
    let all: [Remote; 4] = [
        (SendOp::Write, Access::REMOTE_WRITE),
        (SendOp::Read, Access::REMOTE_READ),
        (|remote| SendOp::FetchAdd(remote, 1), Access::REMOTE_ATOMIC),
        (swap, Access::REMOTE_ATOMIC),
    ];
    let atomics = rig.b.attr.atomic_cap != softverbs_api::AtomicCap::NONE;
    all[..if atomics { 4 } else { 2 }].to_vec()
}

/// Requires that every one-sided operation fails at the address that `target` returns, and that no
/// byte is transferred in either direction.
#[track_caller]
fn remote_fault(rig: &Rig, target: impl Fn(&End, Access) -> (Region, RemoteAddr)) {
    for (op, right) in remote_ops(rig) {
        let (a, b) = rig.pair(RC);
        let (region, at) = target(&b, right);
        a.run_fails(op(at), &[a.mr.filled(0, 8, 1)], &[S::REM_ACCESS_ERR]);
        a.mr.has(0, 8, 1);
        region.untouched(0, region.len);
    }
}

fn at_start(region: Region) -> (Region, RemoteAddr) {
    let at = region.remote(0);
    (region, at)
}

fn a_wrong_rkey_is_refused(rig: &Rig) {
    remote_fault(rig, |b, _| {
        (b.mr.clone(), RemoteAddr::new(b.mr.info.iova, wrong_key(b.mr.info.rkey)))
    });
}

fn an_rkey_with_a_wrong_low_byte_is_refused(rig: &Rig) {
    remote_fault(rig, |b, _| {
        (b.mr.clone(), RemoteAddr::new(b.mr.info.iova, b.mr.info.rkey ^ 0x55))
    });
}

fn a_deregistered_rkey_is_refused(rig: &Rig) {
    remote_fault(rig, |b, _| {
        b.dev.dereg_mr(b.mr.info.handle).unwrap();
        at_start(b.mr.clone())
    });
}

fn an_rkey_of_another_pd_is_refused(rig: &Rig) {
    remote_fault(rig, |b, _| at_start(b.dev.foreign_region(PAGE)));
}

/// Registers bytes 64 to 124 of the end's buffer, so that a case can check the bytes around the
/// region.
fn inner(end: &End) -> Region {
    end.dev.try_register(end.dev.pd, &end.mr.part(64, 60), RC.access, Iova::Pointer).unwrap()
}

fn a_remote_range_before_the_region_is_refused(rig: &Rig) {
    remote_fault(rig, |b, _| (b.mr.clone(), inner(b).remote(0).offset(8u64.wrapping_neg())));
}

fn a_remote_range_past_the_region_is_refused(rig: &Rig) {
    remote_fault(rig, |b, _| (b.mr.clone(), inner(b).remote(56)));
}

fn a_remote_range_that_wraps_is_refused(rig: &Rig) {
    remote_fault(rig, |b, _| (b.mr.clone(), RemoteAddr::new(u64::MAX - 7, b.mr.info.rkey)));
}

fn a_long_write_past_the_region_writes_nothing(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let write = SendOp::Write(b.mr.remote(b.mr.len - 4999));
    a.run_fails(write, &[a.mr.filled(0, 5000, 1)], &[S::REM_ACCESS_ERR]);
    b.mr.untouched(0, b.mr.len);
}

fn the_region_must_grant_the_remote_right(rig: &Rig) {
    remote_fault(rig, |b, right| at_start(b.dev.region(PAGE, RC.access - right)));
}

/// The specification treats this as an invalid request, and mlx5 as an access error.
fn the_qp_must_grant_the_remote_right(rig: &Rig) {
    for (op, right) in remote_ops(rig) {
        let (a, b) = rig.pair(Setup { access: RC.access - right, ..RC });
        let statuses = [S::REM_INV_REQ_ERR, S::REM_ACCESS_ERR];
        a.run_fails(op(b.mr.remote(0)), &[a.mr.filled(0, 8, 1)], &statuses);
        b.mr.untouched(0, 8);
    }
}

/// An lkey works as an rkey only on a device whose two keys are equal.
fn an_lkey_is_not_an_rkey(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let MrInfo { lkey, rkey, iova, .. } = b.mr.info;
    a.post(1, SendOp::Write(RemoteAddr::new(iova, lkey)), &[a.mr.sge(0, 8)]);
    a.send_ends(1, &[if lkey == rkey { S::SUCCESS } else { S::REM_ACCESS_ERR }]);
}

fn after_access_fault(rig: &Rig) -> (End, End) {
    let (a, b) = rig.pair(RC);
    b.recv(1);
    a.run_fails(SendOp::Write(b.mr.remote(b.mr.len)), &[a.mr.sge(0, 8)], &[S::REM_ACCESS_ERR]);
    (a, b)
}

fn a_remote_fault_fails_both_qps(rig: &Rig) {
    let (a, b) = after_access_fault(rig);
    a.leaves_rts_for(QpState::Error);
    b.leaves_rts_for(QpState::Error);
    b.recv_ends(1, &[S::WR_FLUSH_ERR]);
}

fn an_access_fault_raises_an_event_at_the_responder(rig: &Rig) {
    let (_a, b) = after_access_fault(rig);
    b.dev.raises(AsyncEventKind::QP_ACCESS_ERR, b.element());
}

fn a_right_that_the_qp_lacks_raises_an_event_at_the_responder(rig: &Rig) {
    let (a, b) = rig.pair(Setup { access: Access::empty(), ..RC });
    a.post(1, SendOp::Write(b.mr.remote(0)), &[a.mr.sge(0, 8)]);
    let kind = match a.send_ends(1, &[S::REM_INV_REQ_ERR, S::REM_ACCESS_ERR]).status {
        S::REM_INV_REQ_ERR => AsyncEventKind::QP_REQ_ERR,
        _ => AsyncEventKind::QP_ACCESS_ERR,
    };
    b.dev.raises(kind, b.element());
}

/// Requires that a send and a write fail with the buffer that `source` returns, and that the peer
/// receives nothing.
#[track_caller]
fn local_fault(rig: &Rig, source: impl Fn(&End) -> Vec<Sge>) {
    for write in [false, true] {
        let (a, b) = rig.pair(RC);
        b.recv(1);
        let op = if write { SendOp::Write(b.mr.remote(0)) } else { SendOp::Send };
        a.run_fails(op, &source(&a), &[S::LOC_PROT_ERR]);
        a.leaves_rts_for(QpState::Error);
        assert!(b.dev.poll(b.recv_cq).is_none_or(|wc| wc.status != S::SUCCESS));
    }
}

fn with_wrong_key(end: &End) -> Sge {
    Sge { lkey: wrong_key(end.mr.info.lkey), ..end.mr.sge(0, 8) }
}

fn a_wrong_lkey_is_refused(rig: &Rig) {
    local_fault(rig, |a| vec![with_wrong_key(a)]);
}

fn a_deregistered_lkey_is_refused(rig: &Rig) {
    local_fault(rig, |a| {
        a.dev.dereg_mr(a.mr.info.handle).unwrap();
        vec![a.mr.sge(0, 8)]
    });
}

fn an_lkey_of_another_pd_is_refused(rig: &Rig) {
    local_fault(rig, |a| vec![a.dev.foreign_region(PAGE).sge(0, 8)]);
}

fn a_local_range_past_the_region_is_refused(rig: &Rig) {
    local_fault(rig, |a| vec![inner(a).sge(53, 8)]);
}

fn a_local_range_before_the_region_is_refused(rig: &Rig) {
    local_fault(rig, |a| vec![Sge { lkey: inner(a).info.lkey, ..a.mr.sge(63, 8) }]);
}

fn a_wrong_lkey_in_a_later_sge_is_refused(rig: &Rig) {
    local_fault(rig, |a| vec![a.mr.sge(0, 3000), with_wrong_key(a)]);
}

fn a_read_needs_a_sound_buffer(rig: &Rig) {
    for sink in [with_wrong_key, |a: &End| inner(a).sge(53, 8)] {
        let (a, b) = rig.pair(RC);
        b.mr.filled(0, 8, 1);
        a.run_fails(SendOp::Read(b.mr.remote(0)), &[sink(&a)], &[S::LOC_PROT_ERR]);
        a.mr.untouched(124, 8);
    }
}

fn needs_local_write(rig: &Rig, op: fn(RemoteAddr) -> SendOp) {
    let (a, b) = rig.pair(RC);
    let sink = a.dev.region(PAGE, Access::empty());
    b.mr.filled(0, 8, 1);
    a.run_fails(op(b.mr.remote(0)), &[sink.sge(0, 8)], &[S::LOC_PROT_ERR]);
    sink.untouched(0, 8);
}

fn a_read_needs_local_write(rig: &Rig) {
    needs_local_write(rig, SendOp::Read);
}

fn an_atomic_needs_local_write(rig: &Rig) {
    need_atomics(rig);
    needs_local_write(rig, |remote| SendOp::FetchAdd(remote, 0));
}

fn a_local_fault_spares_the_peer(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    b.recv(1);
    fail_a_send(&a);
    b.receives_nothing();
    assert_eq!(b.state(), QpState::Rts);
}

/// Requires that a send into the receive that `post` makes fails at both ends, and that the memory
/// which `post` returns is not written.
#[track_caller]
fn receive_fault(rig: &Rig, post: impl Fn(&End) -> Memory) {
    let (a, b) = rig.pair(RC);
    let guarded = post(&b);
    a.send(1, LONGER_THAN_A_CQE);
    b.recv_ends(1, &[S::LOC_PROT_ERR]);
    a.send_ends(1, &[S::REM_OP_ERR]);
    b.leaves_rts_for(QpState::Error);
    guarded.untouched(0, guarded.len);
}

fn receive_in(b: &End, region: Region) -> Memory {
    b.recv_into(1, &[region.sge(0, LONGER_THAN_A_CQE)]);
    region.memory
}

fn a_receive_with_a_wrong_lkey_fails_both_ends(rig: &Rig) {
    receive_fault(rig, |b| {
        b.recv_into(1, &[Sge { length: LONGER_THAN_A_CQE as u32, ..with_wrong_key(b) }]);
        b.mr.part(0, LONGER_THAN_A_CQE)
    });
}

fn a_receive_needs_local_write(rig: &Rig) {
    receive_fault(rig, |b| receive_in(b, b.dev.region(PAGE, Access::REMOTE_READ)));
}

fn a_receive_past_its_region_fails_both_ends(rig: &Rig) {
    receive_fault(rig, |b| {
        b.recv_into(1, &[inner(b).sge(64, LONGER_THAN_A_CQE)]);
        b.mr.part(128, LONGER_THAN_A_CQE)
    });
}

fn a_receive_of_another_pd_fails_both_ends(rig: &Rig) {
    receive_fault(rig, |b| receive_in(b, b.dev.foreign_region(PAGE)));
}

fn a_receive_whose_region_is_gone_fails_both_ends(rig: &Rig) {
    receive_fault(rig, |b| {
        let memory = receive_in(b, b.mr.clone());
        b.dev.dereg_mr(b.mr.info.handle).unwrap();
        memory
    });
}

/// The peer has no receive, so the send is tried again after its region has gone.
fn a_send_whose_region_is_gone_fails(rig: &Rig) {
    let (a, _b) = rig.pair(RC);
    a.send(1, 1000);
    a.dev.dereg_mr(a.mr.info.handle).unwrap();
    a.send_ends(1, &[S::LOC_PROT_ERR]);
}

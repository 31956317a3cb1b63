//! Cases for the values that a modify accepts, and for what a query then reports.

use QpState::{Init, Reset, Rtr, Rts};

use crate::support::*;

cases![
    rc_reports_what_was_set,
    uc_reports_what_was_set,
    ud_reports_what_was_set,
    roce_needs_a_grh,
    a_port_out_of_range_is_refused,
    a_pkey_index_out_of_range_is_refused,
    a_gid_index_without_a_gid_is_refused,
    a_responder_depth_over_the_limit_is_refused,
    an_initiator_depth_over_the_limit_is_refused,
    a_timeout_over_31_is_refused,
    a_refused_modify_applies_nothing,
    psns_are_cut_to_24_bits,
    attributes_change_without_a_state,
    rights_are_granted_in_rts,
    reset_lets_a_qp_connect_anew,
];

fn rc_reports_what_was_set(rig: &Rig) {
    reports_what_was_set(rig, RC);
}

fn uc_reports_what_was_set(rig: &Rig) {
    reports_what_was_set(rig, Setup { access: Access::REMOTE_WRITE, ..UC });
}

fn ud_reports_what_was_set(rig: &Rig) {
    reports_what_was_set(rig, UD);
}

/// Requires that the step into `state` is refused after `spoil` has changed it, and that the
/// correct step then succeeds.
#[track_caller]
fn step_is_refused(rig: &Rig, state: QpState, errnos: &[i32], spoil: impl Fn(QpAttr) -> QpAttr) {
    let (a, b) = rig.ends(RC);
    let before = QpState::ALL[state as usize - 1];
    a.bring_to(before, &b);
    refused(a.try_modify(spoil(a.step(state, &b))), errnos);
    assert_eq!(a.state(), before);
    a.modify(a.step(state, &b));
}

fn roce_needs_a_grh(rig: &Rig) {
    need(rig.a.is_roce(), "an Ethernet port");
    step_is_refused(rig, Rtr, &[EINVAL], |attr| attr.av(AhAttr::new(rig.a.port).dlid(1)));
}

fn a_port_out_of_range_is_refused(rig: &Rig) {
    step_is_refused(rig, Init, &[EINVAL], |attr| attr.port(0));
    step_is_refused(rig, Init, &[EINVAL], |attr| attr.port(rig.a.attr.phys_port_cnt + 1));
}

fn a_pkey_index_out_of_range_is_refused(rig: &Rig) {
    step_is_refused(rig, Init, &[EINVAL], |attr| attr.pkey_index(rig.a.attr.max_pkeys));
}

fn a_gid_index_without_a_gid_is_refused(rig: &Rig) {
    need(rig.a.is_roce(), "an Ethernet port");
    let mut path = rig.a.path_to(&rig.b);
    path.grh.as_mut().unwrap().sgid_index = 250;
    step_is_refused(rig, Rtr, &[EINVAL, libc::ENODATA], |attr| attr.av(path));
}

fn over(limit: u32) -> u8 {
    need(limit < 255, "a read depth that can be exceeded");
    limit as u8 + 1
}

fn a_responder_depth_over_the_limit_is_refused(rig: &Rig) {
    let depth = over(rig.a.attr.max_qp_rd_atom);
    step_is_refused(rig, Rtr, &[EINVAL], |attr| attr.max_dest_rd_atomic(depth));
}

fn an_initiator_depth_over_the_limit_is_refused(rig: &Rig) {
    let depth = over(rig.a.attr.max_qp_init_rd_atom);
    step_is_refused(rig, Rts, &[EINVAL], |attr| attr.max_rd_atomic(depth));
}

/// A device may instead keep the low five bits of the timeout, as mlx5 does.
fn a_timeout_over_31_is_refused(rig: &Rig) {
    let (a, b) = rig.ends(RC);
    a.bring_to(Rtr, &b);
    match a.try_modify(a.step(Rts, &b).timeout(32 + 14)) {
        Ok(()) => assert_eq!(a.query().timeout, Some(14)),
        refusal => refused(refusal, &[EINVAL]),
    }
}

fn a_refused_modify_applies_nothing(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let change = QpAttr::to(Rts).min_rnr_timer(3).access(Access::empty());
    refused(b.try_modify(change.qkey(1)), &[EINVAL]);
    assert_eq!(b.query().min_rnr_timer, Some(RC.rnr_timer));
    a.run(SendOp::Write(b.mr.remote(0)), &[a.mr.sge(0, 8)]);
}

fn psns_are_cut_to_24_bits(rig: &Rig) {
    let (a, b) = rig.pair(Setup { psn: 0xab12_3456, ..RC });
    assert_eq!((a.query().sq_psn, a.query().rq_psn), (Some(0x12_3456), Some(0x12_3456)));
    a.deliver(&b, 8, 1);
}

fn attributes_change_without_a_state(rig: &Rig) {
    let (a, _b) = rig.pair(RC);
    a.modify(QpAttr::default().min_rnr_timer(5));
    assert_eq!((a.state(), a.query().min_rnr_timer), (Rts, Some(5)));
}

fn rights_are_granted_in_rts(rig: &Rig) {
    let (a, b) = rig.pair(Setup { access: Access::empty(), ..RC });
    b.modify(QpAttr::to(Rts).access(Access::REMOTE_WRITE));
    a.run(SendOp::Write(b.mr.remote(0)), &[a.mr.filled(0, 8, 1)]);
    b.mr.has(0, 8, 1);
}

fn reset_lets_a_qp_connect_anew(rig: &Rig) {
    let (mut a, b) = rig.pair(RC);
    a.deliver(&b, 3000, 1);
    a.move_to(Reset);
    a.setup.psn = 0x77_0000;
    let (a, c) = connect(a, End::new(&b.dev, Setup { psn: 5, ..RC }));
    a.deliver(&c, 3000, 2);
    c.deliver(&a, 3000, 3);
}

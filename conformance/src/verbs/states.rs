//! Cases for what a QP does in the states before RTS, and in SQD and SQE.

use QpState::{Init, Reset, Rtr, Rts, Sqd, Sqe};

use crate::support::*;

cases![
    nothing_is_sent_before_rts,
    nothing_is_received_in_reset,
    a_receive_posted_in_init_is_kept,
    rtr_receives_and_serves_reads,
    the_first_packet_in_rtr_raises_comm_est,
    a_packet_in_rts_raises_no_comm_est,
    sqd_holds_new_sends_until_rts,
    sqd_still_receives,
    attributes_changed_in_sqd_apply_in_rts,
    an_idle_queue_reports_that_it_has_drained,
    drained_is_reported_only_on_request,
    sqd_finishes_a_started_send_first,
    uc_survives_a_send_failure_in_sqe,
    ud_survives_a_send_failure_in_sqe,
];

/// Requires that a post in too early a state was refused, or on a real device perhaps ignored.
///
/// The specification asks for a refusal. mlx5 gives `ENOMEM` for a send, because it allows no
/// entries before RTS (`qp_state_max_gs`), and a library that does not check the state takes the
/// post.
#[track_caller]
fn refused_or_ignored(host: &Host, result: Result<(), BadWr>) {
    if result.is_err() || !host.is_hardware() {
        refused_at(result, 0, &host.accepted(&[EINVAL], &[ENOMEM]));
    }
}

fn nothing_is_sent_before_rts(rig: &Rig) {
    for state in [Reset, Init, Rtr] {
        let (a, b) = rig.ends(RC);
        a.bring_to(state, &b);
        b.bring_to(Rts, &a);
        b.recv(1);
        refused_or_ignored(&rig.a, a.try_post(&[a.wr(1, SendOp::Send, &[])]));
        b.receives_nothing();
        assert_eq!(a.dev.poll(a.send_cq), None);
    }
}

fn nothing_is_received_in_reset(rig: &Rig) {
    let (a, b) = rig.ends(FEW_RETRIES);
    a.bring_to(Rts, &b);
    refused_or_ignored(&rig.b, b.dev.try_recv(b.qp.handle, &[RecvWr::new(1, &[])]));
    a.run_fails(SendOp::Send, &[], &[WcStatus::RETRY_EXC_ERR]);
    assert_eq!(b.dev.poll(b.recv_cq), None);
}

fn a_receive_posted_in_init_is_kept(rig: &Rig) {
    let (a, b) = rig.ends(RC);
    b.bring_to(Init, &a);
    b.recv(1);
    for state in [Rtr, Rts] {
        b.modify(b.step(state, &a));
    }
    a.bring_to(Rts, &b);
    a.send(1, 8);
    b.got(1, 8, 1);
}

fn responder_in_rtr(rig: &Rig) -> (End, End) {
    let (a, b) = rig.ends(RC);
    a.bring_to(Rts, &b);
    b.bring_to(Rtr, &a);
    (a, b)
}

fn rtr_receives_and_serves_reads(rig: &Rig) {
    let (a, b) = responder_in_rtr(rig);
    a.deliver(&b, 100, 1);
    a.run(SendOp::Read(b.mr.remote(0)), &[a.mr.sge(PAGE, 100)]);
    a.mr.has(PAGE, 100, 1);
    assert_eq!(b.state(), Rtr);
}

fn the_first_packet_in_rtr_raises_comm_est(rig: &Rig) {
    let (a, b) = responder_in_rtr(rig);
    a.deliver(&b, 8, 1);
    b.dev.raises(AsyncEventKind::COMM_EST, b.element());
    a.deliver(&b, 8, 2);
    b.dev.never_raises(AsyncEventKind::COMM_EST, b.element());
}

fn a_packet_in_rts_raises_no_comm_est(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    a.deliver(&b, 8, 1);
    b.dev.never_raises(AsyncEventKind::COMM_EST, b.element());
}

fn start_draining(end: &End, notify: bool) {
    end.modify(QpAttr::to(Sqd).sqd_async_notify(notify));
    assert_eq!(end.state(), Sqd);
}

fn sqd_holds_new_sends_until_rts(rig: &Rig) {
    need_sqd(rig);
    let (a, b) = rig.pair(RC);
    a.drain();
    b.recv(1);
    a.send(1, 8);
    b.receives_nothing();
    a.move_to(Rts);
    a.sent(1);
    b.got(1, 8, 1);
}

fn sqd_still_receives(rig: &Rig) {
    need_sqd(rig);
    let (a, b) = rig.pair(RC);
    b.drain();
    a.deliver(&b, 3000, 1);
}

/// The modify does not name the state. If it named SQD, Soft-RoCE in Linux 6.12 would start another
/// drain, and refuse RTS until that had ended (`rxe_qp_sqd`).
fn attributes_changed_in_sqd_apply_in_rts(rig: &Rig) {
    need_sqd(rig);
    let (a, _b) = rig.pair(RC);
    a.drain();
    a.modify(QpAttr::default().rnr_retry(0));
    a.move_to(Rts);
    a.run_fails(SendOp::Send, &[], &[WcStatus::RNR_RETRY_EXC_ERR]);
}

fn an_idle_queue_reports_that_it_has_drained(rig: &Rig) {
    need_sqd(rig);
    let (a, b) = rig.pair(RC);
    a.deliver(&b, 8, 1);
    start_draining(&a, true);
    assert!(a.dev.ready(&*a.dev.async_waitable().unwrap(), WAIT_LIMIT), "no event came");
    a.dev.raises(AsyncEventKind::SQ_DRAINED, a.element());
}

fn drained_is_reported_only_on_request(rig: &Rig) {
    need_sqd(rig);
    let (a, _b) = rig.pair(RC);
    start_draining(&a, false);
    a.dev.never_raises(AsyncEventKind::SQ_DRAINED, a.element());
}

/// The write's data shows that it has started. It cannot finish until the peer posts a receive.
fn sqd_finishes_a_started_send_first(rig: &Rig) {
    need_sqd(rig);
    let (a, b) = rig.pair(RC);
    a.post(1, SendOp::WriteWithImm(b.mr.remote(0), 1), &[a.mr.filled(0, 3000, 1)]);
    rig.b.until("the first packet", || (b.mr.read(0, 1) != [0]).then_some(()));
    start_draining(&a, true);
    a.dev.never_raises(AsyncEventKind::SQ_DRAINED, a.element());
    b.recv_into(1, &[]);
    a.sent(1);
    a.dev.raises(AsyncEventKind::SQ_DRAINED, a.element());
}

/// Requires that in SQE sends are flushed while receives still complete, and that a move to RTS
/// lets the QP send again.
fn survives_in_sqe(rig: &Rig, setup: Setup) {
    let (a, b) = rig.pair(setup);
    a.recv(1);
    fail_a_send(&a);
    a.leaves_rts_for(Sqe);
    a.run_fails(SendOp::Send, &[], &[WcStatus::WR_FLUSH_ERR]);
    b.send(1, 8);
    a.got(1, 8, 1);
    a.move_to(Rts);
    a.deliver(&b, 8, 2);
}

fn uc_survives_a_send_failure_in_sqe(rig: &Rig) {
    survives_in_sqe(rig, UC);
}

fn ud_survives_a_send_failure_in_sqe(rig: &Rig) {
    survives_in_sqe(rig, UD);
}

//! Cases for the unreliable connected transport.

use crate::support::*;

cases![
    a_hundred_messages_go_each_way,
    every_length_arrives_at_every_mtu,
    a_send_carries_an_immediate,
    a_write_lands,
    a_write_carries_an_immediate,
    psns_wrap,
    it_has_no_reads,
    it_has_no_atomics,
    a_send_succeeds_with_no_peer,
    a_send_with_no_receive_is_lost,
    a_write_with_a_wrong_rkey_is_dropped,
    a_message_is_taken_at_any_psn,
    a_short_receive_fails_only_the_receiver,
];

fn a_hundred_messages_go_each_way(rig: &Rig) {
    let (a, b) = rig.pair(UC);
    a.exchange_messages(&b);
}

fn every_length_arrives_at_every_mtu(rig: &Rig) {
    at_every_mtu(rig, UC, |a, b, len, seed| _ = a.deliver(b, len, seed));
}

fn a_send_carries_an_immediate(rig: &Rig) {
    let (a, b) = rig.pair(UC);
    for len in [0, 100, 3000] {
        sends_an_immediate(&a, &b, len);
    }
}

fn a_write_lands(rig: &Rig) {
    let (a, b) = rig.pair(UC);
    a.run(SendOp::Write(b.mr.remote(PAGE)), &scattered(&a.mr, 5000, Some(1)));
    a.deliver(&b, 8, 2);
    b.mr.has(PAGE, 5000, 1);
}

fn a_write_carries_an_immediate(rig: &Rig) {
    let (a, b) = rig.pair(UC);
    for len in [0, 100, 3000] {
        writes_an_immediate(&a, &b, len);
    }
}

fn psns_wrap(rig: &Rig) {
    let (a, b) = rig.pair(Setup { psn: 0xff_fffe, ..UC });
    a.deliver(&b, 5000, 1);
    a.deliver(&b, 5000, 2);
}

fn it_has_no_reads(rig: &Rig) {
    let (a, b) = rig.pair(UC);
    refuses_operation(&a, SendOp::Read(b.mr.remote(0)));
}

fn it_has_no_atomics(rig: &Rig) {
    let (a, b) = rig.pair(UC);
    refuses_operation(&a, SendOp::FetchAdd(b.mr.remote(0), 1));
}

fn a_send_succeeds_with_no_peer(rig: &Rig) {
    let (a, b) = rig.pair(UC);
    b.destroy();
    a.run(SendOp::Send, &[a.mr.sge(0, 3000)]);
    assert_eq!(a.state(), QpState::Rts);
}

/// A write follows the send. Its arrival shows that the send has arrived and been dropped.
fn a_send_with_no_receive_is_lost(rig: &Rig) {
    let (a, b) = rig.pair(UC);
    a.run(SendOp::Send, &[a.mr.sge(0, 3000)]);
    a.run(SendOp::Write(b.mr.remote(0)), &[a.mr.filled(0, 1, 1)]);
    rig.b.until("the write", || (b.mr.read(0, 1) != [0]).then_some(()));
    a.deliver(&b, 100, 2);
}

fn a_write_with_a_wrong_rkey_is_dropped(rig: &Rig) {
    let (a, b) = rig.pair(UC);
    let at = RemoteAddr::new(b.mr.remote(PAGE).addr, wrong_key(b.mr.info.rkey));
    a.run(SendOp::Write(at), &[a.mr.filled(0, 3000, 1)]);
    a.deliver(&b, 8, 2);
    b.mr.untouched(PAGE, 3000);
}

fn a_message_is_taken_at_any_psn(rig: &Rig) {
    let (mut a, b) = rig.ends(UC);
    a.bring_to(QpState::Rts, &b);
    a.setup.psn -= 100;
    b.bring_to(QpState::Rts, &a);
    a.deliver(&b, 3000, 1);
}

fn a_short_receive_fails_only_the_receiver(rig: &Rig) {
    let (a, b) = rig.pair(UC);
    b.recv_into(1, &[b.mr.sge(0, LONGER_THAN_A_CQE - 1)]);
    a.run(SendOp::Send, &[a.mr.filled(0, LONGER_THAN_A_CQE, 1)]);
    b.recv_ends(1, &[WcStatus::LOC_LEN_ERR]);
    b.mr.untouched(LONGER_THAN_A_CQE - 1, 1);
    assert_eq!(a.state(), QpState::Rts);
}

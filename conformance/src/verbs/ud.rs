//! Cases for the unreliable datagram transport.

use std::net::IpAddr;

use crate::support::*;

cases![
    a_hundred_messages_go_each_way,
    every_length_up_to_the_mtu_arrives,
    a_completion_names_the_sender,
    the_grh_holds_both_addresses,
    the_grh_holds_the_traffic_class,
    the_grh_may_have_a_buffer_of_its_own,
    a_send_carries_an_immediate,
    one_qp_hears_many,
    a_receive_without_room_for_the_grh_fails,
    a_message_over_the_mtu_is_not_sent,
    a_wrong_qkey_is_dropped,
    a_qkey_with_the_top_bit_means_the_senders_own,
    a_new_qkey_applies_at_once,
    a_send_to_no_qp_succeeds,
    a_send_with_no_receive_is_lost,
    a_connected_qp_hears_no_datagram,
    it_has_no_writes_or_reads,
    a_send_needs_a_live_address_handle,
];

fn mtu(rig: &Rig) -> usize {
    rig.a.port_attr.active_mtu.bytes() as usize
}

fn a_hundred_messages_go_each_way(rig: &Rig) {
    let (a, b) = rig.pair(UD);
    a.exchange_messages(&b);
}

fn every_length_up_to_the_mtu_arrives(rig: &Rig) {
    let (a, b) = rig.pair(UD);
    for (seed, len) in (1..).zip([0, 1, 2, 3, 4, mtu(rig) - 1, mtu(rig)]) {
        a.deliver(&b, len, seed);
    }
}

fn a_completion_names_the_sender(rig: &Rig) {
    let (a, b) = rig.pair(UD);
    let wc = a.deliver(&b, 8, 1);
    assert_eq!((wc.src_qp, wc.flags), (a.qp.qp_num, WcFlags::GRH));
}

fn the_grh_holds_both_addresses(rig: &Rig) {
    let (a, b) = rig.pair(UD);
    a.deliver(&b, 8, 1);
    let (src, dst) = (rig.a.gid.gid, rig.b.gid.gid);
    if matches!(src.to_ip(), IpAddr::V4(_)) && rig.a.is_roce() {
        b.mr.holds(20, &[0x45]);
        b.mr.holds(32, &[&src.0[12..], &dst.0[12..]].concat());
    } else {
        b.mr.holds(8, &[src.0, dst.0].concat());
    }
}

fn the_grh_holds_the_traffic_class(rig: &Rig) {
    let (mut a, b) = rig.pair(UD);
    let mut path = rig.a.path_to(&rig.b);
    path.grh = path.grh.map(|grh| grh.traffic_class(0x68));
    a.target = a.datagrams_at(&path, b.qp.qp_num, QKEY);
    let wc = a.deliver(&b, 8, 1);
    // The network may change the low two bits, which mark congestion.
    assert_eq!(b.reply_path(&wc).grh.unwrap().traffic_class & !3, 0x68);
}

fn the_grh_may_have_a_buffer_of_its_own(rig: &Rig) {
    let (a, b) = rig.pair(UD);
    b.recv_into(1, &[b.mr.sge(PAGE, GRH_LEN), b.mr.sge(0, 200)]);
    a.run(SendOp::Send, &scattered(&a.mr, 200, Some(1)));
    assert_eq!(b.received(1).byte_len, 240);
    b.mr.has(0, 200, 1);
}

fn a_send_carries_an_immediate(rig: &Rig) {
    let (a, b) = rig.pair(UD);
    for len in [0, 100] {
        sends_an_immediate(&a, &b, len);
    }
}

fn one_qp_hears_many(rig: &Rig) {
    let (a, b) = rig.pair(UD);
    for seed in 1..5 {
        let mut other = End::new(&a.dev, Setup { psn: u32::from(seed) << 20, ..UD });
        other.bring_to(QpState::Rts, &b);
        other.target = a.target;
        assert_eq!(other.deliver(&b, 8, seed).src_qp, other.qp.qp_num);
    }
}

/// A real device may instead drop the datagram and keep the receive, as Soft-RoCE does in Linux
/// 6.12 (`rxe_resp_check_length`). A short datagram follows the long one, to fill a receive that
/// was kept.
fn a_receive_without_room_for_the_grh_fails(rig: &Rig) {
    for room in [100, 139] {
        let (a, b) = rig.pair(UD);
        b.recv_into(1, &[b.mr.sge(0, room)]);
        a.run(SendOp::Send, &[a.mr.filled(0, 100, 1)]);
        a.run(SendOp::Send, &[a.mr.filled(0, 8, 2)]);
        let wc = b.recv_ends(1, &rig.b.accepted(&[WcStatus::LOC_LEN_ERR], &[WcStatus::SUCCESS]));
        if wc.status == WcStatus::SUCCESS {
            assert_eq!((wc.byte_len as usize, b.state()), (GRH_LEN + 8, QpState::Rts));
            b.mr.has(GRH_LEN, 8, 2);
        }
        b.mr.untouched(room, 40);
    }
}

/// By the specification the send succeeds without being sent. mlx5 reports a length error instead.
fn a_message_over_the_mtu_is_not_sent(rig: &Rig) {
    let (a, b) = rig.pair(UD);
    b.recv(1);
    a.send(1, mtu(rig) + 1);
    a.send_ends(1, &[WcStatus::SUCCESS, WcStatus::LOC_LEN_ERR]);
    b.receives_nothing();
}

/// Requires that a send to `target` succeeds, but does not consume the peer's receive.
#[track_caller]
fn is_lost(a: &End, b: &End, target: Target) {
    b.recv(1);
    a.post_all(&[a.wr(1, SendOp::Send, &[]).target(target)]);
    a.sent(1);
    a.send(2, 8);
    a.sent(2);
    b.got(1, 8, 2);
}

fn a_wrong_qkey_is_dropped(rig: &Rig) {
    let (a, b) = rig.pair(UD);
    is_lost(&a, &b, a.datagrams_to(&b, QKEY + 1));
}

fn a_qkey_with_the_top_bit_means_the_senders_own(rig: &Rig) {
    let (mut a, b) = rig.pair(UD);
    a.target = a.datagrams_to(&b, 0x8000_0000);
    b.recv(1);
    a.send(1, 8);
    a.sent(1);
    b.got(1, 8, 1);
}

fn a_new_qkey_applies_at_once(rig: &Rig) {
    let (mut a, b) = rig.pair(UD);
    let old = a.target;
    b.modify(QpAttr::default().qkey(0x123));
    a.target = a.datagrams_to(&b, 0x123);
    is_lost(&a, &b, old);
}

fn a_send_to_no_qp_succeeds(rig: &Rig) {
    let (a, b) = rig.pair(UD);
    let gone = End::new(&b.dev, UD);
    gone.destroy();
    is_lost(&a, &b, a.datagrams_to(&gone, QKEY));
}

/// A datagram to a second QP follows. Its arrival shows that the first has arrived and been
/// dropped.
fn a_send_with_no_receive_is_lost(rig: &Rig) {
    let (mut a, b) = rig.pair(UD);
    let (target, marker) = (a.target, End::new(&b.dev, UD));
    marker.bring_to(QpState::Rts, &a);
    a.run(SendOp::Send, &[]);
    a.target = a.datagrams_to(&marker, QKEY);
    a.deliver(&marker, 8, 1);
    b.receives_nothing();
    a.target = target;
    a.deliver(&b, 8, 2);
}

fn a_connected_qp_hears_no_datagram(rig: &Rig) {
    let (a, b) = rig.pair(UD);
    let (_c, d) = connect(End::new(&a.dev, RC), End::new(&b.dev, RC));
    d.recv(1);
    is_lost(&a, &b, a.datagrams_to(&d, QKEY));
    d.receives_nothing();
}

fn it_has_no_writes_or_reads(rig: &Rig) {
    for op in [SendOp::Write, SendOp::Read] {
        let (a, b) = rig.pair(UD);
        refuses_operation(&a, op(b.mr.remote(0)));
    }
}

fn a_send_needs_a_live_address_handle(rig: &Rig) {
    let (a, _b) = rig.pair(UD);
    let Target::Ud { ah, .. } = a.target else { unreachable!() };
    a.dev.destroy_ah(ah).unwrap();
    for target in [a.target, Target::Connected] {
        refused_at(a.try_post(&[a.wr(1, SendOp::Send, &[]).target(target)]), 0, &[EINVAL]);
    }
}

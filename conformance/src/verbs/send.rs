//! Cases for sends and receives on RC.

use crate::support::*;

cases![
    a_hundred_messages_go_each_way,
    every_length_arrives_at_every_mtu,
    a_megabyte_arrives,
    an_empty_message_arrives,
    an_immediate_arrives,
    an_immediate_arrives_with_many_packets_or_no_data,
    a_plain_send_has_no_immediate,
    a_message_is_gathered_and_scattered,
    the_most_sges_work,
    an_empty_sge_is_passed_over,
    a_short_message_leaves_the_rest_of_the_buffer,
    a_message_that_just_fits_arrives,
    a_receive_that_is_too_short_fails_both_ends,
    a_receive_that_ends_in_a_later_packet_fails_both_ends,
    a_source_needs_no_rights,
    psns_wrap,
    both_ends_send_at_once,
    a_long_stream_stays_in_order,
];

fn a_hundred_messages_go_each_way(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    a.exchange_messages(&b);
}

fn every_length_arrives_at_every_mtu(rig: &Rig) {
    at_every_mtu(rig, RC, |a, b, len, seed| _ = a.deliver(b, len, seed));
}

fn a_megabyte_arrives(rig: &Rig) {
    let (a, b) = rig.pair(Setup { len: 1 << 20, ..RC });
    a.deliver(&b, 1 << 20, 1);
}

fn an_empty_message_arrives(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    b.recv_into(1, &[]);
    a.run(SendOp::Send, &[]);
    b.got(1, 0, 0);
}

fn an_immediate_arrives(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    sends_an_immediate(&a, &b, 100);
}

fn an_immediate_arrives_with_many_packets_or_no_data(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    sends_an_immediate(&a, &b, 5000);
    sends_an_immediate(&a, &b, 0);
}

fn a_plain_send_has_no_immediate(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    sends_an_immediate(&a, &b, 8);
    assert_eq!(a.deliver(&b, 8, 2).flags - WcFlags::GRH, WcFlags::empty());
}

fn a_message_is_gathered_and_scattered(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let into = scattered(&b.mr, 5000, None);
    b.recv_into(1, &into);
    a.run(SendOp::Send, &scattered(&a.mr, 4500, Some(1)));
    assert_eq!(b.received(1).byte_len, 4500);
    assert!(gathered(&b.mr, &into) == [pattern(1, 4500), vec![0; 500]].concat());
}

/// mlx5 fits fewer entries in a send than it reports, so the case uses at most 16.
fn the_most_sges_work(rig: &Rig) {
    let most = rig.a.attr.max_sge.min(16);
    let cap = QpCap::new(2, 2).max_send_sge(most).max_recv_sge(most);
    let (a, b) = rig.pair(Setup { cap, ..RC });
    let pieces = |end: &End| Vec::from_iter((0..most as usize).map(|at| end.mr.sge(at * 99, 99)));
    a.mr.filled(0, 99 * most as usize, 1);
    b.recv_into(1, &pieces(&b));
    a.run(SendOp::Send, &pieces(&a));
    b.got(1, 99 * most as usize, 1);
}

fn an_empty_sge_is_passed_over(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    a.mr.filled(0, 20, 1);
    b.recv_into(1, &[b.mr.sge(0, 5), b.mr.sge(100, 0), b.mr.sge(5, 15)]);
    a.run(SendOp::Send, &[a.mr.sge(0, 10), a.mr.sge(100, 0), a.mr.sge(10, 10)]);
    b.got(1, 20, 1);
}

fn a_short_message_leaves_the_rest_of_the_buffer(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    b.mr.filled(13, 100, 9);
    a.deliver(&b, 13, 1);
    b.mr.has(13, 100, 9);
}

fn a_message_that_just_fits_arrives(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    for len in [1, 1023, 1024, 2049] {
        b.recv_into(1, &[b.mr.sge(0, len)]);
        a.send(1, len);
        a.sent(1);
        b.got(1, len, 1);
    }
}

fn one_byte_short(rig: &Rig, room: usize) {
    let (a, b) = rig.pair(RC);
    b.recv_into(1, &[b.mr.sge(0, room)]);
    a.send(1, room + 1);
    b.recv_ends(1, &[WcStatus::LOC_LEN_ERR]);
    a.send_ends(1, &[WcStatus::REM_INV_REQ_ERR]);
    b.mr.untouched(room, 8);
    a.leaves_rts_for(QpState::Error);
    b.leaves_rts_for(QpState::Error);
}

fn a_receive_that_is_too_short_fails_both_ends(rig: &Rig) {
    one_byte_short(rig, LONGER_THAN_A_CQE - 1);
}

fn a_receive_that_ends_in_a_later_packet_fails_both_ends(rig: &Rig) {
    one_byte_short(rig, 2500);
}

fn a_source_needs_no_rights(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    b.recv(1);
    a.run(SendOp::Send, &[a.dev.region(PAGE, Access::empty()).filled(0, 100, 1)]);
    b.got(1, 100, 1);
}

fn psns_wrap(rig: &Rig) {
    for psn in [0xff_ffff, 0xff_fffd, 0x7f_fffe] {
        let (a, b) = rig.pair(Setup { psn, ..RC });
        a.deliver(&b, 5000, 1);
        a.deliver(&b, 10, 2);
        b.run(SendOp::Read(a.mr.remote(0)), &[b.mr.sge(PAGE, 5000)]);
        b.mr.holds(PAGE, &a.mr.read(0, 5000));
        b.deliver(&a, 10, 3);
    }
}

fn both_ends_send_at_once(rig: &Rig) {
    let half = 64 * 1024;
    let (a, b) = rig.pair(Setup { len: 2 * half, ..RC });
    for end in [&a, &b] {
        end.recv_into(0, &[end.mr.sge(half, half)]);
    }
    a.send(1, half);
    b.send(2, half);
    for (end, own, other) in [(&a, 1, 2), (&b, 2, 1)] {
        end.sent(own);
        end.received(0);
        end.mr.has(half, half, other);
    }
}

fn a_long_stream_stays_in_order(rig: &Rig) {
    let (window, total) = (16, 500);
    let (a, b) = rig.pair(Setup { len: window * PAGE, ..RC });
    let shape = |id: usize| (id % window * PAGE, 1 + id * 97 % 3000, id as u8);
    for id in 0..total + window {
        if let Some(done) = id.checked_sub(window) {
            let (at, len, seed) = shape(done);
            a.sent(done as u64);
            assert_eq!(b.received(done as u64).byte_len as usize, len);
            b.mr.has(at, len, seed);
        }
        if id < total {
            let (at, len, seed) = shape(id);
            b.recv_into(id as u64, &[b.mr.sge(at, PAGE)]);
            a.post(id as u64, SendOp::Send, &[a.mr.filled(at, len, seed)]);
        }
    }
}

//! Cases for what a post accepts and refuses, and for when a queue has room again.

use crate::support::*;

cases![
    a_list_runs_in_order,
    an_empty_list_does_nothing,
    a_list_stops_at_the_first_bad_request,
    a_receive_list_stops_at_the_first_bad_request,
    a_full_send_queue_names_the_request_that_did_not_fit,
    a_full_receive_queue_names_the_request_that_did_not_fit,
    each_queue_refuses_in_the_end_and_loses_nothing,
    unsignalled_requests_fill_the_queue,
    a_send_slot_frees_only_when_polled,
    a_signalled_request_frees_those_before_it,
    only_signalled_requests_complete,
    sig_all_signals_every_request,
    an_unsignalled_failure_completes,
    ids_come_back_whole,
    inline_data_is_copied_during_the_post,
    inline_data_needs_no_key,
    inline_data_is_gathered,
    inline_data_over_the_cap_is_refused,
];

const INLINE: SendFlags = SendFlags::SIGNALED.union(SendFlags::INLINE);

/// The errors for a request that is too large for its queue. mlx5 gives `ENOMEM`, and others
/// `EINVAL`.
const OVERSIZE: &[i32] = &[EINVAL, ENOMEM];

const SHALLOW: Setup = Setup { cap: QpCap::new(4, 4), ..RC };

fn a_list_runs_in_order(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let into = Vec::from_iter((0..8).map(|at| [b.mr.sge(at * 64, 64)]));
    let recvs = Vec::from_iter((0..).zip(&into).map(|(id, sges)| RecvWr::new(id, sges)));
    b.dev.try_recv(b.qp.handle, &recvs).unwrap();
    let from = Vec::from_iter((0..8).map(|at| [a.mr.filled(at * 64, 64, at as u8)]));
    a.post_all(&Vec::from_iter((0..).zip(&from).map(|(id, sges)| a.wr(id, SendOp::Send, sges))));
    for id in 0..8 {
        a.sent(id);
        b.received(id);
        b.mr.has(id as usize * 64, 64, id as u8);
    }
}

fn an_empty_list_does_nothing(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    a.post_all(&[]);
    b.dev.try_recv(b.qp.handle, &[]).unwrap();
    a.deliver(&b, 8, 1);
}

fn a_list_stops_at_the_first_bad_request(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let (write, good) = (SendOp::Write(b.mr.remote(0)), [a.mr.sge(0, 1)]);
    let bad = vec![good[0]; a.qp.cap.max_send_sge as usize + 1];
    let list = [a.wr(0, write, &good), a.wr(1, write, &bad), a.wr(2, write, &good)];
    refused_at(a.try_post(&list), 1, OVERSIZE);
    a.sent(0);
    a.run(write, &good);
}

fn a_receive_list_stops_at_the_first_bad_request(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let bad = vec![b.mr.sge(0, 1); b.qp.cap.max_recv_sge as usize + 1];
    let list = [RecvWr::new(0, &[]), RecvWr::new(1, &bad), RecvWr::new(2, &[])];
    refused_at(b.dev.try_recv(b.qp.handle, &list), 1, OVERSIZE);
    a.run(SendOp::Send, &[]);
    b.received(0);
    a.deliver(&b, 8, 9);
}

/// The peer has no receive, so no request can leave the queue.
fn a_full_send_queue_names_the_request_that_did_not_fit(rig: &Rig) {
    let (a, b) = rig.pair(SHALLOW);
    let depth = a.sizes().max_send_wr.into();
    let list = Vec::from_iter((0..depth + 2).map(|id| a.wr(id, SendOp::Send, &[])));
    refused_at(a.try_post(&list), depth as usize, &[ENOMEM]);
    for id in 0..depth {
        b.recv(id);
        a.sent(id);
        b.received(id);
    }
    a.deliver(&b, 8, 200);
}

fn a_full_receive_queue_names_the_request_that_did_not_fit(rig: &Rig) {
    let (a, b) = rig.pair(SHALLOW);
    let depth = b.sizes().max_recv_wr.into();
    let list = Vec::from_iter((0..depth + 2).map(|id| RecvWr::new(id, &[])));
    refused_at(b.dev.try_recv(b.qp.handle, &list), depth as usize, &[ENOMEM]);
    a.run(SendOp::Send, &[]);
    b.received(0);
    b.recv(depth);
}

fn each_queue_refuses_in_the_end_and_loses_nothing(rig: &Rig) {
    let (a, _b) = rig.pair(SHALLOW);
    let QpCap { max_send_wr, max_recv_wr, .. } = a.qp.cap;
    let ids = 0..4 * u64::from(max_send_wr.max(max_recv_wr));
    let sends = a.try_post(&Vec::from_iter(ids.clone().map(|id| a.wr(id, SendOp::Send, &[]))));
    let recvs = a.dev.try_recv(a.qp.handle, &Vec::from_iter(ids.map(|id| RecvWr::new(id, &[]))));
    a.move_to(QpState::Error);
    for (queue, result, depth, cq) in [
        (Queue::Send, sends, max_send_wr, a.send_cq),
        (Queue::Receive, recvs, max_recv_wr, a.recv_cq),
    ] {
        let BadWr { index, error } = result.expect_err("the queue has no end");
        assert!(error.errno() == ENOMEM && index >= depth as usize, "request {index}: {error}");
        (0..index as u64)
            .for_each(|id| _ = a.dev.completes(queue, cq, id, &[WcStatus::WR_FLUSH_ERR]));
        a.dev.stays_empty(cq);
    }
}

/// Fills the send queue with writes, and gives the peer time to acknowledge them all.
fn fill_with_writes(a: &End, b: &End, flags: SendFlags) -> SendOp {
    let depth = a.sizes().max_send_wr as usize;
    for at in 0..depth {
        a.post_with(at as u64, SendOp::Write(b.mr.remote(at)), &[a.mr.filled(0, 1, 1)], flags);
    }
    b.dev.host.until("the last write", || (b.mr.read(depth - 1, 1) != [0]).then_some(()));
    a.dev.host.sleep(QUIET_PERIOD);
    SendOp::Write(b.mr.remote(0))
}

fn unsignalled_requests_fill_the_queue(rig: &Rig) {
    let (a, b) = rig.pair(SHALLOW);
    let write = fill_with_writes(&a, &b, SendFlags::empty());
    a.sends_nothing();
    refused_at(a.try_post(&[a.wr(9, write, &[])]), 0, &[ENOMEM]);
}

fn a_send_slot_frees_only_when_polled(rig: &Rig) {
    let (a, b) = rig.pair(SHALLOW);
    let write = fill_with_writes(&a, &b, SendFlags::SIGNALED);
    refused_at(a.try_post(&[a.wr(8, write, &[])]), 0, &[ENOMEM]);
    a.sent(0);
    refused_at(a.try_post(&[a.wr(8, write, &[]), a.wr(9, write, &[])]), 1, &[ENOMEM]);
}

fn a_signalled_request_frees_those_before_it(rig: &Rig) {
    let (a, b) = rig.pair(SHALLOW);
    let (write, data) = (SendOp::Write(b.mr.remote(0)), [a.mr.sge(0, 8)]);
    for _ in 0..5 {
        for id in 1..a.sizes().max_send_wr {
            a.post_with(id.into(), write, &data, SendFlags::empty());
        }
        a.run(write, &data);
    }
}

fn only_signalled_requests_complete(rig: &Rig) {
    for setup in transports(rig) {
        let (a, b) = rig.pair(setup);
        for id in 0..6 {
            b.recv(id);
            let flags = if id % 3 == 1 { SendFlags::SIGNALED } else { SendFlags::empty() };
            a.post_with(id, SendOp::Send, &[], flags);
        }
        (0..6).for_each(|id| _ = b.received(id));
        a.sent(1);
        a.sent(4);
        a.sends_nothing();
    }
}

fn sig_all_signals_every_request(rig: &Rig) {
    let (a, b) = rig.pair(Setup { sig_all: true, ..RC });
    for id in 0..3 {
        a.post_with(id, SendOp::Write(b.mr.remote(0)), &[a.mr.sge(0, 8)], SendFlags::empty());
    }
    (0..3).for_each(|id| _ = a.sent(id));
}

fn an_unsignalled_failure_completes(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let write = SendOp::Write(b.mr.remote(b.mr.len));
    a.post_with(7, write, &[a.mr.sge(0, 8)], SendFlags::empty());
    a.send_ends(7, &[WcStatus::REM_ACCESS_ERR]);
}

fn ids_come_back_whole(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    for id in [0, u64::MAX, 0x8000_0001_0000_0002, 0] {
        b.recv(!id);
        a.post(id, SendOp::Send, &[]);
        a.sent(id);
        b.received(!id);
    }
}

/// The peer has no receive until the buffer has changed, so the message that arrives is a
/// retransmission.
fn inline_data_is_copied_during_the_post(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let len = a.qp.cap.max_inline_data as usize;
    a.post_with(1, SendOp::Send, &[a.mr.filled(0, len, 1)], INLINE);
    a.mr.filled(0, len, 2);
    b.recv(1);
    a.sent(1);
    b.got(1, len, 1);
}

fn inline_data_needs_no_key(rig: &Rig) {
    for setup in transports(rig) {
        let (a, b) = rig.pair(setup);
        a.dev.dereg_mr(a.mr.info.handle).unwrap();
        b.recv(1);
        a.post_with(1, SendOp::Send, &[Sge { lkey: 0, ..a.mr.filled(0, 33, 1) }], INLINE);
        a.sent(1);
        b.got(1, 33, 1);
    }
}

fn inline_data_is_gathered(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    a.post_with(1, SendOp::Write(b.mr.remote(5)), &scattered(&a.mr, 60, Some(1)), INLINE);
    a.sent(1);
    b.mr.has(5, 60, 1);
}

fn inline_data_over_the_cap_is_refused(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let cap = a.qp.cap.max_inline_data as usize;
    for sges in [&[a.mr.sge(0, cap + 1)][..], &[a.mr.sge(0, cap), a.mr.sge(0, 1)]] {
        refused_at(a.try_post(&[a.wr(1, SendOp::Send, sges).flags(INLINE)]), 0, OVERSIZE);
    }
    a.deliver(&b, 8, 2);
}

//! Cases for creating, querying and destroying queue pairs.

use std::collections::BTreeSet;

use crate::support::*;

cases![
    rc_starts_in_reset_with_its_sizes,
    uc_starts_in_reset_with_its_sizes,
    ud_starts_in_reset_with_its_sizes,
    creating_and_querying_report_the_same_depths,
    numbers_are_distinct_and_not_special,
    a_queue_deeper_than_the_limit_is_refused,
    more_sges_than_the_limit_are_refused,
    too_much_inline_data_is_refused,
    it_needs_a_pd_and_both_cqs,
    a_qp_may_have_no_receive_queue,
    it_is_destroyed_in_every_state,
    a_stale_qp_is_refused,
    two_qps_of_one_context_connect,
    a_qp_connects_to_itself,
    many_connections_stay_apart,
];

fn rc_starts_in_reset_with_its_sizes(rig: &Rig) {
    starts_in_reset(rig, RC);
}

fn uc_starts_in_reset_with_its_sizes(rig: &Rig) {
    starts_in_reset(rig, UC);
}

fn ud_starts_in_reset_with_its_sizes(rig: &Rig) {
    starts_in_reset(rig, UD);
}

fn creating_and_querying_report_the_same_depths(rig: &Rig) {
    let (a, _b) = rig.ends(Setup { cap: QpCap::new(20, 9), ..RC });
    let [made, queried] = [a.qp.cap, a.sizes()].map(|cap| (cap.max_send_wr, cap.max_recv_wr));
    assert!(made == queried, "the QP was made with depths {made:?}, but it has {queried:?}");
}

fn numbers_are_distinct_and_not_special(rig: &Rig) {
    let dev = Device::open(&rig.a);
    let descs = [QpType::Rc, QpType::Ud].map(|qp_type| dev.qp_desc(qp_type));
    let qps = descs.iter().cycle().take(32).map(|desc| dev.create_qp(desc).unwrap().qp_num);
    let numbers: BTreeSet<u32> = qps.collect();
    assert_eq!(numbers.len(), 32);
    assert!(numbers.iter().all(|number| (2..0xff_ffff).contains(number)), "{numbers:?}");
}

#[track_caller]
fn too_large(rig: &Rig, caps: &[QpCap]) {
    let dev = Device::open(&rig.a);
    let mut desc = dev.qp_desc(QpType::Rc);
    for cap in caps {
        desc.cap = *cap;
        refused(dev.create_qp(&desc), &[EINVAL, ENOMEM]);
    }
    dev.destroy_cq(desc.send_cq.unwrap()).expect("a refused QP holds nothing");
}

fn a_queue_deeper_than_the_limit_is_refused(rig: &Rig) {
    let over = rig.a.attr.max_qp_wr + 1;
    too_large(rig, &[QpCap::new(over, 1), QpCap::new(1, over)]);
}

/// mlx5 accepts a few more entries than it reports, so the case asks for far more.
fn more_sges_than_the_limit_are_refused(rig: &Rig) {
    let (cap, over) = (QpCap::new(1, 1), 4 * rig.a.attr.max_sge);
    too_large(rig, &[cap.max_send_sge(over), cap.max_recv_sge(over)]);
}

fn too_much_inline_data_is_refused(rig: &Rig) {
    too_large(rig, &[QpCap::new(1, 1).max_inline_data(1 << 20)]);
}

fn it_needs_a_pd_and_both_cqs(rig: &Rig) {
    let dev = Device::open(&rig.a);
    let mut descs = [dev.qp_desc(QpType::Rc); 3];
    (descs[0].pd, descs[1].send_cq, descs[2].recv_cq) = (None, None, None);
    descs.iter().for_each(|desc| refused(dev.create_qp(desc), &[EINVAL]));
}

fn a_qp_may_have_no_receive_queue(rig: &Rig) {
    let (a, b) = rig.pair(Setup { cap: QpCap::new(4, 0), ..RC });
    a.run(SendOp::Write(b.mr.remote(0)), &[a.mr.filled(0, 64, 1)]);
    b.mr.has(0, 64, 1);
}

fn it_is_destroyed_in_every_state(rig: &Rig) {
    let sqd = has_sqd(rig);
    let settable = |state: &QpState| *state != QpState::Sqe && (sqd || *state != QpState::Sqd);
    for state in QpState::ALL.into_iter().filter(settable) {
        let (a, b) = rig.ends(RC);
        a.bring_to(state, &b);
        if state != QpState::Reset {
            a.recv(1);
        }
        a.destroy();
        a.dev.destroy_cq(a.recv_cq).unwrap();
    }
}

fn a_stale_qp_is_refused(rig: &Rig) {
    let (a, _b) = rig.pair(RC);
    a.destroy();
    End::new(&a.dev, RC);
    refused(a.dev.query_qp(a.qp.handle), &[EINVAL]);
    refused(a.try_modify(QpAttr::to(QpState::Reset)), &[EINVAL]);
    refused_at(a.try_post(&[a.wr(1, SendOp::Send, &[])]), 0, &[EINVAL]);
    refused_at(a.dev.try_recv(a.qp.handle, &[RecvWr::new(1, &[])]), 0, &[EINVAL]);
    refused(a.dev.destroy_qp(a.qp.handle), &[EINVAL]);
}

fn two_qps_of_one_context_connect(rig: &Rig) {
    let dev = Device::open(&rig.a);
    for setup in transports(rig) {
        let (a, b) = connect(End::new(&dev, setup), End::new(&dev, setup));
        a.deliver(&b, 200, 1);
        b.deliver(&a, 200, 2);
    }
}

fn a_qp_connects_to_itself(rig: &Rig) {
    let a = End::new(&Device::open(&rig.a), RC);
    a.bring_to(QpState::Rts, &a);
    a.run(SendOp::Write(a.mr.remote(PAGE)), &[a.mr.filled(0, 3000, 1)]);
    a.mr.has(PAGE, 3000, 1);
}

fn many_connections_stay_apart(rig: &Rig) {
    let (here, there) = (Device::open(&rig.a), Device::open(&rig.b));
    let pairs = Vec::from_iter((0..16).map(|_| connect(End::new(&here, RC), End::new(&there, RC))));
    pairs.iter().for_each(|(_, b)| b.recv(0));
    for (id, (a, _)) in (0..).zip(&pairs) {
        a.send(id, 2500);
    }
    for (id, (a, b)) in (0..).zip(&pairs) {
        a.sent(id);
        b.got(0, 2500, id as u8);
    }
}

//! Cases for completion queues.

use crate::support::*;

cases![
    it_holds_at_least_what_was_asked,
    a_size_of_zero_is_refused,
    a_size_over_the_limit_is_refused,
    a_vector_out_of_range_is_refused,
    an_empty_poll_gives_nothing,
    a_poll_takes_no_more_than_it_has_room_for,
    it_fills_to_its_size_without_overrun,
    it_wraps_many_times,
    one_cq_serves_several_qps,
    a_cq_in_use_is_busy,
    a_stale_cq_is_refused,
    an_overrun_raises_cq_err,
    an_overrun_spares_other_cqs,
];

fn it_holds_at_least_what_was_asked(rig: &Rig) {
    let dev = Device::open(&rig.a);
    for entries in [1, 2, 100, 256, 1000] {
        let cq = dev.create_cq(&CqDesc::new(entries)).unwrap();
        assert!(cq.entries >= entries, "{} for {entries}", cq.entries);
        dev.destroy_cq(cq.handle).unwrap();
    }
}

fn a_size_of_zero_is_refused(rig: &Rig) {
    refused(rig.a.open().create_cq(&CqDesc::new(0)), &[EINVAL]);
}

fn a_size_over_the_limit_is_refused(rig: &Rig) {
    for entries in [rig.a.attr.max_cqe + 1, u32::MAX] {
        refused(rig.a.open().create_cq(&CqDesc::new(entries)), &[EINVAL]);
    }
}

fn a_vector_out_of_range_is_refused(rig: &Rig) {
    let (verbs, vectors) = (rig.a.open(), rig.a.attr.num_comp_vectors);
    verbs.create_cq(&CqDesc::new(4).comp_vector(vectors - 1)).unwrap();
    refused(verbs.create_cq(&CqDesc::new(4).comp_vector(vectors)), &[EINVAL]);
}

fn an_empty_poll_gives_nothing(rig: &Rig) {
    let dev = Device::open(&rig.a);
    let cq = dev.cq(4);
    assert_eq!(dev.poll_cq(cq, &mut [Wc::default(); 4]), Ok(0));
    assert_eq!(dev.poll_cq(cq, &mut []), Ok(0));
}

fn a_poll_takes_no_more_than_it_has_room_for(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    (0..10).for_each(|id| b.recv(id));
    (0..10).for_each(|id| a.post(id, SendOp::Send, &[]));
    (0..10).for_each(|id| _ = a.sent(id));
    let mut ids = Vec::new();
    rig.b.until("ten receives", || {
        assert_eq!(b.dev.poll_cq(b.recv_cq, &mut []), Ok(0));
        let mut wcs = [Wc::default(); 3];
        let count = b.dev.poll_cq(b.recv_cq, &mut wcs).unwrap();
        ids.extend(wcs[..count].iter().map(|wc| wc.wr_id));
        (ids.len() >= 10).then_some(())
    });
    assert_eq!(ids, Vec::from_iter(0..10));
}

/// Returns a pair whose second QP receives on a small CQ, and the size of that CQ.
fn small_cq(rig: &Rig) -> (End, End, u64) {
    let dev = Device::open(&rig.b);
    let cq = dev.create_cq(&CqDesc::new(4)).unwrap();
    let setup = Setup { cap: QpCap::new(2 * cq.entries + 4, 2 * cq.entries + 4), ..RC };
    let (a, b) = rig.pair_into(&dev, setup, |desc| desc.recv_cq(cq.handle));
    (a, b, cq.entries.into())
}

fn it_fills_to_its_size_without_overrun(rig: &Rig) {
    let (a, b, size) = small_cq(rig);
    for id in 0..size {
        b.recv(id);
        a.run(SendOp::Send, &[]);
    }
    b.dev.never_raises(AsyncEventKind::CQ_ERR, Element::Cq(b.recv_cq));
    (0..size).for_each(|id| _ = b.received(id));
}

fn it_wraps_many_times(rig: &Rig) {
    let (a, b, size) = small_cq(rig);
    (0..5 * size).for_each(|round| _ = a.deliver(&b, 8, round as u8));
}

fn one_cq_serves_several_qps(rig: &Rig) {
    let dev = Device::open(&rig.b);
    let cq = dev.cq(16);
    let pair = |setup| rig.pair_into(&dev, setup, |desc| desc.cq(cq));
    let pairs = Vec::from_iter(transports(rig).into_iter().map(pair));
    for (a, b) in &pairs {
        a.deliver(b, 32, 1);
        b.deliver(a, 32, 2);
    }
}

fn a_cq_in_use_is_busy(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    refused(a.dev.destroy_cq(a.send_cq), &[EBUSY]);
    refused(a.dev.destroy_cq(a.recv_cq), &[EBUSY]);
    a.deliver(&b, 8, 1);
    b.deliver(&a, 8, 2);
    a.destroy();
    a.dev.destroy_cq(a.send_cq).unwrap();
    a.dev.destroy_cq(a.recv_cq).unwrap();
}

fn a_stale_cq_is_refused(rig: &Rig) {
    let dev = Device::open(&rig.a);
    let cq = dev.cq(4);
    dev.destroy_cq(cq).unwrap();
    refused(dev.create_qp(&dev.qp_desc(QpType::Rc).recv_cq(cq)), &[EINVAL]);
    refused(dev.poll_cq(cq, &mut [Wc::default()]), &[EINVAL]);
    refused(dev.req_notify_cq(cq, false), &[EINVAL]);
    refused(dev.destroy_cq(cq), &[EINVAL]);
}

fn overrun(rig: &Rig) -> (End, End) {
    let (a, b, size) = small_cq(rig);
    (0..2 * size + 4).for_each(|id| b.recv(id));
    (0..2 * size + 4).for_each(|id| a.post(id, SendOp::Send, &[]));
    b.dev.raises(AsyncEventKind::CQ_ERR, Element::Cq(b.recv_cq));
    (a, b)
}

fn an_overrun_raises_cq_err(rig: &Rig) {
    let (_a, b) = overrun(rig);
    b.destroy();
    b.dev.destroy_cq(b.recv_cq).unwrap();
}

fn an_overrun_spares_other_cqs(rig: &Rig) {
    let (_a, b) = overrun(rig);
    let (c, d) = rig.pair_into(&b.dev, RC, |desc| desc);
    c.deliver(&d, 64, 1);
}

//! Cases for shared receive queues.

use std::rc::Rc;

use softverbs_api::SrqAttr;

use crate::support::*;

cases![
    it_has_at_least_the_size_asked_for,
    creating_and_querying_report_the_same_size,
    sizes_over_the_limits_are_refused,
    qps_of_every_transport_draw_from_it_in_order,
    interleaved_long_messages_keep_their_buffers,
    its_buffers_belong_to_its_own_pd,
    an_empty_srq_gives_rnr,
    a_full_srq_names_the_request_that_did_not_fit,
    too_many_sges_are_refused,
    its_qps_take_no_receives_of_their_own,
    the_limit_raises_one_event_and_disarms,
    a_limit_over_the_size_is_refused,
    resizing_keeps_its_requests,
    a_qp_in_error_raises_last_wqe_reached,
    a_qp_in_error_leaves_the_requests_to_others,
    it_is_busy_while_a_qp_uses_it,
];

/// An SRQ on the second host, with a page of buffer for each of four receives.
struct SharedQueue {
    dev: Rc<Device>,
    srq: SrqInfo,
    mr: Region,
}

impl SharedQueue {
    fn new(rig: &Rig) -> Self {
        need(rig.b.attr.max_srq > 0, "SRQs");
        let dev = Device::open(&rig.b);
        let srq = dev.create_srq(&SrqDesc::new(dev.pd, SrqAttr::new(8, 2))).unwrap();
        Self { mr: dev.region(4 * PAGE, Access::LOCAL_WRITE), dev, srq }
    }

    fn pair(&self, rig: &Rig, setup: Setup) -> (End, End) {
        rig.pair_into(&self.dev, setup, |desc| desc.srq(self.srq.handle))
    }

    fn page(id: u64) -> usize {
        id as usize % 4 * PAGE
    }

    fn post(&self, ids: std::ops::Range<u64>) {
        for id in ids {
            let sges = [self.mr.sge(Self::page(id), PAGE)];
            self.dev.try_srq_recv(self.srq.handle, &[RecvWr::new(id, &sges)]).unwrap();
        }
    }

    /// Sends from the first end to the second, and requires that the message uses receive `id`.
    #[track_caller]
    fn takes(&self, (a, b): &(End, End), id: u64) {
        a.send(id, 100);
        a.sent(id);
        assert_eq!(b.received(id).byte_len as usize, b.header_len() + 100);
        self.mr.has(Self::page(id) + b.header_len(), 100, id as u8);
    }

    /// Posts a list that is too long for the SRQ, and returns how many of its receives fitted.
    #[track_caller]
    fn fill(&self) -> u32 {
        let list = vec![RecvWr::new(0, &[]); self.query().max_wr as usize + 2];
        let result = self.dev.try_srq_recv(self.srq.handle, &list);
        refused(result.clone(), &[ENOMEM]);
        result.unwrap_err().index as u32
    }

    fn query(&self) -> SrqAttr {
        self.dev.query_srq(self.srq.handle).unwrap()
    }
}

fn it_has_at_least_the_size_asked_for(rig: &Rig) {
    let it = SharedQueue::new(rig);
    for attr in [it.srq.attr, it.query()] {
        assert!(attr.max_wr >= 8 && attr.max_sge >= 2 && attr.limit == 0, "{attr:?}");
    }
}

/// mlx5 reports the usable size at creation, but its query also counts entries that the library
/// keeps for itself (`mlx5_create_srq`, `mlx5_ib_query_srq`).
fn creating_and_querying_report_the_same_size(rig: &Rig) {
    let it = SharedQueue::new(rig);
    let (made, mut queried) = (it.srq.attr, it.query());
    if rig.b.is_hardware() && queried.max_wr > made.max_wr {
        let (size, held) = (made.max_wr, it.fill());
        assert!(held == size, "the SRQ was made with size {size}, but it holds {held}");
        queried.max_wr = size;
    }
    assert_eq!(made, queried);
}

fn sizes_over_the_limits_are_refused(rig: &Rig) {
    let (dev, attr) = (SharedQueue::new(rig).dev, &rig.b.attr);
    for over in [SrqAttr::new(attr.max_srq_wr + 1, 1), SrqAttr::new(1, 4 * attr.max_srq_sge)] {
        refused(dev.create_srq(&SrqDesc::new(dev.pd, over)), &[EINVAL]);
    }
}

fn qps_of_every_transport_draw_from_it_in_order(rig: &Rig) {
    let it = SharedQueue::new(rig);
    let pairs = [RC, UD, RC].map(|setup| it.pair(rig, setup));
    it.post(0..4);
    for id in 0..30 {
        it.takes(&pairs[id as usize % 3], id);
        it.post(id + 4..id + 5);
    }
}

fn interleaved_long_messages_keep_their_buffers(rig: &Rig) {
    let it = SharedQueue::new(rig);
    let pairs = [(); 4].map(|()| it.pair(rig, Setup { mtu: Mtu::B256, ..RC }));
    it.post(0..4);
    (0..).zip(&pairs).for_each(|(seed, (a, _))| a.send(seed, PAGE));
    for (seed, (_, b)) in (0..).zip(&pairs) {
        let wc = b.dev.next(b.recv_cq);
        assert_eq!(wc.status, WcStatus::SUCCESS);
        it.mr.has(SharedQueue::page(wc.wr_id), PAGE, seed);
    }
}

fn its_buffers_belong_to_its_own_pd(rig: &Rig) {
    let it = SharedQueue::new(rig);
    let other = it.dev.alloc_pd().unwrap();
    let pair = rig.pair_into(&it.dev, RC, |desc| desc.srq(it.srq.handle).pd(other));
    it.post(0..1);
    it.takes(&pair, 0);
}

fn an_empty_srq_gives_rnr(rig: &Rig) {
    let it = SharedQueue::new(rig);
    let (a, _b) = it.pair(rig, Setup { rnr_retry: 1, ..RC });
    a.run_fails(SendOp::Send, &[], &[WcStatus::RNR_RETRY_EXC_ERR]);
}

fn a_full_srq_names_the_request_that_did_not_fit(rig: &Rig) {
    let it = SharedQueue::new(rig);
    let (most, held) = (it.query().max_wr, it.fill());
    let least = if rig.b.is_hardware() { it.srq.attr.max_wr } else { most };
    assert!((least..=most).contains(&held), "it holds {held}; wanted {least} to {most}");
}

fn too_many_sges_are_refused(rig: &Rig) {
    let SharedQueue { dev, srq, mr } = SharedQueue::new(rig);
    let sges = vec![mr.sge(0, 1); srq.attr.max_sge as usize + 1];
    refused_at(dev.try_srq_recv(srq.handle, &[RecvWr::new(0, &sges)]), 0, &[EINVAL, ENOMEM]);
}

fn its_qps_take_no_receives_of_their_own(rig: &Rig) {
    let (_a, b) = SharedQueue::new(rig).pair(rig, RC);
    refused_at(b.dev.try_recv(b.qp.handle, &[RecvWr::new(0, &[])]), 0, &[EINVAL, ENOMEM]);
}

fn the_limit_raises_one_event_and_disarms(rig: &Rig) {
    let it = SharedQueue::new(rig);
    let (pair, element) = (it.pair(rig, RC), Element::Srq(it.srq.handle));
    it.post(0..4);
    it.dev.modify_srq(it.srq.handle, None, Some(3)).unwrap();
    assert_eq!(it.query().limit, 3);
    it.takes(&pair, 0);
    it.dev.never_raises(AsyncEventKind::SRQ_LIMIT_REACHED, element);
    it.takes(&pair, 1);
    it.dev.raises(AsyncEventKind::SRQ_LIMIT_REACHED, element);
    assert_eq!(it.query().limit, 0);
    it.takes(&pair, 2);
    it.dev.never_raises(AsyncEventKind::SRQ_LIMIT_REACHED, element);
}

fn a_limit_over_the_size_is_refused(rig: &Rig) {
    let it = SharedQueue::new(rig);
    refused(it.dev.modify_srq(it.srq.handle, None, Some(it.query().max_wr + 1)), &[EINVAL]);
    assert_eq!(it.query().limit, 0);
}

fn resizing_keeps_its_requests(rig: &Rig) {
    need_caps(rig, DeviceCaps::SRQ_RESIZE);
    let it = SharedQueue::new(rig);
    let pair = it.pair(rig, RC);
    it.post(0..4);
    it.dev.modify_srq(it.srq.handle, Some(40), None).unwrap();
    assert!(it.query().max_wr >= 40, "{:?}", it.query());
    it.post(4..40);
    (0..40).for_each(|id| it.takes(&pair, id));
}

fn a_qp_in_error_raises_last_wqe_reached(rig: &Rig) {
    let (_a, b) = SharedQueue::new(rig).pair(rig, RC);
    b.move_to(QpState::Error);
    b.dev.raises(AsyncEventKind::QP_LAST_WQE_REACHED, b.element());
}

fn a_qp_in_error_leaves_the_requests_to_others(rig: &Rig) {
    let it = SharedQueue::new(rig);
    let (failed, healthy) = (it.pair(rig, RC), it.pair(rig, RC));
    it.post(0..2);
    failed.1.move_to(QpState::Error);
    failed.1.receives_nothing();
    it.takes(&healthy, 0);
}

fn it_is_busy_while_a_qp_uses_it(rig: &Rig) {
    let it = SharedQueue::new(rig);
    let (dev, pair) = (&it.dev, it.pair(rig, RC));
    refused(dev.destroy_srq(it.srq.handle), &[EBUSY]);
    it.post(0..2);
    it.takes(&pair, 0);
    pair.1.destroy();
    [&it.mr, &pair.1.mr].iter().for_each(|mr| dev.dereg_mr(mr.info.handle).unwrap());
    refused(dev.dealloc_pd(dev.pd), &[EBUSY]);
    dev.destroy_srq(it.srq.handle).unwrap();
    refused(dev.query_srq(it.srq.handle), &[EINVAL]);
    dev.dealloc_pd(dev.pd).unwrap();
}

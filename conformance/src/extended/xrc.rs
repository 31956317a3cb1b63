//! Cases for the extended reliable connected transport.

use std::os::fd::AsFd;

use softverbs_api::{OdpOps, SrqAttr};

use crate::support::*;

cases![
    a_hundred_messages_reach_each_of_two_srqs,
    an_extended_qp_sends,
    one_sided_operations_use_the_pd_of_the_srq,
    both_ends_page_on_demand,
    an_empty_srq_gives_rnr,
    an_srq_of_another_domain_is_out_of_reach,
    neither_end_has_a_receive_queue,
    a_receiving_qp_needs_a_domain,
    a_receiving_qp_lives_until_its_last_handle_closes,
    an_opened_handle_gets_the_events_of_its_qp,
    a_completion_outlives_the_receiving_qp,
    only_a_receiving_qp_of_the_domain_opens,
    a_domain_in_use_is_busy,
    a_file_names_a_domain,
];

const SENDER: Setup = Setup { qp_type: QpType::XrcSend, cap: QpCap::new(8, 0), ..RC };
const RECEIVER: Setup = Setup { qp_type: QpType::XrcRecv, cap: QpCap::new(0, 0), ..RC };

/// An XRC SRQ in a PD of its own.
struct XrcQueue {
    srq: SrqInfo,
    pd: PdHandle,
    cq: CqHandle,
    mr: Region,
}

impl XrcQueue {
    fn new(dev: &Device, xrcd: XrcdHandle) -> Self {
        let (pd, cq) = (dev.alloc_pd().unwrap(), dev.cq(16));
        let srq = dev.create_srq(&SrqDesc::new(pd, SrqAttr::new(8, 1)).xrc((xrcd, cq))).unwrap();
        Self { srq, pd, cq, mr: dev.try_region(pd, PAGE, RC.access).unwrap() }
    }

    fn target(&self) -> Target {
        Target::XrcSrq(self.srq.srq_num.expect("an XRC SRQ has a number"))
    }
}

/// A connection from the first host to an XRC domain on the second. Its requests go to `queue`.
struct XrcPair {
    a: End,
    b: End,
    xrcd: XrcdHandle,
    queue: XrcQueue,
}

impl XrcPair {
    fn new(rig: &Rig, sender: Setup) -> Self {
        need_caps(rig, DeviceCaps::XRC);
        let dev = Device::open(&rig.b);
        let xrcd = dev.open_xrcd(&XrcdDesc::default()).unwrap();
        let b = End::with(&dev, RECEIVER, |_| receiver().xrcd(xrcd));
        let mut a = End::with(&Device::open(&rig.a), sender, |mut desc| {
            desc.recv_cq = None;
            desc
        });
        a.bring_to(QpState::Rts, &b);
        b.bring_to(QpState::Rtr, &a);
        let queue = XrcQueue::new(&dev, xrcd);
        a.target = queue.target();
        Self { a, b, xrcd, queue }
    }

    #[track_caller]
    fn deliver(&self, queue: &XrcQueue, len: usize, seed: u8) {
        let Self { a, b, .. } = self;
        b.dev.try_srq_recv(queue.srq.handle, &[RecvWr::new(7, &[queue.mr.sge(0, PAGE)])]).unwrap();
        a.post_all(&[a.wr(1, SendOp::Send, &[a.mr.filled(0, len, seed)]).target(queue.target())]);
        a.sent(1);
        let wc = b.dev.completes(Queue::Receive, queue.cq, 7, &[WcStatus::SUCCESS]);
        assert_eq!((wc.opcode, wc.byte_len as usize), (WcOpcode::RECV, len));
        queue.mr.has(0, len, seed);
    }
}

fn receiver() -> QpDesc {
    QpDesc::new(RECEIVER.qp_type, RECEIVER.cap)
}

fn a_hundred_messages_reach_each_of_two_srqs(rig: &Rig) {
    let it = XrcPair::new(rig, SENDER);
    let second = XrcQueue::new(&it.b.dev, it.xrcd);
    for round in 0..100 {
        it.deliver(&it.queue, 1024, round);
        it.deliver(&second, 3000, round + 100);
    }
}

fn an_extended_qp_sends(rig: &Rig) {
    let it = XrcPair::new(rig, Setup { send_ops: Some(SendOps::SEND), ..SENDER });
    it.deliver(&it.queue, 1024, 1);
}

fn one_sided_operations(XrcPair { a, queue, .. }: &XrcPair) {
    a.run(SendOp::Write(queue.mr.remote(8)), &[a.mr.filled(0, 3000, 1)]);
    a.run(SendOp::Read(queue.mr.remote(8)), &[a.mr.sge(PAGE, 3000)]);
    a.mr.has(PAGE, 3000, 1);
    a.run(SendOp::FetchAdd(queue.mr.remote(0), 5), &[a.mr.sge(0, 8)]);
    assert_eq!(queue.mr.word(0), 5);
}

fn one_sided_operations_use_the_pd_of_the_srq(rig: &Rig) {
    let it = XrcPair::new(rig, SENDER);
    one_sided_operations(&it);
    let elsewhere = SendOp::Write(it.b.mr.remote(0));
    it.a.run_fails(elsewhere, &[it.a.mr.sge(0, 8)], &[WcStatus::REM_ACCESS_ERR]);
}

fn both_ends_page_on_demand(rig: &Rig) {
    need(rig.b.attr.odp.xrc.contains(OdpOps::all() - OdpOps::RECV), "on-demand paging on XRC");
    let (mut it, access) = (XrcPair::new(rig, SENDER), RC.access | Access::ON_DEMAND);
    it.a.mr = it.a.dev.region(RC.len, access);
    it.queue.mr = it.b.dev.try_region(it.queue.pd, PAGE, access).unwrap();
    one_sided_operations(&it);
    it.deliver(&it.queue, 3000, 2);
}

fn an_empty_srq_gives_rnr(rig: &Rig) {
    let it = XrcPair::new(rig, Setup { rnr_retry: 1, ..SENDER });
    it.a.run_fails(SendOp::Send, &[], &[WcStatus::RNR_RETRY_EXC_ERR]);
}

fn an_srq_of_another_domain_is_out_of_reach(rig: &Rig) {
    let XrcPair { mut a, b, .. } = XrcPair::new(rig, SENDER);
    let foreign = XrcQueue::new(&b.dev, b.dev.open_xrcd(&XrcdDesc::default()).unwrap());
    b.dev.try_srq_recv(foreign.srq.handle, &[RecvWr::new(1, &[])]).unwrap();
    a.target = foreign.target();
    a.run_fails(SendOp::Send, &[], &[WcStatus::REM_INV_REQ_ERR, WcStatus::REM_INV_RD_REQ_ERR]);
    b.dev.stays_empty(foreign.cq);
}

fn neither_end_has_a_receive_queue(rig: &Rig) {
    let XrcPair { a, b, .. } = &XrcPair::new(rig, SENDER);
    for end in [a, b] {
        refused(end.dev.try_recv(end.qp.handle, &[RecvWr::new(1, &[])]), &[EINVAL, ENOMEM]);
    }
    refused(b.try_post(&[b.wr(1, SendOp::Send, &[])]), &[EINVAL, ENOMEM]);
}

fn a_receiving_qp_needs_a_domain(rig: &Rig) {
    need_caps(rig, DeviceCaps::XRC);
    refused(rig.b.open().create_qp(&receiver()), &[EINVAL]);
}

fn a_receiving_qp_lives_until_its_last_handle_closes(rig: &Rig) {
    let it = XrcPair::new(rig, SENDER);
    let (dev, number) = (&it.b.dev, it.b.qp.qp_num);
    let share = dev.open_qp(it.xrcd, number).unwrap();
    assert_eq!(share.qp_num, number);
    it.b.destroy();
    it.deliver(&it.queue, 8, 1);
    dev.destroy_qp(share.handle).unwrap();
    refused(dev.open_qp(it.xrcd, number), &[EINVAL]);
}

fn an_opened_handle_gets_the_events_of_its_qp(rig: &Rig) {
    let XrcPair { a, b, xrcd, .. } = &XrcPair::new(rig, SENDER);
    let share = b.dev.open_qp(*xrcd, b.qp.qp_num).unwrap();
    b.destroy();
    a.run_fails(SendOp::Write(b.mr.remote(0)), &[a.mr.sge(0, 8)], &[WcStatus::REM_ACCESS_ERR]);
    b.dev.raises(AsyncEventKind::QP_ACCESS_ERR, Element::Qp(share.handle));
}

fn a_completion_outlives_the_receiving_qp(rig: &Rig) {
    let XrcPair { a, b, queue, .. } = &XrcPair::new(rig, SENDER);
    b.dev.try_srq_recv(queue.srq.handle, &[RecvWr::new(7, &[])]).unwrap();
    a.run(SendOp::Send, &[]);
    b.destroy();
    // The loop makes enough QPs for one of them to reuse the destroyed QP's number. Destroying that
    // one must not remove the completion.
    let other = QpDesc::new(QpType::Rc, QpCap::new(1, 1)).pd(queue.pd).cq(queue.cq);
    for _ in 0..300 {
        b.dev.destroy_qp(b.dev.create_qp(&other).unwrap().handle).unwrap();
    }
    b.dev.completes(Queue::Receive, queue.cq, 7, &[WcStatus::SUCCESS]);
}

fn only_a_receiving_qp_of_the_domain_opens(rig: &Rig) {
    let XrcPair { b, xrcd, .. } = &XrcPair::new(rig, SENDER);
    refused(b.dev.open_qp(*xrcd, End::new(&b.dev, RC).qp.qp_num), &[EINVAL]);
    let other = b.dev.open_xrcd(&XrcdDesc::default()).unwrap();
    refused(b.dev.open_qp(other, b.qp.qp_num), &[EINVAL]);
}

fn a_domain_in_use_is_busy(rig: &Rig) {
    let XrcPair { b, xrcd, queue, .. } = XrcPair::new(rig, SENDER);
    refused(b.dev.close_xrcd(xrcd), &[EBUSY]);
    b.destroy();
    refused(b.dev.close_xrcd(xrcd), &[EBUSY]);
    refused(b.dev.destroy_cq(queue.cq), &[EBUSY]);
    b.dev.destroy_srq(queue.srq.handle).unwrap();
    b.dev.close_xrcd(xrcd).unwrap();
}

/// Any inode can name a domain. The case uses a pipe's inode, which no other process has.
fn a_file_names_a_domain(rig: &Rig) {
    need_caps(rig, DeviceCaps::XRC);
    let (file, _writer) = std::io::pipe().unwrap();
    let (first, second, named) =
        (rig.b.open(), rig.b.open(), XrcdDesc::default().file(file.as_fd()));
    refused(first.open_xrcd(&named.create(false)), &[EINVAL, libc::EAGAIN, libc::ENOENT]);
    let qp = first.create_qp(&receiver().xrcd(first.open_xrcd(&named).unwrap())).unwrap();
    refused(second.open_xrcd(&named.exclusive(true)), &[EINVAL, libc::EEXIST]);
    let same = second.open_xrcd(&named.create(false)).unwrap();
    assert_eq!(second.open_qp(same, qp.qp_num).unwrap().qp_num, qp.qp_num);
}

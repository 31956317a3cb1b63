//! Cases for parent domains, thread domains and their allocators.

use std::rc::Rc;
use std::sync::Arc;

use softverbs_api::SrqAttr;

use crate::support::*;

cases![
    a_parent_domain_shares_the_protection_of_its_pd,
    a_thread_domain_carries_traffic,
    each_domain_is_busy_while_another_needs_it,
    the_allocator_holds_a_qps_queues,
    the_allocator_holds_an_srq,
    the_allocator_holds_a_cq,
    the_allocator_may_leave_it_to_the_device,
    an_allocator_that_refuses_fails_the_verb,
];

fn parent(dev: &Device, desc: ParentDomainDesc) -> PdHandle {
    unwrap_or_skip(dev.alloc_parent_domain(&desc), "parent domains")
}

fn allocating(rig: &Rig, policy: Policy) -> (Rc<Device>, PdHandle, Arc<CountingAllocator>) {
    let (dev, allocator) = (Device::open(&rig.b), Arc::new(CountingAllocator::new(policy)));
    let pd = parent(&dev, ParentDomainDesc::new(dev.pd).allocator(allocator.clone()));
    (dev, pd, allocator)
}

fn a_parent_domain_shares_the_protection_of_its_pd(rig: &Rig) {
    let dev = Device::open(&rig.b);
    let pd = parent(&dev, ParentDomainDesc::new(dev.pd));
    let (a, b) = rig.pair_into(&dev, RC, |desc| desc.pd(pd));
    a.deliver(&b, 100, 1);
    let (c, _d) = rig.pair_into(&dev, RC, |desc| desc);
    let region = dev.try_region(pd, PAGE, RC.access).unwrap();
    c.run(SendOp::Write(region.remote(0)), &[c.mr.filled(0, 100, 2)]);
    region.has(0, 100, 2);
}

fn threaded(rig: &Rig) -> (Rc<Device>, TdHandle, PdHandle) {
    let dev = Device::open(&rig.b);
    let td = unwrap_or_skip(dev.alloc_td(), "thread domains");
    let pd = parent(&dev, ParentDomainDesc::new(dev.pd).td(td));
    (dev, td, pd)
}

fn a_thread_domain_carries_traffic(rig: &Rig) {
    let (dev, _, pd) = threaded(rig);
    let (a, b) = rig.pair_into(&dev, RC, |desc| desc.pd(pd));
    a.exchange_messages(&b);
}

fn each_domain_is_busy_while_another_needs_it(rig: &Rig) {
    let (dev, td, pd) = threaded(rig);
    let qp = dev.create_qp(&dev.qp_desc(QpType::Rc).pd(pd)).unwrap();
    refused(dev.dealloc_pd(pd), &[EBUSY]);
    dev.destroy_qp(qp.handle).unwrap();
    refused(dev.dealloc_td(td), &[EBUSY]);
    refused(dev.dealloc_pd(dev.pd), &[EBUSY]);
    dev.dealloc_pd(pd).unwrap();
    dev.dealloc_td(td).unwrap();
    dev.dealloc_pd(dev.pd).unwrap();
}

/// Requires that the device has written to the allocator's memory, and that `release` frees all of
/// it.
#[track_caller]
fn used_until(allocator: &CountingAllocator, release: impl FnOnce() -> Result<(), Error>) {
    assert!(allocator.written(), "{} blocks, none of them written", allocator.live());
    release().unwrap();
    assert_eq!(allocator.live(), 0, "blocks not freed");
}

fn the_allocator_holds_a_qps_queues(rig: &Rig) {
    let (dev, pd, allocator) = allocating(rig, Policy::Allocate);
    let (a, b) = rig.pair_into(&dev, RC, |desc| desc.pd(pd));
    a.exchange_messages(&b);
    used_until(&allocator, || dev.destroy_qp(b.qp.handle));
}

fn the_allocator_holds_an_srq(rig: &Rig) {
    let (dev, pd, allocator) = allocating(rig, Policy::Allocate);
    let srq = dev.create_srq(&SrqDesc::new(pd, SrqAttr::new(8, 1))).unwrap().handle;
    let (a, b) = rig.pair_into(&dev, RC, |desc| desc.srq(srq));
    dev.try_srq_recv(srq, &[RecvWr::new(1, &[b.mr.sge(0, PAGE)])]).unwrap();
    a.send(1, 100);
    b.got(1, 100, 1);
    b.destroy();
    used_until(&allocator, || dev.destroy_srq(srq));
}

fn the_allocator_holds_a_cq(rig: &Rig) {
    let (dev, pd, allocator) = allocating(rig, Policy::Allocate);
    let cq = dev.create_cq(&CqDesc::new(8).parent_domain(pd)).unwrap().handle;
    let (a, b) = rig.pair_into(&dev, RC, |desc| desc.recv_cq(cq));
    a.deliver(&b, 100, 1);
    b.destroy();
    refused(dev.dealloc_pd(pd), &[EBUSY]);
    used_until(&allocator, || dev.destroy_cq(cq));
}

fn the_allocator_may_leave_it_to_the_device(rig: &Rig) {
    let (dev, pd, allocator) = allocating(rig, Policy::UseDefault);
    let (a, b) = rig.pair_into(&dev, RC, |desc| desc.pd(pd));
    a.deliver(&b, 100, 1);
    assert_ne!(allocator.calls(), 0);
}

fn an_allocator_that_refuses_fails_the_verb(rig: &Rig) {
    let (dev, pd, _) = allocating(rig, Policy::Refuse);
    refused(dev.create_qp(&dev.qp_desc(QpType::Rc).pd(pd)), &[ENOMEM]);
    refused(dev.create_srq(&SrqDesc::new(pd, SrqAttr::new(8, 1))), &[ENOMEM]);
    refused(dev.create_cq(&CqDesc::new(8).parent_domain(pd)), &[ENOMEM]);
    dev.dealloc_pd(pd).unwrap();
}

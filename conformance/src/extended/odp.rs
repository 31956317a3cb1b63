//! Cases for on-demand paging.

use WcStatus as S;
use softverbs_api::{Advice, OdpOps, SrqAttr};

use crate::support::*;

cases![
    an_explicit_region_carries_every_operation,
    an_implicit_region_carries_every_operation,
    each_transport_does_what_it_reports,
    an_inaccessible_source_fails_the_request,
    an_inaccessible_target_fails_the_peers_request,
    an_inaccessible_receive_fails,
    an_implicit_region_fails_at_an_unmapped_address,
    prefetching_leaves_the_data,
    prefetching_needs_a_sound_range_on_demand,
];

const ON_DEMAND: Access = Access::READ_WRITE_ATOMIC.union(Access::ON_DEMAND);

fn pair(rig: &Rig) -> (End, End) {
    let (odp, ops) = (rig.b.attr.odp, OdpOps::SEND | OdpOps::RECV | OdpOps::WRITE | OdpOps::READ);
    need(odp.explicit && odp.rc.contains(ops), "on-demand paging");
    rig.pair(RC)
}

fn carries_every_operation(a: &End, b: &End) {
    a.deliver(b, 9000, 1);
    a.run(SendOp::Write(b.mr.remote(8)), &[a.mr.filled(0, 5000, 2)]);
    a.run(SendOp::Read(b.mr.remote(8)), &[a.mr.sge(2 * PAGE, 5000)]);
    a.mr.has(2 * PAGE, 5000, 2);
    if b.dev.host.attr.odp.rc.contains(OdpOps::ATOMIC) {
        a.run(SendOp::FetchAdd(b.mr.remote(3 * PAGE), 5), &[a.mr.sge(0, 8)]);
        assert_eq!((a.mr.word(0), b.mr.word(3 * PAGE)), (0, 5));
    }
}

fn an_explicit_region_carries_every_operation(rig: &Rig) {
    let (mut a, mut b) = pair(rig);
    for end in [&mut a, &mut b] {
        end.mr = end.dev.region(RC.len, ON_DEMAND);
    }
    carries_every_operation(&a, &b);
}

/// Returns a pair in which each end reaches its buffer through a region over the whole address
/// space.
fn implicit_pair(rig: &Rig) -> (End, End) {
    need(rig.b.attr.odp.implicit, "implicit on-demand paging");
    let (mut a, mut b) = pair(rig);
    for end in [&mut a, &mut b] {
        let whole = end.dev.register_on_demand(None, RC.access).unwrap();
        end.mr.info = MrInfo::new(whole.handle, whole.lkey, whole.rkey, end.mr.info.iova);
    }
    (a, b)
}

fn an_implicit_region_carries_every_operation(rig: &Rig) {
    let (a, b) = implicit_pair(rig);
    carries_every_operation(&a, &b);
}

fn each_transport_does_what_it_reports(rig: &Rig) {
    let odp = rig.b.attr.odp;
    need(odp.explicit, "on-demand paging");
    for (setup, ops) in [(RC, odp.rc), (UC, odp.uc), (UD, odp.ud)] {
        let on_demand_for = |end: &mut End, op| {
            if ops.contains(op) {
                end.mr = end.dev.region(PAGE, ON_DEMAND);
                // The buffer is prefetched, because a datagram that causes a page fault is lost.
                let range = [end.mr.sge(0, PAGE)];
                end.dev.advise_mr(end.dev.pd, Advice::PrefetchWrite, true, &range).unwrap();
            }
        };
        let (mut a, mut b) = rig.pair(setup);
        on_demand_for(&mut a, OdpOps::SEND);
        on_demand_for(&mut b, OdpOps::RECV);
        a.deliver(&b, 200, 1);
        if ops.contains(OdpOps::WRITE) {
            on_demand_for(&mut b, OdpOps::WRITE);
            writes_an_immediate(&a, &b, 200);
        }
        if ops.contains(OdpOps::SRQ_RECV) {
            let srq = b.dev.create_srq(&SrqDesc::new(b.dev.pd, SrqAttr::new(1, 1))).unwrap().handle;
            let (c, mut d) = rig.pair_into(&b.dev, setup, |desc| desc.srq(srq));
            on_demand_for(&mut d, OdpOps::SRQ_RECV);
            d.dev.try_srq_recv(srq, &[RecvWr::new(1, &[d.mr.sge(0, PAGE)])]).unwrap();
            c.send(1, 200);
            d.got(1, 200, 1);
        }
    }
}

/// Registers an inaccessible page on demand, and returns its first eight bytes as a local and as a
/// remote address.
fn inaccessible(end: &End) -> (Sge, RemoteAddr) {
    let page = GuardPage::new();
    let MrInfo { iova, lkey, rkey, .. } =
        end.dev.register_on_demand(Some(&page), RC.access).unwrap();
    end.dev.keep(page);
    (Sge { addr: iova, length: 8, lkey }, RemoteAddr::new(iova, rkey))
}

fn an_inaccessible_source_fails_the_request(rig: &Rig) {
    for op in [SendOp::Write, SendOp::Read] {
        let (a, b) = pair(rig);
        a.run_fails(op(b.mr.remote(0)), &[inaccessible(&a).0], &[S::LOC_PROT_ERR]);
    }
}

fn an_inaccessible_target_fails_the_peers_request(rig: &Rig) {
    for op in [SendOp::Write, SendOp::Read, |at| SendOp::FetchAdd(at, 1)] {
        let (a, b) = pair(rig);
        a.run_fails(op(inaccessible(&b).1), &[a.mr.sge(0, 8)], &[S::REM_ACCESS_ERR, S::REM_OP_ERR]);
    }
}

fn an_inaccessible_receive_fails(rig: &Rig) {
    let (a, b) = pair(rig);
    b.recv_into(1, &[Sge { length: LONGER_THAN_A_CQE as u32, ..inaccessible(&b).0 }]);
    a.run_fails(SendOp::Send, &[a.mr.sge(0, LONGER_THAN_A_CQE)], &[S::REM_OP_ERR]);
    b.recv_ends(1, &[S::LOC_PROT_ERR]);
}

/// The case uses address 64, because no process has its first page mapped.
fn an_implicit_region_fails_at_an_unmapped_address(rig: &Rig) {
    let (a, b) = implicit_pair(rig);
    let write = SendOp::Write(RemoteAddr::new(64, b.mr.info.rkey));
    a.run_fails(write, &[a.mr.sge(0, 8)], &[S::REM_ACCESS_ERR, S::REM_OP_ERR]);
    let (a, b) = implicit_pair(rig);
    let source = Sge { addr: 64, ..a.mr.sge(0, 8) };
    a.run_fails(SendOp::Write(b.mr.remote(0)), &[source], &[S::LOC_PROT_ERR]);
}

fn prefetching_leaves_the_data(rig: &Rig) {
    let (mut a, b) = pair(rig);
    a.mr = a.dev.region(RC.len, ON_DEMAND);
    let range = [a.mr.filled(0, RC.len, 1)];
    for advice in [Advice::Prefetch, Advice::PrefetchWrite, Advice::PrefetchNoFault] {
        for flush in [true, false] {
            unwrap_or_skip(a.dev.advise_mr(a.dev.pd, advice, flush, &range), "prefetching");
        }
    }
    a.run(SendOp::Write(b.mr.remote(0)), &range);
    b.mr.has(0, RC.len, 1);
}

fn prefetching_needs_a_sound_range_on_demand(rig: &Rig) {
    let (a, _b) = pair(rig);
    let advise = |advice, sge| a.dev.advise_mr(a.dev.pd, advice, true, &[sge]);
    let read_only = a.dev.region(PAGE, Access::ON_DEMAND);
    unwrap_or_skip(advise(Advice::Prefetch, read_only.sge(0, PAGE)), "prefetching");
    refused(advise(Advice::PrefetchWrite, read_only.sge(0, PAGE)), &[libc::EPERM, libc::EFAULT]);
    refused(advise(Advice::Prefetch, read_only.sge(0, 2 * PAGE)), &[libc::EFAULT]);
    refused(advise(Advice::Prefetch, inaccessible(&a).0), &[libc::EFAULT]);
    // mlx5 looks the key up among its on-demand regions only (`get_prefetchable_mr`).
    let not_on_demand = rig.a.accepted(&[libc::EFAULT], &[EINVAL, libc::ENOENT]);
    refused(advise(Advice::Prefetch, a.mr.sge(0, 8)), &not_on_demand);
}

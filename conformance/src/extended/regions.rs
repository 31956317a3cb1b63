//! Cases for regions with an iova, for relaxed ordering, and for re-registration.

use WcStatus as S;

use crate::support::*;

cases![
    an_iova_names_the_region_to_both_sides,
    an_iova_hides_the_pointer,
    an_iova_must_share_the_offset_in_its_page,
    a_zero_based_region_counts_from_its_start,
    relaxed_ordering_delivers_the_same_data,
    reregistering_changes_the_rights,
    reregistering_changes_the_memory,
    reregistering_changes_the_pd,
    reregistering_with_illegal_rights_is_refused,
];

const IOVA: u64 = 0x77_0000_0000;

fn register(end: &End, access: Access, iova: Iova) -> Result<Region, Error> {
    end.dev.try_register(end.dev.pd, &Memory::new(PAGE), RC.access | access, iova)
}

/// Registers a region on each host with `access` and `iova`, then writes from one to the other and
/// reads the data back. If `start` is given, it must be the regions' first address.
#[track_caller]
fn round_trip(rig: &Rig, access: Access, iova: Iova, start: Option<u64>) {
    let (a, b) = rig.pair(RC);
    let [here, there] =
        [&a, &b].map(|end| unwrap_or_skip(register(end, access, iova), "such regions"));
    assert!(start.is_none_or(|start| here.info.iova == start), "{here:?}");
    a.run(SendOp::Write(there.remote(100)), &[here.filled(8, 2000, 1)]);
    there.has(100, 2000, 1);
    a.run(SendOp::Read(there.remote(100)), &[here.sge(2048, 2000)]);
    here.has(2048, 2000, 1);
}

fn an_iova_names_the_region_to_both_sides(rig: &Rig) {
    round_trip(rig, Access::empty(), Iova::At(IOVA), Some(IOVA));
    round_trip(rig, Access::empty(), Iova::At(0), Some(0));
    round_trip(rig, Access::empty(), Iova::Any, None);
}

fn an_iova_hides_the_pointer(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let region = register(&b, Access::empty(), Iova::At(IOVA)).unwrap();
    let at = RemoteAddr::new(region.ptr().addr() as u64, region.info.rkey);
    a.run_fails(SendOp::Write(at), &[a.mr.sge(0, 8)], &[S::REM_ACCESS_ERR]);
}

fn an_iova_must_share_the_offset_in_its_page(rig: &Rig) {
    refused(register(&rig.ends(RC).0, Access::empty(), Iova::At(IOVA + 8)), &[EINVAL]);
}

fn a_zero_based_region_counts_from_its_start(rig: &Rig) {
    round_trip(rig, Access::ZERO_BASED, Iova::Pointer, Some(0));
}

fn relaxed_ordering_delivers_the_same_data(rig: &Rig) {
    round_trip(rig, Access::RELAXED_ORDERING, Iova::Pointer, None);
}

fn changed(b: &End, region: &Region, change: MrChange, memory: Option<&Memory>) -> Region {
    unwrap_or_skip(b.dev.reregister(region, change, memory), "re-registration")
}

#[track_caller]
fn write_ends(a: &End, region: &Region, status: WcStatus) {
    a.post(1, SendOp::Write(region.remote(0)), &[a.mr.filled(0, 64, 1)]);
    a.send_ends(1, &[status]);
}

fn reregistering_changes_the_rights(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let rights = |region, access| changed(&b, region, MrChange::default().access(access), None);
    let closed = b.dev.region(PAGE, Access::empty());
    let open = rights(&closed, RC.access);
    write_ends(&a, &open, S::SUCCESS);
    open.has(0, 64, 1);
    write_ends(&a, &rights(&open, Access::LOCAL_WRITE), S::REM_ACCESS_ERR);
}

fn reregistering_changes_the_memory(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let moved = changed(&b, &b.mr, MrChange::default(), Some(&Memory::new(PAGE)));
    write_ends(&a, &moved, S::SUCCESS);
    moved.has(0, 64, 1);
    write_ends(&a, &b.mr, S::REM_ACCESS_ERR);
    b.mr.untouched(0, 64);
}

fn reregistering_changes_the_pd(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let other = b.dev.alloc_pd().unwrap();
    let away = changed(&b, &b.mr, MrChange::default().pd(other), None);
    refused(b.dev.dealloc_pd(other), &[EBUSY]);
    let back = changed(&b, &away, MrChange::default().pd(b.dev.pd), None);
    write_ends(&a, &back, S::SUCCESS);
    write_ends(&a, &changed(&b, &back, MrChange::default().pd(other), None), S::REM_ACCESS_ERR);
}

fn reregistering_with_illegal_rights_is_refused(rig: &Rig) {
    let (_a, b) = rig.ends(RC);
    let region = changed(&b, &b.mr, MrChange::default().access(RC.access), None);
    let change = MrChange::default().access(Access::REMOTE_WRITE);
    refused(b.dev.reregister(&region, change, None), &[EINVAL]);
    b.dev.dereg_mr(region.info.handle).unwrap();
}

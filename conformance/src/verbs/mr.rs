//! Cases for registering memory.

use crate::support::*;

cases![
    every_legal_set_of_rights_registers,
    remote_write_needs_local_write,
    remote_atomic_needs_local_write,
    an_unknown_right_is_refused,
    memory_registered_twice_has_two_keys,
    one_byte_is_a_region,
    a_new_region_does_not_revive_an_old_key,
    a_stale_region_is_refused,
    a_region_serves_every_qp_of_its_pd,
];

fn every_legal_set_of_rights_registers(rig: &Rig) {
    let dev = Device::open(&rig.a);
    let writes = Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    for access in (0..16).map(Access::from_bits_retain) {
        if access.contains(Access::LOCAL_WRITE) || !access.intersects(writes) {
            let region = dev.region(PAGE, access);
            assert_eq!(region.info.iova, region.ptr().addr() as u64);
            dev.dereg_mr(region.info.handle).unwrap();
        }
    }
}

#[track_caller]
fn invalid(rig: &Rig, access: Access) {
    let dev = Device::open(&rig.a);
    refused(dev.try_region(dev.pd, PAGE, access), &[EINVAL]);
    refused(dev.try_region(dev.pd, PAGE, access | Access::REMOTE_READ), &[EINVAL]);
    dev.dealloc_pd(dev.pd).expect("a refused region holds nothing");
}

fn remote_write_needs_local_write(rig: &Rig) {
    invalid(rig, Access::REMOTE_WRITE);
}

fn remote_atomic_needs_local_write(rig: &Rig) {
    invalid(rig, Access::REMOTE_ATOMIC);
}

fn an_unknown_right_is_refused(rig: &Rig) {
    invalid(rig, Access::from_bits_retain(1 << 15));
}

fn memory_registered_twice_has_two_keys(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let again = b.dev.try_register(b.dev.pd, &b.mr, RC.access, Iova::Pointer).unwrap();
    assert!(again.info.lkey != b.mr.info.lkey && again.info.rkey != b.mr.info.rkey);
    b.dev.dereg_mr(b.mr.info.handle).unwrap();
    a.run(SendOp::Write(again.remote(0)), &[a.mr.filled(0, 64, 1)]);
    b.mr.has(0, 64, 1);
}

fn one_byte_is_a_region(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let tiny = b.dev.try_register(b.dev.pd, &b.mr.part(24, 1), RC.access, Iova::Pointer).unwrap();
    let write = SendOp::Write(tiny.remote(0));
    a.run(write, &[a.mr.filled(0, 1, 1)]);
    a.run_fails(write, &[a.mr.filled(0, 2, 2)], &[WcStatus::REM_ACCESS_ERR]);
    b.mr.has(24, 1, 1);
    b.mr.untouched(25, 7);
}

/// mlx5 takes its keys from a cache, and may give the new region the very key that the old one had
/// (`_mlx5_mr_cache_alloc`). The key then belongs to the new region.
fn a_new_region_does_not_revive_an_old_key(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    b.dev.dereg_mr(b.mr.info.handle).unwrap();
    let new = b.dev.try_register(b.dev.pd, &b.mr, RC.access, Iova::Pointer).unwrap();
    let (write, data) = (SendOp::Write(b.mr.remote(0)), [a.mr.filled(0, 64, 1)]);
    if rig.b.is_hardware() && new.info.rkey == b.mr.info.rkey {
        a.run(write, &data);
        new.has(0, 64, 1);
    } else {
        a.run_fails(write, &data, &[WcStatus::REM_ACCESS_ERR]);
        b.mr.untouched(0, 64);
    }
}

fn a_stale_region_is_refused(rig: &Rig) {
    let dev = Device::open(&rig.a);
    let stale = dev.region(PAGE, Access::empty()).info.handle;
    dev.dereg_mr(stale).unwrap();
    let live = dev.region(PAGE, Access::empty()).info.handle;
    refused(dev.dereg_mr(stale), &[EINVAL]);
    dev.dereg_mr(live).unwrap();
}

fn a_region_serves_every_qp_of_its_pd(rig: &Rig) {
    let (a, b) = rig.pair(RC);
    let (c, _d) = connect(End::new(&a.dev, RC), End::new(&b.dev, RC));
    c.run(SendOp::Write(b.mr.remote(0)), &[a.mr.filled(0, 64, 1)]);
    b.mr.has(0, 64, 1);
}

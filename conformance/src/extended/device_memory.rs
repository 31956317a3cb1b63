//! Cases for device memory.

use crate::support::*;

cases![
    it_keeps_what_is_copied_in,
    a_copy_out_of_bounds_is_refused,
    more_than_the_device_has_is_refused,
    peers_write_and_read_it,
    it_is_sent_from_and_received_into,
    its_regions_are_zero_based_and_within_it,
    it_is_busy_while_registered,
];

const ACCESS: Access = Access::READ_WRITE_ATOMIC.union(Access::ZERO_BASED);

/// Returns a connected pair, and a page of the second device's memory.
fn with_page(rig: &Rig) -> (End, End, DmHandle) {
    need(rig.b.attr.max_dm_size >= PAGE as u64, "device memory");
    let (a, b) = rig.pair(RC);
    let dm = b.dev.alloc_dm(PAGE, 3).unwrap();
    (a, b, dm)
}

fn copy_out(b: &End, dm: DmHandle, offset: u64, len: usize) -> Vec<u8> {
    let mut data = vec![0; len];
    b.dev.memcpy_from_dm(dm, offset, &mut data).unwrap();
    data
}

fn it_keeps_what_is_copied_in(rig: &Rig) {
    let (_a, b, dm) = with_page(rig);
    b.dev.memcpy_to_dm(dm, 0, &pattern(1, PAGE)).unwrap();
    b.dev.memcpy_to_dm(dm, 64, &pattern(2, 32)).unwrap();
    assert_eq!(copy_out(&b, dm, 64, 32), pattern(2, 32));
    assert_eq!(copy_out(&b, dm, 96, 32), pattern(1, 128)[96..]);
}

fn a_copy_out_of_bounds_is_refused(rig: &Rig) {
    let (_a, b, dm) = with_page(rig);
    let errnos = [EINVAL, libc::EFAULT];
    refused(b.dev.memcpy_to_dm(dm, PAGE as u64 - 4, &[0; 8]), &errnos);
    refused(b.dev.memcpy_from_dm(dm, PAGE as u64, &mut [0; 4]), &errnos);
}

fn more_than_the_device_has_is_refused(rig: &Rig) {
    let (_a, b, _) = with_page(rig);
    refused(b.dev.alloc_dm(rig.b.attr.max_dm_size as usize + 64, 3), &[ENOMEM, EINVAL]);
    refused(b.dev.alloc_dm(0, 3), &[EINVAL]);
}

fn peers_write_and_read_it(rig: &Rig) {
    let (a, b, dm) = with_page(rig);
    let at = RemoteAddr::new(8, b.dev.reg_dm_mr(b.dev.pd, dm, 1024, 2048, ACCESS).unwrap().rkey);
    a.run(SendOp::Write(at), &[a.mr.filled(0, 2000, 1)]);
    a.run(SendOp::Read(at), &[a.mr.sge(PAGE, 2000)]);
    a.mr.has(PAGE, 2000, 1);
    assert!(copy_out(&b, dm, 1032, 2000) == pattern(1, 2000));
    a.run_fails(SendOp::Write(at), &[a.mr.sge(0, 2041)], &[WcStatus::REM_ACCESS_ERR]);
}

fn it_is_sent_from_and_received_into(rig: &Rig) {
    let (a, b, dm) = with_page(rig);
    let lkey = b.dev.reg_dm_mr(b.dev.pd, dm, 0, PAGE, ACCESS).unwrap().lkey;
    let buffer = [Sge { addr: 16, length: 2000, lkey }];
    b.recv_into(1, &buffer);
    a.send(1, 2000);
    a.sent(1);
    b.received(1);
    a.recv_into(2, &[a.mr.sge(PAGE, PAGE)]);
    b.run(SendOp::Send, &buffer);
    a.received(2);
    a.mr.has(PAGE, 2000, 1);
}

fn its_regions_are_zero_based_and_within_it(rig: &Rig) {
    let (_a, b, dm) = with_page(rig);
    refused(b.dev.reg_dm_mr(b.dev.pd, dm, 0, PAGE, RC.access), &[EINVAL]);
    refused(b.dev.reg_dm_mr(b.dev.pd, dm, 64, PAGE, ACCESS), &[EINVAL]);
}

fn it_is_busy_while_registered(rig: &Rig) {
    let (_a, b, dm) = with_page(rig);
    let region = b.dev.reg_dm_mr(b.dev.pd, dm, 0, PAGE, ACCESS).unwrap();
    refused(b.dev.free_dm(dm), &[EBUSY]);
    b.dev.dereg_mr(region.handle).unwrap();
    b.dev.free_dm(dm).unwrap();
    refused(b.dev.memcpy_to_dm(dm, 0, &[0; 4]), &[EINVAL]);
}

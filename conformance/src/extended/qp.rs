//! Extended QPs, and the atomic write that only they have.

use crate::kit::*;

cases![
    each_transport_starts_in_reset_with_its_sizes,
    each_transport_reports_what_was_set,
    each_transport_carries_messages,
    rc_carries_every_declared_operation,
    a_write_is_gathered,
    inline_data_is_copied,
    an_operation_that_the_transport_lacks_is_refused,
    an_undeclared_operation_is_refused,
    a_list_is_posted_whole_or_not_at_all,
    an_atomic_write_lands,
    an_atomic_write_needs_alignment,
    an_atomic_write_needs_the_right_to_write,
];

fn extended(setup: Setup, ops: SendOps) -> Setup {
    Setup { send_ops: Some(ops), ..setup }
}

fn transports() -> [Setup; 3] {
    let uc = Setup { access: Access::REMOTE_WRITE, ..UC };
    [RC, uc, UD].map(|setup| extended(setup, SendOps::SEND | SendOps::SEND_WITH_IMM))
}

fn each_transport_starts_in_reset_with_its_sizes(rig: &Rig) {
    transports().into_iter().for_each(|setup| starts_in_reset(rig, setup));
}

fn each_transport_reports_what_was_set(rig: &Rig) {
    transports().into_iter().for_each(|setup| reports_what_was_set(rig, setup));
}

fn each_transport_carries_messages(rig: &Rig) {
    for setup in transports() {
        let (a, b) = rig.pair(setup);
        a.converse(&b);
        sends_an_immediate(&a, &b, 100);
    }
}

fn rc_carries_every_declared_operation(rig: &Rig) {
    need_atomics(rig);
    let writes = SendOps::WRITE | SendOps::WRITE_WITH_IMM;
    let fetches = SendOps::READ | SendOps::FETCH_ADD | SendOps::COMPARE_SWAP;
    let (a, b) = rig.pair(extended(RC, writes | fetches));
    writes_an_immediate(&a, &b, 3000);
    a.run(SendOp::Write(b.mr.remote(8)), &[a.mr.filled(0, 5000, 2)]);
    a.run(SendOp::Read(b.mr.remote(8)), &[a.mr.sge(8, 5000)]);
    a.mr.has(8, 5000, 2);
    let (remote, result) = (b.mr.remote(0), [a.mr.sge(0, 8)]);
    a.run(SendOp::FetchAdd(remote, 5), &result);
    a.run(SendOp::CompareSwap { remote, compare: 5, swap: 9 }, &result);
    assert_eq!((a.mr.word(0), b.mr.word(0)), (5, 9));
}

fn a_write_is_gathered(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::WRITE));
    a.run(SendOp::Write(b.mr.remote(8)), &scattered(&a.mr, 5000, Some(1)));
    assert!(b.mr.read(8, 5000) == pattern(1, 5000), "not all of the data was written");
}

fn inline_data_is_copied(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::SEND));
    let flags = SendFlags::SIGNALED | SendFlags::INLINE;
    a.post_with(1, SendOp::Send, &[a.mr.filled(0, 60, 1)], flags);
    a.mr.filled(0, 60, 2);
    b.recv(1);
    b.got(1, 60, 1);
}

fn an_operation_that_the_transport_lacks_is_refused(rig: &Rig) {
    let dev = Device::open(&rig.a);
    for (qp_type, ops) in [(QpType::Ud, SendOps::WRITE), (QpType::Uc, SendOps::READ)] {
        refused(dev.create_qp(&dev.qp_desc(qp_type).send_ops(ops)), &[EOPNOTSUPP, EINVAL]);
    }
}

/// In C the function for it is missing, so no device is asked.
fn an_undeclared_operation_is_refused(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::SEND));
    refused(a.try_post(&[a.wr(1, SendOp::Write(b.mr.remote(0)), &[])]), &[EINVAL, EOPNOTSUPP]);
    a.deliver(&b, 8, 2);
}

fn a_list_is_posted_whole_or_not_at_all(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::SEND));
    let list = vec![a.wr(1, SendOp::Send, &[]); a.sizes().max_send_wr as usize + 1];
    refused_at(a.try_post(&list), 0, &[ENOMEM, libc::ENOSPC]);
    a.deliver(&b, 8, 2);
}

const VALUE: [u8; 8] = [1, 2, 3, 4, 5, 6, 7, 8];

fn an_atomic_write_lands(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::ATOMIC_WRITE));
    let wc = a.run(SendOp::AtomicWrite(b.mr.remote(8), VALUE), &[]);
    assert_eq!(wc.opcode, WcOpcode::ATOMIC_WRITE);
    b.mr.holds(0, &[[0; 8], VALUE, [0; 8]].concat());
}

fn an_atomic_write_needs_alignment(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::ATOMIC_WRITE));
    a.run_fails(SendOp::AtomicWrite(b.mr.remote(4), VALUE), &[], &[WcStatus::REM_INV_REQ_ERR]);
    b.mr.untouched(0, 16);
}

fn an_atomic_write_needs_the_right_to_write(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::ATOMIC_WRITE));
    let region = b.dev.region(PAGE, RC.access - Access::REMOTE_WRITE);
    a.run_fails(SendOp::AtomicWrite(region.remote(0), VALUE), &[], &[WcStatus::REM_ACCESS_ERR]);
    region.untouched(0, 8);
}

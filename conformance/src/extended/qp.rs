//! Cases for extended QPs, and for the atomic write, which only they can post.

use crate::support::*;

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
    an_atomic_write_needs_the_right_of_the_qp,
    an_atomic_write_stays_within_its_region,
    an_atomic_write_follows_the_write_before_it,
    an_atomic_write_uses_no_receive,
    a_duplicate_atomic_write_is_not_applied_again,
    an_atomic_write_is_retried,
];

fn extended(setup: Setup, ops: SendOps) -> Setup {
    Setup { send_ops: Some(ops), ..setup }
}

fn extended_transports(rig: &Rig) -> impl Iterator<Item = Setup> {
    transports(rig).into_iter().map(|mut setup| {
        if setup.qp_type == QpType::Uc {
            setup.access = Access::REMOTE_WRITE;
        }
        extended(setup, SendOps::SEND | SendOps::SEND_WITH_IMM)
    })
}

fn each_transport_starts_in_reset_with_its_sizes(rig: &Rig) {
    extended_transports(rig).for_each(|setup| starts_in_reset(rig, setup));
}

fn each_transport_reports_what_was_set(rig: &Rig) {
    extended_transports(rig).for_each(|setup| reports_what_was_set(rig, setup));
}

fn each_transport_carries_messages(rig: &Rig) {
    for setup in extended_transports(rig) {
        let (a, b) = rig.pair(setup);
        a.exchange_messages(&b);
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
    let placed = b.mr.read(8, 5000).iter().zip(pattern(1, 5000)).filter(|it| *it.0 == it.1).count();
    assert!(placed == 5000, "the write placed {placed} of 5000 bytes");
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

/// In C, the QP has no function for an undeclared operation, so the backend refuses it without
/// asking the device.
fn an_undeclared_operation_is_refused(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::SEND));
    refused(a.try_post(&[a.wr(1, SendOp::Write(b.mr.remote(0)), &[])]), &[EINVAL, EOPNOTSUPP]);
    a.deliver(&b, 8, 2);
}

/// On mlx5 and bnxt_re the hardware backend cannot use `ibv_wr_*`, so there the requests that fit
/// are posted. The error's index must say which of the two happened.
fn a_list_is_posted_whole_or_not_at_all(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::SEND));
    let depth = a.sizes().max_send_wr as usize;
    let result = a.try_post(&vec![a.wr(1, SendOp::Send, &[]); depth + 1]);
    let in_part = rig.a.is_hardware() && result.as_ref().is_err_and(|bad| bad.index == depth);
    let posted = if in_part { depth } else { 0 };
    refused_at(result, posted, &[ENOMEM, libc::ENOSPC]);
    for _ in 0..posted {
        b.recv(1);
        a.sent(1);
        b.received(1);
    }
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

/// The right that an atomic write needs is `REMOTE_WRITE`, and not `REMOTE_ATOMIC`.
fn an_atomic_write_needs_the_right_of_the_qp(rig: &Rig) {
    let with = |access| rig.pair(extended(Setup { access, ..RC }, SendOps::ATOMIC_WRITE));
    let (a, b) = with(RC.access - Access::REMOTE_WRITE);
    let statuses = [WcStatus::REM_INV_REQ_ERR, WcStatus::REM_ACCESS_ERR];
    a.run_fails(SendOp::AtomicWrite(b.mr.remote(0), VALUE), &[], &statuses);
    b.mr.untouched(0, 8);
    let (a, b) = with(Access::REMOTE_WRITE);
    a.run(SendOp::AtomicWrite(b.mr.remote(0), VALUE), &[]);
    b.mr.holds(0, &VALUE);
}

fn an_atomic_write_stays_within_its_region(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::ATOMIC_WRITE));
    let region = b.dev.try_register(b.dev.pd, &b.mr.part(0, 15), RC.access, Iova::Pointer).unwrap();
    a.run_fails(SendOp::AtomicWrite(region.remote(8), VALUE), &[], &[WcStatus::REM_ACCESS_ERR]);
    b.mr.untouched(0, 16);
}

fn an_atomic_write_follows_the_write_before_it(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::WRITE | SendOps::ATOMIC_WRITE));
    let (data, last) = ([a.mr.filled(0, 5000, 1)], b.mr.remote(4992));
    let write = a.wr(1, SendOp::Write(b.mr.remote(0)), &data);
    a.post_all(&[write, a.wr(2, SendOp::AtomicWrite(last, VALUE), &[])]);
    a.sent(1);
    a.sent(2);
    b.mr.holds(0, &[&pattern(1, 4992)[..], &VALUE].concat());
}

fn an_atomic_write_uses_no_receive(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::SEND | SendOps::ATOMIC_WRITE));
    b.recv(1);
    a.run(SendOp::AtomicWrite(b.mr.remote(PAGE), VALUE), &[]);
    a.send(2, 8);
    b.got(1, 8, 2);
}

/// The requester starts again from its first PSN, so that its second request is a duplicate.
fn a_duplicate_atomic_write_is_not_applied_again(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::ATOMIC_WRITE));
    let write = SendOp::AtomicWrite(b.mr.remote(0), VALUE);
    a.run(write, &[]);
    b.mr.filled(0, 8, 9);
    a.move_to(QpState::Reset);
    a.bring_to(QpState::Rts, &b);
    a.run(write, &[]);
    b.mr.has(0, 8, 9);
}

/// The peer has no receive for the send at first, so both requests are sent again.
fn an_atomic_write_is_retried(rig: &Rig) {
    let (a, b) = rig.pair(extended(RC, SendOps::SEND | SendOps::ATOMIC_WRITE));
    let write = SendOp::AtomicWrite(b.mr.remote(8), VALUE);
    a.post_all(&[a.wr(1, SendOp::Send, &[]), a.wr(2, write, &[])]);
    a.sends_nothing();
    b.mr.untouched(8, 8);
    b.recv_into(1, &[]);
    a.sent(1);
    a.sent(2);
    b.mr.holds(8, &VALUE);
}

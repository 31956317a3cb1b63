//! Checks that are shared by the cases for several kinds of QP.

use super::*;

/// Requires that a new QP is in RESET, and that both its creation and a query report at least the
/// requested sizes.
#[track_caller]
pub(crate) fn starts_in_reset(rig: &Rig, setup: Setup) {
    let sizes = |cap: QpCap| {
        [cap.max_send_wr, cap.max_recv_wr, cap.max_send_sge, cap.max_recv_sge, cap.max_inline_data]
    };
    let dev = Device::open(&rig.a);
    for cap in [QpCap::new(1, 1), QpCap::new(100, 7).max_recv_sge(3), setup.cap] {
        let end = End::new(&dev, Setup { cap, ..setup });
        assert_eq!(end.state(), QpState::Reset);
        for given in [end.qp.cap, end.sizes()] {
            let enough =
                sizes(given).into_iter().zip(sizes(cap)).all(|(given, asked)| given >= asked);
            assert!(enough, "{given:?} for {cap:?}");
        }
    }
}

/// Takes a QP up to RTS and back to RESET, and requires that a query reports each state and
/// attribute that was set.
#[track_caller]
pub(crate) fn reports_what_was_set(rig: &Rig, setup: Setup) {
    let (a, b) = rig.ends(setup);
    let mut set = QpAttr::default();
    for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
        let step = a.step(state, &b);
        a.modify(step);
        set = set.merged(&step);
        let mut found = a.query().only(set.mask());
        // Only the destination GID is compared, because a device fills in other parts of the
        // address. `LOCAL_WRITE` means nothing on a QP, so a device need not keep it.
        let route = |attr: &mut QpAttr| attr.av.take().and_then(|av| av.grh).map(|grh| grh.dgid);
        let mut wanted = set;
        assert_eq!(route(&mut found), route(&mut wanted));
        for attr in [&mut found, &mut wanted] {
            attr.access = attr.access.map(|access| access - Access::LOCAL_WRITE);
        }
        // mlx5 withholds these rights while the responder depth is 0 (`set_qpc_atomic_flags`).
        if rig.a.is_hardware() && set.max_dest_rd_atomic.is_none() {
            for attr in [&mut found, &mut wanted] {
                attr.access =
                    attr.access.map(|it| it - Access::REMOTE_READ - Access::REMOTE_ATOMIC);
            }
        }
        assert_eq!(found, wanted);
    }
    a.move_to(QpState::Reset);
    assert_eq!(a.state(), QpState::Reset);
}

/// Returns message lengths on both sides of the first packet boundaries, and with every padding.
pub(crate) fn lengths_around(mtu: Mtu) -> [usize; 12] {
    let mtu = mtu.bytes() as usize;
    [1, 2, 3, 4, 5, mtu - 1, mtu, mtu + 1, 2 * mtu - 1, 2 * mtu, 2 * mtu + 1, 3 * mtu + 2]
}

/// Runs `check` for every MTU that the port supports, with each length from [`lengths_around`].
pub(crate) fn at_every_mtu(rig: &Rig, setup: Setup, check: impl Fn(&End, &End, usize, u8)) {
    for mtu in Mtu::ALL.into_iter().filter(|mtu| *mtu <= rig.a.port_attr.active_mtu) {
        let (a, b) = rig.pair(Setup { mtu, ..setup });
        for (seed, len) in (1..).zip(lengths_around(mtu)) {
            check(&a, &b, len, seed);
        }
    }
}

/// Requires that a send with immediate delivers its data and its immediate value.
#[track_caller]
pub(crate) fn sends_an_immediate(a: &End, b: &End, len: usize) {
    b.recv(1);
    let sent = a.run(SendOp::SendWithImm(0x0102_0304), &[a.mr.filled(0, len, 1)]);
    assert_eq!(sent.opcode, WcOpcode::SEND);
    let wc = b.got(1, len, 1);
    assert_eq!((wc.flags - WcFlags::GRH, wc.imm_or_rkey), (WcFlags::WITH_IMM, 0x0102_0304));
}

/// Requires that a write with immediate lands at its address, and consumes a receive without
/// filling it.
#[track_caller]
pub(crate) fn writes_an_immediate(a: &End, b: &End, len: usize) {
    b.recv_into(1, &[b.mr.sge(0, 8)]);
    let sent = a.run(SendOp::WriteWithImm(b.mr.remote(8), 0xf1f2_f3f4), &[a.mr.filled(0, len, 1)]);
    assert_eq!(sent.opcode, WcOpcode::RDMA_WRITE);
    let wc = b.received(1);
    assert_eq!((wc.opcode, wc.byte_len), (WcOpcode::RECV_RDMA_WITH_IMM, len as u32));
    assert_eq!((wc.flags - WcFlags::GRH, wc.imm_or_rkey), (WcFlags::WITH_IMM, 0xf1f2_f3f4));
    b.mr.untouched(0, 8);
    b.mr.has(8, len, 1);
}

/// Returns four entries in `region`, in descending order of address, that hold `len` bytes
/// together. If `seed` is given, they are filled with its pattern.
pub(crate) fn scattered(region: &Region, len: usize, seed: Option<u8>) -> [Sge; 4] {
    let cuts = [0, 1, len / 3, len - 7, len];
    std::array::from_fn(|piece| {
        let (at, range) = ((3 - piece) * PAGE + 3, cuts[piece]..cuts[piece + 1]);
        if let Some(seed) = seed {
            region.write(at, &pattern(seed, len)[range.clone()]);
        }
        region.sge(at, range.len())
    })
}

/// Returns the bytes that `sges` name in `region`, concatenated.
pub(crate) fn gathered(region: &Region, sges: &[Sge]) -> Vec<u8> {
    let read = |sge: &Sge| region.read((sge.addr - region.info.iova) as usize, sge.length as usize);
    sges.iter().flat_map(read).collect()
}

/// Requires that `op`, which the QP's transport lacks, is refused at the post or fails at the QP.
#[track_caller]
pub(crate) fn refuses_operation(a: &End, op: SendOp) {
    match a.try_post(&[a.wr(1, op, &[a.mr.sge(0, 8)])]) {
        Ok(()) => _ = a.send_ends(1, &[WcStatus::LOC_QP_OP_ERR]),
        refusal => refused_at(refusal, 0, &[EINVAL, EOPNOTSUPP]),
    }
}

/// Posts a send that reaches past its region, and requires that it fails. This takes a UC or UD QP
/// to SQE.
#[track_caller]
pub(crate) fn fail_a_send(a: &End) {
    a.run_fails(SendOp::Send, &[a.mr.sge(a.mr.len - 1, 8)], &[WcStatus::LOC_PROT_ERR]);
}

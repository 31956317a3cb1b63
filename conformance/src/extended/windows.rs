//! Cases for memory windows of both types, and for invalidation.

use WcStatus as S;
use softverbs_api::MwType::{self, Type1, Type2};

use crate::support::*;

cases![
    type_1_opens_its_range,
    type_2_opens_its_range,
    an_unbound_window_opens_nothing,
    a_window_ends_where_it_was_bound,
    a_window_grants_only_its_own_rights,
    a_zero_based_window_counts_from_its_start,
    rebinding_type_1_revokes_the_old_key,
    binding_type_1_to_nothing_revokes_its_key,
    type_1_serves_every_qp_of_its_pd,
    type_2_serves_only_the_qp_that_bound_it,
    type_2_is_not_bound_twice,
    a_local_invalidate_revokes_the_key,
    an_invalidated_window_binds_again,
    a_send_with_invalidate_revokes_the_key,
    a_receive_says_that_it_invalidated,
    type_1_cannot_be_invalidated,
    a_send_that_invalidates_a_wrong_key_fails,
    the_region_must_allow_binding,
    a_writable_window_needs_local_write,
    a_window_must_lie_within_its_region,
    a_window_must_be_in_the_pd_of_its_qp,
    a_region_under_a_window_is_busy,
    freeing_a_window_revokes_its_key,
];

const RIGHTS: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);
const START: usize = 64;
const LEN: usize = 2000;

/// The errors with which a library may refuse a bad bind.
const BAD_BIND: &[i32] = &[EINVAL, libc::EPERM];

/// A connected pair whose second host has a window, and a region with no remote rights of its own.
struct Window {
    a: End,
    b: End,
    kind: MwType,
    mw: MwHandle,
    rkey: u32,
    mr: Region,
}

impl Window {
    fn new(rig: &Rig, kind: MwType) -> Self {
        let type_2 = DeviceCaps::MEM_WINDOW_TYPE_2A | DeviceCaps::MEM_WINDOW_TYPE_2B;
        need_caps(rig, if kind == Type1 { DeviceCaps::MEM_WINDOW } else { type_2 });
        let (a, b) = rig.pair(RC);
        let (mw, rkey) = b.dev.alloc_mw(b.dev.pd, kind).unwrap();
        let mr = b.dev.region(PAGE, Access::LOCAL_WRITE | Access::MW_BIND);
        Self { a, b, kind, mw, rkey, mr }
    }

    fn bound(rig: &Rig, kind: MwType) -> Self {
        let mut this = Self::new(rig, kind);
        this.bind(this.range());
        this
    }

    fn range(&self) -> MwBind {
        let (mr, addr) = (Some(self.mr.info.handle), self.mr.remote(START).addr);
        MwBind { mr, addr, length: LEN as u64, access: RIGHTS }
    }

    fn post_bind(&mut self, bind: MwBind) -> Result<(), Error> {
        if self.kind == Type1 {
            self.rkey = self.b.dev.try_bind(self.b.qp.handle, self.mw, 1, &bind)?;
            return Ok(());
        }
        self.rkey = self.rkey & !0xff | self.rkey.wrapping_add(1) & 0xff;
        let op = SendOp::BindMw { mw: self.mw, rkey: self.rkey, bind };
        Ok(self.b.try_post(&[self.b.wr(1, op, &[])])?)
    }

    #[track_caller]
    fn bind(&mut self, bind: MwBind) {
        self.post_bind(bind).unwrap();
        assert_eq!(self.b.sent(1).opcode, WcOpcode::BIND_MW);
    }

    /// Requires that the bind fails. A library refuses some bad binds at the post, and the device
    /// fails the rest.
    #[track_caller]
    fn bind_fails(&mut self, bind: MwBind) {
        match self.post_bind(bind) {
            Ok(()) => _ = self.b.send_ends(1, &[S::MW_BIND_ERR]),
            refusal => refused(refusal, BAD_BIND),
        }
    }

    fn at(&self, offset: usize) -> RemoteAddr {
        RemoteAddr::new(self.mr.remote(START + offset).addr, self.rkey)
    }

    /// Requires that `a` can write and read the whole window, which starts at `at`.
    #[track_caller]
    fn allows_access(&self, a: &End, at: RemoteAddr) {
        a.run(SendOp::Write(at), &[a.mr.filled(0, LEN, self.rkey as u8)]);
        a.run(SendOp::Read(at), &[a.mr.sge(PAGE, LEN)]);
        a.mr.has(PAGE, LEN, self.rkey as u8);
        self.mr.has(START, LEN, self.rkey as u8);
    }

    #[track_caller]
    fn denies_write(&self, a: &End, at: RemoteAddr) {
        let before = self.mr.read(0, PAGE);
        a.mr.write(0, &[0xff; 8]);
        a.run_fails(SendOp::Write(at), &[a.mr.sge(0, 8)], &[S::REM_ACCESS_ERR]);
        self.mr.holds(0, &before);
    }

    fn another_requester(&self) -> End {
        connect(End::new(&self.a.dev, RC), End::new(&self.b.dev, RC)).0
    }
}

fn type_1_opens_its_range(rig: &Rig) {
    let it = Window::bound(rig, Type1);
    it.allows_access(&it.a, it.at(0));
}

fn type_2_opens_its_range(rig: &Rig) {
    let it = Window::bound(rig, Type2);
    it.allows_access(&it.a, it.at(0));
}

fn an_unbound_window_opens_nothing(rig: &Rig) {
    for kind in [Type1, Type2] {
        let it = Window::new(rig, kind);
        it.denies_write(&it.a, it.at(0));
    }
}

fn a_window_ends_where_it_was_bound(rig: &Rig) {
    for (kind, offset) in [(Type1, LEN as i64 - 7), (Type1, -1), (Type2, LEN as i64 - 7)] {
        let it = Window::bound(rig, kind);
        it.denies_write(&it.a, it.at(0).offset(offset as u64));
    }
}

fn a_window_grants_only_its_own_rights(rig: &Rig) {
    for kind in [Type1, Type2] {
        let mut it = Window::new(rig, kind);
        it.mr = it.b.dev.region(PAGE, RC.access | Access::MW_BIND);
        it.bind(MwBind { access: Access::REMOTE_READ, ..it.range() });
        it.a.run(SendOp::Read(it.at(0)), &[it.a.mr.sge(0, 8)]);
        it.denies_write(&it.a, it.at(0));
    }
}

fn a_zero_based_window_counts_from_its_start(rig: &Rig) {
    let mut it = Window::new(rig, Type2);
    it.bind(MwBind { access: RIGHTS | Access::ZERO_BASED, ..it.range() });
    it.allows_access(&it.a, RemoteAddr::new(0, it.rkey));
}

fn rebinding_type_1_revokes_the_old_key(rig: &Rig) {
    let mut it = Window::bound(rig, Type1);
    let old = it.at(0);
    it.bind(it.range());
    it.allows_access(&it.a, it.at(0));
    it.denies_write(&it.a, old);
}

fn binding_type_1_to_nothing_revokes_its_key(rig: &Rig) {
    let mut it = Window::bound(rig, Type1);
    let old = it.at(0);
    it.bind(MwBind { length: 0, ..it.range() });
    it.denies_write(&it.a, old);
    it.b.dev.dereg_mr(it.mr.info.handle).unwrap();
}

fn type_1_serves_every_qp_of_its_pd(rig: &Rig) {
    let it = Window::bound(rig, Type1);
    it.allows_access(&it.another_requester(), it.at(0));
}

fn type_2_serves_only_the_qp_that_bound_it(rig: &Rig) {
    let it = Window::bound(rig, Type2);
    it.denies_write(&it.another_requester(), it.at(0));
}

fn type_2_is_not_bound_twice(rig: &Rig) {
    let mut it = Window::bound(rig, Type2);
    it.bind_fails(it.range());
}

fn invalidated(rig: &Rig) -> Window {
    let it = Window::bound(rig, Type2);
    assert_eq!(it.b.run(SendOp::LocalInv(it.rkey), &[]).opcode, WcOpcode::LOCAL_INV);
    it
}

fn a_local_invalidate_revokes_the_key(rig: &Rig) {
    let it = invalidated(rig);
    it.denies_write(&it.a, it.at(0));
}

fn an_invalidated_window_binds_again(rig: &Rig) {
    let mut it = invalidated(rig);
    it.bind(it.range());
    it.allows_access(&it.a, it.at(0));
}

fn a_send_with_invalidate_revokes_the_key(rig: &Rig) {
    for len in [8, 3000] {
        let it = Window::bound(rig, Type2);
        it.b.recv(1);
        it.a.run(SendOp::SendWithInv(it.rkey), &[it.a.mr.filled(0, len, 1)]);
        let wc = it.b.got(1, len, 1);
        assert_eq!(wc.imm_or_rkey, it.rkey);
        it.denies_write(&it.a, it.at(0));
    }
}

fn a_receive_says_that_it_invalidated(rig: &Rig) {
    let it = Window::bound(rig, Type2);
    it.b.recv(1);
    it.a.run(SendOp::SendWithInv(it.rkey), &[]);
    let flags = it.b.received(1).flags - WcFlags::GRH;
    assert!(flags == WcFlags::WITH_INV, "the flags are {flags}; wanted WITH_INV");
}

/// Devices differ in the status that they give for a key that cannot be invalidated.
fn type_1_cannot_be_invalidated(rig: &Rig) {
    let it = Window::bound(rig, Type1);
    let statuses = [S::MW_BIND_ERR, S::LOC_PROT_ERR, S::LOC_QP_OP_ERR];
    it.b.run_fails(SendOp::LocalInv(it.rkey), &[], &statuses);
    it.allows_access(&it.another_requester(), it.at(0));
}

/// A real responder may acknowledge the send before it tries to invalidate, so that only the
/// receive fails. Soft-RoCE does so on purpose (`RESPST_ERR_INVALIDATE_RKEY`).
fn a_send_that_invalidates_a_wrong_key_fails(rig: &Rig) {
    let it = Window::bound(rig, Type2);
    it.b.recv(1);
    let naks = [S::REM_ACCESS_ERR, S::REM_INV_REQ_ERR, S::REM_OP_ERR];
    let statuses = rig.b.accepted(&naks, &[S::SUCCESS]);
    it.a.run_fails(SendOp::SendWithInv(wrong_key(it.rkey)), &[], &statuses);
    assert_ne!(it.b.dev.next(it.b.recv_cq).status, S::SUCCESS);
}

/// Requires that a bind of either type fails after `spoil` has changed the window or its region.
#[track_caller]
fn bind_fails_after(rig: &Rig, spoil: impl Fn(&mut Window)) {
    for kind in [Type1, Type2] {
        let mut it = Window::new(rig, kind);
        spoil(&mut it);
        it.bind_fails(it.range());
    }
}

fn the_region_must_allow_binding(rig: &Rig) {
    bind_fails_after(rig, |it| it.mr = it.b.dev.region(PAGE, RC.access));
}

fn a_writable_window_needs_local_write(rig: &Rig) {
    bind_fails_after(rig, |it| it.mr = it.b.dev.region(PAGE, Access::MW_BIND));
}

/// mlx5 does not check the range at the bind (`set_bind_wr`). If a real device takes the bind, a
/// peer must still be unable to reach past the region.
fn a_window_must_lie_within_its_region(rig: &Rig) {
    for kind in [Type1, Type2] {
        let (mut it, end) = (Window::new(rig, kind), START + LEN - 1);
        let (memory, access) = (Memory::new(PAGE), Access::LOCAL_WRITE | Access::MW_BIND);
        let dev = &it.b.dev;
        it.mr = dev.try_register(dev.pd, &memory.part(0, end), access, Iova::Pointer).unwrap();
        if let refusal @ Err(_) = it.post_bind(it.range()) {
            refused(refusal, BAD_BIND);
            continue;
        }
        let wc = it.b.dev.next(it.b.send_cq);
        if wc.status == S::SUCCESS && rig.b.is_hardware() {
            let write = SendOp::Write(it.at(LEN - 1));
            it.a.run_fails(write, &[it.a.mr.filled(0, 1, 1)], &[S::REM_ACCESS_ERR]);
            memory.untouched(end, 1);
        } else {
            check_status(Queue::Send, wc.status, &[S::MW_BIND_ERR], || format!("{kind:?}"));
        }
    }
}

fn a_window_must_be_in_the_pd_of_its_qp(rig: &Rig) {
    bind_fails_after(rig, |it| {
        (it.mw, it.rkey) = it.b.dev.alloc_mw(it.b.dev.alloc_pd().unwrap(), it.kind).unwrap();
    });
}

fn a_region_under_a_window_is_busy(rig: &Rig) {
    let it = Window::bound(rig, Type1);
    refused(it.b.dev.dereg_mr(it.mr.info.handle), &[EBUSY, EINVAL]);
    it.allows_access(&it.a, it.at(0));
    it.b.dev.dealloc_mw(it.mw).unwrap();
    it.b.dev.dereg_mr(it.mr.info.handle).unwrap();
}

fn freeing_a_window_revokes_its_key(rig: &Rig) {
    for kind in [Type1, Type2] {
        let it = Window::bound(rig, kind);
        it.b.dev.dealloc_mw(it.mw).unwrap();
        refused(it.b.dev.dealloc_mw(it.mw), &[EINVAL]);
        it.denies_write(&it.a, it.at(0));
    }
}

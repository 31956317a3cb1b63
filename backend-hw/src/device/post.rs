//! Posting. Requests are converted in batches on the stack, so nothing is allocated.

use std::ffi::c_int;
use std::ptr::null_mut;

use parking_lot::MappedRwLockReadGuard;
use smallvec::SmallVec;
use softverbs_abi::c::*;
use softverbs_abi::convert::{Pointers, mw_bind_to_c, recv_wr_to_c, send_wr_to_c};
use softverbs_api::raw::*;
use softverbs_api::*;

use super::Device;
use super::object::{Handle, Held, Qp};
use crate::failure::Verb;

/// The most requests that one call of the driver, and so one doorbell, posts.
const BATCH: usize = 32;

const SEND: Verb = Verb(
    "post_send",
    "the QP is not ready to send, its transport lacks the operation, or the request has more \
     entries or inline data than it allows",
);
const BAD_RECV: &str = "the QP is in RESET, or the request has more entries than the queue allows";

fn bad(index: usize) -> impl Fn(Error) -> BadWr {
    move |error| BadWr { index, error }
}

/// Holds the objects that a batch points to until the driver has read them.
struct Referents<'a> {
    device: &'a Device,
    held: SmallVec<[MappedRwLockReadGuard<'a, ()>; 3 * BATCH]>,
}

/// What Soft-RoCE is given as the region of a bind that has none: it reads only the lkey.
static NO_REGION: [u64; size_of::<ibv_mr>() / 8] = [0; _];

impl<'a> Referents<'a> {
    #[inline]
    fn new(device: &'a Device) -> Self {
        Self { device, held: SmallVec::new() }
    }

    fn hold<H: Handle, T>(&mut self, handle: H, raw: fn(&H::Object) -> *mut T) -> Result<*mut T>
    where
        H::Object: 'a,
    {
        let object: Held<'a, H> = self.device.get(Verb::plain(""), handle)?;
        let pointer = raw(&object);
        self.held.push(MappedRwLockReadGuard::map(object, |_| &()));
        Ok(pointer)
    }
}

impl Pointers for Referents<'_> {
    fn ah(&mut self, ah: AhHandle) -> Result<*mut ibv_ah> {
        self.hold(ah, |ah| ah.0)
    }

    fn mw(&mut self, mw: MwHandle) -> Result<*mut ibv_mw> {
        self.hold(mw, |mw| mw.0)
    }

    fn mr(&mut self, mr: Option<MrHandle>) -> Result<*mut ibv_mr> {
        match mr {
            Some(mr) => self.hold(mr, |mr| mr.raw.0),
            None if self.device.soft_roce => Ok(NO_REGION.as_ptr().cast_mut().cast()),
            None => Ok(null_mut()),
        }
    }
}

/// Links `batch` into a C list through `next`, and posts it. `start` is its first request's index.
///
/// # Safety
///
/// `next` gives the address of the link in the request that it is given.
#[inline]
unsafe fn post_batch<W>(
    verb: Verb,
    (start, batch): (usize, &mut [W]),
    next: impl Fn(*mut W) -> *mut *mut W,
    post: impl FnOnce(*mut W, &mut *mut W) -> c_int,
) -> Result<(), BadWr> {
    if batch.is_empty() {
        return Ok(());
    }
    let first = batch.as_mut_ptr();
    for at in 1..batch.len() {
        // SAFETY: both requests are in the batch.
        unsafe { *next(first.add(at - 1)) = first.add(at) };
    }
    let mut refused = null_mut();
    verb.status(post(first, &mut refused)).map_err(|error| {
        // Soft-RoCE names no request when it refuses a whole list.
        let at = refused.addr().saturating_sub(first.addr()) / size_of::<W>();
        BadWr { index: start + at.min(batch.len() - 1), error }
    })
}

/// Posts receives through `post`, which passes a list on to the driver.
#[inline]
fn post_receives(
    verb: Verb,
    wrs: &[RecvWr<'_>],
    post: impl Fn(*mut ibv_recv_wr, &mut *mut ibv_recv_wr) -> c_int,
) -> Result<(), BadWr> {
    let mut batch = SmallVec::<[ibv_recv_wr; BATCH]>::new();
    for (number, wrs) in wrs.chunks(BATCH).enumerate() {
        batch.clear();
        batch.extend(wrs.iter().map(recv_wr_to_c));
        // SAFETY: `next` is the link.
        unsafe { post_batch(verb, (number * BATCH, &mut batch), |wr| &raw mut (*wr).next, &post) }?;
    }
    Ok(())
}

impl Device {
    #[inline]
    fn sender(&self, verb: Verb, qp: QpHandle) -> Result<Held<'_, QpHandle>> {
        let qp = self.get(verb, qp)?;
        if qp.qp_type == QpType::XrcRecv {
            return Err(verb.invalid("an XRC receive QP has no send queue"));
        }
        // Soft-RoCE refuses such a post too, but only at the doorbell, and carries it out in RTS when its
        // buffer has been handed back.
        // SAFETY: the QP is held.
        if self.soft_roce && unsafe { (*qp.raw.0).state } < IBV_QPS_RTS {
            return Err(verb.invalid("the QP has not reached RTS"));
        }
        Ok(qp)
    }

    /// # Safety
    ///
    /// As for [`Verbs::post_send`].
    #[inline]
    pub(super) unsafe fn send(&self, qp: QpHandle, wrs: &[SendWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: the caller's promise.
        let result = unsafe { self.send_list(qp, wrs) };
        // Drivers name a type 2 window by the rkey in it, which C programs must keep up to date.
        for wr in &wrs[..result.as_ref().err().map_or(wrs.len(), |bad| bad.index)] {
            if let SendOp::BindMw { mw, rkey, .. } = wr.op
                && let Ok(held) = self.get_mut(SEND, mw)
            {
                let mw = held.0;
                // SAFETY: the window is held exclusively.
                unsafe { (*mw).rkey = (*mw).rkey & !0xff | rkey & 0xff };
            }
        }
        result
    }

    /// # Safety
    ///
    /// As for [`Verbs::post_send`].
    #[inline]
    unsafe fn send_list(&self, qp: QpHandle, wrs: &[SendWr<'_>]) -> Result<(), BadWr> {
        let qp = self.sender(SEND, qp).map_err(bad(0))?;
        if let Some((builder, ops)) = &qp.extended {
            // SAFETY: the QP is held, and the caller vouches for the buffers.
            return unsafe { self.send_extended(&qp, builder.0, *ops, wrs) }.map_err(bad(0));
        }
        // SAFETY: the context is open.
        let post = SEND.provided(unsafe { (*self.context.0).ops.post_send }).map_err(bad(0))?;
        for (number, wrs) in wrs.chunks(BATCH).enumerate() {
            let start = number * BATCH;
            let mut referents = Referents::new(self);
            let mut batch = SmallVec::<[ibv_send_wr; BATCH]>::new();
            let converted = wrs.iter().try_for_each(|wr| {
                if matches!(wr.op, SendOp::AtomicWrite(..)) {
                    return Err(
                        SEND.invalid("an atomic write needs a QP that declares it in send_ops")
                    );
                }
                batch.push(send_wr_to_c(wr, qp.qp_type, &mut referents).map_err(SEND.blame())?);
                Ok(())
            });
            // SAFETY: the QP and the referents are held, and the caller vouches for the buffers.
            unsafe {
                let post = |list, refused: &mut _| post(qp.raw.0, list, refused);
                post_batch(SEND, (start, &mut batch), |wr| &raw mut (*wr).next, post)?;
            }
            converted.map_err(bad(start + batch.len()))?;
        }
        Ok(())
    }

    /// Posts through the `ibv_wr_*` builder: all of the requests, or none.
    ///
    /// # Safety
    ///
    /// `builder` is that of `qp`, and the rest is as for [`Verbs::post_send`].
    unsafe fn send_extended(
        &self,
        qp: &Qp,
        builder: *mut ibv_qp_ex,
        ops: SendOps,
        wrs: &[SendWr<'_>],
    ) -> Result<()> {
        if let Some(wr) = wrs.iter().find(|wr| !ops.contains(wr.op.flag())) {
            return Err(
                SEND.invalid(format!("{} is not among the QP's send_ops, {ops}", wr.op.flag()))
            );
        }
        // SAFETY: the caller's promise. A list that is started is completed or aborted.
        unsafe {
            let steps = (*builder).wr_start.zip((*builder).wr_complete).zip((*builder).wr_abort);
            let ((start, complete), abort) = SEND.provided(steps)?;
            start(builder);
            // The driver has read a request's objects by the time its setters return.
            let built = wrs.iter().try_for_each(|wr| {
                let mut referents = Referents::new(self);
                let c = send_wr_to_c(wr, qp.qp_type, &mut referents).map_err(SEND.blame())?;
                SEND.provided(build(builder, qp.qp_type, wr, &c))
            });
            built.inspect_err(|_| abort(builder))?;
            SEND.status(complete(builder))
        }
    }

    /// # Safety
    ///
    /// As for [`Verbs::post_recv`].
    #[inline]
    pub(super) unsafe fn receive(&self, qp: QpHandle, wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        const VERB: Verb = Verb("post_recv", BAD_RECV);
        let qp = self.get(VERB, qp).map_err(bad(0))?;
        if !qp.has_recv_queue {
            return Err(bad(0)(
                VERB.invalid("the QP has no receive queue of its own; post to the SRQ"),
            ));
        }
        // SAFETY: the QP is held, and the caller vouches for the buffers.
        unsafe {
            let post = VERB.provided((*self.context.0).ops.post_recv).map_err(bad(0))?;
            post_receives(VERB, wrs, |list, refused| post(qp.raw.0, list, refused))
        }
    }

    /// # Safety
    ///
    /// As for [`Verbs::post_srq_recv`].
    #[inline]
    pub(super) unsafe fn receive_shared(
        &self,
        srq: SrqHandle,
        wrs: &[RecvWr<'_>],
    ) -> Result<(), BadWr> {
        const VERB: Verb =
            Verb("post_srq_recv", "the request has more entries than the SRQ allows");
        let srq = self.get(VERB, srq).map_err(bad(0))?;
        // SAFETY: the SRQ is held, and the caller vouches for the buffers.
        unsafe {
            let post = VERB.provided((*self.context.0).ops.post_srq_recv).map_err(bad(0))?;
            post_receives(VERB, wrs, |list, refused| post(srq.0, list, refused))
        }
    }

    /// # Safety
    ///
    /// As for [`Verbs::bind_mw`].
    pub(super) unsafe fn bind(
        &self,
        qp: QpHandle,
        mw: MwHandle,
        wr_id: u64,
        flags: SendFlags,
        bind: &MwBind,
    ) -> Result<u32> {
        const VERB: Verb = Verb(
            "bind_mw",
            "the QP is not ready to send, or the rights do not suit a type 1 window",
        );
        let qp = self.sender(VERB, qp)?;
        if qp.qp_type == QpType::Ud {
            return Err(VERB.invalid("a UD QP cannot bind windows"));
        }
        let mut referents = Referents::new(self);
        let bind_info = mw_bind_to_c(bind, &mut referents).map_err(VERB.blame())?;
        // The driver stores the new rkey in the window.
        let mw = self.get_mut(VERB, mw)?;
        // SAFETY: the QP, the window and the region are held; the caller vouches for the range.
        unsafe {
            if (*mw.0).type_ != IBV_MW_TYPE_1 {
                return Err(VERB.invalid("a type 2 window is bound by a work request"));
            }
            if bind.mr.is_some() && (*bind_info.mr).pd != (*mw.0).pd {
                let why = "the window and the region are of different PDs";
                return Err(Error::from_errno(libc::EPERM, why).in_verb(VERB.0));
            }
            let mut c = ibv_mw_bind { wr_id, send_flags: flags.bits(), bind_info };
            VERB.status(VERB.provided((*self.context.0).ops.bind_mw)?(qp.raw.0, mw.0, &mut c))?;
            Ok((*mw.0).rkey)
        }
    }
}

/// Adds `wr`, whose C form is `c`, to a started list; `None` if the driver lacks a call for it.
///
/// # Safety
///
/// `qp` is a live builder of a QP of `qp_type`, and what the request points to is live.
unsafe fn build(
    qp: *mut ibv_qp_ex,
    qp_type: QpType,
    wr: &SendWr<'_>,
    c: &ibv_send_wr,
) -> Option<()> {
    // SAFETY: the caller's promise; `c` has the members of its operation and of a UD address set.
    unsafe {
        ((*qp).wr_id, (*qp).wr_flags) = (c.wr_id, c.send_flags);
        match wr.op {
            SendOp::Send => (*qp).wr_send?(qp),
            SendOp::SendWithImm(_) => (*qp).wr_send_imm?(qp, c.imm_data),
            SendOp::SendWithInv(rkey) => (*qp).wr_send_inv?(qp, rkey),
            SendOp::Write(at) => (*qp).wr_rdma_write?(qp, at.rkey, at.addr),
            SendOp::WriteWithImm(at, _) => {
                (*qp).wr_rdma_write_imm?(qp, at.rkey, at.addr, c.imm_data)
            }
            SendOp::Read(at) => (*qp).wr_rdma_read?(qp, at.rkey, at.addr),
            SendOp::CompareSwap { remote, compare, swap } => {
                (*qp).wr_atomic_cmp_swp?(qp, remote.rkey, remote.addr, compare, swap);
            }
            SendOp::FetchAdd(at, add) => (*qp).wr_atomic_fetch_add?(qp, at.rkey, at.addr, add),
            SendOp::AtomicWrite(at, value) => {
                (*qp).wr_atomic_write?(qp, at.rkey, at.addr, value.as_ptr().cast());
            }
            SendOp::LocalInv(rkey) => (*qp).wr_local_inv?(qp, rkey),
            SendOp::BindMw { rkey, .. } => {
                (*qp).wr_bind_mw?(qp, c.bind_mw.mw, rkey, &c.bind_mw.bind_info)
            }
            _ => return None,
        }
        if matches!(wr.op, SendOp::AtomicWrite(..) | SendOp::LocalInv(_) | SendOp::BindMw { .. }) {
            return Some(());
        }
        match qp_type {
            QpType::Ud => {
                (*qp).wr_set_ud_addr?(qp, c.wr.ud.ah, c.wr.ud.remote_qpn, c.wr.ud.remote_qkey)
            }
            QpType::XrcSend => (*qp).wr_set_xrc_srqn?(qp, c.remote_srqn),
            _ => {}
        }
        let piece = |sge: &Sge| ibv_data_buf {
            addr: std::ptr::with_exposed_provenance_mut(sge.addr as usize),
            length: sge.length as usize,
        };
        match (wr.sges, wr.flags.contains(SendFlags::INLINE)) {
            ([sge], false) => (*qp).wr_set_sge?(qp, sge.lkey, sge.addr, sge.length),
            ([sge], true) => (*qp).wr_set_inline_data?(qp, piece(sge).addr, piece(sge).length),
            (sges, false) => (*qp).wr_set_sge_list?(qp, sges.len(), c.sg_list),
            (sges, true) => {
                let pieces: SmallVec<[_; 64]> = sges.iter().map(piece).collect();
                (*qp).wr_set_inline_data_list?(qp, pieces.len(), pieces.as_ptr());
            }
        }
        Some(())
    }
}

//! Shared receive queues.

use std::sync::Arc;

use super::book::Book;
use super::ledger::Ledger;
use super::post::RecvQueue;
use super::{Context, Cq, Pd, PostError, Xrcd, destroyed};
use crate::raw::{BadWr, RecvWr, SrqDesc, SrqHandle, SrqInfo};
use crate::{Buffers, Result, SrqAttr, Writable};

/// A receive queue that many QPs draw from. Each receive completes on the CQ of the QP that took it.
///
/// Before you reset or drop such a QP, move it to Error, wait for `QP_LAST_WQE_REACHED` and empty its
/// CQ. Otherwise the receives that it had taken may stay with the SRQ until that is dropped. So do
/// those whose completions were lost when a CQ overran.
#[doc(alias = "ibv_srq")]
#[derive(Clone)]
pub struct Srq(Arc<Inner>);

struct Inner {
    pd: Pd,
    info: SrqInfo,
    ledger: Ledger,
    _xrc: Option<(Xrcd, Cq)>,
}

object!(Srq: info);

impl Pd {
    /// Makes a shared receive queue.
    #[doc(alias = "ibv_create_srq")]
    pub fn create_srq(&self, attr: SrqAttr) -> Result<Srq> {
        Srq::new(self, attr, None)
    }
}

impl Srq {
    pub(super) fn new(pd: &Pd, attr: SrqAttr, xrc: Option<(Xrcd, Cq)>) -> Result<Self> {
        let mut desc = SrqDesc::new(pd.handle(), attr);
        desc.xrc = xrc.as_ref().map(|(xrcd, cq)| (xrcd.handle(), cq.handle()));
        let info = pd.context().raw().create_srq(&desc)?;
        let ledger = Ledger::new(pd.context(), Book::loose(info.attr.max_wr));
        Ok(Self(Arc::new(Inner { pd: pd.clone(), info, ledger, _xrc: xrc })))
    }

    /// As [`Qp::post_recv`](super::Qp::post_recv).
    #[doc(alias = "ibv_post_srq_recv")]
    #[inline(always)]
    pub fn post_recv(&self, tag: u64, into: impl Writable) -> Result<(), PostError<Buffers>> {
        self.receive(tag, into.into())
    }

    /// As [`Qp::post_recv_list`](super::Qp::post_recv_list).
    pub fn post_recv_list(&self, list: &mut Vec<(u64, Buffers)>) -> Result<(), PostError> {
        self.receive_list(list)
    }

    /// As [`Qp::post_recv_raw`](super::Qp::post_recv_raw).
    ///
    /// # Safety
    ///
    /// As for [`Verbs::post_recv`](crate::raw::Verbs::post_recv).
    pub unsafe fn post_recv_raw(&self, wr: &RecvWr<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.receive_raw(wr) }
    }

    /// Its size and limit.
    #[doc(alias = "ibv_query_srq")]
    pub fn query(&self) -> Result<SrqAttr> {
        self.context().raw().query_srq(self.handle())
    }

    /// Asks for one `SRQ_LIMIT_REACHED` event when fewer than `limit` receives are left.
    #[doc(alias = "ibv_modify_srq")]
    pub fn arm(&self, limit: u32) -> Result<()> {
        self.context().raw().modify_srq(self.handle(), None, Some(limit))
    }

    /// Makes it hold at least `max_wr` receives.
    #[doc(alias = "ibv_modify_srq")]
    pub fn resize(&self, max_wr: u32) -> Result<()> {
        self.context().raw().modify_srq(self.handle(), Some(max_wr), None)
    }

    /// The number that senders name it by, if it is an XRC SRQ.
    #[doc(alias = "ibv_get_srq_num")]
    pub fn srq_num(&self) -> Option<u32> {
        self.0.info.srq_num
    }

    /// The context that it was made in.
    #[inline]
    pub fn context(&self) -> &Context {
        self.0.pd.context()
    }

    /// Its name in [`Context::verbs`].
    #[inline]
    pub fn handle(&self) -> SrqHandle {
        self.0.info.handle
    }
}

impl RecvQueue for Srq {
    #[inline]
    fn parts(&self) -> (&Context, &Ledger) {
        (self.context(), &self.0.ledger)
    }

    #[inline]
    unsafe fn submit(&self, wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: the caller's promise.
        unsafe { self.context().raw().post_srq_recv(self.handle(), wrs) }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let context = self.pd.context();
        self.ledger.close(context, destroyed(context.raw().destroy_srq(self.info.handle)));
    }
}

//! Shared receive queues.

use std::sync::Arc;

use super::post::RecvQueue;
use super::shared_wr_table::SharedWrTable;
use super::wr_table::WrTable;
use super::{Context, Cq, Pd, PostError, Xrcd, destroyed};
use crate::raw::{BadWr, Element, RecvWr, SrqDesc, SrqHandle, SrqInfo};
use crate::{Buffers, Result, SrqAttr, Writable};

/// A shared receive queue, from which many QPs take their receives. Each receive completes on the
/// CQ of the QP that consumed it.
///
/// A receive that a QP has taken belongs to that QP. [`Qp::reset`](super::Qp::reset) returns its
/// buffers, and dropping the QP drops them. Both first move the QP to the error state, and wait up
/// to 100 ms for `QP_LAST_WQE_REACHED`. If the device does not raise that event, only the first
/// such call of a context waits. The other QPs' completions stay in the CQ.
///
/// A receive for which the device writes no completion keeps its buffers until the SRQ is dropped.
/// That happens in a CQ overrun, and on recent Soft-RoCE if the QP stops in the middle of a send.
#[doc(alias = "ibv_srq")]
#[derive(Clone)]
pub struct Srq(Arc<Inner>);

struct Inner {
    pd: Pd,
    info: SrqInfo,
    table: SharedWrTable,
    _xrc: Option<(Xrcd, Cq)>,
}

object!(Srq: info);

impl Pd {
    /// Creates a shared receive queue.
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
        let table = SharedWrTable::new(pd.context(), WrTable::unordered(info.attr.max_wr));
        Ok(Self(Arc::new(Inner { pd: pd.clone(), info, table, _xrc: xrc })))
    }

    /// Posts a receive, in the same way as [`Qp::post_recv`](super::Qp::post_recv).
    #[doc(alias = "ibv_post_srq_recv")]
    #[inline]
    pub fn post_recv(&self, tag: u64, into: impl Writable) -> Result<(), PostError<Buffers>> {
        self.receive(tag, into.into())
    }

    /// Posts several receives, in the same way as
    /// [`Qp::post_recv_list`](super::Qp::post_recv_list).
    pub fn post_recv_list(&self, list: &mut Vec<(u64, Buffers)>) -> Result<(), PostError> {
        self.receive_list(list)
    }

    /// Queries the SRQ's size and limit.
    #[doc(alias = "ibv_query_srq")]
    pub fn query(&self) -> Result<SrqAttr> {
        self.context().raw().query_srq(self.handle())
    }

    /// Arms the limit event. The SRQ raises `SRQ_LIMIT_REACHED` once, when it holds fewer than
    /// `limit` receives.
    #[doc(alias = "ibv_modify_srq")]
    pub fn arm(&self, limit: u32) -> Result<()> {
        self.context().raw().modify_srq(self.handle(), None, Some(limit))
    }

    /// Resizes the SRQ to hold at least `max_wr` receives.
    #[doc(alias = "ibv_modify_srq")]
    pub fn resize(&self, max_wr: u32) -> Result<()> {
        self.context().raw().modify_srq(self.handle(), Some(max_wr), None)
    }

    /// Returns the number that senders use to address an XRC SRQ, or `None` for an ordinary SRQ.
    #[doc(alias = "ibv_get_srq_num")]
    pub fn srq_num(&self) -> Option<u32> {
        self.0.info.srq_num
    }

    /// Returns the context that the SRQ was created in.
    #[inline]
    pub fn context(&self) -> &Context {
        self.0.pd.context()
    }

    /// Returns the raw handle, for calls on [`Context::verbs`].
    #[inline]
    pub fn handle(&self) -> SrqHandle {
        self.0.info.handle
    }
}

impl RecvQueue for Srq {
    #[inline]
    fn parts(&self) -> (&Context, &SharedWrTable) {
        (self.context(), &self.0.table)
    }

    #[inline]
    unsafe fn submit(&self, wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: the caller upholds the contract of `post_recv`.
        unsafe { self.context().raw().post_srq_recv(self.handle(), wrs) }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let context = self.pd.context();
        context.event_queue().remove(Element::Srq(self.info.handle));
        drop(self.table.close(context, destroyed(context.raw().destroy_srq(self.info.handle))));
    }
}

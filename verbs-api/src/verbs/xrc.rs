//! XRC domains, and the QPs and SRQs that belong to them.

use std::sync::Arc;

use super::{Context, Cq, Pd, Qp, Srq, destroyed};
use crate::raw::{QpDesc, QpInfo, XrcdDesc, XrcdHandle};
use crate::{QpCap, QpType, Result, SrqAttr};

/// An XRC domain. A request that arrives on any of the domain's receive QPs may target any of its
/// SRQs.
///
/// The sending end is an ordinary [`Qp`] of type [`QpType::XrcSend`].
#[doc(alias = "ibv_xrcd")]
#[derive(Clone)]
pub struct Xrcd(Arc<Inner>);

struct Inner {
    context: Context,
    handle: XrcdHandle,
}

object!(Xrcd: handle);

impl Context {
    /// Opens an XRC domain. Pass `XrcdDesc::default()` to create a private one.
    #[doc(alias = "ibv_open_xrcd")]
    pub fn open_xrcd(&self, desc: &XrcdDesc<'_>) -> Result<Xrcd> {
        let handle = self.raw().open_xrcd(desc)?;
        Ok(Xrcd(Arc::new(Inner { context: self.clone(), handle })))
    }
}

impl Xrcd {
    /// Creates an XRC receive QP in the RESET state. The QP has no queues of its own.
    pub fn create_qp(&self) -> Result<Qp> {
        let desc = QpDesc::new(QpType::XrcRecv, QpCap::new(0, 0)).xrcd(self.handle());
        Ok(self.wrap(self.0.context.raw().create_qp(&desc)?))
    }

    /// Opens another handle to an existing receive QP of the domain. The QP exists until all its
    /// handles are dropped.
    #[doc(alias = "ibv_open_qp")]
    pub fn open_qp(&self, qp_num: u32) -> Result<Qp> {
        Ok(self.wrap(self.0.context.raw().open_qp(self.handle(), qp_num)?))
    }

    fn wrap(&self, info: QpInfo) -> Qp {
        Qp::new(&self.0.context, info, None, Box::new(self.clone()))
    }

    /// Creates an XRC SRQ. Its buffers must be registered in `pd`, and its receives complete on
    /// `cq`.
    #[doc(alias = "ibv_create_srq_ex")]
    pub fn create_srq(&self, pd: &Pd, cq: &Cq, attr: SrqAttr) -> Result<Srq> {
        self.0.context.check_same(pd.context(), "PD", "create_srq")?;
        self.0.context.check_same(cq.context(), "CQ", "create_srq")?;
        Srq::new(pd, attr, Some((self.clone(), cq.clone())))
    }

    /// Returns the raw handle, for calls on [`Context::verbs`].
    pub fn handle(&self) -> XrcdHandle {
        self.0.handle
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        destroyed(self.context.raw().close_xrcd(self.handle));
    }
}

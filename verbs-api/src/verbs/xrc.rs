//! XRC domains, and the QPs and SRQs that live in them.

use std::sync::Arc;

use super::{Context, Cq, Pd, Qp, Srq, destroyed};
use crate::raw::{QpDesc, QpInfo, XrcdDesc, XrcdHandle};
use crate::{QpCap, QpType, Result, SrqAttr};

/// An XRC domain: a request that reaches any of its receive QPs may name any of its SRQs.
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
    /// Opens an XRC domain; `XrcdDesc::default()` makes a private one.
    #[doc(alias = "ibv_open_xrcd")]
    pub fn open_xrcd(&self, desc: &XrcdDesc<'_>) -> Result<Xrcd> {
        let handle = self.raw().open_xrcd(desc)?;
        Ok(Xrcd(Arc::new(Inner { context: self.clone(), handle })))
    }
}

impl Xrcd {
    /// Makes a receive QP, in RESET. It has no queues of its own.
    pub fn create_qp(&self) -> Result<Qp> {
        let desc = QpDesc::new(QpType::XrcRecv, QpCap::new(0, 0)).xrcd(self.handle());
        Ok(self.wrap(self.0.context.raw().create_qp(&desc)?))
    }

    /// Takes a share in a receive QP of the domain, which lives until all shares are dropped.
    #[doc(alias = "ibv_open_qp")]
    pub fn open_qp(&self, qp_num: u32) -> Result<Qp> {
        Ok(self.wrap(self.0.context.raw().open_qp(self.handle(), qp_num)?))
    }

    fn wrap(&self, info: QpInfo) -> Qp {
        Qp::new(&self.0.context, info, QpType::XrcRecv, Box::new(self.clone()))
    }

    /// Makes an SRQ whose buffers are of `pd`, and whose receives complete on `cq`.
    #[doc(alias = "ibv_create_srq_ex")]
    pub fn create_srq(&self, pd: &Pd, cq: &Cq, attr: SrqAttr) -> Result<Srq> {
        self.0.context.owns(pd.context(), "PD", "create_srq")?;
        self.0.context.owns(cq.context(), "CQ", "create_srq")?;
        Srq::new(pd, attr, Some((self.clone(), cq.clone())))
    }

    /// Its name in [`Context::verbs`].
    pub fn handle(&self) -> XrcdHandle {
        self.0.handle
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        destroyed(self.context.raw().close_xrcd(self.handle));
    }
}

//! Memory windows.

use std::sync::Arc;

use parking_lot::Mutex;

use super::wr_table::KeepAlive;
use super::{Pd, Qp, destroyed};
use crate::raw::{MwBind, MwHandle, SendOp, SendWr};
use crate::{Access, MwType, RemoteAddr, Result, SendFlags, SharedRegion};

/// A memory window. It gives peers access to a range of a [`SharedRegion`] under a separate rkey,
/// which can be revoked.
///
/// A bind keeps its region alive until a later bind or unbind of the window has completed
/// successfully.
#[doc(alias = "ibv_mw")]
#[derive(Clone)]
pub struct Window(Arc<Inner>);

struct Inner {
    pd: Pd,
    handle: MwHandle,
    mw_type: MwType,
    /// The rkey and sequence number of the most recently posted bind or unbind.
    last: Mutex<(u32, u64)>,
    /// The regions that the window might be bound to, each with the sequence number of its latest
    /// bind. There can be several, because a request that fails or whose QP is destroyed may leave
    /// the previous binding in place.
    regions: Mutex<Vec<(u64, SharedRegion)>>,
}

/// A bind or unbind in flight.
struct PendingBind {
    window: Window,
    number: u64,
    _region: Option<SharedRegion>,
}

impl KeepAlive for PendingBind {
    fn succeeded(&self) {
        self.window.0.regions.lock().retain(|(number, _)| *number >= self.number);
    }
}

object!(Window: handle, mw_type);

impl Pd {
    /// Allocates an unbound memory window.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn alloc_window(&self, mw_type: MwType) -> Result<Window> {
        let (handle, rkey) = self.context().raw().alloc_mw(self.handle(), mw_type)?;
        let (last, regions) = (Mutex::new((rkey, 0)), Mutex::default());
        Ok(Window(Arc::new(Inner { pd: self.clone(), handle, mw_type, last, regions })))
    }
}

impl Window {
    /// Posts a request on `qp` that binds the window to `to`, and returns the address and rkey for
    /// peers.
    ///
    /// Peers can use them once the request has completed. Its completion carries `tag`. The region
    /// must have been registered with `MW_BIND`. A type 2 window that is bound must be unbound
    /// first.
    #[doc(alias = "ibv_bind_mw", alias = "ibv_wr_bind_mw")]
    pub fn bind(&self, qp: &Qp, tag: u64, to: &SharedRegion, access: Access) -> Result<RemoteAddr> {
        self.0.pd.context().check_same(to.pd().context(), "region", "bind_mw")?;
        let (addr, length) = (to.remote().addr, to.len() as u64);
        let bind = MwBind { mr: Some(to.handle()), addr, length, access };
        let rkey = self.post(qp, tag, Some(to), bind)?;
        Ok(RemoteAddr::new(if access.contains(Access::ZERO_BASED) { 0 } else { addr }, rkey))
    }

    /// Posts a request on `qp` that revokes the window's rkey. Its completion carries `tag`. The
    /// request is a bind of length 0 for a type 1 window, and a local invalidate for type 2.
    #[doc(alias = "ibv_wr_local_inv")]
    pub fn unbind(&self, qp: &Qp, tag: u64) -> Result<()> {
        let bind = MwBind { mr: None, addr: 0, length: 0, access: Access::empty() };
        self.post(qp, tag, None, bind).map(drop)
    }

    fn post(&self, qp: &Qp, tag: u64, region: Option<&SharedRegion>, bind: MwBind) -> Result<u32> {
        qp.context().check_same(self.0.pd.context(), "window", "bind_mw")?;
        let (verbs, mw, mut last) = (qp.context().raw(), self.0.handle, self.0.last.lock());
        let (old, number) = (last.0, last.1 + 1);
        let pending =
            Arc::new(PendingBind { window: self.clone(), number, _region: region.cloned() });
        let rkey = qp.0.sends.record(tag, Some(pending), |wr_id| {
            let next = old & !0xff | old.wrapping_add(1) & 0xff;
            let (op, rkey) = match (self.0.mw_type, region) {
                (MwType::Type1, _) => {
                    // SAFETY: no reference covers the bytes of a shared region.
                    return unsafe {
                        verbs.bind_mw(qp.handle(), mw, wr_id, SendFlags::SIGNALED, &bind)
                    };
                }
                (MwType::Type2, Some(_)) => (SendOp::BindMw { mw, rkey: next, bind }, next),
                (MwType::Type2, None) => (SendOp::LocalInv(old), old),
            };
            // SAFETY: the request has no buffer, and no reference covers a shared region.
            unsafe { verbs.post_send(qp.handle(), &[SendWr::new(wr_id, op, &[])]) }?;
            Ok(rkey)
        })?;
        *last = (rkey, number);
        if let Some(region) = region {
            let mut regions = self.0.regions.lock();
            regions.retain(|(_, other)| other.handle() != region.handle());
            regions.push((number, region.clone()));
        }
        Ok(rkey)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        destroyed(self.pd.context().raw().dealloc_mw(self.handle));
    }
}

//! Memory windows.

use std::sync::Arc;

use parking_lot::Mutex;

use super::book::Rider;
use super::{Pd, Qp, destroyed};
use crate::raw::{MwBind, MwHandle, SendOp, SendWr};
use crate::{Access, MwType, RemoteAddr, Result, SendFlags, SharedRegion};

/// Opens part of a [`SharedRegion`] to peers under an rkey of its own, which can be taken back.
///
/// It keeps a region alive from the bind until a later bind or unbind has completed with success.
#[doc(alias = "ibv_mw")]
#[derive(Clone)]
pub struct Window(Arc<Inner>);

struct Inner {
    pd: Pd,
    handle: MwHandle,
    mw_type: MwType,
    /// The rkey and the number of the last request that was posted.
    last: Mutex<(u32, u64)>,
    /// The regions that it may be bound to, each once, with the number of its latest bind. A request
    /// that fails, or whose QP goes first, may leave the window as it was.
    regions: Mutex<Vec<(u64, SharedRegion)>>,
}

/// A bind or unbind in flight.
struct Change {
    window: Window,
    number: u64,
    _region: Option<SharedRegion>,
}

impl Rider for Change {
    fn succeeded(&self) {
        self.window.0.regions.lock().retain(|(number, _)| *number >= self.number);
    }
}

object!(Window: handle, mw_type);

impl Pd {
    /// Makes an unbound memory window.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn alloc_window(&self, mw_type: MwType) -> Result<Window> {
        let (handle, rkey) = self.context().raw().alloc_mw(self.handle(), mw_type)?;
        let (last, regions) = (Mutex::new((rkey, 0)), Mutex::default());
        Ok(Window(Arc::new(Inner { pd: self.clone(), handle, mw_type, last, regions })))
    }
}

impl Window {
    /// Posts a bind to `qp`, and gives the address that peers can use once it has completed with
    /// `tag`. The region needs `MW_BIND`. A type 2 window must be unbound first.
    #[doc(alias = "ibv_bind_mw", alias = "ibv_wr_bind_mw")]
    pub fn bind(&self, qp: &Qp, tag: u64, to: &SharedRegion, access: Access) -> Result<RemoteAddr> {
        self.0.pd.context().owns(to.pd().context(), "region", "bind_mw")?;
        let (addr, length) = (to.remote().addr, to.len() as u64);
        let bind = MwBind { mr: Some(to.handle()), addr, length, access };
        let rkey = self.post(qp, tag, Some(to), bind)?;
        Ok(RemoteAddr::new(if access.contains(Access::ZERO_BASED) { 0 } else { addr }, rkey))
    }

    /// Posts the request that takes its rkey back, which completes with `tag`: an empty bind for
    /// type 1, a local invalidate for type 2.
    #[doc(alias = "ibv_wr_local_inv")]
    pub fn unbind(&self, qp: &Qp, tag: u64) -> Result<()> {
        let bind = MwBind { mr: None, addr: 0, length: 0, access: Access::empty() };
        self.post(qp, tag, None, bind).map(drop)
    }

    fn post(&self, qp: &Qp, tag: u64, region: Option<&SharedRegion>, bind: MwBind) -> Result<u32> {
        qp.context().owns(self.0.pd.context(), "window", "bind_mw")?;
        let (verbs, mw, mut last) = (qp.context().raw(), self.0.handle, self.0.last.lock());
        let (old, number) = (last.0, last.1 + 1);
        let change = Arc::new(Change { window: self.clone(), number, _region: region.cloned() });
        let rkey = qp.0.sends.record(tag, Some(change), |ticket| {
            let next = old & !0xff | old.wrapping_add(1) & 0xff;
            let (op, rkey) = match (self.0.mw_type, region) {
                (MwType::Type1, _) => {
                    // SAFETY: no reference covers the bytes of a shared region.
                    return unsafe {
                        verbs.bind_mw(qp.handle(), mw, ticket, SendFlags::SIGNALED, &bind)
                    };
                }
                (MwType::Type2, Some(_)) => (SendOp::BindMw { mw, rkey: next, bind }, next),
                (MwType::Type2, None) => (SendOp::LocalInv(old), old),
            };
            // SAFETY: the request has no buffer, and no reference covers a shared region.
            unsafe { verbs.post_send(qp.handle(), &[SendWr::new(ticket, op, &[])]) }?;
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

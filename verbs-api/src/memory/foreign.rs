//! Memory that the program allocated itself.

use std::ops::RangeBounds;

use super::region::{Backing, Region};
use super::within;
use crate::raw::{MrDesc, MrInfo, Sge};
use crate::{Pd, RemoteAddr, Result};

/// The registration of memory from elsewhere: a mapped file, a GPU, the whole address space.
///
/// Post it with [`Qp::post_send_raw`](crate::Qp::post_send_raw) and
/// [`Qp::post_recv_raw`](crate::Qp::post_recv_raw). End it with [`deregister`](Self::deregister).
#[doc(alias = "ibv_mr")]
#[derive(Debug)]
pub struct ForeignRegion {
    region: Region,
    len: usize,
}

impl Pd {
    /// Registers memory that the caller owns.
    ///
    /// # Safety
    ///
    /// As for [`Verbs::reg_mr`](crate::raw::Verbs::reg_mr), until [`ForeignRegion::deregister`] has
    /// succeeded.
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn register(&self, desc: &MrDesc) -> Result<ForeignRegion> {
        // SAFETY: the caller's promise.
        let info = unsafe { self.context().raw().reg_mr(self.handle(), desc) }?;
        Ok(ForeignRegion { region: Region::new(self, info, Backing::Foreign), len: desc.len })
    }
}

impl ForeignRegion {
    /// The scatter/gather entry for a range of its bytes.
    pub fn sge(&self, range: impl RangeBounds<usize>) -> Result<Sge> {
        let range = within(range, self.len)?;
        self.region.sge(range.start, range.len())
    }

    /// The address and rkey of its first byte, for a peer.
    pub fn remote(&self) -> RemoteAddr {
        RemoteAddr::new(self.region.addr(0), self.region.info.rkey)
    }

    /// Its handle and keys.
    pub fn info(&self) -> MrInfo {
        self.region.info
    }

    /// Takes the memory back from the device. After a failure the device may still use it, so it
    /// must not be freed.
    ///
    /// Dropping the region deregisters it too, but can only log a failure.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn deregister(mut self) -> Result<()> {
        self.region.pd.context().raw().dereg_mr(self.region.info.handle)?;
        *self.region.backing = Backing::Deregistered;
        Ok(())
    }
}

//! Registration of memory that the program allocated itself.

use std::ops::RangeBounds;

use super::region::{Backing, Region};
use super::within;
use crate::raw::{MrDesc, MrInfo, Sge};
use crate::{Pd, RemoteAddr, Result};

/// A memory region over memory that this crate did not allocate, such as a mapped file, GPU memory
/// or the whole address space.
///
/// Use it in requests through [`Qp::post_send_raw`](crate::Qp::post_send_raw) and
/// [`Qp::post_recv_raw`](crate::Qp::post_recv_raw). Call [`deregister`](Self::deregister) before
/// you free the memory. If the CPU can read and write the memory, [`Pd::adopt`] is simpler, and
/// needs no unsafe posts.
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
    /// The memory must meet the requirements of [`Verbs::reg_mr`](crate::raw::Verbs::reg_mr) until
    /// [`ForeignRegion::deregister`] has succeeded.
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn register(&self, desc: &MrDesc) -> Result<ForeignRegion> {
        // SAFETY: the caller upholds the contract of `reg_mr`.
        let info = unsafe { self.context().raw().reg_mr(self.handle(), desc) }?;
        Ok(ForeignRegion { region: Region::new(self, info, Backing::Foreign), len: desc.len })
    }
}

impl ForeignRegion {
    /// Returns the scatter/gather entry for a range of the region. Fails if the range is out of
    /// bounds, or 4 GiB or longer.
    pub fn sge(&self, range: impl RangeBounds<usize>) -> Result<Sge> {
        let range = within(range, self.len)?;
        self.region.sge(range.start, range.len())
    }

    /// Returns the address and rkey with which a peer accesses the region's first byte.
    pub fn remote(&self) -> RemoteAddr {
        RemoteAddr::new(self.region.addr(0), self.region.info.rkey)
    }

    /// Returns the region's raw handle and keys.
    pub fn info(&self) -> MrInfo {
        self.region.info
    }

    /// Deregisters the memory. If this fails, the device may still access the memory, so you must
    /// not free it.
    ///
    /// Dropping the region also deregisters it, but can only log a failure.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn deregister(mut self) -> Result<()> {
        self.region.pd.context().raw().dereg_mr(self.region.info.handle)?;
        *self.region.backing = Backing::Deregistered;
        Ok(())
    }
}

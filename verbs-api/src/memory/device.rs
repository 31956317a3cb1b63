//! Device memory.

use std::ops::RangeBounds;
use std::sync::Arc;

use super::region::{Backing, Region};
use super::{SharedRegion, within};
use crate::raw::DmHandle;
use crate::verbs::destroyed;
use crate::{Access, Context, Pd, Result};

/// Memory that resides on the device, so that peers can access it without crossing the host's bus.
///
/// A NIC may require offsets and lengths to be multiples of 4.
#[doc(alias = "ibv_dm")]
#[derive(Clone)]
pub struct DeviceMemory(Arc<Inner>);

struct Inner {
    context: Context,
    handle: DmHandle,
    len: usize,
}

object!(DeviceMemory: handle, len);

impl Context {
    /// Allocates `len` bytes of device memory, aligned to 8 bytes for atomics.
    #[doc(alias = "ibv_alloc_dm")]
    pub fn alloc_device_memory(&self, len: usize) -> Result<DeviceMemory> {
        let handle = self.raw().alloc_dm(len, 3)?;
        Ok(DeviceMemory(Arc::new(Inner { context: self.clone(), handle, len })))
    }
}

impl DeviceMemory {
    /// Copies the bytes that start at `offset` into `out`.
    #[doc(alias = "ibv_memcpy_from_dm")]
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.0.context.raw().memcpy_from_dm(self.0.handle, offset as u64, out)
    }

    /// Copies `data` into the device memory, starting at `offset`.
    #[doc(alias = "ibv_memcpy_to_dm")]
    pub fn write(&self, offset: usize, data: impl AsRef<[u8]>) -> Result<()> {
        self.0.context.raw().memcpy_to_dm(self.0.handle, offset as u64, data.as_ref())
    }

    /// Registers a range of the device memory in `pd`. The region is always zero-based. The CPU can
    /// copy to and from it, but cannot use atomics on it.
    #[doc(alias = "ibv_reg_dm_mr")]
    pub fn register(
        &self,
        pd: &Pd,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<SharedRegion> {
        let Inner { context, handle, len } = &*self.0;
        context.check_same(pd.context(), "PD", "reg_dm_mr")?;
        let range = within(range, *len).map_err(|error| error.in_verb("reg_dm_mr"))?;
        let (start, len, access) = (range.start, range.len(), access | Access::ZERO_BASED);
        let info = context.raw().reg_dm_mr(pd.handle(), *handle, start as u64, len, access)?;
        Ok(SharedRegion::new(Region::new(pd, info, Backing::Device(self.clone(), start)), len))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        destroyed(self.context.raw().free_dm(self.handle));
    }
}

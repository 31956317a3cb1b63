//! Memory regions, memory windows and device memory.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use softverbs_abi::c::*;
use softverbs_api::raw::*;
use softverbs_api::*;

use super::Device;
use super::object::{Dm, Mr, Mw, Pd};
use crate::failure::{Verb, explain_memlock};
use crate::ffi::Ptr;
use crate::library::Ibverbs;

const BAD_REGION: &str = "the device refused the region: remote writes and atomics need \
    LOCAL_WRITE, the length must suit the device, and an iova (0 if zero-based) must have the \
    memory's offset in its page";

/// The region that an unbind names, with a length of 0. libibverbs allows a null region there, but
/// `irdma_ubind_mw`, `set_bind_seg` of mlx4, and Soft-RoCE dereference it.
///
/// The window's last region would not always do, since a window may never have been bound. This one
/// has no remote rights, and each window keeps it registered.
pub(super) struct UnbindRegion {
    lib: &'static Ibverbs,
    pub raw: Ptr<ibv_mr>,
    _page: Box<Page>,
}

/// Fills a page, since libibverbs may withhold registered pages from a forked child.
#[derive(Default)]
#[repr(align(4096))]
struct Page(AtomicU64);

impl Drop for UnbindRegion {
    fn drop(&mut self) {
        // SAFETY: the last window that could name the region is gone, and the context is still
        // open.
        unsafe { (self.lib.ibv_dereg_mr)(self.raw.0) };
    }
}

impl Device {
    /// Records a region's present lkey, and returns its description.
    fn publish(&self, handle: MrHandle, mr: &Mr) -> MrInfo {
        // SAFETY: an `Mr` points to a live region.
        let ibv_mr { lkey, rkey, .. } = unsafe { *mr.raw.0 };
        self.regions_by_lkey.write().insert(lkey, handle);
        MrInfo::new(handle, lkey, rkey, mr.iova)
    }

    /// Forgets an lkey that a region has given up, unless another region has it by now.
    fn forget_lkey(&self, lkey: u32, handle: MrHandle) {
        let mut regions = self.regions_by_lkey.write();
        if regions.get(&lkey) == Some(&handle) {
            regions.remove(&lkey);
        }
    }

    /// # Safety
    ///
    /// The contract is that of [`Verbs::reg_mr`].
    pub(super) unsafe fn register(&self, pd: PdHandle, desc: &MrDesc) -> Result<MrInfo> {
        const VERB: Verb = Verb("reg_mr", BAD_REGION);
        let (pd, &MrDesc { ptr, len, access, shared, .. }) = (self.get(VERB, pd)?, desc);
        let iova = match desc.iova {
            // Drivers go by the iova, and most ignore the flag.
            _ if access.contains(Access::ZERO_BASED) => 0,
            Iova::At(iova) => iova,
            _ => ptr.addr() as u64,
        };
        // SAFETY: the PD is held, and the caller guarantees the memory.
        let register = |access: Access| unsafe {
            VERB.create(|| {
                (self.lib.ibv_reg_mr_iova2)(pd.raw.0, ptr.cast(), len, iova, access.bits())
            })
        };
        self.add(|handle| {
            let raw = register(access).or_else(|error| match error.kind() {
                // EFA and newer Soft-RoCE refuse the flag, but the iova alone has the same effect.
                ErrorKind::Unsupported if access.contains(Access::ZERO_BASED) => {
                    register(access - Access::ZERO_BASED)
                }
                _ => Err(error),
            });
            let raw = Ptr(raw.map_err(explain_memlock(len as u64))?);
            let mr = Mr { raw, iova, ptr: Some(ptr.expose_provenance()), len, access, shared };
            let info = self.publish(handle, &mr);
            Ok((mr, info))
        })
    }

    pub(super) fn deregister(&self, mr: MrHandle) -> Result<()> {
        // SAFETY: the region is held.
        let lkey = unsafe { (*self.get(Verb::plain("dereg_mr"), mr)?.raw.0).lkey };
        self.destroy("dereg_mr", mr).map(|()| self.forget_lkey(lkey, mr))
    }

    /// # Safety
    ///
    /// The contract is that of [`Verbs::rereg_mr`].
    pub(super) unsafe fn reregister(&self, handle: MrHandle, change: &MrChange) -> Result<MrInfo> {
        const VERB: Verb = Verb("rereg_mr", BAD_REGION);
        let mut mr = self.get_mut(VERB, handle)?;
        if change.pd.is_some_and(|pd| pd.0 == handle.0) {
            return Err(VERB.invalid("the handle of the PD is that of the region"));
        }
        let pd = self.get_some(VERB, change.pd)?;
        let flags = (u32::from(change.memory.is_some()) * IBV_REREG_MR_CHANGE_TRANSLATION)
            | (u32::from(change.pd.is_some()) * IBV_REREG_MR_CHANGE_PD)
            | (u32::from(change.access.is_some()) * IBV_REREG_MR_CHANGE_ACCESS);
        let (ptr, len) = change.memory.unwrap_or((null_mut(), 0));
        let access = change.access.unwrap_or_default().bits();
        let pd = pd.as_ref().map_or(null_mut(), |pd| pd.raw.0);
        // SAFETY: the region is held.
        let old_lkey = unsafe { (*mr.raw.0).lkey };
        // SAFETY: the region and the PD are held, and the caller guarantees the memory.
        match unsafe { (self.lib.ibv_rereg_mr)(mr.raw.0, flags, pd, ptr.cast(), len, access) } {
            // The second status means that the change was made, but the old memory is still
            // withheld from forked children.
            0 | IBV_REREG_MR_ERR_DO_FORK_OLD => {}
            _ => return Err(explain_memlock(len as u64)(VERB.last_error())),
        }
        if change.memory.is_some() {
            (mr.iova, mr.ptr, mr.len) = (ptr.addr() as u64, Some(ptr.expose_provenance()), len);
        }
        mr.access = change.access.unwrap_or(mr.access);
        self.forget_lkey(old_lkey, handle);
        Ok(self.publish(handle, &mr))
    }

    pub(super) fn advise(
        &self,
        pd: PdHandle,
        advice: Advice,
        flush: bool,
        sges: &[Sge],
    ) -> Result<()> {
        const VERB: Verb =
            Verb("advise_mr", "each range must lie in an on-demand region of the PD");
        let pd = self.get(VERB, pd)?;
        // The kernel takes the list's size in bytes as 16 bits, and the library asserts that it
        // fits.
        if u16::try_from(size_of_val(sges)).is_err() {
            return Err(VERB.invalid("one call takes at most 4,095 ranges"));
        }
        let (list, flags) =
            (sges.as_ptr().cast_mut().cast(), u32::from(flush) * IBV_ADVISE_MR_FLAG_FLUSH);
        // SAFETY: the PD is held, and the driver only reads the list.
        VERB.status(unsafe {
            let advise = VERB.provided(extended!(self.context.0, advise_mr))?;
            advise(pd.raw.0, advice as u32, flags, list, sges.len() as u32)
        })
    }

    pub(super) fn new_mw(&self, pd: PdHandle, mw_type: MwType) -> Result<(MwHandle, u32)> {
        const VERB: Verb = Verb("alloc_mw", "the device has no windows of that type");
        let pd = self.get(VERB, pd)?;
        // SAFETY: the PD is held, and the window is read only if it was made.
        self.add(|handle| unsafe {
            let alloc = VERB.provided((*self.context.0).ops.alloc_mw)?;
            let raw = VERB.create(|| alloc(pd.raw.0, mw_type as u32))?;
            let unbind_region = self.unbind_region(VERB, &pd).inspect_err(|_| {
                _ = (*self.context.0).ops.dealloc_mw.map(|free| free(raw));
            })?;
            Ok((Mw { raw: Ptr(raw), unbind_region }, (handle, (*raw).rkey)))
        })
    }

    /// Returns the PD's [`UnbindRegion`], and registers it if the PD has none.
    fn unbind_region(&self, verb: Verb, pd: &Pd) -> Result<Arc<UnbindRegion>> {
        let mut cached = pd.unbind_region.lock();
        if let Some(region) = cached.upgrade() {
            return Ok(region);
        }
        let page = Box::<Page>::default();
        let (ptr, access) = (page.0.as_ptr(), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
        // SAFETY: the PD is held, and the page outlives the registration.
        let register =
            || unsafe { (self.lib.ibv_reg_mr_iova2)(pd.raw.0, ptr.cast(), 8, ptr as u64, access) };
        let raw = Ptr(verb.create(register).map_err(explain_memlock(8))?);
        let region = Arc::new(UnbindRegion { lib: self.lib, raw, _page: page });
        *cached = Arc::downgrade(&region);
        Ok(region)
    }

    pub(super) fn new_dm(&self, len: usize, log_align: u32) -> Result<DmHandle> {
        const VERB: Verb = Verb("alloc_dm", "the length or the alignment does not suit the device");
        let mut c = ibv_alloc_dm_attr { length: len, log_align_req: log_align, comp_mask: 0 };
        let context = self.context.0;
        // SAFETY: the context is open.
        self.add(|handle| unsafe {
            let alloc = VERB.provided(extended!(context, alloc_dm))?;
            Ok((Dm { raw: Ptr(VERB.create(|| alloc(context, &mut c))?), len }, handle))
        })
    }

    /// Runs `copy` if the device memory has `len` bytes at `offset`.
    fn copy_dm(
        &self,
        verb: &'static str,
        (dm, offset, len): (DmHandle, u64, usize),
        copy: impl FnOnce(*mut ibv_dm) -> Option<i32>,
    ) -> Result<()> {
        let verb = Verb(verb, "the offset or the length is not aligned as the device needs");
        let dm = self.get(verb, dm)?;
        // Drivers add the offset and the length without a check for overflow.
        if offset.checked_add(len as u64).is_none_or(|end| end > dm.len as u64) {
            let why = format!("{len} bytes at {offset} pass the end of {} bytes", dm.len);
            return Err(Error::from_errno(libc::EFAULT, why).in_verb(verb.0));
        }
        verb.status(verb.provided(copy(dm.raw.0))?)
    }

    pub(super) fn write_dm(&self, dm: DmHandle, offset: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the device memory is held and has room for the slice.
        self.copy_dm("memcpy_to_dm", (dm, offset, data.len()), |dm| unsafe {
            Some((*dm).memcpy_to_dm?(dm, offset, data.as_ptr().cast(), data.len()))
        })
    }

    pub(super) fn read_dm(&self, dm: DmHandle, offset: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: the device memory is held and has enough to fill the slice.
        self.copy_dm("memcpy_from_dm", (dm, offset, data.len()), |dm| unsafe {
            Some((*dm).memcpy_from_dm?(data.as_mut_ptr().cast(), dm, offset, data.len()))
        })
    }

    pub(super) fn register_dm(
        &self,
        pd: PdHandle,
        dm: DmHandle,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<MrInfo> {
        const VERB: Verb =
            Verb("reg_dm_mr", "it must be ZERO_BASED and lie within the device memory");
        let (pd, dm) = (self.get(VERB, pd)?, self.get(VERB, dm)?);
        // SAFETY: the PD and the device memory are held.
        self.add(|handle| unsafe {
            let register = VERB.provided(extended!(self.context.0, reg_dm_mr))?;
            let raw = VERB.create(|| register(pd.raw.0, dm.raw.0, offset, len, access.bits()))?;
            let mr = Mr { raw: Ptr(raw), iova: 0, ptr: None, len, access, shared: true };
            let info = self.publish(handle, &mr);
            Ok((mr, info))
        })
    }
}

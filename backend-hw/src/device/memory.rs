//! Memory regions, memory windows and device memory.

use std::ptr::null_mut;

use softverbs_abi::c::*;
use softverbs_api::raw::*;
use softverbs_api::*;

use super::Device;
use super::object::{Dm, Mr};
use crate::driver::Ptr;
use crate::failure::{Verb, blame_memlock};

const BAD_REGION: &str = "the device refused the region: remote writes and atomics need \
    LOCAL_WRITE, the length must suit the device, and an iova (0 if zero-based) must have the \
    memory's offset in its page";

/// # Safety
///
/// The region is live.
unsafe fn describe(handle: MrHandle, mr: &Mr) -> MrInfo {
    // SAFETY: the caller's promise.
    let ibv_mr { lkey, rkey, .. } = unsafe { *mr.raw.0 };
    MrInfo::new(handle, lkey, rkey, mr.iova)
}

impl Device {
    /// Stores the region that `register` makes.
    fn add_mr(&self, iova: u64, register: impl FnOnce() -> Result<*mut ibv_mr>) -> Result<MrInfo> {
        self.add(|handle| {
            let mr = Mr { raw: Ptr(register()?), iova };
            // SAFETY: it has just been made.
            let info = unsafe { describe(handle, &mr) };
            Ok((mr, info))
        })
    }

    /// # Safety
    ///
    /// As for [`Verbs::reg_mr`].
    pub(super) unsafe fn register(&self, pd: PdHandle, desc: &MrDesc) -> Result<MrInfo> {
        const VERB: Verb = Verb("reg_mr", BAD_REGION);
        let pd = self.get(VERB, pd)?;
        let iova = match desc.iova {
            // Drivers go by the iova, and most ignore the flag.
            _ if desc.access.contains(Access::ZERO_BASED) => 0,
            Iova::At(iova) => iova,
            _ => desc.ptr.addr() as u64,
        };
        self.add_mr(iova, || {
            // SAFETY: the PD is held, and the caller vouches for the memory.
            let mr = unsafe {
                (self.lib.ibv_reg_mr_iova2)(
                    pd.raw.0,
                    desc.ptr.cast(),
                    desc.len,
                    iova,
                    desc.access.bits(),
                )
            };
            VERB.made(mr).map_err(blame_memlock(desc.len as u64))
        })
    }

    /// # Safety
    ///
    /// As for [`Verbs::rereg_mr`].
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
        // SAFETY: the region and the PD are held, and the caller vouches for the memory.
        match unsafe { (self.lib.ibv_rereg_mr)(mr.raw.0, flags, pd, ptr.cast(), len, access) } {
            // The second means that the change was made, and only fork protection was not undone.
            0 | IBV_REREG_MR_ERR_DO_FORK_OLD => {}
            _ => return Err(blame_memlock(len as u64)(VERB.last_error())),
        }
        if change.memory.is_some() {
            mr.iova = ptr.addr() as u64;
        }
        // SAFETY: the region is held.
        Ok(unsafe { describe(handle, &mr) })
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
        // The kernel takes the list's size in bytes as 16 bits, and the library asserts that it fits.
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
            let mw = VERB.made(alloc(pd.raw.0, mw_type as u32))?;
            Ok((Ptr(mw), (handle, (*mw).rkey)))
        })
    }

    pub(super) fn new_dm(&self, len: usize, log_align: u32) -> Result<DmHandle> {
        const VERB: Verb = Verb("alloc_dm", "the length or the alignment does not suit the device");
        let mut c = ibv_alloc_dm_attr { length: len, log_align_req: log_align, comp_mask: 0 };
        let context = self.context.0;
        self.add(|handle| {
            // SAFETY: the context is open.
            let dm = unsafe { VERB.provided(extended!(context, alloc_dm))?(context, &mut c) };
            Ok((Dm { raw: Ptr(VERB.made(dm)?), len }, handle))
        })
    }

    /// Runs `copy` on device memory that has `len` bytes at `offset`.
    fn copy_dm(
        &self,
        verb: &'static str,
        (dm, offset, len): (DmHandle, u64, usize),
        copy: impl FnOnce(*mut ibv_dm) -> Option<i32>,
    ) -> Result<()> {
        let verb = Verb(verb, "the offset or the length is not aligned as the device needs");
        let dm = self.get(verb, dm)?;
        // Drivers add the two without a check for overflow.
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
        self.add_mr(0, || unsafe {
            let register = VERB.provided(extended!(self.context.0, reg_dm_mr))?;
            VERB.made(register(pd.raw.0, dm.raw.0, offset, len, access.bits()))
        })
    }
}

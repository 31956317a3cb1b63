//! A memory registration and the memory behind it.

use std::alloc::{self, Layout};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use super::DeviceMemory;
use super::adopted::Adopted;
use crate::raw::{Iova, MrDesc, MrInfo, Sge};
use crate::verbs::destroyed;
use crate::{Access, Error, ErrorKind, Pd, Result};

/// The alignment of allocations. Starting on a page keeps the low bits of the process's address out
/// of the addresses that peers see.
const PAGE: usize = 4096;

/// The size from which the system allocator returns fresh pages that are not yet resident.
const LARGE: usize = 128 << 10;

/// A zeroed, page-aligned allocation whose size is a multiple of 8 bytes.
#[derive(Debug)]
pub(super) struct Pages {
    pub ptr: NonNull<u8>,
    size: usize,
    /// The allocator's block that contains the pages.
    block: (NonNull<u8>, Layout),
}

// SAFETY: this is plain memory, and the types that expose it enforce the rules for access.
unsafe impl Send for Pages {}
// SAFETY: the argument for `Send` applies.
unsafe impl Sync for Pages {}

impl Pages {
    fn new(len: usize) -> Result<Self> {
        let pages = len.max(1).checked_next_multiple_of(8).and_then(|size| {
            // When the allocator has to align a block, it zeroes the block by writing to it. That
            // makes every page resident, even in an on-demand region. So large blocks are aligned
            // here instead.
            let (slack, align) = if size < LARGE { (0, PAGE) } else { (PAGE, 1) };
            let layout = Layout::from_size_align(size.checked_add(slack)?, align).ok()?;
            // SAFETY: the size is not zero.
            let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
            // SAFETY: the block is either page-aligned, or has a page of slack.
            let ptr = unsafe { start.add(start.addr().get().wrapping_neg() % PAGE) };
            Some(Self { ptr, size, block: (start, layout) })
        });
        pages.ok_or_else(|| {
            let why = format!("{len} bytes cannot be allocated");
            Error::new(ErrorKind::Exhausted, why).in_verb("reg_mr")
        })
    }

    pub fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the block was allocated with this layout.
        unsafe { alloc::dealloc(self.block.0.as_ptr(), self.block.1) }
    }
}

#[derive(Debug)]
pub(super) enum Backing {
    Host(Pages),
    Adopted(Adopted),
    /// Device memory, with the offset at which the region starts.
    Device(DeviceMemory, usize),
    /// Memory that the user keeps alive.
    Foreign,
    /// The user's memory, after it has been deregistered.
    Deregistered,
}

/// A memory region. Its memory is freed only after deregistration has succeeded.
#[derive(Debug)]
pub(super) struct Region {
    pub pd: Pd,
    pub info: MrInfo,
    pub backing: ManuallyDrop<Backing>,
}

impl Region {
    pub fn new(pd: &Pd, info: MrInfo, backing: Backing) -> Self {
        Self { pd: pd.clone(), info, backing: ManuallyDrop::new(backing) }
    }

    /// Allocates and registers `len` bytes, and returns the region and their address. With
    /// `Some(access)` the region is shared. With `None` it is only for local requests.
    pub fn alloc(
        pd: &Pd,
        len: usize,
        access: Option<Access>,
        iova: Iova,
    ) -> Result<(Self, NonNull<u8>)> {
        let pages = Pages::new(len)?;
        let desc = MrDesc::new(pages.ptr.as_ptr(), len, access.unwrap_or(Access::LOCAL_WRITE));
        let (desc, ptr) = (desc.iova(iova).shared(access.is_some()), pages.ptr);
        // SAFETY: the pages outlive the registration. Peers can access only shared memory, which is
        // aligned and padded, and is never covered by a reference to its bytes.
        let info = unsafe { pd.context().raw().reg_mr(pd.handle(), &desc) }?;
        Ok((Self::new(pd, info, Backing::Host(pages)), ptr))
    }

    /// Returns the address that requests use for the byte at `offset`.
    #[inline]
    pub fn addr(&self, offset: usize) -> u64 {
        self.info.iova.wrapping_add(offset as u64)
    }

    #[inline]
    pub fn sge(&self, offset: usize, len: usize) -> Result<Sge> {
        match u32::try_from(len) {
            Ok(length) => Ok(Sge { addr: self.addr(offset), length, lkey: self.info.lkey }),
            Err(_) => Err(Error::new(ErrorKind::InvalidInput, "a buffer must be below 4 GiB")),
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let registered = !matches!(*self.backing, Backing::Deregistered);
        if registered && destroyed(self.pd.context().raw().dereg_mr(self.info.handle)) {
            // SAFETY: `backing` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.backing) }
        }
    }
}

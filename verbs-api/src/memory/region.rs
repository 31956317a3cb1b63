//! A registration, and the memory behind it.

use std::alloc::{self, Layout};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use super::DeviceMemory;
use crate::raw::{Iova, MrDesc, MrInfo, Sge};
use crate::verbs::destroyed;
use crate::{Access, Error, ErrorKind, Pd, Result};

/// Memory starts on a page, so that no part of its address shows in what peers see.
const PAGE: usize = 4096;

/// From this size, the system's allocator gives pages that nobody has touched.
const LARGE: usize = 128 << 10;

/// Zeroed memory that extends to a multiple of 8 bytes.
#[derive(Debug)]
pub(super) struct Pages {
    pub ptr: NonNull<u8>,
    size: usize,
    /// The block from the allocator that it lies in.
    block: (NonNull<u8>, Layout),
}

// SAFETY: it is plain memory. The types that hand it out uphold the rules for access.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    fn new(len: usize) -> Result<Self> {
        let pages = len.max(1).checked_next_multiple_of(8).and_then(|size| {
            // An allocator that must align a block writes its zeros, and so brings in every page,
            // even of an on-demand region. A large block is aligned here instead.
            let (slack, align) = if size < LARGE { (0, PAGE) } else { (PAGE, 1) };
            let layout = Layout::from_size_align(size.checked_add(slack)?, align).ok()?;
            // SAFETY: the size is not zero.
            let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
            // SAFETY: the block starts on a page, or has one to spare.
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
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(self.block.0.as_ptr(), self.block.1) }
    }
}

#[derive(Debug)]
pub(super) enum Backing {
    Host(Pages),
    /// Device memory from this offset on.
    Device(DeviceMemory, usize),
    /// Memory that the user keeps alive.
    Foreign,
    /// Such memory, which the user has taken back.
    Deregistered,
}

/// A memory region. Its memory is freed only after the device has let go of it.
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

    /// Allocates and registers `len` bytes, and gives their address as well. With `access` they are
    /// shared; with `None` they are for local requests alone.
    pub fn alloc(
        pd: &Pd,
        len: usize,
        access: Option<Access>,
        iova: Iova,
    ) -> Result<(Self, NonNull<u8>)> {
        let pages = Pages::new(len)?;
        let desc = MrDesc::new(pages.ptr.as_ptr(), len, access.unwrap_or(Access::LOCAL_WRITE));
        let (desc, ptr) = (desc.iova(iova).shared(access.is_some()), pages.ptr);
        // SAFETY: the pages outlive the registration. Peers reach only shared memory, which is
        // aligned, padded, and never covered by a reference to its bytes.
        let info = unsafe { pd.context().raw().reg_mr(pd.handle(), &desc) }?;
        Ok((Self::new(pd, info, Backing::Host(pages)), ptr))
    }

    /// The address that names the byte at `offset`.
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
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.backing) }
        }
    }
}

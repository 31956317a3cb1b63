//! What the operating system can tell and do about addresses that may not be mapped.

use super::PageFault;

pub(crate) use imp::*;

pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

#[cfg(target_os = "linux")]
mod imp {
    use std::sync::OnceLock;

    use super::{PageFault, page_size};

    /// Whether [`read`] and [`write`] work here. A sandbox may forbid them.
    pub(crate) fn has_on_demand() -> bool {
        static WORKS: OnceLock<bool> = OnceLock::new();
        *WORKS.get_or_init(|| read([1u8].as_ptr(), &mut [0]).is_ok())
    }

    /// Brings pages in as pinning would. False if one is not mapped with the access asked for.
    pub(crate) fn populate(start: *mut u8, len: usize, write: bool) -> bool {
        let lead = start.addr() % page_size();
        let (page, len) = (start.wrapping_sub(lead).cast(), len.saturating_add(lead));
        let advice = if write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
        // SAFETY: neither call changes what memory holds, and both report a bad range.
        unsafe {
            // A kernel that lacks the advice refuses it for an empty range too.
            let known = libc::madvise(page, 0, advice) == 0;
            let result = if known {
                libc::madvise(page, len, advice)
            } else {
                libc::msync(page, len, libc::MS_ASYNC)
            };
            result == 0
        }
    }

    fn vector(start: *const u8, len: usize) -> libc::iovec {
        libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len }
    }

    fn whole(copied: isize, len: usize) -> Result<(), PageFault> {
        if usize::try_from(copied) == Ok(len) { Ok(()) } else { Err(PageFault) }
    }

    pub(crate) fn read(from: *const u8, out: &mut [u8]) -> Result<(), PageFault> {
        let (ours, theirs) = (vector(out.as_mut_ptr(), out.len()), vector(from, out.len()));
        // SAFETY: only `out` is written, and the kernel checks the source.
        whole(unsafe { libc::process_vm_readv(libc::getpid(), &ours, 1, &theirs, 1, 0) }, out.len())
    }

    /// Writes `data`, its last byte last.
    ///
    /// # Safety
    ///
    /// Whatever is mapped at `to` may be overwritten.
    pub(crate) unsafe fn write(to: *mut u8, data: &[u8]) -> Result<(), PageFault> {
        // A word is left whole, since atomics come this way.
        let tail = data.len().saturating_sub(8);
        let theirs = [vector(to, tail), vector(to.wrapping_add(tail), data.len() - tail)];
        let ours = vector(data.as_ptr(), data.len());
        // SAFETY: the caller allows the write, and the kernel checks the destination.
        let copied =
            unsafe { libc::process_vm_writev(libc::getpid(), &ours, 1, theirs.as_ptr(), 2, 0) };
        whole(copied, data.len())
    }
}

#[cfg(not(target_os = "linux"))]
mod imp {
    use super::PageFault;

    pub(crate) fn has_on_demand() -> bool {
        false
    }

    pub(crate) fn populate(start: *mut u8, _len: usize, _write: bool) -> bool {
        !start.is_null()
    }

    pub(crate) fn read(_from: *const u8, _out: &mut [u8]) -> Result<(), PageFault> {
        Err(PageFault)
    }

    pub(crate) unsafe fn write(_to: *mut u8, _data: &[u8]) -> Result<(), PageFault> {
        Err(PageFault)
    }
}

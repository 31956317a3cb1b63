//! Access to addresses of this process that may not be mapped.

use crate::engine::{AddressSpace, PageFault};

#[derive(Debug)]
pub(crate) struct ThisProcess;

#[cfg(target_os = "linux")]
impl AddressSpace for ThisProcess {
    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }

    /// A sandbox may forbid the system calls.
    fn has_on_demand(&self) -> bool {
        static WORKS: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        *WORKS.get_or_init(|| self.read([1u8].as_ptr(), &mut [0]).is_ok())
    }

    fn populate(&self, start: *mut u8, len: usize, write: bool) -> bool {
        let lead = start.addr() % self.page_size();
        let (page, len) = (start.wrapping_sub(lead).cast(), len.saturating_add(lead));
        let advice = if write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
        // SAFETY: neither call changes what memory holds, and both report a bad range.
        unsafe {
            // A kernel that lacks the advice refuses it for an empty range too.
            match libc::madvise(page, 0, advice) {
                0 => libc::madvise(page, len, advice) == 0,
                _ => libc::msync(page, len, libc::MS_ASYNC) == 0,
            }
        }
    }

    fn read(&self, from: *const u8, out: &mut [u8]) -> Result<(), PageFault> {
        let (ours, theirs) = (iovec(out.as_mut_ptr(), out.len()), iovec(from, out.len()));
        // SAFETY: only `out` is written, and the kernel checks the source.
        let copied = unsafe { libc::process_vm_readv(libc::getpid(), &ours, 1, &theirs, 1, 0) };
        if copied == out.len() as isize { Ok(()) } else { Err(PageFault) }
    }

    unsafe fn write(&self, to: *mut u8, data: &[u8]) -> Result<(), PageFault> {
        // The last word is written in one piece, because atomics come this way.
        let head = data.len().saturating_sub(8);
        let theirs = [iovec(to, head), iovec(to.wrapping_add(head), data.len() - head)];
        let ours = iovec(data.as_ptr(), data.len());
        // SAFETY: the caller allows the write, and the kernel checks the destination.
        let copied =
            unsafe { libc::process_vm_writev(libc::getpid(), &ours, 1, theirs.as_ptr(), 2, 0) };
        if copied == data.len() as isize { Ok(()) } else { Err(PageFault) }
    }
}

#[cfg(target_os = "linux")]
fn iovec(start: *const u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len }
}

#[cfg(not(target_os = "linux"))]
impl AddressSpace for ThisProcess {
    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }

    fn has_on_demand(&self) -> bool {
        false
    }

    fn populate(&self, start: *mut u8, _: usize, _: bool) -> bool {
        !start.is_null()
    }

    fn read(&self, _: *const u8, _: &mut [u8]) -> Result<(), PageFault> {
        Err(PageFault)
    }

    unsafe fn write(&self, _: *mut u8, _: &[u8]) -> Result<(), PageFault> {
        Err(PageFault)
    }
}

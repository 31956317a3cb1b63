//! Wrappers for the system calls and the allocator that cases need.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

/// Returns whether `poll(2)` finds the descriptor readable now.
pub(crate) fn readable(fd: BorrowedFd<'_>) -> bool {
    let mut entry = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the call gets one valid entry.
    unsafe { libc::poll(&mut entry, 1, 0) == 1 }
}

/// A page that faults on any access. It stays mapped, so that no other thread can map memory there.
pub(crate) struct GuardPage(*mut libc::c_void);

impl GuardPage {
    pub(crate) fn new() -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let page = unsafe { libc::mmap(ptr::null_mut(), PAGE, libc::PROT_NONE, flags, -1, 0) };
        assert_ne!(page, libc::MAP_FAILED, "mmap");
        Self(page)
    }

    pub(crate) fn ptr(&self) -> *mut u8 {
        self.0.cast()
    }
}

impl Drop for GuardPage {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and nothing can have used it.
        unsafe { libc::munmap(self.0, PAGE) };
    }
}

/// How a [`CountingAllocator`] answers.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Policy {
    Allocate,
    UseDefault,
    Refuse,
}

/// An allocator of queue memory that counts its calls and tracks its blocks.
#[derive(Debug)]
pub(crate) struct CountingAllocator {
    policy: Policy,
    calls: AtomicUsize,
    live: Mutex<BTreeMap<usize, Layout>>,
}

impl CountingAllocator {
    pub(crate) fn new(policy: Policy) -> Self {
        Self { policy, calls: 0.into(), live: Mutex::default() }
    }

    /// Returns how often the device has asked for memory.
    pub(crate) fn calls(&self) -> usize {
        self.calls.load(Ordering::Relaxed)
    }

    /// Returns the number of blocks that have not been freed.
    pub(crate) fn live(&self) -> usize {
        self.live.lock().expect("lock").len()
    }

    /// Returns whether the device has written to a block. Call it only while the device's queues
    /// are idle.
    pub(crate) fn written(&self) -> bool {
        self.live.lock().expect("lock").iter().any(|(address, layout)| {
            let block = ptr::with_exposed_provenance::<u8>(*address);
            // SAFETY: the block is live while the lock is held, and no request is using it.
            (0..layout.size()).any(|at| unsafe { block.add(at).read_volatile() } != 0)
        })
    }
}

// SAFETY: blocks come zeroed from the global allocator, in the layout asked for.
unsafe impl QueueAllocator for CountingAllocator {
    fn alloc(&self, size: usize, alignment: usize, _resource_type: u64) -> Allocation {
        self.calls.fetch_add(1, Ordering::Relaxed);
        let layout = match (self.policy, Layout::from_size_align(size.max(1), alignment.max(1))) {
            (Policy::Allocate, Ok(layout)) => layout,
            (Policy::UseDefault, _) => return Allocation::UseDefault,
            _ => return Allocation::Refused,
        };
        // SAFETY: the size is not zero.
        let Some(block) = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }) else {
            return Allocation::Refused;
        };
        self.live.lock().expect("lock").insert(block.as_ptr().expose_provenance(), layout);
        Allocation::At(block)
    }

    unsafe fn free(&self, block: NonNull<u8>, _resource_type: u64) {
        if let Some(layout) = self.live.lock().expect("lock").remove(&block.addr().get()) {
            // SAFETY: `alloc` made the block with this layout, and the caller is done with it.
            unsafe { alloc::dealloc(block.as_ptr(), layout) };
        }
    }
}

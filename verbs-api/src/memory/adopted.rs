//! Memory that the program allocated itself, and has handed over to a [`SharedRegion`].

use std::fmt;
use std::ptr::NonNull;

use super::SharedRegion;
use super::region::{Backing, Region};
use crate::raw::{Iova, MrDesc};
use crate::{Access, Pd, Result};

/// The program's memory, with the value that keeps it valid.
pub(super) struct Adopted {
    pub ptr: NonNull<u8>,
    pub len: usize,
    _owner: Box<dyn Send>,
}

// SAFETY: the owner is `Send`, and `SharedRegion` accesses the memory only through atomics.
unsafe impl Send for Adopted {}
// SAFETY: the owner is only ever dropped, so no thread gets a reference to it.
unsafe impl Sync for Adopted {}

impl fmt::Debug for Adopted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Adopted").field("len", &self.len).finish_non_exhaustive()
    }
}

impl Pd {
    /// Registers the `len` bytes at `ptr`, such as a mapped file or huge pages, as a
    /// [`SharedRegion`]. Its slices go into safe requests like those of any other region.
    ///
    /// The region keeps `owner` until the memory is deregistered, which happens after its last
    /// clone, slice, window and request have gone. If deregistration fails, `owner` is leaked. Any
    /// call that ends a request may drop `owner`, so it must not own or use a QP, SRQ or CQ, or that
    /// call may deadlock.
    ///
    /// ```
    /// # use softverbs_api::*;
    /// # fn demo(pd: &Pd, qp: &Qp, to: RemoteAddr) -> Result<()> {
    /// let mut words = vec![0u64; 512];
    /// let ptr = words.as_mut_ptr().cast();
    /// // SAFETY: the vector owns these bytes, and moving it does not move them.
    /// let arena = unsafe { pd.adopt(ptr, 4096, Access::LOCAL_WRITE, words) }?;
    /// qp.post_send(SendRequest::write(arena.slice(64..128)?, to))?;
    /// # Ok(()) }
    /// ```
    ///
    /// The owner cannot be a borrow, which could end while the device uses the memory:
    ///
    /// ```compile_fail,E0597
    /// # use softverbs_api::*;
    /// # fn demo(pd: &Pd) {
    /// let mut words = [0u64; 512];
    /// unsafe { pd.adopt(words.as_mut_ptr().cast(), 4096, Access::LOCAL_WRITE, &mut words) };
    /// # }
    /// ```
    ///
    /// It must be `Send`, because any thread may drop it:
    ///
    /// ```compile_fail,E0277
    /// # use softverbs_api::*;
    /// # fn demo(pd: &Pd, ptr: *mut u8, owner: std::rc::Rc<()>) {
    /// unsafe { pd.adopt(ptr, 4096, Access::LOCAL_WRITE, owner) };
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` if `ptr` is null, or if `ptr` or `len` is not a multiple of 8.
    /// `owner` is dropped if the call fails.
    ///
    /// # Safety
    ///
    /// - The bytes must be initialised, and the CPU must be able to read and write them, whatever
    ///   `access` says, until `owner` is dropped. Moving `owner` must not invalidate `ptr`, which
    ///   rules out an array and a `Box`.
    /// - Any access that does not go through the region must follow the rules of
    ///   [`SharedRegion::as_ptr`].
    pub unsafe fn adopt(
        &self,
        ptr: *mut u8,
        len: usize,
        access: Access,
        owner: impl Send + 'static,
    ) -> Result<SharedRegion> {
        let whole_words = ptr.addr().is_multiple_of(8) && len.is_multiple_of(8);
        let Some(start) = NonNull::new(ptr).filter(|_| whole_words) else {
            let rule = "adopted memory needs a pointer that is not null, and a pointer and a \
                        length that are multiples of 8";
            return Err(invalid!("reg_mr", "{rule}, unlike {len} B at {ptr:p}"));
        };
        let memory = Adopted { ptr: start, len, _owner: Box::new(owner) };
        let desc = MrDesc::new(ptr, len, access).iova(Iova::Any).shared(true);
        // SAFETY: the region keeps the owner until it is deregistered. The memory consists of whole
        // words, and the caller covers none that the device may use with a reference.
        let info = unsafe { self.context().raw().reg_mr(self.handle(), &desc) }?;
        Ok(SharedRegion::new(Region::new(self, info, Backing::Adopted(memory)), len))
    }
}

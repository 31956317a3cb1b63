//! Memory that the program, the device and peers use at the same time.

use std::hash::{DefaultHasher, Hasher};
use std::ops::RangeBounds;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::region::{Backing, Region};
use super::within;
use crate::raw::{Iova, MrChange, MrHandle, atomic_copy};
use crate::{Access, Advice, Error, ErrorKind, Pd, RemoteAddr, Result};

/// Registered memory that peers may read and write at any time, or a range of such memory.
///
/// It comes from [`Pd::alloc_shared`], or from [`Pd::adopt`] for memory of your own.
///
/// Because the bytes can change at any time, the region does not dereference to a slice. Copy data
/// in and out, or access its aligned `u64`s atomically. The region can also be the local buffer of
/// any request.
///
/// Clones and [`slice`](Self::slice)s refer to the same memory, which stays registered until the
/// last of them is dropped. The offsets that methods take are relative to the start of the slice.
///
/// ```
/// # use softverbs_api::*;
/// # fn demo(pd: &Pd) -> Result<RemoteAddr> {
/// let table = pd.alloc_shared(4096, Access::REMOTE_READ)?;
/// table.write(0, b"row")?;
/// let for_the_peer = table.remote();
/// # Ok(for_the_peer) }
/// ```
///
/// ```compile_fail,E0608
/// # fn demo(table: softverbs_api::SharedRegion) {
/// let row = &table[..3];
/// # }
/// ```
#[doc(alias = "ibv_mr")]
#[derive(Clone, Debug)]
pub struct SharedRegion {
    region: Arc<Region>,
    offset: usize,
    len: usize,
}

impl Pd {
    /// Allocates `len` zeroed bytes, and registers them with `access`.
    ///
    /// `access` must include `LOCAL_WRITE` if the region is the target of receives, reads, remote
    /// writes or remote atomics.
    #[doc(alias = "ibv_reg_mr")]
    pub fn alloc_shared(&self, len: usize, access: Access) -> Result<SharedRegion> {
        Ok(SharedRegion::new(Region::alloc(self, len, Some(access), Iova::Any)?.0, len))
    }

    /// Allocates a region like [`alloc_shared`](Self::alloc_shared), whose first byte has the
    /// address `iova` in requests. `iova` must be a multiple of the page size.
    #[doc(alias = "ibv_reg_mr_iova")]
    pub fn alloc_shared_at(&self, iova: u64, len: usize, access: Access) -> Result<SharedRegion> {
        Ok(SharedRegion::new(Region::alloc(self, len, Some(access), Iova::At(iova))?.0, len))
    }
}

impl SharedRegion {
    pub(super) fn new(region: Region, len: usize) -> Self {
        Self { region: Arc::new(region), offset: 0, len }
    }

    /// Returns the length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the address and rkey with which a peer accesses the first byte. The rkey grants
    /// access to the whole registration, even if this is a slice.
    pub fn remote(&self) -> RemoteAddr {
        RemoteAddr::new(self.region.addr(self.offset), self.region.info.rkey)
    }

    /// Returns a range of the region, which refers to the same memory. Fails if the range is out of
    /// bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len)?;
        Ok(Self {
            region: self.region.clone(),
            offset: self.offset + range.start,
            len: range.len(),
        })
    }

    /// Copies the bytes that start at `offset` into `out`. Fails if the range is out of bounds.
    ///
    /// This calls [`Host::relax`](crate::Host::relax), so a loop may spin on it to wait for a
    /// peer's write.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let at = self.locate(offset, out.len())?;
        self.pd().context().host().relax();
        match &*self.region.backing {
            Backing::Device(memory, start) => memory.read(start + at, out)?,
            _ => atomic_copy::load(self.words()?, at, out),
        }
        Ok(())
    }

    /// Returns a copy of all the region's bytes.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        self.read(0, &mut bytes).map(|()| bytes)
    }

    /// Copies `data` into the region, starting at `offset`. Fails if the range is out of bounds.
    pub fn write(&self, offset: usize, data: impl AsRef<[u8]>) -> Result<()> {
        let data = data.as_ref();
        let at = self.locate(offset, data.len())?;
        match &*self.region.backing {
            Backing::Device(memory, start) => memory.write(start + at, data)?,
            _ => atomic_copy::store(self.words()?, at, data),
        }
        Ok(())
    }

    /// Atomically loads the `u64` at `offset`, which must be aligned to 8 bytes.
    ///
    /// This calls [`Host::relax`](crate::Host::relax), so a loop may spin on it to wait for a
    /// peer's write.
    pub fn load(&self, offset: usize) -> Result<u64> {
        let word = self.atomic(offset)?;
        self.pd().context().host().relax();
        Ok(word.load(Ordering::Acquire))
    }

    /// Returns the `u64` at `offset` as an atomic. Fails if it is out of bounds, is not aligned to
    /// 8 bytes, or is in device memory.
    ///
    /// The CPU's operations are atomic with respect to those of peers only if the device's
    /// `atomic_cap` is `GLOB`. A loop that spins on the value must call
    /// [`Host::relax`](crate::Host::relax).
    pub fn atomic(&self, offset: usize) -> Result<&AtomicU64> {
        let at = self.locate(offset, 8)?;
        if !at.is_multiple_of(8) {
            return Err(invalid!("", "byte {at} of the region is not aligned to 8"));
        }
        Ok(&self.words()?[at / 8])
    }

    /// Returns a pointer to the first byte, or `None` for device memory. It is valid for reads and
    /// writes of [`len`](Self::len) bytes while the region is alive.
    ///
    /// The region's methods and an emulated device access whole aligned 8-byte words, atomically.
    /// You may access a word in any other way, or cover it with a reference, only while none of
    /// these can use it: a request in flight, a peer, or a method of the region on another thread.
    /// A word that they only read may also be read.
    pub fn as_ptr(&self) -> Option<NonNull<u8>> {
        // SAFETY: the slice lies within the memory.
        self.host_memory().map(|(start, _)| unsafe { start.add(self.offset) })
    }

    /// Prefetches the pages of a region that was registered with `ON_DEMAND`. With `flush`, the
    /// prefetch finishes before the call returns.
    #[doc(alias = "ibv_advise_mr")]
    pub fn advise(&self, advice: Advice, flush: bool) -> Result<()> {
        let (pd, sge) = (self.pd(), self.region.sge(self.offset, self.len)?);
        pd.context().raw().advise_mr(pd.handle(), advice, flush, &[sge])
    }

    /// Changes the PD and access rights of the whole registration. The bytes are preserved, but the
    /// keys may change. Fails with `Busy` while a clone, slice, request or window refers to the
    /// region.
    #[doc(alias = "ibv_rereg_mr")]
    pub fn reregister(&mut self, pd: &Pd, access: Access) -> Result<()> {
        let region = Arc::get_mut(&mut self.region).ok_or_else(|| {
            let why = "a clone, slice, request or window still has the region";
            Error::new(ErrorKind::Busy, why).in_verb("rereg_mr")
        })?;
        region.pd.context().check_same(pd.context(), "PD", "rereg_mr")?;
        let mut change = MrChange::default().access(access);
        change.pd = (*pd != region.pd).then(|| pd.handle());
        // SAFETY: the memory does not change, and a shared region is sound with any access rights.
        region.info = unsafe { pd.context().raw().rereg_mr(region.info.handle, &change) }?;
        region.pd = pd.clone();
        Ok(())
    }

    /// Returns the PD that the region is registered in.
    pub fn pd(&self) -> &Pd {
        &self.region.pd
    }

    /// Returns the raw handle of the registration, for calls on
    /// [`Context::verbs`](crate::Context::verbs).
    pub fn handle(&self) -> MrHandle {
        self.region.info.handle
    }

    /// Returns a hash of the bytes, or `None` for device memory. Unlike `read`, this does not
    /// advance simulated time.
    pub(crate) fn hash_bytes(&self) -> Option<u64> {
        let (words, mut hasher, mut chunk) = (self.words().ok()?, DefaultHasher::new(), [0; 512]);
        for start in (0..self.len).step_by(chunk.len()) {
            let part = &mut chunk[..(self.len - start).min(512)];
            atomic_copy::load(words, self.offset + start, part);
            hasher.write(part);
        }
        Some(hasher.finish())
    }

    #[inline]
    pub(super) fn location(&self) -> (&Region, usize) {
        (&self.region, self.offset)
    }

    /// Checks that `len` bytes at `offset` lie within this slice, and returns their offset in the
    /// whole registration.
    fn locate(&self, offset: usize, len: usize) -> Result<usize> {
        Ok(self.offset + within(offset..offset.saturating_add(len), self.len)?.start)
    }

    /// Returns the start and size of the whole registration's memory, unless the device has it.
    fn host_memory(&self) -> Option<(NonNull<u8>, usize)> {
        match &*self.region.backing {
            Backing::Host(pages) => Some((pages.ptr, pages.size())),
            Backing::Adopted(memory) => Some((memory.ptr, memory.len)),
            _ => None,
        }
    }

    fn words(&self) -> Result<&[AtomicU64]> {
        let (start, size) = self.host_memory().ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, "the CPU can only copy device memory")
        })?;
        // SAFETY: the memory is aligned and initialised, and lives as long as the region. A word
        // that the caller uses is accessed only as an atomic meanwhile.
        Ok(unsafe { slice::from_raw_parts(start.as_ptr().cast(), size / 8) })
    }
}

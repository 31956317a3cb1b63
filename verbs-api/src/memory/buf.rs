//! Uniquely owned buffers, and pools of them.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, slice};

use parking_lot::Mutex;

use super::region::Region;
use crate::host::WaitList;
use crate::raw::Iova;
use crate::{Error, ErrorKind, Pd, Result};

/// The alignment of a pool's buffers, which keeps them on separate cache lines.
const LINE: usize = 64;

/// A uniquely owned buffer of registered memory. Posting a request moves the buffer into the queue,
/// and the request's completion returns it.
///
/// Like a `Vec`, it has a length and a capacity, and dereferences to a slice of that length. Sends,
/// writes, reads and atomics transfer as many bytes as the length. A receive can fill the whole
/// capacity, and sets the length to the number of bytes received.
///
/// ```
/// # use softverbs_api::*;
/// # fn demo(pd: &Pd, qp: &Qp, cq: &Cq) -> Result<()> {
/// let mut buf = pd.alloc_buf(64)?;
/// buf.set(b"hello")?;
/// qp.post_send(SendRequest::send(buf))?;
/// let mut buf = cq.wait(None)?.into_buf()?;
/// buf[0] = b'j';
/// # Ok(()) }
/// ```
///
/// The buffer cannot be accessed while it is in flight:
///
/// ```compile_fail,E0382
/// # use softverbs_api::*;
/// # fn demo(qp: &Qp, mut buf: Buf) -> Result<()> {
/// qp.post_send(SendRequest::send(buf))?;
/// buf[0] = b'j';
/// # Ok(()) }
/// ```
///
/// A request cannot borrow the buffer, and a slice of it cannot outlive the post:
///
/// ```compile_fail,E0277
/// # use softverbs_api::*;
/// # fn demo(qp: &Qp, mut buf: Buf) -> Result<()> {
/// qp.post_recv(0, &mut buf)?;
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0505
/// # use softverbs_api::*;
/// # fn demo(qp: &Qp, buf: Buf) -> Result<u8> {
/// let bytes = &buf[..];
/// qp.post_recv(0, buf)?;
/// # Ok(bytes[0]) }
/// ```
pub struct Buf {
    pool: Arc<Pool>,
    offset: usize,
    len: u32,
    capacity: u32,
}

/// A pool of equally sized [`Buf`]s that share one memory registration. A buffer returns to its
/// pool when it is dropped. Clones refer to the same pool.
#[derive(Clone)]
pub struct BufPool(Arc<Pool>);

struct Pool {
    region: Region,
    base: NonNull<u8>,
    capacity: u32,
    count: usize,
    free: Mutex<Free>,
}

struct Free {
    /// The offsets of the buffers that are not in use.
    offsets: Vec<usize>,
    waiters: WaitList,
}

// SAFETY: `base` points into the region, and each part of the region is accessed through only one
// `Buf`.
unsafe impl Send for Pool {}
// SAFETY: the argument for `Send` applies.
unsafe impl Sync for Pool {}

object!(BufPool: count, capacity);

impl Pd {
    /// Allocates and registers a buffer of `len` zeroed bytes. Registration is slow on a NIC, so
    /// reuse the buffer, or use [`alloc_pool`](Self::alloc_pool) if you need many.
    #[doc(alias = "ibv_reg_mr")]
    pub fn alloc_buf(&self, len: usize) -> Result<Buf> {
        self.alloc_pool(1, len)?.get()
    }

    /// Allocates and registers a buffer that holds a copy of `data`.
    pub fn buf_from(&self, data: impl AsRef<[u8]>) -> Result<Buf> {
        let data = data.as_ref();
        let mut buf = self.alloc_buf(data.len())?;
        buf.copy_from_slice(data);
        Ok(buf)
    }

    /// Allocates a pool of `count` buffers of `len` bytes each, under one registration.
    pub fn alloc_pool(&self, count: usize, len: usize) -> Result<BufPool> {
        let too_big = || invalid!("reg_mr", "{count} buffers of {len} bytes are too large");
        let capacity = u32::try_from(len).map_err(|_| too_big())?;
        let stride = len.max(1).checked_next_multiple_of(LINE).ok_or_else(too_big)?;
        let size = stride.checked_mul(count.max(1)).ok_or_else(too_big)?;
        let (region, base) = Region::alloc(self, size, None, Iova::Any)?;
        let offsets = (0..count).rev().map(|index| index * stride).collect();
        let free = Mutex::new(Free { offsets, waiters: WaitList::default() });
        Ok(BufPool(Arc::new(Pool { region, base, capacity, count, free })))
    }
}

impl BufPool {
    /// Takes a buffer from the pool. Its length equals its capacity, and it still holds the bytes
    /// of its previous use. Fails with `Exhausted` if every buffer is in use.
    #[inline]
    pub fn get(&self) -> Result<Buf> {
        let offset = self.0.free.lock().offsets.pop();
        self.buf_at(offset)
    }

    #[inline]
    fn buf_at(&self, offset: Option<usize>) -> Result<Buf> {
        let offset = offset.ok_or_else(|| {
            Error::new(ErrorKind::Exhausted, "every buffer of the pool is in use")
        })?;
        Ok(Buf { pool: self.0.clone(), offset, len: self.0.capacity, capacity: self.0.capacity })
    }

    /// Returns the number of buffers that are not in use.
    pub fn available(&self) -> usize {
        self.0.free.lock().offsets.len()
    }
}

#[cfg(feature = "tokio")]
impl BufPool {
    /// Takes a buffer like [`get`](Self::get), and waits if every buffer is in use. Tasks get
    /// buffers in the order in which they asked. Cancelling the call does not lose a buffer.
    ///
    /// Fails with `Exhausted` if the pool was created with no buffers.
    pub async fn get_async(&self) -> Result<Buf> {
        use std::task::Poll;

        /// A task's place among those that wait for a buffer.
        struct Place<'a>(&'a Pool, Option<u64>);

        impl Drop for Place<'_> {
            fn drop(&mut self) {
                if let Some(ticket) = self.1 {
                    let Free { offsets, waiters } = &mut *self.0.free.lock();
                    waiters.leave(ticket, offsets.len());
                }
            }
        }

        crate::host::Mode::tokio(self.0.region.pd.context().provider()).await?;
        let mut place = Place(&self.0, None);
        let offset = std::future::poll_fn(|task| {
            let Free { offsets, waiters } = &mut *self.0.free.lock();
            if self.0.count == 0 || waiters.poll_turn(&mut place.1, offsets.len(), task.waker()) {
                Poll::Ready(offsets.pop())
            } else {
                Poll::Pending
            }
        });
        self.buf_at(offset.await)
    }
}

impl Buf {
    /// Returns the maximum number of bytes that the buffer can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Sets the length without changing any bytes. Fails with `InvalidInput` if `len` exceeds the
    /// capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            return Err(invalid!("", "{len} bytes do not fit a buffer of {}", self.capacity));
        }
        self.len = len as u32;
        Ok(())
    }

    /// Copies `data` into the buffer, and sets the length to match. Fails with `InvalidInput` if
    /// `data` exceeds the capacity.
    #[inline]
    pub fn set(&mut self, data: impl AsRef<[u8]>) -> Result<()> {
        let data = data.as_ref();
        self.set_len(data.len())?;
        self.copy_from_slice(data);
        Ok(())
    }

    /// Sets the length to as many of `len` received bytes as fit, and returns how many are left for
    /// the next buffer.
    #[inline]
    pub(super) fn set_received_len(&mut self, len: u32) -> u32 {
        self.len = len.min(self.capacity);
        len - self.len
    }

    #[inline]
    pub(super) fn location(&self) -> (&Region, usize) {
        (&self.pool.region, self.offset)
    }

    #[inline]
    fn ptr(&self) -> *mut u8 {
        self.pool.base.as_ptr().wrapping_add(self.offset)
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and belong to this buffer alone. The device writes them
        // only while a `WrTable` owns the buffer, and nobody can call this method then.
        unsafe { slice::from_raw_parts(self.ptr(), self.len as usize) }
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the argument in `deref` applies, and a buffer that can be borrowed mutably is not
        // shared with any request.
        unsafe { slice::from_raw_parts_mut(self.ptr(), self.len as usize) }
    }
}

impl AsRef<[u8]> for Buf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buf").field("len", &self.len).field("capacity", &self.capacity).finish()
    }
}

impl Drop for Buf {
    #[inline]
    fn drop(&mut self) {
        let Free { offsets, waiters } = &mut *self.pool.free.lock();
        offsets.push(self.offset);
        if !waiters.is_empty() {
            waiters.wake(offsets.len());
        }
    }
}

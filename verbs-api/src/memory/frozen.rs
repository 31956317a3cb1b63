//! Immutable buffers.

use std::ops::{Deref, RangeBounds};
use std::sync::Arc;

use super::region::Region;
use super::{Buf, within};
use crate::Result;

/// An immutable buffer of registered memory, created by [`Buf::freeze`]. Any number of sends and
/// writes can use it at the same time. Cloning it does not copy the bytes.
///
/// ```
/// # use softverbs_api::*;
/// # fn demo(pd: &Pd, peers: &[Qp]) -> Result<()> {
/// let news = pd.buf_from("to all")?.freeze();
/// for qp in peers {
///     qp.post_send(SendRequest::send(&news))?;
/// }
/// assert_eq!(&news[..], b"to all");
/// # Ok(()) }
/// ```
///
/// Neither the program nor the device can write to it:
///
/// ```compile_fail,E0594
/// # fn demo(mut frozen: softverbs_api::FrozenBuf) {
/// frozen[0] = 1;
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # use softverbs_api::*;
/// # fn demo(qp: &Qp, frozen: FrozenBuf) {
/// qp.post_recv(0, frozen);
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # use softverbs_api::*;
/// # fn demo(frozen: FrozenBuf, from: RemoteAddr) {
/// SendRequest::read(frozen, from);
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct FrozenBuf {
    buf: Arc<Buf>,
    start: u32,
    len: u32,
}

impl Buf {
    /// Makes the buffer immutable, so that several requests can share it.
    pub fn freeze(self) -> FrozenBuf {
        FrozenBuf { start: 0, len: self.len() as u32, buf: Arc::new(self) }
    }
}

impl FrozenBuf {
    /// Returns a range of the buffer without copying it. Fails if the range is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len())?;
        let (start, len) = (self.start + range.start as u32, range.len() as u32);
        Ok(Self { buf: self.buf.clone(), start, len })
    }

    /// Returns the whole original [`Buf`] if this is the last reference to it. Returns `self` as
    /// the error while a clone, slice or request still uses it.
    pub fn thaw(self) -> Result<Buf, Self> {
        Arc::try_unwrap(self.buf).map_err(|buf| Self { buf, ..self })
    }

    #[inline]
    pub(super) fn location(&self) -> (&Region, usize) {
        let (region, offset) = self.buf.location();
        (region, offset + self.start as usize)
    }
}

impl Deref for FrozenBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buf[self.start as usize..][..self.len as usize]
    }
}

impl AsRef<[u8]> for FrozenBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

//! The local buffers of one request.

use std::ops::{Deref, DerefMut};
use std::{mem, slice, vec};

use smallvec::SmallVec;

use super::region::Region;
use super::{Buf, FrozenBuf, SharedRegion};
use crate::raw::Sge;
use crate::{Context, Result};

/// A list of scatter/gather entries that normally fits on the stack.
pub(crate) type Sges = SmallVec<[Sge; 128]>;

/// The way in which a request uses its buffers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BufferUse {
    Source,
    /// A read or atomic fills each buffer up to its length.
    Fill,
    /// A receive fills each buffer up to its capacity.
    Receive,
}

/// A buffer of any kind.
#[derive(Debug)]
#[non_exhaustive]
pub enum Buffer {
    /// A uniquely owned buffer.
    Unique(Buf),
    /// An immutable buffer, which several requests can share.
    Frozen(FrozenBuf),
    /// A range of a shared region.
    Shared(SharedRegion),
}

/// The scatter/gather list of one request. It owns its [`Buffer`]s, and dereferences to a slice of
/// them.
///
/// It converts from a single buffer, from an array, `Vec` or iterator of buffers, or from `()` for
/// an empty list. A list of one buffer does not allocate. A list that a completion returned can be
/// posted again without allocating.
#[doc(alias = "ibv_sge", alias = "sg_list")]
#[derive(Debug, Default)]
pub struct Buffers(List);

#[derive(Debug, Default)]
enum List {
    #[default]
    Empty,
    One(Buffer),
    /// The vector holds two or more buffers.
    Many(Vec<Buffer>),
}

impl From<Vec<Buffer>> for List {
    fn from(mut buffers: Vec<Buffer>) -> Self {
        match buffers.len() {
            0 | 1 => buffers.pop().map_or(Self::Empty, Self::One),
            _ => Self::Many(buffers),
        }
    }
}

/// Buffers that a receive, read or atomic may write into. This is every kind except [`FrozenBuf`].
///
/// The compiler cannot see a frozen buffer inside a [`Buffer`] or [`Buffers`]. In that case the
/// post fails at run time.
#[diagnostic::on_unimplemented(note = "the device fills a `Buf`, moved in, or a `SharedRegion`")]
pub trait Writable: Into<Buffers> {}

impl Writable for () {}
impl Writable for Buf {}
impl Writable for SharedRegion {}
impl Writable for &SharedRegion {}
impl Writable for Buffer {}
impl Writable for Buffers {}
impl<T: Writable + Into<Buffer>> Writable for Vec<T> {}
impl<T: Writable + Into<Buffer>, const N: usize> Writable for [T; N] {}

impl Buffer {
    /// Returns the buffer's region, its offset in that region, and the length that a request may
    /// use. Returns `None` if the buffer does not allow `usage`.
    #[inline]
    fn extent(&self, usage: BufferUse) -> Option<((&Region, usize), usize)> {
        match self {
            Self::Unique(buf) if usage == BufferUse::Receive => {
                Some((buf.location(), buf.capacity()))
            }
            Self::Unique(buf) => Some((buf.location(), buf.len())),
            Self::Frozen(buf) => (usage == BufferUse::Source).then(|| (buf.location(), buf.len())),
            Self::Shared(shared) => Some((shared.location(), shared.len())),
        }
    }
}

impl Buffers {
    /// Returns the [`Buf`] if the list holds exactly one buffer, and that is a `Buf`.
    #[inline]
    pub(crate) fn into_single_buf(self) -> Option<Buf> {
        match self.0 {
            List::One(Buffer::Unique(buf)) => Some(buf),
            _ => None,
        }
    }

    /// Removes and returns the last buffer, or `None` if the list is empty.
    #[inline]
    pub fn pop(&mut self) -> Option<Buffer> {
        match mem::take(&mut self.0) {
            List::Empty => None,
            List::One(buffer) => Some(buffer),
            List::Many(mut buffers) => {
                let last = buffers.pop();
                self.0 = buffers.into();
                last
            }
        }
    }

    /// Checks that the buffers belong to `context` and allow `usage`, and appends their entries to
    /// `sges`. An empty buffer gets no entry, because some devices interpret a length of 0 as 2
    /// GiB.
    #[inline]
    pub(crate) fn append_sges(
        &self,
        context: &Context,
        usage: BufferUse,
        sges: &mut Sges,
    ) -> Result<()> {
        let verb = if usage == BufferUse::Receive { "post_recv" } else { "post_send" };
        for buffer in self.iter() {
            let Some(((region, offset), len)) = buffer.extent(usage) else {
                return Err(invalid!(verb, "a frozen buffer cannot be filled"));
            };
            context.check_same(region.pd.context(), "buffer", verb)?;
            if len > 0 {
                sges.push(region.sge(offset, len)?);
            }
        }
        Ok(())
    }

    /// Sets the lengths of the [`Buf`]s after a receive has scattered `len` bytes over the list.
    #[inline]
    pub(crate) fn set_received_len(&mut self, mut len: u32) {
        for buffer in self.iter_mut() {
            match buffer {
                Buffer::Unique(buf) => len = buf.set_received_len(len),
                Buffer::Shared(shared) => len = len.saturating_sub(shared.len() as u32),
                Buffer::Frozen(_) => {}
            }
        }
    }

    /// Copies the first bytes of the list into `out`. Returns whether there were enough to fill it.
    pub(crate) fn copy_front(&self, mut out: &mut [u8]) -> Result<bool> {
        for buffer in self.iter() {
            let len = match buffer {
                Buffer::Unique(buf) => copy(buf, out),
                Buffer::Frozen(buf) => copy(buf, out),
                Buffer::Shared(shared) => {
                    let len = shared.len().min(out.len());
                    shared.read(0, &mut out[..len]).map(|()| len)?
                }
            };
            out = &mut out[len..];
        }
        Ok(out.is_empty())
    }
}

fn copy(from: &[u8], to: &mut [u8]) -> usize {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
    len
}

impl Deref for Buffers {
    type Target = [Buffer];

    #[inline]
    fn deref(&self) -> &[Buffer] {
        match &self.0 {
            List::Empty => &[],
            List::One(buffer) => slice::from_ref(buffer),
            List::Many(buffers) => buffers,
        }
    }
}

impl DerefMut for Buffers {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Buffer] {
        match &mut self.0 {
            List::Empty => &mut [],
            List::One(buffer) => slice::from_mut(buffer),
            List::Many(buffers) => buffers,
        }
    }
}

impl IntoIterator for Buffers {
    type Item = Buffer;
    type IntoIter = vec::IntoIter<Buffer>;

    fn into_iter(self) -> Self::IntoIter {
        match self.0 {
            List::Empty => Vec::new().into_iter(),
            List::One(buffer) => vec![buffer].into_iter(),
            List::Many(buffers) => buffers.into_iter(),
        }
    }
}

impl<T: Into<Buffer>> FromIterator<T> for Buffers {
    fn from_iter<I: IntoIterator<Item = T>>(buffers: I) -> Self {
        Self(Vec::from_iter(buffers.into_iter().map(Into::into)).into())
    }
}

impl<T: Into<Buffer>> From<Vec<T>> for Buffers {
    fn from(buffers: Vec<T>) -> Self {
        buffers.into_iter().collect()
    }
}

impl<T: Into<Buffer>, const N: usize> From<[T; N]> for Buffers {
    fn from(buffers: [T; N]) -> Self {
        buffers.into_iter().collect()
    }
}

impl From<()> for Buffers {
    #[inline]
    fn from((): ()) -> Self {
        Self::default()
    }
}

impl From<Buffer> for Buffers {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self(List::One(buffer))
    }
}

macro_rules! kinds {
    ($($ty:ty => $make:expr,)*) => {$(
        impl From<$ty> for Buffer {
            #[inline]
            fn from(buffer: $ty) -> Self {
                $make(buffer)
            }
        }

        impl From<$ty> for Buffers {
            #[inline]
            fn from(buffer: $ty) -> Self {
                Buffer::from(buffer).into()
            }
        }
    )*};
}

kinds! {
    Buf => Self::Unique,
    FrozenBuf => Self::Frozen,
    &FrozenBuf => |buf: &FrozenBuf| Self::Frozen(buf.clone()),
    SharedRegion => Self::Shared,
    &SharedRegion => |shared: &SharedRegion| Self::Shared(shared.clone()),
}

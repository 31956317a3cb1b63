//! The local buffers of one request.

use std::ops::{Deref, DerefMut};
use std::{mem, slice, vec};

use smallvec::SmallVec;

use super::region::Region;
use super::{Buf, FrozenBuf, SharedRegion, aside};
use crate::raw::Sge;
use crate::{Context, Result};

/// Scatter/gather entries on the stack.
pub(crate) type Sges = SmallVec<[Sge; 128]>;

/// What a request does with its buffers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Use {
    Source,
    /// Fills them for their length.
    Fill,
    /// Fills them up to their capacity.
    Receive,
}

/// A buffer of any kind.
#[derive(Debug)]
#[non_exhaustive]
pub enum Buffer {
    /// One with a single owner.
    Unique(Buf),
    /// One that nobody can change.
    Frozen(FrozenBuf),
    /// A range of a shared region.
    Shared(SharedRegion),
}

/// The buffers of one request, in order: a slice of [`Buffer`]s that it owns.
///
/// It is made from one buffer, an array, `Vec` or iterator of them, or `()` for none. One buffer needs
/// no allocation, and a list that a completion gave back can be posted again without one.
#[doc(alias = "ibv_sge", alias = "sg_list")]
#[derive(Debug, Default)]
pub struct Buffers(List);

#[derive(Debug, Default)]
enum List {
    #[default]
    Empty,
    One(Buffer),
    /// Two or more.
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

/// Buffers that a receive, read or atomic may fill: any but a [`FrozenBuf`].
///
/// [`Buffer`] and [`Buffers`] can hide a frozen one from the compiler; the post refuses it then.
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
    /// Its region, its offset there and the length that it offers; `None` if it cannot serve so.
    #[inline(always)]
    fn extent(&self, usage: Use) -> Option<((&Region, usize), usize)> {
        match self {
            Self::Unique(buf) if usage == Use::Receive => Some((buf.place(), buf.capacity())),
            Self::Unique(buf) => Some((buf.place(), buf.len())),
            Self::Frozen(buf) => (usage == Use::Source).then(|| (buf.place(), buf.len())),
            Self::Shared(shared) => Some((shared.place(), shared.len())),
        }
    }
}

impl Buffers {
    /// Its [`Buf`], if that is all that it has.
    #[inline(always)]
    pub(crate) fn into_lone_buf(self) -> Option<Buf> {
        match self.0 {
            List::One(Buffer::Unique(buf)) => Some(buf),
            other => {
                drop(aside(other));
                None
            }
        }
    }

    /// Whether the program might still write one of them.
    #[inline(always)]
    pub(crate) fn may_change(&self) -> bool {
        matches!(self.0, List::One(Buffer::Shared(_)) | List::Many(_))
    }

    /// The entry of the usual request, which has one buffer and nothing wrong with it. Any other
    /// goes through [`describe`](Self::describe).
    #[inline(always)]
    pub(crate) fn lone_sge(&self, context: &Context, usage: Use) -> Option<Sge> {
        let List::One(buffer) = &self.0 else { return None };
        let ((region, offset), len) = buffer.extent(usage)?;
        let length =
            u32::try_from(len).ok().filter(|len| *len > 0 && region.pd.context() == context)?;
        Some(Sge { addr: region.addr(offset), length, lkey: region.info.lkey })
    }

    /// Takes the last buffer.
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

    /// Checks that `context` may use them so, and appends their entries. An empty buffer gets none,
    /// since some devices read a length of 0 as 2 GiB.
    #[inline]
    pub(crate) fn describe(&self, context: &Context, usage: Use, sges: &mut Sges) -> Result<()> {
        let verb = if usage == Use::Receive { "post_recv" } else { "post_send" };
        for buffer in self.iter() {
            let Some(((region, offset), len)) = buffer.extent(usage) else {
                return Err(invalid!(verb, "a frozen buffer cannot be filled"));
            };
            context.owns(region.pd.context(), "buffer", verb)?;
            if len > 0 {
                sges.push(region.sge(offset, len)?);
            }
        }
        Ok(())
    }

    /// Deals `len` received bytes out to the buffers.
    #[inline(always)]
    pub(crate) fn received(&mut self, len: u32) {
        match &mut self.0 {
            List::One(Buffer::Unique(buf)) => _ = buf.received(len),
            List::Many(buffers) => deal(buffers, len),
            _ => {}
        }
    }

    /// Fills `out` from their first bytes, and says whether there were enough.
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

fn deal(buffers: &mut [Buffer], mut len: u32) {
    for buffer in buffers {
        match buffer {
            Buffer::Unique(buf) => len = buf.received(len),
            Buffer::Shared(shared) => len = len.saturating_sub(shared.len() as u32),
            Buffer::Frozen(_) => {}
        }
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

//! Send-queue requests, and what a list needs of those and of receives.

use std::mem;

use super::book::Entry;
use super::watch::Watch;
use super::{Ah, Context};
use crate::memory::{Sges, Use};
use crate::raw::{SendOp, SendWr, Sge, Target};
use crate::{Buffers, RemoteAddr, Result, SendFlags, Writable};

/// A request for [`Qp::post_send`](super::Qp::post_send). It is signalled, with tag 0, unless
/// changed.
///
/// It owns its buffers, and the completion gives them back. Only inline data is borrowed.
#[doc(alias = "ibv_send_wr", alias = "ibv_wr_start")]
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct SendRequest<'a> {
    pub(super) work: Work<'a>,
    pub(super) buffers: Buffers,
    pub(super) ah: Option<Ah>,
}

/// All of a request that it does not own.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work<'a> {
    op: SendOp,
    inline: &'a [u8],
    tag: u64,
    flags: SendFlags,
    target: Target,
    /// Whether it was given an immediate or an rkey that its operation cannot carry.
    overloaded: bool,
}

impl<'a> SendRequest<'a> {
    #[inline]
    fn new(op: SendOp, buffers: Buffers) -> Self {
        let (flags, target) = (SendFlags::SIGNALED, Target::Connected);
        let work = Work { op, inline: &[], tag: 0, flags, target, overloaded: false };
        Self { work, buffers, ah: None }
    }

    #[inline]
    fn inlined(op: SendOp, inline: &'a [u8]) -> Self {
        let mut this = Self::new(op, Buffers::default());
        this.work.inline = inline;
        this.with(SendFlags::INLINE)
    }

    #[inline]
    fn with(mut self, flag: SendFlags) -> Self {
        self.work.flags |= flag;
        self
    }

    /// Sends `data`: a buffer of any kind, an array or `Vec` of them to gather, or `()`.
    #[inline]
    pub fn send(data: impl Into<Buffers>) -> Self {
        Self::new(SendOp::Send, data.into())
    }

    /// Sends bytes that need no registration, for the post copies them. The QP's
    /// `max_inline_data` limits them.
    #[inline]
    pub fn send_inline(data: &'a [u8]) -> Self {
        Self::inlined(SendOp::Send, data)
    }

    /// Writes `data` to the peer's memory.
    #[inline]
    pub fn write(data: impl Into<Buffers>, to: RemoteAddr) -> Self {
        Self::new(SendOp::Write(to), data.into())
    }

    /// Writes bytes that the post copies, as [`send_inline`](Self::send_inline) does.
    #[inline]
    pub fn write_inline(data: &'a [u8], to: RemoteAddr) -> Self {
        Self::inlined(SendOp::Write(to), data)
    }

    /// Fills `into`, for its present length, from the peer's memory.
    #[inline]
    pub fn read(into: impl Writable, from: RemoteAddr) -> Self {
        Self::new(SendOp::Read(from), into.into())
    }

    /// Replaces the peer's aligned `u64` with `swap` if it equals `compare`. The 8 bytes of `old`
    /// get the value that it had, in this machine's byte order.
    #[inline]
    pub fn compare_swap(old: impl Writable, at: RemoteAddr, compare: u64, swap: u64) -> Self {
        Self::new(SendOp::CompareSwap { remote: at, compare, swap }, old.into())
    }

    /// Adds to the peer's aligned `u64`. The 8 bytes of `old` get the value that it had.
    #[inline]
    pub fn fetch_add(old: impl Writable, at: RemoteAddr, add: u64) -> Self {
        Self::new(SendOp::FetchAdd(at, add), old.into())
    }

    /// Writes 8 aligned bytes as one. The QP's `send_ops` must have `ATOMIC_WRITE`.
    pub fn atomic_write(data: [u8; 8], to: RemoteAddr) -> Self {
        Self::new(SendOp::AtomicWrite(to, data), Buffers::default())
    }

    /// Sets the number that its completion will carry.
    #[doc(alias = "wr_id")]
    #[inline]
    pub fn tag(mut self, tag: u64) -> Self {
        self.work.tag = tag;
        self
    }

    /// Has a send or a write deliver an immediate. Such a write consumes a receive of the peer's.
    #[inline]
    pub fn imm(mut self, value: u32) -> Self {
        match self.work.op {
            SendOp::Send => self.work.op = SendOp::SendWithImm(value),
            SendOp::Write(to) => self.work.op = SendOp::WriteWithImm(to, value),
            _ => self.work.overloaded = true,
        }
        self
    }

    /// Has a send invalidate the rkey of a type 2 window of the peer's.
    #[inline]
    pub fn invalidate(mut self, rkey: u32) -> Self {
        match self.work.op {
            SendOp::Send => self.work.op = SendOp::SendWithInv(rkey),
            _ => self.work.overloaded = true,
        }
        self
    }

    /// Sets whether success gives a completion; failure always does.
    ///
    /// Without one, its slot stays taken until a later completion of the queue is polled. Its
    /// buffers are dropped then, which returns them to their pool.
    #[inline]
    pub fn signaled(mut self, signaled: bool) -> Self {
        self.work.flags.set(SendFlags::SIGNALED, signaled);
        self
    }

    /// Has it start only when earlier reads and atomics have completed.
    #[inline]
    pub fn fence(self) -> Self {
        self.with(SendFlags::FENCE)
    }

    /// Has it wake a receiver that waits for solicited completions only.
    #[inline]
    pub fn solicited(self) -> Self {
        self.with(SendFlags::SOLICITED)
    }

    /// Addresses a UD send.
    #[doc(alias = "ibv_wr_set_ud_addr")]
    pub fn to(mut self, ah: &Ah, qp_num: u32, qkey: u32) -> Self {
        self.work.target = Target::Ud { ah: ah.handle(), qp_num, qkey };
        self.ah = Some(ah.clone());
        self
    }

    /// Addresses an XRC request to the SRQ with this number.
    #[doc(alias = "ibv_wr_set_xrc_srqn")]
    pub fn to_srq(mut self, srq_num: u32) -> Self {
        self.work.target = Target::XrcSrq(srq_num);
        self
    }

    /// Gives its buffers back.
    pub fn into_buffers(self) -> Buffers {
        self.buffers
    }

    /// As [`Buffers::lone_sge`], for a request that needs no other check and no rider.
    #[inline(always)]
    pub(super) fn lone_sge(&self, context: &Context) -> Option<Sge> {
        let plain = !self.work.overloaded && self.ah.is_none() && !self.is_watched(context);
        match self.work.inline {
            _ if !plain => None,
            [] => self.buffers.lone_sge(context, self.work.usage()),
            _ => self.work.inline_sge(),
        }
    }

    #[inline(always)]
    fn is_watched(&self, context: &Context) -> bool {
        self.work.usage() == Use::Source
            && self.buffers.may_change()
            && context.host().watches_send_buffers()
    }
}

/// A send or a receive, as a member of a list.
pub(super) trait Request {
    /// Checks what the device cannot, and appends its scatter/gather entries.
    fn describe(&self, context: &Context, sges: &mut Sges) -> Result<()>;

    /// Moves its buffers into an entry for the ledger.
    fn take_entry(&mut self, context: &Context) -> Entry;

    fn buffers_mut(&mut self) -> &mut Buffers;
}

impl Request for SendRequest<'_> {
    #[inline]
    fn describe(&self, context: &Context, sges: &mut Sges) -> Result<()> {
        if self.work.overloaded {
            let why = "only a send carries an rkey to invalidate, and only a send or a write an \
                       immediate; none carries two";
            return Err(invalid!("post_send", "{why}"));
        }
        if let Some(ah) = &self.ah {
            context.owns(ah.0.pd.context(), "address handle", "post_send")?;
        }
        if !self.work.inline.is_empty() {
            let len = self.work.inline.len();
            let too_long = || invalid!("post_send", "no device takes {len} B inline");
            sges.push(self.work.inline_sge().ok_or_else(too_long)?);
        }
        self.buffers.describe(context, self.work.usage(), sges)
    }

    #[inline]
    fn take_entry(&mut self, context: &Context) -> Entry {
        let mut held = self.ah.clone().map(|ah| ah.0 as _);
        if self.is_watched(context) {
            held = Watch::around(self.work.tag, &self.buffers, held);
        }
        Entry { held, ..self.work.entry(mem::take(&mut self.buffers)) }
    }

    fn buffers_mut(&mut self) -> &mut Buffers {
        &mut self.buffers
    }
}

impl Request for (u64, Buffers) {
    #[inline]
    fn describe(&self, context: &Context, sges: &mut Sges) -> Result<()> {
        self.1.describe(context, Use::Receive, sges)
    }

    #[inline]
    fn take_entry(&mut self, _: &Context) -> Entry {
        Entry { tag: self.0, buffers: mem::take(&mut self.1), held: None }
    }

    fn buffers_mut(&mut self) -> &mut Buffers {
        &mut self.1
    }
}

impl Work<'_> {
    #[inline(always)]
    fn inline_sge(&self) -> Option<Sge> {
        // Drivers count inline bytes in a C `int`, so a longer length could pass their check.
        let length = i32::try_from(self.inline.len()).ok()? as u32;
        Some(Sge { addr: self.inline.as_ptr().expose_provenance() as u64, length, lkey: 0 })
    }

    #[inline(always)]
    fn usage(&self) -> Use {
        match self.op {
            SendOp::Read(_) | SendOp::CompareSwap { .. } | SendOp::FetchAdd(..) => Use::Fill,
            _ => Use::Source,
        }
    }

    #[inline(always)]
    pub(super) fn to_raw(self, ticket: u64, sges: &[Sge]) -> SendWr<'_> {
        SendWr { wr_id: ticket, op: self.op, sges, flags: self.flags, target: self.target }
    }

    #[inline(always)]
    pub(super) fn entry(&self, buffers: Buffers) -> Entry {
        Entry { tag: self.tag, buffers, held: None }
    }
}

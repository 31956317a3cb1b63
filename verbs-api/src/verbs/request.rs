//! Send-queue requests, and what a list needs of those and of receives.

use std::mem;

use super::book::Entry;
use super::watch::Watch;
use super::{Ah, Context};
use crate::memory::{Sges, Use};
use crate::raw::{SendOp, SendWr, Sge, Target};
use crate::{Buffers, RemoteAddr, Result, SendFlags, Writable};

/// A work request for [`Qp::post_send`](super::Qp::post_send). By default it is signalled and has
/// tag 0.
///
/// The request owns its buffers, and its completion returns them. Only inline data is borrowed.
#[doc(alias = "ibv_send_wr", alias = "ibv_wr_start")]
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct SendRequest<'a> {
    pub(super) work: Work<'a>,
    pub(super) buffers: Buffers,
    pub(super) ah: Option<Ah>,
}

/// The parts of a send request that own no resources.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work<'a> {
    op: SendOp,
    inline: &'a [u8],
    tag: u64,
    flags: SendFlags,
    target: Target,
    /// Whether the request was given immediate data or an rkey to invalidate that its operation
    /// cannot carry. The post reports this as an error.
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

    /// Creates a send of `data`. It can be a buffer of any kind, an array or `Vec` of buffers to
    /// gather from, or `()` for an empty message.
    #[inline]
    pub fn send(data: impl Into<Buffers>) -> Self {
        Self::new(SendOp::Send, data.into())
    }

    /// Creates an inline send. The post copies `data`, so it need not be registered. Its length is
    /// limited by the QP's `max_inline_data`.
    #[inline]
    pub fn send_inline(data: &'a [u8]) -> Self {
        Self::inlined(SendOp::Send, data)
    }

    /// Creates an RDMA write of `data` to the address `to` in the peer's memory.
    #[inline]
    pub fn write(data: impl Into<Buffers>, to: RemoteAddr) -> Self {
        Self::new(SendOp::Write(to), data.into())
    }

    /// Creates an inline RDMA write. The post copies `data`, as it does for
    /// [`send_inline`](Self::send_inline).
    #[inline]
    pub fn write_inline(data: &'a [u8], to: RemoteAddr) -> Self {
        Self::inlined(SendOp::Write(to), data)
    }

    /// Creates an RDMA read from the address `from` in the peer's memory. It reads as many bytes as
    /// the current length of `into`.
    #[inline]
    pub fn read(into: impl Writable, from: RemoteAddr) -> Self {
        Self::new(SendOp::Read(from), into.into())
    }

    /// Creates an atomic compare-and-swap, which replaces the aligned `u64` at `at` with `swap` if
    /// it equals `compare`. `old` must be 8 bytes long, and receives the previous value in host
    /// byte order.
    #[inline]
    pub fn compare_swap(old: impl Writable, at: RemoteAddr, compare: u64, swap: u64) -> Self {
        Self::new(SendOp::CompareSwap { remote: at, compare, swap }, old.into())
    }

    /// Creates an atomic fetch-and-add on the aligned `u64` at `at`. `old` must be 8 bytes long,
    /// and receives the previous value in host byte order.
    #[inline]
    pub fn fetch_add(old: impl Writable, at: RemoteAddr, add: u64) -> Self {
        Self::new(SendOp::FetchAdd(at, add), old.into())
    }

    /// Creates an atomic write of 8 bytes to the aligned address `to`. The QP must have been
    /// created with `ATOMIC_WRITE` in its `send_ops`.
    pub fn atomic_write(data: [u8; 8], to: RemoteAddr) -> Self {
        Self::new(SendOp::AtomicWrite(to, data), Buffers::default())
    }

    /// Sets the tag that the request's completion will carry. It plays the role of `wr_id` in C.
    #[doc(alias = "wr_id")]
    #[inline]
    pub fn tag(mut self, tag: u64) -> Self {
        self.work.tag = tag;
        self
    }

    /// Adds immediate data to a send or write. A write with immediate data consumes one of the
    /// peer's receives.
    ///
    /// The post fails if the request is of another kind, or already has immediate data or an rkey
    /// to invalidate.
    #[inline]
    pub fn imm(mut self, value: u32) -> Self {
        match self.work.op {
            SendOp::Send => self.work.op = SendOp::SendWithImm(value),
            SendOp::Write(to) => self.work.op = SendOp::WriteWithImm(to, value),
            _ => self.work.overloaded = true,
        }
        self
    }

    /// Makes a send invalidate `rkey`, which belongs to one of the peer's type 2 windows.
    ///
    /// The post fails if the request is not a send, or already has immediate data or an rkey to
    /// invalidate.
    #[inline]
    pub fn invalidate(mut self, rkey: u32) -> Self {
        match self.work.op {
            SendOp::Send => self.work.op = SendOp::SendWithInv(rkey),
            _ => self.work.overloaded = true,
        }
        self
    }

    /// Sets whether the request generates a completion when it succeeds. A failed request always
    /// generates one.
    ///
    /// An unsignalled request occupies its slot in the send queue until a later completion of that
    /// queue is polled. Its buffers are dropped at that point, which returns them to their pool.
    #[inline]
    pub fn signaled(mut self, signaled: bool) -> Self {
        self.work.flags.set(SendFlags::SIGNALED, signaled);
        self
    }

    /// Makes the request start only after earlier reads and atomics have completed.
    #[inline]
    pub fn fence(self) -> Self {
        self.with(SendFlags::FENCE)
    }

    /// Marks the message as solicited, so that it wakes a receiver that waits only for solicited
    /// completions.
    #[inline]
    pub fn solicited(self) -> Self {
        self.with(SendFlags::SOLICITED)
    }

    /// Sets the destination of a UD send.
    #[doc(alias = "ibv_wr_set_ud_addr")]
    pub fn to(mut self, ah: &Ah, qp_num: u32, qkey: u32) -> Self {
        self.work.target = Target::Ud { ah: ah.handle(), qp_num, qkey };
        self.ah = Some(ah.clone());
        self
    }

    /// Sets the number of the remote SRQ that an XRC request targets.
    #[doc(alias = "ibv_wr_set_xrc_srqn")]
    pub fn to_srq(mut self, srq_num: u32) -> Self {
        self.work.target = Target::XrcSrq(srq_num);
        self
    }

    /// Discards the request and returns its buffers.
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
        // Drivers count inline bytes in a C `int`, so a greater length could overflow and pass
        // their size check.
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

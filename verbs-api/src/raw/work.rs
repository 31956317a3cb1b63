//! Work requests, completions and asynchronous events, as backends see them.

use super::{AhHandle, CqHandle, MrHandle, MwHandle, QpHandle, SrqHandle};
use crate::{
    Access, AsyncEventKind, Error, RemoteAddr, SendFlags, SendOps, WcFlags, WcOpcode, WcStatus,
};

/// One piece of a local buffer. The layout is that of the C structure.
#[doc(alias = "ibv_sge")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// Its address as the region counts it ([`MrInfo::iova`](super::MrInfo::iova)); in an inline
    /// request, its address in the process.
    pub addr: u64,
    /// Its length in bytes.
    pub length: u32,
    /// The region's local key.
    pub lkey: u32,
}

/// The range and rights that a memory window is given.
#[doc(alias = "ibv_mw_bind_info")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MwBind {
    /// The region; may be `None` when the length is 0.
    pub mr: Option<MrHandle>,
    /// The start, as the region counts addresses.
    pub addr: u64,
    /// The length in bytes.
    pub length: u64,
    /// The remote rights, and perhaps `ZERO_BASED`.
    pub access: Access,
}

/// What a send-queue request does. Immediates are in host byte order.
#[doc(alias = "ibv_wr_opcode")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendOp {
    /// Sends the buffer.
    Send,
    /// Sends the buffer and an immediate.
    SendWithImm(u32),
    /// Sends the buffer and invalidates this rkey of the peer's.
    SendWithInv(u32),
    /// Writes the buffer there.
    Write(RemoteAddr),
    /// Writes the buffer there, and consumes a receive to deliver an immediate.
    WriteWithImm(RemoteAddr, u32),
    /// Fills the buffer from there.
    Read(RemoteAddr),
    /// Replaces an aligned `u64` if it has the expected value; the buffer gets the old value.
    CompareSwap {
        /// Where the value is.
        remote: RemoteAddr,
        /// What it must equal.
        compare: u64,
        /// What it then becomes.
        swap: u64,
    },
    /// Adds this to an aligned `u64`; the buffer gets the old value.
    FetchAdd(RemoteAddr, u64),
    /// Writes these 8 bytes to an aligned place as one. It takes no buffer.
    AtomicWrite(RemoteAddr, [u8; 8]),
    /// Invalidates this rkey of a local type 2 window.
    LocalInv(u32),
    /// Binds a type 2 window.
    BindMw {
        /// The window.
        mw: MwHandle,
        /// Its new rkey: the old one with another low byte.
        rkey: u32,
        /// Its range and rights.
        bind: MwBind,
    },
}

impl SendOp {
    /// Its flag among the operations that an extended QP declares.
    pub fn flag(&self) -> SendOps {
        match self {
            Self::Send => SendOps::SEND,
            Self::SendWithImm(_) => SendOps::SEND_WITH_IMM,
            Self::SendWithInv(_) => SendOps::SEND_WITH_INV,
            Self::Write(_) => SendOps::WRITE,
            Self::WriteWithImm(..) => SendOps::WRITE_WITH_IMM,
            Self::Read(_) => SendOps::READ,
            Self::CompareSwap { .. } => SendOps::COMPARE_SWAP,
            Self::FetchAdd(..) => SendOps::FETCH_ADD,
            Self::AtomicWrite(..) => SendOps::ATOMIC_WRITE,
            Self::LocalInv(_) => SendOps::LOCAL_INV,
            Self::BindMw { .. } => SendOps::BIND_MW,
        }
    }
}

/// Where a request goes, on transports where the QP alone does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// To the QP's peer.
    #[default]
    Connected,
    /// To a UD QP.
    Ud {
        /// Its address.
        ah: AhHandle,
        /// Its number.
        qp_num: u32,
        /// Its Q_Key. With the top bit set, the sending QP's own Q_Key is used.
        qkey: u32,
    },
    /// To the XRC SRQ with this number, behind the QP's peer.
    XrcSrq(u32),
}

/// A send-queue request.
#[doc(alias = "ibv_send_wr")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SendWr<'a> {
    /// The caller's name for it, returned in its completion.
    pub wr_id: u64,
    /// What it does.
    pub op: SendOp,
    /// Its local buffer.
    pub sges: &'a [Sge],
    /// Its options.
    pub flags: SendFlags,
    /// Where it goes.
    pub target: Target,
}

impl<'a> SendWr<'a> {
    /// A signalled request to the QP's peer.
    #[inline]
    pub const fn new(wr_id: u64, op: SendOp, sges: &'a [Sge]) -> Self {
        Self { wr_id, op, sges, flags: SendFlags::SIGNALED, target: Target::Connected }
    }

    setters!(flags: SendFlags, target: Target);
}

/// A receive request.
#[doc(alias = "ibv_recv_wr")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RecvWr<'a> {
    /// The caller's name for it, returned in its completion.
    pub wr_id: u64,
    /// Its buffer.
    pub sges: &'a [Sge],
}

impl<'a> RecvWr<'a> {
    /// A receive into `sges`.
    #[inline]
    pub const fn new(wr_id: u64, sges: &'a [Sge]) -> Self {
        Self { wr_id, sges }
    }
}

/// A refused post. The requests before `index` were posted; it and those after it were not.
#[doc(alias = "bad_wr")]
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("request {index}: {error}")]
pub struct BadWr {
    /// The first request that was not posted.
    pub index: usize,
    /// Why not.
    pub error: Error,
}

impl From<BadWr> for Error {
    fn from(bad: BadWr) -> Self {
        bad.error
    }
}

/// A completion. Unless it succeeded, only `wr_id`, `status`, `qp_num` and `vendor_err` are valid.
#[doc(alias = "ibv_wc")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wc {
    /// The request's `wr_id`.
    pub wr_id: u64,
    /// How it ended.
    pub status: WcStatus,
    /// What it did.
    pub opcode: WcOpcode,
    /// The device's own code for a failure.
    pub vendor_err: u32,
    /// The bytes received or read, a GRH included; 8 for an atomic.
    pub byte_len: u32,
    /// The immediate in host byte order, or the invalidated rkey, as `flags` says.
    pub imm_or_rkey: u32,
    /// The local QP's number.
    pub qp_num: u32,
    /// The sending QP's number, for a UD receive.
    pub src_qp: u32,
    /// What a receive came with.
    pub flags: WcFlags,
    /// The P_Key index, for a receive on QP1.
    pub pkey_index: u16,
    /// The sender's LID, for a UD receive on InfiniBand.
    pub slid: u16,
    /// The service level, for a UD receive. On RoCE some devices put the kind of IP header here.
    pub sl: u8,
    /// The low bits of the destination LID, for a UD receive on InfiniBand.
    pub dlid_path_bits: u8,
    /// When it completed, in ticks of the device's clock, if the CQ takes timestamps.
    pub timestamp: u64,
}

/// What an asynchronous event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Element {
    /// The whole device.
    Device,
    /// The port with this number.
    Port(u8),
    /// A CQ.
    Cq(CqHandle),
    /// A QP.
    Qp(QpHandle),
    /// An SRQ.
    Srq(SrqHandle),
}

/// An asynchronous event, already acknowledged.
#[doc(alias = "ibv_async_event")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AsyncEvent {
    /// What happened.
    pub kind: AsyncEventKind,
    /// To what.
    pub element: Element,
    /// Why, if the backend knows.
    pub explanation: Option<String>,
}

impl AsyncEvent {
    /// An event with no explanation.
    pub const fn new(kind: AsyncEventKind, element: Element) -> Self {
        Self { kind, element, explanation: None }
    }
}

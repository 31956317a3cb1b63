//! Work completions, which report how a request ended and return its buffers.

use super::Context;
use super::wr_table::{self, Entry};
use crate::raw::Wc;
use crate::{Buf, Buffers, Error, ErrorKind, Result, WcFlags, WcOpcode, WcStatus};

/// The completion of a work request. It owns the buffers that the request was posted with.
///
/// A failed request has no valid opcode or length, so those are available only through
/// [`result`](Self::result).
#[doc(alias = "ibv_wc")]
#[derive(Debug)]
pub struct Completion {
    /// The raw completion, with its `wr_id` replaced by the user's tag.
    wc: Wc,
    timestamps: bool,
    is_recv: bool,
    error: Option<Error>,
    buffers: Buffers,
}

/// The fields of a completion that are valid only if the request succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Success {
    /// The operation that completed.
    pub opcode: WcOpcode,
    /// The number of bytes received or read, including any GRH. It is 8 for an atomic, and
    /// undefined for other requests.
    pub byte_len: u32,
    /// The immediate data of a received message, in host byte order.
    pub imm: Option<u32>,
    /// The rkey that a received message invalidated.
    pub invalidated: Option<u32>,
    /// Whether the first [`GRH_LEN`](crate::GRH_LEN) bytes of a UD receive hold a valid header. The
    /// payload starts after those bytes in either case.
    pub has_grh: bool,
    /// The sending QP's number, for a UD receive.
    pub src_qp: u32,
    /// The completion time in ticks of [`Context::query_clock`], if the CQ was created with
    /// timestamps.
    pub timestamp: Option<u64>,
}

impl Completion {
    /// Builds the completion from `wc` and the table entry of its request.
    #[inline]
    pub(super) fn new(context: &Context, wc: &Wc, timestamps: bool, entry: Entry) -> Self {
        let Entry { tag, mut buffers, keep_alive, .. } = entry;
        let error = (wc.status != WcStatus::SUCCESS).then(|| failure(context, wc));
        if error.is_none() {
            if let Some(keep_alive) = keep_alive {
                keep_alive.succeeded();
            } else if wc.opcode.is_recv() {
                buffers.set_received_len(if wc.opcode == WcOpcode::RECV { wc.byte_len } else { 0 });
            }
        }
        let is_recv = wr_table::is_recv(wc.wr_id);
        Self { wc: Wc { wr_id: tag, ..*wc }, timestamps, is_recv, error, buffers }
    }

    /// Builds the completion of a send work request that a reset of its QP has ended.
    #[cfg(feature = "tokio")]
    pub(super) fn ended_by_reset(qp_num: u32, entry: Entry) -> Self {
        let status = WcStatus::WR_FLUSH_ERR;
        let error = Some(Error::new(ErrorKind::Completion(status), "the QP was reset"));
        let wc = Wc { wr_id: entry.tag, status, qp_num, ..Wc::default() };
        Self { wc, timestamps: false, is_recv: false, error, buffers: entry.buffers }
    }

    pub(super) fn wc(&self) -> &Wc {
        &self.wc
    }

    /// Returns the tag that the request was posted with.
    #[doc(alias = "wr_id")]
    #[inline]
    pub fn tag(&self) -> u64 {
        self.wc.wr_id
    }

    /// Returns the completion status.
    #[inline]
    pub fn status(&self) -> WcStatus {
        self.wc.status
    }

    /// Returns the number of the local QP.
    #[inline]
    pub fn qp_num(&self) -> u32 {
        self.wc.qp_num
    }

    /// Returns whether the request was posted to a receive queue or an SRQ, and not to a send queue.
    /// Unlike the opcode, this is also known if the request failed.
    #[inline]
    pub fn is_recv(&self) -> bool {
        self.is_recv
    }

    /// Returns the vendor-specific error code of a failed request.
    pub fn vendor_err(&self) -> u32 {
        self.wc.vendor_err
    }

    /// Returns the details of a successful request. If the request failed, returns an error of kind
    /// [`ErrorKind::Completion`] with the status and its cause.
    #[inline]
    pub fn result(&self) -> Result<Success> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        let wc = &self.wc;
        let carried = |flag| wc.flags.contains(flag).then_some(wc.imm_or_rkey);
        Ok(Success {
            opcode: wc.opcode,
            byte_len: wc.byte_len,
            imm: carried(WcFlags::WITH_IMM),
            invalidated: carried(WcFlags::WITH_INV),
            has_grh: wc.flags.contains(WcFlags::GRH),
            src_qp: wc.src_qp,
            timestamp: self.timestamps.then_some(wc.timestamp),
        })
    }

    /// Returns the request's buffers. After a receive, the length of each [`Buf`] is the number of
    /// bytes that it received.
    #[inline]
    pub fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    /// Takes the request's buffers, whether or not it succeeded.
    #[inline]
    pub fn into_buffers(self) -> Buffers {
        self.buffers
    }

    /// Takes the buffer of a successful request that had exactly one [`Buf`].
    ///
    /// # Errors
    ///
    /// Fails with the error of [`result`](Self::result) if the request failed, and with
    /// `InvalidInput` if its buffers were anything other than one `Buf`.
    #[inline]
    pub fn into_buf(self) -> Result<Buf> {
        self.error.map_or(Ok(()), Err)?;
        let why = "the request did not hold just one Buf";
        self.buffers.into_single_buf().ok_or_else(|| Error::new(ErrorKind::InvalidInput, why))
    }
}

#[cold]
fn failure(context: &Context, wc: &Wc) -> Error {
    let kind = ErrorKind::Completion(wc.status);
    match context.raw().explain(wc) {
        Some(cause) => Error::new(kind, cause),
        None => Error::new(kind, usual_cause(wc.status)),
    }
}

/// Returns the most common cause of a status, for backends that cannot give the actual cause.
fn usual_cause(status: WcStatus) -> &'static str {
    match status {
        WcStatus::LOC_LEN_ERR => "the message is too long for the receive buffer or the port",
        WcStatus::LOC_QP_OP_ERR => "the request does not suit the QP",
        WcStatus::LOC_PROT_ERR => "a local buffer is of another PD, or lacks a right",
        WcStatus::WR_FLUSH_ERR => "the QP is in an error state, so the request was flushed",
        WcStatus::MW_BIND_ERR => "the window could not be bound or invalidated",
        WcStatus::REM_INV_REQ_ERR => {
            "the peer found the request too long, misaligned or beyond what its QP allows"
        }
        WcStatus::REM_ACCESS_ERR => "the peer refused the rkey, the range or the access",
        WcStatus::REM_OP_ERR => "the peer failed, perhaps on a bad receive buffer",
        WcStatus::RETRY_EXC_ERR => "the peer did not answer within the retries",
        WcStatus::RNR_RETRY_EXC_ERR => "the peer had no receive posted within the RNR retries",
        _ => "the device gives no cause",
    }
}

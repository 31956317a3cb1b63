//! Posting to a send queue, and completing what was posted.

use std::{fmt, slice};

use smallvec::SmallVec;
use softverbs_api::raw::{SendOp, SendWr, Target, Wc};
use softverbs_api::{QpState, QpType, Result, SendFlags, SendOps, WcOpcode, WcStatus};

use super::Qp;
use crate::engine::Payload;
use crate::engine::cq::{Cqe, Frees};
use crate::engine::errors::require;
use crate::engine::memory::{Domain, Memory, Violation};
use crate::engine::recv_queue::{SgList, sg_list, total_len};
use crate::engine::ring::Ring;
use crate::engine::shared::Shared;
use crate::wire::{MASK_24, Psn};

#[derive(Debug)]
pub(super) enum Data {
    Listed(SgList),
    /// Copied when it was posted.
    Inline(SmallVec<[u8; 64]>),
}

#[derive(Debug)]
pub(crate) struct SendWqe {
    wr_id: u64,
    pub(super) op: SendOp,
    pub(super) flags: SendFlags,
    pub(super) target: Target,
    pub(super) data: Data,
    /// The bytes of its local buffer.
    pub(super) len: u32,
    /// Its first PSN, once it has started.
    pub(super) psn: Psn,
    /// The PSNs that it takes, once it has started.
    pub(super) packets: u32,
}

/// Why a request failed: its status, and the end of a sentence whose subject is the request.
pub(super) struct Failure(pub WcStatus, pub String);

impl From<Violation> for Failure {
    fn from(violation: Violation) -> Self {
        Self(WcStatus::LOC_PROT_ERR, format!("has a local buffer that {violation}"))
    }
}

impl SendWqe {
    /// Whether its answer carries data, so that an ACK cannot stand for it.
    #[inline]
    pub(super) fn needs_response(&self) -> bool {
        use SendOp::*;
        matches!(self.op, Read(_) | CompareSwap { .. } | FetchAdd(..) | AtomicWrite(..))
    }

    #[inline]
    pub(super) fn gather(
        &self,
        memory: &Memory,
        domain: Domain,
        offset: u32,
        out: Payload<'_>,
    ) -> Result<(), Violation> {
        match &self.data {
            Data::Listed(sges) => memory.gather(domain, sges, offset, out),
            Data::Inline(bytes) => {
                out.bytes.copy_from_slice(&bytes[offset as usize..][..out.bytes.len()]);
                Ok(())
            }
        }
    }

    /// Its scatter/gather list; empty if it is inline.
    #[inline]
    pub(super) fn sges(&self) -> &[softverbs_api::raw::Sge] {
        match &self.data {
            Data::Listed(sges) => sges,
            Data::Inline(_) => &[],
        }
    }

    fn opcode(&self) -> WcOpcode {
        match self.op {
            SendOp::Write(_) | SendOp::WriteWithImm(..) => WcOpcode::RDMA_WRITE,
            SendOp::Read(_) => WcOpcode::RDMA_READ,
            SendOp::CompareSwap { .. } => WcOpcode::COMP_SWAP,
            SendOp::FetchAdd(..) => WcOpcode::FETCH_ADD,
            SendOp::AtomicWrite(..) => WcOpcode::ATOMIC_WRITE,
            SendOp::LocalInv(_) => WcOpcode::LOCAL_INV,
            SendOp::BindMw { .. } => WcOpcode::BIND_MW,
            _ => WcOpcode::SEND,
        }
    }
}

impl fmt::Display for SendWqe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.len;
        match self.opcode() {
            WcOpcode::SEND => write!(f, "send of {len} B"),
            WcOpcode::RDMA_WRITE => write!(f, "write of {len} B"),
            WcOpcode::RDMA_READ => write!(f, "read of {len} B"),
            WcOpcode::COMP_SWAP => f.write_str("compare-and-swap"),
            WcOpcode::FETCH_ADD => f.write_str("fetch-and-add"),
            WcOpcode::ATOMIC_WRITE => f.write_str("atomic write"),
            WcOpcode::LOCAL_INV => f.write_str("local invalidate"),
            _ => f.write_str("window bind"),
        }
    }
}

#[derive(Debug)]
pub(crate) struct SendQueue {
    /// The requests that have not completed, oldest first.
    pub(super) wqes: Ring<SendWqe>,
    /// The slots in use: a request keeps its slot until a completion at or after it is polled.
    pub occupied: u32,
    /// The requests that have finished, unsignalled, since the last completion.
    unreported: u32,
}

impl SendQueue {
    pub fn new(wqes: Ring<SendWqe>) -> Self {
        Self { wqes, occupied: 0, unreported: 0 }
    }

    pub(super) fn clear(&mut self) {
        self.wqes.clear();
        (self.occupied, self.unreported) = (0, 0);
    }
}

impl Qp {
    /// Checks a request that would go `behind` others which are checked but not yet queued.
    #[inline]
    pub fn check_send(&self, dev: &Shared, wr: &SendWr<'_>, behind: u32) -> Result<()> {
        let (id, state, op) = (&self.id, self.state, wr.op.flag());
        let (qp_type, cap) = (id.qp_type, id.cap);
        require!(state >= QpState::Rts, "the QP is in {state}; sends can be posted from RTS on");
        require!(qp_type.operations().contains(op), "a QP of type {qp_type} cannot carry {op}");
        require!(
            id.send_ops.map_or(op != SendOps::ATOMIC_WRITE, |ops| ops.contains(op)),
            "the request needs a QP that was made with {op} among its send_ops"
        );
        if self.sq.occupied + behind >= cap.max_send_wr {
            return self.refuse_when_full();
        }
        let (entries, most) = (wr.sges.len(), cap.max_send_sge);
        if wr.flags.contains(SendFlags::INLINE) {
            let (len, most) = (total_len(wr.sges), cap.max_inline_data);
            let fills = SendOps::READ | SendOps::COMPARE_SWAP | SendOps::FETCH_ADD;
            require!(!fills.contains(op), "{op} fills its buffer, so it cannot be inline");
            require!(len <= most, "{len} B are inline, and the QP's max_inline_data is {most}");
        }
        require!(
            entries <= most as usize,
            "the list has {entries} entries, and the QP's max_send_sge is {most}"
        );
        match (qp_type, wr.target) {
            (QpType::Ud, Target::Ud { ah, qp_num, .. }) => {
                dev.ahs.find(id.owner, ah.0)?;
                require!(qp_num <= MASK_24, "the QP number {qp_num:#x} has more than 24 bits");
            }
            (QpType::Ud, _) => require!(false, "a UD send needs an address handle"),
            (QpType::XrcSend, Target::XrcSrq(_)) => {}
            (QpType::XrcSend, _) => require!(
                (SendOps::LOCAL_INV | SendOps::BIND_MW).contains(op),
                "an XRC request needs the number of the peer's SRQ"
            ),
            _ => {}
        }
        Ok(())
    }

    #[cold]
    fn refuse_when_full(&self) -> Result<()> {
        let (sq, slots) = (&self.sq, self.id.cap.max_send_wr);
        let signalled = |wqe: &SendWqe| wqe.flags.contains(SendFlags::SIGNALED);
        let stuck =
            slots > 0 && sq.unreported + sq.wqes.len() == slots && !sq.wqes.iter().any(signalled);
        let hint = if stuck {
            "none of them is signalled, so none will ever free"
        } else {
            "one frees when a completion at or after it is polled"
        };
        let why = format!("the send queue has {slots} slots, and they are in use; {hint}");
        Err(softverbs_api::Error::new(softverbs_api::ErrorKind::Exhausted, why))
    }

    /// Queues a request that has passed [`check_send`](Self::check_send).
    ///
    /// # Safety
    ///
    /// The entries of an inline request are readable.
    #[inline]
    pub unsafe fn push_send(&mut self, dev: &mut Shared, wr: &SendWr<'_>) {
        let data = if wr.flags.contains(SendFlags::INLINE) {
            let mut bytes = SmallVec::new();
            for sge in wr.sges.iter().filter(|sge| sge.length > 0) {
                let start = std::ptr::with_exposed_provenance(sge.addr as usize);
                // SAFETY: the caller promises it.
                bytes.extend_from_slice(unsafe {
                    slice::from_raw_parts(start, sge.length as usize)
                });
            }
            Data::Inline(bytes)
        } else {
            Data::Listed(sg_list(wr.sges))
        };
        let mut flags = wr.flags;
        flags.set(SendFlags::SIGNALED, self.id.sig_all || wr.flags.contains(SendFlags::SIGNALED));
        let SendWr { wr_id, op, target, .. } = *wr;
        let len = total_len(wr.sges);
        self.sq.wqes.push(SendWqe {
            wr_id,
            op,
            flags,
            target,
            data,
            len,
            psn: Psn::default(),
            packets: 0,
        });
        self.sq.occupied += 1;
        match self.state {
            QpState::Sqe | QpState::Error => self.flush_sends(dev),
            _ => self.schedule(dev),
        }
    }

    /// Takes the oldest request off the queue, and reports it if it is signalled or failed.
    #[inline]
    pub(super) fn complete_send(&mut self, dev: &mut Shared, status: WcStatus, cause: u32) {
        let (Some(wqe), Some(cq)) = (self.sq.wqes.get(0), self.id.send_cq) else {
            return self.sq.wqes.discard();
        };
        self.sq.unreported += 1;
        let mut wc = Wc::default();
        if status == WcStatus::SUCCESS {
            if !wqe.flags.contains(SendFlags::SIGNALED) {
                return self.sq.wqes.discard();
            }
            wc.opcode = wqe.opcode();
            // The specification gives no length to the others, and hardware leaves it undefined.
            if wqe.needs_response() {
                wc.byte_len = if matches!(wqe.op, SendOp::Read(_)) { wqe.len } else { 8 };
            }
        }
        (wc.wr_id, wc.status, wc.vendor_err, wc.qp_num) = (wqe.wr_id, status, cause, self.id.num);
        self.sq.wqes.discard();
        let frees = Frees::Send(std::mem::take(&mut self.sq.unreported));
        dev.complete(cq, Cqe { wc, qp: self.id.index, frees, urgent: false });
    }

    /// Fails the oldest request. A reliable QP enters Error; another only stops its send queue.
    #[cold]
    pub(super) fn fail_send(&mut self, dev: &mut Shared, Failure(status, why): Failure) {
        let why = format!("{} {why}", self.sq.wqes[0]);
        tracing::info!(qp = self.id.num, %status, why, "request failed");
        let summary = format!("an earlier request failed with {status}: {why}");
        let cause = dev.causes.add(why);
        self.complete_send(dev, status, cause);
        if self.is_reliable() {
            return self.fail(dev, &summary);
        }
        self.set_state(dev, QpState::Sqe);
        self.flush_cause = dev.causes.add(format!("QP {:#x} is in SQE: {summary}", self.id.num));
        self.stop_requester(dev);
        self.flush_sends(dev);
    }

    pub(super) fn flush_sends(&mut self, dev: &mut Shared) {
        for _ in 0..self.sq.wqes.len() {
            self.complete_send(dev, WcStatus::WR_FLUSH_ERR, self.flush_cause);
        }
    }
}

//! Taking, filling and completing receives.

use softverbs_api::raw::Wc;
use softverbs_api::{WcFlags, WcOpcode, WcStatus};

use super::Qp;
use crate::engine::cq::{Cqe, Frees};
use crate::engine::memory::Domain;
use crate::engine::recv_queue::{RecvWqe, total_len};
use crate::engine::shared::Shared;
use crate::wire::{Headers, Layout};

/// A receive that has left its queue for a message, and has not completed.
#[derive(Debug)]
pub(super) struct Taken {
    wqe: RecvWqe,
    cq: u32,
    domain: Domain,
    frees: Frees,
}

impl Taken {
    /// Puts `data` at `offset` of the buffer. A failure has the receive's status, and the end of a
    /// sentence whose subject is the message.
    #[inline]
    pub fn fill(&self, dev: &Shared, offset: u32, data: &[u8]) -> Result<(), (WcStatus, String)> {
        let room = total_len(&self.wqe.sges);
        if u64::from(offset) + data.len() as u64 > room.into() {
            return Err((
                WcStatus::LOC_LEN_ERR,
                format!("is longer than the receive buffer of {room} B"),
            ));
        }
        dev.memory.scatter(self.domain, &self.wqe.sges, offset, data).map_err(|violation| {
            (WcStatus::LOC_PROT_ERR, format!("met a receive buffer that {violation}"))
        })
    }
}

/// The successful completion of a message of `len` bytes that ends with these headers.
#[inline]
pub(super) fn success(opcode: WcOpcode, len: u32, headers: &Headers) -> Wc {
    let mut wc = Wc::default();
    (wc.opcode, wc.byte_len) = (opcode, len);
    if headers.bth.opcode.has(Layout::IMM) {
        (wc.flags, wc.imm_or_rkey) = (WcFlags::WITH_IMM, headers.imm);
    } else if headers.bth.opcode.has(Layout::IETH) {
        (wc.flags, wc.imm_or_rkey) = (WcFlags::WITH_INV, headers.invalidate_rkey);
    }
    wc
}

impl Qp {
    /// Makes sure that the QP holds a receive, from `srq` or else its own queue. False if there is none.
    #[inline]
    pub(super) fn take_receive(&mut self, dev: &mut Shared, srq: Option<u32>) -> bool {
        if self.responder.taken.is_none() {
            self.responder.taken = self.next_receive(dev, srq);
        }
        self.responder.taken.is_some()
    }

    #[inline]
    fn next_receive(&mut self, dev: &mut Shared, srq: Option<u32>) -> Option<Taken> {
        let Some(index) = srq else {
            let cq = self.id.recv_cq?;
            return Some(Taken {
                wqe: self.rq.waiting.pop()?,
                cq,
                domain: self.id.domain,
                frees: Frees::Recv,
            });
        };
        let srq = &dev.srqs[index];
        let (cq, domain) = (srq.xrc.map(|xrc| xrc.cq).or(self.id.recv_cq)?, srq.domain);
        Some(Taken { wqe: dev.take_from_srq(index)?, cq, domain, frees: Frees::Srq(index) })
    }

    /// Completes the receive that the QP holds, if any, with `wc`.
    #[inline]
    pub(super) fn complete_receive(&mut self, dev: &mut Shared, mut wc: Wc, solicited: bool) {
        if let Some(Taken { wqe, cq, frees, .. }) = self.responder.taken.take() {
            (wc.wr_id, wc.qp_num) = (wqe.wr_id, self.id.num);
            dev.complete(cq, Cqe { wc, qp: self.id.index, frees, urgent: solicited });
        }
    }

    fn complete_receive_badly(&mut self, dev: &mut Shared, status: WcStatus, cause: u32) {
        let mut wc = Wc::default();
        (wc.status, wc.vendor_err) = (status, cause);
        self.complete_receive(dev, wc, false);
    }

    /// Fails the receive that the QP holds, if any, and the QP with it. Requests that came before
    /// are still answered, since a NAK takes its turn behind them.
    #[cold]
    pub(super) fn fail_receive(&mut self, dev: &mut Shared, status: WcStatus, why: &str) {
        tracing::info!(qp = self.id.num, why, "incoming request failed");
        if self.responder.taken.is_some() {
            let cause = dev.causes.add(why.into());
            self.complete_receive_badly(dev, status, cause);
        }
        self.enter_error(dev, why);
    }

    /// Flushes the receive that the QP holds, and its own queue. An SRQ keeps its requests.
    pub fn flush_receives(&mut self, dev: &mut Shared) {
        while self.take_receive(dev, None) {
            self.complete_receive_badly(dev, WcStatus::WR_FLUSH_ERR, self.flush_cause);
        }
    }

    /// Drops the receive that the QP holds, with no completion.
    pub(super) fn abandon_receive(&mut self, dev: &mut Shared) {
        if let Some(Taken { frees: Frees::Srq(index), .. }) = self.responder.taken.take() {
            dev.srqs[index].queue.occupied -= 1;
        }
    }

    /// Lets go of a receive of an XRC SRQ that is being destroyed.
    pub fn forget_srq(&mut self, srq: u32) {
        self.responder
            .taken
            .take_if(|taken| matches!(taken.frees, Frees::Srq(index) if index == srq));
    }
}

//! The receiving half of a connected QP: each request passes a row of checks, and is carried out.

use std::collections::VecDeque;

use softverbs_api::{Access, AsyncEventKind, QpState, RemoteAddr, WcOpcode, WcStatus};

use super::Qp;
use super::receive::{Taken, success};
use super::responses::{Answer, Response};
use crate::DropReason;
use crate::engine::errors::rarely;
use crate::engine::memory::{Domain, Violation};
use crate::engine::shared::Shared;
use crate::wire::{Layout, MASK_24, Nak, Operation, Packet, Psn, Syndrome};

#[derive(Debug, Default)]
pub(super) struct Responder {
    expected: Psn,
    /// The number of requests completed, in 24 bits.
    pub msn: u32,
    /// A NAK has named the expected PSN, so packets past it are dropped in silence.
    nak_sent: bool,
    /// A packet has come in RTR, and been reported.
    established: bool,
    /// The message whose first packet has come and whose last has not.
    message: Option<Message>,
    /// An unreliable QP keeps this for the next message when one is lost.
    pub taken: Option<Taken>,
    /// What is to be sent, in PSN order.
    pub responses: VecDeque<Response>,
    /// The PSN to acknowledge after those. One ACK stands for all that came in a batch.
    pub ack: Option<Psn>,
    /// The ACK that a queued response stands for. It is owed again if that response is given up.
    pub implied_ack: Option<Psn>,
    /// A message has ended without asking for an ACK, and no answer has covered it since.
    pub unasked: bool,
    /// The results of the latest atomics, which a repeat is answered from.
    pub atomics: VecDeque<(Psn, u64)>,
}

impl Responder {
    pub fn expect(&mut self, psn: Psn) {
        self.expected = psn;
    }

    pub fn expected(&self) -> Psn {
        self.expected
    }
}

#[derive(Clone, Copy, Debug)]
struct Message {
    operation: Operation,
    /// The bytes so far.
    offset: u32,
    /// Where a write goes, and its length.
    at: RemoteAddr,
    len: u32,
}

/// Where a request's receives and memory are: the QP's own, or those of the XRC SRQ that it names.
#[derive(Clone, Copy)]
pub(super) struct Scope {
    srq: Option<u32>,
    pub domain: Domain,
}

/// Why a request is not carried out. Each text ends a sentence whose subject is the request.
pub(super) enum Refusal {
    NoReceive,
    Invalid(String),
    Forbidden(Violation),
    /// The receive buffer is at fault, and completes with this status.
    BadReceive(WcStatus, String),
}

impl From<Violation> for Refusal {
    fn from(violation: Violation) -> Self {
        Self::Forbidden(violation)
    }
}

macro_rules! invalid_unless {
    ($condition:expr, $($why:tt)*) => {
        if !$condition {
            return Err(rarely(move || Refusal::Invalid(format!($($why)*))));
        }
    };
}

impl Qp {
    pub(super) fn handle_request(
        &mut self,
        dev: &mut Shared,
        packet: &Packet<'_>,
    ) -> Result<(), DropReason> {
        if self.state == QpState::Rtr && !std::mem::replace(&mut self.responder.established, true) {
            self.raise(dev, AsyncEventKind::COMM_EST, None);
        }
        let (bth, responder) = (&packet.headers.bth, &self.responder);
        if !self.is_reliable() {
            // UC never asks again: a message with a gap is lost, and the next one starts afresh.
            if bth.opcode.position().starts() {
                (self.responder.expected, self.responder.message) = (bth.psn, None);
            } else if bth.psn != responder.expected || responder.message.is_none() {
                self.responder.message = None;
                return Err(DropReason::OutOfSequence);
            }
        } else if bth.psn.is_before(responder.expected) {
            dev.counters.duplicates += 1;
            return self.answer_duplicate(dev, packet);
        } else if bth.psn != responder.expected {
            if !std::mem::replace(&mut self.responder.nak_sent, true) {
                self.send_nak(dev, Syndrome::Nak(Nak::PsnSequence));
            }
            return Err(DropReason::OutOfSequence);
        }
        self.responder.nak_sent = false;
        self.execute(dev, packet).or_else(|refusal| self.refuse(dev, packet, refusal))
    }

    /// Carries out the packet with the expected PSN.
    #[inline]
    fn execute(&mut self, dev: &mut Shared, packet: &Packet<'_>) -> Result<(), Refusal> {
        let bth = &packet.headers.bth;
        let message = self.check_order(packet)?;
        self.check_permission(message.operation)?;
        self.check_length(dev, packet, &message)?;
        let scope = self.scope(dev, packet)?;
        match message.operation {
            Operation::Send => self.execute_send(dev, packet, &message, scope)?,
            Operation::Write => self.execute_write(dev, packet, &message, scope)?,
            _ => return self.execute_and_respond(dev, packet, scope),
        }
        let (ends, responder) = (bth.opcode.position().ends(), &mut self.responder);
        let offset = message.offset + packet.payload.len() as u32;
        responder.message = (!ends).then_some(Message { offset, ..message });
        responder.msn = (responder.msn + u32::from(ends)) & MASK_24;
        responder.expected += 1;
        if self.is_reliable() {
            if bth.ack_request {
                self.send_ack(dev);
            } else {
                self.responder.unasked |= ends;
            }
        }
        Ok(())
    }

    /// The message that the packet starts or continues.
    #[inline]
    fn check_order(&self, packet: &Packet<'_>) -> Result<Message, Refusal> {
        let (opcode, reth) = (packet.headers.bth.opcode, &packet.headers.reth);
        let operation = opcode.operation();
        match (self.responder.message, opcode.position().starts()) {
            (None, true) => Ok(Message {
                operation,
                offset: 0,
                at: RemoteAddr::new(reth.addr, reth.rkey),
                len: reth.len,
            }),
            (Some(message), false) if message.operation == operation => Ok(message),
            _ => Err(rarely(move || {
                Refusal::Invalid(format!("has a packet {opcode} out of its message's order"))
            })),
        }
    }

    #[inline]
    pub(super) fn check_permission(&self, operation: Operation) -> Result<(), Refusal> {
        let need = match operation {
            Operation::Send => return Ok(()),
            Operation::Write | Operation::AtomicWrite => Access::REMOTE_WRITE,
            Operation::ReadRequest => Access::REMOTE_READ,
            _ => Access::REMOTE_ATOMIC,
        };
        let has = self.attr.access.unwrap_or_default();
        invalid_unless!(
            has.contains(need),
            "needs {need} among the responding QP's access flags, which are {has}"
        );
        Ok(())
    }

    #[inline]
    fn check_length(
        &self,
        dev: &Shared,
        packet: &Packet<'_>,
        message: &Message,
    ) -> Result<(), Refusal> {
        let (len, mtu) = (packet.payload.len() as u32, self.mtu);
        let position = packet.headers.bth.opcode.position();
        let fits =
            if position.ends() { len <= mtu && (len > 0 || position.starts()) } else { len == mtu };
        invalid_unless!(
            fits,
            "has a packet of {len} B, which does not suit the responder's path MTU of {mtu}"
        );
        let (so_far, longest) = (message.offset + len, dev.config.limits.max_msg_sz);
        invalid_unless!(
            so_far.max(message.len) <= longest,
            "is over the responder's max_msg_sz of {longest} B"
        );
        if matches!(message.operation, Operation::Write | Operation::AtomicWrite) {
            let agrees = if position.ends() { so_far == message.len } else { so_far < message.len };
            invalid_unless!(agrees, "announces {} B and carries another amount", message.len);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn scope(&self, dev: &Shared, packet: &Packet<'_>) -> Result<Scope, Refusal> {
        let Some(xrc_domain) = self.id.xrc_domain else {
            return Ok(Scope { srq: self.id.srq, domain: self.id.domain });
        };
        let number = packet.headers.xrc_srq;
        let index = dev.numbering.index(number);
        let srq = dev.srqs.get(index).filter(|_| dev.numbering.number(index) == number);
        match srq.filter(|srq| srq.xrc.is_some_and(|xrc| xrc.xrc_domain == xrc_domain)) {
            Some(srq) => Ok(Scope { srq: Some(index), domain: srq.domain }),
            None => Err(Refusal::Invalid(format!(
                "names SRQ {number:#x}, which is not in the responder's XRC domain"
            ))),
        }
    }

    #[inline]
    fn execute_send(
        &mut self,
        dev: &mut Shared,
        packet: &Packet<'_>,
        message: &Message,
        scope: Scope,
    ) -> Result<(), Refusal> {
        let (headers, opcode) = (&packet.headers, packet.headers.bth.opcode);
        if opcode.position().starts() && !self.take_receive(dev, scope.srq) {
            return Err(Refusal::NoReceive);
        }
        let Some(taken) = &self.responder.taken else {
            return Err(Refusal::Invalid("went to an SRQ that was destroyed meanwhile".into()));
        };
        taken
            .fill(dev, message.offset, packet.payload)
            .map_err(|(status, why)| Refusal::BadReceive(status, why))?;
        if opcode.has(Layout::IETH) {
            dev.memory.invalidate(scope.domain, Some(self.id.handle.0), headers.invalidate_rkey)?;
        }
        if opcode.position().ends() {
            let len = message.offset + packet.payload.len() as u32;
            self.complete_receive(
                dev,
                success(WcOpcode::RECV, len, headers),
                headers.bth.solicited,
            );
        }
        Ok(())
    }

    #[inline]
    fn execute_write(
        &mut self,
        dev: &mut Shared,
        packet: &Packet<'_>,
        message: &Message,
        scope: Scope,
    ) -> Result<(), Refusal> {
        let headers = &packet.headers;
        let with_imm = headers.bth.opcode.has(Layout::IMM);
        if with_imm && !self.take_receive(dev, scope.srq) {
            return Err(Refusal::NoReceive);
        }
        // An empty write needs no rkey. Others are checked whole at each packet, as the region may go.
        if message.len > 0 {
            let through = (scope.domain, self.id.handle.0);
            let whole =
                dev.memory.remote(through, message.at, message.len, Access::REMOTE_WRITE)?;
            let part = whole.part(message.offset.into(), packet.payload.len() as u64);
            part.expect("the length was checked").write(packet.payload).map_err(Violation::from)?;
        }
        if with_imm {
            let wc = success(WcOpcode::RECV_RDMA_WITH_IMM, message.len, headers);
            self.complete_receive(dev, wc, headers.bth.solicited);
        }
        Ok(())
    }

    /// Carries out a read or an atomic, each of which holds a resource until it is answered.
    #[inline(never)]
    fn execute_and_respond(
        &mut self,
        dev: &mut Shared,
        packet: &Packet<'_>,
        scope: Scope,
    ) -> Result<(), Refusal> {
        let depth = usize::from(self.attr.max_dest_rd_atomic.unwrap_or(0));
        let held =
            self.responder.responses.iter().filter(|response| response.holds_resource()).count();
        invalid_unless!(
            held < depth,
            "is one more read or atomic in flight than the responder's max_dest_rd_atomic of {depth} allows"
        );
        let psn = packet.headers.bth.psn;
        let answer =
            match packet.headers.bth.opcode.operation() {
                Operation::ReadRequest => {
                    let read = Answer::read(packet, scope);
                    self.source_of(dev, &read)?;
                    read
                }
                Operation::AtomicWrite => {
                    let (reth, value) = (&packet.headers.reth, packet.payload.try_into());
                    let Ok(value) = value.map(u64::from_ne_bytes) else {
                        return Err(Refusal::Invalid("does not carry exactly 8 B".into()));
                    };
                    let at = RemoteAddr::new(reth.addr, reth.rkey);
                    self.update_word(dev, scope, at, Access::REMOTE_WRITE, |_| value)?;
                    Answer::Written
                }
                operation => {
                    let atomic = packet.headers.atomic;
                    let at = RemoteAddr::new(atomic.addr, atomic.rkey);
                    let old = self.update_word(dev, scope, at, Access::REMOTE_ATOMIC, |old| {
                        match operation {
                            Operation::FetchAdd => old.wrapping_add(atomic.swap_add),
                            _ if old == atomic.compare => atomic.swap_add,
                            _ => old,
                        }
                    })?;
                    self.responder.atomics.truncate(depth - 1);
                    self.responder.atomics.push_front((psn, old));
                    Answer::Atomic(old)
                }
            };
        self.responder.expected += answer.packets(self.mtu);
        self.responder.msn = (self.responder.msn + 1) & MASK_24;
        self.respond(dev, psn, answer);
        Ok(())
    }

    fn update_word(
        &self,
        dev: &Shared,
        scope: Scope,
        at: RemoteAddr,
        need: Access,
        change: impl Fn(u64) -> u64,
    ) -> Result<u64, Refusal> {
        invalid_unless!(
            at.addr.is_multiple_of(8),
            "is at {:#x}, which is not aligned to 8 B",
            at.addr
        );
        let word = dev.memory.remote((scope.domain, self.id.handle.0), at, 8, need)?;
        invalid_unless!(
            word.is_aligned(),
            "is at {:#x}, where the memory is not aligned to 8 B",
            at.addr
        );
        Ok(word.update(change).map_err(Violation::from)?)
    }

    /// Refuses the packet with the expected PSN.
    #[cold]
    fn refuse(
        &mut self,
        dev: &mut Shared,
        packet: &Packet<'_>,
        refusal: Refusal,
    ) -> Result<(), DropReason> {
        if !self.is_reliable() {
            self.responder.message = None;
        }
        let (nak, status, why) = match refusal {
            Refusal::NoReceive => {
                if self.is_reliable() {
                    self.responder.nak_sent = true;
                    self.send_nak(
                        dev,
                        Syndrome::RnrNak { timer: self.attr.min_rnr_timer.unwrap_or(0) },
                    );
                }
                return Err(DropReason::NoReceive);
            }
            Refusal::Invalid(why) | Refusal::Forbidden(Violation(why)) if !self.is_reliable() => {
                // Nothing else tells either side.
                tracing::info!(qp = self.id.num, "dropped an unreliable request that {why}");
                return Err(DropReason::Refused);
            }
            Refusal::Invalid(why) => (Nak::InvalidRequest, WcStatus::REM_INV_REQ_ERR, why),
            Refusal::Forbidden(violation) => {
                (Nak::RemoteAccess, WcStatus::LOC_ACCESS_ERR, violation.0)
            }
            Refusal::BadReceive(status @ WcStatus::LOC_LEN_ERR, why) => {
                (Nak::InvalidRequest, status, why)
            }
            Refusal::BadReceive(status, why) => (Nak::RemoteOperational, status, why),
        };
        if self.is_reliable() {
            self.send_nak(dev, Syndrome::Nak(nak));
        }
        let len = self.responder.message.map_or(packet.headers.reth.len, |message| message.len);
        let noun = match packet.headers.bth.opcode.operation() {
            Operation::Send => "send",
            Operation::Write => &format!("write of {len} B"),
            Operation::ReadRequest => &format!("read of {len} B"),
            _ => "atomic",
        };
        self.fail_as_responder(dev, (noun, packet.headers.bth.psn), status, why);
        Ok(())
    }

    /// Enters Error over a peer's request. Without a receive to complete, an event tells the program.
    pub(super) fn fail_as_responder(
        &mut self,
        dev: &mut Shared,
        (noun, psn): (&str, Psn),
        status: WcStatus,
        why: String,
    ) {
        let sentence = format!("an incoming {noun} from {} {why}", self.route.dst);
        dev.witness.note_refusal((self.route.src, self.id.num, psn), why);
        if self.responder.taken.is_none() {
            let kind = match status {
                WcStatus::LOC_ACCESS_ERR => AsyncEventKind::QP_ACCESS_ERR,
                _ => AsyncEventKind::QP_REQ_ERR,
            };
            self.raise(dev, kind, Some(sentence.clone()));
        }
        self.fail_receive(dev, status, &sentence);
    }
}

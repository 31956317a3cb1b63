//! What a reliable responder sends: ACKs, NAKs, read responses and the results of atomics.

use softverbs_api::{Access, QpState, RemoteAddr, WcStatus};

use super::Qp;
use super::requester::QUANTUM;
use super::responder::Scope;
use crate::DropReason;
use crate::engine::Outbox;
use crate::engine::memory::{Domain, Span, Violation};
use crate::engine::shared::Shared;
use crate::wire::{Aeth, Headers, Nak, Opcode, Operation, Packet, Position, Psn, Syndrome};

/// The most responses queued before repeats and NAKs that ask for a retry are dropped. It is twice
/// the greatest read depth, and some.
const MAX_RESPONSES: usize = 288;

#[derive(Clone, Copy, Debug)]
pub(super) enum Answer {
    /// The data is fetched as it is sent, so a later write without a fence can overtake it.
    Read {
        domain: Domain,
        at: RemoteAddr,
        len: u32,
    },
    /// What an atomic found.
    Atomic(u64),
    /// An atomic write is done.
    Written,
    Nak(Syndrome),
}

impl Answer {
    pub fn read(request: &Packet<'_>, scope: Scope) -> Self {
        let reth = &request.headers.reth;
        Self::Read {
            domain: scope.domain,
            at: RemoteAddr::new(reth.addr, reth.rkey),
            len: reth.len,
        }
    }

    pub fn packets(&self, mtu: u32) -> u32 {
        match self {
            Self::Read { len, .. } => len.div_ceil(mtu).max(1),
            _ => 1,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Response {
    psn: Psn,
    answer: Answer,
    msn: u32,
    /// The packets of it that have gone.
    sent: u32,
    /// Whether it answers a request that was answered before.
    repeat: bool,
}

impl Response {
    /// Whether it counts against `max_dest_rd_atomic`.
    pub fn holds_resource(&self) -> bool {
        !self.repeat && !matches!(self.answer, Answer::Nak(_))
    }
}

impl Qp {
    /// Acknowledges all that has been carried out.
    #[inline]
    pub(super) fn send_ack(&mut self, dev: &mut Shared) {
        self.responder.ack = Some(self.responder.expected().prev());
        self.responder.unasked = false;
        self.schedule(dev);
    }

    /// Acknowledges the messages that left the asking to a later one, which may now never be taken.
    pub fn acknowledge_unasked(&mut self, dev: &mut Shared) {
        if self.responder.unasked {
            self.send_ack(dev);
        }
    }

    /// Refuses the expected PSN.
    #[cold]
    pub(super) fn send_nak(&mut self, dev: &mut Shared, syndrome: Syndrome) {
        let is_rnr = matches!(syndrome, Syndrome::RnrNak { .. });
        let asks_for_retry = is_rnr || syndrome == Syndrome::Nak(Nak::PsnSequence);
        if !asks_for_retry || self.responder.responses.len() < MAX_RESPONSES {
            *if is_rnr { &mut dev.counters.rnr_naks_sent } else { &mut dev.counters.naks_sent } +=
                1;
            self.respond(dev, self.responder.expected(), Answer::Nak(syndrome));
        }
    }

    /// Queues the answer to the newest request, which stands for any ACK before it.
    pub(super) fn respond(&mut self, dev: &mut Shared, psn: Psn, answer: Answer) {
        let responder = &mut self.responder;
        let unasked = std::mem::take(&mut responder.unasked).then(|| psn.prev());
        responder.implied_ack = unasked.or(responder.ack.take()).or(responder.implied_ack);
        responder.responses.push_back(Response {
            psn,
            answer,
            msn: responder.msn,
            sent: 0,
            repeat: false,
        });
        self.schedule(dev);
    }

    /// Answers a request that was carried out before. Only a read is carried out again.
    #[cold]
    pub(super) fn answer_duplicate(
        &mut self,
        dev: &mut Shared,
        packet: &Packet<'_>,
    ) -> Result<(), DropReason> {
        let (psn, operation) = (packet.headers.bth.psn, packet.headers.bth.opcode.operation());
        let answer = match operation {
            Operation::Send | Operation::Write => {
                if packet.headers.bth.ack_request {
                    self.send_ack(dev);
                }
                return Ok(());
            }
            Operation::ReadRequest => {
                let scope = self.check_permission(operation).and_then(|()| self.scope(dev, packet));
                Answer::read(packet, scope.map_err(|_| DropReason::Stale)?)
            }
            Operation::AtomicWrite => Answer::Written,
            _ => {
                let saved = self.responder.atomics.iter().find(|saved| saved.0 == psn);
                Answer::Atomic(saved.ok_or(DropReason::Stale)?.1)
            }
        };
        let (mtu, responder) = (self.mtu, &mut self.responder);
        if answer.packets(mtu) > responder.expected().since(psn)
            || responder.responses.len() >= MAX_RESPONSES
        {
            return Err(DropReason::Stale);
        }
        // It replaces what is left of the first answer.
        responder.responses.retain(|old| {
            matches!(old.answer, Answer::Nak(_)) || psn.since(old.psn) >= old.answer.packets(mtu)
        });
        let place = responder.responses.partition_point(|old| !old.psn.is_after(psn));
        responder
            .responses
            .insert(place, Response { psn, answer, msn: responder.msn, sent: 0, repeat: true });
        self.schedule(dev);
        Ok(())
    }

    /// The memory that an answer reads, if it reads any.
    pub(super) fn source_of(
        &self,
        dev: &Shared,
        answer: &Answer,
    ) -> Result<Option<Span>, Violation> {
        match *answer {
            Answer::Read { domain, at, len: len @ 1.. } => dev
                .memory
                .remote((domain, self.id.handle.0), at, len, Access::REMOTE_READ)
                .map(Some),
            _ => Ok(None),
        }
    }

    pub(super) fn send_responses(&mut self, dev: &mut Shared, out: &mut Outbox) {
        let mut quantum = QUANTUM;
        while let Some(&response) = self.responder.responses.front() {
            if quantum == 0 || out.is_full() {
                return self.schedule(dev);
            }
            quantum -= 1;
            match self.send_response_packet(dev, out, &response) {
                Ok(()) if response.sent + 1 < response.answer.packets(self.mtu) => {
                    self.responder.responses[0].sent += 1
                }
                Ok(()) => drop(self.responder.responses.pop_front()),
                Err(violation) => self.abort_read(dev, response, violation),
            }
        }
        self.responder.implied_ack = None;
        if let Some(psn) = self.responder.ack {
            if out.is_full() {
                return self.schedule(dev);
            }
            out.push(&self.route, &self.ack_headers(psn), 0);
            self.responder.ack = None;
        }
    }

    /// Gives up the reads that are not answered in full, so that no more memory is read. The other
    /// answers stay: they tell of what has happened, and a NIC would have sent them by now.
    pub(super) fn abandon_reads(&mut self, dev: &mut Shared) {
        self.acknowledge_unasked(dev);
        let responder = &mut self.responder;
        responder.responses.retain(|response| !matches!(response.answer, Answer::Read { .. }));
        let last = responder.responses.back();
        let uncovered = |psn: &mut Psn| last.is_none_or(|last| psn.is_after(last.psn));
        responder.ack = responder.ack.or(responder.implied_ack.take_if(uncovered));
    }

    /// Leaves those other answers to the device, as the QP is about to forget its peer.
    pub(super) fn hand_over_answers(&mut self, dev: &mut Shared) {
        self.abandon_reads(dev);
        if !self.silent {
            let queued = self.responder.responses.iter().map(|it| self.response_headers(it));
            let ack = self.responder.ack.map(|psn| self.ack_headers(psn));
            dev.last_answers.extend(queued.chain(ack).map(|headers| (self.route, headers)));
        }
    }

    #[inline]
    fn ack_headers(&self, psn: Psn) -> Headers {
        let mut headers = self.headers(Opcode::ACK, psn);
        headers.aeth = Aeth::ack(self.responder.msn);
        headers
    }

    /// The headers of the next packet of a response.
    #[inline]
    fn response_headers(&self, response: &Response) -> Headers {
        let Response { psn, answer, msn, sent, .. } = *response;
        let opcode = match answer {
            Answer::Atomic(_) => Opcode::ATOMIC_ACK,
            Answer::Nak(_) => Opcode::ACK,
            _ => Opcode::read_response(Position::new(
                sent == 0,
                sent + 1 == answer.packets(self.mtu),
            )),
        };
        let mut headers = self.headers(opcode, psn + sent);
        headers.aeth = Aeth::ack(msn);
        match answer {
            Answer::Atomic(old) => headers.atomic_ack = old,
            Answer::Nak(syndrome) => headers.aeth.syndrome = syndrome,
            _ => {}
        }
        headers
    }

    #[inline(never)]
    fn send_response_packet(
        &self,
        dev: &Shared,
        out: &mut Outbox,
        response: &Response,
    ) -> Result<(), Violation> {
        let headers = self.response_headers(response);
        let Some(whole) = self.source_of(dev, &response.answer)? else {
            out.push(&self.route, &headers, 0);
            return Ok(());
        };
        let offset = u64::from(response.sent * self.mtu);
        let part = whole.part(offset, (whole.len() as u64 - offset).min(self.mtu.into()));
        let part = part.expect("the packet lies within the read");
        Ok(out.try_push(&self.route, &headers, part.len(), |mut payload| {
            part.read_into(&mut payload, 0)
        })?)
    }

    /// Turns the rest of the first response into a NAK, as its memory has gone.
    #[cold]
    fn abort_read(&mut self, dev: &mut Shared, read: Response, violation: Violation) {
        let (psn, answer) = (read.psn + read.sent, Answer::Nak(Syndrome::Nak(Nak::RemoteAccess)));
        self.responder.responses[0] = Response { psn, answer, sent: 0, ..read };
        dev.counters.naks_sent += 1;
        // A repeat may be a stray from long ago, which must not bring the QP down. If the requester
        // does still wait for it, the NAK fails that side. Nor does a QP fail twice.
        if read.repeat || self.state == QpState::Error {
            dev.witness.note_refusal((self.route.src, self.id.num, psn), violation.0);
        } else {
            self.responder.responses.truncate(1);
            self.responder.ack = None;
            self.fail_as_responder(dev, ("read", psn), WcStatus::LOC_ACCESS_ERR, violation.0);
        }
    }
}

//! What acknowledgements and responses do to a reliable QP's requests.

use std::time::Duration;

use softverbs_api::WcStatus;
use softverbs_api::raw::SendOp;

use super::Qp;
use super::send_queue::Failure;
use crate::DropReason;
use crate::engine::shared::{Actor, Shared};
use crate::engine::witness::Request;
use crate::wire::{Nak, Operation, Packet, Psn, Syndrome};

/// The `rnr_retry` that never runs out.
const RNR_FOR_EVER: u8 = 7;

/// The wait that an RNR NAK's timer code stands for: from 10 µs, alternately a half and a third
/// more, with 0 the longest.
fn rnr_delay(code: u8) -> Duration {
    let tens_of_micros = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        code => u64::from(2 + code % 2) << (code / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_micros)
}

/// What can make a peer find such a request invalid.
fn invalid_because(op: &SendOp) -> &'static str {
    match op {
        SendOp::Write(_) | SendOp::WriteWithImm(..) => {
            "the peer QP's access flags lack REMOTE_WRITE, or the two path MTUs differ"
        }
        SendOp::Read(_) => {
            "the peer QP's access flags lack REMOTE_READ, or its max_dest_rd_atomic is too low"
        }
        SendOp::CompareSwap { .. } | SendOp::FetchAdd(..) | SendOp::AtomicWrite(..) => {
            "it is not aligned to 8 B, the peer QP's access flags forbid it, or its \
             max_dest_rd_atomic is too low"
        }
        _ => "it is too long for the receive, or the two path MTUs differ",
    }
}

impl Qp {
    pub(super) fn handle_response(
        &mut self,
        dev: &mut Shared,
        packet: &Packet<'_>,
    ) -> Result<(), DropReason> {
        let (psn, requester) = (packet.headers.bth.psn, &self.requester);
        if psn.since(requester.unacked) >= requester.high.since(requester.unacked) {
            self.requester.stray_answer = true;
            return Err(DropReason::Stale);
        }
        let operation = packet.headers.bth.opcode.operation();
        let syndrome = packet.headers.aeth.syndrome;
        let plain_ack = operation == Operation::Ack && matches!(syndrome, Syndrome::Ack { .. });

        // Any response says that all requests before it were carried out. If one of those is a read
        // or an atomic, its own response was lost.
        if !self.acknowledge(dev, if plain_ack { psn.next() } else { psn }) {
            self.recover_from_loss(dev);
            return Ok(());
        }
        let result = match syndrome {
            _ if plain_ack => Ok(()),
            Syndrome::Ack { .. } => self.take_response(dev, packet),
            Syndrome::RnrNak { timer } => self.wait_for_receiver(dev, timer),
            Syndrome::Nak(Nak::PsnSequence) => {
                self.recover_from_loss(dev);
                Ok(())
            }
            Syndrome::Nak(nak) => Err(self.refusal(dev, nak)),
        };
        if let Err(failure) = result {
            self.fail_send(dev, failure);
        }
        Ok(())
    }

    /// Takes all PSNs before `end` as acknowledged. False if it stops short at a missing response.
    #[inline]
    fn acknowledge(&mut self, dev: &mut Shared, end: Psn) -> bool {
        let before = self.requester.unacked;
        while self.requester.unacked != end && !self.sq.wqes[0].needs_response() {
            let (wqe, unacked) = (&self.sq.wqes[0], self.requester.unacked);
            self.advance(dev, (wqe.psn + wqe.packets).since(unacked).min(end.since(unacked)));
        }
        if self.requester.unacked != before {
            self.note_progress(dev);
        }
        self.requester.unacked == end
    }

    /// Takes the next `packets` of the oldest request as done.
    #[inline]
    fn advance(&mut self, dev: &mut Shared, packets: u32) {
        let wqe = &self.sq.wqes[0];
        let (cost, requester) = (self.cost_per_packet(wqe), &mut self.requester);
        let done = requester.unacked.since(wqe.psn);
        // After going back, the cursor may be behind what the first sending achieved.
        let sent = if requester.cursor > 0 { wqe.packets } else { requester.cursor_packet };
        requester.window.acknowledge(dev, (sent - done).min(packets) * cost);
        requester.unacked += packets;
        if requester.cursor == 0 {
            requester.cursor_packet = sent.max(done + packets);
        }
        if done + packets == wqe.packets {
            self.retire(dev);
        }
    }

    #[inline]
    fn note_progress(&mut self, dev: &mut Shared) {
        self.reload_retries();
        self.requester.agreed = true;
        self.requester.probes.note_answer(dev.now);
        (self.requester.rewound, self.requester.rnr_wait) = (false, false);
        self.requester.timer.stop();
        if !self.requester.window.is_idle() {
            self.restart_ack_timer(dev);
        }
        if self.requester.cursor < self.sq.wqes.len() {
            self.schedule(dev);
        }
    }

    #[inline]
    pub(super) fn reload_retries(&mut self) {
        self.requester.retries_left = self.attr.retry_cnt.unwrap_or(0);
        self.requester.rnr_retries_left = self.attr.rnr_retry.unwrap_or(0);
    }

    /// Takes the read response or atomic acknowledgement that the oldest request waits for.
    #[inline(never)]
    fn take_response(&mut self, dev: &mut Shared, packet: &Packet<'_>) -> Result<(), Failure> {
        let (wqe, opcode) = (&self.sq.wqes[0], packet.headers.bth.opcode);
        let offset = self.requester.unacked.since(wqe.psn) * self.mtu;
        let original = packet.headers.atomic_ack.to_ne_bytes();
        let (data, expected) = match (wqe.op, opcode.operation()) {
            (SendOp::Read(_), Operation::ReadResponse) => {
                (packet.payload, (wqe.len - offset).min(self.mtu))
            }
            (SendOp::AtomicWrite(..), Operation::ReadResponse) => (packet.payload, 0),
            (SendOp::CompareSwap { .. } | SendOp::FetchAdd(..), Operation::AtomicAck) => {
                (&original[..], 8)
            }
            _ => {
                return Err(Failure(WcStatus::BAD_RESP_ERR, format!("was answered with {opcode}")));
            }
        };
        if data.len() != expected as usize {
            let (len, mtu) = (data.len(), self.mtu);
            let why = format!(
                "got a response of {len} B where {expected} were due; is the peer's path MTU {mtu} too?"
            );
            return Err(Failure(WcStatus::BAD_RESP_ERR, why));
        }
        dev.memory.scatter(self.id.domain, wqe.sges(), offset, data)?;
        self.advance(dev, 1);
        self.note_progress(dev);
        Ok(())
    }

    /// Moves the cursor back to the oldest PSN that is not acknowledged.
    fn rewind(&mut self, dev: &mut Shared) {
        let requester = &mut self.requester;
        requester.cursor = 0;
        requester.cursor_packet = requester.unacked.since(self.sq.wqes[0].psn);
        requester.window.settle(dev, 0);
        requester.timer.stop();
    }

    #[cold]
    fn recover_from_loss(&mut self, dev: &mut Shared) {
        if !self.requester.rewound && !self.requester.rnr_wait {
            self.retry(dev, false);
        }
    }

    /// Sends everything outstanding again, if a retry is left.
    pub(super) fn retry(&mut self, dev: &mut Shared, timed_out: bool) {
        let Some(left) = self.requester.retries_left.checked_sub(1) else {
            let (peer, qp, retries) =
                (self.route.dst, self.peer_qp(), self.attr.retry_cnt.unwrap_or(0));
            let mut why =
                format!("was not acknowledged by QP {qp:#x} at {peer}, with retry_cnt {retries}");
            match (dev.witness.drop_reason(self.oldest_packet()), timed_out) {
                (Some(reason), _) => {
                    let (first, rest) = reason.sentence().split_at(1);
                    why += &format!("; the packet was dropped, as {}{rest}", first.to_lowercase());
                }
                _ if self.requester.stray_answer && !self.requester.agreed => {
                    let psn = self.requester.unacked.get();
                    why += &format!(
                        "; the peer expects another PSN than {psn:#x}: its rq_psn must be this QP's sq_psn"
                    );
                }
                (None, true) => {
                    let each = Duration::from_nanos(self.ack_timeout(dev));
                    why += &format!(
                        " and {each:.0?} for each try: the peer is gone, cut off or not connected"
                    );
                }
                (None, false) => why += "; its packets kept getting lost",
            }
            return self.fail_send(dev, Failure(WcStatus::RETRY_EXC_ERR, why));
        };
        (self.requester.retries_left, self.requester.rewound) = (left, true);
        self.requester.window.shrink(dev, timed_out);
        self.rewind(dev);
        self.schedule(dev);
    }

    #[cold]
    fn wait_for_receiver(&mut self, dev: &mut Shared, timer: u8) -> Result<(), Failure> {
        if self.requester.rnr_wait {
            return Ok(());
        }
        let (delay, retries) = (rnr_delay(timer), self.attr.rnr_retry.unwrap_or(0));
        if retries != RNR_FOR_EVER {
            self.requester.rnr_retries_left = self.requester.rnr_retries_left.checked_sub(1).ok_or_else(|| {
                let (peer, qp) = (self.route.dst, self.peer_qp());
                let why = format!(
                    "found no receive posted on QP {qp:#x} at {peer}, with rnr_retry {retries} and {delay:?} between tries"
                );
                Failure(WcStatus::RNR_RETRY_EXC_ERR, why)
            })?;
        }
        // The peer is alive, so earlier losses no longer count against it.
        self.requester.retries_left = self.attr.retry_cnt.unwrap_or(0);
        self.requester.probes.note_answer(dev.now);
        self.rewind(dev);
        (self.requester.rnr_wait, self.requester.rewound) = (true, false);
        dev.timers.set(Actor::Qp(self.id.index), &mut self.requester.timer, dev.now + delay);
        Ok(())
    }

    /// The oldest outstanding packet, as a responder in this process would have noted it.
    fn oldest_packet(&self) -> Request {
        (self.route.dst, self.peer_qp(), self.requester.unacked)
    }

    #[cold]
    fn refusal(&self, dev: &Shared, nak: Nak) -> Failure {
        let (status, guess) = match nak {
            Nak::RemoteAccess => (
                WcStatus::REM_ACCESS_ERR,
                "the rkey, the range or the rights are wrong, and the peer's QP_ACCESS_ERR says which",
            ),
            Nak::RemoteOperational => (WcStatus::REM_OP_ERR, "the peer's receive buffer is bad"),
            Nak::InvalidRdRequest => {
                (WcStatus::REM_INV_RD_REQ_ERR, "its SRQ or XRC domain is wrong")
            }
            _ => (WcStatus::REM_INV_REQ_ERR, invalid_because(&self.sq.wqes[0].op)),
        };
        let why = dev.witness.refusal(self.oldest_packet()).unwrap_or_else(|| {
            use SendOp::*;
            let place = match self.sq.wqes[0].op {
                Write(at)
                | WriteWithImm(at, _)
                | Read(at)
                | FetchAdd(at, _)
                | AtomicWrite(at, _)
                | CompareSwap { remote: at, .. } => {
                    format!("at {:#x} with rkey {:#x} ", at.addr, at.rkey)
                }
                _ => String::new(),
            };
            format!("{place}was refused by QP {:#x} at {}: {guess}", self.peer_qp(), self.route.dst)
        });
        Failure(status, why)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_delays_are_those_of_the_specification() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 14, 30, 31].map(|code| rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 1_280, 327_680, 491_520]);
    }
}

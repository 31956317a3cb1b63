//! The sending half of a connected QP: from queued requests to packets.

use softverbs_api::raw::{SendOp, Target};
use softverbs_api::{Access, AsyncEventKind, QpState, RemoteAddr, SendFlags, WcStatus};

use super::Qp;
use super::send_queue::{Failure, SendWqe};
use super::timeouts::Probes;
use super::window::Window;
use crate::engine::Outbox;
use crate::engine::paths::packet_cost;
use crate::engine::shared::{Actor, Shared};
use crate::engine::timers::Timer;
use crate::wire::{AtomicEth, Bth, Headers, Opcode, Position, Psn, Reth};

/// The packets that a QP sends before others get their turn.
pub(super) const QUANTUM: u32 = 64;

/// The most response packets that one read request asks for. A longer read is asked for a piece at
/// a time, which paces the responses: nothing else holds a responder back.
const MAX_READ_PIECE: u32 = 256;

/// The queue's oldest requests have *started*: they have PSNs. A cursor runs over their packets,
/// and goes back to the oldest unacknowledged one to send again.
#[derive(Debug, Default)]
pub(super) struct Requester {
    /// The number of requests that have started.
    pub started: u32,
    /// The request with the next packet to send.
    pub cursor: u32,
    /// That packet's place in its request.
    pub cursor_packet: u32,
    /// The oldest PSN not acknowledged.
    pub unacked: Psn,
    /// The PSN after the highest sent, or asked for by a read.
    pub high: Psn,
    /// The first PSN of the next request to start.
    next: Psn,
    /// The reads and atomics that have started.
    reads: u32,
    /// The cost of the packets since the last that asked for an ACK.
    unrequested: u32,
    pub retries_left: u8,
    pub rnr_retries_left: u8,
    /// It has gone back for `unacked` already, so another sign of that loss is old news.
    pub rewound: bool,
    /// The timer runs for an RNR NAK's wait, and nothing is sent meanwhile.
    pub rnr_wait: bool,
    /// The peer has acknowledged something, so the two sides agree on PSNs.
    pub agreed: bool,
    /// The peer has answered with a PSN that is not outstanding.
    pub stray_answer: bool,
    pub timer: Timer,
    pub probes: Probes,
    /// In SQD with requests still started: whether to raise `SQ_DRAINED` at the end.
    draining: Option<bool>,
    pub window: Window,
}

impl Requester {
    pub fn start_at(&mut self, psn: Psn) {
        (self.unacked, self.high, self.next) = (psn, psn, psn);
    }

    pub fn next_psn(&self) -> Psn {
        self.next
    }
}

/// A packet of a long message that asks for an ACK, and is still in the outbox.
#[derive(Clone, Copy)]
struct Ask {
    /// Where it starts there.
    at: usize,
    /// The cost of the packets that only its ACK would cover.
    cost: u32,
}

impl Ask {
    /// Has this request stand for an `earlier` one too, and gives it if a later may stand for both.
    ///
    /// A responder answers short messages together, since they arrive together. Long ones do not,
    /// so where an ACK costs real time and nothing is being lost, those of one turn ask only once.
    fn take_over(
        mut self,
        earlier: Option<Self>,
        dev: &Shared,
        window: &Window,
        out: &mut Outbox,
    ) -> Option<Self> {
        if let Some(earlier) = earlier {
            Bth::clear_ack_request(out.bytes_from(earlier.at));
            self.cost += earlier.cost;
        }
        (dev.real_time && !window.is_reduced(dev) && self.cost < window.limit(dev) / 4)
            .then_some(self)
    }
}

impl Qp {
    /// Sends what the state, the window and the path allow. See `claim_path` for `granted`.
    pub(super) fn send_requests(&mut self, dev: &mut Shared, out: &mut Outbox, granted: bool) {
        let (mut quantum, mut asked) = (QUANTUM, None);
        while self.has_next_packet() {
            let cursor = self.requester.cursor;
            let result =
                if matches!(self.sq.wqes[cursor].op, SendOp::LocalInv(_) | SendOp::BindMw { .. }) {
                    // These send nothing, so no acknowledgement could put them in order.
                    if cursor > 0 {
                        return;
                    }
                    self.run_local(dev)
                } else if quantum == 0 || out.is_full() {
                    return self.schedule(dev);
                } else if self.requester.window.has_room(dev) && self.claim_path(dev, granted) {
                    quantum -= 1;
                    self.send_packet(dev, out, quantum == 0, &mut asked)
                } else {
                    return;
                };
            // Completions keep their order: a later request fails again once it is the oldest.
            if let Err(failure) = result {
                if cursor == 0 {
                    self.fail_send(dev, failure);
                }
                return;
            }
        }
    }

    /// Whether the requests not yet sent gain by waiting for more: they are behind others whose
    /// acknowledgement is still to come, and to judge by the newest they do not fill a turn.
    #[inline]
    pub fn sends_can_wait(&self) -> bool {
        let (wqes, requester) = (&self.sq.wqes, &self.requester);
        let fit = |newest: &SendWqe| {
            let packets = newest.len.div_ceil(self.mtu).max(1);
            (wqes.len() - requester.cursor).saturating_mul(packets) < QUANTUM
        };
        !requester.window.is_idle() && wqes.get(wqes.len().wrapping_sub(1)).is_some_and(fit)
    }

    #[inline]
    fn has_next_packet(&self) -> bool {
        let requester = &self.requester;
        let Some(wqe) = self.sq.wqes.get(requester.cursor) else { return false };
        if requester.rnr_wait {
            false
        } else if requester.cursor < requester.started {
            // The next piece of a read waits for the last one.
            let later_piece = wqe.needs_response() && requester.cursor_packet > 0;
            !later_piece || wqe.psn + requester.cursor_packet == requester.unacked
        } else {
            let depth = u32::from(self.attr.max_rd_atomic.unwrap_or(0)).max(1);
            let fenced = wqe.flags.contains(SendFlags::FENCE) && requester.reads > 0;
            let too_deep = wqe.needs_response() && requester.reads >= depth;
            self.state == QpState::Rts && !fenced && !too_deep
        }
    }

    #[cold]
    fn run_local(&mut self, dev: &mut Shared) -> Result<(), Failure> {
        let id = &self.id;
        let result = match &self.sq.wqes[0].op {
            SendOp::BindMw { mw, rkey, bind } => {
                dev.memory.bind(id.owner, (id.domain, id.handle.0), *mw, *rkey, bind)
            }
            SendOp::LocalInv(rkey) => dev.memory.invalidate(id.domain, None, *rkey),
            _ => Ok(()),
        };
        result.map_err(|violation| Failure(WcStatus::MW_BIND_ERR, violation.0))?;
        self.complete_send(dev, WcStatus::SUCCESS, 0);
        Ok(())
    }

    /// Checks the request at the cursor, and gives it its PSNs.
    #[inline]
    fn start(&mut self, dev: &Shared) -> Result<(), Failure> {
        let requester = &mut self.requester;
        let wqe = &mut self.sq.wqes[requester.cursor];
        let longest = dev.config.limits.max_msg_sz;
        if wqe.len > longest {
            return Err(Failure(
                WcStatus::LOC_LEN_ERR,
                format!("is over the port's max_msg_sz of {longest} B"),
            ));
        }
        if matches!(wqe.op, SendOp::CompareSwap { .. } | SendOp::FetchAdd(..)) && wqe.len != 8 {
            let why = format!("has a buffer of {} B, where its result takes exactly 8", wqe.len);
            return Err(Failure(WcStatus::LOC_LEN_ERR, why));
        }
        wqe.packets = match wqe.op {
            SendOp::AtomicWrite(..) => 1,
            _ => wqe.len.div_ceil(self.mtu).max(1),
        };
        // As on hardware, a buffer that a response fills is looked at only when that comes.
        if wqe.needs_response() {
            if self.attr.max_rd_atomic.unwrap_or(0) == 0 {
                let why = "needs a QP whose max_rd_atomic is at least 1";
                return Err(Failure(WcStatus::LOC_QP_OP_ERR, why.into()));
            }
            requester.reads += 1;
        } else if wqe.packets > 1 {
            dev.memory.check(self.id.domain, wqe.sges(), Access::empty())?;
        }
        wqe.psn = requester.next;
        requester.next += wqe.packets;
        requester.started += 1;
        Ok(())
    }

    /// Sends the packet at the cursor, and moves the cursor on. `asked` is the turn's last request
    /// for an ACK, if a later one may stand for it.
    #[inline]
    fn send_packet(
        &mut self,
        dev: &mut Shared,
        out: &mut Outbox,
        ends_turn: bool,
        asked: &mut Option<Ask>,
    ) -> Result<(), Failure> {
        if self.requester.cursor == self.requester.started {
            self.start(dev)?;
        }
        let (wqe, place) = (&self.sq.wqes[self.requester.cursor], self.requester.cursor_packet);
        let (offset, cost) = (place * self.mtu, self.cost_per_packet(wqe));
        let (psns, payload_len) = match wqe.op {
            SendOp::Read(_) => {
                // Pieces keep their bounds when asked for again, as a responder may expect.
                let piece = (dev.paths.budget / cost).clamp(1, MAX_READ_PIECE);
                ((piece - place % piece).min(wqe.packets - place), 0)
            }
            SendOp::AtomicWrite(..) => (1, 8),
            SendOp::CompareSwap { .. } | SendOp::FetchAdd(..) => (1, 0),
            _ => (1, (wqe.len - offset).min(self.mtu) as usize),
        };
        let last = place + psns == wqe.packets;
        let mut headers = self.request_headers(wqe, place, psns);

        let (reliable, requester) = (self.is_reliable(), &mut self.requester);
        requester.unrequested += cost;
        // Whatever may be the last packet for a while asks for an ACK, or the window would stick.
        let pause =
            ends_turn || out.fills_with(payload_len) || !requester.window.stays_open(dev, cost);
        let due = requester.unrequested >= requester.window.limit(dev) / 4;
        let ask = Ask { at: out.size().1, cost: requester.unrequested };
        if last || pause || due || wqe.needs_response() {
            (headers.bth.ack_request, requester.unrequested) = (reliable, 0);
        }
        out.try_push(&self.route, &headers, payload_len, |payload| match &wqe.op {
            SendOp::AtomicWrite(_, value) => {
                payload.bytes.copy_from_slice(value);
                Ok(())
            }
            _ => wqe.gather(&dev.memory, self.id.domain, offset, payload),
        })?;

        let end = headers.bth.psn + psns;
        if end.is_after(requester.high) {
            requester.high = end;
            if place > 0 && headers.bth.ack_request && !wqe.needs_response() {
                *asked = ask.take_over(*asked, dev, &requester.window, out);
            }
        } else {
            dev.counters.retransmits += 1;
        }
        (requester.cursor, requester.cursor_packet) =
            if last { (requester.cursor + 1, 0) } else { (requester.cursor, place + psns) };
        if reliable {
            requester.window.charge(dev, psns * cost);
            if !requester.timer.is_running() {
                self.restart_ack_timer(dev);
            }
        } else if last {
            self.retire(dev);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn cost_per_packet(&self, wqe: &SendWqe) -> u32 {
        packet_cost(wqe.len.min(self.mtu))
    }

    /// The headers of the packet at `place` of a request, which takes `psns` PSNs.
    #[inline]
    fn request_headers(&self, wqe: &SendWqe, place: u32, psns: u32) -> Headers {
        let position = Position::new(place == 0, place + psns == wqe.packets);
        let opcode = match wqe.op {
            SendOp::Write(_) => Opcode::write(position, false),
            SendOp::WriteWithImm(..) => Opcode::write(position, true),
            SendOp::Read(_) => Opcode::READ_REQUEST,
            SendOp::CompareSwap { .. } => Opcode::COMPARE_SWAP,
            SendOp::FetchAdd(..) => Opcode::FETCH_ADD,
            SendOp::AtomicWrite(..) => Opcode::ATOMIC_WRITE,
            SendOp::SendWithImm(_) => Opcode::send(position, true, false),
            SendOp::SendWithInv(_) => Opcode::send(position, false, true),
            _ => Opcode::send(position, false, false),
        };
        let mut headers = self.headers(opcode, wqe.psn + place);
        let reth = |at: RemoteAddr, len| Reth { addr: at.addr, rkey: at.rkey, len };
        let atomic = |at: RemoteAddr, swap_add, compare| AtomicEth {
            addr: at.addr,
            rkey: at.rkey,
            swap_add,
            compare,
        };
        match wqe.op {
            SendOp::SendWithImm(imm) => headers.imm = imm,
            SendOp::SendWithInv(rkey) => headers.invalidate_rkey = rkey,
            SendOp::Write(at) => headers.reth = reth(at, wqe.len),
            SendOp::WriteWithImm(at, imm) => (headers.reth, headers.imm) = (reth(at, wqe.len), imm),
            SendOp::Read(at) => {
                let offset = place * self.mtu;
                headers.reth =
                    reth(at.offset(offset.into()), (wqe.len - offset).min(psns * self.mtu));
            }
            SendOp::CompareSwap { remote, compare, swap } => {
                headers.atomic = atomic(remote, swap, compare)
            }
            SendOp::FetchAdd(at, add) => headers.atomic = atomic(at, add, 0),
            SendOp::AtomicWrite(at, _) => headers.reth = reth(at, 8),
            _ => {}
        }
        if let Target::XrcSrq(srq) = wqe.target {
            headers.xrc_srq = srq;
        }
        let completes_a_receive = !wqe.needs_response() && !matches!(wqe.op, SendOp::Write(_));
        headers.bth.solicited =
            position.ends() && completes_a_receive && wqe.flags.contains(SendFlags::SOLICITED);
        headers
    }

    /// Completes the oldest request, which has started and succeeded.
    #[inline]
    pub(super) fn retire(&mut self, dev: &mut Shared) {
        let requester = &mut self.requester;
        requester.started -= 1;
        requester.reads -= u32::from(self.sq.wqes[0].needs_response());
        match requester.cursor {
            0 => requester.cursor_packet = 0,
            _ => requester.cursor -= 1,
        }
        self.complete_send(dev, WcStatus::SUCCESS, 0);
        self.check_drained(dev);
    }

    pub(super) fn begin_drain(&mut self, dev: &mut Shared, notify: bool) {
        self.requester.draining = Some(notify);
        self.check_drained(dev);
    }

    #[inline]
    fn check_drained(&mut self, dev: &mut Shared) {
        if self.state == QpState::Sqd
            && self.requester.started == 0
            && self.requester.draining.take() == Some(true)
        {
            self.raise(dev, AsyncEventKind::SQ_DRAINED, None);
        }
    }

    /// Whether it is in SQD with requests that have started and not finished.
    pub fn is_draining(&self) -> bool {
        self.state == QpState::Sqd && self.requester.started > 0
    }

    /// Gives up all that is in flight. The caller empties the queue.
    pub(super) fn stop_requester(&mut self, dev: &mut Shared) {
        let requester = &mut self.requester;
        dev.timers.cancel(Actor::Qp(self.id.index), &mut requester.timer);
        requester.window.settle(dev, 0);
        requester.start_at(requester.next);
        (requester.started, requester.cursor, requester.cursor_packet) = (0, 0, 0);
        (requester.reads, requester.rnr_wait, requester.draining) = (0, false, None);
    }
}

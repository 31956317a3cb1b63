//! The model of posted requests. It handles a whole message at a time, on a network that loses
//! nothing.

use softverbs_api::raw::{SendOp, Target, Wc};
use softverbs_api::{
    Access, AsyncEventKind, GRH_LEN, QpState, QpType, RemoteAddr, SendFlags, WcFlags, WcOpcode,
    WcStatus,
};

use super::memory::Extent;
use super::model::{EventSource, Model, Queue, Receive, Work, failed};
use super::steps::QPS;
use super::table::is_reliable;
use crate::quirk::Quirk;

/// The reason why a responder does not carry out a request.
enum Refusal {
    NoReceive,
    /// The request is invalid or forbidden. A reliable requester gets this status, and an
    /// unreliable responder drops the message.
    Denied(WcStatus),
    /// The receive has failed, and the responder with it. A reliable requester gets this status.
    BadReceive(WcStatus),
}

const INVALID: Refusal = Refusal::Denied(WcStatus::REM_INV_REQ_ERR);
const FORBIDDEN: Refusal = Refusal::Denied(WcStatus::REM_ACCESS_ERR);

impl Model {
    /// Carries out requests until no QP can make progress.
    pub fn run_requests(&mut self) {
        while (0..QPS).any(|qp| self.advance(qp)) {}
    }

    /// Ends a QP's first request if it can end, and returns whether it did.
    fn advance(&mut self, index: usize) -> bool {
        let Some(qp) =
            self.qps[index].as_ref().filter(|qp| qp.state == QpState::Rts || qp.draining)
        else {
            return false;
        };
        let (Some(work), qp_type) = (qp.sends.front().cloned(), qp.config.qp_type) else {
            return false;
        };
        self.busy = true;
        let status = self.carry_out(index, &work);
        // The device decides whether a bind or an invalidation waits for the requests before it.
        let is_local = |work: &Work| matches!(work.op, SendOp::LocalInv(_) | SendOp::BindMw { .. });
        let overtakes =
            status != Some(WcStatus::SUCCESS) && self.qp(index).sends.iter().skip(1).any(is_local);
        self.quirks.note(Quirk::Varies, overtakes);
        if status != Some(WcStatus::SUCCESS) {
            let (memory, qp) = (&self.sides[index % 2].memory, self.qps[index].iter());
            let is_bad = |work: &Work| work.inline.is_none() && memory.gather(&work.sges).is_none();
            self.quirks
                .note(Quirk::FaultBehindRetry, qp.flat_map(|qp| &qp.sends).skip(1).any(is_bad));
        }
        let Some(status) = status else { return false };
        self.executed = true;
        self.complete_send(index, status);
        self.quirks.note(Quirk::LocalFault, status == WcStatus::LOC_PROT_ERR);
        if matches!(work.op, SendOp::LocalInv(_)) {
            // Devices differ in the status of an invalidation that fails.
            self.quirks.note(Quirk::Varies, qp_type == QpType::Uc || status != WcStatus::SUCCESS);
            self.quirks.note(Quirk::BadInvalidation, status != WcStatus::SUCCESS);
        }
        match status {
            WcStatus::SUCCESS if self.qp(index).draining => self.drained(index),
            WcStatus::SUCCESS => {}
            _ if is_reliable(qp_type) => self.fail(index),
            _ => {
                self.quirks.note(Quirk::SendQueueError, true);
                self.qp(index).state = QpState::Sqe;
                self.flush(index);
            }
        }
        true
    }

    pub fn complete_send(&mut self, index: usize, status: WcStatus) {
        let work = self.qp(index).sends.pop_front().expect("there is a request to complete");
        // Some devices refuse a bad bind when it is posted, and some lose the key of a flushed one.
        let is_bind = matches!(work.op, SendOp::BindMw { .. });
        self.quirks.note(Quirk::Varies, is_bind && status != WcStatus::SUCCESS);
        let qp = self.qp(index);
        qp.unreported += 1;
        if status == WcStatus::SUCCESS
            && !qp.config.signal_all
            && !work.flags.contains(SendFlags::SIGNALED)
        {
            return;
        }
        let mut wc = failed(status);
        (wc.wr_id, wc.byte_len) = (work.id, work.len());
        wc.opcode = match work.op {
            SendOp::Write(_) | SendOp::WriteWithImm(..) => WcOpcode::RDMA_WRITE,
            SendOp::Read(_) => WcOpcode::RDMA_READ,
            SendOp::CompareSwap { .. } => WcOpcode::COMP_SWAP,
            SendOp::FetchAdd(..) => WcOpcode::FETCH_ADD,
            SendOp::AtomicWrite(..) => WcOpcode::ATOMIC_WRITE,
            SendOp::LocalInv(_) => WcOpcode::LOCAL_INV,
            SendOp::BindMw { .. } => WcOpcode::BIND_MW,
            _ => WcOpcode::SEND,
        };
        let slots = std::mem::take(&mut qp.unreported);
        self.complete(index, 0, wc, (Queue::Send, slots), false);
    }

    /// Carries out a request. Returns its status, or `None` while it waits for a receive.
    fn carry_out(&mut self, index: usize, work: &Work) -> Option<WcStatus> {
        let (qp, side) = (self.qps[index].as_ref()?, &mut self.sides[index % 2]);
        let (qp_type, attr) = (qp.config.qp_type, qp.attr);
        let bound = |done| Some(if done { WcStatus::SUCCESS } else { WcStatus::MW_BIND_ERR });
        let is_datagram = matches!(qp_type, QpType::Ud | QpType::RawPacket);
        let runt = qp_type == QpType::RawPacket && work.len() < 14;
        let data = match (work.op, work.inline) {
            (SendOp::BindMw { mw, rkey, bind }, _) => {
                return bound(side.memory.bind(qp.serial, mw, rkey, &bind));
            }
            (SendOp::LocalInv(rkey), _) => {
                // Devices differ on whether a QP may invalidate a window that another QP has bound.
                let binding = side.memory.windows[1].binding.as_ref();
                self.quirks.note(Quirk::Varies, binding.is_some_and(|it| it.qp != qp.serial));
                return bound(side.memory.invalidate(rkey, None));
            }
            _ if runt || is_datagram && work.len() > side.port_mtu => {
                self.quirks.note(Quirk::Varies, true);
                return Some(WcStatus::LOC_LEN_ERR);
            }
            _ if work.has_response() && attr.max_rd_atomic == Some(0) => {
                self.quirks.note(Quirk::Varies, true);
                return Some(WcStatus::LOC_QP_OP_ERR);
            }
            _ if work.has_response() => Some(Vec::new()),
            (_, Some(data)) => Some(data.to_vec()),
            (_, None) => side.memory.gather(&work.sges),
        };
        let Some(data) = data else { return Some(WcStatus::LOC_PROT_ERR) };
        if is_datagram {
            self.send_datagram(index, work, &data);
            return Some(WcStatus::SUCCESS);
        }
        let responding = if qp_type == QpType::XrcSend { QpType::XrcRecv } else { qp_type };
        let Some(peer) = self.receiver(index, attr.dest_qp_num, responding) else {
            return Some(if qp_type == QpType::Uc {
                WcStatus::SUCCESS
            } else {
                WcStatus::RETRY_EXC_ERR
            });
        };
        let (num, responder) = (self.qp(index).num, self.qp(peer));
        let in_step =
            responder.attr.dest_qp_num == Some(num) && responder.attr.rq_psn == attr.sq_psn;
        if responder.state == QpState::Rtr
            && !std::mem::replace(&mut responder.raised_comm_est, true)
        {
            self.raise(peer, AsyncEventKind::COMM_EST);
        }
        let outcome = self.respond(peer, work, &data);
        if qp_type == QpType::Uc {
            return Some(WcStatus::SUCCESS);
        }
        self.quirks.note(Quirk::Open, !in_step);
        Some(match outcome {
            Ok(answer) => {
                let packets = work.len().div_ceil(attr.path_mtu?.bytes()).max(1);
                let psn = attr.sq_psn.map(|psn| (psn + packets) % (1 << 24));
                (self.qp(index).attr.sq_psn, self.qp(peer).attr.rq_psn) = (psn, psn);
                let memory = &mut self.sides[index % 2].memory;
                if memory.scatter(&work.sges, &answer) {
                    return Some(WcStatus::SUCCESS);
                }
                memory.mark_undefined(&work.sges);
                WcStatus::LOC_PROT_ERR
            }
            Err(Refusal::NoReceive) if attr.rnr_retry == Some(7) => return None,
            Err(Refusal::NoReceive) => WcStatus::RNR_RETRY_EXC_ERR,
            Err(Refusal::BadReceive(status)) => status,
            Err(Refusal::Denied(status)) => {
                let invalid = status == WcStatus::REM_INV_REQ_ERR;
                self.raise(
                    peer,
                    if invalid {
                        AsyncEventKind::QP_REQ_ERR
                    } else {
                        AsyncEventKind::QP_ACCESS_ERR
                    },
                );
                self.fail(peer);
                status
            }
        })
    }

    /// Returns the QP on the other side that accepts packets addressed to `num`.
    fn receiver(&mut self, from: usize, num: Option<u32>, qp_type: QpType) -> Option<usize> {
        let has_num = |qp: &usize| self.qps[*qp].as_ref().is_some_and(|qp| Some(qp.num) == num);
        let owner = (0..QPS).filter(|qp| qp % 2 != from % 2).find(has_num);
        // A real device may have given the number to a QP on this side, or to another program.
        self.quirks.note(Quirk::Varies, owner.is_none());
        owner.filter(|qp| self.qp(*qp).config.qp_type == qp_type && self.qp(*qp).can_receive())
    }

    /// Carries out a request at the responder, and returns the data for the requester's buffer.
    fn respond(&mut self, qp: usize, work: &Work, data: &[u8]) -> Result<Vec<u8>, Refusal> {
        let (need, at) = match work.op {
            SendOp::Write(at) | SendOp::WriteWithImm(at, _) | SendOp::AtomicWrite(at, _) => {
                (Access::REMOTE_WRITE, at)
            }
            SendOp::Read(at) => (Access::REMOTE_READ, at),
            SendOp::CompareSwap { remote: at, .. } | SendOp::FetchAdd(at, _) => {
                (Access::REMOTE_ATOMIC, at)
            }
            _ => (Access::empty(), RemoteAddr::default()),
        };
        let no_srq =
            matches!(work.target, Target::XrcSrq(num) if num != self.sides[qp % 2].srqs[1].num);
        let no_room = work.has_response() && self.qp(qp).attr.max_dest_rd_atomic == Some(0);
        let is_word = work.has_response() && need != Access::REMOTE_READ;
        self.quirks.note(Quirk::Varies, no_room);
        if !self.serves(qp, need) || no_srq || no_room || is_word && at.addr % 8 != 0 {
            return Err(INVALID);
        }
        if need.is_empty() {
            return self.take_message(qp, work, data).map(|()| Vec::new());
        }
        if matches!(work.op, SendOp::WriteWithImm(..)) && !self.has_receive(qp) {
            return Err(Refusal::NoReceive);
        }
        let (serial, len) = (self.qp(qp).serial, if is_word { 8 } else { work.len() });
        let memory = &mut self.sides[qp % 2].memory;
        // An empty read or write needs no key.
        let extent: Option<Extent> =
            if len == 0 { Some((0, 0..0)) } else { memory.remote(serial, at, len, need) };
        let Some(extent) = extent else {
            self.quirks.note(Quirk::OutsideWindow, memory.bound(at.rkey).is_some());
            let consumes = matches!(work.op, SendOp::WriteWithImm(..))
                && self.qp(qp).config.qp_type != QpType::Uc;
            // Devices differ on whether such a write takes a receive before it fails.
            self.quirks.note(Quirk::Varies, consumes);
            let receive = consumes.then(|| self.take_receive(qp)).flatten();
            return Err(receive
                .map_or(FORBIDDEN, |it| self.fail_receive(qp, &it, WcStatus::LOC_ACCESS_ERR)));
        };
        let old = memory.load(extent.clone()).to_vec();
        let word = old.first_chunk().copied().map_or(0, u64::from_ne_bytes);
        match work.op {
            SendOp::Read(_) => {}
            SendOp::FetchAdd(_, add) => memory.store(extent, &word.wrapping_add(add).to_ne_bytes()),
            SendOp::CompareSwap { compare, swap, .. } => {
                memory.store(extent, &if word == compare { swap } else { word }.to_ne_bytes());
            }
            SendOp::AtomicWrite(_, value) => memory.store(extent, &value),
            _ => memory.store(extent, data),
        }
        if let SendOp::WriteWithImm(..) = work.op
            && let Some(receive) = self.take_receive(qp)
        {
            self.deliver(qp, &receive, work, Wc::default());
        }
        Ok(if need == Access::REMOTE_WRITE { Vec::new() } else { old })
    }

    fn has_receive(&mut self, qp: usize) -> bool {
        match self.qp(qp).srq() {
            Some(srq) => !self.sides[qp % 2].srqs[srq].receives.is_empty(),
            None => !self.qp(qp).receives.is_empty(),
        }
    }

    fn take_receive(&mut self, qp: usize) -> Option<Receive> {
        let Some(index) = self.qp(qp).srq() else { return self.qp(qp).receives.pop_front() };
        let side = &mut self.sides[qp % 2];
        let srq = &mut side.srqs[index];
        let receive = srq.receives.pop_front()?;
        if srq.receives.len() < srq.limit as usize {
            srq.limit = 0;
            side.events.push((AsyncEventKind::SRQ_LIMIT_REACHED, EventSource::Srq(index)));
        }
        Some(receive)
    }

    fn take_message(&mut self, qp: usize, work: &Work, data: &[u8]) -> Result<(), Refusal> {
        let first_packet = self.qp(qp).attr.path_mtu.map_or(0, |mtu| mtu.bytes() as usize);
        let receive = self.fill(qp, data, first_packet)?;
        let serial = self.qp(qp).serial;
        if let SendOp::SendWithInv(rkey) = work.op
            && !self.sides[qp % 2].memory.invalidate(rkey, Some(serial))
        {
            // Some devices acknowledge the send, and deliver it.
            self.quirks.note(Quirk::Varies, true);
            return Err(self.fail_receive(qp, &receive, WcStatus::LOC_ACCESS_ERR));
        }
        self.deliver(qp, &receive, work, Wc::default());
        Ok(())
    }

    /// Takes a receive and writes `data` to it. An error in the first packet is reported ahead of
    /// one in a later packet.
    fn fill(&mut self, qp: usize, data: &[u8], first_packet: usize) -> Result<Receive, Refusal> {
        let receive = self.take_receive(qp).ok_or(Refusal::NoReceive)?;
        let room = receive.sges.iter().map(|sge| sge.length as usize).sum();
        let memory = &mut self.sides[qp % 2].memory;
        for len in [data.len().min(first_packet), data.len()] {
            if len > room {
                // Some devices drop a datagram that is too long, and keep the receive.
                let is_datagram = self.qp(qp).config.qp_type == QpType::Ud;
                self.quirks.note(Quirk::Varies, is_datagram);
                return Err(self.fail_receive(qp, &receive, WcStatus::LOC_LEN_ERR));
            } else if memory.scatter_extents(&receive.sges, len).is_none() {
                return Err(self.fail_receive(qp, &receive, WcStatus::LOC_PROT_ERR));
            }
        }
        memory.scatter(&receive.sges, data);
        Ok(receive)
    }

    fn fail_receive(&mut self, qp: usize, receive: &Receive, status: WcStatus) -> Refusal {
        self.quirks.note(Quirk::ReceiveFault, true);
        self.sides[qp % 2].memory.mark_undefined(&receive.sges);
        self.complete_receive(qp, receive, failed(status), false);
        self.fail(qp);
        Refusal::BadReceive(match status {
            WcStatus::LOC_LEN_ERR => WcStatus::REM_INV_REQ_ERR,
            WcStatus::LOC_PROT_ERR => WcStatus::REM_OP_ERR,
            _ => WcStatus::REM_ACCESS_ERR,
        })
    }

    /// Completes a receive with success. For a datagram, `wc` already has the GRH's flag and length
    /// and the source QP.
    fn deliver(&mut self, qp: usize, receive: &Receive, work: &Work, mut wc: Wc) {
        let flags;
        (wc.opcode, flags, wc.imm_or_rkey) = match work.op {
            SendOp::SendWithImm(imm) => (WcOpcode::RECV, WcFlags::WITH_IMM, imm),
            SendOp::SendWithInv(rkey) => (WcOpcode::RECV, WcFlags::WITH_INV, rkey),
            SendOp::WriteWithImm(_, imm) => (WcOpcode::RECV_RDMA_WITH_IMM, WcFlags::WITH_IMM, imm),
            _ => (WcOpcode::RECV, WcFlags::empty(), 0),
        };
        (wc.flags, wc.byte_len) = (wc.flags | flags, wc.byte_len + work.len());
        let is_frame = self.qp(qp).config.qp_type == QpType::RawPacket;
        self.complete_receive(
            qp,
            receive,
            wc,
            work.flags.contains(SendFlags::SOLICITED) && !is_frame,
        );
    }

    fn send_datagram(&mut self, from: usize, work: &Work, data: &[u8]) {
        let Target::Ud { qp_num, qkey, .. } = work.target else {
            // Each raw packet QP has a flow rule that matches its index in the first byte of the
            // destination address.
            let to = usize::from(data[0]) % QPS;
            if self.qps[to]
                .as_ref()
                .is_some_and(|qp| qp.config.qp_type == QpType::RawPacket && qp.can_receive())
            {
                // The device decides whether a port receives its own frames.
                self.quirks.note(Quirk::Open, to % 2 == from % 2);
                if to != from
                    && let Ok(receive) = self.fill(to, data, data.len())
                {
                    self.deliver(to, &receive, work, Wc::default());
                }
            }
            return;
        };
        let qkey = if qkey >> 31 == 1 { self.qp(from).attr.qkey } else { Some(qkey) };
        let to = self.receiver(from, Some(qp_num), QpType::Ud);
        let Some(to) = to.filter(|to| self.qp(*to).attr.qkey == qkey) else { return };
        let with_grh = [&[0; GRH_LEN], data].concat();
        if let Ok(receive) = self.fill(to, &with_grh, with_grh.len()) {
            let memory = &mut self.sides[to % 2].memory;
            memory
                .undefined
                .extend(memory.scatter_extents(&receive.sges, GRH_LEN).into_iter().flatten());
            let mut wc = Wc::default();
            (wc.flags, wc.byte_len, wc.src_qp) = (WcFlags::GRH, GRH_LEN as u32, self.qp(from).num);
            self.deliver(to, &receive, work, wc);
        }
    }
}

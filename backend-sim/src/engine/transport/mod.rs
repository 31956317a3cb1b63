//! A queue pair at work: what it does with posted requests, packets and time.
//!
//! | File | Job |
//! |---|---|
//! | `send_queue` | posting and completing send-queue requests |
//! | `requester` | turning them into packets |
//! | `acks` | what acknowledgements and responses do to them |
//! | `timeouts` | what their absence does |
//! | `window` | how much of them may be in flight |
//! | `responder` | checking and carrying out a peer's requests |
//! | `responses` | answering those |
//! | `receive` | filling and completing receives |
//! | `datagram` | UD and raw packet QPs, in both directions |

mod acks;
mod datagram;
mod receive;
mod requester;
mod responder;
mod responses;
mod send_queue;
mod timeouts;
mod window;

use std::net::Ipv4Addr;

use softverbs_api::raw::{Element, QpHandle};
use softverbs_api::{AsyncEventKind, QpAttr, QpCap, QpState, QpType, SendOps};

pub(crate) use datagram::{FRAME_QKEY, frame_group};
pub(crate) use send_queue::SendQueue;

use self::requester::Requester;
use self::responder::Responder;
use super::Outbox;
use super::memory::Domain;
use super::recv_queue::RecvQueue;
use super::shared::{Actor, Shared};
use super::table::Owner;
use crate::DropReason;
use crate::observe::Change;
use crate::wire::{Envelope, Headers, Opcode, Packet, Psn, Transport};

/// What a QP is given when it is made, and keeps.
#[derive(Debug)]
pub(crate) struct Identity {
    pub index: u32,
    pub handle: QpHandle,
    pub owner: Owner,
    pub num: u32,
    pub qp_type: QpType,
    pub cap: QpCap,
    pub sig_all: bool,
    pub send_ops: Option<SendOps>,
    /// The PD or parent domain that it keeps alive.
    pub pd: Option<u32>,
    /// Unused on an `XrcRecv` QP, where each request's SRQ has the domain.
    pub domain: Domain,
    pub send_cq: Option<u32>,
    pub recv_cq: Option<u32>,
    pub srq: Option<u32>,
    /// The opened XRC domain that it keeps alive.
    pub xrcd: Option<u32>,
    /// The identity of the domain of an `XrcRecv` QP.
    pub xrc_domain: Option<u64>,
}

#[derive(Debug)]
pub(crate) struct Qp {
    pub id: Identity,
    pub state: QpState,
    /// The attributes as they were set, but for the state.
    pub attr: QpAttr,
    /// The addresses of a connected QP's packets.
    pub route: Envelope,
    /// The most payload in a packet.
    pub mtu: u32,
    pub sq: SendQueue,
    pub rq: RecvQueue,
    requester: Requester,
    responder: Responder,
    /// Whether it is in the queue of those that have something to send.
    scheduled: bool,
    /// The multicast attachments and flow rules that name it.
    pub users: u32,
    /// The handles that were opened to an `XrcRecv` QP, each of which gets its events.
    pub shares: Vec<(Owner, QpHandle)>,
    /// Why it is in Error or SQE: the cause of its flushed completions.
    flush_cause: u32,
    /// A forked child's copy of its parent's QP, which must not speak for it.
    silent: bool,
}

impl Qp {
    pub fn new(id: Identity, sq: SendQueue, rq: RecvQueue) -> Self {
        let nowhere = Ipv4Addr::UNSPECIFIED.into();
        Self {
            id,
            state: QpState::Reset,
            attr: QpAttr::default(),
            route: Envelope::new(nowhere, nowhere),
            mtu: 256,
            sq,
            rq,
            requester: Requester::default(),
            responder: Responder::default(),
            scheduled: false,
            users: 0,
            shares: Vec::new(),
            flush_cause: 0,
            silent: false,
        }
    }

    fn transport(&self) -> Transport {
        match self.id.qp_type {
            QpType::Rc => Transport::Rc,
            QpType::Uc => Transport::Uc,
            QpType::XrcSend | QpType::XrcRecv => Transport::Xrc,
            _ => Transport::Ud,
        }
    }

    pub fn is_reliable(&self) -> bool {
        matches!(self.transport(), Transport::Rc | Transport::Xrc)
    }

    fn peer_qp(&self) -> u32 {
        self.attr.dest_qp_num.unwrap_or(0)
    }

    /// The headers of a packet to the peer, from the RC opcode of its kind.
    #[inline]
    fn headers(&self, opcode: Opcode, psn: Psn) -> Headers {
        let opcode = opcode.on(self.transport()).expect("posting refuses what a transport lacks");
        Headers::new(opcode, self.peer_qp(), psn)
    }

    pub fn raise(&self, dev: &mut Shared, kind: AsyncEventKind, why: Option<String>) {
        for &(owner, share) in &self.shares {
            dev.raise(owner, kind, Element::Qp(share), why.clone());
        }
        dev.raise(self.id.owner, kind, Element::Qp(self.id.handle), why);
    }

    /// Asks for a turn to transmit.
    #[inline]
    pub fn schedule(&mut self, dev: &mut Shared) {
        if !std::mem::replace(&mut self.scheduled, true) {
            dev.ready.push_back(Actor::Qp(self.id.index));
        }
    }

    /// Takes a turn: requests first, so that a short ACK can end their batch.
    pub fn transmit(&mut self, dev: &mut Shared, out: &mut Outbox) {
        self.scheduled = false;
        if self.silent {
            return;
        }
        match self.transport() {
            Transport::Ud => self.send_datagrams(dev, out),
            _ => {
                self.send_requests(dev, out, false);
                self.send_responses(dev, out);
            }
        }
    }

    /// Takes a packet that carries this QP's number, or a multicast one.
    pub fn handle_packet(
        &mut self,
        dev: &mut Shared,
        from: &Envelope,
        packet: &Packet<'_>,
        len: usize,
    ) -> Result<(), DropReason> {
        let opcode = packet.headers.bth.opcode;
        if !self.receives() {
            return Err(DropReason::QpNotReady);
        }
        if opcode.transport() != self.transport() || self.id.qp_type == QpType::RawPacket {
            return Err(DropReason::WrongTransport);
        }
        if self.id.qp_type == QpType::Ud {
            return self.handle_datagram(dev, from, packet, len);
        }
        if from.src != self.route.dst || from.dst != self.route.src {
            return Err(DropReason::WrongPeer);
        }
        match (opcode.operation().is_response(), self.id.qp_type) {
            (true, QpType::XrcRecv) | (false, QpType::XrcSend) => Err(DropReason::WrongTransport),
            (true, _) => self.handle_response(dev, packet),
            (false, _) => self.handle_request(dev, packet),
        }
    }

    pub fn receives(&self) -> bool {
        !self.silent && !matches!(self.state, QpState::Reset | QpState::Init | QpState::Error)
    }

    fn set_state(&mut self, dev: &Shared, state: QpState) {
        let from = std::mem::replace(&mut self.state, state);
        tracing::debug!(qp = self.id.num, %from, to = %state, "QP state");
        dev.witness.journal.change(dev.config.addresses[0], Change::Qp(self.id.num, from, state));
    }

    /// Makes a move that has been checked. `route` comes with a new address vector.
    pub fn modify(&mut self, dev: &mut Shared, attr: &QpAttr, route: Option<Envelope>) {
        let (from, to) = (self.state, attr.state.unwrap_or(self.state));
        self.attr = self.attr.merged(attr);
        self.mtu = self.attr.path_mtu.unwrap_or(dev.config.active_mtu).bytes();
        if let Some(route) = route {
            self.route = route;
            self.choose_path(dev);
        }
        if let Some(psn) = attr.rq_psn {
            self.responder.expect(Psn::new(psn));
        }
        if let Some(psn) = attr.sq_psn {
            self.requester.start_at(Psn::new(psn));
        }
        if attr.retry_cnt.or(attr.rnr_retry).is_some() {
            self.reload_retries();
        }
        match to {
            QpState::Reset => self.reset(dev),
            QpState::Error => self.fail(dev, "the program moved it there"),
            _ => {
                self.set_state(dev, to);
                if (from, to) == (QpState::Rts, QpState::Sqd) {
                    self.begin_drain(dev, attr.sqd_async_notify == Some(true));
                } else if to == QpState::Rts {
                    self.schedule(dev);
                }
            }
        }
    }

    /// Stops all its work, on its own requests and on its peer's.
    pub fn fail(&mut self, dev: &mut Shared, why: &str) {
        self.abandon_reads(dev);
        self.enter_error(dev, why);
    }

    /// Enters Error, unless it is there, and flushes both queues.
    fn enter_error(&mut self, dev: &mut Shared, why: &str) {
        if self.state == QpState::Error {
            return;
        }
        self.set_state(dev, QpState::Error);
        self.flush_cause =
            dev.causes.add(format!("QP {:#x} is in the error state: {why}", self.id.num));
        self.stop_requester(dev);
        self.flush_sends(dev);
        self.flush_receives(dev);
        if self.id.srq.is_some() || self.id.qp_type == QpType::XrcRecv {
            self.raise(dev, AsyncEventKind::QP_LAST_WQE_REACHED, None);
        }
    }

    /// Forgets all work and attributes. The device removes its completions.
    pub fn reset(&mut self, dev: &mut Shared) {
        self.set_state(dev, QpState::Reset);
        self.stop_requester(dev);
        self.leave_path(dev);
        self.abandon_receive(dev);
        self.hand_over_answers(dev);
        (self.attr, self.requester, self.responder) = Default::default();
        self.sq.clear();
        self.rq.waiting.clear();
        self.rq.occupied = 0;
    }

    /// Stops a forked child's copy of its parent's QP from sending, receiving or timing out.
    pub fn silence(&mut self, dev: &mut Shared) {
        self.silent = true;
        self.stop_requester(dev);
        self.leave_path(dev);
    }

    /// The attributes as `ibv_query_qp` has them, with the PSNs that are next.
    pub fn query(&self) -> QpAttr {
        let mut attr = self.attr.state(self.state).cur_state(self.state).cap(self.id.cap);
        attr.sq_psn = attr.sq_psn.map(|_| self.requester.next_psn().get());
        attr.rq_psn = attr.rq_psn.map(|_| self.responder.expected().get());
        attr
    }
}

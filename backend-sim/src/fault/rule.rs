//! Rules that pick single packets.

use std::time::Duration;

use super::Direction;
use crate::wire::mad::{Mad, Message};
use crate::wire::{Envelope, Operation, Packet, Syndrome};

/// What a [`Rule`] does to a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// It is lost.
    Drop,
    /// It arrives twice.
    Duplicate,
    /// Its receiver drops it for its ICRC.
    Corrupt,
    /// It is held back this long, and later packets overtake it.
    Delay(Duration),
}

/// What a packet is. Each packet of a long message counts as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PacketKind {
    /// Any packet.
    Any,
    /// Part of a send, on any transport. CM messages are not.
    Send,
    /// Part of a write, or an atomic write.
    Write,
    /// A read request.
    ReadRequest,
    /// Part of a read response.
    ReadResponse,
    /// A compare-and-swap or a fetch-and-add.
    Atomic,
    /// The answer to one.
    AtomicAck,
    /// A positive acknowledgement.
    Ack,
    /// A NAK, other than an RNR NAK.
    Nak,
    /// An RNR NAK.
    RnrNak,
    /// Any CM message.
    Cm,
    /// The CM's request to connect.
    Req,
    /// Its plea for patience.
    Mra,
    /// Its refusal.
    Rej,
    /// Its acceptance.
    Rep,
    /// Its "ready to use", which completes a connection.
    Rtu,
    /// Its request to disconnect.
    Dreq,
    /// The answer to that.
    Drep,
    /// Its look-up of a UD service.
    SidrReq,
    /// The answer to that.
    SidrRep,
}

/// What rules see of a packet.
#[derive(Clone, Copy)]
pub(crate) struct Features {
    kind: PacketKind,
    is_cm: bool,
    dest_qp: u32,
}

impl Features {
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let packet = Packet::parse(bytes).ok()?;
        let mad = Mad::from_packet(&packet).ok();
        let kind = match mad.as_ref().map(|mad| &mad.message) {
            Some(Message::Req(_)) => PacketKind::Req,
            Some(Message::Mra(_)) => PacketKind::Mra,
            Some(Message::Rej(_)) => PacketKind::Rej,
            Some(Message::Rep(_)) => PacketKind::Rep,
            Some(Message::Rtu(_)) => PacketKind::Rtu,
            Some(Message::Dreq(_)) => PacketKind::Dreq,
            Some(Message::Drep(_)) => PacketKind::Drep,
            Some(Message::SidrReq(_)) => PacketKind::SidrReq,
            Some(Message::SidrRep(_)) => PacketKind::SidrRep,
            None => match (packet.headers.bth.opcode.operation(), packet.headers.aeth.syndrome) {
                (Operation::Send, _) => PacketKind::Send,
                (Operation::Write | Operation::AtomicWrite, _) => PacketKind::Write,
                (Operation::ReadRequest, _) => PacketKind::ReadRequest,
                (Operation::ReadResponse, _) => PacketKind::ReadResponse,
                (Operation::CompareSwap | Operation::FetchAdd, _) => PacketKind::Atomic,
                (Operation::AtomicAck, _) => PacketKind::AtomicAck,
                (Operation::Ack, Syndrome::Ack { .. }) => PacketKind::Ack,
                (Operation::Ack, Syndrome::RnrNak { .. }) => PacketKind::RnrNak,
                (Operation::Ack, Syndrome::Nak(_)) => PacketKind::Nak,
                (Operation::Cnp, _) => PacketKind::Any,
            },
        };
        Some(Self { kind, is_cm: mad.is_some(), dest_qp: packet.headers.bth.dest_qp })
    }
}

/// Picks packets by their kind, direction and count, from when it is injected.
///
/// ```
/// use softverbs_sim::{Action, Fault, PacketKind, Rule};
///
/// let drop_the_second_rtu = Fault::Rule(Rule::new(Action::Drop, PacketKind::Rtu).nth(2));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rule {
    /// What it does.
    pub action: Action,
    /// To which kind of packet.
    pub kind: PacketKind,
    /// In which direction.
    pub direction: Direction,
    /// To which QP; `None` is any.
    pub dest_qp: Option<u32>,
    /// The first such packet that it acts on, counted from 1.
    pub first: u64,
    /// How many it acts on from there; `None` is all.
    pub times: Option<u64>,
}

impl Rule {
    /// A rule for every packet of this kind.
    pub fn new(action: Action, kind: PacketKind) -> Self {
        Self { action, kind, direction: Direction::All, dest_qp: None, first: 1, times: None }
    }

    /// Only for packets in this direction.
    #[must_use]
    pub fn direction(self, direction: Direction) -> Self {
        Self { direction, ..self }
    }

    /// Only for packets to the QP with this number.
    #[must_use]
    pub fn dest_qp(self, qp_num: u32) -> Self {
        Self { dest_qp: Some(qp_num), ..self }
    }

    /// Only for the `n`th such packet, counted from 1; with [`times`](Self::times()), from it on.
    #[must_use]
    pub fn nth(self, n: u64) -> Self {
        Self { first: n, times: self.times.or(Some(1)), ..self }
    }

    /// Only for this many packets.
    #[must_use]
    pub fn times(self, times: u64) -> Self {
        Self { times: Some(times), ..self }
    }

    pub(crate) fn matches(&self, envelope: &Envelope, packet: Features) -> bool {
        let kind = match self.kind {
            PacketKind::Any => true,
            PacketKind::Cm => packet.is_cm,
            kind => kind == packet.kind,
        };
        kind && self.direction.includes(envelope.src, envelope.dst)
            && self.dest_qp.is_none_or(|qp| qp == packet.dest_qp)
    }
}

//! Rules that select single packets.

use std::time::Duration;

use super::Direction;
use crate::wire::mad::{Mad, Message};
use crate::wire::{Envelope, Operation, Packet, Syndrome};

/// What a [`Rule`] does to a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Drops the packet.
    Drop,
    /// Delivers the packet twice.
    Duplicate,
    /// Damages the packet, so that its receiver drops it for a wrong ICRC.
    Corrupt,
    /// Delays the packet by this long, while later packets overtake it.
    Delay(Duration),
}

/// The kind of a packet. Rules count each packet of a long message separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PacketKind {
    /// Any packet.
    Any,
    /// A packet of a send, on any transport. CM messages do not count.
    Send,
    /// A packet of a write, or an atomic write.
    Write,
    /// A read request.
    ReadRequest,
    /// A packet of a read response.
    ReadResponse,
    /// A compare-and-swap or fetch-and-add request.
    Atomic,
    /// The response to a compare-and-swap or fetch-and-add.
    AtomicAck,
    /// A positive acknowledgement.
    Ack,
    /// A NAK, other than an RNR NAK.
    Nak,
    /// An RNR NAK.
    RnrNak,
    /// Any CM message.
    Cm,
    /// A CM REQ, which requests a connection.
    Req,
    /// A CM MRA, which asks the peer to wait longer for an answer.
    Mra,
    /// A CM REJ, which rejects a connection.
    Rej,
    /// A CM REP, which accepts a connection.
    Rep,
    /// A CM RTU ("ready to use"), which completes a connection.
    Rtu,
    /// A CM DREQ, which requests a disconnect.
    Dreq,
    /// A CM DREP, which answers a DREQ.
    Drep,
    /// A CM SIDR_REQ, which looks up a UD service.
    SidrReq,
    /// A CM SIDR_REP, which answers a SIDR_REQ.
    SidrRep,
}

/// The properties of a packet that rules match on.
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

/// Selects packets by their kind, direction and number. Counting starts when the rule is injected.
///
/// ```
/// use softverbs_sim::{Action, Fault, PacketKind, Rule};
///
/// let drop_the_second_rtu = Fault::Rule(Rule::new(Action::Drop, PacketKind::Rtu).nth(2));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rule {
    /// What the rule does to a packet.
    pub action: Action,
    /// The kind of packet that the rule matches.
    pub kind: PacketKind,
    /// The direction that the rule matches.
    pub direction: Direction,
    /// The destination QP that the rule matches. `None` matches any.
    pub dest_qp: Option<u32>,
    /// The first matching packet that the rule acts on, counted from 1.
    pub first: u64,
    /// The number of matching packets that the rule acts on from there. `None` means all.
    pub times: Option<u64>,
}

impl Rule {
    /// Makes a rule that acts on every packet of this kind.
    pub fn new(action: Action, kind: PacketKind) -> Self {
        Self { action, kind, direction: Direction::All, dest_qp: None, first: 1, times: None }
    }

    /// Limits the rule to packets in this direction.
    #[must_use]
    pub fn direction(self, direction: Direction) -> Self {
        Self { direction, ..self }
    }

    /// Limits the rule to packets for the QP with this number.
    #[must_use]
    pub fn dest_qp(self, qp_num: u32) -> Self {
        Self { dest_qp: Some(qp_num), ..self }
    }

    /// Limits the rule to the `n`th match, counted from 1. [`times`](Self::times()) counts from it.
    #[must_use]
    pub fn nth(self, n: u64) -> Self {
        Self { first: n, times: self.times.or(Some(1)), ..self }
    }

    /// Limits the rule to this many packets.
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

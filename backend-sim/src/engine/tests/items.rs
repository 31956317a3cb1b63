//! The requests that a script posts, and the packets, completions and events that it exchanges.

use std::fmt;
use std::ops::Range;

use super::*;
use crate::observe::DropReason;
use crate::wire::{AtomicEth, Headers, Layout, Position, Psn, Reth, Syndrome};

/// The peer's memory, which the QP's own requests name.
pub const REMOTE: RemoteAddr = RemoteAddr { addr: 0x10_0000, rkey: 0x77 };

/// Returns the bytes at these offsets of every message, whichever side sends it.
pub fn pattern(offsets: Range<u32>) -> Vec<u8> {
    // The period is a prime, so that nearby packets of a message differ.
    let period: [u8; 251] = std::array::from_fn(|offset| offset as u8 + 1);
    let (start, end) = (offsets.start as usize, offsets.end as usize);
    period.repeat(end.div_ceil(period.len()))[start..end].to_vec()
}

/// A work request. It sends the start of the pattern, or else fills the start of the inbox.
#[derive(Clone, Copy)]
pub struct Request {
    pub id: u64,
    pub op: SendOp,
    pub len: u32,
    pub flags: SendFlags,
    pub target: Target,
    pub has_bad_lkey: bool,
}

/// Makes a signalled request of 8 bytes.
pub fn request(id: u32, op: SendOp) -> Request {
    let (flags, target) = (SendFlags::SIGNALED, Target::Connected);
    Request { id: id.into(), op, len: 8, flags, target, has_bad_lkey: false }
}

pub fn send(id: u32) -> Request {
    request(id, SendOp::Send)
}

pub fn write(id: u32) -> Request {
    request(id, SendOp::Write(REMOTE))
}

pub fn read(id: u32) -> Request {
    request(id, SendOp::Read(REMOTE))
}

pub fn fetch_add(id: u32) -> Request {
    request(id, SendOp::FetchAdd(REMOTE, 1))
}

impl Request {
    pub fn len(self, len: u32) -> Self {
        Self { len, ..self }
    }

    pub fn flag(self, flag: SendFlags) -> Self {
        Self { flags: self.flags | flag, ..self }
    }

    pub fn unsignalled(self) -> Self {
        Self { flags: self.flags - SendFlags::SIGNALED, ..self }
    }

    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    pub fn bad_lkey(self) -> Self {
        Self { has_bad_lkey: true, ..self }
    }
}

/// Something that comes out of the engine, in the order in which a script lists the kinds.
#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    /// Without an envelope, a packet goes between the two hosts.
    Packet(Headers, Vec<u8>, Option<Envelope>),
    Completion(Wc),
    CompletionEvent,
    AsyncEvent(Event),
    Dropped(DropReason),
}

/// Makes a packet with no flag and no payload, for the QP at the other end. The script changes an
/// RC opcode to that of the QP's transport.
pub fn packet(opcode: Op, psn: u32) -> Item {
    Item::Packet(Headers::new(opcode, 0, Psn::new(psn)), Vec::new(), None)
}

/// Makes the packet of a [`send`].
pub fn send_only(psn: u32) -> Item {
    packet(Op::SEND_ONLY, psn).data(0..8).ack_req()
}

pub fn write_only(psn: u32, at: RemoteAddr) -> Item {
    packet(Op::WRITE_ONLY, psn).reth(at, 8).data(0..8).ack_req()
}

pub fn read_request(psn: u32, at: RemoteAddr, len: u32) -> Item {
    packet(Op::READ_REQUEST, psn).reth(at, len).ack_req()
}

/// Makes the packet of a [`fetch_add`], which adds 1.
pub fn fetch_add_request(psn: u32, at: RemoteAddr) -> Item {
    packet(Op::FETCH_ADD, psn).atomic(at, 1, 0).ack_req()
}

pub fn atomic_write_request(psn: u32, at: RemoteAddr) -> Item {
    packet(Op::ATOMIC_WRITE, psn).reth(at, 8).data(0..8).ack_req()
}

pub fn ack(psn: u32) -> Item {
    packet(Op::ACK, psn)
}

pub fn nak(psn: u32, code: Nak) -> Item {
    ack(psn).edit(|headers| headers.aeth.syndrome = Syndrome::Nak(code))
}

pub fn sequence_nak(psn: u32) -> Item {
    nak(psn, Nak::PsnSequence)
}

pub fn rnr_nak(psn: u32, timer: u8) -> Item {
    ack(psn).edit(|headers| headers.aeth.syndrome = Syndrome::RnrNak { timer })
}

pub fn atomic_ack(psn: u32, original: u64) -> Item {
    packet(Op::ATOMIC_ACK, psn).edit(|headers| headers.atomic_ack = original)
}

/// Makes the response to a [`read`].
pub fn response_only(psn: u32) -> Item {
    packet(Op::READ_RESPONSE_ONLY, psn).data(0..8)
}

/// Makes the responses that carry these bytes, from `psn` on.
pub fn responses(psn: u32, bytes: Range<u32>, msn: u32) -> Vec<Item> {
    let respond = |(psn, position, bytes)| match packet(Op::read_response(position), psn) {
        middle if position == Position::Middle => middle.data(bytes),
        response => response.msn(msn).data(bytes),
    };
    segments(psn, bytes).map(respond).collect()
}

/// Makes the packets of a send of `len` bytes from PSN 0 on. Those in `ack_reqs` ask for an ACK.
pub fn send_packets(len: u32, ack_reqs: &[u32]) -> Vec<Item> {
    let make = |(psn, position, bytes)| {
        let item = packet(Op::send(position, false, false), psn).data(bytes);
        if ack_reqs.contains(&psn) { item.ack_req() } else { item }
    };
    segments(0, 0..len).map(make).collect()
}

fn segments(psn: u32, bytes: Range<u32>) -> impl Iterator<Item = (u32, Position, Range<u32>)> {
    (psn..).zip(bytes.clone().step_by(MTU as usize)).map(move |(psn, start)| {
        let end = bytes.end.min(start + MTU);
        (psn, Position::new(start == bytes.start, end == bytes.end), start..end)
    })
}

pub fn completed(id: u32, opcode: WcOpcode, byte_len: u32) -> Item {
    let mut wc = Wc::default();
    (wc.wr_id, wc.opcode, wc.byte_len) = (id.into(), opcode, byte_len);
    Item::Completion(wc)
}

pub fn sent(id: u32) -> Item {
    completed(id, WcOpcode::SEND, 0)
}

pub fn read_done(id: u32, len: u32) -> Item {
    completed(id, WcOpcode::RDMA_READ, len)
}

pub fn received(id: u32, len: u32) -> Item {
    completed(id, WcOpcode::RECV, len)
}

pub fn failed(id: u32, status: Status) -> Item {
    completed(id, WcOpcode::default(), 0).edit_wc(|wc| wc.status = status)
}

pub fn flushed(id: u32) -> Item {
    failed(id, Status::WR_FLUSH_ERR)
}

pub fn event(kind: Event) -> Item {
    Item::AsyncEvent(kind)
}

pub fn dropped(reason: DropReason) -> Item {
    Item::Dropped(reason)
}

impl Item {
    pub fn edit(mut self, change: impl FnOnce(&mut Headers)) -> Self {
        let Self::Packet(headers, ..) = &mut self else { panic!("{self} is no packet") };
        change(headers);
        self
    }

    pub fn edit_wc(mut self, change: impl FnOnce(&mut Wc)) -> Self {
        let Self::Completion(wc) = &mut self else { panic!("{self} is no completion") };
        change(wc);
        self
    }

    /// Gives a packet these bytes of the pattern as its payload.
    pub fn data(self, bytes: Range<u32>) -> Self {
        let Self::Packet(mut headers, _, envelope) = self else { panic!("{self} is no packet") };
        headers.bth.pad = (bytes.len().next_multiple_of(4) - bytes.len()) as u8;
        Self::Packet(headers, pattern(bytes), envelope)
    }

    pub fn envelope(self, envelope: Envelope) -> Self {
        let Self::Packet(headers, payload, _) = self else { panic!("{self} is no packet") };
        Self::Packet(headers, payload, Some(envelope))
    }

    pub fn ack_req(self) -> Self {
        self.edit(|headers| headers.bth.ack_request = true)
    }

    pub fn no_ack_req(self) -> Self {
        self.edit(|headers| headers.bth.ack_request = false)
    }

    pub fn solicited(self) -> Self {
        self.edit(|headers| headers.bth.solicited = true)
    }

    pub fn dest_qp(self, qp: u32) -> Self {
        self.edit(|headers| headers.bth.dest_qp = qp)
    }

    pub fn msn(self, msn: u32) -> Self {
        self.edit(|headers| headers.aeth.msn = msn)
    }

    pub fn imm(self, imm: u32) -> Self {
        self.edit(|headers| headers.imm = imm)
    }

    pub fn ieth(self, rkey: u32) -> Self {
        self.edit(|headers| headers.invalidate_rkey = rkey)
    }

    pub fn xrceth(self, srq: u32) -> Self {
        self.edit(|headers| headers.xrc_srq = srq)
    }

    pub fn reth(self, RemoteAddr { addr, rkey }: RemoteAddr, len: u32) -> Self {
        self.edit(|headers| headers.reth = Reth { addr, rkey, len })
    }

    pub fn atomic(
        self,
        RemoteAddr { addr, rkey }: RemoteAddr,
        swap_add: u64,
        compare: u64,
    ) -> Self {
        self.edit(|headers| headers.atomic = AtomicEth { addr, rkey, swap_add, compare })
    }

    /// Gives a completion immediate data or an invalidated rkey, as `flag` says.
    pub fn with(self, flag: WcFlags, value: u32) -> Self {
        self.edit_wc(|wc| (wc.flags, wc.imm_or_rkey) = (wc.flags | flag, value))
    }
}

/// Writes a summary on one line.
impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Packet(Headers { bth, aeth, .. }, payload, _) => {
                write!(f, "{} PSN {}, {} B", bth.opcode, bth.psn.get(), payload.len())?;
                if bth.opcode.has(Layout::AETH) {
                    write!(f, ", {aeth:?}")?;
                }
                f.write_str(if bth.ack_request { ", AckReq" } else { "" })
            }
            Self::Completion(wc) => write!(f, "completion {}: {}", wc.wr_id, wc.status),
            other => write!(f, "{other:?}"),
        }
    }
}

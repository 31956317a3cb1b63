//! The way in: split trains, check each ICRC, and deliver the packet or relay it to its slot.

use super::neighbours::Neighbours;
use super::os::Inbox;
use super::place::Place;
use super::send::envelope_of;
use super::slot::CmRoute;
use super::socket::{Received, Socket, Train};
use super::tunnel;
use crate::DropReason;
use crate::link::{Intake, Sink};
use crate::wire::{Envelope, Packet, icrc};

pub(super) struct Receiver {
    inbox: Inbox,
    wrapped: Vec<u8>,
}

impl Receiver {
    pub fn new() -> Self {
        Self { inbox: Inbox::new(), wrapped: Vec::new() }
    }

    /// Receives until nothing is left, or for as long as the fullest socket buffer could last.
    pub fn drain(&mut self, place: &mut Place, sink: &mut dyn Sink) {
        for _ in 0..Intake::MAX_ROUNDS {
            if self.receive(place, sink) != Intake::More {
                break;
            }
        }
    }

    /// Takes one batch from each socket.
    pub fn receive(&mut self, place: &mut Place, sink: &mut dyn Sink) -> Intake {
        let Place { plan, slot, unicast, groups, neighbours, .. } = place;
        let Self { inbox, wrapped } = self;
        let mut intake = Intake::Nothing;
        for socket in unicast {
            let door = plan.port_of(socket.ip(), 0);
            let at_door = socket.local.port() == door.port();
            intake =
                intake.max(each_datagram(inbox, socket, sink, |socket, outer, datagram, sink| {
                    let from_door = (outer.src, outer.src_port) == (door.ip(), door.port());
                    let relayed = from_door.then(|| tunnel::unwrap(datagram)).flatten();
                    let (mut envelope, packet) = relayed.unwrap_or((outer, datagram));
                    if !verify(&mut envelope, packet, sink) {
                        return;
                    }
                    let target =
                        if at_door { neighbours.slot_for(door.ip(), packet) } else { *slot };
                    if target == *slot || target == 0 {
                        return deliver(neighbours, &envelope, packet, sink);
                    }
                    let mut to = socket.local;
                    to.set_port(plan.port_of(door.ip(), target).port());
                    tunnel::wrap(&envelope, packet, wrapped);
                    if socket.inner.send_to(wrapped, &to.into()).is_err() {
                        sink.dropped(&envelope, DropReason::NoRoute);
                    }
                }));
        }
        for subscription in &mut groups.0 {
            let (carrier, members) = (subscription.interface.is_loopback(), &subscription.members);
            let socket = &mut subscription.socket;
            intake = intake.max(each_datagram(inbox, socket, sink, |_, outer, datagram, sink| {
                let opened = match carrier {
                    true => tunnel::unwrap(datagram).filter(|_| outer.src.is_loopback()),
                    false => Some((outer, datagram)),
                };
                let Some((mut envelope, packet)) = opened else {
                    return sink.dropped(&outer, DropReason::Malformed);
                };
                // The carrier brings every group of the network, where a switch would not.
                let wanted = members.iter().any(|&(_, group)| group == envelope.dst);
                if wanted && verify(&mut envelope, packet, sink) {
                    sink.packet(&envelope, packet);
                }
            }));
        }
        intake
    }
}

/// Takes one batch from `socket` and gives `handle` each datagram, with its likely envelope.
#[inline]
fn each_datagram(
    inbox: &mut Inbox,
    socket: &mut Socket,
    sink: &mut dyn Sink,
    mut handle: impl FnMut(&Socket, Envelope, &[u8], &mut dyn Sink),
) -> Intake {
    let (trains, more) = inbox.receive(socket);
    socket.quiet = trains.len() == 0;
    if socket.quiet {
        return Intake::Nothing;
    }
    for Received { from, traffic_class, hop_limit, bytes, segment, overflows } in trains {
        let envelope = Envelope { traffic_class, hop_limit, ..envelope_of(from, socket.local) };
        if let Some(total) = overflows {
            let lost = total.wrapping_sub(std::mem::replace(&mut socket.overflows, total));
            (0..lost.min(1 << 20)).for_each(|_| sink.dropped(&envelope, DropReason::Overflow));
        }
        if bytes.is_empty() {
            sink.dropped(&envelope, DropReason::Malformed);
        }
        for (ip_id, datagram) in (0..=u16::MAX).zip(bytes.chunks(segment.max(1))) {
            handle(socket, Envelope { ip_id, ..envelope }, datagram, sink);
        }
    }
    if more { Intake::More } else { Intake::Drained }
}

/// Checks the ICRC, and puts the true IPv4 ID in `envelope`. Reports a packet that fails.
#[inline]
fn verify(envelope: &mut Envelope, packet: &[u8], sink: &mut dyn Sink) -> bool {
    // On loopback the ID is the place in a train, which leaves nearly all of the check.
    let plausible = |&id: &u16| {
        id == envelope.ip_id
            || usize::from(id) < Train::MAX_DATAGRAMS
            || !envelope.src.is_loopback()
    };
    if let Some(id) = icrc::recover_ip_id(envelope, packet).filter(plausible) {
        envelope.ip_id = id;
        return true;
    }
    let well_formed = Packet::parse(packet).is_ok();
    sink.dropped(envelope, if well_formed { DropReason::BadIcrc } else { DropReason::Malformed });
    false
}

#[inline]
fn deliver(neighbours: &mut Neighbours, envelope: &Envelope, packet: &[u8], sink: &mut dyn Sink) {
    if let Some(slot) = CmRoute::of(packet).and_then(CmRoute::new_peer) {
        neighbours.meet(envelope.src, slot, sink);
    }
    sink.packet(envelope, packet);
}

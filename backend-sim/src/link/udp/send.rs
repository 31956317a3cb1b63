//! The way out: route each packet, couple it to a train, seal it, and send the trains.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use super::place::Place;
use super::plan::Plan;
use super::socket::{Socket, Train};
use super::{os, tunnel};
use crate::DropReason;
use crate::engine::Outbox;
use crate::link::{self, Sink};
use crate::wire::{Envelope, icrc};

pub(super) struct Sender {
    /// Those not yet sent, which are all for the socket with the index `source`.
    trains: Vec<Train>,
    source: usize,
    /// The most datagrams in a train: 1 where the system cannot split one.
    max_segments: usize,
    /// Sends to the network's multicast carrier. Made on first use.
    carrier: Option<Socket>,
    wrapped: Vec<u8>,
}

impl Sender {
    pub fn new(place: &Place) -> Self {
        let segments = place.unicast.iter().all(|socket| os::can_segment(&socket.inner));
        let max_segments = if segments { Train::MAX_DATAGRAMS } else { 1 };
        Self { trains: Vec::new(), source: 0, max_segments, carrier: None, wrapped: Vec::new() }
    }

    pub fn send(&mut self, place: &mut Place, batch: &mut Outbox, sink: &mut dyn Sink) {
        let (packets, buffer) = batch.parts();
        let mut end = 0;
        for (envelope, len) in packets {
            let bytes = end..end + *len;
            end = bytes.end;
            let (src, dst) = (envelope.src, envelope.dst);
            let source = place.locals.iter().position(|local| local.ip == src);
            let Some(source) = source.filter(|_| place.plan.allows(src, dst)) else {
                sink.dropped(envelope, DropReason::NoRoute);
                continue;
            };
            if source != self.source {
                self.flush(place, buffer, sink);
                self.source = source;
            }

            let packet = &mut buffer[bytes.clone()];
            let near = place.neighbours.is_local(dst);
            let to = place
                .plan
                .port_of(dst, if near { place.neighbours.slot_for(dst, packet) } else { 0 });
            envelope.src_port = place.unicast[source].local.port();
            (envelope.dst_port, envelope.ip_id) = (to.port(), 0);
            if dst.is_multicast() && src.is_loopback() {
                link::seal(envelope, packet);
                if self.send_to_carrier(&place.plan, envelope, packet).is_err() {
                    sink.dropped(envelope, DropReason::NoRoute);
                }
                continue;
            }

            let Envelope { traffic_class, hop_limit, .. } = *envelope;
            let to = place.locals[source].scoped(to);
            let next = Train { to, traffic_class, hop_limit, bytes, segment: *len };
            if let Some(last) = self.trains.last_mut()
                && last.couple(&next, self.max_segments)
            {
                envelope.ip_id = last.datagrams() as u16 - 1;
            } else {
                self.trains.push(next);
            }
            link::seal(envelope, packet);
        }
        self.flush(place, buffer, sink);
    }

    fn flush(&mut self, place: &mut Place, buffer: &mut [u8], sink: &mut dyn Sink) {
        let Some(first) = self.trains.first() else { return };
        let (socket, mut at) = (&mut place.unicast[self.source], 0);
        // The portable form cannot give the other datagrams their own.
        if cfg!(linux_io) {
            socket.follow_hop_limit(first.hop_limit);
        }
        while at < self.trains.len() {
            let error = match os::send(socket, buffer, &self.trains[at..]) {
                Ok(sent) => {
                    at += sent;
                    continue;
                }
                Err(error) => error,
            };
            let train = self.trains[at].clone();
            let envelope = envelope_of(socket.local, train.to);
            let reason = match error.raw_os_error().unwrap_or(0) {
                libc::EINTR => continue,
                libc::EAGAIN if socket.wait_for_room() => continue,
                // The route cannot split trains. Alone, each datagram has ID 0.
                libc::EIO | libc::EINVAL if train.datagrams() > 1 => {
                    self.max_segments = 1;
                    for packet in buffer[train.bytes.clone()].chunks_mut(train.segment) {
                        icrc::seal(&envelope, packet);
                    }
                    self.trains.splice(at..=at, train.uncoupled());
                    continue;
                }
                libc::EAGAIN | libc::ENOBUFS => DropReason::Overflow,
                libc::EMSGSIZE => DropReason::TooLong,
                _ => DropReason::NoRoute,
            };
            tracing::debug!(%error, to = %train.to, "cannot send");
            (0..train.datagrams()).for_each(|_| sink.dropped(&envelope, reason));
            at += 1;
        }
        self.trains.clear();
    }

    fn send_to_carrier(
        &mut self,
        plan: &Plan,
        envelope: &Envelope,
        packet: &[u8],
    ) -> io::Result<()> {
        let carrier = match &mut self.carrier {
            Some(carrier) => carrier,
            none => {
                let socket = Socket::bind((Ipv4Addr::LOCALHOST, 0).into(), plan.socket_buffer)?;
                socket.inner.set_multicast_if_v4(&Ipv4Addr::LOCALHOST)?;
                socket.inner.set_multicast_ttl_v4(0)?;
                none.insert(socket)
            }
        };
        tunnel::wrap(envelope, packet, &mut self.wrapped);
        carrier.inner.send_to(&self.wrapped, &plan.multicast_carrier().into()).map(drop)
    }
}

/// The envelope of a lone datagram between two ports.
pub(super) fn envelope_of(from: SocketAddr, to: SocketAddr) -> Envelope {
    Envelope { src_port: from.port(), dst_port: to.port(), ..Envelope::new(from.ip(), to.ip()) }
}

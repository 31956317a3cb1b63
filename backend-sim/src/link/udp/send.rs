//! The way out: route each packet, couple it to a train, seal it, and send the trains.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use super::place::Place;
use super::plan::Plan;
use super::route::Route;
use super::socket::{Socket, Train};
use super::{os, tunnel};
use crate::DropReason;
use crate::engine::{Outbox, Queued};
use crate::link::{self, Sink};
use crate::wire::Envelope;
use crate::wire::icrc::Flow;

pub(super) struct Sender {
    /// That of the last packet.
    route: Option<Route>,
    /// Those not yet sent, which all start at the socket of that route.
    trains: Vec<Train>,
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
        Self { route: None, trains: Vec::new(), max_segments, carrier: None, wrapped: Vec::new() }
    }

    pub fn send(&mut self, place: &mut Place, batch: &mut Outbox, sink: &mut dyn Sink) {
        let (packets, buffer) = batch.parts();
        // Whether the last train goes where the route does.
        let (mut end, mut joinable) = (0, false);
        for &Queued { ref envelope, len, sum } in packets {
            let bytes = end..end + len as usize;
            end = bytes.end;
            let packet = &buffer[bytes.clone()];
            let route = match &self.route {
                Some(route) if route.serves(place, envelope, packet) => route,
                _ => {
                    let Some(route) = Route::find(place, envelope.src, envelope.dst, packet) else {
                        sink.dropped(envelope, DropReason::NoRoute);
                        continue;
                    };
                    if self.route.is_some_and(|old| old.source != route.source) {
                        self.flush(place, buffer, sink);
                    }
                    joinable = self.trains.last().is_some_and(|last| last.to == route.to);
                    self.route.insert(route)
                }
            };

            let packet = &mut buffer[bytes.clone()];
            if route.by_carrier {
                link::seal(route.flow, 0, packet, sum);
                let Envelope { src_port, dst_port, .. } = route.envelope;
                let envelope = Envelope { src_port, dst_port, ip_id: 0, ..*envelope };
                if self.send_to_carrier(&place.plan, &envelope, packet).is_err() {
                    sink.dropped(&envelope, DropReason::NoRoute);
                }
                continue;
            }
            let last = self.trains.last_mut().filter(|_| joinable);
            let ip_id = last.and_then(|last| last.couple(envelope, &bytes, self.max_segments));
            link::seal(route.flow, ip_id.unwrap_or(0), packet, sum);
            if ip_id.is_none() {
                self.trains.push(Train::new(route.to, envelope, bytes));
                joinable = true;
            }
        }
        self.flush(place, buffer, sink);
    }

    #[inline]
    fn flush(&mut self, place: &mut Place, buffer: &mut [u8], sink: &mut dyn Sink) {
        let (Some(route), Some(first)) = (&self.route, self.trains.first()) else { return };
        let (socket, mut at) = (&mut place.unicast[route.source], 0);
        // The portable form cannot give the other datagrams their own.
        if cfg!(linux_io) {
            socket.follow_hop_limit(first.hop_limit);
        }
        while at < self.trains.len() {
            at += match os::send(socket, buffer, &self.trains[at..]) {
                Ok(sent) => sent,
                Err(error) => self.recover(&error, at, socket, buffer, sink),
            };
        }
        self.trains.clear();
    }

    /// Deals with the failure of the train `at`, and gives the number of trains that are given up.
    #[cold]
    fn recover(
        &mut self,
        error: &io::Error,
        at: usize,
        socket: &Socket,
        buffer: &mut [u8],
        sink: &mut dyn Sink,
    ) -> usize {
        let train = self.trains[at].clone();
        let envelope = envelope_of(socket.local, train.to);
        let reason = match error.raw_os_error().unwrap_or(0) {
            libc::EINTR => return 0,
            libc::EAGAIN if socket.wait_for_room() => return 0,
            // The route cannot split trains. Alone, each datagram has ID 0.
            libc::EIO | libc::EINVAL if train.datagrams > 1 => {
                self.max_segments = 1;
                let packets = buffer[train.bytes.clone()].chunks_mut(train.segment);
                let flow = Flow::of(&envelope);
                (0..).zip(packets).for_each(|(ip_id, packet)| flow.renumber(ip_id, 0, packet));
                self.trains.splice(at..=at, train.uncoupled());
                return 0;
            }
            libc::EAGAIN | libc::ENOBUFS => DropReason::Overflow,
            libc::EMSGSIZE => DropReason::TooLong,
            _ => DropReason::NoRoute,
        };
        tracing::debug!(%error, to = %train.to, "cannot send");
        (0..train.datagrams).for_each(|_| sink.dropped(&envelope, reason));
        1
    }

    #[inline(never)]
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

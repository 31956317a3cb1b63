//! Where a packet goes, worked out once for a run of packets to one node.

use std::net::{IpAddr, SocketAddr};

use super::bound::BoundSockets;
use super::send::envelope_of;
use crate::local::process_of_packet;
use crate::wire::Envelope;
use crate::wire::icrc::Flow;

/// The way from one of a node's addresses to another node, or to a group.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    /// The index of the socket that it starts at.
    pub source: usize,
    pub to: SocketAddr,
    /// The addresses and ports of its packets.
    pub envelope: Envelope,
    pub flow: Flow,
    /// Whether its packets must be wrapped, and sent to the network's multicast tunnel.
    pub tunnelled: bool,
    /// The process whose packets can all take it, and the count of departures that this holds for.
    reusable: Option<(u8, u32)>,
}

impl Route {
    /// `None` if nothing may go between these addresses.
    pub fn find(bound: &mut BoundSockets, src: IpAddr, dst: IpAddr, packet: &[u8]) -> Option<Self> {
        let BoundSockets { plan, locals, unicast, peers, .. } = bound;
        let source = locals.iter().position(|local| local.ip == src && plan.allows(src, dst))?;
        let near = peers.is_local(dst);
        let process = if near { peers.process_for(dst, packet) } else { 0 };
        let to = locals[source].scoped(plan.port_of(dst, process));
        let envelope = envelope_of(unicast[source].local, to);
        let named = process_of_packet(packet).filter(|&named| peers.is_route_stable(dst, named));
        Some(Self {
            source,
            to,
            envelope,
            flow: Flow::of(&envelope),
            tunnelled: dst.is_multicast() && src.is_loopback(),
            reusable: named.map(|process| (process, peers.departures)),
        })
    }

    /// Whether [`find`](Self::find) would give this route again.
    #[inline]
    pub fn serves(&self, bound: &BoundSockets, envelope: &Envelope, packet: &[u8]) -> bool {
        self.reusable.is_some_and(|(process, departures)| {
            process_of_packet(packet) == Some(process) && departures == bound.peers.departures
        }) && self.envelope.dst == envelope.dst
            && self.envelope.src == envelope.src
    }
}

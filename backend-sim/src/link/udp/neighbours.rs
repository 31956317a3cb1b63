//! The other nodes of this machine: which slot a packet is for, and who has ended.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use super::os::{self, Lifelines};
use super::plan::Plan;
use super::slot::Router;
use crate::engine::Silence;
use crate::link::Sink;
use crate::time::Time;

/// Timeouts this close together have one cause: many QPs may time out in one instant.
pub(super) const SAME_ROUND: Duration = Duration::from_millis(20);

pub(super) struct Neighbours {
    plan: Arc<Plan>,
    /// This node's addresses, and its slot on them.
    own: (Vec<IpAddr>, u8),
    router: Router,
    pub lifelines: Lifelines,
    /// The ports of nodes that have ended, which the engine is yet to hear of.
    gone: Vec<SocketAddr>,
    /// How many there have been. It wraps.
    pub departures: u32,
    /// Whether the holder of a base port has ended since this was last cleared.
    pub door_freed: bool,
    /// The datagrams that this node's sockets have had no room for. It wraps.
    pub overflows: u32,
    /// That count when a timeout last saw it change, and until when that explains others.
    last_overflow: (u32, Time),
}

impl Neighbours {
    pub fn new(plan: Arc<Plan>, addresses: Vec<IpAddr>, slot: u8, lifelines: Lifelines) -> Self {
        let (router, gone, departures, door_freed, overflows, last_overflow) = Default::default();
        Self {
            plan,
            own: (addresses, slot),
            router,
            lifelines,
            gone,
            departures,
            door_freed,
            overflows,
            last_overflow,
        }
    }

    pub fn fd(&self) -> Option<RawFd> {
        self.lifelines.fd()
    }

    /// Whether `address` is known to be on this machine, so that its slots can be sent to.
    #[inline]
    pub fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.own.0.contains(&address)
    }

    /// The slot on the local address `dst` that `packet` should go to.
    ///
    /// A packet for nobody goes to some node there, which counts or refuses it as a kernel would.
    #[inline]
    pub fn slot_for(&mut self, dst: IpAddr, packet: &[u8]) -> u8 {
        let wanted = self.router.slot_for(self.plan.port_of(dst, 0), packet);
        if wanted == Some(0) {
            return 0;
        }
        let own = self.own.0.contains(&dst).then_some(self.own.1);
        if !os::NAMES_SPAN_PROCESSES {
            return wanted.unwrap_or(0);
        }
        match wanted {
            Some(slot) if wanted == own || !self.is_vacant(dst, slot) => slot,
            _ => own.unwrap_or(0),
        }
    }

    /// Whether the packets that name this slot will go to it until the next departure. A vacant one
    /// may be taken at any moment, and one that could not be watched must be tried again.
    pub fn is_settled(&self, address: IpAddr, slot: u8) -> bool {
        slot == 0
            || !os::NAMES_SPAN_PROCESSES
            || self.port_of_other(address, slot).is_none_or(|port| self.lifelines.is_watching(port))
    }

    /// Whether a slot is known to have no holder. Running out of descriptors proves nothing.
    fn is_vacant(&mut self, address: IpAddr, slot: u8) -> bool {
        let watched = self.lifelines.watch(self.plan.port_of(address, slot));
        watched.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
    }

    /// Watches a node that is about to become a CM peer.
    ///
    /// If an earlier holder of its slot has ended, that is reported first, or the engine would take
    /// the new connection for one of the old holder's.
    pub fn meet(&mut self, address: IpAddr, slot: u8, sink: &mut dyn Sink) {
        if let Some(port) = self.port_of_other(address, slot) {
            self.look();
            self.report_gone(|gone| gone == port, sink);
            let _ = self.lifelines.watch(port);
        }
    }

    /// Why that node has not answered. What overflowed may have been its answer, here.
    pub fn why_silent(&mut self, now: Time, address: IpAddr, slot: u8) -> Silence {
        if self.overflows != self.last_overflow.0 {
            self.last_overflow = (self.overflows, now + SAME_ROUND);
        }
        match self.port_of_other(address, slot).map(|port| self.lifelines.tug(now, port)) {
            Some(Silence::Unexplained) | None if now < self.last_overflow.1 => Silence::Overflowed,
            silence => silence.unwrap_or(Silence::Unexplained),
        }
    }

    /// The port of a slot that is on this machine and is not ours.
    fn port_of_other(&self, address: IpAddr, slot: u8) -> Option<SocketAddr> {
        let own = slot == self.own.1 && self.own.0.contains(&address);
        (self.is_local(address) && !own).then(|| self.plan.port_of(address, slot))
    }

    /// Finds out who has ended.
    pub fn look(&mut self) {
        let known = self.gone.len();
        self.lifelines.serve(self.overflows, &mut self.gone);
        self.departures = self.departures.wrapping_add((self.gone.len() - known) as u32);
        self.door_freed |= self.gone.iter().any(|port| port.port() == self.plan.base_port);
    }

    pub fn any_gone(&self) -> bool {
        !self.gone.is_empty()
    }

    pub fn report_gone(&mut self, which: impl Fn(SocketAddr) -> bool, sink: &mut dyn Sink) {
        for port in self.gone.extract_if(.., |port| which(*port)) {
            let slot = (port.port() - self.plan.base_port) as u8;
            self.router.forget(self.plan.port_of(port.ip(), 0), slot);
            sink.peer_died(port.ip(), slot);
        }
    }
}

//! The sans-IO engine of one host: packets and time go in; packets, completions and deadlines come
//! out.

mod device;
mod io;
pub(crate) mod table;
pub(crate) mod timers;
mod witness;

pub(crate) use device::Device;
pub(crate) use io::*;
pub(crate) use witness::Witness;

use crate::DropReason;
use crate::time::Time;
use crate::wire::{Envelope, Packet};

/// A host's devices and its connection manager.
///
/// After any call but a query, the driver calls [`poll_transmit`](Self::poll_transmit) until it
/// adds nothing, takes the membership changes, and looks at [`next_deadline`](Self::next_deadline).
#[derive(Debug)]
pub(crate) struct Engine {
    pub devices: Vec<Device>,
}

impl Engine {
    pub fn new(config: EngineConfig) -> Self {
        let devices = (0..config.devices.len()).map(|index| Device::new(&config, index)).collect();
        Self { devices }
    }

    /// Puts `slot` in the top bits of the QP numbers made from now on.
    pub fn set_slot(&mut self, slot: u8) {
        self.devices.iter_mut().for_each(|device| device.set_slot(slot));
    }

    /// Bounds what is in flight to one destination by the bytes of its socket buffer, counted as
    /// the kernel does: with each datagram's overhead.
    pub fn set_budget(&mut self, bytes: u32) {
        self.devices.iter_mut().for_each(|device| device.set_budget(bytes));
    }

    /// Silences what a forked child inherited, which stays the parent's on the network.
    pub fn after_fork(&mut self) {
        self.devices.iter_mut().for_each(Device::after_fork);
    }

    /// Takes a packet whose ICRC the link has dealt with.
    pub fn handle_packet(&mut self, now: Time, from: &Envelope, bytes: &[u8]) {
        let Ok(packet) = Packet::parse(bytes) else {
            return self.count_drop(from, DropReason::Malformed);
        };
        let mut taken = false;
        for device in self.devices.iter_mut().filter(|device| device.listens_to(from.dst)) {
            taken = true;
            if device.admit(&packet, bytes.len()) {
                device.handle_packet(now, from, &packet, bytes.len());
            }
        }
        if !taken {
            let multicast = from.dst.is_multicast();
            let reason =
                if multicast { DropReason::NoListener } else { DropReason::ForeignAddress };
            self.count_drop(from, reason);
        }
    }

    /// Counts a dropped packet on the device that it came from or was for, or else on the first.
    pub fn count_drop(&mut self, packet: &Envelope, reason: DropReason) {
        let find = |address| self.devices.iter().position(|device| device.listens_to(address));
        let index = find(packet.dst).or_else(|| find(packet.src)).unwrap_or(0);
        self.devices[index].counters().count_drop(reason);
    }

    pub fn handle_timeout(&mut self, now: Time) {
        self.devices.iter_mut().for_each(|device| device.handle_timeout(now));
    }

    /// Adds what is ready to send, until `out` is full.
    pub fn poll_transmit(&mut self, now: Time, out: &mut Outbox) {
        self.devices.iter_mut().for_each(|device| device.poll_transmit(now, out));
    }

    /// The next multicast group for the link to join or leave.
    pub fn poll_membership(&mut self) -> Option<Membership> {
        self.devices.iter_mut().find_map(Device::poll_membership)
    }

    /// When [`handle_timeout`](Self::handle_timeout) is due. It may then find nothing to do.
    pub fn next_deadline(&self) -> Option<Time> {
        self.devices.iter().filter_map(Device::next_deadline).min()
    }
}

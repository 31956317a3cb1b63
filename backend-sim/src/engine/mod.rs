//! The sans-IO engine of one host: packets and time go in; packets, completions and deadlines come
//! out.

mod cq;
mod device;
mod errors;
mod events;
mod io;
mod memory;
mod outbox;
mod paths;
mod recv_queue;
mod ring;
mod shared;
pub(crate) mod table;
#[cfg(test)]
mod tests;
pub(crate) mod timers;
mod transport;
mod witness;

pub(crate) use device::{Device, pin};
pub(crate) use io::*;
pub(crate) use outbox::{Outbox, Payload, Queued};
pub(crate) use witness::Witness;

use std::net::IpAddr;

use crate::DropReason;
use crate::cm::{Adapter, Manager};
use crate::time::Time;
use crate::wire::mad::{GSI_QPN, Mad};
use crate::wire::{Envelope, Packet, Psn};

/// A host's devices and its connection manager.
///
/// After any call but a query, the driver calls [`poll_transmit`](Self::poll_transmit) until it
/// leaves room, takes the membership changes, and looks at [`next_deadline`](Self::next_deadline).
#[derive(Debug)]
pub(crate) struct Engine {
    pub devices: Vec<Device>,
    pub cm: Manager,
    /// The PSN of the next packet from QP 1.
    gsi_psn: Psn,
}

impl Engine {
    pub fn new(config: EngineConfig) -> Self {
        let devices: Vec<_> =
            (0..config.devices.len()).map(|index| Device::new(&config, index)).collect();
        let adapters = devices.iter().map(|device| {
            let DeviceConfig { name, addresses, active_mtu, .. } = device.config().clone();
            Adapter { name, addresses, guid: device.guid(), mtu: active_mtu }
        });
        let cm = Manager::new(
            adapters.collect(),
            config.cm,
            config.seed,
            config.real_time,
            config.witness,
        );
        Self { devices, cm, gsi_psn: Psn::default() }
    }

    /// Puts `slot` in the top bits of the QP numbers and communication ids made from now on.
    pub fn set_slot(&mut self, slot: u8) {
        self.devices.iter_mut().for_each(|device| device.set_slot(slot));
        self.cm.set_slot(slot);
    }

    /// Bounds what is in flight to one destination by the bytes of its socket buffer, counted as
    /// the kernel does: with each datagram's overhead.
    pub fn set_budget(&mut self, bytes: u32) {
        self.devices.iter_mut().for_each(|device| device.set_budget(bytes));
    }

    /// Silences what a forked child inherited, which stays the parent's on the network.
    pub fn after_fork(&mut self) {
        self.devices.iter_mut().for_each(Device::after_fork);
        self.cm.after_fork(crate::sys::random());
    }

    /// Ends the CM's connections with the process that had `slot` on `address`.
    pub fn peer_died(&mut self, now: Time, address: IpAddr, slot: u8) {
        self.cm.peer_died(now, address, slot);
    }

    /// Takes a packet whose ICRC the link has dealt with.
    pub fn handle_packet(&mut self, now: Time, from: &Envelope, bytes: &[u8]) {
        if Packet::with(bytes, |packet| self.dispatch(now, from, packet, bytes.len())).is_err() {
            self.count_drop(from, DropReason::Malformed);
        }
    }

    #[inline(always)]
    fn dispatch(&mut self, now: Time, from: &Envelope, packet: &Packet<'_>, len: usize) {
        let mut taken = false;
        for device in &mut self.devices {
            if !device.listens_to(&from.dst) {
                continue;
            }
            taken = true;
            if !device.admit(packet, len) {
                continue;
            }
            if packet.headers.bth.dest_qp != GSI_QPN {
                device.handle_packet(now, from, packet, len);
            } else if let Err(reason) = handle_mad(&mut self.cm, now, from, packet) {
                device.counters().count_drop(reason);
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
    #[cold]
    pub fn count_drop(&mut self, packet: &Envelope, reason: DropReason) {
        let find = |address| self.devices.iter().position(|device| device.listens_to(address));
        let index = find(&packet.dst).or_else(|| find(&packet.src)).unwrap_or(0);
        self.devices[index].counters().count_drop(reason);
    }

    pub fn handle_timeout(&mut self, now: Time, why_silent: WhySilent<'_>) {
        self.devices.iter_mut().for_each(|device| device.handle_timeout(now, why_silent));
        self.cm.handle_timeout(now);
    }

    /// Adds what is ready to send, until `out` is full.
    pub fn poll_transmit(&mut self, now: Time, out: &mut Outbox) {
        // An RTU must lead the data that follows it, and a DREQ must not overtake the last ACK.
        let has_mads = self.cm.has_transmit();
        if has_mads {
            self.transmit_mads(out, false);
        }
        for device in &mut self.devices {
            device.poll_transmit(now, out);
        }
        if has_mads {
            self.transmit_mads(out, true);
        }
    }

    #[cold]
    fn transmit_mads(&mut self, out: &mut Outbox, dreq_too: bool) {
        while !out.is_full()
            && let Some((to, mad)) = self.cm.poll_transmit(dreq_too)
        {
            let device = &mut self.devices[self.cm.adapter_of(to.src).unwrap_or_default()];
            if !device.is_up() {
                device.counters().count_drop(DropReason::PortDown);
                continue;
            }
            let headers = Mad::headers(self.gsi_psn);
            self.gsi_psn += 1;
            out.push(&to, &headers, Mad::LEN).copy_from_slice(&mad.to_bytes());
            device.counters().tx_packets += 1;
            device.counters().tx_bytes += headers.packet_len(Mad::LEN) as u64;
        }
    }

    /// The next multicast group for the link to join or leave.
    pub fn poll_membership(&mut self) -> Option<Membership> {
        self.devices.iter_mut().find_map(Device::poll_membership)
    }

    /// When [`handle_timeout`](Self::handle_timeout) is due. It may then find nothing to do.
    #[inline]
    pub fn next_deadline(&self) -> Option<Time> {
        self.devices.iter().map(Device::next_deadline).fold(self.cm.next_deadline(), Time::earliest)
    }
}

#[cold]
fn handle_mad(
    cm: &mut Manager,
    now: Time,
    from: &Envelope,
    packet: &Packet<'_>,
) -> Result<(), DropReason> {
    cm.handle_mad(now, from, &Mad::from_packet(packet).or(Err(DropReason::CmMalformed))?)
}

//! One emulated device: its objects, a file for each kind, and the packets and time that reach them.
//!
//! Each verb takes the `owner`, which is the context that calls it.

mod address;
mod context;
mod cq;
mod domain;
mod flow;
mod memory;
mod multicast;
mod qp;
mod query;
mod rss;
mod srq;
mod xrc;

use std::net::IpAddr;
use std::time::Duration;

use softverbs_api::raw::Element;
use softverbs_api::{AsyncEventKind, Error, QpState, Result};

pub(crate) use self::memory::pin;

use self::domain::Pd;
use self::flow::Flow;
use self::memory::DeviceMemory;
use self::multicast::Groups;
use self::xrc::{QpShare, Xrcd};
use super::WhySilent;
use super::paths::packet_cost;
use super::shared::{Actor, Shared};
use super::table::Table;
use super::transport::{FRAME_QKEY, Qp};
use super::{DeviceConfig, EngineConfig, Membership, Outbox};
use crate::time::Time;
use crate::wire::{Bth, Envelope, MULTICAST_QPN, Packet, Transport};
use crate::{Counters, DropReason};

/// The only port's number.
const PORT: u8 = 1;

#[derive(Debug)]
pub(crate) struct Device {
    qps: Table<Box<Qp>>,
    shared: Shared,
    pds: Table<Pd>,
    /// For each thread domain, the parent domains that have it.
    tds: Table<u32>,
    dms: Table<DeviceMemory>,
    xrcds: Table<Xrcd>,
    qp_shares: Table<QpShare>,
    flows: Table<Flow>,
    /// By the QP that spreads.
    spreads: std::collections::BTreeMap<u32, rss::Spread>,
    groups: Groups,
    guid: u64,
    /// The address of the next region whose address is ours to choose.
    next_iova: u64,
    port_up: bool,
    failed: bool,
}

/// Spreads a seed's bits, so that close seeds give unrelated numbers.
fn scramble(seed: u64) -> u64 {
    let mixed = (seed ^ seed >> 31).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

impl Device {
    pub fn new(host: &EngineConfig, index: usize) -> Self {
        let config = host.devices[index].clone();
        let (limits, salt) =
            (config.limits, (scramble(scramble(host.seed) ^ index as u64) >> 32) as u32);
        // A locally administered EUI-64 from the address, so that all processes on it agree.
        let address = u128::from_be_bytes(softverbs_api::Gid::from(config.addresses[0]).0);
        let guid = u64::from(query::VENDOR_ID) << 40
            | (address as u64 ^ (address >> 64) as u64) & 0xff_ffff_ffff;
        Self {
            qps: Table::new("QP", limits.max_qp, salt),
            shared: Shared::new(host, config, salt),
            pds: Table::new("PD", limits.max_pd, salt),
            tds: Table::new("thread domain", limits.max_pd, salt),
            dms: Table::new("device memory allocation", limits.max_dm_size, salt),
            xrcds: Table::new("XRC domain", limits.max_pd, salt),
            qp_shares: Table::new("opened QP", limits.max_qp, salt),
            flows: Table::new("flow rule", limits.max_flow, salt),
            spreads: Default::default(),
            groups: Groups::default(),
            guid,
            next_iova: 0x6000_0000_0000 | u64::from(salt) << 12,
            port_up: true,
            failed: false,
        }
    }

    pub fn config(&self) -> &DeviceConfig {
        &self.shared.config
    }

    pub fn guid(&self) -> u64 {
        self.guid
    }

    pub fn counters(&mut self) -> &mut Counters {
        &mut self.shared.counters
    }

    /// Each kind of object that it has any of, with their number.
    pub fn live_objects(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let dev = &self.shared;
        let counts = [
            dev.contexts.census(),
            self.pds.census(),
            self.tds.census(),
            self.xrcds.census(),
            self.dms.census(),
            dev.memory.regions.census(),
            dev.memory.windows.census(),
            dev.channels.census(),
            dev.cqs.census(),
            dev.srqs.census(),
            dev.ahs.census(),
            self.qps.census(),
            self.qp_shares.census(),
            self.flows.census(),
        ];
        counts.into_iter().filter(|(_, count)| *count > 0)
    }

    pub fn set_time(&mut self, now: Time) {
        self.shared.now = now;
    }

    pub fn set_slot(&mut self, slot: u8) {
        self.shared.numbering.slot = slot;
    }

    pub fn set_budget(&mut self, bytes: u32) {
        self.shared.paths.budget = bytes.clamp(packet_cost(4096), 64 << 20);
    }

    pub fn after_fork(&mut self) {
        self.shared.last_answers.clear();
        for index in self.qps.indexes() {
            self.qps[index].silence(&mut self.shared);
        }
    }

    /// Has each QP acknowledge all the messages that it has taken, because the process is ending.
    pub fn acknowledge_unasked(&mut self) {
        for index in self.qps.indexes() {
            self.qps[index].acknowledge_unasked(&mut self.shared);
        }
    }

    /// Whether the port carries packets.
    pub fn is_up(&self) -> bool {
        self.port_up && !self.failed
    }

    /// Takes the port down or up, with its event.
    pub fn set_port(&mut self, up: bool) {
        if std::mem::replace(&mut self.port_up, up) != up && !self.failed {
            let kind = if up { AsyncEventKind::PORT_ACTIVE } else { AsyncEventKind::PORT_ERR };
            let why = (!up).then_some("the port went down, and carries no packets until it is up");
            self.raise_everywhere(kind, Element::Port(PORT), why);
        }
    }

    /// Fails the device for good: its QPs flush, and nothing more can be made on it.
    pub fn fail(&mut self, now: Time) {
        self.set_time(now);
        if !std::mem::replace(&mut self.failed, true) {
            let why = "the device failed for good; its objects can only be destroyed";
            self.raise_everywhere(AsyncEventKind::DEVICE_FATAL, Element::Device, Some(why));
            for index in self.qps.indexes() {
                self.qps[index].fail(&mut self.shared, "the device failed");
            }
            self.settle();
        }
    }

    /// Fails it with its host. No timer fires from here on, so no completion can be held back.
    pub fn crash(&mut self, now: Time) {
        self.shared.completion_delay = Duration::ZERO;
        self.shared.release_late(Time(u64::MAX));
        self.settle();
        self.fail(now);
    }

    /// Refuses a call on a device that has failed.
    pub fn check_alive(&self) -> Result<()> {
        if self.failed {
            Err(Error::from_errno(libc::EIO, "the device has failed"))
        } else {
            Ok(())
        }
    }

    /// Holds each completion back this long, or until a CQ is armed.
    pub fn set_completion_delay(&mut self, delay: Duration) {
        self.shared.completion_delay = delay;
    }

    fn raise_everywhere(&mut self, kind: AsyncEventKind, element: Element, why: Option<&str>) {
        for owner in self.shared.contexts.indexes() {
            self.shared.raise(owner, kind, element, why.map(Into::into));
        }
    }

    /// Fails the QPs that have completed on a CQ which overran.
    #[inline(always)]
    fn settle(&mut self) {
        if !self.shared.doomed.is_empty() {
            self.fail_doomed();
        }
    }

    #[cold]
    fn fail_doomed(&mut self) {
        while let Some(index) = self.shared.doomed.pop() {
            if let Some(qp) = self
                .qps
                .get_mut(index)
                .filter(|qp| !matches!(qp.state, QpState::Reset | QpState::Error))
            {
                let why = "one of its CQs overran";
                qp.raise(&mut self.shared, AsyncEventKind::QP_FATAL, Some(why.into()));
                qp.fail(&mut self.shared, why);
            }
        }
    }

    #[inline]
    pub fn listens_to(&self, address: &IpAddr) -> bool {
        self.config().addresses.first() == Some(address) || self.also_listens_to(address)
    }

    #[inline(never)]
    fn also_listens_to(&self, address: &IpAddr) -> bool {
        self.config().addresses.contains(address) || self.groups.has(*address)
    }

    /// Counts an arrival and checks the port's state and the P_Key. False if it is dropped.
    #[inline]
    pub fn admit(&mut self, packet: &Packet<'_>, len: usize) -> bool {
        let (up, counters) = (self.is_up(), &mut self.shared.counters);
        counters.rx_packets += 1;
        counters.rx_bytes += len as u64;
        // The top bit is full membership, which our side has.
        let in_partition = packet.headers.bth.pkey | 0x8000 == Bth::DEFAULT_PKEY;
        if !up || !in_partition {
            counters.count_drop(if up { DropReason::BadPkey } else { DropReason::PortDown });
        }
        up && in_partition
    }

    /// Takes a packet of `len` bytes that has been admitted.
    #[inline]
    pub fn handle_packet(&mut self, now: Time, from: &Envelope, packet: &Packet<'_>, len: usize) {
        self.set_time(now);
        if let Err(reason) = self.dispatch(from, packet, len) {
            self.note_drop(from, &packet.headers.bth, reason);
        }
        self.settle();
    }

    #[cold]
    fn note_drop(&mut self, from: &Envelope, bth: &Bth, reason: DropReason) {
        self.shared.counters.count_drop(reason);
        let unanswered = matches!(
            reason,
            DropReason::NoSuchQp
                | DropReason::QpNotReady
                | DropReason::WrongTransport
                | DropReason::WrongPeer
        );
        if unanswered && !bth.opcode.operation().is_response() {
            self.shared.witness.note_drop((from.dst, bth.dest_qp, bth.psn), reason);
        }
    }

    #[inline]
    fn dispatch(
        &mut self,
        from: &Envelope,
        packet: &Packet<'_>,
        len: usize,
    ) -> Result<(), DropReason> {
        let bth = &packet.headers.bth;
        match (bth.opcode.transport(), from.dst.is_multicast()) {
            (Transport::Cnp, _) => Err(DropReason::Congestion),
            (Transport::Ud, true) if bth.dest_qp != MULTICAST_QPN => Err(DropReason::NoSuchQp),
            (Transport::Ud, true) if packet.headers.deth.qkey == FRAME_QKEY => {
                self.steer(packet.payload)
            }
            (Transport::Ud, true) => self.handle_multicast(from, packet, len),
            (_, true) => Err(DropReason::WrongTransport),
            (_, false) => {
                let qp = self.qps.get_mut(self.shared.numbering.index(bth.dest_qp));
                let qp = qp.filter(|qp| qp.id.num == bth.dest_qp).ok_or(DropReason::NoSuchQp)?;
                qp.handle_packet(&mut self.shared, from, packet, len)
            }
        }
    }

    pub fn handle_timeout(&mut self, now: Time, why_silent: WhySilent<'_>) {
        self.set_time(now);
        let dev = &mut self.shared;
        dev.release_late(now);
        while let Some(actor) = dev.timers.pop_due(now) {
            match actor {
                Actor::Qp(index) => self.qps[index].handle_timeout(dev, why_silent),
                Actor::Path(index) => {
                    let path = &mut dev.paths.table[index];
                    if dev.timers.fires(actor, &mut path.stall, now) && !path.waiters.is_empty() {
                        path.forgive();
                        dev.reopen_path(index);
                    }
                }
            }
        }
        self.settle();
    }

    /// Gives turns until nobody has anything to send, or `out` is full.
    #[inline]
    pub fn poll_transmit(&mut self, now: Time, out: &mut Outbox) {
        self.set_time(now);
        while !out.is_full() {
            let (packets, bytes) = out.size();
            if let Some((to, headers)) = self.shared.last_answers.pop_front() {
                out.push(&to, &headers, 0);
            } else {
                match self.shared.ready.pop_front() {
                    Some(Actor::Qp(index)) => {
                        if let Some(qp) = self.qps.get_mut(index) {
                            qp.transmit(&mut self.shared, out);
                        }
                    }
                    Some(Actor::Path(index)) => self.serve_waiters(index, out),
                    None => return,
                }
            }
            self.settle();
            let (sent, up, counters) = (out.size(), self.is_up(), &mut self.shared.counters);
            if up {
                counters.tx_packets += (sent.0 - packets) as u64;
                counters.tx_bytes += (sent.1 - bytes) as u64;
            } else {
                (packets..sent.0).for_each(|_| counters.count_drop(DropReason::PortDown));
                out.truncate(packets);
            }
        }
    }

    #[inline(never)]
    fn serve_waiters(&mut self, index: u32, out: &mut Outbox) {
        let dev = &mut self.shared;
        while let Some(path) = dev.paths.table.get_mut(index) {
            path.scheduled = false;
            if path.in_flight >= dev.paths.budget || path.waiters.is_empty() {
                return;
            }
            if out.is_full() {
                return dev.reopen_path(index);
            }
            if let Some(qp) = path.waiters.pop_front() {
                self.qps[qp].resume(dev, out);
            }
        }
    }

    /// A number that changes when a call leaves the driver something to send or a deadline to keep.
    #[inline]
    pub fn backlog(&self) -> (usize, bool) {
        let dev = &self.shared;
        (dev.ready.len() + dev.last_answers.len(), dev.late.is_empty())
    }

    pub fn poll_membership(&mut self) -> Option<Membership> {
        self.groups.changes.pop_front()
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Time> {
        Time::earliest(
            self.shared.timers.next_deadline(),
            self.shared.late.front().map(|late| late.0),
        )
    }
}

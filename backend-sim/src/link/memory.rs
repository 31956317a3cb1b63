//! The `memory` link: queues between the nodes of one process.
//!
//! A sender queues its packets under its own lock, which keeps them in order, and runs the receiver
//! after dropping that lock. There is no ICRC: a fault that damages a packet marks it.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use crossbeam::utils::CachePadded;
use softverbs_api::{Error, ErrorKind, Result};

use super::{Attachment, Intake, Link, Sink};
use crate::DropReason;
use crate::engine::{Membership, Outbox};
use crate::node::{Core, Errands};
use crate::sys::lock;
use crate::time::Time;
use crate::wire::Envelope;

/// The most packets that wait for one node. Each sender adds one batch before it delivers.
const MAX_QUEUED: usize = 1 << 16;
const BUDGET: u32 = 4 << 20;

/// The `n`th address, from 0, of a network that needs no sockets: 10.0.0.1 or fd00::1 and up.
pub(crate) fn nth_address(n: u32, ipv6: bool) -> IpAddr {
    let host = 1 + n % 0xff_fffe;
    match ipv6 {
        true => Ipv6Addr::from_bits(0xfd << 120 | u128::from(host)).into(),
        false => Ipv4Addr::from_bits(10 << 24 | host).into(),
    }
}

/// The packets on their way to one node.
struct Mailbox {
    /// A whole batch goes in and out by trading buffers, so it is not copied.
    packets: CachePadded<Mutex<Outbox>>,
    /// Whether there are any, so that an idle poll takes no lock. Whoever sets it runs the owner.
    filled: AtomicBool,
    open: AtomicBool,
    owner: Weak<Core>,
}

impl Mailbox {
    fn post(&self, envelope: &Envelope, packet: &[u8], sink: &mut dyn Sink, errands: &mut Errands) {
        let mut packets = lock(&self.packets);
        if packets.size().0 < MAX_QUEUED {
            packets.push_packet(envelope, packet);
        } else {
            sink.dropped(envelope, DropReason::Overflow);
        }
        self.filled.store(true, Relaxed);
        drop(packets);
        errands.add(&self.owner);
    }

    /// Takes a whole batch and leaves an empty one, unless there are packets here already.
    #[inline]
    fn trade(&self, batch: &mut Outbox, errands: &mut Errands) -> bool {
        let mut packets = lock(&self.packets);
        if !packets.is_empty() {
            return false;
        }
        std::mem::swap(&mut *packets, batch);
        self.filled.store(true, Relaxed);
        drop(packets);
        errands.add(&self.owner);
        true
    }
}

/// What the nodes of one network share: who has which address, and who listens to which group.
#[derive(Default)]
pub(crate) struct Switch(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    hosts: BTreeMap<IpAddr, Arc<Mailbox>>,
    groups: BTreeMap<IpAddr, Vec<Member>>,
}

/// A node in a multicast group, and the addresses that it joined by.
type Member = (Arc<Mailbox>, Vec<IpAddr>);

impl Switch {
    pub fn has_host(&self, address: IpAddr) -> bool {
        lock(&self.0).hosts.contains_key(&address)
    }
}

pub(crate) struct MemoryLink {
    switch: Arc<Switch>,
    addresses: Vec<IpAddr>,
    mailbox: Option<Arc<Mailbox>>,
    /// The last destination, which spares most packets the switch's lock.
    route: Option<(IpAddr, Arc<Mailbox>)>,
    /// Empty, but while a batch is being received.
    arrivals: Outbox,
}

impl MemoryLink {
    pub fn new(switch: Arc<Switch>, addresses: Vec<IpAddr>) -> Self {
        Self { switch, addresses, mailbox: None, route: None, arrivals: Outbox::default() }
    }

    fn route_to(&mut self, dst: IpAddr) -> Option<&Mailbox> {
        if !self
            .route
            .as_ref()
            .is_some_and(|(to, mailbox)| *to == dst && mailbox.open.load(Relaxed))
        {
            self.route = lock(&self.switch.0).hosts.get(&dst).map(|mailbox| (dst, mailbox.clone()));
        }
        self.route.as_ref().map(|(_, mailbox)| &**mailbox)
    }
}

impl Link for MemoryLink {
    fn attach(&mut self, core: &Arc<Core>) -> Result<Attachment> {
        let hosts = &mut lock(&self.switch.0).hosts;
        if let Some(taken) = self.addresses.iter().find(|address| hosts.contains_key(address)) {
            let why = format!("another host has {taken}; only the udp link shares an address");
            return Err(Error::new(ErrorKind::AddrInUse, why));
        }
        let (packets, filled) = Default::default();
        let mailbox =
            Arc::new(Mailbox { packets, filled, open: true.into(), owner: Arc::downgrade(core) });
        hosts.extend(self.addresses.iter().map(|&address| (address, mailbox.clone())));
        self.mailbox = Some(mailbox);
        Ok(Attachment { slot: 0, budget: BUDGET, seals: false })
    }

    fn detach(&mut self) {
        let Some(mailbox) = self.mailbox.take() else { return };
        mailbox.open.store(false, Relaxed);
        let mut tables = lock(&self.switch.0);
        for address in &self.addresses {
            tables.hosts.remove(address);
        }
        tables.groups.retain(|_, members| {
            members.retain(|(member, _)| !Arc::ptr_eq(member, &mailbox));
            !members.is_empty()
        });
    }

    fn send(&mut self, _: Time, batch: &mut Outbox, sink: &mut dyn Sink, errands: &mut Errands) {
        let whole = batch.sole_destination().and_then(|dst| self.route_to(dst));
        if whole.is_some_and(|mailbox| mailbox.trade(batch, errands)) {
            return;
        }
        for (envelope, packet) in batch.iter() {
            if envelope.dst.is_multicast() {
                let tables = lock(&self.switch.0);
                for (member, _) in tables.groups.get(&envelope.dst).into_iter().flatten() {
                    member.post(envelope, packet, sink, errands);
                }
            } else if let Some(mailbox) = self.route_to(envelope.dst) {
                mailbox.post(envelope, packet, sink, errands);
            } else {
                sink.dropped(envelope, DropReason::NoRoute);
            }
        }
    }

    fn receive(&mut self, _: Time, sink: &mut dyn Sink) -> Intake {
        let Some(mailbox) = self.mailbox.as_ref().filter(|it| it.filled.load(Relaxed)) else {
            return Intake::Nothing;
        };
        let mut packets = lock(&mailbox.packets);
        std::mem::swap(&mut *packets, &mut self.arrivals);
        mailbox.filled.store(false, Relaxed);
        drop(packets);
        for (envelope, packet) in self.arrivals.iter() {
            match super::is_marked_damaged(packet) {
                true => sink.dropped(envelope, DropReason::BadIcrc),
                false => sink.packet(envelope, packet),
            }
        }
        self.arrivals.clear();
        Intake::Drained
    }

    fn set_membership(&mut self, Membership { local, group, joined }: Membership) -> Result<()> {
        let Some(mailbox) = &self.mailbox else { return Ok(()) };
        let groups = &mut lock(&self.switch.0).groups;
        let members = groups.entry(group).or_default();
        let mine = members.iter().position(|(member, _)| Arc::ptr_eq(member, mailbox));
        let mut addresses = mine.map(|at| members.remove(at).1).unwrap_or_default();
        addresses.retain(|&address| address != local);
        addresses.extend(joined.then_some(local));
        if !addresses.is_empty() {
            members.push((mailbox.clone(), addresses));
        } else if members.is_empty() {
            groups.remove(&group);
        }
        Ok(())
    }

    fn reaches(&self, _: IpAddr, dst: IpAddr) -> bool {
        dst.is_multicast() || self.switch.has_host(dst)
    }
}

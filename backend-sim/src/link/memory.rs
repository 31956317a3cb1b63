//! The `memory` link: queues between the nodes of one process.
//!
//! A sender queues its packets under its own lock, which keeps them in order, and runs the receiver
//! after dropping that lock. There is no ICRC: a fault that damages a packet marks it.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use bytes::{Bytes, BytesMut};
use crossbeam::queue::SegQueue;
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
/// The most packets that one `receive` takes.
const RECEIVE_BATCH: usize = 1024;
const BUDGET: u32 = 4 << 20;
/// The least that is allocated at once for packets on their way.
const ARENA: usize = 16 << 10;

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
    packets: SegQueue<(Envelope, Bytes)>,
    /// How many are queued, give or take those being moved.
    queued: AtomicUsize,
    open: AtomicBool,
    owner: Weak<Core>,
}

impl Mailbox {
    fn post(&self, envelope: &Envelope, packet: Bytes, sink: &mut dyn Sink, errands: &mut Errands) {
        if self.queued.fetch_add(1, Relaxed) < MAX_QUEUED {
            self.packets.push((*envelope, packet));
        } else {
            self.queued.fetch_sub(1, Relaxed);
            sink.dropped(envelope, DropReason::Overflow);
        }
        errands.add(&self.owner);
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
    /// Packets are cut from it, and its memory is used again once they have all been received.
    arena: BytesMut,
}

impl MemoryLink {
    pub fn new(switch: Arc<Switch>, addresses: Vec<IpAddr>) -> Self {
        Self { switch, addresses, mailbox: None, route: None, arena: BytesMut::new() }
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
        let (packets, queued) = Default::default();
        let mailbox =
            Arc::new(Mailbox { packets, queued, open: true.into(), owner: Arc::downgrade(core) });
        hosts.extend(self.addresses.iter().map(|&address| (address, mailbox.clone())));
        self.mailbox = Some(mailbox);
        Ok(Attachment { slot: 0, budget: BUDGET })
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
        let (packets, bytes) = batch.parts();
        if self.arena.capacity() < bytes.len() {
            self.arena.reserve(bytes.len().max(ARENA));
        }
        self.arena.extend_from_slice(bytes);
        for (envelope, len) in packets {
            let packet = self.arena.split_to(*len).freeze();
            if envelope.dst.is_multicast() {
                let tables = lock(&self.switch.0);
                for (member, _) in tables.groups.get(&envelope.dst).into_iter().flatten() {
                    member.post(envelope, packet.clone(), sink, errands);
                }
            } else if let Some(mailbox) = self.route_to(envelope.dst) {
                mailbox.post(envelope, packet, sink, errands);
            } else {
                sink.dropped(envelope, DropReason::NoRoute);
            }
        }
    }

    fn receive(&mut self, _: Time, sink: &mut dyn Sink) -> Intake {
        let Some(mailbox) = &self.mailbox else { return Intake::Nothing };
        let arrivals = std::iter::from_fn(|| mailbox.packets.pop()).take(RECEIVE_BATCH);
        let count = arrivals
            .map(|(envelope, packet)| match super::is_marked_damaged(&packet) {
                true => sink.dropped(&envelope, DropReason::BadIcrc),
                false => sink.packet(&envelope, &packet),
            })
            .count();
        if count == 0 {
            return Intake::Nothing;
        }
        mailbox.queued.fetch_sub(count, Relaxed);
        if count == RECEIVE_BATCH { Intake::More } else { Intake::Drained }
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

//! The `virtual` link: the `memory` link behind a cable that takes simulated time to cross.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use softverbs_api::{Gid, Result};

use super::memory::MemoryLink;
use super::{Attachment, Intake, Link, Sink};
use crate::DropReason;
use crate::engine::{Membership, Outbox, Queued};
use crate::node::{Core, Errands, World};
use crate::time::Time;

/// A host's packets take this many nanoseconds; the seed picks which.
const LATENCY: std::ops::Range<u64> = 500..1500;
/// The most batches on their way from one host: 1 GiB, or a million packets.
const MAX_BATCHES: usize = 4096;
/// The most empty batches kept for their memory.
const MAX_SPARE: usize = 4;

pub(crate) struct Cable {
    far_end: MemoryLink,
    world: Arc<World>,
    latency: Duration,
    /// Each with the time of its arrival.
    on_the_way: VecDeque<(Time, Outbox)>,
    spare: Vec<Outbox>,
}

impl Cable {
    pub fn new(far_end: MemoryLink, world: Arc<World>) -> Self {
        let latency = LATENCY.start + world.random() % (LATENCY.end - LATENCY.start);
        let (latency, on_the_way, spare) =
            (Duration::from_nanos(latency), VecDeque::new(), Vec::new());
        Self { far_end, world, latency, on_the_way, spare }
    }

    fn deliver(&mut self, until: Time, sink: &mut dyn Sink, errands: &mut Errands) {
        // One batch at a time, since the receiver's queue is shorter than the cable.
        let Some((at, mut batch)) = self.on_the_way.pop_front_if(|(at, _)| *at <= until) else {
            return;
        };
        self.world.stir();
        let (packets, bytes) = batch.parts();
        self.world.trace(at.0);
        self.world.trace(crc32fast::hash(bytes).into());
        for Queued { envelope, len, .. } in packets {
            let low = |ip| u128::from_be_bytes(Gid::from(ip).0) as u64;
            self.world.trace(low(envelope.src) << 40 ^ low(envelope.dst) << 16 ^ u64::from(*len));
        }
        self.far_end.send(at, &mut batch, sink, errands);
        if self.spare.len() < MAX_SPARE {
            batch.clear();
            self.spare.push(batch);
        }
    }
}

impl Link for Cable {
    fn attach(&mut self, core: &Arc<Core>) -> Result<Attachment> {
        self.far_end.attach(core)
    }

    fn detach(&mut self) {
        self.on_the_way.clear();
        self.far_end.detach();
    }

    fn send(&mut self, now: Time, batch: &mut Outbox, sink: &mut dyn Sink, _: &mut Errands) {
        self.world.stir();
        let (arrival, batches) = (now + self.latency, self.on_the_way.len());
        match self.on_the_way.back_mut() {
            Some((at, last)) if *at == arrival && !last.is_full() => {
                batch.iter().for_each(|(envelope, packet)| last.push_packet(envelope, packet));
            }
            _ if batches == MAX_BATCHES => {
                batch.iter().for_each(|(envelope, _)| sink.dropped(envelope, DropReason::Overflow));
            }
            _ => {
                let batch = std::mem::replace(batch, self.spare.pop().unwrap_or_default());
                self.on_the_way.push_back((arrival, batch));
            }
        }
    }

    #[inline]
    fn receive(&mut self, now: Time, sink: &mut dyn Sink) -> Intake {
        self.far_end.receive(now, sink)
    }

    fn serve(&mut self, now: Time, _: bool, sink: &mut dyn Sink, errands: &mut Errands) {
        self.deliver(now, sink, errands);
    }

    fn flush(&mut self, _: Time, sink: &mut dyn Sink, errands: &mut Errands) {
        while !self.on_the_way.is_empty() {
            self.deliver(Time(u64::MAX), sink, errands);
        }
    }

    #[inline]
    fn next_deadline(&self) -> Option<Time> {
        self.on_the_way.front().map(|(at, _)| *at)
    }

    fn set_membership(&mut self, change: Membership) -> Result<()> {
        self.far_end.set_membership(change)
    }

    fn reaches(&self, src: IpAddr, dst: IpAddr) -> bool {
        self.far_end.reaches(src, dst)
    }
}

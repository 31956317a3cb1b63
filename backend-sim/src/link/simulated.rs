//! The `virtual` link: the `memory` link with a latency in simulated time.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use softverbs_api::{Gid, Result};

use super::memory::{MemoryLink, ReceiveQueue};
use super::{Attachment, Intake, Link, Runnable, Sink};
use crate::engine::{Membership, PacketBatch};
use crate::local::{OwnOverflows, ProbeChannel, Prober};
use crate::observe::DropReason;
use crate::policy::Silence;
use crate::time::Time;
use crate::wire::Bth;

/// The seed picks each host's latency from this range of nanoseconds.
const LATENCY: std::ops::Range<u64> = 500..1500;
/// The most batches on their way from one host. That is 1 GiB, or a million packets.
const MAX_BATCHES: usize = 4096;
/// The most empty batches that are kept for their memory.
const MAX_SPARE: usize = 4;

/// What has happened in a simulation. Its links and its scheduler both write here, one at a time.
#[derive(Debug, Default)]
pub(crate) struct Activity {
    trace: AtomicU64,
    headers_only: AtomicBool,
    /// The number of empty polls since anything happened.
    pub empty_polls: AtomicU32,
}

impl Activity {
    pub fn trace_hash(&self) -> u64 {
        self.trace.load(Relaxed)
    }

    /// Mixes a word into the trace hash.
    pub fn trace(&self, word: u64) {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = (self.trace_hash() ^ word).wrapping_add(ODD).wrapping_mul(ODD);
        self.trace.store(mixed ^ mixed >> 29, Relaxed);
    }

    /// Hashes only the BTH of each later packet. The rest may hold addresses of the program's
    /// memory, which differ from run to run.
    pub fn hash_headers_only(&self) {
        self.headers_only.store(true, Relaxed);
    }

    fn trace_batch(&self, at: Time, batch: &mut PacketBatch) {
        self.trace(at.0);
        if self.headers_only.load(Relaxed) {
            batch
                .iter()
                .for_each(|(_, packet)| self.trace(crc32fast::hash(&packet[..Bth::LEN]).into()));
        } else {
            self.trace(crc32fast::hash(batch.parts().1).into());
        }
        for (envelope, len) in batch.parts().0 {
            let low = |ip| u128::from_be_bytes(Gid::from(ip).0) as u64;
            self.trace(low(envelope.src) << 40 ^ low(envelope.dst) << 16 ^ *len as u64);
        }
    }

    /// Notes that something has happened, so that polls move time in small steps again.
    pub fn reset_empty_polls(&self) {
        self.empty_polls.store(0, Relaxed);
    }
}

pub(crate) struct VirtualLink {
    inner: MemoryLink,
    activity: Arc<Activity>,
    latency: Duration,
    /// The batches on their way, each with the time of its arrival.
    in_transit: VecDeque<(Time, PacketBatch)>,
    spare: Vec<PacketBatch>,
    probed: BTreeMap<IpAddr, (Prober, ProbeReply)>,
    own_overflows: OwnOverflows,
}

impl VirtualLink {
    pub fn new(inner: MemoryLink, activity: Arc<Activity>, seed: u64) -> Self {
        let latency = Duration::from_nanos(LATENCY.start + seed % (LATENCY.end - LATENCY.start));
        let (in_transit, spare, probed, own_overflows) = Default::default();
        Self { inner, activity, latency, in_transit, spare, probed, own_overflows }
    }

    /// Delivers the next batch if it is due by `until`. Only one goes at a time, because the
    /// receiver's queue holds less than may be in transit.
    fn deliver(&mut self, until: Time, sink: &mut dyn Sink) {
        let Some((at, mut batch)) = self.in_transit.pop_front_if(|(at, _)| *at <= until) else {
            return;
        };
        self.activity.reset_empty_polls();
        self.activity.trace_batch(at, &mut batch);
        self.inner.send(at, &mut batch, sink);
        if self.spare.len() < MAX_SPARE {
            batch.clear();
            self.spare.push(batch);
        }
    }
}

/// A peer's reply to the last probe, and its count of overflows at that time.
#[derive(Default)]
struct ProbeReply {
    overflowed: bool,
    overflows: u32,
}

struct ProbedPeer<'a>(&'a ReceiveQueue, &'a mut ProbeReply);

impl ProbeChannel for ProbedPeer<'_> {
    fn is_unread(&self, sent: Time) -> bool {
        let stalled_since = self.0.owner.upgrade().and_then(|node| node.stalled_since());
        stalled_since.is_some_and(|since| since <= sent)
    }

    fn probe(&mut self) -> bool {
        let overflows = self.0.overflows.load(Relaxed);
        let reply = ProbeReply { overflowed: overflows != self.1.overflows, overflows };
        std::mem::replace(self.1, reply).overflowed
    }
}

impl Link for VirtualLink {
    fn attach(&mut self, node: Weak<dyn Runnable>) -> Result<Attachment> {
        self.inner.attach(node)
    }

    fn detach(&mut self) {
        self.in_transit.clear();
        self.inner.detach();
    }

    fn send(&mut self, now: Time, batch: &mut PacketBatch, sink: &mut dyn Sink) {
        self.activity.reset_empty_polls();
        let (arrival, batches) = (now + self.latency, self.in_transit.len());
        match self.in_transit.back_mut() {
            Some((at, last)) if *at == arrival && !last.is_full() => {
                batch.iter().for_each(|(envelope, packet)| last.push_packet(envelope, packet));
            }
            _ if batches == MAX_BATCHES => {
                batch.iter().for_each(|(envelope, _)| sink.dropped(envelope, DropReason::Overflow));
            }
            _ => {
                let batch = std::mem::replace(batch, self.spare.pop().unwrap_or_default());
                self.in_transit.push_back((arrival, batch));
            }
        }
    }

    fn receive(&mut self, now: Time, sink: &mut dyn Sink) -> Intake {
        self.inner.receive(now, sink)
    }

    fn serve(&mut self, now: Time, _: bool, sink: &mut dyn Sink) {
        self.deliver(now, sink);
    }

    fn flush(&mut self, _: Time, sink: &mut dyn Sink) {
        while !self.in_transit.is_empty() {
            self.deliver(Time::MAX, sink);
        }
    }

    fn next_deadline(&self) -> Option<Time> {
        self.in_transit.front().map(|(at, _)| *at)
    }

    fn set_membership(&mut self, change: Membership) -> Result<()> {
        self.inner.set_membership(change)
    }

    fn reaches(&self, src: IpAddr, dst: IpAddr) -> bool {
        self.inner.reaches(src, dst)
    }

    fn why_silent(&mut self, now: Time, peer: IpAddr, _: u32) -> Silence {
        let of_peer = self.inner.route_to(peer).map(|queue| {
            let (prober, reply) = self.probed.entry(peer).or_default();
            prober.why_silent(now, &mut ProbedPeer(queue, reply))
        });
        self.own_overflows.explain(now, self.inner.overflows(), of_peer.unwrap_or_default())
    }
}

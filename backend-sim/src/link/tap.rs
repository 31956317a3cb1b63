//! The link around every other, where faults strike and packets are recorded.
//!
//! Faults strike a packet as it leaves its host. While there are none, and nothing is recorded,
//! batches pass through untouched.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use rand_core::SeedableRng;
use rand_pcg::Pcg32;
use softverbs_api::{Error, ErrorKind, Result};

use super::{Attachment, Claim, Intake, Link, Sink};
use crate::DropReason;
use crate::engine::{Membership, Outbox, Silence, Witness};
use crate::fault::{Injector, Verdict};
use crate::node::{Core, Errands};
use crate::observe::{Capture, Fate};
use crate::sys::lock;
use crate::time::Time;
use crate::wire::{Envelope, Headers, Packet};

/// The most packets of one host that faults hold back. More are dropped, as by a full switch.
const MAX_HELD: usize = 1 << 16;
/// What Ethernet, IPv4 and UDP add to a packet on the line, with preamble and gap.
const LINE_OVERHEAD: usize = 66;

/// What the taps of one network share.
#[derive(Default)]
pub(crate) struct Controls {
    pub injector: Injector,
    pub capture: Capture,
    pub witness: Arc<Witness>,
    /// The UDP ports of this network's hosts here, whose packets are recorded as they leave.
    senders: Mutex<Vec<SocketAddr>>,
}

impl Controls {
    #[inline]
    fn is_watching(&self) -> bool {
        self.capture.is_on() || self.witness.journal.is_on()
    }
}

/// The way to one destination, while faults slow it.
#[derive(Clone, Copy, Default)]
struct Line {
    /// When it has sent all that it has been given.
    free: Time,
    /// When the last packet that keeps its place in the order is released.
    last: Time,
}

pub(crate) struct Tap {
    inner: Box<dyn Link>,
    controls: Arc<Controls>,
    /// On `udp`: the host's addresses, each with the port of slot 0.
    bases: Vec<SocketAddr>,
    /// Those with its own slot's port, while it is attached.
    ports: Vec<SocketAddr>,
    /// A crashed host goes on calling.
    attached: bool,
    rng: Pcg32,
    /// By the time of their release, and a serial number.
    held: BTreeMap<(Time, u64), (Envelope, Bytes)>,
    serial: u64,
    lines: BTreeMap<IpAddr, Line>,
    passed: Outbox,
}

impl Tap {
    pub fn new(
        inner: Box<dyn Link>,
        controls: Arc<Controls>,
        bases: Vec<SocketAddr>,
        seed: u64,
    ) -> Self {
        let (ports, attached, held, serial, lines, passed) = Default::default();
        let rng = Pcg32::seed_from_u64(seed);
        Self { inner, controls, bases, ports, attached, rng, held, serial, lines, passed }
    }

    /// Sends a batch that faults are done with.
    fn pass(&mut self, now: Time, batch: &mut Outbox, sink: &mut dyn Sink, errands: &mut Errands) {
        if self.controls.capture.is_on() {
            batch
                .iter()
                .for_each(|(envelope, packet)| self.controls.capture.record(now, envelope, packet));
        }
        self.inner.send(now, batch, sink, errands);
    }

    fn disturb(&mut self, now: Time, envelope: &Envelope, packet: &[u8], sink: &mut dyn Sink) {
        let verdict = self.controls.injector.judge(envelope, packet, &mut self.rng);
        let Verdict { lost, duplicated, damaged, delay, detour, bandwidth } = verdict;
        if (lost || damaged)
            && let Ok(Packet { headers: Headers { bth, .. }, .. }) = Packet::parse(packet)
        {
            self.controls
                .witness
                .note_drop((envelope.dst, bth.dest_qp, bth.psn), DropReason::Injected);
        }
        if lost || self.held.len() >= MAX_HELD {
            self.controls.witness.journal.packets([(envelope, packet)], Fate::Lost);
            return sink
                .dropped(envelope, if lost { DropReason::Injected } else { DropReason::Overflow });
        }
        let line = self.lines.entry(envelope.dst).or_default();
        let nano_bits = (packet.len() + LINE_OVERHEAD) as u64 * 8_000_000_000;
        line.free = line.free.max(now)
            + Duration::from_nanos(nano_bits.checked_div(bandwidth).unwrap_or(0));
        line.last = line.last.max(line.free + delay);
        let release = line.last + detour;
        let fate = match verdict {
            _ if damaged => Fate::Damaged,
            _ if duplicated => Fate::Duplicated,
            _ if release > now => Fate::Delayed(release - now),
            _ => Fate::Sent,
        };
        self.controls.witness.journal.packets([(envelope, packet)], fate);
        if release <= now && !damaged && !duplicated && self.held.is_empty() {
            return self.passed.push_packet(envelope, packet);
        }
        let mut packet = packet.to_vec();
        if damaged {
            super::mark_damaged(&mut packet);
        }
        for packet in std::iter::repeat_n(Bytes::from(packet), 1 + usize::from(duplicated)) {
            self.serial += 1;
            self.held.insert((release, self.serial), (*envelope, packet));
        }
    }

    /// Sends what faults have let through, and what is held no later than `until`.
    fn release(&mut self, now: Time, until: Time, sink: &mut dyn Sink, errands: &mut Errands) {
        let mut passed = std::mem::take(&mut self.passed);
        while !passed.is_empty()
            || self.held.first_key_value().is_some_and(|(key, _)| key.0 <= until)
        {
            while let Some(first) =
                self.held.first_entry().filter(|it| it.key().0 <= until && !passed.is_full())
            {
                let (envelope, packet) = first.remove();
                passed.push_packet(&envelope, &packet);
            }
            self.pass(now, &mut passed, sink, errands);
            passed.clear();
        }
        self.passed = passed;
        if self.held.is_empty() {
            self.lines.clear();
        }
    }

    fn leave(&mut self) {
        self.attached = false;
        self.held.clear();
        if !self.ports.is_empty() {
            lock(&self.controls.senders).retain(|port| !self.ports.contains(port));
            self.ports.clear();
        }
    }
}

/// Records what comes from outside this process's part of the network.
struct Watch<'a>(&'a mut dyn Sink, &'a Controls, Time);

impl Sink for Watch<'_> {
    fn packet(&mut self, envelope: &Envelope, bytes: &[u8]) {
        if !lock(&self.1.senders).contains(&(envelope.src, envelope.src_port).into()) {
            self.1.witness.journal.packets([(envelope, bytes)], Fate::Sent);
            self.1.capture.record_received(self.2, envelope, bytes);
        }
        self.0.packet(envelope, bytes);
    }

    fn dropped(&mut self, envelope: &Envelope, reason: DropReason) {
        self.0.dropped(envelope, reason);
    }

    fn peer_died(&mut self, address: IpAddr, slot: u8) {
        self.0.peer_died(address, slot);
    }
}

impl Link for Tap {
    fn attach(&mut self, core: &Arc<Core>) -> Result<Attachment> {
        let attachment = self.inner.attach(core)?;
        let own = |base: &SocketAddr| {
            SocketAddr::new(base.ip(), base.port() + u16::from(attachment.slot))
        };
        self.ports = self.bases.iter().map(own).collect();
        lock(&self.controls.senders).extend(&self.ports);
        self.attached = true;
        Ok(attachment)
    }

    fn detach(&mut self) {
        self.leave();
        self.inner.detach();
    }

    fn after_fork(&mut self) -> bool {
        let detached = self.inner.after_fork();
        if detached {
            self.leave();
        }
        detached
    }

    #[inline]
    fn send(&mut self, now: Time, batch: &mut Outbox, sink: &mut dyn Sink, errands: &mut Errands) {
        if !self.attached {
            batch.iter().for_each(|(envelope, _)| sink.dropped(envelope, DropReason::PortDown));
        } else if self.controls.injector.is_armed() || !self.held.is_empty() {
            batch.iter().for_each(|(envelope, packet)| self.disturb(now, envelope, packet, sink));
            self.release(now, now, sink, errands);
        } else {
            self.controls.witness.journal.packets(batch.iter(), Fate::Sent);
            self.pass(now, batch, sink, errands);
        }
    }

    #[inline]
    fn receive(&mut self, now: Time, sink: &mut dyn Sink) -> Intake {
        if !self.ports.is_empty() && self.controls.is_watching() {
            return self.inner.receive(now, &mut Watch(sink, &self.controls, now));
        }
        self.inner.receive(now, sink)
    }

    fn serve(&mut self, now: Time, signalled: bool, sink: &mut dyn Sink, errands: &mut Errands) {
        if !self.held.is_empty() {
            self.release(now, now, sink, errands);
        }
        if !self.ports.is_empty() && self.controls.is_watching() {
            return self.inner.serve(
                now,
                signalled,
                &mut Watch(sink, &self.controls, now),
                errands,
            );
        }
        self.inner.serve(now, signalled, sink, errands);
    }

    fn flush(&mut self, now: Time, sink: &mut dyn Sink, errands: &mut Errands) {
        if self.attached {
            self.release(now, Time(u64::MAX), sink, errands);
            self.inner.flush(now, sink, errands);
        }
    }

    #[inline]
    fn next_deadline(&self) -> Option<Time> {
        let release = self.held.first_key_value().map(|(key, _)| key.0);
        Time::earliest(release, self.attached.then(|| self.inner.next_deadline()).flatten())
    }

    fn data_fds(&self, each: &mut dyn FnMut(RawFd)) {
        self.inner.data_fds(each);
    }

    fn control_fd(&self) -> Option<RawFd> {
        self.inner.control_fd()
    }

    fn set_membership(&mut self, change: Membership) -> Result<()> {
        if self.attached { self.inner.set_membership(change) } else { Ok(()) }
    }

    fn reaches(&self, src: IpAddr, dst: IpAddr) -> bool {
        self.attached && self.inner.reaches(src, dst)
    }

    fn why_silent(&mut self, now: Time, peer: IpAddr, qpn: u32) -> Silence {
        if self.attached { self.inner.why_silent(now, peer, qpn) } else { Silence::Unexplained }
    }

    fn claim_port(&mut self, address: IpAddr, space: u16, port: u16) -> Result<Claim> {
        if !self.attached {
            return Err(Error::new(ErrorKind::NotFound, "the host has crashed"));
        }
        self.inner.claim_port(address, space, port)
    }
}

//! The latest packets, state changes and faults of a network.

use std::collections::VecDeque;
use std::fmt;
use std::net::IpAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use softverbs_api::QpState;

use super::CmState;
use crate::fault::Fault;
use crate::sync::lock;
use crate::time::Time;
use crate::wire::Envelope;

/// The journal keeps this many of the latest entries.
const MAX_ENTRIES: usize = 64;
/// The bytes kept of a packet. They hold its headers, and the ids and reason of a CM message.
const HEAD: usize = 64;

/// What faults did to a packet.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fate {
    Sent,
    Lost,
    Damaged,
    Duplicated,
    Delayed(Duration),
}

/// A change of state, of the QP or the CM connection with this number.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Change {
    Qp(u32, QpState, QpState),
    Cm(u32, CmState, CmState),
}

pub(super) enum Entry {
    Packet { src: IpAddr, dst: IpAddr, len: usize, head: [u8; HEAD], fate: Fate },
    Change(IpAddr, Change),
    Fault(Box<Fault>),
}

#[derive(Default)]
pub(crate) struct Journal {
    on: AtomicBool,
    entries: Mutex<VecDeque<(Time, Entry)>>,
}

impl Journal {
    /// Starts recording. Until then, every entry is ignored.
    pub fn start(&self) {
        self.on.store(true, Relaxed);
    }

    pub fn is_on(&self) -> bool {
        self.on.load(Relaxed)
    }

    pub fn packets<'a>(
        &self,
        now: Time,
        packets: impl IntoIterator<Item = (&'a Envelope, &'a [u8])>,
        fate: Fate,
    ) {
        let entries = packets.into_iter().map(|(&Envelope { src, dst, .. }, packet)| {
            let (len, mut head) = (packet.len(), [0; HEAD]);
            head[..len.min(HEAD)].copy_from_slice(&packet[..len.min(HEAD)]);
            Entry::Packet { src, dst, len, head, fate }
        });
        self.extend(now, entries);
    }

    pub fn change(&self, now: Time, host: IpAddr, change: Change) {
        if !matches!(change, Change::Qp(_, from, to) if from == to) {
            self.extend(now, [Entry::Change(host, change)]);
        }
    }

    pub fn fault(&self, now: Time, fault: &Fault) {
        self.extend(now, std::iter::once_with(|| Entry::Fault(Box::new(fault.clone()))));
    }

    fn extend(&self, now: Time, new: impl IntoIterator<Item = Entry>) {
        // The teardown of a failed test would push out the entries that explain the failure.
        if !self.is_on() || std::thread::panicking() {
            return;
        }
        let mut entries = lock(&self.entries);
        // Hosts read the clock before they take this lock, so their times may be out of order.
        let now = entries.back().map_or(now, |last| last.0.max(now));
        for entry in new {
            if entries.len() == MAX_ENTRIES {
                entries.pop_front();
            }
            entries.push_back((now, entry));
        }
    }

    pub fn ladder(&self) -> String {
        super::ladder::draw(lock(&self.entries).make_contiguous())
    }
}

impl fmt::Debug for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Journal").finish_non_exhaustive()
    }
}

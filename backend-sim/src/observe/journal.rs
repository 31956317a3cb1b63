//! The latest packets, state changes and faults of a network.

use std::collections::VecDeque;
use std::fmt;
use std::net::IpAddr;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use softverbs_api::QpState;

use crate::sys::lock;
use crate::time::Time;
use crate::wire::Envelope;
use crate::{CmState, Fault};

/// Older entries are forgotten.
const MAX_ENTRIES: usize = 64;
/// Enough of a packet for its headers, and for the ids and the reason of a CM message.
const HEAD: usize = 64;

/// What faults made of a packet.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fate {
    Sent,
    Lost,
    Damaged,
    Duplicated,
    Delayed(Duration),
}

/// A move from one state to another, of the QP or the CM connection with this number.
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

type Clock = Box<dyn Fn() -> Time + Send + Sync>;

#[derive(Default)]
pub(crate) struct Journal {
    /// Nothing is kept until there is one.
    clock: OnceLock<Clock>,
    entries: Mutex<VecDeque<(Time, Entry)>>,
}

impl Journal {
    pub fn start(&self, clock: Clock) {
        self.clock.get_or_init(|| clock);
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.clock.get().is_some()
    }

    #[inline]
    pub fn packets<'a>(
        &self,
        packets: impl IntoIterator<Item = (&'a Envelope, &'a [u8])>,
        fate: Fate,
    ) {
        self.extend(packets.into_iter().map(|(&Envelope { src, dst, .. }, packet)| {
            let (len, mut head) = (packet.len(), [0; HEAD]);
            head[..len.min(HEAD)].copy_from_slice(&packet[..len.min(HEAD)]);
            Entry::Packet { src, dst, len, head, fate }
        }));
    }

    pub fn change(&self, host: IpAddr, change: Change) {
        if !matches!(change, Change::Qp(_, from, to) if from == to) {
            self.extend([Entry::Change(host, change)]);
        }
    }

    pub fn fault(&self, fault: &Fault) {
        self.extend(std::iter::once_with(|| Entry::Fault(Box::new(fault.clone()))));
    }

    #[inline]
    fn extend(&self, new: impl IntoIterator<Item = Entry>) {
        // What a failed test tears down would push out what made it fail.
        let Some(clock) = self.clock.get().filter(|_| !std::thread::panicking()) else { return };
        let mut entries = lock(&self.entries);
        let now = clock();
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

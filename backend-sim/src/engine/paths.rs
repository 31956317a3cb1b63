//! The budget of bytes in flight to each destination, shared by the reliable QPs that send there.
//!
//! A socket drops what does not fit its buffer, where a NIC's fabric would push back. The budget
//! stands in for that: a QP that finds it spent waits for another's acknowledgements.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::table::Table;
use super::timers::Timer;

/// How long waiting QPs stand a budget that does not move. Then its debts are forgiven, so that a
/// QP whose peer is dead cannot starve the others.
pub(crate) const STALL: Duration = Duration::from_millis(20);

/// What a socket buffer is charged for a packet with `payload` bytes, at worst.
pub(crate) const fn packet_cost(payload: u32) -> u32 {
    2 * payload + 832
}

/// One socket: an address, and the slot of a process on it.
pub(crate) type Destination = (IpAddr, u8);

#[derive(Debug)]
pub(crate) struct Path {
    destination: Destination,
    users: u32,
    pub in_flight: u32,
    /// Counts the times that its debts were forgiven.
    epoch: u32,
    /// The QPs that wait for room, each once.
    pub waiters: VecDeque<u32>,
    /// Whether it is in the queue of those that have something to send.
    pub scheduled: bool,
    pub stall: Timer,
}

/// One QP's part of a path's bytes in flight.
#[derive(Debug)]
pub(crate) struct Share {
    pub path: u32,
    epoch: u32,
    bytes: u32,
}

impl Path {
    #[inline]
    pub fn charge(&mut self, share: &mut Share, bytes: u32) {
        if share.epoch != self.epoch {
            (share.epoch, share.bytes) = (self.epoch, 0);
        }
        share.bytes += bytes;
        self.in_flight += bytes;
    }

    /// Gives back all of a share above `keep`. False if that is nothing.
    #[inline]
    pub fn refund(&mut self, share: &mut Share, keep: u32) -> bool {
        let owed = share.epoch == self.epoch && share.bytes > keep;
        if owed {
            self.in_flight -= share.bytes - keep;
            share.bytes = keep;
        }
        owed
    }

    pub fn forgive(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        self.in_flight = 0;
    }
}

/// A path for each destination that a QP is connected to.
#[derive(Debug)]
pub(crate) struct Paths {
    pub table: Table<Path>,
    by_destination: FxHashMap<Destination, u32>,
    /// The most in flight on one path, in the units of [`packet_cost`].
    pub budget: u32,
}

impl Paths {
    pub fn new() -> Self {
        let table = Table::new("path", u32::MAX, 0);
        Self { table, by_destination: FxHashMap::default(), budget: 4 << 20 }
    }

    pub fn join(&mut self, destination: Destination) -> Share {
        let index = *self.by_destination.entry(destination).or_insert_with(|| {
            let (waiters, scheduled, stall) = Default::default();
            let path =
                Path { destination, users: 0, in_flight: 0, epoch: 0, waiters, scheduled, stall };
            self.table.insert(0, path).expect("there are fewer paths than QPs")
        });
        self.table[index].users += 1;
        Share { path: index, epoch: 0, bytes: 0 }
    }

    /// Ends a share that has nothing in flight. Gives the path if it was the last.
    pub fn leave(&mut self, share: &Share) -> Option<Path> {
        let path = &mut self.table[share.path];
        path.users -= 1;
        (path.users == 0).then(|| {
            let path = self.table.remove(share.path);
            self.by_destination.remove(&path.destination);
            path
        })
    }
}

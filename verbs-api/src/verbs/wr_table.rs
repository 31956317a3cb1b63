//! The table of the requests that one work queue has in flight.
//!
//! The device never sees the user's tag. Its `wr_id` is the table's id in the high bits and a slot
//! number in the low [`SLOT_BITS`] bits. That identifies the request even when a failed completion
//! has no valid opcode. The id of a receive queue's table is odd, and that of a send queue's is even.

use std::mem;
use std::sync::Arc;

use crate::host::WaitList;
use crate::{Buffers, Error, ErrorKind, Result};

pub(super) const SLOT_BITS: u32 = 22;
const SLOT_MASK: u64 = (1 << SLOT_BITS) - 1;
/// The maximum number of requests in one table.
const MAX_IN_FLIGHT: usize = 1 << (SLOT_BITS - 1);
/// The maximum number of requests that a table reserves memory for in advance.
const MAX_RESERVED: u32 = 1 << 16;

/// One request in flight.
pub(super) struct Entry {
    pub tag: u64,
    pub buffers: Buffers,
    pub keep_alive: Option<Arc<dyn KeepAlive>>,
    /// Whether the request asked for a completion.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    pub signaled: bool,
    /// The slot that gets the completion, if the request is a submission.
    #[cfg(feature = "tokio")]
    pub submission: Option<super::submission::SlotId>,
}

impl Entry {
    /// Creates the entry of a signalled request that keeps nothing but its buffers alive.
    #[inline]
    pub fn new(tag: u64, buffers: Buffers) -> Self {
        Self {
            tag,
            buffers,
            keep_alive: None,
            signaled: true,
            #[cfg(feature = "tokio")]
            submission: None,
        }
    }
}

/// Returns whether `wr_id` is that of a receive.
#[inline]
pub(super) fn is_recv(wr_id: u64) -> bool {
    (wr_id >> SLOT_BITS) % 2 == 1
}

/// An object besides its buffers that a request keeps alive, such as an address handle or a window.
pub(super) trait KeepAlive: Send + Sync {
    /// Tells the object that the request's own completion reported success.
    fn succeeded(&self) {}
}

pub(super) struct WrTable {
    /// The `wr_id` of slot 0.
    base: u64,
    /// The slots. They are initialised only when first needed, so reserved memory does not become
    /// resident before then.
    entries: Vec<Option<Entry>>,
    order: Order,
    /// The number of requests that the device's queue holds.
    depth: u32,
    /// The tasks that wait for room in the queue.
    pub waiters: WaitList,
}

enum Order {
    /// The order of a send queue, where a completion also ends all earlier requests. The entries
    /// form a ring whose length is a power of two. `first` is the `wr_id` of the oldest request,
    /// and `next` is the one that the next request will get.
    Ordered { first: u64, next: u64 },
    /// The order of a receive queue, where each request completes separately and in any order.
    Unordered { vacant: Vec<u32> },
}

/// Returns the `wr_id` that follows `wr_id` in the table whose slot 0 is `base`.
#[inline]
fn next_wr_id(wr_id: u64, base: u64) -> u64 {
    base | wr_id.wrapping_add(1) & SLOT_MASK
}

/// Returns the ring's slot for `wr_id`, or `None` if the ring has no slots.
#[inline]
fn ring_slot(ring: &mut [Option<Entry>], wr_id: u64) -> Option<&mut Option<Entry>> {
    ring.get_mut(wr_id as usize & ring.len().wrapping_sub(1))
}

impl WrTable {
    /// Creates the table of a send queue with this depth.
    pub fn ordered(depth: u32) -> Self {
        let room = if depth == 0 { 0 } else { depth.min(MAX_RESERVED).next_power_of_two() };
        let entries = Vec::with_capacity(room as usize);
        let order = Order::Ordered { first: 0, next: 0 };
        Self { base: 0, entries, order, depth, waiters: WaitList::default() }
    }

    /// Creates the table of a receive queue with this depth.
    pub fn unordered(depth: u32) -> Self {
        let room = depth.min(MAX_RESERVED) as usize;
        let order = Order::Unordered { vacant: Vec::with_capacity(room) };
        let entries = Vec::with_capacity(room);
        Self { base: 0, entries, order, depth, waiters: WaitList::default() }
    }

    pub fn id(&self) -> u64 {
        self.base >> SLOT_BITS
    }

    pub fn is_recv(&self) -> bool {
        matches!(self.order, Order::Unordered { .. })
    }

    /// Returns the number of requests in flight.
    pub fn len(&self) -> usize {
        match &self.order {
            Order::Ordered { first, next } => (next.wrapping_sub(*first) & SLOT_MASK) as usize,
            Order::Unordered { vacant } => self.entries.len() - vacant.len(),
        }
    }

    /// Returns the number of requests that the device's queue still has room for.
    pub fn room(&self) -> usize {
        (self.depth as usize).saturating_sub(self.len())
    }

    /// Wakes as many waiting tasks as there is room for.
    #[inline]
    pub fn wake_waiters(&mut self) {
        if !self.waiters.is_empty() {
            self.waiters.wake(self.room());
        }
    }

    /// Returns the requests in flight, in no particular order.
    #[cfg(feature = "tokio")]
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().flatten()
    }

    /// Records a request, and returns its `wr_id`. `entry` is called only if there is room.
    #[inline]
    pub fn insert(&mut self, entry: impl FnOnce() -> Entry) -> Result<u64> {
        loop {
            match &mut self.order {
                Order::Ordered { next, .. } => {
                    if let Some(slot @ None) = ring_slot(&mut self.entries, *next) {
                        *slot = Some(entry());
                        return Ok(mem::replace(next, next_wr_id(*next, self.base)));
                    }
                }
                Order::Unordered { vacant } => {
                    if let Some(slot) = vacant.pop() {
                        self.entries[slot as usize] = Some(entry());
                        return Ok(self.base | u64::from(slot));
                    }
                }
            }
            self.grow()?;
        }
    }

    /// Adds slots to a full table.
    #[cold]
    fn grow(&mut self) -> Result<()> {
        let len = self.entries.len();
        if len >= MAX_IN_FLIGHT {
            let why = "a queue holds at most 2,097,152 requests";
            return Err(Error::new(ErrorKind::Exhausted, why));
        }
        match &mut self.order {
            Order::Ordered { first, .. } => {
                self.entries.resize_with((2 * len).max(1), || None);
                for wr_id in ((*first & SLOT_MASK) as usize..).take(len) {
                    self.entries.swap(wr_id % len, wr_id % (2 * len));
                }
            }
            Order::Unordered { vacant } => {
                self.entries.push(None);
                vacant.reserve(len + 1);
                vacant.push(len as u32);
            }
        }
        Ok(())
    }

    /// Removes the most recent request, which the device refused, and returns its buffers. `wr_id`
    /// must be that request's.
    #[cold]
    pub fn remove_newest(&mut self, wr_id: u64) -> Buffers {
        let entry = match &mut self.order {
            Order::Ordered { next, .. } => {
                *next = wr_id;
                ring_slot(&mut self.entries, wr_id).and_then(Option::take)
            }
            Order::Unordered { .. } => self.complete(wr_id),
        };
        entry.map(|entry| entry.buffers).unwrap_or_default()
    }

    /// Removes and returns the request with this `wr_id`, if there is one. In a send queue, all
    /// earlier requests are dropped.
    #[inline]
    pub fn complete(&mut self, wr_id: u64) -> Option<Entry> {
        self.complete_with(wr_id, drop)
    }

    /// Works like [`complete`](Self::complete), but gives the earlier requests to `earlier`.
    #[inline]
    pub fn complete_with(&mut self, wr_id: u64, earlier: impl FnMut(Entry)) -> Option<Entry> {
        match &mut self.order {
            Order::Ordered { first, next } => {
                if wr_id != *first && !take_earlier(&mut self.entries, first, *next, wr_id, earlier)
                {
                    return None;
                }
                let entry = ring_slot(&mut self.entries, wr_id).filter(|entry| entry.is_some())?;
                *first = next_wr_id(wr_id, self.base);
                entry.take()
            }
            Order::Unordered { vacant } => {
                // The `wr_id` of another table yields an index that is far out of range.
                let slot = usize::try_from(wr_id ^ self.base).ok()?;
                let entry = self.entries.get_mut(slot).filter(|entry| entry.is_some())?;
                vacant.push(slot as u32);
                entry.take()
            }
        }
    }

    /// Gives the table a new `id`, and returns all of its requests. Those of a send queue are in
    /// the order in which they were posted.
    pub fn reset(&mut self, id: u64) -> Vec<Entry> {
        self.base = id << SLOT_BITS;
        match &mut self.order {
            Order::Ordered { first, next } => {
                let oldest = (*first as usize).checked_rem(self.entries.len()).unwrap_or(0);
                self.entries.rotate_left(oldest);
                (*first, *next) = (self.base, self.base);
            }
            Order::Unordered { vacant } => vacant.clear(),
        }
        self.entries.drain(..).flatten().collect()
    }
}

/// Gives the requests that precede `wr_id` to `earlier`. Returns false, and takes none, if no
/// request has that `wr_id`.
fn take_earlier(
    ring: &mut [Option<Entry>],
    first: &mut u64,
    next: u64,
    wr_id: u64,
    mut earlier: impl FnMut(Entry),
) -> bool {
    let base = *first & !SLOT_MASK;
    let since_first = |wr_id: u64| wr_id.wrapping_sub(*first) & SLOT_MASK;
    let known = wr_id & !SLOT_MASK == base && since_first(wr_id) < since_first(next);
    while known && *first != wr_id {
        let ended = mem::replace(first, next_wr_id(*first, base));
        ring_slot(ring, ended).and_then(Option::take).into_iter().for_each(&mut earlier);
    }
    known
}

#[cfg(test)]
mod tests {
    use super::*;

    fn started(mut table: WrTable) -> WrTable {
        table.reset(3);
        table
    }

    fn post(table: &mut WrTable, tags: std::ops::Range<u64>) -> Vec<u64> {
        let entry = |tag| Entry::new(tag, ().into());
        tags.map(|tag| table.insert(|| entry(tag)).unwrap()).collect()
    }

    fn tag(table: &mut WrTable, wr_id: u64) -> Option<u64> {
        table.complete(wr_id).map(|entry| entry.tag)
    }

    #[test]
    fn a_send_completion_ends_earlier_requests_across_the_wrap() {
        let table = &mut started(WrTable::ordered(0));
        let late = table.base + SLOT_MASK - 1;
        table.order = Order::Ordered { first: late, next: late };
        assert_eq!(tag(table, late), None);
        let wr_ids = post(table, 0..5);
        assert_eq!(tag(table, wr_ids[3] + (1 << SLOT_BITS)), None, "another table's wr_id");
        assert_eq!(tag(table, wr_ids[4] + 1), None, "a wr_id not yet given");
        assert_eq!(tag(table, wr_ids[3]), Some(3));
        assert_eq!([1, 3, 4].map(|at| tag(table, wr_ids[at])), [None, None, Some(4)]);
        assert!(table.reset(4).is_empty());
    }

    #[test]
    fn sends_keep_their_order_wherever_the_ring_grows() {
        for (ended, kept) in (0..20).flat_map(|ended| (1..20).map(move |kept| (ended, kept))) {
            let table = &mut started(WrTable::ordered(4));
            for n in 0..ended {
                let wr_id = post(table, n..n + 1)[0];
                assert_eq!(tag(table, wr_id), Some(n));
            }
            let wr_ids = post(table, 0..kept + 1);
            let refused = wr_ids[kept as usize];
            table.remove_newest(refused);
            assert_eq!(post(table, kept..kept + 1), [refused]);
            assert_eq!(tag(table, wr_ids[0]), Some(0));
            let left: Vec<u64> = table.reset(4).iter().map(|entry| entry.tag).collect();
            assert_eq!(left, Vec::from_iter(1..=kept));
            assert_eq!(tag(table, wr_ids[1]), None);
        }
    }

    #[test]
    fn receives_end_in_any_order_and_their_slots_are_used_again() {
        let table = &mut started(WrTable::unordered(0));
        let old = post(table, 0..3);
        assert_eq!(tag(table, old[1] + (1 << SLOT_BITS)), None, "another table's wr_id");
        assert_eq!([2, 0, 2].map(|at| tag(table, old[at])), [Some(2), Some(0), None]);
        let new = post(table, 3..7);
        assert_eq!(new[..2], [old[0], old[2]]);
        let tags = [new[3], new[0], old[1], new[2], new[1]].map(|wr_id| tag(table, wr_id));
        assert_eq!(tags, [6, 3, 1, 5, 4].map(Some));
    }
}

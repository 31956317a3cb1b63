//! The requests that one work queue has in flight, each under a ticket.
//!
//! A ticket is the `wr_id` that the device sees: the book's id, and a slot in it.

use std::mem;
use std::sync::Arc;

use crate::{Buffers, Error, ErrorKind, Result};

pub(super) const SLOT_BITS: u32 = 22;
const SLOT_MASK: u64 = (1 << SLOT_BITS) - 1;
/// The most requests in one book.
const MAX_IN_FLIGHT: usize = 1 << (SLOT_BITS - 1);
/// The most requests that a book reserves memory for in advance.
const MAX_RESERVED: u32 = 1 << 16;

/// One request in flight.
pub(super) struct Entry {
    pub tag: u64,
    pub buffers: Buffers,
    pub held: Held,
}

/// What a request needs besides its buffers: an address handle, or a window.
pub(super) trait Rider: Send + Sync {
    /// The request's own completion has reported success.
    fn succeeded(&self) {}
}

pub(super) type Held = Option<Arc<dyn Rider>>;

pub(super) struct Book {
    /// The ticket of slot 0.
    base: u64,
    /// Only as many as have been needed at once, so reserved memory stays untouched until then.
    entries: Vec<Option<Entry>>,
    order: Order,
}

#[repr(u8)]
enum Order {
    /// A completion also ends all earlier requests. The entries are a ring whose length is a power
    /// of two, and these are the tickets of the oldest request and of the one to come.
    Posted { first: u64, next: u64 },
    /// Requests end one by one, in any order.
    Any { vacant: Vec<u32> },
}

/// The ticket that follows `ticket` in the book with `base`.
#[inline(always)]
fn after(ticket: u64, base: u64) -> u64 {
    base | ticket.wrapping_add(1) & SLOT_MASK
}

/// The place of `ticket` in a ring, unless that is empty.
#[inline(always)]
fn place(ring: &mut [Option<Entry>], ticket: u64) -> Option<&mut Option<Entry>> {
    ring.get_mut(ticket as usize & ring.len().wrapping_sub(1))
}

impl Book {
    /// For a send queue of `depth`.
    pub fn ordered(depth: u32) -> Self {
        let room = if depth == 0 { 0 } else { depth.min(MAX_RESERVED).next_power_of_two() };
        let entries = Vec::with_capacity(room as usize);
        Self { base: 0, entries, order: Order::Posted { first: 0, next: 0 } }
    }

    /// For a receive queue of `depth`.
    pub fn loose(depth: u32) -> Self {
        let room = depth.min(MAX_RESERVED) as usize;
        let order = Order::Any { vacant: Vec::with_capacity(room) };
        Self { base: 0, entries: Vec::with_capacity(room), order }
    }

    pub fn id(&self) -> u64 {
        self.base >> SLOT_BITS
    }

    /// Records a request, and gives its ticket. `entry` is called only if there is room.
    #[inline(always)]
    pub fn enter(&mut self, entry: impl FnOnce() -> Entry) -> Result<u64> {
        loop {
            match &mut self.order {
                Order::Posted { next, .. } => {
                    let ticket = *next;
                    if let Some(place @ None) = place(&mut self.entries, ticket) {
                        mem::forget(place.replace(entry()));
                        *next = after(ticket, self.base);
                        return Ok(ticket);
                    }
                }
                Order::Any { vacant } => {
                    if let Some(slot) = vacant.pop() {
                        mem::forget(self.entries[slot as usize].replace(entry()));
                        return Ok(self.base | u64::from(slot));
                    }
                }
            }
            self.grow()?;
        }
    }

    /// Makes room in a book that is full.
    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> Result<()> {
        let len = self.entries.len();
        if len >= MAX_IN_FLIGHT {
            let why = "a queue holds at most 2,097,152 requests";
            return Err(Error::new(ErrorKind::Exhausted, why));
        }
        match &mut self.order {
            Order::Posted { first, .. } => {
                self.entries.resize_with((2 * len).max(1), || None);
                for ticket in ((*first & SLOT_MASK) as usize..).take(len) {
                    self.entries.swap(ticket % len, ticket % (2 * len));
                }
            }
            Order::Any { vacant } => {
                self.entries.push(None);
                vacant.reserve(len + 1);
                vacant.push(len as u32);
            }
        }
        Ok(())
    }

    /// Takes back the buffers of the newest request, which has this ticket and was refused.
    #[cold]
    pub fn withdraw(&mut self, ticket: u64) -> Buffers {
        let entry = match &mut self.order {
            Order::Posted { next, .. } => {
                *next = ticket;
                place(&mut self.entries, ticket).and_then(Option::take)
            }
            Order::Any { .. } => self.retire(ticket),
        };
        entry.map(|entry| entry.buffers).unwrap_or_default()
    }

    /// Ends the request with this ticket, if there is one.
    #[inline(always)]
    pub fn retire(&mut self, ticket: u64) -> Option<Entry> {
        match &mut self.order {
            Order::Posted { first, next } => {
                if ticket != *first && !drop_earlier(&mut self.entries, first, *next, ticket) {
                    return None;
                }
                let place = place(&mut self.entries, ticket).filter(|place| place.is_some())?;
                *first = after(ticket, self.base);
                place.take()
            }
            Order::Any { vacant } => {
                // Another book's ticket is far out of range.
                let slot = usize::try_from(ticket ^ self.base).ok()?;
                let place = self.entries.get_mut(slot).filter(|place| place.is_some())?;
                vacant.push(slot as u32);
                place.take()
            }
        }
    }

    /// Gives up all its requests, the ordered ones in order, and takes a new `id`.
    pub fn restart(&mut self, id: u64) -> Vec<Entry> {
        self.base = id << SLOT_BITS;
        match &mut self.order {
            Order::Posted { first, next } => {
                let oldest = (*first as usize).checked_rem(self.entries.len()).unwrap_or(0);
                self.entries.rotate_left(oldest);
                (*first, *next) = (self.base, self.base);
            }
            Order::Any { vacant } => vacant.clear(),
        }
        self.entries.drain(..).flatten().collect()
    }
}

/// Ends the requests before the one with `ticket`. False, and ends none, if no request has it.
#[inline(never)]
fn drop_earlier(ring: &mut [Option<Entry>], first: &mut u64, next: u64, ticket: u64) -> bool {
    let base = *first & !SLOT_MASK;
    let since_first = |ticket: u64| ticket.wrapping_sub(*first) & SLOT_MASK;
    let known = ticket & !SLOT_MASK == base && since_first(ticket) < since_first(next);
    while known && *first != ticket {
        let ended = mem::replace(first, after(*first, base));
        drop(place(ring, ended).map(Option::take));
    }
    known
}

#[cfg(test)]
mod tests {
    use super::*;

    fn started(mut book: Book) -> Book {
        book.restart(3);
        book
    }

    fn post(book: &mut Book, tags: std::ops::Range<u64>) -> Vec<u64> {
        let entry = |tag| Entry { tag, buffers: ().into(), held: None };
        tags.map(|tag| book.enter(|| entry(tag)).unwrap()).collect()
    }

    fn tag(book: &mut Book, ticket: u64) -> Option<u64> {
        book.retire(ticket).map(|entry| entry.tag)
    }

    #[test]
    fn a_send_completion_ends_earlier_requests_across_the_wrap() {
        let book = &mut started(Book::ordered(0));
        let late = book.base + SLOT_MASK - 1;
        book.order = Order::Posted { first: late, next: late };
        assert_eq!(tag(book, late), None);
        let tickets = post(book, 0..5);
        assert_eq!(tag(book, tickets[3] + (1 << SLOT_BITS)), None, "another book's ticket");
        assert_eq!(tag(book, tickets[4] + 1), None, "a ticket not yet given");
        assert_eq!(tag(book, tickets[3]), Some(3));
        assert_eq!([1, 3, 4].map(|at| tag(book, tickets[at])), [None, None, Some(4)]);
        assert!(book.restart(4).is_empty());
    }

    #[test]
    fn sends_keep_their_order_wherever_the_ring_grows() {
        for (ended, kept) in (0..20).flat_map(|ended| (1..20).map(move |kept| (ended, kept))) {
            let book = &mut started(Book::ordered(4));
            for n in 0..ended {
                let ticket = post(book, n..n + 1)[0];
                assert_eq!(tag(book, ticket), Some(n));
            }
            let tickets = post(book, 0..kept + 1);
            let refused = tickets[kept as usize];
            book.withdraw(refused);
            assert_eq!(post(book, kept..kept + 1), [refused]);
            assert_eq!(tag(book, tickets[0]), Some(0));
            let left: Vec<u64> = book.restart(4).iter().map(|entry| entry.tag).collect();
            assert_eq!(left, Vec::from_iter(1..=kept));
            assert_eq!(tag(book, tickets[1]), None);
        }
    }

    #[test]
    fn receives_end_in_any_order_and_their_slots_are_used_again() {
        let book = &mut started(Book::loose(0));
        let old = post(book, 0..3);
        assert_eq!(tag(book, old[1] + (1 << SLOT_BITS)), None, "another book's ticket");
        assert_eq!([2, 0, 2].map(|at| tag(book, old[at])), [Some(2), Some(0), None]);
        let new = post(book, 3..7);
        assert_eq!(new[..2], [old[0], old[2]]);
        let tags = [new[3], new[0], old[1], new[2], new[1]].map(|ticket| tag(book, ticket));
        assert_eq!(tags, [6, 3, 1, 5, 4].map(Some));
    }
}

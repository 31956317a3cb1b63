//! The owner of all that is in flight.
//!
//! Each work queue has a ledger. The `wr_id` that the device sees is a ticket: the ledger's id and a
//! slot in it. An id is never used twice, and a reset takes a new one, so a completion that outlives
//! its request finds nothing.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard, RwLock};
use rustc_hash::FxHashMap;

use super::Context;
use crate::raw::Wc;
use crate::{Buffers, Error, ErrorKind, Result, WcStatus};

const SLOT_BITS: u32 = 22;
const SLOT_MASK: u64 = (1 << SLOT_BITS) - 1;
/// The most requests in one ledger.
const MAX_IN_FLIGHT: usize = 1 << (SLOT_BITS - 1);
/// The most requests that a ledger makes room for in advance; a deeper one grows once.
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

/// The requests of one work queue.
pub(super) struct Book {
    id: u64,
    slots: Slots,
}

enum Slots {
    /// A completion also ends all earlier requests. `first` is the slot of the front one.
    Ordered { first: u64, entries: VecDeque<Entry> },
    /// Requests end one by one, in any order.
    Loose { entries: Vec<Option<Entry>>, vacant: Vec<u32> },
}

impl Book {
    /// Fails unless `count` more requests can be told apart.
    #[inline(always)]
    pub fn admit(&self, count: usize) -> Result<()> {
        let held = match &self.slots {
            Slots::Ordered { entries, .. } => entries.len(),
            Slots::Loose { entries, vacant } => entries.len() - vacant.len(),
        };
        if held + count <= MAX_IN_FLIGHT {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Exhausted, "a queue holds at most 2,097,152 requests"))
    }

    /// The ticket that the request after `ahead` more pushes will have.
    #[inline(always)]
    pub fn ticket(&self, ahead: usize) -> u64 {
        let slot = match &self.slots {
            Slots::Ordered { first, entries } => first + (entries.len() + ahead) as u64,
            Slots::Loose { entries, vacant } => match vacant.len().checked_sub(ahead + 1) {
                Some(at) => vacant[at].into(),
                None => (entries.len() + ahead - vacant.len()) as u64,
            },
        };
        self.id << SLOT_BITS | slot & SLOT_MASK
    }

    /// Records the request that was posted with `ticket(0)`.
    #[inline(always)]
    pub fn push(&mut self, entry: Entry) {
        match &mut self.slots {
            Slots::Ordered { entries, .. } => entries.push_back(entry),
            Slots::Loose { entries, vacant } => match vacant.pop() {
                Some(slot) => entries[slot as usize] = Some(entry),
                None => entries.push(Some(entry)),
            },
        }
    }

    #[inline(always)]
    fn retire(&mut self, ticket: u64) -> Option<Entry> {
        if ticket >> SLOT_BITS != self.id {
            return None;
        }
        match &mut self.slots {
            Slots::Ordered { first, entries } => {
                let earlier = (ticket.wrapping_sub(*first) & SLOT_MASK) as usize;
                if earlier >= entries.len() {
                    return None;
                }
                if earlier > 0 {
                    drop_front(entries, earlier);
                }
                *first = (ticket + 1) & SLOT_MASK;
                entries.pop_front()
            }
            Slots::Loose { entries, vacant } => {
                let slot = (ticket & SLOT_MASK) as usize;
                entries.get_mut(slot)?.take().inspect(|_| vacant.push(slot as u32))
            }
        }
    }

    fn clear(&mut self) -> Vec<Entry> {
        match &mut self.slots {
            Slots::Ordered { entries, .. } => entries.drain(..).collect(),
            Slots::Loose { entries, vacant } => {
                vacant.clear();
                entries.drain(..).flatten().collect()
            }
        }
    }
}

#[inline(never)]
fn drop_front(entries: &mut VecDeque<Entry>, count: usize) {
    entries.drain(..count);
}

/// The two ledgers that a CQ last completed for, which spares most polls the look-up. A QP's ledgers
/// have consecutive ids. One that was closed or reset meanwhile finds nothing, as it should.
#[derive(Default)]
pub(super) struct Recent([Option<(u64, Arc<Mutex<Book>>)>; 2]);

/// The ledgers of one context, by id. Its lock is never held while a ledger's is taken.
#[derive(Default)]
pub(super) struct Ledgers(RwLock<Index>);

#[derive(Default)]
struct Index {
    last_id: u64,
    /// Only ever looked up, so its order reaches no behaviour.
    books: FxHashMap<u64, Arc<Mutex<Book>>>,
}

impl Ledgers {
    /// Ends the request of this completion, and gives its tag and buffers.
    #[inline(always)]
    pub fn retire(&self, wc: &Wc, recent: &mut Recent) -> Option<(u64, Buffers)> {
        let id = wc.wr_id >> SLOT_BITS;
        let book = match &mut recent.0[id as usize % 2] {
            Some((its, book)) if *its == id => book,
            other => self.look_up(id, other)?,
        };
        let entry = book.lock().retire(wc.wr_id)?;
        if let Some(rider) = entry.held
            && wc.status == WcStatus::SUCCESS
        {
            rider.succeeded();
        }
        Some((entry.tag, entry.buffers))
    }

    #[inline(never)]
    fn look_up<'a>(
        &self,
        id: u64,
        into: &'a mut Option<(u64, Arc<Mutex<Book>>)>,
    ) -> Option<&'a Arc<Mutex<Book>>> {
        let book = self.0.read().books.get(&id)?.clone();
        Some(&into.insert((id, book)).1)
    }

    /// Lists `book` under a new id in place of its old one.
    fn list(&self, book: &Arc<Mutex<Book>>, id: &mut u64) {
        let mut index = self.0.write();
        index.books.remove(id);
        // 2^42 ids outlast any process: a QP or a reset takes microseconds at best.
        index.last_id += 1;
        *id = index.last_id;
        index.books.insert(*id, book.clone());
    }
}

/// A work queue's ledger. Unless it is [closed](Self::close), what it holds is leaked.
pub(super) struct Ledger(Arc<Mutex<Book>>);

impl Ledger {
    /// For a send queue of `depth`.
    pub fn ordered(context: &Context, depth: u32) -> Self {
        let entries = VecDeque::with_capacity(depth.min(MAX_RESERVED) as usize);
        Self::new(context, Slots::Ordered { first: 0, entries })
    }

    /// For a receive queue of `depth`.
    pub fn loose(context: &Context, depth: u32) -> Self {
        let depth = depth.min(MAX_RESERVED) as usize;
        let (entries, vacant) = (Vec::with_capacity(depth), Vec::with_capacity(depth));
        Self::new(context, Slots::Loose { entries, vacant })
    }

    fn new(context: &Context, slots: Slots) -> Self {
        let book = Arc::new(Mutex::new(Book { id: 0, slots }));
        context.ledgers().list(&book, &mut book.lock().id);
        Self(book)
    }

    /// Hold this from taking tickets until their requests are pushed.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Book> {
        self.0.lock()
    }

    /// Gives back all that the queue held before its reset. `book` is this ledger's, and has been
    /// locked since before the reset.
    pub fn restart(&self, context: &Context, book: &mut Book) -> Vec<Entry> {
        context.ledgers().list(&self.0, &mut book.id);
        book.clear()
    }

    /// Releases what the queue held if it was `destroyed`, and else leaks it.
    pub fn close(&self, context: &Context, destroyed: bool) {
        let mut book = self.lock();
        context.ledgers().0.write().books.remove(&book.id);
        let entries = book.clear();
        if !destroyed {
            mem::forget(entries);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn post(book: &mut Book, tags: std::ops::Range<u64>) -> Vec<u64> {
        let tickets = (0..tags.clone().count()).map(|ahead| book.ticket(ahead)).collect();
        tags.for_each(|tag| book.push(Entry { tag, buffers: ().into(), held: None }));
        tickets
    }

    fn tag(book: &mut Book, ticket: u64) -> Option<u64> {
        book.retire(ticket).map(|entry| entry.tag)
    }

    #[test]
    fn a_send_completion_ends_earlier_requests_across_the_wrap() {
        let slots = Slots::Ordered { first: SLOT_MASK - 1, entries: VecDeque::new() };
        let book = &mut Book { id: 3, slots };
        let tickets = post(book, 0..5);
        assert_eq!(tag(book, tickets[3] + (1 << SLOT_BITS)), None, "another ledger's ticket");
        assert_eq!(tag(book, tickets[3]), Some(3));
        assert_eq!([1, 3, 4].map(|at| tag(book, tickets[at])), [None, None, Some(4)]);
    }

    #[test]
    fn receives_end_in_any_order_and_their_slots_are_used_again() {
        let book = &mut Book { id: 1, slots: Slots::Loose { entries: vec![], vacant: vec![] } };
        let old = post(book, 0..3);
        assert_eq!([2, 0, 2].map(|at| tag(book, old[at])), [Some(2), Some(0), None]);
        let new = post(book, 3..7);
        assert_eq!(new[..2], [old[0], old[2]]);
        let tags = [new[3], new[0], old[1], new[2], new[1]].map(|ticket| tag(book, ticket));
        assert_eq!(tags, [6, 3, 1, 5, 4].map(Some));
    }
}

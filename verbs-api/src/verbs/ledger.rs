//! The owner of all that is in flight.
//!
//! Each work queue has a ledger: a [`Book`] under a lock, which its context lists by id. An id is
//! never used twice, and a reset takes a new one, so a completion that outlives its request finds
//! nothing.

use std::mem;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard, RwLock};
use rustc_hash::FxHashMap;

use super::Context;
use super::book::{Book, Entry, SLOT_BITS};

/// The two ledgers that a CQ last completed for, which spares most polls the look-up. A QP's ledgers
/// have consecutive ids. One that was closed or reset meanwhile finds nothing, as it should.
#[derive(Default)]
pub(super) struct Recent([Option<(u64, Arc<Mutex<Book>>)>; 2]);

impl Recent {
    /// The book that gave this ticket; perhaps `None` if its QP was reset or destroyed since.
    #[inline(always)]
    pub fn book(&mut self, context: &Context, ticket: u64) -> Option<MutexGuard<'_, Book>> {
        let id = ticket >> SLOT_BITS;
        let recent = &mut self.0[id as usize % 2];
        if recent.as_ref().is_none_or(|(its, _)| *its != id) {
            context.ledgers().look_up(id, recent);
        }
        recent.as_ref().map(|(_, book)| book.lock())
    }
}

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
    #[inline(never)]
    fn look_up(&self, id: u64, into: &mut Option<(u64, Arc<Mutex<Book>>)>) {
        let book = self.0.read().books.get(&id).cloned();
        *into = book.map(|book| (id, book));
    }

    /// Lists `book` under a new id in place of its `old` one.
    fn list(&self, book: &Arc<Mutex<Book>>, old: u64) -> u64 {
        let index = &mut *self.0.write();
        index.books.remove(&old);
        // 2^42 ids outlast any process: a QP or a reset takes microseconds at best.
        index.last_id += 1;
        index.books.insert(index.last_id, book.clone());
        index.last_id
    }
}

/// A work queue's ledger. Unless it is [closed](Self::close), what it holds is leaked.
pub(super) struct Ledger(Arc<Mutex<Book>>);

impl Ledger {
    pub fn new(context: &Context, book: Book) -> Self {
        let this = Self(Arc::new(Mutex::new(book)));
        this.restart(context, &mut this.lock());
        this
    }

    /// Hold this from entering requests until the device has taken or refused them.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Book> {
        self.0.lock()
    }

    /// Gives back all that the queue held before its reset. `book` is this ledger's, and has been
    /// locked since before the reset.
    pub fn restart(&self, context: &Context, book: &mut Book) -> Vec<Entry> {
        book.restart(context.ledgers().list(&self.0, book.id()))
    }

    /// Releases what the queue held if it was `destroyed`, and else leaks it.
    pub fn close(&self, context: &Context, destroyed: bool) {
        let mut book = self.lock();
        context.ledgers().0.write().books.remove(&book.id());
        let entries = book.restart(0);
        if !destroyed {
            mem::forget(entries);
        }
    }
}

//! The tables that own the buffers of all requests in flight, and the way from a `wr_id` to its
//! table.
//!
//! Each work queue has a [`WrTable`] behind a lock, which is registered in its context under an id.
//! Ids are never reused, and a reset gives the table a new one. So a completion that outlives its
//! request finds no entry.

use std::mem;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard, RwLock};
use rustc_hash::FxHashMap;

use super::Context;
use super::wr_table::{Entry, SLOT_BITS, WrTable};

/// The two tables that a CQ used most recently, which saves most polls the lookup in the registry.
/// One is of a send queue, and one of a receive queue. If a cached table has since been closed or
/// reset, it correctly finds no entry for an old `wr_id`.
#[derive(Default)]
pub(super) struct WrTableCache([Option<(u64, Arc<Mutex<WrTable>>)>; 2]);

impl WrTableCache {
    /// Removes the request with this `wr_id` from its table. Returns `None` if the request's QP has
    /// been reset or destroyed since the post.
    #[inline]
    pub fn complete(&mut self, context: &Context, wr_id: u64) -> Option<Entry> {
        self.complete_with(context, wr_id, drop)
    }

    /// Works like [`complete`](Self::complete), and gives `earlier` the unsignalled sends that end
    /// with the request.
    #[inline]
    pub fn complete_with(
        &mut self,
        context: &Context,
        wr_id: u64,
        earlier: impl FnMut(Entry),
    ) -> Option<Entry> {
        let id = wr_id >> SLOT_BITS;
        let cached = &mut self.0[id as usize % 2];
        if cached.as_ref().is_none_or(|(cached_id, _)| *cached_id != id) {
            *cached = context.wr_tables().get(id).map(|table| (id, table));
        }
        let mut table = cached.as_ref()?.1.lock();
        let entry = table.complete_with(wr_id, earlier);
        table.wake_waiters();
        entry
    }
}

/// The tables of one context, by id. The registry's lock is never held while taking a table's lock.
#[derive(Default)]
pub(super) struct WrTableRegistry(RwLock<Index>);

#[derive(Default)]
struct Index {
    registrations: u64,
    /// This map is never iterated, so its order cannot affect a simulation.
    tables: FxHashMap<u64, Arc<Mutex<WrTable>>>,
}

impl WrTableRegistry {
    fn get(&self, id: u64) -> Option<Arc<Mutex<WrTable>>> {
        self.0.read().tables.get(&id).cloned()
    }

    /// Registers `table` under a new id, which it returns, and removes the `old` id.
    fn register(&self, table: &Arc<Mutex<WrTable>>, old: u64, is_recv: bool) -> u64 {
        let index = &mut *self.0.write();
        index.tables.remove(&old);
        // The 2^41 ids cannot run out, because creating or resetting a QP takes microseconds at
        // best.
        index.registrations += 1;
        let id = 2 * index.registrations + u64::from(is_recv);
        index.tables.insert(id, table.clone());
        id
    }
}

/// A work queue's registered table. Its entries are leaked unless [`close`](Self::close) is called.
pub(super) struct SharedWrTable(Arc<Mutex<WrTable>>);

impl SharedWrTable {
    pub fn new(context: &Context, table: WrTable) -> Self {
        let this = Self(Arc::new(Mutex::new(table)));
        this.reset(context, &mut this.lock());
        this
    }

    /// Locks the table. Hold the lock from inserting requests until the device has accepted or
    /// refused them.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, WrTable> {
        self.0.lock()
    }

    /// Gives the table a new id after its queue was reset, and returns all of its entries. `table`
    /// must be this table's lock guard, held since before the reset.
    pub fn reset(&self, context: &Context, table: &mut WrTable) -> Vec<Entry> {
        let entries =
            table.reset(context.wr_tables().register(&self.0, table.id(), table.is_recv()));
        table.wake_waiters();
        entries
    }

    /// Unregisters the table, and returns its entries. Unless the queue was `destroyed` their buffers
    /// are leaked, because the device may still use them.
    pub fn close(&self, context: &Context, destroyed: bool) -> Vec<Entry> {
        let mut table = self.lock();
        context.wr_tables().0.write().tables.remove(&table.id());
        let mut entries = table.reset(0);
        for entry in entries.iter_mut().filter(|_| !destroyed) {
            mem::forget((mem::take(&mut entry.buffers), entry.keep_alive.take()));
        }
        entries
    }
}

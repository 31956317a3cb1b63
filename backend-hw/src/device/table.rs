//! The table that turns handles into objects.
//!
//! Each slot has a lock and a cache line of its own, so threads that use different queues share
//! nothing. A call holds the slot's read lock, and destroying takes its write lock.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{MappedRwLockReadGuard, MappedRwLockWriteGuard};
use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use softverbs_api::{Error, ErrorKind, Result};

/// The low bits of a handle are its slot index, and the rest is a serial number.
const INDEX_BITS: u32 = 24;
/// The first segment has 2 to this power slots, and each further one twice those of the last.
const FIRST_BITS: u32 = 6;
const SEGMENTS: usize = (INDEX_BITS - FIRST_BITS) as usize;

/// Returns a number that is unique in this process, so that no two tables share a handle.
pub(crate) fn next_serial() -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(1);
    SERIAL.fetch_add(1, Ordering::Relaxed)
}

#[repr(align(64))]
struct Slot<T>(RwLock<Option<(u64, T)>>);

#[derive(Default)]
struct FreeList {
    freed: Vec<u64>,
    /// The lowest index that has never been used.
    fresh: u64,
}

/// Holds just under 2²⁴ objects. Slots never move, so finding one takes no lock.
pub(super) struct Table<T> {
    segments: [OnceLock<Box<[Slot<T>]>>; SEGMENTS],
    free_list: Mutex<FreeList>,
}

#[inline]
fn index(handle: u64) -> u64 {
    handle & ((1 << INDEX_BITS) - 1)
}

/// Returns the segment of an index, and the offset in that segment.
#[inline]
fn locate(index: u64) -> (usize, usize) {
    let shifted = index + (1 << FIRST_BITS);
    let bits = shifted.ilog2();
    ((bits - FIRST_BITS) as usize, (shifted - (1 << bits)) as usize)
}

impl<T> Table<T> {
    pub fn new() -> Self {
        Self { segments: [const { OnceLock::new() }; SEGMENTS], free_list: Mutex::default() }
    }

    #[inline]
    fn slot(&self, handle: u64) -> Option<&RwLock<Option<(u64, T)>>> {
        let (segment, at) = locate(index(handle));
        Some(&self.segments.get(segment)?.get()?.get(at)?.0)
    }

    /// Stores the object that `make` returns. `make` gets the handle, to store it in the C object.
    pub fn insert<R>(&self, make: impl FnOnce(u64) -> Result<(T, R)>) -> Result<R> {
        let index = {
            let free_list = &mut *self.free_list.lock();
            free_list.freed.pop().unwrap_or_else(|| {
                free_list.fresh += 1;
                free_list.fresh - 1
            })
        };
        let (segment, at) = locate(index);
        let Some(slots) = self.segments.get(segment) else {
            return Err(Error::new(ErrorKind::Exhausted, "the context holds 16 million objects"));
        };
        let len = 1 << (FIRST_BITS as usize + segment);
        let slots = slots.get_or_init(|| (0..len).map(|_| Slot(RwLock::new(None))).collect());
        let handle = next_serial() << INDEX_BITS | index;
        let (object, result) =
            make(handle).inspect_err(|_| self.free_list.lock().freed.push(index))?;
        *slots[at].0.write() = Some((handle, object));
        Ok(result)
    }

    /// Returns the part of an object that `pick` chooses. A thread may hold one object twice.
    #[inline]
    pub fn get<U>(
        &self,
        handle: u64,
        pick: impl FnOnce(&T) -> Option<&U>,
    ) -> Option<MappedRwLockReadGuard<'_, U>> {
        RwLockReadGuard::try_map(self.slot(handle)?.read_recursive(), |slot| {
            pick(&slot.as_ref().filter(|entry| entry.0 == handle)?.1)
        })
        .ok()
    }

    /// Works like [`get`](Self::get), but locks the object exclusively.
    pub fn get_mut<U>(
        &self,
        handle: u64,
        pick: impl FnOnce(&mut T) -> Option<&mut U>,
    ) -> Option<MappedRwLockWriteGuard<'_, U>> {
        // Waiting for the write lock of some other object could deadlock.
        self.get(handle, |_| Some(&())).map(drop)?;
        RwLockWriteGuard::try_map(self.slot(handle)?.write(), |slot| {
            pick(&mut slot.as_mut().filter(|entry| entry.0 == handle)?.1)
        })
        .ok()
    }

    /// Removes an object if `destroy` succeeds on it. Returns `None` if there is no such object.
    pub fn remove(
        &self,
        handle: u64,
        destroy: impl FnOnce(&T) -> Result<()>,
    ) -> Option<Result<()>> {
        let mut slot = self.slot(handle)?.write();
        let outcome = destroy(&slot.as_ref().filter(|entry| entry.0 == handle)?.1);
        if outcome.is_ok() {
            *slot = None;
            self.free_list.lock().freed.push(index(handle));
        }
        Some(outcome)
    }

    /// Removes all objects and returns them, the newest first.
    pub fn drain(&mut self) -> Vec<T> {
        let slots = self.segments.iter_mut().filter_map(OnceLock::get_mut).flatten();
        let mut entries: Vec<_> = slots.filter_map(|slot| slot.0.get_mut().take()).collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.0));
        entries.into_iter().map(|entry| entry.1).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(table: &Table<u32>, value: u32) -> u64 {
        table.insert(|handle| Ok((value, handle))).unwrap()
    }

    fn read(table: &Table<u32>, handle: u64) -> Option<u32> {
        table.get(handle, |value| Some(value)).map(|value| *value)
    }

    #[test]
    fn stale_foreign_and_invented_handles_find_nothing() {
        let (table, other) = (Table::new(), Table::new());
        let (old, foreign) = (add(&table, 1), add(&other, 2));
        assert_eq!(table.remove(old, |_| Ok(())), Some(Ok(())));
        let new = add(&table, 3);
        assert_eq!((index(new), index(foreign)), (index(old), index(old)));
        for wrong in [old, foreign, 0, u64::MAX] {
            assert_eq!(read(&table, wrong), None);
            assert!(table.get_mut(wrong, |value| Some(value)).is_none());
            assert_eq!(table.remove(wrong, |_| Ok(())), None);
        }
        assert_eq!(read(&table, new), Some(3));
    }

    #[test]
    fn objects_survive_growth_and_a_failed_destroy() {
        let mut table = Table::new();
        let handles: Vec<_> = (0..1000).map(|value| add(&table, value)).collect();
        let busy = table.remove(handles[500], |_| Err(Error::new(ErrorKind::Busy, "")));
        assert!(matches!(busy, Some(Err(_))));
        assert!(
            handles.iter().zip(0..).all(|(&handle, value)| read(&table, handle) == Some(value))
        );
        assert!(table.drain().into_iter().eq((0..1000).rev()));
    }
}

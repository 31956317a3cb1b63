//! The fixed-size queue behind work queues and CQs, whose memory a parent domain may supply.

use std::alloc::{self, Layout};
use std::fmt;
use std::ops::{Index, IndexMut};
use std::ptr::NonNull;
use std::sync::Arc;

use softverbs_api::raw::{Allocation, QueueAllocator};
use softverbs_api::{Error, ErrorKind, Result};

/// What a ring is for. An allocator is given this as the `resource_type`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Purpose {
    SendQueue = 1,
    RecvQueue = 2,
    Srq = 3,
    Cq = 4,
}

pub(crate) type Allocator = Option<Arc<dyn QueueAllocator>>;

/// A first-in, first-out queue of fixed capacity. Its memory is touched only as it is used.
pub(crate) struct Ring<T> {
    slots: NonNull<T>,
    capacity: u32,
    head: u32,
    len: u32,
    /// The allocator that supplied `slots`, unless they are on the heap.
    source: Option<(Arc<dyn QueueAllocator>, Purpose)>,
}

// SAFETY: the ring owns its elements as a `Vec` does, and allocators are `Send`.
unsafe impl<T: Send> Send for Ring<T> {}

impl<T> Default for Ring<T> {
    fn default() -> Self {
        Self { slots: NonNull::dangling(), capacity: 0, head: 0, len: 0, source: None }
    }
}

impl<T> Ring<T> {
    pub fn new(capacity: u32, allocator: &Allocator, purpose: Purpose) -> Result<Self> {
        let mut ring = Self::default();
        if capacity == 0 {
            return Ok(ring);
        }
        let no_memory = |who: &str| {
            let why = format!("{who} has no memory for a queue of {capacity} entries");
            Error::new(ErrorKind::Exhausted, why)
        };
        let layout = Self::layout(capacity).ok_or_else(|| no_memory("the process"))?;
        let ask =
            |it: &Arc<dyn QueueAllocator>| it.alloc(layout.size(), layout.align(), purpose as u64);
        let memory = match allocator.as_ref().map_or(Allocation::UseDefault, ask) {
            Allocation::At(memory) => {
                ring.source = allocator.clone().map(|allocator| (allocator, purpose));
                memory
            }
            Allocation::Refused => return Err(no_memory("the parent domain's allocator")),
            Allocation::UseDefault => {
                // SAFETY: the layout is not empty.
                let memory = unsafe { alloc::alloc(layout) };
                NonNull::new(memory).ok_or_else(|| no_memory("the process"))?
            }
        };
        (ring.slots, ring.capacity) = (memory.cast(), capacity);
        Ok(ring)
    }

    fn layout(capacity: u32) -> Option<Layout> {
        const { assert!(size_of::<T>() > 0) };
        Layout::array::<T>(capacity as usize).ok()
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    pub fn len(&self) -> u32 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn is_full(&self) -> bool {
        self.len == self.capacity
    }

    /// Returns the slot at `position` from the head. The position must be under the capacity.
    #[inline]
    fn slot(&self, position: u32) -> NonNull<T> {
        let to_end = self.capacity - self.head;
        let at = if position < to_end { self.head + position } else { position - to_end };
        // SAFETY: the head and the position are under the capacity, so `at` is too.
        unsafe { self.slots.add(at as usize) }
    }

    /// Adds to the back of a ring that is not full.
    #[inline]
    pub fn push(&mut self, value: T) {
        assert!(!self.is_full(), "the caller checks for room");
        // SAFETY: the slot after the last element is allocated and empty.
        unsafe { self.slot(self.len).write(value) };
        self.len += 1;
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        // SAFETY: the slot held an element, and no longer counts as holding one.
        self.vacate().map(|slot| unsafe { slot.read() })
    }

    /// Drops the first element in place.
    #[inline]
    pub fn discard(&mut self) {
        if let Some(slot) = self.vacate() {
            // SAFETY: the slot held an element, and no longer counts as holding one.
            unsafe { slot.drop_in_place() };
        }
    }

    /// Removes the first element from the count, and returns its slot.
    #[inline]
    fn vacate(&mut self) -> Option<NonNull<T>> {
        self.len = self.len.checked_sub(1)?;
        // SAFETY: the head is under the capacity.
        let slot = unsafe { self.slots.add(self.head as usize) };
        // Starting over when empty keeps a large, lightly used ring in its first pages.
        self.head = if self.len == 0 || self.head + 1 == self.capacity { 0 } else { self.head + 1 };
        Some(slot)
    }

    #[inline]
    pub fn get(&self, position: u32) -> Option<&T> {
        // SAFETY: positions under the length hold elements.
        (position < self.len).then(|| unsafe { self.slot(position).as_ref() })
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).map(|position| &self[position])
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        for _ in 0..self.len {
            if let Some(value) = self.pop().filter(&mut keep) {
                self.push(value);
            }
        }
    }

    /// Moves the elements into `larger`, which must have room, and replaces this ring with it.
    pub fn move_into(&mut self, mut larger: Self) {
        while let Some(value) = self.pop() {
            larger.push(value);
        }
        *self = larger;
    }

    pub fn clear(&mut self) {
        while self.pop().is_some() {}
    }
}

impl<T> Index<u32> for Ring<T> {
    type Output = T;

    #[inline]
    fn index(&self, position: u32) -> &T {
        self.get(position).expect("the position is within the ring")
    }
}

impl<T> IndexMut<u32> for Ring<T> {
    #[inline]
    fn index_mut(&mut self, position: u32) -> &mut T {
        assert!(position < self.len, "the position is within the ring");
        // SAFETY: positions under the length hold elements, and the ring is borrowed uniquely.
        unsafe { self.slot(position).as_mut() }
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        self.clear();
        let memory = self.slots.cast();
        match (&self.source, Self::layout(self.capacity)) {
            // SAFETY: `new` got the memory from this allocator for this purpose.
            (Some((allocator, purpose)), _) => unsafe { allocator.free(memory, *purpose as u64) },
            // SAFETY: `new` got the memory from the heap with this layout.
            (None, Some(layout)) if self.capacity > 0 => unsafe {
                alloc::dealloc(memory.as_ptr(), layout);
            },
            _ => {}
        }
    }
}

impl<T> fmt::Debug for Ring<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ring({} of {})", self.len, self.capacity)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_holds_across_the_wrap_a_retain_and_a_move() {
        let new = |capacity| Ring::<Box<u32>>::new(capacity, &None, Purpose::Cq).unwrap();
        let mut ring = new(4);
        for value in 0..7 {
            if ring.is_full() {
                assert_eq!(*ring.pop().unwrap(), value - 4);
            }
            ring.push(Box::new(value));
        }
        ring.retain(|value| **value != 4);
        ring.move_into(new(3));
        assert_eq!(ring.iter().map(|value| **value).collect::<Vec<_>>(), [3, 5, 6]);
        assert!(new(0).is_full() && new(0).pop().is_none());
    }
}

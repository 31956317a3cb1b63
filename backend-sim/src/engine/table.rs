//! Tables that store objects and check their handles.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use softverbs_api::{Error, ErrorKind, Result};

/// The index of the context that may name an object.
pub(crate) type Owner = u32;

/// A bounded set of objects. Outside the engine an object is named by a handle, whose generation
/// and owner are checked. Inside it is named by its index, which use counts keep valid.
#[derive(Debug)]
pub(crate) struct Table<T> {
    /// What the objects are called in messages.
    noun: &'static str,
    limit: u32,
    /// The first generation of every slot, so that handles of two tables seldom agree.
    salt: u32,
    slots: Vec<Slot<T>>,
    /// The free indexes, oldest first, so that numbers and keys made from them are reused late.
    free: VecDeque<u32>,
}

#[derive(Debug)]
struct Slot<T> {
    generation: u32,
    owner: Owner,
    value: Option<T>,
}

impl<T> Table<T> {
    /// This many indexes stay free before one is reused. No index reaches the limit plus this.
    pub const REUSE_DELAY: usize = 256;

    pub fn new(noun: &'static str, limit: u32, salt: u32) -> Self {
        Self { noun, limit, salt, slots: Vec::new(), free: VecDeque::new() }
    }

    /// Returns what the objects are called, and their number.
    pub fn noun_and_len(&self) -> (&'static str, usize) {
        (self.noun, self.len())
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Returns the index that the next insert will use. Fails with `ENOMEM` at the limit.
    pub fn next_index(&self) -> Result<u32> {
        if self.len() >= self.limit as usize {
            let why = format!("the limit of {} {}s is reached", self.limit, self.noun);
            return Err(Error::new(ErrorKind::Exhausted, why));
        }
        Ok(if self.free.len() > Self::REUSE_DELAY { self.free[0] } else { self.slots.len() as u32 })
    }

    /// Adds an object and returns its index.
    pub fn insert(&mut self, owner: Owner, value: T) -> Result<u32> {
        let (index, value) = (self.next_index()?, Some(value));
        match self.slots.get_mut(index as usize) {
            Some(slot) => {
                self.free.pop_front();
                (slot.owner, slot.value) = (owner, value);
            }
            None => self.slots.push(Slot { generation: self.salt, owner, value }),
        }
        Ok(index)
    }

    /// Takes out the object at a valid index.
    pub fn remove(&mut self, index: u32) -> T {
        let slot = &mut self.slots[index as usize];
        slot.generation = slot.generation.wrapping_add(1);
        self.free.push_back(index);
        slot.value.take().expect("only a live index is removed")
    }

    /// Returns the handle of the object at a valid index.
    pub fn handle(&self, index: u32) -> u64 {
        u64::from(self.generation(index)) << 32 | u64::from(index)
    }

    /// Returns a number that changes whenever the index is used again.
    pub fn generation(&self, index: u32) -> u32 {
        self.slots.get(index as usize).map_or(self.salt, |slot| slot.generation)
    }

    pub fn owner(&self, index: u32) -> Owner {
        self.slots[index as usize].owner
    }

    pub fn set_owner(&mut self, index: u32, owner: Owner) {
        self.slots[index as usize].owner = owner;
    }

    /// Returns the index of the object that `owner` names by `handle`. Fails with `EINVAL`.
    #[inline]
    pub fn find(&self, owner: Owner, handle: u64) -> Result<u32> {
        match self.slots.get(handle as u32 as usize) {
            Some(Slot { generation, owner: its, value: Some(_) })
                if *generation == (handle >> 32) as u32 && *its == owner =>
            {
                Ok(handle as u32)
            }
            _ => Err(self.unknown()),
        }
    }

    #[cold]
    fn unknown(&self) -> Error {
        let why = format!("the {} was destroyed, or belongs to another context", self.noun);
        Error::new(ErrorKind::InvalidInput, why)
    }

    /// Returns the object at `index`, which need not be valid.
    #[inline]
    pub fn get(&self, index: u32) -> Option<&T> {
        self.slots.get(index as usize)?.value.as_ref()
    }

    /// Returns the object at `index`, which need not be valid.
    #[inline]
    pub fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.slots.get_mut(index as usize)?.value.as_mut()
    }

    /// Returns the objects, in the order of their indexes.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(&self.slots).filter_map(|(index, slot)| Some((index, slot.value.as_ref()?)))
    }

    /// Returns the indexes of all objects.
    pub fn indexes(&self) -> Vec<u32> {
        self.iter().map(|(index, _)| index).collect()
    }

    /// Returns the handles of all objects of `owner`.
    pub fn owned_by(&self, owner: Owner) -> Vec<u64> {
        let owned = self.iter().filter(|(index, _)| self.owner(*index) == owner);
        owned.map(|(index, _)| self.handle(index)).collect()
    }
}

impl<T> Index<u32> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: u32) -> &T {
        self.get(index).expect("an object outlives those that hold its index")
    }
}

impl<T> IndexMut<u32> for Table<T> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        self.get_mut(index).expect("an object outlives those that hold its index")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_dies_with_its_object_even_when_the_index_comes_back() {
        let mut table = Table::new("thing", 1, 7);
        let first = table.insert(0, ()).unwrap();
        let handle = table.handle(first);
        assert_eq!(table.find(0, handle), Ok(first));
        assert!(table.find(1, handle).is_err());
        assert_eq!(table.insert(0, ()).unwrap_err().errno(), libc::ENOMEM);
        let mut index = first;
        for _ in 0..=Table::<()>::REUSE_DELAY {
            table.remove(index);
            index = table.insert(0, ()).unwrap();
        }
        assert_eq!(index, first);
        assert!(table.find(0, handle).is_err());
    }
}

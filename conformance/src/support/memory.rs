//! Memory that a case and a device may use at the same time.

use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;

use super::*;

pub(crate) const PAGE: usize = 4096;

/// Returns `len` bytes that depend on `seed`, are never 0, and do not repeat at any MTU.
pub(crate) fn pattern(seed: u8, len: usize) -> Vec<u8> {
    let period = (0..251).map(|at| ((at + usize::from(seed) * 37) % 251) as u8 + 1);
    let mut bytes = period.collect::<Vec<u8>>().repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

/// Zeroed memory that starts on a page. Clones share it.
#[derive(Clone)]
pub(crate) struct Memory {
    words: Rc<[AtomicU64]>,
    start: usize,
    pub(crate) len: usize,
}

impl Memory {
    pub(crate) fn new(len: usize) -> Self {
        let words: Rc<[AtomicU64]> = (0..(len + PAGE).div_ceil(8)).map(|_| 0.into()).collect();
        Self { start: words.as_ptr().addr().wrapping_neg() % PAGE, words, len }
    }

    /// Returns a view of `len` bytes of this memory, starting at `offset`.
    pub(crate) fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len && offset.is_multiple_of(8));
        Self { words: self.words.clone(), start: self.start + offset, len }
    }

    pub(crate) fn ptr(&self) -> *mut u8 {
        self.words.as_ptr().cast::<u8>().cast_mut().wrapping_add(self.start)
    }

    pub(crate) fn write(&self, offset: usize, data: &[u8]) {
        atomic_copy::store(&self.words, self.start + offset, data);
    }

    pub(crate) fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut data = vec![0; len];
        atomic_copy::load(&self.words, self.start + offset, &mut data);
        data
    }

    pub(crate) fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.read(offset, 8).try_into().expect("eight bytes"))
    }

    /// Requires that the memory holds `wanted` at `offset`.
    #[track_caller]
    pub(crate) fn holds(&self, offset: usize, wanted: &[u8]) {
        let found = self.read(offset, wanted.len());
        if found != wanted {
            let at = found.iter().zip(wanted).take_while(|(found, wanted)| found == wanted).count();
            panic!("byte {at} of {} is {}; wanted {}", wanted.len(), found[at], wanted[at]);
        }
    }

    /// Requires that nothing has written `len` bytes at `offset`.
    #[track_caller]
    pub(crate) fn untouched(&self, offset: usize, len: usize) {
        self.holds(offset, &vec![0; len]);
    }
}

/// Registered memory.
#[derive(Clone)]
pub(crate) struct Region {
    pub(crate) info: MrInfo,
    pub(crate) memory: Memory,
}

impl Region {
    pub(crate) fn sge(&self, offset: usize, len: usize) -> Sge {
        Sge { addr: self.info.iova + offset as u64, length: len as u32, lkey: self.info.lkey }
    }

    pub(crate) fn remote(&self, offset: usize) -> RemoteAddr {
        RemoteAddr::new(self.info.iova + offset as u64, self.info.rkey)
    }

    /// Writes the pattern of `seed` at `offset`, and returns an entry for those bytes.
    pub(crate) fn filled(&self, offset: usize, len: usize, seed: u8) -> Sge {
        self.write(offset, &pattern(seed, len));
        self.sge(offset, len)
    }

    /// Requires that the region holds the pattern of `seed` at `offset`.
    #[track_caller]
    pub(crate) fn has(&self, offset: usize, len: usize, seed: u8) {
        self.holds(offset, &pattern(seed, len));
    }
}

impl Deref for Region {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.memory
    }
}

impl Debug for Region {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.info.fmt(f)
    }
}

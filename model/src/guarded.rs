//! Memory for a device to use, with guard bytes on both sides that reveal an overrun.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use rand_core::{RngCore, SeedableRng};
use rand_pcg::Pcg32;
use softverbs_api::raw::{Iova, MrDesc, MrInfo, PdHandle, Sge, Verbs, atomic_copy};
use softverbs_api::{Access, RemoteAddr, Result};

const GUARD: usize = 16;
/// New memory and the guards are filled with this byte.
pub(crate) const BLANK: u8 = 0xa5;
const LONGEST: usize = 1 << 17;

/// Returns `len` random bytes, which differ for each `name`.
pub(crate) fn pattern(name: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; 2 * LONGEST];
        Pcg32::seed_from_u64(0).fill_bytes(&mut noise);
        noise
    });
    &NOISE[name * 509 % LONGEST..][..len]
}

/// A buffer between two guards. Its owner must drop it only after the context with which it is
/// registered.
pub(crate) struct GuardedMemory {
    words: Vec<AtomicU64>,
    len: usize,
    /// Whether a device may access the memory while this thread does.
    concurrent: bool,
}

impl GuardedMemory {
    pub fn new(len: usize, concurrent: bool) -> Self {
        let count = (len + 2 * GUARD).div_ceil(8);
        let mut words = Vec::<AtomicU64>::with_capacity(count);
        // SAFETY: there is room for `count` words, and any bytes make a word.
        unsafe {
            words.as_mut_ptr().write_bytes(BLANK, count);
            words.set_len(count);
        }
        Self { words, len, concurrent }
    }

    fn start(&self) -> *mut u8 {
        self.words.as_ptr().cast_mut().cast()
    }

    /// Registers the memory between the guards. With `shared`, the emulator accesses it with atomic
    /// copies.
    pub fn register(
        &self,
        verbs: &dyn Verbs,
        pd: PdHandle,
        access: Access,
        shared: bool,
    ) -> Result<MrInfo> {
        let desc = MrDesc::new(self.start().wrapping_add(GUARD), self.len, access);
        // SAFETY: the words are atomics and outlive the context. The program reads only copies of
        // them.
        unsafe { verbs.reg_mr(pd, &desc.iova(Iova::Any).shared(shared || self.concurrent)) }
    }

    pub fn write(&self, data: &[u8]) {
        assert!(data.len() <= self.len);
        if self.concurrent {
            return atomic_copy::store(&self.words, GUARD, data);
        }
        // SAFETY: the range is within the words, which are cells that no other thread uses.
        unsafe { self.start().add(GUARD).copy_from_nonoverlapping(data.as_ptr(), data.len()) }
    }

    /// Returns a copy of the contents, or `None` if a guard byte has changed.
    pub fn read(&self) -> Option<Vec<u8>> {
        let mut all = vec![0; self.len + 2 * GUARD];
        if self.concurrent {
            atomic_copy::load(&self.words, 0, &mut all);
        } else {
            // SAFETY: as in `write`.
            unsafe { self.start().copy_to_nonoverlapping(all.as_mut_ptr(), all.len()) }
        }
        let intact = all[..GUARD] == [BLANK; GUARD] && all[GUARD + self.len..] == [BLANK; GUARD];
        all.truncate(GUARD + self.len);
        all.drain(..GUARD);
        intact.then_some(all)
    }
}

/// Guarded memory that is registered as one region on a simulated device.
pub(crate) struct Buffer {
    pub memory: GuardedMemory,
    mr: MrInfo,
}

impl Buffer {
    pub fn new(verbs: &dyn Verbs, pd: PdHandle, len: usize, access: Access) -> Result<Self> {
        // A region cannot be empty.
        let memory = GuardedMemory::new(len.max(1), false);
        Ok(Self { mr: memory.register(verbs, pd, access, len.is_multiple_of(3))?, memory })
    }

    pub fn sge(&self, from: usize, to: usize) -> Sge {
        Sge { addr: self.mr.iova + from as u64, length: (to - from) as u32, lkey: self.mr.lkey }
    }

    pub fn remote(&self) -> RemoteAddr {
        RemoteAddr::new(self.mr.iova, self.mr.rkey)
    }

    pub fn starts_with(&self, data: &[u8]) -> bool {
        self.memory.read().is_some_and(|bytes| bytes.starts_with(data))
    }

    /// Returns whether the guards, and all bytes from `offset` on, are unwritten.
    pub fn is_blank_from(&self, offset: usize) -> bool {
        self.memory.read().is_some_and(|bytes| bytes[offset..] == vec![BLANK; bytes.len() - offset])
    }
}

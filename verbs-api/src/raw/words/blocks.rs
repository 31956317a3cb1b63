//! Copies of eight words at a time, which the compiler will not make of atomics.
//!
//! To the language each is eight relaxed loads or stores, since the processor never splits an
//! aligned 16-byte move within a word. Both functions copy from the start, leave what does not fill
//! a block, and give the number of words that they have copied.

use std::arch::asm;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const BLOCK: usize = 8;

/// Copies a block, with these two instructions.
macro_rules! copy {
    ($load:literal $from:expr, $store:literal $to:expr) => {
        asm!(
            concat!($load, " {a}, [{from}]"),
            concat!($load, " {b}, [{from} + 16]"),
            concat!($store, " [{to}], {a}"),
            concat!($store, " [{to} + 16], {b}"),
            concat!($load, " {a}, [{from} + 32]"),
            concat!($load, " {b}, [{from} + 48]"),
            concat!($store, " [{to} + 32], {a}"),
            concat!($store, " [{to} + 48], {b}"),
            from = in(reg) $from,
            to = in(reg) $to,
            a = out(xmm_reg) _,
            b = out(xmm_reg) _,
            options(nostack, preserves_flags),
        )
    };
}

/// How many of `len` words come before a 16-byte boundary, and how many then fill blocks.
#[inline]
fn split(words: &[AtomicU64], len: usize) -> (usize, usize) {
    let lead = (words.as_ptr().addr() / 8 % 2).min(len);
    (lead, (len - lead) / BLOCK * BLOCK)
}

#[inline]
pub fn load(words: &[AtomicU64], out: &mut [[u8; 8]]) -> usize {
    let (lead, whole) = split(words, words.len().min(out.len()));
    if lead > 0 {
        out[0] = words[0].load(Relaxed).to_ne_bytes();
    }
    for at in (lead..lead + whole).step_by(BLOCK) {
        // SAFETY: a block at `at` lies within both, and in `words` it is aligned.
        unsafe { copy!("movaps" words.as_ptr().add(at), "movups" out.as_mut_ptr().add(at)) };
    }
    lead + whole
}

#[inline]
pub fn store(words: &[AtomicU64], data: &[[u8; 8]]) -> usize {
    let (lead, whole) = split(words, words.len().min(data.len()));
    if lead > 0 {
        words[0].store(u64::from_ne_bytes(data[0]), Relaxed);
    }
    for at in (lead..lead + whole).step_by(BLOCK) {
        // SAFETY: as for `load`, and atomics may be written through a shared reference.
        unsafe { copy!("movups" data.as_ptr().add(at), "movaps" words.as_ptr().add(at)) };
    }
    lead + whole
}

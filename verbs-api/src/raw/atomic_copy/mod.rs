//! Byte copies to and from memory that the CPU and an emulated device access at the same time.
//!
//! A plain copy would be a data race, and so would atomic accesses of mixed sizes. Both sides
//! therefore use only aligned 64-bit atomics, or wider moves that behave like them.
//!
//! [`store`] writes the last byte last, with release ordering, and [`load`] ends with an acquire
//! fence. A reader that sees the end of a message therefore sees all of it.

#[cfg(all(target_arch = "x86_64", target_feature = "sse2", not(miri)))]
mod blocks;
#[cfg(not(all(target_arch = "x86_64", target_feature = "sse2", not(miri))))]
mod blocks {
    use std::sync::atomic::AtomicU64;

    pub fn load(_: &[AtomicU64], _: &mut [[u8; 8]]) -> usize {
        0
    }

    pub fn store(_: &[AtomicU64], _: &[[u8; 8]]) -> usize {
        0
    }
}

use std::sync::atomic::{AtomicU64, Ordering, fence};

/// Copies the bytes that start at byte `offset` of `words` into `out`.
///
/// # Panics
///
/// Panics if the range extends past the end of `words`.
pub fn load(words: &[AtomicU64], offset: usize, out: &mut [u8]) {
    let bytes = |word: &AtomicU64| word.load(Ordering::Relaxed).to_ne_bytes();
    let (head, rest) = out.split_at_mut(head_len(offset, out.len()));
    if !head.is_empty() {
        head.copy_from_slice(&bytes(&words[offset / 8])[offset % 8..][..head.len()]);
    }
    let (body, tail) = rest.as_chunks_mut::<8>();
    let (whole, after) = words[offset.div_ceil(8)..].split_at(body.len());
    let done = blocks::load(whole, body);
    for (chunk, word) in body.iter_mut().zip(whole).skip(done) {
        *chunk = bytes(word);
    }
    if !tail.is_empty() {
        tail.copy_from_slice(&bytes(&after[0])[..tail.len()]);
    }
    fence(Ordering::Acquire);
}

/// Copies `data` into `words`, starting at byte `offset`. No other byte is changed.
///
/// # Panics
///
/// Panics if the range extends past the end of `words`.
pub fn store(words: &[AtomicU64], offset: usize, data: &[u8]) {
    let (head, rest) = data.split_at(head_len(offset, data.len()));
    if !head.is_empty() {
        store_part(&words[offset / 8], offset % 8, head);
    }
    let (body, tail) = rest.as_chunks::<8>();
    let (whole, after) = words[offset.div_ceil(8)..].split_at(body.len());
    if let Some((last, others)) = body.split_last() {
        let done = blocks::store(whole, others);
        for (chunk, word) in others.iter().zip(whole).skip(done) {
            word.store(u64::from_ne_bytes(*chunk), Ordering::Relaxed);
        }
        whole[others.len()].store(u64::from_ne_bytes(*last), Ordering::Release);
    }
    if !tail.is_empty() {
        store_part(&after[0], 0, tail);
    }
}

/// Returns how many of the `len` bytes at `offset` lie before the first word boundary.
fn head_len(offset: usize, len: usize) -> usize {
    (offset.wrapping_neg() % 8).min(len)
}

fn store_part(word: &AtomicU64, at: usize, data: &[u8]) {
    word.update(Ordering::Release, Ordering::Relaxed, |old| {
        let mut bytes = old.to_ne_bytes();
        bytes[at..][..data.len()].copy_from_slice(data);
        u64::from_ne_bytes(bytes)
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_copies_exactly_its_bytes() {
        for offset in 0..=160 {
            for len in 0..=160 - offset {
                let words = [const { AtomicU64::new(u64::MAX) }; 20];
                let data: Vec<u8> = (0..len as u8).collect();
                store(&words, offset, &data);
                let (mut all, mut expected, mut back) = ([0; 160], [0xff; 160], vec![0; len]);
                expected[offset..][..len].copy_from_slice(&data);
                load(&words, 0, &mut all);
                load(&words, offset, &mut back);
                assert_eq!((all, back), (expected, data));
            }
        }
    }
}

//! A full payload's share in its ICRC, taken while it is copied.
//!
//! The copy waits for the cache and the CRC for the multiplier, so together they take little longer
//! than either.

use crc32fast::Hasher;

use super::polynomial::Field;
use crate::wire::MAX_PAYLOAD;

/// The CRC register after [`MAX_PAYLOAD`] bytes, had it started at zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sum(u32);

impl Sum {
    /// Whether [`copy`](Self::copy) is quicker on this processor than a copy and then a CRC.
    #[inline]
    pub fn is_quick() -> bool {
        #[cfg(target_arch = "x86_64")]
        return is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("vpclmulqdq");
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    /// Fills `to`, and gives the sum of what it then holds.
    ///
    /// # Safety
    ///
    /// As many bytes are readable at `from`.
    pub unsafe fn copy(from: *const u8, to: &mut [u8; MAX_PAYLOAD]) -> Self {
        #[cfg(target_arch = "x86_64")]
        if Self::is_quick() {
            // SAFETY: the caller's contract, and the processor has the features.
            return Self::of(&unsafe { wide::copy_and_fold(from, to) });
        }
        // SAFETY: the caller's contract, and `to` is borrowed uniquely.
        unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), MAX_PAYLOAD) };
        Self::of(to)
    }

    fn of(bytes: &[u8]) -> Self {
        // A CRC-32 is the inverse of its register.
        let mut hasher = Hasher::new_with_initial(!0);
        hasher.update(bytes);
        Self(!hasher.finalize())
    }

    /// The CRC of the payload and of what comes before it, whose CRC is `before`.
    #[inline]
    pub(super) fn after(self, before: u32) -> u32 {
        // A register acts as if it were added to the next four bytes.
        static REGISTER: Field<4> = Field::before(MAX_PAYLOAD as isize);
        !(REGISTER.of((!before).to_le_bytes()) ^ self.0)
    }
}

#[cfg(target_arch = "x86_64")]
mod wide {
    use std::arch::x86_64::{
        __m512i, _mm512_clmulepi64_epi128, _mm512_set4_epi64, _mm512_setzero_si512,
        _mm512_storeu_si512, _mm512_xor_si512,
    };

    use super::MAX_PAYLOAD;
    use crate::wire::icrc::polynomial::shift;

    /// The bytes in a register, and the registers that work side by side.
    const WIDTH: usize = 64;
    const STREAMS: usize = 4;

    /// Copies a payload, and gives a short one that has the same sum.
    ///
    /// # Safety
    ///
    /// A full payload is readable at `from`.
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    pub unsafe fn copy_and_fold(from: *const u8, to: &mut [u8; MAX_PAYLOAD]) -> [u8; WIDTH] {
        let mut streams = [_mm512_setzero_si512(); STREAMS];
        for round in (0..MAX_PAYLOAD).step_by(STREAMS * WIDTH) {
            for (nth, stream) in streams.iter_mut().enumerate() {
                let at = round + nth * WIDTH;
                // SAFETY: a round divides the payload, so a register's width at `at` lies in both.
                let next = unsafe {
                    let next = load_once(from.add(at));
                    _mm512_storeu_si512(to.as_mut_ptr().add(at).cast(), next);
                    next
                };
                *stream = fold::<{ STREAMS * WIDTH }>(*stream, next);
            }
        }
        let [first, rest @ ..] = streams;
        let last = rest.into_iter().fold(first, |earlier, next| fold::<WIDTH>(earlier, next));
        // SAFETY: a register is that many plain bytes.
        unsafe { std::mem::transmute::<__m512i, [u8; WIDTH]>(last) }
    }

    /// A C program may change its memory while a peer reads it, so the copy and the sum must come
    /// from one load. The compiler would be free to make two.
    ///
    /// # Safety
    ///
    /// A register's width is readable at `from`.
    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn load_once(from: *const u8) -> __m512i {
        let value;
        // SAFETY: the caller's contract.
        unsafe {
            std::arch::asm!(
                "vmovdqu64 {value}, [{from}]",
                from = in(reg) from,
                value = out(zmm_reg) value,
                options(nostack, preserves_flags, readonly),
            );
        }
        value
    }

    /// Adds to `next` what has the same effect on a CRC as `earlier`, which lies `BYTES` before it.
    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    fn fold<const BYTES: usize>(earlier: __m512i, next: __m512i) -> __m512i {
        // The first half of each 16 bytes lies 8 further back, and a product comes out 4 too early.
        let first = const { (shift(BYTES as isize + 4) as i64) << 1 };
        let second = const { (shift(BYTES as isize - 4) as i64) << 1 };
        let factors = _mm512_set4_epi64(second, first, second, first);
        let moved = _mm512_xor_si512(
            _mm512_clmulepi64_epi128::<0x00>(earlier, factors),
            _mm512_clmulepi64_epi128::<0x11>(earlier, factors),
        );
        _mm512_xor_si512(moved, next)
    }
}

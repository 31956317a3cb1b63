//! Packet sequence numbers.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};

use super::MASK_24;

/// A 24-bit packet sequence number, which wraps.
///
/// It has no `Ord`, because "before" has a meaning only within half of the sequence space.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Psn(u32);

impl Psn {
    /// Half the sequence space, which is the most packets that may be outstanding.
    pub const WINDOW: u32 = 1 << 23;

    /// Makes a PSN from the low 24 bits of `value`.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    #[inline]
    pub const fn next(self) -> Self {
        Self::new(self.0 + 1)
    }

    #[inline]
    pub const fn prev(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }

    /// Returns the steps forward from `earlier` to `self`, in `0..1 << 24`.
    #[inline]
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & MASK_24
    }

    /// Returns the signed distance from `other` to `self`, in `-WINDOW..WINDOW`.
    #[inline]
    pub const fn diff(self, other: Self) -> i32 {
        (self.since(other) << 8).cast_signed() >> 8
    }

    /// Returns whether `self` is in the half of the space behind `other`, where duplicates are.
    #[inline]
    pub const fn is_before(self, other: Self) -> bool {
        self.diff(other) < 0
    }

    /// Returns whether `self` is in the half of the space ahead of `other`.
    #[inline]
    pub const fn is_after(self, other: Self) -> bool {
        self.diff(other) > 0
    }
}

impl Add<u32> for Psn {
    type Output = Self;

    #[inline]
    fn add(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }
}

impl AddAssign<u32> for Psn {
    #[inline]
    fn add_assign(&mut self, packets: u32) {
        *self = *self + packets;
    }
}

impl Sub<u32> for Psn {
    type Output = Self;

    #[inline]
    fn sub(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_sub(packets))
    }
}

impl fmt::Display for Psn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

impl fmt::Debug for Psn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Psn({self})")
    }
}

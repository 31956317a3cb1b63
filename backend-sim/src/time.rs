//! The engine's notion of time, which its caller supplies.

use std::ops::{Add, Sub};
use std::time::Duration;

/// Nanoseconds since the network started, on a real or a simulated clock. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Time(pub u64);

impl Time {
    pub const ZERO: Self = Self(0);

    /// The earlier of two deadlines, where `None` is never.
    #[inline]
    pub fn earliest(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        match (a, b) {
            (Some(a), Some(b)) => Some(a.min(b)),
            _ => a.or(b),
        }
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(nanos(span)))
    }
}

impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// The nanoseconds in `span`, or as many as fit.
#[inline]
pub(crate) fn nanos(span: Duration) -> u64 {
    span.as_secs().saturating_mul(1_000_000_000).saturating_add(span.subsec_nanos().into())
}

/// The specification's encoding of a timeout, in nanoseconds: 4.096 µs × 2 to the power `code`,
/// which has 5 bits.
#[inline]
pub(crate) fn ib_timeout(code: u8) -> u64 {
    4096 << (code & 31)
}

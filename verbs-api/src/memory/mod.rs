//! Registered memory.
//!
//! A request in flight never borrows its buffers, because `mem::forget` would defeat any guard that
//! ends the borrow. A request either owns its buffers, or shares them through a type that tolerates
//! what the device does to them.

mod adopted;
mod buf;
mod buffers;
mod device;
mod foreign;
mod frozen;
mod region;
mod shared;

use std::ops::{Bound, Range, RangeBounds};

pub use buf::{Buf, BufPool};
pub use buffers::{Buffer, Buffers, Writable};
pub(crate) use buffers::{BufferUse, Sges};
pub use device::DeviceMemory;
pub use foreign::ForeignRegion;
pub use frozen::FrozenBuf;
pub use shared::SharedRegion;

use crate::Result;

/// Converts `range` to offsets, and fails unless it lies within `len` bytes.
fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&at) => at as u128,
        Bound::Excluded(&at) => at as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&at) => at as u128 + 1,
        Bound::Excluded(&at) => at as u128,
        Bound::Unbounded => len as u128,
    };
    if start > end || end > len as u128 {
        return Err(invalid!("", "the range {start}..{end} is not within {len} bytes"));
    }
    Ok(start as usize..end as usize)
}

//! Registered memory that the program maps itself.

use memmap2::MmapMut;
use softverbs::{Access, Error, ErrorKind, Pd, Result, SharedRegion};

/// Maps `len` bytes, and hands them over to a region. They are unmapped when nothing uses them.
#[allow(unsafe_code)]
pub fn map(pd: &Pd, len: usize, access: Access) -> Result<SharedRegion> {
    let refused = |error| Error::new(ErrorKind::Exhausted, format!("cannot map {len} B: {error}"));
    let mut map = MmapMut::map_anon(len).map_err(refused)?;
    // SAFETY: the mapping is writable, stays in place when it moves, and has no other user.
    unsafe { pd.adopt(map.as_mut_ptr(), len, access, map) }
}

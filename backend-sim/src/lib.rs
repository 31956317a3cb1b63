//! The RoCEv2 emulator of softverbs.

// Reachable for fuzz targets and tests only: no part of the stable API.
#[doc(hidden)]
pub mod wire;

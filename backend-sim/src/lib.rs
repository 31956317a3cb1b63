//! The RoCEv2 emulator of softverbs.

// Reachable for fuzz targets and tests only: no part of the stable API.
#[doc(hidden)]
pub mod wire;

#[allow(dead_code)]
mod counters;
#[allow(dead_code)]
mod engine;
#[allow(dead_code)]
mod limits;
#[allow(dead_code)]
mod signal;
#[allow(dead_code)]
mod time;

pub use counters::{Counters, DropReason};
pub use limits::Limits;

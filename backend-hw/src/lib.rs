//! The softverbs backend for real RDMA devices, over libibverbs and librdmacm.
//!
//! Applications reach it through the `hw` feature of the `softverbs` crate. The two libraries are
//! loaded when first needed, so one binary runs with or without them; the `rdma-sys` feature links
//! them instead.
//!
//! The backend adds no rules of its own to the device's. It checks only what C would crash on:
//! stale handles, and calls that an object's type or state gives no meaning.

#[macro_use]
mod driver;

mod cm;
mod device;
mod failure;
mod library;
mod provider;
mod wait;

pub use provider::provider;

//! The softverbs backend for real RDMA devices, over libibverbs and librdmacm.
//!
//! Applications reach it through the `hw` feature of the `softverbs` crate. The two libraries are
//! loaded when first needed, so one binary runs with or without them. The `rdma-sys` feature links
//! them instead.
//!
//! The backend leaves the rules of verbs to the device. It refuses a call itself only if the handle
//! is stale, or if the device's driver would crash, corrupt memory or give a misleading error.

#[macro_use]
mod ffi;

mod cm;
mod device;
mod driver;
mod failure;
mod library;
mod provider;
#[cfg(test)]
mod tests;
mod wait;

pub use provider::provider;

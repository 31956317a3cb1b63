//! Types, backend traits and the safe layer of softverbs.
//!
//! Applications depend on the `softverbs` crate, which re-exports this one and adds the backends.
//! This crate does no I/O of its own: a backend implements the traits of [`raw`], and everything
//! else is written once on top of them.

#[macro_use]
mod macros;

mod error;
mod host;
pub mod raw;
pub mod transition;
mod types;

pub use error::{Error, ErrorKind, Result};
pub use host::{Barrier, Host, JoinHandle, Receiver, Sender};
pub use types::*;

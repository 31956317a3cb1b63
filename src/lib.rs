//! RDMA programming that needs no RDMA hardware.
//!
//! One API runs on a RoCEv2 emulator and on real NICs. Everything starts from a [`Host`]: a machine
//! with RDMA devices. A program gets its own from [`from_env`], so that whoever runs it chooses the
//! backend. A test makes as many as it likes from a `sim::Network`.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `sim` (default) | the emulator, as `softverbs::sim` |
//! | `hw` | real devices, through libibverbs and librdmacm loaded at run time |
//! | `rdma-sys` | `hw`, with those libraries linked at build time |
//! | `proptest` | random operation sequences and faults, as `softverbs::model` |
//! | `tokio` | an `_async` twin of each call that waits |

mod backend;
#[cfg(all(doctest, feature = "sim"))]
mod manual;

pub use backend::{Backend, from_env};
pub use softverbs_api::*;
#[cfg(feature = "proptest")]
#[doc(inline)]
pub use softverbs_model as model;
#[cfg(feature = "sim")]
#[doc(inline)]
pub use softverbs_sim as sim;

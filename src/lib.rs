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
//! | `tokio` | an `_async` twin of each call that waits |

mod backend;

pub use backend::{Backend, from_env};
pub use softverbs_api::*;
#[cfg(feature = "sim")]
#[doc(inline)]
pub use softverbs_sim as sim;

/// Runs the programs of the manual as tests.
#[cfg(all(doctest, feature = "sim"))]
#[doc = include_str!("../docs/programming.md")]
#[doc = concat!("```\n", include_str!("../examples/hello.rs"), "```")]
struct Programming;

#[cfg(all(doctest, feature = "sim"))]
#[doc = include_str!("../docs/networks.md")]
struct NetworksPage;

#[cfg(all(doctest, feature = "sim"))]
#[doc = include_str!("../docs/simulation.md")]
struct SimulationPage;

//! The backend traits, for those who write a backend or need what the safe layer does not offer.
//!
//! A [`Provider`] is one machine's RDMA stack, [`Verbs`] one open device and [`Cm`] the kernel's
//! half of connection management. All three are object-safe and deal in opaque handles. No method
//! waits for a peer except [`Provider::wait`], which is what lets a simulation own the clock.
//!
//! A backend validates every handle: a stale or foreign one gets `EINVAL`. So only the calls that
//! hand memory to the device are `unsafe`.

mod cm;
mod desc;
mod handle;
mod managed;
mod provider;
mod reply;
mod verbs;
pub mod words;
mod work;

pub use cm::*;
pub use desc::*;
pub use handle::*;
// Reachable for the C libraries only: no part of the stable API.
#[doc(hidden)]
pub use managed::{ManagedId, OwnQp};
pub use provider::*;
pub use reply::reply_address;
pub use verbs::*;
pub use work::*;

use crate::{Error, ErrorKind, Result};

/// The answer of a trait method that a backend has not implemented.
fn unsupported<T>(verb: &'static str) -> Result<T> {
    Err(Error::new(ErrorKind::Unsupported, "this backend does not support it").in_verb(verb))
}

//! Plain value types that the backend traits and the safe API share.
//!
//! Enum values and flag bits are those of the C libraries. Integers are in host byte order.

mod address;
mod addrinfo;
mod cm;
mod completion;
mod device;
mod event;
mod flow;
mod memory;
mod qp;

pub use address::*;
pub use addrinfo::*;
pub use cm::*;
pub use completion::*;
pub use device::*;
pub use event::*;
pub use flow::*;
pub use memory::*;
pub use qp::*;

//! Conversions, in both directions, between the C structures and the types of `softverbs-api`.
//!
//! Plain values convert with `From` on a reference: `ibv_ah_attr::from(&attr)` and
//! `AhAttr::from(&c_attr)`, and likewise for device, port and SRQ attributes, GIDs and their
//! entries, QP capacities, ECE options, UD parameters and completions. A conversion that follows
//! pointers or can fail is a function of this module.

#[macro_use]
mod field;

mod cm;
mod device;
mod flow;
mod qp;
mod socket;
mod work;

pub use cm::*;
pub use field::{read_text, write_text};
pub use flow::*;
pub use qp::*;
pub use socket::*;
pub use work::*;

use softverbs_api::{Error, ErrorKind};

fn invalid(why: impl Into<std::borrow::Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidInput, why)
}

fn unsupported(why: String) -> Error {
    Error::new(ErrorKind::Unsupported, why)
}

//! Helpers for calling the raw traits, which cases need in order to use wrong keys and stale
//! handles.
//!
//! The `unsafe` code of these helpers is in [`device`] and [`system`]. If a call that must succeed
//! fails, it panics at the line of the case. Its `try_` form returns the result instead.

mod checks;
mod cm;
mod device;
mod end;
mod features;
mod memory;
mod results;
mod system;

use std::fmt::Debug;

pub(crate) use softverbs_api::raw::*;
pub(crate) use softverbs_api::{
    Access, AhAttr, AsyncEventKind, DeviceCaps, Error, ErrorKind, GRH_LEN, Mtu, QpAttr, QpCap,
    QpState, QpType, RemoteAddr, SendFlags, SendOps, WcFlags, WcOpcode, WcStatus,
};

pub(crate) use self::{
    checks::*, cm::*, device::*, end::*, features::*, memory::*, results::*, system::*,
};
pub(crate) use crate::case::{need, skip};
pub(crate) use crate::deviations::fail_unless_known;
pub(crate) use crate::rig::{QUIET_PERIOD, WAIT_LIMIT, wait_for};
pub(crate) use crate::{Host, Rig};
pub(crate) use libc::{EBUSY, EINVAL, ENOMEM, EOPNOTSUPP};

/// The length of a message that is too long for a device to deliver inside its completion.
///
/// mlx5 can put up to 64 bytes in a CQE. Its library then copies them to the address in the
/// receive, and nothing checks the key (`copy_to_scat`). A case about a bad receive sends this many
/// bytes.
pub(crate) const LONGER_THAN_A_CQE: usize = 128;

/// Returns a key that resembles `key`, but that no region has.
pub(crate) fn wrong_key(key: u32) -> u32 {
    key ^ 0x005a_5a00
}

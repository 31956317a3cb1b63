//! Short ways to drive the raw traits, which cases need for wrong keys and stale objects.
//!
//! All of the suite's `unsafe` is in [`device`] and [`system`]. A call that must work panics at the
//! line of the case if it does not; its `try_` form gives the result.

mod checks;
mod cm;
mod device;
mod end;
mod memory;
mod system;

use std::fmt::Debug;
use std::io;

pub(crate) use softverbs_api::raw::*;
pub(crate) use softverbs_api::{
    Access, AhAttr, AsyncEventKind, DeviceCaps, Error, GRH_LEN, Mtu, QpAttr, QpCap, QpState,
    QpType, RemoteAddr, SendFlags, SendOps, WcFlags, WcOpcode, WcStatus,
};

pub(crate) use self::{checks::*, cm::*, device::*, end::*, memory::*, system::*};
pub(crate) use crate::case::need;
pub(crate) use crate::rig::{PATIENCE, QUIET};
pub(crate) use crate::{Host, Rig};
pub(crate) use libc::{EBUSY, EINVAL, ENOMEM, EOPNOTSUPP};

/// Requires that a call failed with one of `errnos`.
#[track_caller]
pub(crate) fn refused<T: Debug>(result: Result<T, impl Into<Error>>, errnos: &[i32]) {
    let wanted = || {
        let names = errnos.iter().map(|errno| io::Error::from_raw_os_error(*errno).to_string());
        names.collect::<Vec<_>>().join(" or ")
    };
    match result.map_err(Into::into) {
        Ok(_) => panic!("the call succeeded; wanted {}", wanted()),
        Err(error) => {
            let errno = error.errno();
            assert!(errnos.contains(&errno), "got errno {errno} ({error}); wanted {}", wanted());
        }
    }
}

/// Requires that a post stopped at request `index`, with one of `errnos`.
#[track_caller]
pub(crate) fn refused_at(result: Result<(), BadWr>, index: usize, errnos: &[i32]) {
    let stopped = result.as_ref().err().map(|bad| bad.index);
    refused(result, errnos);
    assert_eq!(stopped, Some(index), "the first request that was not posted");
}

/// The outcome of a call to a feature that has no capability flag. `EOPNOTSUPP` skips the case.
#[track_caller]
pub(crate) fn offered<T>(result: Result<T, Error>, what: &str) -> T {
    need(!result.as_ref().is_err_and(|error| error.errno() == EOPNOTSUPP), what);
    result.expect(what)
}

/// Skips the case unless the devices have one of `caps`.
pub(crate) fn need_caps(rig: &Rig, caps: DeviceCaps) {
    need([&rig.a, &rig.b].iter().all(|host| host.attr.caps.intersects(caps)), caps);
}

/// Skips the case unless the devices have atomics.
pub(crate) fn need_atomics(rig: &Rig) {
    need(rig.b.attr.atomic_cap != softverbs_api::AtomicCap::NONE, "atomics");
}

/// A key that no region has, though it looks like `key`.
pub(crate) fn wrong(key: u32) -> u32 {
    key ^ 0x005a_5a00
}

//! Checks of the result of a call, and of the status of a completion.

use std::io;

use super::*;

/// Requires that a call failed with one of `errnos`.
#[track_caller]
pub(crate) fn refused<T: Debug>(result: Result<T, impl Into<Error>>, errnos: &[i32]) {
    let wanted = || Vec::from_iter(errnos.iter().copied().map(errno_name)).join(" or ");
    match result.map_err(Into::into) {
        Ok(_) => panic!("the call succeeded; wanted {}", wanted()),
        Err(error) if errnos.contains(&error.errno()) => {}
        Err(error) => {
            panic!("the call gave {}; wanted {}\n{error}", errno_name(error.errno()), wanted())
        }
    }
}

fn errno_name(errno: i32) -> String {
    match errno {
        EBUSY => "EBUSY".into(),
        EINVAL => "EINVAL".into(),
        ENOMEM => "ENOMEM".into(),
        EOPNOTSUPP => "EOPNOTSUPP".into(),
        _ => io::Error::from_raw_os_error(errno).to_string(),
    }
}

/// Requires that `status`, of a completion from `queue`, is one of `wanted`.
///
/// If the device is known to report another error than the wanted one, the case goes on.
#[track_caller]
pub(crate) fn check_status(
    queue: Queue,
    status: WcStatus,
    wanted: &[WcStatus],
    details: impl FnOnce() -> String,
) {
    if !wanted.contains(&status) {
        let names = Vec::from_iter(wanted.iter().map(WcStatus::to_string)).join(" or ");
        let message = format!("a {} ended {status}; wanted {names}\n{}", queue.name(), details());
        assert!(status != WcStatus::SUCCESS && wanted != [WcStatus::SUCCESS], "{message}");
        fail_unless_known(&message);
    }
}

/// The work queue that a completion belongs to.
#[derive(Clone, Copy)]
pub(crate) enum Queue {
    Send,
    Receive,
}

impl Queue {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Receive => "receive",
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

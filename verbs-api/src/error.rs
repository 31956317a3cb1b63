//! The error type that every call returns.

use std::borrow::Cow;
use std::{fmt, io};

use crate::{RejectReason, WcStatus};

/// The result of a softverbs call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an [`Error`]. [`Error::errno`] is more specific, and is the errno that hardware
/// would report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, or the object's state, does not allow the call (`EINVAL`).
    InvalidInput,
    /// A queue or table is full, or a memory limit was reached (`ENOMEM`).
    Exhausted,
    /// The object is still in use (`EBUSY`).
    Busy,
    /// The backend or device lacks the feature (`EOPNOTSUPP`).
    Unsupported,
    /// There is no such device, library or entry (`ENODEV`, `ENOENT`).
    NotFound,
    /// The address and port are already in use (`EADDRINUSE`).
    AddrInUse,
    /// No device has the address (`EADDRNOTAVAIL`).
    AddrNotAvailable,
    /// The peer cannot be reached (`EHOSTUNREACH`).
    Unreachable,
    /// The timeout expired (`ETIMEDOUT`).
    TimedOut,
    /// The peer refused the connection (`ECONNREFUSED`).
    Rejected(RejectReason),
    /// The connection has ended (`ECONNRESET`).
    Disconnected,
    /// A work request completed with this status (`EIO`).
    Completion(WcStatus),
    /// Every thread of a simulation is blocked, and no pending event could wake one (`EDEADLK`).
    Deadlock,
    /// No other kind applies. [`Error::errno`] identifies the failure.
    Other,
}

/// The kinds that correspond to exactly one errno.
const ERRNOS: [(ErrorKind, i32); 11] = [
    (ErrorKind::InvalidInput, libc::EINVAL),
    (ErrorKind::Exhausted, libc::ENOMEM),
    (ErrorKind::Busy, libc::EBUSY),
    (ErrorKind::Unsupported, libc::EOPNOTSUPP),
    (ErrorKind::NotFound, libc::ENODEV),
    (ErrorKind::AddrInUse, libc::EADDRINUSE),
    (ErrorKind::AddrNotAvailable, libc::EADDRNOTAVAIL),
    (ErrorKind::Unreachable, libc::EHOSTUNREACH),
    (ErrorKind::TimedOut, libc::ETIMEDOUT),
    (ErrorKind::Disconnected, libc::ECONNRESET),
    (ErrorKind::Deadlock, libc::EDEADLK),
];

impl ErrorKind {
    fn errno(self) -> i32 {
        match self {
            Self::Rejected(_) => libc::ECONNREFUSED,
            kind => ERRNOS.iter().find(|row| row.0 == kind).map_or(libc::EIO, |row| row.1),
        }
    }

    fn of(errno: i32) -> Self {
        match errno {
            libc::ENOENT => Self::NotFound,
            libc::ENOSYS => Self::Unsupported,
            libc::ENETUNREACH => Self::Unreachable,
            _ => ERRNOS.iter().find(|row| row.1 == errno).map_or(Self::Other, |row| row.0),
        }
    }
}

/// The error of a failed call. It holds the name of the verb, the errno that hardware would return,
/// and a sentence that explains the cause.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    errno: i32,
    verb: &'static str,
    explanation: Cow<'static, str>,
}

impl Error {
    /// Creates an error of `kind`, with that kind's usual errno. Use [`Error::in_verb`] to name the
    /// call that failed.
    #[cold]
    pub fn new(kind: ErrorKind, explanation: impl Into<Cow<'static, str>>) -> Self {
        let explanation = explanation.into();
        Self(Box::new(Details { kind, errno: kind.errno(), verb: "", explanation }))
    }

    /// Creates an error with this errno and the corresponding kind.
    #[cold]
    pub fn from_errno(errno: i32, explanation: impl Into<Cow<'static, str>>) -> Self {
        let mut error = Self::new(ErrorKind::of(errno), explanation);
        error.0.errno = errno;
        error
    }

    /// Records the name of the call that failed, without its `ibv_` or `rdma_` prefix. If the error
    /// already names a call, that name is kept.
    #[must_use]
    pub fn in_verb(mut self, verb: &'static str) -> Self {
        if self.0.verb.is_empty() {
            self.0.verb = verb;
        }
        self
    }

    /// Replaces the explanation. Use this when you know more about the cause than the backend did.
    #[must_use]
    pub fn explained(mut self, explanation: impl Into<Cow<'static, str>>) -> Self {
        self.0.explanation = explanation.into();
        self
    }

    /// Returns the category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns the errno that libibverbs or librdmacm reports for this failure.
    pub fn errno(&self) -> i32 {
        self.0.errno
    }

    /// Returns the name of the call that failed, such as `modify_qp`. The name is empty if the
    /// failure did not come from a verb.
    pub fn verb(&self) -> &'static str {
        self.0.verb
    }

    /// Returns the cause of the failure. The text is meant for people, and may change between
    /// versions.
    pub fn explanation(&self) -> &str {
        &self.0.explanation
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.verb().is_empty() {
            write!(f, "{}: ", self.verb())?;
        }
        match self.kind() {
            ErrorKind::Completion(status) => write!(f, "{status}: {}", self.explanation()),
            _ => {
                write!(f, "{}: {}", self.explanation(), io::Error::from_raw_os_error(self.errno()))
            }
        }
    }
}

/// Prints the same text as `Display`, because `unwrap` and `main` print errors with `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_and_errnos_agree_both_ways() {
        for (kind, errno) in ERRNOS {
            assert_eq!(Error::new(kind, "").errno(), errno);
            assert_eq!(Error::from_errno(errno, "").kind(), kind);
        }
        let odd = Error::from_errno(libc::EFAULT, "");
        assert_eq!((odd.kind(), odd.errno()), (ErrorKind::Other, libc::EFAULT));
    }

    #[test]
    fn the_message_names_the_first_verb_and_the_cause() {
        let error = Error::new(ErrorKind::Busy, "2 QPs use it").in_verb("destroy_cq").in_verb("x");
        assert!(error.to_string().starts_with("destroy_cq: 2 QPs use it: "), "{error}");
    }
}

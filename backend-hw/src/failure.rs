//! Turns the C libraries' ways of failing into errors that say what to do.

use std::borrow::Cow;
use std::ffi::c_int;

use rustix::process::{Resource, getrlimit};
use softverbs_api::{Error, ErrorKind, Result};

/// Holds a verb's name, and what its `EINVAL` usually means.
#[derive(Clone, Copy)]
pub(crate) struct Verb(pub &'static str, pub &'static str);

impl Verb {
    /// Describes a verb whose `EINVAL` has no usual cause.
    pub const fn plain(name: &'static str) -> Self {
        Self(name, "the device refused the arguments")
    }

    /// Checks a status, which is 0, an errno of either sign, or -1 with `errno` set.
    #[inline]
    pub fn status(self, status: c_int) -> Result<()> {
        match status {
            0 => Ok(()),
            -1 => Err(self.last_error()),
            _ => Err(self.error(status.saturating_abs())),
        }
    }

    /// Checks the status of a read from a non-blocking descriptor. Returns `false` if no event was
    /// queued.
    pub fn took_event(self, status: c_int) -> Result<bool> {
        if status != 0 && errno() == libc::EAGAIN {
            return Ok(false);
        }
        self.status(status).map(|()| true)
    }

    /// Calls a constructor, which returns null if it fails.
    pub fn create<T>(self, constructor: impl FnOnce() -> *mut T) -> Result<*mut T> {
        // Some drivers refuse bad arguments without setting `errno` (`__bnxt_re_create_qp`), or set
        // it to -1 (`irdma_ucreate_ah`).
        // SAFETY: the pointer is to this thread's `errno`.
        unsafe { *libc::__errno_location() = 0 };
        let object = constructor();
        match errno() {
            _ if !object.is_null() => Ok(object),
            ..=0 => Err(self.error(libc::EINVAL)),
            errno => Err(self.error(errno)),
        }
    }

    /// Checks that the driver has the verb.
    #[inline]
    pub fn provided<F>(self, function: Option<F>) -> Result<F> {
        function.ok_or_else(|| self.error(libc::EOPNOTSUPP))
    }

    /// Returns the error for arguments that the backend refuses itself.
    pub fn invalid(self, why: impl Into<Cow<'static, str>>) -> Error {
        Error::new(ErrorKind::InvalidInput, why).in_verb(self.0)
    }

    /// Returns the error for a call that this kind of device cannot serve.
    pub fn unsupported(self, why: impl Into<Cow<'static, str>>) -> Error {
        Error::new(ErrorKind::Unsupported, why).in_verb(self.0)
    }

    /// Returns a function that adds this verb's name to an error.
    pub fn annotate(self) -> impl Fn(Error) -> Error {
        move |error| error.in_verb(self.0)
    }

    /// Returns a function that converts the error of a system call.
    pub fn os_error<E: Into<std::io::Error>>(self) -> impl Fn(E) -> Error {
        move |error| self.error(error.into().raw_os_error().unwrap_or(0))
    }

    pub fn last_error(self) -> Error {
        self.error(errno())
    }

    #[cold]
    pub fn error(self, errno: c_int) -> Error {
        // Kernels and drivers spell "not supported" in three more ways; 524 is ENOTSUPP.
        let errno = match errno {
            libc::EPROTONOSUPPORT | libc::ENOSYS | 524 => libc::EOPNOTSUPP,
            0 => libc::EIO,
            other => other,
        };
        let why = match errno {
            libc::EINVAL => self.1,
            libc::EOPNOTSUPP => "the device or its driver does not support it",
            libc::EBUSY => "other objects still use it",
            libc::ENOMEM if self.0.starts_with("post_") => {
                "the queue is full, or the request has more entries or inline data than it allows"
            }
            libc::ENOMEM => "a limit of the device is reached, or the system is out of memory",
            libc::EFAULT => "the memory is not mapped, or not with the rights asked for",
            libc::EPERM | libc::EACCES => {
                "permission is denied; check the rights on /dev/infiniband, and that a raw packet \
                 QP or a privileged Q_Key has CAP_NET_RAW"
            }
            libc::ENODEV => "no RDMA device has that address, or the device is gone",
            libc::EADDRINUSE => "another id has that address and port",
            libc::EADDRNOTAVAIL => {
                "no RDMA device has that address, or the id is not in that group"
            }
            libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH => {
                "the destination GID does not resolve; check it, the source GID index and the route"
            }
            libc::EMFILE => "the process is out of file descriptors; raise `ulimit -n`",
            _ => "the driver reported an error",
        };
        Error::from_errno(errno, why).in_verb(self.0)
    }
}

fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

/// Explains the failure of a verb that pins about `bytes`, if the memlock limit accounts for it.
pub(crate) fn explain_memlock(bytes: u64) -> impl Fn(Error) -> Error {
    move |error| {
        if !matches!(error.errno(), libc::ENOMEM | libc::EPERM) {
            return error;
        }
        let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        match memlock_advice(limit, &status, bytes) {
            Some(advice) => error.explained(advice),
            None => error,
        }
    }
}

/// Returns advice if pinning `bytes` more exceeds `limit`. `status` is `/proc/self/status`.
fn memlock_advice(limit: u64, status: &str, bytes: u64) -> Option<String> {
    /// The kernel pins whole pages, so it may add up to one at each end.
    const ROUNDING: u64 = 8 << 10;
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let field =
        |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    let pinned_kib = field("VmPin:").and_then(|kib| kib.parse::<u64>().ok()).unwrap_or(0);
    let capabilities = field("CapEff:").and_then(|hex| u64::from_str_radix(hex, 16).ok());
    let exempt = capabilities.is_some_and(|bits| bits & CAP_IPC_LOCK != 0);
    let over = (pinned_kib << 10).saturating_add(bytes).saturating_add(ROUNDING) > limit;
    (over && !exempt).then(|| {
        format!(
            "the memlock limit of {} KiB is too low: {pinned_kib} KiB are pinned and this needs \
             about {} KiB more; raise it with `ulimit -l unlimited`, `memlock` in \
             /etc/security/limits.conf, systemd's LimitMEMLOCK=infinity or Docker's \
             `--ulimit memlock=-1`",
            limit >> 10,
            bytes.div_ceil(1024),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memlock_is_named_only_when_it_is_exceeded() {
        let status = "VmLck:\t 0 kB\nVmPin:\t    40 kB\nCapEff:\t0000000000000000\n";
        let advice = memlock_advice(64 << 10, status, 32 << 10).unwrap();
        assert!(advice.contains("64 KiB is too low: 40 KiB are pinned"), "{advice}");
        assert!(advice.contains("ulimit -l"), "{advice}");
        assert_eq!(memlock_advice(64 << 10, status, 4 << 10), None);
        assert_eq!(memlock_advice(libc::RLIM_INFINITY, status, u64::MAX), None);
        assert_eq!(memlock_advice(0, "CapEff:\t000001ffffffffff\n", 1 << 20), None);
    }

    #[test]
    fn every_spelling_of_a_failure_has_one_errno() {
        let verb = Verb("modify_qp", "a bit is missing");
        for status in [libc::EINVAL, -libc::EINVAL] {
            let error = verb.status(status).unwrap_err();
            assert_eq!((error.errno(), error.explanation()), (libc::EINVAL, "a bit is missing"));
        }
        for errno in [libc::EOPNOTSUPP, libc::EPROTONOSUPPORT, libc::ENOSYS, 524] {
            assert_eq!(verb.error(errno).errno(), libc::EOPNOTSUPP);
        }
    }
}

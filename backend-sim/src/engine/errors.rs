//! Short ways to refuse a call.

/// An `EINVAL` with a formatted explanation.
macro_rules! invalid {
    ($($why:tt)*) => {
        softverbs_api::Error::new(softverbs_api::ErrorKind::InvalidInput, format!($($why)*))
    };
}

/// Returns an error with a formatted explanation unless a condition holds. The kind is
/// `InvalidInput` unless another is named.
macro_rules! require {
    ($condition:expr, else $kind:ident, $($why:tt)*) => {
        if !$condition {
            let kind = softverbs_api::ErrorKind::$kind;
            let error = move || softverbs_api::Error::new(kind, format!($($why)*));
            return Err($crate::engine::errors::rarely(error));
        }
    };
    ($condition:expr, $($why:tt)*) => {
        require!($condition, else InvalidInput, $($why)*)
    };
}

/// Runs `rare` out of line. A `move` closure keeps what it mentions out of the caller's memory too.
#[cold]
#[inline(never)]
pub(crate) fn rarely<T>(rare: impl FnOnce() -> T) -> T {
    rare()
}

pub(crate) use {invalid, require};

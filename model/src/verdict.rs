//! The failure of a run, and the macros and functions that report one.

use std::{error, fmt};

/// A disagreement between the subject and the model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// A description of the disagreement.
    pub message: String,
    /// The index of the step that showed it, or `None` if it arose in the setup or the final
    /// checks.
    pub step: Option<usize>,
    /// A ladder diagram of the last packets, if the run was simulated.
    pub ladder: Option<String>,
}

impl Failure {
    pub(crate) fn new(message: String) -> Self {
        Self { message, step: None, ladder: None }
    }

    /// Prefixes the message with `what`.
    pub(crate) fn about(self, what: impl fmt::Display) -> Self {
        Self::new(format!("{what}: {}", self.message))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.step {
            Some(step) => write!(f, "at step {step}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl error::Error for Failure {}

impl From<softverbs_api::Error> for Failure {
    fn from(error: softverbs_api::Error) -> Self {
        Self::new(format!("a call that must succeed failed: {error}"))
    }
}

impl From<softverbs_api::raw::BadWr> for Failure {
    fn from(bad: softverbs_api::raw::BadWr) -> Self {
        bad.error.into()
    }
}

pub(crate) type Verdict<T = ()> = Result<T, Failure>;

macro_rules! fail {
    ($($why:tt)*) => { return Err($crate::Failure::new(format!($($why)*))) };
}

macro_rules! ensure {
    ($condition:expr, $($why:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            fail!($($why)*);
        }
    };
}

/// Checks that a call failed with one of `errnos`, or that it succeeded if `errnos` is empty.
/// Returns the value of a call that succeeded.
pub(crate) fn agree<T>(got: softverbs_api::Result<T>, errnos: &[i32]) -> Verdict<Option<T>> {
    let wanted =
        || errnos.iter().map(|errno| std::io::Error::from_raw_os_error(*errno).to_string());
    match got {
        Ok(value) if errnos.is_empty() => Ok(Some(value)),
        Err(error) if errnos.contains(&error.errno()) => Ok(None),
        Err(error) if errnos.is_empty() => Err(error.into()),
        got => {
            let got =
                got.map_or_else(|it| format!("errno {} ({it})", it.errno()), |_| "success".into());
            fail!(
                "a call gave {got}, and the model wants {}",
                wanted().collect::<Vec<_>>().join(" or ")
            )
        }
    }
}

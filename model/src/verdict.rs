//! How a run fails.

use std::{error, fmt};

/// A run in which the subject and the model disagreed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// What was wrong.
    pub message: String,
    /// The step that showed it, counted from 0; `None` before the first and after the last.
    pub step: Option<usize>,
    /// The last packets of a simulated run, as a diagram.
    pub ladder: Option<String>,
}

impl Failure {
    pub(crate) fn new(message: String) -> Self {
        Self { message, step: None, ladder: None }
    }

    /// Says what it is about.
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

/// Holds a call's outcome against the errnos that the model allows; with none it must succeed.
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

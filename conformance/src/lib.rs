//! One suite of cases that every backend must pass.
//!
//! A [`Case`] gets a [`Rig`] of two hosts, and panics if the device misbehaves. Its expectations
//! come from the InfiniBand specification and the man pages. Where conforming devices differ, a
//! case accepts each of their answers from a real device. Every wait has a limit and uses the
//! provider's clock, so the same cases run on hardware, in real time and in simulated time.

/// Lists a module's cases, each a `fn(&Rig)`, as its `CASES`.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub(crate) const CASES: &[crate::Case] =
            &[$(crate::Case::new(module_path!(), stringify!($case), $case)),*];
    };
}

/// Lists the `CASES` of these modules as `GROUPS`.
macro_rules! groups {
    ($($module:ident),* $(,)?) => {
        pub(crate) const GROUPS: &[&[crate::Case]] = &[$($module::CASES),*];
    };
}

mod case;
mod cm;
mod deviations;
mod extended;
mod rig;
mod safe;
mod scenarios;
mod support;
mod verbs;

pub use case::{Case, Outcome};
pub use rig::{Host, Rig};
pub use scenarios::{Half, Line, Scenario, Side, scenarios};
pub use softverbs_model::{Deviation, SOFT_ROCE_DEVIATIONS};

/// Returns every case, in a fixed order.
pub fn cases() -> impl Iterator<Item = &'static Case> {
    [verbs::GROUPS, cm::GROUPS, extended::GROUPS, safe::GROUPS, scenarios::GROUPS]
        .into_iter()
        .flatten()
        .copied()
        .flatten()
}

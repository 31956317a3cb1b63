//! Random sequences of operations and faults, and the models that check their results.
//!
//! A [`Case`] is a setup and a list of steps for one [`Machine`]. Running it calls the raw traits
//! of a [`Subject`] and compares every answer with a model. The models are written from the
//! specification. They neither call the emulator nor share its transition table.
//!
//! ```
//! use softverbs_model::{Case, Subject};
//!
//! let subject = Subject::simulated();
//! let case = Case::from_seed(7, &subject);
//! let report = case.run(&subject).unwrap_or_else(|failure| panic!("{failure}\n{case:?}"));
//! assert_eq!(report.trace, case.run(&subject).unwrap().trace);
//! ```
//!
//! Applications reach this crate as `softverbs::model`, with the feature `proptest`.

#[macro_use]
mod verdict;

mod case;
mod choices;
mod cm;
mod coverage;
mod deviations;
mod faults;
mod forgery;
mod guarded;
mod harness;
mod qp;
mod quirk;
mod resources;
#[cfg(feature = "proptest")]
pub mod strategy;
mod transport;
mod transport_settings;

pub use case::{Case, Machine, Report};
pub use coverage::{Coverage, Tally};
pub use deviations::{Deviation, SOFT_ROCE_DEVIATIONS};
pub use harness::Subject;
pub use verdict::Failure;

//! Ways to see what a network did: a journal of the latest events, and packet capture.

mod capture;
mod journal;
mod ladder;
mod readback;

pub(crate) use capture::Capture;
pub(crate) use journal::{Change, Fate, Journal};

//! Names and liveness across processes, built on Linux's abstract Unix sockets.

mod monitor;
mod names;

pub(crate) use self::monitor::PeerMonitor;
pub(super) use self::names::{Name, NameLookup};

/// Whether other processes see a [`Name`].
pub(crate) const NAMES_SPAN_PROCESSES: bool = true;

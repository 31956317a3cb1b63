//! What the processes on one machine share, whichever link carries their packets.
//!
//! Several nodes may have the same address. Each has a *process index* on it, and is named by that
//! address with the network's *base port* plus its index. There is no daemon and no file: the
//! kernel frees every name when its process ends.

mod cm_ports;
mod peers;
mod probe;
mod routing;
#[cfg_attr(linux_io, path = "linux/mod.rs")]
#[cfg_attr(not(linux_io), path = "portable.rs")]
mod system;

pub(crate) use self::cm_ports::CmPort;
pub(crate) use self::peers::LocalPeers;
pub(crate) use self::probe::{OwnOverflows, ProbeChannel, Prober};
pub(crate) use self::routing::{CmRoute, process_of_packet};
pub(crate) use self::system::{NAMES_SPAN_PROCESSES, PeerMonitor};

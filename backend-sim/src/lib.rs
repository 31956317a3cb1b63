//! The RoCEv2 emulator of softverbs.
//!
//! Make a [`Network`], take hosts from it, and use each as you would a machine with a NIC. Every
//! host runs the same sans-IO engine, which speaks RoCEv2; the network only chooses what carries
//! the packets: real UDP sockets, or queues in this process. A [`Simulation`] is a network in
//! simulated time that replays from a seed, and any network takes [`Fault`]s.
//!
//! Applications reach this crate as `softverbs::sim`.

mod bell;
mod cm;
mod counters;
mod engine;
mod fault;
mod limits;
mod link;
mod network;
mod node;
mod observe;
mod signal;
mod sys;
mod time;
mod verbs;
// Reachable for fuzz targets and tests only: no part of the stable API.
#[doc(hidden)]
pub mod wire;

pub use cm::{CmState, CmStats, CmTimeouts};
pub use counters::{Counters, DropReason};
pub use fault::{Action, Conditions, Direction, Fault, PacketKind, Rule};
pub use limits::Limits;
pub use network::{
    DeviceConfig, HostConfig, Network, NetworkBuilder, SimHost, Simulation, simulate,
};

// Shared with the drop-in and `softverbs::from_env`: no part of the stable API.
#[doc(hidden)]
pub use {network::Launch, node::install_fork_hooks};

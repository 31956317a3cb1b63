//! Faults, as plain data.

mod conditions;
mod rule;

use std::net::IpAddr;
use std::time::Duration;

pub use conditions::Conditions;
pub(crate) use rule::Features;
pub use rule::{Action, PacketKind, Rule};

/// Something to go wrong, or right again: see [`Network::inject`](crate::Network::inject).
///
/// An address names the device that has it, or that device's host. Where hosts share an address it
/// names them all.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fault {
    /// Packets in this direction meet these conditions. Where directions overlap, the latest holds.
    Conditions(Direction, Conditions),
    /// No packet in this direction arrives.
    Partition(Direction),
    /// Ends the partition that was made with this same direction.
    Reconnect(Direction),
    /// The packets that a rule picks are dropped, repeated, damaged or delayed.
    Rule(Rule),
    /// The device's port goes down, with the event `PORT_ERR`.
    PortDown(IpAddr),
    /// It comes up again, with `PORT_ACTIVE`.
    PortUp(IpAddr),
    /// The device fails for good: it raises `DEVICE_FATAL`, its QPs flush, and only destroying
    /// still works.
    DeviceFatal(IpAddr),
    /// The host leaves the network at once, and [`Network::restart`](crate::Network::restart) can
    /// bring a new one in its place.
    ///
    /// So that its threads can end, its devices fail and its CM ids get `DEVICE_REMOVAL`. Peers meet
    /// silence; but on `udp` those on this machine are disconnected, as when a process is killed.
    Crash(IpAddr),
    /// One call fails without having any effect.
    FailCall {
        /// The host that makes the call.
        host: IpAddr,
        /// The verb, as [`Error::verb`](softverbs_api::Error::verb) names it: `reg_mr`, `connect`.
        verb: String,
        /// Which of its calls from now on, counted from 1.
        nth: u64,
        /// What it fails with.
        errno: i32,
    },
    /// The device shows each completion only after this time, or at the moment that its CQ is armed:
    /// between the last poll and the arming. Zero ends it.
    LateCompletions(IpAddr, Duration),
    /// Ends all conditions, partitions, rules, failing calls and late completions, and brings every
    /// port up. What has crashed or failed for good stays so.
    Heal,
}

/// Which packets a fault is for, by their addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Direction {
    /// All of them.
    #[default]
    All,
    /// Those from this address.
    From(IpAddr),
    /// Those to this address or multicast group.
    To(IpAddr),
    /// Those from or to this address.
    Around(IpAddr),
    /// Those from the first address to the second.
    OneWay(IpAddr, IpAddr),
    /// Those from either address to the other.
    Between(IpAddr, IpAddr),
}

impl Direction {
    pub(crate) fn includes(self, src: IpAddr, dst: IpAddr) -> bool {
        match self {
            Self::All => true,
            Self::From(a) => src == a,
            Self::To(a) => dst == a,
            Self::Around(a) => src == a || dst == a,
            Self::OneWay(a, b) => (src, dst) == (a, b),
            Self::Between(a, b) => (src, dst) == (a, b) || (src, dst) == (b, a),
        }
    }
}

//! Faults, as plain data.

mod conditions;
mod rule;

use std::net::IpAddr;
use std::time::Duration;

pub use conditions::Conditions;
pub(crate) use rule::Features;
pub use rule::{Action, PacketKind, Rule};

/// A failure or its repair, for [`Network::inject`](crate::Network::inject).
///
/// An address names the device that has it, or that device's host. If several hosts share an
/// address, it names them all.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fault {
    /// Applies these conditions to packets in this direction. If directions overlap, the last wins.
    Conditions(Direction, Conditions),
    /// Drops every packet in this direction.
    Partition(Direction),
    /// Ends the partition that was made with this same direction.
    Reconnect(Direction),
    /// Drops, duplicates, damages or delays the packets that a rule selects.
    Rule(Rule),
    /// Takes the device's port down, which raises the event `PORT_ERR`.
    PortDown(IpAddr),
    /// Brings the device's port up again, which raises the event `PORT_ACTIVE`.
    PortUp(IpAddr),
    /// Makes the device fail for good. It raises `DEVICE_FATAL` and flushes its QPs. After that,
    /// only destroying objects works.
    DeviceFatal(IpAddr),
    /// Takes the host off the network at once. [`Network::restart`](crate::Network::restart) can
    /// replace it.
    ///
    /// The host's devices fail and its CM ids get `DEVICE_REMOVAL`, so that its threads can end.
    /// Its peers get no answer. On `udp`, peers on this machine are disconnected, as if it were
    /// killed.
    Crash(IpAddr),
    /// Makes one call fail without having any effect.
    FailCall {
        /// The host that makes the call.
        host: IpAddr,
        /// The verb, as [`Error::verb`](softverbs_api::Error::verb) names it, such as `reg_mr`.
        verb: String,
        /// Which call of that verb fails, counted from 1 and from now on.
        nth: u64,
        /// The errno that the call fails with.
        errno: i32,
    },
    /// Hides each completion of the device for this long, or until its CQ is armed. A completion
    /// then appears between the program's last poll and the arming. A time of zero ends this.
    LateCompletions(IpAddr, Duration),
    /// Ends all conditions, partitions, rules, failing calls and late completions, and brings every
    /// port up. Crashed hosts and failed devices do not come back.
    Heal,
}

/// Selects the packets that a fault applies to, by their addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Direction {
    /// All packets.
    #[default]
    All,
    /// Packets from this address.
    From(IpAddr),
    /// Packets to this address or multicast group.
    To(IpAddr),
    /// Packets from or to this address.
    Around(IpAddr),
    /// Packets from the first address to the second.
    OneWay(IpAddr, IpAddr),
    /// Packets from either address to the other.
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

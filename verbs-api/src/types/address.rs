//! GIDs and address vectors.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// The bytes in front of every UD receive. For IPv4 the last 20 are the IP header.
pub const GRH_LEN: usize = 40;

/// The destination QP number of a multicast send.
pub const MULTICAST_QPN: u32 = 0xff_ffff;

/// A port's global identifier. On RoCEv2 it is an IP address, with IPv4 as `::ffff:a.b.c.d`.
#[doc(alias = "ibv_gid")]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The IP address that this GID stands for on RoCEv2.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// Whether it names a multicast group.
    pub fn is_multicast(self) -> bool {
        self.to_ip().is_multicast()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

open_enum! {
    /// The protocol that a GID table entry is for.
    GidType(u32) {
        /// InfiniBand.
        IB = 0,
        /// RoCE directly on Ethernet.
        ROCE_V1 = 1,
        /// RoCE on UDP.
        ROCE_V2 = 2,
    }
}

/// One filled row of a port's GID table.
#[doc(alias = "ibv_gid_entry")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// The GID.
    pub gid: Gid,
    /// Its index in the table.
    pub index: u32,
    /// The port whose table it is in.
    pub port: u8,
    /// Its protocol.
    pub gid_type: GidType,
    /// The index of the network interface behind it, or 0.
    pub ifindex: u32,
}

/// The routed part of an address. RoCE ports refuse an address without one.
#[doc(alias = "ibv_global_route")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GlobalRoute {
    /// The destination.
    pub dgid: Gid,
    /// The source, as an index into the port's GID table.
    pub sgid_index: u8,
    /// The IPv6 flow label, 20 bits.
    pub flow_label: u32,
    /// The hop limit, or time to live.
    pub hop_limit: u8,
    /// The traffic class, or type of service.
    pub traffic_class: u8,
}

impl GlobalRoute {
    /// A route to `dgid` from GID `sgid_index`, with a hop limit of 64.
    pub fn new(dgid: Gid, sgid_index: u8) -> Self {
        Self { dgid, sgid_index, flow_label: 0, hop_limit: 64, traffic_class: 0 }
    }

    setters!(flow_label: u32, hop_limit: u8, traffic_class: u8);
}

/// An address vector: where an address handle or a connected QP sends.
#[doc(alias = "ibv_ah_attr")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AhAttr {
    /// The local port, counted from 1.
    pub port: u8,
    /// The global route; `Some` is C's `is_global`.
    pub grh: Option<GlobalRoute>,
    /// The destination LID, on InfiniBand.
    pub dlid: u16,
    /// The service level.
    pub sl: u8,
    /// The low bits of the source LID, on InfiniBand.
    pub src_path_bits: u8,
    /// The rate limit, as an `ibv_rate`; 0 is the port's full rate.
    pub static_rate: u8,
}

impl AhAttr {
    /// An address on `port` with no destination yet.
    pub fn new(port: u8) -> Self {
        Self { port, ..Self::default() }
    }

    setters!(some grh: GlobalRoute);
    setters!(dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8);
}

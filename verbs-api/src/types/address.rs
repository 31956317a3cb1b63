//! GIDs and address vectors.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// The size of the global route header (GRH) area at the start of every UD receive buffer. With
/// IPv4, the last 20 of these bytes hold the IP header.
pub const GRH_LEN: usize = 40;

/// The destination QP number of a multicast send.
pub const MULTICAST_QPN: u32 = 0xff_ffff;

/// A port's global identifier. On RoCEv2 it is an IP address, with IPv4 as `::ffff:a.b.c.d`.
#[doc(alias = "ibv_gid")]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// Returns the IP address that this GID represents on RoCEv2.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// Returns whether this is the GID of a multicast group.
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
        /// The GID is for InfiniBand.
        IB = 0,
        /// The GID is for RoCEv1, which runs directly on Ethernet.
        ROCE_V1 = 1,
        /// The GID is for RoCEv2, which runs on UDP.
        ROCE_V2 = 2,
    }
}

/// A valid entry of a port's GID table.
#[doc(alias = "ibv_gid_entry")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// The GID.
    pub gid: Gid,
    /// The entry's index in the table.
    pub index: u32,
    /// The number of the port that the table belongs to.
    pub port: u8,
    /// The protocol that the GID is for.
    pub gid_type: GidType,
    /// The index of the associated network interface, or 0 if there is none.
    pub ifindex: u32,
}

/// The global route of an address vector. A RoCE port rejects an address that has none.
#[doc(alias = "ibv_global_route")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GlobalRoute {
    /// The destination GID.
    pub dgid: Gid,
    /// The index of the source GID in the port's GID table.
    pub sgid_index: u8,
    /// The 20-bit IPv6 flow label.
    pub flow_label: u32,
    /// The IPv6 hop limit or IPv4 time to live.
    pub hop_limit: u8,
    /// The IPv6 traffic class or IPv4 type of service.
    pub traffic_class: u8,
}

impl GlobalRoute {
    /// Creates a route from the GID at `sgid_index` to `dgid`, with a hop limit of 64.
    pub fn new(dgid: Gid, sgid_index: u8) -> Self {
        Self { dgid, sgid_index, flow_label: 0, hop_limit: 64, traffic_class: 0 }
    }

    setters!(flow_label: u32, hop_limit: u8, traffic_class: u8);
}

/// An address vector, which names the destination of an address handle or a connected QP.
#[doc(alias = "ibv_ah_attr")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AhAttr {
    /// The local port number. Ports are numbered from 1.
    pub port: u8,
    /// The global route. `Some` corresponds to `is_global` in C.
    pub grh: Option<GlobalRoute>,
    /// The destination LID, on InfiniBand.
    pub dlid: u16,
    /// The service level.
    pub sl: u8,
    /// The low bits of the source LID, on InfiniBand.
    pub src_path_bits: u8,
    /// The rate limit, as an `ibv_rate` value. 0 means the port's full rate.
    pub static_rate: u8,
}

impl AhAttr {
    /// Creates an address vector on `port`, with no destination set.
    pub fn new(port: u8) -> Self {
        Self { port, ..Self::default() }
    }

    setters!(some grh: GlobalRoute);
    setters!(dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8);
}

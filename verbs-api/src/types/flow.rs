//! Rules that steer Ethernet frames to raw packet QPs.

use std::net::{Ipv4Addr, Ipv6Addr};

/// A pattern for a header field. The field matches if its bits under `mask` equal those of `value`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Masked<T> {
    /// The expected value.
    pub value: T,
    /// The bits to compare. A mask of zero matches anything.
    pub mask: T,
}

/// The pattern that one header of a frame must match.
#[doc(alias = "ibv_flow_spec")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FlowSpec {
    /// The Ethernet header.
    Eth {
        /// The destination MAC.
        dst: Masked<[u8; 6]>,
        /// The source MAC.
        src: Masked<[u8; 6]>,
        /// The EtherType, after any VLAN tag.
        ether_type: Masked<u16>,
        /// The VLAN tag.
        vlan: Masked<u16>,
    },
    /// An IPv4 header.
    Ipv4 {
        /// The source address.
        src: Masked<Ipv4Addr>,
        /// The destination address.
        dst: Masked<Ipv4Addr>,
        /// The protocol.
        proto: Masked<u8>,
        /// The type of service.
        tos: Masked<u8>,
        /// The time to live.
        ttl: Masked<u8>,
        /// The three flag bits.
        flags: Masked<u8>,
    },
    /// An IPv6 header.
    Ipv6 {
        /// The source address.
        src: Masked<Ipv6Addr>,
        /// The destination address.
        dst: Masked<Ipv6Addr>,
        /// The flow label.
        flow_label: Masked<u32>,
        /// The next header.
        next_header: Masked<u8>,
        /// The traffic class.
        traffic_class: Masked<u8>,
        /// The hop limit.
        hop_limit: Masked<u8>,
    },
    /// A TCP header.
    Tcp {
        /// The source port.
        src_port: Masked<u16>,
        /// The destination port.
        dst_port: Masked<u16>,
    },
    /// A UDP header.
    Udp {
        /// The source port.
        src_port: Masked<u16>,
        /// The destination port.
        dst_port: Masked<u16>,
    },
}

/// A flow steering rule. Frames that match all of its specs are delivered to the rule's QP.
#[doc(alias = "ibv_flow_attr")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FlowAttr {
    /// The port whose frames the rule applies to.
    pub port: u8,
    /// The rule's priority. Rules with lower numbers are tried first.
    pub priority: u16,
    /// Whether a matching frame is also passed on to rules of lower priority.
    pub dont_trap: bool,
    /// The patterns that the frame's headers must match.
    pub specs: Vec<FlowSpec>,
}

impl FlowAttr {
    /// Creates a rule with the highest priority, for frames on `port` that match all of `specs`.
    pub fn new(port: u8, specs: impl Into<Vec<FlowSpec>>) -> Self {
        Self { port, priority: 0, dont_trap: false, specs: specs.into() }
    }

    setters!(priority: u16, dont_trap: bool);
}

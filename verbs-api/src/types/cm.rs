//! The values of connection management.

use super::{AhAttr, QpType};

/// The Q_Key of QPs in the UDP port space.
pub const UDP_QKEY: u32 = 0x0123_4567;

/// The set of ports that a CM id draws from, which also decides its transport.
#[doc(alias = "rdma_port_space")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum PortSpace {
    /// Connections, over RC.
    #[default]
    Tcp = 0x106,
    /// Service look-ups and multicast, over UD.
    Udp = 0x111,
    /// InfiniBand service ids, over any transport.
    Ib = 0x13f,
}

impl PortSpace {
    /// The transport that ids of this port space have unless they name another.
    pub const fn qp_type(self) -> QpType {
        match self {
            Self::Udp => QpType::Ud,
            Self::Tcp | Self::Ib => QpType::Rc,
        }
    }
}

/// What one side offers when it connects or accepts, or what an event reports of the other side.
///
/// In an event the two depths are already swapped to the receiver's point of view: a request's
/// `responder_resources` is what the peer asks this side to serve.
#[doc(alias = "rdma_conn_param")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnParam {
    /// Bytes for the peer: at most 56 to connect and 196 to accept, or 180 and 136 for UD. They
    /// arrive padded with zeros to that length.
    pub private_data: Vec<u8>,
    /// The most reads and atomics that this side serves at once.
    pub responder_resources: u8,
    /// The most reads and atomics that this side has outstanding.
    pub initiator_depth: u8,
    /// Whether end-to-end flow control is available.
    pub flow_control: bool,
    /// The transport retries of both sides, at most 7. Accepting ignores it.
    pub retry_count: u8,
    /// The peer's retries after this side's RNR NAKs; 7 retries for ever.
    pub rnr_retry_count: u8,
    /// Whether the QP uses an SRQ. Taken from the id's own QP if it has one.
    pub srq: bool,
    /// The QP's number. Taken from the id's own QP if it has one.
    pub qp_num: u32,
}

impl ConnParam {
    /// As a depth: as many as the device, and the peer, allow.
    #[doc(alias = "RDMA_MAX_RESP_RES", alias = "RDMA_MAX_INIT_DEPTH")]
    pub const MAX_DEPTH: u8 = 0xff;

    /// No private data, the greatest depths and the most retries.
    pub fn new() -> Self {
        Self::default()
    }

    setters!(bytes private_data);
    setters!(responder_resources: u8, initiator_depth: u8, flow_control: bool);
    setters!(retry_count: u8, rnr_retry_count: u8, srq: bool, qp_num: u32);
}

impl Default for ConnParam {
    fn default() -> Self {
        Self {
            private_data: Vec::new(),
            responder_resources: Self::MAX_DEPTH,
            initiator_depth: Self::MAX_DEPTH,
            flow_control: false,
            retry_count: 7,
            rnr_retry_count: 7,
            srq: false,
            qp_num: 0,
        }
    }
}

/// Where to send datagrams, as a service look-up or a multicast join reports it.
#[doc(alias = "rdma_ud_param")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct UdParam {
    /// The address to make a handle from.
    pub ah_attr: AhAttr,
    /// The QP to send to.
    pub qp_num: u32,
    /// The Q_Key to send with.
    pub qkey: u32,
}

/// An option of a CM id.
#[doc(alias = "rdma_set_option")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CmOption {
    /// The type of service of its packets. Set it before resolving the route, or listening.
    Tos(u8),
    /// Whether it may share its address with other ids that do not listen. Set it before binding.
    ReuseAddr(bool),
    /// Whether an IPv6 wildcard listener refuses IPv4. Set it before listening.
    AfOnly(bool),
    /// The ACK timeout of its QP: 4.096 µs × 2 to this power.
    AckTimeout(u8),
}

/// How to join a multicast group.
#[doc(alias = "rdma_cm_mc_join_flags")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum JoinMode {
    /// To send and receive.
    #[default]
    FullMember = 0,
    /// To send only.
    SendOnly = 1,
}

open_enum! {
    /// What happened to a CM id.
    #[doc(alias = "rdma_cm_event_type")]
    CmEventKind(u32) {
        /// The destination resolved to a local device.
        ADDR_RESOLVED = 0,
        /// It did not.
        ADDR_ERROR = 1,
        /// A route to the destination is known.
        ROUTE_RESOLVED = 2,
        /// None is.
        ROUTE_ERROR = 3,
        /// A peer asks to connect; the event brings a new id.
        CONNECT_REQUEST = 4,
        /// The peer accepted, and the id has no QP of its own: ready yours, then establish.
        CONNECT_RESPONSE = 5,
        /// Connecting failed locally.
        CONNECT_ERROR = 6,
        /// The peer did not answer.
        UNREACHABLE = 7,
        /// The peer refused; the status is a [`RejectReason`].
        REJECTED = 8,
        /// The connection stands, or the UD service was found.
        ESTABLISHED = 9,
        /// The connection has ended.
        DISCONNECTED = 10,
        /// The id's device is gone.
        DEVICE_REMOVAL = 11,
        /// A multicast join succeeded.
        MULTICAST_JOIN = 12,
        /// A multicast join failed, or a membership was lost.
        MULTICAST_ERROR = 13,
        /// The interface under the id changed.
        ADDR_CHANGE = 14,
        /// Packets of the ended connection have left the network; its QP may be used again.
        TIMEWAIT_EXIT = 15,
        /// `resolve_addrinfo` has its answer.
        ADDRINFO_RESOLVED = 16,
        /// It has none.
        ADDRINFO_ERROR = 17,
    }
}

open_enum! {
    /// Why a connection was refused.
    RejectReason(u16) {
        /// The peer has no QP to give.
        NO_QP = 1,
        /// The peer is out of resources.
        NO_RESOURCES = 3,
        /// The peer gave up waiting.
        TIMEOUT = 4,
        /// The peer does not support the request.
        UNSUPPORTED = 5,
        /// The peer knows no such connection.
        INVALID_COMM_ID = 6,
        /// Nobody listens on that port.
        INVALID_SERVICE_ID = 8,
        /// The peer does not offer that transport.
        INVALID_TRANSPORT_TYPE = 9,
        /// The peer still has a connection with that QP.
        STALE_CONN = 10,
        /// The peer has no such GID.
        INVALID_GID = 12,
        /// The peer cannot use that MTU.
        INVALID_MTU = 26,
        /// The peer's program refused.
        CONSUMER_DEFINED = 28,
        /// The peer cannot meet the ECE options.
        VENDOR_OPTION_NOT_SUPPORTED = 35,
    }
}

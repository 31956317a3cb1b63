//! The types, states and attributes of queue pairs and shared receive queues.

use std::fmt;

use super::{Access, AhAttr};

/// A QP's transport.
#[doc(alias = "ibv_qp_type")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum QpType {
    /// Reliable connected.
    Rc = 2,
    /// Unreliable connected.
    Uc = 3,
    /// Unreliable datagram.
    Ud = 4,
    /// Whole Ethernet frames.
    RawPacket = 8,
    /// The requesting end of an XRC connection.
    XrcSend = 9,
    /// The responding end of an XRC connection.
    XrcRecv = 10,
}

impl QpType {
    /// The operations that its send queue can carry.
    pub fn operations(self) -> SendOps {
        let sends = SendOps::SEND | SendOps::SEND_WITH_IMM;
        let windows = SendOps::BIND_MW | SendOps::LOCAL_INV;
        match self {
            Self::Rc | Self::XrcSend => SendOps::all(),
            Self::Uc => sends | windows | SendOps::WRITE | SendOps::WRITE_WITH_IMM,
            Self::Ud => sends,
            Self::RawPacket => SendOps::SEND,
            Self::XrcRecv => SendOps::empty(),
        }
    }
}

impl fmt::Display for QpType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
            Self::RawPacket => "RAW_PACKET",
            Self::XrcSend => "XRC_SEND",
            Self::XrcRecv => "XRC_RECV",
        })
    }
}

/// A QP's state. [`transition`](crate::transition) has the moves between them.
#[doc(alias = "ibv_qp_state")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum QpState {
    /// New, or wiped: nothing may be posted.
    Reset = 0,
    /// Receives may be posted.
    Init = 1,
    /// Ready to receive.
    Rtr = 2,
    /// Ready to send.
    Rts = 3,
    /// Send queue drain: started requests finish, and new ones wait.
    Sqd = 4,
    /// Send queue error, on unreliable transports: sends flush, and receives go on.
    Sqe = 5,
    /// Error: everything flushes.
    Error = 6,
}

impl QpState {
    /// Every state, indexed by its number.
    pub const ALL: [Self; 7] =
        [Self::Reset, Self::Init, Self::Rtr, Self::Rts, Self::Sqd, Self::Sqe, Self::Error];
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

/// The most payload in one packet.
#[doc(alias = "ibv_mtu")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Mtu {
    /// 256 bytes.
    #[default]
    B256 = 1,
    /// 512 bytes.
    B512 = 2,
    /// 1,024 bytes.
    B1024 = 3,
    /// 2,048 bytes.
    B2048 = 4,
    /// 4,096 bytes.
    B4096 = 5,
}

impl Mtu {
    /// Every MTU, smallest first.
    pub const ALL: [Self; 5] = [Self::B256, Self::B512, Self::B1024, Self::B2048, Self::B4096];

    /// Its size in bytes.
    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// The MTU with this number in the C API and on the wire.
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| *mtu as u32 == code)
    }
}

/// The sizes of a QP's queues.
#[doc(alias = "ibv_qp_cap")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpCap {
    /// The most requests in the send queue.
    pub max_send_wr: u32,
    /// The most requests in the receive queue.
    pub max_recv_wr: u32,
    /// The most scatter/gather entries in a send-queue request.
    pub max_send_sge: u32,
    /// The most scatter entries in a receive.
    pub max_recv_sge: u32,
    /// The most bytes in an inline request.
    pub max_inline_data: u32,
}

impl QpCap {
    /// Queues of these depths, with one entry per request and no inline data.
    pub const fn new(max_send_wr: u32, max_recv_wr: u32) -> Self {
        Self { max_send_wr, max_recv_wr, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 }
    }

    setters!(max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32);
}

/// The path that a QP would migrate to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AltPath {
    /// Its address.
    pub av: AhAttr,
    /// Its local port.
    pub port: u8,
    /// Its P_Key index.
    pub pkey_index: u16,
    /// Its ACK timeout.
    pub timeout: u8,
}

impl AltPath {
    /// The path to `av`, on that address's port.
    pub fn new(av: AhAttr) -> Self {
        Self { av, port: av.port, ..Self::default() }
    }

    setters!(port: u8, pkey_index: u16, timeout: u8);
}

open_enum! {
    /// Where a QP stands in path migration.
    #[doc(alias = "ibv_mig_state")]
    MigState(u32) {
        /// No alternate path is loaded.
        MIGRATED = 0,
        /// An alternate path is being loaded.
        REARM = 1,
        /// An alternate path is ready.
        ARMED = 2,
    }
}

/// Declares [`QpAttr`] and [`QpAttrMask`] together, so that a field cannot lose its bit.
macro_rules! qp_attr {
    ($($(#[$($doc:tt)*])* $field:ident: $ty:ty => $flag:ident = $bit:expr,)*) => {
        flags! {
            /// A set of the attributes of [`QpAttr`].
            #[doc(alias = "ibv_qp_attr_mask")]
            QpAttrMask(u32) { $($(#[$($doc)*])* $flag = 1 << $bit,)* }
        }

        /// Attributes to set on a QP, or that it reports. Those that are `Some` form the mask.
        #[doc(alias = "ibv_qp_attr")]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct QpAttr {
            $($(#[$($doc)*])* pub $field: Option<$ty>,)*
        }

        impl QpAttr {
            setters!(some $($field: $ty),*);

            /// The attributes that are set.
            pub fn mask(&self) -> QpAttrMask {
                let mut mask = QpAttrMask::empty();
                $(mask.set(QpAttrMask::$flag, self.$field.is_some());)*
                mask
            }

            /// Only those of its attributes that are in `mask`.
            #[must_use]
            pub fn only(&self, mask: QpAttrMask) -> Self {
                Self { $($field: self.$field.filter(|_| mask.contains(QpAttrMask::$flag)),)* }
            }

            /// Its attributes, with those that `newer` sets replaced.
            #[must_use]
            pub fn merged(&self, newer: &Self) -> Self {
                Self { $($field: newer.$field.or(self.$field),)* }
            }
        }
    };
}

qp_attr! {
    /// The state to move to, or that the QP is in.
    state: QpState => STATE = 0,
    /// The state that the caller takes the QP to be in.
    cur_state: QpState => CUR_STATE = 1,
    /// Whether to raise `SQ_DRAINED` when the send queue has drained.
    sqd_async_notify: bool => EN_SQD_ASYNC_NOTIFY = 2,
    /// The remote operations that the QP serves.
    access: Access => ACCESS_FLAGS = 3,
    /// The index of its P_Key.
    pkey_index: u16 => PKEY_INDEX = 4,
    /// Its port, counted from 1.
    port: u8 => PORT = 5,
    /// The Q_Key that incoming datagrams must carry.
    qkey: u32 => QKEY = 6,
    /// The peer's address.
    av: AhAttr => AV = 7,
    /// The most payload in a packet.
    path_mtu: Mtu => PATH_MTU = 8,
    /// The ACK timeout: 4.096 µs × 2 to this power, at most 31; 0 waits for ever.
    timeout: u8 => TIMEOUT = 9,
    /// The retries after a timeout or a sequence error, at most 7.
    retry_cnt: u8 => RETRY_CNT = 10,
    /// The retries after an RNR NAK; 7 retries for ever.
    rnr_retry: u8 => RNR_RETRY = 11,
    /// The first PSN expected, 24 bits.
    rq_psn: u32 => RQ_PSN = 12,
    /// The most reads and atomics that it has outstanding.
    max_rd_atomic: u8 => MAX_QP_RD_ATOMIC = 13,
    /// The alternate path.
    alt_path: AltPath => ALT_PATH = 14,
    /// The code, at most 31, of the wait that its RNR NAKs ask for.
    min_rnr_timer: u8 => MIN_RNR_TIMER = 15,
    /// The first PSN sent, 24 bits.
    sq_psn: u32 => SQ_PSN = 16,
    /// The most reads and atomics that it serves at once.
    max_dest_rd_atomic: u8 => MAX_DEST_RD_ATOMIC = 17,
    /// Where it stands in path migration.
    path_mig_state: MigState => PATH_MIG_STATE = 18,
    /// The sizes of its queues. No transition may change them.
    cap: QpCap => CAP = 19,
    /// The peer's QP number.
    dest_qp_num: u32 => DEST_QPN = 20,
    /// The pace of a raw packet QP, in kbit/s.
    rate_limit: u32 => RATE_LIMIT = 25,
}

impl QpAttr {
    /// A move to `state`, with no other attribute yet.
    pub fn to(state: QpState) -> Self {
        Self::default().state(state)
    }
}

flags! {
    /// The operations that a QP made for the extended posting calls may carry.
    #[doc(alias = "ibv_qp_create_send_ops_flags")]
    SendOps(u64) {
        /// Writes.
        WRITE = 1,
        /// Writes with immediate.
        WRITE_WITH_IMM = 1 << 1,
        /// Sends.
        SEND = 1 << 2,
        /// Sends with immediate.
        SEND_WITH_IMM = 1 << 3,
        /// Reads.
        READ = 1 << 4,
        /// Compare-and-swap.
        COMPARE_SWAP = 1 << 5,
        /// Fetch-and-add.
        FETCH_ADD = 1 << 6,
        /// Local invalidates.
        LOCAL_INV = 1 << 7,
        /// Binds of type 2 windows.
        BIND_MW = 1 << 8,
        /// Sends with invalidate.
        SEND_WITH_INV = 1 << 9,
        /// Atomic writes.
        ATOMIC_WRITE = 1 << 12,
    }
}

/// Enhanced connection establishment: a vendor's options, agreed while connecting.
#[doc(alias = "ibv_ece")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ece {
    /// The vendor whose options these are, 24 bits; 0 if there are none.
    pub vendor_id: u32,
    /// The options, a bit for each.
    pub options: u32,
}

impl Ece {
    /// These options of this vendor.
    pub const fn new(vendor_id: u32, options: u32) -> Self {
        Self { vendor_id, options }
    }
}

/// The size and limit of a shared receive queue.
#[doc(alias = "ibv_srq_attr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrqAttr {
    /// The most requests in it.
    pub max_wr: u32,
    /// The most scatter entries in a request.
    pub max_sge: u32,
    /// `SRQ_LIMIT_REACHED` is raised once when fewer requests are left; 0 when not armed.
    pub limit: u32,
}

impl SrqAttr {
    /// A queue of this size, not armed.
    pub const fn new(max_wr: u32, max_sge: u32) -> Self {
        Self { max_wr, max_sge, limit: 0 }
    }
}

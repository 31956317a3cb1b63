//! What devices and ports report about themselves.

use super::Mtu;

/// A device that can be opened.
#[doc(alias = "ibv_device")]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its name, such as `sim0` or `mlx5_0`.
    pub name: String,
    /// Its node GUID.
    pub guid: u64,
}

flags! {
    /// The capability flags of the C API.
    #[doc(alias = "ibv_device_cap_flags")]
    DeviceCaps(u64) {
        /// Ports count packets with a bad P_Key.
        BAD_PKEY_CNTR = 1 << 1,
        /// Ports count packets with a bad Q_Key.
        BAD_QKEY_CNTR = 1 << 2,
        /// QPs can migrate to an alternate path.
        AUTO_PATH_MIG = 1 << 4,
        /// A modify may state the QP's current state.
        CURR_QP_STATE_MOD = 1 << 7,
        /// A port that comes up raises an event.
        PORT_ACTIVE_EVENT = 1 << 10,
        /// The system image GUID is valid.
        SYS_IMAGE_GUID = 1 << 11,
        /// An RC responder with no receive posted sends RNR NAKs.
        RC_RNR_NAK_GEN = 1 << 12,
        /// An SRQ can be resized.
        SRQ_RESIZE = 1 << 13,
        /// Memory windows.
        MEM_WINDOW = 1 << 17,
        /// XRC.
        XRC = 1 << 20,
        /// Local invalidate and send with invalidate.
        MEM_MGT_EXTENSIONS = 1 << 21,
        /// Type 2 windows, tied to a QP number.
        MEM_WINDOW_TYPE_2A = 1 << 23,
        /// Type 2 windows, tied to a QP number and a PD.
        MEM_WINDOW_TYPE_2B = 1 << 24,
        /// Flow steering for raw packet QPs.
        MANAGED_FLOW_STEERING = 1 << 29,
    }
}

flags! {
    /// The operations that can use on-demand paging on one transport.
    #[doc(alias = "ibv_odp_transport_cap_bits")]
    OdpOps(u32) {
        /// Sends.
        SEND = 1,
        /// Receives.
        RECV = 1 << 1,
        /// Writes.
        WRITE = 1 << 2,
        /// Reads.
        READ = 1 << 3,
        /// Atomics.
        ATOMIC = 1 << 4,
        /// Receives on an SRQ.
        SRQ_RECV = 1 << 5,
    }
}

/// A device's support for on-demand paging.
#[doc(alias = "ibv_odp_caps")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OdpCaps {
    /// Whether a region can be registered on demand.
    pub explicit: bool,
    /// Whether one region can cover the whole address space.
    pub implicit: bool,
    /// What RC supports.
    pub rc: OdpOps,
    /// What UC supports.
    pub uc: OdpOps,
    /// What UD supports.
    pub ud: OdpOps,
    /// What XRC supports.
    pub xrc: OdpOps,
}

open_enum! {
    /// Against whom a device's atomic operations are atomic.
    #[doc(alias = "ibv_atomic_cap")]
    AtomicCap(u32) {
        /// It has no atomic operations.
        NONE = 0,
        /// Against other operations of this device.
        HCA = 1,
        /// Against other devices and the CPUs too.
        GLOB = 2,
    }
}

/// A device's identity, limits and capabilities.
#[doc(alias = "ibv_device_attr", alias = "ibv_device_attr_ex")]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceAttr {
    /// The firmware version.
    pub fw_ver: String,
    /// The node GUID.
    pub node_guid: u64,
    /// The system image GUID.
    pub sys_image_guid: u64,
    /// The vendor's IEEE number.
    pub vendor_id: u32,
    /// The vendor's number for the part.
    pub vendor_part_id: u32,
    /// The hardware version.
    pub hw_ver: u32,
    /// The capability flags; bits without a name are kept.
    pub caps: DeviceCaps,
    /// The longest memory region, in bytes.
    pub max_mr_size: u64,
    /// The page sizes supported, a bit for each.
    pub page_size_cap: u64,
    /// The most QPs.
    pub max_qp: u32,
    /// The most requests in one work queue.
    pub max_qp_wr: u32,
    /// The most scatter/gather entries in one request.
    pub max_sge: u32,
    /// The most scatter entries in one read.
    pub max_sge_rd: u32,
    /// The most CQs.
    pub max_cq: u32,
    /// The most entries in one CQ.
    pub max_cqe: u32,
    /// The most memory regions.
    pub max_mr: u32,
    /// The most protection domains.
    pub max_pd: u32,
    /// The most reads and atomics that a QP serves at once.
    pub max_qp_rd_atom: u32,
    /// The most reads and atomics that a QP has outstanding at once.
    pub max_qp_init_rd_atom: u32,
    /// The most reads and atomics that the device serves at once.
    pub max_res_rd_atom: u32,
    /// How atomic its atomics are.
    pub atomic_cap: AtomicCap,
    /// The most memory windows.
    pub max_mw: u32,
    /// The most multicast groups.
    pub max_mcast_grp: u32,
    /// The most QPs attached to one group.
    pub max_mcast_qp_attach: u32,
    /// The most attachments over all groups.
    pub max_total_mcast_qp_attach: u32,
    /// The most address handles.
    pub max_ah: u32,
    /// The most SRQs.
    pub max_srq: u32,
    /// The most requests in one SRQ.
    pub max_srq_wr: u32,
    /// The most scatter entries in one SRQ request.
    pub max_srq_sge: u32,
    /// The length of the P_Key table.
    pub max_pkeys: u16,
    /// The longest the device takes to acknowledge: 4.096 µs × 2 to this power.
    pub local_ca_ack_delay: u8,
    /// The number of ports.
    pub phys_port_cnt: u8,
    /// The number of completion vectors.
    pub num_comp_vectors: u32,
    /// Support for on-demand paging.
    pub odp: OdpCaps,
    /// The valid bits of a completion timestamp; 0 if there are no timestamps.
    pub completion_timestamp_mask: u64,
    /// The frequency of the timestamp clock, in kHz.
    pub hca_core_clock: u64,
    /// The bytes of device memory.
    pub max_dm_size: u64,
}

open_enum! {
    /// A port's logical state.
    #[doc(alias = "ibv_port_state")]
    PortState(u32) {
        /// No link.
        DOWN = 1,
        /// Linked, but not yet configured.
        INIT = 2,
        /// Configured, but not yet carrying data.
        ARMED = 3,
        /// Carrying data.
        ACTIVE = 4,
        /// Active, but the link has just failed.
        ACTIVE_DEFER = 5,
    }
}

open_enum! {
    /// The network under a port.
    LinkLayer(u8) {
        /// Not reported, which old devices mean as InfiniBand.
        UNSPECIFIED = 0,
        /// InfiniBand.
        INFINIBAND = 1,
        /// Ethernet, so RoCE.
        ETHERNET = 2,
    }
}

/// A port's state and limits.
#[doc(alias = "ibv_port_attr")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortAttr {
    /// The logical state.
    pub state: PortState,
    /// The physical state; 5 is link up, 3 disabled.
    pub phys_state: u8,
    /// The network under it.
    pub link_layer: LinkLayer,
    /// The largest MTU it can have.
    pub max_mtu: Mtu,
    /// The MTU it has now.
    pub active_mtu: Mtu,
    /// The longest message, in bytes.
    pub max_msg_sz: u32,
    /// The length of the GID table, empty rows included.
    pub gid_tbl_len: u32,
    /// The length of the P_Key table.
    pub pkey_tbl_len: u16,
    /// The `ibv_port_cap_flags`.
    pub port_cap_flags: u32,
    /// Whether every address needs a global route.
    pub grh_required: bool,
    /// Packets dropped for their P_Key.
    pub bad_pkey_cntr: u32,
    /// Packets dropped for their Q_Key.
    pub qkey_viol_cntr: u32,
    /// The base LID, on InfiniBand.
    pub lid: u16,
    /// The subnet manager's LID, on InfiniBand.
    pub sm_lid: u16,
    /// The number of LID bits that choose a path, on InfiniBand.
    pub lmc: u8,
    /// The link width, in the specification's encoding.
    pub active_width: u8,
    /// The speed of a lane, in the specification's encoding.
    pub active_speed: u8,
}

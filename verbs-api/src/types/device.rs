//! The attributes that devices and ports report.

use super::Mtu;

/// A device that can be opened.
#[doc(alias = "ibv_device")]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The device's name, such as `sim0` or `mlx5_0`.
    pub name: String,
    /// The device's node GUID.
    pub guid: u64,
}

flags! {
    /// The capability flags of a device.
    #[doc(alias = "ibv_device_cap_flags")]
    DeviceCaps(u64) {
        /// Ports count packets with a bad P_Key.
        BAD_PKEY_CNTR = 1 << 1,
        /// Ports count packets with a bad Q_Key.
        BAD_QKEY_CNTR = 1 << 2,
        /// QPs can migrate to an alternate path.
        AUTO_PATH_MIG = 1 << 4,
        /// A modify call may specify the QP's current state.
        CURR_QP_STATE_MOD = 1 << 7,
        /// A port that comes up raises an event.
        PORT_ACTIVE_EVENT = 1 << 10,
        /// The system image GUID is valid.
        SYS_IMAGE_GUID = 1 << 11,
        /// An RC responder with no receive posted sends RNR NAKs.
        RC_RNR_NAK_GEN = 1 << 12,
        /// An SRQ can be resized.
        SRQ_RESIZE = 1 << 13,
        /// The device supports memory windows.
        MEM_WINDOW = 1 << 17,
        /// The device supports the XRC transport.
        XRC = 1 << 20,
        /// The device supports local invalidate and send with invalidate.
        MEM_MGT_EXTENSIONS = 1 << 21,
        /// The device supports type 2 windows that are tied to a QP number.
        MEM_WINDOW_TYPE_2A = 1 << 23,
        /// The device supports type 2 windows that are tied to a QP number and a PD.
        MEM_WINDOW_TYPE_2B = 1 << 24,
        /// The device supports flow steering for raw packet QPs.
        MANAGED_FLOW_STEERING = 1 << 29,
    }
}

flags! {
    /// The operations that can use on-demand paging on one transport.
    #[doc(alias = "ibv_odp_transport_cap_bits")]
    OdpOps(u32) {
        /// Sends can use on-demand regions.
        SEND = 1,
        /// Receives can use on-demand regions.
        RECV = 1 << 1,
        /// RDMA writes can use on-demand regions.
        WRITE = 1 << 2,
        /// RDMA reads can use on-demand regions.
        READ = 1 << 3,
        /// Atomics can use on-demand regions.
        ATOMIC = 1 << 4,
        /// Receives on an SRQ can use on-demand regions.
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
    /// The operations supported on RC.
    pub rc: OdpOps,
    /// The operations supported on UC.
    pub uc: OdpOps,
    /// The operations supported on UD.
    pub ud: OdpOps,
    /// The operations supported on XRC.
    pub xrc: OdpOps,
}

open_enum! {
    /// The guarantee that a device gives for its atomic operations.
    #[doc(alias = "ibv_atomic_cap")]
    AtomicCap(u32) {
        /// The device has no atomic operations.
        NONE = 0,
        /// Operations are atomic with respect to other operations of the same device.
        HCA = 1,
        /// Operations are also atomic with respect to other devices and the CPUs.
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
    /// The vendor's IEEE identifier.
    pub vendor_id: u32,
    /// The vendor's part number.
    pub vendor_part_id: u32,
    /// The hardware version.
    pub hw_ver: u32,
    /// The capability flags. Bits that this version does not know are preserved.
    pub caps: DeviceCaps,
    /// The maximum size of a memory region, in bytes.
    pub max_mr_size: u64,
    /// The supported page sizes, with one bit for each size.
    pub page_size_cap: u64,
    /// The maximum number of QPs.
    pub max_qp: u32,
    /// The maximum number of requests in one work queue.
    pub max_qp_wr: u32,
    /// The maximum number of scatter/gather entries in one request.
    pub max_sge: u32,
    /// The maximum number of scatter entries in one read.
    pub max_sge_rd: u32,
    /// The maximum number of CQs.
    pub max_cq: u32,
    /// The maximum number of entries in one CQ.
    pub max_cqe: u32,
    /// The maximum number of memory regions.
    pub max_mr: u32,
    /// The maximum number of protection domains.
    pub max_pd: u32,
    /// The maximum number of reads and atomics that a QP serves at once.
    pub max_qp_rd_atom: u32,
    /// The maximum number of reads and atomics that a QP has outstanding at once.
    pub max_qp_init_rd_atom: u32,
    /// The maximum number of reads and atomics that the device serves at once.
    pub max_res_rd_atom: u32,
    /// The guarantee that the device gives for atomic operations.
    pub atomic_cap: AtomicCap,
    /// The maximum number of memory windows.
    pub max_mw: u32,
    /// The maximum number of multicast groups.
    pub max_mcast_grp: u32,
    /// The maximum number of QPs attached to one group.
    pub max_mcast_qp_attach: u32,
    /// The maximum number of attachments over all groups.
    pub max_total_mcast_qp_attach: u32,
    /// The maximum number of address handles.
    pub max_ah: u32,
    /// The maximum number of SRQs.
    pub max_srq: u32,
    /// The maximum number of requests in one SRQ.
    pub max_srq_wr: u32,
    /// The maximum number of scatter entries in one SRQ request.
    pub max_srq_sge: u32,
    /// The length of the P_Key table.
    pub max_pkeys: u16,
    /// The device's maximum ACK delay, as an exponent: the time is 4.096 µs × 2^value.
    pub local_ca_ack_delay: u8,
    /// The number of ports.
    pub phys_port_cnt: u8,
    /// The number of completion vectors.
    pub num_comp_vectors: u32,
    /// The device's support for on-demand paging.
    pub odp: OdpCaps,
    /// The mask of the valid bits in a completion timestamp, or 0 if the device has no timestamps.
    pub completion_timestamp_mask: u64,
    /// The frequency of the timestamp clock, in kHz.
    pub hca_core_clock: u64,
    /// The amount of device memory, in bytes.
    pub max_dm_size: u64,
}

open_enum! {
    /// A port's logical state.
    #[doc(alias = "ibv_port_state")]
    PortState(u32) {
        /// The link is down.
        DOWN = 1,
        /// The link is up, but the port is not yet configured.
        INIT = 2,
        /// The port is configured, but does not yet carry data.
        ARMED = 3,
        /// The port carries data.
        ACTIVE = 4,
        /// The port is active, but its link has just failed.
        ACTIVE_DEFER = 5,
    }
}

open_enum! {
    /// The link layer of a port.
    LinkLayer(u8) {
        /// The device does not report a link layer. On old devices this means InfiniBand.
        UNSPECIFIED = 0,
        /// The port is on InfiniBand.
        INFINIBAND = 1,
        /// The port is on Ethernet, and so uses RoCE.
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
    /// The physical state. For example, 5 means that the link is up, and 3 that it is disabled.
    pub phys_state: u8,
    /// The link layer.
    pub link_layer: LinkLayer,
    /// The largest MTU that the port supports.
    pub max_mtu: Mtu,
    /// The current MTU.
    pub active_mtu: Mtu,
    /// The maximum message size, in bytes.
    pub max_msg_sz: u32,
    /// The length of the GID table, including empty entries.
    pub gid_tbl_len: u32,
    /// The length of the P_Key table.
    pub pkey_tbl_len: u16,
    /// The port's capabilities, as `ibv_port_cap_flags` bits.
    pub port_cap_flags: u32,
    /// Whether every address needs a global route.
    pub grh_required: bool,
    /// The number of packets dropped for a bad P_Key.
    pub bad_pkey_cntr: u32,
    /// The number of packets dropped for a bad Q_Key.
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

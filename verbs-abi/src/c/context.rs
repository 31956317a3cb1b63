//! Devices, open contexts and their tables of inline verbs, and asynchronous events.

use super::*;

abi! {
    const usize {
        IBV_SYSFS_NAME_MAX = 64,
        IBV_SYSFS_PATH_MAX = 256,
    }

    // enum ibv_node_type
    const c_int {
        IBV_NODE_UNKNOWN = -1,
        IBV_NODE_CA = 1,
        IBV_NODE_SWITCH = 2,
        IBV_NODE_ROUTER = 3,
        IBV_NODE_RNIC = 4,
        IBV_NODE_USNIC = 5,
        IBV_NODE_USNIC_UDP = 6,
        IBV_NODE_UNSPECIFIED = 7,
    }

    // enum ibv_transport_type
    const c_int {
        IBV_TRANSPORT_UNKNOWN = -1,
        IBV_TRANSPORT_IB = 0,
        IBV_TRANSPORT_IWARP = 1,
        IBV_TRANSPORT_USNIC = 2,
        IBV_TRANSPORT_USNIC_UDP = 3,
        IBV_TRANSPORT_UNSPECIFIED = 4,
    }

    // enum ibv_fork_status
    const u32 {
        IBV_FORK_DISABLED = 0,
        IBV_FORK_ENABLED = 1,
        IBV_FORK_UNNEEDED = 2,
    }

    struct _ibv_device_ops {
        _dummy1: *const c_void,
        _dummy2: *const c_void,
    }

    struct ibv_device {
        _ops: _ibv_device_ops,
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; IBV_SYSFS_NAME_MAX],
        dev_name: [c_char; IBV_SYSFS_NAME_MAX],
        dev_path: [c_char; IBV_SYSFS_PATH_MAX],
        ibdev_path: [c_char; IBV_SYSFS_PATH_MAX],
    }

    struct ibv_context_ops {
        _compat_query_device: op!((*mut ibv_context, *mut ibv_device_attr) -> c_int),
        _compat_query_port: op!((*mut ibv_context, u8, *mut ibv_port_attr) -> c_int),
        _compat_alloc_pd: *const c_void,
        _compat_dealloc_pd: *const c_void,
        _compat_reg_mr: *const c_void,
        _compat_rereg_mr: *const c_void,
        _compat_dereg_mr: *const c_void,
        alloc_mw: op!((*mut ibv_pd, u32) -> *mut ibv_mw),
        bind_mw: op!((*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int),
        dealloc_mw: op!((*mut ibv_mw) -> c_int),
        _compat_create_cq: *const c_void,
        poll_cq: op!((*mut ibv_cq, c_int, *mut ibv_wc) -> c_int),
        req_notify_cq: op!((*mut ibv_cq, c_int) -> c_int),
        _compat_cq_event: *const c_void,
        _compat_resize_cq: *const c_void,
        _compat_destroy_cq: *const c_void,
        _compat_create_srq: *const c_void,
        _compat_modify_srq: *const c_void,
        _compat_query_srq: *const c_void,
        _compat_destroy_srq: *const c_void,
        post_srq_recv: op!((*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int),
        _compat_create_qp: *const c_void,
        _compat_query_qp: *const c_void,
        _compat_modify_qp: *const c_void,
        _compat_destroy_qp: *const c_void,
        post_send: op!((*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int),
        post_recv: op!((*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int),
        _compat_create_ah: *const c_void,
        _compat_destroy_ah: *const c_void,
        _compat_attach_mcast: *const c_void,
        _compat_detach_mcast: *const c_void,
        _compat_async_event: *const c_void,
    }

    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: pthread_mutex_t,
        abi_compat: *mut c_void,
    }

    struct verbs_context {
        query_port: op!((*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int),
        advise_mr: op!((*mut ibv_pd, u32, u32, *mut ibv_sge, u32) -> c_int),
        alloc_null_mr: op!((*mut ibv_pd) -> *mut ibv_mr),
        read_counters: op!((*mut ibv_counters, *mut u64, u32, u32) -> c_int),
        attach_counters_point_flow: op!(
            (*mut ibv_counters, *mut ibv_counter_attach_attr, *mut ibv_flow) -> c_int
        ),
        create_counters: op!((*mut ibv_context, *mut ibv_counters_init_attr) -> *mut ibv_counters),
        destroy_counters: op!((*mut ibv_counters) -> c_int),
        reg_dm_mr: op!((*mut ibv_pd, *mut ibv_dm, u64, usize, u32) -> *mut ibv_mr),
        alloc_dm: op!((*mut ibv_context, *mut ibv_alloc_dm_attr) -> *mut ibv_dm),
        free_dm: op!((*mut ibv_dm) -> c_int),
        modify_flow_action_esp: op!((*mut ibv_flow_action, *mut c_void) -> c_int),
        destroy_flow_action: op!((*mut ibv_flow_action) -> c_int),
        create_flow_action_esp: op!((*mut ibv_context, *mut c_void) -> *mut ibv_flow_action),
        modify_qp_rate_limit: op!((*mut ibv_qp, *mut ibv_qp_rate_limit_attr) -> c_int),
        alloc_parent_domain: op!(
            (*mut ibv_context, *mut ibv_parent_domain_init_attr) -> *mut ibv_pd
        ),
        dealloc_td: op!((*mut ibv_td) -> c_int),
        alloc_td: op!((*mut ibv_context, *mut ibv_td_init_attr) -> *mut ibv_td),
        modify_cq: op!((*mut ibv_cq, *mut ibv_modify_cq_attr) -> c_int),
        post_srq_ops: op!((*mut ibv_srq, *mut ibv_ops_wr, *mut *mut ibv_ops_wr) -> c_int),
        destroy_rwq_ind_table: op!((*mut ibv_rwq_ind_table) -> c_int),
        create_rwq_ind_table: op!(
            (*mut ibv_context, *mut ibv_rwq_ind_table_init_attr) -> *mut ibv_rwq_ind_table
        ),
        destroy_wq: op!((*mut ibv_wq) -> c_int),
        modify_wq: op!((*mut ibv_wq, *mut ibv_wq_attr) -> c_int),
        create_wq: op!((*mut ibv_context, *mut ibv_wq_init_attr) -> *mut ibv_wq),
        query_rt_values: op!((*mut ibv_context, *mut ibv_values_ex) -> c_int),
        create_cq_ex: op!((*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex),
        priv_ as "priv": *mut c_void,
        query_device_ex: op!(
            (*mut ibv_context, *const ibv_query_device_ex_input, *mut ibv_device_attr_ex, usize) -> c_int
        ),
        ibv_destroy_flow: op!((*mut ibv_flow) -> c_int),
        ABI_placeholder2: *const c_void,
        ibv_create_flow: op!((*mut ibv_qp, *mut ibv_flow_attr) -> *mut ibv_flow),
        ABI_placeholder1: *const c_void,
        open_qp: op!((*mut ibv_context, *mut ibv_qp_open_attr) -> *mut ibv_qp),
        create_qp_ex: op!((*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp),
        get_srq_num: op!((*mut ibv_srq, *mut u32) -> c_int),
        create_srq_ex: op!((*mut ibv_context, *mut ibv_srq_init_attr_ex) -> *mut ibv_srq),
        open_xrcd: op!((*mut ibv_context, *mut ibv_xrcd_init_attr) -> *mut ibv_xrcd),
        close_xrcd: op!((*mut ibv_xrcd) -> c_int),
        _ABI_placeholder3: u64,
        sz: usize,
        context: ibv_context,
    }

    // enum ibv_event_type
    const u32 {
        IBV_EVENT_CQ_ERR = 0,
        IBV_EVENT_QP_FATAL = 1,
        IBV_EVENT_QP_REQ_ERR = 2,
        IBV_EVENT_QP_ACCESS_ERR = 3,
        IBV_EVENT_COMM_EST = 4,
        IBV_EVENT_SQ_DRAINED = 5,
        IBV_EVENT_PATH_MIG = 6,
        IBV_EVENT_PATH_MIG_ERR = 7,
        IBV_EVENT_DEVICE_FATAL = 8,
        IBV_EVENT_PORT_ACTIVE = 9,
        IBV_EVENT_PORT_ERR = 10,
        IBV_EVENT_LID_CHANGE = 11,
        IBV_EVENT_PKEY_CHANGE = 12,
        IBV_EVENT_SM_CHANGE = 13,
        IBV_EVENT_SRQ_ERR = 14,
        IBV_EVENT_SRQ_LIMIT_REACHED = 15,
        IBV_EVENT_QP_LAST_WQE_REACHED = 16,
        IBV_EVENT_CLIENT_REREGISTER = 17,
        IBV_EVENT_GID_CHANGE = 18,
        IBV_EVENT_WQ_FATAL = 19,
    }

    union ibv_event_element in ibv_async_event.element {
        cq: *mut ibv_cq,
        qp: *mut ibv_qp,
        srq: *mut ibv_srq,
        wq: *mut ibv_wq,
        port_num: c_int,
    }

    struct ibv_async_event {
        element: ibv_event_element,
        event_type: u32,
    }

    // enum ibv_values_mask
    const u32 {
        IBV_VALUES_MASK_RAW_CLOCK = 1 << 0,
    }

    struct ibv_values_ex {
        comp_mask: u32,
        raw_clock: timespec,
    }
}

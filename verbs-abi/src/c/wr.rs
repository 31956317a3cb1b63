//! Work requests, as lists and through the `ibv_wr_*` builder.

use super::*;

abi! {
    // enum ibv_wr_opcode
    const u32 {
        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_RDMA_WRITE_WITH_IMM = 1,
        IBV_WR_SEND = 2,
        IBV_WR_SEND_WITH_IMM = 3,
        IBV_WR_RDMA_READ = 4,
        IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
        IBV_WR_LOCAL_INV = 7,
        IBV_WR_BIND_MW = 8,
        IBV_WR_SEND_WITH_INV = 9,
        IBV_WR_TSO = 10,
        IBV_WR_DRIVER1 = 11,
        IBV_WR_ATOMIC_WRITE = 15,
    }

    // enum ibv_send_flags
    const u32 {
        IBV_SEND_FENCE = 1 << 0,
        IBV_SEND_SIGNALED = 1 << 1,
        IBV_SEND_SOLICITED = 1 << 2,
        IBV_SEND_INLINE = 1 << 3,
        IBV_SEND_IP_CSUM = 1 << 4,
    }

    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    struct ibv_data_buf {
        addr: *mut c_void,
        length: usize,
    }

    struct ibv_wr_rdma in ibv_send_wr.wr.rdma {
        remote_addr: u64,
        rkey: u32,
    }

    struct ibv_wr_atomic in ibv_send_wr.wr.atomic {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    struct ibv_wr_ud in ibv_send_wr.wr.ud {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }

    union ibv_wr_target in ibv_send_wr.wr {
        rdma: ibv_wr_rdma,
        atomic: ibv_wr_atomic,
        ud: ibv_wr_ud,
    }

    struct ibv_wr_bind in ibv_send_wr.bind_mw {
        mw: *mut ibv_mw,
        rkey: u32,
        bind_info: ibv_mw_bind_info,
    }

    /// `imm_data` also holds `invalidate_rkey`, which is in host byte order. `bind_mw` shares its
    /// place with the smaller `tso`.
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: Be32,
        wr: ibv_wr_target,
        remote_srqn as "qp_type.xrc.remote_srqn": u32,
        bind_mw: ibv_wr_bind,
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }

    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: op!((*mut ibv_qp_ex, u32, u64, u64, u64)),
        wr_atomic_fetch_add: op!((*mut ibv_qp_ex, u32, u64, u64)),
        wr_bind_mw: op!((*mut ibv_qp_ex, *mut ibv_mw, u32, *const ibv_mw_bind_info)),
        wr_local_inv: op!((*mut ibv_qp_ex, u32)),
        wr_rdma_read: op!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write: op!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write_imm: op!((*mut ibv_qp_ex, u32, u64, Be32)),
        wr_send: op!((*mut ibv_qp_ex)),
        wr_send_imm: op!((*mut ibv_qp_ex, Be32)),
        wr_send_inv: op!((*mut ibv_qp_ex, u32)),
        wr_send_tso: op!((*mut ibv_qp_ex, *mut c_void, u16, u16)),
        wr_set_ud_addr: op!((*mut ibv_qp_ex, *mut ibv_ah, u32, u32)),
        wr_set_xrc_srqn: op!((*mut ibv_qp_ex, u32)),
        wr_set_inline_data: op!((*mut ibv_qp_ex, *mut c_void, usize)),
        wr_set_inline_data_list: op!((*mut ibv_qp_ex, usize, *const ibv_data_buf)),
        wr_set_sge: op!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_set_sge_list: op!((*mut ibv_qp_ex, usize, *const ibv_sge)),
        wr_start: op!((*mut ibv_qp_ex)),
        wr_complete: op!((*mut ibv_qp_ex) -> c_int),
        wr_abort: op!((*mut ibv_qp_ex)),
        wr_atomic_write: op!((*mut ibv_qp_ex, u32, u64, *const c_void)),
    }
}

//! Checks that our C structures have the same layouts as those of `rdma-sys`.

use std::alloc::Layout;

macro_rules! same_layout {
    ($($name:ident)*) => {$(
        let ours = Layout::new::<softverbs_abi::c::$name>();
        assert_eq!(ours, Layout::new::<rdma_sys::$name>(), stringify!($name));
    )*};
}

#[test]
fn sizes_and_alignments_agree() {
    same_layout! {
        ibv_device ibv_context verbs_context ibv_device_attr ibv_device_attr_ex ibv_port_attr
        ibv_gid ibv_gid_entry ibv_async_event ibv_pd ibv_mr ibv_mw ibv_comp_channel ibv_cq
        ibv_cq_ex ibv_wc ibv_srq ibv_srq_attr ibv_srq_init_attr ibv_qp ibv_qp_ex ibv_qp_attr
        ibv_qp_init_attr ibv_qp_init_attr_ex ibv_ece ibv_ah ibv_ah_attr ibv_sge ibv_send_wr
        ibv_recv_wr rdma_event_channel rdma_cm_id rdma_cm_event rdma_conn_param
        rdma_cm_join_mc_attr_ex
    }
}

//! A stand-in for libibverbs, librdmacm and one driver, which imitates the driver's hazards.
//!
//! Each hazard names the function of rdma-core or Linux that it imitates. Where that function would
//! crash or corrupt its own state, the stand-in records a fault, and the test fails when it ends.
//! Every QP is connected to itself, and a request completes as it is posted.

#![allow(unsafe_op_in_unsafe_fn, reason = "nearly every line follows a pointer from the backend")]

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::os::fd::IntoRawFd;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::LazyLock;

use libc::{EINVAL, ENOMEM, EOPNOTSUPP};
use softverbs_abi::c::*;
use softverbs_abi::convert::{sockaddr_from_c, write_text};
use softverbs_api::Result;

use crate::driver::Driver;
use crate::library::{Ibverbs, Rdmacm};
use crate::provider::Hardware;

/// The state of this thread's device.
#[derive(Default)]
pub struct Nic {
    pub driver: &'static str,
    pub infiniband: bool,
    pub lacks_mlx5dv: bool,
    pub doorbell_fails: bool,
    pub faults: Vec<&'static str>,
    /// Counts the copies that the driver made through an SGE's address.
    pub cpu_copies: usize,
    /// Holds the iova and the address of each region, by its key.
    pub regions: HashMap<u32, (u64, usize)>,
    pub qps: HashMap<u32, QpState>,
    keys: u32,
    device: *mut ibv_device,
    srq_receives: VecDeque<(u64, ibv_sge)>,
    completions: VecDeque<ibv_wc>,
}

#[derive(Default)]
pub struct QpState {
    /// The state in the kernel, of which libibverbs keeps a copy.
    pub state: u32,
    was_in_rts: bool,
    was_reset: bool,
    scatters: bool,
    signals_all: bool,
    opened: bool,
    cap: ibv_qp_cap,
    /// Counts the sends whose completions have not been polled.
    outstanding: u32,
    receives: VecDeque<(u64, ibv_sge)>,
}

impl Nic {
    pub fn new(driver: &'static str) -> Self {
        Self { driver, ..Self::default() }
    }
}

thread_local!(static NIC: RefCell<Nic> = RefCell::default());

pub fn nic<T>(with: impl FnOnce(&mut Nic) -> T) -> T {
    NIC.with_borrow_mut(with)
}

/// Returns whether the driver is one of `drivers`.
fn is(drivers: &[&str]) -> bool {
    nic(|nic| drivers.contains(&nic.driver))
}

/// Records a fault if `happens`, and returns `happens`.
fn fault(happens: bool, what: &'static str) -> bool {
    nic(|nic| nic.faults.extend(happens.then_some(what)));
    happens
}

unsafe fn state_of<T>(qp: *mut ibv_qp, with: impl FnOnce(&mut QpState) -> T) -> T {
    nic(|nic| with(nic.qps.get_mut(&(*qp).qp_num).unwrap()))
}

fn leak<T>(object: T) -> *mut T {
    Box::into_raw(Box::new(object))
}

unsafe fn fail<T>(errno: c_int) -> *mut T {
    *libc::__errno_location() = errno;
    null_mut()
}

fn idle_fd() -> c_int {
    rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC).unwrap().into_raw_fd()
}

extern "C" fn succeed<T>(_: *mut T) -> c_int {
    0
}

extern "C" fn ignore<T>(_: *mut T) {}

unsafe extern "C" fn get_async_event(_: *mut ibv_context, _: *mut ibv_async_event) -> c_int {
    *libc::__errno_location() = libc::EAGAIN;
    -1
}

pub fn provider() -> Hardware {
    static IBVERBS: LazyLock<Ibverbs> = LazyLock::new(|| Ibverbs {
        ibv_get_device_list: get_device_list,
        ibv_free_device_list: ignore,
        ibv_get_device_guid: get_device_guid,
        ibv_open_device: open_device,
        ibv_close_device: succeed,
        ibv_query_device: query_device,
        ibv_query_port: query_port,
        _ibv_query_gid_ex: query_gid,
        _ibv_query_gid_table: query_gid_table,
        ibv_get_async_event: get_async_event,
        ibv_alloc_pd: alloc_pd,
        ibv_dealloc_pd: succeed,
        ibv_reg_mr_iova2: reg_mr,
        ibv_dereg_mr: dereg_mr,
        ibv_create_comp_channel: create_comp_channel,
        ibv_destroy_comp_channel: succeed,
        ibv_create_cq: create_cq,
        ibv_resize_cq: resize_cq,
        ibv_destroy_cq: succeed,
        ibv_create_srq: create_srq,
        ibv_query_srq: query_srq,
        ibv_destroy_srq: succeed,
        ibv_create_qp: create_qp,
        ibv_modify_qp: modify_qp,
        ibv_query_qp: query_qp,
        ibv_destroy_qp: destroy_qp,
        ibv_qp_to_qp_ex: qp_to_qp_ex,
        ibv_create_ah: create_ah,
        ibv_destroy_ah: succeed,
        ..Ibverbs::unimplemented()
    });
    static RDMACM: LazyLock<Rdmacm> = LazyLock::new(|| Rdmacm {
        rdma_create_event_channel: create_event_channel,
        rdma_destroy_event_channel: ignore,
        rdma_create_id: create_id,
        rdma_destroy_id: succeed,
        rdma_bind_addr: bind_addr,
        rdma_init_qp_attr: init_qp_attr,
        rdma_get_remote_ece: get_remote_ece,
        ..Rdmacm::unimplemented()
    });
    Hardware::new(&IBVERBS, || Ok(&RDMACM), identify)
}

unsafe fn identify(context: *mut ibv_context) -> Result<Driver> {
    let (driver, lacks_mlx5dv) = nic(|nic| (nic.driver, nic.lacks_mlx5dv));
    let file = format!("/usr/lib/libibverbs/lib{driver}-rdmav34.so");
    let iwarp = (*(*context).device).transport_type == IBV_TRANSPORT_IWARP;
    Driver::new(Path::new(&file), iwarp, || (!lacks_mlx5dv).then_some(mlx5dv_create_qp as _))
}

// Devices and ports

unsafe extern "C" fn get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    let transport_type = if is(&["siw"]) { IBV_TRANSPORT_IWARP } else { IBV_TRANSPORT_IB };
    let device =
        leak(ibv_device { name: write_text("nic0"), transport_type, ..Default::default() });
    nic(|nic| nic.device = device);
    *count = 1;
    leak(device)
}

extern "C" fn get_device_guid(_: *mut ibv_device) -> Be64 {
    1
}

unsafe extern "C" fn open_device(device: *mut ibv_device) -> *mut ibv_context {
    let ops = ibv_context_ops {
        poll_cq: Some(poll_cq),
        post_send: Some(post_send),
        post_recv: Some(post_recv),
        post_srq_recv: Some(post_srq_recv),
        alloc_mw: Some(alloc_mw),
        bind_mw: Some(bind_mw),
        dealloc_mw: Some(succeed),
        ..Default::default()
    };
    let (async_fd, abi_compat) = (idle_fd(), VERBS_ABI_IS_EXTENDED);
    let table = leak(verbs_context {
        create_cq_ex: Some(create_cq_ex),
        create_qp_ex: Some(create_qp_ex),
        open_qp: Some(open_qp),
        open_xrcd: Some(open_xrcd),
        close_xrcd: Some(succeed),
        sz: size_of::<verbs_context>(),
        context: ibv_context { device, ops, async_fd, abi_compat, ..Default::default() },
        ..Default::default()
    });
    &raw mut (*table).context
}

unsafe extern "C" fn query_device(_: *mut ibv_context, attr: *mut ibv_device_attr) -> c_int {
    ((*attr).phys_port_cnt, (*attr).max_qp_rd_atom, (*attr).max_qp_init_rd_atom) = (1, 1, 1);
    0
}

unsafe extern "C" fn query_port(_: *mut ibv_context, _: u8, attr: *mut ibv_port_attr) -> c_int {
    ((*attr).state, (*attr).active_mtu, (*attr).gid_tbl_len) = (IBV_PORT_ACTIVE, 3, 2);
    (*attr).link_layer = match nic(|nic| (nic.driver, nic.infiniband)) {
        (_, true) => IBV_LINK_LAYER_INFINIBAND,
        ("efa", _) => IBV_LINK_LAYER_UNSPECIFIED,
        _ => IBV_LINK_LAYER_ETHERNET,
    };
    0
}

/// Returns the two rows of the GID table. The second is unused.
fn gids() -> [ibv_gid_entry; 2] {
    let (gid_type, gids) = match nic(|nic| (nic.driver, nic.infiniband)) {
        // `__mlx4_ib_query_gid` puts the subnet's prefix in every row.
        (_, true) | ("efa", _) => (IBV_GID_TYPE_IB, [0xfe80 << 112 | 1, 0xfe80 << 112]),
        // `siw_query_gid` gives a MAC address followed by zeros.
        ("siw", _) => (IBV_GID_TYPE_IB, [0x0200_0000_0001 << 80, 0]),
        _ => (IBV_GID_TYPE_ROCE_V2, [0xffff_c000_0201_u128, 0]),
    };
    [0, 1].map(|gid_index| {
        let gid = ibv_gid { raw: gids[gid_index as usize].to_be_bytes() };
        ibv_gid_entry { gid, gid_index, port_num: 1, gid_type, ndev_ifindex: 0 }
    })
}

unsafe extern "C" fn query_gid(
    _: *mut ibv_context,
    _: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    _: u32,
    _: usize,
) -> c_int {
    *entry = gids()[index as usize];
    0
}

unsafe extern "C" fn query_gid_table(
    _: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    _: usize,
    _: u32,
    _: usize,
) -> isize {
    *entries.cast() = gids();
    2
}

// Domains and memory

extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    leak(ibv_pd { context, handle: 0 })
}

extern "C" fn open_xrcd(context: *mut ibv_context, _: *mut ibv_xrcd_init_attr) -> *mut ibv_xrcd {
    leak(ibv_xrcd { context })
}

unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    // Linux's `efa_alloc_mr`
    if is(&["efa"]) && access & IBV_ACCESS_ZERO_BASED != 0 {
        return fail(EOPNOTSUPP);
    }
    nic(|nic| {
        nic.keys += 1;
        nic.regions.insert(nic.keys, (iova, addr as usize));
        leak(ibv_mr { pd, addr, length, lkey: nic.keys, rkey: nic.keys, ..Default::default() })
    })
}

unsafe extern "C" fn dereg_mr(mr: *mut ibv_mr) -> c_int {
    nic(|nic| nic.regions.remove(&(*mr).lkey)).map_or(EINVAL, |_| 0)
}

/// Translates an address as the NIC does.
fn dma(key: u32, addr: u64) -> *mut u8 {
    let (iova, start) = nic(|nic| nic.regions[&key]);
    (start + (addr - iova) as usize) as *mut u8
}

/// Stores a message or a result, by DMA or, if `by_cpu`, through the SGE's address.
unsafe fn deliver(data: &[u8], sge: ibv_sge, by_cpu: bool) {
    nic(|nic| nic.cpu_copies += usize::from(by_cpu));
    if !data.is_empty() && !fault(by_cpu && sge.addr < 4096, "a write through a null address") {
        let target = if by_cpu { sge.addr as *mut u8 } else { dma(sge.lkey, sge.addr) };
        target.copy_from(data.as_ptr(), data.len());
    }
}

extern "C" fn alloc_mw(pd: *mut ibv_pd, type_: u32) -> *mut ibv_mw {
    leak(ibv_mw { pd, type_, ..Default::default() })
}

unsafe extern "C" fn bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind) -> c_int {
    // `irdma_ubind_mw` and mlx4's `set_bind_seg` read the region's key, whatever the length.
    let mr = (*bind).bind_info.mr.as_ref();
    let registered = mr.is_some_and(|mr| nic(|nic| nic.regions.contains_key(&mr.lkey)));
    fault(is(&["irdma", "mlx4"]) && !registered, "a bind without a region");
    (*mw).rkey += 1;
    complete(qp, (*bind).wr_id, IBV_WC_BIND_MW, 0);
    0
}

// Completion queues

extern "C" fn create_comp_channel(_: *mut ibv_context) -> *mut ibv_comp_channel {
    leak(ibv_comp_channel { fd: idle_fd(), ..Default::default() })
}

extern "C" fn create_cq(
    _: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    _: *mut ibv_comp_channel,
    _: c_int,
) -> *mut ibv_cq {
    leak(ibv_cq { cqe, cq_context, ..Default::default() })
}

unsafe extern "C" fn create_cq_ex(
    _: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // mlx4's `create_cq`
    let has = |flags| (*attr).wc_flags & flags != 0;
    let clash =
        has(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP) && has(IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_SL);
    if is(&["mlx4"]) && clash { fail(EOPNOTSUPP) } else { leak(ibv_cq_ex::default()) }
}

extern "C" fn resize_cq(_: *mut ibv_cq, entries: c_int) -> c_int {
    // `bnxt_re_resize_cq`
    fault(is(&["bnxt_re"]) && entries == 0, "the ring in use was freed");
    if entries == 0 { EINVAL } else { 0 }
}

unsafe fn complete(qp: *mut ibv_qp, wr_id: u64, opcode: u32, byte_len: usize) {
    let (qp_num, byte_len) = ((*qp).qp_num, byte_len as u32);
    state_of(qp, |qp| qp.outstanding += u32::from(opcode != IBV_WC_RECV));
    let wc = ibv_wc { wr_id, opcode, byte_len, qp_num, ..Default::default() };
    nic(|nic| nic.completions.push_back(wc));
}

unsafe extern "C" fn poll_cq(_: *mut ibv_cq, _: c_int, out: *mut ibv_wc) -> c_int {
    let Some(wc) = nic(|nic| nic.completions.pop_front()) else { return 0 };
    let sends = u32::from(wc.opcode != IBV_WC_RECV);
    let left = nic(|nic| nic.qps.get(&wc.qp_num).map(|qp| qp.outstanding.checked_sub(sends)));
    // `efa_poll_sub_cq` knows a QP by its number alone.
    let Some(left) = left else { return -EINVAL };
    fault(left.is_none(), "an old completion was charged to a QP with no requests");
    nic(|nic| nic.qps.get_mut(&wc.qp_num).unwrap().outstanding = left.unwrap_or(0));
    *out = wc;
    1
}

// Shared receive queues, with the sizes of `mlx5_alloc_srq_buf` for a request of 8

unsafe extern "C" fn create_srq(_: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    (*init).attr.max_wr = 15;
    leak(ibv_srq::default())
}

unsafe extern "C" fn query_srq(_: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int {
    (*attr).max_wr = 31;
    0
}

// Queue pairs

unsafe fn new_qp(init: &ibv_qp_init_attr, scatters: bool) -> *mut ibv_qp {
    let &ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, .. } = init;
    if is(&["efa"]) && qp_type != IBV_QPT_UD || is(&["siw"]) && qp_type != IBV_QPT_RC {
        return fail(EOPNOTSUPP);
    }
    // `__bnxt_re_create_qp` leaves `errno` alone when `bnxt_re_check_qp_limits` fails.
    if is(&["bnxt_re"]) && cap.max_inline_data > 96 {
        return null_mut();
    }
    let qp_num = nic(|nic| (1..).find(|number| !nic.qps.contains_key(number)).unwrap());
    let state = QpState { scatters, signals_all: sq_sig_all != 0, cap, ..Default::default() };
    nic(|nic| nic.qps.insert(qp_num, state));
    let qp = ibv_qp_ex {
        qp_base: ibv_qp { send_cq, recv_cq, srq, qp_num, qp_type, ..Default::default() },
        wr_start: Some(ignore),
        wr_send: Some(wr_send),
        wr_set_sge_list: Some(wr_set_sge_list),
        wr_complete: Some(succeed),
        wr_abort: Some(ignore),
        ..Default::default()
    };
    leak(qp).cast()
}

unsafe extern "C" fn create_qp(_: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // "ionic" stands for a driver that the backend does not know.
    new_qp(&*init, is(&["mlx5", "hns", "ionic"]))
}

unsafe extern "C" fn create_qp_ex(
    _: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    create_qp(null_mut(), init.cast())
}

unsafe extern "C" fn mlx5dv_create_qp(
    _: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
    mlx5: *mut mlx5dv_qp_init_attr,
) -> *mut ibv_qp {
    let disabled = (*mlx5).comp_mask & MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS != 0
        && (*mlx5).create_flags & MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE != 0;
    new_qp(&*init.cast(), !disabled)
}

unsafe extern "C" fn open_qp(_: *mut ibv_context, _: *mut ibv_qp_open_attr) -> *mut ibv_qp {
    let qp = new_qp(&ibv_qp_init_attr::default(), false);
    state_of(qp, |qp| qp.opened = true);
    qp
}

extern "C" fn qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
    qp.cast()
}

unsafe extern "C" fn destroy_qp(qp: *mut ibv_qp) -> c_int {
    nic(|nic| {
        nic.qps.remove(&(*qp).qp_num);
        // `efa_destroy_qp` leaves the QP's completions in the CQ.
        nic.completions.retain(|wc| nic.driver == "efa" || wc.qp_num != (*qp).qp_num);
    });
    0
}

unsafe extern "C" fn modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: u32) -> c_int {
    let ibv_qp_attr { qp_state, port_num, .. } = *attr;
    // `mlx5_modify_qp`
    let raw_on_mlx5 = is(&["mlx5"]) && (*qp).qp_type == IBV_QPT_RAW_PACKET;
    if fault(raw_on_mlx5 && mask & IBV_QP_PORT != 0 && port_num != 1, "a read outside an array") {
        return EINVAL;
    }
    // `siw_qp_nextstate_from_idle` needs a socket to enter RTS.
    if is(&["siw"]) && qp_state == IBV_QPS_RTS {
        return EINVAL;
    }
    // `__mlx5_ib_modify_qp` has no step to SQD. `irdma_modify_qp_roce` treats RESET as ERROR.
    let irdma_was_reset = is(&["irdma"]) && state_of(qp, |qp| qp.was_reset);
    if is(&["mlx5"]) && qp_state == IBV_QPS_SQD || irdma_was_reset && qp_state == IBV_QPS_INIT {
        return EINVAL;
    }
    if qp_state == IBV_QPS_RESET {
        let (opened, has_receives) = state_of(qp, |qp| (qp.opened, !qp.receives.is_empty()));
        fault(is(&["mlx5"]) && opened, "a write to a null doorbell record");
        fault(is(&["siw"]) && has_receives, "receives stayed posted after a reset");
        // `efa_qp_init_indices` forgets the requests, whose completions stay in the CQ.
        state_of(qp, |qp| (qp.outstanding, qp.was_in_rts, qp.was_reset) = (0, false, true));
    }
    (*qp).state = qp_state;
    state_of(qp, |qp| {
        qp.state = qp_state;
        qp.was_in_rts |= qp_state == IBV_QPS_RTS;
    });
    0
}

unsafe extern "C" fn query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: u32,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // Linux's `efa_query_qp`
    let efa = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN;
    if is(&["efa"]) && mask & !(efa | IBV_QP_CAP | IBV_QP_RNR_RETRY) != 0 {
        return EOPNOTSUPP;
    }
    ((*attr).qp_state, (*init).cap) = state_of(qp, |qp| (qp.state, qp.cap));
    (*qp).state = (*attr).qp_state;
    match nic(|nic| nic.driver) {
        "bnxt_re" => (*init).cap.max_recv_wr += 1, // Linux's `bnxt_re_query_qp`
        "irdma" => (*attr).pkey_index = 0xffff,    // Linux's `irdma_query_qp`
        "siw" => (*attr).cur_qp_state = 0xa5,      // `siw_query_qp` leaves it uninitialised.
        _ => {}
    }
    0
}

unsafe extern "C" fn create_ah(_: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah {
    // `irdma_ucreate_ah` stores the -1 of `ibv_query_gid` in `errno`.
    if is(&["irdma"]) && (*attr).grh.sgid_index > 1 { fail(-1) } else { leak(ibv_ah::default()) }
}

// Posting, of requests with at most one entry

/// Returns a request's entry, or an empty one.
unsafe fn first_entry(list: *mut ibv_sge, count: c_int) -> ibv_sge {
    // `irdma_uk_post_receive` and `irdma_uk_rdma_read` use the first entry unless the list is null.
    if is(&["irdma"]) && count == 0 && !list.is_null() {
        fault(list.addr() < 4096 || (*list).length != 0, "an entry was read from an empty list");
    }
    if count == 0 { ibv_sge::default() } else { *list }
}

unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    _: *mut *mut ibv_recv_wr,
) -> c_int {
    // `efa_post_recv` writes one descriptor for each entry.
    fault(is(&["efa"]) && (*wr).num_sge == 0, "a receive was lost");
    let sge = first_entry((*wr).sg_list, (*wr).num_sge);
    state_of(qp, |qp| qp.receives.push_back(((*wr).wr_id, sge)));
    0
}

unsafe extern "C" fn post_srq_recv(
    _: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    _: *mut *mut ibv_recv_wr,
) -> c_int {
    nic(|nic| nic.srq_receives.push_back(((*wr).wr_id, *(*wr).sg_list)));
    0
}

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    let (mut wr, mut status) = (first, 0);
    while !wr.is_null() && status == 0 {
        status = send_one(qp, wr);
        (*refused, wr) = (if status == 0 { null_mut() } else { wr }, (*wr).next);
    }
    // Once `siw_post_send` has queued a request, it returns the status of the doorbell.
    if is(&["siw"]) && *refused != first {
        return nic(|nic| if nic.doorbell_fails { libc::ENOTCONN } else { 0 });
    }
    status
}

unsafe fn send_one(qp: *mut ibv_qp, wr: *mut ibv_send_wr) -> c_int {
    let (wr, sge) = (&*wr, first_entry((*wr).sg_list, (*wr).num_sge));
    let (state, was_in_rts, scatters, signals_all, full) = state_of(qp, |qp| {
        (qp.state, qp.was_in_rts, qp.scatters, qp.signals_all, qp.outstanding >= qp.cap.max_send_wr)
    });
    // mlx5's `qp_state_max_gs` is -1 until the QP enters RTS.
    if full || is(&["mlx5"]) && !was_in_rts {
        return ENOMEM;
    }
    // `siw_post_send` leaves the request in the ring when the doorbell fails.
    if fault(is(&["siw"]) && state < IBV_QPS_RTS, "a refused request stayed queued") {
        return libc::ENOTCONN;
    }
    // `efa_post_send_validate`
    if is(&["efa"]) && wr.send_flags & !IBV_SEND_INLINE != IBV_SEND_SIGNALED {
        return EINVAL;
    }
    // mlx5's `copy_eth_inline_headers`, and `mlx4_post_send`
    if (*qp).qp_type == IBV_QPT_RAW_PACKET && is(&["mlx5", "mlx4"]) {
        nic(|nic| nic.cpu_copies += 1);
        if fault(is(&["mlx4"]) && sge.length < 6, "a read past a frame's first buffer") {
            return EINVAL;
        }
    }
    // Linux's `configure_requester_scat_cqe` scatters results only if every request is signalled.
    let scatters_result = scatters && signals_all && !is(&["hns"]);
    let read = |key, addr, len| std::slice::from_raw_parts(dma(key, addr), len).to_vec();
    match wr.opcode {
        IBV_WR_RDMA_READ if sge.length == 0 => complete(qp, wr.wr_id, IBV_WC_RDMA_READ, 0),
        IBV_WR_RDMA_READ => {
            let data = read(wr.wr.rdma.rkey, wr.wr.rdma.remote_addr, sge.length as usize);
            deliver(&data, sge, scatters_result && data.len() <= 32);
            complete(qp, wr.wr_id, IBV_WC_RDMA_READ, data.len());
        }
        // `set_data_ptr_seg_atomic` ignores the entry's length. The tests add 0.
        IBV_WR_ATOMIC_FETCH_AND_ADD => {
            deliver(&read(wr.wr.atomic.rkey, wr.wr.atomic.remote_addr, 8), sge, scatters_result);
            complete(qp, wr.wr_id, IBV_WC_FETCH_ADD, 8);
        }
        _ => {
            let data = match sge.length as usize {
                0 => Vec::new(),
                len => read(sge.lkey, sge.addr, len),
            };
            let own = state_of(qp, |qp| qp.receives.pop_front());
            if let Some((wr_id, target)) = own.or_else(|| nic(|nic| nic.srq_receives.pop_front())) {
                // mlx5's `copy_to_scat` and `mlx5_copy_to_recv_srq`, and hns's
                // `handle_recv_inl_data`
                deliver(&data, target, scatters && data.len() <= 32);
                complete(qp, wr_id, IBV_WC_RECV, data.len());
            }
            complete(qp, wr.wr_id, IBV_WC_SEND, 0);
        }
    }
    0
}

unsafe extern "C" fn wr_send(qp: *mut ibv_qp_ex) {
    // mlx5's `_common_wqe_init_op` and `bnxt_re_send_wr_send` note a full queue, but the calls that
    // follow still write through the pointer to the current request.
    let full = state_of(qp.cast(), |qp| qp.outstanding >= qp.cap.max_send_wr);
    fault(full && is(&["mlx5", "bnxt_re"]), "the builder wrote outside its request");
    complete(qp.cast(), (*qp).wr_id, IBV_WC_SEND, 0);
}

extern "C" fn wr_set_sge_list(_: *mut ibv_qp_ex, _: usize, _: *const ibv_sge) {}

// The connection manager, for which 127.0.0.1 is the address of the device's interface

extern "C" fn create_event_channel() -> *mut rdma_event_channel {
    leak(rdma_event_channel { fd: idle_fd() })
}

unsafe extern "C" fn create_id(
    _: *mut rdma_event_channel,
    id: *mut *mut rdma_cm_id,
    context: *mut c_void,
    _: u32,
) -> c_int {
    *id = leak(rdma_cm_id { context, ..Default::default() });
    0
}

unsafe extern "C" fn bind_addr(id: *mut rdma_cm_id, addr: *mut libc::sockaddr) -> c_int {
    // Linux's EFA driver has no connection manager.
    if is(&["efa"]) || sockaddr_from_c(addr).unwrap().ip() != std::net::Ipv4Addr::LOCALHOST {
        return libc::ENODEV;
    }
    let device = nic(|nic| nic.device);
    ((*id).verbs, (*id).port_num) = (leak(ibv_context { device, ..Default::default() }), 1);
    0
}

unsafe extern "C" fn init_qp_attr(
    _: *mut rdma_cm_id,
    _: *mut ibv_qp_attr,
    mask: *mut u32,
) -> c_int {
    *mask = IBV_QP_STATE;
    0
}

extern "C" fn get_remote_ece(_: *mut rdma_cm_id, _: *mut ibv_ece) -> c_int {
    0
}

//! Converts work requests and completions. Nothing here allocates, except to report an error.

use std::ffi::c_int;
use std::ptr::null_mut;

use softverbs_api::raw::*;
use softverbs_api::*;

use super::field::Field;
use super::{invalid, unsupported};
use crate::c::*;

// Scatter/gather lists pass to and from C without a copy.
const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Sge>() == size_of::<ibv_sge>() && align_of::<Sge>() == align_of::<ibv_sge>());
    assert!(offset_of!(Sge, length) == offset_of!(ibv_sge, length));
    assert!(offset_of!(Sge, lkey) == offset_of!(ibv_sge, lkey));
};

// `ibv_wc` has no timestamp.
paired! {
    Wc = Wc::default(), ibv_wc {
        wr_id: wr_id,
        status: status,
        opcode: opcode,
        vendor_err: vendor_err,
        byte_len: byte_len,
        qp_num: qp_num,
        src_qp: src_qp,
        flags: wc_flags,
        pkey_index: pkey_index,
        slid: slid,
        sl: sl,
        dlid_path_bits: dlid_path_bits,
    }
    |rust, c| c.imm_data = swap_if_immediate(rust.flags, rust.imm_or_rkey),
    |c, rust| rust.imm_or_rkey = swap_if_immediate(rust.flags, c.imm_data),
}

/// C keeps an immediate in network byte order, and an rkey in the same place in host order.
#[inline]
fn swap_if_immediate(flags: WcFlags, value: u32) -> u32 {
    if flags.contains(WcFlags::WITH_IMM) { value.to_be() } else { value }
}

/// Finds the C objects behind the handles in a request.
pub trait Pointers {
    /// Returns the C object of an address handle.
    fn ah(&mut self, ah: AhHandle) -> Result<*mut ibv_ah>;
    /// Returns the C object of a memory window.
    fn mw(&mut self, mw: MwHandle) -> Result<*mut ibv_mw>;
    /// Returns the C object of a memory region, or the pointer to pass for a bind that has none.
    /// For a bind request, [`mw`](Self::mw) is called first.
    fn mr(&mut self, mr: Option<MrHandle>) -> Result<*mut ibv_mr>;
}

/// Finds the handles behind the C objects in a request. No pointer that it is given is null.
pub trait Handles {
    /// Returns the handle of an `ibv_ah`.
    ///
    /// # Safety
    ///
    /// The pointer is to a live object that the implementor created.
    unsafe fn ah(&self, ah: *mut ibv_ah) -> AhHandle;
    /// Returns the handle of an `ibv_mw`.
    ///
    /// # Safety
    ///
    /// The contract is that of [`ah`](Self::ah).
    unsafe fn mw(&self, mw: *mut ibv_mw) -> MwHandle;
    /// Returns the handle of an `ibv_mr`.
    ///
    /// # Safety
    ///
    /// The contract is that of [`ah`](Self::ah).
    unsafe fn mr(&self, mr: *mut ibv_mr) -> MrHandle;
}

#[inline]
fn sges_to_c(sges: &[Sge]) -> (*mut ibv_sge, c_int) {
    // irdma reads the first entry even of an empty list (`irdma_uk_post_receive`).
    static EMPTY: Sge = Sge { addr: 0, length: 0, lkey: 0 };
    let list = if sges.is_empty() { &raw const EMPTY } else { sges.as_ptr() };
    (list.cast_mut().cast(), sges.len().try_into().unwrap_or(c_int::MAX))
}

/// Returns a C scatter/gather list as a slice.
///
/// # Safety
///
/// `list` is null, or points to `count` entries that stay unchanged for `'a`.
#[inline]
pub unsafe fn sges_from_c<'a>(list: *const ibv_sge, count: c_int) -> Result<&'a [Sge]> {
    match usize::try_from(count) {
        Ok(0) => Ok(&[]),
        // SAFETY: the caller guarantees the entries, and the two layouts are the same.
        Ok(len) if !list.is_null() => Ok(unsafe { std::slice::from_raw_parts(list.cast(), len) }),
        _ => Err(invalid("the scatter/gather list is null, or its length negative")),
    }
}

/// Returns the C form of a receive, which points to the request's own entries.
#[inline]
pub fn recv_wr_to_c(wr: &RecvWr<'_>) -> ibv_recv_wr {
    let (sg_list, num_sge) = sges_to_c(wr.sges);
    ibv_recv_wr { wr_id: wr.wr_id, next: null_mut(), sg_list, num_sge }
}

/// Converts one receive of a C list.
///
/// # Safety
///
/// Its entries meet the contract of [`sges_from_c`].
#[inline]
pub unsafe fn recv_wr_from_c(c: &ibv_recv_wr) -> Result<RecvWr<'_>> {
    // SAFETY: the caller guarantees that the pointer is valid.
    Ok(RecvWr::new(c.wr_id, unsafe { sges_from_c(c.sg_list, c.num_sge) }?))
}

/// Returns the C form of a window's range and rights.
pub fn mw_bind_to_c(bind: &MwBind, pointers: &mut impl Pointers) -> Result<ibv_mw_bind_info> {
    let MwBind { mr, addr, length, access } = *bind;
    if mr.is_none() && (addr, length) != (0, 0) {
        return Err(invalid("a bind with an address or a length needs a memory region"));
    }
    Ok(ibv_mw_bind_info { mr: pointers.mr(mr)?, addr, length, mw_access_flags: access.bits() })
}

/// Converts a window's range and rights from C.
///
/// # Safety
///
/// The region is null or live.
pub unsafe fn mw_bind_from_c(c: &ibv_mw_bind_info, handles: &impl Handles) -> MwBind {
    // SAFETY: the caller guarantees that the pointer is valid.
    let mr = (!c.mr.is_null()).then(|| unsafe { handles.mr(c.mr) });
    MwBind { mr, addr: c.addr, length: c.length, access: Field::from_c(&c.mw_access_flags) }
}

/// Returns the C form of a request for a QP of `qp_type`. It points to the request's own entries.
///
/// The value of an atomic write is left out, since `ibv_send_wr` has no field for it.
#[inline]
pub fn send_wr_to_c(
    wr: &SendWr<'_>,
    qp_type: QpType,
    pointers: &mut impl Pointers,
) -> Result<ibv_send_wr> {
    let (sg_list, num_sge) = sges_to_c(wr.sges);
    let send_flags = wr.flags.bits();
    let mut c = ibv_send_wr { wr_id: wr.wr_id, sg_list, num_sge, send_flags, ..Default::default() };
    let rdma = |at: RemoteAddr| ibv_wr_rdma { remote_addr: at.addr, rkey: at.rkey };
    let atomic = |at: RemoteAddr, compare_add, swap| ibv_wr_atomic {
        remote_addr: at.addr,
        compare_add,
        swap,
        rkey: at.rkey,
    };
    match wr.op {
        SendOp::Send => c.opcode = IBV_WR_SEND,
        SendOp::SendWithImm(imm) => (c.opcode, c.imm_data) = (IBV_WR_SEND_WITH_IMM, imm.to_be()),
        SendOp::SendWithInv(rkey) => (c.opcode, c.imm_data) = (IBV_WR_SEND_WITH_INV, rkey),
        SendOp::LocalInv(rkey) => (c.opcode, c.imm_data) = (IBV_WR_LOCAL_INV, rkey),
        SendOp::Write(at) => (c.opcode, c.wr.rdma) = (IBV_WR_RDMA_WRITE, rdma(at)),
        SendOp::WriteWithImm(at, imm) => {
            (c.opcode, c.wr.rdma, c.imm_data) = (IBV_WR_RDMA_WRITE_WITH_IMM, rdma(at), imm.to_be());
        }
        SendOp::Read(at) => (c.opcode, c.wr.rdma) = (IBV_WR_RDMA_READ, rdma(at)),
        SendOp::AtomicWrite(at, _) => (c.opcode, c.wr.rdma) = (IBV_WR_ATOMIC_WRITE, rdma(at)),
        SendOp::CompareSwap { remote, compare, swap } => {
            (c.opcode, c.wr.atomic) = (IBV_WR_ATOMIC_CMP_AND_SWP, atomic(remote, compare, swap));
        }
        SendOp::FetchAdd(at, add) => {
            (c.opcode, c.wr.atomic) = (IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(at, add, 0));
        }
        SendOp::BindMw { mw, rkey, ref bind } => {
            let (mw, bind_info) = (pointers.mw(mw)?, mw_bind_to_c(bind, pointers)?);
            (c.opcode, c.bind_mw) = (IBV_WR_BIND_MW, ibv_wr_bind { mw, rkey, bind_info });
        }
        op => return Err(unsupported(format!("{op:?} has no C form"))),
    }
    // Drivers read the address handle of every UD request, whatever its operation.
    match (qp_type, wr.target) {
        (QpType::Ud, Target::Ud { ah, qp_num, qkey }) => {
            c.wr.ud = ibv_wr_ud { ah: pointers.ah(ah)?, remote_qpn: qp_num, remote_qkey: qkey };
        }
        (QpType::Ud, _) => return Err(invalid(NO_ADDRESS)),
        (_, Target::XrcSrq(number)) => c.remote_srqn = number,
        _ => {}
    }
    Ok(c)
}

const NO_ADDRESS: &str = "a request on a UD QP needs an address handle";

/// Converts one request of a C list that is posted to a QP of `qp_type`.
///
/// # Safety
///
/// Its entries meet the contract of [`sges_from_c`]. The members that its opcode and the QP's type
/// need are set, and the objects in those members are null or live.
#[inline]
pub unsafe fn send_wr_from_c<'a>(
    c: &'a ibv_send_wr,
    qp_type: QpType,
    handles: &impl Handles,
) -> Result<SendWr<'a>> {
    // SAFETY: each member is read only where the caller promises that it is set.
    unsafe {
        let rdma = || RemoteAddr::new(c.wr.rdma.remote_addr, c.wr.rdma.rkey);
        let atomic = || RemoteAddr::new(c.wr.atomic.remote_addr, c.wr.atomic.rkey);
        let op = match c.opcode {
            IBV_WR_SEND => SendOp::Send,
            IBV_WR_SEND_WITH_IMM => SendOp::SendWithImm(u32::from_be(c.imm_data)),
            IBV_WR_SEND_WITH_INV => SendOp::SendWithInv(c.imm_data),
            IBV_WR_LOCAL_INV => SendOp::LocalInv(c.imm_data),
            IBV_WR_RDMA_WRITE => SendOp::Write(rdma()),
            IBV_WR_RDMA_WRITE_WITH_IMM => SendOp::WriteWithImm(rdma(), u32::from_be(c.imm_data)),
            IBV_WR_RDMA_READ => SendOp::Read(rdma()),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                let ibv_wr_atomic { compare_add: compare, swap, .. } = c.wr.atomic;
                SendOp::CompareSwap { remote: atomic(), compare, swap }
            }
            IBV_WR_ATOMIC_FETCH_AND_ADD => SendOp::FetchAdd(atomic(), c.wr.atomic.compare_add),
            IBV_WR_BIND_MW if c.bind_mw.mw.is_null() => {
                return Err(invalid("a bind needs a memory window"));
            }
            IBV_WR_BIND_MW => SendOp::BindMw {
                mw: handles.mw(c.bind_mw.mw),
                rkey: c.bind_mw.rkey,
                bind: mw_bind_from_c(&c.bind_mw.bind_info, handles),
            },
            code => return Err(invalid(format!("opcode {code} cannot be posted in a list"))),
        };
        // A bind or a local invalidate has no buffer, and programs leave its list unset.
        let sges = match op {
            SendOp::BindMw { .. } | SendOp::LocalInv(_) => &[],
            _ => sges_from_c(c.sg_list, c.num_sge)?,
        };
        let target = match (qp_type, op) {
            (QpType::Ud, SendOp::Send | SendOp::SendWithImm(_)) => {
                let ibv_wr_ud { ah, remote_qpn, remote_qkey } = c.wr.ud;
                if ah.is_null() {
                    return Err(invalid(NO_ADDRESS));
                }
                Target::Ud { ah: handles.ah(ah), qp_num: remote_qpn, qkey: remote_qkey }
            }
            (QpType::XrcSend, _) => Target::XrcSrq(c.remote_srqn),
            _ => Target::Connected,
        };
        let flags = SendFlags::from_bits_truncate(c.send_flags);
        Ok(SendWr::new(c.wr_id, op, sges).flags(flags).target(target))
    }
}

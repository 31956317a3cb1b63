//! Extended completion queues, which are read one member at a time.

use std::ffi::c_int;

use softverbs_abi::c::*;
use softverbs_api::Result;
use softverbs_api::raw::{CqDesc, Wc};

use super::context::Context;
use super::cq::{self, Cq};
use super::pd::Pd;
use crate::boundary::{invalid, only_bits, or_errno, or_null};
use crate::object::{Ptr, non_null};

pub extern "C" fn create_cq_ex(
    context: Ptr<Context>,
    attr: Option<&ibv_cq_init_attr_ex>,
) -> Ptr<Cq> {
    const TIMESTAMP: u64 = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
    or_null("create_cq_ex", || {
        let attr = non_null(attr)?;
        let has = |bit| attr.comp_mask & bit != 0;
        if has(!(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD)) {
            return Err(invalid(format!("comp_mask {:#x} has an unknown bit", attr.comp_mask)));
        }
        only_bits("wc_flags", attr.wc_flags, IBV_WC_STANDARD_FLAGS | TIMESTAMP)?;
        if has(IBV_CQ_INIT_ATTR_MASK_FLAGS) {
            only_bits("flags", attr.flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED)?;
        }
        let mut desc = CqDesc::new(attr.cqe).comp_vector(attr.comp_vector);
        desc.timestamps = attr.wc_flags & TIMESTAMP != 0;
        if has(IBV_CQ_INIT_ATTR_MASK_PD) {
            desc = desc.parent_domain(**follow!(Pd, attr.parent_domain).get()?);
        }
        let (cq_context, channel) = (attr.cq_context, attr.channel);
        let mut c = ibv_cq_ex { cq_context, channel, ..Default::default() };
        slots!(c; start_poll = start_poll, next_poll = next_poll, end_poll = end_poll);
        add_readers(&mut c, attr.wc_flags);
        cq::create(context.get()?, desc, c)
    })
}

/// Declares the `ibv_wc_read_*` functions. As in a driver, a slot that was not requested is null.
macro_rules! readers {
    ($($name:ident if $flag:tt -> $ty:ty = |$wc:ident| $value:expr;)+) => {
        $(extern "C" fn $name(cq: Ptr<Cq>) -> $ty {
            cq.optional().map(|cq| cq.current.get()).map_or(0, |$wc| $value)
        })+

        fn add_readers(c: &mut ibv_cq_ex, flags: u64) {
            $(if flags | $flag == flags {
                slots!(c; $name = $name);
            })+
        }
    };
}

const ALWAYS: u64 = 0;

readers! {
    read_opcode if ALWAYS -> u32 = |wc| wc.opcode.0;
    read_vendor_err if ALWAYS -> u32 = |wc| wc.vendor_err;
    read_wc_flags if ALWAYS -> u32 = |wc| wc.flags.bits();
    read_byte_len if IBV_WC_EX_WITH_BYTE_LEN -> u32 = |wc| wc.byte_len;
    read_imm_data if IBV_WC_EX_WITH_IMM -> Be32 = |wc| ibv_wc::from(&wc).imm_data;
    read_qp_num if IBV_WC_EX_WITH_QP_NUM -> u32 = |wc| wc.qp_num;
    read_src_qp if IBV_WC_EX_WITH_SRC_QP -> u32 = |wc| wc.src_qp;
    read_slid if IBV_WC_EX_WITH_SLID -> u32 = |wc| wc.slid.into();
    read_sl if IBV_WC_EX_WITH_SL -> u8 = |wc| wc.sl;
    read_dlid_path_bits if IBV_WC_EX_WITH_DLID_PATH_BITS -> u8 = |wc| wc.dlid_path_bits;
    read_completion_ts if IBV_WC_EX_WITH_COMPLETION_TIMESTAMP -> u64 = |wc| wc.timestamp;
}

/// Locks the CQ until `end_poll`, if it has a completion.
extern "C" fn start_poll(cq: Ptr<Cq>, attr: Option<&ibv_poll_cq_attr>) -> c_int {
    let Some(this) = cq.optional().filter(|_| attr.is_none_or(|attr| attr.comp_mask == 0)) else {
        return or_errno("start_poll", || Err(invalid("the CQ is null, or comp_mask is not 0")));
    };
    // SAFETY: the mutex was zero-initialised, which makes a valid unlocked mutex.
    unsafe { libc::pthread_mutex_lock(&raw mut (*this.c()).mutex) };
    let errno = next_poll(cq);
    if errno != 0 {
        end_poll(cq);
    }
    errno
}

extern "C" fn next_poll(cq: Ptr<Cq>) -> c_int {
    let mut found = false;
    match or_errno("next_poll", || advance(cq.get()?).map(|any| found = any)) {
        0 if !found => libc::ENOENT,
        errno => errno,
    }
}

fn advance(cq: &Cq) -> Result<bool> {
    let mut wc = [Wc::default()];
    let found = cq.session().poll(cq.handle, &mut wc)? > 0;
    if found {
        cq.current.set(wc[0]);
        set!(cq.wr_id = wc[0].wr_id);
        set!(cq.status = wc[0].status.0);
    }
    Ok(found)
}

extern "C" fn end_poll(cq: Ptr<Cq>) {
    // SAFETY: by the C contract `start_poll` locked it on this thread.
    cq.optional().inspect(|cq| _ = unsafe { libc::pthread_mutex_unlock(&raw mut (*cq.c()).mutex) });
}

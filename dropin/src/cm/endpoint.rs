//! Endpoints, which are synchronous ids that are made with their QP from an `rdma_addrinfo`.

use std::ffi::c_int;

use softverbs_abi::c::*;
use softverbs_abi::convert::{port_space_from_c, qp_type_from_c};
use softverbs_api::CmEventKind;

use super::channel::{Channel, next_event, outcome, release_event};
use super::id::*;
use super::library;
use super::queues::{create_qp, rdma_destroy_qp, rdma_destroy_srq};
use crate::boundary::{invalid, last_errno, or_minus_one, set_errno};
use crate::object::{Out, Ptr, non_null};
use crate::verbs::pd::Pd;

export! {
    "RDMACM_1.0": rdma_create_ep, rdma_destroy_ep, rdma_get_request;
}

/// The timeout for resolving the address, and again for the route.
const TIMEOUT_MS: c_int = 2000;

unsafe extern "C-unwind" fn rdma_create_ep(
    out: Out<'_, Ptr<Id>>,
    info: Option<&rdma_addrinfo>,
    pd: Ptr<Pd>,
    mut qp: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    let mut made = None;
    or_minus_one("create_ep", || {
        let (out, info) = (out.place()?, non_null(info)?);
        let kind = (
            port_space_from_c(info.ai_port_space as u32)?,
            qp_type_from_c(info.ai_qp_type as u32)?,
        );
        made = Some((out, info, library()?.create_id(Ptr::default(), std::ptr::null_mut(), kind)?));
        Ok(())
    });
    let Some((out, info, id)) = made else { return -1 };
    let (src, dst) = (Address(info.ai_src_addr), Address(info.ai_dst_addr));
    let passive = info.ai_flags & RAI_PASSIVE != 0;
    let placed = match passive {
        true => rdma_bind_addr(id, src) == 0,
        false => {
            rdma_resolve_addr(id, src, dst, TIMEOUT_MS) == 0
                && rdma_resolve_route(id, TIMEOUT_MS) == 0
        }
    };
    let add_qp = || {
        let id = id.get()?;
        if passive && pd.optional().is_some() {
            set!(id.pd = pd.raw());
        }
        let Some(qp) = &mut qp else { return Ok(()) };
        if passive {
            library()?.record(id.handle)?.qp_template =
                Some(ibv_qp_init_attr { qp_type: get!(id.qp_type), ..**qp });
            return Ok(());
        }
        qp.qp_type = get!(id.qp_type);
        create_qp(id, pd, qp)
    };
    if placed && or_minus_one("create_ep", add_qp) == 0 {
        out.write(id);
        return 0;
    }
    let errno = last_errno();
    // SAFETY: nobody else knows of the id.
    unsafe { rdma_destroy_ep(id) };
    set_errno(errno);
    -1
}

unsafe extern "C" fn rdma_destroy_ep(id: Ptr<Id>) {
    let has_qp = id.optional().is_some_and(|id| !get!(id.qp).is_null());
    let has_srq = id.optional().is_some_and(|id| !get!(id.srq).is_null());
    // SAFETY: the caller keeps the C contract.
    unsafe {
        if has_qp {
            rdma_destroy_qp(id);
        }
        if has_srq {
            rdma_destroy_srq(id);
        }
        rdma_destroy_id(id);
    }
}

extern "C-unwind" fn rdma_get_request(listener: Ptr<Id>, out: Out<'_, Ptr<Id>>) -> c_int {
    let mut ready = None;
    or_minus_one("get_request", || {
        let (out, listener, mut library) = (out.place()?, listener.get()?, library()?);
        let record = library.record(listener.handle)?;
        ready = record.synchronous.then_some((out, listener, record.qp_template));
        ready.as_ref().map(drop).ok_or_else(|| invalid("the listener is not synchronous"))
    });
    let Some((out, listener, template)) = ready else { return -1 };
    release_event(listener);
    let Some(event) = next_event(follow!(Channel, get!(listener.channel))) else { return -1 };
    // If the call fails, the listener keeps the event.
    set!(listener.event = event.raw());
    or_minus_one("get_request", || {
        let request = event.get()?;
        outcome(request)?;
        if request.event.kind != CmEventKind::CONNECT_REQUEST {
            return Err(invalid(format!("the next event is {}", request.event.kind)));
        }
        let id = follow!(Id, get!(request.id));
        let this = id.get()?;
        if let Some(mut qp) = template {
            create_qp(this, follow!(Pd, get!(listener.pd)), &mut qp)
                // SAFETY: the program never learns of the id.
                .inspect_err(|_| _ = unsafe { rdma_destroy_id(id) })?;
        }
        set!(listener.event = std::ptr::null_mut());
        set!(this.event = event.raw());
        out.write(id);
        Ok(())
    })
}

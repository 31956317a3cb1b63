//! Asynchronous events.

use std::ffi::c_int;

use softverbs_abi::c::*;
use softverbs_api::Result;
use softverbs_api::raw::Element;

use super::context::Context;
use super::cq::Cq;
use super::qp::Qp;
use super::rss::Wq;
use super::srq::Srq;
use crate::events::{Taken, Unacked, checked, take_blocking};
use crate::object::{Out, Ptr};
use crate::report;

export! {
    "IBVERBS_1.1": ibv_get_async_event, ibv_ack_async_event;
}

extern "C-unwind" fn ibv_get_async_event(
    context: Ptr<Context>,
    out: Out<'_, ibv_async_event>,
) -> c_int {
    let Some(out) = checked("get_async_event", || out.place()) else { return -1 };
    let Some(event) = take_blocking("get_async_event", || take(context.get()?)) else { return -1 };
    out.write(event);
    0
}

fn take(context: &Context) -> Result<Taken<ibv_async_event>> {
    let objects = context.objects();
    let Some(event) = context.verbs.get_async_event()? else {
        return Ok(Taken::NoneUntil(get!(context.async_fd)));
    };
    let mut c = ibv_async_event { event_type: event.kind.0, ..Default::default() };
    match event.element {
        Element::Port(port) => c.element.port_num = port.into(),
        Element::Cq(cq) => c.element.cq = objects.cqs.get(&cq).copied().unwrap_or_default().raw(),
        Element::Qp(qp) => match (objects.qps.get(&qp), objects.wqs.get(&qp)) {
            (Some(qp), _) => c.element.qp = qp.raw(),
            // A work queue has no other event.
            (_, Some(wq)) => (c.event_type, c.element.wq) = (IBV_EVENT_WQ_FATAL, wq.raw()),
            // The event arrived before `ibv_open_qp` returned.
            _ => return Ok(Taken::NoneUntil(get!(context.async_fd))),
        },
        Element::Srq(srq) => {
            c.element.srq = objects.srqs.get(&srq).copied().unwrap_or_default().raw()
        }
        _ => {}
    }
    unacked(&c).inspect(|unacked| unacked.taken());
    if let Some(why) = &event.explanation {
        report::print(format_args!("event {}: {why}", event.kind));
    }
    Ok(Taken::Event(c))
}

/// Returns the event count of the CQ, QP, SRQ or WQ that an event names.
fn unacked(event: &ibv_async_event) -> Option<&Unacked> {
    // SAFETY: any bits are a pointer. The event's type says whether it points to anything.
    let element = unsafe { event.element.cq };
    match event.event_type {
        IBV_EVENT_CQ_ERR => Some(&follow!(Cq, element).optional()?.async_events),
        IBV_EVENT_QP_FATAL..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_QP_LAST_WQE_REACHED => {
            Some(&follow!(Qp, element).optional()?.async_events)
        }
        IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
            Some(&follow!(Srq, element).optional()?.async_events)
        }
        IBV_EVENT_WQ_FATAL => Some(&follow!(Wq, element).optional()?.async_events),
        _ => None,
    }
}

extern "C" fn ibv_ack_async_event(event: Option<&ibv_async_event>) {
    event.and_then(unacked).inspect(|unacked| unacked.acknowledged(1));
}

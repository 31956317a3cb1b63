//! The error events. `QP_ACCESS_ERR` and `QP_REQ_ERR` are tested with the other side's completions.

use softverbs::AsyncEventKind as Kind;
use softverbs::sim::Fault;
use softverbs::{RemoteAddr, Result, SendRequest};

use crate::{PATIENCE, pair, says};

#[test]
fn cq_err_and_qp_fatal() -> Result<()> {
    let (_sim, a, _b) = pair()?;
    for _ in 0..=a.cq.capacity() {
        a.qp.post_send(SendRequest::write((), RemoteAddr::default()))?;
    }
    says(a.event(Kind::CQ_ERR), &["overran", &format!("all its {} entries", a.cq.capacity())]);
    says(a.event(Kind::QP_FATAL), &["one of its CQs overran"]);
    while a.cq.poll()?.is_some() {}
    says(a.cq.wait(PATIENCE).unwrap_err(), &["the CQ overran its 8 entries"]);
    says(a.cq.wait(None).unwrap_err(), &["the CQ overran its 8 entries"]);
    Ok(())
}

#[test]
fn port_err_and_device_fatal() -> Result<()> {
    let (sim, a, _b) = pair()?;
    let ip = a.context.host().ip()?;
    sim.inject(Fault::PortDown(ip))?;
    says(a.event(Kind::PORT_ERR), &["the port went down"]);
    sim.inject(Fault::DeviceFatal(ip))?;
    says(a.event(Kind::DEVICE_FATAL), &["the device failed for good"]);
    says(a.context.alloc_pd().unwrap_err(), &["alloc_pd: the device has failed"]);
    Ok(())
}

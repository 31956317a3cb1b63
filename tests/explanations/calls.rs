//! Refused calls: the verb, the cause, and the errno of hardware.

use softverbs::sim::{HostConfig, Limits, Simulation};
use softverbs::{Access, QpAttr, QpCap, QpInit, QpState, QpType, RemoteAddr, Result, SendRequest};

use crate::{ends, pair, says};

#[test]
fn a_modify_names_the_move_and_the_attribute() -> Result<()> {
    let sim = Simulation::new(0);
    let (a, b) = ends(&sim, QpType::Rc)?;
    says(a.qp.modify(&QpAttr::to(QpState::Rts)).unwrap_err(), &["modify_qp", "RESET", "RTS"]);
    let refusal = |change: fn(QpAttr) -> QpAttr| a.connect(&b, change).unwrap_err();
    let no_mtu = |mut attr: QpAttr| attr.path_mtu.take().map_or(attr, |_| attr);
    says(refusal(no_mtu), &["modify_qp: INIT to RTR on RC lacks PATH_MTU", "Invalid argument"]);
    says(refusal(|attr| attr.retry_cnt(8)), &["retry_cnt is 8", "at most 7"]);
    Ok(())
}

#[test]
fn a_post_names_the_state_or_the_limit() -> Result<()> {
    let sim = Simulation::new(0);
    let (a, b) = ends(&sim, QpType::Uc)?;
    let refusal = |request| a.qp.post_send(request).unwrap_err();
    says(refusal(SendRequest::send(())), &["post_send: the QP is in RESET", "from RTS on"]);
    says(a.qp.post_recv(0, ()).unwrap_err(), &["post_recv: the QP is in RESET", "from INIT on"]);
    a.connect(&b, |attr| attr)?;
    says(refusal(SendRequest::read((), RemoteAddr::default())), &["type UC cannot carry READ"]);
    says(refusal(SendRequest::send_inline(&[0; 600])), &["600 B are inline", "max_inline_data"]);
    let two = [a.pd.alloc_buf(1)?, a.pd.alloc_buf(1)?];
    says(refusal(SendRequest::send(two)), &["2 entries", "max_send_sge is 1"]);
    says(refusal(SendRequest::send(b.pd.alloc_buf(1)?)), &["buffer belongs to another context"]);
    Ok(())
}

#[test]
fn a_full_send_queue_says_whether_it_can_ever_drain() -> Result<()> {
    for (signalled, hint) in [(0, "none of them is signalled"), (1, "when a completion")] {
        let (_sim, a, _b) = pair()?;
        let write = |n| SendRequest::write((), RemoteAddr::default()).signaled(n < signalled);
        let error = (0..).find_map(|n| a.qp.post_send(write(n)).err()).unwrap();
        says(error, &["post_send: the send queue has 16 slots", hint]);
    }
    Ok(())
}

#[test]
fn making_an_object_names_the_limit_or_the_flag() -> Result<()> {
    let sim = Simulation::new(0);
    let host =
        sim.host_with(HostConfig::new().limits(Limits::default().max_pd(1).max_qp_wr(64)))?;
    says(host.open("mlx5_0").unwrap_err(), &["open_device", "mlx5_0", "sim0"]);
    let context = host.open_default()?;
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(1)?);
    says(context.alloc_pd().unwrap_err(), &["alloc_pd", "limit", "1", "PD"]);
    says(context.create_cq(0).unwrap_err(), &["create_cq: a CQ has 1 to", "not 0"]);
    let error = pd.create_qp(&QpInit::new(QpType::Rc, &cq, QpCap::new(65, 1))).unwrap_err();
    says(error, &["create_qp: max_send_wr is 65", "allows 64"]);
    let error = pd.alloc_shared(8, Access::REMOTE_WRITE).unwrap_err();
    says(error, &["reg_mr: REMOTE_WRITE needs LOCAL_WRITE as well"]);
    says(context.query_port(2).unwrap_err(), &["query_port", "2"]);
    Ok(())
}

#[test]
fn a_call_to_fail_under_its_c_name() -> Result<()> {
    let (sim, a, _b) = pair()?;
    let (host, verb) = (a.context.host().ip()?, "ibv_reg_mr".into());
    let fault = softverbs::sim::Fault::FailCall { host, verb, nth: 1, errno: libc::ENOMEM };
    says(sim.inject(fault).unwrap_err(), &["reg_mr, not ibv_reg_mr"]);
    Ok(())
}

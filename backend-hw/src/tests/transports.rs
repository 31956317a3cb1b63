//! What differs on InfiniBand, EFA and iWARP.

use softverbs_abi::c::IBV_QPS_RTS;
use softverbs_api::ErrorKind::{AddrNotAvailable, InvalidInput, Unsupported};
use softverbs_api::*;

use super::stand_in::{Nic, nic};
use super::{Fixture, host_with, refused};

fn infiniband_host() -> Host {
    let mut device = Nic::new("mlx4");
    device.infiniband = true;
    host_with(device)
}

#[test]
fn the_hosts_ip_is_that_of_an_interface_unless_the_gid_is_one() -> Result<()> {
    assert_eq!(infiniband_host().ip()?.to_string(), "127.0.0.1");
    assert_eq!(host_with(Nic::new("siw")).ip()?.to_string(), "127.0.0.1");
    assert_eq!(host_with(Nic::new("mlx5")).ip()?.to_string(), "192.0.2.1");
    refused(host_with(Nic::new("efa")).ip(), AddrNotAvailable, "exchange Endpoints");
    Ok(())
}

#[test]
fn only_the_filled_gid_rows_are_listed() -> Result<()> {
    let context = infiniband_host().open("nic0")?;
    assert_eq!(context.query_gids(1)?.len(), 1);
    // SAFETY: the call only reads.
    assert_eq!(unsafe { context.verbs() }.query_gid(1, 1)?, None);
    drop(context);
    assert_eq!(Fixture::new("siw").context.query_gids(1)?.len(), 1);
    Ok(())
}

/// Returns a send of no bytes from a UD QP to itself.
fn datagram(fixture: &Fixture, qp: &Qp) -> SendRequest<'static> {
    SendRequest::send(()).to(&fixture.pd.create_ah(&AhAttr::new(1)).unwrap(), qp.qp_num(), 0)
}

#[test]
fn efa_brings_up_a_ud_qp_and_reports_its_state() -> Result<()> {
    let fixture = Fixture::new("efa");
    assert_eq!(fixture.ready(&fixture.init(QpType::Ud)).state()?, QpState::Rts);
    assert!(fixture.context.query_port(1)?.grh_required);
    Ok(())
}

#[test]
fn efa_says_what_it_lacks() {
    let fixture = Fixture::new("efa");
    refused(fixture.pd.create_qp(&fixture.init(QpType::Rc)), Unsupported, "only UD");
    let qp = fixture.ready(&fixture.init(QpType::Ud));
    refused(qp.post_send(datagram(&fixture, &qp).signaled(false)), InvalidInput, "only signalled");
    refused(qp.post_recv(1, ()), InvalidInput, "needs a buffer");
}

#[test]
fn efa_does_not_reset_a_qp() -> Result<()> {
    let fixture = Fixture::new("efa");
    let qp = fixture.ready(&fixture.init(QpType::Ud));
    qp.post_send(datagram(&fixture, &qp).tag(1))?;
    refused(qp.reset(), Unsupported, "destroy it");
    assert_eq!(fixture.completion().tag(), 1);
    Ok(())
}

#[test]
fn efa_drops_the_completions_of_a_destroyed_qp_and_keeps_the_rest() -> Result<()> {
    for number_is_reused in [false, true] {
        let fixture = Fixture::new("efa");
        let [kept, destroyed] = [(); 2].map(|()| fixture.ready(&fixture.init(QpType::Ud)));
        destroyed.post_send(datagram(&fixture, &destroyed))?;
        kept.post_send(datagram(&fixture, &kept).tag(1))?;
        drop(destroyed);
        let _new = number_is_reused.then(|| fixture.ready(&fixture.init(QpType::Ud)));
        kept.post_send(datagram(&fixture, &kept).tag(2))?;
        assert_eq!([(); 2].map(|()| fixture.completion().tag()), [1, 2]);
        assert!(fixture.cq.poll()?.is_none());
    }
    Ok(())
}

#[test]
fn iwarp_sends_only_once_the_kernel_has_connected_the_qp() -> Result<()> {
    let fixture = Fixture::new("siw");
    let qp = fixture.pd.create_qp(&fixture.init(QpType::Rc))?;
    qp.modify(&QpAttr::to(QpState::Init))?;
    refused(qp.post_send(SendRequest::send(())), InvalidInput, "not reached RTS");
    nic(|nic| nic.qps.get_mut(&qp.qp_num()).unwrap().state = IBV_QPS_RTS);
    qp.post_send(SendRequest::send(()).tag(1))?;
    assert_eq!((fixture.completion().tag(), qp.state()?), (1, QpState::Rts));
    Ok(())
}

#[test]
fn a_post_on_siw_fails_for_exactly_the_requests_that_were_not_queued() -> Result<()> {
    let fixture = Fixture::new("siw");
    let qp = fixture.pd.create_qp(&fixture.init(QpType::Rc))?;
    nic(|nic| nic.qps.get_mut(&qp.qp_num()).unwrap().state = IBV_QPS_RTS);
    let mut list = Vec::from_iter((0..3).map(|tag| SendRequest::send(()).tag(tag)));
    assert_eq!(qp.post_send_list(&mut list).unwrap_err().index(), 2);
    assert_eq!([(); 2].map(|()| fixture.completion().tag()), [0, 1]);
    nic(|nic| nic.doorbell_fails = true);
    qp.post_send_list(&mut list)?;
    assert_eq!(fixture.completion().tag(), 2);
    Ok(())
}

#[test]
fn iwarp_says_what_it_lacks() -> Result<()> {
    let fixture = Fixture::new("siw");
    refused(fixture.pd.create_qp(&fixture.init(QpType::Ud)), Unsupported, "only RC");
    let qp = fixture.pd.create_qp(&fixture.init(QpType::Rc))?;
    refused(qp.connect(&qp.endpoint()?), Unsupported, "use Host::connect");
    qp.post_recv(1, fixture.message())?;
    refused(qp.reset(), Unsupported, "destroy it");
    Ok(())
}

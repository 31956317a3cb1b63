//! Calls that a driver would crash on, or would answer with a misleading error or size.

use softverbs_api::ErrorKind::{Exhausted, InvalidInput, Unsupported};
use softverbs_api::*;

use super::{Fixture, refused};

#[test]
fn mlx5_names_the_state_when_a_send_comes_before_rts() -> Result<()> {
    use QpState::*;
    let fixture = Fixture::new("mlx5");
    let qp = fixture.ready(&fixture.init(QpType::Rc));
    for state in [Reset, Init, Rtr, Error] {
        qp.modify(&QpAttr::to(state))?;
        refused(qp.post_send(SendRequest::send(())), InvalidInput, "not reached RTS");
    }
    qp.reset()?;
    qp.bring_up(&QpAttr::default())?;
    qp.modify(&QpAttr::to(Error))?;
    Ok(qp.post_send(SendRequest::send(()))?)
}

#[test]
fn a_full_extended_qp_refuses_a_request_and_keeps_the_others() -> Result<()> {
    for driver in ["mlx5", "bnxt_re"] {
        let fixture = Fixture::new(driver);
        let qp = fixture.ready(&fixture.init(QpType::Rc).send_ops(SendOps::SEND));
        let send = |tag| qp.post_send(SendRequest::send(()).tag(tag));
        (0..2).try_for_each(send)?;
        refused(send(2), Exhausted, "the queue is full");
        assert_eq!([(); 2].map(|()| fixture.completion().tag()), [0, 1]);
        let write = SendRequest::write((), RemoteAddr::new(0, 0));
        refused(qp.post_send(write), InvalidInput, "send_ops");
    }
    Ok(())
}

#[test]
fn mlx5_does_not_reset_an_opened_xrc_qp() -> Result<()> {
    let fixture = Fixture::new("mlx5");
    let xrcd = fixture.context.open_xrcd(&raw::XrcdDesc::default())?;
    let created = xrcd.create_qp()?;
    refused(xrcd.open_qp(created.qp_num())?.reset(), Unsupported, "the handle that created it");
    created.reset().map(drop)
}

#[test]
fn mlx5_is_given_no_port_that_it_lacks() -> Result<()> {
    let fixture = Fixture::new("mlx5");
    let qp = fixture.pd.create_qp(&fixture.init(QpType::RawPacket))?;
    for port in [0, 255] {
        refused(qp.modify(&QpAttr::to(QpState::Init).port(port)), InvalidInput, "has no port");
    }
    Ok(())
}

#[test]
fn a_transition_that_the_driver_lacks_is_named() -> Result<()> {
    let fixture = Fixture::new("mlx5");
    let qp = fixture.ready(&fixture.init(QpType::Rc));
    refused(qp.modify(&QpAttr::to(QpState::Sqd)), InvalidInput, "cannot move a QP to SQD");
    drop((qp, fixture));

    let fixture = Fixture::new("irdma");
    let qp = fixture.ready(&fixture.init(QpType::Rc));
    qp.reset()?;
    refused(qp.bring_up(&QpAttr::default().access(Access::empty())), InvalidInput, "was reset");
    Ok(())
}

#[test]
fn a_region_is_zero_based_although_the_driver_refuses_the_flag() -> Result<()> {
    assert_eq!(Fixture::new("efa").pd.alloc_shared(8, Access::ZERO_BASED)?.remote().addr, 0);
    Ok(())
}

#[test]
fn bnxt_re_does_not_resize_a_cq() {
    refused(Fixture::new("bnxt_re").cq.resize(0), Unsupported, "create the CQ with the size");
}

#[test]
fn mlx4_creates_a_cq_with_timestamps() -> Result<()> {
    Fixture::new("mlx4").context.create_cq(CqInit::new(1).timestamps(true)).map(drop)
}

#[test]
fn a_failure_without_an_errno_is_einval() {
    let fixture = Fixture::new("bnxt_re");
    let mut init = fixture.init(QpType::Rc);
    init.cap.max_inline_data = 97;
    // This leaves ENOENT in `errno`.
    std::fs::File::open("").unwrap_err();
    refused(fixture.pd.create_qp(&init), InvalidInput, "inline size");
    drop((init, fixture));

    let address = AhAttr::new(1).grh(GlobalRoute::new(Gid::default(), 9));
    refused(Fixture::new("irdma").pd.create_ah(&address), InvalidInput, "GID index");
}

#[test]
fn mlx5_reports_the_size_that_an_srq_was_created_with() -> Result<()> {
    let fixture = Fixture::new("mlx5");
    assert_eq!(fixture.pd.create_srq(SrqAttr::new(8, 1))?.query()?.max_wr, 15);
    Ok(())
}

#[test]
fn bnxt_re_reports_the_sizes_that_a_qp_was_created_with() -> Result<()> {
    let fixture = Fixture::new("bnxt_re");
    let qp = fixture.pd.create_qp(&fixture.init(QpType::Rc))?;
    assert_eq!(qp.query()?.cap, Some(qp.cap()));
    Ok(())
}

#[test]
fn irdma_reports_no_attribute_that_it_gets_wrong() -> Result<()> {
    let fixture = Fixture::new("irdma");
    let attr = fixture.ready(&fixture.init(QpType::Rc)).query()?;
    assert_eq!((attr.state, attr.pkey_index, attr.timeout), (Some(QpState::Rts), None, None));
    Ok(())
}

/// `scripts/ci-hardware.sh` runs this one.
#[test]
#[ignore = "needs the drivers of rdma-core"]
fn the_installed_drivers_are_identified_by_their_code() {
    use softverbs_abi::c::{ibv_context, ibv_device};

    use crate::driver::{Driver, Kind};

    for (file, function, kind) in [
        ("libmlx5.so.1", "mlx5dv_init_obj", Kind::Mlx5),
        ("libmlx4.so.1", "mlx4dv_init_obj", Kind::Mlx4),
        ("libefa.so.1", "efadv_query_device", Kind::Efa),
        ("libc.so.6", "getpid", Kind::Unknown),
    ] {
        let mut device = ibv_device::default();
        let mut context = ibv_context { device: &mut device, ..Default::default() };
        // SAFETY: the library stays loaded, and only the function's address is used.
        let driver = unsafe {
            let library = std::mem::ManuallyDrop::new(libloading::Library::new(file).unwrap());
            context.ops.poll_cq = Some(*library.get(function.as_bytes()).unwrap());
            Driver::identify(&mut context).unwrap()
        };
        assert_eq!((driver.kind, driver.mlx5_create_qp.is_some()), (kind, kind == Kind::Mlx5));
    }
}

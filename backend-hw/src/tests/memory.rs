//! No driver may touch memory other than a request's buffer, or copy to or from a shared region.

use softverbs_api::ErrorKind::{InvalidInput, Unsupported};
use softverbs_api::*;

use super::stand_in::{Nic, nic};
use super::{Fixture, MESSAGE, host_with, refused};

/// Returns a region, and a region whose address in the process is the first one's iova. A driver
/// that writes through an SGE's address therefore changes the second.
fn region_and_bystander(fixture: &Fixture) -> (SharedRegion, SharedRegion) {
    let bystander = fixture.pd.alloc_shared(8, Access::empty()).unwrap();
    let region = fixture.pd.alloc_shared_at(bystander.remote().addr, 8, Access::LOCAL_WRITE);
    (region.unwrap(), bystander)
}

#[track_caller]
fn assert_arrived_by_dma((region, bystander): &(SharedRegion, SharedRegion)) {
    assert_eq!(bystander.to_vec().unwrap(), [0; 8], "the driver wrote through the iova");
    assert_eq!(region.to_vec().unwrap(), MESSAGE);
    assert_eq!(nic(|nic| nic.cpu_copies), 0);
}

#[test]
fn mlx5_receives_8_bytes_into_a_region_with_an_iova() -> Result<()> {
    for (qp_type, extended) in [(QpType::Rc, false), (QpType::Uc, false), (QpType::Rc, true)] {
        let fixture = Fixture::new("mlx5");
        let mut init = fixture.init(qp_type);
        init.send_ops = extended.then_some(SendOps::SEND);
        let (qp, regions) = (fixture.ready(&init), region_and_bystander(&fixture));
        qp.post_recv(1, regions.0.clone())?;
        qp.post_send(SendRequest::send(fixture.message()))?;
        assert_eq!(fixture.completion().tag(), 1);
        assert_arrived_by_dma(&regions);
    }
    Ok(())
}

#[test]
fn mlx5_receives_by_dma_on_an_srq() -> Result<()> {
    let fixture = Fixture::new("mlx5");
    let (srq, regions) =
        (fixture.pd.create_srq(SrqAttr::new(8, 1))?, region_and_bystander(&fixture));
    let qp = fixture.ready(&fixture.init(QpType::Rc).srq(&srq));
    srq.post_recv(1, regions.0.clone())?;
    qp.post_send(SendRequest::send(fixture.message()))?;
    assert_arrived_by_dma(&regions);
    Ok(())
}

#[test]
fn mlx5_receives_by_dma_on_the_qp_of_a_cm_id() -> Result<()> {
    let fixture = Fixture::new("mlx5");
    let (id, regions) = (fixture.host.create_id(PortSpace::Tcp)?, region_and_bystander(&fixture));
    id.bind_addr(([127, 0, 0, 1], 0))?;
    let qp = id.create_qp(&fixture.pd, &fixture.init(QpType::Rc))?;
    qp.bring_up(&QpAttr::default())?;
    qp.post_recv(1, regions.0.clone())?;
    qp.post_send(SendRequest::send(fixture.message()))?;
    assert_arrived_by_dma(&regions);
    Ok(())
}

#[test]
fn mlx5_stores_the_results_of_reads_and_atomics_by_dma() -> Result<()> {
    for atomic in [false, true] {
        let fixture = Fixture::new("mlx5");
        let qp = fixture.ready(&fixture.init(QpType::Rc).signal_all(true));
        let source = fixture.pd.alloc_shared(8, Access::READ_WRITE_ATOMIC)?;
        source.write(0, MESSAGE)?;
        let regions = region_and_bystander(&fixture);
        qp.post_send(match atomic {
            false => SendRequest::read(regions.0.clone(), source.remote()),
            true => SendRequest::fetch_add(regions.0.clone(), source.remote(), 0),
        })?;
        assert_arrived_by_dma(&regions);
    }
    Ok(())
}

#[test]
fn mlx5_does_not_open_if_scatter_to_cqe_cannot_be_turned_off() {
    let mut device = Nic::new("mlx5");
    device.lacks_mlx5dv = true;
    refused(host_with(device).open("nic0"), Unsupported, "install rdma-core 32");
}

#[test]
fn mlx5_does_not_open_with_its_locks_turned_off() {
    const NAME: &str = "MLX5_SINGLE_THREADED";
    if std::env::var_os(NAME).is_some_and(|value| value == "1") {
        return refused(host_with(Nic::new("mlx5")).open("nic0"), Unsupported, "unset it");
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    let output = child.arg("with_its_locks_turned_off").env(NAME, "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
}

#[test]
fn a_driver_that_always_copies_receives_only_into_a_buf() -> Result<()> {
    for driver in ["hns", "ionic"] {
        let fixture = Fixture::new(driver);
        let (qp, pd) = (fixture.ready(&fixture.init(QpType::Rc)), &fixture.pd);
        let srq = pd.create_srq(SrqAttr::new(8, 1))?;
        for region in [
            region_and_bystander(&fixture).0,
            pd.alloc_shared(8, Access::LOCAL_WRITE)?,
            pd.alloc_shared(8, Access::LOCAL_WRITE | Access::ZERO_BASED)?,
        ] {
            refused(qp.post_recv(1, region.clone()), Unsupported, "use a Buf");
            refused(srq.post_recv(1, region), Unsupported, &format!("the {driver} driver"));
        }
        qp.post_recv(1, pd.alloc_buf(8)?)?;
        qp.post_send(SendRequest::send(fixture.message()))?;
        assert_eq!(&fixture.completion().into_buf()?[..], MESSAGE);
    }
    Ok(())
}

#[test]
fn a_driver_that_copies_gets_no_entry_outside_a_writable_region() -> Result<()> {
    let fixture = Fixture::new("hns");
    let qp = fixture.ready(&fixture.init(QpType::Rc));
    let mut memory = [0_u8; 16];
    let ptr = memory.as_mut_ptr();
    // SAFETY: the memory outlives the regions, and no message arrives.
    unsafe {
        let register = |desc| fixture.pd.register(&desc);
        let post = |sge| qp.post_recv_raw(&raw::RecvWr::new(1, &[sge]));
        let region = register(raw::MrDesc::new(ptr, 8, Access::LOCAL_WRITE))?;
        let read_only = register(raw::MrDesc::new(ptr, 8, Access::empty()))?;
        let moved = register(raw::MrDesc::new(ptr, 8, Access::LOCAL_WRITE).iova(raw::Iova::At(0)))?;
        let sge = region.sge(..)?;
        refused(post(raw::Sge { length: 9, ..sge }), InvalidInput, "outside the region");
        refused(post(raw::Sge { addr: sge.addr - 1, ..sge }), InvalidInput, "outside the region");
        refused(post(read_only.sge(..)?), InvalidInput, "LOCAL_WRITE");
        refused(post(moved.sge(..)?), Unsupported, "iova");
        post(sge)?;
        region.deregister()?;
        refused(post(sge), InvalidInput, "outside the region");
    }
    Ok(())
}

#[test]
fn an_unknown_driver_stores_no_result_in_a_shared_region() -> Result<()> {
    let fixture = Fixture::new("ionic");
    let qp = fixture.ready(&fixture.init(QpType::Rc).signal_all(true));
    let region = fixture.pd.alloc_shared(8, Access::READ_WRITE_ATOMIC)?;
    let read = SendRequest::read(region.clone(), region.remote());
    refused(qp.post_send(read), Unsupported, "use a Buf");
    let add = SendRequest::fetch_add(region.clone(), region.remote(), 0);
    refused(qp.post_send(add), Unsupported, "use a Buf");
    Ok(qp.post_send(SendRequest::read(fixture.message(), region.remote()))?)
}

#[test]
fn a_frame_is_sent_only_from_memory_that_the_driver_may_read() -> Result<()> {
    for driver in ["mlx5", "mlx4"] {
        let fixture = Fixture::new(driver);
        let qp = fixture.ready(&fixture.init(QpType::RawPacket));
        for region in
            [region_and_bystander(&fixture).0, fixture.pd.alloc_shared(8, Access::empty())?]
        {
            refused(qp.post_send(SendRequest::send(region)), Unsupported, "use a Buf");
        }
        assert_eq!(nic(|nic| nic.cpu_copies), 0);
        qp.post_send(SendRequest::send(fixture.message()))?;
    }
    Ok(())
}

#[test]
fn mlx4_gets_no_frame_without_a_destination() {
    let fixture = Fixture::new("mlx4");
    let qp = fixture.ready(&fixture.init(QpType::RawPacket));
    refused(qp.post_send(SendRequest::send(())), InvalidInput, "destination MAC");
    refused(qp.post_send(SendRequest::send_inline(&[0; 5])), InvalidInput, "destination MAC");
}

#[test]
fn mlx5_writes_no_atomic_result_past_a_short_buffer() -> Result<()> {
    let fixture = Fixture::new("mlx5");
    let qp = fixture.ready(&fixture.init(QpType::Rc));
    let region = fixture.pd.alloc_shared(16, Access::READ_WRITE_ATOMIC)?;
    region.write(0, MESSAGE)?;
    let posted = qp.post_send(SendRequest::fetch_add(region.slice(8..12)?, region.remote(), 0));
    assert_eq!(region.to_vec()?[12..], [0; 4]);
    refused(posted, InvalidInput, "8 bytes");
    Ok(())
}

#[test]
fn a_window_is_unbound_with_a_registered_region() -> Result<()> {
    for driver in ["irdma", "mlx4"] {
        let fixture = Fixture::new(driver);
        let qp = fixture.ready(&fixture.init(QpType::Rc));
        let [bound, never_bound] =
            [(); 2].map(|()| fixture.pd.alloc_window(MwType::Type1).unwrap());
        bound.bind(&qp, 1, &fixture.pd.alloc_shared(8, Access::MW_BIND)?, Access::REMOTE_READ)?;
        assert_eq!(fixture.completion().tag(), 1);
        for window in [&bound, &bound, &never_bound] {
            window.unbind(&qp, 2)?;
            assert_eq!(fixture.completion().tag(), 2);
        }
        assert_eq!(nic(|nic| nic.regions.len()), 1, "the windows share one region");
        drop((bound, never_bound));
        assert_eq!(nic(|nic| nic.regions.len()), 0);
    }
    Ok(())
}

#[test]
fn irdma_finds_an_empty_entry_in_an_empty_list() -> Result<()> {
    let fixture = Fixture::new("irdma");
    let qp = fixture.ready(&fixture.init(QpType::Rc));
    // This empty list points at an entry that is not part of it.
    let sges = &[raw::Sge { addr: 1, length: 1, lkey: 1 }][..0];
    // SAFETY: the requests have no buffers.
    unsafe {
        qp.post_recv_raw(&raw::RecvWr::new(1, sges))?;
        qp.post_send_raw(&raw::SendWr::new(2, raw::SendOp::Read(RemoteAddr::new(0, 0)), &[]))?;
    }
    assert_eq!(fixture.completion().tag(), 2);
    Ok(())
}

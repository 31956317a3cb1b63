//! Cases for windows, and for the ways of registering memory.

use softverbs_api::ErrorKind::{Busy, Unsupported};
use softverbs_api::raw::{MrDesc, RecvWr, SendOp, SendWr};
use softverbs_api::{Access, Advice, DeviceCaps, MwType, OdpOps, RemoteAddr, Result, SendRequest};
use softverbs_api::{SharedRegion, WcStatus, Window};

use super::pair::{End, pair, refused, supported};
use crate::Rig;
use crate::case::need;
use crate::deviations::fail_unless_known;

fallible_cases![
    a_type_1_window_opens_and_closes,
    a_type_2_window_opens_and_closes,
    a_send_invalidates_a_window,
    reregistering_changes_the_rights,
    a_region_at_a_chosen_address,
    a_zero_based_region,
    device_memory_is_a_region,
    an_on_demand_region,
    foreign_memory_takes_raw_requests,
];

fn write(from: &End, to: RemoteAddr) -> Result<WcStatus> {
    Ok(from.run(SendRequest::write(from.pd.buf_from("mark")?, to))?.status())
}

/// Checks that a write to `to` lands at `offset` of `region`.
fn assert_lands(from: &End, to: RemoteAddr, region: &SharedRegion, offset: usize) -> Result<()> {
    assert_eq!(write(from, to)?, WcStatus::SUCCESS);
    assert_eq!(region.slice(offset..offset + 4)?.to_vec()?, b"mark");
    Ok(())
}

/// Binds a window on the second of two ends, and checks that the first can write through it.
fn bound(rig: &Rig, mw_type: MwType) -> Result<(End, End, Window, RemoteAddr)> {
    let type_2 = DeviceCaps::MEM_WINDOW_TYPE_2A | DeviceCaps::MEM_WINDOW_TYPE_2B;
    let cap = if mw_type == MwType::Type1 { DeviceCaps::MEM_WINDOW } else { type_2 };
    need(rig.b.attr.caps.intersects(cap), format_args!("{mw_type:?} windows"));
    let (a, b) = pair(rig)?;
    let region = b.pd.alloc_shared(64, Access::LOCAL_WRITE | Access::MW_BIND)?;
    let window = b.pd.alloc_window(mw_type)?;
    let remote = window.bind(&b.qp, 5, &region.slice(16..32)?, Access::REMOTE_WRITE)?;
    let done = b.next()?;
    assert_eq!((done.tag(), done.status()), (5, WcStatus::SUCCESS));
    assert_lands(&a, remote, &region, 16)?;
    drop(region);
    assert_eq!(write(&a, remote)?, WcStatus::SUCCESS, "the window keeps its region");
    Ok((a, b, window, remote))
}

fn opens_and_closes(rig: &Rig, mw_type: MwType) -> Result<()> {
    let (a, b, window, remote) = bound(rig, mw_type)?;
    window.unbind(&b.qp, 6)?;
    b.next()?.result()?;
    assert_eq!(write(&a, remote)?, WcStatus::REM_ACCESS_ERR);
    Ok(())
}

fn a_type_1_window_opens_and_closes(rig: &Rig) -> Result<()> {
    opens_and_closes(rig, MwType::Type1)
}

fn a_type_2_window_opens_and_closes(rig: &Rig) -> Result<()> {
    opens_and_closes(rig, MwType::Type2)
}

fn a_send_invalidates_a_window(rig: &Rig) -> Result<()> {
    let (a, b, _window, remote) = bound(rig, MwType::Type2)?;
    b.qp.post_recv(0, ())?;
    a.run(SendRequest::send(()).invalidate(remote.rkey))?.result()?;
    match b.next()?.result()?.invalidated {
        Some(rkey) => assert_eq!(rkey, remote.rkey),
        None => fail_unless_known("the receive names no invalidated key"),
    }
    assert_eq!(write(&a, remote)?, WcStatus::REM_ACCESS_ERR);
    Ok(())
}

fn reregistering_changes_the_rights(rig: &Rig) -> Result<()> {
    let (a, b) = pair(rig)?;
    let mut region = b.pd.context().alloc_pd()?.alloc_shared(8, Access::LOCAL_WRITE)?;
    let part = region.slice(..1)?;
    refused(region.reregister(&b.pd, Access::READ_WRITE_ATOMIC), Busy, "slice");
    drop(part);
    supported(region.reregister(&b.pd, Access::READ_WRITE_ATOMIC))?;
    assert_lands(&a, region.remote(), &region, 0)?;
    region.reregister(&b.pd, Access::REMOTE_READ)?;
    assert_eq!(write(&a, region.remote())?, WcStatus::REM_ACCESS_ERR);
    Ok(())
}

fn a_region_at_a_chosen_address(rig: &Rig) -> Result<()> {
    let (a, b) = pair(rig)?;
    let region = b.pd.alloc_shared_at(0x7000_0000, 64, Access::READ_WRITE_ATOMIC)?;
    assert_lands(&a, RemoteAddr::new(0x7000_0010, region.remote().rkey), &region, 16)
}

fn a_zero_based_region(rig: &Rig) -> Result<()> {
    let (a, b) = pair(rig)?;
    let access = Access::READ_WRITE_ATOMIC | Access::ZERO_BASED | Access::RELAXED_ORDERING;
    let region = supported(b.pd.alloc_shared(64, access))?;
    assert_eq!(region.remote().addr, 0);
    assert_lands(&a, region.remote().offset(8), &region, 8)
}

fn device_memory_is_a_region(rig: &Rig) -> Result<()> {
    need(rig.b.attr.max_dm_size > 0, "device memory");
    let (a, b) = pair(rig)?;
    let memory = b.pd.context().alloc_device_memory(256)?;
    let region = memory.register(&b.pd, 64..128, Access::READ_WRITE_ATOMIC)?;
    assert_lands(&a, region.remote().offset(8), &region, 8)?;
    refused(region.load(0), Unsupported, "device memory");
    memory.write(76, "down")?;
    drop(memory);
    a.qp.post_recv(0, a.pd.alloc_buf(8)?)?;
    b.run(SendRequest::send(region.slice(8..16)?))?.result()?;
    assert_eq!(&a.next()?.into_buf()?[..], b"markdown");
    Ok(())
}

fn an_on_demand_region(rig: &Rig) -> Result<()> {
    need(rig.b.attr.odp.explicit && rig.b.attr.odp.rc.contains(OdpOps::WRITE), "on-demand paging");
    let (a, b) = pair(rig)?;
    let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::ON_DEMAND;
    let region = b.pd.alloc_shared(1 << 16, access)?;
    assert_lands(&a, region.remote().offset(40_000), &region, 40_000)?;
    supported(region.slice(..4096)?.advise(Advice::PrefetchWrite, true))
}

fn foreign_memory_takes_raw_requests(rig: &Rig) -> Result<()> {
    let (mut source, mut sink) = (*b"foreign!", [0; 8]);
    let (a, b) = pair(rig)?;
    let register = |end: &End, bytes: &mut [u8; 8]| {
        let desc = MrDesc::new(bytes.as_mut_ptr(), 8, Access::LOCAL_WRITE);
        // SAFETY: the arrays outlive the regions, and peers have no rights to them.
        unsafe { end.pd.register(&desc.iova(softverbs_api::raw::Iova::Any)) }
    };
    let (from, to) = (register(&a, &mut source)?, register(&b, &mut sink)?);
    // SAFETY: neither array is used again until both requests have completed.
    unsafe {
        b.qp.post_recv_raw(&RecvWr::new(11, &[to.sge(1..)?]))?;
        a.qp.post_send_raw(&SendWr::new(12, SendOp::Send, &[from.sge(..7)?]))?;
    }
    let (sent, received) = (a.next()?, b.next()?);
    assert_eq!((sent.tag(), received.tag(), received.result()?.byte_len), (12, 11, 7));
    drop((from, to));
    assert_eq!(&sink, b"\0foreign");
    Ok(())
}

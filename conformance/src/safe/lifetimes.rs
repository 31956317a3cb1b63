//! Cases for dropping and resetting objects that have work in flight.

use softverbs_api::ErrorKind::{InvalidInput, TimedOut};
use softverbs_api::{
    Access, CqInit, QpAttr, QpInit, QpState, QpType, Result, SendRequest, WcStatus,
};

use super::pair::{CAP, End, link, pair, refused, unique};
use crate::Rig;
use crate::rig::{QUIET_PERIOD, WAIT_LIMIT};

fallible_cases![
    a_qp_and_its_requests_keep_all_else_alive,
    a_dropped_qp_releases_its_buffers_and_completions,
    a_reset_returns_work_and_voids_its_completions,
    a_dropped_region_is_closed_to_peers,
    objects_of_another_context_are_refused,
    a_buffer_of_another_pd_fails_on_the_device,
    ranges_and_sizes_are_checked,
];

fn a_qp_and_its_requests_keep_all_else_alive(rig: &Rig) -> Result<()> {
    let (a, End { pd, cq, qp }) = pair(rig)?;
    qp.post_recv(0, pd.alloc_pool(2, 8)?.get()?)?;
    qp.post_recv(0, pd.alloc_shared(8, Access::LOCAL_WRITE)?)?;
    drop(pd);
    for _ in 0..2 {
        a.run(SendRequest::send(a.pd.buf_from("alive")?.freeze()))?.result()?;
    }
    let (first, second) = (cq.wait(WAIT_LIMIT)?, cq.wait(WAIT_LIMIT)?);
    drop((cq, qp));
    assert_eq!((&first.into_buf()?[..], second.result()?.byte_len), (&b"alive"[..], 5));
    Ok(())
}

fn a_dropped_qp_releases_its_buffers_and_completions(rig: &Rig) -> Result<()> {
    let (a, End { pd, cq, qp }) = pair(rig)?;
    let pool = pd.alloc_pool(3, 8)?;
    qp.post_recv(0, pool.get()?)?;
    qp.post_recv(0, pool.get()?)?;
    // The peer posts no receive, so this send stays in flight.
    qp.post_send(SendRequest::send(pool.get()?))?;
    a.run(SendRequest::send(a.pd.buf_from("unpolled")?))?.result()?;
    drop(qp);
    assert_eq!(pool.available(), 3);

    let successor = End::of(&pd, &QpInit::new(QpType::Rc, &cq, CAP))?;
    successor.qp.connect(&successor.qp.endpoint()?)?;
    successor.qp.post_recv(0, pool.get()?)?;
    refused(cq.wait(QUIET_PERIOD), TimedOut, "a completion");
    Ok(())
}

fn a_reset_returns_work_and_voids_its_completions(rig: &Rig) -> Result<()> {
    let (a, b) = pair(rig)?;
    let pool = b.pd.alloc_pool(2, 8)?;
    b.qp.post_recv(1, pool.get()?)?;
    b.qp.post_recv(2, pool.get()?)?;
    b.qp.post_send(SendRequest::send(b.pd.buf_from("stuck")?).tag(3))?;
    a.run(SendRequest::send(a.pd.buf_from("unpolled")?))?.result()?;
    let returned = b.qp.reset()?;
    assert_eq!(returned.iter().map(|work| work.0).collect::<Vec<_>>(), [3, 1, 2]);
    assert_eq!((&unique(&returned[0].1[0])[..], pool.available()), (&b"stuck"[..], 0));
    drop(returned);

    // The new receive has the slot of the old one, whose completion may still be in the CQ.
    let a = End::new(&rig.a, |init| init)?;
    link(&a.qp, &b.qp)?;
    b.qp.post_recv(4, pool.get()?)?;
    refused(b.cq.wait(QUIET_PERIOD), TimedOut, "a completion");
    a.run(SendRequest::send(a.pd.buf_from("fresh")?))?.result()?;
    let done = b.next()?;
    assert_eq!((done.tag(), &done.into_buf()?[..]), (4, &b"fresh"[..]));

    b.qp.post_recv(5, pool.get()?)?;
    b.qp.modify(&QpAttr::to(QpState::Reset))?;
    assert_eq!(pool.available(), 2);
    Ok(())
}

fn a_dropped_region_is_closed_to_peers(rig: &Rig) -> Result<()> {
    let (a, b) = pair(rig)?;
    let part = b.region(64)?.slice(32..)?;
    let remote = part.remote();
    let write = || a.run(SendRequest::write(a.pd.buf_from("x")?, remote)).map(|it| it.status());
    assert_eq!((write()?, part.to_vec()?[0]), (WcStatus::SUCCESS, b'x'));
    drop(part);
    assert_eq!(write()?, WcStatus::REM_ACCESS_ERR);
    Ok(())
}

fn objects_of_another_context_are_refused(rig: &Rig) -> Result<()> {
    let (a, b) = pair(rig)?;
    let words = "another context";
    let foreign = || b.pd.alloc_buf(8).map(SendRequest::send);
    refused(a.qp.post_send(foreign()?), InvalidInput, words);
    refused(a.qp.post_recv(0, b.region(8)?), InvalidInput, words);
    let mut list = vec![SendRequest::send(()), foreign()?];
    refused(a.qp.post_send_list(&mut list), InvalidInput, "in request 1 the buffer");
    assert_eq!(list.len(), 2);
    let ah = b.pd.create_ah(&b.qp.endpoint()?.ah_attr(&a.qp.endpoint()?))?;
    refused(a.qp.post_send(SendRequest::send(()).to(&ah, 2, 0)), InvalidInput, words);
    refused(a.pd.create_qp(&QpInit::new(QpType::Rc, &b.cq, CAP)), InvalidInput, words);
    let init = CqInit::new(1).channel(b.cq.channel());
    refused(a.pd.context().create_cq(init), InvalidInput, words);
    a.send_text(&b, "none of that was posted")
}

fn a_buffer_of_another_pd_fails_on_the_device(rig: &Rig) -> Result<()> {
    let (a, b) = pair(rig)?;
    let (buf, region) = (a.pd.context().alloc_pd()?.alloc_buf(8)?, b.region(8)?);
    a.run_expecting(SendRequest::write(buf, region.remote()), WcStatus::LOC_PROT_ERR)
}

fn ranges_and_sizes_are_checked(rig: &Rig) -> Result<()> {
    let a = End::new(&rig.a, |init| init)?;
    let (part, mut buf) = (a.region(32)?.slice(4..20)?, a.pd.alloc_buf(4)?);
    refused(part.write(15, "ab"), InvalidInput, "15..17 is not within 16 bytes");
    refused(part.read(usize::MAX, &mut [0; 2]), InvalidInput, "not within");
    refused(part.slice(..=usize::MAX), InvalidInput, "not within");
    refused(part.load(0), InvalidInput, "not aligned");
    refused(part.load(12), InvalidInput, "not within");
    assert_eq!(part.load(4)?, 0);
    refused(buf.set("hello"), InvalidInput, "5 bytes do not fit");
    refused(buf.freeze().slice(2..5), InvalidInput, "not within");
    refused(a.pd.alloc_pool(usize::MAX, 64), InvalidInput, "too large");
    assert!(a.region(usize::MAX).is_err() && a.pd.alloc_buf(0)?.is_empty());
    Ok(())
}

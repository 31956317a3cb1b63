//! Cases for SRQs and XRC.

use softverbs_api::{AsyncEventKind, Context, DeviceCaps, QpAttr, QpInit, QpState, QpType, Result};
use softverbs_api::{Element, ErrorKind, SendRequest, SrqAttr, XrcdDesc};

use super::pair::{CAP, End, link, open};
use crate::Rig;
use crate::case::need;
use crate::rig::{WAIT_LIMIT, wait_for};

fallible_cases![
    an_srq_serves_qps_on_different_cqs,
    a_failed_qp_reports_its_last_wqe,
    xrc_requests_choose_their_srq
];

fn expect(context: &Context, kind: AsyncEventKind, about: impl Into<Element>) -> Result<()> {
    let event = wait_for(&format!("the event {kind}"), |limit| match context.wait_event(limit) {
        Err(error) if error.kind() == ErrorKind::TimedOut => None,
        result => Some(result),
    })?;
    assert!(event.kind == kind && event.is_about(about), "{event:?}");
    Ok(())
}

fn an_srq_serves_qps_on_different_cqs(rig: &Rig) -> Result<()> {
    need(rig.b.attr.max_srq > 0, "SRQs");
    let pd = open(&rig.b)?.alloc_pd()?;
    let (srq, pool) = (pd.create_srq(SrqAttr::new(8, 1))?, pd.alloc_pool(4, 8)?);
    let ends = [0, 1].map(|_| {
        let cq = pd.context().create_cq(32)?;
        let b = End::of(&pd, &QpInit::new(QpType::Rc, &cq, CAP).srq(&srq))?;
        let a = End::new(&rig.a, |init| init)?;
        link(&a.qp, &b.qp).map(|()| (a, b))
    });
    let ends = ends.into_iter().collect::<Result<Vec<_>>>()?;
    (0..4).try_for_each(|tag| Ok::<_, softverbs_api::Error>(srq.post_recv(tag, pool.get()?)?))?;
    srq.arm(3)?;
    assert_eq!(srq.query()?.limit, 3);
    for ((a, _), text) in ends.iter().zip(["zero", "one"]) {
        a.run(SendRequest::send(a.pd.buf_from(text)?))?.result()?;
    }
    for (tag, text) in [(1, "one"), (0, "zero")] {
        let done = ends[tag].1.next()?;
        assert_eq!((done.tag(), &done.into_buf()?[..]), (tag as u64, text.as_bytes()));
    }
    expect(pd.context(), AsyncEventKind::SRQ_LIMIT_REACHED, &srq)?;
    if rig.b.attr.caps.contains(DeviceCaps::SRQ_RESIZE) {
        srq.resize(40)?;
        assert!(srq.query()?.max_wr >= 40);
    }
    drop(srq);
    assert_eq!(pool.available(), 2, "the QPs keep the SRQ, and so its receives");
    drop(ends);
    assert_eq!(pool.available(), 4);
    Ok(())
}

fn a_failed_qp_reports_its_last_wqe(rig: &Rig) -> Result<()> {
    need(rig.b.attr.max_srq > 0, "SRQs");
    let pd = open(&rig.b)?.alloc_pd()?;
    let (srq, cq) = (pd.create_srq(SrqAttr::new(8, 1))?, pd.context().create_cq(32)?);
    let b = End::of(&pd, &QpInit::new(QpType::Rc, &cq, CAP).srq(&srq))?;
    link(&End::new(&rig.a, |init| init)?.qp, &b.qp)?;
    b.qp.modify(&QpAttr::to(QpState::Error))?;
    expect(pd.context(), AsyncEventKind::QP_LAST_WQE_REACHED, &b.qp)
}

fn xrc_requests_choose_their_srq(rig: &Rig) -> Result<()> {
    need(rig.b.attr.caps.contains(DeviceCaps::XRC), "XRC");
    let a = End::new(&rig.a, |init| QpInit::new(QpType::XrcSend, &init.send_cq, CAP))?;
    let pd = open(&rig.b)?.alloc_pd()?;
    let (xrcd, cq) = (pd.context().open_xrcd(&XrcdDesc::default())?, pd.context().create_cq(8)?);
    let receiver = xrcd.create_qp()?;
    link(&a.qp, &receiver)?;
    let _share = xrcd.open_qp(receiver.qp_num())?;
    drop(receiver);
    let srq = |tag| {
        let srq = xrcd.create_srq(&pd, &cq, SrqAttr::new(2, 1))?;
        srq.post_recv(tag, pd.alloc_buf(8)?)?;
        Ok::<_, softverbs_api::Error>(srq)
    };
    let srqs = [srq(0)?, srq(1)?];
    for tag in [1, 0] {
        let number = srqs[usize::from(tag)].srq_num().expect("an XRC SRQ has a number");
        a.run(SendRequest::send(a.pd.buf_from([tag])?).to_srq(number))?.result()?;
        let done = cq.wait(WAIT_LIMIT)?;
        assert_eq!((done.tag(), &done.into_buf()?[..]), (tag.into(), &[tag][..]));
    }
    Ok(())
}

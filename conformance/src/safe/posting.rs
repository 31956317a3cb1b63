//! Cases for requests, their buffers and their completions.

use softverbs_api::ErrorKind::{self, Exhausted, InvalidInput};
use softverbs_api::{AtomicCap, Buffer, WcOpcode, WcStatus};
use softverbs_api::{
    Buffers, CqInit, GRH_LEN, QpAttr, QpInit, QpState, QpType, Result, SendRequest,
};

use super::pair::{CAP, End, link, open, pair, pair_with, refused, unique};
use crate::Rig;
use crate::rig::{QUIET_PERIOD, WAIT_LIMIT};

fallible_cases![
    gather_and_scatter_over_all_kinds_of_buffer,
    inline_data_is_copied_by_the_post,
    immediates_arrive_with_their_receives,
    atomics_and_a_fenced_write,
    unsignalled_buffers_return_with_a_later_completion,
    a_refused_list_keeps_what_was_not_posted,
    a_failure_gives_back_tags_and_buffers,
    a_refused_modify_names_the_attributes,
    uc_and_ud_come_up_without_the_cm,
    a_shared_channel_names_the_cq,
];

fn gather_and_scatter_over_all_kinds_of_buffer(rig: &Rig) -> Result<()> {
    let (a, b) = pair_with(rig, |mut init| {
        init.cap = CAP.max_send_sge(3).max_recv_sge(4);
        init
    })?;
    let (from, to) = (a.region(16)?, b.region(16)?);
    from.write(3, "shared")?;
    let frozen = a.pd.buf_from("..frozen..")?.freeze();
    let buf = |len| b.pd.alloc_buf(len).map(Buffer::from);
    b.qp.post_recv(1, [buf(4)?, to.slice(5..12)?.into(), buf(32)?, buf(8)?])?;
    let parts: [Buffer; 3] =
        [a.pd.buf_from("unique")?.into(), frozen.slice(2..8)?.into(), from.slice(3..9)?.into()];
    let sent = a.run(SendRequest::send(parts))?;
    let frozen = frozen.thaw().expect_err("the completion still has a slice");
    drop(sent);
    assert_eq!(frozen.thaw().map(|buf| buf.len()).ok(), Some(10));

    let done = b.next()?;
    assert_eq!((done.tag(), done.result()?.byte_len), (1, 18));
    let got = [0, 2, 3].map(|at| &unique(&done.buffers()[at])[..]);
    assert_eq!(got, [&b"uniq"[..], b"nshared", b""]);
    assert_eq!(to.to_vec()?, b"\0\0\0\0\0uefroze\0\0\0\0");
    refused(done.into_buf(), InvalidInput, "just one Buf");
    Ok(())
}

fn inline_data_is_copied_by_the_post(rig: &Rig) -> Result<()> {
    let (a, b) = pair_with(rig, |mut init| {
        init.cap = CAP.max_inline_data(32);
        init
    })?;
    let (mut bytes, region) = (*b"first", b.region(5)?);
    a.qp.post_send(SendRequest::write_inline(&bytes, region.remote()).signaled(false))?;
    bytes = *b"other";
    a.qp.post_send(SendRequest::send_inline(&bytes))?;
    bytes.fill(0);
    b.qp.post_recv(0, b.pd.alloc_buf(8)?)?;
    assert_eq!((&b.next()?.into_buf()?[..], &region.to_vec()?[..]), (&b"other"[..], &b"first"[..]));
    a.next()?.result().map(drop)
}

fn immediates_arrive_with_their_receives(rig: &Rig) -> Result<()> {
    let (a, b) = pair(rig)?;
    let region = b.region(8)?;
    b.qp.post_recv_list(&mut vec![(1, ().into()), (2, b.pd.alloc_buf(8)?.into())])?;
    a.run(SendRequest::send(()).imm(0x0102_0304))?.result()?;
    a.run(SendRequest::write(a.pd.buf_from("abc")?, region.remote()).imm(9))?.result()?;
    assert_eq!(b.next()?.result()?.imm, Some(0x0102_0304));
    let done = b.next()?;
    let got = done.result()?;
    assert_eq!((got.opcode, got.imm, got.byte_len), (WcOpcode::RECV_RDMA_WITH_IMM, Some(9), 3));
    assert!(done.into_buf()?.is_empty(), "a write puts nothing in the receive's buffer");
    let read = SendRequest::read(a.pd.alloc_buf(1)?, region.remote());
    refused(a.qp.post_send(read.imm(1)), InvalidInput, "immediate");
    Ok(())
}

fn atomics_and_a_fenced_write(rig: &Rig) -> Result<()> {
    crate::case::need(rig.b.attr.atomic_cap != AtomicCap::NONE, "atomics");
    let (a, b) = pair(rig)?;
    let (remote, local) = (b.region(16)?, a.region(8)?);
    let add = SendRequest::fetch_add(a.pd.alloc_buf(8)?, remote.remote(), 40);
    let old = a.run(add)?.into_buf()?;
    assert_eq!(old[..], [0; 8]);
    a.qp.post_send_list(&mut vec![
        SendRequest::compare_swap(&local, remote.remote(), 40, 2).signaled(false),
        SendRequest::write(&local, remote.remote().offset(8)).fence(),
    ])?;
    a.next()?.result()?;
    assert_eq!((local.load(0)?, remote.load(0)?, remote.load(8)?), (40, 2, 40));
    Ok(())
}

fn unsignalled_buffers_return_with_a_later_completion(rig: &Rig) -> Result<()> {
    let (a, b) = pair(rig)?;
    let (pool, region) = (a.pd.alloc_pool(4, 8)?, b.region(8)?);
    for round in 0..10 {
        for _ in 0..3 {
            a.qp.post_send(SendRequest::write(pool.get()?, region.remote()).signaled(false))?;
        }
        a.qp.post_send(SendRequest::write(pool.get()?, region.remote()).tag(round))?;
        refused(pool.get(), Exhausted, "in use");
        let done = a.next()?;
        assert_eq!((done.tag(), pool.available()), (round, 3));
    }
    Ok(())
}

fn a_refused_list_keeps_what_was_not_posted(rig: &Rig) -> Result<()> {
    let (a, b) = pair(rig)?;
    let depth = a.qp.cap().max_send_wr as usize;
    let data = a.pd.buf_from("x")?.freeze();
    // The peer has no receive, so no slot is ever freed.
    let mut list = (0..3 * depth).map(|tag| SendRequest::send(&data).tag(tag as u64)).collect();
    let full = a.qp.post_send_list(&mut list).expect_err("the queue is too short");
    assert_eq!((full.error().kind(), full.index() + list.len()), (Exhausted, 3 * depth));
    assert!(full.index() >= depth);
    let tags: Vec<u64> = a.qp.reset()?.iter().map(|returned| returned.0).collect();
    assert_eq!(tags, (0..full.index() as u64).collect::<Vec<_>>());

    let mut too_many = vec![b.pd.buf_from("kept")?];
    too_many.extend((0..b.qp.cap().max_recv_sge).flat_map(|_| b.pd.alloc_buf(1)));
    let back = b.qp.post_recv(0, too_many).expect_err("too many entries").into_inner();
    assert_eq!(&unique(&back[0])[..], b"kept");
    refused(b.qp.post_recv(0, Buffers::from(b.pd.alloc_buf(1)?.freeze())), InvalidInput, "frozen");
    Ok(())
}

fn a_failure_gives_back_tags_and_buffers(rig: &Rig) -> Result<()> {
    let (a, b) = pair(rig)?;
    let region = b.region(8)?;
    let write = |text, offset| {
        a.pd.buf_from(text).map(|buf| SendRequest::write(buf, region.remote().offset(offset)))
    };
    a.qp.post_send_list(&mut vec![
        write("good", 0)?.signaled(false),
        write("past", 6)?.signaled(false).tag(u64::MAX),
        write("late", 0)?.tag(3),
    ])?;
    for (tag, status, text) in
        [(u64::MAX, WcStatus::REM_ACCESS_ERR, b"past"), (3, WcStatus::WR_FLUSH_ERR, b"late")]
    {
        let done = a.next()?;
        assert_eq!((done.tag(), done.qp_num()), (tag, a.qp.qp_num()));
        refused(done.result(), ErrorKind::Completion(status), &status.to_string());
        assert_eq!(&unique(&done.into_buffers()[0])[..], text);
    }
    Ok(())
}

fn a_refused_modify_names_the_attributes(rig: &Rig) -> Result<()> {
    let a = End::new(&rig.a, |init| init)?;
    let mut attr = a.qp.endpoint()?.qp_attr(&a.qp.endpoint()?);
    attr.path_mtu = None;
    refused(a.qp.bring_up(&attr), InvalidInput, "INIT to RTR on RC lacks PATH_MTU");
    refused(a.qp.modify(&QpAttr::to(QpState::Rts)), InvalidInput, "not a legal move");
    a.qp.connect(&a.qp.endpoint()?)?;
    assert_eq!(a.qp.state()?, QpState::Rts);
    refused(a.qp.bring_up(&attr), InvalidInput, "reset it");
    Ok(())
}

fn uc_and_ud_come_up_without_the_cm(rig: &Rig) -> Result<()> {
    let of = |qp_type| move |init: QpInit| QpInit::new(qp_type, &init.send_cq, CAP);
    if crate::support::transports(rig).iter().any(|setup| setup.qp_type == QpType::Uc) {
        let (a, b) = pair_with(rig, of(QpType::Uc))?;
        a.send_text(&b, "unreliable")?;
    }

    let (a, b) = (End::new(&rig.a, of(QpType::Ud))?, End::new(&rig.b, of(QpType::Ud))?);
    [&a, &b].iter().try_for_each(|end| end.qp.bring_up(&QpAttr::default().qkey(5)))?;
    b.qp.post_recv(0, b.pd.alloc_buf(GRH_LEN + 8)?)?;
    let ah = a.pd.create_ah(&a.qp.endpoint()?.ah_attr(&b.qp.endpoint()?))?;
    let request = SendRequest::send(a.pd.buf_from("datagram")?).to(&ah, b.qp.qp_num(), 5);
    drop(ah);
    let sent = a.run(request)?;
    refused(a.pd.create_reply_ah(&sent, rig.a.port), InvalidInput, "no datagram");
    assert_eq!(&b.next()?.into_buf()?[GRH_LEN..], b"datagram");
    Ok(())
}

fn a_shared_channel_names_the_cq(rig: &Rig) -> Result<()> {
    let (a, pd) = (End::new(&rig.a, |init| init)?, open(&rig.b)?.alloc_pd()?);
    let channel = pd.context().create_comp_channel()?;
    let cq = || pd.context().create_cq(CqInit::new(32).channel(&channel));
    let (sends, receives) = (cq()?, cq()?);
    let qp = pd.create_qp(&QpInit::new(QpType::Rc, &sends, CAP).recv_cq(&receives))?;
    link(&a.qp, &qp)?;
    qp.post_recv_list(&mut vec![(1, ().into()), (2, ().into())])?;
    sends.arm(false).and(receives.arm(true))?;
    a.run(SendRequest::send(()))?.result()?;
    refused(channel.wait(QUIET_PERIOD), ErrorKind::TimedOut, "completion event");
    a.run(SendRequest::send(()).solicited())?.result()?;
    assert_eq!(channel.wait(WAIT_LIMIT)?, receives);
    refused(receives.wait(QUIET_PERIOD), InvalidInput, "shares its channel");
    let mut done = Vec::new();
    let counts = [0, 1, 40].map(|max| receives.poll_many(&mut done, max));
    assert_eq!((counts, done[1].tag()), ([Ok(0), Ok(1), Ok(1)], 2));
    Ok(())
}

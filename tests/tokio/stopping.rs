//! QPs that are drained, reset or dropped, and CQs that overrun.

use softverbs::sim::{Action, Fault, Network, PacketKind, Rule, Simulation};
use softverbs::{Access, AsyncEventKind, BufPool, Host, QpAttr, QpCap, QpInit, QpState, QpType};
use softverbs::{Result, SendRequest, Srq, SrqAttr, WcStatus};

use crate::{End, PATIENCE, everywhere};

/// An SRQ that holds all four buffers of its pool, and a CQ for its QPs.
struct Server {
    end: End,
    srq: Srq,
    pool: BufPool,
}

impl Server {
    fn on(host: &Host) -> Result<Self> {
        let end = End::on(host)?;
        let (srq, pool) = (end.pd.create_srq(SrqAttr::new(8, 1))?, end.pd.alloc_pool(4, 16384)?);
        let server = Self { end, srq, pool };
        assert_eq!(server.refill()?, 4);
        Ok(server)
    }

    /// Posts the pool's free buffers, and returns their number.
    fn refill(&self) -> Result<usize> {
        let count = self.pool.available();
        (0..count).try_for_each(|_| Ok(self.srq.post_recv(5, self.pool.get()?)?)).map(|()| count)
    }

    /// Returns the client's end of a new connection, and the server's.
    fn connect(&self, client: &Host) -> Result<(End, End)> {
        let End { pd, cq, .. } = &self.end;
        let qp = pd.create_qp(&QpInit::new(QpType::Rc, cq, QpCap::new(4, 0)).srq(&self.srq))?;
        End::on(client)?.joined(End { pd: pd.clone(), cq: cq.clone(), qp })
    }
}

fn send(end: &End, message: &str) -> Result<()> {
    end.qp.post_send(SendRequest::send(end.pd.buf_from(message)?))?;
    end.cq.wait(PATIENCE)?.result().map(drop)
}

#[test]
fn a_qp_that_is_dropped_reset_or_drained_gives_back_its_srq_buffers() {
    everywhere(async |client, server| {
        let server = Server::on(&server)?;
        let (bystander, _its_peer) = server.connect(&client)?;
        for round in 0..9 {
            let (near, far) = server.connect(&client)?;
            send(&near, "one")?;
            send(&bystander, "other")?;
            send(&near, "two")?;
            match round % 3 {
                0 => drop(far),
                1 => {
                    let tags = far.qp.reset()?.into_iter().map(|(tag, _)| tag);
                    assert_eq!(Vec::from_iter(tags), [5, 5]);
                }
                _ => {
                    let drained = far.qp.drain_async().await?.into_iter();
                    let texts = drained.map(|done| done.into_buf().map(|buf| buf.to_vec()));
                    assert_eq!(texts.collect::<Result<Vec<_>>>()?, [b"one", b"two"]);
                }
            }
            assert_eq!(server.refill()?, 2, "in round {round}");
            assert_eq!(*server.end.cq.wait_async().await?.into_buf()?, *b"other");
            assert!(server.end.cq.poll()?.is_none());
            assert_eq!(server.refill()?, 1);
        }
        Ok(())
    });
}

#[test]
fn a_half_filled_srq_buffer_comes_back_too() -> Result<()> {
    let (memory, simulation) = (Network::memory(), Simulation::new(0));
    for (network, reset) in
        [&memory, &simulation].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let (client, host) = (network.host()?, network.host()?);
        let server = Server::on(&host)?;
        let (near, far) = server.connect(&client)?;
        network.inject(Fault::LateCompletions(host.ip()?, PATIENCE))?;
        let all_but_the_first = Rule::new(Action::Drop, PacketKind::Send).nth(2).times(u64::MAX);
        network.inject(Fault::Rule(all_but_the_first))?;
        near.qp.post_send(SendRequest::send(near.pd.alloc_buf(16384)?))?;
        assert_eq!(near.cq.wait(PATIENCE)?.status(), WcStatus::RETRY_EXC_ERR);
        assert_eq!(server.pool.available(), 0);
        match reset {
            true => assert_eq!(far.qp.reset()?.len(), 1),
            false => drop(far),
        }
        assert_eq!(server.pool.available(), 1);
        network.inject(Fault::Heal)?;
    }
    Ok(())
}

#[test]
fn a_reset_returns_unsignalled_sends_that_no_polled_completion_has_ended() -> Result<()> {
    let host = Simulation::new(0).host()?;
    let server = Server::on(&host)?;
    let connections = [server.connect(&host)?, server.connect(&host)?, server.connect(&host)?];
    let pool = server.end.pd.alloc_pool(12, 8)?;
    for (near, far) in &connections {
        let target = near.pd.alloc_shared(8, Access::READ_WRITE_ATOMIC)?;
        for tag in 0..4 {
            let write = SendRequest::write(pool.get()?, target.remote());
            far.qp.post_send(write.tag(tag).signaled(tag % 2 == 1))?;
        }
        host.sleep(PATIENCE)?;
    }
    let reset = |index: usize| -> Result<Vec<u64>> {
        Ok(connections[index].1.qp.reset()?.into_iter().map(|(tag, _)| tag).collect())
    };
    assert_eq!(reset(1)?, [0, 1, 2, 3]);
    assert_eq!(server.end.cq.wait(PATIENCE)?.tag(), 1);
    assert_eq!(pool.available(), 6);
    assert_eq!(reset(2)?, [0, 1, 2, 3]);
    assert_eq!(reset(0)?, [2, 3]);
    assert_eq!(pool.available(), 12);
    Ok(())
}

#[test]
fn a_reset_neither_adds_nor_removes_a_last_wqe_event() -> Result<()> {
    let (memory, simulation) = (Network::memory(), Simulation::new(0));
    let mut counts = Vec::new();
    for (network, watches_fd) in [(&memory, false), (&memory, true), (&simulation, false)] {
        let host = network.host()?;
        let server = Server::on(&host)?;
        let ((near, far), context) = (server.connect(&host)?, server.end.pd.context());
        if watches_fd {
            assert!(context.fd().is_some());
        }
        let events = || std::iter::from_fn(|| context.poll_event().unwrap()).count();
        far.qp.reset()?;
        far.qp.connect(&near.qp.endpoint()?)?;
        let after_reset = events();
        far.qp.modify(&QpAttr::to(QpState::Error))?;
        far.qp.reset()?;
        counts.push((after_reset, events()));
    }
    assert_eq!(counts, [(0, 1); 3]);
    Ok(())
}

#[test]
fn an_endpoint_from_before_a_reset_works_with_a_new_peer() -> Result<()> {
    let host = Simulation::new(0).host()?;
    let server = End::on(&host)?;
    let published = server.qp.endpoint()?;
    let clients = [End::on(&host)?, End::on(&host)?];
    for client in &clients {
        server.qp.reset()?;
        server.qp.connect(&client.qp.endpoint()?)?;
        client.qp.connect(&published)?;
        client.qp.post_recv(0, client.pd.alloc_buf(8)?)?;
        send(&server, "hello")?;
        assert_eq!(*client.cq.wait(PATIENCE)?.into_buf()?, *b"hello");
    }
    // A peer that has had this PSN may still get packets of its old connection.
    server.qp.reset()?;
    clients[0].qp.reset()?;
    server.qp.connect(&clients[0].qp.endpoint()?)?;
    assert_ne!(server.qp.endpoint()?.psn, published.psn);
    Ok(())
}

#[test]
fn a_drain_ends_both_queues_and_says_which_is_which() {
    everywhere(async |client, server| {
        let (near, _far) = End::on(&client)?.joined(End::on(&server)?)?;
        near.qp.post_recv(1, ())?;
        near.qp.post_send(SendRequest::send(()).tag(2))?;
        let mut submission = near.qp.submit_async(SendRequest::send(())).await?;
        let drained = near.qp.drain_async().await?;
        assert!(drained.iter().all(|done| done.status() == WcStatus::WR_FLUSH_ERR));
        let mut queues = Vec::from_iter(drained.iter().map(|done| (done.tag(), done.is_recv())));
        queues.sort();
        assert_eq!(queues, [(1, true), (2, false)]);
        assert_eq!(submission.wait_async().await?.status(), WcStatus::WR_FLUSH_ERR);
        assert!(near.qp.drain_async().await?.is_empty());
        Ok(())
    });
}

#[tokio::test]
async fn an_event_that_a_drain_takes_still_reaches_the_program_and_names_its_qp() -> Result<()> {
    for watches_fd in [false, true] {
        let host = Network::memory().host()?;
        let server = Server::on(&host)?;
        let ((_near, far), context) = (server.connect(&host)?, server.end.pd.context());
        if watches_fd {
            assert!(context.fd().is_some());
        }
        let (event, drained) = tokio::join!(context.wait_event_async(), far.qp.drain_async());
        let (event, expected) = (event?, AsyncEventKind::QP_LAST_WQE_REACHED);
        assert_eq!((event.kind, event.qp_num()), (expected, Some(far.qp.qp_num())));
        assert!(drained?.is_empty());

        // The events of a QP go with it.
        let (_near, far) = server.connect(&host)?;
        far.qp.modify(&QpAttr::to(QpState::Error))?;
        drop(far);
        assert_eq!(context.poll_event()?, None);
    }
    Ok(())
}

#[test]
fn every_wait_on_a_cq_that_has_overrun_fails() {
    everywhere(async |client, server| {
        let pd = End::on(&server)?.pd;
        let small = End::new(pd.clone(), pd.context().create_cq(2)?)?;
        let (near, far) = End::on(&client)?.joined(small)?;
        let target = near.pd.alloc_shared(8, Access::READ_WRITE_ATOMIC)?;
        let context = pd.context();
        for _ in 0..=far.cq.capacity() {
            far.qp.post_send(SendRequest::write((), target.remote()))?;
        }
        let overrun = loop {
            let event = context.wait_event_async().await?;
            if event.kind == AsyncEventKind::CQ_ERR {
                break event;
            }
        };
        assert_eq!(overrun.qp_num(), None);
        while far.cq.poll()?.is_some() {}
        let mut submission = far.qp.submit_async(SendRequest::send(())).await?;
        let error = far.cq.wait_async().await.unwrap_err();
        assert!(error.explanation().contains("overran"), "{error}");
        let errors = [
            far.cq.wait_many_async(&mut Vec::new(), 1).await.unwrap_err(),
            far.cq.wait(None).unwrap_err(),
            error,
        ];
        assert_eq!(errors.map(|error| error.errno()), [libc::EOVERFLOW; 3]);
        // A device that goes on using the CQ may still flush the request.
        match submission.wait_async().await {
            Ok(done) => assert_eq!(done.status(), WcStatus::WR_FLUSH_ERR),
            Err(error) => assert_eq!(error.errno(), libc::EOVERFLOW),
        }
        Ok(())
    });
}

#[test]
fn a_wait_finds_an_overrun_whose_event_nobody_reads() {
    everywhere(async |client, server| {
        let pd = End::on(&server)?.pd;
        let small = End::new(pd.clone(), pd.context().create_cq(2)?)?;
        let (near, far) = End::on(&client)?.joined(small)?;
        for _ in 0..=far.cq.capacity() {
            far.qp.post_recv(0, ())?;
            near.qp.post_send(SendRequest::send(()))?;
        }
        while far.qp.state()? != QpState::Error {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
        let error = loop {
            if let Err(error) = far.cq.wait_async().await {
                break error;
            }
        };
        assert_eq!(error.errno(), libc::EOVERFLOW, "{error}");
        assert!(pd.context().wait_event_async().await?.is_about(&far.cq));
        Ok(())
    });
}

#[test]
fn the_descriptor_shows_an_event_that_the_library_has_taken() -> Result<()> {
    for asks_early in [false, true] {
        let host = Network::memory().host()?;
        let server = Server::on(&host)?;
        let context = server.end.pd.context();
        let is_readable = || {
            let fd = std::os::fd::AsRawFd::as_raw_fd(&context.fd().unwrap());
            // SAFETY: the array has one entry.
            unsafe {
                libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, 0) == 1
            }
        };
        assert!(!asks_early || !is_readable());
        let ((_near, failed), dropped) = (server.connect(&host)?, server.connect(&host)?);
        failed.qp.modify(&QpAttr::to(QpState::Error))?;
        assert!(!asks_early || is_readable());
        drop(dropped);
        assert!(is_readable());
        assert_eq!(context.poll_event()?.unwrap().qp_num(), Some(failed.qp.qp_num()));
        assert!(!is_readable());
    }
    Ok(())
}

//! Requests that are awaited one by one, and the waits for room, buffers and batches.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Waker};

use softverbs::sim::{Fault, Network};
use softverbs::{Access, CqInit, Error, ErrorKind, Qp, QpCap, QpInit, QpType, RemoteAddr, Result};
use softverbs::{SendRequest, WcStatus};
use tokio::task::JoinSet;

use crate::{End, everywhere, is_pending};

fn nothing() -> SendRequest<'static> {
    SendRequest::send(())
}

/// Fills the send queue with sends that complete only when the peer posts receives.
fn fill(qp: &Qp) -> Result<u32> {
    let depth = qp.cap().max_send_wr;
    (0..depth).try_for_each(|_| qp.post_send(nothing()))?;
    Ok(depth)
}

#[test]
fn many_tasks_on_a_shared_cq_each_get_their_own_completion() {
    const TASKS: u64 = 48;
    const ROUNDS: u64 = 20;
    everywhere(async |client, server| {
        let (near, far) = (End::on(&client)?, End::on(&server)?);
        let counters = far.pd.alloc_shared(8 * TASKS as usize, Access::READ_WRITE_ATOMIC)?;
        let (pool, mut pairs) = (near.pd.alloc_pool(16, 8)?, Vec::new());
        for _ in 0..3 {
            let qp = near.pd.create_qp(&QpInit::new(QpType::Rc, &near.cq, QpCap::new(2, 1)))?;
            let end = End { pd: near.pd.clone(), cq: near.cq.clone(), qp };
            pairs.push(end.joined(End::new(far.pd.clone(), far.cq.clone())?)?);
        }
        let mut tasks = JoinSet::<Result<()>>::new();
        for task in 0..TASKS {
            let (qp, pool) = (pairs[task as usize % 3].0.qp.clone(), pool.clone());
            let at = counters.remote().offset(8 * task);
            tasks.spawn(async move {
                for round in 0..ROUNDS {
                    let add = SendRequest::fetch_add(pool.get_async().await?, at, task).tag(task);
                    let done = qp.submit_async(add.signaled(false)).await?.wait_async().await?;
                    assert_eq!((done.tag(), done.qp_num()), (task, qp.qp_num()));
                    assert_eq!(*done.into_buf()?, (round * task).to_ne_bytes());
                }
                Ok(())
            });
        }
        // Meanwhile a thread waits on the same CQ for ordinary completions.
        let (near, far) = near.joined(far)?;
        let (qp, cq, to) = (near.qp.clone(), near.cq.clone(), counters.remote());
        let thread = tokio::task::spawn_blocking(move || {
            (0..200).try_for_each(|tag| {
                qp.post_send(SendRequest::write((), to).tag(tag))?;
                cq.wait(crate::PATIENCE).map(|done| assert_eq!(done.tag(), tag))
            })
        });
        tasks.join_all().await.into_iter().collect::<Result<()>>()?;
        thread.await.unwrap()?;
        assert!(near.cq.poll()?.is_none() && far.cq.poll()?.is_none());
        assert_eq!(pool.available(), 16);
        Ok(())
    });
}

#[test]
fn room_goes_to_tasks_in_order_and_past_those_that_give_up() {
    everywhere(async |client, server| {
        let (near, far) = End::on(&client)?.joined(End::on(&server)?)?;
        let (depth, pool) = (fill(&near.qp)?, near.pd.alloc_pool(1, 8)?);
        let mut cancelled = Box::pin(near.qp.submit_async(SendRequest::send(pool.get()?).imm(9)));
        let mut first = pin!(near.qp.submit_async(nothing().imm(1)));
        let mut second = pin!(near.qp.submit_async(nothing().imm(2)));
        assert!(is_pending(&mut cancelled).await && is_pending(&mut first).await);
        assert!(is_pending(&mut second).await);

        far.qp.post_recv(0, ())?;
        far.cq.wait_async().await?;
        near.cq.wait_async().await?.result()?;
        assert!(is_pending(&mut second).await && is_pending(&mut first).await);
        drop(cancelled);
        assert_eq!(pool.available(), 1);
        assert!(is_pending(&mut second).await);
        let mut first = first.await?;
        far.qp.post_recv(0, ())?;
        let mut second = second.await?;

        let mut imms = Vec::new();
        for _ in 0..=depth {
            imms.extend(far.cq.wait_async().await?.result()?.imm);
            far.qp.post_recv(0, ())?;
        }
        assert_eq!(imms, [1, 2]);
        second.wait_async().await?.result()?;
        first.wait_async().await?.result()?;
        assert_eq!(first.wait_async().await.unwrap_err().kind(), ErrorKind::InvalidInput);
        // The ordinary sends' completions were kept for the CQ.
        let mut batch = Vec::new();
        assert_eq!(near.cq.wait_many_async(&mut batch, 0).await?, 0);
        assert_eq!(near.cq.wait_many_async(&mut batch, 3).await?, 3);
        assert_eq!(near.cq.wait_many_async(&mut batch, usize::MAX).await?, depth as usize - 4);
        Ok(())
    });
}

#[test]
fn a_wait_that_is_cancelled_dropped_or_forgotten_holds_up_nothing() {
    everywhere(async |client, server| {
        let (near, far) = End::on(&client)?.joined(End::on(&server)?)?;
        let pool = near.pd.alloc_pool(3, 8)?;
        let submit =
            async || Ok::<_, Error>(near.qp.submit_async(SendRequest::send(pool.get()?)).await?);
        let (mut forgotten, dropped, mut kept) =
            (submit().await?, submit().await?, submit().await?);
        let mut wait = Box::pin(forgotten.wait_async());
        assert!(is_pending(&mut wait).await && is_pending(&mut pin!(kept.wait_async())).await);
        std::mem::forget(wait);
        drop(dropped);
        assert!(is_pending(&mut pin!(pool.get_async())).await, "the device has all the buffers");

        (0..3).try_for_each(|_| far.qp.post_recv(0, far.pd.alloc_buf(8).unwrap()))?;
        let _of_the_dropped = pool.get_async().await?;
        kept.wait_async().await?.into_buf()?;
        forgotten.wait_async().await?.into_buf()?;
        assert!(near.cq.poll()?.is_none());
        Ok(())
    });
}

#[test]
fn a_buffer_goes_past_a_task_that_gives_up_or_stalls() {
    everywhere(async |client, _| {
        let pd = End::on(&client)?.pd;
        let pool = pd.alloc_pool(2, 8)?;
        let (a, b) = (pool.get_async().await?, pool.get_async().await?);
        let (mut stalled, mut cancelled) = (pin!(pool.get_async()), Box::pin(pool.get_async()));
        assert!(is_pending(&mut stalled).await && is_pending(&mut cancelled).await);
        let last = pool.clone();
        let mut last = tokio::spawn(async move { last.get_async().await });
        drop((a, b));
        assert!(is_pending(&mut last).await);
        drop(cancelled);
        let _both = (last.await.unwrap()?, stalled.await?);
        let none = pd.alloc_pool(0, 8)?.get_async().await;
        assert_eq!(none.unwrap_err().kind(), ErrorKind::Exhausted);
        Ok(())
    });
}

#[test]
fn a_reset_ends_submissions_and_makes_room() {
    everywhere(async |client, server| {
        let (near, _far) = End::on(&client)?.joined(End::on(&server)?)?;
        let mut sent =
            near.qp.submit_async(SendRequest::send(near.pd.alloc_buf(8)?).tag(7)).await?;
        (1..near.qp.cap().max_send_wr).try_for_each(|_| near.qp.post_send(nothing()))?;
        let qp = near.qp.clone();
        let mut late =
            tokio::spawn(async move { qp.submit_async(nothing()).await.map_err(Error::from) });
        assert!(is_pending(&mut late).await);
        let (done, returned) = tokio::join!(sent.wait_async(), async { near.qp.reset() });
        assert_eq!(returned?.len(), near.qp.cap().max_send_wr as usize - 1);
        let done = done?;
        assert_eq!((done.tag(), done.status(), done.is_recv()), (7, WcStatus::WR_FLUSH_ERR, false));
        assert_eq!(done.buffers().len(), 1);
        assert_eq!(late.await.unwrap().unwrap_err().kind(), ErrorKind::InvalidInput);
        Ok(())
    });
}

#[test]
fn a_submission_that_could_never_complete_is_refused_with_its_request() {
    everywhere(async |client, server| {
        let (near, _far) = End::on(&client)?.joined(End::on(&server)?)?;
        let refusal = async |qp: &Qp| -> Result<ErrorKind> {
            let request = SendRequest::send(near.pd.alloc_buf(8)?);
            let refused = qp.submit_async(request).await.unwrap_err();
            let kind = refused.error().kind();
            assert_eq!(refused.into_inner().into_buffers().len(), 1);
            Ok(kind)
        };
        let depth = near.qp.cap().max_send_wr;
        (0..depth).try_for_each(|_| near.qp.post_send(nothing().signaled(false)))?;
        assert_eq!(refusal(&near.qp).await?, ErrorKind::Exhausted);

        let context = near.pd.context();
        let shared = context.create_cq(CqInit::new(8).channel(&context.create_comp_channel()?))?;
        for cq in [shared, near.cq.clone()] {
            let unconnected = End::new(near.pd.clone(), cq)?;
            assert_eq!(refusal(&unconnected.qp).await?, ErrorKind::InvalidInput);
        }
        Ok(())
    });
}

#[test]
fn completions_that_nobody_polls_interrupt_a_wait_and_are_not_lost() {
    everywhere(async |client, server| {
        let pd = End::on(&client)?.pd;
        let near = End::new(pd.clone(), pd.context().create_cq(4)?)?;
        let (near, far) = near.joined(End::on(&server)?)?;
        let target = far.pd.alloc_shared(8, Access::READ_WRITE_ATOMIC)?;
        let write = || SendRequest::write((), target.remote());
        let mut unpolled = 0;
        let mut interrupted = loop {
            near.qp.post_send(write())?;
            unpolled += 1;
            let mut submission = near.qp.submit_async(write()).await?;
            if let Err(error) = submission.wait_async().await {
                assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
                break submission;
            }
        };
        assert!(unpolled > near.cq.capacity());
        for _ in 0..unpolled {
            near.cq.wait_async().await?.result()?;
        }
        interrupted.wait_async().await?.result().map(drop)
    });
}

#[test]
fn a_task_that_always_finds_work_lets_others_run() -> Result<()> {
    let host = Network::memory().host()?;
    let (near, _far) = End::on(&host)?.joined(End::on(&host)?)?;
    let (pool, write) =
        (near.pd.alloc_pool(1, 8)?, || SendRequest::write((), RemoteAddr::default()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for call in 0..3 {
        let (other_ran, mut batch) = (Arc::new(AtomicBool::new(false)), Vec::new());
        let flag = other_ran.clone();
        runtime.spawn(async move { flag.store(true, Ordering::Relaxed) });
        runtime.block_on(async {
            for _ in 0..1000 {
                match call {
                    0 => drop(pool.get_async().await?),
                    1 => drop(near.qp.submit_async(write()).await?),
                    _ => {
                        near.qp.post_send(write())?;
                        near.cq.wait_many_async(&mut batch, 1).await?;
                    }
                }
                // This frees the send queue, so that no call has to wait.
                assert!(near.cq.poll()?.is_none());
            }
            assert!(other_ran.load(Ordering::Relaxed), "call {call} never yields");
            Result::<()>::Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_submission_outlives_its_runtime_and_a_failed_poll_and_leaks_nothing() -> Result<()> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (network, stopped, dropped, last) = (Network::memory(), runtime(), runtime(), runtime());
    let host = network.host()?;
    let (near, far) = End::on(&host)?.joined(End::on(&host)?)?;
    let mut submission = stopped.block_on(near.qp.submit_async(nothing()))?;
    assert!(dropped.block_on(is_pending(&mut pin!(submission.wait_async()))));
    drop(dropped);
    let outside = pin!(submission.wait_async()).poll(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(outside, std::task::Poll::Ready(Err(_))), "there is no runtime");

    let (ip, verb) = (host.ip()?, "poll_cq".into());
    network.inject(Fault::FailCall { host: ip, verb, nth: 1, errno: libc::EIO })?;
    assert_eq!(last.block_on(submission.wait_async()).unwrap_err().errno(), libc::EIO);
    far.qp.post_recv(0, ())?;
    last.block_on(submission.wait_async())?.result()?;

    drop(last.block_on(near.qp.submit_async(nothing()))?);
    drop((submission, near, far));
    assert!(!network.leaks().concat().contains("CQ"), "{:?}", network.leaks());
    last.block_on(tokio::task::yield_now());
    assert_eq!(last.metrics().num_alive_tasks(), 0);
    Ok(())
}

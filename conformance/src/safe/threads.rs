//! Cases for several threads on one object, and for the host's synchronisation primitives.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use softverbs_api::ErrorKind::{Disconnected, InvalidInput, TimedOut};
use softverbs_api::{Host, JoinHandle, Result, SendRequest};

use super::pair::{pair, refused};
use crate::Rig;
use crate::rig::{QUIET_PERIOD, WAIT_LIMIT};

fallible_cases![
    threads_share_a_qp_and_a_cq,
    every_sleeper_on_a_cq_is_woken,
    a_spin_on_a_region_sees_the_write,
    a_barrier_holds_round_after_round,
    a_channel_keeps_order_and_reports_its_end,
];

const THREADS: u64 = 4;

/// Runs `body` on several threads, and returns their results.
fn on_threads<T: Send + 'static>(
    host: &Host,
    body: impl Fn(u64) -> Result<T> + Clone + Send + 'static,
) -> Result<impl FnOnce() -> Result<Vec<T>>> {
    let spawn = |index| {
        let body = body.clone();
        host.spawn("worker", move || body(index))
    };
    let threads: Vec<JoinHandle<_>> = (0..THREADS).map(spawn).collect::<Result<_>>()?;
    Ok(|| threads.into_iter().map(|thread| thread.join()?).collect())
}

fn threads_share_a_qp_and_a_cq(rig: &Rig) -> Result<()> {
    const EACH: u64 = 50;
    let (a, b) = pair(rig)?;
    let (region, pool) = (b.region(8)?, a.pd.alloc_pool(32, 8)?);
    let (host, remote, all) = (a.pd.context().host().clone(), region.remote(), pool.clone());
    let join = on_threads(&host, move |thread| {
        let round = |tag: u64| {
            let mut buf = pool.get()?;
            buf.set(tag.to_ne_bytes())?;
            a.qp.post_send(SendRequest::write(pool.get()?, remote).signaled(false))?;
            // The completion may belong to another thread's request, but its buffer must match its
            // tag.
            let done = a.run(SendRequest::write(buf, remote).tag(tag))?;
            let tag = done.tag();
            assert_eq!(done.into_buf()?[..], tag.to_ne_bytes());
            Ok(tag)
        };
        (thread * EACH..(thread + 1) * EACH).map(round).collect::<Result<Vec<_>>>()
    })?;
    let mut tags = join()?.concat();
    tags.sort_unstable();
    assert_eq!((tags, all.available()), ((0..THREADS * EACH).collect(), 32));
    Ok(())
}

fn every_sleeper_on_a_cq_is_woken(rig: &Rig) -> Result<()> {
    let (a, b) = pair(rig)?;
    let host = b.pd.context().host().clone();
    for _ in 0..5 {
        b.qp.post_recv_list(&mut (0..THREADS).map(|tag| (tag, ().into())).collect())?;
        let (cq, start) = (b.cq.clone(), host.now());
        let join = on_threads(&host, move |_| cq.wait(WAIT_LIMIT))?;
        host.sleep(QUIET_PERIOD / 8)?;
        // A burst of messages raises only one event, but each thread must still get a completion.
        let burst = (1..=THREADS).map(|n| SendRequest::send(()).signaled(n == THREADS));
        a.qp.post_send_list(&mut burst.collect())?;
        a.next()?.result()?;
        join()?;
        assert!(host.now() - start < WAIT_LIMIT, "a thread slept until its timeout");
    }
    Ok(())
}

fn a_spin_on_a_region_sees_the_write(rig: &Rig) -> Result<()> {
    let (a, b) = pair(rig)?;
    let (region, host) = (b.region(4096)?, b.pd.context().host());
    a.qp.post_send(SendRequest::write(a.pd.buf_from([7; 4096])?, region.remote()))?;
    let start = host.now();
    while region.load(4088)? >> 56 == 0 {
        assert!(host.now() - start < WAIT_LIMIT, "the write never came");
    }
    a.next()?.result()?;
    assert_eq!(region.to_vec()?, [7; 4096]);
    Ok(())
}

fn a_barrier_holds_round_after_round(rig: &Rig) -> Result<()> {
    let host = Host::new(rig.a.provider.clone());
    let (barrier, arrived) = (host.barrier(THREADS as usize), Arc::new(AtomicUsize::new(0)));
    on_threads(&Host::new(rig.b.provider.clone()), move |_| {
        for round in 1..=20 {
            arrived.fetch_add(1, Ordering::SeqCst);
            barrier.wait()?;
            assert_eq!(arrived.load(Ordering::SeqCst), round * THREADS as usize);
            barrier.wait()?;
        }
        Ok(())
    })?()?;
    let thrower = host.spawn("thrower", || panic::resume_unwind(Box::new(7_u8)))?;
    let caught = panic::catch_unwind(AssertUnwindSafe(|| thrower.join()));
    assert_eq!(caught.expect_err("a join carries the panic").downcast_ref(), Some(&7_u8));
    Ok(())
}

fn a_channel_keeps_order_and_reports_its_end(rig: &Rig) -> Result<()> {
    let host = Host::new(rig.a.provider.clone());
    refused(host.channel::<()>(0), InvalidInput, "at least one");
    let (sender, receiver) = host.channel(2)?;
    refused(receiver.recv(QUIET_PERIOD), TimedOut, "a value in a channel");
    let peer = Host::new(rig.b.provider.clone());
    let thread = peer.spawn("sender", move || (0..50).try_for_each(|n| sender.send(n)))?;
    for n in 0..50 {
        assert_eq!(receiver.recv(WAIT_LIMIT)?, n);
    }
    refused(receiver.recv(WAIT_LIMIT), Disconnected, "no sender");
    let (orphan, _) = host.channel(1)?;
    refused(orphan.send(()), Disconnected, "no receiver");
    thread.join()?
}

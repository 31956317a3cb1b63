//! What the safe layer allocates and frees, seen from the global allocator.

#![cfg(feature = "sim")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::mem;

use softverbs::cm::{CmId, Event, EventChannel};
use softverbs::sim::{Fault, Network};
use softverbs::*;

/// The size of the buffers whose frees are counted. No other allocation has this size.
const WATCHED: usize = 77 * 64;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static WATCHED_FREES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        let watched = layout.size() == WATCHED && layout.align() == 4096;
        WATCHED_FREES.set(WATCHED_FREES.get() + usize::from(watched));
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Makes two connected QPs on one CQ.
fn connected_qps() -> Result<(Pd, Cq, Qp, Qp)> {
    connected_qps_on(&Network::memory())
}

fn connected_qps_on(network: &Network) -> Result<(Pd, Cq, Qp, Qp)> {
    let pd = network.host()?.open_default()?.alloc_pd()?;
    let cq = pd.context().create_cq(128)?;
    let init = QpInit::new(QpType::Rc, &cq, QpCap::new(32, 32).max_inline_data(8));
    let (a, b) = (pd.create_qp(&init)?, pd.create_qp(&init)?);
    a.connect(&b.endpoint()?)?;
    b.connect(&a.endpoint()?)?;
    Ok((pd, cq, a, b))
}

#[test]
fn posting_and_polling_allocate_nothing() -> Result<()> {
    let (pd, cq, a, b) = connected_qps()?;
    let (pool, frozen) = (pd.alloc_pool(32, 64)?, pd.buf_from("frozen")?.freeze());
    let region = pd.alloc_shared(64, Access::READ_WRITE_ATOMIC)?;
    let (mut list, mut done) = (Vec::with_capacity(8), Vec::with_capacity(8));
    let mut round = || -> Result<()> {
        b.post_recv(0, pool.get()?)?;
        b.post_recv(1, &region)?;
        a.post_send(SendRequest::send(&frozen).signaled(false))?;
        a.post_send(SendRequest::send_inline(b"inline"))?;
        for _ in 0..8 {
            list.push(SendRequest::write(pool.get()?, region.remote()));
        }
        a.post_send_list(&mut list)?;
        for _ in 0..3 {
            cq.wait(None)?.result()?;
        }
        while done.len() < 8 {
            cq.poll_many(&mut done, 8)?;
        }
        done.drain(..).try_for_each(|done| done.into_buf().map(drop))
    };
    (0..100).try_for_each(|_| round())?;
    // The emulator's own queues may still grow now and then, so the best round counts.
    let mut fewest = usize::MAX;
    for _ in 0..100 {
        let before = ALLOCATIONS.get();
        round()?;
        fewest = fewest.min(ALLOCATIONS.get() - before);
    }
    assert_eq!(fewest, 0);
    Ok(())
}

/// Returns the fewest allocations that one of several rounds makes. The emulator's own queues may
/// still grow now and then, so the best round counts.
async fn allocations(mut round: impl AsyncFnMut() -> Result<()>) -> Result<usize> {
    let mut fewest = usize::MAX;
    for _ in 0..20 {
        let before = ALLOCATIONS.get();
        round().await?;
        fewest = fewest.min(ALLOCATIONS.get() - before);
    }
    Ok(fewest)
}

#[tokio::test]
async fn submitting_and_awaiting_allocate_nothing() -> Result<()> {
    let (pd, _cq, a, _b) = connected_qps()?;
    let (arena, pool) = (adopted(&pd)?, pd.alloc_pool(8, 64)?);
    let (range, mut writes) = (arena.slice(64..128)?, Vec::with_capacity(64));
    // There are more requests than room and buffers, so the task waits for both.
    let round = async || {
        for _ in 0..64 {
            writes.push(a.submit_async(SendRequest::write(&range, arena.remote())).await?);
        }
        for _ in 0..16 {
            let write = SendRequest::write(pool.get_async().await?, arena.remote());
            drop(a.submit_async(write).await?);
        }
        for mut write in writes.drain(..) {
            write.wait_async().await?.result()?;
        }
        Ok(())
    };
    assert_eq!(allocations(round).await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_submission_that_has_to_sleep_allocates_nothing() -> Result<()> {
    let (_pd, _cq, a, _b) = connected_qps()?;
    let move_uncounted = |state| {
        let before = ALLOCATIONS.get();
        a.modify(&QpAttr::to(state)).map(|()| ALLOCATIONS.set(before))
    };
    // The request waits in SQD for long enough that the CQ is armed and slept on.
    let round = async || {
        move_uncounted(QpState::Sqd)?;
        let mut write = a.submit_async(SendRequest::write((), RemoteAddr::default())).await?;
        tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        move_uncounted(QpState::Rts)?;
        write.wait_async().await?.result().map(drop)
    };
    assert_eq!(allocations(round).await?, 0);
    Ok(())
}

#[repr(align(4096))]
struct Page {
    _bytes: [u8; 4096],
}

/// The owner of adopted memory. Valgrind sees any access to its page after it is dropped.
struct Owner(Vec<Page>);

impl Drop for Owner {
    fn drop(&mut self) {
        WATCHED_FREES.set(WATCHED_FREES.get() + 1);
    }
}

fn adopted(pd: &Pd) -> Result<SharedRegion> {
    let mut owner = Owner(vec![Page { _bytes: [7; 4096] }]);
    let (ptr, access) = (owner.0.as_mut_ptr().cast(), Access::READ_WRITE_ATOMIC);
    // SAFETY: the vector's page stays in place, and is used only through the region.
    unsafe { pd.adopt(ptr, 4096, access, owner) }
}

#[test]
fn adopted_memory_goes_into_requests_and_outlives_them() -> Result<()> {
    let (pd, cq, a, b) = connected_qps()?;
    let arena = adopted(&pd)?;
    arena.write(0, "ping")?;
    b.post_recv_list(&mut vec![(1, arena.slice(101..105)?.into()), (2, (&arena).into())])?;
    let read = SendRequest::read(arena.slice(200..204)?, arena.remote().offset(101));
    a.post_send_list(&mut vec![SendRequest::send(arena.slice(..4)?), read])?;
    (0..3).try_for_each(|_| cq.wait(None)?.result().map(drop))?;
    let ptr = arena.slice(199..)?.as_ptr().expect("host memory");
    // SAFETY: the one request in flight is a receive that no message is on its way to.
    assert_eq!(unsafe { ptr.cast::<[u8; 6]>().read() }, *b"\x07ping\x07");

    drop(arena);
    a.post_send(SendRequest::send(pd.buf_from([1; 4096])?).signaled(false))?;
    let done = cq.wait(None)?;
    assert_eq!((done.tag(), WATCHED_FREES.get()), (2, 0));
    drop(done);
    assert_eq!(WATCHED_FREES.get(), 1);
    Ok(())
}

#[test]
fn a_submission_that_is_dropped_or_forgotten_frees_nothing_early() -> Result<()> {
    for forget in [false, true] {
        let (pd, cq, a, b) = connected_qps()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let submission = runtime.block_on(a.submit_async(SendRequest::send(adopted(&pd)?)))?;
        match forget {
            true => mem::forget(submission),
            false => drop(submission),
        }
        drop(runtime);
        assert_eq!(WATCHED_FREES.get(), 0);
        b.post_recv(0, pd.alloc_buf(4096)?)?;
        assert_eq!(cq.wait(None)?.into_buf()?[..], [7; 4096]);
        drop((pd, cq, a, b));
        assert_eq!(WATCHED_FREES.take(), usize::from(!forget));
    }
    Ok(())
}

#[test]
fn a_buffer_in_flight_is_freed_with_its_qp_and_not_before() -> Result<()> {
    let (pd, cq, a, b) = connected_qps()?;
    b.post_recv(0, pd.alloc_buf(WATCHED)?)?;
    b.post_recv(0, pd.alloc_shared(WATCHED, Access::LOCAL_WRITE)?)?;
    b.post_send(SendRequest::send(pd.alloc_buf(WATCHED)?.freeze()))?;
    drop((pd, cq, a));
    assert_eq!(WATCHED_FREES.get(), 0);
    drop(b);
    assert_eq!(WATCHED_FREES.get(), 3);
    Ok(())
}

#[test]
fn a_forgotten_qp_keeps_the_buffers_that_it_may_still_fill() -> Result<()> {
    let (pd, cq, a, b) = connected_qps()?;
    let pool = pd.alloc_pool(1, WATCHED)?;
    b.post_recv(1, pool.get()?)?;
    b.post_recv(2, pd.alloc_buf(WATCHED)?)?;
    mem::forget(b);
    assert_eq!(pool.get().map_err(|error| error.kind()).err(), Some(ErrorKind::Exhausted));
    drop(pool);
    a.post_send(SendRequest::send(pd.buf_from([1; 4096])?).signaled(false))?;
    let got = cq.wait(None)?.into_buf()?;
    drop((pd, cq, a));
    assert_eq!((&got[..], WATCHED_FREES.get()), (&[1; 4096][..], 0));
    Ok(())
}

#[test]
fn memory_is_leaked_if_the_device_does_not_let_go() -> Result<()> {
    let network = Network::memory();
    let (pd, _cq, _a, b) = connected_qps_on(&network)?;
    let host = pd.context().host().ip()?;
    let fail = |verb: &str| Fault::FailCall { host, verb: verb.into(), nth: 1, errno: 5 };
    b.post_recv(0, pd.alloc_buf(WATCHED)?)?;
    network.inject(fail("destroy_qp"))?;
    drop(b);
    network.inject(fail("dereg_mr"))?;
    drop(pd.alloc_shared(WATCHED, Access::READ_WRITE_ATOMIC)?);
    network.inject(fail("dereg_mr"))?;
    drop(adopted(&pd)?);
    assert_eq!(WATCHED_FREES.get(), 0);
    drop(pd.alloc_buf(WATCHED)?);
    assert_eq!(WATCHED_FREES.get(), 1);
    network.inject(fail("reg_mr"))?;
    assert!(adopted(&pd).is_err());
    assert_eq!(WATCHED_FREES.get(), 2, "memory that was never registered is freed");
    Ok(())
}

#[test]
fn every_type_is_send_and_sync() {
    fn check<T: Send + Sync>() {}
    check::<(Host, Barrier, Sender<u8>, Receiver<u8>, JoinHandle<u8>, Error, PostError<Buffers>)>();
    check::<(Context, Pd, CompChannel, Cq, Qp, Srq, Xrcd, Ah, Window, Flow, ThreadDomain)>();
    check::<(Buf, BufPool, FrozenBuf, SharedRegion, DeviceMemory, ForeignRegion, Buffers)>();
    check::<(SendRequest<'_>, Submission, Completion, CqInit, QpInit, ParentDomainInit)>();
    check::<(EventChannel, CmId, Event, Listener, ConnRequest, Connection, ConnOptions)>();
}

#[test]
fn a_refused_list_keeps_the_buffers_of_all_that_was_not_posted() -> Result<()> {
    let (pd, cq, a, b) = connected_qps()?;
    let (pool, depth) = (pd.alloc_pool(256, 8)?, a.cap().max_send_wr as usize);
    let to = pd.alloc_shared(8, Access::READ_WRITE_ATOMIC)?;
    let write = |tag| Ok(SendRequest::write(pool.get()?, to.remote()).tag(tag as u64));
    let mut list = (0..depth + 2).map(write).collect::<Result<Vec<_>>>()?;

    // The safe layer refuses the last request, so none is posted.
    list.push(SendRequest::read(pool.get()?, to.remote()).imm(1));
    assert_eq!(a.post_send_list(&mut list).unwrap_err().index(), 0);
    assert_eq!(list.pop().unwrap().into_buffers().len(), 1);
    // The device refuses the last two, and then one of them alone.
    assert_eq!(a.post_send_list(&mut list).unwrap_err().index(), depth);
    let refused = a.post_send(list.pop().unwrap()).unwrap_err().into_inner();
    list.push(refused);
    assert_eq!(pool.available(), 256 - depth - 2);
    for tag in 0..depth + 2 {
        if tag == depth {
            a.post_send_list(&mut list)?;
        }
        let completion = cq.poll()?.expect("a completion");
        assert_eq!((completion.tag(), completion.into_buf()?.len()), (tag as u64, 8));
    }

    let depth = b.cap().max_recv_wr as usize;
    let receives = (0..=depth).map(|tag| Ok((tag as u64, pool.get()?.into())));
    let mut list = receives.collect::<Result<Vec<_>>>()?;
    assert_eq!(b.post_recv_list(&mut list).unwrap_err().index(), depth);
    assert_eq!((list[0].0, list[0].1.len(), b.reset()?.len()), (depth as u64, 1, depth));
    Ok(())
}

#[test]
fn every_wait_on_a_queue_can_be_spawned() -> Result<()> {
    fn check(_: impl Future + Send) {}
    let (pd, cq, a, _b) = connected_qps()?;
    check(async { a.submit_async(SendRequest::send(())).await?.wait_async().await });
    check(a.drain_async());
    check(cq.wait_many_async(&mut Vec::new(), 1));
    check(pd.alloc_pool(1, 8)?.get_async());
    check(pd.context().wait_event_async());
    Ok(())
}

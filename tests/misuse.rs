//! Whatever a program does wrong or meets with, the device touches only memory that it may.

#![cfg(feature = "sim")]

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;
use std::time::Duration;

use softverbs::raw::{MrDesc, RecvWr, SendOp, SendWr};
use softverbs::sim::{Action, Direction, Fault, Network, PacketKind, Rule, Simulation};
use softverbs::*;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

const PATIENCE: Duration = Duration::from_secs(60);

thread_local!(static PANICS: Cell<bool> = const { Cell::new(false) });
thread_local!(static WARNINGS: Cell<u32> = const { Cell::new(0) });

/// A subscriber that counts this thread's warnings, and panics at its next event after `PANICS` is
/// set.
struct PanickingSubscriber;

impl Subscriber for PanickingSubscriber {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }
    fn event(&self, event: &Event<'_>) {
        WARNINGS.set(WARNINGS.get() + u32::from(*event.metadata().level() == Level::WARN));
        assert!(!PANICS.take(), "the subscriber panics");
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn install_subscriber() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| tracing::subscriber::set_global_default(PanickingSubscriber).unwrap());
}

/// Makes two connected QPs on one CQ.
fn connected_qps(network: &Network) -> Result<(Pd, Cq, Qp, Qp)> {
    let pd = network.host()?.open_default()?.alloc_pd()?;
    let cq = pd.context().create_cq(16)?;
    let init = QpInit::new(QpType::Rc, &cq, QpCap::new(4, 4));
    let (a, b) = (pd.create_qp(&init)?, pd.create_qp(&init)?);
    a.connect(&b.endpoint()?)?;
    b.connect(&a.endpoint()?)?;
    Ok((pd, cq, a, b))
}

#[test]
fn a_post_that_panics_keeps_its_buffers_and_its_place() -> Result<()> {
    install_subscriber();
    for as_list in [false, true] {
        let simulation = Simulation::new(0);
        let (pd, cq, a, b) = connected_qps(&simulation)?;
        let pool = pd.alloc_pool(1, 8)?;
        let request = SendRequest::send(pool.get()?).tag(1);
        // The packet is lost as it leaves, which is traced during the post.
        simulation.inject(Fault::Partition(Direction::All))?;
        PANICS.set(true);
        let posted = catch_unwind(AssertUnwindSafe(|| match as_list {
            true => a.post_send_list(&mut vec![request]).is_ok(),
            false => a.post_send(request).is_ok(),
        }));
        assert!(!PANICS.take() && posted.is_err());
        assert_eq!(pool.available(), 0, "the device will read the buffer again");

        simulation.inject(Fault::Heal)?;
        a.post_send(SendRequest::send(()).tag(2))?;
        b.post_recv(0, pd.alloc_buf(8)?)?;
        b.post_recv(0, ())?;
        let tags: Result<Vec<_>> = (0..4).map(|_| Ok(cq.wait(PATIENCE)?.tag())).collect();
        assert_eq!(tags?.into_iter().filter(|tag| *tag != 0).collect::<Vec<_>>(), [1, 2]);
        assert_eq!(pool.available(), 1);
    }
    Ok(())
}

#[test]
fn the_owner_of_foreign_memory_learns_whether_it_may_be_freed() -> Result<()> {
    let (network, mut memory) = (Network::memory(), [0; 64]);
    let host = network.host()?;
    let pd = host.open_default()?.alloc_pd()?;
    let desc = MrDesc::new(memory.as_mut_ptr(), memory.len(), Access::LOCAL_WRITE);
    // SAFETY: no peer has a right to the memory, and no request names it.
    let [first, second] = [(); 2].map(|()| unsafe { pd.register(&desc) });
    first?.deregister()?;
    let (host, verb) = (host.ip()?, "dereg_mr".into());
    network.inject(Fault::FailCall { host, verb, nth: 1, errno: libc::EIO })?;
    assert_eq!(second?.deregister().map_err(|error| error.errno()), Err(libc::EIO));
    Ok(())
}

#[test]
fn a_window_keeps_its_region_until_an_unbind_has_succeeded() -> Result<()> {
    for (mw_type, flushed) in
        [MwType::Type1, MwType::Type2].into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let network = Network::memory();
        let (pd, cq, a, b) = connected_qps(&network)?;
        let (window, mut region) =
            (pd.alloc_window(mw_type)?, pd.alloc_shared(64, Access::MW_BIND)?);
        window.bind(&a, 0, &region, Access::REMOTE_READ)?;
        cq.wait(PATIENCE)?.result()?;
        if flushed {
            a.modify(&QpAttr::to(QpState::Error))?;
        }
        window.unbind(&a, 0)?;
        assert_eq!(cq.wait(PATIENCE)?.result().is_err(), flushed);
        assert_eq!(region.reregister(&pd, Access::empty()).is_err(), flushed);

        // Closing the context would destroy whatever was leaked in it.
        let context = pd.context().clone();
        drop((region, window, a, b, cq, pd));
        let leaks = network.leaks().concat();
        assert!(leaks.contains("context") && !leaks.contains("region"), "{leaks} in {context:?}");
    }
    Ok(())
}

#[test]
fn inline_data_that_drivers_would_miscount_never_reaches_one() -> Result<()> {
    let (_pd, _cq, a, _b) = connected_qps(&Network::memory())?;
    // The vector's pages are never touched, so it takes no memory.
    let data = vec![0; 1 << 31];
    let error = Error::from(a.post_send(SendRequest::send_inline(&data)).unwrap_err());
    assert_eq!(error.explanation(), "no device takes 2147483648 B inline");
    Ok(())
}

#[test]
fn bytes_that_change_their_length_are_asked_for_once() -> Result<()> {
    struct Shrinking(Cell<usize>);
    impl AsRef<[u8]> for Shrinking {
        fn as_ref(&self) -> &[u8] {
            &[1; 16][..self.0.replace(1)]
        }
    }
    let (pd, ..) = connected_qps(&Network::memory())?;
    let (region, bytes) = (pd.alloc_shared(8, Access::empty())?, || Shrinking(16.into()));
    assert_eq!(region.write(0, bytes()).map_err(|e| e.kind()), Err(ErrorKind::InvalidInput));
    let mut buf = pd.buf_from(bytes())?;
    buf.set(bytes())?;
    assert_eq!(buf[..], [1; 16]);
    Ok(())
}

#[test]
fn a_submit_that_panics_keeps_its_buffer_until_the_request_ends() -> Result<()> {
    install_subscriber();
    let network = Network::memory();
    let (pd, _cq, a, b) = connected_qps(&network)?;
    let pool = pd.alloc_pool(1, 8)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    b.post_recv(0, pd.alloc_buf(8)?)?;
    network.inject(Fault::Rule(Rule::new(Action::Drop, PacketKind::Send).nth(1)))?;
    let submit = a.submit_async(SendRequest::send(pool.get()?));
    PANICS.set(true);
    assert!(catch_unwind(AssertUnwindSafe(|| runtime.block_on(submit))).is_err());
    assert_eq!(pool.available(), 0, "the device will read the buffer again");

    // The panic cut the emulator's call short, so another post starts its retransmission timer.
    a.post_send(SendRequest::write((), RemoteAddr::default()))?;
    runtime.block_on(pool.get_async()).map(drop)
}

#[test]
fn adopted_memory_must_be_whole_words_and_is_checked_for_changes() -> Result<()> {
    install_subscriber();
    let (pd, cq, a, _b) = connected_qps(&Network::memory())?;
    let mut words = vec![0u64; 8];
    let (ptr, access) = (words.as_mut_ptr().cast::<u8>(), Access::READ_WRITE_ATOMIC);
    for (ptr, len) in [(ptr.wrapping_add(4), 8), (ptr, 12), (std::ptr::null_mut(), 8), (ptr, 0)] {
        // SAFETY: any region is dropped at once, while `words` is alive.
        let refused = unsafe { pd.adopt(ptr, len, access, ()) }.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidInput, "{refused}");
    }
    // SAFETY: the vector's words stay in place, and are used only through the region.
    let arena = unsafe { pd.adopt(ptr, 64, access, words) }?;
    pd.context().host().warn_of_changed_sources(true);
    for (changed, warnings) in [(16, 0), (15, 1)] {
        a.post_send(SendRequest::write(arena.slice(8..16)?, arena.remote().offset(32)))?;
        arena.write(changed, [1])?;
        cq.wait(PATIENCE)?.result()?;
        assert_eq!(WARNINGS.take(), warnings);
    }
    Ok(())
}

#[test]
fn a_raw_list_that_is_refused_in_part_keeps_the_tags_of_the_rest() -> Result<()> {
    let (pd, cq, a, b) = connected_qps(&Network::memory())?;
    let receives = Vec::from_iter((10..16).map(|tag| RecvWr::new(tag, &[])));
    let sends = Vec::from_iter((0..6).map(|tag| SendWr::new(tag, SendOp::Send, &[])));
    let srq = pd.create_srq(SrqAttr::new(5, 1))?;
    // SAFETY: the requests name no memory.
    let refused = unsafe {
        [
            b.post_recv_raw_list(&receives),
            a.post_send_raw_list(&sends),
            srq.post_recv_raw_list(&receives),
        ]
    };
    assert_eq!(refused.map(|post| post.unwrap_err().index()), [4, 4, 5]);
    let done = (0..8).map(|_| cq.wait(PATIENCE).map(|done| (done.is_recv(), done.tag())));
    let mut done = done.collect::<Result<Vec<_>>>()?;
    done.sort();
    assert!(done.into_iter().eq((0..4).chain(10..14).map(|tag| (tag >= 10, tag))));
    assert!(a.reset()?.is_empty() && b.reset()?.is_empty());
    Ok(())
}

#[test]
fn a_late_packet_of_an_old_connection_is_not_taken_for_a_new_one() -> Result<()> {
    let run = |reset: bool| -> Result<[u32; 2]> {
        let simulation = Simulation::new(0);
        let (pd, cq, mut a, mut b) = connected_qps(&simulation)?;
        let old = a.endpoint()?;
        let late = Rule::new(Action::Delay(Duration::from_millis(10)), PacketKind::Send).nth(1);
        simulation.inject(Fault::Rule(late))?;
        a.post_send(SendRequest::send(pd.buf_from("old")?))?;
        if reset {
            a.reset()?;
            b.reset()?;
        } else {
            // The new QPs may get the old ones' numbers.
            drop((b, a));
            let init = QpInit::new(QpType::Rc, &cq, QpCap::new(4, 4));
            (a, b) = (pd.create_qp(&init)?, pd.create_qp(&init)?);
        }
        a.connect(&b.endpoint()?)?;
        b.connect(&a.endpoint()?)?;
        b.post_recv(0, pd.alloc_buf(8)?)?;
        pd.context().host().sleep(Duration::from_millis(20))?;
        a.post_send(SendRequest::send(pd.buf_from("new")?).signaled(false))?;
        assert_eq!(*cq.wait(PATIENCE)?.into_buf()?, *b"new");
        Ok([old.psn, a.endpoint()?.psn])
    };
    for reset in [true, false] {
        let psns = run(reset)?;
        assert_ne!(psns[0], psns[1]);
        assert_eq!(psns, run(reset)?, "a simulation replays");
    }
    Ok(())
}

#[test]
fn qps_that_are_reset_can_reuse_endpoints_that_they_built_by_hand() -> Result<()> {
    let (pd, cq, ..) = connected_qps(&Network::memory())?;
    let init = QpInit::new(QpType::Rc, &cq, QpCap::new(4, 4));
    let (a, b) = (pd.create_qp(&init)?, pd.create_qp(&init)?);
    let by_hand = |it: Endpoint| Endpoint::new(it.gid, it.qp_num, it.psn).mtu(Mtu::B512);
    let (at_a, at_b) = (by_hand(a.endpoint()?), by_hand(b.endpoint()?));
    for _ in 0..3 {
        a.connect(&at_b)?;
        b.connect(&at_a)?;
        b.post_recv(0, pd.alloc_buf(2000)?)?;
        a.post_send(SendRequest::send(pd.alloc_buf(2000)?))?;
        (0..2).try_for_each(|_| cq.wait(PATIENCE)?.result().map(drop))?;
        assert!(a.reset()?.is_empty() && b.reset()?.is_empty());
    }
    Ok(())
}

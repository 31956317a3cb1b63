//! Whatever a program does wrong or meets with, the device touches only memory that it may.

#![cfg(feature = "sim")]

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use softverbs::raw::MrDesc;
use softverbs::sim::{Direction, Fault, Network, Simulation};
use softverbs::*;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

const PATIENCE: Duration = Duration::from_secs(60);

thread_local!(static PANICS: Cell<bool> = const { Cell::new(false) });

/// A subscriber that panics at this thread's next event after `PANICS` is set.
struct PanickingSubscriber;

impl Subscriber for PanickingSubscriber {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }
    fn event(&self, _: &Event<'_>) {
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
    tracing::subscriber::set_global_default(PanickingSubscriber).expect("no other test sets one");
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

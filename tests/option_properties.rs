//! Options that change how a connection is set up and not what it delivers, in any combination.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use softverbs::cm::{CmId, EventChannel};
use softverbs::raw::{Allocation, QueueAllocator};
use softverbs::sim::{Conditions, Direction, Fault, Network};
use softverbs::*;

const MESSAGE: usize = 6000;
const RESOLVE: Duration = Duration::from_secs(1);

/// An allocator that tracks the memory which it has given out.
#[derive(Debug, Default)]
struct Heap(Mutex<BTreeMap<usize, Layout>>);

// SAFETY: it hands out fresh, zeroed memory of the layout asked for.
unsafe impl QueueAllocator for Heap {
    fn alloc(&self, size: usize, alignment: usize, _: u64) -> Allocation {
        let layout = Layout::from_size_align(size.max(1), alignment).unwrap();
        // SAFETY: the layout is not empty.
        let memory = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).unwrap();
        self.0.lock().unwrap().insert(memory.addr().get(), layout);
        Allocation::At(memory)
    }

    unsafe fn free(&self, memory: NonNull<u8>, _: u64) {
        let layout = self.0.lock().unwrap().remove(&memory.addr().get()).unwrap();
        // SAFETY: `alloc` gave it out with this layout.
        unsafe { alloc::dealloc(memory.as_ptr(), layout) }
    }
}

#[derive(Clone, Debug)]
struct Options {
    seed: u64,
    ipv6: bool,
    tos: u8,
    reuse_addr: bool,
    /// The step before which the client's id moves to another channel. The last value means never.
    migrate_at: u8,
    /// Whether the queues are in a parent domain, and if so whether that has a thread domain.
    parent_domain: Option<bool>,
    timestamps: bool,
    /// The advice to prefetch the receive buffers with. If it is set, they are on-demand.
    prefetch: Option<Advice>,
    messages: u32,
}

fn options() -> impl Strategy<Value = Options> {
    let advice = prop::sample::select(
        &[Advice::Prefetch, Advice::PrefetchWrite, Advice::PrefetchNoFault][..],
    );
    (any::<(u64, bool, u8, bool, Option<bool>, bool)>(), 0..4u8, prop::option::of(advice), 1..8u32)
        .prop_map(
            |(
                (seed, ipv6, tos, reuse_addr, parent_domain, timestamps),
                migrate_at,
                prefetch,
                messages,
            )| Options {
                seed,
                ipv6,
                tos,
                reuse_addr,
                migrate_at,
                parent_domain,
                timestamps,
                prefetch,
                messages,
            },
        )
}

fn create_queues(id: &CmId, options: &Options, heap: &Arc<Heap>) -> Result<(Pd, Cq, Qp)> {
    let (mut pd, mut cq) = (id.pd()?, CqInit::new(8).timestamps(options.timestamps));
    if let Some(threaded) = options.parent_domain {
        let mut init = ParentDomainInit::default().allocator(heap.clone());
        init.thread_domain = threaded.then(|| pd.context().alloc_thread_domain()).transpose()?;
        pd = pd.alloc_parent_domain(init)?;
        cq = cq.parent_domain(&pd);
    }
    let cq = pd.context().create_cq(cq)?;
    let qp = id.create_qp(&pd, &QpInit::new(QpType::Rc, &cq, QpCap::new(8, 8)))?;
    Ok((pd, cq, qp))
}

fn exchange(options: &Options, heap: &Arc<Heap>) -> Result<(), TestCaseError> {
    let simulation = Network::builder().ipv6(options.ipv6).simulation(options.seed);
    let (near, far) = (simulation.host()?, simulation.host()?.create_event_channel()?);
    let listener = far.create_id(PortSpace::Tcp)?;
    listener.bind_addr((far.host().ip()?, 7471))?;
    listener.listen(1)?;

    let (first, second) = (near.create_event_channel()?, near.create_event_channel()?);
    let (client, neighbour) = (first.create_id(PortSpace::Tcp)?, first.create_id(PortSpace::Tcp)?);
    client.set_option(CmOption::Tos(options.tos))?;
    client.set_option(CmOption::ReuseAddr(options.reuse_addr))?;
    neighbour.set_option(CmOption::ReuseAddr(true))?;
    client.bind_addr((near.ip()?, 7000))?;
    prop_assert_eq!(neighbour.bind_addr((near.ip()?, 7000)).is_ok(), options.reuse_addr);

    // An event follows its id, whether it was queued before the move or comes after.
    let expect = |step: u8, kind| {
        if step == options.migrate_at {
            client.migrate(Some(&second))?;
        }
        let channel: &EventChannel = if step < options.migrate_at { &first } else { &second };
        channel.wait(None)?.require(kind)
    };
    client.resolve_addr(None, listener.local_addr()?, RESOLVE)?;
    expect(0, CmEventKind::ADDR_RESOLVED)?;
    client.resolve_route(RESOLVE)?;
    expect(1, CmEventKind::ROUTE_RESOLVED)?;
    let (pd, _sends, sender) = create_queues(&client, options, heap)?;
    client.connect(&ConnParam::new())?;
    let request = far.wait(None)?.require(CmEventKind::CONNECT_REQUEST)?;
    let (far_pd, receives, receiver) = create_queues(request.id(), options, heap)?;
    request.id().accept(&ConnParam::new())?;
    expect(2, CmEventKind::ESTABLISHED)?;
    for qp in [&sender, &receiver] {
        let route = qp.query()?.av.and_then(|av| av.grh).unwrap();
        prop_assert_eq!(
            (route.traffic_class, route.dgid.to_ip().is_ipv6()),
            (options.tos, options.ipv6)
        );
    }
    // Each side has a CQ, a send queue and a receive queue.
    prop_assert_eq!(heap.0.lock().unwrap().len(), options.parent_domain.map_or(0, |_| 6));

    simulation.inject(Fault::Conditions(Direction::All, Conditions::new().loss(0.05)))?;
    let paging = options.prefetch.map_or(Access::empty(), |_| Access::ON_DEMAND);
    let (inbox, clock) =
        (far_pd.alloc_shared(MESSAGE, Access::LOCAL_WRITE | paging)?, far_pd.context());
    for nth in 1..=options.messages as u8 {
        options.prefetch.map(|advice| inbox.advise(advice, true)).transpose()?;
        receiver.post_recv(0, &inbox)?;
        let before = clock.query_clock()?;
        sender.post_send(SendRequest::send(pd.buf_from([nth; MESSAGE])?))?;
        let stamp = receives.wait(None)?.result()?.timestamp;
        let during = before + 1..=clock.query_clock()?;
        prop_assert_eq!(
            stamp.map(|stamp| during.contains(&stamp)),
            options.timestamps.then_some(true)
        );
        prop_assert!(inbox.to_vec()? == [nth; MESSAGE], "message {nth} came changed");
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 256,
        rng_seed: RngSeed::Fixed(4791),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn each_option_takes_effect_and_the_messages_arrive(options in options()) {
        let heap = Arc::default();
        exchange(&options, &heap)?;
        prop_assert!(heap.0.lock().unwrap().is_empty(), "queues were not freed");
    }
}

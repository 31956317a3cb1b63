//! Many senders, long messages and long runs over UDP.
//!
//! With `SOFTVERBS_FULL_SCALE=1` the message is 1 GiB and the soak takes ten minutes; run that with
//! `--release`.
#![cfg(target_os = "linux")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use softverbs::sim::{
    CmTimeouts, Conditions, Direction, DropReason, Fault, HostConfig, Network, SimHost,
};
use softverbs::{Access, Cq, Host, Pd, Qp, QpCap, QpInit, QpType, RemoteAddr, SendRequest};

const PATIENCE: Duration = Duration::from_secs(300);

struct Counting;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it only counts what it passes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The tests count the whole process's memory and descriptors, so they take turns.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn full_scale() -> bool {
    std::env::var_os("SOFTVERBS_FULL_SCALE").is_some_and(|value| value == "1")
}

fn domain(host: &Host) -> (Pd, Cq) {
    let context = host.open_default().unwrap();
    (context.alloc_pd().unwrap(), context.create_cq(64).unwrap())
}

fn connected(a: &(Pd, Cq), b: &(Pd, Cq)) -> [Qp; 2] {
    let qps = [a, b]
        .map(|(pd, cq)| pd.create_qp(&QpInit::new(QpType::Rc, cq, QpCap::new(8, 1))).unwrap());
    let ends = qps.each_ref().map(|qp| qp.endpoint().unwrap());
    qps[0].connect(&ends[1]).unwrap();
    qps[1].connect(&ends[0]).unwrap();
    qps
}

fn incast(network: &Network) {
    const SENDERS: usize = 64;
    let len = if full_scale() { 16 << 20 } else { 512 << 10 };
    let receiver = domain(&network.host().unwrap());
    let target = receiver.0.alloc_shared(SENDERS * len, Access::READ_WRITE_ATOMIC).unwrap();
    let start = std::sync::Barrier::new(SENDERS);
    std::thread::scope(|scope| {
        for nth in 0..SENDERS {
            let sender = domain(&network.host().unwrap());
            let (qps, data) = (
                connected(&sender, &receiver),
                sender.0.buf_from(vec![nth as u8 + 1; len]).unwrap(),
            );
            let (start, to) = (&start, target.remote().offset((nth * len) as u64));
            scope.spawn(move || {
                start.wait();
                qps[0].post_send(SendRequest::write(data, to)).unwrap();
                sender.1.wait(PATIENCE).unwrap().result().unwrap();
            });
        }
    });
    for nth in 0..SENDERS {
        let written = target.slice(nth * len..(nth + 1) * len).unwrap().to_vec().unwrap();
        assert!(written == vec![nth as u8 + 1; len], "sender {nth}");
    }
}

#[test]
fn sixty_four_senders_into_one_receiver_all_finish() {
    let _alone = alone();
    incast(&Network::udp().unwrap());
}

#[test]
fn sixty_four_senders_finish_with_default_socket_buffers() {
    let _alone = alone();
    // Linux doubles the request, which makes its default of 212,992 bytes.
    incast(&Network::builder().socket_buffer(212_992 / 2).udp().unwrap());
}

#[test]
fn a_long_write_and_read_verify_in_memory_that_does_not_grow_with_them() {
    let _alone = alone();
    let len = if full_scale() { 1 << 30 } else { 32 << 20 };
    let network = Network::udp().unwrap();
    let (a, b) = (domain(&network.host().unwrap()), domain(&network.host().unwrap()));
    let (qps, target) =
        (connected(&a, &b), b.0.alloc_shared(len, Access::READ_WRITE_ATOMIC).unwrap());
    let (mut data, empty) = (a.0.alloc_buf(len).unwrap(), a.0.alloc_buf(len).unwrap());
    for (nth, block) in data.chunks_mut(256).enumerate() {
        block.fill(nth as u8);
        block[..8].copy_from_slice(&(nth as u64).to_le_bytes());
    }
    let run = |request| {
        qps[0].post_send(request).unwrap();
        a.1.wait(PATIENCE).unwrap().into_buf().unwrap()
    };

    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let data = run(SendRequest::write(data, target.remote()));
    let back = run(SendRequest::read(empty, target.remote()));
    let grown = PEAK.load(Relaxed) - before;
    assert!(data[..] == back[..], "the data came back changed");
    println!("{len} B written and read back; the heap grew by at most {grown} B");
    assert!(grown < 2 << 20, "the heap grew by {grown} B");
}

#[test]
fn connection_churn_under_loss_holds_memory_and_descriptors_flat() {
    let _alone = alone();
    let network = Network::udp().unwrap();
    network.inject(Fault::Conditions(Direction::All, Conditions::new().loss(0.01))).unwrap();
    // A lost CM message costs four seconds by default, which would leave little churn.
    let quick = CmTimeouts::default().response(17).packet_lifetime(12);
    let host = || network.host_with(HostConfig::new().cm_timeouts(quick)).unwrap();
    let (client, server) = (host(), host());
    let listener = server.listen((server.ip().unwrap(), 0)).unwrap();
    let cycle = |nth: usize| {
        let message = vec![nth as u8; 20_000];
        std::thread::scope(|scope| {
            let serving = scope.spawn(|| {
                let connection = listener.accept(PATIENCE).unwrap();
                let memory =
                    connection.pd().alloc_shared(message.len(), Access::READ_WRITE_ATOMIC).unwrap();
                connection.send(memory.remote().to_bytes()).unwrap();
                assert!(connection.recv(PATIENCE).unwrap() == message);
                connection
            });
            let connection = client.connect(listener.local_addr()).unwrap();
            let remote = RemoteAddr::from_bytes(&connection.recv(PATIENCE).unwrap()).unwrap();
            let mut back = vec![0; message.len()];
            connection.write(&message, remote).unwrap();
            connection.read(&mut back, remote).unwrap();
            assert!(back == message);
            connection.send(&message).unwrap();
            serving.join().unwrap();
        });
    };
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();

    // The first five of ten laps fill the tables and the rings of explanations to their limits.
    let (mut cycles, mut laps) = (0, Vec::new());
    for _ in 0..10 {
        let (start, first) = (Instant::now(), cycles);
        while if full_scale() { start.elapsed().as_secs() < 60 } else { cycles < first + 8 } {
            cycle(cycles);
            cycles += 1;
        }
        laps.push((LIVE.load(Relaxed), descriptors()));
        println!("{cycles} connections: {:?} heap bytes and descriptors", laps[laps.len() - 1]);
    }
    let (middle, end) = (laps[4], laps[9]);
    assert_eq!(end.1, middle.1, "descriptors");
    assert!(end.0 < middle.0 + (512 << 10), "the heap grew from {} to {} B", middle.0, end.0);
    let lost = |host: &Host| host.counters("sim0").unwrap().dropped(DropReason::Injected);
    assert!(lost(&client) + lost(&server) > 0, "nothing was lost");
}

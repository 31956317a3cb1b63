//! Tests what the conformance suite cannot see of this backend: its costs, its teardown, and its
//! guards against calls that C would crash on. These tests need a device, and
//! `scripts/ci-hardware.sh` runs them on Soft-RoCE.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use softverbs_api::raw::*;
use softverbs_api::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: both methods have the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: both methods have the same contract.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const DEPTH: u32 = 128;
const QKEY: u32 = 7;

/// A context with a PD, a CQ and one registered page.
struct Fixture {
    verbs: Arc<dyn Verbs>,
    pd: PdHandle,
    cq: CqHandle,
    mr: MrInfo,
    address: AhAttr,
}

impl Fixture {
    fn new() -> Self {
        let provider = softverbs_hw::provider().unwrap();
        let verbs = provider.open(&provider.devices().unwrap()[0].name).unwrap();
        let pd = verbs.alloc_pd().unwrap();
        let cq = verbs.create_cq(&CqDesc::new(4 * DEPTH)).unwrap().handle;
        let page = vec![0_u8; 4096].leak();
        let access = Access::READ_WRITE_ATOMIC | Access::MW_BIND;
        // SAFETY: the page is leaked, and no reference to it is used again.
        let mr = unsafe { verbs.reg_mr(pd, &MrDesc::new(page.as_mut_ptr(), page.len(), access)) }
            .unwrap();
        let row = verbs.query_gid_table(1).unwrap().pop().unwrap();
        let address = AhAttr::new(1)
            .dlid(verbs.query_port(1).unwrap().lid)
            .grh(GlobalRoute::new(row.gid, row.index as u8));
        Self { verbs, pd, cq, mr, address }
    }

    fn desc(&self, qp_type: QpType) -> QpDesc {
        QpDesc::new(qp_type, QpCap::new(DEPTH, DEPTH)).pd(self.pd).cq(self.cq)
    }

    /// Returns a QP in RTS, and the target by which it sends to itself.
    fn self_connected(&self, desc: &QpDesc) -> (QpHandle, Target) {
        let QpInfo { handle, qp_num, .. } = self.verbs.create_qp(desc).unwrap();
        let init = QpAttr::to(QpState::Init).port(1).pkey_index(0);
        let (rtr, rts) = (QpAttr::to(QpState::Rtr), QpAttr::to(QpState::Rts).sq_psn(0));
        let (steps, target) = if desc.qp_type == QpType::Ud {
            let ah = self.verbs.create_ah(self.pd, &self.address).unwrap();
            ([init.qkey(QKEY), rtr, rts], Target::Ud { ah, qp_num, qkey: QKEY })
        } else {
            let rtr = rtr.av(self.address).path_mtu(Mtu::B1024).dest_qp_num(qp_num).rq_psn(0);
            let rtr = rtr.max_dest_rd_atomic(1).min_rnr_timer(12);
            let rts = rts.timeout(20).retry_cnt(7).rnr_retry(7).max_rd_atomic(1);
            ([init.access(Access::READ_WRITE_ATOMIC), rtr, rts], Target::Connected)
        };
        steps.iter().for_each(|step| self.verbs.modify_qp(handle, step).unwrap());
        (handle, target)
    }

    fn sge(&self, length: u32) -> [Sge; 1] {
        [Sge { addr: self.mr.iova, length, lkey: self.mr.lkey }]
    }

    fn completion(&self) -> Wc {
        let (mut wcs, start) = ([Wc::default()], Instant::now());
        while self.verbs.poll_cq(self.cq, &mut wcs).unwrap() == 0 {
            assert!(start.elapsed() < Duration::from_secs(60), "no completion came");
            std::thread::yield_now();
        }
        wcs[0]
    }
}

/// Returns the number after `name` in a file of /proc.
fn proc_number(file: &str, name: &str) -> u64 {
    let text = std::fs::read_to_string(file).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// Returns whether the test has this process to itself. If not, runs the test in one and checks it.
fn in_own_process(test: &str) -> bool {
    if std::env::var_os("DEVICE_TEST_CHILD").is_some() {
        return true;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.args(["--exact", test]).env("DEVICE_TEST_CHILD", "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{}\n{report}", output.status);
    false
}

#[test]
fn posting_and_polling_allocate_nothing_and_make_no_system_call_but_the_doorbell() {
    /// The list is longer than one of the backend's batches.
    const LIST: usize = 40;
    const ROUNDS: u64 = 20;
    const RUNNING: u64 = u64::MAX;
    static ALLOCATED: AtomicU64 = AtomicU64::new(RUNNING);
    static SUCCEEDED: AtomicU64 = AtomicU64::new(0);
    if !in_own_process(
        "posting_and_polling_allocate_nothing_and_make_no_system_call_but_the_doorbell",
    ) {
        return;
    }
    let fixture = Fixture::new();
    let rc = fixture.desc(QpType::Rc);
    let qps = [rc, rc.send_ops(SendOps::SEND), fixture.desc(QpType::Ud)]
        .map(|desc| fixture.self_connected(&desc));
    let writes_before = proc_number("/proc/self/io", "syscw:");
    std::thread::spawn(move || {
        let (small, large, before) = (fixture.sge(8), fixture.sge(64), ALLOCATIONS.get());
        // SAFETY: nothing reads the page. Strict mode ends this thread at any system call but read,
        // write and exit, so it ends with the exit call. Nothing borrows from its stack.
        unsafe {
            assert_eq!(
                libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_STRICT as libc::c_ulong),
                0
            );
            for (qp, target) in (0..ROUNDS).flat_map(|_| qps) {
                let send = SendWr::new(1, SendOp::Send, &small).target(target);
                fixture.verbs.post_recv(qp, &[RecvWr::new(2, &large); LIST]).unwrap();
                fixture.verbs.post_send(qp, &[send; LIST]).unwrap();
                let (mut wcs, mut got) = ([Wc::default(); 2 * LIST], 0);
                while got < wcs.len() {
                    got += fixture.verbs.poll_cq(fixture.cq, &mut wcs[got..]).unwrap();
                }
                let succeeded = wcs.iter().filter(|wc| wc.status == WcStatus::SUCCESS).count();
                SUCCEEDED.fetch_add(succeeded as u64, Ordering::Relaxed);
            }
            ALLOCATED.store(ALLOCATIONS.get() - before, Ordering::Release);
            libc::syscall(libc::SYS_exit, 0);
        }
    });
    let start = Instant::now();
    while ALLOCATED.load(Ordering::Acquire) == RUNNING {
        assert!(start.elapsed() < Duration::from_secs(90), "a system call ended the thread");
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(ALLOCATED.load(Ordering::Acquire), 0);
    assert_eq!(SUCCEEDED.load(Ordering::Relaxed), ROUNDS * 3 * 2 * LIST as u64);
    // Soft-RoCE's doorbell is a write: one for each batch, and one for an extended QP's list.
    let writes = proc_number("/proc/self/io", "syscw:") - writes_before;
    assert!(writes <= ROUNDS * (2 + 1 + 2), "{writes} writes");
}

#[test]
fn a_low_memlock_limit_is_named_with_its_cure() {
    if !in_own_process("a_low_memlock_limit_is_named_with_its_cure") {
        return;
    }
    let (fixture, mut memory) = (Fixture::new(), vec![0_u8; 1 << 20]);
    // SAFETY: the limit is a whole `rlimit`, and the memory outlives any registration.
    let error = unsafe {
        let limit = libc::rlimit { rlim_cur: 64 << 10, rlim_max: 64 << 10 };
        assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
        // Root is exempt from the limit.
        assert!(libc::geteuid() != 0 || libc::seteuid(65534) == 0);
        fixture
            .verbs
            .reg_mr(
                fixture.pd,
                &MrDesc::new(memory.as_mut_ptr(), memory.len(), Access::LOCAL_WRITE),
            )
            .unwrap_err()
    };
    assert_eq!((error.verb(), error.kind()), ("reg_mr", ErrorKind::Exhausted), "{error}");
    assert!(error.explanation().starts_with("the memlock limit of 64 KiB is too low"), "{error}");
    assert!(error.explanation().contains("ulimit -l"), "{error}");
}

#[test]
fn dropping_a_context_frees_all_that_is_left_in_it() {
    if !in_own_process("dropping_a_context_frees_all_that_is_left_in_it") {
        return;
    }
    let held = || {
        let maps =
            std::fs::read_to_string("/proc/self/maps").unwrap().matches("/dev/infiniband").count();
        (
            std::fs::read_dir("/proc/self/fd").unwrap().count(),
            proc_number("/proc/self/status", "VmPin:"),
            maps,
        )
    };
    let before = held();
    let fixture = Fixture::new();
    let channel = fixture.verbs.create_comp_channel().unwrap();
    let cq = fixture.verbs.create_cq(&CqDesc::new(1).channel(channel)).unwrap().handle;
    let srq =
        fixture.verbs.create_srq(&SrqDesc::new(fixture.pd, SrqAttr::new(4, 1))).unwrap().handle;
    fixture.self_connected(&fixture.desc(QpType::Ud).recv_cq(cq).srq(srq));
    assert_ne!(held(), before);
    drop(fixture);
    assert_eq!(held(), before);
}

#[test]
fn a_refused_list_names_its_first_unposted_request_in_any_batch() {
    let fixture = Fixture::new();
    let (qp, target) = fixture.self_connected(&fixture.desc(QpType::Ud));
    let (fits, too_many) = (fixture.sge(8), [fixture.sge(8)[0]; 100]);
    let mut recvs = [RecvWr::new(0, &fits); 50];
    recvs[37].sges = &too_many;
    let mut sends = [SendWr::new(0, SendOp::Send, &[]).target(target); 50];
    sends[35].target = Target::Connected;
    // SAFETY: nothing reads the page.
    unsafe {
        assert_eq!(fixture.verbs.post_send(qp, &sends).unwrap_err().index, 35);
        (0..35).for_each(|_| assert_eq!(fixture.completion().opcode, WcOpcode::SEND));
        assert_eq!(fixture.verbs.post_recv(qp, &recvs).unwrap_err().index, 37);
    }
}

#[test]
fn a_send_refused_before_rts_is_not_carried_out_later() {
    let fixture = Fixture::new();
    let (qp, target) = fixture.self_connected(&fixture.desc(QpType::Ud));
    let modify = |attr: QpAttr| fixture.verbs.modify_qp(qp, &attr).unwrap();
    // SAFETY: the request has no buffer.
    let send = |id| unsafe {
        fixture.verbs.post_send(qp, &[SendWr::new(id, SendOp::Send, &[]).target(target)])
    };
    modify(QpAttr::to(QpState::Reset));
    modify(QpAttr::to(QpState::Init).port(1).pkey_index(0).qkey(QKEY));
    send(1).unwrap_err();
    modify(QpAttr::to(QpState::Rtr));
    modify(QpAttr::to(QpState::Rts).sq_psn(0));
    send(2).unwrap();
    assert_eq!(fixture.completion().wr_id, 2);
}

#[test]
fn calls_that_c_would_crash_on_get_einval() {
    fn refused<T: std::fmt::Debug>(outcome: Result<T, impl Into<Error>>, why: &str) {
        let error: Error = outcome.map_err(Into::into).unwrap_err();
        assert!(error.errno() == libc::EINVAL && error.explanation().contains(why), "{error}");
    }
    let (fixture, other) = (Fixture::new(), Fixture::new());
    let verbs = &fixture.verbs;
    refused(
        verbs.create_qp(&QpDesc::new(QpType::Rc, QpCap::new(1, 1)).cq(fixture.cq)),
        "needs a PD",
    );
    refused(
        verbs.create_qp(&QpDesc::new(QpType::Rc, QpCap::new(1, 1)).pd(fixture.pd)),
        "a send CQ",
    );
    refused(verbs.create_qp(&fixture.desc(QpType::Rc).cq(other.cq)), "another context");
    refused(verbs.destroy_qp(QpHandle(fixture.cq.0)), "the QP is destroyed");
    refused(verbs.create_ah(fixture.pd, &AhAttr::new(0)), "no port 0");

    let srq = verbs.create_srq(&SrqDesc::new(fixture.pd, SrqAttr::new(4, 1))).unwrap().handle;
    let (ud, target) = fixture.self_connected(&fixture.desc(QpType::Ud).srq(srq));
    let (extended, _) = fixture.self_connected(&fixture.desc(QpType::Rc).send_ops(SendOps::WRITE));
    let Target::Ud { ah, .. } = target else { unreachable!() };
    verbs.destroy_ah(ah).unwrap();
    let send = SendWr::new(0, SendOp::Send, &[]);
    // SAFETY: the requests have no buffers.
    unsafe {
        refused(verbs.post_send(ud, &[send]), "needs an address handle");
        refused(verbs.post_send(ud, &[send.target(target)]), "address handle is destroyed");
        refused(verbs.post_send(extended, &[send]), "send_ops");
        refused(verbs.post_recv(ud, &[RecvWr::new(0, &[])]), "post to the SRQ");
    }

    let cm = softverbs_hw::provider().unwrap().cm().unwrap();
    let id = cm.create_id(cm.create_channel().unwrap(), PortSpace::Tcp, QpType::Rc).unwrap();
    refused(cm.resolve_route(id, Duration::from_secs(1)), "no device yet");
    refused(cm.connect(id, &ConnParam::new().initiator_depth(1)), "no device yet");
    refused(cm.accept(id, &ConnParam::new()), "no device yet");
    refused(cm.disconnect(id), "no device yet");
}

#[test]
fn a_window_can_be_unbound_without_a_region() {
    let fixture = Fixture::new();
    let (qp, _) = fixture.self_connected(&fixture.desc(QpType::Rc));
    let (mw, first_rkey) = fixture.verbs.alloc_mw(fixture.pd, MwType::Type1).unwrap();
    let nothing = MwBind { mr: None, addr: 0, length: 0, access: Access::empty() };
    // SAFETY: the window opens no memory.
    let rkey = unsafe { fixture.verbs.bind_mw(qp, mw, 9, SendFlags::SIGNALED, &nothing) }.unwrap();
    let wc = fixture.completion();
    assert_eq!((wc.wr_id, wc.status, wc.opcode), (9, WcStatus::SUCCESS, WcOpcode::BIND_MW));
    assert_ne!(rkey, first_rkey);
}

#[test]
fn a_written_event_wakes_its_channel_and_follows_its_id() {
    let provider = softverbs_hw::provider().unwrap();
    let cm = provider.cm().unwrap();
    let channels = [cm.create_channel().unwrap(), cm.create_channel().unwrap()];
    let [first, second] = channels.map(|channel| cm.channel_waitable(channel).unwrap());
    let ready = || provider.wait(&[&*first, &*second], Some(Duration::ZERO)).unwrap();
    let id = cm.create_id(channels[0], PortSpace::Tcp, QpType::Rc).unwrap();
    let event = CmEvent::new(CmEventKind::ADDRINFO_RESOLVED, id);
    (0..2).for_each(|_| cm.write_event(event.clone()).unwrap());
    assert_eq!(ready(), Some(0));
    cm.migrate_id(id, channels[1]).unwrap();
    assert_eq!(ready(), Some(1));
    assert_eq!(cm.get_event(channels[1]).unwrap(), Some(event));
    cm.destroy_id(id).unwrap();
    assert_eq!((ready(), cm.get_event(channels[1]).unwrap()), (None, None));
}

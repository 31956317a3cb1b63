//! Checks that the models accept the answers of other conforming devices, and only on hardware.
//!
//! The stand-in is the emulator behind a wrapper that changes its answers. It refuses SQD and rounds
//! its queues as the mlx5 driver does, and lacks features for which there is no capability flag.

use std::sync::Arc;
use std::time::Duration;

use softverbs_api::raw::*;
use softverbs_api::*;
use softverbs_model::{Case, Failure, Machine, Report, Subject};
use softverbs_sim::Network;

/// Implements trait methods by calling the same methods of `self.inner`.
macro_rules! forward {
    ($($name:ident($($arg:ident: $type:ty),*) -> $output:ty;)*) => {
        $(fn $name(&self, $($arg: $type),*) -> $output { self.inner.$name($($arg),*) })*
    };
    (unsafe $($name:ident($($arg:ident: $type:ty),*) -> $output:ty;)*) => {
        $(unsafe fn $name(&self, $($arg: $type),*) -> $output {
            // SAFETY: the caller upholds the same contract.
            unsafe { self.inner.$name($($arg),*) }
        })*
    };
}

#[derive(Debug)]
struct StandInHost {
    inner: Arc<dyn Provider>,
    backend: &'static str,
}

// SAFETY: each `open` wraps a new context, which only the caller gets.
unsafe impl Provider for StandInHost {
    fn backend(&self) -> &'static str {
        self.backend
    }

    fn open(&self, name: &str) -> Result<Arc<dyn Verbs>> {
        Ok(Arc::new(StandInDevice { inner: self.inner.open(name)? }))
    }

    forward! {
        devices() -> Result<Vec<DeviceInfo>>;
        cm() -> Result<Arc<dyn Cm>>;
        now() -> Duration;
        flag(name: &str) -> Result<Arc<dyn Flag>>;
        wait(on: &[&dyn Waitable], timeout: Option<Duration>) -> Result<Option<usize>>;
    }
}

/// It leaves out the methods for resizing a CQ and for type 1 windows, which are then unsupported.
#[derive(Debug)]
struct StandInDevice {
    inner: Arc<dyn Verbs>,
}

// SAFETY: the emulator makes every access to memory, on the terms that the caller gave.
unsafe impl Verbs for StandInDevice {
    fn query_device(&self) -> Result<DeviceAttr> {
        let mut attr = self.inner.query_device()?;
        (attr.max_dm_size, attr.odp.uc) = (0, OdpOps::empty());
        Ok(attr)
    }

    fn create_qp(&self, desc: &QpDesc) -> Result<QpInfo> {
        if desc.qp_type == QpType::Uc {
            return Err(Error::new(ErrorKind::Unsupported, "the device has no UC"));
        }
        let mut desc = *desc;
        (desc.cap.max_send_wr, desc.cap.max_recv_wr) = (256, 256);
        self.inner.create_qp(&desc)
    }

    fn create_srq(&self, desc: &SrqDesc) -> Result<SrqInfo> {
        let mut larger = *desc;
        larger.attr.max_wr *= 4;
        let mut info = self.inner.create_srq(&larger)?;
        info.attr.max_wr = desc.attr.max_wr;
        Ok(info)
    }

    fn modify_qp(&self, qp: QpHandle, attr: &QpAttr) -> Result<()> {
        if attr.state == Some(QpState::Sqd) {
            return Err(Error::new(ErrorKind::InvalidInput, "the device has no SQD"));
        }
        let mut attr = *attr;
        attr.timeout = attr.timeout.map(|timeout| timeout % 32);
        self.inner.modify_qp(qp, &attr)
    }

    fn query_qp(&self, qp: QpHandle) -> Result<QpAttr> {
        let mut attr = self.inner.query_qp(qp)?;
        if attr.max_dest_rd_atomic.unwrap_or(0) == 0 {
            attr.access = attr.access.map(|it| it - Access::REMOTE_READ - Access::REMOTE_ATOMIC);
        }
        Ok(attr)
    }

    unsafe fn post_send(&self, qp: QpHandle, wrs: &[SendWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: the caller upholds the same contract.
        unsafe { self.inner.post_send(qp, wrs) }.map_err(|mut bad| {
            bad.error = Error::from_errno(libc::ENOMEM, "the request does not fit");
            bad
        })
    }

    fn poll_cq(&self, cq: CqHandle, wcs: &mut [Wc]) -> Result<usize> {
        let count = self.inner.poll_cq(cq, wcs)?;
        for wc in wcs[..count].iter_mut().filter(|wc| wc.status == WcStatus::REM_INV_REQ_ERR) {
            wc.status = WcStatus::REM_ACCESS_ERR;
        }
        Ok(count)
    }

    fn get_async_event(&self) -> Result<Option<AsyncEvent>> {
        let mut event = self.inner.get_async_event()?;
        if let Some(event) = event.as_mut().filter(|it| it.kind == AsyncEventKind::QP_REQ_ERR) {
            event.kind = AsyncEventKind::QP_ACCESS_ERR;
        }
        Ok(event)
    }

    fn alloc_mw(&self, pd: PdHandle, mw_type: MwType) -> Result<(MwHandle, u32)> {
        match mw_type {
            MwType::Type2 => self.inner.alloc_mw(pd, mw_type),
            _ => Err(Error::new(ErrorKind::Unsupported, "the device has only type 2 windows")),
        }
    }

    forward! {
        name() -> &str;
        query_port(port: u8) -> Result<PortAttr>;
        query_gid(port: u8, index: u32) -> Result<Option<GidEntry>>;
        query_pkey(port: u8, index: u16) -> Result<u16>;
        async_waitable() -> Result<Arc<dyn Waitable>>;
        alloc_pd() -> Result<PdHandle>;
        dealloc_pd(pd: PdHandle) -> Result<()>;
        dereg_mr(mr: MrHandle) -> Result<()>;
        dealloc_mw(mw: MwHandle) -> Result<()>;
        create_comp_channel() -> Result<CompChannelHandle>;
        destroy_comp_channel(channel: CompChannelHandle) -> Result<()>;
        comp_channel_waitable(channel: CompChannelHandle) -> Result<Arc<dyn Waitable>>;
        get_cq_event(channel: CompChannelHandle) -> Result<Option<CqHandle>>;
        create_cq(desc: &CqDesc) -> Result<CqInfo>;
        destroy_cq(cq: CqHandle) -> Result<()>;
        req_notify_cq(cq: CqHandle, solicited_only: bool) -> Result<()>;
        destroy_qp(qp: QpHandle) -> Result<()>;
        create_ah(pd: PdHandle, attr: &AhAttr) -> Result<AhHandle>;
        destroy_ah(ah: AhHandle) -> Result<()>;
        destroy_srq(srq: SrqHandle) -> Result<()>;
        modify_srq(srq: SrqHandle, max_wr: Option<u32>, limit: Option<u32>) -> Result<()>;
        query_srq(srq: SrqHandle) -> Result<SrqAttr>;
        open_xrcd(desc: &XrcdDesc<'_>) -> Result<XrcdHandle>;
        close_xrcd(xrcd: XrcdHandle) -> Result<()>;
    }

    forward! { unsafe
        reg_mr(pd: PdHandle, desc: &MrDesc) -> Result<MrInfo>;
        post_recv(qp: QpHandle, wrs: &[RecvWr<'_>]) -> Result<(), BadWr>;
        post_srq_recv(srq: SrqHandle, wrs: &[RecvWr<'_>]) -> Result<(), BadWr>;
    }
}

/// Runs the QP machine's cases among the first seeds, on a stand-in that calls itself `backend`.
fn sweep(backend: &'static str) -> Result<Report, (u64, Failure)> {
    let inner = Network::memory().host().unwrap().provider().clone();
    let host = Host::new(Arc::new(StandInHost { inner, backend }));
    let (subject, mut report) = (Subject::hosts([&host, &host], None).unwrap(), Report::default());
    for seed in 0..100 {
        let case = Case::from_seed(seed, &subject);
        if case.machine() == Machine::Qp {
            report.extend(&case.run(&subject).map_err(|failure| (seed, failure))?);
        }
    }
    Ok(report)
}

#[test]
fn hardware_may_refuse_features_and_give_other_answers() {
    let coverage = sweep("hw").unwrap().coverage;
    let tallies = coverage.tallies();
    let reached = |title| &tallies.iter().find(|tally| tally.title == title).unwrap().reached;
    let transitions = reached("legal transitions");
    assert!(transitions.contains(&"RC RTS>ERR".into()), "{transitions:?}");
    assert!(!transitions.iter().any(|it| it.contains("SQD") || it.starts_with("UC")));
    assert!(reached("completion statuses").contains(&"REM_ACCESS_ERR".into()));
    assert!(coverage.skipped_steps() > 0);
}

#[test]
fn any_other_backend_is_held_to_the_emulators_answers() {
    let (_, failure) = sweep("memory").unwrap_err();
    assert!(failure.message.contains("the device has only type 2 windows"), "{failure}");
}

//! A provider that wraps the emulator, and changes one of its answers to that of a real device.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use softverbs_api::raw::*;
use softverbs_api::{
    Access, Advice, AhAttr, AtomicCap, DeviceAttr, DeviceInfo, Error, FlowAttr, GRH_LEN, Gid,
    GidEntry, GidType, LinkLayer, MwType, PortAttr, QpAttr, QpState, QpType, Result, SendFlags,
    SrqAttr, WcStatus,
};

/// One way in which a real device differs from the emulator. The cases name the driver's function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behaviour {
    /// A move to SQD fails with this errno.
    RefusesSqd(i32),
    /// A send that the emulator refuses with `EINVAL` fails with this errno.
    RefusesEarlySend(i32),
    /// A send or receive that the emulator refuses is taken, and nothing happens.
    IgnoresEarlyPost,
    /// A query of a QP in INIT omits these rights.
    HidesRights(Access),
    /// A query of an SRQ reports more entries than the SRQ holds.
    OverstatesSrq,
    /// Creating an SRQ reports fewer entries than the SRQ holds.
    UnderstatesSrq,
    /// A region gets the keys of the region that was deregistered just before.
    ReusesKeys,
    /// An atomic stores eight bytes, whatever the length of its entry.
    ForcesAtomicLength,
    /// A bind past the end of its region succeeds, and the window ends with the region.
    TakesAnyBind,
    /// Prefetching a region that is not on demand fails with `ENOENT`.
    PrefetchFindsNoRegion,
    /// The port is an InfiniBand port.
    InfiniBand,
    /// A datagram that is too long for its receive is dropped.
    DropsLongDatagram,
    /// A responder serves 16 reads at once, whatever its depth.
    ServesExtraReads,
    /// A send succeeds although its responder refused it.
    AcknowledgesBadSend,
    /// A receive of up to 64 bytes is not checked against its key.
    ScattersToCqe,
    /// A frame from a raw packet QP leaves the port, and no rule matches it.
    LoopsNoFrameBack,
    /// A send request that names shared memory is not supported.
    RefusesSharedSend,
    /// A receive that names shared memory is not supported.
    RefusesSharedReceive,
    /// An extended QP posts a list up to the request that does not fit.
    PostsListInPart,
    /// The port is an Ethernet port whose GIDs have InfiniBand's type.
    Iwarp,
    /// The device has no UC, no atomics and no multicast.
    HasFewFeatures,
}

/// What the stand-ins of one network remember between calls.
#[derive(Debug, Default)]
pub struct State {
    deregistered: Option<MrInfo>,
    /// Every region that was registered, with its length.
    regions: Vec<(MrInfo, usize)>,
    on_demand_lkeys: Vec<u32>,
    shared_lkeys: Vec<u32>,
    last_receive_len: usize,
}

/// Wraps a [`Provider`] or a [`Verbs`] of the emulator.
#[derive(Debug)]
pub struct StandIn<T: ?Sized> {
    pub inner: Arc<T>,
    pub behaviour: Behaviour,
    /// The name that it gives as its backend.
    pub backend: &'static str,
    pub state: Arc<Mutex<State>>,
}

/// Implements methods by calling the same method of `inner`.
macro_rules! delegate {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $output:ty;)*) => {
        $(fn $name(&self, $($arg: $type),*) -> $output {
            self.inner.$name($($arg),*)
        })*
    };
}

fn failure<T>(errno: i32) -> Result<T> {
    Err(Error::from_errno(errno, "the stand-in refuses it"))
}

fn total_len(sges: &[Sge]) -> usize {
    sges.iter().map(|sge| sge.length as usize).sum()
}

// SAFETY: the emulator does all the waiting, and runs every thread.
unsafe impl Provider for StandIn<dyn Provider> {
    delegate! {
        fn devices() -> Result<Vec<DeviceInfo>>;
        fn cm() -> Result<Arc<dyn Cm>>;
        fn now() -> Duration;
        fn flag(name: &str) -> Result<Arc<dyn Flag>>;
        fn wait(on: &[&dyn Waitable], timeout: Option<Duration>) -> Result<Option<usize>>;
    }

    fn backend(&self) -> &'static str {
        self.backend
    }

    fn open(&self, name: &str) -> Result<Arc<dyn Verbs>> {
        let Self { behaviour, backend, .. } = *self;
        let (inner, state) = (self.inner.open(name)?, self.state.clone());
        Ok(Arc::new(StandIn { inner, behaviour, backend, state }))
    }
}

impl StandIn<dyn Verbs> {
    /// Shortens a bind so that it ends with its region.
    fn clamp(&self, mut bind: MwBind) -> MwBind {
        let state = self.state.lock().unwrap();
        let region = state.regions.iter().rfind(|(info, _)| Some(info.handle) == bind.mr);
        if let (Behaviour::TakesAnyBind, Some((info, len))) = (self.behaviour, region) {
            bind.length = bind.length.min(info.iova + *len as u64 - bind.addr);
        }
        bind
    }

    /// Fails if the stand-in behaves as `refusing`, and one of `sges` names shared memory.
    fn check_not_shared(&self, refusing: Behaviour, sges: &[Sge]) -> Result<(), BadWr> {
        let shared = |sge: &Sge| self.state.lock().unwrap().shared_lkeys.contains(&sge.lkey);
        if self.behaviour == refusing && sges.iter().any(shared) {
            return failure(libc::EOPNOTSUPP).map_err(|error| BadWr { index: 0, error });
        }
        Ok(())
    }

    fn change_refusal(&self, result: Result<(), BadWr>, is_send: bool) -> Result<(), BadWr> {
        match (self.behaviour, result) {
            (Behaviour::IgnoresEarlyPost, _) => Ok(()),
            (Behaviour::RefusesEarlySend(errno), Err(BadWr { index, .. })) if is_send => {
                failure(errno).map_err(|error| BadWr { index, error })
            }
            (_, result) => result,
        }
    }
}

// SAFETY: the emulator makes every access to memory. `ReusesKeys` and `ForcesAtomicLength` let it
// reach more than the caller allowed, but only in cases whose memory lives as long as the context.
unsafe impl Verbs for StandIn<dyn Verbs> {
    delegate! {
        fn name() -> &str;
        fn query_pkey(port: u8, index: u16) -> Result<u16>;
        fn get_async_event() -> Result<Option<AsyncEvent>>;
        fn async_waitable() -> Result<Arc<dyn Waitable>>;
        fn alloc_pd() -> Result<PdHandle>;
        fn dealloc_pd(pd: PdHandle) -> Result<()>;
        fn create_comp_channel() -> Result<CompChannelHandle>;
        fn destroy_comp_channel(channel: CompChannelHandle) -> Result<()>;
        fn comp_channel_waitable(channel: CompChannelHandle) -> Result<Arc<dyn Waitable>>;
        fn get_cq_event(channel: CompChannelHandle) -> Result<Option<CqHandle>>;
        fn create_cq(desc: &CqDesc) -> Result<CqInfo>;
        fn destroy_cq(cq: CqHandle) -> Result<()>;
        fn req_notify_cq(cq: CqHandle, solicited_only: bool) -> Result<()>;
        fn destroy_qp(qp: QpHandle) -> Result<()>;
        fn create_ah(pd: PdHandle, attr: &AhAttr) -> Result<AhHandle>;
        fn destroy_ah(ah: AhHandle) -> Result<()>;
        fn attach_mcast(qp: QpHandle, gid: Gid, lid: u16) -> Result<()>;
        fn destroy_flow(flow: FlowHandle) -> Result<()>;
        fn alloc_mw(pd: PdHandle, mw_type: MwType) -> Result<(MwHandle, u32)>;
    }

    fn query_device(&self) -> Result<DeviceAttr> {
        let mut attr = self.inner.query_device()?;
        if self.behaviour == Behaviour::HasFewFeatures {
            (attr.atomic_cap, attr.max_mcast_grp) = (AtomicCap::NONE, 0);
        }
        Ok(attr)
    }

    fn query_port(&self, port: u8) -> Result<PortAttr> {
        let mut attr = self.inner.query_port(port)?;
        if self.behaviour == Behaviour::InfiniBand {
            attr.link_layer = LinkLayer::INFINIBAND;
        }
        Ok(attr)
    }

    fn query_gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        let mut entry = self.inner.query_gid(port, index)?;
        if let (Behaviour::Iwarp, Some(entry)) = (self.behaviour, &mut entry) {
            entry.gid_type = GidType::IB;
        }
        Ok(entry)
    }

    unsafe fn reg_mr(&self, pd: PdHandle, desc: &MrDesc) -> Result<MrInfo> {
        let mut state = self.state.lock().unwrap();
        if let Some(cached) = state.deregistered.take() {
            return Ok(cached);
        }
        // SAFETY: the caller's promise is passed on.
        let info = unsafe { self.inner.reg_mr(pd, desc) }?;
        state.regions.push((info, desc.len));
        state.shared_lkeys.extend(desc.shared.then_some(info.lkey));
        if desc.access.contains(Access::ON_DEMAND) {
            state.on_demand_lkeys.push(info.lkey);
        }
        Ok(info)
    }

    fn dereg_mr(&self, mr: MrHandle) -> Result<()> {
        if self.behaviour != Behaviour::ReusesKeys {
            return self.inner.dereg_mr(mr);
        }
        let mut state = self.state.lock().unwrap();
        state.deregistered = state.regions.iter().map(|it| it.0).rfind(|info| info.handle == mr);
        Ok(())
    }

    fn poll_cq(&self, cq: CqHandle, wcs: &mut [Wc]) -> Result<usize> {
        let count = self.inner.poll_cq(cq, wcs)?;
        if self.behaviour == Behaviour::AcknowledgesBadSend {
            // The suite gives this id to a send that it expects to fail.
            let refused = wcs[..count].iter_mut().filter(|wc| wc.wr_id == 0xbad);
            refused.for_each(|wc| wc.status = WcStatus::SUCCESS);
        }
        Ok(count)
    }

    fn create_qp(&self, desc: &QpDesc) -> Result<QpInfo> {
        match (self.behaviour, desc.qp_type) {
            (Behaviour::HasFewFeatures, QpType::Uc) => failure(libc::EOPNOTSUPP),
            (Behaviour::PostsListInPart, _) => {
                let mut plain = *desc;
                plain.send_ops = None;
                self.inner.create_qp(&plain)
            }
            _ => self.inner.create_qp(desc),
        }
    }

    fn modify_qp(&self, qp: QpHandle, attr: &QpAttr) -> Result<()> {
        let mut attr = *attr;
        match self.behaviour {
            Behaviour::RefusesSqd(errno) if attr.state == Some(QpState::Sqd) => {
                return failure(errno);
            }
            Behaviour::ServesExtraReads => {
                attr.max_dest_rd_atomic = attr.max_dest_rd_atomic.map(|_| 16);
            }
            _ => {}
        }
        self.inner.modify_qp(qp, &attr)
    }

    fn query_qp(&self, qp: QpHandle) -> Result<QpAttr> {
        let mut attr = self.inner.query_qp(qp)?;
        if let (Behaviour::HidesRights(hidden), Some(QpState::Init)) = (self.behaviour, attr.state)
        {
            attr.access = attr.access.map(|access| access - hidden);
        }
        Ok(attr)
    }

    unsafe fn post_send(&self, qp: QpHandle, wrs: &[SendWr<'_>]) -> Result<(), BadWr> {
        let (mut wrs, whole_word) = (wrs.to_vec(), wrs.first().and_then(|wr| wr.sges.first()));
        let whole_word = whole_word.map(|sge| Sge { length: 8, ..*sge });
        let room = self.state.lock().unwrap().last_receive_len;
        for wr in &mut wrs {
            self.check_not_shared(Behaviour::RefusesSharedSend, wr.sges)?;
            match (self.behaviour, &mut wr.op, &mut wr.target) {
                (Behaviour::ForcesAtomicLength, SendOp::FetchAdd(..), _) => {
                    wr.sges = whole_word.as_slice();
                }
                // The emulator drops a datagram that has a wrong Q_Key.
                (Behaviour::DropsLongDatagram, _, Target::Ud { qkey, .. })
                    if GRH_LEN + total_len(wr.sges) > room =>
                {
                    *qkey += 1;
                }
                (_, SendOp::BindMw { bind, .. }, _) => *bind = self.clamp(*bind),
                _ => {}
            }
        }
        // SAFETY: the caller's promise is passed on.
        self.change_refusal(unsafe { self.inner.post_send(qp, &wrs) }, true)
    }

    unsafe fn post_recv(&self, qp: QpHandle, wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        wrs.iter()
            .try_for_each(|wr| self.check_not_shared(Behaviour::RefusesSharedReceive, wr.sges))?;
        let len = wrs.last().map_or(0, |wr| total_len(wr.sges));
        self.state.lock().unwrap().last_receive_len = len;
        // The real library would copy to the address unchecked, which no stand-in may do.
        let unchecked = self.behaviour == Behaviour::ScattersToCqe && len <= 64;
        assert!(!unchecked, "the key of a receive of {len} bytes would not be checked");
        // SAFETY: the caller's promise is passed on.
        self.change_refusal(unsafe { self.inner.post_recv(qp, wrs) }, false)
    }

    fn create_flow(&self, qp: QpHandle, attr: &FlowAttr) -> Result<FlowHandle> {
        let flow = self.inner.create_flow(qp, attr)?;
        if self.behaviour == Behaviour::LoopsNoFrameBack {
            self.inner.destroy_flow(flow)?;
        }
        Ok(flow)
    }

    fn create_srq(&self, desc: &SrqDesc) -> Result<SrqInfo> {
        let mut info = self.inner.create_srq(desc)?;
        if self.behaviour == Behaviour::UnderstatesSrq {
            info.attr.max_wr -= 1;
        }
        Ok(info)
    }

    fn query_srq(&self, srq: SrqHandle) -> Result<SrqAttr> {
        let mut attr = self.inner.query_srq(srq)?;
        if self.behaviour == Behaviour::OverstatesSrq {
            attr.max_wr = 2 * attr.max_wr + 1;
        }
        Ok(attr)
    }

    unsafe fn post_srq_recv(&self, srq: SrqHandle, wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.post_srq_recv(srq, wrs) }
    }

    fn advise_mr(&self, pd: PdHandle, advice: Advice, flush: bool, sges: &[Sge]) -> Result<()> {
        let on_demand = self.state.lock().unwrap().on_demand_lkeys.contains(&sges[0].lkey);
        if self.behaviour == Behaviour::PrefetchFindsNoRegion && !on_demand {
            return failure(libc::ENOENT);
        }
        self.inner.advise_mr(pd, advice, flush, sges)
    }

    unsafe fn bind_mw(
        &self,
        qp: QpHandle,
        mw: MwHandle,
        wr_id: u64,
        flags: SendFlags,
        bind: &MwBind,
    ) -> Result<u32> {
        // SAFETY: the caller's promise covers the shorter range too.
        unsafe { self.inner.bind_mw(qp, mw, wr_id, flags, &self.clamp(*bind)) }
    }
}

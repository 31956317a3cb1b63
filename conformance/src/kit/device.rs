//! An open device whose memory calls are safe.
//!
//! They are safe because a device is only ever given memory of this kit, which is atomic, is
//! registered as `shared`, and is kept until the context has closed. Inline requests and on-demand
//! regions take addresses on trust; cases get those from a [`Region`] or a [`Hole`].

use std::any::Any;
use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use softverbs_api::Result;

use super::*;

/// A context with one PD. It dereferences to its [`Verbs`].
pub(crate) struct Device {
    // Declared first, so that the context closes before `lent` is freed.
    verbs: Arc<dyn Verbs>,
    lent: RefCell<Vec<Box<dyn Any>>>,
    pub(crate) host: Host,
    pub(crate) pd: PdHandle,
}

impl Deref for Device {
    type Target = dyn Verbs;

    fn deref(&self) -> &Self::Target {
        &*self.verbs
    }
}

impl Device {
    pub(crate) fn open(host: &Host) -> Rc<Self> {
        let verbs = host.open();
        let pd = verbs.alloc_pd().expect("alloc_pd");
        Rc::new(Self { verbs, lent: RefCell::default(), host: host.clone(), pd })
    }

    /// Keeps `thing` until the context has closed.
    pub(crate) fn keep(&self, thing: impl Any) {
        self.lent.borrow_mut().push(Box::new(thing));
    }

    pub(crate) fn try_register(
        &self,
        pd: PdHandle,
        memory: &Memory,
        access: Access,
        iova: Iova,
    ) -> Result<Region> {
        self.keep(memory.clone());
        let desc = MrDesc::new(memory.ptr(), memory.len, access).iova(iova).shared(true);
        // SAFETY: the memory is atomic words, and is kept until the context has closed.
        let info = unsafe { self.reg_mr(pd, &desc) }?;
        Ok(Region { info, memory: memory.clone() })
    }

    /// New memory, registered in `pd`.
    pub(crate) fn try_region(&self, pd: PdHandle, len: usize, access: Access) -> Result<Region> {
        self.try_register(pd, &Memory::new(len), access, Iova::Pointer)
    }

    /// New memory, registered in the device's PD.
    #[track_caller]
    pub(crate) fn region(&self, len: usize, access: Access) -> Region {
        self.try_region(self.pd, len, access).expect("reg_mr")
    }

    /// New memory with every right, registered in a PD of its own.
    pub(crate) fn foreign_region(&self, len: usize) -> Region {
        let pd = self.alloc_pd().expect("alloc_pd");
        self.try_region(pd, len, Access::READ_WRITE_ATOMIC).expect("reg_mr")
    }

    /// Registers an inaccessible range on demand, or with `None` the whole address space.
    pub(crate) fn register_on_demand(&self, hole: Option<&Hole>, access: Access) -> Result<MrInfo> {
        let (ptr, len) = hole.map_or((std::ptr::null_mut(), usize::MAX), |hole| (hole.ptr(), PAGE));
        // SAFETY: nothing is pinned, and cases name only a hole or memory that this device keeps.
        unsafe { self.reg_mr(self.pd, &MrDesc::new(ptr, len, access | Access::ON_DEMAND)) }
    }

    /// Applies `change`, and moves the region to `memory` if that is given.
    pub(crate) fn reregister(
        &self,
        region: &Region,
        mut change: MrChange,
        memory: Option<&Memory>,
    ) -> Result<Region> {
        change.memory = memory.map(|memory| (memory.ptr(), memory.len));
        let memory = memory.unwrap_or(region).clone();
        self.keep(memory.clone());
        // SAFETY: as in `try_register`.
        Ok(Region { info: unsafe { self.rereg_mr(region.info.handle, &change) }?, memory })
    }

    pub(crate) fn try_send(&self, qp: QpHandle, wrs: &[SendWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: every key of this context leads to kept, atomic memory.
        unsafe { self.post_send(qp, wrs) }
    }

    pub(crate) fn try_recv(&self, qp: QpHandle, wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: as in `try_send`.
        unsafe { self.post_recv(qp, wrs) }
    }

    pub(crate) fn try_srq_recv(&self, srq: SrqHandle, wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: as in `try_send`.
        unsafe { self.post_srq_recv(srq, wrs) }
    }

    /// Posts the signalled bind of a type 1 window.
    pub(crate) fn try_bind(
        &self,
        qp: QpHandle,
        mw: MwHandle,
        id: u64,
        bind: &MwBind,
    ) -> Result<u32> {
        // SAFETY: a window opens only memory that is registered here, which is atomic.
        unsafe { self.bind_mw(qp, mw, id, SendFlags::SIGNALED, bind) }
    }

    #[track_caller]
    pub(crate) fn cq(&self, entries: u32) -> CqHandle {
        self.create_cq(&CqDesc::new(entries)).expect("create_cq").handle
    }

    /// A small QP in the device's PD, on a new CQ.
    pub(crate) fn qp_desc(&self, qp_type: QpType) -> QpDesc {
        QpDesc::new(qp_type, QpCap::new(4, 4)).pd(self.pd).cq(self.cq(8))
    }

    #[track_caller]
    pub(crate) fn poll(&self, cq: CqHandle) -> Option<Wc> {
        let mut wc = [Wc::default()];
        (self.poll_cq(cq, &mut wc).expect("poll_cq") == 1).then_some(wc[0])
    }

    /// Waits for the next completion.
    #[track_caller]
    pub(crate) fn next(&self, cq: CqHandle) -> Wc {
        self.host.until("a completion", || self.poll(cq))
    }

    /// Requires that the next completion is that of request `id`, with one of `statuses`.
    #[track_caller]
    pub(crate) fn completes(&self, cq: CqHandle, id: u64, statuses: &[WcStatus]) -> Wc {
        let wc = self.next(cq);
        if wc.wr_id != id || !statuses.contains(&wc.status) {
            let why = self.explain(&wc).map(|why| format!(": {why}")).unwrap_or_default();
            panic!("request {} ended {}; wanted {id} in {statuses:?}{why}", wc.wr_id, wc.status);
        }
        wc
    }

    /// Requires that no completion comes.
    #[track_caller]
    pub(crate) fn stays_empty(&self, cq: CqHandle) {
        if let Some(wc) = self.host.within(QUIET, || self.poll(cq)) {
            panic!("request {} ended {}; wanted no completion", wc.wr_id, wc.status);
        }
    }

    /// Whether `waitable` is ready within `limit`.
    pub(crate) fn ready(&self, waitable: &dyn Waitable, limit: std::time::Duration) -> bool {
        self.host.provider.wait(&[waitable], Some(limit)).expect("wait").is_some()
    }

    /// Waits for this asynchronous event, passing over others.
    #[track_caller]
    pub(crate) fn raises(&self, kind: AsyncEventKind, element: Element) {
        self.host.until(&format!("the event {kind}"), || self.take_event(kind, element));
    }

    /// Requires that this asynchronous event does not come.
    #[track_caller]
    pub(crate) fn never_raises(&self, kind: AsyncEventKind, element: Element) {
        let came = self.host.within(QUIET, || self.take_event(kind, element));
        assert!(came.is_none(), "the event {kind} came unasked");
    }

    fn take_event(&self, kind: AsyncEventKind, element: Element) -> Option<AsyncEvent> {
        let mut events = std::iter::from_fn(|| self.get_async_event().expect("get_async_event"));
        events.find(|event| (event.kind, event.element) == (kind, element))
    }
}

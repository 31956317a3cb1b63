//! An open device, with safe wrappers for the verbs that take memory.
//!
//! The wrappers are safe because all memory that a device gets is kept until the context has
//! closed, and is either constant or a [`Memory`], which is atomic and is registered as `shared`.
//! Inline requests and on-demand regions use addresses unchecked, so cases take those from a
//! [`Region`] or a [`GuardPage`].

use std::any::Any;
use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use softverbs_api::Result;

use super::*;

/// A context with one PD. It dereferences to its [`Verbs`].
pub(crate) struct Device {
    // This field is first, so that the context closes before `kept` is freed.
    verbs: Arc<dyn Verbs>,
    kept: RefCell<Vec<Box<dyn Any>>>,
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
        Rc::new(Self { verbs, kept: RefCell::default(), host: host.clone(), pd })
    }

    /// Keeps `thing` until the context has closed.
    pub(crate) fn keep(&self, thing: impl Any) {
        self.kept.borrow_mut().push(Box::new(thing));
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

    /// Allocates memory and registers it in `pd`.
    pub(crate) fn try_region(&self, pd: PdHandle, len: usize, access: Access) -> Result<Region> {
        self.try_register(pd, &Memory::new(len), access, Iova::Pointer)
    }

    /// Allocates memory and registers it in the device's PD.
    #[track_caller]
    pub(crate) fn region(&self, len: usize, access: Access) -> Region {
        self.try_region(self.pd, len, access).expect("reg_mr")
    }

    /// Allocates memory and registers it with every right in a new PD.
    pub(crate) fn foreign_region(&self, len: usize) -> Region {
        let pd = self.alloc_pd().expect("alloc_pd");
        self.try_region(pd, len, Access::READ_WRITE_ATOMIC).expect("reg_mr")
    }

    /// Registers `bytes` with no rights and not as `shared`, and returns an entry for all of them.
    #[track_caller]
    pub(crate) fn register_constant(&self, mut bytes: Vec<u8>) -> Sge {
        let desc = MrDesc::new(bytes.as_mut_ptr(), bytes.len(), Access::empty());
        self.keep(bytes);
        // SAFETY: nothing can write the bytes, and they are kept until the context has closed.
        let info = unsafe { self.reg_mr(self.pd, &desc) }.expect("reg_mr");
        Sge { addr: info.iova, length: desc.len as u32, lkey: info.lkey }
    }

    /// Registers `page` on demand, or the whole address space if `page` is `None`.
    pub(crate) fn register_on_demand(
        &self,
        page: Option<&GuardPage>,
        access: Access,
    ) -> Result<MrInfo> {
        let (ptr, len) = page.map_or((std::ptr::null_mut(), usize::MAX), |page| (page.ptr(), PAGE));
        // SAFETY: nothing is pinned, and cases name only a guard page or memory that this device
        // keeps.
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
        // SAFETY: every key of this context leads to kept memory that is atomic or constant.
        unsafe { self.post_send(qp, wrs) }
    }

    pub(crate) fn try_recv(&self, qp: QpHandle, wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: as in `try_send`.
        self.skip_if_unsupported(unsafe { self.post_recv(qp, wrs) })
    }

    pub(crate) fn try_srq_recv(&self, srq: SrqHandle, wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: as in `try_send`.
        self.skip_if_unsupported(unsafe { self.post_srq_recv(srq, wrs) })
    }

    /// Skips the case if the hardware backend does not support a post. It refuses shared memory
    /// where a driver would copy with the CPU, as hns does for receives.
    pub(crate) fn skip_if_unsupported(&self, posted: Result<(), BadWr>) -> Result<(), BadWr> {
        match posted {
            Err(bad) if self.host.is_hardware() && bad.error.kind() == ErrorKind::Unsupported => {
                skip(bad.error)
            }
            posted => posted,
        }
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

    /// Describes a small QP in the device's PD, on a new CQ.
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
    pub(crate) fn completes(
        &self,
        queue: Queue,
        cq: CqHandle,
        id: u64,
        statuses: &[WcStatus],
    ) -> Wc {
        let what = format!("the completion of {} {id}", queue.name());
        let wc = self.host.until(&what, || self.poll(cq));
        assert!(wc.wr_id == id, "request {} ended {}; wanted {what}", wc.wr_id, wc.status);
        let details = || match self.explain(&wc) {
            Some(why) => format!("in request {id}: {why}"),
            None => format!("in request {id}"),
        };
        check_status(queue, wc.status, statuses, details);
        wc
    }

    /// Requires that no completion comes.
    #[track_caller]
    pub(crate) fn stays_empty(&self, cq: CqHandle) {
        if let Some(wc) = self.host.within(QUIET_PERIOD, || self.poll(cq)) {
            panic!("request {} ended {}; wanted no completion", wc.wr_id, wc.status);
        }
    }

    /// Returns whether `waitable` becomes ready within `limit`.
    pub(crate) fn ready(&self, waitable: &dyn Waitable, limit: std::time::Duration) -> bool {
        self.host.provider.wait(&[waitable], Some(limit)).expect("wait").is_some()
    }

    /// Waits for this asynchronous event, and discards any others that come first.
    #[track_caller]
    pub(crate) fn raises(&self, kind: AsyncEventKind, element: Element) {
        self.host.until(&format!("the event {kind}"), || self.take_event(kind, element));
    }

    /// Requires that this asynchronous event does not come.
    #[track_caller]
    pub(crate) fn never_raises(&self, kind: AsyncEventKind, element: Element) {
        let came = self.host.within(QUIET_PERIOD, || self.take_event(kind, element));
        assert!(came.is_none(), "the event {kind} came unasked");
    }

    fn take_event(&self, kind: AsyncEventKind, element: Element) -> Option<AsyncEvent> {
        let mut events = std::iter::from_fn(|| self.get_async_event().expect("get_async_event"));
        events.find(|event| (event.kind, event.element) == (kind, element))
    }
}

//! One open device.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use super::{Waitable, desc::*, handle::*, unsupported, work::*};
use crate::{
    Access, Advice, AhAttr, DeviceAttr, Ece, FlowAttr, Gid, GidEntry, MwType, PortAttr, QpAttr,
    Result, SendFlags, SrqAttr,
};

/// One context on a device. Each method does what the `ibv_` function of its name does, never
/// blocks, and fails with that function's errno. Those with a default answer `Unsupported`.
///
/// Destroying an object that others still use fails with `EBUSY`. Events of a destroyed object that
/// were not yet taken are dropped. Completions of a QP that is destroyed or reset may or may not
/// stay in its CQs.
///
/// # Safety
///
/// The safe layer frees and lends memory on the strength of these promises:
///
/// - The device touches only registered memory, and only as the region's rights allow: through an
///   lkey for a request in flight, or through an rkey. A `shared` region is touched as
///   [`words`](super::words) does it, or by hardware.
/// - A request is out of flight once its completion is polled, or a later one of the same send
///   queue; or once its QP is reset or destroyed (an SRQ's: once the SRQ is destroyed). A refused
///   request never was in flight. A region is untouched once deregistered.
/// - A completion carries the `wr_id` of a request posted to a queue of that CQ, at most once.
/// - A wrong handle causes an error and nothing else.
pub unsafe trait Verbs: Any + Debug + Send + Sync {
    /// The device's name.
    fn name(&self) -> &str;

    /// The device's limits and capabilities.
    fn query_device(&self) -> Result<DeviceAttr>;

    /// The state of a port, counted from 1.
    fn query_port(&self, port: u8) -> Result<PortAttr>;

    /// A row of a port's GID table: `None` if empty, `EINVAL` if past the table's end.
    fn query_gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>>;

    /// The filled rows of a port's GID table.
    fn query_gid_table(&self, port: u8) -> Result<Vec<GidEntry>> {
        let rows = 0..self.query_port(port)?.gid_tbl_len;
        rows.filter_map(|index| self.query_gid(port, index).transpose()).collect()
    }

    /// An entry of a port's P_Key table.
    fn query_pkey(&self, port: u8, index: u16) -> Result<u16>;

    /// Takes the next asynchronous event, if there is one.
    fn get_async_event(&self) -> Result<Option<AsyncEvent>>;

    /// What is ready while an asynchronous event is queued.
    fn async_waitable(&self) -> Result<Arc<dyn Waitable>>;

    /// Makes a protection domain.
    fn alloc_pd(&self) -> Result<PdHandle>;

    /// Destroys a protection domain or a parent domain.
    fn dealloc_pd(&self, pd: PdHandle) -> Result<()>;

    /// Registers memory.
    ///
    /// # Safety
    ///
    /// The memory stays valid until it is deregistered, and writable if the rights allow writes. No
    /// Rust reference covers bytes that a peer may write through its rkey.
    unsafe fn reg_mr(&self, pd: PdHandle, desc: &MrDesc) -> Result<MrInfo>;

    /// Deregisters memory. Requests in flight that still need it fail.
    fn dereg_mr(&self, mr: MrHandle) -> Result<()>;

    /// Makes a completion channel.
    fn create_comp_channel(&self) -> Result<CompChannelHandle>;

    /// Destroys a completion channel.
    fn destroy_comp_channel(&self, channel: CompChannelHandle) -> Result<()>;

    /// What is ready while the channel has an event.
    fn comp_channel_waitable(&self, channel: CompChannelHandle) -> Result<Arc<dyn Waitable>>;

    /// Takes and acknowledges the channel's next event, if there is one, and gives its CQ.
    fn get_cq_event(&self, channel: CompChannelHandle) -> Result<Option<CqHandle>>;

    /// Makes a completion queue.
    fn create_cq(&self, desc: &CqDesc) -> Result<CqInfo>;

    /// Destroys a completion queue.
    fn destroy_cq(&self, cq: CqHandle) -> Result<()>;

    /// Moves completions into the front of `wcs`, and gives their number.
    fn poll_cq(&self, cq: CqHandle, wcs: &mut [Wc]) -> Result<usize>;

    /// Asks for one event when the next completion arrives, or the next solicited or failed one.
    fn req_notify_cq(&self, cq: CqHandle, solicited_only: bool) -> Result<()>;

    /// The cause of a failed completion that was polled lately, if the backend knows it.
    fn explain(&self, _wc: &Wc) -> Option<String> {
        None
    }

    /// Why a CQ can get no more completions, if that is so and the backend knows it.
    fn explain_cq(&self, _cq: CqHandle) -> Option<String> {
        None
    }

    /// Makes a queue pair.
    fn create_qp(&self, desc: &QpDesc) -> Result<QpInfo>;

    /// Destroys a queue pair, or closes a handle from [`open_qp`](Self::open_qp).
    fn destroy_qp(&self, qp: QpHandle) -> Result<()>;

    /// Changes a QP's state and attributes: all of them, or on failure none.
    fn modify_qp(&self, qp: QpHandle, attr: &QpAttr) -> Result<()>;

    /// A QP's state, sizes and other attributes. Those never set are `None` or zero.
    fn query_qp(&self, qp: QpHandle) -> Result<QpAttr>;

    /// Posts to a send queue. On an extended QP a list is posted whole or not at all.
    ///
    /// # Safety
    ///
    /// While a request is in flight nothing writes its buffer, nor reads it if the request fills
    /// it, unless the region is `shared`. The entries of an inline request are readable during the
    /// call. A bind obeys the rule of [`bind_mw`](Self::bind_mw).
    unsafe fn post_send(&self, qp: QpHandle, wrs: &[SendWr<'_>]) -> Result<(), BadWr>;

    /// Posts to a receive queue.
    ///
    /// # Safety
    ///
    /// While a request is in flight nothing uses its buffer, unless the region is `shared`.
    unsafe fn post_recv(&self, qp: QpHandle, wrs: &[RecvWr<'_>]) -> Result<(), BadWr>;

    /// Makes an address handle.
    fn create_ah(&self, pd: PdHandle, attr: &AhAttr) -> Result<AhHandle>;

    /// Destroys an address handle.
    fn destroy_ah(&self, ah: AhHandle) -> Result<()>;

    /// Has a UD QP receive what is sent to a multicast group.
    fn attach_mcast(&self, _qp: QpHandle, _gid: Gid, _lid: u16) -> Result<()> {
        unsupported("attach_mcast")
    }

    /// Undoes [`attach_mcast`](Self::attach_mcast).
    fn detach_mcast(&self, _qp: QpHandle, _gid: Gid, _lid: u16) -> Result<()> {
        unsupported("detach_mcast")
    }

    /// The ECE options that a QP supports or has agreed to.
    fn query_ece(&self, _qp: QpHandle) -> Result<Ece> {
        unsupported("query_ece")
    }

    /// Offers a QP the peer's ECE options, and gives those that it takes.
    fn set_ece(&self, _qp: QpHandle, _ece: Ece) -> Result<Ece> {
        unsupported("set_ece")
    }

    /// Resizes a CQ, keeping its completions, and gives the number that it now holds.
    fn resize_cq(&self, _cq: CqHandle, _entries: u32) -> Result<u32> {
        unsupported("resize_cq")
    }

    /// The clock that completion timestamps are read from.
    #[doc(alias = "ibv_query_rt_values_ex")]
    fn query_clock(&self) -> Result<u64> {
        unsupported("query_clock")
    }

    /// Makes a shared receive queue.
    fn create_srq(&self, _desc: &SrqDesc) -> Result<SrqInfo> {
        unsupported("create_srq")
    }

    /// Destroys a shared receive queue.
    fn destroy_srq(&self, _srq: SrqHandle) -> Result<()> {
        unsupported("destroy_srq")
    }

    /// Resizes an SRQ, arms its limit event, or both.
    fn modify_srq(&self, _srq: SrqHandle, _max_wr: Option<u32>, _limit: Option<u32>) -> Result<()> {
        unsupported("modify_srq")
    }

    /// An SRQ's size and limit.
    fn query_srq(&self, _srq: SrqHandle) -> Result<SrqAttr> {
        unsupported("query_srq")
    }

    /// Posts to a shared receive queue.
    ///
    /// # Safety
    ///
    /// As for [`post_recv`](Self::post_recv).
    unsafe fn post_srq_recv(&self, _srq: SrqHandle, _wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        unsupported("post_srq_recv").map_err(|error| BadWr { index: 0, error })
    }

    /// Opens an XRC domain.
    fn open_xrcd(&self, _desc: &XrcdDesc<'_>) -> Result<XrcdHandle> {
        unsupported("open_xrcd")
    }

    /// Closes an XRC domain.
    fn close_xrcd(&self, _xrcd: XrcdHandle) -> Result<()> {
        unsupported("close_xrcd")
    }

    /// Takes a share in an `XrcRecv` QP of the domain, which lives until all shares are destroyed.
    fn open_qp(&self, _xrcd: XrcdHandle, _qp_num: u32) -> Result<QpInfo> {
        unsupported("open_qp")
    }

    /// Makes a raw packet QP with no queues, whose frames go to other QPs.
    #[doc(hidden)]
    fn create_rss_qp(&self, _pd: PdHandle, _desc: &RssDesc<'_>) -> Result<QpInfo> {
        unsupported("create_rss_qp")
    }

    /// Steers frames to a raw packet QP.
    fn create_flow(&self, _qp: QpHandle, _attr: &FlowAttr) -> Result<FlowHandle> {
        unsupported("create_flow")
    }

    /// Removes a steering rule.
    fn destroy_flow(&self, _flow: FlowHandle) -> Result<()> {
        unsupported("destroy_flow")
    }

    /// Makes a thread domain. Its queues stay safe to use from any thread.
    fn alloc_td(&self) -> Result<TdHandle> {
        unsupported("alloc_td")
    }

    /// Destroys a thread domain.
    fn dealloc_td(&self, _td: TdHandle) -> Result<()> {
        unsupported("dealloc_td")
    }

    /// Makes a parent domain.
    fn alloc_parent_domain(&self, _desc: &ParentDomainDesc) -> Result<PdHandle> {
        unsupported("alloc_parent_domain")
    }

    /// Changes a region's memory, PD or rights, and gives its keys, which may be new.
    ///
    /// # Safety
    ///
    /// As for [`reg_mr`](Self::reg_mr), for the region as it will be.
    unsafe fn rereg_mr(&self, _mr: MrHandle, _change: &MrChange) -> Result<MrInfo> {
        unsupported("rereg_mr")
    }

    /// Prefetches ranges of on-demand regions; with `flush`, before returning.
    fn advise_mr(&self, _pd: PdHandle, _advice: Advice, _flush: bool, _sges: &[Sge]) -> Result<()> {
        unsupported("advise_mr")
    }

    /// Makes an unbound memory window, and gives its first rkey.
    fn alloc_mw(&self, _pd: PdHandle, _mw_type: MwType) -> Result<(MwHandle, u32)> {
        unsupported("alloc_mw")
    }

    /// Destroys a memory window, bound or not.
    fn dealloc_mw(&self, _mw: MwHandle) -> Result<()> {
        unsupported("dealloc_mw")
    }

    /// Posts the bind of a type 1 window to a send queue, and gives the rkey that it will have.
    ///
    /// # Safety
    ///
    /// No Rust reference covers bytes that a peer may write through the window.
    unsafe fn bind_mw(
        &self,
        _qp: QpHandle,
        _mw: MwHandle,
        _wr_id: u64,
        _flags: SendFlags,
        _bind: &MwBind,
    ) -> Result<u32> {
        unsupported("bind_mw")
    }

    /// Allocates device memory, aligned to 2 to the power `log_align`.
    fn alloc_dm(&self, _len: usize, _log_align: u32) -> Result<DmHandle> {
        unsupported("alloc_dm")
    }

    /// Frees device memory.
    fn free_dm(&self, _dm: DmHandle) -> Result<()> {
        unsupported("free_dm")
    }

    /// Copies into device memory. The offset and the length are multiples of 4.
    fn memcpy_to_dm(&self, _dm: DmHandle, _offset: u64, _data: &[u8]) -> Result<()> {
        unsupported("memcpy_to_dm")
    }

    /// Copies out of device memory. The offset and the length are multiples of 4.
    fn memcpy_from_dm(&self, _dm: DmHandle, _offset: u64, _data: &mut [u8]) -> Result<()> {
        unsupported("memcpy_from_dm")
    }

    /// Registers part of a piece of device memory. `access` must have `ZERO_BASED`.
    fn reg_dm_mr(
        &self,
        _pd: PdHandle,
        _dm: DmHandle,
        _offset: u64,
        _len: usize,
        _access: Access,
    ) -> Result<MrInfo> {
        unsupported("reg_dm_mr")
    }
}

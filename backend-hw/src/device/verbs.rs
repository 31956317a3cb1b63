//! The index from each method of [`Verbs`] to the file that carries it out.

use std::sync::Arc;

use softverbs_api::raw::*;
use softverbs_api::*;

use super::Device;
use crate::failure::Verb;

// SAFETY: the device enforces keys and rights and completes each request once, and the table
// refuses every handle that is not of a live object of the right kind in this context.
unsafe impl Verbs for Device {
    fn name(&self) -> &str {
        &self.name
    }

    fn query_device(&self) -> Result<DeviceAttr> {
        self.device_attr()
    }

    fn query_port(&self, port: u8) -> Result<PortAttr> {
        self.port_attr(port)
    }

    fn query_gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        self.gid(port, index)
    }

    fn query_gid_table(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.gid_table(port)
    }

    fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.pkey(port, index)
    }

    fn query_clock(&self) -> Result<u64> {
        self.clock()
    }

    fn get_async_event(&self) -> Result<Option<AsyncEvent>> {
        self.next_async_event()
    }

    fn async_waitable(&self) -> Result<Arc<dyn Waitable>> {
        Ok(self.async_events.clone())
    }

    fn alloc_pd(&self) -> Result<PdHandle> {
        self.new_pd()
    }

    fn dealloc_pd(&self, pd: PdHandle) -> Result<()> {
        self.destroy("dealloc_pd", pd)
    }

    fn alloc_td(&self) -> Result<TdHandle> {
        self.new_td()
    }

    fn dealloc_td(&self, td: TdHandle) -> Result<()> {
        self.destroy("dealloc_td", td)
    }

    fn alloc_parent_domain(&self, desc: &ParentDomainDesc) -> Result<PdHandle> {
        self.new_parent_domain(desc)
    }

    fn open_xrcd(&self, desc: &XrcdDesc<'_>) -> Result<XrcdHandle> {
        self.new_xrcd(desc)
    }

    fn close_xrcd(&self, xrcd: XrcdHandle) -> Result<()> {
        self.destroy("close_xrcd", xrcd)
    }

    unsafe fn reg_mr(&self, pd: PdHandle, desc: &MrDesc) -> Result<MrInfo> {
        // SAFETY: the caller's promise.
        unsafe { self.register(pd, desc) }
    }

    unsafe fn rereg_mr(&self, mr: MrHandle, change: &MrChange) -> Result<MrInfo> {
        // SAFETY: the caller's promise.
        unsafe { self.reregister(mr, change) }
    }

    fn advise_mr(&self, pd: PdHandle, advice: Advice, flush: bool, sges: &[Sge]) -> Result<()> {
        self.advise(pd, advice, flush, sges)
    }

    fn dereg_mr(&self, mr: MrHandle) -> Result<()> {
        self.destroy("dereg_mr", mr)
    }

    fn alloc_mw(&self, pd: PdHandle, mw_type: MwType) -> Result<(MwHandle, u32)> {
        self.new_mw(pd, mw_type)
    }

    unsafe fn bind_mw(
        &self,
        qp: QpHandle,
        mw: MwHandle,
        wr_id: u64,
        flags: SendFlags,
        bind: &MwBind,
    ) -> Result<u32> {
        // SAFETY: the caller's promise.
        unsafe { self.bind(qp, mw, wr_id, flags, bind) }
    }

    fn dealloc_mw(&self, mw: MwHandle) -> Result<()> {
        self.destroy("dealloc_mw", mw)
    }

    fn alloc_dm(&self, len: usize, log_align: u32) -> Result<DmHandle> {
        self.new_dm(len, log_align)
    }

    fn memcpy_to_dm(&self, dm: DmHandle, offset: u64, data: &[u8]) -> Result<()> {
        self.write_dm(dm, offset, data)
    }

    fn memcpy_from_dm(&self, dm: DmHandle, offset: u64, data: &mut [u8]) -> Result<()> {
        self.read_dm(dm, offset, data)
    }

    fn reg_dm_mr(
        &self,
        pd: PdHandle,
        dm: DmHandle,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<MrInfo> {
        self.register_dm(pd, dm, offset, len, access)
    }

    fn free_dm(&self, dm: DmHandle) -> Result<()> {
        self.destroy("free_dm", dm)
    }

    fn create_comp_channel(&self) -> Result<CompChannelHandle> {
        self.new_channel()
    }

    fn comp_channel_waitable(&self, channel: CompChannelHandle) -> Result<Arc<dyn Waitable>> {
        Ok(self.get(Verb::plain("comp_channel_waitable"), channel)?.waitable.clone())
    }

    fn get_cq_event(&self, channel: CompChannelHandle) -> Result<Option<CqHandle>> {
        self.next_cq_event(channel)
    }

    fn destroy_comp_channel(&self, channel: CompChannelHandle) -> Result<()> {
        self.destroy("destroy_comp_channel", channel)
    }

    fn create_cq(&self, desc: &CqDesc) -> Result<CqInfo> {
        self.new_cq(desc)
    }

    fn resize_cq(&self, cq: CqHandle, entries: u32) -> Result<u32> {
        self.resize(cq, entries)
    }

    fn poll_cq(&self, cq: CqHandle, wcs: &mut [Wc]) -> Result<usize> {
        self.poll(cq, wcs)
    }

    fn req_notify_cq(&self, cq: CqHandle, solicited_only: bool) -> Result<()> {
        self.arm(cq, solicited_only)
    }

    fn destroy_cq(&self, cq: CqHandle) -> Result<()> {
        self.destroy("destroy_cq", cq)
    }

    fn create_srq(&self, desc: &SrqDesc) -> Result<SrqInfo> {
        self.new_srq(desc)
    }

    fn modify_srq(&self, srq: SrqHandle, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        self.change_srq(srq, max_wr, limit)
    }

    fn query_srq(&self, srq: SrqHandle) -> Result<SrqAttr> {
        self.srq_attr(srq)
    }

    unsafe fn post_srq_recv(&self, srq: SrqHandle, wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: the caller's promise.
        unsafe { self.receive_shared(srq, wrs) }
    }

    fn destroy_srq(&self, srq: SrqHandle) -> Result<()> {
        self.destroy("destroy_srq", srq)
    }

    fn create_qp(&self, desc: &QpDesc) -> Result<QpInfo> {
        self.new_qp(desc)
    }

    fn open_qp(&self, xrcd: XrcdHandle, qp_num: u32) -> Result<QpInfo> {
        self.share_qp(xrcd, qp_num)
    }

    fn modify_qp(&self, qp: QpHandle, attr: &QpAttr) -> Result<()> {
        self.change_qp(qp, attr)
    }

    fn query_qp(&self, qp: QpHandle) -> Result<QpAttr> {
        self.qp_attr(qp)
    }

    fn query_ece(&self, qp: QpHandle) -> Result<Ece> {
        self.ece(qp, None)
    }

    fn set_ece(&self, qp: QpHandle, ece: Ece) -> Result<Ece> {
        self.ece(qp, Some(ece))
    }

    unsafe fn post_send(&self, qp: QpHandle, wrs: &[SendWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: the caller's promise.
        unsafe { self.send(qp, wrs) }
    }

    unsafe fn post_recv(&self, qp: QpHandle, wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: the caller's promise.
        unsafe { self.receive(qp, wrs) }
    }

    fn attach_mcast(&self, qp: QpHandle, gid: Gid, lid: u16) -> Result<()> {
        self.set_membership(qp, gid, lid, true)
    }

    fn detach_mcast(&self, qp: QpHandle, gid: Gid, lid: u16) -> Result<()> {
        self.set_membership(qp, gid, lid, false)
    }

    fn destroy_qp(&self, qp: QpHandle) -> Result<()> {
        self.destroy("destroy_qp", qp)
    }

    fn create_ah(&self, pd: PdHandle, attr: &AhAttr) -> Result<AhHandle> {
        self.new_ah(pd, attr)
    }

    fn destroy_ah(&self, ah: AhHandle) -> Result<()> {
        self.destroy("destroy_ah", ah)
    }

    fn create_flow(&self, qp: QpHandle, attr: &FlowAttr) -> Result<FlowHandle> {
        self.new_flow(qp, attr)
    }

    fn destroy_flow(&self, flow: FlowHandle) -> Result<()> {
        self.destroy("destroy_flow", flow)
    }
}

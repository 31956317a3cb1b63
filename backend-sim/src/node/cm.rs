//! The [`Cm`] trait over a node's connection manager.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use softverbs_api::raw::{Cm, CmChannelHandle, CmEvent, CmIdHandle, CmIdInfo, Waitable};
use softverbs_api::{
    CmOption, ConnParam, Ece, JoinMode, PortSpace, QpAttr, QpState, QpType, RejectReason, Result,
};

use crate::engine::cm::{Claim, CmLink, Manager};
use crate::engine::{Device, Engine};
use crate::link::Link;
use crate::node::Node;

#[derive(Debug)]
pub(crate) struct SimCm(pub Arc<Node>);

/// A node's link, and the devices whose ports lead to it.
struct LinkBehindPorts<'a>(&'a mut dyn Link, &'a [Device]);

impl CmLink for LinkBehindPorts<'_> {
    fn claim_port(&mut self, address: IpAddr, port_space: u16, port: u16) -> Result<Claim> {
        self.0.claim_port(address, port_space, port)
    }

    fn reaches(&mut self, src: IpAddr, dst: IpAddr) -> bool {
        let up = self.1.iter().any(|device| device.listens_to(&src) && device.is_up());
        up && self.0.reaches(src, dst)
    }
}

impl SimCm {
    fn with_link(
        &self,
        verb: &'static str,
        body: impl FnOnce(&mut Manager, &mut dyn CmLink) -> Result<()>,
    ) -> Result<()> {
        self.0.call_with_link(verb, |Engine { cm, devices, .. }, link| {
            body(cm, &mut LinkBehindPorts(link, devices))
        })
    }
}

impl Cm for SimCm {
    fn create_channel(&self) -> Result<CmChannelHandle> {
        self.0.query("create_event_channel", |engine| engine.cm.create_channel())
    }

    fn destroy_channel(&self, channel: CmChannelHandle) -> Result<()> {
        self.0.query("destroy_event_channel", |engine| engine.cm.destroy_channel(channel))
    }

    fn channel_waitable(&self, channel: CmChannelHandle) -> Result<Arc<dyn Waitable>> {
        self.0.waitable("get_cm_event", "a CM event", |engine| engine.cm.channel_queue(channel))
    }

    fn get_event(&self, channel: CmChannelHandle) -> Result<Option<CmEvent>> {
        let event = self.0.poll("get_cm_event", |engine| engine.cm.get_event(channel))?;
        // With or without an event, the caller is more likely to wait next than to poll.
        self.0.end_busy_poll();
        Ok(event)
    }

    fn write_event(&self, event: CmEvent) -> Result<()> {
        self.0.query("write_cm_event", |engine| engine.cm.write_event(event))
    }

    fn create_id(
        &self,
        channel: CmChannelHandle,
        port_space: PortSpace,
        qp_type: QpType,
    ) -> Result<CmIdHandle> {
        self.0.query("create_id", |engine| engine.cm.create_id(channel, port_space, qp_type))
    }

    fn destroy_id(&self, id: CmIdHandle) -> Result<()> {
        self.0.call("destroy_id", |engine| engine.cm.destroy_id(engine.now(), id))
    }

    fn migrate_id(&self, id: CmIdHandle, channel: CmChannelHandle) -> Result<()> {
        self.0.query("migrate_id", |engine| engine.cm.migrate_id(id, channel))
    }

    fn query_id(&self, id: CmIdHandle) -> Result<CmIdInfo> {
        self.0.query("query_id", |engine| engine.cm.query_id(id))
    }

    fn set_option(&self, id: CmIdHandle, option: CmOption) -> Result<()> {
        self.0.query("set_option", |engine| engine.cm.set_option(id, option))
    }

    fn bind_addr(&self, id: CmIdHandle, addr: SocketAddr) -> Result<()> {
        self.with_link("bind_addr", |cm, link| cm.bind_addr(link, id, addr))
    }

    fn resolve_addr(
        &self,
        id: CmIdHandle,
        src: Option<SocketAddr>,
        dst: SocketAddr,
        _timeout: Duration,
    ) -> Result<()> {
        self.with_link("resolve_addr", |cm, link| cm.resolve_addr(link, id, src, dst))
    }

    fn resolve_route(&self, id: CmIdHandle, timeout: Duration) -> Result<()> {
        self.0.query("resolve_route", |engine| engine.cm.resolve_route(id, timeout))
    }

    fn listen(&self, id: CmIdHandle, backlog: u32) -> Result<()> {
        self.with_link("listen", |cm, link| cm.listen(link, id, backlog))
    }

    fn connect(&self, id: CmIdHandle, param: &ConnParam) -> Result<()> {
        self.0.call("connect", |engine| engine.cm.connect(engine.now(), id, param))
    }

    fn accept(&self, id: CmIdHandle, param: &ConnParam) -> Result<()> {
        self.0.call("accept", |engine| engine.cm.accept(engine.now(), id, param))
    }

    fn reject(&self, id: CmIdHandle, private_data: &[u8]) -> Result<()> {
        let reason = RejectReason::CONSUMER_DEFINED;
        self.0.call("reject", |engine| engine.cm.reject(engine.now(), id, reason, private_data))
    }

    fn reject_ece(&self, id: CmIdHandle, private_data: &[u8]) -> Result<()> {
        let reason = RejectReason::VENDOR_OPTION_NOT_SUPPORTED;
        self.0.call("reject_ece", |engine| engine.cm.reject(engine.now(), id, reason, private_data))
    }

    fn establish(&self, id: CmIdHandle) -> Result<()> {
        self.0.call("establish", |engine| engine.cm.establish(engine.now(), id))
    }

    fn notify_established(&self, id: CmIdHandle) -> Result<()> {
        self.0.call("notify", |engine| engine.cm.notify_established(engine.now(), id))
    }

    fn disconnect(&self, id: CmIdHandle) -> Result<()> {
        self.0.call("disconnect", |engine| engine.cm.disconnect(engine.now(), id))
    }

    fn init_qp_attr(&self, id: CmIdHandle, state: QpState) -> Result<QpAttr> {
        self.0.query("init_qp_attr", |engine| engine.cm.init_qp_attr(id, state))
    }

    // On RoCE both modes only resolve the group's address. Packets arrive once a QP is attached.
    fn join_multicast(&self, id: CmIdHandle, group: IpAddr, _mode: JoinMode) -> Result<()> {
        self.0.query("join_multicast", |engine| engine.cm.join_multicast(id, group))
    }

    fn leave_multicast(&self, id: CmIdHandle, group: IpAddr) -> Result<()> {
        self.0.query("leave_multicast", |engine| engine.cm.leave_multicast(id, group))
    }

    fn set_local_ece(&self, id: CmIdHandle, ece: Ece) -> Result<()> {
        self.0.query("set_local_ece", |engine| engine.cm.set_local_ece(id, ece))
    }

    fn get_remote_ece(&self, id: CmIdHandle) -> Result<Ece> {
        self.0.query("get_remote_ece", |engine| engine.cm.get_remote_ece(id))
    }
}

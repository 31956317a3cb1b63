//! CM ids.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Event, EventChannel};
use crate::raw::{Cm, CmEvent, CmIdHandle, CmIdInfo, ManagedId, OwnQp};
use crate::verbs::destroyed;
use crate::{AddrInfo, CmEventKind, CmOption, ConnParam, Ece, Host, JoinMode, Pd, PortSpace};
use crate::{Qp, QpAttr, QpInit, QpState, QpType, Result};

/// The timeout for resolving an address, and for resolving a route, when the caller does not give
/// one.
pub(crate) const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

/// A connection manager id, which is RDMA's equivalent of a socket. It can be one end of a
/// connection, a listener, or a member of multicast groups.
///
/// Some methods complete with an event, which their documentation names. On an event-driven id,
/// such a method returns immediately, and that event or a failure event arrives on the channel. On
/// a synchronous id, the method waits for the event, returns a failure as an error, and stores the
/// event as [`last_event`](Self::last_event).
///
/// Clones refer to the same id. Dropping the last one rejects or disconnects the peer.
#[doc(alias = "rdma_cm_id")]
#[derive(Clone)]
pub struct CmId(pub(super) Arc<Inner>);

pub(super) struct Inner {
    host: Host,
    cm: Arc<dyn Cm>,
    handle: CmIdHandle,
    state: Mutex<State>,
}

struct State {
    managed: ManagedId,
    channel: EventChannel,
    synchronous: bool,
    qp: Option<Qp>,
    pd: Option<Pd>,
    last: Option<CmEvent>,
    /// Whether `DISCONNECTED` has been reported. If so, no event will follow a call to
    /// `disconnect`.
    ended: bool,
}

object!(CmId: handle);

impl Host {
    /// Creates a synchronous CM id, with the default transport of `port_space`.
    #[doc(alias = "rdma_create_id")]
    pub fn create_id(&self, port_space: PortSpace) -> Result<CmId> {
        CmId::create(&self.create_event_channel()?, true, port_space, port_space.qp_type())
    }

    /// Creates a synchronous CM id from `info`.
    ///
    /// If `info` is passive, the id is bound to `info.src` and ready to listen. Otherwise the
    /// address and route to `info.dst` are resolved, and the id is ready to connect.
    #[doc(alias = "rdma_create_ep")]
    pub fn create_endpoint(&self, info: &AddrInfo) -> Result<CmId> {
        let id = CmId::create(&self.create_event_channel()?, true, info.port_space, info.qp_type)?;
        match (info.passive, info.src, info.dst) {
            (true, Some(src), _) => id.bind_addr(src)?,
            (false, src, Some(dst)) => {
                id.resolve_addr(src, dst, RESOLVE_TIMEOUT)?;
                id.resolve_route(RESOLVE_TIMEOUT)?;
            }
            _ => return Err(invalid!("create_ep", "a passive end needs src, and another dst")),
        }
        Ok(id)
    }
}

impl CmId {
    pub(super) fn create(
        channel: &EventChannel,
        synchronous: bool,
        port_space: PortSpace,
        qp_type: QpType,
    ) -> Result<Self> {
        let handle = channel.0.cm.create_id(channel.0.handle, port_space, qp_type)?;
        let managed = ManagedId::new(channel.0.cm.clone(), handle, port_space, qp_type);
        Ok(Self::new(channel, synchronous, handle, managed, None))
    }

    /// Wraps the new id of a connect request that this listener received.
    pub(super) fn child(&self, channel: &EventChannel, request: &CmEvent) -> Self {
        let managed = self.0.state.lock().managed.child(request);
        Self::new(channel, false, request.id, managed, Some(request.clone()))
    }

    fn new(
        channel: &EventChannel,
        synchronous: bool,
        handle: CmIdHandle,
        managed: ManagedId,
        last: Option<CmEvent>,
    ) -> Self {
        let (host, cm, channel) = (channel.0.host.clone(), channel.0.cm.clone(), channel.clone());
        let state = State { managed, channel, synchronous, qp: None, pd: None, last, ended: false };
        let id = Arc::new(Inner { host, cm, handle, state: Mutex::new(state) });
        id.host.cm_registry().ids.lock().insert(handle, Arc::downgrade(&id));
        Self(id)
    }

    pub(super) fn on_event(&self, event: CmEvent) -> Option<CmEvent> {
        let mut state = self.0.state.lock();
        let event = state.managed.on_event(event)?;
        state.ended |= event.kind == CmEventKind::DISCONNECTED;
        state.last = Some(event.clone());
        Some(event)
    }

    /// On a synchronous id, waits for the event that completes the call `verb`.
    fn wait_if_synchronous(&self, verb: &'static str) -> Result<()> {
        if !self.0.state.lock().synchronous {
            return Ok(());
        }
        loop {
            let event = self.channel().wait(None)?;
            if !matches!(event.kind(), CmEventKind::ADDR_CHANGE | CmEventKind::TIMEWAIT_EXIT) {
                return event.error().map_or(Ok(()), |error| Err(error.in_verb(verb)));
            }
        }
    }

    /// Returns the channel that receives the id's events.
    ///
    /// A synchronous id has a private channel. Wait on it for events that none of the id's calls
    /// cause, such as the peer's disconnect.
    ///
    /// Do not wait on that channel while another thread is inside a call on the id. You could take
    /// the event that the call is waiting for, and the call would never return.
    pub fn channel(&self) -> EventChannel {
        self.0.state.lock().channel.clone()
    }

    /// Returns the id's most recent event that was taken from its channel.
    pub fn last_event(&self) -> Option<Event> {
        let raw = self.0.state.lock().last.clone()?;
        let listener = raw.listener.and_then(|it| self.0.host.cm_registry().find(it));
        Some(Event { raw, id: self.clone(), listener })
    }

    /// Moves the id and its queued events to `channel`, which makes it event-driven. With `None`,
    /// makes the id synchronous.
    #[doc(alias = "rdma_migrate_id")]
    pub fn migrate(&self, channel: Option<&EventChannel>) -> Result<()> {
        let to = channel.cloned().map_or_else(|| self.0.host.create_event_channel(), Ok)?;
        if to.0.host != self.0.host {
            return Err(invalid!("migrate_id", "the channel belongs to another host"));
        }
        let mut state = self.0.state.lock();
        self.0.cm.migrate_id(self.0.handle, to.0.handle)?;
        (state.channel, state.synchronous) = (to, channel.is_none());
        Ok(())
    }

    /// Returns the id's addresses, device and route, as far as they are known.
    #[doc(alias = "rdma_get_local_addr", alias = "rdma_get_peer_addr")]
    pub fn query(&self) -> Result<CmIdInfo> {
        self.0.cm.query_id(self.0.handle)
    }

    /// Returns the local address. Fails if the id is not bound.
    #[doc(alias = "rdma_get_src_port")]
    pub fn local_addr(&self) -> Result<SocketAddr> {
        self.query()?.local.ok_or_else(|| invalid!("get_local_addr", "the id is not bound"))
    }

    /// Returns the peer's address. Fails if the id has no peer yet.
    #[doc(alias = "rdma_get_dst_port")]
    pub fn peer_addr(&self) -> Result<SocketAddr> {
        self.query()?.peer.ok_or_else(|| invalid!("get_peer_addr", "the id has no peer"))
    }

    /// Returns the default PD of the id's device, which all ids of the host share. Use
    /// [`Pd::context`] to reach the device.
    ///
    /// Fails until the id has a device, which it gets by resolving an address or by binding to one
    /// that is not a wildcard.
    pub fn pd(&self) -> Result<Pd> {
        let mut state = self.0.state.lock();
        if let Some(pd) = &state.pd {
            return Ok(pd.clone());
        }
        let pd = self.0.host.cm_registry().pd(&self.0.host, &self.device()?)?;
        Ok(state.pd.insert(pd).clone())
    }

    fn device(&self) -> Result<String> {
        let why = "the id has no device until its address is resolved, or bound and no wildcard";
        self.query()?.device.ok_or_else(|| invalid!("", "{why}"))
    }

    /// Sets an option of the id.
    #[doc(alias = "rdma_set_option")]
    pub fn set_option(&self, option: CmOption) -> Result<()> {
        self.0.cm.set_option(self.0.handle, option)
    }

    /// Resolves `node` and `service` in the same way as [`AddrInfo::lookup`]. Completes with
    /// `ADDRINFO_RESOLVED`.
    #[doc(alias = "rdma_resolve_addrinfo")]
    pub fn resolve_addrinfo(
        &self,
        node: Option<&str>,
        service: Option<&str>,
        hints: &AddrInfo,
    ) -> Result<()> {
        self.0.state.lock().managed.resolve_addrinfo(node, service, hints)?;
        self.wait_if_synchronous("resolve_addrinfo")
    }

    /// Returns the result of [`resolve_addrinfo`](Self::resolve_addrinfo).
    #[doc(alias = "rdma_query_addrinfo")]
    pub fn query_addrinfo(&self) -> Result<AddrInfo> {
        self.0.state.lock().managed.query_addrinfo()
    }

    /// Binds the id to a local or wildcard address. Port 0 picks a free port.
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind_addr(&self, addr: impl Into<SocketAddr>) -> Result<()> {
        self.0.cm.bind_addr(self.0.handle, addr.into())
    }

    /// Finds the local device that reaches `dst`, and binds the id to it. Completes with
    /// `ADDR_RESOLVED`.
    #[doc(alias = "rdma_resolve_addr")]
    pub fn resolve_addr(
        &self,
        src: Option<SocketAddr>,
        dst: impl Into<SocketAddr>,
        timeout: Duration,
    ) -> Result<()> {
        self.0.cm.resolve_addr(self.0.handle, src, dst.into(), timeout)?;
        self.wait_if_synchronous("resolve_addr")
    }

    /// Finds the route to the resolved address. Completes with `ROUTE_RESOLVED`.
    #[doc(alias = "rdma_resolve_route")]
    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        self.0.cm.resolve_route(self.0.handle, timeout)?;
        self.wait_if_synchronous("resolve_route")
    }

    /// Starts listening. At most `backlog` connect requests can be pending, and 0 selects the
    /// system's limit.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, backlog: u32) -> Result<()> {
        self.0.cm.listen(self.0.handle, backlog)
    }

    /// Waits for the next connect request on a synchronous listener, and returns its new id. Fails
    /// with `TimedOut` if `timeout` expires first; `None` waits indefinitely.
    ///
    /// The new id is also synchronous, and its [`last_event`](Self::last_event) is the request.
    #[doc(alias = "rdma_get_request")]
    pub fn get_request(&self, timeout: impl Into<Option<Duration>>) -> Result<Self> {
        if !self.0.state.lock().synchronous {
            return Err(invalid!("get_request", "the id is event-driven: wait on its channel"));
        }
        let id = self.channel().wait(timeout)?.require(CmEventKind::CONNECT_REQUEST)?.id;
        id.migrate(None).map(|()| id)
    }

    /// Creates the id's own QP, which the id moves through its states automatically. Receives can
    /// be posted to it immediately.
    ///
    /// `pd` may belong to any context of the id's device.
    #[doc(alias = "rdma_create_qp", alias = "rdma_create_qp_ex")]
    pub fn create_qp(&self, pd: &Pd, init: &QpInit) -> Result<Qp> {
        let (context, device) = (pd.context(), self.device().map_err(|e| e.in_verb("create_qp"))?);
        if context.name() != device || !context.host().same_machine(&self.0.host) {
            let name = context.name();
            return Err(invalid!("create_qp", "the PD is of {name}, not of this host's {device}"));
        }
        let (qp, mut state) = (pd.create_qp(init)?, self.0.state.lock());
        let own = OwnQp::new(context.shared_raw(), qp.handle(), qp.qp_num(), init.srq.is_some());
        state.managed.adopt_qp(own)?;
        Ok(state.qp.insert(qp).clone())
    }

    /// Returns the id's own QP, if it has one.
    pub fn qp(&self) -> Option<Qp> {
        self.0.state.lock().qp.clone()
    }

    /// Detaches the id's own QP from the id and returns it. The QP is destroyed when its last
    /// handle is dropped.
    #[doc(alias = "rdma_destroy_qp")]
    pub fn take_qp(&self) -> Option<Qp> {
        let mut state = self.0.state.lock();
        state.managed.release_qp();
        state.qp.take()
    }

    /// Returns the attributes that move a QP to `state`, which is INIT, RTR or RTS. Use this if you
    /// manage the QP yourself instead of calling [`create_qp`](Self::create_qp).
    #[doc(alias = "rdma_init_qp_attr")]
    pub fn init_qp_attr(&self, state: QpState) -> Result<QpAttr> {
        self.0.cm.init_qp_attr(self.0.handle, state)
    }

    /// Connects to the resolved address, or on UD looks up the remote service. Completes with
    /// `ESTABLISHED`.
    ///
    /// If the id has no QP of its own, a connection completes with `CONNECT_RESPONSE` instead. Move
    /// the QP that `param` names to RTS, and then call [`establish`](Self::establish).
    #[doc(alias = "rdma_connect")]
    pub fn connect(&self, param: &ConnParam) -> Result<()> {
        let context = self.any_context("connect")?;
        self.0.state.lock().managed.connect(context.raw(), Some(param))?;
        self.wait_if_synchronous("connect")
    }

    /// Accepts the connect request that created this id. Post receives before calling this.
    /// Completes with `ESTABLISHED`, except on UD, where no event follows.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self, param: &ConnParam) -> Result<()> {
        let context = self.any_context("accept")?;
        self.0.state.lock().managed.accept(context.raw(), Some(param))?;
        let datagram = self.0.state.lock().managed.qp_type() == QpType::Ud;
        if datagram { Ok(()) } else { self.wait_if_synchronous("accept") }
    }

    /// Returns a context from which to query the device's limits.
    fn any_context(&self, verb: &'static str) -> Result<crate::Context> {
        match self.qp() {
            Some(qp) => Ok(qp.context().clone()),
            None => Ok(self.pd().map_err(|error| error.in_verb(verb))?.context().clone()),
        }
    }

    /// Rejects a connect request or response. `private_data` is limited to 148 bytes, or 136 on UD.
    #[doc(alias = "rdma_reject")]
    pub fn reject(&self, private_data: impl AsRef<[u8]>) -> Result<()> {
        self.0.cm.reject(self.0.handle, private_data.as_ref())
    }

    /// Rejects a connect request because its ECE options are not supported.
    #[doc(alias = "rdma_reject_ece")]
    pub fn reject_ece(&self, private_data: impl AsRef<[u8]>) -> Result<()> {
        self.0.cm.reject_ece(self.0.handle, private_data.as_ref())
    }

    /// Completes the connection after `CONNECT_RESPONSE`. No event follows on this side.
    #[doc(alias = "rdma_establish")]
    pub fn establish(&self) -> Result<()> {
        self.0.state.lock().managed.establish()
    }

    /// Completes an accepted connection whose QP raised `COMM_EST` before `ESTABLISHED` arrived.
    #[doc(alias = "rdma_notify")]
    pub fn notify_established(&self) -> Result<()> {
        self.0.cm.notify_established(self.0.handle)
    }

    /// Moves the id's own QP to the error state, which flushes it, and disconnects. Completes with
    /// `DISCONNECTED`.
    ///
    /// Also call this when the peer disconnects. Receiving `DISCONNECTED` does not by itself change
    /// the QP's state or reply to the peer.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) -> Result<()> {
        let state = self.0.state.lock();
        state.managed.disconnect()?;
        let ended = state.ended;
        drop(state);
        if ended { Ok(()) } else { self.wait_if_synchronous("disconnect") }
    }

    /// Sets the ECE options to send, for an id that has no QP of its own.
    #[doc(alias = "rdma_set_local_ece")]
    pub fn set_local_ece(&self, ece: Ece) -> Result<()> {
        self.0.state.lock().managed.set_local_ece(ece)
    }

    /// Returns the peer's ECE options, for an id that has no QP of its own.
    #[doc(alias = "rdma_get_remote_ece")]
    pub fn remote_ece(&self) -> Result<Ece> {
        self.0.state.lock().managed.get_remote_ece()
    }

    /// Joins a multicast group. Unless `mode` is send-only, the id's own QP is attached to the
    /// group. Completes with `MULTICAST_JOIN`.
    #[doc(alias = "rdma_join_multicast", alias = "rdma_join_multicast_ex")]
    pub fn join_multicast(&self, group: impl Into<IpAddr>, mode: JoinMode) -> Result<()> {
        self.0.state.lock().managed.join_multicast(group.into(), mode)?;
        self.wait_if_synchronous("join_multicast")
    }

    /// Detaches the id's own QP from a multicast group, and leaves the group.
    #[doc(alias = "rdma_leave_multicast")]
    pub fn leave_multicast(&self, group: impl Into<IpAddr>) -> Result<()> {
        self.0.state.lock().managed.leave_multicast(group.into())
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.host.cm_registry().ids.lock().remove(&self.handle);
        let state = self.state.get_mut();
        state.managed.release_qp();
        state.qp = None;
        destroyed(self.cm.destroy_id(self.handle));
    }
}

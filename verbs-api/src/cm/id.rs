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

/// The time allowed to resolve an address, and then a route, where the caller does not say.
pub(crate) const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

/// One end of a connection, a listener, or a member of multicast groups: RDMA's socket.
///
/// Where a method names an event, an event-driven id returns at once and gets that event or one that
/// reports a failure. A synchronous id waits for it, returns the failure as an error, and keeps it
/// as [`last_event`](Self::last_event). Dropping the last handle rejects or disconnects the peer.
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
    /// Whether the connection's end was reported, so that no event will answer a disconnect.
    ended: bool,
}

object!(CmId: handle);

impl Host {
    /// Makes a synchronous CM id.
    #[doc(alias = "rdma_create_id")]
    pub fn create_id(&self, port_space: PortSpace) -> Result<CmId> {
        CmId::create(&self.create_event_channel()?, true, port_space, port_space.qp_type())
    }

    /// Makes a synchronous CM id that is ready to listen if `info` is passive, and else to connect.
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

    /// The new id of a request that came to this listener.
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

    /// On a synchronous id, waits for the event that answers a call.
    fn complete(&self, verb: &'static str) -> Result<()> {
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

    /// The channel that its events come to. A synchronous id has one to itself, on which to wait for
    /// what no call of its own causes, such as the peer's disconnect.
    ///
    /// Do not wait there while another thread is in a call of that id. The event that the call
    /// waits for could come to you, and it would never return.
    pub fn channel(&self) -> EventChannel {
        self.0.state.lock().channel.clone()
    }

    /// The last of its events that was taken.
    pub fn last_event(&self) -> Option<Event> {
        let raw = self.0.state.lock().last.clone()?;
        let listener = raw.listener.and_then(|it| self.0.host.cm_registry().find(it));
        Some(Event { raw, id: self.clone(), listener })
    }

    /// Moves it and its queued events to `channel`, or with `None` makes it synchronous.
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

    /// Its addresses, device and route, as far as they are known.
    #[doc(alias = "rdma_get_local_addr", alias = "rdma_get_peer_addr")]
    pub fn query(&self) -> Result<CmIdInfo> {
        self.0.cm.query_id(self.0.handle)
    }

    /// Its own address, once it is bound.
    #[doc(alias = "rdma_get_src_port")]
    pub fn local_addr(&self) -> Result<SocketAddr> {
        self.query()?.local.ok_or_else(|| invalid!("get_local_addr", "the id is not bound"))
    }

    /// Its peer's address, once that is known.
    #[doc(alias = "rdma_get_dst_port")]
    pub fn peer_addr(&self) -> Result<SocketAddr> {
        self.query()?.peer.ok_or_else(|| invalid!("get_peer_addr", "the id has no peer"))
    }

    /// The default PD of its device, which the host's ids share; [`Pd::context`] is the device.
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

    /// Sets an option.
    #[doc(alias = "rdma_set_option")]
    pub fn set_option(&self, option: CmOption) -> Result<()> {
        self.0.cm.set_option(self.0.handle, option)
    }

    /// Looks `node` and `service` up, as [`AddrInfo::lookup`] does: `ADDRINFO_RESOLVED`.
    #[doc(alias = "rdma_resolve_addrinfo")]
    pub fn resolve_addrinfo(
        &self,
        node: Option<&str>,
        service: Option<&str>,
        hints: &AddrInfo,
    ) -> Result<()> {
        self.0.state.lock().managed.resolve_addrinfo(node, service, hints)?;
        self.complete("resolve_addrinfo")
    }

    /// The answer of [`resolve_addrinfo`](Self::resolve_addrinfo).
    #[doc(alias = "rdma_query_addrinfo")]
    pub fn query_addrinfo(&self) -> Result<AddrInfo> {
        self.0.state.lock().managed.query_addrinfo()
    }

    /// Binds to a local or wildcard address. Port 0 picks a free port.
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind_addr(&self, addr: impl Into<SocketAddr>) -> Result<()> {
        self.0.cm.bind_addr(self.0.handle, addr.into())
    }

    /// Finds the device that reaches `dst`, and binds to it: `ADDR_RESOLVED`.
    #[doc(alias = "rdma_resolve_addr")]
    pub fn resolve_addr(
        &self,
        src: Option<SocketAddr>,
        dst: impl Into<SocketAddr>,
        timeout: Duration,
    ) -> Result<()> {
        self.0.cm.resolve_addr(self.0.handle, src, dst.into(), timeout)?;
        self.complete("resolve_addr")
    }

    /// Finds the route to the resolved address: `ROUTE_RESOLVED`.
    #[doc(alias = "rdma_resolve_route")]
    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        self.0.cm.resolve_route(self.0.handle, timeout)?;
        self.complete("resolve_route")
    }

    /// Listens, with at most `backlog` requests waiting to be taken; 0 is the system's limit.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, backlog: u32) -> Result<()> {
        self.0.cm.listen(self.0.handle, backlog)
    }

    /// Takes a synchronous listener's next request, waiting up to `timeout`, or for ever with `None`.
    /// The new id is synchronous too, and its [`last_event`](Self::last_event) is the request.
    #[doc(alias = "rdma_get_request")]
    pub fn get_request(&self, timeout: impl Into<Option<Duration>>) -> Result<Self> {
        if !self.0.state.lock().synchronous {
            return Err(invalid!("get_request", "the id is event-driven: wait on its channel"));
        }
        let id = self.channel().wait(timeout)?.require(CmEventKind::CONNECT_REQUEST)?.id;
        id.migrate(None).map(|()| id)
    }

    /// Makes the QP that it moves through its states by itself. Receives can be posted at once.
    ///
    /// `pd` is of any context of the id's device.
    #[doc(alias = "rdma_create_qp", alias = "rdma_create_qp_ex")]
    pub fn create_qp(&self, pd: &Pd, init: &QpInit) -> Result<Qp> {
        let (context, device) = (pd.context(), self.device().map_err(|e| e.in_verb("create_qp"))?);
        if context.name() != device || !context.host().is(&self.0.host) {
            let name = context.name();
            return Err(invalid!("create_qp", "the PD is of {name}, not of this host's {device}"));
        }
        let (qp, mut state) = (pd.create_qp(init)?, self.0.state.lock());
        let own = OwnQp::new(context.shared_raw(), qp.handle(), qp.qp_num(), init.srq.is_some());
        state.managed.adopt_qp(own)?;
        Ok(state.qp.insert(qp).clone())
    }

    /// Its own QP.
    pub fn qp(&self) -> Option<Qp> {
        self.0.state.lock().qp.clone()
    }

    /// Gives its own QP up, which is then destroyed with its last handle.
    #[doc(alias = "rdma_destroy_qp")]
    pub fn take_qp(&self) -> Option<Qp> {
        let mut state = self.0.state.lock();
        state.managed.release_qp();
        state.qp.take()
    }

    /// The attributes that move a QP which is not its own to `state`: INIT, RTR or RTS.
    #[doc(alias = "rdma_init_qp_attr")]
    pub fn init_qp_attr(&self, state: QpState) -> Result<QpAttr> {
        self.0.cm.init_qp_attr(self.0.handle, state)
    }

    /// Asks to connect, or looks up a UD service: `ESTABLISHED`. With no QP of its own a connection
    /// gets `CONNECT_RESPONSE`: bring the QP that `param` names to RTS, then
    /// [`establish`](Self::establish).
    #[doc(alias = "rdma_connect")]
    pub fn connect(&self, param: &ConnParam) -> Result<()> {
        let context = self.limits("connect")?;
        self.0.state.lock().managed.connect(context.raw(), Some(param))?;
        self.complete("connect")
    }

    /// Accepts its request: `ESTABLISHED`, but no event on UD. Post receives first.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self, param: &ConnParam) -> Result<()> {
        let context = self.limits("accept")?;
        self.0.state.lock().managed.accept(context.raw(), Some(param))?;
        let datagram = self.0.state.lock().managed.qp_type() == QpType::Ud;
        if datagram { Ok(()) } else { self.complete("accept") }
    }

    /// A context to ask for the device's limits.
    fn limits(&self, verb: &'static str) -> Result<crate::Context> {
        match self.qp() {
            Some(qp) => Ok(qp.context().clone()),
            None => Ok(self.pd().map_err(|error| error.in_verb(verb))?.context().clone()),
        }
    }

    /// Refuses a request or a response, with at most 148 bytes of private data, or 136 for UD.
    #[doc(alias = "rdma_reject")]
    pub fn reject(&self, private_data: impl AsRef<[u8]>) -> Result<()> {
        self.0.cm.reject(self.0.handle, private_data.as_ref())
    }

    /// Refuses a request because its ECE options cannot be met.
    #[doc(alias = "rdma_reject_ece")]
    pub fn reject_ece(&self, private_data: impl AsRef<[u8]>) -> Result<()> {
        self.0.cm.reject_ece(self.0.handle, private_data.as_ref())
    }

    /// Completes the connection after `CONNECT_RESPONSE`. No further event comes for it.
    #[doc(alias = "rdma_establish")]
    pub fn establish(&self) -> Result<()> {
        self.0.state.lock().managed.establish()
    }

    /// Completes an accepted connection whose QP raised `COMM_EST` before `ESTABLISHED` came.
    #[doc(alias = "rdma_notify")]
    pub fn notify_established(&self) -> Result<()> {
        self.0.cm.notify_established(self.0.handle)
    }

    /// Flushes its own QP and ends the connection: `DISCONNECTED`. Call it also on getting that
    /// event, for the event alone neither moves the QP nor answers the peer.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) -> Result<()> {
        let state = self.0.state.lock();
        state.managed.disconnect()?;
        let ended = state.ended;
        drop(state);
        if ended { Ok(()) } else { self.complete("disconnect") }
    }

    /// Sets the ECE options to send, for an id that has no QP of its own.
    #[doc(alias = "rdma_set_local_ece")]
    pub fn set_local_ece(&self, ece: Ece) -> Result<()> {
        self.0.state.lock().managed.set_local_ece(ece)
    }

    /// The peer's ECE options, for an id that has no QP of its own.
    #[doc(alias = "rdma_get_remote_ece")]
    pub fn remote_ece(&self) -> Result<Ece> {
        self.0.state.lock().managed.get_remote_ece()
    }

    /// Joins a group, and attaches its own QP unless it only sends: `MULTICAST_JOIN`.
    #[doc(alias = "rdma_join_multicast", alias = "rdma_join_multicast_ex")]
    pub fn join_multicast(&self, group: impl Into<IpAddr>, mode: JoinMode) -> Result<()> {
        self.0.state.lock().managed.join_multicast(group.into(), mode)?;
        self.complete("join_multicast")
    }

    /// Detaches its own QP from a group, and leaves it.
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

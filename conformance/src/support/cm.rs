//! An event channel with its ids, and the steps of a handshake.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use softverbs_api::{CmEventKind, CmOption, ConnParam, PortSpace, RejectReason};

use super::*;

/// Returns `len` bytes of private data in pattern `seed`, padded with zeros to `field` bytes.
pub(crate) fn padded(seed: u8, len: usize, field: usize) -> Vec<u8> {
    [pattern(seed, len), vec![0; field - len]].concat()
}

/// An event channel, which destroys its ids when dropped. It dereferences to its [`Cm`].
pub(crate) struct Channel {
    cm: Arc<dyn Cm>,
    pub(crate) handle: CmChannelHandle,
    pub(crate) host: Host,
    ids: RefCell<Vec<CmIdHandle>>,
}

impl Deref for Channel {
    type Target = dyn Cm;

    fn deref(&self) -> &Self::Target {
        &*self.cm
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // A case may have destroyed any of these already.
        for id in self.ids.take() {
            let _ = self.destroy_id(id);
        }
        let _ = self.destroy_channel(self.handle);
    }
}

impl Channel {
    #[track_caller]
    pub(crate) fn new(host: &Host) -> Self {
        Self::on(host.provider.cm().expect("cm"), host)
    }

    /// Creates another channel, to which the ids of this channel can migrate.
    pub(crate) fn sibling(&self) -> Self {
        Self::on(self.cm.clone(), &self.host)
    }

    fn on(cm: Arc<dyn Cm>, host: &Host) -> Self {
        let handle = cm.create_channel().expect("create_event_channel");
        Self { cm, handle, host: host.clone(), ids: RefCell::default() }
    }

    #[track_caller]
    pub(crate) fn id(&self, space: PortSpace) -> CmIdHandle {
        let id = self.create_id(self.handle, space, space.qp_type()).expect("create_id");
        self.ids.borrow_mut().push(id);
        id
    }

    /// Returns the host's address with port 0.
    pub(crate) fn any_port(&self) -> SocketAddr {
        SocketAddr::new(self.host.ip(), 0)
    }

    #[track_caller]
    pub(crate) fn local(&self, id: CmIdHandle) -> SocketAddr {
        self.query_id(id).expect("query_id").local.expect("a local address")
    }

    /// Creates an id that is bound to a free port, and returns it with its address.
    #[track_caller]
    pub(crate) fn bound(&self, space: PortSpace) -> (CmIdHandle, SocketAddr) {
        let id = self.id(space);
        self.bind_addr(id, self.any_port()).expect("bind_addr");
        (id, self.local(id))
    }

    /// Creates an id that listens on a free port, and returns it with its address.
    #[track_caller]
    pub(crate) fn listener(&self, space: PortSpace) -> (CmIdHandle, SocketAddr) {
        let (id, addr) = self.bound(space);
        self.listen(id, 8).expect("listen");
        (id, addr)
    }

    #[track_caller]
    pub(crate) fn resolve(&self, id: CmIdHandle, dst: SocketAddr) {
        self.resolve_addr(id, None, dst, WAIT_LIMIT).expect("resolve_addr");
        self.expect(id, CmEventKind::ADDR_RESOLVED);
    }

    #[track_caller]
    pub(crate) fn route(&self, id: CmIdHandle, dst: SocketAddr) {
        self.resolve(id, dst);
        self.resolve_route(id, WAIT_LIMIT).expect("resolve_route");
        self.expect(id, CmEventKind::ROUTE_RESOLVED);
    }

    /// Creates an id with a resolved route to `dst`.
    #[track_caller]
    pub(crate) fn routed(&self, space: PortSpace, dst: SocketAddr) -> CmIdHandle {
        let id = self.id(space);
        self.route(id, dst);
        id
    }

    /// Returns the next event, if one comes within `limit`.
    #[track_caller]
    pub(crate) fn event_within(&self, limit: Duration) -> Option<CmEvent> {
        let (provider, ready) = (&self.host.provider, self.waitable());
        let deadline = provider.now() + limit;
        loop {
            let left = deadline.saturating_sub(provider.now());
            if let Some(event) = self.get_event(self.handle).expect("get_cm_event") {
                self.ids.borrow_mut().extend(event.listener.map(|_| event.id));
                return Some(event);
            }
            if left.is_zero() {
                return None;
            }
            provider.wait(&[&*ready], Some(left)).expect("wait");
        }
    }

    pub(crate) fn waitable(&self) -> Arc<dyn Waitable> {
        self.channel_waitable(self.handle).expect("channel_waitable")
    }

    /// Waits until an event is queued, and leaves it there.
    #[track_caller]
    pub(crate) fn await_event(&self) {
        let ready = self.host.provider.wait(&[&*self.waitable()], Some(WAIT_LIMIT));
        assert_eq!(ready.expect("wait"), Some(0), "a CM event never came");
    }

    /// Requires that the next event is of `kind`.
    #[track_caller]
    pub(crate) fn next(&self, kind: CmEventKind) -> CmEvent {
        let Some(event) = self.event_within(WAIT_LIMIT) else { panic!("{kind} never came") };
        let why = event.explanation.as_deref().unwrap_or_default();
        assert!(event.kind == kind, "got {} ({}); wanted {kind} {why}", event.kind, event.status);
        event
    }

    /// Requires that the next event is of `kind`, and for `id`.
    #[track_caller]
    pub(crate) fn expect(&self, id: CmIdHandle, kind: CmEventKind) -> CmEvent {
        let event = self.next(kind);
        assert_eq!(event.id, id, "the id of {kind}");
        event
    }

    /// Requires that the next event rejects `id` for `reason`.
    #[track_caller]
    pub(crate) fn rejected(&self, id: CmIdHandle, reason: RejectReason) -> CmEvent {
        let event = self.expect(id, CmEventKind::REJECTED);
        assert_eq!(RejectReason(event.status as u16), reason);
        event
    }

    /// Fills a server's backlog of one request, and connects once more. Returns the client's
    /// channel, the server's channel and the id of that second request.
    #[track_caller]
    pub(crate) fn with_full_backlog(rig: &Rig) -> (Self, Self, CmIdHandle) {
        let (client, server) = (Self::new(&rig.a), Self::new(&rig.b));
        let (listener, addr) = server.bound(PortSpace::Tcp);
        server.listen(listener, 1).expect("listen");
        let [_, second] = [0xff_ff77, 0xff_ff78].map(|qp_num| {
            let id = client.routed(PortSpace::Tcp, addr);
            client.connect(id, &ConnParam::new().qp_num(qp_num)).expect("connect");
            server.await_event();
            id
        });
        (client, server, second)
    }

    #[track_caller]
    pub(crate) fn has_no_event(&self) {
        assert_eq!(self.event_within(QUIET_PERIOD).map(|event| event.kind), None, "an event came");
    }
}

/// One side of a [`Handshake`].
pub(crate) struct CmSide {
    pub(crate) cm: Channel,
    /// On the passive side this is the listener until a request has come.
    pub(crate) id: CmIdHandle,
    pub(crate) end: End,
}

impl CmSide {
    /// Returns the connection parameters that offer this side's QP.
    pub(crate) fn param(&self) -> ConnParam {
        ConnParam::new().qp_num(self.end.qp.qp_num).responder_resources(2).initiator_depth(2)
    }

    #[track_caller]
    pub(crate) fn attrs(&self, state: QpState) -> QpAttr {
        self.cm.init_qp_attr(self.id, state).expect("init_qp_attr")
    }

    /// Takes this side's QP from RESET to RTS with the attributes that the CM gives.
    #[track_caller]
    pub(crate) fn ready_qp(&self) {
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            // For UD the CM has only the attributes of INIT.
            let own = self.end.setup.qp_type == QpType::Ud && state != QpState::Init;
            self.end.modify(if own { self.end.step(state, &self.end) } else { self.attrs(state) });
        }
    }

    #[track_caller]
    pub(crate) fn expect(&self, kind: CmEventKind) -> CmEvent {
        self.cm.expect(self.id, kind)
    }

    #[track_caller]
    pub(crate) fn destroy_id(&self) {
        self.cm.destroy_id(self.id).expect("destroy_id");
    }
}

/// A client with a route to a listening server. A case advances the handshake one step at a time.
pub(crate) struct Handshake {
    pub(crate) client: CmSide,
    pub(crate) server: CmSide,
    pub(crate) listener: CmIdHandle,
    pub(crate) addr: SocketAddr,
}

impl Handshake {
    #[track_caller]
    pub(crate) fn new(rig: &Rig, space: PortSpace) -> Self {
        Self::with(rig, space, &[])
    }

    /// Starts a handshake with `options` set on the client's id.
    #[track_caller]
    pub(crate) fn with(rig: &Rig, space: PortSpace, options: &[CmOption]) -> Self {
        let (a, b) = rig.ends(Setup { qp_type: space.qp_type(), ..RC });
        let (active, passive) = (Channel::new(&rig.a), Channel::new(&rig.b));
        let (listener, addr) = passive.listener(space);
        let id = active.id(space);
        for option in options {
            active.set_option(id, *option).expect("set_option");
        }
        active.route(id, addr);
        let client = CmSide { cm: active, id, end: a };
        Self { client, server: CmSide { cm: passive, id: listener, end: b }, listener, addr }
    }

    /// Returns a handshake whose request the server has received.
    #[track_caller]
    pub(crate) fn requested(rig: &Rig) -> Self {
        let mut this = Self::new(rig, PortSpace::Tcp);
        this.request(&this.client.param());
        this
    }

    /// Returns an established connection.
    #[track_caller]
    pub(crate) fn established(rig: &Rig) -> Self {
        let this = Self::requested(rig);
        this.finish();
        this
    }

    /// Connects, and returns the server's event.
    #[track_caller]
    pub(crate) fn request(&mut self, param: &ConnParam) -> CmEvent {
        self.client.cm.connect(self.client.id, param).expect("connect");
        let event = self.server.cm.next(CmEventKind::CONNECT_REQUEST);
        self.server.id = event.id;
        event
    }

    /// Takes the server's QP to RTS and accepts. Returns the client's event.
    #[track_caller]
    pub(crate) fn respond(&self, param: &ConnParam) -> CmEvent {
        self.server.ready_qp();
        self.server.cm.accept(self.server.id, param).expect("accept");
        self.client.expect(match self.client.end.setup.qp_type {
            QpType::Ud => CmEventKind::ESTABLISHED,
            _ => CmEventKind::CONNECT_RESPONSE,
        })
    }

    /// Accepts and establishes a connection that has been requested.
    #[track_caller]
    pub(crate) fn finish(&self) {
        self.respond(&self.server.param());
        self.client.ready_qp();
        self.client.cm.establish(self.client.id).expect("establish");
        self.server.expect(CmEventKind::ESTABLISHED);
    }
}

//! The kernel's half of connection management.

use std::any::Any;
use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::{CmChannelHandle, CmIdHandle, Waitable, unsupported};
use crate::{
    CmEventKind, CmOption, ConnParam, Ece, Error, ErrorKind, Gid, JoinMode, Mtu, PortSpace, QpAttr,
    QpState, QpType, RejectReason, Result, UdParam,
};

/// What is known of a CM id so far.
#[doc(alias = "rdma_route")]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CmIdInfo {
    /// Its own address, once bound.
    pub local: Option<SocketAddr>,
    /// Its peer's address, once known.
    pub peer: Option<SocketAddr>,
    /// The name of its device; `None` while it is unbound or bound to a wildcard.
    pub device: Option<String>,
    /// Its port on that device.
    pub port: u8,
    /// Its GID.
    pub sgid: Gid,
    /// Its peer's GID.
    pub dgid: Gid,
    /// Its P_Key.
    pub pkey: u16,
    /// The MTU of its route, once resolved.
    pub mtu: Option<Mtu>,
}

/// A CM event, already acknowledged.
#[doc(alias = "rdma_cm_event")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CmEvent {
    /// What happened.
    pub kind: CmEventKind,
    /// To which id. That of a `CONNECT_REQUEST` is new, on the listener's channel, and the caller's
    /// to destroy.
    pub id: CmIdHandle,
    /// The listener that a `CONNECT_REQUEST` came to.
    pub listener: Option<CmIdHandle>,
    /// 0, a negative errno, a reject reason, or the status of a refused UD look-up.
    pub status: i32,
    /// What the peer offered. On UD only the private data is filled; what an event lacks is zero.
    pub param: ConnParam,
    /// Where to send, for `ESTABLISHED` on UD and for `MULTICAST_JOIN`.
    pub ud: Option<UdParam>,
    /// The group, for `MULTICAST_JOIN` and `MULTICAST_ERROR`.
    pub group: Option<IpAddr>,
    /// The cause of a failure, if the backend knows it.
    pub explanation: Option<String>,
}

impl CmEvent {
    /// An event that carries nothing more.
    pub fn new(kind: CmEventKind, id: CmIdHandle) -> Self {
        let param = ConnParam::new().responder_resources(0).initiator_depth(0);
        let param = param.retry_count(0).rnr_retry_count(0);
        Self {
            kind,
            id,
            listener: None,
            status: 0,
            param,
            ud: None,
            group: None,
            explanation: None,
        }
    }

    /// The error with which a synchronous call that this event answers fails.
    pub fn error(&self) -> Option<Error> {
        let why = |fallback: String| self.explanation.clone().unwrap_or(fallback);
        match (self.kind, self.status) {
            (CmEventKind::REJECTED, status) => {
                let reason = RejectReason(status as u16);
                let why = why(match reason {
                    RejectReason::INVALID_SERVICE_ID => "nobody listens on that port".into(),
                    _ => format!("the peer refused the connection ({reason})"),
                });
                Some(Error::new(ErrorKind::Rejected(reason), why))
            }
            (_, 0) => None,
            (kind, status) => {
                let why = why(format!("the outcome was {kind} with status {status}"));
                Some(Error::from_errno(status.saturating_abs(), why))
            }
        }
    }
}

/// The part of librdmacm that the kernel carries out, for ids that have no QP of their own.
///
/// Each method does what the `rdma_` function of its name does on an id with an event channel: it
/// returns at once, and the outcome comes as an event. None touches a QP; so an accepted `connect`
/// is always reported as `CONNECT_RESPONSE`, to be answered with [`establish`](Self::establish).
pub trait Cm: Any + Debug + Send + Sync {
    /// Makes an event channel.
    fn create_channel(&self) -> Result<CmChannelHandle>;

    /// Destroys an event channel; `EBUSY` while ids are on it.
    fn destroy_channel(&self, channel: CmChannelHandle) -> Result<()>;

    /// What is ready while the channel has an event.
    fn channel_waitable(&self, channel: CmChannelHandle) -> Result<Arc<dyn Waitable>>;

    /// Takes the channel's next event, if there is one.
    fn get_event(&self, channel: CmChannelHandle) -> Result<Option<CmEvent>>;

    /// Queues an event that user space made, on the channel of its id, like any other.
    #[doc(alias = "rdma_write_cm_event")]
    fn write_event(&self, _event: CmEvent) -> Result<()> {
        unsupported("write_event")
    }

    /// Makes an id. Only [`PortSpace::Ib`] takes another transport than its own.
    fn create_id(
        &self,
        channel: CmChannelHandle,
        port_space: PortSpace,
        qp_type: QpType,
    ) -> Result<CmIdHandle>;

    /// Destroys an id and its queued events, and rejects or disconnects its peer.
    fn destroy_id(&self, id: CmIdHandle) -> Result<()>;

    /// Moves an id and its queued events to another channel.
    fn migrate_id(&self, id: CmIdHandle, channel: CmChannelHandle) -> Result<()>;

    /// What is known of an id so far.
    fn query_id(&self, id: CmIdHandle) -> Result<CmIdInfo>;

    /// Sets an option.
    fn set_option(&self, id: CmIdHandle, option: CmOption) -> Result<()>;

    /// Binds to a local or wildcard address. Port 0 picks a free port.
    fn bind_addr(&self, id: CmIdHandle, addr: SocketAddr) -> Result<()>;

    /// Finds the device that reaches `dst`, and binds to it.
    fn resolve_addr(
        &self,
        id: CmIdHandle,
        src: Option<SocketAddr>,
        dst: SocketAddr,
        timeout: Duration,
    ) -> Result<()>;

    /// Finds the route to the resolved address.
    fn resolve_route(&self, id: CmIdHandle, timeout: Duration) -> Result<()>;

    /// Listens, with at most `backlog` requests waiting to be taken; 0 is the system's limit.
    fn listen(&self, id: CmIdHandle, backlog: u32) -> Result<()>;

    /// Asks to connect the QP that `param` names, or looks up a UD service.
    fn connect(&self, id: CmIdHandle, param: &ConnParam) -> Result<()>;

    /// Accepts a request with the QP that `param` names.
    fn accept(&self, id: CmIdHandle, param: &ConnParam) -> Result<()>;

    /// Refuses a request or a response, with at most 148 bytes of private data, or 136 for UD.
    fn reject(&self, id: CmIdHandle, private_data: &[u8]) -> Result<()>;

    /// Refuses a request because its ECE options cannot be met.
    fn reject_ece(&self, _id: CmIdHandle, _private_data: &[u8]) -> Result<()> {
        unsupported("reject_ece")
    }

    /// Completes the connection after `CONNECT_RESPONSE`. This side gets no further event for it.
    fn establish(&self, id: CmIdHandle) -> Result<()>;

    /// Completes an accepted connection whose QP raised `COMM_EST` before the peer's RTU came.
    #[doc(alias = "rdma_notify")]
    fn notify_established(&self, id: CmIdHandle) -> Result<()>;

    /// Ends the connection, or answers the peer's ending it.
    fn disconnect(&self, id: CmIdHandle) -> Result<()>;

    /// The attributes that move this id's QP to `state`: INIT, RTR or RTS.
    fn init_qp_attr(&self, id: CmIdHandle, state: QpState) -> Result<QpAttr>;

    /// Joins a multicast group.
    fn join_multicast(&self, id: CmIdHandle, group: IpAddr, mode: JoinMode) -> Result<()>;

    /// Leaves a multicast group.
    fn leave_multicast(&self, id: CmIdHandle, group: IpAddr) -> Result<()>;

    /// Sets the ECE options to send when connecting or accepting.
    fn set_local_ece(&self, _id: CmIdHandle, _ece: Ece) -> Result<()> {
        unsupported("set_local_ece")
    }

    /// The ECE options of the peer's request or response, once its event is taken.
    fn get_remote_ece(&self, _id: CmIdHandle) -> Result<Ece> {
        unsupported("get_remote_ece")
    }
}

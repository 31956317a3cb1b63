//! CM events.

use std::net::IpAddr;

use super::CmId;
use crate::raw::CmEvent;
use crate::{CmEventKind, ConnParam, Error, ErrorKind, Result, UdParam};

/// Something that happened to a [`CmId`]. It needs no acknowledgement.
#[doc(alias = "rdma_cm_event", alias = "rdma_ack_cm_event")]
#[derive(Clone, Debug)]
pub struct Event {
    pub(super) raw: CmEvent,
    pub(super) id: CmId,
    pub(super) listener: Option<CmId>,
}

impl Event {
    /// What happened.
    pub fn kind(&self) -> CmEventKind {
        self.raw.kind
    }

    /// To which id. That of a `CONNECT_REQUEST` is new: keep a clone, or the request is refused.
    pub fn id(&self) -> &CmId {
        &self.id
    }

    /// The listener that a `CONNECT_REQUEST` came to.
    pub fn listener(&self) -> Option<&CmId> {
        self.listener.as_ref()
    }

    /// 0, a negative errno, a reject reason, or the status of a refused UD look-up.
    pub fn status(&self) -> i32 {
        self.raw.status
    }

    /// What the peer offered when it connected or accepted.
    pub fn param(&self) -> &ConnParam {
        &self.raw.param
    }

    /// The peer's private data, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.raw.param.private_data
    }

    /// Where to send, for `ESTABLISHED` on UD and for `MULTICAST_JOIN`.
    pub fn ud(&self) -> Option<UdParam> {
        self.raw.ud
    }

    /// The group, for `MULTICAST_JOIN` and `MULTICAST_ERROR`.
    pub fn group(&self) -> Option<IpAddr> {
        self.raw.group
    }

    /// The failure that it reports, with its cause.
    pub fn error(&self) -> Option<Error> {
        self.raw.error()
    }

    /// The event itself if it is of `kind`; else its [`error`](Self::error), or one that names both.
    pub fn require(self, kind: CmEventKind) -> Result<Self> {
        let unexpected =
            |error_kind| Error::new(error_kind, format!("{} came in place of {kind}", self.kind()));
        match self.kind() {
            actual if actual == kind => Ok(self),
            CmEventKind::DISCONNECTED => Err(unexpected(ErrorKind::Disconnected)),
            _ => Err(self.error().unwrap_or_else(|| unexpected(ErrorKind::Other))),
        }
    }
}

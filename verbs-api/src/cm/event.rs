//! CM events.

use std::net::IpAddr;

use super::CmId;
use crate::raw::CmEvent;
use crate::{CmEventKind, ConnParam, Error, ErrorKind, Result, UdParam};

/// An event on a [`CmId`]. Unlike in librdmacm, it does not have to be acknowledged.
#[doc(alias = "rdma_cm_event", alias = "rdma_ack_cm_event")]
#[derive(Clone, Debug)]
pub struct Event {
    pub(super) raw: CmEvent,
    pub(super) id: CmId,
    pub(super) listener: Option<CmId>,
}

impl Event {
    /// Returns the type of the event.
    pub fn kind(&self) -> CmEventKind {
        self.raw.kind
    }

    /// Returns the id that the event is for.
    ///
    /// A `CONNECT_REQUEST` carries a new id. Keep a clone of it, because the request is rejected
    /// when the id is dropped.
    pub fn id(&self) -> &CmId {
        &self.id
    }

    /// Returns the listening id that received a `CONNECT_REQUEST`.
    pub fn listener(&self) -> Option<&CmId> {
        self.listener.as_ref()
    }

    /// Returns the status: 0, a negative errno, a reject reason, or the status of a refused UD
    /// service lookup.
    pub fn status(&self) -> i32 {
        self.raw.status
    }

    /// Returns the parameters that the peer passed to connect or accept.
    pub fn param(&self) -> &ConnParam {
        &self.raw.param
    }

    /// Returns the peer's private data, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.raw.param.private_data
    }

    /// Returns the destination for datagrams, in `ESTABLISHED` on UD and in `MULTICAST_JOIN`.
    pub fn ud(&self) -> Option<UdParam> {
        self.raw.ud
    }

    /// Returns the multicast group, in `MULTICAST_JOIN` and `MULTICAST_ERROR`.
    pub fn group(&self) -> Option<IpAddr> {
        self.raw.group
    }

    /// Returns the failure that the event reports, with its cause, or `None` if it reports success.
    pub fn error(&self) -> Option<Error> {
        self.raw.error()
    }

    /// Returns the event if it is of type `kind`. Otherwise fails with the event's
    /// [`error`](Self::error), or if it has none, with an error that names both types.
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

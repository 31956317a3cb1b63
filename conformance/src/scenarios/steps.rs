//! Steps that many scenarios take with event-driven ids.

use std::net::SocketAddr;
use std::time::Duration;

use softverbs_api::cm::{CmId, Event};
use softverbs_api::{CmEventKind as Kind, ConnParam, PortSpace, Result};

use super::Side;
use super::traffic::Queues;
use crate::rig::PATIENCE;

pub const RESOLVE: Duration = Duration::from_secs(5);

/// The next event on the channel of `id`, which must be of `kind`. The end of an earlier
/// connection's time-wait may come at any time, and is passed over.
pub fn next(id: &CmId, kind: Kind) -> Result<Event> {
    loop {
        let event = id.channel().wait(PATIENCE)?;
        if event.kind() != Kind::TIMEWAIT_EXIT {
            return event.require(kind);
        }
    }
}

/// As [`next`], for an event that must be about `id` itself.
pub fn expect(id: &CmId, kind: Kind) -> Result<Event> {
    next(id, kind).inspect(|event| assert_eq!(event.id(), id, "the id of {kind}"))
}

/// Asserts that `data` is `text` padded with zeros.
#[track_caller]
pub fn assert_padded(data: &[u8], text: &str) {
    let (front, padding) = data.split_at(text.len().min(data.len()));
    assert!(front == text.as_bytes() && padding.iter().all(|byte| *byte == 0), "{data:?}");
}

impl Side {
    pub(super) fn new_id(&self, port_space: PortSpace) -> Result<CmId> {
        self.host.create_event_channel()?.create_id(port_space)
    }

    /// Listens on a free port, and tells the other half where.
    pub(super) fn listen(&self, port_space: PortSpace) -> Result<CmId> {
        let id = self.new_id(port_space)?;
        id.bind_addr((self.ip, 0))?;
        self.announce(&id).map(|()| id)
    }

    pub(super) fn announce(&self, bound: &CmId) -> Result<()> {
        bound.listen(8)?;
        self.tell(bound.local_addr()?)
    }

    /// A new id with its route resolved to the address that the other half tells.
    pub(super) fn dial(&self, port_space: PortSpace) -> Result<CmId> {
        let id = self.new_id(port_space)?;
        self.resolve(&id, self.hear()?).map(|()| id)
    }

    pub(super) fn resolve(&self, id: &CmId, server: SocketAddr) -> Result<()> {
        id.resolve_addr(Some((self.ip, 0).into()), server, RESOLVE)?;
        expect(id, Kind::ADDR_RESOLVED)?;
        id.resolve_route(RESOLVE)?;
        expect(id, Kind::ROUTE_RESOLVED).map(drop)
    }
}

/// The new id of the listener's next request.
pub fn request(listener: &CmId) -> Result<CmId> {
    let event = next(listener, Kind::CONNECT_REQUEST)?;
    assert_eq!(event.listener(), Some(listener));
    Ok(event.id().clone())
}

/// Gives `id` a QP of its own, and accepts.
pub fn accept(id: &CmId) -> Result<Queues> {
    let queues = Queues::own(id)?;
    id.accept(&ConnParam::new())?;
    expect(id, Kind::ESTABLISHED).map(|_| queues)
}

/// Gives `id` a QP of its own, and connects.
pub fn connect(id: &CmId) -> Result<Queues> {
    let queues = Queues::own(id)?;
    id.connect(&ConnParam::new())?;
    expect(id, Kind::ESTABLISHED).map(|_| queues)
}

impl Side {
    /// Ends a connection once both halves are done with it.
    pub(super) fn hang_up(&self, id: &CmId) -> Result<()> {
        self.meet()?;
        id.disconnect()?;
        expect(id, Kind::DISCONNECTED).map(drop)
    }

    /// Answers the other half's [`hang_up`](Self::hang_up).
    pub(super) fn be_hung_up_on(&self, id: &CmId) -> Result<()> {
        self.meet()?;
        expect(id, Kind::DISCONNECTED)?;
        id.disconnect()
    }
}

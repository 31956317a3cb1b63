//! Steps that many scenarios take with event-driven ids.

use std::net::SocketAddr;
use std::time::Duration;

use softverbs_api::cm::{CmId, Event};
use softverbs_api::{CmEventKind as Kind, ConnParam, PortSpace, Result};

use super::Side;
use super::traffic::Queues;
use crate::rig::WAIT_LIMIT;

pub const RESOLVE: Duration = Duration::from_secs(5);

/// Returns the next event on the channel of `id`, which must be of `kind`. It ignores
/// `TIMEWAIT_EXIT`, which an earlier connection may raise at any time.
pub fn next(id: &CmId, kind: Kind) -> Result<Event> {
    loop {
        let event = id.channel().wait(WAIT_LIMIT)?;
        if event.kind() != Kind::TIMEWAIT_EXIT {
            return event.require(kind);
        }
    }
}

/// Like [`next`], but the event must be about `id` itself.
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

    /// Listens on a free port, and sends the address to the other half.
    pub(super) fn listen(&self, port_space: PortSpace) -> Result<CmId> {
        let id = self.new_id(port_space)?;
        id.bind_addr((self.ip, 0))?;
        self.announce(&id).map(|()| id)
    }

    pub(super) fn announce(&self, bound: &CmId) -> Result<()> {
        bound.listen(8)?;
        self.send_value(bound.local_addr()?)
    }

    /// Creates an id, and resolves its route to the address that the other half sends.
    pub(super) fn resolve_server(&self, port_space: PortSpace) -> Result<CmId> {
        let id = self.new_id(port_space)?;
        self.resolve(&id, self.recv_value()?).map(|()| id)
    }

    pub(super) fn resolve(&self, id: &CmId, server: SocketAddr) -> Result<()> {
        id.resolve_addr(Some((self.ip, 0).into()), server, RESOLVE)?;
        expect(id, Kind::ADDR_RESOLVED)?;
        id.resolve_route(RESOLVE)?;
        expect(id, Kind::ROUTE_RESOLVED).map(drop)
    }
}

/// Waits for the listener's next request, and returns its new id.
pub fn request(listener: &CmId) -> Result<CmId> {
    let event = next(listener, Kind::CONNECT_REQUEST)?;
    assert_eq!(event.listener(), Some(listener));
    Ok(event.id().clone())
}

/// Creates a QP on `id`, and accepts.
pub fn accept(id: &CmId) -> Result<Queues> {
    let queues = Queues::own(id)?;
    id.accept(&ConnParam::new())?;
    expect(id, Kind::ESTABLISHED).map(|_| queues)
}

/// Creates a QP on `id`, and connects.
pub fn connect(id: &CmId) -> Result<Queues> {
    let queues = Queues::own(id)?;
    id.connect(&ConnParam::new())?;
    expect(id, Kind::ESTABLISHED).map(|_| queues)
}

impl Side {
    /// Ends a connection once both halves are done with it.
    pub(super) fn disconnect(&self, id: &CmId) -> Result<()> {
        self.barrier()?;
        id.disconnect()?;
        expect(id, Kind::DISCONNECTED).map(drop)
    }

    /// Waits for the other half's [`disconnect`](Self::disconnect), and answers it.
    pub(super) fn await_disconnect(&self, id: &CmId) -> Result<()> {
        self.barrier()?;
        expect(id, Kind::DISCONNECTED)?;
        id.disconnect()
    }
}

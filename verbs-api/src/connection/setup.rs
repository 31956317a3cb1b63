//! Connection setup, for both the connecting and the accepting side.

use std::net::SocketAddr;

use parking_lot::Mutex;

use super::Connection;
use crate::cm::{CmId, Event, RESOLVE_TIMEOUT};
use crate::host::{AsyncMutex, Mode};
use crate::{CmEventKind, ConnOptions, ConnParam, Error, Host, PortSpace, QpAttr, QpCap, QpInit};
use crate::{ErrorKind, QpState, QpType, RejectReason, Result};

/// The RNR timer code for 0.64 ms. The CM's default would stall a fast sender for 655 ms at a time.
const RNR_TIMER: u8 = 12;

/// The maximum size of the private data in an accept.
const MAX_ACCEPT_DATA: usize = 196;

impl Connection {
    pub(crate) async fn connect(
        host: &Host,
        mode: Mode,
        addr: SocketAddr,
        options: &ConnOptions,
    ) -> Result<Self> {
        Self::handshake(host, mode, addr, options).await.map_err(|error| {
            let why = match error.explanation() {
                why if why.contains(&addr.to_string()) => why.to_owned(),
                why => format!("to {addr}: {why}"),
            };
            error.explained(why).in_verb("connect")
        })
    }

    async fn handshake(
        host: &Host,
        mode: Mode,
        addr: SocketAddr,
        options: &ConnOptions,
    ) -> Result<Self> {
        const AWAITED: &str = "an answer";
        let events = host.create_event_channel()?;
        let deadline = &mut mode.deadline(&**host.provider(), Some(options.timeout));
        let id = events.create_id(PortSpace::Tcp)?;
        id.resolve_addr(None, addr, RESOLVE_TIMEOUT)?;
        events.wait_until(deadline, AWAITED).await?.require(CmEventKind::ADDR_RESOLVED)?;
        id.resolve_route(RESOLVE_TIMEOUT)?;
        events.wait_until(deadline, AWAITED).await?.require(CmEventKind::ROUTE_RESOLVED)?;
        let mut connection = Self::prepare(&id, options)?;
        id.connect(&ConnParam::new().private_data(&options.private_data))?;
        let reply = events.wait_until(deadline, AWAITED).await?;
        connection.private_data = reply.private_data().to_vec();
        reply
            .require(CmEventKind::ESTABLISHED)
            .map_err(|e| append_reject_text(e, &connection.private_data))?;
        connection.shorten_rnr_timer();
        Ok(connection)
    }

    /// Accepts `request`, whose id must have a private channel. Call
    /// [`wait_established`](Self::wait_established) next.
    pub(crate) fn send_accept(request: &Event, options: &ConnOptions) -> Result<Self> {
        let (id, param) = (request.id(), ConnParam::new().private_data(&options.private_data));
        // No event reports that a peer gave up before it was accepted. The calls just fail with
        // `EINVAL`, so that error is attributed to the peer unless it could have a local cause.
        let gone = |error: Error, peer_to_blame: bool| match error.kind() {
            ErrorKind::InvalidInput if peer_to_blame => {
                let why = format!("the peer gave up first ({})", error.explanation());
                Error::new(ErrorKind::Rejected(RejectReason::TIMEOUT), why).in_verb("accept")
            }
            _ => error,
        };
        let mut connection = Self::prepare(id, options)
            .map_err(|error| gone(error, id.init_qp_attr(QpState::Rtr).is_err()))?;
        id.accept(&param)
            .map_err(|error| gone(error, param.private_data.len() <= MAX_ACCEPT_DATA))?;
        connection.private_data = request.private_data().to_vec();
        Ok(connection)
    }

    /// Waits for the peer to confirm the reply of [`send_accept`](Self::send_accept).
    pub(crate) async fn wait_established(&self, mode: Mode) -> Result<()> {
        let deadline = &mut mode.deadline(self.pd.context().provider(), Some(self.timeout));
        let event = self.events.wait_until(deadline, "the peer to confirm").await;
        let event = event.map_err(|error| error.in_verb("accept"))?;
        if event.kind() == CmEventKind::DISCONNECTED {
            // The peer's RTU was lost, and the peer has since disconnected. Its messages can still
            // be received.
            self.on_event(&event);
            return Ok(());
        }
        event.require(CmEventKind::ESTABLISHED).map_err(|error| error.in_verb("accept"))?;
        self.shorten_rnr_timer();
        Ok(())
    }

    /// Creates the QP and posts its receives, because the peer may send as soon as it is connected.
    fn prepare(id: &CmId, options: &ConnOptions) -> Result<Self> {
        let ConnOptions { max_message, depth, timeout, .. } = *options;
        if depth == 0 || max_message < 8 {
            return Err(invalid!("", "depth must be at least 1, and max_message at least 8"));
        }
        let pd = options.pd.clone().map_or_else(|| id.pd(), Ok)?;
        let (sends, receives) = (pd.context().create_cq(1)?, pd.context().create_cq(depth)?);
        let init = QpInit::new(QpType::Rc, &sends, QpCap::new(1, depth)).recv_cq(&receives);
        let qp = id.create_qp(&pd, &init)?;
        let pool = pd.alloc_pool(depth as usize, max_message)?;
        (0..depth).try_for_each(|_| Ok::<_, Error>(qp.post_recv(0, pool.get()?)?))?;
        Ok(Self {
            id: id.clone(),
            events: id.channel(),
            staging: pd.alloc_pool(1, max_message)?,
            qp,
            pd,
            sends,
            receives,
            send_lock: AsyncMutex::default(),
            in_flight: false.into(),
            max_message,
            timeout,
            addrs: (id.local_addr()?, id.peer_addr()?),
            private_data: Vec::new(),
            close_reason: Mutex::default(),
        })
    }

    fn shorten_rnr_timer(&self) {
        // This fails only if the peer has already put the QP into the error state, which the first
        // call on the connection will report.
        let _ = self.qp.modify(&QpAttr::default().min_rnr_timer(RNR_TIMER));
    }
}

/// Appends the private data of a rejection to the error's explanation, if the data is text.
fn append_reject_text(error: Error, private_data: &[u8]) -> Error {
    let text = str::from_utf8(private_data).unwrap_or_default().trim_end_matches('\0');
    if text.is_empty() || text.contains(char::is_control) {
        return error;
    }
    let why = format!("{}, saying {text:?}", error.explanation());
    error.explained(why)
}

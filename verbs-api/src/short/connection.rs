//! A reliable connection with blocking calls.

use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::Mutex;

use super::ConnOptions;
use crate::WcStatus;
use crate::cm::{CmId, Event, EventChannel, RESOLVE_TIMEOUT};
use crate::host::{Deadline, Turnstile};
use crate::{Buf, BufPool, CmEventKind, Completion, ConnParam, Cq, Error, ErrorKind, Host, Pd};
use crate::{PortSpace, Qp, QpAttr, QpCap, QpInit, QpType, RemoteAddr, Result, SendRequest};

/// The RNR timer code for 0.64 ms. The CM's own choice stalls a fast sender for 655 ms at a time.
const RNR_TIMER: u8 = 12;

/// An RC connection with blocking calls, from [`Host::connect`] or a [`Listener`](super::Listener).
///
/// Each message is one plain send, so the peer can be any verbs program. Data is copied through
/// buffers of the connection's own; [`execute`](Self::execute) takes yours. Threads may share it: one
/// can send while another receives.
///
/// Any failure ends the connection, and so does a timeout other than that of a receive. After that
/// the messages that had arrived can still be received, and all else fails with `Disconnected`.
/// Dropping it disconnects.
pub struct Connection {
    id: CmId,
    events: EventChannel,
    qp: Qp,
    pd: Pd,
    sends: Cq,
    receives: Cq,
    /// The one buffer of the send queue, which whoever has the turn may use.
    staging: BufPool,
    turnstile: Turnstile,
    max_message: usize,
    timeout: Duration,
    addrs: (SocketAddr, SocketAddr),
    private_data: Vec<u8>,
    /// Why it has ended.
    ended: Mutex<Option<String>>,
}

impl Host {
    /// Connects to a listener.
    pub fn connect(&self, addr: impl Into<SocketAddr>) -> Result<Connection> {
        self.connect_with(addr, ConnOptions::new())
    }

    /// As [`connect`](Self::connect), with `options`.
    pub fn connect_with(
        &self,
        addr: impl Into<SocketAddr>,
        options: ConnOptions,
    ) -> Result<Connection> {
        let addr = addr.into();
        Connection::connect(self, addr, &options).map_err(|error| {
            let why = format!("to {addr}: {}", error.explanation());
            error.explained(why).in_verb("connect")
        })
    }
}

impl Connection {
    fn connect(host: &Host, addr: SocketAddr, options: &ConnOptions) -> Result<Self> {
        let events = host.create_event_channel()?;
        let mut deadline = Deadline::new(&**host.provider(), Some(options.timeout));
        let mut next = || events.wait_until(&mut deadline, "an answer");
        let id = events.create_id(PortSpace::Tcp)?;
        id.resolve_addr(None, addr, RESOLVE_TIMEOUT)?;
        next()?.require(CmEventKind::ADDR_RESOLVED)?;
        id.resolve_route(RESOLVE_TIMEOUT)?;
        next()?.require(CmEventKind::ROUTE_RESOLVED)?;
        let mut connection = Self::prepare(&id, options)?;
        id.connect(&ConnParam::new().private_data(&options.private_data))?;
        let answer = next()?;
        connection.private_data = answer.private_data().to_vec();
        answer.require(CmEventKind::ESTABLISHED).map_err(|e| quote(e, &connection.private_data))?;
        Ok(connection.started())
    }

    /// `request`'s id has a channel to itself.
    pub(super) fn accept(request: &Event, options: &ConnOptions) -> Result<Self> {
        let mut connection = Self::prepare(request.id(), options)?;
        connection.private_data = request.private_data().to_vec();
        let param = ConnParam::new().private_data(&options.private_data);
        if let Err(error) = connection.id.accept(&param) {
            // A peer that has given up is the likelier cause, and its event says so.
            return Err(connection.events.poll()?.and_then(|it| it.error()).unwrap_or(error));
        }
        let event = connection.events.wait(options.timeout).map_err(|e| e.in_verb("accept"))?;
        if event.kind() == CmEventKind::DISCONNECTED {
            // The peer's RTU was lost, and it has come and gone. What it sent is still here.
            connection.on_event(&event);
            return Ok(connection);
        }
        event.require(CmEventKind::ESTABLISHED).map_err(|error| error.in_verb("accept"))?;
        Ok(connection.started())
    }

    /// Makes the QP and posts its receives, as the peer may send the moment it is connected.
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
            turnstile: Turnstile::default(),
            max_message,
            timeout,
            addrs: (id.local_addr()?, id.peer_addr()?),
            private_data: Vec::new(),
            ended: Mutex::default(),
        })
    }

    fn started(self) -> Self {
        // This fails only if the peer has already broken the QP, which the first call will report.
        let _ = self.qp.modify(&QpAttr::default().min_rnr_timer(RNR_TIMER));
        self
    }

    /// Sends one message, and returns once it is in one of the peer's receive buffers. While all of
    /// those are full it waits.
    pub fn send(&self, message: impl AsRef<[u8]>) -> Result<()> {
        let (message, max) = (message.as_ref(), self.max_message);
        if message.len() > max {
            return Err(invalid!("send", "{} bytes exceed max_message, {max}", message.len()));
        }
        self.staged("send", |mut buf| buf.set(message).map(|()| SendRequest::send(buf)), drop)
    }

    /// Takes the next message, waiting up to `timeout`, or for ever with `None`.
    pub fn recv(&self, timeout: impl Into<Option<Duration>>) -> Result<Vec<u8>> {
        let deadline = Deadline::new(self.pd.context().provider(), timeout.into());
        let buf = self.finish(&self.receives, deadline, "a message").and_then(Completion::into_buf);
        let buf = buf.map_err(|error| error.in_verb("recv"))?;
        let message = buf.to_vec();
        if let Err(refused) = self.qp.post_recv(0, buf) {
            self.end(refused.error().to_string());
        }
        Ok(message)
    }

    /// Writes `data`, of any length, to the peer's memory.
    pub fn write(&self, data: impl AsRef<[u8]>, mut to: RemoteAddr) -> Result<()> {
        for part in data.as_ref().chunks(self.max_message) {
            let request = |mut buf: Buf| buf.set(part).map(|()| SendRequest::write(buf, to));
            self.staged("write", request, drop)?;
            to = to.offset(part.len() as u64);
        }
        Ok(())
    }

    /// Fills `into`, of any length, from the peer's memory.
    pub fn read(&self, into: &mut [u8], mut from: RemoteAddr) -> Result<()> {
        for part in into.chunks_mut(self.max_message) {
            self.fetch("read", part, |buf| SendRequest::read(buf, from))?;
            from = from.offset(part.len() as u64);
        }
        Ok(())
    }

    /// Adds to the peer's aligned `u64`, and gives the value that it had.
    pub fn fetch_add(&self, at: RemoteAddr, add: u64) -> Result<u64> {
        let mut old = [0; 8];
        self.fetch("fetch_add", &mut old, |buf| SendRequest::fetch_add(buf, at, add))?;
        Ok(u64::from_ne_bytes(old))
    }

    /// Replaces the peer's aligned `u64` with `swap` if it equals `compare`, and gives the value that
    /// it had.
    pub fn compare_swap(&self, at: RemoteAddr, compare: u64, swap: u64) -> Result<u64> {
        let mut old = [0; 8];
        let request = |buf| SendRequest::compare_swap(buf, at, compare, swap);
        self.fetch("compare_swap", &mut old, request)?;
        Ok(u64::from_ne_bytes(old))
    }

    /// Posts a request with one buffer from [`pd`](Self::pd), or none, and waits until it succeeds.
    pub fn execute(&self, request: SendRequest<'_>) -> Result<Completion> {
        self.run("post_send", || Ok(request), Ok)
    }

    /// The PD for memory that this connection's requests, or its peer, are to use.
    pub fn pd(&self) -> &Pd {
        &self.pd
    }

    /// The private data that the peer connected or accepted with, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Its own address.
    pub fn local_addr(&self) -> SocketAddr {
        self.addrs.0
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.addrs.1
    }

    /// Ends the connection now, which also wakes the threads that are blocked on it.
    pub fn disconnect(&self) {
        self.end("this side disconnected".into());
    }

    fn fetch(
        &self,
        verb: &'static str,
        into: &mut [u8],
        request: impl FnOnce(Buf) -> SendRequest<'static>,
    ) -> Result<()> {
        let len = into.len();
        let request = |mut buf: Buf| buf.set_len(len).map(|()| request(buf));
        self.staged(verb, request, |buf| into.copy_from_slice(&buf))
    }

    /// Runs a request on the staging buffer, and hands that to `then` before the turn ends.
    fn staged(
        &self,
        verb: &'static str,
        request: impl FnOnce(Buf) -> Result<SendRequest<'static>>,
        then: impl FnOnce(Buf),
    ) -> Result<()> {
        self.run(verb, || request(self.staging.get()?), |done| done.into_buf().map(then))
    }

    fn run<'a, T>(
        &self,
        verb: &'static str,
        request: impl FnOnce() -> Result<SendRequest<'a>>,
        then: impl FnOnce(Completion) -> Result<T>,
    ) -> Result<T> {
        let provider = self.pd.context().provider();
        let mut deadline = Deadline::new(provider, Some(self.timeout));
        let outcome = self.turnstile.enter(provider, &mut deadline).and_then(|_turn| {
            self.alive()?;
            self.qp.post_send(request()?.signaled(true))?;
            // A request that timed out may still take effect, so nothing can follow it.
            let done = self.finish(&self.sends, deadline, "the peer to take a request");
            then(done.inspect_err(|error| self.end(error.to_string()))?)
        });
        outcome.map_err(|error| error.in_verb(verb))
    }

    /// Waits for a success on `cq`, and watches for the connection's end meanwhile.
    fn finish(&self, cq: &Cq, deadline: Deadline<'_>, awaited: &str) -> Result<Completion> {
        let done = cq.wait_until(deadline, Some(self.events.ready()), awaited, |thorough| {
            while thorough && let Some(event) = self.events.poll()? {
                self.on_event(&event);
            }
            // Asked first: once it has ended, all that succeeded is already in the CQ.
            let alive = self.alive();
            cq.poll()?.map_or(alive.map(|()| None), |done| Ok(Some(done)))
        })?;
        let Err(error) = done.result() else { return Ok(done) };
        self.end(error.to_string());
        match error.kind() {
            ErrorKind::Completion(WcStatus::WR_FLUSH_ERR) => self.alive().and(Err(error)),
            _ => Err(error),
        }
    }

    fn on_event(&self, event: &Event) {
        match event.kind() {
            CmEventKind::DISCONNECTED => self.end("the peer disconnected".into()),
            CmEventKind::ESTABLISHED | CmEventKind::ADDR_CHANGE | CmEventKind::TIMEWAIT_EXIT => {}
            kind => self.end(event.error().map_or(kind.to_string(), |error| error.to_string())),
        }
    }

    /// Flushes the QP and tells the peer. The first reason stays.
    fn end(&self, why: String) {
        self.ended.lock().get_or_insert_with(|| {
            // It fails if there is no connection to end, which is as good.
            let _ = self.id.disconnect();
            why
        });
    }

    fn alive(&self) -> Result<()> {
        self.ended.lock().as_ref().map_or(Ok(()), |why| {
            let why = format!("the connection with {} has ended: {why}", self.addrs.1);
            Err(Error::new(ErrorKind::Disconnected, why))
        })
    }
}

/// Adds a refusal's private data to its explanation, if that is text.
fn quote(error: Error, private_data: &[u8]) -> Error {
    let text = str::from_utf8(private_data).unwrap_or_default().trim_end_matches('\0');
    if text.is_empty() || text.contains(char::is_control) {
        return error;
    }
    let why = format!("{}, saying {text:?}", error.explanation());
    error.explained(why)
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (local, peer) = &self.addrs;
        f.debug_struct("Connection").field("local", local).field("peer", peer).finish()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.disconnect();
    }
}

//! Data transfer over a connection, and detection of its end.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Connection;
use crate::WcStatus;
use crate::cm::Event;
use crate::host::{Deadline, Mode};
use crate::{Buf, CmEventKind, Completion, Cq, Error, ErrorKind, RemoteAddr, Result, SendRequest};

impl Connection {
    pub(crate) async fn send_in(&self, mode: Mode, message: &[u8]) -> Result<()> {
        let max = self.max_message;
        if message.len() > max {
            return Err(invalid!("send", "{} bytes exceed max_message, {max}", message.len()));
        }
        let request = |mut buf: Buf| buf.set(message).map(|()| SendRequest::send(buf));
        self.staged(mode, "send", request, drop).await
    }

    pub(crate) async fn recv_in(&self, mode: Mode, timeout: Option<Duration>) -> Result<Vec<u8>> {
        let deadline = mode.deadline(self.pd.context().provider(), timeout);
        let done = self.wait_for_success(&self.receives, deadline, "a message").await;
        let buf = done.and_then(Completion::into_buf).map_err(|error| error.in_verb("recv"))?;
        let message = buf.to_vec();
        if let Err(refused) = self.qp.post_recv(0, buf) {
            self.close(refused.error().to_string());
        }
        Ok(message)
    }

    pub(crate) async fn write_in(&self, mode: Mode, data: &[u8], mut to: RemoteAddr) -> Result<()> {
        for part in data.chunks(self.max_message) {
            let request = |mut buf: Buf| buf.set(part).map(|()| SendRequest::write(buf, to));
            self.staged(mode, "write", request, drop).await?;
            to = to.offset(part.len() as u64);
        }
        Ok(())
    }

    pub(crate) async fn read_in(
        &self,
        mode: Mode,
        into: &mut [u8],
        mut from: RemoteAddr,
    ) -> Result<()> {
        for part in into.chunks_mut(self.max_message) {
            self.fetch(mode, "read", part, |buf| SendRequest::read(buf, from)).await?;
            from = from.offset(part.len() as u64);
        }
        Ok(())
    }

    pub(crate) async fn fetch_add_in(&self, mode: Mode, at: RemoteAddr, add: u64) -> Result<u64> {
        let mut old = [0; 8];
        self.fetch(mode, "fetch_add", &mut old, |buf| SendRequest::fetch_add(buf, at, add)).await?;
        Ok(u64::from_ne_bytes(old))
    }

    pub(crate) async fn compare_swap_in(
        &self,
        mode: Mode,
        at: RemoteAddr,
        compare: u64,
        swap: u64,
    ) -> Result<u64> {
        let mut old = [0; 8];
        let request = |buf| SendRequest::compare_swap(buf, at, compare, swap);
        self.fetch(mode, "compare_swap", &mut old, request).await?;
        Ok(u64::from_ne_bytes(old))
    }

    pub(crate) async fn execute_in(
        &self,
        mode: Mode,
        request: SendRequest<'_>,
    ) -> Result<Completion> {
        self.run(mode, "post_send", || Ok(request), Ok).await
    }

    async fn fetch(
        &self,
        mode: Mode,
        verb: &'static str,
        into: &mut [u8],
        request: impl FnOnce(Buf) -> SendRequest<'static>,
    ) -> Result<()> {
        let len = into.len();
        let request = |mut buf: Buf| buf.set_len(len).map(|()| request(buf));
        self.staged(mode, verb, request, |buf| into.copy_from_slice(&buf)).await
    }

    /// Runs a request on the staging buffer, and passes the buffer to `then` while `send_lock` is
    /// still held.
    async fn staged(
        &self,
        mode: Mode,
        verb: &'static str,
        request: impl FnOnce(Buf) -> Result<SendRequest<'static>>,
        then: impl FnOnce(Buf),
    ) -> Result<()> {
        self.run(mode, verb, || request(self.staging.get()?), |done| done.into_buf().map(then))
            .await
    }

    async fn run<'a, T>(
        &self,
        mode: Mode,
        verb: &'static str,
        request: impl FnOnce() -> Result<SendRequest<'a>>,
        then: impl FnOnce(Completion) -> Result<T>,
    ) -> Result<T> {
        let provider = self.pd.context().provider();
        let mut deadline = mode.deadline(provider, Some(self.timeout));
        let outcome = async {
            let _guard = self.send_lock.lock(provider, &mut deadline).await?;
            if self.in_flight.load(Relaxed) {
                // A cancelled call left this request behind. If it fails, the connection is closed,
                // and `check_open` reports that.
                let _ = self.wait_for_send(deadline).await;
            }
            self.check_open()?;
            self.qp.post_send(request()?.signaled(true))?;
            self.in_flight.store(true, Relaxed);
            then(self.wait_for_send(deadline).await?)
        };
        outcome.await.map_err(|error| error.in_verb(verb))
    }

    /// Waits for the outstanding send work request. The caller must hold `send_lock`.
    async fn wait_for_send(&self, deadline: Deadline<'_>) -> Result<Completion> {
        let done = self.wait_for_success(&self.sends, deadline, "the peer to take a request").await;
        self.in_flight.store(false, Relaxed);
        // A request that timed out may still take effect, so no other request may follow it.
        done.inspect_err(|error| self.close(error.to_string()))
    }

    /// Waits for a successful completion on `cq`. Fails if the connection is closed first.
    async fn wait_for_success(
        &self,
        cq: &Cq,
        deadline: Deadline<'_>,
        awaited: &str,
    ) -> Result<Completion> {
        let done = cq
            .wait_until(deadline, Some(self.events.ready()), awaited, |drain_events| {
                while drain_events && let Some(event) = self.events.poll()? {
                    self.on_event(&event);
                }
                // The state is read before the poll. If the connection was closed by then, every
                // successful completion is already in the CQ.
                let open = self.check_open();
                cq.poll()?.map_or(open.map(|()| None), |done| Ok(Some(done)))
            })
            .await?;
        let Err(error) = done.result() else { return Ok(done) };
        self.close(error.to_string());
        match error.kind() {
            ErrorKind::Completion(WcStatus::WR_FLUSH_ERR) => self.check_open().and(Err(error)),
            _ => Err(error),
        }
    }

    pub(super) fn on_event(&self, event: &Event) {
        match event.kind() {
            CmEventKind::DISCONNECTED => self.close("the peer disconnected".into()),
            CmEventKind::ESTABLISHED | CmEventKind::ADDR_CHANGE | CmEventKind::TIMEWAIT_EXIT => {}
            kind => self.close(event.error().map_or(kind.to_string(), |error| error.to_string())),
        }
    }

    /// Closes the connection, which flushes the QP and tells the peer. Only the first reason is
    /// kept.
    pub(super) fn close(&self, why: String) {
        self.close_reason.lock().get_or_insert_with(|| {
            // This fails only if there is no connection left to close.
            let _ = self.id.disconnect();
            why
        });
    }

    fn check_open(&self) -> Result<()> {
        self.close_reason.lock().as_ref().map_or(Ok(()), |why| {
            let why = format!("the connection with {} has ended: {why}", self.addrs.1);
            Err(Error::new(ErrorKind::Disconnected, why))
        })
    }
}

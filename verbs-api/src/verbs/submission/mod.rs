//! Requests whose completions go to the tasks that submitted them.
//!
//! Each submission has a slot in its send CQ, and its entry in the work queue's table names that
//! slot. Whoever polls the CQ moves the completion into the slot. The submitting tasks never poll.
//! A dispatcher task does, so no task depends on another one's future being polled or dropped.

mod dispatcher;
mod slots;

use std::fmt;
use std::future::poll_fn;
use std::task::{Poll, Waker};

pub(super) use slots::{SlotId, Slots};

use super::post::none_posted;
use super::request::Request;
use super::wr_table::{Entry, WrTable};
use super::{Completion, Cq, PostError, Qp, SendRequest, qp};
use crate::host::Mode;
use crate::memory::Sges;
use crate::{Error, ErrorKind, Result};

/// A request that [`Qp::submit_async`] has posted. Its completion comes from
/// [`wait_async`](Self::wait_async), and never from the CQ.
///
/// The QP owns the request's buffers, so it is safe to drop or forget a submission at any time. If
/// you drop it, the request goes on. Its completion is discarded when it arrives, which returns the
/// buffers to their pool. A submission keeps its QP alive.
///
/// ```
/// # use softverbs_api::*;
/// # async fn demo(qp: &Qp, buf: Buf, to: RemoteAddr) -> Result<Buf> {
/// let mut write = qp.submit_async(SendRequest::write(buf, to)).await?;
/// write.wait_async().await?.into_buf()
/// # }
/// ```
///
/// The buffer cannot be accessed while it is in flight, even if the submission is forgotten:
///
/// ```compile_fail,E0382
/// # use softverbs_api::*;
/// # async fn demo(qp: &Qp, mut buf: Buf, from: RemoteAddr) -> Result<()> {
/// std::mem::forget(qp.submit_async(SendRequest::read(buf, from)).await?);
/// buf[0] = 1;
/// # Ok(()) }
/// ```
///
/// Inline data stays borrowed until it has been posted:
///
/// ```compile_fail,E0506
/// # use softverbs_api::*;
/// # async fn demo(qp: &Qp, mut data: [u8; 8]) -> Result<Submission> {
/// let posting = qp.submit_async(SendRequest::send_inline(&data));
/// data[0] = 1;
/// Ok(posting.await?)
/// # }
/// ```
#[must_use = "the request's completion is discarded unless you wait for it"]
pub struct Submission {
    qp: Qp,
    cq: Cq,
    /// The slot, until the completion has been taken from it.
    slot: Option<SlotId>,
    /// Whether the work queue's table may have an entry that names the slot.
    posted: bool,
}

impl Qp {
    /// Waits for room in the send queue, posts `request`, and returns a handle for awaiting its
    /// completion. The request is always signalled.
    ///
    /// Any number of tasks may submit to a QP, and any number of QPs may share the CQ. Tasks get
    /// room in the order in which they asked. The CQ can still be polled and waited on for all
    /// other completions. If the call is cancelled, the request is dropped and was not posted.
    ///
    /// Do not wait on the CQ's [channel](Cq::channel) or its descriptor while submissions are in
    /// flight, because the task that polls for them consumes the channel's events.
    ///
    /// # Errors
    ///
    /// The error holds the request. Besides the errors of [`post_send`](Self::post_send), the call
    /// fails with `InvalidInput` if the send CQ shares its channel, and with `Exhausted` if the
    /// queue is full of unsignalled requests, since no room would ever come.
    pub async fn submit_async<'a>(
        &self,
        request: SendRequest<'a>,
    ) -> Result<Submission, PostError<SendRequest<'a>>> {
        let mut request = request.signaled(true);
        let submitted = self.submit_when_room(&mut request).await;
        submitted.map_err(|error| PostError::new(none_posted(error.in_verb("post_send")), request))
    }

    async fn submit_when_room(&self, request: &mut SendRequest<'_>) -> Result<Submission> {
        Mode::tokio(self.context().provider()).await?;
        let Some(init) = &self.0.init else {
            return Err(invalid!("post_send", "an XRC receive QP has no send queue"));
        };
        let cq = &init.send_cq;
        cq.0.check_private_channel()?;
        let slot = dispatcher::with_slots(cq, |slots, _| slots.reserve())??;
        let mut submission =
            Submission { qp: self.clone(), cq: cq.clone(), slot: Some(slot), posted: false };
        let mut place = Place { qp: &self.0, ticket: None };
        poll_fn(|task| {
            let mut table = self.0.sends.lock();
            let room = table.room();
            if table.waiters.poll_turn(&mut place.ticket, room, task.waker()) {
                let posted = submission.post(&mut table, request);
                // If the post was refused, its room goes to the next task.
                table.wake_waiters();
                return Poll::Ready(posted);
            }
            if room == 0 && !self.0.will_complete(&table) {
                let why = "the send queue is full and has no signalled request, so no slot will \
                           ever become free";
                return Poll::Ready(Err(Error::new(ErrorKind::Exhausted, why)));
            }
            drop(table);
            // The slot has no completion yet, but it reports a failure of the CQ.
            poll_slot(cq, slot, task.waker()).map_ok(drop)
        })
        .await?;
        Ok(submission)
    }
}

/// A task's place among those that wait for room in a send queue.
struct Place<'a> {
    qp: &'a qp::Inner,
    ticket: Option<u64>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let mut table = self.qp.sends.lock();
            // The next task is woken even if there is no room, in case none will ever come.
            let room = table.room().max(1);
            table.waiters.leave(ticket, room);
        }
    }
}

fn poll_slot(cq: &Cq, slot: SlotId, waker: &Waker) -> Poll<Result<Completion>> {
    dispatcher::with_slots(cq, |slots, runtime| slots.poll(slot, runtime, waker))?
}

impl Submission {
    /// Waits for the request's completion, which reports success or failure and returns the
    /// buffers. If the QP is reset first, the status is `WR_FLUSH_ERR`. Cancelling the call does not
    /// lose the completion.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` if it has already returned the completion. It also fails if the CQ
    /// cannot be polled or has overrun, or with `Exhausted` if more other completions are waiting to
    /// be polled than the CQ holds. The request is still in flight then, and you may wait again.
    pub async fn wait_async(&mut self) -> Result<Completion> {
        Mode::tokio(self.qp.context().provider()).await?;
        let Some(slot) = self.slot else {
            return Err(invalid!("poll_cq", "the submission has already returned its completion"));
        };
        self.cq.0.state.lock().submissions.forget_waiter(slot);
        let completion = poll_fn(|task| poll_slot(&self.cq, slot, task.waker())).await?;
        self.slot = None;
        Ok(completion)
    }

    fn post(&mut self, table: &mut WrTable, request: &mut SendRequest<'_>) -> Result<()> {
        let (context, mut sges) = (self.qp.context(), Sges::new());
        request.append_sges(context, &mut sges)?;
        let wr_id =
            table.insert(|| Entry { submission: self.slot, ..request.take_entry(context) })?;
        // This is set first, because the entry stays in the table if the post panics.
        self.posted = true;
        // SAFETY: the table owns the buffers, the request writes into no frozen one, and inline
        // data is borrowed for the duration of the call.
        let posted =
            unsafe { context.raw().post_send(self.qp.handle(), &[request.to_raw(wr_id, &sges)]) };
        posted.map_err(|bad| {
            *request.buffers_mut() = table.remove_newest(wr_id);
            self.posted = false;
            bad.error
        })
    }
}

impl fmt::Debug for Submission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submission").field("qp_num", &self.qp.qp_num()).finish_non_exhaustive()
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            let unclaimed = self.cq.0.state.lock().submissions.release(slot, self.posted);
            // Its buffers are dropped only now that the CQ is unlocked.
            drop(unclaimed);
        }
    }
}

impl qp::Inner {
    /// Returns whether a request in `sends`, which is the send queue's table, will generate a
    /// completion even if it succeeds.
    pub fn will_complete(&self, sends: &WrTable) -> bool {
        let signal_all = self.init.as_ref().is_some_and(|init| init.signal_all);
        sends.entries().any(|entry| signal_all || entry.signaled)
    }

    /// Completes the submissions among `entries`, which a reset or a destroy has ended, and returns
    /// the other entries.
    pub fn flush_submissions(&self, mut entries: Vec<Entry>) -> Vec<Entry> {
        let Some(init) = &self.init else { return entries };
        for entry in entries.extract_if(.., |entry| entry.submission.is_some()) {
            let Some(slot) = entry.submission else { continue };
            let completion = Completion::ended_by_reset(self.info.qp_num, entry);
            init.send_cq.0.state.lock().submissions.finish(slot, completion);
        }
        entries
    }
}

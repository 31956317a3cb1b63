//! Posting: from requests to the device, and into the ledger.
//!
//! A ledger stays locked from taking a ticket until its request is recorded. That keeps the ledger in
//! the device's order, and holds off a poller that sees the completion first.
//!
//! A post may panic after the device has its requests, as when the emulator calls a `tracing`
//! subscriber that does. So those requests are recorded too, and only then does the panic go on.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::{fmt, slice, thread};

use smallvec::SmallVec;

use super::ledger::{Entry, Held, Ledger};
use super::{Context, Qp, SendRequest};
use crate::memory::{Sges, Use};
use crate::raw::{BadWr, RecvWr, SendWr, Sge};
use crate::{Buffers, Error, Result, Writable};

/// The longest list that is posted without allocating.
const LIST: usize = 64;

/// A refused post, with what was not posted. `?` turns it into an [`Error`].
#[doc(alias = "bad_wr")]
pub struct PostError<T = ()>(Box<(BadWr, T)>);

impl<T> PostError<T> {
    #[cold]
    pub(super) fn new(bad: BadWr, returned: T) -> Self {
        Self(Box::new((bad, returned)))
    }

    /// Why it was refused.
    pub fn error(&self) -> &Error {
        &self.0.0.error
    }

    /// The place in the list of the first request that was not posted.
    pub fn index(&self) -> usize {
        self.0.0.index
    }

    /// Gives back the request or the buffers. A list keeps its own.
    pub fn into_inner(self) -> T {
        self.0.1
    }
}

impl<T> fmt::Display for PostError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.index() == 0 { self.error().fmt(f) } else { self.0.0.fmt(f) }
    }
}

impl<T> fmt::Debug for PostError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<T> std::error::Error for PostError<T> {}

impl<T> From<PostError<T>> for Error {
    fn from(refused: PostError<T>) -> Self {
        refused.0.0.error
    }
}

fn first(error: Error) -> BadWr {
    BadWr { index: 0, error }
}

/// The scatter/gather entries of a list, back to back.
#[derive(Default)]
struct Described {
    sges: Sges,
    ends: SmallVec<[usize; LIST]>,
}

impl Described {
    /// Describes each request. If one fails, none will be posted, so the error names it.
    fn fill<T>(&mut self, list: &[T], each: impl Fn(&T, &mut Sges) -> Result<()>) -> Result<()> {
        for (index, request) in list.iter().enumerate() {
            each(request, &mut self.sges).map_err(|error| {
                let why =
                    format!("none was posted, for in request {index} {}", error.explanation());
                error.explained(why)
            })?;
            self.ends.push(self.sges.len());
        }
        Ok(())
    }

    fn get(&self, index: usize) -> &[Sge] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.sges[start..self.ends[index]]
    }
}

/// The outcome of a post, or its panic.
struct Attempt<T, E>(thread::Result<Result<T, E>>);

impl<T, E> Attempt<T, E> {
    #[inline(always)]
    fn new(post: impl FnOnce() -> Result<T, E>) -> Self {
        Self(catch_unwind(AssertUnwindSafe(post)))
    }

    /// Why it was refused. Unless it was, the device may have all its requests.
    #[inline(always)]
    fn refusal(&self) -> Option<&E> {
        self.0.as_ref().ok()?.as_ref().err()
    }

    /// Call this once what the device may have is in the ledger.
    #[inline(always)]
    fn finish(self) -> Result<T, E> {
        self.0.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl Attempt<(), BadWr> {
    /// How many of `len` requests the device may have.
    fn taken(&self, len: usize) -> usize {
        self.refusal().map_or(len, |bad| bad.index.min(len))
    }

    /// Hands `request` to `record`, or back if it was refused.
    #[inline(always)]
    fn settle<R>(self, request: R, record: impl FnOnce(R)) -> Result<(), PostError<R>> {
        if let Ok(Err(bad)) = self.0 {
            return Err(PostError::new(bad, request));
        }
        record(request);
        self.0.map_or_else(|panic| resume_unwind(panic), |_| Ok(()))
    }
}

impl Ledger {
    /// Records a request with no buffers of ours, if `post` takes it under the ticket it is given.
    pub(super) fn record<T>(
        &self,
        tag: u64,
        held: Held,
        post: impl FnOnce(u64) -> Result<T>,
    ) -> Result<T> {
        let mut book = self.lock();
        book.admit(1)?;
        let attempt = Attempt::new(|| post(book.ticket(0)));
        if attempt.refusal().is_none() {
            book.push(Entry { tag, buffers: Buffers::default(), held });
        }
        attempt.finish()
    }
}

/// A QP's own receive queue, or an SRQ.
pub(super) trait RecvQueue {
    fn parts(&self) -> (&Context, &Ledger);

    /// # Safety
    ///
    /// As for [`Verbs::post_recv`](crate::raw::Verbs::post_recv).
    unsafe fn submit(&self, wrs: &[RecvWr<'_>]) -> Result<(), BadWr>;

    #[inline]
    fn receive(&self, tag: u64, buffers: Buffers) -> Result<(), PostError<Buffers>> {
        let (context, ledger) = self.parts();
        let (lone, mut many) = (buffers.lone_sge(context, Use::Receive), None);
        let described = match &lone {
            Some(sge) => Ok(slice::from_ref(sge)),
            None => {
                let sges = many.insert(Sges::new());
                buffers.describe(context, Use::Receive, sges).map(|()| &sges[..])
            }
        };
        let mut book = ledger.lock();
        let checked = book.admit(1).and(described);
        let attempt = Attempt::new(|| {
            let sges = checked.map_err(first)?;
            // SAFETY: the buffers are unique or shared, and the ledger owns them from here on.
            unsafe { self.submit(&[RecvWr::new(book.ticket(0), sges)]) }
        });
        attempt.settle(buffers, |buffers| book.push(Entry { tag, buffers, held: None }))
    }

    fn receive_list(&self, list: &mut Vec<(u64, Buffers)>) -> Result<(), PostError> {
        let (context, ledger) = self.parts();
        let (mut described, mut book) = (Described::default(), ledger.lock());
        described
            .fill(list, |(_, buffers), sges| buffers.describe(context, Use::Receive, sges))
            .and(book.admit(list.len()))
            .map_err(|error| PostError::new(first(error), ()))?;
        let mut wrs = SmallVec::<[_; LIST]>::new();
        wrs.extend((0..list.len()).map(|at| RecvWr::new(book.ticket(at), described.get(at))));
        // SAFETY: the buffers are unique or shared, and the ledger owns those taken from here on.
        let attempt = Attempt::new(|| unsafe { self.submit(&wrs) });
        for (tag, buffers) in list.drain(..attempt.taken(wrs.len())) {
            book.push(Entry { tag, buffers, held: None });
        }
        attempt.finish().map_err(|bad| PostError::new(bad, ()))
    }

    /// # Safety
    ///
    /// As for [`submit`](Self::submit).
    unsafe fn receive_raw(&self, wr: &RecvWr<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let post = |ticket| Ok(unsafe { self.submit(&[RecvWr::new(ticket, wr.sges)]) }?);
        self.parts().1.record(wr.wr_id, None, post)
    }
}

impl RecvQueue for Qp {
    #[inline]
    fn parts(&self) -> (&Context, &Ledger) {
        (self.context(), &self.0.receives)
    }

    #[inline]
    unsafe fn submit(&self, wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: the caller's promise.
        unsafe { self.context().raw().post_recv(self.handle(), wrs) }
    }
}

impl Qp {
    /// Posts to the send queue. A refusal gives the request back.
    #[doc(alias = "ibv_post_send", alias = "ibv_wr_complete")]
    #[inline]
    pub fn post_send<'a>(
        &self,
        request: SendRequest<'a>,
    ) -> Result<(), PostError<SendRequest<'a>>> {
        let Some(sge) = request.lone_sge(self.context()) else {
            return self.describe_and_send(request);
        };
        self.send_described(request, &[sge])
    }

    #[inline(never)]
    fn describe_and_send<'a>(
        &self,
        request: SendRequest<'a>,
    ) -> Result<(), PostError<SendRequest<'a>>> {
        let mut sges = Sges::new();
        match request.describe(self.context(), &mut sges) {
            Ok(()) => self.send_described(request, &sges),
            Err(error) => Err(PostError::new(first(error), request)),
        }
    }

    #[inline(always)]
    fn send_described<'a>(
        &self,
        request: SendRequest<'a>,
        sges: &[Sge],
    ) -> Result<(), PostError<SendRequest<'a>>> {
        let mut book = self.0.sends.lock();
        let attempt = Attempt::new(|| {
            book.admit(1).map_err(first)?;
            let wr = request.to_raw(book.ticket(0), sges);
            // SAFETY: the ledger owns the buffers from here on, one that the request fills is not
            // frozen, and inline data is borrowed for the call.
            unsafe { self.context().raw().post_send(self.handle(), slice::from_ref(&wr)) }
        });
        attempt.settle(request, |request| book.push(request.into_entry()))
    }

    /// Posts several requests with one doorbell, and takes them out of `list`. After a refusal the
    /// list holds those that were not posted.
    pub fn post_send_list(&self, list: &mut Vec<SendRequest<'_>>) -> Result<(), PostError> {
        let (mut described, mut book) = (Described::default(), self.0.sends.lock());
        described
            .fill(list, |request, sges| request.describe(self.context(), sges))
            .and(book.admit(list.len()))
            .map_err(|error| PostError::new(first(error), ()))?;
        let mut wrs = SmallVec::<[_; LIST]>::new();
        let numbered = list.iter().enumerate();
        wrs.extend(numbered.map(|(at, it)| it.to_raw(book.ticket(at), described.get(at))));
        // SAFETY: as in `post_send`, for each request that is taken.
        let attempt =
            Attempt::new(|| unsafe { self.context().raw().post_send(self.handle(), &wrs) });
        list.drain(..attempt.taken(wrs.len())).for_each(|it| book.push(it.into_entry()));
        attempt.finish().map_err(|bad| PostError::new(bad, ()))
    }

    /// Posts a receive, whose completion will carry `tag`. A [`Buf`](crate::Buf) offers its whole
    /// capacity; an array or `Vec` of buffers scatters. A refusal gives them back.
    #[doc(alias = "ibv_post_recv")]
    #[inline]
    pub fn post_recv(&self, tag: u64, into: impl Writable) -> Result<(), PostError<Buffers>> {
        self.receive(tag, into.into())
    }

    /// Posts several receives, each a tag and its buffers, and takes them out of `list`. After a
    /// refusal the list holds those that were not posted.
    pub fn post_recv_list(&self, list: &mut Vec<(u64, Buffers)>) -> Result<(), PostError> {
        self.receive_list(list)
    }

    /// Posts a request that names memory by address and key. Its `wr_id` becomes the tag.
    ///
    /// # Safety
    ///
    /// As for [`Verbs::post_send`](crate::raw::Verbs::post_send).
    pub unsafe fn post_send_raw(&self, wr: &SendWr<'_>) -> Result<()> {
        let verbs = self.context().raw();
        // SAFETY: the caller's promise.
        let post =
            |wr_id| Ok(unsafe { verbs.post_send(self.handle(), &[SendWr { wr_id, ..*wr }]) }?);
        self.0.sends.record(wr.wr_id, None, post)
    }

    /// Posts a receive that names memory by address and key. Its `wr_id` becomes the tag.
    ///
    /// # Safety
    ///
    /// As for [`Verbs::post_recv`](crate::raw::Verbs::post_recv).
    pub unsafe fn post_recv_raw(&self, wr: &RecvWr<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.receive_raw(wr) }
    }
}

//! Posting: from requests to the device, and into the ledger.
//!
//! A request enters the ledger before the device sees it, and is withdrawn if that refuses it. So a
//! post that panics, as when the emulator calls a `tracing` subscriber that does, frees nothing that
//! the device may have. The ledger stays locked meanwhile, which keeps it in the device's order.
//!
//! The usual request, with one buffer, is posted by code that is inlined into the caller. Any other
//! goes the way of a list.

use std::fmt;
use std::mem::{self, ManuallyDrop};

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::book::{Book, Entry, Held};
use super::ledger::Ledger;
use super::request::Request;
use super::{Context, Qp, SendRequest};
use crate::memory::{Sges, Use, aside};
use crate::raw::{BadWr, RecvWr, SendWr, Sge};
use crate::{Buffers, Error, Result, Writable};

/// The length up to which a list is posted without allocating.
const LIST: usize = 64;

/// The error of a failed post. It holds whatever was not posted, so that the caller can reuse it.
/// The `?` operator converts it to an [`Error`].
#[doc(alias = "bad_wr")]
pub struct PostError<T = ()>(Box<(BadWr, T)>);

impl<T> PostError<T> {
    #[cold]
    pub(super) fn new(bad: BadWr, returned: T) -> Self {
        Self(Box::new((bad, returned)))
    }

    /// Returns the reason why the post failed.
    pub fn error(&self) -> &Error {
        &self.0.0.error
    }

    /// Returns the index in the list of the first request that was not posted.
    pub fn index(&self) -> usize {
        self.0.0.index
    }

    /// Returns the request or buffers that were not posted. After a list post this is `()`, because
    /// those requests stay in the list.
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

/// What the device needs to know of a list besides the requests.
#[derive(Default)]
struct Described {
    /// The scatter/gather entries, back to back.
    sges: Sges,
    /// Each request's ticket, and where its entries end.
    requests: SmallVec<[(u64, usize); LIST]>,
}

impl Described {
    fn iter(&self) -> impl Iterator<Item = (u64, &[Sge])> {
        let mut start = 0;
        let with_entries =
            move |&(ticket, end)| (ticket, &self.sges[mem::replace(&mut start, end)..end]);
        self.requests.iter().map(with_entries)
    }
}

impl Ledger {
    /// Posts a request with one buffer, if `post` takes it under the ticket it is given. If not,
    /// `rebuild` makes what the caller gets back.
    #[inline(always)]
    fn post_one<R>(
        &self,
        entry: Entry,
        post: impl FnOnce(u64) -> Result<(), BadWr>,
        rebuild: impl FnOnce(Buffers) -> R,
    ) -> Result<(), PostError<R>> {
        let (mut entry, mut book) = (ManuallyDrop::new(entry), self.lock());
        // SAFETY: it is taken once: by `enter` if that succeeds, and else below.
        let mut take = || unsafe { ManuallyDrop::take(&mut entry) };
        let (bad, buffers) = match book.enter(&mut take) {
            Ok(ticket) => match post(ticket) {
                Ok(()) => return Ok(()),
                Err(bad) => (bad, book.withdraw(ticket)),
            },
            Err(error) => (first(error), take().buffers),
        };
        Err(refuse(book, bad, rebuild(buffers)))
    }

    /// Records a request with no buffers of ours, if `post` takes it under the ticket it is given.
    pub(super) fn record<T>(
        &self,
        tag: u64,
        held: Held,
        post: impl FnOnce(u64) -> Result<T>,
    ) -> Result<T> {
        let mut book = self.lock();
        let ticket = book.enter(|| Entry { tag, buffers: Buffers::default(), held })?;
        post(ticket).inspect_err(|_| drop(book.withdraw(ticket)))
    }

    /// Posts `list` through `post`. The requests that are posted lose their buffers to the ledger.
    fn post_all<R: Request>(
        &self,
        context: &Context,
        list: &mut [R],
        post: impl FnOnce(&[R], &Described) -> Result<(), BadWr>,
    ) -> Result<(), BadWr> {
        let (mut described, mut book) = (Described::default(), self.lock());
        let several = list.len() > 1;
        let entered = list.iter_mut().enumerate().try_for_each(|(index, request)| {
            let checked = request.describe(context, &mut described.sges);
            let ticket = checked.and_then(|()| book.enter(|| request.take_entry(context)));
            let ticket =
                ticket.map_err(|error| if several { blame(index, error) } else { error })?;
            described.requests.push((ticket, described.sges.len()));
            Ok(())
        });
        entered.map_err(first).and_then(|()| post(list, &described)).inspect_err(|bad| {
            for (request, (ticket, _)) in
                list.iter_mut().zip(&described.requests).skip(bad.index).rev()
            {
                *request.buffers_mut() = book.withdraw(*ticket);
            }
        })
    }
}

/// Takes the lock too, so that a post that succeeds shares no code with one that fails.
#[cold]
#[inline(never)]
fn refuse<R>(_book: MutexGuard<'_, Book>, bad: BadWr, returned: R) -> PostError<R> {
    PostError::new(bad, returned)
}

/// Rewords the error of the request at `index`, which prevented the whole list from being posted.
#[cold]
fn blame(index: usize, error: Error) -> Error {
    let why = format!("none was posted, for in request {index} {}", error.explanation());
    error.explained(why)
}

/// Posts `list` through `post`, and leaves only the unposted requests in it. If `post` panics, the
/// list is left empty.
fn drain_posted<R>(
    list: &mut Vec<R>,
    post: impl FnOnce(&mut [R]) -> Result<(), BadWr>,
) -> Result<(), PostError> {
    let mut requests = mem::take(list);
    let result = post(&mut requests);
    match &result {
        Ok(()) => requests.clear(),
        Err(bad) => drop(requests.drain(..bad.index.min(requests.len()))),
    }
    *list = requests;
    result.map_err(|bad| PostError::new(bad, ()))
}

/// The posting code that a QP's receive queue and an SRQ share.
pub(super) trait RecvQueue {
    fn parts(&self) -> (&Context, &Ledger);

    /// # Safety
    ///
    /// The requirements of [`Verbs::post_recv`](crate::raw::Verbs::post_recv) apply.
    unsafe fn submit(&self, wrs: &[RecvWr<'_>]) -> Result<(), BadWr>;

    #[inline(always)]
    fn receive(&self, tag: u64, buffers: Buffers) -> Result<(), PostError<Buffers>> {
        let (context, ledger) = self.parts();
        let Some(sge) = buffers.lone_sge(context, Use::Receive) else {
            return self.receive_as_list((tag, aside(buffers)));
        };
        // SAFETY: the buffer is unique or shared, and the ledger owns it.
        let post = |ticket| unsafe { self.submit(&[RecvWr::new(ticket, &[sge])]) };
        ledger.post_one(Entry { tag, buffers, held: None }, post, |buffers| buffers)
    }

    #[inline(never)]
    fn receive_as_list(&self, mut request: (u64, Buffers)) -> Result<(), PostError<Buffers>> {
        let posted = self.receive_all(std::slice::from_mut(&mut request));
        posted.map_err(|bad| PostError::new(bad, request.1))
    }

    fn receive_list(&self, list: &mut Vec<(u64, Buffers)>) -> Result<(), PostError> {
        drain_posted(list, |list| self.receive_all(list))
    }

    fn receive_all(&self, list: &mut [(u64, Buffers)]) -> Result<(), BadWr> {
        let (context, ledger) = self.parts();
        ledger.post_all(context, list, |_, described| {
            let mut wrs = SmallVec::<[_; LIST]>::new();
            wrs.extend(described.iter().map(|(ticket, sges)| RecvWr::new(ticket, sges)));
            // SAFETY: the buffers are unique or shared, and the ledger owns them.
            unsafe { self.submit(&wrs) }
        })
    }

    /// # Safety
    ///
    /// The requirements of [`submit`](Self::submit) apply.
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
    /// Posts a request to the send queue. If the post fails, the error holds the request.
    #[doc(alias = "ibv_post_send", alias = "ibv_wr_complete")]
    #[inline(always)]
    pub fn post_send<'a>(
        &self,
        request: SendRequest<'a>,
    ) -> Result<(), PostError<SendRequest<'a>>> {
        let Some(sge) = request.lone_sge(self.context()) else {
            return self.send_as_list(aside(request));
        };
        let SendRequest { work, buffers, ah } = request;
        mem::forget(ah); // There is none.
        let sges = [sge];
        // SAFETY: the ledger owns the buffer, one that the request fills is not frozen, and inline
        // data is borrowed for the call.
        let post = |ticket| unsafe {
            self.context().raw().post_send(self.handle(), &[work.to_raw(ticket, &sges)])
        };
        let rebuild = |buffers| SendRequest { work, buffers, ah: None };
        self.0.sends.post_one(work.entry(buffers), post, rebuild)
    }

    #[inline(never)]
    fn send_as_list<'a>(
        &self,
        mut request: SendRequest<'a>,
    ) -> Result<(), PostError<SendRequest<'a>>> {
        let posted = self.send_all(std::slice::from_mut(&mut request));
        posted.map_err(|bad| PostError::new(bad, request))
    }

    /// Posts several requests to the send queue with one doorbell, and removes them from `list`. If
    /// the post fails, `list` keeps the requests that were not posted.
    pub fn post_send_list(&self, list: &mut Vec<SendRequest<'_>>) -> Result<(), PostError> {
        drain_posted(list, |list| self.send_all(list))
    }

    fn send_all(&self, list: &mut [SendRequest<'_>]) -> Result<(), BadWr> {
        self.0.sends.post_all(self.context(), list, |list, described| {
            let (mut wrs, pairs) =
                (SmallVec::<[_; LIST]>::new(), list.iter().zip(described.iter()));
            wrs.extend(pairs.map(|(request, (ticket, sges))| request.work.to_raw(ticket, sges)));
            // SAFETY: the ledger owns the buffers, one that a request fills is not frozen, and
            // inline data is borrowed for the call.
            unsafe { self.context().raw().post_send(self.handle(), &wrs) }
        })
    }

    /// Posts a receive whose completion will carry `tag`. If the post fails, the error holds the
    /// buffers.
    ///
    /// The receive can fill the whole capacity of a [`Buf`](crate::Buf), regardless of its length.
    /// Pass an array or `Vec` of buffers to scatter the message over them.
    #[doc(alias = "ibv_post_recv")]
    #[inline(always)]
    pub fn post_recv(&self, tag: u64, into: impl Writable) -> Result<(), PostError<Buffers>> {
        self.receive(tag, into.into())
    }

    /// Posts several receives, and removes them from `list`. Each item is a tag and its buffers. If
    /// the post fails, `list` keeps the receives that were not posted.
    pub fn post_recv_list(&self, list: &mut Vec<(u64, Buffers)>) -> Result<(), PostError> {
        self.receive_list(list)
    }

    /// Posts a send work request that names memory by address and key, such as a
    /// [`ForeignRegion`](crate::ForeignRegion). Its `wr_id` becomes the tag of the completion.
    ///
    /// # Safety
    ///
    /// The requirements of [`Verbs::post_send`](crate::raw::Verbs::post_send) apply.
    pub unsafe fn post_send_raw(&self, wr: &SendWr<'_>) -> Result<()> {
        let verbs = self.context().raw();
        // SAFETY: the caller's promise.
        let post =
            |wr_id| Ok(unsafe { verbs.post_send(self.handle(), &[SendWr { wr_id, ..*wr }]) }?);
        self.0.sends.record(wr.wr_id, None, post)
    }

    /// Posts a receive that names memory by address and key. Its `wr_id` becomes the tag of the
    /// completion.
    ///
    /// # Safety
    ///
    /// The requirements of [`Verbs::post_recv`](crate::raw::Verbs::post_recv) apply.
    pub unsafe fn post_recv_raw(&self, wr: &RecvWr<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.receive_raw(wr) }
    }
}

//! Posting of work requests.
//!
//! A request is inserted into its queue's [`SharedWrTable`] before the device sees it, and is
//! removed again if the device refuses it. So if the post panics, for example in a `tracing`
//! subscriber that the emulator calls, no buffer that the device may be using is freed. The table
//! stays locked during the post, which keeps its entries in the same order as the device's queue.

use std::sync::Arc;
use std::{fmt, mem};

use smallvec::SmallVec;

use super::request::Request;
use super::shared_wr_table::SharedWrTable;
use super::wr_table::{Entry, KeepAlive};
use super::{Context, Qp, SendRequest};
use crate::memory::Sges;
use crate::raw::{BadWr, RecvWr, Sge};
use crate::{Buffers, Error, Result, Writable};

/// The length up to which a list is posted without allocating.
pub(super) const LIST: usize = 64;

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

pub(super) fn none_posted(error: Error) -> BadWr {
    BadWr { index: 0, error }
}

/// The `wr_id`s and scatter/gather entries of a list of requests.
struct PreparedList {
    /// The scatter/gather entries of all the requests, one after another.
    sges: Sges,
    /// Each request's `wr_id`, and the index in `sges` at which its entries end.
    requests: SmallVec<[(u64, usize); LIST]>,
}

impl PreparedList {
    fn iter(&self) -> impl Iterator<Item = (u64, &[Sge])> {
        let mut start = 0;
        let with_entries =
            move |&(wr_id, end)| (wr_id, &self.sges[mem::replace(&mut start, end)..end]);
        self.requests.iter().map(with_entries)
    }
}

impl SharedWrTable {
    /// Posts one request through `post`, and moves its buffers into the table if that succeeds.
    ///
    /// [`post_all`](Self::post_all) could do the same, but would make a small message on the
    /// in-process links over 10% slower.
    #[inline]
    fn post_one<R: Request>(
        &self,
        context: &Context,
        request: &mut R,
        post: impl FnOnce(&R, u64, &[Sge]) -> Result<(), BadWr>,
    ) -> Result<(), BadWr> {
        let mut sges = Sges::new();
        request.append_sges(context, &mut sges).map_err(none_posted)?;
        let mut table = self.lock();
        let wr_id = table.insert(|| request.take_entry(context)).map_err(none_posted)?;
        post(request, wr_id, &sges)
            .inspect_err(|_| *request.buffers_mut() = table.remove_newest(wr_id))
    }

    /// Records a request that owns no buffers, and calls `post` with its `wr_id`. The entry is
    /// removed again if `post` fails.
    pub(super) fn record<T>(
        &self,
        tag: u64,
        keep_alive: Option<Arc<dyn KeepAlive>>,
        post: impl FnOnce(u64) -> Result<T>,
    ) -> Result<T> {
        let mut table = self.lock();
        let wr_id = table.insert(|| Entry { keep_alive, ..Entry::new(tag, Buffers::default()) })?;
        post(wr_id).inspect_err(|_| drop(table.remove_newest(wr_id)))
    }

    /// Posts `list` through `post`. The buffers of the requests that are posted move into the
    /// table.
    fn post_all<R: Request>(
        &self,
        context: &Context,
        list: &mut [R],
        post: impl FnOnce(&[R], &PreparedList) -> Result<(), BadWr>,
    ) -> Result<(), BadWr> {
        let mut table = self.lock();
        let mut prepared = PreparedList { sges: Sges::new(), requests: SmallVec::new() };
        let several = list.len() > 1;
        let inserted = list.iter_mut().enumerate().try_for_each(|(index, request)| {
            let checked = request.append_sges(context, &mut prepared.sges);
            let wr_id = checked.and_then(|()| table.insert(|| request.take_entry(context)));
            let wr_id =
                wr_id.map_err(|error| if several { name_request(index, error) } else { error })?;
            prepared.requests.push((wr_id, prepared.sges.len()));
            Ok(())
        });
        inserted.map_err(none_posted).and_then(|()| post(list, &prepared)).inspect_err(|bad| {
            for (request, (wr_id, _)) in
                list.iter_mut().zip(&prepared.requests).skip(bad.index).rev()
            {
                *request.buffers_mut() = table.remove_newest(*wr_id);
            }
        })
    }
}

/// Rewords the error of the request at `index`, which prevented the whole list from being posted.
#[cold]
fn name_request(index: usize, error: Error) -> Error {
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
    fn parts(&self) -> (&Context, &SharedWrTable);

    /// # Safety
    ///
    /// The requirements of [`Verbs::post_recv`](crate::raw::Verbs::post_recv) apply.
    unsafe fn submit(&self, wrs: &[RecvWr<'_>]) -> Result<(), BadWr>;

    #[inline]
    fn receive(&self, tag: u64, buffers: Buffers) -> Result<(), PostError<Buffers>> {
        let mut request = (tag, buffers);
        let (context, table) = self.parts();
        let posted = table.post_one(context, &mut request, |_, wr_id, sges| {
            // SAFETY: the table owns the buffers, and each is either a `Buf` or a `SharedRegion`.
            unsafe { self.submit(&[RecvWr::new(wr_id, sges)]) }
        });
        posted.map_err(|bad| PostError::new(bad, request.1))
    }

    fn receive_list(&self, list: &mut Vec<(u64, Buffers)>) -> Result<(), PostError> {
        drain_posted(list, |list| self.receive_all(list))
    }

    fn receive_all(&self, list: &mut [(u64, Buffers)]) -> Result<(), BadWr> {
        let (context, table) = self.parts();
        table.post_all(context, list, |_, prepared| {
            let mut wrs = SmallVec::<[_; LIST]>::new();
            wrs.extend(prepared.iter().map(|(wr_id, sges)| RecvWr::new(wr_id, sges)));
            // SAFETY: the table owns the buffers, and each is either a `Buf` or a `SharedRegion`.
            unsafe { self.submit(&wrs) }
        })
    }
}

impl RecvQueue for Qp {
    #[inline]
    fn parts(&self) -> (&Context, &SharedWrTable) {
        (self.context(), &self.0.receives)
    }

    #[inline]
    unsafe fn submit(&self, wrs: &[RecvWr<'_>]) -> Result<(), BadWr> {
        // SAFETY: the caller upholds the contract of the raw post.
        unsafe { self.context().raw().post_recv(self.handle(), wrs) }
    }
}

impl Qp {
    /// Posts a request to the send queue. If the post fails, the error holds the request.
    #[doc(alias = "ibv_post_send", alias = "ibv_wr_complete")]
    #[inline]
    pub fn post_send<'a>(
        &self,
        mut request: SendRequest<'a>,
    ) -> Result<(), PostError<SendRequest<'a>>> {
        let context = self.context();
        let posted = self.0.sends.post_one(context, &mut request, |request, wr_id, sges| {
            // SAFETY: the table owns the buffers, the request writes into no frozen one, and inline
            // data is borrowed for the duration of the call.
            unsafe { context.raw().post_send(self.handle(), &[request.to_raw(wr_id, sges)]) }
        });
        posted.map_err(|bad| PostError::new(bad, request))
    }

    /// Posts several requests to the send queue with one doorbell, and removes them from `list`. If
    /// the post fails, `list` keeps the requests that were not posted.
    pub fn post_send_list(&self, list: &mut Vec<SendRequest<'_>>) -> Result<(), PostError> {
        drain_posted(list, |list| self.send_all(list))
    }

    fn send_all(&self, list: &mut [SendRequest<'_>]) -> Result<(), BadWr> {
        self.0.sends.post_all(self.context(), list, |list, prepared| {
            let mut wrs = SmallVec::<[_; LIST]>::new();
            let pairs = list.iter().zip(prepared.iter());
            wrs.extend(pairs.map(|(request, (wr_id, sges))| request.to_raw(wr_id, sges)));
            // SAFETY: the table owns the buffers, no request writes into a frozen one, and inline
            // data is borrowed for the duration of the call.
            unsafe { self.context().raw().post_send(self.handle(), &wrs) }
        })
    }

    /// Posts a receive whose completion will carry `tag`. If the post fails, the error holds the
    /// buffers.
    ///
    /// The receive can fill the whole capacity of a [`Buf`](crate::Buf), regardless of its length.
    /// Pass an array or `Vec` of buffers to scatter the message over them.
    #[doc(alias = "ibv_post_recv")]
    #[inline]
    pub fn post_recv(&self, tag: u64, into: impl Writable) -> Result<(), PostError<Buffers>> {
        self.receive(tag, into.into())
    }

    /// Posts several receives, and removes them from `list`. Each item is a tag and its buffers. If
    /// the post fails, `list` keeps the receives that were not posted.
    pub fn post_recv_list(&self, list: &mut Vec<(u64, Buffers)>) -> Result<(), PostError> {
        self.receive_list(list)
    }
}

//! Posting of work requests that name memory by address and key.

use smallvec::SmallVec;

use super::post::{LIST, RecvQueue, none_posted};
use super::shared_wr_table::SharedWrTable;
use super::wr_table::Entry;
use super::{PostError, Qp, Srq};
use crate::raw::{BadWr, RecvWr, SendWr};
use crate::{Buffers, Result, SendFlags};

/// A raw work request, whose `wr_id` is the user's tag until it is posted.
trait RawRequest: Copy {
    fn wr_id(&mut self) -> &mut u64;
    fn is_signaled(&self) -> bool;
}

impl RawRequest for SendWr<'_> {
    fn wr_id(&mut self) -> &mut u64 {
        &mut self.wr_id
    }

    fn is_signaled(&self) -> bool {
        self.flags.contains(SendFlags::SIGNALED)
    }
}

impl RawRequest for RecvWr<'_> {
    fn wr_id(&mut self) -> &mut u64 {
        &mut self.wr_id
    }

    fn is_signaled(&self) -> bool {
        true
    }
}

impl SharedWrTable {
    /// Records `wrs`, and calls `post` with copies that have the table's `wr_id`s. The entries of
    /// the requests that are not posted are removed again.
    fn post_raw<R: RawRequest>(
        &self,
        wrs: &[R],
        post: impl FnOnce(&[R]) -> Result<(), BadWr>,
    ) -> Result<(), PostError> {
        let (mut table, mut list) = (self.lock(), SmallVec::<[R; LIST]>::new());
        let inserted = wrs.iter().copied().try_for_each(|mut wr| {
            let (tag, signaled) = (*wr.wr_id(), wr.is_signaled());
            *wr.wr_id() =
                table.insert(|| Entry { signaled, ..Entry::new(tag, Buffers::default()) })?;
            list.push(wr);
            Ok(())
        });
        inserted.map_err(none_posted).and_then(|()| post(&list)).map_err(|bad| {
            for wr in list.iter_mut().skip(bad.index).rev() {
                table.remove_newest(*wr.wr_id());
            }
            PostError::new(bad, ())
        })
    }
}

impl Qp {
    /// Posts a send work request that names memory by address and key, such as a
    /// [`ForeignRegion`](crate::ForeignRegion). Its `wr_id` becomes the tag of the completion.
    ///
    /// # Safety
    ///
    /// The requirements of [`Verbs::post_send`](crate::raw::Verbs::post_send) apply.
    pub unsafe fn post_send_raw(&self, wr: &SendWr<'_>) -> Result<()> {
        // SAFETY: the caller upholds the contract of the raw post.
        Ok(unsafe { self.post_send_raw_list(&[*wr]) }?)
    }

    /// Posts several requests like [`post_send_raw`](Self::post_send_raw), with one doorbell. If the
    /// post fails, the error has the index of the first request that was not posted.
    ///
    /// # Safety
    ///
    /// The requirements of [`Verbs::post_send`](crate::raw::Verbs::post_send) apply.
    pub unsafe fn post_send_raw_list(&self, wrs: &[SendWr<'_>]) -> Result<(), PostError> {
        let verbs = self.context().raw();
        // SAFETY: the caller upholds the contract of the raw post.
        self.0.sends.post_raw(wrs, |wrs| unsafe { verbs.post_send(self.handle(), wrs) })
    }

    /// Posts a receive that names memory by address and key. Its `wr_id` becomes the tag of the
    /// completion.
    ///
    /// # Safety
    ///
    /// The requirements of [`Verbs::post_recv`](crate::raw::Verbs::post_recv) apply.
    pub unsafe fn post_recv_raw(&self, wr: &RecvWr<'_>) -> Result<()> {
        // SAFETY: the caller upholds the contract of the raw post.
        Ok(unsafe { self.post_recv_raw_list(&[*wr]) }?)
    }

    /// Posts several receives like [`post_recv_raw`](Self::post_recv_raw). If the post fails, the
    /// error has the index of the first receive that was not posted.
    ///
    /// # Safety
    ///
    /// The requirements of [`Verbs::post_recv`](crate::raw::Verbs::post_recv) apply.
    pub unsafe fn post_recv_raw_list(&self, wrs: &[RecvWr<'_>]) -> Result<(), PostError> {
        // SAFETY: the caller upholds the contract of the raw post.
        self.parts().1.post_raw(wrs, |wrs| unsafe { self.submit(wrs) })
    }
}

impl Srq {
    /// Posts a receive that names memory by address and key, in the same way as
    /// [`Qp::post_recv_raw`].
    ///
    /// # Safety
    ///
    /// The requirements of [`Verbs::post_recv`](crate::raw::Verbs::post_recv) apply.
    pub unsafe fn post_recv_raw(&self, wr: &RecvWr<'_>) -> Result<()> {
        // SAFETY: the caller upholds the contract of the raw post.
        Ok(unsafe { self.post_recv_raw_list(&[*wr]) }?)
    }

    /// Posts several such receives, in the same way as [`Qp::post_recv_raw_list`].
    ///
    /// # Safety
    ///
    /// The requirements of [`Verbs::post_recv`](crate::raw::Verbs::post_recv) apply.
    pub unsafe fn post_recv_raw_list(&self, wrs: &[RecvWr<'_>]) -> Result<(), PostError> {
        // SAFETY: the caller upholds the contract of the raw post.
        self.parts().1.post_raw(wrs, |wrs| unsafe { self.submit(wrs) })
    }
}

//! Posting lists of work requests.

use std::ffi::c_int;

use smallvec::SmallVec;
use softverbs_abi::c::*;
use softverbs_abi::convert::{Handles, recv_wr_from_c, send_wr_from_c};
use softverbs_api::Result;
use softverbs_api::raw::*;

use super::ah::Ah;
use super::mr::Mr;
use super::mw::Mw;
use super::qp::Qp;
use super::rss::Wq;
use super::srq::Srq;
use crate::boundary::or_errno;
use crate::object::{Out, Ptr};

/// A list goes down in pieces of this length, so that none allocates and a cycle fills the queue.
pub const PIECE: usize = 64;

/// Finds the handles in this library's objects.
pub struct Objects;

impl Handles for Objects {
    unsafe fn ah(&self, ah: *mut ibv_ah) -> AhHandle {
        // SAFETY: the caller's promise.
        unsafe { **ah.cast::<Ah>() }
    }

    unsafe fn mw(&self, mw: *mut ibv_mw) -> MwHandle {
        // SAFETY: the caller's promise.
        unsafe { **mw.cast::<Mw>() }
    }

    unsafe fn mr(&self, mr: *mut ibv_mr) -> MrHandle {
        // SAFETY: the caller's promise.
        unsafe { **mr.cast::<Mr>() }
    }
}

/// Posts the list at `head`, `piece` requests at a time, and leaves `head` at the first that was
/// not posted.
#[inline]
fn post_list<'a, C, W>(
    head: &mut Option<&'a C>,
    piece: usize,
    next: impl Fn(&'a C) -> Option<&'a C>,
    convert: impl Fn(&'a C) -> Result<W>,
    post: impl Fn(&[W]) -> Result<(), BadWr>,
) -> Result<()> {
    while head.is_some() {
        let (mut wrs, mut rest, mut outcome) = (SmallVec::<[W; PIECE]>::new(), *head, Ok(()));
        while let Some(c) = rest.filter(|_| wrs.len() < piece && outcome.is_ok()) {
            outcome = convert(c).map(|wr| {
                wrs.push(wr);
                rest = next(c);
            });
        }
        if let Err(BadWr { index, error }) = if wrs.is_empty() { Ok(()) } else { post(&wrs) } {
            *head = std::iter::successors(*head, |&c| next(c)).nth(index);
            return Err(error);
        }
        *head = rest;
        outcome?;
    }
    Ok(())
}

/// Gives `errno`, and with a failure tells the program which request it was.
fn blame<'a, C>(errno: c_int, request: Option<&'a C>, bad: Out<'_, Option<&'a C>>) -> c_int {
    if errno != 0 {
        let _ = bad.set(request);
    }
    errno
}

impl Qp {
    /// # Safety
    ///
    /// The requests are the program's, under the C contract.
    #[inline]
    pub unsafe fn post(&self, wrs: &[SendWr<'_>]) -> Result<(), BadWr> {
        let session = self.session();
        // SAFETY: the caller's promise. No Rust code uses the buffers.
        let post = || unsafe { session.verbs.post_send(self.handle, wrs) };
        match &session.watch {
            None => post(),
            Some(watch) => watch.post(self, wrs, post),
        }
    }
}

pub unsafe extern "C" fn post_send<'a>(
    qp: Ptr<Qp>,
    mut head: Option<&'a ibv_send_wr>,
    bad: Out<'_, Option<&'a ibv_send_wr>>,
) -> c_int {
    let errno = or_errno("post_send", || {
        let qp = qp.get()?;
        // An extended QP takes a list whole or not at all, and this call must post what it can.
        let piece = if qp.batch.is_some() { 1 } else { PIECE };
        // SAFETY: by the C contract the list, its entries and its objects are live.
        unsafe {
            let convert = |c| send_wr_from_c(c, qp.qp_type, &Objects);
            post_list(&mut head, piece, |c| c.next.as_ref(), convert, |wrs| qp.post(wrs))
        }
    });
    blame(errno, head, bad)
}

/// Declares the entry point for one kind of receive queue.
macro_rules! post_recv {
    ($name:ident($queue:ident: $ty:ty) = $verb:ident($handle:expr)) => {
        pub unsafe extern "C" fn $name<'a>(
            $queue: Ptr<$ty>,
            mut head: Option<&'a ibv_recv_wr>,
            bad: Out<'_, Option<&'a ibv_recv_wr>>,
        ) -> c_int {
            // SAFETY: by the C contract the list and its entries are live. No Rust code uses the
            // buffers.
            let errno = or_errno(stringify!($name), || unsafe {
                let $queue = $queue.get()?;
                let post = |wrs: &[RecvWr<'_>]| $queue.session().verbs.$verb($handle, wrs);
                post_list(&mut head, PIECE, |c| c.next.as_ref(), |c| recv_wr_from_c(c), post)
            });
            blame(errno, head, bad)
        }
    };
}

post_recv!(post_recv(qp: Qp) = post_recv(qp.handle));
post_recv!(post_srq_recv(srq: Srq) = post_srq_recv(srq.handle));
post_recv!(post_wq_recv(wq: Wq) = post_recv(*wq.handle));

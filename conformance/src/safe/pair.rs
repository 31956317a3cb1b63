//! Two ends that are connected without the CM.

use std::fmt::Debug;

use softverbs_api::{Access, Buf, Buffer, Completion, Context, Cq, Error, ErrorKind, Host, Pd, Qp};
use softverbs_api::{QpCap, QpInit, QpType, Result, SendRequest, SharedRegion, WcStatus};

use crate::Rig;
use crate::rig::WAIT_LIMIT;
use crate::support::{Queue, check_status};

pub const CAP: QpCap = QpCap::new(16, 16);

#[derive(Clone)]
pub struct End {
    pub pd: Pd,
    pub cq: Cq,
    pub qp: Qp,
}

/// Opens a new context on the device of `on`.
pub fn open(on: &crate::Host) -> Result<Context> {
    Host::new(on.provider.clone()).open(&on.device)
}

impl End {
    /// Creates an end in RESET. `shape` may change the description of its QP, which starts as plain
    /// RC.
    pub fn new(on: &crate::Host, shape: impl FnOnce(QpInit) -> QpInit) -> Result<Self> {
        let pd = open(on)?.alloc_pd()?;
        let cq = pd.context().create_cq(256)?;
        Self::of(&pd, &shape(QpInit::new(QpType::Rc, &cq, CAP)))
    }

    pub fn of(pd: &Pd, init: &QpInit) -> Result<Self> {
        Ok(Self { qp: pd.create_qp(init)?, pd: pd.clone(), cq: init.send_cq.clone() })
    }

    pub fn next(&self) -> Result<Completion> {
        self.cq.wait(WAIT_LIMIT)
    }

    /// Posts a request, and returns the next completion, whatever its status.
    pub fn run(&self, request: SendRequest<'_>) -> Result<Completion> {
        self.qp.post_send(request)?;
        self.next()
    }

    /// Posts a request, and requires that it completes with `status`.
    #[track_caller]
    pub fn run_expecting(&self, request: SendRequest<'_>, status: WcStatus) -> Result<()> {
        let done = self.run(request)?;
        check_status(Queue::Send, done.status(), &[status], || format!("{:?}", done.result()));
        Ok(())
    }

    /// Allocates a region with every right.
    pub fn region(&self, len: usize) -> Result<SharedRegion> {
        self.pd.alloc_shared(len, Access::READ_WRITE_ATOMIC)
    }

    /// Sends `text` to `peer`, which must have no receive posted, and checks that it arrives.
    pub fn send_text(&self, peer: &Self, text: &str) -> Result<()> {
        peer.qp.post_recv(0, peer.pd.alloc_buf(64)?)?;
        self.run(SendRequest::send(self.pd.buf_from(text)?))?.result()?;
        assert_eq!(&peer.next()?.into_buf()?[..], text.as_bytes());
        Ok(())
    }
}

pub fn link(a: &Qp, b: &Qp) -> Result<()> {
    a.connect(&b.endpoint()?)?;
    b.connect(&a.endpoint()?)
}

pub fn pair_with(rig: &Rig, shape: impl Fn(QpInit) -> QpInit) -> Result<(End, End)> {
    let (a, b) = (End::new(&rig.a, &shape)?, End::new(&rig.b, &shape)?);
    link(&a.qp, &b.qp).map(|()| (a, b))
}

pub fn pair(rig: &Rig) -> Result<(End, End)> {
    pair_with(rig, |init| init)
}

/// Asserts that a call failed as `kind`, for a reason that mentions `words`.
#[track_caller]
pub fn refused<T: Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind, words: &str) {
    let error = result.map_err(Into::into).expect_err("the call must fail");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
}

/// Skips the case if the device does not support the verb.
pub fn supported<T>(result: Result<T>) -> Result<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::Unsupported => crate::case::skip(error),
        result => result,
    }
}

#[track_caller]
pub fn unique(buffer: &Buffer) -> &Buf {
    match buffer {
        Buffer::Unique(buf) => buf,
        other => panic!("{other:?} is no Buf"),
    }
}

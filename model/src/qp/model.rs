//! The model's objects, and what each verb does to them.
//!
//! Each verb returns the errnos with which the device may fail, and returns none if the device must
//! succeed. The model uses the keys and numbers that the device gave out. It knows nothing of
//! packets or time.

use std::collections::VecDeque;

use libc::{EINVAL, ENOMEM};
use softverbs_api::raw::{SendOp, Sge, Target, Wc};
use softverbs_api::{
    Access, AsyncEventKind, QpAttr, QpAttrMask, QpCap, QpState, QpType, SendFlags, SendOps,
    WcStatus,
};

use super::memory::Memory;
use super::steps::{QPS, QpConfig};
use super::table;
use crate::quirk::{Quirk, Quirks};

pub(super) type Errnos = Vec<i32>;

#[derive(Clone, Debug)]
pub(super) struct Work {
    pub id: u64,
    pub op: SendOp,
    pub sges: Vec<Sge>,
    pub flags: SendFlags,
    pub target: Target,
    /// The data of an inline request.
    pub inline: Option<&'static [u8]>,
}

impl Work {
    pub fn len(&self) -> u32 {
        self.sges.iter().map(|sge| sge.length).sum()
    }

    pub fn has_response(&self) -> bool {
        (SendOps::READ | SendOps::COMPARE_SWAP | SendOps::FETCH_ADD | SendOps::ATOMIC_WRITE)
            .contains(self.op.flag())
    }
}

#[derive(Clone, Debug)]
pub(super) struct Receive {
    pub id: u64,
    pub sges: Vec<Sge>,
}

#[derive(Clone, Debug)]
pub(super) struct Qp {
    pub config: QpConfig,
    pub cap: QpCap,
    pub num: u32,
    /// A number that no other QP of the run has, even if the device reuses QP numbers.
    pub serial: u64,
    pub state: QpState,
    /// The attributes as they were set, except that traffic advances the PSNs of a reliable QP.
    pub attr: QpAttr,
    pub sends: VecDeque<Work>,
    pub receives: VecDeque<Receive>,
    /// The number of unsignalled sends that have ended since the last completion.
    pub unreported: u32,
    /// The number of sends that have been posted since the QP was last in Reset.
    pub posted: u32,
    /// Whether the QP is in SQD with its first send still under way.
    pub draining: bool,
    pub raised_comm_est: bool,
}

impl Qp {
    /// Returns the index of the SRQ that the QP receives from, if it has one.
    pub fn srq(&self) -> Option<usize> {
        let xrc = self.config.qp_type == QpType::XrcRecv;
        (xrc || self.config.srq).then_some(xrc.into())
    }

    pub fn recv_cq(&self) -> usize {
        (self.config.qp_type == QpType::XrcRecv || !self.config.one_cq).into()
    }

    pub fn can_receive(&self) -> bool {
        !matches!(self.state, QpState::Reset | QpState::Init | QpState::Error)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Queue {
    Send,
    Receive,
    Srq(usize),
}

/// A completion that is waiting in a CQ.
#[derive(Clone, Debug)]
pub(super) struct Completion {
    pub wc: Wc,
    pub serial: u64,
    pub queue: Queue,
    /// The number of work queue slots that stay occupied until the completion is polled.
    pub slots: u32,
    /// Whether its QP has been reset or destroyed, in which case a device may have removed the
    /// completion.
    pub orphan: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Cq {
    pub pending: Vec<Completion>,
    /// This is `Some(solicited_only)` while the CQ is armed.
    pub armed: Option<bool>,
    pub notified: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Srq {
    pub receives: VecDeque<Receive>,
    pub size: u32,
    pub max_sge: u32,
    pub limit: u32,
    pub num: u32,
}

/// The QP or SRQ that an asynchronous event is about, by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EventSource {
    Qp(usize),
    Srq(usize),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Side {
    pub memory: Memory,
    /// All sends complete on the first CQ.
    pub cqs: [Cq; 2],
    /// The second SRQ is for XRC, and its receives complete on the second CQ.
    pub srqs: [Srq; 2],
    pub events: Vec<(AsyncEventKind, EventSource)>,
    pub port_mtu: u32,
}

impl Side {
    /// Returns the least and the greatest number of slots that the chosen completions occupy. The
    /// two differ by the completions that a device may have removed.
    fn held_slots(&self, holds: impl Fn(&Completion) -> bool) -> (u32, u32) {
        let completions =
            self.cqs.iter().flat_map(|cq| &cq.pending).filter(|pending| holds(pending));
        completions.fold((0, 0), |(sure, most), pending| {
            (sure + if pending.orphan { 0 } else { pending.slots }, most + pending.slots)
        })
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Model {
    pub sides: [Side; 2],
    pub qps: [Option<Qp>; QPS],
    /// The quirks that the latest step involved.
    pub quirks: Quirks,
    /// Whether the latest step left the device something to do.
    pub busy: bool,
    /// Whether a request has ended other than by a flush since the last check.
    pub executed: bool,
}

impl Model {
    pub fn qp(&mut self, qp: usize) -> &mut Qp {
        self.qps[qp].as_mut().expect("the driver calls verbs only on QPs that exist")
    }

    pub fn destroy(&mut self, qp: usize) {
        // Some devices refuse to destroy a QP while a type 2 window is bound through it.
        let serial = self.qp(qp).serial;
        let binding = self.sides[qp % 2].memory.windows[1].binding.as_ref();
        self.quirks.note(Quirk::Varies, binding.is_some_and(|it| it.qp == serial));
        self.orphan(qp);
        self.qps[qp] = None;
    }

    fn orphan(&mut self, qp: usize) {
        let serial = self.qp(qp).serial;
        let completions = self.sides[qp % 2].cqs.iter_mut().flat_map(|cq| &mut cq.pending);
        completions.for_each(|pending| pending.orphan |= pending.serial == serial);
    }

    /// Modifies a QP. `in_range` says whether every attribute has a value that the device accepts.
    pub fn modify(&mut self, index: usize, attr: &QpAttr, in_range: bool) -> Errnos {
        let qp = self.qps[index].as_mut().expect("the QP exists");
        let (from, to, mask) =
            (qp.state, attr.state.unwrap_or(qp.state), attr.mask() - QpAttrMask::STATE);
        let fits = |(required, optional): (QpAttrMask, QpAttrMask)| {
            mask.contains(required) && (required | optional).contains(mask)
        };
        let legal = table::masks(qp.config.qp_type, from, to).is_some_and(fits);
        self.quirks.note(Quirk::IllegalMaskWithoutState, !legal && attr.state.is_none());
        if !legal || !in_range {
            return vec![EINVAL];
        }
        let optional_features =
            QpAttrMask::ALT_PATH | QpAttrMask::PATH_MIG_STATE | QpAttrMask::CUR_STATE;
        self.quirks.note(Quirk::Varies, mask.intersects(optional_features));
        self.quirks.note(Quirk::Open, qp.draining && matches!(to, QpState::Rts | QpState::Sqd));
        qp.attr = qp.attr.merged(attr);
        match (from, to) {
            (_, QpState::Error) => self.fail(index),
            (_, QpState::Reset) => {
                let (sends, receives, attr) = Default::default();
                *qp = Qp {
                    state: to,
                    attr,
                    sends,
                    receives,
                    unreported: 0,
                    posted: 0,
                    draining: false,
                    raised_comm_est: false,
                    ..*qp
                };
                self.orphan(index);
            }
            (QpState::Rts, QpState::Sqd) => {
                // The device decides how many of several sends have started.
                self.quirks.note(Quirk::Open, qp.sends.len() > 1);
                self.quirks.note(Quirk::Draining, !qp.sends.is_empty());
                self.quirks.note(Quirk::DrainAfterWrap, qp.posted > qp.cap.max_send_wr);
                // Even an empty queue takes a real device a moment to drain.
                (qp.state, qp.draining, self.busy) = (to, !qp.sends.is_empty(), true);
                qp.attr.sqd_async_notify = attr.sqd_async_notify;
                if !qp.draining {
                    self.drained(index);
                }
            }
            // Soft-RoCE in Linux 6.12 starts to drain again (`rxe_qp_sqd`).
            (QpState::Sqd, QpState::Sqd) => self.busy = true,
            _ => qp.state = to,
        }
        Vec::new()
    }

    pub fn drained(&mut self, qp: usize) {
        self.qp(qp).draining = false;
        if self.qp(qp).attr.sqd_async_notify == Some(true) {
            self.raise(qp, AsyncEventKind::SQ_DRAINED);
        }
    }

    pub fn raise(&mut self, qp: usize, kind: AsyncEventKind) {
        self.sides[qp % 2].events.push((kind, EventSource::Qp(qp)));
    }

    /// Moves a QP to Error and flushes its queues.
    pub fn fail(&mut self, index: usize) {
        let qp = self.qp(index);
        qp.draining = false;
        if std::mem::replace(&mut qp.state, QpState::Error) != QpState::Error && qp.srq().is_some()
        {
            self.raise(index, AsyncEventKind::QP_LAST_WQE_REACHED);
        }
        self.flush(index);
    }

    /// Flushes the requests that the QP cannot carry out in its present state.
    pub fn flush(&mut self, index: usize) {
        let state = self.qp(index).state;
        while matches!(state, QpState::Sqe | QpState::Error) && !self.qp(index).sends.is_empty() {
            self.complete_send(index, WcStatus::WR_FLUSH_ERR);
        }
        while state == QpState::Error
            && let Some(receive) = self.qp(index).receives.pop_front()
        {
            self.complete_receive(index, &receive, failed(WcStatus::WR_FLUSH_ERR), false);
        }
    }

    /// Posts a list of sends. Returns the index of the first request that is refused, with its
    /// possible errnos.
    pub fn post_send(&mut self, index: usize, works: &[Work]) -> (usize, Errnos) {
        let serial = self.qp(index).serial;
        let held_slots = self.sides[index % 2]
            .held_slots(|pending| (pending.serial, pending.queue) == (serial, Queue::Send))
            .0;
        let qp = self.qps[index].as_mut().expect("the QP exists");
        let (used, mut refused) =
            (held_slots + qp.unreported + qp.sends.len() as u32, (works.len(), Vec::new()));
        for (position, work) in works.iter().enumerate() {
            let declared = qp.config.extended.unwrap_or(SendOps::all() - SendOps::ATOMIC_WRITE);
            let unsupported = !(table::operations(qp.config.qp_type) & declared)
                .contains(work.op.flag())
                || work.sges.len() > qp.cap.max_send_sge as usize
                || work.inline.is_some_and(|data| data.len() > qp.cap.max_inline_data as usize);
            let invalid = unsupported || qp.state < QpState::Rts;
            let full = used + position as u32 >= qp.cap.max_send_wr;
            // Some drivers check nothing when posting, and others answer an invalid request with
            // ENOMEM.
            self.quirks.note(Quirk::Varies, invalid);
            self.quirks.note(Quirk::FullQueue, full);
            if invalid || full {
                let errnos = [(invalid, EINVAL), (full, ENOMEM)].into_iter().filter(|it| it.0);
                refused = (
                    if qp.config.extended.is_some() { 0 } else { position },
                    errnos.map(|it| it.1).collect(),
                );
                break;
            }
        }
        self.quirks.note(Quirk::PostInSqd, qp.state == QpState::Sqd);
        qp.posted += refused.0 as u32;
        qp.sends.extend(works[..refused.0].iter().cloned());
        self.flush(index);
        refused
    }

    /// Posts a list of receives to the QP, or to its SRQ if it has one. Returns the same as
    /// `post_send`.
    pub fn post_recv(&mut self, index: usize, receives: &[Receive]) -> (usize, Errnos) {
        let (qp, side) =
            (self.qps[index].as_mut().expect("the QP exists"), &mut self.sides[index % 2]);
        let (serial, srq) = (qp.serial, qp.srq());
        let (sure, most) = match srq {
            Some(srq) => side.held_slots(|pending| pending.queue == Queue::Srq(srq)),
            None => side.held_slots(|pending| {
                !pending.orphan && (pending.serial, pending.queue) == (serial, Queue::Receive)
            }),
        };
        let closed =
            srq.is_none() && (qp.state == QpState::Reset || qp.config.qp_type == QpType::XrcSend);
        self.quirks.note(Quirk::PostInError, srq.is_none() && qp.state == QpState::Error);
        let (queue, size, max_sge) = match srq.map(|srq| &mut side.srqs[srq]) {
            Some(srq) => (&mut srq.receives, srq.size, srq.max_sge),
            None => (&mut qp.receives, qp.cap.max_recv_wr, qp.cap.max_recv_sge),
        };
        let mut refused = (receives.len(), Vec::new());
        for (position, receive) in receives.iter().enumerate() {
            let (invalid, waiting) =
                (closed || receive.sges.len() > max_sge as usize, queue.len() as u32);
            let full = waiting + sure >= size;
            self.quirks.note(Quirk::Open, !full && waiting + most >= size);
            self.quirks.note(Quirk::Varies, invalid);
            self.quirks.note(Quirk::FullQueue, full);
            if invalid || full {
                let errnos = [(invalid, EINVAL), (full, ENOMEM)].into_iter().filter(|it| it.0);
                refused = (position, errnos.map(|it| it.1).collect());
                break;
            }
            queue.push_back(receive.clone());
        }
        self.flush(index);
        refused
    }

    pub fn complete(
        &mut self,
        qp: usize,
        cq: usize,
        mut wc: Wc,
        (queue, slots): (Queue, u32),
        solicited: bool,
    ) {
        let serial = self.qp(qp).serial;
        (wc.qp_num, self.busy) = (self.qp(qp).num, true);
        let cq = &mut self.sides[qp % 2].cqs[cq];
        let quirk =
            if queue == Queue::Send { Quirk::SolicitedFailure } else { Quirk::SolicitedFlush };
        self.quirks.note(quirk, cq.armed == Some(true) && wc.status != WcStatus::SUCCESS);
        if cq.armed.take_if(|only| !*only || solicited || wc.status != WcStatus::SUCCESS).is_some()
        {
            cq.notified = true;
        }
        cq.pending.push(Completion { wc, serial, queue, slots, orphan: false });
    }

    pub fn complete_receive(
        &mut self,
        index: usize,
        receive: &Receive,
        mut wc: Wc,
        solicited: bool,
    ) {
        let qp = self.qp(index);
        let (cq, queue) = (qp.recv_cq(), qp.srq().map_or(Queue::Receive, Queue::Srq));
        wc.wr_id = receive.id;
        self.complete(index, cq, wc, (queue, 1), solicited);
    }

    /// Returns whether the QP's access flags allow remote operations that need these rights.
    pub fn serves(&mut self, qp: usize, need: Access) -> bool {
        self.qp(qp).attr.access.unwrap_or_default().contains(need)
    }
}

pub(super) fn failed(status: WcStatus) -> Wc {
    let mut wc = Wc::default();
    wc.status = status;
    wc
}

//! All of a device but its QPs: what a QP uses while it works.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use softverbs_api::raw::{AsyncEvent, CqHandle, Element, SrqHandle};
use softverbs_api::{AsyncEventKind, WcStatus};

use super::cq::{Arm, Causes, Channel, Cq, Cqe, Frees};
use super::events::EventQueue;
use super::memory::{Domain, Memory};
use super::paths::{Paths, STALL, Share};
use super::recv_queue::{RecvWqe, Srq};
use super::table::{Owner, Table};
use super::timers::Timers;
use super::{DeviceConfig, EngineConfig, QPN_SLOT_SHIFT, Witness};
use crate::Counters;
use crate::time::{Time, nanos};
use crate::wire::{Envelope, Headers};

#[derive(Debug)]
pub(crate) struct Ah {
    /// The PD or parent domain that it keeps alive.
    pub pd: u32,
    pub domain: Domain,
    pub route: Envelope,
}

/// What has a timer, and takes turns to transmit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Actor {
    /// The QP with this index.
    Qp(u32),
    /// The path with this index, for the QPs that wait for it.
    Path(u32),
}

/// Turns table indexes into QP and SRQ numbers, and back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Numbering {
    pub slot: u8,
    /// Where the numbers start, so that hosts seldom have the same ones.
    offset: u32,
}

impl Numbering {
    /// The low numbers are the specification's, and all ones means multicast.
    const FIRST: u32 = 16;
    const COUNT: u32 = (1 << QPN_SLOT_SHIFT) - 1 - Self::FIRST;

    pub fn number(&self, index: u32) -> u32 {
        u32::from(self.slot) << QPN_SLOT_SHIFT | (Self::FIRST + (index + self.offset) % Self::COUNT)
    }

    /// The index that `number` would have. The caller checks that its object has that number.
    #[inline]
    pub fn index(&self, number: u32) -> u32 {
        let low = number & ((1 << QPN_SLOT_SHIFT) - 1);
        (low + 2 * Self::COUNT - Self::FIRST - self.offset) % Self::COUNT
    }
}

#[derive(Debug)]
pub(crate) struct Shared {
    pub config: DeviceConfig,
    pub real_time: bool,
    /// In nanoseconds.
    pub min_ack_timeout: u64,
    pub witness: Arc<Witness>,
    /// The time as of the driver's last call.
    pub now: Time,
    pub numbering: Numbering,
    /// The asynchronous events of each open context.
    pub contexts: Table<EventQueue<AsyncEvent>>,
    pub memory: Memory,
    pub cqs: Table<Cq>,
    pub channels: Table<Channel>,
    pub srqs: Table<Srq>,
    pub ahs: Table<Ah>,
    pub paths: Paths,
    pub timers: Timers<Actor>,
    /// Who may have something to send, in turn. One that is gone by then is passed over.
    pub ready: VecDeque<Actor>,
    /// What QPs that were reset or destroyed still owed their peers. It leaves before all else.
    pub last_answers: VecDeque<(Envelope, Headers)>,
    /// The QPs that completed on a broken CQ, and are yet to be failed.
    pub doomed: Vec<u32>,
    /// How long completions are held back, as a test of the program.
    pub completion_delay: Duration,
    /// Completions held back, oldest first, with their CQs. Each occupies a work-queue slot.
    pub late: VecDeque<(Time, u32, Cqe)>,
    pub causes: Causes,
    pub counters: Counters,
}

impl Shared {
    pub fn new(host: &EngineConfig, config: DeviceConfig, salt: u32) -> Self {
        let limits = config.limits;
        Self {
            config,
            real_time: host.real_time,
            min_ack_timeout: nanos(host.min_ack_timeout),
            witness: host.witness.clone(),
            now: Time::ZERO,
            numbering: Numbering { slot: 0, offset: salt % Numbering::COUNT },
            contexts: Table::new("context", limits.max_contexts, salt),
            memory: Memory::new(&limits, salt),
            cqs: Table::new("CQ", limits.max_cq, salt),
            channels: Table::new("completion channel", limits.max_cq, salt),
            srqs: Table::new("SRQ", limits.max_srq, salt),
            ahs: Table::new("address handle", limits.max_ah, salt),
            paths: Paths::new(),
            timers: Timers::default(),
            ready: VecDeque::new(),
            last_answers: VecDeque::new(),
            doomed: Vec::new(),
            completion_delay: Duration::ZERO,
            late: VecDeque::new(),
            causes: Causes::default(),
            counters: Counters::default(),
        }
    }

    /// Raises an asynchronous event on a context, if that is still open.
    pub fn raise(
        &mut self,
        owner: Owner,
        kind: AsyncEventKind,
        element: Element,
        why: Option<String>,
    ) {
        tracing::debug!(device = self.config.name, ?kind, ?element, why, "asynchronous event");
        if let Some(events) = self.contexts.get_mut(owner) {
            let mut event = AsyncEvent::new(kind, element);
            event.explanation = why;
            events.push(event, &mut self.counters.events_lost);
        }
    }

    /// Drops the queued events of an object that is being destroyed.
    pub fn forget_events(&mut self, owner: Owner, element: Element) {
        if let Some(events) = self.contexts.get_mut(owner) {
            events.retain(|event| event.element != element);
        }
    }

    /// Adds a completion to a CQ, now or after the completion delay.
    #[inline]
    pub fn complete(&mut self, cq: u32, mut cqe: Cqe) {
        cqe.urgent |= cqe.wc.status != WcStatus::SUCCESS;
        if self.completion_delay.is_zero() && self.late.is_empty() {
            self.deliver(cq, cqe);
        } else {
            self.hold(cq, cqe);
        }
    }

    #[cold]
    fn hold(&mut self, cq: u32, cqe: Cqe) {
        self.late.push_back((self.now + self.completion_delay, cq, cqe));
    }

    /// Delivers the held completions that are due at `time`.
    pub fn release_late(&mut self, time: Time) {
        while let Some((_, cq, cqe)) = self.late.pop_front_if(|late| late.0 <= time) {
            self.deliver(cq, cqe);
        }
    }

    #[inline(always)]
    fn deliver(&mut self, index: u32, mut cqe: Cqe) {
        let cq = &mut self.cqs[index];
        if cq.broken || cq.entries.is_full() {
            return self.overrun(index, cqe);
        }
        if cq.timestamps {
            cqe.wc.timestamp = self.now.0;
        }
        cq.entries.push(cqe);
        if cq.arm == Arm::Any || (cq.arm == Arm::Solicited && cqe.urgent) {
            self.notify(index);
        }
    }

    #[inline(never)]
    fn notify(&mut self, index: u32) {
        let cq = &mut self.cqs[index];
        cq.arm = Arm::None;
        if let Some(channel) = cq.channel {
            let handle = CqHandle(self.cqs.handle(index));
            self.channels[channel].events.push(handle, &mut self.counters.events_lost);
        }
    }

    #[cold]
    fn overrun(&mut self, index: u32, cqe: Cqe) {
        if self.doomed.last() != Some(&cqe.qp) {
            self.doomed.push(cqe.qp);
        }
        if matches!(cqe.frees, Frees::Srq(_)) {
            self.cqs[index].lost.push(cqe);
        }
        if !std::mem::replace(&mut self.cqs[index].broken, true) {
            let size = self.cqs[index].entries.capacity();
            let why = format!("the CQ overran: all its {size} entries were waiting to be polled");
            let element = Element::Cq(CqHandle(self.cqs.handle(index)));
            self.raise(self.cqs.owner(index), AsyncEventKind::CQ_ERR, element, Some(why));
        }
    }

    /// Takes a receive from an SRQ, and raises the limit event if that leaves too few.
    pub fn take_from_srq(&mut self, index: u32) -> Option<RecvWqe> {
        let srq = &mut self.srqs[index];
        let wqe = srq.queue.waiting.pop()?;
        if srq.queue.waiting.len() < srq.limit {
            srq.limit = 0;
            let element = Element::Srq(SrqHandle(self.srqs.handle(index)));
            self.raise(self.srqs.owner(index), AsyncEventKind::SRQ_LIMIT_REACHED, element, None);
        }
        Some(wqe)
    }

    /// Gives back all of a QP's share of its path above `keep`.
    #[inline]
    pub fn refund(&mut self, share: &mut Share, keep: u32) {
        let path = &mut self.paths.table[share.path];
        if path.refund(share, keep) && !path.waiters.is_empty() {
            self.reopen_path(share.path);
        }
    }

    /// Has the QPs that wait for a path look for room on it.
    pub fn reopen_path(&mut self, index: u32) {
        let path = &mut self.paths.table[index];
        self.timers.set(Actor::Path(index), &mut path.stall, self.now + STALL);
        if !std::mem::replace(&mut path.scheduled, true) {
            self.ready.push_back(Actor::Path(index));
        }
    }
}

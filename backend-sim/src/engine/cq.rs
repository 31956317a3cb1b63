//! Completion queues and channels, and the causes of failed completions.

use std::collections::VecDeque;

use softverbs_api::raw::{CqHandle, Wc};

use super::events::EventQueue;
use super::ring::Ring;

/// The work-queue room that polling a completion gives back.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Frees {
    /// This many send slots: its own, and those of the unsignalled requests before it.
    Send(u32),
    Recv,
    /// A slot of the SRQ with this index.
    Srq(u32),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Cqe {
    pub wc: Wc,
    /// The index of its QP. Destroying or resetting a QP removes its completions.
    pub qp: u32,
    pub frees: Frees,
    /// Whether it wakes a CQ that is armed for solicited completions only.
    pub urgent: bool,
}

/// Which completion raises the next event. Arming never narrows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Arm {
    None,
    Solicited,
    Any,
}

#[derive(Debug)]
pub(crate) struct Cq {
    pub entries: Ring<Cqe>,
    pub channel: Option<u32>,
    pub parent_domain: Option<u32>,
    pub arm: Arm,
    pub timestamps: bool,
    /// It has overrun, and takes no more completions.
    pub broken: bool,
    /// The completions that it did not take, if they hold an SRQ's slot. Like any that are never
    /// polled, they give it back when they are removed.
    pub lost: Vec<Cqe>,
    /// The queues that complete on it.
    pub users: u32,
}

#[derive(Debug)]
pub(crate) struct Channel {
    pub events: EventQueue<CqHandle>,
    /// The CQs that report to it.
    pub users: u32,
}

/// The explanations of the latest failures. A completion names one by its `vendor_err`.
#[derive(Debug, Default)]
pub(crate) struct Causes {
    /// Newest first.
    texts: VecDeque<String>,
    newest: u32,
}

impl Causes {
    /// Older ones are forgotten.
    const MAX_KEPT: usize = 4096;

    pub fn add(&mut self, text: String) -> u32 {
        self.texts.truncate(Self::MAX_KEPT - 1);
        self.texts.push_front(text);
        self.newest = self.newest.wrapping_add(1);
        self.newest
    }

    pub fn get(&self, code: u32) -> Option<&str> {
        self.texts.get(self.newest.wrapping_sub(code) as usize).map(String::as_str)
    }
}

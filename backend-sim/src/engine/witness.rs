//! How a responder's reason reaches a requester in the same process, which the wire cannot carry.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::DropReason;
use crate::observe::Journal;
use crate::wire::Psn;

/// A request packet: the address and QP that it went to, and its PSN.
pub(crate) type Request = (IpAddr, u32, Psn);

#[derive(Debug)]
enum Note {
    /// It was answered with a NAK: the end of a sentence whose subject is the request.
    Refused(String),
    Dropped(DropReason),
}

/// What became of the latest requests that failed on a network. Only explanations depend on it.
#[derive(Debug, Default)]
pub(crate) struct Witness {
    notes: Mutex<VecDeque<(Request, Note)>>,
    pub journal: Journal,
}

impl Witness {
    /// Older notes are forgotten.
    const MAX_NOTES: usize = 1024;

    fn notes(&self) -> MutexGuard<'_, VecDeque<(Request, Note)>> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, request: Request, note: Note) {
        let mut notes = self.notes();
        notes.truncate(Self::MAX_NOTES - 1);
        notes.push_front((request, note));
    }

    pub fn note_refusal(&self, request: Request, why: String) {
        self.add(request, Note::Refused(why));
    }

    pub fn note_drop(&self, request: Request, reason: DropReason) {
        self.add(request, Note::Dropped(reason));
    }

    pub fn refusal(&self, request: Request) -> Option<String> {
        self.notes().iter().find_map(|entry| match entry {
            (its, Note::Refused(why)) if *its == request => Some(why.clone()),
            _ => None,
        })
    }

    pub fn drop_reason(&self, request: Request) -> Option<DropReason> {
        self.notes().iter().find_map(|entry| match entry {
            (its, Note::Dropped(reason)) if *its == request => Some(*reason),
            _ => None,
        })
    }
}

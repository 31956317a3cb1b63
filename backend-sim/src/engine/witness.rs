//! How a responder's reason reaches a requester in the same process, which the wire cannot carry.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};

use crate::wire::Psn;

/// A request packet: the address and QP that it went to, and its PSN.
pub(crate) type Request = (IpAddr, u32, Psn);

/// Why the latest requests on a network were refused or dropped. Only explanations depend on it.
#[derive(Debug, Default)]
pub(crate) struct Witness(Mutex<VecDeque<(Request, Cow<'static, str>)>>);

impl Witness {
    /// Older notes are forgotten.
    const MAX_NOTES: usize = 1024;

    pub fn note(&self, request: Request, why: impl Into<Cow<'static, str>>) {
        let mut notes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if notes.len() == Self::MAX_NOTES {
            notes.pop_back();
        }
        notes.push_front((request, why.into()));
    }

    pub fn recall(&self, request: Request) -> Option<Cow<'static, str>> {
        let notes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        notes.iter().find(|note| note.0 == request).map(|note| note.1.clone())
    }
}

//! Why requests were refused or dropped, for requesters in the same process.
//!
//! A NAK carries only a code and a lost packet carries nothing, so the details travel this way.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Mutex;

use super::DropReason;
use crate::sync::lock;
use crate::wire::Psn;

/// Identifies a request packet by its destination address, destination QP and PSN.
pub(crate) type PacketId = (IpAddr, u32, Psn);

#[derive(Debug)]
enum Cause {
    /// The request got a NAK. The text ends a sentence whose subject is the request.
    Refused(String),
    Dropped(DropReason),
}

/// The latest requests that failed on a network, newest first.
#[derive(Debug, Default)]
pub(crate) struct FailureLog(Mutex<VecDeque<(PacketId, Cause)>>);

impl FailureLog {
    /// Older entries are forgotten.
    const MAX_ENTRIES: usize = 1024;

    fn add(&self, packet: PacketId, cause: Cause) {
        let mut entries = lock(&self.0);
        entries.truncate(Self::MAX_ENTRIES - 1);
        entries.push_front((packet, cause));
    }

    pub fn note_refusal(&self, packet: PacketId, why: String) {
        self.add(packet, Cause::Refused(why));
    }

    pub fn note_drop(&self, packet: PacketId, reason: DropReason) {
        self.add(packet, Cause::Dropped(reason));
    }

    pub fn refusal(&self, packet: PacketId) -> Option<String> {
        lock(&self.0).iter().find_map(|entry| match entry {
            (id, Cause::Refused(why)) if *id == packet => Some(why.clone()),
            _ => None,
        })
    }

    pub fn drop_reason(&self, packet: PacketId) -> Option<DropReason> {
        lock(&self.0).iter().find_map(|entry| match entry {
            (id, Cause::Dropped(reason)) if *id == packet => Some(*reason),
            _ => None,
        })
    }
}

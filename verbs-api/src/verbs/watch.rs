//! The optional check that a request's source buffers do not change while it is in flight.

use std::sync::Arc;

use super::book::{Held, Rider};
use crate::{Buffer, Buffers, SharedRegion};

/// The hashes of a request's shared buffers at the time of the post. The check is stored in the
/// request's table entry. When that is dropped, it logs a warning for each buffer that has changed.
pub(super) struct Watch {
    tag: u64,
    sources: Vec<(SharedRegion, Option<u64>)>,
}

impl Watch {
    /// Returns `inner` combined with a check of `buffers`, or just `inner` if none of the buffers
    /// can change.
    pub fn around(tag: u64, buffers: &Buffers, held: Held) -> Held {
        match Self::new(tag, buffers) {
            Some(watch) => Some(Arc::new((watch, held))),
            None => held,
        }
    }

    fn new(tag: u64, buffers: &Buffers) -> Option<Self> {
        let watched = buffers.iter().filter_map(|buffer| match buffer {
            Buffer::Shared(it) => Some(it),
            _ => None,
        });
        watched.clone().next()?;
        Some(Self { tag, sources: watched.map(|it| (it.clone(), it.digest())).collect() })
    }
}

impl Rider for (Watch, Held) {}

impl Drop for Watch {
    fn drop(&mut self) {
        for (source, _) in self.sources.iter().filter(|(it, before)| it.digest() != *before) {
            tracing::warn!(
                tag = self.tag,
                "the source of a send or write, {} B at {:#x}, changed before its completion was \
                 polled; a NIC may send any mix of the old and new bytes",
                source.len(),
                source.remote().addr,
            );
        }
    }
}

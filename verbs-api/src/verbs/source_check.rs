//! The optional check that a request's source buffers do not change while it is in flight.

use std::sync::Arc;

use super::wr_table::KeepAlive;
use crate::{Buffer, Buffers, SharedRegion};

/// The hashes of a request's shared buffers at the time of the post. The check is stored in the
/// request's table entry. When that is dropped, it logs a warning for each buffer that has changed.
pub(super) struct SourceCheck {
    tag: u64,
    sources: Vec<(SharedRegion, Option<u64>)>,
}

impl SourceCheck {
    /// Returns `inner` combined with a check of `buffers`, or just `inner` if none of the buffers
    /// can change.
    pub fn wrap(
        tag: u64,
        buffers: &Buffers,
        inner: Option<Arc<dyn KeepAlive>>,
    ) -> Option<Arc<dyn KeepAlive>> {
        match Self::new(tag, buffers) {
            Some(check) => Some(Arc::new((check, inner))),
            None => inner,
        }
    }

    fn new(tag: u64, buffers: &Buffers) -> Option<Self> {
        let shared = buffers.iter().filter_map(|buffer| match buffer {
            Buffer::Shared(it) => Some(it),
            _ => None,
        });
        shared.clone().next()?;
        Some(Self { tag, sources: shared.map(|it| (it.clone(), it.hash_bytes())).collect() })
    }
}

impl KeepAlive for (SourceCheck, Option<Arc<dyn KeepAlive>>) {}

impl Drop for SourceCheck {
    fn drop(&mut self) {
        for (source, _) in self.sources.iter().filter(|(it, before)| it.hash_bytes() != *before) {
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

//! Receive queues, which belong to one QP or are shared.

use smallvec::SmallVec;
use softverbs_api::Result;
use softverbs_api::raw::{RecvWr, Sge};

use super::errors::require;
use super::memory::Domain;
use super::ring::Ring;

/// A scatter/gather list. A short one is stored in its queue entry, and a longer one on the heap.
pub(crate) type SgList = SmallVec<[Sge; 2]>;

/// Returns the length of a list, or `u32::MAX` if it is longer, which is over every limit.
pub(crate) fn total_len(sges: &[Sge]) -> u32 {
    sges.iter().fold(0, |sum, sge| sum.saturating_add(sge.length))
}

#[derive(Debug)]
pub(crate) struct RecvWqe {
    pub wr_id: u64,
    pub sges: SgList,
}

#[derive(Debug, Default)]
pub(crate) struct RecvQueue {
    pub waiting: Ring<RecvWqe>,
    /// The number of slots in use. A request keeps its slot until its completion is polled.
    pub occupied: u32,
    pub max_sge: u32,
}

impl RecvQueue {
    pub fn new(waiting: Ring<RecvWqe>, max_sge: u32) -> Self {
        Self { waiting, occupied: 0, max_sge }
    }

    #[inline]
    pub fn post(&mut self, wr: &RecvWr<'_>) -> Result<()> {
        let (entries, most, slots) = (wr.sges.len(), self.max_sge, self.waiting.capacity());
        require!(
            self.occupied < slots,
            else Exhausted,
            "all {slots} slots of the receive queue are in use; one frees when its completion is polled"
        );
        require!(
            entries <= most as usize,
            "the list has {entries} entries, and the queue takes {most}"
        );
        self.waiting.push(RecvWqe { wr_id: wr.wr_id, sges: SgList::from_slice(wr.sges) });
        self.occupied += 1;
        Ok(())
    }
}

#[derive(Debug)]
pub(crate) struct Srq {
    pub queue: RecvQueue,
    /// The PD or parent domain that the SRQ keeps alive.
    pub pd: u32,
    pub domain: Domain,
    /// The SRQ limit. Its event is armed unless this is 0.
    pub limit: u32,
    pub xrc: Option<XrcSrq>,
    /// The number of QPs that receive from the SRQ.
    pub users: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct XrcSrq {
    /// The opened XRC domain that the SRQ keeps alive.
    pub xrcd: u32,
    /// The identity of that domain, which other contexts may share.
    pub xrc_domain: u64,
    pub cq: u32,
}

//! The choice of a connection's first PSN.
//!
//! A packet of an old connection may arrive after its QP has been reset, or after a new QP has got
//! the same number. Only the PSN then tells the packet from one of the new connection.

use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Endpoint, Qp};
use crate::{Gid, QpAttr};

/// The maximum number of peers that a QP remembers for one PSN. Beyond it, the oldest is forgotten.
const MAX_PEERS: usize = 64;

/// The number of PSNs that a context has chosen.
#[derive(Default)]
pub(super) struct PsnSource(AtomicU64);

/// Chooses a PSN. The count sets it apart from the context's earlier choices, and the host's clock
/// from those of an earlier context or process. Both repeat in a replay of a simulation.
fn choose(qp: &Qp) -> u32 {
    let count = qp.context().psns().0.fetch_add(1, Ordering::Relaxed);
    let inputs = [qp.qp_num().into(), qp.context().host().now().as_nanos() as u64, count];
    // Multiplying by 2^64 over the golden ratio spreads every input bit into the top 24 bits. The
    // standard library's hash would not do, since it may change between Rust releases.
    let mix = |hash: u64, input: u64| hash.wrapping_add(input).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (inputs.into_iter().fold(0, mix) >> 40) as u32
}

/// A QP's first PSN.
#[derive(Default)]
pub(super) struct InitialPsn {
    /// The PSN, once one has been chosen.
    current: Option<u32>,
    /// Whether the QP has been reset since the PSN was last given out or used.
    retired: bool,
    /// The QPs that this one has been connected to since the PSN was chosen, oldest first.
    peers: Vec<Peer>,
}

struct Peer {
    gid: Option<Gid>,
    qp_num: u32,
    psn: u32,
}

impl InitialPsn {
    pub fn get(&mut self, qp: &Qp) -> u32 {
        if mem::take(&mut self.retired) {
            self.current = None;
            self.peers.clear();
        }
        *self.current.get_or_insert_with(|| choose(qp))
    }

    /// Returns the PSN with which to connect to `peer`.
    ///
    /// If no endpoint has been given out since the reset, the peer may hold an older one. So the PSN
    /// changes only for an earlier peer whose own PSN has changed, which shows that the two are
    /// exchanging new endpoints. No packet with the old PSN was sent to any other peer.
    pub fn for_peer(&mut self, qp: &Qp, peer: &Endpoint) -> u32 {
        self.retired &= self.peers.iter().any(|old| {
            let same_qp = old.qp_num == peer.qp_num && old.gid.is_none_or(|gid| gid == peer.gid);
            same_qp && old.psn != peer.psn
        });
        self.get(qp)
    }

    /// Records the peer that `attr` has connected the QP to, if it names one.
    pub fn record_peer(&mut self, attr: &QpAttr) {
        let (Some(qp_num), Some(psn)) = (attr.dest_qp_num, attr.rq_psn) else { return };
        let gid = attr.av.and_then(|av| av.grh).map(|grh| grh.dgid);
        self.peers.retain(|old| (old.gid, old.qp_num) != (gid, qp_num));
        if self.peers.len() == MAX_PEERS {
            self.peers.remove(0);
        }
        self.peers.push(Peer { gid, qp_num, psn });
    }

    /// Ends the use of the PSN, after a reset.
    pub fn retire(&mut self) {
        self.retired = true;
    }
}

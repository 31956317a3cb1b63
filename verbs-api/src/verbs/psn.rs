//! The choice of a connection's first PSN.
//!
//! A packet of an old connection may arrive after its QP has been reset, or after a new QP has got
//! the same number. Only the PSN then tells the packet from one of the new connection.

use std::sync::atomic::{AtomicU64, Ordering};

use super::{Endpoint, Qp};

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
    /// The PSN, if it has been chosen since the last reset.
    current: Option<u32>,
    /// The peer and the PSN of the last call of [`Qp::connect`].
    last_connection: Option<(Endpoint, u32)>,
}

impl InitialPsn {
    pub fn get(&mut self, qp: &Qp) -> u32 {
        *self.current.get_or_insert_with(|| choose(qp))
    }

    /// Returns the PSN with which to connect to `peer`. If no endpoint has been given out since the
    /// reset and the peer's is unchanged, the peer expects the old PSN.
    pub fn for_peer(&mut self, qp: &Qp, peer: &Endpoint) -> u32 {
        let old = self.last_connection.filter(|(old_peer, _)| old_peer == peer);
        self.current = self.current.or(old.map(|(_, psn)| psn));
        let psn = self.get(qp);
        self.last_connection = Some((*peer, psn));
        psn
    }

    /// Ends the use of the PSN, after a reset.
    pub fn retire(&mut self) {
        self.current = None;
    }
}

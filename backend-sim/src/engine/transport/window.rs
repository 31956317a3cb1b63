//! How much a reliable QP may have in flight: its own congestion window, and its path's budget.

use super::Qp;
use crate::engine::paths::{STALL, Share, packet_cost};
use crate::engine::shared::{Actor, Shared};
use crate::engine::{Outbox, QPN_SLOT_SHIFT};

/// The cost of the largest packet, by which the window grows.
const STEP: u32 = packet_cost(4096);

/// All sizes are in the units of [`packet_cost`]. The window halves on loss and grows back as TCP's
/// does, which is what lets many senders share one receiver's socket.
#[derive(Debug)]
pub(super) struct Window {
    share: Option<Share>,
    /// Whether the QP is among its path's waiters.
    waiting: bool,
    in_flight: u32,
    size: u32,
    /// Below this the size doubles with each round trip.
    threshold: u32,
}

impl Default for Window {
    fn default() -> Self {
        Self { share: None, waiting: false, in_flight: 0, size: u32::MAX, threshold: u32::MAX }
    }
}

impl Window {
    /// The most that may be in flight.
    #[inline]
    pub fn limit(&self, dev: &Shared) -> u32 {
        self.size.min(dev.paths.budget)
    }

    /// Whether it has not yet grown back from a loss.
    #[inline]
    pub fn is_reduced(&self, dev: &Shared) -> bool {
        self.size < dev.paths.budget
    }

    /// Whether nothing is in flight.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    /// Whether the QP's own window has room for a packet, which may take it a little over.
    #[inline]
    pub fn has_room(&self, dev: &Shared) -> bool {
        self.in_flight < self.limit(dev)
    }

    /// Whether both it and its path will have room left after a packet of this cost.
    #[inline]
    pub fn stays_open(&self, dev: &Shared, cost: u32) -> bool {
        let on_path = self.share.as_ref().map_or(0, |share| dev.paths.table[share.path].in_flight);
        self.in_flight + cost < self.limit(dev) && on_path + cost < dev.paths.budget
    }

    #[inline]
    pub fn charge(&mut self, dev: &mut Shared, cost: u32) {
        if let Some(share) = &mut self.share {
            self.in_flight += cost;
            dev.paths.table[share.path].charge(share, cost);
        }
    }

    /// Takes what was acknowledged out of flight, and grows.
    #[inline]
    pub fn acknowledge(&mut self, dev: &mut Shared, cost: u32) {
        if self.is_reduced(dev) {
            let gently = u64::from(STEP) * u64::from(cost) / u64::from(self.size);
            self.size +=
                if self.size < self.threshold { cost } else { gently.clamp(1, STEP.into()) as u32 };
        }
        self.settle(dev, self.in_flight.saturating_sub(cost));
    }

    /// Counts only `in_flight` as in flight.
    #[inline]
    pub fn settle(&mut self, dev: &mut Shared, in_flight: u32) {
        self.in_flight = in_flight;
        if let Some(share) = &mut self.share {
            dev.refund(share, in_flight);
        }
    }

    /// Shrinks after a loss: by half, or after a timeout to one packet.
    pub fn shrink(&mut self, dev: &Shared, timed_out: bool) {
        // Random loss would wear the window down to where it only waits for ACKs. A large socket
        // can afford each sender more.
        let least = (dev.paths.budget / 32).clamp(4 * STEP, 32 * STEP);
        self.threshold = (self.limit(dev) / 2).max(least);
        self.size = if timed_out { STEP } else { self.threshold };
    }
}

impl Qp {
    /// Takes a share in the path to the peer.
    pub(super) fn choose_path(&mut self, dev: &mut Shared) {
        self.leave_path(dev);
        if self.is_reliable() {
            let slot = (self.peer_qp() >> QPN_SLOT_SHIFT) as u8;
            self.requester.window.share = Some(dev.paths.join((self.route.dst, slot)));
        }
    }

    pub(super) fn leave_path(&mut self, dev: &mut Shared) {
        self.requester.window.settle(dev, 0);
        let Window { share: Some(share), waiting, .. } = std::mem::take(&mut self.requester.window)
        else {
            return;
        };
        if waiting {
            dev.paths.table[share.path].waiters.retain(|qp| *qp != self.id.index);
        }
        if let Some(mut path) = dev.paths.leave(&share) {
            dev.timers.cancel(Actor::Path(share.path), &mut path.stall);
        }
    }

    /// Whether the QP may use its path now. If not, it queues for it behind those that wait, unless
    /// this is the turn that the path has `granted` it.
    #[inline]
    pub(super) fn claim_path(&mut self, dev: &mut Shared, granted: bool) -> bool {
        let window = &mut self.requester.window;
        let Some(share) = &window.share else { return true };
        let path = &mut dev.paths.table[share.path];
        if path.in_flight < dev.paths.budget && (granted || path.waiters.is_empty()) {
            return true;
        }
        if !std::mem::replace(&mut window.waiting, true) {
            if path.waiters.is_empty() {
                dev.timers.set(Actor::Path(share.path), &mut path.stall, dev.now + STALL);
            }
            path.waiters.push_back(self.id.index);
        }
        false
    }

    /// Takes the turn that its path grants it.
    pub fn resume(&mut self, dev: &mut Shared, out: &mut Outbox) {
        self.requester.window.waiting = false;
        self.send_requests(dev, out, true);
    }
}

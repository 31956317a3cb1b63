//! How a link within one process gets a receiver to run.
//!
//! No thread may hold two nodes' locks. So a sender queues its packets under its own lock, notes
//! the receiver here, and runs it after it has dropped that lock.

use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use crate::time::Time;

/// A node, as the links of other nodes see it.
pub(crate) trait Runnable: Send + Sync {
    /// Returns false if arriving packets must wait: for the next poll of a program that busy-polls,
    /// or for the end of a stall.
    fn wakes_for_packets(&self) -> bool;

    /// Returns since when it has had no CPU, if a simulation is stalling it.
    fn stalled_since(&self) -> Option<Time>;

    /// Receives and transmits once, and adds the nodes that it sent to to `queue`. Reads the clock
    /// unless `now` is given.
    fn run(self: Arc<Self>, now: Option<Time>, queue: &mut RunQueue);
}

/// The nodes that have packets to receive or more to send, each at most once.
#[derive(Default)]
pub(crate) struct RunQueue(SmallVec<[Arc<dyn Runnable>; 4]>);

impl RunQueue {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a node that has been sent packets, if it is alive and wakes for them.
    pub fn wake(&mut self, node: &Weak<dyn Runnable>) {
        if !self.contains(node.as_ptr()) {
            self.0.extend(node.upgrade().filter(|node| node.wakes_for_packets()));
        }
    }

    pub fn push(&mut self, node: Arc<dyn Runnable>) {
        if !self.contains(Arc::as_ptr(&node)) {
            self.0.push(node);
        }
    }

    fn contains(&self, node: *const dyn Runnable) -> bool {
        self.0.iter().rev().any(|queued| std::ptr::addr_eq(Arc::as_ptr(queued), node))
    }

    /// Moves all of `other` to the back of this queue.
    pub fn append(&mut self, other: &mut Self) {
        other.0.drain(..).for_each(|node| self.push(node));
    }

    /// Runs each node, and then the nodes that it sent to, until none is left.
    pub fn run(mut self, now: Time) {
        // A message and its ACK are so quick that they share the caller's reading of the clock.
        let mut readings = [now; 2].into_iter();
        while !self.is_empty() {
            self.0.remove(0).run(readings.next(), &mut self);
        }
    }
}

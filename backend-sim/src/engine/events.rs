//! A queue of events with a signal that is ready while it holds any.

use std::collections::VecDeque;
use std::sync::Arc;

use softverbs_api::raw::Flag;

use crate::signal::Signal;

#[derive(Debug)]
pub(crate) struct EventQueue<T> {
    events: VecDeque<T>,
    limit: u32,
    pub signal: Arc<Signal>,
}

impl<T> EventQueue<T> {
    pub fn new(signal: Arc<Signal>, limit: u32) -> Self {
        Self { events: VecDeque::new(), limit, signal }
    }

    /// Queues an event, or at the limit counts it in `lost`.
    pub fn push(&mut self, event: T, lost: &mut u64) {
        if self.events.len() < self.limit as usize {
            self.events.push_back(event);
            self.signal.set(true);
        } else {
            *lost += 1;
        }
    }

    pub fn pop(&mut self) -> Option<T> {
        let event = self.events.pop_front()?;
        self.signal.set(!self.events.is_empty());
        Some(event)
    }

    pub fn retain(&mut self, keep: impl FnMut(&T) -> bool) {
        if !self.events.is_empty() {
            self.events.retain(keep);
            self.signal.set(!self.events.is_empty());
        }
    }
}

//! The descriptor on which a program waits for asynchronous events.
//!
//! An event is either still in the device or in the context's queue, so the descriptor combines the
//! device's own with a flag for that queue.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use polling::{Event, PollMode, Poller};

use super::Context;
use crate::raw::Flag;

pub(super) struct EventFd {
    /// This comes first, so that it is closed before the flag.
    poller: Poller,
    /// This is set while the context's queue has events.
    pub queued: Arc<dyn Flag>,
}

impl EventFd {
    /// Returns `None` in simulated time, or if the process is out of descriptors.
    pub fn new(context: &Context) -> Option<Self> {
        let device = context.events().fd()?;
        let queued = context.provider().flag("an asynchronous event").ok()?;
        let poller = Poller::new().ok()?;
        for source in [device, queued.fd()?] {
            // SAFETY: the poller is closed before the flag, and the context drops it before the
            // device.
            unsafe { poller.add_with_mode(&source, Event::readable(0), PollMode::Level) }.ok()?;
        }
        Some(Self { poller, queued })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

//! An event channel, which merges the kernel's events with those that user space queues.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{OFlags, fcntl_setfl};
use softverbs_abi::c::rdma_event_channel;
use softverbs_api::raw::{CmEvent, CmIdHandle, Flag};
use softverbs_api::{ErrorKind, Result};

use crate::failure::Verb;
use crate::ffi::Ptr;
use crate::library::Rdmacm;
use crate::wait::{EventQueue, PipeFlag};

const CREATE: Verb = Verb::plain("create_event_channel");
const NO_KERNEL_CM: &str = "cannot open /dev/infiniband/rdma_cm; load rdma_ucm, and in a container pass /dev/infiniband in";

/// The limit on the events that user space has queued on one channel.
const MAX_USER_EVENTS: usize = 4096;

/// An event channel. It must be dropped after its ids are destroyed.
pub(super) struct Channel {
    lib: &'static Rdmacm,
    pub raw: Ptr<rdma_event_channel>,
    /// An epoll descriptor over the kernel's descriptor and `has_user_events`.
    pub waitable: Arc<EventQueue>,
    user_events: VecDeque<CmEvent>,
    has_user_events: PipeFlag,
}

impl Channel {
    pub fn new(lib: &'static Rdmacm) -> Result<Self> {
        let has_user_events = PipeFlag::new()?;
        let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(CREATE.os_error())?;
        let waitable = Arc::new(EventQueue(epoll));
        // SAFETY: the call has no arguments.
        let raw = match CREATE.create(|| unsafe { (lib.rdma_create_event_channel)() }) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(error.explained(NO_KERNEL_CM));
            }
            raw => raw?,
        };
        let channel =
            Self { lib, raw: Ptr(raw), waitable, user_events: VecDeque::new(), has_user_events };
        // SAFETY: the channel keeps its descriptor open.
        let kernel = unsafe { BorrowedFd::borrow_raw((*raw).fd) };
        fcntl_setfl(kernel, OFlags::NONBLOCK).map_err(CREATE.os_error())?;
        for fd in [kernel, channel.has_user_events.reader.as_fd()] {
            epoll::add(&channel.waitable.0, fd, EventData::new_u64(0), EventFlags::IN)
                .map_err(CREATE.os_error())?;
        }
        Ok(channel)
    }

    pub fn is_full(&self) -> bool {
        self.user_events.len() >= MAX_USER_EVENTS
    }

    pub fn push_user_events(&mut self, events: impl IntoIterator<Item = CmEvent>) {
        self.user_events.extend(events);
        self.has_user_events.set(!self.user_events.is_empty());
    }

    pub fn pop_user_event(&mut self) -> Option<CmEvent> {
        let event = self.user_events.pop_front();
        self.has_user_events.set(!self.user_events.is_empty());
        event
    }

    /// Removes and returns the events that user space has queued for one id.
    pub fn remove_user_events(&mut self, id: CmIdHandle) -> VecDeque<CmEvent> {
        let (its, others): (_, VecDeque<_>) =
            self.user_events.drain(..).partition(|event| event.id == id);
        self.push_user_events(others);
        its
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: this is the channel's last use.
        unsafe { (self.lib.rdma_destroy_event_channel)(self.raw.0) };
    }
}

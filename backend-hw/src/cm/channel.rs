//! An event channel: the kernel's events, and those that user space writes, behind one descriptor.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use softverbs_abi::c::rdma_event_channel;
use softverbs_api::raw::{CmEvent, CmIdHandle, Flag, Waitable};
use softverbs_api::{ErrorKind, Result};

use crate::driver::Ptr;
use crate::failure::Verb;
use crate::library::Rdmacm;
use crate::wait::{EventQueue, PipeFlag, set_nonblocking};

const CREATE: Verb = Verb::plain("create_event_channel");
const NO_KERNEL_CM: &str = "cannot open /dev/infiniband/rdma_cm; load rdma_ucm, and in a container pass /dev/infiniband in";

/// The most written events that wait on one channel.
const MAX_WRITTEN: usize = 4096;

/// Must be dropped after its ids are destroyed.
pub(super) struct Channel {
    lib: &'static Rdmacm,
    pub raw: Ptr<rdma_event_channel>,
    /// An epoll descriptor over the kernel's descriptor and `has_written`.
    pub waitable: Arc<dyn Waitable>,
    written: VecDeque<CmEvent>,
    has_written: PipeFlag,
}

impl Channel {
    pub fn new(lib: &'static Rdmacm) -> Result<Self> {
        let has_written = PipeFlag::new()?;
        // SAFETY: the call takes only flags.
        let epoll = unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) };
        CREATE.status(epoll.min(0))?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let waitable = Arc::new(EventQueue(unsafe { OwnedFd::from_raw_fd(epoll) }));
        // SAFETY: the call takes nothing.
        let raw = match CREATE.made(unsafe { (lib.rdma_create_event_channel)() }) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(error.explained(NO_KERNEL_CM));
            }
            raw => raw?,
        };
        let channel = Self { lib, raw: Ptr(raw), waitable, written: VecDeque::new(), has_written };
        // SAFETY: the channel is live, and keeps all three descriptors open.
        unsafe {
            set_nonblocking(CREATE, (*raw).fd)?;
            for fd in channel.has_written.fd().iter().map(AsRawFd::as_raw_fd).chain([(*raw).fd]) {
                let mut readable = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
                CREATE.status(libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, fd, &mut readable))?;
            }
        }
        Ok(channel)
    }

    pub fn is_full(&self) -> bool {
        self.written.len() >= MAX_WRITTEN
    }

    pub fn write(&mut self, events: impl IntoIterator<Item = CmEvent>) {
        self.written.extend(events);
        self.has_written.set(!self.written.is_empty());
    }

    pub fn take_written(&mut self) -> Option<CmEvent> {
        let event = self.written.pop_front();
        self.has_written.set(!self.written.is_empty());
        event
    }

    /// Takes out the written events of one id.
    pub fn withdraw(&mut self, id: CmIdHandle) -> VecDeque<CmEvent> {
        let (its, others): (_, VecDeque<_>) =
            self.written.drain(..).partition(|event| event.id == id);
        self.write(others);
        its
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: this is the channel's last use.
        unsafe { (self.lib.rdma_destroy_event_channel)(self.raw.0) };
    }
}

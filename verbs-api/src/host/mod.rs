//! One machine: its devices, its clock and its threads.

mod barrier;
mod baton;
mod channel;
mod deadline;
mod mode;
#[cfg(feature = "tokio")]
mod reactor;
mod thread;
mod turnstile;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use barrier::Barrier;
pub(crate) use baton::Baton;
pub use channel::{Receiver, Sender};
pub(crate) use deadline::Deadline;
pub(crate) use mode::{Mode, block};
pub use thread::JoinHandle;
pub(crate) use turnstile::Turnstile;

use crate::cm::Registry;
use crate::raw::Provider;
use crate::{DeviceInfo, Result};

/// One machine's RDMA stack, real or emulated: where every program starts.
///
/// Take time, threads and synchronisation from here and not from `std`, and the same blocking code
/// runs in real time and in simulated time. Clones are the same machine.
#[derive(Clone)]
pub struct Host(Arc<Inner>);

struct Inner {
    provider: Arc<dyn Provider>,
    cm: Registry,
    watches_send_buffers: AtomicBool,
}

object!(Host: provider);

impl Host {
    /// The machine that a backend provides.
    pub fn new(provider: Arc<dyn Provider>) -> Self {
        Self(Arc::new(Inner {
            provider,
            cm: Registry::default(),
            watches_send_buffers: false.into(),
        }))
    }

    pub(crate) fn cm_registry(&self) -> &Registry {
        &self.0.cm
    }

    /// Whether both stand for one machine, clones or not.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.provider(), other.provider())
    }

    /// Its backend, for the calls of [`raw`](crate::raw).
    pub fn provider(&self) -> &Arc<dyn Provider> {
        &self.0.provider
    }

    /// Its devices.
    #[doc(alias = "ibv_get_device_list")]
    pub fn devices(&self) -> Result<Vec<DeviceInfo>> {
        self.provider().devices()
    }

    /// Has it warn, through `tracing`, of a send or write whose source changed between the post and
    /// the poll of its completion. A NIC may then send any mix of old and new bytes.
    ///
    /// Only a [`SharedRegion`](crate::SharedRegion) can be changed so. This works on every backend,
    /// and reads each such source twice, so it is off by default.
    pub fn warn_of_changed_sources(&self, on: bool) {
        self.0.watches_send_buffers.store(on, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn watches_send_buffers(&self) -> bool {
        self.0.watches_send_buffers.load(Ordering::Relaxed)
    }

    /// The time since some fixed start. It never goes back.
    pub fn now(&self) -> Duration {
        self.provider().now()
    }

    /// Blocks for `time`.
    pub fn sleep(&self, time: Duration) -> Result<()> {
        self.provider().wait(&[], Some(time)).map(drop)
    }

    /// One turn of a loop that spins on memory which a peer will write.
    ///
    /// An emulator makes progress here, and simulated time moves on a little.
    pub fn relax(&self) {
        self.provider().relax();
    }

    /// Runs `body` on a new thread of this machine.
    pub fn spawn<T: Send + 'static>(
        &self,
        name: &str,
        body: impl FnOnce() -> T + Send + 'static,
    ) -> Result<JoinHandle<T>> {
        JoinHandle::spawn(self, name, body)
    }

    /// A barrier for `parties` threads, on any hosts of this network.
    pub fn barrier(&self, parties: usize) -> Barrier {
        Barrier::new(self, parties)
    }

    /// A channel that holds up to `capacity` values, between any hosts of this network.
    pub fn channel<T>(&self, capacity: usize) -> Result<(Sender<T>, Receiver<T>)> {
        channel::bounded(self, capacity)
    }
}

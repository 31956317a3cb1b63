//! One machine's RDMA stack: its devices, its clock and its way of waiting.

use std::any::Any;
use std::fmt::Debug;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::{Cm, Verbs};
use crate::{DeviceInfo, Error, Result};

/// Something that [`Provider::wait`] can wait for. It is ready for as long as an event is queued.
pub trait Waitable: Any + Debug + Send + Sync {
    /// A descriptor that is readable while this is ready; `None` where time is simulated.
    ///
    /// Poll it, but do not read it. A backend may make it on first use.
    fn fd(&self) -> Option<BorrowedFd<'_>>;
}

/// A [`Waitable`] that the program sets itself: what joins, barriers and channels are made of.
///
/// A flag of one host works with `wait` on every host of the same network.
pub trait Flag: Waitable {
    /// Makes it ready, or not ready, until the next call.
    fn set(&self, ready: bool);
}

/// One machine's RDMA stack.
///
/// # Safety
///
/// Only the caller uses the context that [`open`](Self::open) gives. The safe layer relies on it that
/// nobody else deregisters its memory or posts to its queues.
pub unsafe trait Provider: Any + Debug + Send + Sync {
    /// The backend's name: `udp`, `memory`, `virtual` or `hw` for those of this project.
    fn backend(&self) -> &'static str;

    /// The machine's devices.
    #[doc(alias = "ibv_get_device_list")]
    fn devices(&self) -> Result<Vec<DeviceInfo>>;

    /// Opens a new context on a device. Dropping it destroys all that was made in it.
    #[doc(alias = "ibv_open_device")]
    fn open(&self, name: &str) -> Result<Arc<dyn Verbs>>;

    /// The machine's connection manager. Its ids work with QPs of any context of their device.
    fn cm(&self) -> Result<Arc<dyn Cm>>;

    /// The time since some fixed start. It never goes back.
    fn now(&self) -> Duration;

    /// A new flag, not ready. `name` says in a deadlock report what was waited for.
    fn flag(&self, name: &str) -> Result<Arc<dyn Flag>>;

    /// Blocks until one of `on` is ready and gives its index, or gives `None` after `timeout`.
    ///
    /// With nothing in `on` it sleeps. Another thread may take the event first, so callers loop.
    fn wait(&self, on: &[&dyn Waitable], timeout: Option<Duration>) -> Result<Option<usize>>;

    /// Runs `body` on a new thread of this machine.
    fn spawn(&self, name: &str, body: Box<dyn FnOnce() + Send>) -> Result<()> {
        match std::thread::Builder::new().name(name.replace('\0', "")).spawn(body) {
            Ok(_detached) => Ok(()),
            Err(error) => {
                let errno = error.raw_os_error().unwrap_or(libc::EAGAIN);
                Err(Error::from_errno(errno, "no thread could be started").in_verb("spawn"))
            }
        }
    }

    /// Whether its threads run one at a time, and change over only inside `wait`, `relax`, `spawn`
    /// and the calls that poll for a completion or an event. No lock may be held across those.
    fn takes_turns(&self) -> bool {
        false
    }

    /// One turn of a loop that spins on memory which a peer will write.
    ///
    /// An emulator makes progress here, and simulated time moves on a little.
    fn relax(&self) {
        std::hint::spin_loop();
    }
}

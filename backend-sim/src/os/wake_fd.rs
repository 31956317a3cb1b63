//! A descriptor that one thread makes readable, to wake another.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::fs::{fcntl_getfl, fcntl_setfl};
use rustix::io::{FdFlags, fcntl_setfd};
use socket2::SockRef;

/// A descriptor that is readable from [`set`](Self::set) until [`clear`](Self::clear).
///
/// It is one of a pair of sockets, so that a C program can block on it with `MSG_PEEK`. It starts
/// in blocking mode, which the program may change. No method blocks, even if the program reads it.
#[derive(Debug)]
pub(crate) struct WakeFd {
    polled: UnixStream,
    written: UnixStream,
}

impl WakeFd {
    pub fn new() -> io::Result<Self> {
        let (polled, written) = UnixStream::pair()?;
        written.set_nonblocking(true)?;
        Ok(Self { polled, written })
    }

    pub fn set(&self) {
        // This fails only if the descriptor is readable already.
        let _ = SockRef::from(&self.written).send_with_flags(&[1], libc::MSG_NOSIGNAL);
    }

    pub fn clear(&self) {
        let bytes = &mut [MaybeUninit::uninit(); 512];
        let _ = SockRef::from(&self.polled).recv_with_flags(bytes, libc::MSG_DONTWAIT);
    }

    /// Puts a new, clear pair of sockets behind the same descriptor numbers. Until a forked child
    /// does this, it shares the old pair with its parent.
    pub fn renew(&self) -> io::Result<()> {
        let fresh = Self::new()?;
        for (from, to) in [(&fresh.polled, &self.polled), (&fresh.written, &self.written)] {
            fcntl_setfl(from, fcntl_getfl(to)?)?;
            // SAFETY: both descriptors are open and ours, and `to` stays open throughout.
            if unsafe { libc::dup2(from.as_raw_fd(), to.as_raw_fd()) } < 0 {
                return Err(io::Error::last_os_error());
            }
            fcntl_setfd(to, FdFlags::CLOEXEC)?;
        }
        Ok(())
    }
}

impl AsFd for WakeFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.polled.as_fd()
    }
}

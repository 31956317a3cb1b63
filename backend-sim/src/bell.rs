//! A descriptor that is readable from when it is rung until it is silenced.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use socket2::SockRef;

use crate::sys::check;

/// A pair of sockets. The polled one is in blocking mode, which a program may change, and a C
/// caller can block on it with `MSG_PEEK`. Nothing here blocks, even if the program reads it.
#[derive(Debug)]
pub(crate) struct Bell {
    polled: UnixStream,
    written: UnixStream,
}

impl Bell {
    pub fn new() -> io::Result<Self> {
        let (polled, written) = UnixStream::pair()?;
        written.set_nonblocking(true)?;
        Ok(Self { polled, written })
    }

    pub fn ring(&self) {
        // It fails only when it is ringing already.
        let _ = SockRef::from(&self.written).send_with_flags(&[1], libc::MSG_NOSIGNAL);
    }

    pub fn silence(&self) {
        let rings = &mut [MaybeUninit::uninit(); 512];
        let _ = SockRef::from(&self.polled).recv_with_flags(rings, libc::MSG_DONTWAIT);
    }

    /// Puts a new, silent bell behind the same descriptors, which a forked child shares with its
    /// parent until then.
    pub fn renew(&self) -> io::Result<()> {
        let fresh = Self::new()?;
        for (from, to) in [(&fresh.polled, &self.polled), (&fresh.written, &self.written)] {
            let (from, to) = (from.as_raw_fd(), to.as_raw_fd());
            // SAFETY: both descriptors are open and ours, and `to` stays open throughout.
            unsafe {
                let mode = check(libc::fcntl(to, libc::F_GETFL))?;
                check(libc::dup2(from, to))?;
                check(libc::fcntl(to, libc::F_SETFD, libc::FD_CLOEXEC))?;
                check(libc::fcntl(to, libc::F_SETFL, mode))?;
            }
        }
        Ok(())
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.polled.as_fd()
    }
}

//! A descriptor that is readable from when it is rung until it is silenced.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use crate::sys::{self, check};

/// An eventfd on Linux, and a pipe elsewhere. It is in blocking mode, which programs may change.
#[derive(Debug)]
pub(crate) struct Bell {
    polled: File,
    /// The other end, if it has two.
    written: Option<File>,
}

impl Bell {
    #[cfg(linux_io)]
    pub fn new() -> io::Result<Self> {
        use std::os::fd::FromRawFd;
        // SAFETY: the call takes no pointer, and on success gives a descriptor that nothing owns.
        let polled = unsafe { File::from_raw_fd(check(libc::eventfd(0, libc::EFD_CLOEXEC))?) };
        Ok(Self { polled, written: None })
    }

    #[cfg(not(linux_io))]
    pub fn new() -> io::Result<Self> {
        use std::os::fd::OwnedFd;
        let (polled, written) = io::pipe()?;
        // SAFETY: the descriptor is open.
        check(unsafe { libc::fcntl(written.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) })?;
        let file = |end: OwnedFd| File::from(end);
        Ok(Self { polled: file(polled.into()), written: Some(file(written.into())) })
    }

    pub fn ring(&self) {
        // It fails only when it is ringing already.
        let _ = self.written.as_ref().unwrap_or(&self.polled).write(&1u64.to_ne_bytes());
    }

    /// Never blocks, even if a program has read the descriptor itself.
    pub fn silence(&self) {
        let mut entry = [sys::readable(self.polled.as_raw_fd())];
        sys::poll(&mut entry, Some(Duration::ZERO));
        if entry[0].revents != 0 {
            let _ = (&self.polled).read(&mut [0; 512]);
        }
    }

    /// Puts a new, silent bell behind the same descriptor, which a forked child shares with its
    /// parent until then.
    pub fn renew(&self) -> io::Result<()> {
        let fresh = Self::new()?;
        let ends = [(&fresh.polled, &self.polled)].into_iter();
        for (from, to) in ends.chain(fresh.written.as_ref().zip(self.written.as_ref())) {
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

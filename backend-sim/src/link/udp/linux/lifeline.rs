//! Noticing at once, and without polling, that another node of this machine has gone.
//!
//! The holder of a UDP port listens on a Unix name made from it. A watcher connects, and however
//! the holder ends, the kernel hangs up the connection.
//!
//! A watcher that gets no answer over UDP also tugs the line: it sends a byte, which the holder
//! reads at its next turn. While that byte is unread, the holder is slow and not deaf. It
//! answers with a byte that says whether its socket has overflowed since the tug before.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};

use crate::engine::Silence;
use crate::link::udp::neighbours::SAME_ROUND;
use crate::sys::check;
use crate::time::Time;

/// The most connections, watching and watched, that a node keeps.
const MAX_LINES: usize = 4096;
/// After this long a node counts as deaf, so that a wedged peer cannot hang its senders for ever.
const LONGEST_STALL: Duration = Duration::from_secs(600);

enum Role {
    Listener,
    /// Another node watches this one, and knows of this many overflows.
    Watched(u32),
    /// This node watches the holder of that port.
    Watching(SocketAddr),
}

/// One node's end of its lifelines.
pub(crate) struct Lifelines {
    epoll: OwnedFd,
    lines: BTreeMap<RawFd, (Socket, Role)>,
    /// The line to each watched port, when it was last tugged, and its latest answer.
    watching: BTreeMap<SocketAddr, (RawFd, Option<Time>, Silence)>,
}

impl Lifelines {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointer, and on success gives a descriptor that nothing owns.
        let epoll =
            unsafe { OwnedFd::from_raw_fd(check(libc::epoll_create1(libc::EPOLL_CLOEXEC))?) };
        Ok(Self { epoll, lines: BTreeMap::new(), watching: BTreeMap::new() })
    }

    /// Readable when [`serve`](Self::serve) has work.
    pub fn fd(&self) -> Option<RawFd> {
        Some(self.epoll.as_raw_fd())
    }

    /// Lets others watch this node as the holder of `port`.
    pub fn offer(&mut self, port: SocketAddr) -> io::Result<()> {
        let (socket, name) = open(port)?;
        socket.bind(&name)?;
        socket.listen(MAX_LINES as i32)?;
        // Edge-triggered, so that a connection which cannot be accepted wakes nobody twice.
        self.add(socket, Role::Listener, libc::EPOLLIN | libc::EPOLLET).map(drop)
    }

    pub fn is_watching(&self, port: SocketAddr) -> bool {
        self.watching.contains_key(&port)
    }

    /// Watches the holder of `port`. Fails as refused if there is none.
    pub fn watch(&mut self, port: SocketAddr) -> io::Result<()> {
        if !self.is_watching(port) {
            let (socket, name) = open(port)?;
            socket.connect(&name)?;
            let fd = self.add(socket, Role::Watching(port), libc::EPOLLRDHUP)?;
            self.watching.insert(port, (fd, None, Silence::Unexplained));
        }
        Ok(())
    }

    /// What earlier tugs say of the holder of `port`. Unless one is unread or new, tugs again.
    pub fn tug(&mut self, now: Time, port: SocketAddr) -> Silence {
        let _ = self.watch(port);
        let Some((fd, tugged, answer)) = self.watching.get_mut(&port) else {
            return Silence::Unexplained;
        };
        let age = tugged.map_or(Duration::MAX, |tugged| now - tugged);
        if age < SAME_ROUND {
            return *answer;
        }
        let mut unread: libc::c_int = 0;
        // SAFETY: the descriptor is open, and this request writes one `int`.
        if unsafe { libc::ioctl(*fd, libc::TIOCOUTQ as _, &mut unread) } == 0 && unread > 0 {
            return if age < LONGEST_STALL { Silence::Stalled } else { Silence::Unexplained };
        }
        let (mut line, mut bytes) = (&self.lines[fd].0, [0; 16]);
        let overflowed = line.read(&mut bytes).is_ok() && bytes.contains(&1);
        *answer = if overflowed { Silence::Overflowed } else { Silence::Unexplained };
        *tugged = Some(now);
        let _ = line.send_with_flags(&[1], libc::MSG_NOSIGNAL);
        *answer
    }

    /// Accepts and answers watchers, and appends to `gone` each watched port whose holder has ended.
    pub fn serve(&mut self, overflows: u32, gone: &mut Vec<SocketAddr>) {
        const BATCH: usize = 32;
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; BATCH];
        loop {
            // SAFETY: `events` has room for `BATCH` events.
            let count = unsafe {
                libc::epoll_wait(self.epoll.as_raw_fd(), events.as_mut_ptr(), BATCH as _, 0)
            };
            let count = usize::try_from(count).unwrap_or(0);
            for event in &events[..count] {
                self.handle(event.u64 as RawFd, overflows, gone);
            }
            if count < BATCH {
                return;
            }
        }
    }

    fn handle(&mut self, fd: RawFd, overflows: u32, gone: &mut Vec<SocketAddr>) {
        if matches!(self.lines.get(&fd), Some((_, Role::Listener))) {
            // At the limit watchers wait in the backlog, where they are hung up on just as well.
            while self.lines.len() < MAX_LINES
                && let Ok((socket, _)) = self.lines[&fd].0.accept()
            {
                if socket.set_nonblocking(true).is_ok() {
                    let _ = self.add(socket, Role::Watched(overflows), libc::EPOLLIN);
                }
            }
        } else if !self.answer_tug(fd, overflows)
            && let Some((socket, role)) = self.lines.remove(&fd)
        {
            // Closing would not be enough while a child that is about to exec has a copy.
            let _ = self.control(libc::EPOLL_CTL_DEL, &socket, 0);
            if let Role::Watching(port) = role {
                self.watching.remove(&port);
                gone.push(port);
            }
        }
    }

    /// Answers what a watcher has sent, and says whether that watcher is still there.
    fn answer_tug(&mut self, fd: RawFd, overflows: u32) -> bool {
        let Some((socket, Role::Watched(known))) = self.lines.get_mut(&fd) else { return false };
        match socket.read(&mut [0; 16]) {
            Ok(0) => false,
            Ok(_) => {
                let overflowed = std::mem::replace(known, overflows) != overflows;
                let _ = socket.send_with_flags(&[overflowed.into()], libc::MSG_NOSIGNAL);
                true
            }
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        }
    }

    fn add(&mut self, socket: Socket, role: Role, events: i32) -> io::Result<RawFd> {
        if self.lines.len() >= MAX_LINES {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        self.control(libc::EPOLL_CTL_ADD, &socket, events)?;
        let fd = socket.as_raw_fd();
        self.lines.insert(fd, (socket, role));
        Ok(fd)
    }

    fn control(&self, operation: i32, socket: &Socket, events: i32) -> io::Result<()> {
        let fd = socket.as_raw_fd();
        let mut event = libc::epoll_event { events: events as u32, u64: fd as u64 };
        // SAFETY: both descriptors are open, and `event` is valid.
        check(unsafe { libc::epoll_ctl(self.epoll.as_raw_fd(), operation, fd, &mut event) })
            .map(drop)
    }
}

/// A socket, and the name of the lifeline of `port`. Users share UDP ports, so it names no user.
fn open(port: SocketAddr) -> io::Result<(Socket, SockAddr)> {
    let name = SockAddr::unix(format!("\0softverbs1/alive/{}/{}", port.ip(), port.port()))?;
    Ok((Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?, name))
}

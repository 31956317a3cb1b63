//! The environment of one half of a scenario.

use std::fmt::{Debug, Display};
use std::net::IpAddr;
use std::str::FromStr;

use softverbs_api::{Error, ErrorKind, Host, Receiver, Result, Sender};

use super::Half;
use crate::Rig;
use crate::rig::WAIT_LIMIT;

/// Carries lines of text to the other half, in order, outside RDMA.
pub trait Line: Send {
    /// Sends one line, without waiting for it to be read.
    fn send(&self, text: String) -> Result<()>;

    /// Waits for the next line. Fails once the other half has gone.
    fn recv(&self) -> Result<String>;
}

impl Line for (Sender<String>, Receiver<String>) {
    fn send(&self, text: String) -> Result<()> {
        self.0.send(text)
    }

    fn recv(&self) -> Result<String> {
        self.1.recv(WAIT_LIMIT)
    }
}

/// The machine that one half runs on, and its line to the other.
pub struct Side {
    pub(super) host: Host,
    pub(super) ip: IpAddr,
    line: Box<dyn Line>,
}

impl Side {
    /// Creates the environment of a half that runs on `host` with the address `ip`.
    pub fn new(host: Host, ip: IpAddr, line: impl Line + 'static) -> Self {
        Self { host, ip, line: Box::new(line) }
    }

    pub(super) fn send_value(&self, value: impl Display) -> Result<()> {
        self.line.send(value.to_string())
    }

    pub(super) fn recv_value<T: FromStr>(&self) -> Result<T> {
        let text = self.line.recv()?;
        let unparsable = |_| Error::new(ErrorKind::Other, format!("the other half said {text:?}"));
        text.parse().map_err(unparsable)
    }

    /// Waits until the other half has called this method too.
    pub(super) fn barrier(&self) -> Result<()> {
        self.send_value("here")?;
        assert_eq!(self.line.recv()?, "here");
        Ok(())
    }
}

impl Debug for Side {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Side").field("ip", &self.ip).finish_non_exhaustive()
    }
}

/// Runs the halves as a thread on each of the rig's hosts.
pub(super) fn run(rig: &Rig, server: Half, client: Half) {
    let start = |on: &crate::Host, name, half: Half, line| {
        let side = Side::new(Host::new(on.provider.clone()), on.ip(), line);
        side.host.clone().spawn(name, move || half(&side)).expect("spawn")
    };
    let channel = || Host::new(rig.a.provider.clone()).channel(16).expect("channel");
    let (up, down) = (channel(), channel());
    let server = start(&rig.b, "server", server, (down.0, up.1));
    let client = start(&rig.a, "client", client, (up.0, down.1));
    // A failure of one half makes the other fail too, so the message shows both.
    let outcomes = (client.join().flatten(), server.join().flatten());
    assert!(outcomes == (Ok(()), Ok(())), "client: {:?}; server: {:?}", outcomes.0, outcomes.1);
}

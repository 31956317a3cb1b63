//! What one half of a scenario is given.

use std::fmt::{Debug, Display};
use std::net::IpAddr;
use std::str::FromStr;

use softverbs_api::{Error, ErrorKind, Host, Receiver, Result, Sender};

use super::Half;
use crate::Rig;
use crate::rig::PATIENCE;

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
        self.1.recv(PATIENCE)
    }
}

/// The machine that one half runs on, and its line to the other.
pub struct Side {
    pub(super) host: Host,
    pub(super) ip: IpAddr,
    line: Box<dyn Line>,
}

impl Side {
    /// A half that runs on `host` under its address `ip`.
    pub fn new(host: Host, ip: IpAddr, line: impl Line + 'static) -> Self {
        Self { host, ip, line: Box::new(line) }
    }

    pub(super) fn tell(&self, value: impl Display) -> Result<()> {
        self.line.send(value.to_string())
    }

    pub(super) fn hear<T: FromStr>(&self) -> Result<T> {
        let text = self.line.recv()?;
        let garbled = |_| Error::new(ErrorKind::Other, format!("the other half said {text:?}"));
        text.parse().map_err(garbled)
    }

    /// Returns once both halves have called it.
    pub(super) fn meet(&self) -> Result<()> {
        self.tell("here")?;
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
    // One half's failure makes the other fail too, so show both.
    let outcomes = (client.join().flatten(), server.join().flatten());
    assert!(outcomes == (Ok(()), Ok(())), "client: {:?}; server: {:?}", outcomes.0, outcomes.1);
}

//! The client: it puts by sends, gets by one-sided reads, and locks by compare-and-swap.

use std::net::SocketAddr;
use std::time::Duration;

use softverbs::{ConnOptions, Connection, Error, ErrorKind, Host, Result};

use crate::protocol::{ANSWER, IS_ALIVE, MAX_ENTRY, PUT, SLOT_LEN, Slot, UNLOCKED, Welcome};
use crate::protocol::{message, parse, probe};

/// The time allowed for a connect or an answer.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A call gives up when it has tried to reach the server for this long.
const RETRY_LIMIT: Duration = Duration::from_secs(120);
/// The pause between attempts starts at this value, and doubles up to `LONGEST_PAUSE`.
const FIRST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// A client connects on first use, and again whenever its connection breaks.
pub struct Client {
    host: Host,
    server: SocketAddr,
    session: Option<Session>,
    connections: u32,
}

struct Session {
    connection: Connection,
    welcome: Welcome,
}

impl Client {
    pub fn new(host: &Host, server: SocketAddr) -> Self {
        Self { host: host.clone(), server, session: None, connections: 0 }
    }

    /// Returns how many times the client has connected.
    pub fn connections(&self) -> u32 {
        self.connections
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.retry(|session, _| session.get(key))
    }

    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.retry(|session, _| session.put(key, value))
    }

    /// Replaces a value with the result of `change`, while holding the store's lock.
    ///
    /// When a connection breaks, the client cannot tell whether its last put was stored. The update
    /// then starts over, so `change` may be called on its own earlier result.
    pub fn update(
        &mut self,
        key: &[u8],
        mut change: impl FnMut(Option<Vec<u8>>) -> Vec<u8>,
    ) -> Result<()> {
        self.retry(|session, host| {
            session.lock(host)?;
            let outcome = session.get(key).and_then(|old| session.put(key, &change(old)));
            // If unlocking fails, the session ends and the next client takes the lock over.
            session.swap_lock(session.welcome.session, UNLOCKED).and(outcome)
        })
    }

    /// Runs `call`, and retries it on a new connection after each transient error.
    fn retry<T>(&mut self, mut call: impl FnMut(&Session, &Host) -> Result<T>) -> Result<T> {
        let (end, mut pause) = (self.host.now() + RETRY_LIMIT, FIRST_PAUSE);
        loop {
            let outcome = self.session.take().map_or_else(|| self.connect(), Ok).and_then(|it| {
                let value = call(&it, &self.host)?;
                self.session = Some(it);
                Ok(value)
            });
            match outcome {
                Err(error) if is_transient(&error) && self.host.now() < end => {
                    back_off(&self.host, &mut pause)?;
                }
                outcome => return outcome,
            }
        }
    }

    fn connect(&mut self) -> Result<Session> {
        let options = ConnOptions::new().max_message(2 * SLOT_LEN).timeout(TIMEOUT);
        let connection = self.host.connect_with(self.server, options)?;
        let welcome = Welcome::from_bytes(connection.private_data());
        let welcome = welcome.ok_or_else(|| Error::new(ErrorKind::Other, "it is no kv server"))?;
        self.connections += 1;
        Ok(Session { connection, welcome })
    }
}

impl Session {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut slot = [0; SLOT_LEN];
        for offset in probe(key) {
            loop {
                self.connection.read(&mut slot, self.welcome.table.offset(offset as u64))?;
                match Slot::decode(&slot) {
                    Slot::Torn => {}
                    Slot::Empty => return Ok(None),
                    Slot::Entry { key: its, value } if its == key => return Ok(Some(value.into())),
                    Slot::Entry { .. } => break,
                }
            }
        }
        Ok(None)
    }

    fn put(&self, key: &[u8], value: &[u8]) -> Result<()> {
        let slot = Slot::encode(key, value).ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, format!("an entry has at most {MAX_ENTRY} bytes"))
        })?;
        let stored = self.ask(PUT, 0, &slot)?;
        stored.then_some(()).ok_or_else(|| Error::new(ErrorKind::Exhausted, "the table is full"))
    }

    fn ask(&self, kind: u64, number: u64, body: &[u8]) -> Result<bool> {
        self.connection.send(message(kind, number, body))?;
        Ok(matches!(parse(&self.connection.recv(TIMEOUT)?), Some((ANSWER, 1, _))))
    }

    fn lock(&self, host: &Host) -> Result<()> {
        let (mut expected, mut pause) = (UNLOCKED, FIRST_PAUSE);
        loop {
            let holder = self.swap_lock(expected, self.welcome.session)?;
            if holder == expected {
                return Ok(());
            }
            expected = holder;
            // The server takes no more puts from a session that has ended, so its lock is free.
            if holder != UNLOCKED && self.ask(IS_ALIVE, holder, &[])? {
                expected = UNLOCKED;
                back_off(host, &mut pause)?;
            }
        }
    }

    fn swap_lock(&self, from: u64, to: u64) -> Result<u64> {
        self.connection.compare_swap(self.welcome.lock, from, to)
    }
}

/// Returns whether a new connection might avoid the error.
fn is_transient(error: &Error) -> bool {
    use ErrorKind::{Completion, Disconnected, Rejected, TimedOut, Unreachable};
    matches!(error.kind(), Completion(_) | Disconnected | Rejected(_) | TimedOut | Unreachable)
}

fn back_off(host: &Host, pause: &mut Duration) -> Result<()> {
    host.sleep(std::mem::replace(pause, LONGEST_PAUSE.min(*pause * 2)))
}

//! The server: it carries out puts. Gets and the lock never reach its CPU.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use softverbs::{Access, ConnOptions, ConnRequest, Connection, Host, JoinHandle, Listener};
use softverbs::{Result, SharedRegion};

use crate::protocol::{
    ANSWER, IS_ALIVE, PUT, SLOT_LEN, SLOTS, Slot, Welcome, message, parse, probe,
};

/// A crashed machine does not disconnect, so a session ends after it has been idle for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Imitates storage that outlives a server. It maps each key to its table offset and its slot.
pub type Disk = Arc<Mutex<BTreeMap<Vec<u8>, (usize, Vec<u8>)>>>;

pub struct Server {
    state: Arc<State>,
    acceptor: JoinHandle<Result<()>>,
}

struct State {
    listener: Listener,
    disk: Disk,
    table: SharedRegion,
    lock: SharedRegion,
    /// The sessions that may still put, each with its connection once that is established.
    sessions: Mutex<BTreeMap<u64, Option<Arc<Connection>>>>,
    stopping: AtomicBool,
}

impl Server {
    pub fn start(host: &Host, addr: impl Into<SocketAddr>, disk: &Disk) -> Result<Self> {
        let pd = host.open_default()?.alloc_pd()?;
        let table = pd.alloc_shared(SLOTS * SLOT_LEN, Access::REMOTE_READ)?;
        let lock = pd.alloc_shared(8, Access::LOCAL_WRITE | Access::REMOTE_ATOMIC)?;
        disk.lock().unwrap().values().try_for_each(|(offset, slot)| table.write(*offset, slot))?;

        let options = ConnOptions::new().pd(&pd).max_message(2 * SLOT_LEN).timeout(IDLE_TIMEOUT);
        let (listener, disk) = (host.listen_with(addr, options)?, disk.clone());
        let (sessions, stopping) = Default::default();
        let state = Arc::new(State { listener, disk, table, lock, sessions, stopping });
        let shared = state.clone();
        Ok(Self { state, acceptor: host.spawn("acceptor", move || shared.accept_all())? })
    }

    pub fn addr(&self) -> SocketAddr {
        self.state.listener.local_addr()
    }

    /// Serves until the listener fails.
    pub fn wait(self) -> Result<()> {
        self.acceptor.join()?
    }

    /// Drops every client, whatever it is doing.
    pub fn stop(self) {
        self.state.listener.close();
        // The error only says that the listener was closed, or that the device is gone.
        let _ = self.wait();
    }
}

impl State {
    fn accept_all(self: Arc<Self>) -> Result<()> {
        let (mut threads, mut session) = (Vec::new(), 0);
        let error = loop {
            session += 1;
            let state = self.clone();
            let thread = self.listener.request(None).and_then(|request| {
                self.listener.host().spawn("session", move || {
                    // The client reconnects after any error, so the server ignores it.
                    let _ = state.serve(session, request);
                    state.sessions.lock().unwrap().remove(&session);
                })
            });
            match thread {
                Ok(thread) => threads.push(thread),
                Err(error) => break error,
            }
            threads.retain(|thread| !thread.is_finished());
        };
        self.stopping.store(true, Ordering::SeqCst);
        self.sessions.lock().unwrap().values().flatten().for_each(|client| client.disconnect());
        threads.into_iter().try_for_each(JoinHandle::join)?;
        Err(error)
    }

    fn serve(&self, session: u64, request: ConnRequest) -> Result<()> {
        self.sessions.lock().unwrap().insert(session, None);
        let welcome = Welcome { table: self.table.remote(), lock: self.lock.remote(), session };
        let client = Arc::new(request.accept(welcome.to_bytes())?);
        self.sessions.lock().unwrap().insert(session, Some(client.clone()));
        while !self.stopping.load(Ordering::SeqCst) {
            let yes = match parse(&client.recv(IDLE_TIMEOUT)?) {
                Some((PUT, _, slot)) => self.put(slot)?,
                Some((IS_ALIVE, other, _)) => self.sessions.lock().unwrap().contains_key(&other),
                _ => false,
            };
            client.send(message(ANSWER, yes.into(), &[]))?;
        }
        Ok(())
    }

    fn put(&self, slot: &[u8]) -> Result<bool> {
        let Slot::Entry { key, .. } = Slot::decode(slot) else { return Ok(false) };
        let mut disk = self.disk.lock().unwrap();
        let offset = disk.get(key).map(|entry| entry.0).or_else(|| {
            let taken: BTreeSet<_> = disk.values().map(|entry| entry.0).collect();
            probe(key).find(|offset| !taken.contains(offset))
        });
        let Some(offset) = offset else { return Ok(false) };
        disk.insert(key.to_vec(), (offset, slot.to_vec()));
        self.table.write(offset, slot).map(|()| true)
    }
}

//! A prefill worker, which sends its cache until the receiver has all of it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use softverbs::cm::CmId;
use softverbs::{Access, CmEventKind, ConnParam, Cq, Error, ErrorKind, Host, PortSpace, Qp, QpCap};
use softverbs::{QpInit, QpType, Result, SendRequest, SharedRegion, Submission};

use super::arena;
use super::protocol::{BLOCK, WINDOW, Welcome, slot};

/// The time after which a silent receiver counts as dead.
const SILENCE: Duration = Duration::from_secs(2);
const RECONNECT_DELAY: Duration = Duration::from_millis(50);
const MAX_ATTEMPTS: u32 = 200;

pub struct Sender {
    host: Host,
    receiver: SocketAddr,
    id: u8,
    cache: SharedRegion,
    connections: u32,
}

struct Link {
    /// Dropping the id disconnects.
    _id: CmId,
    qp: Qp,
    cq: Cq,
    welcome: Welcome,
}

async fn promptly<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Error::new(ErrorKind::TimedOut, "the receiver is silent");
    tokio::time::timeout(SILENCE, step).await.map_err(silent)?
}

impl Sender {
    /// Copies `cache`, which consists of whole blocks, into a new arena.
    pub fn new(host: &Host, receiver: SocketAddr, id: u8, cache: &[u8]) -> Result<Self> {
        let arena = arena::map(&host.open_default()?.alloc_pd()?, cache.len(), Access::empty())?;
        arena.write(0, cache)?;
        Ok(Self { host: host.clone(), receiver, id, cache: arena, connections: 0 })
    }

    /// Sends the cache, and returns the number of connections that it took.
    pub async fn run(mut self) -> Result<u32> {
        for _ in 1..MAX_ATTEMPTS {
            if self.attempt().await.is_ok() {
                return Ok(self.connections);
            }
            tokio::time::sleep(RECONNECT_DELAY).await;
        }
        self.attempt().await.map(|()| self.connections)
    }

    async fn attempt(&mut self) -> Result<()> {
        let link = promptly(self.connect()).await?;
        self.connections += 1;
        self.transfer(&link).await
    }

    async fn connect(&self) -> Result<Link> {
        let events = self.host.create_event_channel()?;
        let id = events.create_id(PortSpace::Tcp)?;
        id.resolve_addr(None, self.receiver, SILENCE)?;
        events.wait_async().await?.require(CmEventKind::ADDR_RESOLVED)?;
        id.resolve_route(SILENCE)?;
        events.wait_async().await?.require(CmEventKind::ROUTE_RESOLVED)?;

        let pd = self.cache.pd();
        let cq = pd.context().create_cq(2 * WINDOW)?;
        let qp = id.create_qp(pd, &QpInit::new(QpType::Rc, &cq, QpCap::new(WINDOW, WINDOW)))?;
        (0..WINDOW).try_for_each(|_| qp.post_recv(0, ()))?;
        id.connect(&ConnParam::new().private_data([self.id]))?;
        let accepted = events.wait_async().await?.require(CmEventKind::ESTABLISHED)?;
        let welcome = Welcome::from_bytes(accepted.private_data());
        let welcome = welcome.ok_or_else(|| Error::new(ErrorKind::Other, "no welcome came"))?;
        Ok(Link { _id: id, qp, cq, welcome })
    }

    /// Writes the missing blocks. If it fails, the writes in flight are simply dropped: the QP keeps
    /// the arena mapped for as long as the device may read it.
    async fn transfer(&self, Link { qp, cq, welcome, .. }: &Link) -> Result<()> {
        let blocks = (self.cache.len() / BLOCK) as u32;
        let (mut stored, mut next) = (welcome.stored, welcome.stored);
        let mut writes = VecDeque::<Submission>::new();
        while stored < blocks {
            while next < blocks.min(stored + WINDOW) {
                let block = self.cache.slice(next as usize * BLOCK..)?.slice(..BLOCK)?;
                let write = SendRequest::write(block, welcome.window.offset(slot(next) as u64));
                writes.push_back(qp.submit_async(write.imm(next)).await?);
                next += 1;
            }
            tokio::select! {
                Some(done) = async { Some(writes.front_mut()?.wait_async().await) } => {
                    done?.result()?;
                    writes.pop_front();
                }
                credit = promptly(cq.wait_async()) => {
                    stored = credit?.result()?.imm.unwrap_or(stored);
                    qp.post_recv(0, ())?;
                }
            }
        }
        Ok(())
    }
}

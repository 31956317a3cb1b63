//! The decode worker, which serves all senders from one task, one SRQ and one CQ.

use std::net::SocketAddr;

use softverbs::cm::{CmId, Event, EventChannel};
use softverbs::{Access, CmEventKind, Completion, ConnParam, Cq, Host, PortSpace, Qp, QpCap};
use softverbs::{QpInit, QpType, Result, SendRequest, SharedRegion, Srq, SrqAttr};

use super::arena;
use super::protocol::{BLOCK, SENDERS, WINDOW, Welcome, slot};

/// The number of blocks that can be on their way at once. The credits ensure that an SRQ of this
/// size never runs empty.
const SLOTS: u32 = SENDERS as u32 * WINDOW;
const WINDOW_BYTES: usize = WINDOW as usize * BLOCK;

/// The blocks that have arrived from each sender.
pub type Caches = [Vec<u8>; SENDERS];

pub struct Receiver {
    /// Each sender's connection, if it has one.
    links: [Option<(CmId, Qp)>; SENDERS],
    listener: CmId,
    events: EventChannel,
    /// One window for each sender.
    arena: SharedRegion,
    srq: Srq,
    cq: Cq,
}

fn blocks_in(cache: &[u8]) -> u32 {
    (cache.len() / BLOCK) as u32
}

impl Receiver {
    pub fn listen(host: &Host, addr: impl Into<SocketAddr>) -> Result<Self> {
        let events = host.create_event_channel()?;
        let listener = events.create_id(PortSpace::Tcp)?;
        listener.bind_addr(addr)?;
        listener.listen(SENDERS as u32)?;
        let (pd, access) = (listener.pd()?, Access::LOCAL_WRITE | Access::REMOTE_WRITE);
        let arena = arena::map(&pd, SENDERS * WINDOW_BYTES, access)?;
        let (srq, cq) =
            (pd.create_srq(SrqAttr::new(SLOTS, 1))?, pd.context().create_cq(4 * SLOTS)?);
        // A write with immediate data consumes a receive, but puts nothing in it.
        (0..SLOTS).try_for_each(|_| srq.post_recv(0, ()))?;
        Ok(Self { links: Default::default(), listener, events, arena, srq, cq })
    }

    pub fn addr(&self) -> Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Adds arriving blocks to `caches` until `is_done` accepts them.
    pub async fn run_until(
        &mut self,
        caches: &mut Caches,
        is_done: impl Fn(&Caches) -> bool,
    ) -> Result<()> {
        let mut batch = Vec::new();
        while !is_done(caches) {
            tokio::select! {
                event = self.events.wait_async() => self.on_event(&event?, caches).await?,
                count = self.cq.wait_many_async(&mut batch, SLOTS as usize) => {
                    count?;
                    self.on_blocks(&mut batch, caches).await?;
                }
            }
        }
        Ok(())
    }

    fn find_link(&self, pick: impl Fn(&(CmId, Qp)) -> bool) -> Option<usize> {
        self.links.iter().position(|link| link.as_ref().is_some_and(&pick))
    }

    async fn on_event(&mut self, event: &Event, caches: &mut Caches) -> Result<()> {
        match (event.kind(), event.private_data().first()) {
            (CmEventKind::CONNECT_REQUEST, Some(&id)) if usize::from(id) < SENDERS => {
                let sender = usize::from(id);
                self.close(sender, caches).await?;
                // This fails if the sender has given up, in which case it will try again.
                self.links[sender] = self.accept(event.id(), sender, caches).ok();
            }
            (CmEventKind::ESTABLISHED, _) => {}
            _ => {
                if let Some(sender) = self.find_link(|(id, _)| id == event.id()) {
                    self.close(sender, caches).await?;
                }
            }
        }
        Ok(())
    }

    fn accept(&self, id: &CmId, sender: usize, caches: &Caches) -> Result<(CmId, Qp)> {
        let init = QpInit::new(QpType::Rc, &self.cq, QpCap::new(WINDOW, 0)).srq(&self.srq);
        let qp = id.create_qp(self.arena.pd(), &init)?;
        let window = self.arena.remote().offset((sender * WINDOW_BYTES) as u64);
        let welcome = Welcome { stored: blocks_in(&caches[sender]), window };
        id.accept(&ConnParam::new().private_data(welcome.to_bytes()))?;
        Ok((id.clone(), qp))
    }

    /// Ends a sender's connection. The blocks that had arrived are kept, and the SRQ gets their
    /// receives back. Afterwards no late write can reach the sender's window.
    async fn close(&mut self, sender: usize, caches: &mut Caches) -> Result<()> {
        if let Some((_, qp)) = &self.links[sender] {
            for completion in qp.drain_async().await? {
                self.store(&completion, caches)?;
            }
        }
        self.links[sender] = None;
        Ok(())
    }

    /// Stores a batch of blocks, and sends one credit to each of their senders.
    async fn on_blocks(&self, batch: &mut Vec<Completion>, caches: &mut Caches) -> Result<()> {
        let before = caches.each_ref().map(Vec::len);
        batch.drain(..).try_for_each(|completion| self.store(&completion, caches))?;
        for ((link, cache), before) in self.links.iter().zip(&*caches).zip(before) {
            if let Some((_, qp)) = link.as_ref().filter(|_| cache.len() > before) {
                // Nobody waits for a credit's completion. If it is lost, the sender reconnects.
                drop(qp.submit_async(SendRequest::send(()).imm(blocks_in(cache))).await?);
            }
        }
        Ok(())
    }

    /// Copies the block that `completion` announces out of the arena, and replaces its receive.
    fn store(&self, completion: &Completion, caches: &mut Caches) -> Result<()> {
        let sender = self.find_link(|(_, qp)| qp.qp_num() == completion.qp_num());
        if let (Some(sender), Ok(arrived)) = (sender, completion.result()) {
            let (cache, start) = (&mut caches[sender], sender * WINDOW_BYTES);
            let next = blocks_in(cache);
            if arrived.imm == Some(next) {
                cache.extend(self.arena.slice(start + slot(next)..)?.slice(..BLOCK)?.to_vec()?);
            }
        }
        Ok(self.srq.post_recv(0, ())?)
    }
}

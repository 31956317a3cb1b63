//! RC traffic. Both ends make the same requests at once, so each is requester and responder.

use std::time::Duration;

use softverbs::cm::CmId;
use softverbs::*;

use crate::{PATIENCE, pattern};

/// The message sizes: some around each boundary of a 1 KiB MTU, and some of many packets.
const SIZES: [usize; 10] = [0, 1, 3, 1023, 1024, 1025, 2048, 4099, 30_001, SLOT];
const SLOT: usize = 64 << 10;
const ROUNDS: usize = 2 * SIZES.len();

// These are offsets in the region that the peer works on. It starts with two slots that the rounds
// use in turn, since the peer may be one round ahead.
const SUM: usize = 2 * SLOT;
const SWAPPED: usize = SUM + 8;

/// The tags of the requests of a round.
const WRITE: u64 = 0;
const READ: u64 = 1;
const ADD: u64 = 2;
const SWAP: u64 = 3;
const SEND: u64 = 4;

/// An id with its QP and memory.
pub struct Link {
    pub id: CmId,
    /// Whether this end accepted the connection, which tells the two ends' data apart.
    passive: bool,
    qp: Qp,
    sends: Cq,
    receives: Cq,
    pool: BufPool,
    region: SharedRegion,
}

/// Returns the data that one end moves in a round, by a write or by a send.
fn payload(passive: bool, round: usize, op: u64) -> Vec<u8> {
    pattern((round as u64) << 8 | op << 1 | u64::from(passive), SIZES[round % SIZES.len()])
}

/// Returns the value of an atomic's target after this many rounds. It uses all eight bytes.
fn count(rounds: usize) -> u64 {
    rounds as u64 * 0x0102_0304_0506_0709
}

impl Link {
    pub fn new(id: CmId, passive: bool) -> Result<Self> {
        // This is half a second. The default is four times that, which makes each lost ACK slow.
        id.set_option(CmOption::AckTimeout(17))?;
        let pd = id.pd()?;
        let (sends, receives) = (pd.context().create_cq(16)?, pd.context().create_cq(16)?);
        let mut init = QpInit::new(QpType::Rc, &sends, QpCap::new(8, 8));
        init.recv_cq = Some(receives.clone());
        let (qp, pool) = (id.create_qp(&pd, &init)?, pd.alloc_pool(16, SLOT)?);
        let region = pd.alloc_shared(SWAPPED + 8, Access::READ_WRITE_ATOMIC)?;
        Ok(Self { id, passive, qp, sends, receives, pool, region })
    }

    /// Returns what the peer needs to work on this end's region.
    pub fn offer(&self) -> [u8; 12] {
        self.region.remote().to_bytes()
    }

    /// Runs every round against the peer's `offer`. Then this end disconnects if `ends` is set.
    pub fn converse(&self, host: &Host, offer: &[u8], ends: bool) -> Result<()> {
        let remote = RemoteAddr::from_bytes(offer).expect("the peer's offer");
        for round in 0..ROUNDS {
            self.request(round, remote)?;
            if round == 0 {
                // The peer's first requests find no receive, and get RNR NAKs.
                host.sleep(Duration::from_millis(200))?;
                (0..4).try_for_each(|_| {
                    self.qp.post_recv(0, self.pool.get()?).map_err(Error::from)
                })?;
            }
            self.check_requests(round)?;
            self.check_arrivals(round)?;
        }
        assert_eq!([self.region.load(SUM)?, self.region.load(SWAPPED)?], [count(ROUNDS); 2]);

        if ends {
            // Until its last message comes, the peer may still be missing an ACK.
            self.receives.wait(PATIENCE)?.result()?;
            self.id.disconnect()?;
            assert_eq!(
                self.id.last_event().map(|event| event.kind()),
                Some(CmEventKind::DISCONNECTED)
            );
        } else {
            self.qp.post_send(SendRequest::send(()))?;
            self.id.channel().wait(PATIENCE)?.require(CmEventKind::DISCONNECTED)?;
            self.id.disconnect()?;
        }
        assert_eq!(self.receives.wait(PATIENCE)?.status(), WcStatus::WR_FLUSH_ERR);
        Ok(())
    }

    fn request(&self, round: usize, remote: RemoteAddr) -> Result<()> {
        let holding = |data: &[u8]| self.pool.get().and_then(|mut buf| buf.set(data).map(|()| buf));
        let written = payload(self.passive, round, WRITE);
        let at = |offset: usize| remote.offset(offset as u64);
        let (slot, imm) = (at(round % 2 * SLOT), 0x0102_0300 + round as u32);
        let mut list = vec![
            SendRequest::write(holding(&written)?, slot).imm(imm).tag(WRITE),
            SendRequest::read(holding(&vec![0xee; written.len()])?, slot).tag(READ),
            SendRequest::fetch_add(holding(&[0xee; 8])?, at(SUM), count(1)).tag(ADD),
            SendRequest::compare_swap(
                holding(&[0xee; 8])?,
                at(SWAPPED),
                count(round),
                count(round + 1),
            )
            .tag(SWAP),
            SendRequest::send(holding(&payload(self.passive, round, SEND))?).imm(!imm).tag(SEND),
        ];
        Ok(self.qp.post_send_list(&mut list)?)
    }

    fn check_requests(&self, round: usize) -> Result<()> {
        for tag in WRITE..=SEND {
            let completion = self.sends.wait(PATIENCE)?;
            assert_eq!(completion.tag(), tag, "round {round}");
            let buf = completion.into_buf()?;
            match tag {
                READ => {
                    assert!(*buf == payload(self.passive, round, WRITE), "read of round {round}")
                }
                ADD | SWAP => {
                    assert_eq!(*buf, count(round).to_ne_bytes(), "atomic {tag} of round {round}")
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn check_arrivals(&self, round: usize) -> Result<()> {
        let imm = 0x0102_0300 + round as u32;
        for (op, opcode, imm) in
            [(WRITE, WcOpcode::RECV_RDMA_WITH_IMM, imm), (SEND, WcOpcode::RECV, !imm)]
        {
            let expected = payload(!self.passive, round, op);
            let completion = self.receives.wait(PATIENCE)?;
            let got = completion.result()?;
            assert_eq!(
                (got.opcode, got.imm, got.byte_len as usize),
                (opcode, Some(imm), expected.len())
            );
            let mut data = completion.into_buf()?.to_vec();
            if op == WRITE {
                data.resize(expected.len(), 0);
                self.region.read(round % 2 * SLOT, &mut data)?;
            }
            assert!(data == expected, "{opcode} of round {round}");
            self.qp.post_recv(0, self.pool.get()?)?;
        }
        Ok(())
    }
}

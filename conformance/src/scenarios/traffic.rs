//! The queues of one end, and the verified messages that scenarios exchange over them.

use softverbs_api::cm::CmId;
use softverbs_api::{BufPool, Completion, Cq, GRH_LEN, Pd, Qp, QpCap, QpInit, QpType, Result};
use softverbs_api::{SendRequest, WcOpcode};

use crate::rig::PATIENCE;

/// The messages that go each way in a scenario.
pub const MESSAGES: usize = 100;
pub const MESSAGE_LEN: usize = 1024;
/// The receives that an end keeps posted.
pub const RECEIVES: usize = 4;

/// Who made a message.
#[derive(Clone, Copy)]
pub enum By {
    Client = 0,
    Server = 1,
}

/// The bytes of one message, which differ from those of every other at every place.
pub fn message(by: By, number: usize) -> Vec<u8> {
    let first = number * 2 + by as usize;
    (0..MESSAGE_LEN).map(|at| (first + at * 7 + (at >> 8)) as u8).collect()
}

pub struct Queues {
    pub pd: Pd,
    pub qp: Qp,
    pub sends: Cq,
    pub receives: Cq,
    pool: BufPool,
}

impl Queues {
    /// A connected QP that is the id's own, with its receives posted.
    pub fn own(id: &CmId) -> Result<Self> {
        Self::own_of(id, QpType::Rc)
    }

    pub fn own_of(id: &CmId, qp_type: QpType) -> Result<Self> {
        let queues = Self::new(id.pd()?, qp_type, |pd, init| id.create_qp(pd, init))?;
        queues.fill().map(|()| queues)
    }

    /// A QP from `create`, with nothing posted.
    pub fn new(
        pd: Pd,
        qp_type: QpType,
        create: impl FnOnce(&Pd, &QpInit) -> Result<Qp>,
    ) -> Result<Self> {
        let (sends, receives) = (pd.context().create_cq(8)?, pd.context().create_cq(8)?);
        let init = QpInit::new(qp_type, &sends, QpCap::new(4, RECEIVES as u32)).recv_cq(&receives);
        let pool = pd.alloc_pool(RECEIVES + 2, GRH_LEN + MESSAGE_LEN)?;
        Ok(Self { qp: create(&pd, &init)?, pd, sends, receives, pool })
    }

    pub fn fill(&self) -> Result<()> {
        (0..RECEIVES).try_for_each(|_| Ok(self.qp.post_recv(0, self.pool.get()?)?))
    }

    /// Posts a request, and waits until it has succeeded.
    pub fn run(&self, request: SendRequest<'_>) -> Result<Completion> {
        self.qp.post_send(request.tag(7))?;
        let done = self.sends.wait(PATIENCE)?;
        assert_eq!((done.tag(), done.qp_num()), (7, self.qp.qp_num()));
        done.result().map(|_| done)
    }

    /// The request that sends a message.
    pub fn send(&self, by: By, number: usize) -> Result<SendRequest<'static>> {
        let mut buf = self.pool.get()?;
        buf.set(message(by, number)).map(|()| SendRequest::send(buf))
    }

    /// Waits for a message and verifies it, shows `look` its completion, and posts its buffer again.
    pub fn receive<T>(
        &self,
        by: By,
        number: usize,
        look: impl FnOnce(&Completion) -> T,
    ) -> Result<T> {
        let done = self.receives.wait(PATIENCE)?;
        let start = if self.qp.qp_type() == QpType::Ud { GRH_LEN } else { 0 };
        let got = done.result()?;
        assert_eq!((got.opcode, got.byte_len as usize), (WcOpcode::RECV, start + MESSAGE_LEN));
        let (seen, buf) = (look(&done), done.into_buf()?);
        assert!(buf[start..] == message(by, number), "message {number} is wrong");
        self.qp.post_recv(0, buf)?;
        Ok(seen)
    }

    /// The client's part in one round trip.
    pub fn ask(&self, number: usize) -> Result<()> {
        self.run(self.send(By::Client, number)?)?;
        self.receive(By::Server, number, |_| ())
    }

    /// The server's part in one round trip.
    pub fn answer(&self, number: usize) -> Result<()> {
        self.receive(By::Client, number, |_| ())?;
        self.run(self.send(By::Server, number)?).map(drop)
    }

    pub fn ask_all(&self) -> Result<()> {
        (0..MESSAGES).try_for_each(|number| self.ask(number))
    }

    pub fn answer_all(&self) -> Result<()> {
        (0..MESSAGES).try_for_each(|number| self.answer(number))
    }
}

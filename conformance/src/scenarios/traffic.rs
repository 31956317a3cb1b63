//! The queues of one end, and the verified messages that scenarios exchange over them.

use softverbs_api::cm::CmId;
use softverbs_api::{BufPool, Completion, Cq, GRH_LEN, Pd, Qp, QpCap, QpInit, QpType, Result};
use softverbs_api::{SendRequest, WcOpcode};

use crate::rig::WAIT_LIMIT;

/// The number of messages that go each way in a scenario.
pub const MESSAGES: usize = 100;
pub const MESSAGE_LEN: usize = 1024;
/// The number of receives that an end keeps posted.
pub const RECEIVES: usize = 4;

/// The side that sent a message.
#[derive(Clone, Copy)]
pub enum Role {
    Client = 0,
    Server = 1,
}

/// Returns the bytes of one message. They differ from those of every other message at every offset.
pub fn message(role: Role, number: usize) -> Vec<u8> {
    let first = number * 2 + role as usize;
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
    /// Creates an RC QP on `id`, and posts its receives.
    pub fn own(id: &CmId) -> Result<Self> {
        Self::own_of(id, QpType::Rc)
    }

    pub fn own_of(id: &CmId, qp_type: QpType) -> Result<Self> {
        let queues = Self::new(id.pd()?, qp_type, |pd, init| id.create_qp(pd, init))?;
        queues.fill().map(|()| queues)
    }

    /// Creates a QP with `create`, and posts nothing.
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
        let done = self.sends.wait(WAIT_LIMIT)?;
        assert_eq!((done.tag(), done.qp_num()), (7, self.qp.qp_num()));
        done.result().map(|_| done)
    }

    /// Builds the request that sends a message.
    pub fn send(&self, role: Role, number: usize) -> Result<SendRequest<'static>> {
        let mut buf = self.pool.get()?;
        buf.set(message(role, number)).map(|()| SendRequest::send(buf))
    }

    /// Waits for a message, verifies it and posts its buffer again. Returns what `look` makes of
    /// the completion.
    pub fn receive<T>(
        &self,
        role: Role,
        number: usize,
        look: impl FnOnce(&Completion) -> T,
    ) -> Result<T> {
        let done = self.receives.wait(WAIT_LIMIT)?;
        let start = if self.qp.qp_type() == QpType::Ud { GRH_LEN } else { 0 };
        let got = done.result()?;
        assert_eq!((got.opcode, got.byte_len as usize), (WcOpcode::RECV, start + MESSAGE_LEN));
        let (seen, buf) = (look(&done), done.into_buf()?);
        assert!(buf[start..] == message(role, number), "message {number} is wrong");
        self.qp.post_recv(0, buf)?;
        Ok(seen)
    }

    /// Performs the client's part of one round trip.
    pub fn ping(&self, number: usize) -> Result<()> {
        self.run(self.send(Role::Client, number)?)?;
        self.receive(Role::Server, number, |_| ())
    }

    /// Performs the server's part of one round trip.
    pub fn pong(&self, number: usize) -> Result<()> {
        self.receive(Role::Client, number, |_| ())?;
        self.run(self.send(Role::Server, number)?).map(drop)
    }

    pub fn ping_all(&self) -> Result<()> {
        (0..MESSAGES).try_for_each(|number| self.ping(number))
    }

    pub fn pong_all(&self) -> Result<()> {
        (0..MESSAGES).try_for_each(|number| self.pong(number))
    }
}

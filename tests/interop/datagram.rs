//! UD traffic: a service look-up, then datagrams that are echoed through an address made from the
//! completion.

use std::time::Duration;

use softverbs::cm::CmId;
use softverbs::*;

use crate::{PATIENCE, pattern, private_data};

const MTU: usize = 1024;
const DATAGRAMS: u32 = 64;

/// The id's own QP, with receives posted.
struct Socket {
    pd: Pd,
    qp: Qp,
    sends: Cq,
    receives: Cq,
    pool: BufPool,
}

/// Turns a timeout into `None`.
fn in_time<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Socket {
    fn new(id: &CmId) -> Result<Self> {
        let pd = id.pd()?;
        let (sends, receives) = (pd.context().create_cq(16)?, pd.context().create_cq(16)?);
        let mut init = QpInit::new(QpType::Ud, &sends, QpCap::new(1, 8));
        init.recv_cq = Some(receives.clone());
        let (qp, pool) = (id.create_qp(&pd, &init)?, pd.alloc_pool(16, GRH_LEN + MTU)?);
        for _ in 0..8 {
            qp.post_recv(0, pool.get()?)?;
        }
        Ok(Self { pd, qp, sends, receives, pool })
    }

    fn send(&self, ah: &Ah, qp_num: u32, imm: u32, data: &[u8]) -> Result<()> {
        let mut buf = self.pool.get()?;
        buf.set(data)?;
        self.qp.post_send(SendRequest::send(buf).imm(imm).to(ah, qp_num, UDP_QKEY))?;
        self.sends.wait(PATIENCE)?.result().map(drop)
    }

    fn receive(&self, timeout: Duration) -> Result<Option<Completion>> {
        let completion = in_time(self.receives.wait(timeout))?;
        if completion.is_some() {
            self.qp.post_recv(0, self.pool.get()?)?;
        }
        Ok(completion)
    }
}

/// Answers look-ups and echoes datagrams until `done` returns true.
pub fn echo(service: &CmId, done: impl Fn() -> bool) -> Result<()> {
    let socket = Socket::new(service)?;
    while !done() {
        // A look-up whose answer was lost comes again.
        if let Some(id) = in_time(service.get_request(Duration::ZERO))? {
            assert_eq!(private_data(&id), pattern(4, 180), "the look-up's private data");
            id.accept(&ConnParam::new().qp_num(socket.qp.qp_num()).private_data(pattern(5, 136)))?;
        }
        if let Some(completion) = socket.receive(Duration::from_millis(50))? {
            let (got, ah) = (completion.result()?, socket.pd.create_reply_ah(&completion, 1)?);
            let imm = got.imm.expect("an immediate");
            socket.send(&ah, got.src_qp, imm, &completion.into_buf()?[GRH_LEN..])?;
        }
    }
    Ok(())
}

/// Looks the service up, and checks that it echoes datagrams of many sizes.
pub fn ping(id: &CmId) -> Result<()> {
    let socket = Socket::new(id)?;
    id.connect(&ConnParam::new().private_data(pattern(4, 180)))?;
    assert_eq!(private_data(id), pattern(5, 136), "the service's private data");
    let service = id.last_event().and_then(|event| event.ud()).expect("the service's address");
    assert_eq!(service.qkey, UDP_QKEY);
    let ah = socket.pd.create_ah(&service.ah_attr)?;
    'datagrams: for number in 0..DATAGRAMS {
        let data = pattern(number.into(), MTU * number as usize / (DATAGRAMS as usize - 1));
        for _attempt in 0..30 {
            socket.send(&ah, service.qp_num, number, &data)?;
            while let Some(completion) = socket.receive(Duration::from_secs(1))? {
                let got = completion.result()?;
                // An echo may come after its datagram was sent again.
                if got.imm == Some(number) {
                    assert_eq!((got.src_qp, got.has_grh), (service.qp_num, true));
                    assert_eq!(completion.into_buf()?[GRH_LEN..], data);
                    continue 'datagrams;
                }
            }
        }
        panic!("datagram {number} was never echoed");
    }
    Ok(())
}

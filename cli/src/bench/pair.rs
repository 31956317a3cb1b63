//! One end of an RC connection, and the traffic that the rows time.

use std::time::{Duration, Instant};

use softverbs::{
    Access, Buf, Completion, Cq, Host, Pd, Qp, QpCap, QpInit, QpType, RemoteAddr, SendRequest,
    SharedRegion,
};

use super::{Result, rate};

pub const SMALL: usize = 64;
const DEPTH: u32 = 512;

pub struct End {
    pub pd: Pd,
    pub cq: Cq,
    pub qp: Qp,
}

impl End {
    pub fn new(host: &Host) -> Result<Self> {
        let context = host.open_default()?;
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(2 * DEPTH)?);
        let qp = pd.create_qp(&QpInit::new(QpType::Rc, &cq, QpCap::new(DEPTH, DEPTH)))?;
        Ok(Self { pd, cq, qp })
    }

    /// Creates two ends and connects them.
    pub fn pair(a: &Host, b: &Host) -> Result<(Self, Self)> {
        let (a, b) = (Self::new(a)?, Self::new(b)?);
        connect(&a.qp, &b.qp)?;
        Ok((a, b))
    }

    /// Allocates memory that the peer can write.
    pub fn target(&self, len: usize) -> Result<SharedRegion> {
        Ok(self.pd.alloc_shared(len, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?)
    }

    pub fn post_receives(&self, count: u32) -> Result<()> {
        (0..count).try_for_each(|_| Ok(self.qp.post_recv(0, self.pd.alloc_buf(SMALL)?)?))
    }

    /// Spins for the next completion, which must be a success.
    #[inline]
    pub fn next(&self) -> Result<Completion> {
        let mut since = None;
        for polls in 1u64.. {
            if let Some(completion) = self.cq.poll()? {
                completion.result()?;
                return Ok(completion);
            }
            if polls % 4096 == 0 && since.get_or_insert_with(Instant::now).elapsed().as_secs() >= 10
            {
                break;
            }
        }
        Err("no completion came for 10 s".into())
    }

    /// Spins for the next receive, and skips the completions of sends.
    #[inline]
    pub fn next_receive(&self) -> Result<Buf> {
        loop {
            let completion = self.next()?;
            if completion.result()?.opcode.is_recv() {
                return Ok(completion.into_buf()?);
            }
        }
    }

    /// Returns writes of `len` bytes per second. It keeps `lists` lists of `list` writes in flight,
    /// and signals the last write of each.
    pub fn write_rate(
        &self,
        span: Duration,
        to: RemoteAddr,
        len: usize,
        (list, lists): (u32, u32),
    ) -> Result<f64> {
        let (data, mut requests) = (self.pd.buf_from(vec![1; len])?.freeze(), Vec::new());
        let mut post = || {
            requests.extend(
                (1..=list).map(|nth| SendRequest::write(data.clone(), to).signaled(nth == list)),
            );
            self.qp.post_send_list(&mut requests)
        };
        (0..lists).try_for_each(|_| post())?;
        let mut step = || self.next().and_then(|_| Ok(post()?));
        // Warm up for one round, so that no completion from before the start is counted.
        (0..lists).try_for_each(|_| step())?;
        let per_second = rate(span, lists, step)?;
        (0..lists).try_for_each(|_| self.next().map(drop))?;
        Ok(per_second * f64::from(list))
    }
}

pub fn connect(a: &Qp, b: &Qp) -> Result<()> {
    let (at_a, at_b) = (a.endpoint()?, b.endpoint()?);
    a.connect(&at_b)?;
    Ok(b.connect(&at_a)?)
}

//! A barrier that waits, in real time, for the packets in flight between the two sides.
//!
//! Some packets have no effect that a program can wait for: a datagram that is dropped, the ACK of
//! an unsignalled request, or the retry of a send whose QP has since been reset. The next step must
//! not overtake them. The barrier sends empty writes behind them, over a connection of its own.
//!
//! The emulator's links keep the packets between two hosts in order, so there the barrier is exact.
//! A real device promises no order between QPs, so the checks first wait for its completions.

use std::sync::Arc;

use softverbs_api::raw::*;
use softverbs_api::{Host, Mtu, QpCap, QpType, RemoteAddr, SendFlags, WcStatus};

use super::objects::Device;
use crate::harness::Harness;
use crate::resources::{QpParams, bring_up};
use crate::verdict::Verdict;

/// The ACK timeout is about a second, since nothing is lost and the machine may be busy.
const PARAMS: QpParams =
    QpParams { mtu: Mtu::B256, psn: 0, timeout: 18, retry_cnt: 6, rnr_retry: 0, reads: 1 };

/// An RC connection between the two sides, which the model does not know of.
pub(super) struct Barrier([Side; 2]);

struct Side {
    host: Host,
    verbs: Arc<dyn Verbs>,
    pd: PdHandle,
    cq: CqHandle,
    qp: QpInfo,
}

impl Side {
    fn new(device: &Device) -> Verdict<Self> {
        let (host, verbs) = (device.endpoint.host.clone(), device.verbs.clone());
        let (pd, cq) = (verbs.alloc_pd()?, verbs.create_cq(&CqDesc::new(2))?.handle);
        let qp = verbs.create_qp(&QpDesc::new(QpType::Rc, QpCap::new(1, 1)).pd(pd).cq(cq))?;
        Ok(Self { host, verbs, pd, cq, qp })
    }

    /// Sends an empty write, and waits until the other side has acknowledged it.
    fn write(&self, harness: &Harness<'_>) -> Verdict {
        let wr = SendWr::new(0, SendOp::Write(RemoteAddr::default()), &[]);
        // SAFETY: the request names no memory.
        unsafe { self.verbs.post_send(self.qp.handle, &[wr.flags(SendFlags::SIGNALED)]) }?;
        harness.eventually(&self.host, || {
            let mut wcs = [Wc::default()];
            if self.verbs.poll_cq(self.cq, &mut wcs)? == 0 {
                return Ok(Some("the barrier's write never completed".into()));
            }
            let status = wcs[0].status;
            ensure!(status == WcStatus::SUCCESS, "the barrier's write ended {status}");
            Ok(None)
        })
    }
}

impl Barrier {
    pub fn new(devices: &[Device; 2]) -> Verdict<Self> {
        let sides = [Side::new(&devices[0])?, Side::new(&devices[1])?];
        for (index, side) in sides.iter().enumerate() {
            let (path, peer) = (devices[index].path, sides[index ^ 1].qp.qp_num);
            bring_up(&*side.verbs, side.qp.handle, QpType::Rc, path, peer, &PARAMS)?;
        }
        Ok(Self(sides))
    }

    /// Returns once the requests that were in flight, and the responses to them, have arrived.
    ///
    /// The first two writes follow the requests of side 0 and their responses. The last two do the
    /// same for side 1.
    pub fn wait(&self, harness: &Harness<'_>) -> Verdict {
        [0, 1, 0].into_iter().try_for_each(|side| self.0[side].write(harness))
    }

    pub fn destroy(self) -> Verdict {
        for Side { verbs, pd, cq, qp, .. } in self.0 {
            verbs.destroy_qp(qp.handle)?;
            verbs.destroy_cq(cq)?;
            verbs.dealloc_pd(pd)?;
        }
        Ok(())
    }
}

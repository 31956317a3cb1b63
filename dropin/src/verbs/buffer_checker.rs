//! Finds send buffers that change between a post and its completion.
//!
//! A device may read the buffer at any time in between. It usually does so early, which hides the
//! mistake until a packet is sent again.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use softverbs_api::raw::{BadWr, SendOp, SendWr, Sge, Wc};
use softverbs_api::{SendFlags, WcOpcode, WcStatus};

use super::qp::Qp;
use super::session::{Item, Session};
use crate::fork::lock;
use crate::report;

/// The outstanding requests of each send queue, by QP number. The queue's size limits them.
#[derive(Default)]
pub struct BufferChecker(Mutex<HashMap<u32, VecDeque<Posted>>>);

struct Posted {
    wr_id: u64,
    signalled: bool,
    /// The buffer that the device reads, and its checksum at the post.
    source: Option<(Vec<Sge>, u32)>,
}

impl BufferChecker {
    /// Calls `post`, and records the checksums of the requests that it accepted.
    pub fn post(
        &self,
        qp: &Qp,
        wrs: &[SendWr<'_>],
        post: impl FnOnce() -> Result<(), BadWr>,
    ) -> Result<(), BadWr> {
        let note = |wr: &SendWr<'_>| {
            use SendOp::*;
            let reads = matches!(
                wr.op,
                Send | SendWithImm(_) | SendWithInv(_) | Write(_) | WriteWithImm(..)
            );
            let checked = reads && !wr.flags.contains(SendFlags::INLINE);
            let sum = checked.then(|| checksum(qp.session(), wr.sges)).flatten();
            let signalled = qp.sq_sig_all || wr.flags.contains(SendFlags::SIGNALED);
            Posted { wr_id: wr.wr_id, signalled, source: sum.map(|sum| (wr.sges.to_vec(), sum)) }
        };
        let mut notes: Vec<_> = wrs.iter().map(note).collect();
        // The lock is held across the post, so that no other thread polls a completion first.
        let mut queues = lock(&self.0);
        let outcome = post();
        if let Err(bad) = &outcome {
            notes.truncate(if qp.batch.is_some() { 0 } else { bad.index });
        }
        queues.entry(qp.qp_num).or_default().extend(notes);
        outcome
    }

    /// Checks the requests that a completion retires.
    pub fn completed(&self, session: &Session, wc: &Wc) {
        if wc.status != WcStatus::SUCCESS {
            return self.forget(wc.qp_num);
        }
        let mut queues = lock(&self.0);
        let Some(queue) = queues.get_mut(&wc.qp_num).filter(|_| !wc.opcode.is_recv()) else {
            return;
        };
        // The bind of a type 1 window completes without having been posted here.
        let last = queue.iter().position(|posted| posted.signalled);
        let ours = |&last: &usize| wc.opcode != WcOpcode::BIND_MW || queue[last].wr_id == wc.wr_id;
        let Some(last) = last.filter(ours) else { return };
        for Posted { wr_id, source, .. } in queue.drain(..=last) {
            if source
                .is_some_and(|(sges, sum)| checksum(session, &sges).is_some_and(|now| now != sum))
            {
                report::print(format_args!(
                    "QP {:#x}, wr_id {wr_id:#x}: the send buffer changed before its completion was \
                     polled; a device may send either contents",
                    wc.qp_num
                ));
            }
        }
    }

    pub fn forget(&self, qp_num: u32) {
        lock(&self.0).remove(&qp_num);
    }
}

/// Returns the checksum of a buffer, or `None` unless it is readable, registered host memory.
fn checksum(session: &Session, sges: &[Sge]) -> Option<u32> {
    let (mut sum, mut chunk) = (crc32fast::Hasher::new(), [0u8; 8192]);
    for sge in sges {
        let start = session.objects().items.values().find_map(|item| match *item {
            Item::Mr(info, Some(start), len) if info.lkey == sge.lkey => {
                let offset = sge.addr.checked_sub(info.iova)? as usize;
                (offset.checked_add(sge.length as usize)? <= len).then(|| start + offset)
            }
            _ => None,
        })?;
        for done in (0..sge.length as usize).step_by(chunk.len()) {
            let iov_len = chunk.len().min(sge.length as usize - done);
            let to = libc::iovec { iov_base: chunk.as_mut_ptr().cast(), iov_len };
            let from = libc::iovec { iov_base: (start + done) as *mut _, iov_len };
            // SAFETY: `to` is ours. The kernel checks `from`, which the program may have unmapped.
            let copied = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
            sum.update(chunk.get(..iov_len).filter(|_| copied == iov_len as isize)?);
        }
    }
    Some(sum.finalize())
}

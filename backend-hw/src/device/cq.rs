//! Completion queues and their channels.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use parking_lot::Mutex;
use softverbs_abi::c::*;
use softverbs_api::raw::*;
use softverbs_api::*;

use super::Device;
use super::object::{Channel, Cq, as_context, from_context};
use crate::driver::Kind;
use crate::failure::{Verb, explain_memlock};
use crate::ffi::Ptr;
use crate::wait;

/// The limit on the completions that one call of the driver fetches.
const BATCH: usize = 32;
/// The usual size of an entry, which is used to tell whether a CQ exceeded the memlock limit.
const CQE_BYTES: u64 = 64;

const POLL: Verb = Verb::plain("poll_cq");

fn entry_count(verb: Verb, entries: u32) -> Result<c_int> {
    entries.try_into().map_err(|_| verb.error(libc::EINVAL))
}

impl Device {
    pub(super) fn new_channel(&self) -> Result<CompChannelHandle> {
        const VERB: Verb = Verb::plain("create_comp_channel");
        // SAFETY: the context is open, and the channel is used only if it was made.
        self.add(|handle| unsafe {
            let raw = VERB.create(|| (self.lib.ibv_create_comp_channel)(self.context.0))?;
            let waitable = wait::event_queue(VERB, (*raw).fd)
                .inspect_err(|_| _ = (self.lib.ibv_destroy_comp_channel)(raw))?;
            Ok((Channel { raw: Ptr(raw), waitable }, handle))
        })
    }

    pub(super) fn next_cq_event(&self, channel: CompChannelHandle) -> Result<Option<CqHandle>> {
        const VERB: Verb = Verb::plain("get_cq_event");
        let channel = self.get(VERB, channel)?;
        let (mut cq, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is held, and destroying the CQ waits for the acknowledgement.
        unsafe {
            if !VERB.took_event((self.lib.ibv_get_cq_event)(
                channel.raw.0,
                &mut cq,
                &mut context,
            ))? {
                return Ok(None);
            }
            (self.lib.ibv_ack_cq_events)(cq, 1);
        }
        Ok(Some(from_context(context)))
    }

    pub(super) fn new_cq(&self, desc: &CqDesc) -> Result<CqInfo> {
        const VERB: Verb = Verb(
            "create_cq",
            "the size must be from 1 to max_cqe, and the vector below num_comp_vectors",
        );
        let (channel, parent) =
            (self.get_some(VERB, desc.channel)?, self.get_some(VERB, desc.parent_domain)?);
        let channel = channel.as_ref().map_or(null_mut(), |channel| channel.raw.0);
        let (entries, vector) =
            (entry_count(VERB, desc.entries)?, entry_count(VERB, desc.comp_vector)?);
        let context = self.context.0;
        self.add(|handle| {
            let cq_context = as_context(handle);
            let cq = if desc.timestamps || parent.is_some() {
                let mut wc_flags = IBV_WC_STANDARD_FLAGS;
                if desc.timestamps {
                    wc_flags |= IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
                    // On mlx4 the timestamp replaces these two fields, so its `create_cq` refuses
                    // them.
                    if self.driver.kind == Kind::Mlx4 {
                        wc_flags &= !(IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_SL);
                    }
                }
                let mut c = ibv_cq_init_attr_ex {
                    cqe: desc.entries,
                    cq_context,
                    channel,
                    comp_vector: desc.comp_vector,
                    wc_flags,
                    comp_mask: u32::from(parent.is_some()) * IBV_CQ_INIT_ATTR_MASK_PD,
                    flags: 0,
                    parent_domain: parent.as_ref().map_or(null_mut(), |pd| pd.raw.0),
                };
                // SAFETY: the channel and the domain are held. An `ibv_cq_ex` starts as an
                // `ibv_cq`.
                unsafe {
                    let create = VERB.provided(extended!(context, create_cq_ex))?;
                    VERB.create(|| create(context, &mut c).cast())
                }
            } else {
                let create = self.lib.ibv_create_cq;
                // SAFETY: the channel is held.
                VERB.create(|| unsafe { create(context, entries, cq_context, channel, vector) })
            };
            let cq = cq.map_err(explain_memlock(u64::from(desc.entries) * CQE_BYTES))?;
            // SAFETY: the CQ has just been created.
            let info = CqInfo::new(handle, unsafe { (*cq).cqe } as u32);
            let backlog = (self.driver.kind == Kind::Efa).then(Mutex::default);
            Ok((Cq { raw: Ptr(cq), timestamps: desc.timestamps, backlog }, info))
        })
    }

    pub(super) fn resize(&self, cq: CqHandle, entries: u32) -> Result<u32> {
        const VERB: Verb =
            Verb("resize_cq", "the size must hold its completions, and be from 1 to max_cqe");
        let cq = self.get_mut(VERB, cq)?;
        // When the kernel refuses, `bnxt_re_resize_cq` frees the ring that is still in use.
        if self.driver.kind == Kind::BnxtRe {
            let why = "cannot resize a CQ safely; create the CQ with the size that it will need";
            return Err(self.driver.unsupported(VERB, why));
        }
        // SAFETY: the CQ is held.
        unsafe {
            VERB.status((self.lib.ibv_resize_cq)(cq.raw.0, entry_count(VERB, entries)?))
                .map_err(explain_memlock(u64::from(entries) * CQE_BYTES))?;
            Ok((*cq.raw.0).cqe as u32)
        }
    }

    pub(super) fn arm(&self, cq: CqHandle, solicited_only: bool) -> Result<()> {
        const VERB: Verb = Verb::plain("req_notify_cq");
        let cq = self.get(VERB, cq)?;
        // SAFETY: the CQ is held.
        VERB.status(unsafe {
            VERB.provided((*self.context.0).ops.req_notify_cq)?(cq.raw.0, solicited_only.into())
        })
    }

    #[inline]
    pub(super) fn poll(&self, cq: CqHandle, wcs: &mut [Wc]) -> Result<usize> {
        let cq = self.get(POLL, cq)?;
        let Some(mut backlog) = cq.backlog.as_ref().map(Mutex::lock) else {
            return self.poll_driver(&cq, wcs);
        };
        let saved = backlog.len().min(wcs.len());
        wcs.iter_mut().zip(backlog.drain(..saved)).for_each(|(wc, saved)| *wc = saved);
        let polled = self.poll_driver(&cq, &mut wcs[saved..]);
        polled.map(|polled| saved + polled).or_else(|_| poll_failed(saved))
    }

    /// Moves what the driver has in a CQ to the CQ's backlog, except the completions of `qp_num`.
    pub(super) fn drain_to_backlog(&self, cq: CqHandle, qp_num: u32) {
        let Ok(cq) = self.get(POLL, cq) else { return };
        let Some(mut backlog) = cq.backlog.as_ref().map(Mutex::lock) else { return };
        let mut wc = [Wc::default()];
        // SAFETY: the CQ is held.
        for _ in 0..unsafe { (*cq.raw.0).cqe } {
            match self.poll_driver(&cq, &mut wc) {
                Ok(0) => break,
                Ok(_) => backlog.extend(wc),
                // `efa_poll_sub_cq` fails once for each completion of a destroyed QP.
                Err(_) => {}
            }
        }
        backlog.retain(|wc| wc.qp_num != qp_num);
    }

    #[inline]
    fn poll_driver(&self, cq: &Cq, wcs: &mut [Wc]) -> Result<usize> {
        if cq.timestamps {
            // SAFETY: the CQ is held, and was made with these fields.
            return unsafe { poll_extended(cq.raw.0.cast(), wcs) };
        }
        // SAFETY: the context is open.
        let poll = POLL.provided(unsafe { (*self.context.0).ops.poll_cq })?;
        let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
        let mut filled = 0;
        for wcs in wcs.chunks_mut(BATCH) {
            // Drivers write only the fields that a completion has.
            batch[..wcs.len()].fill(MaybeUninit::zeroed());
            // SAFETY: the CQ is held, and the batch has room for that many.
            let got = unsafe { poll(cq.raw.0, wcs.len() as c_int, batch.as_mut_ptr().cast()) };
            let Ok(got) = usize::try_from(got) else { return poll_failed(filled) };
            for (wc, c) in wcs.iter_mut().zip(&batch).take(got) {
                // SAFETY: the entry was zeroed above.
                *wc = unsafe { c.assume_init_ref() }.into();
            }
            filled += got;
            if got < BATCH {
                break;
            }
        }
        Ok(filled)
    }
}

/// Returns the result of a poll that failed after `filled` completions, which must not be lost.
#[cold]
fn poll_failed(filled: usize) -> Result<usize> {
    if filled > 0 { Ok(filled) } else { Err(POLL.error(libc::EIO)) }
}

/// Polls through the `ibv_cq_ex` interface, which alone reports timestamps.
///
/// # Safety
///
/// The CQ is live, and was created with timestamps.
unsafe fn poll_extended(cq: *mut ibv_cq_ex, wcs: &mut [Wc]) -> Result<usize> {
    macro_rules! read {
        ($field:ident) => {
            (*cq).$field.map_or(0, |read| read(cq))
        };
    }
    if wcs.is_empty() {
        return Ok(0);
    }
    // SAFETY: the caller guarantees the CQ. Fields are read between the start and the end of a
    // poll, and most of them only on success.
    unsafe {
        let steps = (*cq).start_poll.zip((*cq).next_poll).zip((*cq).end_poll);
        let ((start, next), end) = POLL.provided(steps)?;
        match start(cq, &mut ibv_poll_cq_attr::default()) {
            0 => {}
            libc::ENOENT => return Ok(0),
            _ => return poll_failed(0),
        }
        let mut filled = 0;
        loop {
            let mut c = ibv_wc { wr_id: (*cq).wr_id, status: (*cq).status, ..Default::default() };
            (c.qp_num, c.vendor_err) = (read!(read_qp_num), read!(read_vendor_err));
            let mut timestamp = 0;
            if c.status == IBV_WC_SUCCESS {
                (c.opcode, c.wc_flags) = (read!(read_opcode), read!(read_wc_flags));
                (c.byte_len, c.imm_data) = (read!(read_byte_len), read!(read_imm_data));
                (c.src_qp, c.slid) = (read!(read_src_qp), read!(read_slid) as u16);
                (c.sl, c.dlid_path_bits) = (read!(read_sl), read!(read_dlid_path_bits));
                timestamp = read!(read_completion_ts);
            }
            wcs[filled] = (&c).into();
            wcs[filled].timestamp = timestamp;
            filled += 1;
            if filled == wcs.len() || next(cq) != 0 {
                end(cq);
                return Ok(filled);
            }
        }
    }
}

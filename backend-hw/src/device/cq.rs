//! Completion queues and their channels.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use softverbs_abi::c::*;
use softverbs_api::raw::*;
use softverbs_api::*;

use super::Device;
use super::object::{Channel, Cq, as_context, from_context};
use crate::driver::Ptr;
use crate::failure::{Verb, blame_memlock};
use crate::wait;

/// The most completions that one call of the driver fetches.
const BATCH: usize = 32;
/// The usual size of an entry, to tell whether a CQ is what passed the memlock limit.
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
            let raw = VERB.made((self.lib.ibv_create_comp_channel)(self.context.0))?;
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
                let timestamp = u64::from(desc.timestamps) * IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
                let mut c = ibv_cq_init_attr_ex {
                    cqe: desc.entries,
                    cq_context,
                    channel,
                    comp_vector: desc.comp_vector,
                    wc_flags: IBV_WC_STANDARD_FLAGS | timestamp,
                    comp_mask: u32::from(parent.is_some()) * IBV_CQ_INIT_ATTR_MASK_PD,
                    flags: 0,
                    parent_domain: parent.as_ref().map_or(null_mut(), |pd| pd.raw.0),
                };
                // SAFETY: the channel and the domain are held. An `ibv_cq_ex` starts as an `ibv_cq`.
                unsafe { VERB.provided(extended!(context, create_cq_ex))?(context, &mut c).cast() }
            } else {
                // SAFETY: the channel is held.
                unsafe { (self.lib.ibv_create_cq)(context, entries, cq_context, channel, vector) }
            };
            let cq = VERB.made(cq).map_err(blame_memlock(u64::from(desc.entries) * CQE_BYTES))?;
            // SAFETY: it has just been made.
            let info = CqInfo::new(handle, unsafe { (*cq).cqe } as u32);
            Ok((Cq { raw: Ptr(cq), timestamps: desc.timestamps }, info))
        })
    }

    pub(super) fn resize(&self, cq: CqHandle, entries: u32) -> Result<u32> {
        const VERB: Verb =
            Verb("resize_cq", "the size must hold its completions, and be from 1 to max_cqe");
        let cq = self.get_mut(VERB, cq)?;
        // SAFETY: the CQ is held.
        unsafe {
            VERB.status((self.lib.ibv_resize_cq)(cq.raw.0, entry_count(VERB, entries)?))
                .map_err(blame_memlock(u64::from(entries) * CQE_BYTES))?;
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
            let Ok(got) = usize::try_from(got) else { return stopped(filled) };
            for (wc, c) in wcs.iter_mut().zip(&batch).take(got) {
                // SAFETY: it was zeroed above.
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

/// The outcome of a poll that the driver broke off. Completions already taken must not be lost.
#[cold]
fn stopped(filled: usize) -> Result<usize> {
    if filled > 0 { Ok(filled) } else { Err(POLL.error(libc::EIO)) }
}

/// # Safety
///
/// The CQ is live, and was made with the standard fields and timestamps.
unsafe fn poll_extended(cq: *mut ibv_cq_ex, wcs: &mut [Wc]) -> Result<usize> {
    macro_rules! read {
        ($field:ident) => {
            (*cq).$field.map_or(0, |read| read(cq))
        };
    }
    if wcs.is_empty() {
        return Ok(0);
    }
    // SAFETY: the caller's promise. Fields are read between the start and the end of a poll, and
    // most of them only on success.
    unsafe {
        let steps = (*cq).start_poll.zip((*cq).next_poll).zip((*cq).end_poll);
        let ((start, next), end) = POLL.provided(steps)?;
        match start(cq, &mut ibv_poll_cq_attr::default()) {
            0 => {}
            libc::ENOENT => return Ok(0),
            _ => return stopped(0),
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

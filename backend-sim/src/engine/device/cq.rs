//! The verbs of completion queues and channels.

use std::sync::Arc;

use softverbs_api::raw::{CompChannelHandle, CqDesc, CqHandle, CqInfo, Wc};
use softverbs_api::{Result, WcStatus};

use super::Device;
use crate::engine::cq::{Arm, Channel, Cq, Cqe, Frees};
use crate::engine::errors::require;
use crate::engine::ring::{Purpose, Ring};
use crate::engine::table::Owner;
use crate::signal::Signal;
use crate::time::Time;

impl Device {
    pub fn create_comp_channel(&mut self, owner: Owner) -> Result<CompChannelHandle> {
        let channel = Channel { events: self.event_queue("a completion event"), users: 0 };
        let index = self.shared.channels.insert(owner, channel)?;
        Ok(CompChannelHandle(self.shared.channels.handle(index)))
    }

    pub fn destroy_comp_channel(&mut self, owner: Owner, channel: CompChannelHandle) -> Result<()> {
        let index = self.shared.channels.find(owner, channel.0)?;
        let users = self.shared.channels[index].users;
        require!(users == 0, else Busy, "the completion channel is in use by {users} CQs");
        self.shared.channels.remove(index);
        Ok(())
    }

    pub fn channel_signal(&self, owner: Owner, channel: CompChannelHandle) -> Result<Arc<Signal>> {
        let channels = &self.shared.channels;
        Ok(channels[channels.find(owner, channel.0)?].events.signal.clone())
    }

    pub fn get_cq_event(
        &mut self,
        owner: Owner,
        channel: CompChannelHandle,
    ) -> Result<Option<CqHandle>> {
        let index = self.shared.channels.find(owner, channel.0)?;
        Ok(self.shared.channels[index].events.pop())
    }

    /// A CQ holds exactly what was asked for, though hardware may round up.
    fn cq_ring(&self, entries: u32, parent_domain: Option<u32>) -> Result<Ring<Cqe>> {
        let most = self.config().limits.max_cqe;
        require!((1..=most).contains(&entries), "a CQ has 1 to {most} entries, not {entries}");
        Ring::new(entries, parent_domain.map_or(&None, |pd| &self.pds[pd].allocator), Purpose::Cq)
    }

    pub fn create_cq(&mut self, owner: Owner, desc: &CqDesc) -> Result<CqInfo> {
        let vector = desc.comp_vector;
        require!(
            vector == 0,
            "there is no completion vector {vector}; the device has only vector 0"
        );
        let channel = desc.channel.map(|it| self.shared.channels.find(owner, it.0)).transpose()?;
        let parent_domain = desc.parent_domain.map(|it| self.pds.find(owner, it.0)).transpose()?;
        require!(
            parent_domain.is_none_or(|pd| self.pds[pd].parent.is_some()),
            "a CQ takes a parent domain, and this is a plain PD"
        );
        let (entries, timestamps) = (self.cq_ring(desc.entries, parent_domain)?, desc.timestamps);
        let cq = Cq {
            entries,
            channel,
            parent_domain,
            arm: Arm::None,
            timestamps,
            broken: false,
            lost: Vec::new(),
            users: 0,
        };
        let index = self.shared.cqs.insert(owner, cq)?;
        if let Some(channel) = channel {
            self.shared.channels[channel].users += 1;
        }
        if let Some(pd) = parent_domain {
            self.pds[pd].users += 1;
        }
        Ok(CqInfo::new(CqHandle(self.shared.cqs.handle(index)), desc.entries))
    }

    pub fn destroy_cq(&mut self, owner: Owner, handle: CqHandle) -> Result<()> {
        let dev = &mut self.shared;
        let index = dev.cqs.find(owner, handle.0)?;
        let users = dev.cqs[index].users;
        require!(users == 0, else Busy, "the CQ is in use by {users} work queues");
        let cq = dev.cqs.remove(index);
        dev.forget_events(owner, softverbs_api::raw::Element::Cq(handle));
        if let Some(channel) = cq.channel {
            dev.channels[channel].users -= 1;
            dev.channels[channel].events.retain(|event| *event != handle);
        }
        if let Some(pd) = cq.parent_domain {
            self.pds[pd].users -= 1;
        }
        Ok(())
    }

    pub fn resize_cq(&mut self, owner: Owner, cq: CqHandle, entries: u32) -> Result<u32> {
        let index = self.shared.cqs.find(owner, cq.0)?;
        let cq = &self.shared.cqs[index];
        let held = cq.entries.len();
        require!(
            entries >= held,
            "the CQ holds {held} completions, which do not fit {entries} entries"
        );
        let ring = self.cq_ring(entries, cq.parent_domain)?;
        self.shared.cqs[index].entries.move_into(ring);
        Ok(entries)
    }

    #[inline]
    pub fn poll_cq(&mut self, owner: Owner, cq: CqHandle, wcs: &mut [Wc]) -> Result<usize> {
        let index = self.shared.cqs.find(owner, cq.0)?;
        for (count, wc) in wcs.iter_mut().enumerate() {
            let Some(cqe) = self.shared.cqs[index].entries.pop() else { return Ok(count) };
            *wc = cqe.wc;
            match cqe.frees {
                Frees::Send(slots) => self.qps[cqe.qp].sq.occupied -= slots,
                Frees::Recv => self.qps[cqe.qp].rq.occupied -= 1,
                Frees::Srq(srq) => self.shared.srqs[srq].queue.occupied -= 1,
            }
        }
        Ok(wcs.len())
    }

    /// Removes completions that have not been polled, as ConnectX drivers do with those of a QP that
    /// is reset or destroyed.
    pub(super) fn purge_cq(&mut self, index: u32, unwanted: impl Fn(&Cqe) -> bool) {
        let dev = &mut self.shared;
        let mut keep = |cqe: &Cqe| {
            if let (true, Frees::Srq(srq)) = (unwanted(cqe), cqe.frees) {
                dev.srqs[srq].queue.occupied -= 1;
            }
            !unwanted(cqe)
        };
        dev.late.retain(|(_, cq, cqe)| *cq != index || keep(cqe));
        dev.cqs[index].lost.retain(&mut keep);
        dev.cqs[index].entries.retain(keep);
    }

    pub fn req_notify_cq(
        &mut self,
        owner: Owner,
        cq: CqHandle,
        solicited_only: bool,
    ) -> Result<()> {
        let index = self.shared.cqs.find(owner, cq.0)?;
        // The worst moment for a held completion is between the last poll and this call.
        self.shared.release_late(Time(u64::MAX));
        self.settle();
        let cq = &mut self.shared.cqs[index];
        cq.arm = cq.arm.max(if solicited_only { Arm::Solicited } else { Arm::Any });
        Ok(())
    }

    pub fn explain_cq(&self, owner: Owner, cq: CqHandle) -> Result<Option<String>> {
        let cq = &self.shared.cqs[self.shared.cqs.find(owner, cq.0)?];
        let size = cq.entries.capacity();
        Ok(cq.broken.then(|| format!("the CQ overran its {size} entries, and takes no more")))
    }

    pub fn explain(&self, wc: &Wc) -> Option<String> {
        self.shared
            .causes
            .get(wc.vendor_err)
            .filter(|_| wc.status != WcStatus::SUCCESS)
            .map(Into::into)
    }
}

//! Creating, changing and destroying the objects of the QP machine.

use std::rc::Rc;
use std::sync::Arc;

use libc::{EBUSY, EINVAL};
use softverbs_api::raw::*;
use softverbs_api::{
    Access, AhAttr, FlowAttr, FlowSpec, Masked, MwType, QpCap, QpState, QpType, SendOps, SrqAttr,
};

use super::memory::Region;
use super::model::{Qp, Side};
use super::steps::{Backing, QPS, QpConfig, REGION_LEN, REGIONS};
use super::{Run, table};
use crate::guarded::{GuardedMemory, pattern};
use crate::harness::{Endpoint, Harness};
use crate::quirk::Quirk;
use crate::verdict::{Verdict, agree};

/// A CQ has more entries than all the queues of a side together.
const CQ_SIZE: u32 = 96;
const SRQ_DEPTH: u32 = 7;

/// One side's context, with the objects that last for the whole run.
pub(super) struct Device {
    /// The context is declared first, so that it closes before the memory is freed.
    pub verbs: Arc<dyn Verbs>,
    pub endpoint: Endpoint,
    pub path: AhAttr,
    /// All queues belong to the first PD.
    pds: [PdHandle; 2],
    pub channel: CompChannelHandle,
    pub cqs: [CqHandle; 2],
    pub srqs: [Option<SrqHandle>; 2],
    xrcd: Option<XrcdHandle>,
    pub ah: AhHandle,
    pub buffers: [GuardedMemory; REGIONS],
    /// The device memory that backs a region in place of its buffer.
    pub dms: [Option<DmHandle>; REGIONS],
    /// The keys and address that each region had when it was last deregistered.
    pub stale: [Option<MrInfo>; REGIONS],
    /// The rkey that the latest bind of each window asked for.
    pub window_keys: [u32; 2],
    pub ever_armed: bool,
}

impl Device {
    pub fn new(
        harness: &Harness<'_>,
        endpoint: &Endpoint,
        peer: &Endpoint,
        side: &mut Side,
    ) -> Verdict<Self> {
        let (verbs, has) = (endpoint.open()?, |feature| !harness.avoided().has(feature));
        let (pds, channel) = ([verbs.alloc_pd()?, verbs.alloc_pd()?], verbs.create_comp_channel()?);
        let cq = || verbs.create_cq(&CqDesc::new(CQ_SIZE).channel(channel)).map(|cq| cq.handle);
        let cqs = [cq()?, cq()?];
        let xrcd = has(Quirk::Xrc).then(|| verbs.open_xrcd(&XrcdDesc::default())).transpose()?;
        let plain = SrqDesc::new(pds[0], SrqAttr::new(SRQ_DEPTH, 2));
        let descs = [has(Quirk::Srq).then_some(plain), xrcd.map(|xrcd| plain.xrc((xrcd, cqs[1])))];
        let mut srqs = [None; 2];
        for (index, desc) in descs.iter().enumerate() {
            let Some(info) = desc.map(|desc| verbs.create_srq(&desc)).transpose()? else {
                continue;
            };
            let srq = &mut side.srqs[index];
            (srq.size, srq.max_sge, srq.num) = (
                harness.usable_depth(SRQ_DEPTH, info.attr.max_wr),
                info.attr.max_sge,
                info.srq_num.unwrap_or(0),
            );
            srqs[index] = Some(info.handle);
        }
        for (window, mw_type) in side.memory.windows.iter_mut().zip([MwType::Type1, MwType::Type2])
        {
            if has(Quirk::Windows)
                && let Some(allocated) = harness.unless_unsupported(verbs.alloc_mw(pds[0], mw_type))
            {
                let (handle, rkey) = allocated?;
                (window.handle, window.rkey) = (Some(handle), rkey);
            }
        }
        side.port_mtu = endpoint.port.active_mtu.bytes();
        let path = endpoint.path_to(peer);
        Ok(Self {
            ah: verbs.create_ah(pds[0], &path)?,
            verbs,
            endpoint: endpoint.clone(),
            path,
            pds,
            channel,
            cqs,
            srqs,
            xrcd,
            buffers: std::array::from_fn(|_| {
                GuardedMemory::new(REGION_LEN, !harness.is_simulated())
            }),
            dms: [None; REGIONS],
            stale: [None; REGIONS],
            window_keys: side.memory.windows.each_ref().map(|window| window.rkey),
            ever_armed: false,
        })
    }
}

/// Returns whether a region may have these rights. Remote writes and atomics require local writes.
fn is_valid_access(access: Access) -> bool {
    access.contains(Access::LOCAL_WRITE)
        || !access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
}

impl Run<'_> {
    pub(super) fn create(&mut self, qp: usize, mut config: QpConfig) -> Verdict {
        self.destroy(qp)?;
        let (qp_type, harness) = (config.qp_type, self.harness);
        let allowed = self.predict(|model| {
            model.quirks.note(Quirk::Xrc, matches!(qp_type, QpType::XrcSend | QpType::XrcRecv));
            model.quirks.note(Quirk::Varies, qp_type == QpType::RawPacket);
            model.quirks.note(Quirk::Srq, config.srq);
        });
        if allowed.is_none() || self.handles[qp].is_some() {
            return Ok(());
        }
        let mut operations = table::operations(qp_type);
        if harness.is_hardware() {
            operations -= SendOps::ATOMIC_WRITE | SendOps::BIND_MW | SendOps::LOCAL_INV;
        }
        config.extended = config.extended.map(|ops| ops & operations).filter(|ops| !ops.is_empty());
        let (serial, device) = (self.next_serial(), &self.devices[qp % 2]);
        let cap = QpCap::new(config.depth, config.depth)
            .max_send_sge(2)
            .max_recv_sge(2)
            .max_inline_data(64);
        let mut desc = QpDesc::new(qp_type, cap).sq_sig_all(config.signal_all);
        if qp_type == QpType::XrcRecv {
            desc.xrcd = device.xrcd;
        } else {
            desc = desc
                .pd(device.pds[0])
                .send_cq(device.cqs[0])
                .recv_cq(device.cqs[usize::from(!config.one_cq)]);
            (desc.srq, desc.send_ops) = (device.srqs[0].filter(|_| config.srq), config.extended);
        }
        // No capability flag tells whether a device has UC or extended QPs.
        let Some(created) = harness.unless_unsupported(device.verbs.create_qp(&desc)) else {
            return Ok(());
        };
        let QpInfo { handle, qp_num: num, mut cap, .. } = created?;
        for depth in [&mut cap.max_send_wr, &mut cap.max_recv_wr] {
            *depth = harness.usable_depth(config.depth, *depth);
        }
        let flow = (qp_type == QpType::RawPacket).then(|| {
            let dst =
                Masked { value: [qp as u8, 0, 0, 0, 0, 0], mask: [QPS as u8 - 1, 0, 0, 0, 0, 0] };
            let (src, ether_type, vlan) = Default::default();
            device.verbs.create_flow(
                handle,
                &FlowAttr::new(device.path.port, [FlowSpec::Eth { dst, src, ether_type, vlan }]),
            )
        });
        (self.handles[qp], self.numbers[qp]) = (Some((handle, flow.transpose()?)), num);
        let (attr, sends, receives, unreported, draining, raised_comm_est) = Default::default();
        let state = QpState::Reset;
        self.model.qps[qp] = Some(Qp {
            config,
            cap,
            num,
            serial,
            state,
            attr,
            sends,
            receives,
            unreported,
            posted: 0,
            draining,
            raised_comm_est,
        });
        self.check()
    }

    pub(super) fn destroy(&mut self, qp: usize) -> Verdict {
        if self.handles[qp].is_some() && self.predict(|model| model.destroy(qp)).is_some() {
            self.destroy_on_device(qp)?;
            self.check()?;
        }
        Ok(())
    }

    fn destroy_on_device(&mut self, qp: usize) -> Verdict {
        let (Some((handle, flow)), verbs) = (self.handles[qp].take(), &self.devices[qp % 2].verbs)
        else {
            return Ok(());
        };
        flow.map(|flow| verbs.destroy_flow(flow)).transpose()?;
        Ok(verbs.destroy_qp(handle)?)
    }

    pub(super) fn register(
        &mut self,
        side: usize,
        region: usize,
        backing: Backing,
        access: Access,
        other_pd: bool,
    ) -> Verdict {
        self.deregister(side, region)?;
        let allowed = self.predict(|model| {
            model.quirks.note(Quirk::OnDemand, backing == Backing::OnDemand);
            model.quirks.note(Quirk::DeviceMemory, backing == Backing::Device);
            model.quirks.note(Quirk::Varies, backing == Backing::ZeroBased);
        });
        if allowed.is_none() || self.model.sides[side].memory.regions[region].is_some() {
            return Ok(());
        }
        let contents = pattern(self.next_serial() as usize, REGION_LEN);
        let device = &mut self.devices[side];
        let (verbs, pd) = (&*device.verbs, device.pds[usize::from(other_pd)]);
        device.dms[region].take().map(|dm| verbs.free_dm(dm)).transpose()?;
        let access = match backing {
            Backing::ZeroBased => access | Access::ZERO_BASED,
            Backing::Device => (access | Access::ZERO_BASED) - Access::MW_BIND,
            Backing::OnDemand if verbs.query_device()?.odp.explicit => access | Access::ON_DEMAND,
            _ => access,
        };
        let info = if backing == Backing::Device {
            let dm = *device.dms[region].insert(verbs.alloc_dm(REGION_LEN, 3)?);
            verbs.memcpy_to_dm(dm, 0, contents)?;
            verbs.reg_dm_mr(pd, dm, 0, REGION_LEN, access)
        } else {
            device.buffers[region].write(contents);
            device.buffers[region].register(verbs, pd, access, backing == Backing::Shared)
        };
        let errnos: &[i32] = if is_valid_access(access) { &[] } else { &[EINVAL] };
        let is_optional = matches!(backing, Backing::OnDemand | Backing::Device);
        let info = if is_optional { self.harness.unless_unsupported(info) } else { Some(info) };
        let info = info.map_or(Ok(None), |info| agree(info, errnos))?;
        let memory = &mut self.model.sides[side].memory;
        memory.regions[region] = info.map(|info| Region { info, access, other_pd });
        memory.bytes[region] = Rc::new(contents.to_vec());
        Ok(())
    }

    pub(super) fn deregister(&mut self, side: usize, region: usize) -> Verdict {
        let memory = &self.model.sides[side].memory;
        let (Some(Region { info, .. }), busy) = (memory.regions[region], memory.has_window(region))
        else {
            return Ok(());
        };
        let allowed = self.predict(|model| {
            model.quirks.note(Quirk::Varies, busy);
            model.sides[side].memory.regions[region].take_if(|_| !busy);
        });
        if allowed.is_some() {
            let device = &mut self.devices[side];
            agree(device.verbs.dereg_mr(info.handle), if busy { &[EBUSY] } else { &[] })?;
            device.stale[region] = Some(info);
        }
        self.check()
    }

    pub(super) fn reregister(
        &mut self,
        side: usize,
        region: usize,
        access: Access,
        other_pd: bool,
    ) -> Verdict {
        let memory = &self.model.sides[side].memory;
        let Some(old) = memory.regions[region] else { return Ok(()) };
        let access = access | old.access & (Access::ZERO_BASED | Access::ON_DEMAND);
        let open = memory.has_window(region) || self.devices[side].dms[region].is_some();
        let allowed = self.predict(|model| {
            model.quirks.note(Quirk::Varies, true);
            model.quirks.note(Quirk::Open, open);
            if is_valid_access(access) {
                model.sides[side].memory.regions[region] = Some(Region { access, other_pd, ..old });
            }
        });
        if allowed.is_some() {
            let device = &self.devices[side];
            let change = MrChange::default().access(access).pd(device.pds[usize::from(other_pd)]);
            // SAFETY: the region keeps its memory, which outlives the context.
            let info = unsafe { device.verbs.rereg_mr(old.info.handle, &change) };
            let info = agree(info, if is_valid_access(access) { &[] } else { &[EINVAL] })?;
            ensure!(
                info.is_none_or(|info| info == old.info),
                "the region became {info:?}, from {old:?}"
            );
        }
        self.check()
    }

    pub(super) fn arm(&mut self, side: usize, cq: usize, solicited_only: bool) -> Verdict {
        let allowed = self.predict(|model| {
            let cq = &mut model.sides[side].cqs[cq];
            // Some devices raise an event for a completion that was there before the CQ was armed.
            model.quirks.note(Quirk::Varies, !cq.pending.is_empty());
            cq.armed = Some(solicited_only && cq.armed != Some(false));
        });
        let device = &mut self.devices[side];
        device.ever_armed = true;
        Ok(allowed
            .map_or(Ok(()), |()| device.verbs.req_notify_cq(device.cqs[cq], solicited_only))?)
    }

    pub(super) fn resize_cq(&mut self, side: usize, cq: usize, too_small: bool) -> Verdict {
        let held =
            self.model.sides[side].cqs[cq].pending.iter().filter(|pending| !pending.orphan).count()
                as u32;
        let too_small = too_small && held > 1;
        // A real device rounds the size up.
        if self.predict(|model| model.quirks.note(Quirk::Varies, too_small)).is_some() {
            let size = if too_small { held - 1 } else { CQ_SIZE + self.next_serial() as u32 % 64 };
            let device = &self.devices[side];
            let resized = device.verbs.resize_cq(device.cqs[cq], size);
            let Some(resized) = self.harness.unless_unsupported(resized) else {
                return self.check();
            };
            let given = agree(resized, if too_small { &[EINVAL] } else { &[] })?;
            ensure!(
                given.is_none_or(|given| given >= size),
                "a CQ of {size} was asked for, and {given:?} given"
            );
        }
        self.check()
    }

    pub(super) fn limit_srq(&mut self, qp: usize, limit: u32) -> Verdict {
        let (Some(index), device) =
            (self.model.qps[qp].as_ref().and_then(Qp::srq), &self.devices[qp % 2])
        else {
            return Ok(());
        };
        let (Some(handle), srq) = (device.srqs[index], &mut self.model.sides[qp % 2].srqs[index])
        else {
            return Ok(());
        };
        // A device may raise the event at once if the SRQ is already under its new limit.
        if (srq.receives.len() as u32 + 1..=srq.size).contains(&limit) {
            return Ok(());
        }
        let errnos: &[i32] = if limit > srq.size { &[EINVAL] } else { &[] };
        let modified = device.verbs.modify_srq(handle, None, Some(limit));
        let Some(modified) = self.harness.unless_unsupported(modified) else { return Ok(()) };
        if agree(modified, errnos)?.is_some() {
            srq.limit = limit;
        }
        let now = device.verbs.query_srq(handle)?.limit;
        ensure!(now == srq.limit, "the SRQ's limit is {now}, and the model's {}", srq.limit);
        Ok(())
    }

    /// Destroys every object, which succeeds only if no reference count has leaked.
    pub(super) fn tear_down(&mut self) -> Verdict {
        for (device, side) in self.devices.iter().zip(&self.model.sides) {
            let mut windows = side.memory.windows.iter().filter_map(|it| it.handle);
            windows.try_for_each(|it| device.verbs.dealloc_mw(it))?;
        }
        (0..QPS).try_for_each(|qp| self.destroy_on_device(qp))?;
        for (device, side) in self.devices.iter().zip(&self.model.sides) {
            let (verbs, memory) = (&device.verbs, &side.memory);
            // On InfiniBand an address handle may exist only in user space, and not keep its PD busy.
            let has_region = memory.regions.iter().flatten().any(|it| !it.other_pd);
            if has_region || device.srqs[0].is_some() || !self.harness.is_hardware() {
                agree(verbs.dealloc_pd(device.pds[0]), &[EBUSY])?;
            }
            memory.regions.iter().flatten().try_for_each(|it| verbs.dereg_mr(it.info.handle))?;
            device.dms.iter().flatten().try_for_each(|it| verbs.free_dm(*it))?;
            device.srqs.iter().flatten().try_for_each(|it| verbs.destroy_srq(*it))?;
            device.xrcd.iter().try_for_each(|it| verbs.close_xrcd(*it))?;
            device.cqs.iter().try_for_each(|it| verbs.destroy_cq(*it))?;
            verbs.destroy_comp_channel(device.channel)?;
            verbs.destroy_ah(device.ah)?;
            device.pds.iter().try_for_each(|it| verbs.dealloc_pd(*it))?;
        }
        Ok(())
    }
}

//! Comparing the device's states, events, completions and memory with the model's.

use std::time::Duration;

use softverbs_api::raw::{Element, Wc};
use softverbs_api::{AsyncEventKind, QpAttrMask as M, QpType, WcFlags, WcOpcode, WcStatus};

use super::Run;
use super::model::EventSource;
use super::steps::{QPS, REGION_LEN, REGIONS};
use crate::quirk::Quirk;
use crate::verdict::Verdict;

/// In a simulation, this much time covers an ACK timeout or an RNR wait with all its retries.
const SIMULATED_STEP_TIME: Duration = Duration::from_micros(700);

/// A real device may give these statuses for a request that the model calls invalid, such as one
/// for which the responder's QP lacks the right or the XRC SRQ.
const OTHER_REFUSALS: [WcStatus; 2] = [WcStatus::REM_ACCESS_ERR, WcStatus::REM_INV_RD_REQ_ERR];

/// The result of a comparison. `Ok(Some(_))` describes a difference that time may yet remove, and
/// `Err` one that it cannot.
type Mismatch = Verdict<Option<String>>;

/// Returns the fields that are defined for a completion of this status and opcode.
fn defined(wc: &Wc) -> impl PartialEq + std::fmt::Debug + use<> {
    let has_len = wc.opcode.is_recv()
        || [WcOpcode::RDMA_READ, WcOpcode::COMP_SWAP, WcOpcode::FETCH_ADD].contains(&wc.opcode);
    let flags = if wc.opcode.is_recv() { wc.flags } else { WcFlags::empty() };
    let value = flags.intersects(WcFlags::WITH_IMM | WcFlags::WITH_INV).then_some(wc.imm_or_rkey);
    let success = (
        wc.opcode,
        has_len.then_some(wc.byte_len),
        flags,
        value,
        flags.contains(WcFlags::GRH).then_some(wc.src_qp),
    );
    (wc.status, wc.qp_num, (wc.status == WcStatus::SUCCESS).then_some(success))
}

impl Run<'_> {
    /// Waits until the device has finished the latest step, and compares it with the model.
    pub(super) fn check(&mut self) -> Verdict {
        let busy = std::mem::take(&mut self.model.busy);
        if busy {
            self.await_idle()?;
        }
        self.compare(busy)?;
        if busy {
            self.model.sides.iter_mut().for_each(|side| side.memory.undefined.clear());
        }
        Ok(())
    }

    /// Waits until the device has done all that it can, so that the next step races with nothing.
    fn await_idle(&mut self) -> Verdict {
        let executed = std::mem::take(&mut self.model.executed);
        if self.harness.is_simulated() {
            // Under a floor on ACK timeouts, the step and the RNR wait are both 512 times as long.
            let scale = if self.harness.settings.is_slow() { 512 } else { 1 };
            return Ok(self.devices[0].endpoint.host.sleep(scale * SIMULATED_STEP_TIME)?);
        }
        // The emulator shows its progress in the PSN that each responder expects, so completions
        // can stay in their CQs. On any other device only a completion shows that a request has
        // ended, and its buffer is not defined until that completion has been polled.
        if executed && !self.harness.is_emulated() {
            self.poll_all()?;
        }
        self.compare(true)?;
        self.barrier.as_ref().map_or(Ok(()), |barrier| barrier.wait(self.harness))
    }

    /// Waits for the states and events that the model predicts. After a step that left the device
    /// `busy`, it also waits for the CQ notifications and the contents of memory.
    fn compare(&mut self, busy: bool) -> Verdict {
        let (harness, host) = (self.harness, self.devices[0].endpoint.host.clone());
        harness.eventually(&host, || self.compare_qps())?;
        for side in 0..2 {
            if busy || !self.model.sides[side].events.is_empty() {
                harness.eventually(&host, || self.compare_events(side))?;
            }
            if busy {
                harness.eventually(&host, || self.compare_notifications(side))?;
                harness.eventually(&host, || self.compare_memory(side))?;
            }
        }
        Ok(())
    }

    fn compare_qps(&self) -> Mismatch {
        // Real devices round some values, report others that were never set, and hide access flags
        // that cannot yet be used.
        let compared = match self.harness.is_hardware() {
            true => M::empty(),
            false => {
                M::all()
                    - M::STATE
                    - M::CUR_STATE
                    - M::SQ_PSN
                    - M::RQ_PSN
                    - M::CAP
                    - M::EN_SQD_ASYNC_NOTIFY
            }
        };
        for index in 0..QPS {
            let (Some(qp), Some((handle, _))) = (&self.model.qps[index], self.handles[index])
            else {
                continue;
            };
            let attr = self.devices[index % 2].verbs.query_qp(handle)?;
            if attr.state != Some(qp.state) {
                let completions = self.model.sides[index % 2].cqs.iter().flat_map(|cq| &cq.pending);
                let ended =
                    completions.filter(|pending| pending.serial == qp.serial && !pending.orphan);
                let ended: Vec<_> =
                    ended.map(|pending| (pending.wc.wr_id, pending.wc.status)).collect();
                let (theirs, ours) = (attr.state, qp.state);
                return Ok(Some(format!(
                    "QP {index} is in {theirs:?}, and the model's in {ours} after {ended:?}"
                )));
            }
            let is_responder =
                matches!(qp.config.qp_type, QpType::Rc | QpType::XrcRecv) && qp.can_receive();
            if is_responder && self.harness.is_emulated() && attr.rq_psn != qp.attr.rq_psn {
                let (theirs, ours) = (attr.rq_psn, qp.attr.rq_psn);
                return Ok(Some(format!(
                    "QP {index} expects PSN {theirs:?}, and the model's {ours:?}"
                )));
            }
            let (theirs, ours) = (attr.only(compared), qp.attr.only(compared));
            ensure!(theirs == ours, "QP {index} has {theirs:?}, and the model's {ours:?}");
        }
        Ok(None)
    }

    fn compare_events(&mut self, side: usize) -> Mismatch {
        let (device, pending) = (&self.devices[side], &mut self.model.sides[side].events);
        let ignore_qps = self.harness.avoided().has(Quirk::QpEvents);
        pending.retain(|(kind, about)| {
            !ignore_qps
                || *kind == AsyncEventKind::SQ_DRAINED
                || matches!(about, EventSource::Srq(_))
        });
        while let Some(event) = device.verbs.get_async_event()? {
            let element = |about: EventSource| match about {
                EventSource::Qp(qp) => self.handles[qp].map(|handles| Element::Qp(handles.0)),
                EventSource::Srq(srq) => device.srqs[srq].map(Element::Srq),
            };
            // The responder's event follows the requester's status, which may be in `OTHER_REFUSALS`.
            let fits = |kind: AsyncEventKind| {
                kind == event.kind
                    || self.harness.is_hardware()
                        && (kind, event.kind)
                            == (AsyncEventKind::QP_REQ_ERR, AsyncEventKind::QP_ACCESS_ERR)
            };
            match pending
                .iter()
                .position(|(kind, about)| fits(*kind) && element(*about) == Some(event.element))
            {
                Some(at) => drop(pending.remove(at)),
                None if ignore_qps && matches!(event.element, Element::Qp(_)) => {}
                None => fail!("side {side} got {event:?}, and the model has {pending:?}"),
            }
        }
        Ok((!pending.is_empty()).then(|| format!("side {side} never got the events {pending:?}")))
    }

    fn compare_notifications(&mut self, side: usize) -> Mismatch {
        let (device, cqs) = (&self.devices[side], &mut self.model.sides[side].cqs);
        while device.ever_armed
            && let Some(handle) = device.verbs.get_cq_event(device.channel)?
        {
            let cq = usize::from(handle == device.cqs[1]);
            ensure!(
                std::mem::take(&mut cqs[cq].notified),
                "CQ {cq} of side {side} raised an event that the model does not"
            );
        }
        Ok(cqs
            .iter()
            .position(|cq| cq.notified)
            .map(|cq| format!("CQ {cq} of side {side} never raised its event")))
    }

    fn compare_memory(&mut self, side: usize) -> Mismatch {
        let (device, memory) = (&self.devices[side], &mut self.model.sides[side].memory);
        for region in 0..REGIONS {
            let Some(mut bytes) = device.buffers[region].read() else {
                fail!("a byte beside region {region} of side {side} has changed")
            };
            device.dms[region]
                .map(|dm| device.verbs.memcpy_from_dm(dm, 0, &mut bytes))
                .transpose()?;
            for extent in memory.undefined.clone().into_iter().filter(|extent| extent.0 == region) {
                memory.store(extent.clone(), &bytes[extent.1]);
            }
            let ours = &memory.bytes[region];
            if bytes != **ours {
                let at = (0..REGION_LEN).find(|at| bytes[*at] != ours[*at]).unwrap_or(0);
                return Ok(Some(format!(
                    "region {region} of side {side} differs from the model's, from byte {at}"
                )));
            }
        }
        Ok(None)
    }

    /// Takes all the completions that the model predicts, from every CQ.
    pub(super) fn poll_all(&mut self) -> Verdict {
        (0..4).try_for_each(|index| self.poll(index % 2, index / 2, usize::MAX))
    }

    /// Polls up to `most` completions and compares them with the model's. The completions of one
    /// work queue must come in order.
    pub(super) fn poll(&mut self, side: usize, cq: usize, most: usize) -> Verdict {
        let (harness, device, pending) =
            (self.harness, &self.devices[side], &mut self.model.sides[side].cqs[cq].pending);
        let mut left = most;
        harness.eventually(&device.endpoint.host, || {
            let mut wcs = [Wc::default(); 4];
            while left > 0 {
                let count = device.verbs.poll_cq(device.cqs[cq], &mut wcs[..left.min(4)])?;
                if count == 0 {
                    let missing = pending
                        .iter()
                        .find(|pending| !pending.orphan)
                        .map(|pending| format!("{:?} never came", pending.wc));
                    pending.retain(|_| missing.is_some());
                    return Ok(missing);
                }
                for wc in &wcs[..count] {
                    harness.record_completion(wc);
                    let Some(at) = pending.iter().position(|pending| pending.wc.wr_id == wc.wr_id)
                    else {
                        fail!("the model has no completion {wc:?}: {:?}", device.verbs.explain(wc))
                    };
                    let it = pending.remove(at);
                    let earlier = pending[..at].iter().find(|pending| {
                        !pending.orphan && (pending.serial, pending.queue) == (it.serial, it.queue)
                    });
                    ensure!(earlier.is_none(), "request {} completed before {earlier:?}", wc.wr_id);
                    let mut got = *wc;
                    // A device may or may not set this flag on the receive of a connected QP.
                    got.flags -= WcFlags::GRH - it.wc.flags;
                    if harness.is_hardware()
                        && it.wc.status == WcStatus::REM_INV_REQ_ERR
                        && OTHER_REFUSALS.contains(&got.status)
                    {
                        got.status = it.wc.status;
                    }
                    let (got, wanted) = (defined(&got), defined(&it.wc));
                    ensure!(
                        got == wanted,
                        "request {} ended {got:?}, and the model's {wanted:?}: {:?}",
                        wc.wr_id,
                        device.verbs.explain(wc)
                    );
                    left -= usize::from(!it.orphan);
                }
            }
            Ok(None)
        })
    }
}

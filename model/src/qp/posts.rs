//! Turning steps into work requests.

use softverbs_api::raw::{BadWr, MwBind, RecvWr, SendOp, SendWr, Sge, Target};
use softverbs_api::{Access, QpType, RemoteAddr, SendFlags};

use super::model::{Errnos, Receive, Work};
use super::steps::{Flaw, Op, REGION_LEN, RemoteTarget, Request, Span};
use super::{Run, table};
use crate::guarded::pattern;
use crate::quirk::Quirk;
use crate::verdict::{Verdict, agree};

const UNKNOWN_KEY: u32 = 0x00de_ad00;

/// Returns `rkey` with its low byte incremented.
fn next_key(rkey: u32) -> u32 {
    rkey & !0xff | rkey.wrapping_add(1) & 0xff
}

/// Returns an address for `len` bytes within the `size` bytes at `start`, or just outside them if
/// `flaw` says so.
fn address(start: u64, size: usize, offset: usize, len: usize, flaw: Option<Flaw>) -> u64 {
    match flaw {
        Some(Flaw::PastTheEnd) => (start + size as u64 + 1).wrapping_sub(len.max(1) as u64),
        Some(Flaw::BeforeTheStart) => start.wrapping_sub(1),
        _ => start + (offset % (size.saturating_sub(len) + 1)) as u64,
    }
}

fn agree_on_list(got: Result<(), BadWr>, (index, errnos): (usize, Errnos)) -> Verdict {
    let at = got.as_ref().err().map(|bad| bad.index);
    agree(got.map_err(|bad| bad.error), &errnos)?;
    ensure!(
        at.is_none_or(|at| at == index),
        "request {at:?} was refused, and the model refuses {index}"
    );
    Ok(())
}

impl Run<'_> {
    /// Returns a region's address, lkey and rkey, with `flaw` applied if it concerns keys.
    fn keys(&self, side: usize, region: usize, flaw: Option<Flaw>) -> (u64, u32, u32) {
        let (now, stale) = (
            self.model.sides[side].memory.regions[region].map(|it| it.info),
            self.devices[side].stale[region],
        );
        let Some(info) = now.or(stale) else { return (0x1000, UNKNOWN_KEY, UNKNOWN_KEY) };
        match (flaw, stale) {
            (Some(Flaw::UnknownKey), _) => (info.iova, UNKNOWN_KEY, UNKNOWN_KEY),
            (Some(Flaw::OtherKey), _) => (info.iova, info.rkey, info.lkey),
            (Some(Flaw::StaleKey), Some(stale)) => (info.iova, stale.lkey, stale.rkey),
            _ => (info.iova, info.lkey, info.rkey),
        }
    }

    /// Builds the SGE list for a span. The SGEs are in descending order of address, so a span that
    /// ends outside its region fails at its first byte.
    fn sges(&self, side: usize, span: Span) -> Vec<Sge> {
        let (start, lkey, _) = self.keys(side, span.region, span.flaw);
        let start = match span.flaw {
            Some(Flaw::BeforeTheStart) => start.wrapping_sub(4096),
            _ => address(start, REGION_LEN, span.offset, span.len, span.flaw),
        };
        let piece = |from: usize, to: usize| Sge {
            addr: start.wrapping_add(from as u64),
            length: (to - from) as u32,
            lkey,
        };
        match (span.flaw, span.pieces) {
            (Some(Flaw::TooManyPieces), _) => vec![piece(0, 1); 40],
            _ if span.len == 0 => Vec::new(),
            (Some(Flaw::Repeated), _) if span.len > 256 => vec![piece(0, span.len); 2],
            (_, 2) if span.len > 8 => vec![piece(span.len / 3, span.len), piece(0, span.len / 3)],
            _ => vec![piece(0, span.len)],
        }
    }

    fn remote(
        &self,
        side: usize,
        (target, offset, flaw): (RemoteTarget, usize, Option<Flaw>),
        len: usize,
        is_word: bool,
    ) -> RemoteAddr {
        let (start, size, rkey) = match target {
            RemoteTarget::Window(index) => {
                let window = &self.model.sides[side].memory.windows[index];
                let rkey = if flaw == Some(Flaw::StaleKey) { window.rkey ^ 1 } else { window.rkey };
                match &window.binding {
                    Some(binding) => (binding.start, binding.extent.1.len(), rkey),
                    None if offset % 4 == 0 => (self.keys(side, 0, None).0, REGION_LEN, rkey),
                    None => {
                        return self.remote(
                            side,
                            (RemoteTarget::Region(index), offset, flaw),
                            len,
                            is_word,
                        );
                    }
                }
            }
            RemoteTarget::Region(region) => {
                let (start, _, rkey) = self.keys(side, region, flaw);
                (start, REGION_LEN, rkey)
            }
        };
        let addr = address(start, size, offset, len, flaw);
        let addr = match flaw {
            _ if !is_word => addr,
            Some(Flaw::Misaligned) => addr & !7 | 4,
            Some(Flaw::PastTheEnd) => addr.wrapping_add(7) & !7,
            _ => addr & !7,
        };
        RemoteAddr::new(addr, rkey)
    }

    fn binding(&self, side: usize, span: Span, access: Access) -> Option<MwBind> {
        let info = self.model.sides[side].memory.regions[span.region]?.info;
        let addr =
            address(info.iova, REGION_LEN, span.offset, span.len, span.flaw).next_multiple_of(8);
        Some(MwBind { mr: Some(info.handle), addr, length: span.len as u64, access })
    }

    fn operation(&mut self, qp: usize, request: &Request, len: usize, id: u64) -> Option<SendOp> {
        let (side, peer) = (qp % 2, (qp ^ 1) % 2);
        let is_word = matches!(request.op, Op::CompareSwap { .. } | Op::FetchAdd | Op::AtomicWrite);
        let remote = self.remote(peer, request.remote, len, is_word);
        let value = id.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        // Unless it is forced, an invalidation is posted only for a window that is bound.
        let bound = |side: usize| {
            let window = &self.model.sides[side].memory.windows[1];
            (window.binding.is_some() || request.force).then_some(window.rkey)
        };
        Some(match request.op {
            Op::Send => SendOp::Send,
            Op::SendWithImm => SendOp::SendWithImm(value as u32),
            Op::SendWithInv => SendOp::SendWithInv(bound(peer)?),
            Op::Write => SendOp::Write(remote),
            Op::WriteWithImm => SendOp::WriteWithImm(remote, value as u32),
            Op::Read => SendOp::Read(remote),
            Op::CompareSwap { hit } => {
                let memory = &self.model.sides[peer].memory;
                let extent = memory.remote(0, remote, 8, Access::empty()).filter(|_| hit);
                let word = extent.and_then(|extent| memory.load(extent).first_chunk().copied());
                SendOp::CompareSwap {
                    remote,
                    compare: word.map_or(1, u64::from_ne_bytes),
                    swap: value,
                }
            }
            Op::FetchAdd => SendOp::FetchAdd(remote, value),
            Op::AtomicWrite => SendOp::AtomicWrite(remote, value.to_le_bytes()),
            Op::LocalInv => SendOp::LocalInv(bound(side)?),
            Op::Bind(access) => {
                let window = &self.model.sides[side].memory.windows[1];
                let mw = window.handle.filter(|_| window.binding.is_none() || request.force)?;
                let (bind, key) = (
                    self.binding(side, request.local, access)?,
                    &mut self.devices[side].window_keys[1],
                );
                *key = next_key(*key);
                SendOp::BindMw { mw, rkey: *key, bind }
            }
        })
    }

    fn work(&mut self, qp: usize, qp_type: QpType, request: &Request) -> Work {
        let (id, mut sges) = (self.next_serial(), self.sges(qp % 2, request.local));
        let len = sges.iter().map(|sge| sge.length as usize).sum();
        let carried = |op: &SendOp| request.force || table::operations(qp_type).contains(op.flag());
        let op = self.operation(qp, request, len, id).filter(carried).unwrap_or(SendOp::Send);
        let mut inline = None;
        match op {
            SendOp::LocalInv(_) | SendOp::BindMw { .. } | SendOp::AtomicWrite(..) => sges.clear(),
            SendOp::Read(_) | SendOp::CompareSwap { .. } | SendOp::FetchAdd(..) => {}
            _ => inline = (request.inline && len < 100).then(|| pattern(id as usize, len)),
        }
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALED, !request.unsignalled);
        flags.set(SendFlags::SOLICITED, request.solicited);
        flags.set(SendFlags::INLINE, inline.is_some());
        let misdirected = request.remote.2 == Some(Flaw::Misdirected);
        let target = match qp_type {
            QpType::Ud => {
                // A Q_Key with the top bit set stands for the sending QP's own Q_Key.
                let qkey = if misdirected {
                    0x3333
                } else {
                    [0x1111, 0x1111, 0x1111, 1 << 31][request.remote.1 % 4]
                };
                Target::Ud { ah: self.devices[qp % 2].ah, qp_num: self.numbers[qp ^ 1], qkey }
            }
            QpType::XrcSend => Target::XrcSrq(
                self.model.sides[(qp ^ 1) % 2].srqs[1].num ^ u32::from(misdirected) << 8,
            ),
            _ => Target::Connected,
        };
        Work { id, op, sges, flags, target, inline }
    }

    /// Fences every request that follows a read or an atomic, so that requests take effect one at a
    /// time.
    fn fence(&mut self, qp: usize, works: &mut [Work]) {
        let mut behind = self.model.qp(qp).sends.iter().any(Work::has_response);
        for work in works {
            work.flags.set(SendFlags::FENCE, behind);
            behind |= work.has_response();
        }
    }

    pub(super) fn send(&mut self, qp: usize, requests: &[Request]) -> Verdict {
        let Some((handle, _)) = self.handles[qp] else { return Ok(()) };
        let qp_type = self.model.qp(qp).config.qp_type;
        let mut works: Vec<Work> = requests.iter().map(|it| self.work(qp, qp_type, it)).collect();
        self.fence(qp, &mut works);
        let Some(refused) = self.predict(|model| {
            for work in &works {
                let atomic = matches!(work.op, SendOp::CompareSwap { .. } | SendOp::FetchAdd(..));
                let own_qkey = matches!(work.target, Target::Ud { qkey, .. } if qkey >> 31 == 1);
                let extended = model.qp(qp).config.extended.is_some();
                let misaligned = matches!(work.op, SendOp::CompareSwap { remote: at, .. } | SendOp::FetchAdd(at, _) if at.addr % 8 != 0);
                model.quirks.note(Quirk::Atomics, atomic);
                // Some drivers refuse a misaligned atomic when it is posted.
                model.quirks.note(Quirk::Varies, misaligned);
                model.quirks.note(Quirk::OwnQkey, own_qkey);
                model.quirks.note(Quirk::ExtendedList, extended && work.sges.len() > 1);
                model
                    .quirks
                    .note(Quirk::RemoteInvalidation, matches!(work.op, SendOp::SendWithInv(_)));
                model.quirks.note(
                    Quirk::Windows,
                    matches!(work.op, SendOp::LocalInv(_) | SendOp::SendWithInv(_)),
                );
            }
            model.post_send(qp, &works)
        }) else {
            return Ok(());
        };
        let mut copies: Vec<Vec<u8>> =
            works.iter().map(|work| work.inline.unwrap_or_default().to_vec()).collect();
        for (work, copy) in works.iter_mut().zip(&copies).filter(|(work, _)| work.inline.is_some())
        {
            let mut addr = copy.as_ptr().expose_provenance() as u64;
            for sge in &mut work.sges {
                (sge.addr, addr) = (addr, addr + u64::from(sge.length));
            }
        }
        let wrs: Vec<_> = works
            .iter()
            .map(|it| SendWr::new(it.id, it.op, &it.sges).flags(it.flags).target(it.target))
            .collect();
        // SAFETY: guarded memory hands out only copies, and the inline data outlives the call.
        let posted = unsafe { self.devices[qp % 2].verbs.post_send(handle, &wrs) };
        // The device must have copied inline data by the time that the call returns.
        copies.iter_mut().for_each(|copy| std::hint::black_box(copy).fill(0));
        agree_on_list(posted, refused)?;
        self.check()
    }

    pub(super) fn bind(&mut self, qp: usize, span: Span, access: Access) -> Verdict {
        let (side, id) = (qp % 2, self.next_serial());
        let mw = self.model.sides[side].memory.windows[0].handle;
        let (Some((handle, _)), Some(mw), Some(bind)) =
            (self.handles[qp], mw, self.binding(side, span, access))
        else {
            return Ok(());
        };
        let rkey = next_key(self.devices[side].window_keys[0]);
        let (op, target) = (SendOp::BindMw { mw, rkey, bind }, Target::Connected);
        let mut works =
            [Work { id, op, sges: Vec::new(), flags: SendFlags::SIGNALED, target, inline: None }];
        self.fence(qp, &mut works);
        let Some((_, errnos)) = self.predict(|model| {
            // It is not specified whether `bind_mw` needs an extended QP to have declared the
            // operation.
            let extended = model.qp(qp).config.extended;
            model.quirks.note(Quirk::Open, extended.is_some_and(|ops| !ops.contains(op.flag())));
            model.post_send(qp, &works)
        }) else {
            return Ok(());
        };
        let device = &mut self.devices[side];
        // SAFETY: guarded memory hands out only copies.
        let posted = unsafe { device.verbs.bind_mw(handle, mw, id, works[0].flags, &bind) };
        if let Some(given) = agree(posted, &errnos)? {
            ensure!(
                given == rkey,
                "the window is to get rkey {given:#x}, and not the next one, {rkey:#x}"
            );
            device.window_keys[0] = rkey;
        }
        self.check()
    }

    pub(super) fn receive(&mut self, qp: usize, count: usize, span: Span) -> Verdict {
        let Some((handle, _)) = self.handles[qp] else { return Ok(()) };
        let sges = self.sges(qp % 2, span);
        let receives: Vec<_> =
            (0..count).map(|_| Receive { id: self.next_serial(), sges: sges.clone() }).collect();
        let Some(refused) = self.predict(|model| model.post_recv(qp, &receives)) else {
            return Ok(());
        };
        let wrs: Vec<_> = receives.iter().map(|it| RecvWr::new(it.id, &it.sges)).collect();
        let device = &self.devices[qp % 2];
        let posted = match self.model.qp(qp).srq().and_then(|srq| device.srqs[srq]) {
            // SAFETY: guarded memory hands out only copies.
            Some(srq) => unsafe { device.verbs.post_srq_recv(srq, &wrs) },
            // SAFETY: as above.
            None => unsafe { device.verbs.post_recv(handle, &wrs) },
        };
        agree_on_list(posted, refused)?;
        self.check()
    }
}

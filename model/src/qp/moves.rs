//! Turning steps into calls of `modify_qp`.

use libc::{EINVAL, EOPNOTSUPP};
use softverbs_api::{AltPath, MigState, QpAttr, QpAttrMask as M, QpState};

use super::steps::{Flaw, MaskFlaw, Op, RemoteTarget, Request, Span, Values};
use super::{Run, table};
use crate::quirk::Quirk;
use crate::verdict::{Verdict, agree};

/// Returns the `n`th attribute of `mask`, wrapping around at the end.
fn nth(mask: M, n: usize) -> M {
    mask.iter().nth(n % mask.iter().count().max(1)).unwrap_or_default()
}

/// Returns `attr` with the attribute `which` set to a value that is out of range.
fn out_of_range(attr: QpAttr, which: M) -> QpAttr {
    match which {
        M::PORT => attr.port(99),
        M::PKEY_INDEX => attr.pkey_index(9999),
        M::TIMEOUT => attr.timeout(32),
        M::MAX_QP_RD_ATOMIC => attr.max_rd_atomic(255),
        M::MAX_DEST_RD_ATOMIC => attr.max_dest_rd_atomic(255),
        M::AV => attr.av(softverbs_api::AhAttr::new(99)),
        _ => attr,
    }
}

const RANGED: M = M::PORT
    .union(M::PKEY_INDEX)
    .union(M::TIMEOUT)
    .union(M::MAX_QP_RD_ATOMIC)
    .union(M::MAX_DEST_RD_ATOMIC)
    .union(M::AV);

impl Run<'_> {
    /// Returns a valid value for every attribute. The PSNs match the peer's, if the peer has any.
    fn attributes(&self, qp: usize, from: QpState, values: &Values) -> QpAttr {
        let (path, peer) =
            (self.devices[qp % 2].path, self.model.qps[qp ^ 1].as_ref().map(|peer| peer.attr));
        let (peer, simulated) = (peer.unwrap_or_default(), self.harness.is_simulated());
        // Only one pair may retry for ever, since two would race for the receives of an SRQ.
        let rnr_retry = if qp < 2 { values.rnr_retry } else { values.rnr_retry.min(1) };
        // An RNR NAK does not reload Soft-RoCE's retry count (`rxe_completer`), so over a long wait
        // every stall of the machine that outlasts the ACK timeout costs a retry for good.
        let real_timeout = if rnr_retry == 7 && self.harness.is_hardware() { 15 } else { 13 };
        QpAttr::default()
            .cur_state(from)
            .sqd_async_notify(values.notify || self.harness.is_hardware())
            .access(values.access)
            .pkey_index(0)
            .port(path.port)
            .qkey(values.qkey)
            .av(path)
            .path_mtu(self.mtu)
            .timeout(if simulated { 4 } else { real_timeout })
            // Soft-RoCE takes 7 to mean for ever.
            .retry_cnt(if simulated { 1 } else { 6 })
            .rnr_retry(rnr_retry)
            .rq_psn(peer.sq_psn.unwrap_or(self.psn))
            .sq_psn(peer.rq_psn.unwrap_or(self.psn))
            .max_rd_atomic(values.reads)
            .max_dest_rd_atomic(values.served_reads)
            .alt_path(AltPath::new(path))
            .min_rnr_timer(if simulated && self.harness.settings.is_slow() { 26 } else { 8 })
            .path_mig_state(MigState::MIGRATED)
            .dest_qp_num(self.numbers[qp ^ 1])
            .rate_limit(0)
    }

    pub(super) fn modify(
        &mut self,
        qp: usize,
        to: Option<QpState>,
        optional: u32,
        flaw: Option<MaskFlaw>,
        values: &Values,
    ) -> Verdict {
        let (Some(it), Some((handle, _))) = (&self.model.qps[qp], self.handles[qp]) else {
            return Ok(());
        };
        let (qp_type, from, target) = (it.config.qp_type, it.state, to.unwrap_or(it.state));
        let masks = table::masks(qp_type, from, target);
        // An illegal transition gets the attributes of a legal one to the same state, so that only
        // the transition is wrong.
        let usual = || QpState::ALL.iter().find_map(|from| table::masks(qp_type, *from, target));
        let (required, allowed) = masks.or_else(usual).unwrap_or_default();
        let all = self.attributes(qp, from, values);
        let mut wanted = M::from_bits_truncate(optional);
        if self.harness.is_hardware() {
            wanted -= M::ALT_PATH | M::PATH_MIG_STATE | M::CUR_STATE;
            // A QP may refuse to leave SQD until it has drained, and only the event tells when it has.
            wanted |= M::EN_SQD_ASYNC_NOTIFY;
        }
        let (mut mask, mut bad) = (required | allowed & wanted, M::empty());
        match flaw {
            Some(MaskFlaw::Lacks(n)) => mask -= nth(required, n),
            Some(MaskFlaw::Surplus(n)) => mask |= nth(all.mask() - required - allowed, n),
            Some(MaskFlaw::OutOfRange(n)) => bad = nth(mask & RANGED, n),
            None => {}
        }
        let mut attr = out_of_range(all.only(mask), bad);
        attr.state = to;
        let before =
            (self.harness.is_hardware() && target == QpState::Sqd).then(|| self.model.clone());
        let Some(errnos) = self.predict(|model| {
            model
                .quirks
                .note(Quirk::UncheckedValue, bad.intersects(M::PKEY_INDEX | M::MAX_DEST_RD_ATOMIC));
            // mlx5 does not check the range of the timeout (`mlx5_ib_modify_qp`).
            model.quirks.note(Quirk::Varies, bad == M::TIMEOUT);
            // The C library has no way to pass a rate limit to this call.
            model.quirks.note(Quirk::Varies, mask.contains(M::RATE_LIMIT));
            model.modify(qp, &attr, bad.is_empty())
        }) else {
            return Ok(());
        };
        let result = self.devices[qp % 2].verbs.modify_qp(handle, &attr);
        // No capability flag tells whether a device has SQD. mlx5 has no command for the transition,
        // and returns EINVAL (`__mlx5_ib_modify_qp`). The QP must then stay as it was.
        let refused = result.as_ref().is_err_and(|it| matches!(it.errno(), EINVAL | EOPNOTSUPP));
        if let Some(before) =
            before.filter(|_| refused && errnos.is_empty() && from == QpState::Rts)
        {
            self.model = before;
            self.harness.coverage().skipped += 1;
            return self.check();
        }
        let outcome = agree(result, &errnos);
        let moved = outcome.map_err(|it| {
            it.about(format_args!("{qp_type} from {from} to {target} with {}", attr.mask()))
        })?;
        if moved.is_some() || masks.is_none() {
            self.harness.coverage().transition(qp_type, from, target);
        }
        self.harness.trace(u64::from(attr.mask().bits()) << 1 | u64::from(moved.is_some()));
        self.check()
    }

    /// Takes a QP to `state` by legal transitions. It reaches SQE through a send that fails.
    pub(super) fn reach(&mut self, qp: usize, state: QpState, values: &Values) -> Verdict {
        use QpState::*;
        let Some(now) = self.model.qps[qp].as_ref().map(|qp| qp.state) else { return Ok(()) };
        let way: &[QpState] = match state {
            _ if now == state => return Ok(()),
            Reset => &[Reset],
            Init => &[Reset, Init],
            Rtr => &[Reset, Init, Rtr],
            Rts | Sqe => &[Reset, Init, Rtr, Rts],
            Sqd => &[Reset, Init, Rtr, Rts, Sqd],
            Error => &[Reset, Init, Error],
        };
        let done = way.iter().position(|state| *state == now).map_or(0, |at| at + 1);
        way[done..].iter().try_for_each(|to| self.modify(qp, Some(*to), 0, None, values))?;
        if state == Sqe {
            let local =
                Span { region: 0, offset: 0, len: 64, pieces: 1, flaw: Some(Flaw::UnknownKey) };
            let (remote, unsignalled, solicited, inline, force) =
                ((RemoteTarget::Region(0), 0, None), false, false, false, false);
            self.send(
                qp,
                &[Request { op: Op::Send, local, remote, unsignalled, solicited, inline, force }],
            )?;
        }
        Ok(())
    }

    pub(super) fn connect(&mut self, pair: usize, values: &Values) -> Verdict {
        let ends = [2 * pair, 2 * pair + 1];
        for state in [QpState::Reset, QpState::Rts] {
            ends.iter().try_for_each(|qp| self.reach(*qp, state, values))?;
        }
        let span = Span { region: 3, offset: 100, len: 768, pieces: 1, flaw: None };
        ends.iter().try_for_each(|qp| self.receive(*qp, 2, span))
    }
}

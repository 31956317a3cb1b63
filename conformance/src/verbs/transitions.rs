//! Cases that compare the transition table with the device, one move and one attribute at a time.

use softverbs_api::transition::{self, Rule};
use softverbs_api::{AltPath, MigState, QpAttrMask};

use crate::support::*;

cases![rc, uc, ud, uc_from_sqe, ud_from_sqe];

/// The states that a modify can lead to.
const SETTABLE: [QpState; 6] =
    [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts, QpState::Sqd, QpState::Error];

fn rc(rig: &Rig) {
    enumerate(rig, RC, &SETTABLE);
}

fn uc(rig: &Rig) {
    enumerate(rig, UC, &SETTABLE);
}

fn ud(rig: &Rig) {
    enumerate(rig, UD, &SETTABLE);
}

fn uc_from_sqe(rig: &Rig) {
    enumerate(rig, UC, &[QpState::Sqe]);
}

fn ud_from_sqe(rig: &Rig) {
    enumerate(rig, UD, &[QpState::Sqe]);
}

fn enumerate(rig: &Rig, setup: Setup, sources: &[QpState]) {
    let (a, b) = rig.pair(setup);
    let migrates = rig.a.attr.caps.contains(DeviceCaps::AUTO_PATH_MIG) && !rig.a.is_roce();
    let sqd = has_sqd(rig);
    let reachable = |state: &QpState| sqd || *state != QpState::Sqd;
    let mut differences = Vec::new();
    for from in sources.iter().copied().filter(reachable) {
        let values = every_attribute(&a, &b, from);
        let mut moved = true;
        for to in QpState::ALL {
            if !reachable(&to) && from == QpState::Rts {
                continue;
            }
            for (mask, legal) in trials(transition::rule(setup.qp_type, from, to), migrates) {
                if moved {
                    enter(&a, &b, from);
                }
                let result = a.try_modify(values.only(mask).state(to));
                let now = a.state();
                moved = result.is_ok() || now != from;
                // A driver without rate limits returns `EOPNOTSUPP` before it checks the table.
                let unknown = |errno| errno == EOPNOTSUPP && mask.contains(QpAttrMask::RATE_LIMIT);
                let right = match result.as_ref().map_err(Error::errno) {
                    Ok(()) => legal && now == to,
                    Err(errno) => !legal && now == from && (errno == EINVAL || unknown(errno)),
                };
                if !right {
                    let errno = result.map_err(|error| error.errno());
                    differences.push(format!("{from} to {to} with {mask}: {errno:?}, now {now}"));
                }
            }
        }
    }
    assert!(differences.is_empty(), "the table differs: {}", differences.join("; "));
}

/// Returns the masks to try for one move, and whether the table allows each.
fn trials(rule: Option<Rule>, migrates: bool) -> Vec<(QpAttrMask, bool)> {
    let Some(Rule { required, optional, .. }) = rule else {
        return vec![(QpAttrMask::empty(), false)];
    };
    let migration = QpAttrMask::ALT_PATH | QpAttrMask::PATH_MIG_STATE;
    let usable = if migrates { optional } else { optional - migration };
    let foreign = QpAttrMask::all() - required - optional - QpAttrMask::STATE;
    let lacking = required.iter().map(|bit| (required - bit, false));
    let surplus = foreign.iter().map(|bit| (required | bit, false));
    let allowed = usable.iter().map(|bit| (required | bit, true));
    lacking.chain(surplus).chain(allowed).chain([(required, true)]).collect()
}

fn every_attribute(a: &End, b: &End, from: QpState) -> QpAttr {
    let attr = a.attrs(b).cur_state(from).sqd_async_notify(false).cap(a.qp.cap).rate_limit(0);
    attr.alt_path(AltPath::new(attr.av.unwrap()).timeout(14)).path_mig_state(MigState::MIGRATED)
}

fn enter(a: &End, b: &End, state: QpState) {
    // While a send queue drains, Error is the only state that every device lets the QP enter.
    if a.state() == QpState::Sqd {
        a.move_to(QpState::Error);
    }
    a.move_to(QpState::Reset);
    match state {
        QpState::Sqd => {
            a.bring_to(QpState::Rts, b);
            while a.dev.get_async_event().unwrap().is_some() {}
            a.drain();
        }
        QpState::Sqe => {
            a.bring_to(QpState::Rts, b);
            fail_a_send(a);
            a.leaves_rts_for(state);
        }
        _ => a.bring_to(state, b),
    }
}

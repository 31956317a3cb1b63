//! Finds out which features a device has, and skips the cases that need the others.

use super::*;

/// Skips the case unless the devices have one of `caps`.
pub(crate) fn need_caps(rig: &Rig, caps: DeviceCaps) {
    need([&rig.a, &rig.b].iter().all(|host| host.attr.caps.intersects(caps)), caps);
}

/// Skips the case unless the devices have atomics.
pub(crate) fn need_atomics(rig: &Rig) {
    need(rig.b.attr.atomic_cap != softverbs_api::AtomicCap::NONE, "atomics");
}

/// Unwraps the result of a verb that has no capability flag. Skips the case if the device does not
/// support the verb.
#[track_caller]
pub(crate) fn unwrap_or_skip<T>(result: Result<T, Error>, what: &str) -> T {
    need(!result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported), what);
    result.expect(what)
}

/// Returns whether the device lets a QP enter SQD, for which there is no capability flag.
///
/// The mlx5 driver has no command for RTS to SQD, and returns `EINVAL` (`__mlx5_ib_modify_qp`).
pub(crate) fn has_sqd(rig: &Rig) -> bool {
    if !rig.a.is_hardware() {
        return true;
    }
    let (a, _b) = rig.pair(RC);
    let result = a.try_modify(QpAttr::to(QpState::Sqd));
    if result.is_ok() {
        return true;
    }
    refused(result, &[EINVAL, EOPNOTSUPP]);
    assert_eq!(a.state(), QpState::Rts, "the state after SQD was refused");
    false
}

/// Skips the case if the device refuses SQD.
pub(crate) fn need_sqd(rig: &Rig) {
    if !has_sqd(rig) {
        skip("the device refuses the SQD state");
    }
}

/// Returns the setups for RC, UC and UD, without UC if a real device lacks it, as irdma and bnxt_re
/// do.
pub(crate) fn transports(rig: &Rig) -> Vec<Setup> {
    let lacks_uc = rig.a.is_hardware() && {
        let dev = Device::open(&rig.a);
        let made = dev.create_qp(&dev.qp_desc(QpType::Uc));
        made.is_err_and(|error| error.kind() == ErrorKind::Unsupported)
    };
    if lacks_uc { vec![RC, UD] } else { vec![RC, UC, UD] }
}

//! The features and corner cases on which not every device is checked.

use softverbs_api::{AtomicCap, DeviceAttr, DeviceCaps, OdpCaps, OdpOps};

use crate::Deviation;

/// A feature or corner case that a step involves. The model notes each quirk while it predicts a
/// step, and the step is skipped if the subject avoids one of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quirk {
    /// The specification leaves the outcome open, or timing decides it.
    Open,
    /// Real devices differ here, or no capability flag tells whether they have the feature.
    Varies,
    Xrc,
    Srq,
    Windows,
    OnDemand,
    DeviceMemory,
    Atomics,
    LocalFault,
    ReceiveFault,
    SendQueueError,
    QpEvents,
    Draining,
    DrainAfterWrap,
    PostInSqd,
    PostInError,
    FullQueue,
    UncheckedValue,
    OwnQkey,
    ExtendedList,
    OutsideWindow,
    RemoteInvalidation,
    BadInvalidation,
    FaultBehindRetry,
    SolicitedFailure,
    SolicitedFlush,
    IllegalMaskWithoutState,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Quirks(u64);

impl Quirks {
    pub fn note(&mut self, quirk: Quirk, applies: bool) {
        self.0 |= u64::from(applies) << quirk as u32;
    }

    pub fn has(self, quirk: Quirk) -> bool {
        self.0 >> quirk as u32 & 1 != 0
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// Returns the quirks to avoid on the emulator.
    pub fn of_emulator() -> Self {
        Self(1 << Quirk::Open as u32)
    }

    /// Returns the quirks to avoid on a real device with these attributes.
    pub fn of_hardware(attr: &DeviceAttr) -> Self {
        let windows = DeviceCaps::MEM_WINDOW | DeviceCaps::MEM_WINDOW_TYPE_2B;
        let mut avoided = Self::of_emulator();
        avoided.note(Quirk::Varies, true);
        avoided.note(Quirk::Xrc, !attr.caps.contains(DeviceCaps::XRC));
        avoided.note(Quirk::Srq, attr.max_srq == 0);
        avoided.note(Quirk::Windows, !attr.caps.contains(windows));
        // A run may use a region with any operation and transport.
        let OdpCaps { explicit, rc, uc, ud, xrc, .. } = attr.odp;
        let messages = OdpOps::SEND | OdpOps::RECV | OdpOps::SRQ_RECV;
        let all = messages | OdpOps::WRITE | OdpOps::READ | OdpOps::ATOMIC;
        let complete =
            (rc & xrc).contains(all) && (uc & ud).contains(messages) && uc.contains(OdpOps::WRITE);
        avoided.note(Quirk::OnDemand, !(explicit && complete));
        // A queue may hold more than its reported depth, as an SRQ of mlx5 does.
        avoided.note(Quirk::FullQueue, true);
        avoided.note(Quirk::DeviceMemory, attr.max_dm_size == 0);
        avoided.note(Quirk::Atomics, attr.atomic_cap == AtomicCap::NONE);
        for quirk in Deviation::of_hardware(attr).iter().filter_map(|it| it.quirk) {
            avoided.note(quirk, true);
        }
        avoided
    }
}

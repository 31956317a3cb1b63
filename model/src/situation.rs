//! What a step can run into that not every device is held to.

use softverbs_api::{AtomicCap, DeviceAttr, DeviceCaps};

use crate::Deviation;

/// The model notes these while it predicts a step. A step that meets one which the subject is
/// spared is not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Situation {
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
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Situations(u64);

impl Situations {
    pub fn note(&mut self, situation: Situation, met: bool) {
        self.0 |= u64::from(met) << situation as u32;
    }

    pub fn has(self, situation: Situation) -> bool {
        self.0 >> situation as u32 & 1 != 0
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// What the emulator is spared.
    pub fn of_emulator() -> Self {
        Self(1 << Situation::Open as u32)
    }

    /// What a real device is spared.
    pub fn of_hardware(attr: &DeviceAttr) -> Self {
        let windows = DeviceCaps::MEM_WINDOW | DeviceCaps::MEM_WINDOW_TYPE_2B;
        let mut spared = Self::of_emulator();
        spared.note(Situation::Varies, true);
        spared.note(Situation::Xrc, !attr.caps.contains(DeviceCaps::XRC));
        spared.note(Situation::Srq, attr.max_srq == 0);
        spared.note(Situation::Windows, !attr.caps.contains(windows));
        spared.note(Situation::OnDemand, !attr.odp.explicit);
        spared.note(Situation::DeviceMemory, attr.max_dm_size == 0);
        spared.note(Situation::Atomics, attr.atomic_cap == AtomicCap::NONE);
        for situation in Deviation::of_hardware(attr).iter().filter_map(|it| it.situation) {
            spared.note(situation, true);
        }
        spared
    }
}

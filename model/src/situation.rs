//! What a step can run into that not every device is held to.

use softverbs_api::{AtomicCap, DeviceAttr, DeviceCaps};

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
        if attr.vendor_id == SOFT_ROCE_VENDOR {
            SOFT_ROCE_DEVIATIONS.iter().for_each(|it| spared.note(it.situation, true));
        }
        spared
    }
}

/// The vendor number that Soft-RoCE reports, which no vendor owns.
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

/// A point on which Soft-RoCE departs from the model. Steps that would show it are passed over there.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Deviation {
    /// What Soft-RoCE does.
    pub what: &'static str,
    situation: Situation,
}

const fn deviation(situation: Situation, what: &'static str) -> Deviation {
    Deviation { what, situation }
}

/// Those of Soft-RoCE in Linux 6.1. `docs/fidelity.md` has the evidence for each.
pub const SOFT_ROCE_DEVIATIONS: &[Deviation] = &[
    deviation(
        Situation::LocalFault,
        "a buffer with a wrong key, PD or right completes with LOC_QP_OP_ERR",
    ),
    deviation(
        Situation::ReceiveFault,
        "a receive that cannot take its message completes with LOC_QP_OP_ERR",
    ),
    deviation(Situation::SendQueueError, "a send failure takes a UC or UD QP to ERR"),
    deviation(
        Situation::QpEvents,
        "it raises no QP_ACCESS_ERR, QP_REQ_ERR, COMM_EST or QP_LAST_WQE_REACHED",
    ),
    deviation(Situation::QpEvents, "it raises SQ_DRAINED unasked"),
    deviation(Situation::Draining, "a send that waits out an RNR NAK may count as drained"),
    deviation(Situation::PostInSqd, "a send posted in SQD does not start at the move to RTS"),
    deviation(Situation::PostInError, "a receive posted in ERR is not flushed"),
    deviation(Situation::FullQueue, "a send slot is free as soon as its request is acknowledged"),
    deviation(
        Situation::UncheckedValue,
        "a modify takes a P_Key index or a responder depth over the device's limit",
    ),
    deviation(Situation::OwnQkey, "a Q_Key with the top bit set is sent as it is"),
    deviation(Situation::ExtendedList, "an extended QP miscounts the length of a list of SGEs"),
    deviation(Situation::OutsideWindow, "a window opens the whole of its region"),
    deviation(Situation::RemoteInvalidation, "a receive that invalidated a key has flag 0x4"),
    deviation(
        Situation::BadInvalidation,
        "invalidating a window that is not bound crashes the kernel",
    ),
    deviation(
        Situation::SolicitedFailure,
        "a failed send does not wake a CQ that is armed for solicited completions",
    ),
    deviation(
        Situation::FaultBehindRetry,
        "a request is never retried if a later one has a bad buffer",
    ),
];

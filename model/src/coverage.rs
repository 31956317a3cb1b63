//! Recording which transitions, statuses, states and events the runs have reached.

use softverbs_api::{CmEventKind, QpState, QpType, WcStatus};
use softverbs_sim::CmState;

use crate::qp::table::{self, TYPES};
use crate::transport_settings::TransportSettings;

/// The statuses that the emulator can give.
const STATUSES: [WcStatus; 14] = [
    WcStatus::SUCCESS,
    WcStatus::LOC_LEN_ERR,
    WcStatus::LOC_QP_OP_ERR,
    WcStatus::LOC_PROT_ERR,
    WcStatus::WR_FLUSH_ERR,
    WcStatus::MW_BIND_ERR,
    WcStatus::BAD_RESP_ERR,
    WcStatus::LOC_ACCESS_ERR,
    WcStatus::REM_INV_REQ_ERR,
    WcStatus::REM_ACCESS_ERR,
    WcStatus::REM_OP_ERR,
    WcStatus::RETRY_EXC_ERR,
    WcStatus::RNR_RETRY_EXC_ERR,
    WcStatus::REM_INV_RD_REQ_ERR,
];

/// The events that the CM machine can bring about.
const EVENTS: [CmEventKind; 10] = [
    CmEventKind::ADDR_RESOLVED,
    CmEventKind::ROUTE_RESOLVED,
    CmEventKind::CONNECT_REQUEST,
    CmEventKind::CONNECT_RESPONSE,
    CmEventKind::UNREACHABLE,
    CmEventKind::REJECTED,
    CmEventKind::ESTABLISHED,
    CmEventKind::DISCONNECTED,
    CmEventKind::DEVICE_REMOVAL,
    CmEventKind::TIMEWAIT_EXIT,
];

/// The transitions, completion statuses, CM states, CM events and transport settings that runs have reached.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    /// Each QP type has a word, with one bit for each pair of states.
    transitions: [u64; TYPES.len()],
    statuses: u64,
    cm_states: u64,
    cm_events: u64,
    /// Each setting has a bit for off, and then one for on.
    settings: u64,
    /// The number of steps that were skipped for a quirk of the device.
    pub(crate) skipped: u64,
}

/// The reached and missed items of one category of [`Coverage`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// The name of the category, such as `completion statuses`.
    pub title: &'static str,
    /// The names of the items that a run has reached.
    pub reached: Vec<String>,
    /// The names of the items that no run has reached.
    pub missed: Vec<String>,
}

fn bit(number: u32) -> u64 {
    1 << number.min(63)
}

fn transition_bit(from: QpState, to: QpState) -> u64 {
    bit(from as u32 * 7 + to as u32)
}

impl Coverage {
    /// Records a transition. A legal one counts when it succeeds, and an illegal one when it is
    /// refused.
    pub(crate) fn transition(&mut self, qp_type: QpType, from: QpState, to: QpState) {
        self.transitions[table::column(qp_type)] |= transition_bit(from, to);
    }

    pub(crate) fn status(&mut self, status: WcStatus) {
        self.statuses |= bit(status.0);
    }

    pub(crate) fn cm_state(&mut self, state: CmState) {
        self.cm_states |= bit(state as u32);
    }

    pub(crate) fn cm_event(&mut self, kind: CmEventKind) {
        self.cm_events |= bit(kind.0);
    }

    pub(crate) fn settings(&mut self, settings: &TransportSettings) {
        for (index, on) in (0..).zip(settings.are_on()) {
            self.settings |= bit(2 * index + u32::from(on));
        }
    }

    /// Adds everything that `other` has reached.
    pub fn merge(&mut self, other: &Self) {
        self.transitions
            .iter_mut()
            .zip(other.transitions)
            .for_each(|(ours, theirs)| *ours |= theirs);
        self.statuses |= other.statuses;
        self.cm_states |= other.cm_states;
        self.cm_events |= other.cm_events;
        self.settings |= other.settings;
        self.skipped += other.skipped;
    }

    /// Returns how many steps were skipped on a real device. A step is skipped if the device lacks
    /// the feature, if devices differ on its outcome, or if it would show a listed deviation.
    pub fn skipped_steps(&self) -> u64 {
        self.skipped
    }

    /// Returns a tally for each category. CM states are counted only on the emulator, since a real
    /// device does not report them. Transport settings are counted only in a simulation.
    pub fn tallies(&self) -> Vec<Tally> {
        let titles = [
            "legal transitions",
            "illegal transitions",
            "completion statuses",
            "CM states",
            "CM events",
            "transport settings",
        ];
        let mut tallies =
            titles.map(|title| Tally { title, reached: Vec::new(), missed: Vec::new() });
        let mut note = |kind: usize, reached: u64, name: String| match reached {
            0 => tallies[kind].missed.push(name),
            _ => tallies[kind].reached.push(name),
        };
        for (qp_type, bits) in TYPES.into_iter().zip(self.transitions) {
            for from in QpState::ALL.into_iter().filter(|from| table::can_be_in(qp_type, *from)) {
                for to in QpState::ALL {
                    let illegal = table::masks(qp_type, from, to).is_none();
                    note(
                        illegal.into(),
                        bits & transition_bit(from, to),
                        format!("{qp_type} {from}>{to}"),
                    );
                }
            }
        }
        STATUSES.iter().for_each(|it| note(2, self.statuses & bit(it.0), it.to_string()));
        CmState::ALL
            .iter()
            .for_each(|it| note(3, self.cm_states & bit(*it as u32), it.to_string()));
        EVENTS.iter().for_each(|it| note(4, self.cm_events & bit(it.0), it.to_string()));
        for (index, name) in (0..).zip(TransportSettings::NAMES) {
            note(5, self.settings & bit(2 * index), format!("no {name}"));
            note(5, self.settings & bit(2 * index + 1), name.into());
        }
        tallies.into()
    }
}

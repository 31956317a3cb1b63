//! The steps of the CM machine, as data.
//!
//! Host 0 has two services, one over RC and one over UD. Any of the three hosts may connect to
//! them.

use std::time::Duration;

use crate::choices::{Choices, Decode, DecodeFor};
use crate::faults::{CM_PACKETS, FaultSpec};

pub(super) const HOSTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FaultLevel {
    Off,
    /// Faults affect a few messages, too few to justify a timeout.
    Light,
    Heavy,
}

#[derive(Debug)]
pub(crate) struct Setup {
    pub(super) fault_level: FaultLevel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    /// Makes whichever call advances the connection by one phase.
    Next,
    Accept,
    Reject,
    Establish,
    Notify,
    Disconnect,
    Destroy,
    /// Calls `connect` on an id that has already been used.
    Connect,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    /// Makes a call on the `id`th live id, counted from the newest.
    Call {
        id: usize,
        call: Call,
        overlong: bool,
    },
    Connect {
        host: usize,
        datagram: bool,
        overlong: bool,
        reuse_qp: bool,
    },
    /// Replaces a service's id with one that listens with this backlog. With no backlog the new id
    /// is only bound.
    Serve {
        datagram: bool,
        backlog: Option<u32>,
    },
    Wait(Duration),
    Fault(FaultSpec),
    /// The host crashes, and restarts with no ids.
    Crash(usize),
}

impl Decode for Setup {
    fn decode(choices: &mut Choices<'_>) -> Self {
        Self {
            fault_level: choices.pick(&[
                FaultLevel::Off,
                FaultLevel::Light,
                FaultLevel::Light,
                FaultLevel::Heavy,
            ]),
        }
    }
}

impl DecodeFor<Setup> for Step {
    fn decode(choices: &mut Choices<'_>, setup: &Setup) -> Self {
        let (heavy_faults, second) =
            (setup.fault_level == FaultLevel::Heavy, Duration::from_secs(1));
        match (choices.below(100), setup.fault_level) {
            (60..=73, _) => Self::Connect {
                host: choices.pick(&[1, 1, 2, 0]),
                datagram: choices.one_in(5),
                overlong: choices.one_in(16),
                reuse_qp: choices.one_in(6) && heavy_faults,
            },
            (74..=76, _) => {
                let (datagram, least) = (choices.one_in(3), u32::from(heavy_faults));
                Self::Serve { datagram, backlog: choices.pick(&[Some(0), Some(least), None]) }
            }
            (77..=87, _) => Self::Wait(second * choices.pick(&[1, 5, 5, 5, 100])),
            (88..=99, FaultLevel::Light) => {
                Self::Fault(FaultSpec::rule(choices, CM_PACKETS, second))
            }
            (88..=97, FaultLevel::Heavy) => {
                Self::Fault(FaultSpec::any(choices, HOSTS, CM_PACKETS, 3 * second))
            }
            (98..=99, FaultLevel::Heavy) => Self::Crash(choices.below(HOSTS)),
            _ => {
                use Call::*;
                let call = choices.mostly(
                    Next,
                    3,
                    &[
                        Accept, Reject, Establish, Notify, Notify, Disconnect, Destroy, Destroy,
                        Connect,
                    ],
                );
                Self::Call {
                    id: choices.pick(&[0, 1, 0, 1, 0, 1, 2, 3, 4, 5]),
                    call,
                    overlong: choices.one_in(24),
                }
            }
        }
    }
}

//! The steps of the CM machine, as data.
//!
//! Host 0 has two services, one over RC and one over UD. Any of three hosts makes attempts on them.

use std::time::Duration;

use crate::dice::{Dice, Roll, RollFor};
use crate::faults::{CM_PACKETS, Trouble};

pub(super) const HOSTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Climate {
    Calm,
    /// A few messages are struck: too few to excuse a timeout.
    Mild,
    Harsh,
}

#[derive(Debug)]
pub(crate) struct Setup {
    pub(super) climate: Climate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    /// Whichever call takes the connection one step on.
    Next,
    Accept,
    Reject,
    Establish,
    Notify,
    Disconnect,
    Destroy,
    /// Connects an id that has been used.
    Connect,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    /// A call on the `id`th live id, counted from the newest.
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
    /// Replaces a service's id with one that listens with this backlog, or is only bound.
    Serve {
        datagram: bool,
        backlog: Option<u32>,
    },
    Wait(Duration),
    Trouble(Trouble),
    /// The host crashes and comes back empty.
    Crash(usize),
}

impl Roll for Setup {
    fn roll(dice: &mut Dice<'_>) -> Self {
        Self { climate: dice.pick(&[Climate::Calm, Climate::Mild, Climate::Mild, Climate::Harsh]) }
    }
}

impl RollFor<Setup> for Step {
    fn roll(dice: &mut Dice<'_>, setup: &Setup) -> Self {
        let (harsh, second) = (setup.climate == Climate::Harsh, Duration::from_secs(1));
        match (dice.below(100), setup.climate) {
            (60..=73, _) => Self::Connect {
                host: dice.pick(&[1, 1, 2, 0]),
                datagram: dice.one_in(5),
                overlong: dice.one_in(16),
                reuse_qp: dice.one_in(6) && harsh,
            },
            (74..=76, _) => {
                let (datagram, least) = (dice.one_in(3), u32::from(harsh));
                Self::Serve { datagram, backlog: dice.pick(&[Some(0), Some(least), None]) }
            }
            (77..=87, _) => Self::Wait(second * dice.pick(&[1, 5, 5, 5, 100])),
            (88..=99, Climate::Mild) => Self::Trouble(Trouble::strike(dice, CM_PACKETS, second)),
            (88..=97, Climate::Harsh) => {
                Self::Trouble(Trouble::any(dice, HOSTS, CM_PACKETS, 3 * second))
            }
            (98..=99, Climate::Harsh) => Self::Crash(dice.below(HOSTS)),
            _ => {
                use Call::*;
                let call = dice.mostly(
                    Next,
                    3,
                    &[
                        Accept, Reject, Establish, Notify, Notify, Disconnect, Destroy, Destroy,
                        Connect,
                    ],
                );
                Self::Call {
                    id: dice.pick(&[0, 1, 0, 1, 0, 1, 2, 3, 4, 5]),
                    call,
                    overlong: dice.one_in(24),
                }
            }
        }
    }
}

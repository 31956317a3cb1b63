//! The steps of the transport machine, as data.

use std::time::Duration;

use softverbs_api::{Mtu, QpType};

use crate::dice::{Dice, Roll, RollFor};
use crate::faults::{DATA_PACKETS, Trouble};
use crate::wiring::Tuning;

/// The longest send.
pub(super) const LONGEST_SEND: usize = 1024;

/// How long a fault holds a packet back: a good part of an ACK timeout.
const DELAY: Duration = Duration::from_micros(300);

#[derive(Debug)]
pub(crate) struct Setup {
    pub(super) hosts: usize,
    pub(super) links: Vec<Link>,
    /// Whether faults may be more than a few struck packets.
    harsh: bool,
    /// What is wrong from the start.
    pub(super) trouble: Trouble,
}

/// Two QPs, on one host or two.
#[derive(Clone, Copy, Debug)]
pub(super) struct Link {
    pub qp_type: QpType,
    pub hosts: [usize; 2],
    pub srq: bool,
    pub tuning: Tuning,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    Send,
    SendWithImm,
    Write,
    WriteWithImm,
    Read,
    FetchAdd,
    CompareSwap,
    AtomicWrite,
    /// A write whose last byte is outside the region.
    Overrun,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub op: Op,
    pub len: usize,
    pub unsignalled: bool,
    /// Whether its receive is posted only later.
    pub early: bool,
}

/// Lane `2n` runs from the first QP of link `n` to the second, and the next lane back.
#[derive(Debug)]
pub(crate) enum Step {
    Post {
        lane: usize,
        requests: Vec<Request>,
    },
    /// Posts the receives that are lacking.
    Stock {
        lane: usize,
    },
    /// Lets time pass, and polls.
    Wait(Duration),
    Trouble(Trouble),
    /// The host crashes, or only its device fails.
    Kill {
        host: usize,
        crash: bool,
    },
}

impl Roll for Setup {
    fn roll(dice: &mut Dice<'_>) -> Self {
        use QpType::*;
        let (harsh, hosts, count) =
            (dice.below(3) > 0, dice.pick(&[2, 2, 3]), dice.pick(&[1, 1, 2, 3]));
        let link = |_| Link {
            qp_type: dice.pick(&[Rc, Rc, Rc, Rc, Rc, XrcSend, Uc, Ud]),
            hosts: dice.pick(&[[0, 1], [0, 1], [1, 0], [hosts - 1, 0], [1, 1]]),
            srq: dice.one_in(4),
            tuning: Tuning {
                mtu: dice.pick(&[Mtu::B256, Mtu::B256, Mtu::B1024]),
                psn: dice.psn(),
                timeout: dice.pick(&[8, 8, 10]),
                retry_cnt: dice.mostly(7, 6, &[0, 2]),
                rnr_retry: dice.mostly(7, 8, &[0, 3]),
                reads: dice.pick(&[4, 1, 2, 16]),
            },
        };
        let links = (0..count).map(link).collect();
        let trouble = if harsh {
            Trouble::weather(dice, None, DELAY)
        } else {
            Trouble::strike(dice, DATA_PACKETS, DELAY)
        };
        Self { hosts, links, harsh, trouble }
    }
}

impl Request {
    fn roll(dice: &mut Dice<'_>) -> Self {
        use Op::*;
        let op = dice.pick(&[
            Send,
            Send,
            SendWithImm,
            Write,
            Write,
            WriteWithImm,
            Read,
            Read,
            FetchAdd,
            FetchAdd,
            CompareSwap,
            AtomicWrite,
        ]);
        let op = dice.mostly(op, 200, &[Overrun]);
        let len = dice.pick(&[16, 0, 9, 256, 257, 600, 771, LONGEST_SEND]);
        // Longer than a QP's turn, and than one read request asks for.
        let long = dice.mostly(len, 64, &[5_000, 5_000, 17_000, 66_000]);
        let len = match op {
            FetchAdd | CompareSwap | AtomicWrite => 8,
            Send | SendWithImm => len,
            _ => long,
        };
        Self { op, len, unsignalled: dice.one_in(4), early: dice.one_in(10) }
    }
}

impl RollFor<Setup> for Step {
    fn roll(dice: &mut Dice<'_>, setup: &Setup) -> Self {
        let (choice, lane) = (dice.below(200), dice.below(2 * setup.links.len()));
        match choice {
            0..=79 => Self::Post {
                lane,
                requests: (0..dice.pick(&[1, 1, 2, 3])).map(|_| Request::roll(dice)).collect(),
            },
            80..=104 => Self::Stock { lane },
            105..=184 => Self::Wait(Duration::from_micros(dice.pick(&[2, 2, 10, 100, 400, 1500]))),
            _ if !setup.harsh => Self::Trouble(Trouble::strike(dice, DATA_PACKETS, DELAY)),
            185..=198 => Self::Trouble(Trouble::any(dice, setup.hosts, DATA_PACKETS, DELAY)),
            _ => Self::Kill { host: dice.below(setup.hosts), crash: dice.one_in(2) },
        }
    }
}

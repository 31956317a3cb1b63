//! Faults as data, with hosts named by number.

use std::net::IpAddr;
use std::time::Duration;

use softverbs_sim::{Action, Conditions, Direction, Fault, PacketKind, Rule};

use crate::dice::Dice;

pub(crate) const DATA_PACKETS: &[PacketKind] = {
    use PacketKind::*;
    &[Any, Any, Send, Write, ReadRequest, ReadResponse, Atomic, AtomicAck, Ack, Ack, Nak, RnrNak]
};

pub(crate) const CM_PACKETS: &[PacketKind] = {
    use PacketKind::*;
    &[Cm, Cm, Req, Mra, Rej, Rep, Rep, Rtu, Rtu, Dreq, Drep, SidrReq, SidrRep]
};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Trouble {
    /// A few chosen packets.
    Strike {
        action: Action,
        kind: PacketKind,
        nth: u8,
        times: u8,
    },
    /// What leaves this host, or any.
    Weather {
        from: Option<usize>,
        conditions: Conditions,
    },
    Partition {
        from: usize,
        to: usize,
        both_ways: bool,
    },
    PortDown(usize),
    PortUp(usize),
    LateCompletions(usize, Duration),
    Heal,
}

impl Trouble {
    /// A rule for one or two packets of one of `kinds`, which a delay holds for `delay`.
    pub fn strike(dice: &mut Dice<'_>, kinds: &[PacketKind], delay: Duration) -> Self {
        use Action::*;
        let action = dice.pick(&[Drop, Drop, Corrupt, Duplicate, Delay(delay)]);
        let (kind, nth) = (dice.pick(kinds), dice.pick(&[1, 1, 1, 2, 3, 5]));
        Self::Strike { action, kind, nth, times: dice.pick(&[1, 1, 2]) }
    }

    pub fn weather(dice: &mut Dice<'_>, from: Option<usize>, delay: Duration) -> Self {
        let mut chance = || dice.pick(&[0.0, 0.0, 0.03, 0.1, 0.3]);
        let conditions = Conditions::new()
            .loss(chance())
            .duplication(chance())
            .reordering(chance())
            .corruption(chance() / 4.0)
            .delay(dice.mostly(Duration::ZERO, 3, &[delay / 20, delay]))
            .jitter(dice.mostly(Duration::ZERO, 3, &[delay / 20, delay]))
            .bandwidth(dice.mostly(0, 6, &[1_000_000_000, 50_000_000]));
        Self::Weather { from, conditions }
    }

    /// Any trouble among `hosts` hosts. `delay` is a time that the protocol would notice.
    pub fn any(dice: &mut Dice<'_>, hosts: usize, kinds: &[PacketKind], delay: Duration) -> Self {
        let (choice, host) = (dice.below(16), dice.below(hosts));
        match choice {
            0..=3 => Self::strike(dice, kinds, delay),
            4..=9 => {
                let from = dice.one_in(2).then_some(host);
                Self::weather(dice, from, delay)
            }
            10 => Self::Partition { from: host, to: dice.below(hosts), both_ways: dice.one_in(2) },
            11 => Self::PortDown(host),
            12 => Self::PortUp(host),
            13 => Self::LateCompletions(host, delay),
            _ => Self::Heal,
        }
    }

    /// The most packets that it strikes.
    pub fn strikes(self) -> u32 {
        match self {
            Self::Strike { times, .. } => times.into(),
            Self::LateCompletions(..) | Self::PortUp(_) | Self::Heal => 0,
            _ => u32::MAX,
        }
    }

    /// The host that must be alive for it.
    pub fn host(self) -> Option<usize> {
        match self {
            Self::PortDown(host) | Self::PortUp(host) | Self::LateCompletions(host, _) => {
                Some(host)
            }
            _ => None,
        }
    }

    pub fn fault(self, ip: impl Fn(usize) -> IpAddr) -> Fault {
        match self {
            Self::Strike { action, kind, nth, times } => {
                Fault::Rule(Rule::new(action, kind).nth(nth.into()).times(times.into()))
            }
            Self::Weather { from, conditions } => Fault::Conditions(
                from.map_or(Direction::All, |it| Direction::From(ip(it))),
                conditions,
            ),
            Self::Partition { from, to, both_ways } => {
                let direction = if both_ways { Direction::Between } else { Direction::OneWay };
                Fault::Partition(direction(ip(from), ip(to)))
            }
            Self::PortDown(host) => Fault::PortDown(ip(host)),
            Self::PortUp(host) => Fault::PortUp(ip(host)),
            Self::LateCompletions(host, delay) => Fault::LateCompletions(ip(host), delay),
            Self::Heal => Fault::Heal,
        }
    }
}

//! The steps of the QP machine, as data.
//!
//! Each of two sides has two QPs, four regions, two windows, two CQs and two SRQs. QP `n` is on
//! side `n % 2`, and its peer is QP `n ^ 1`.

use softverbs_api::{Access, Mtu, QpState, QpType, SendOps};

use super::table::{self, TYPES};
use crate::choices::{Choices, Decode, DecodeFor};

pub(super) const QPS: usize = 4;
pub(super) const REGIONS: usize = 4;
pub(super) const REGION_LEN: usize = 1024;

#[derive(Debug)]
pub(crate) struct Setup {
    pub(super) configs: [QpConfig; QPS],
    pub(super) values: Values,
    pub(super) mtu: Mtu,
    pub(super) psn: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct QpConfig {
    pub qp_type: QpType,
    pub depth: u32,
    pub srq: bool,
    pub one_cq: bool,
    pub signal_all: bool,
    /// If set, the QP is an extended QP that declares those of these operations that its type has.
    pub extended: Option<SendOps>,
}

/// The QP attributes that decide the outcome of traffic.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Values {
    pub access: Access,
    pub rnr_retry: u8,
    pub reads: u8,
    pub served_reads: u8,
    pub qkey: u32,
    pub notify: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum MaskFlaw {
    /// The `n`th required attribute is left out.
    Lacks(usize),
    /// The `n`th attribute that the transition does not allow is added.
    Surplus(usize),
    /// The `n`th attribute that has a range gets a value outside it.
    OutOfRange(usize),
}

/// A part of a local region, which becomes a list of `pieces` SGEs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub region: usize,
    pub offset: usize,
    pub len: usize,
    pub pieces: usize,
    pub flaw: Option<Flaw>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    UnknownKey,
    /// The request uses the rkey in place of the lkey, or the other way round.
    OtherKey,
    /// The request uses the key that the region or window had before.
    StaleKey,
    /// The last byte of the request is outside the region or window.
    PastTheEnd,
    BeforeTheStart,
    Misaligned,
    TooManyPieces,
    /// Every SGE covers the whole span.
    Repeated,
    /// The request names a wrong Q_Key, or an SRQ that does not exist.
    Misdirected,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum RemoteTarget {
    Region(usize),
    /// Window 0 is of type 1, and window 1 of type 2.
    Window(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    Send,
    SendWithImm,
    SendWithInv,
    Write,
    WriteWithImm,
    Read,
    CompareSwap {
        hit: bool,
    },
    FetchAdd,
    AtomicWrite,
    LocalInv,
    /// Binds the type 2 window to the local span.
    Bind(Access),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub op: Op,
    pub local: Span,
    pub remote: (RemoteTarget, usize, Option<Flaw>),
    pub unsignalled: bool,
    pub solicited: bool,
    pub inline: bool,
    /// Whether to post the operation even if the QP or window cannot take it. Otherwise it is
    /// replaced by a send.
    pub force: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backing {
    Plain,
    Shared,
    ZeroBased,
    OnDemand,
    Device,
}

#[derive(Debug)]
pub(crate) enum Step {
    Send {
        qp: usize,
        requests: Vec<Request>,
    },
    Receive {
        qp: usize,
        count: usize,
        span: Span,
    },
    Poll {
        side: usize,
        cq: usize,
        most: usize,
    },
    /// Takes both QPs of a pair through RESET to RTS, and posts some receives.
    Connect {
        pair: usize,
        values: Values,
    },
    /// Takes a QP to `from` by legal transitions, and then tries the transition to `to`. `optional`
    /// is a mask of the attributes to add, as far as the transition allows them.
    Modify {
        qp: usize,
        from: Option<QpState>,
        to: Option<QpState>,
        optional: u32,
        flaw: Option<MaskFlaw>,
        values: Values,
    },
    /// Destroys the QP, if it exists, and makes a new one.
    Create {
        qp: usize,
        config: QpConfig,
    },
    Destroy {
        qp: usize,
    },
    /// Deregisters the region, if it exists, and registers a new one.
    Register {
        side: usize,
        region: usize,
        backing: Backing,
        access: Access,
        other_pd: bool,
    },
    Reregister {
        side: usize,
        region: usize,
        access: Access,
        other_pd: bool,
    },
    Deregister {
        side: usize,
        region: usize,
    },
    /// Binds the type 1 window.
    Bind {
        qp: usize,
        span: Span,
        access: Access,
    },
    Arm {
        side: usize,
        cq: usize,
        solicited_only: bool,
    },
    ResizeCq {
        side: usize,
        cq: usize,
        too_small: bool,
    },
    LimitSrq {
        qp: usize,
        limit: u32,
    },
}

fn rights(choices: &mut Choices<'_>, n: usize) -> Access {
    let all = Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
    let without = [Access::REMOTE_WRITE, Access::REMOTE_READ, Access::REMOTE_ATOMIC, all];
    all - choices.mostly(Access::empty(), n, &without)
}

fn region_rights(choices: &mut Choices<'_>) -> Access {
    let without =
        [Access::MW_BIND, Access::LOCAL_WRITE, Access::READ_WRITE_ATOMIC - Access::REMOTE_READ];
    (rights(choices, 2) | Access::LOCAL_WRITE | Access::MW_BIND)
        - choices.mostly(Access::empty(), 3, &without)
}

impl QpConfig {
    fn decode(choices: &mut Choices<'_>, qp_type: QpType) -> Self {
        let few = SendOps::SEND | SendOps::WRITE | SendOps::READ;
        Self {
            qp_type,
            depth: choices.pick(&[7, 7, 7, 3, 1]),
            srq: choices.one_in(4) && matches!(qp_type, QpType::Rc | QpType::Ud),
            one_cq: choices.one_in(2),
            signal_all: choices.one_in(4),
            extended: choices.mostly(
                None,
                3,
                &[Some(SendOps::all()), Some(SendOps::all()), Some(few)],
            ),
        }
    }
}

impl Values {
    fn decode(choices: &mut Choices<'_>) -> Self {
        Self {
            access: rights(choices, 8),
            rnr_retry: choices.pick(&[7, 7, 0, 1]),
            reads: choices.mostly(2, 6, &[1, 1, 0]),
            served_reads: choices.mostly(2, 6, &[1, 1, 0]),
            qkey: choices.mostly(0x1111, 8, &[0x2222]),
            notify: choices.one_in(2),
        }
    }
}

impl Span {
    fn decode(choices: &mut Choices<'_>, lens: &[usize], flaws: &[Option<Flaw>]) -> Self {
        let len = choices.pick(lens);
        let offset = choices.below(256) * 3 % (REGION_LEN - len + 1);
        let (region, pieces) = (choices.below(REGIONS), choices.mostly(1, 3, &[2]));
        Self { region, offset, len, pieces, flaw: choices.mostly(None, 14, flaws) }
    }
}

impl Request {
    fn decode(choices: &mut Choices<'_>) -> Self {
        use {Flaw::*, Op::*};
        let bind = Bind(rights(choices, 4));
        let zero_based = Bind(Access::REMOTE_WRITE | Access::REMOTE_READ | Access::ZERO_BASED);
        let (hit, miss) = (CompareSwap { hit: true }, CompareSwap { hit: false });
        let op = choices.pick(&[
            Send,
            Send,
            Send,
            SendWithImm,
            SendWithImm,
            Write,
            Write,
            Write,
            WriteWithImm,
            WriteWithImm,
            Read,
            Read,
            Read,
            hit,
            miss,
            FetchAdd,
            FetchAdd,
            AtomicWrite,
            bind,
            bind,
            zero_based,
            LocalInv,
            SendWithInv,
        ]);
        let lens: &[usize] = match op {
            CompareSwap { .. } | FetchAdd | AtomicWrite => &[8],
            // An RNR NAK for a later packet would leave the write half done.
            WriteWithImm => &[8, 0, 1, 255, 256],
            _ => &[8, 0, 1, 61, 64, 65, 255, 256, 257, 512, 700],
        };
        let local = [UnknownKey, OtherKey, StaleKey, PastTheEnd, TooManyPieces, Repeated].map(Some);
        let remote =
            [UnknownKey, OtherKey, StaleKey, PastTheEnd, BeforeTheStart, Misaligned, Misdirected];
        let target = choices.pick(&[0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 5]);
        let target = if target < REGIONS {
            RemoteTarget::Region(target)
        } else {
            RemoteTarget::Window(target - REGIONS)
        };
        let options = choices.byte();
        Self {
            op,
            local: Span::decode(choices, lens, &local),
            remote: (target, choices.below(256) * 3, choices.mostly(None, 9, &remote.map(Some))),
            unsignalled: options & 3 == 3,
            solicited: options & 4 != 0,
            inline: options >> 3 & 7 == 7,
            force: options >> 6 == 3,
        }
    }
}

impl Decode for Setup {
    fn decode(choices: &mut Choices<'_>) -> Self {
        use QpType::*;
        let mut pair = || {
            let qp_type = choices.pick(&[Rc, Rc, Rc, Rc, Uc, Uc, Ud, Ud, RawPacket, XrcSend]);
            let peer = if qp_type == XrcSend { XrcRecv } else { qp_type };
            (QpConfig::decode(choices, qp_type), QpConfig::decode(choices, peer))
        };
        let ((a, b), (c, d)) = (pair(), pair());
        let mtu = choices.pick(&[Mtu::B256, Mtu::B256, Mtu::B512, Mtu::B1024]);
        Self { configs: [a, b, c, d], values: Values::decode(choices), mtu, psn: choices.psn() }
    }
}

impl DecodeFor<Setup> for Step {
    fn decode(choices: &mut Choices<'_>, setup: &Setup) -> Self {
        use Step::*;
        // Most steps are for the first pair, so that they build on each other.
        let (choice, qp) = (choices.below(100), choices.pick(&[0, 0, 0, 1, 1, 2, 3]));
        let (side, cq, region) = (qp % 2, choices.below(2), choices.below(REGIONS));
        match choice {
            0..=34 => {
                let count = choices.pick(&[1, 1, 2, 3]);
                Send { qp, requests: (0..count).map(|_| Request::decode(choices)).collect() }
            }
            35..=43 => {
                let flaws = [Flaw::UnknownKey, Flaw::BeforeTheStart, Flaw::TooManyPieces].map(Some);
                let span = Span::decode(choices, &[768, 768, 768, 296, 256, 48, 8, 0], &flaws);
                Receive { qp: qp ^ 1, count: 1 + choices.below(3), span }
            }
            44..=55 => Poll { side, cq, most: choices.pick(&[64, 64, 1, 2]) },
            56..=68 => Connect { pair: qp / 2, values: Values::decode(choices) },
            69..=83 => {
                let states = QpState::ALL.map(Some);
                let from = choices.mostly(None, 2, &states);
                let from = from.filter(|from| table::can_be_in(setup.configs[qp].qp_type, *from));
                let to = choices.pick(&states);
                let to = choices.mostly(to, 3, &[None, Some(QpState::Rts), Some(QpState::Sqd)]);
                let n = choices.below(32);
                let flaws = [MaskFlaw::Lacks(n), MaskFlaw::Surplus(n), MaskFlaw::OutOfRange(n)];
                let (optional, flaw) = (choices.word(), choices.mostly(None, 3, &flaws.map(Some)));
                Modify { qp, from, to, optional, flaw, values: Values::decode(choices) }
            }
            84..=85 => {
                let qp_type = choices.mostly(setup.configs[qp].qp_type, 4, &TYPES);
                Create { qp, config: QpConfig::decode(choices, qp_type) }
            }
            86 => Destroy { qp },
            87..=90 => {
                use Backing::*;
                let backing = choices.pick(&[Plain, Shared, ZeroBased, OnDemand, Device]);
                Register {
                    side,
                    region,
                    backing,
                    access: region_rights(choices),
                    other_pd: choices.one_in(6),
                }
            }
            91 => Reregister {
                side,
                region,
                access: region_rights(choices),
                other_pd: choices.one_in(3),
            },
            92 => Deregister { side, region },
            93..=94 => {
                let span = Span::decode(choices, &[768, 768, 64, 0], &[Some(Flaw::PastTheEnd)]);
                Bind { qp, span, access: rights(choices, 4) }
            }
            95..=96 => Arm { side, cq, solicited_only: choices.one_in(2) },
            97 => ResizeCq { side, cq, too_small: choices.one_in(2) },
            _ => LimitSrq { qp: qp ^ 1, limit: choices.pick(&[1, 2, 3, 4, 0, 1000]) },
        }
    }
}

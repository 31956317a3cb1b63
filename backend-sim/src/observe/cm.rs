//! What can be observed of a connection manager: states reached, live objects, dropped messages.

use std::fmt;

/// A state of the InfiniBand communication manager, on one side of a connection or look-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum CmState {
    /// The exchange is over.
    Idle,
    /// Waiting for requests.
    Listen,
    /// A REQ is out.
    ReqSent,
    /// A REQ has come, and the program has not answered.
    ReqReceived,
    /// The REQ came again, and an MRA asked the peer for patience.
    MraReqSent,
    /// The peer asked for patience with our REQ.
    MraReqReceived,
    /// A REP is out.
    RepSent,
    /// A REP has come, and the program has not answered.
    RepReceived,
    /// The REP came again, and an MRA asked the peer for patience.
    MraRepSent,
    /// The peer asked for patience with our REP.
    MraRepReceived,
    /// Connected.
    Established,
    /// A DREQ is out.
    DreqSent,
    /// A DREQ has come, and the program has not answered.
    DreqReceived,
    /// Disconnected, while packets may still be in the network.
    TimeWait,
    /// A SIDR_REQ is out.
    SidrReqSent,
    /// A SIDR_REQ has come, and the program has not answered.
    SidrReqReceived,
}

impl CmState {
    /// Every state.
    pub const ALL: &[Self] = &[
        Self::Idle,
        Self::Listen,
        Self::ReqSent,
        Self::ReqReceived,
        Self::MraReqSent,
        Self::MraReqReceived,
        Self::RepSent,
        Self::RepReceived,
        Self::MraRepSent,
        Self::MraRepReceived,
        Self::Established,
        Self::DreqSent,
        Self::DreqReceived,
        Self::TimeWait,
        Self::SidrReqSent,
        Self::SidrReqReceived,
    ];
}

impl fmt::Display for CmState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Idle => "IDLE",
            Self::Listen => "LISTEN",
            Self::ReqSent => "REQ_SENT",
            Self::ReqReceived => "REQ_RCVD",
            Self::MraReqSent => "MRA_REQ_SENT",
            Self::MraReqReceived => "MRA_REQ_RCVD",
            Self::RepSent => "REP_SENT",
            Self::RepReceived => "REP_RCVD",
            Self::MraRepSent => "MRA_REP_SENT",
            Self::MraRepReceived => "MRA_REP_RCVD",
            Self::Established => "ESTABLISHED",
            Self::DreqSent => "DREQ_SENT",
            Self::DreqReceived => "DREQ_RCVD",
            Self::TimeWait => "TIMEWAIT",
            Self::SidrReqSent => "SIDR_REQ_SENT",
            Self::SidrReqReceived => "SIDR_REQ_RCVD",
        })
    }
}

/// What a host's connection manager holds now, and has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CmStats {
    /// Event channels.
    pub channels: usize,
    /// Ids, with those of requests that wait in a channel.
    pub ids: usize,
    /// Ports that ids are bound to.
    pub ports: usize,
    /// Connections and look-ups, in any state.
    pub connections: usize,
    /// Entries of the tables that recognise repeated requests and stale connections.
    pub remembered_peers: usize,
    /// Running timers.
    pub timers: usize,
    /// Messages sent again because no answer came.
    pub retransmissions: u64,
    /// A bit for each state.
    pub(crate) reached: u32,
}

impl CmStats {
    /// Every channel, id, port, connection, table entry and timer: 0 once all is destroyed.
    pub fn live_objects(&self) -> usize {
        let Self { channels, ids, ports, connections, remembered_peers, timers, .. } = self;
        channels + ids + ports + connections + remembered_peers + timers
    }

    /// The states that any id has been in.
    pub fn states_reached(&self) -> impl Iterator<Item = CmState> + use<> {
        let reached = self.reached;
        CmState::ALL.iter().copied().filter(move |state| reached & 1 << *state as u32 != 0)
    }
}

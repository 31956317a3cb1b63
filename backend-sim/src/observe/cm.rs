//! The statistics of a connection manager: states reached, live objects and retransmissions.

use std::fmt;

macro_rules! cm_states {
    ($(#[doc = $meaning:literal] $state:ident = $name:literal,)*) => {
        /// A state of the InfiniBand communication manager, on one side of a connection or look-up.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum CmState {
            $(#[doc = $meaning] $state,)*
        }

        impl CmState {
            /// Every state.
            pub const ALL: &[Self] = &[$(Self::$state),*];
        }

        impl fmt::Display for CmState {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad([$($name),*][*self as usize])
            }
        }
    };
}

cm_states! {
    /// The connection or look-up has ended.
    Idle = "IDLE",
    /// The id waits for requests.
    Listen = "LISTEN",
    /// A REQ has been sent, and awaits its answer.
    ReqSent = "REQ_SENT",
    /// A REQ has arrived, and the program has not answered.
    ReqReceived = "REQ_RCVD",
    /// The REQ arrived again, and an MRA has asked the peer to wait longer.
    MraReqSent = "MRA_REQ_SENT",
    /// The peer has answered our REQ with an MRA, which asks us to wait longer.
    MraReqReceived = "MRA_REQ_RCVD",
    /// A REP has been sent, and awaits its answer.
    RepSent = "REP_SENT",
    /// A REP has arrived, and the program has not answered.
    RepReceived = "REP_RCVD",
    /// The REP arrived again, and an MRA has asked the peer to wait longer.
    MraRepSent = "MRA_REP_SENT",
    /// The peer has answered our REP with an MRA, which asks us to wait longer.
    MraRepReceived = "MRA_REP_RCVD",
    /// The connection is established.
    Established = "ESTABLISHED",
    /// A DREQ has been sent, and awaits its answer.
    DreqSent = "DREQ_SENT",
    /// A DREQ has arrived, and the program has not answered.
    DreqReceived = "DREQ_RCVD",
    /// The connection has ended, but its packets may still be in the network.
    TimeWait = "TIMEWAIT",
    /// A SIDR_REQ has been sent, and awaits its answer.
    SidrReqSent = "SIDR_REQ_SENT",
    /// A SIDR_REQ has arrived, and the program has not answered.
    SidrReqReceived = "SIDR_REQ_RCVD",
}

/// What a host's connection manager holds now, and has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CmStats {
    /// The number of event channels.
    pub channels: usize,
    /// The number of ids, including those of connection requests that wait in a channel.
    pub ids: usize,
    /// The number of ports that ids are bound to.
    pub ports: usize,
    /// The number of connections and look-ups, in any state.
    pub connections: usize,
    /// The number of entries in the tables that recognise repeated requests and stale connections.
    pub remembered_peers: usize,
    /// The number of running timers.
    pub timers: usize,
    /// The number of messages that were sent again because no answer came.
    pub retransmissions: u64,
    /// One bit for each state that has been reached.
    pub(crate) reached: u32,
}

impl CmStats {
    /// Counts the channels, ids, ports, connections, table entries and timers that are left.
    pub fn live_objects(&self) -> usize {
        let Self { channels, ids, ports, connections, remembered_peers, timers, .. } = self;
        channels + ids + ports + connections + remembered_peers + timers
    }

    /// Returns the states that any id has been in.
    pub fn states_reached(&self) -> impl Iterator<Item = CmState> + use<> {
        let reached = self.reached;
        CmState::ALL.iter().copied().filter(move |state| reached & 1 << *state as u32 != 0)
    }
}

//! Links: what carries packets between engines.
//!
//! [`Link`] is the one seam between a node and its carrier. Whatever watches or disturbs traffic
//! is a `Link` that wraps another, so it works on every carrier.

pub(crate) mod cable;
pub(crate) mod memory;
pub(crate) mod tap;
pub(crate) mod udp;

use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use softverbs_api::Result;

use crate::DropReason;
use crate::engine::{Membership, Outbox, Silence};
use crate::node::{Core, Errands};
use crate::time::Time;
use crate::wire::icrc::{Flow, Sum};
use crate::wire::{Envelope, ICRC_LEN};

/// Marks a packet that is not sealed yet to arrive with a wrong ICRC, on any link.
fn mark_damaged(packet: &mut [u8]) {
    packet.last_mut().into_iter().for_each(|byte| *byte = 1);
}

#[inline]
fn is_marked_damaged(packet: &[u8]) -> bool {
    packet.last() != Some(&0)
}

/// Writes the ICRC of a packet that has none yet, and then does any damage that it is marked for.
#[inline]
pub(crate) fn seal(flow: Flow, ip_id: u16, packet: &mut [u8], payload: Option<Sum>) {
    let damaged = is_marked_damaged(packet);
    flow.seal(ip_id, packet, payload);
    if damaged && let Some(byte) = packet.iter_mut().nth_back(ICRC_LEN) {
        *byte ^= 1;
    }
}

/// A node's place on its link.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attachment {
    /// What sets it apart from other nodes on its addresses.
    pub slot: u8,
    /// The bytes that a receiver can be expected to queue.
    pub budget: u32,
    /// Whether its packets need ICRCs.
    pub seals: bool,
}

/// What one [`Link::receive`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Intake {
    Nothing,
    /// Something, and that was all.
    Drained,
    /// A full batch: more may be waiting.
    More,
}

impl Intake {
    /// Enough batches to empty the fullest queue. A flood can hold up no more than these.
    pub const MAX_ROUNDS: usize = 2048;
}

/// Where a link reports. It is the engine, or a wrapping link on the way there.
pub(crate) trait Sink {
    /// A packet has arrived. If the link carries ICRCs, it has checked this one.
    fn packet(&mut self, envelope: &Envelope, bytes: &[u8]);
    /// The link has dropped a packet, on its way in or out.
    fn dropped(&mut self, envelope: &Envelope, reason: DropReason);
    /// The node in `slot` of `address` has ended, and its last packet has been reported.
    fn peer_died(&mut self, address: IpAddr, slot: u8);
}

/// Keeps a CM port from the other nodes on an address, until it is dropped.
#[derive(Debug, Default)]
pub(crate) struct Claim {
    _names: Option<Box<dyn std::fmt::Debug + Send + Sync>>,
}

/// One node's connection to its network. Every call is made under the node's lock.
pub(crate) trait Link: Send {
    /// Takes a place on the network for `core`. Nothing below is called before this has succeeded.
    fn attach(&mut self, core: &Arc<Core>) -> Result<Attachment>;

    /// Leaves the network, and closes every descriptor.
    fn detach(&mut self);

    /// In a forked child: detaches if the parent keeps the place, and says whether it did.
    fn after_fork(&mut self) -> bool {
        false
    }

    /// Sends a batch, and may leave an empty one in its place. A link that carries ICRCs seals each
    /// packet in place. Nodes that the caller must run to finish the delivery are added to `errands`.
    fn send(&mut self, now: Time, batch: &mut Outbox, sink: &mut dyn Sink, errands: &mut Errands);

    /// Reports a bounded number of the packets that have arrived, without blocking.
    fn receive(&mut self, now: Time, sink: &mut dyn Sink) -> Intake;

    /// Does the housekeeping that is due by `now`, or that [`control_fd`](Self::control_fd) has
    /// `signalled`. The runtime calls it at each turn; a program's polls do not.
    fn serve(&mut self, _now: Time, _signalled: bool, _sink: &mut dyn Sink, _: &mut Errands) {}

    /// Sends at once all that it holds back, because the node is about to end.
    fn flush(&mut self, _now: Time, _sink: &mut dyn Sink, _: &mut Errands) {}

    /// When the link next needs a turn.
    fn next_deadline(&self) -> Option<Time> {
        None
    }

    /// Gives each descriptor that is readable when `receive` has work.
    fn data_fds(&self, _each: &mut dyn FnMut(RawFd)) {}

    /// A descriptor that is readable when `serve` has work.
    fn control_fd(&self) -> Option<RawFd> {
        None
    }

    /// Joins or leaves a multicast group. A node that has joined receives its own packets too.
    fn set_membership(&mut self, change: Membership) -> Result<()>;

    /// Whether packets from the node's address `src` have a route to `dst`.
    fn reaches(&self, src: IpAddr, dst: IpAddr) -> bool;

    /// Why the node of QP `qpn` at `peer` has not answered.
    fn why_silent(&mut self, _now: Time, _peer: IpAddr, _qpn: u32) -> Silence {
        Silence::Unexplained
    }

    /// Claims a CM port. Fails with `EADDRINUSE` if another node on `address` has it.
    fn claim_port(&mut self, _address: IpAddr, _space: u16, _port: u16) -> Result<Claim> {
        Ok(Claim::default())
    }
}

//! The model of connection management. It knows the phases of an id, the result of each call in
//! each phase, and which events can follow from what the two programs have done.

use std::time::Duration;

use libc::{EINVAL, EISCONN, ETIMEDOUT};
use softverbs_api::raw::{CmEvent, CmIdHandle};
use softverbs_api::{CmEventKind as Kind, RejectReason};

use super::steps::Call;
use crate::verdict::Verdict;

/// A message that is answered within this time has most of its fifteen retries left.
const PROMPT: Duration = Duration::from_secs(20);
/// No message times out sooner than this, which is sixteen tries of four seconds.
const TIMEOUT: Duration = Duration::from_secs(64);
/// Retries must recover from faults that affect up to this many messages.
const RECOVERABLE_FAULTS: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Resolving,
    Routing,
    Routed,
    Connecting,
    /// The client has received the server's response.
    Responded,
    Requested,
    Accepted,
    Connected,
    /// The id has asked to disconnect.
    Disconnecting,
    /// The id has received `DISCONNECTED`.
    Disconnected,
    /// The id can receive no more events.
    Closed,
}

#[derive(Debug)]
pub(super) struct Id {
    /// This is `None` once the id is destroyed.
    pub handle: Option<CmIdHandle>,
    pub host: usize,
    pub attempt: usize,
    pub phase: Phase,
    pub qp_num: u32,
    /// The time at which the id last sent a message that needs an answer.
    pub sent_at: Duration,
    /// The time at which the id accepted or established the connection.
    pub accepted_at: Option<Duration>,
    /// Whether the id refused or abandoned the connection before it was established.
    aborted: bool,
    /// Whether the id has disconnected or been destroyed.
    left: bool,
    /// Whether an event must arrive for the id, unless there has been a fault.
    pub event_due: bool,
    /// Whether the peer's REJ has reached the id without an event, unless there has been a fault.
    peer_aborted: bool,
    /// Whether the id was told of a first packet, which stands in for the peer's RTU.
    notified: bool,
}

/// One call of `connect`, and the ids that result from it. A retried request can create several
/// server ids.
#[derive(Debug)]
pub(super) struct Attempt {
    pub client: usize,
    pub datagram: bool,
    servers: Vec<usize>,
    /// The server id whose response the client accepted.
    partner: Option<usize>,
    /// Whether the service has lacked a listener at any time since the call.
    pub lacked_listener: bool,
}

#[derive(Debug, Default)]
pub(super) struct Model {
    pub ids: Vec<Id>,
    pub attempts: Vec<Attempt>,
    /// The greatest number of messages that faults may have affected.
    pub faulted_packets: u32,
    /// Whether a QP number has been offered twice, in which case a CM may end a connection as
    /// stale.
    pub stale: bool,
}

/// Returns private data that names the id which sends it.
pub(super) fn private_data(id: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (id + 1 + at * 3) as u8).collect()
}

fn sender(data: &[u8], len: usize) -> Option<usize> {
    let id = usize::from(*data.first()?).checked_sub(1)?;
    data.starts_with(&private_data(id, len)).then_some(id)
}

/// Returns the greatest lengths of private data for connect, accept and reject.
pub(super) fn max_private_data(datagram: bool) -> [usize; 3] {
    if datagram { [180, 136, 136] } else { [56, 196, 148] }
}

impl Model {
    pub fn add(
        &mut self,
        handle: CmIdHandle,
        host: usize,
        attempt: usize,
        phase: Phase,
        qp_num: u32,
    ) -> usize {
        let (sent_at, accepted_at, aborted, left, event_due, peer_aborted, notified) =
            Default::default();
        self.ids.push(Id {
            handle: Some(handle),
            host,
            attempt,
            phase,
            qp_num,
            sent_at,
            accepted_at,
            aborted,
            left,
            event_due,
            peer_aborted,
            notified,
        });
        self.ids.len() - 1
    }

    pub fn attempt(
        &mut self,
        handle: CmIdHandle,
        host: usize,
        datagram: bool,
        qp_num: u32,
    ) -> usize {
        let client = self.add(handle, host, self.attempts.len(), Phase::Resolving, qp_num);
        self.attempts.push(Attempt {
            client,
            datagram,
            servers: Vec::new(),
            partner: None,
            lacked_listener: false,
        });
        client
    }

    pub fn is_datagram(&self, id: usize) -> bool {
        self.attempts[self.ids[id].attempt].datagram
    }

    /// Returns the ids at the other end of an id's attempt.
    fn peers(&self, id: usize) -> Vec<usize> {
        let attempt = &self.attempts[self.ids[id].attempt];
        if attempt.client == id { attempt.servers.clone() } else { vec![attempt.client] }
    }

    /// Returns the peer that acts on the messages of `id`.
    fn recipient(&self, id: usize) -> Option<usize> {
        let attempt = &self.attempts[self.ids[id].attempt];
        match attempt.partner {
            _ if attempt.client == id => attempt.partner.or(attempt.servers.last().copied()),
            partner => partner.is_none_or(|partner| partner == id).then_some(attempt.client),
        }
    }

    fn expect_peer_event(&mut self, id: usize, phases: &[Phase]) {
        if let Some(peer) = self.recipient(id) {
            self.ids[peer].event_due |= phases.contains(&self.ids[peer].phase);
        }
    }

    /// Returns the call that advances an id's connection, unless the id is waiting for its peer.
    pub fn next_call(&self, id: usize) -> Option<Call> {
        match self.ids[id].phase {
            Phase::Requested => Some(Call::Accept),
            Phase::Responded => Some(Call::Establish),
            Phase::Connected => Some(Call::Disconnect),
            Phase::Disconnected if !self.ids[id].left => Some(Call::Disconnect),
            Phase::Disconnected | Phase::Closed | Phase::Routed => Some(Call::Destroy),
            _ => None,
        }
    }

    /// Rejects the id's connection if it is not yet established, and returns whether it did.
    fn abort(&mut self, index: usize) -> bool {
        use Phase::*;
        let datagram = self.is_datagram(index);
        let id = &mut self.ids[index];
        if id.phase != Requested
            && (datagram || !matches!(id.phase, Connecting | Responded | Accepted))
        {
            return false;
        }
        (id.phase, id.aborted) = (Closed, true);
        if !id.peer_aborted {
            self.expect_peer_event(
                index,
                &[Connecting, Responded, Accepted, Connected, Disconnecting],
            );
            if let Some(peer) =
                self.recipient(index).filter(|peer| self.ids[*peer].phase == Requested)
            {
                self.ids[peer].peer_aborted = !datagram;
            }
        }
        true
    }

    /// Checks the result of a call, which is 0 or an errno, and updates the model.
    pub fn check_call(
        &mut self,
        index: usize,
        call: Call,
        overlong: bool,
        errno: i32,
        now: Duration,
    ) -> Verdict {
        use Phase::*;
        let (phase, datagram) = (self.ids[index].phase, self.is_datagram(index));
        // An id that has not accepted is not told that its client has gone.
        let may_be_gone =
            phase == Requested && self.peers(index).iter().any(|peer| self.ids[*peer].aborted);
        let is_gone =
            phase == Requested && self.ids[index].peer_aborted && self.faulted_packets == 0;
        let unsure = may_be_gone && errno != 0;
        let wanted = match (call, phase) {
            (Call::Accept | Call::Reject, _) if is_gone || unsure => {
                if call == Call::Accept || !overlong {
                    (self.ids[index].phase, self.ids[index].aborted) = (Closed, true);
                }
                EINVAL
            }
            (Call::Accept, Requested) if !overlong => {
                let id = &mut self.ids[index];
                (id.phase, id.sent_at, id.accepted_at) =
                    (if datagram { Closed } else { Accepted }, now, Some(now));
                self.expect_peer_event(index, &[Connecting]);
                0
            }
            (Call::Establish, Responded) => {
                (self.ids[index].phase, self.ids[index].accepted_at) = (Connected, Some(now));
                self.expect_peer_event(index, &[Accepted]);
                0
            }
            // Linux abandons a connection on which one of these calls has failed.
            (Call::Accept | Call::Establish, _) => {
                self.abort(index);
                EINVAL
            }
            (Call::Reject, _) if !overlong => {
                if self.abort(index) {
                    0
                } else {
                    EINVAL
                }
            }
            (Call::Notify, Accepted) => {
                let id = &mut self.ids[index];
                (id.event_due, id.notified) = (true, true);
                0
            }
            (Call::Notify, Connected) if !self.stale || errno == EISCONN => EISCONN,
            (Call::Disconnect, Routed) => EINVAL,
            (Call::Disconnect | Call::Destroy, _) => {
                self.leave(index, call == Call::Destroy, now);
                0
            }
            _ => EINVAL,
        };
        ensure!(
            errno == wanted,
            "{call:?} on id {index} in {phase:?} gave errno {errno}, and the model's {wanted}"
        );
        Ok(())
    }

    pub fn leave(&mut self, index: usize, destroy: bool, now: Duration) {
        let phase = self.ids[index].phase;
        match phase {
            Phase::Connected => {
                let id = &mut self.ids[index];
                (id.phase, id.sent_at, id.left) = (Phase::Disconnecting, now, true);
                self.expect_peer_event(index, &[Phase::Connected]);
            }
            Phase::Disconnected if !std::mem::replace(&mut self.ids[index].left, true) => {
                self.expect_peer_event(index, &[Phase::Disconnecting])
            }
            _ => {}
        }
        if destroy {
            self.abort(index);
            let id = &mut self.ids[index];
            (id.handle, id.phase, id.left, id.event_due) = (None, Phase::Closed, true, false);
        }
    }

    /// Checks a `CONNECT_REQUEST` event, and returns the index of its new id.
    pub fn check_request(
        &mut self,
        event: &CmEvent,
        datagram: bool,
        qp_num: u32,
    ) -> Verdict<usize> {
        let client = sender(&event.param.private_data, max_private_data(datagram)[0])
            .and_then(|id| Some((id, self.ids.get(id)?)));
        let Some((client, &Id { attempt, qp_num: theirs, .. })) = client else {
            fail!("no client made the request {event:?}")
        };
        ensure!(
            self.attempts[attempt].client == client && self.attempts[attempt].datagram == datagram,
            "no client made the request {event:?}"
        );
        let offer =
            (event.param.qp_num, event.param.responder_resources, event.param.initiator_depth);
        ensure!(datagram || offer == (theirs, 2, 1), "id {client} did not offer {event:?}");
        let gave_up = self.ids[client].aborted;
        let holds = |id: &&usize| match self.ids[**id].phase {
            Phase::Requested => !gave_up,
            phase => matches!(phase, Phase::Accepted | Phase::Connected | Phase::Disconnecting),
        };
        let holder = self.attempts[attempt].servers.iter().find(holds);
        ensure!(
            holder.is_none(),
            "the request of id {client} came again, though id {holder:?} has it"
        );
        let server = self.add(event.id, 0, attempt, Phase::Requested, qp_num);
        self.attempts[attempt].servers.push(server);
        self.ids[client].event_due = false;
        Ok(server)
    }

    /// Returns whether every retry of the id's last message may have gone unanswered.
    fn may_time_out(&self, index: usize, now: Duration) -> bool {
        let (id, peers) = (&self.ids[index], self.peers(index));
        let prompt = |peer: &Id| {
            !peer.aborted
                && !peer.left
                && !peer.notified
                && peer.accepted_at.is_some_and(|at| at < id.sent_at + PROMPT)
        };
        let answered = match id.phase {
            // Without a listener each retry is refused. The answer to a look-up is never repeated.
            Phase::Connecting if peers.is_empty() => true,
            Phase::Connecting => {
                !self.is_datagram(index) && peers.iter().any(|peer| prompt(&self.ids[*peer]))
            }
            Phase::Accepted => {
                self.attempts[id.attempt].partner == Some(index) && prompt(&self.ids[peers[0]])
            }
            _ => false,
        };
        (self.stale || now >= id.sent_at + TIMEOUT)
            && (self.faulted_packets > RECOVERABLE_FAULTS || !answered)
    }

    /// Checks any event other than `CONNECT_REQUEST`, and updates the model.
    pub fn check_event(&mut self, index: usize, event: &CmEvent, now: Duration) -> Verdict {
        use Phase::*;
        let (id, peers, datagram) = (&self.ids[index], self.peers(index), self.is_datagram(index));
        let any_peer = |did: fn(&Id) -> bool| peers.iter().any(|peer| did(&self.ids[*peer]));
        let (data, lacked_listener) =
            (&event.param.private_data, self.attempts[id.attempt].lacked_listener);
        let accepter = sender(data, max_private_data(datagram)[1])
            .filter(|it| peers.contains(it) && self.ids[*it].accepted_at.is_some());
        let refused = any_peer(|peer| peer.aborted);
        let timed_out = event.status == -ETIMEDOUT && self.may_time_out(index, now);
        let (legal, next) = match (id.phase, event.kind) {
            (Resolving, Kind::ADDR_RESOLVED) => (true, Routing),
            (Resolving, Kind::ADDR_ERROR) => (self.faulted_packets > RECOVERABLE_FAULTS, Closed),
            (Routing, Kind::ROUTE_RESOLVED) => (true, Routed),
            (Connecting, Kind::CONNECT_RESPONSE) => {
                let offer = (
                    event.param.qp_num,
                    event.param.responder_resources,
                    event.param.initiator_depth,
                );
                (
                    !datagram && accepter.is_some_and(|it| offer == (self.ids[it].qp_num, 1, 2)),
                    Responded,
                )
            }
            (Connecting, Kind::ESTABLISHED) => (
                datagram
                    && accepter.is_some_and(|it| {
                        Some(self.ids[it].qp_num) == event.ud.map(|ud| ud.qp_num)
                    }),
                Closed,
            ),
            (Connecting, Kind::UNREACHABLE) if datagram && event.status > 0 => {
                (lacked_listener || refused || self.faulted_packets > RECOVERABLE_FAULTS, Closed)
            }
            (Connecting | Accepted, Kind::UNREACHABLE) => (timed_out, Closed),
            (Accepted, Kind::ESTABLISHED) => {
                (id.notified || any_peer(|peer| peer.accepted_at.is_some()), Connected)
            }
            (Connecting | Responded | Accepted | Connected | Disconnecting, Kind::REJECTED) => {
                let with_data = data.iter().all(|byte| *byte == 0)
                    || sender(data, max_private_data(false)[2])
                        .is_some_and(|it| peers.contains(&it));
                let cause = match RejectReason(event.status as u16) {
                    RejectReason::INVALID_SERVICE_ID => lacked_listener && id.phase == Connecting,
                    RejectReason::CONSUMER_DEFINED => refused || lacked_listener,
                    RejectReason::TIMEOUT => refused,
                    RejectReason::STALE_CONN => self.stale,
                    _ => false,
                };
                (cause && with_data && !datagram, Closed)
            }
            (Accepted | Connected | Disconnecting, Kind::DISCONNECTED) => {
                let answered = event.status == 0
                    && (any_peer(|peer| peer.left)
                        || id.phase == Disconnecting && self.faulted_packets > 0);
                (answered || timed_out && id.phase == Disconnecting || self.stale, Disconnected)
            }
            (Disconnected, Kind::TIMEWAIT_EXIT) => (true, Closed),
            _ => (false, Closed),
        };
        ensure!(legal, "id {index} in {:?} cannot get {event:?}", id.phase);
        if next == Responded {
            self.attempts[id.attempt].partner = accepter;
        }
        let id = &mut self.ids[index];
        (id.phase, id.event_due) = (next, false);
        Ok(())
    }
}

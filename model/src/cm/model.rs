//! What a program may see of connection management: the stages of an id, what each call gives in each
//! stage, and which events can come, given what the two programs have done.

use std::time::Duration;

use libc::{EINVAL, EISCONN, ETIMEDOUT};
use softverbs_api::raw::{CmEvent, CmIdHandle};
use softverbs_api::{CmEventKind as Kind, RejectReason};

use super::steps::Call;
use crate::verdict::Verdict;

/// A message that is answered within this time has most of its fifteen repeats left.
const PROMPT: Duration = Duration::from_secs(20);
/// No timeout comes sooner: sixteen tries of four seconds.
const TIMEOUT: Duration = Duration::from_secs(64);
/// The most strikes that the repeats must make up for.
const FEW: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Resolving,
    Routing,
    Routed,
    Asking,
    /// The client has the server's response.
    Offered,
    Requested,
    Accepted,
    Connected,
    /// It has asked to disconnect.
    Leaving,
    /// It has had `DISCONNECTED`.
    Ended,
    /// Nothing more can come.
    Over,
}

#[derive(Debug)]
pub(super) struct Id {
    /// `None` once it is destroyed.
    pub handle: Option<CmIdHandle>,
    pub host: usize,
    pub attempt: usize,
    pub phase: Phase,
    pub qp_num: u32,
    /// When it last sent a message that wants an answer.
    pub asked: Duration,
    /// When it accepted or established.
    pub agreed: Option<Duration>,
    /// It has refused the connection or given it up before it stood.
    aborted: bool,
    /// It has disconnected, or been destroyed.
    left: bool,
    /// With no faults, an event must have come once the network is at rest.
    pub owed: bool,
    /// With no faults, the peer's refusal has reached it in silence.
    forsaken: bool,
    /// It has taken a first packet in place of the peer's confirmation.
    notified: bool,
}

/// One call of `connect`, and all that comes of it. A repeated request can make several servers.
#[derive(Debug)]
pub(super) struct Attempt {
    pub client: usize,
    pub datagram: bool,
    servers: Vec<usize>,
    /// The server whose response the client took.
    partner: Option<usize>,
    /// The service has been without a listener at some time since.
    pub unserved: bool,
}

#[derive(Debug, Default)]
pub(super) struct Model {
    pub ids: Vec<Id>,
    pub attempts: Vec<Attempt>,
    /// The most messages that faults may have struck.
    pub strikes: u32,
    /// A QP number has been offered twice, so a CM may end a connection by itself.
    pub stale: bool,
}

/// Private data that names the id which sent it.
pub(super) fn private_data(id: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (id + 1 + at * 3) as u8).collect()
}

fn sender(data: &[u8], len: usize) -> Option<usize> {
    let id = usize::from(*data.first()?).checked_sub(1)?;
    data.starts_with(&private_data(id, len)).then_some(id)
}

/// The most private data to connect, accept and reject with.
pub(super) fn room(datagram: bool) -> [usize; 3] {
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
        let (asked, agreed, aborted, left, owed, forsaken, notified) = Default::default();
        self.ids.push(Id {
            handle: Some(handle),
            host,
            attempt,
            phase,
            qp_num,
            asked,
            agreed,
            aborted,
            left,
            owed,
            forsaken,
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
            unserved: false,
        });
        client
    }

    pub fn is_datagram(&self, id: usize) -> bool {
        self.attempts[self.ids[id].attempt].datagram
    }

    /// Those at the other end of an id's attempt.
    fn peers(&self, id: usize) -> Vec<usize> {
        let attempt = &self.attempts[self.ids[id].attempt];
        if attempt.client == id { attempt.servers.clone() } else { vec![attempt.client] }
    }

    /// The peer that listens to what `id` says.
    fn hearer(&self, id: usize) -> Option<usize> {
        let attempt = &self.attempts[self.ids[id].attempt];
        match attempt.partner {
            _ if attempt.client == id => attempt.partner.or(attempt.servers.last().copied()),
            partner => partner.is_none_or(|partner| partner == id).then_some(attempt.client),
        }
    }

    fn tell(&mut self, id: usize, phases: &[Phase]) {
        if let Some(peer) = self.hearer(id) {
            self.ids[peer].owed |= phases.contains(&self.ids[peer].phase);
        }
    }

    /// The call that takes an id's connection on, if it is not waiting for its peer.
    pub fn next_call(&self, id: usize) -> Option<Call> {
        match self.ids[id].phase {
            Phase::Requested => Some(Call::Accept),
            Phase::Offered => Some(Call::Establish),
            Phase::Connected => Some(Call::Disconnect),
            Phase::Ended if !self.ids[id].left => Some(Call::Disconnect),
            Phase::Ended | Phase::Over | Phase::Routed => Some(Call::Destroy),
            _ => None,
        }
    }

    /// Sends a refusal, if the connection is one that does not stand yet.
    fn abort(&mut self, index: usize) -> bool {
        use Phase::*;
        let datagram = self.is_datagram(index);
        let id = &mut self.ids[index];
        if id.phase != Requested && (datagram || !matches!(id.phase, Asking | Offered | Accepted)) {
            return false;
        }
        (id.phase, id.aborted) = (Over, true);
        if !id.forsaken {
            self.tell(index, &[Asking, Offered, Accepted, Connected, Leaving]);
            if let Some(peer) = self.hearer(index).filter(|peer| self.ids[*peer].phase == Requested)
            {
                self.ids[peer].forsaken = !datagram;
            }
        }
        true
    }

    /// Judges the outcome of a call, which is 0 or an errno, and follows it.
    pub fn called(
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
        let is_gone = phase == Requested && self.ids[index].forsaken && self.strikes == 0;
        let unsure = may_be_gone && errno != 0;
        let wanted = match (call, phase) {
            (Call::Accept | Call::Reject, _) if is_gone || unsure => {
                if call == Call::Accept || !overlong {
                    (self.ids[index].phase, self.ids[index].aborted) = (Over, true);
                }
                EINVAL
            }
            (Call::Accept, Requested) if !overlong => {
                let id = &mut self.ids[index];
                (id.phase, id.asked, id.agreed) =
                    (if datagram { Over } else { Accepted }, now, Some(now));
                self.tell(index, &[Asking]);
                0
            }
            (Call::Establish, Offered) => {
                (self.ids[index].phase, self.ids[index].agreed) = (Connected, Some(now));
                self.tell(index, &[Accepted]);
                0
            }
            // Linux gives up a connection on which one of these has failed.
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
                (id.owed, id.notified) = (true, true);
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
                (id.phase, id.asked, id.left) = (Phase::Leaving, now, true);
                self.tell(index, &[Phase::Connected]);
            }
            Phase::Ended if !std::mem::replace(&mut self.ids[index].left, true) => {
                self.tell(index, &[Phase::Leaving])
            }
            _ => {}
        }
        if destroy {
            self.abort(index);
            let id = &mut self.ids[index];
            (id.handle, id.phase, id.left, id.owed) = (None, Phase::Over, true, false);
        }
    }

    /// Judges a request, and gives its new id.
    pub fn requested(&mut self, event: &CmEvent, datagram: bool, qp_num: u32) -> Verdict<usize> {
        let client = sender(&event.param.private_data, room(datagram)[0])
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
            phase => matches!(phase, Phase::Accepted | Phase::Connected | Phase::Leaving),
        };
        let holder = self.attempts[attempt].servers.iter().find(holds);
        ensure!(
            holder.is_none(),
            "the request of id {client} came again, though id {holder:?} has it"
        );
        let server = self.add(event.id, 0, attempt, Phase::Requested, qp_num);
        self.attempts[attempt].servers.push(server);
        self.ids[client].owed = false;
        Ok(server)
    }

    /// Whether a message of `index` may have gone unanswered to the end.
    fn may_time_out(&self, index: usize, now: Duration) -> bool {
        let (id, peers) = (&self.ids[index], self.peers(index));
        let prompt = |peer: &Id| {
            !peer.aborted
                && !peer.left
                && !peer.notified
                && peer.agreed.is_some_and(|at| at < id.asked + PROMPT)
        };
        let answered = match id.phase {
            // With no listener each repeat is refused, and the answer to a look-up is not repeated.
            Phase::Asking if peers.is_empty() => true,
            Phase::Asking => {
                !self.is_datagram(index) && peers.iter().any(|peer| prompt(&self.ids[*peer]))
            }
            Phase::Accepted => {
                self.attempts[id.attempt].partner == Some(index) && prompt(&self.ids[peers[0]])
            }
            _ => false,
        };
        (self.stale || now >= id.asked + TIMEOUT) && (self.strikes > FEW || !answered)
    }

    /// Judges any other event, and follows it.
    pub fn happened(&mut self, index: usize, event: &CmEvent, now: Duration) -> Verdict {
        use Phase::*;
        let (id, peers, datagram) = (&self.ids[index], self.peers(index), self.is_datagram(index));
        let any_peer = |did: fn(&Id) -> bool| peers.iter().any(|peer| did(&self.ids[*peer]));
        let (data, unserved) = (&event.param.private_data, self.attempts[id.attempt].unserved);
        let accepter = sender(data, room(datagram)[1])
            .filter(|it| peers.contains(it) && self.ids[*it].agreed.is_some());
        let refused = any_peer(|peer| peer.aborted);
        let timed_out = event.status == -ETIMEDOUT && self.may_time_out(index, now);
        let (legal, next) = match (id.phase, event.kind) {
            (Resolving, Kind::ADDR_RESOLVED) => (true, Routing),
            (Resolving, Kind::ADDR_ERROR) => (self.strikes > FEW, Over),
            (Routing, Kind::ROUTE_RESOLVED) => (true, Routed),
            (Asking, Kind::CONNECT_RESPONSE) => {
                let offer = (
                    event.param.qp_num,
                    event.param.responder_resources,
                    event.param.initiator_depth,
                );
                (
                    !datagram && accepter.is_some_and(|it| offer == (self.ids[it].qp_num, 1, 2)),
                    Offered,
                )
            }
            (Asking, Kind::ESTABLISHED) => (
                datagram
                    && accepter.is_some_and(|it| {
                        Some(self.ids[it].qp_num) == event.ud.map(|ud| ud.qp_num)
                    }),
                Over,
            ),
            (Asking, Kind::UNREACHABLE) if datagram && event.status > 0 => {
                (unserved || refused || self.strikes > FEW, Over)
            }
            (Asking | Accepted, Kind::UNREACHABLE) => (timed_out, Over),
            (Accepted, Kind::ESTABLISHED) => {
                (id.notified || any_peer(|peer| peer.agreed.is_some()), Connected)
            }
            (Asking | Offered | Accepted | Connected | Leaving, Kind::REJECTED) => {
                let with_data = data.iter().all(|byte| *byte == 0)
                    || sender(data, room(false)[2]).is_some_and(|it| peers.contains(&it));
                let cause = match RejectReason(event.status as u16) {
                    RejectReason::INVALID_SERVICE_ID => unserved && id.phase == Asking,
                    RejectReason::CONSUMER_DEFINED => refused || unserved,
                    RejectReason::TIMEOUT => refused,
                    RejectReason::STALE_CONN => self.stale,
                    _ => false,
                };
                (cause && with_data && !datagram, Over)
            }
            (Accepted | Connected | Leaving, Kind::DISCONNECTED) => {
                let answered = event.status == 0
                    && (any_peer(|peer| peer.left) || id.phase == Leaving && self.strikes > 0);
                (answered || timed_out && id.phase == Leaving || self.stale, Ended)
            }
            (Ended, Kind::TIMEWAIT_EXIT) => (true, Over),
            _ => (false, Over),
        };
        ensure!(legal, "id {index} in {:?} cannot get {event:?}", id.phase);
        if next == Offered {
            self.attempts[id.attempt].partner = accepter;
        }
        let id = &mut self.ids[index];
        (id.phase, id.owed) = (next, false);
        Ok(())
    }
}

//! Telling why a node on this machine does not answer.
//!
//! At an ACK timeout the sender *probes* the peer, apart from the packets. The peer reads the probe
//! at its next turn, and replies whether its receive queue has overflowed since the probe before.
//! While the probe is unread, the peer has had no CPU.

use std::time::Duration;

use crate::policy::Silence;
use crate::time::Time;

/// Timeouts this close together are taken to have one cause, as many QPs may time out at once.
const SAME_ROUND: Duration = Duration::from_millis(20);
/// After this long a stalled peer counts as dead, so that it cannot hang its senders for ever.
const LONGEST_STALL: Duration = Duration::from_secs(600);

/// The way that probes take to one peer.
pub(crate) trait ProbeChannel {
    /// Returns whether the peer has yet to read the probe that was sent at `sent`.
    fn is_unread(&self, sent: Time) -> bool;

    /// Sends a new probe. Returns whether the reply to the last one reported an overflow.
    fn probe(&mut self) -> bool;
}

/// What the probes of one peer have shown.
#[derive(Debug, Default)]
pub(crate) struct Prober {
    last_sent: Option<Time>,
    answer: Silence,
}

impl Prober {
    /// Returns what the last probe has shown. Unless that is new or unread, sends another.
    pub fn why_silent(&mut self, now: Time, channel: &mut impl ProbeChannel) -> Silence {
        match self.last_sent {
            Some(sent) if now - sent < SAME_ROUND => self.answer,
            Some(sent) if channel.is_unread(sent) && now - sent < LONGEST_STALL => Silence::Stalled,
            Some(sent) if channel.is_unread(sent) => Silence::Unexplained,
            _ => {
                self.last_sent = Some(now);
                self.answer =
                    if channel.probe() { Silence::Overflowed } else { Silence::Unexplained };
                self.answer
            }
        }
    }
}

/// Follows the overflows of a node's own receive queue, which may have taken a peer's answers.
#[derive(Debug, Default)]
pub(crate) struct OwnOverflows {
    seen: u32,
    explains_until: Time,
}

impl OwnOverflows {
    /// Returns `of_peer`, or an overflow if that explains nothing and `count` has changed lately.
    pub fn explain(&mut self, now: Time, count: u32, of_peer: Silence) -> Silence {
        if std::mem::replace(&mut self.seen, count) != count {
            self.explains_until = now + SAME_ROUND;
        }
        match of_peer {
            Silence::Unexplained if now < self.explains_until => Silence::Overflowed,
            silence => silence,
        }
    }
}

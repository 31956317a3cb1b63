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

#[cfg(test)]
mod tests {
    use super::Silence::*;
    use super::*;

    /// A peer whose state the test sets.
    #[derive(Default)]
    struct Peer {
        /// When the probe that it has yet to read was sent.
        unread: Option<Time>,
        overflowed: bool,
        probes: u32,
    }

    impl ProbeChannel for Peer {
        fn is_unread(&self, sent: Time) -> bool {
            self.unread == Some(sent)
        }

        fn probe(&mut self) -> bool {
            self.probes += 1;
            std::mem::take(&mut self.overflowed)
        }
    }

    fn ms(millis: u64) -> Time {
        Time::ZERO + Duration::from_millis(millis)
    }

    /// Returns a prober that has sent its first probe at 100 ms, and its peer.
    fn probed() -> (Prober, Peer) {
        let (mut prober, mut peer) = (Prober::default(), Peer::default());
        assert_eq!((prober.why_silent(ms(100), &mut peer), peer.probes), (Unexplained, 1));
        (prober, peer)
    }

    #[test]
    fn a_peer_that_reads_its_probes_has_no_excuse_and_is_probed_again() {
        let (mut prober, mut peer) = probed();
        assert_eq!((prober.why_silent(ms(120), &mut peer), peer.probes), (Unexplained, 2));
    }

    #[test]
    fn a_peer_is_stalled_until_it_reads_its_probe_and_gets_no_other_meanwhile() {
        let (mut prober, mut peer) = probed();
        peer.unread = Some(ms(100));
        for now in [120, 5_000] {
            assert_eq!((prober.why_silent(ms(now), &mut peer), peer.probes), (Stalled, 1));
        }
        peer.unread = None;
        assert_eq!((prober.why_silent(ms(5_001), &mut peer), peer.probes), (Unexplained, 2));
    }

    #[test]
    fn a_probe_that_is_unread_within_its_round_shows_no_stall() {
        let (mut prober, mut peer) = probed();
        peer.unread = Some(ms(100));
        assert_eq!((prober.why_silent(ms(119), &mut peer), peer.probes), (Unexplained, 1));
    }

    #[test]
    fn a_stall_is_no_excuse_after_ten_minutes() {
        let (mut prober, mut peer) = probed();
        peer.unread = Some(ms(100));
        let answers = [600_099, 600_100, 700_000].map(|now| prober.why_silent(ms(now), &mut peer));
        assert_eq!((answers, peer.probes), ([Stalled, Unexplained, Unexplained], 1));
    }

    #[test]
    fn a_peers_overflow_excuses_every_timeout_of_one_round() {
        let (mut prober, mut peer) = probed();
        peer.overflowed = true;
        let answers = [200, 219, 220].map(|now| prober.why_silent(ms(now), &mut peer));
        assert_eq!((answers, peer.probes), ([Overflowed, Overflowed, Unexplained], 3));
    }

    #[test]
    fn an_own_overflow_excuses_the_round_in_which_it_is_first_seen() {
        let mut own = OwnOverflows::default();
        let answers = [(0, 0), (100, 3), (119, 3), (120, 3), (200, 0)]
            .map(|(now, count)| own.explain(ms(now), count, Unexplained));
        assert_eq!(answers, [Unexplained, Overflowed, Overflowed, Unexplained, Overflowed]);
    }

    #[test]
    fn the_peers_excuse_comes_before_an_own_overflow() {
        assert_eq!(OwnOverflows::default().explain(ms(100), 1, Stalled), Stalled);
        assert_eq!(OwnOverflows::default().explain(ms(100), 0, Overflowed), Overflowed);
    }
}

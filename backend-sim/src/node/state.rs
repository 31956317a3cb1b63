//! What a node's lock guards, and the steps that move packets between its engine and its link.

use std::net::IpAddr;
use std::sync::Arc;

use softverbs_api::Result;

use super::lease::Lease;
use super::{Core, Errands};
use crate::DropReason;
use crate::engine::{Device, Engine, Outbox};
use crate::link::{Intake, Link, Sink};
use crate::time::Time;
use crate::wire::Envelope;
use crate::wire::icrc::Sum;

pub(crate) struct State {
    pub engine: Engine,
    pub link: Box<dyn Link>,
    /// When the runtime has promised the next turn. It stays when its reason goes away, so that a
    /// stream of sends, each with a later timeout, never has to wake the runtime.
    pub alarm: Option<Time>,
    outbox: Outbox,
    attached: bool,
    /// Whether it has left the network for good.
    pub(super) crashed: bool,
    /// Whether a poll has returned without transmitting.
    held: bool,
    /// The latest time that the engine has seen.
    now: Time,
    /// When the link was last drained.
    received: Time,
    /// How many polls in a row have found nothing.
    empty_polls: u32,
}

/// The engine at one moment, as a link sees it.
struct Input<'a>(&'a mut Engine, Time);

impl Sink for Input<'_> {
    #[inline]
    fn packet(&mut self, envelope: &Envelope, bytes: &[u8]) {
        self.0.handle_packet(self.1, envelope, bytes);
    }

    fn dropped(&mut self, envelope: &Envelope, reason: DropReason) {
        self.0.count_drop(envelope, reason);
    }

    fn peer_died(&mut self, address: IpAddr, slot: u8) {
        tracing::debug!(%address, slot, "a node on this machine has ended");
        self.0.peer_died(self.1, address, slot);
    }
}

impl State {
    pub(super) fn new(engine: Engine, link: Box<dyn Link>) -> Self {
        let (alarm, outbox, attached, crashed, held, now, received, empty_polls) =
            Default::default();
        Self { engine, link, alarm, outbox, attached, crashed, held, now, received, empty_polls }
    }

    #[inline]
    pub(super) fn is_attached(&self) -> bool {
        self.attached
    }

    #[cold]
    pub(super) fn attach(&mut self, core: &Arc<Core>) -> Result<()> {
        let attachment = self.link.attach(core)?;
        let mut has_sockets = false;
        self.link.data_fds(&mut |_| has_sockets = true);
        if has_sockets {
            core.runtime.wake_at(core, Time::ZERO).inspect_err(|_| self.link.detach())?;
            self.alarm = Some(Time::ZERO);
        }
        self.engine.set_slot(attachment.slot);
        self.engine.set_budget(attachment.budget);
        self.outbox.sums = attachment.seals && Sum::is_quick();
        self.attached = true;
        Ok(())
    }

    /// Nothing runs the engine after this.
    pub(super) fn close(&mut self) {
        self.attached = false;
    }

    pub(super) fn after_fork(&mut self) {
        self.alarm = None;
        if self.link.after_fork() && std::mem::take(&mut self.attached) {
            self.held = false;
            self.engine.after_fork();
        }
    }

    /// Takes a reading of the clock, which may be older than one that another thread has given.
    #[inline]
    pub(super) fn tick(&mut self, now: Time) -> Time {
        self.now = self.now.max(now);
        self.now
    }

    #[inline]
    pub(super) fn receive(&mut self, now: Time) -> Intake {
        self.received = now;
        self.link.receive(now, &mut Input(&mut self.engine, now))
    }

    /// Whether the link has been left alone for a good part of a lease's first term.
    #[inline]
    pub(super) fn is_due_to_receive(&self, now: Time) -> bool {
        now - self.received > Lease::FIRST_TERM / 3
    }

    /// Receives a batch and fires the timers that are due. Says whether there was either.
    #[inline]
    pub(super) fn advance(&mut self, now: Time) -> bool {
        let intake = self.receive(now);
        if self.engine.next_deadline().is_none_or(|deadline| now < deadline) {
            return intake != Intake::Nothing;
        }
        // An answer that waits in the socket is not late: this process was.
        if intake == Intake::More {
            (0..Intake::MAX_ROUNDS).find(|_| self.receive(now) != Intake::More);
        }
        self.engine.handle_timeout(now, &mut |peer, qpn| self.link.why_silent(now, peer, qpn));
        true
    }

    /// One turn of the runtime. Says whether it found anything to do.
    pub(super) fn turn(
        &mut self,
        core: &Arc<Core>,
        now: Time,
        signalled: bool,
        errands: &mut Errands,
    ) -> bool {
        self.link.serve(now, signalled, &mut Input(&mut self.engine, now), errands);
        let busy = self.advance(now) | self.held;
        self.transmit(core, now, errands);
        self.alarm = Time::earliest(self.alarm.filter(|&alarm| now < alarm), self.next_deadline());
        busy
    }

    /// Leaves what is ready to send, an ACK as a rule, for the next call or turn.
    ///
    /// A program that polls is likely to answer at once, and then both go in one system call.
    #[inline]
    pub(super) fn hold_back(&mut self) {
        self.held = true;
    }

    #[inline]
    pub(super) fn send_held(&mut self, core: &Arc<Core>, now: Time, errands: &mut Errands) {
        if self.held {
            self.settle(core, now, errands);
        }
    }

    /// Sends the ACKs that are owed and all that is held back, because the node is about to end.
    pub(super) fn send_last(&mut self, core: &Arc<Core>, now: Time, errands: &mut Errands) {
        /// An ACK may wait behind several batches, but a long transfer must not hold up the end.
        const MOST_BATCHES: usize = 64;
        self.send_held(core, now, errands);
        self.engine.devices.iter_mut().for_each(Device::acknowledge_unasked);
        for _ in 0..MOST_BATCHES {
            if !self.attached || self.engine.devices.iter().all(|device| device.backlog().0 == 0) {
                break;
            }
            self.settle(core, now, errands);
        }
        self.link.flush(now, &mut Input(&mut self.engine, now), errands);
    }

    /// Counts a poll, and gives the number in a row that have found nothing.
    #[inline]
    pub(super) fn count_poll(&mut self, busy: bool) -> u32 {
        self.empty_polls = if busy { 0 } else { self.empty_polls.wrapping_add(1).max(1) };
        self.empty_polls
    }

    /// Transmits, and asks for a turn by the next deadline.
    pub(super) fn settle(&mut self, core: &Arc<Core>, now: Time, errands: &mut Errands) {
        // The runtime waits on the link's sockets, so it must hear when those change.
        let resubscribed = self.transmit(core, now, errands);
        let deadline = if resubscribed { Some(now) } else { self.next_deadline() };
        if let Some(deadline) = deadline.filter(|&at| self.alarm.is_none_or(|alarm| at < alarm)) {
            match core.runtime.wake_at(core, deadline) {
                Ok(()) => self.alarm = Some(deadline),
                Err(error) => tracing::error!(%error, "timers fire only while the program polls"),
            }
        }
    }

    /// Sends one batch, and leaves the rest as an errand so that peers and other threads get their
    /// turn in between. Says whether multicast memberships have changed.
    fn transmit(&mut self, core: &Arc<Core>, now: Time, errands: &mut Errands) -> bool {
        let mut resubscribed = false;
        while let Some(change) = self.engine.poll_membership() {
            resubscribed = true;
            if let Err(error) = self.link.set_membership(change) {
                tracing::error!(%error, "no packet of the group will arrive");
            }
        }

        self.held = false;
        self.engine.poll_transmit(now, &mut self.outbox);
        if !self.outbox.is_empty() {
            let more = self.outbox.is_full();
            self.link.send(now, &mut self.outbox, &mut Input(&mut self.engine, now), errands);
            self.outbox.clear();
            if more {
                errands.add(&Arc::downgrade(core));
            }
        }
        resubscribed
    }

    #[inline]
    fn next_deadline(&self) -> Option<Time> {
        Time::earliest(self.engine.next_deadline(), self.link.next_deadline())
    }
}

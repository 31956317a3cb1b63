//! Cases for completion channels and notification.

use std::sync::Arc;

use crate::support::*;

cases![
    an_armed_cq_raises_one_event,
    an_unarmed_cq_raises_none,
    arming_lasts_for_one_event,
    a_send_completion_raises_an_event,
    solicited_only_waits_for_a_solicited_send,
    a_write_with_immediate_can_solicit,
    a_datagram_can_solicit,
    a_failure_counts_as_solicited,
    arming_for_any_outranks_solicited_only,
    events_name_their_cq,
    it_is_ready_until_the_event_is_taken,
    a_channel_in_use_is_busy,
    destroying_a_cq_drops_its_events,
];

const SOLICITED: SendFlags = SendFlags::SIGNALED.union(SendFlags::SOLICITED);

/// A pair whose second QP has both its CQs on one channel.
struct NotifiedPair {
    ready: Arc<dyn Waitable>,
    channel: CompChannelHandle,
    a: End,
    b: End,
}

impl NotifiedPair {
    fn new(rig: &Rig, setup: Setup) -> Self {
        let dev = Device::open(&rig.b);
        let channel = dev.create_comp_channel().unwrap();
        let cq = || dev.create_cq(&CqDesc::new(16).channel(channel)).unwrap().handle;
        let (a, b) = rig.pair_into(&dev, setup, |desc| desc.send_cq(cq()).recv_cq(cq()));
        Self { ready: dev.comp_channel_waitable(channel).unwrap(), channel, a, b }
    }

    fn arm(&self, solicited_only: bool) {
        self.b.dev.req_notify_cq(self.b.recv_cq, solicited_only).unwrap();
    }

    #[track_caller]
    fn wait(&self) {
        wait_for("the CQ event", |limit| self.b.dev.ready(&*self.ready, limit).then_some(()));
    }

    #[track_caller]
    fn raises_event(&self, cq: CqHandle) {
        self.wait();
        assert_eq!(self.b.dev.get_cq_event(self.channel), Ok(Some(cq)));
    }

    #[track_caller]
    fn has_no_event(&self) {
        assert!(!self.b.dev.ready(&*self.ready, QUIET_PERIOD), "a CQ event came unasked");
        assert_eq!(self.b.dev.get_cq_event(self.channel), Ok(None));
    }

    /// Sends, and leaves the receive's completion in its CQ.
    fn send(&self, id: u64) {
        self.b.recv(id);
        self.a.run(SendOp::Send, &[]);
    }

    /// Requires that `op` wakes a CQ that is armed for solicited completions only if it has the
    /// solicited flag.
    #[track_caller]
    fn solicit(&self, op: SendOp) {
        let Self { a, b, .. } = self;
        let data = [a.mr.sge(0, 8)];
        self.arm(true);
        (1..=2).for_each(|id| b.recv(id));
        a.run(op, &data);
        b.received(1);
        self.has_no_event();
        a.post_with(2, op, &data, SOLICITED);
        self.raises_event(b.recv_cq);
        b.received(2);
    }
}

fn an_armed_cq_raises_one_event(rig: &Rig) {
    let it = NotifiedPair::new(rig, RC);
    it.arm(false);
    it.arm(false);
    it.has_no_event();
    it.send(1);
    it.raises_event(it.b.recv_cq);
    assert_eq!(it.b.dev.poll(it.b.recv_cq).map(|wc| wc.wr_id), Some(1), "it precedes its event");
    it.has_no_event();
}

fn an_unarmed_cq_raises_none(rig: &Rig) {
    let it = NotifiedPair::new(rig, RC);
    it.a.deliver(&it.b, 8, 1);
    it.has_no_event();
}

fn arming_lasts_for_one_event(rig: &Rig) {
    let it = NotifiedPair::new(rig, RC);
    for round in 0..3 {
        it.arm(false);
        it.a.deliver(&it.b, 8, round);
        it.raises_event(it.b.recv_cq);
        it.a.deliver(&it.b, 8, round);
        it.has_no_event();
    }
}

fn a_send_completion_raises_an_event(rig: &Rig) {
    let it = NotifiedPair::new(rig, RC);
    it.b.dev.req_notify_cq(it.b.send_cq, false).unwrap();
    it.b.post(1, SendOp::Write(it.a.mr.remote(0)), &[it.b.mr.sge(0, 8)]);
    it.raises_event(it.b.send_cq);
    it.b.sent(1);
}

fn solicited_only_waits_for_a_solicited_send(rig: &Rig) {
    NotifiedPair::new(rig, RC).solicit(SendOp::Send);
}

fn a_write_with_immediate_can_solicit(rig: &Rig) {
    let it = NotifiedPair::new(rig, RC);
    it.solicit(SendOp::WriteWithImm(it.b.mr.remote(0), 7));
}

fn a_datagram_can_solicit(rig: &Rig) {
    NotifiedPair::new(rig, UD).solicit(SendOp::Send);
}

fn a_failure_counts_as_solicited(rig: &Rig) {
    let it = NotifiedPair::new(rig, RC);
    it.b.recv(1);
    it.arm(true);
    it.b.move_to(QpState::Error);
    it.b.recv_ends(1, &[WcStatus::WR_FLUSH_ERR]);
    it.raises_event(it.b.recv_cq);
}

fn arming_for_any_outranks_solicited_only(rig: &Rig) {
    for order in [[true, false], [false, true]] {
        let it = NotifiedPair::new(rig, RC);
        order.into_iter().for_each(|solicited_only| it.arm(solicited_only));
        it.send(1);
        it.raises_event(it.b.recv_cq);
    }
}

fn events_name_their_cq(rig: &Rig) {
    let it = NotifiedPair::new(rig, RC);
    it.arm(false);
    it.b.dev.req_notify_cq(it.b.send_cq, false).unwrap();
    it.b.deliver(&it.a, 8, 1);
    it.raises_event(it.b.send_cq);
    it.a.deliver(&it.b, 8, 2);
    it.raises_event(it.b.recv_cq);
}

fn it_is_ready_until_the_event_is_taken(rig: &Rig) {
    let it = NotifiedPair::new(rig, RC);
    let fd_is = |ready| it.ready.fd().is_none_or(|fd| readable(fd) == ready);
    assert!(fd_is(false));
    it.arm(false);
    it.send(1);
    it.wait();
    it.b.received(1);
    it.wait();
    assert!(fd_is(true));
    it.raises_event(it.b.recv_cq);
    assert!(fd_is(false));
}

fn a_channel_in_use_is_busy(rig: &Rig) {
    let verbs = rig.a.open();
    let channel = verbs.create_comp_channel().unwrap();
    let desc = CqDesc::new(4).channel(channel);
    let cq = verbs.create_cq(&desc).unwrap();
    refused(verbs.destroy_comp_channel(channel), &[EBUSY]);
    verbs.destroy_cq(cq.handle).unwrap();
    verbs.destroy_comp_channel(channel).unwrap();
    refused(verbs.create_cq(&desc), &[EINVAL]);
}

fn destroying_a_cq_drops_its_events(rig: &Rig) {
    let it = NotifiedPair::new(rig, RC);
    it.arm(false);
    it.send(1);
    it.wait();
    it.b.destroy();
    it.b.dev.destroy_cq(it.b.recv_cq).unwrap();
    it.has_no_event();
}

//! ACK timeouts, RNR waits, and the two retry counts.

use super::*;

/// An RNR timer code, and the wait that it stands for.
const RNR_CODE: u8 = 12;
const RNR_WAIT: Duration = Duration::from_micros(640);

#[test]
fn a_request_is_tried_once_more_than_retry_cnt_and_then_fails() {
    for retries in [0, 1, 7] {
        let mut s = rc_with(attr().retry_cnt(retries));
        s.post([send(0), send(1)]);
        for _ in 0..=retries {
            s.expect([send_only(0), send_only(1)]).wait(TIMEOUT);
        }
        s.expect([failed(0, Status::RETRY_EXC_ERR), flushed(1)]).because("the peer is gone");
        assert_eq!(s.counters().timeouts, u64::from(retries) + 1);
    }
}

#[test]
fn the_timeout_doubles_with_each_code() {
    for (code, nanos) in [(1, 8_192), (14, 67_108_864), (31, 8_796_093_022_208)] {
        let mut s = rc_with(attr().timeout(code));
        s.post([send(0)]).expect([send_only(0)]);
        s.wait(Duration::from_nanos(nanos)).expect([send_only(0)]);
    }
}

#[test]
fn timeout_0_waits_for_ever() {
    let mut s = rc_with(attr().timeout(0));
    s.post([send(0)]).expect([send_only(0)]);
    s.wait(HOUR).receive([ack(0)]).expect([sent(0)]);
}

#[test]
fn a_later_request_does_not_restart_the_timer() {
    let mut s = rc();
    s.post([send(0)]).expect([send_only(0)]);
    s.wait(TIMEOUT / 2).post([send(1)]).expect([send_only(1)]);
    s.wait(TIMEOUT / 2).expect([send_only(0), send_only(1)]);
}

#[test]
fn progress_restarts_the_timer_and_a_stale_ack_does_not() {
    let mut s = rc();
    s.post([send(0), send(1)]).expect([send_only(0), send_only(1)]);
    s.wait(TIMEOUT / 2).receive([ack(0)]).expect([sent(0)]);
    s.wait(TIMEOUT / 2).receive([ack(0)]).expect([dropped(Stale)]);
    s.wait(TIMEOUT / 2).expect([send_only(1)]);
}

#[test]
fn a_retry_for_a_sequence_nak_gets_a_whole_timeout() {
    let mut s = rc();
    s.post([send(0)]).expect([send_only(0)]);
    s.wait(TIMEOUT / 2).receive([sequence_nak(0)]).expect([send_only(0)]);
    s.wait(TIMEOUT).expect([send_only(0)]);
}

#[test]
fn changing_another_attribute_reloads_no_retry_count() {
    let mut s = rc_with(attr().retry_cnt(1));
    s.post([send(0)]).expect([send_only(0)]).wait(TIMEOUT).expect([send_only(0)]);
    s.modify(QpAttr::to(QpState::Rts).min_rnr_timer(1));
    s.wait(TIMEOUT).expect([failed(0, Status::RETRY_EXC_ERR)]);
}

#[test]
fn progress_reloads_retry_cnt() {
    let mut s = rc_with(attr().retry_cnt(1));
    s.post([send(0), send(1)]).expect([send_only(0), send_only(1)]);
    s.wait(TIMEOUT).expect([send_only(0), send_only(1)]);
    s.receive([ack(0)]).expect([sent(0)]);
    s.wait(TIMEOUT).expect([send_only(1)]);
    s.wait(TIMEOUT).expect([failed(1, Status::RETRY_EXC_ERR)]);
}

#[test]
fn a_read_response_is_progress_too() {
    let mut s = rc_with(attr().retry_cnt(1));
    s.post([read(1).len(300)]).expect([read_request(0, REMOTE, 300)]);
    s.wait(TIMEOUT).expect([read_request(0, REMOTE, 300)]);
    s.wait(TIMEOUT / 2).receive([packet(Op::READ_RESPONSE_FIRST, 0).data(0..256)]);
    s.wait(TIMEOUT).expect([read_request(1, REMOTE.offset(256), 44)]);
}

#[test]
fn progress_reloads_rnr_retry() {
    let mut s = rc_with(attr().rnr_retry(1));
    s.post([send(0), send(1)]).expect([send_only(0), send_only(1)]);
    s.receive([rnr_nak(0, RNR_CODE)]).wait(RNR_WAIT).expect([send_only(0), send_only(1)]);
    s.receive([rnr_nak(1, RNR_CODE)]).expect([sent(0)]).wait(RNR_WAIT).expect([send_only(1)]);
    s.receive([rnr_nak(1, RNR_CODE)]).expect([failed(1, Status::RNR_RETRY_EXC_ERR)]);
}

#[test]
fn an_rnr_nak_reloads_retry_cnt() {
    let mut s = rc_with(attr().retry_cnt(1));
    s.post([send(0)]).expect([send_only(0)]);
    s.wait(TIMEOUT).expect([send_only(0)]);
    s.receive([rnr_nak(0, RNR_CODE)]).wait(RNR_WAIT).expect([send_only(0)]);
    s.wait(TIMEOUT).expect([send_only(0)]);
    s.wait(TIMEOUT).expect([failed(0, Status::RETRY_EXC_ERR)]);
}

#[test]
fn a_timeout_does_not_reload_rnr_retry() {
    let mut s = rc_with(attr().rnr_retry(1));
    s.post([send(0)]).expect([send_only(0)]);
    s.receive([rnr_nak(0, RNR_CODE)]).wait(RNR_WAIT).expect([send_only(0)]);
    s.wait(TIMEOUT).expect([send_only(0)]);
    s.receive([rnr_nak(0, RNR_CODE)]).expect([failed(0, Status::RNR_RETRY_EXC_ERR)]);
}

#[test]
fn an_rnr_nak_is_retried_rnr_retry_times_at_no_cost_to_retry_cnt() {
    for retries in [0, 1, 6] {
        let mut s = rc_with(attr().rnr_retry(retries).retry_cnt(0));
        s.post([send(0)]).expect([send_only(0)]);
        for _ in 0..retries {
            s.receive([rnr_nak(0, RNR_CODE)]).wait(RNR_WAIT).expect([send_only(0)]);
        }
        s.receive([rnr_nak(0, RNR_CODE)]).expect([failed(0, Status::RNR_RETRY_EXC_ERR)]);
        s.because("no receive posted");
    }
}

#[test]
fn rnr_retry_7_retries_for_ever() {
    let mut s = rc_with(attr().rnr_retry(7));
    s.post([send(0)]).expect([send_only(0)]);
    for _ in 0..300 {
        s.receive([rnr_nak(0, RNR_CODE)]).wait(RNR_WAIT).expect([send_only(0)]);
    }
}

#[test]
fn nothing_is_sent_and_nothing_times_out_during_an_rnr_wait() {
    let mut s = rc_with(attr().retry_cnt(0));
    s.post([send(0)]).expect([send_only(0)]);
    s.receive([rnr_nak(0, 0)]).post([send(1)]);
    s.wait(Duration::from_micros(655_360)).expect([send_only(0), send_only(1)]);
}

#[test]
fn naks_during_an_rnr_wait_are_ignored() {
    let mut s = rc_with(attr().rnr_retry(1).retry_cnt(0));
    s.post([send(0)]).expect([send_only(0)]);
    s.receive([rnr_nak(0, RNR_CODE)]).wait(RNR_WAIT / 2);
    s.receive([rnr_nak(0, RNR_CODE), sequence_nak(0)]).wait(RNR_WAIT / 2).expect([send_only(0)]);
}

#[test]
fn an_ack_ends_an_rnr_wait() {
    let mut s = rc();
    s.post([send(0), send(1)]).expect([send_only(0), send_only(1)]);
    s.receive([rnr_nak(0, 0)]).expect([]);
    s.receive([ack(0)]).expect([send_only(1), sent(0)]);
}

#[test]
fn a_sequence_nak_after_an_rnr_wait_is_a_new_loss() {
    let mut s = rc();
    s.post([send(0)]).expect([send_only(0)]);
    s.receive([sequence_nak(0)]).expect([send_only(0)]);
    s.receive([rnr_nak(0, RNR_CODE)]).wait(RNR_WAIT).expect([send_only(0)]);
    s.receive([sequence_nak(0)]).expect([send_only(0)]);
}

#[test]
fn with_no_retry_losing_the_last_packet_of_a_list_fails_only_its_last_message() {
    for policy in [EXACT, TransportPolicy::MEMORY, TransportPolicy::sockets(1 << 20)] {
        let mut s = rc_under(policy, attr().retry_cnt(0));
        s.post([send(0).len(300), send(1).len(300)]).expect([
            packet(Op::SEND_FIRST, 0).data(0..256),
            packet(Op::SEND_LAST, 1).data(256..300).ack_req(),
            packet(Op::SEND_FIRST, 2).data(0..256),
            packet(Op::SEND_LAST, 3).data(256..300).ack_req(),
        ]);
        s.receive([ack(1)]).expect([sent(0)]);
        s.run_timers().expect([failed(1, Status::RETRY_EXC_ERR)]);
    }
}

#[test]
fn a_peer_that_only_answers_with_other_psns_is_named_as_the_cause() {
    let mut s = rc_with(attr().retry_cnt(0));
    s.post([send(0)]).expect([send_only(0)]);
    s.receive([sequence_nak(500)]).expect([dropped(Stale)]);
    s.wait(TIMEOUT).expect([failed(0, Status::RETRY_EXC_ERR)]).because("expects another PSN");

    let mut s = rc_with(attr().retry_cnt(0));
    s.post([send(0), send(1)]).expect([send_only(0), send_only(1)]);
    s.receive([ack(0), ack(0)]).expect([sent(0), dropped(Stale)]);
    s.wait(TIMEOUT).expect([failed(1, Status::RETRY_EXC_ERR)]).because("the peer is gone");
}

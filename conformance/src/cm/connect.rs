//! Cases for connections that succeed, and for what each side learns about the other.

use std::net::{Ipv4Addr, SocketAddr};

use CmEventKind as E;
use PortSpace::Tcp;

use crate::support::*;

cases![
    a_connection_carries_data,
    a_request_brings_a_new_id_with_both_addresses,
    each_side_sees_the_others_offer,
    the_attributes_of_the_two_qps_match,
    private_data_arrives_padded,
    private_data_arrives_at_its_limit,
    a_request_takes_56_bytes_at_most,
    a_response_takes_196_bytes_at_most,
    the_server_waits_for_the_client_to_establish,
    data_may_stand_in_for_the_last_message,
    a_wildcard_listener_takes_requests,
    a_connection_outlives_its_listener,
    no_step_is_taken_twice,
    a_full_backlog_holds_a_request_back,
];

fn a_connection_carries_data(rig: &Rig) {
    let Handshake { client, server, .. } = &Handshake::established(rig);
    client.end.exchange_messages(&server.end);
    client.end.run(SendOp::Read(server.end.mr.remote(0)), &[client.end.mr.sge(PAGE, 64)]);
    client.end.mr.holds(PAGE, &server.end.mr.read(0, 64));
    client.cm.has_no_event();
}

fn a_request_brings_a_new_id_with_both_addresses(rig: &Rig) {
    let mut it = Handshake::new(rig, Tcp);
    let request = it.request(&it.client.param());
    assert_eq!((request.listener, request.status), (Some(it.listener), 0));
    assert_ne!(request.id, it.listener);
    let info = it.server.cm.query_id(request.id).unwrap();
    assert_eq!((info.local, info.peer), (Some(it.addr), Some(it.client.cm.local(it.client.id))));
    assert_eq!((info.device.as_ref(), info.port), (Some(&rig.b.device), rig.b.port));
}

fn each_side_sees_the_others_offer(rig: &Rig) {
    let mut it = Handshake::new(rig, Tcp);
    let offer = it.client.param().initiator_depth(3).responder_resources(2).flow_control(true);
    let seen = it.request(&offer.retry_count(5).rnr_retry_count(4)).param;
    assert_eq!((seen.responder_resources, seen.initiator_depth), (3, 2));
    assert_eq!((seen.retry_count, seen.rnr_retry_count, seen.flow_control), (5, 4, true));
    assert_eq!((seen.qp_num, seen.srq), (it.client.end.qp.qp_num, false));

    let answer = it.server.param().responder_resources(3).initiator_depth(1);
    let seen = it.respond(&answer.rnr_retry_count(6).srq(true)).param;
    assert_eq!((seen.initiator_depth, seen.responder_resources, seen.rnr_retry_count), (3, 1, 6));
    assert_eq!((seen.qp_num, seen.srq), (it.server.end.qp.qp_num, true));
}

fn the_attributes_of_the_two_qps_match(rig: &Rig) {
    let mut it = Handshake::new(rig, Tcp);
    it.request(&it.client.param().retry_count(5).rnr_retry_count(4));
    it.respond(&it.server.param().rnr_retry_count(6));
    for (own, other, rnr_retry) in [(&it.client, &it.server, 6), (&it.server, &it.client, 4)] {
        let (rtr, rts) = (own.attrs(QpState::Rtr), own.attrs(QpState::Rts));
        assert_eq!(rtr.dest_qp_num, Some(other.end.qp.qp_num));
        assert_eq!(rtr.av.unwrap().port, own.cm.host.port);
        let cut = |psn: Option<u32>| psn.unwrap() & 0xff_ffff;
        assert_eq!(cut(rtr.rq_psn), cut(other.attrs(QpState::Rts).sq_psn));
        assert_eq!(rtr.path_mtu, other.attrs(QpState::Rtr).path_mtu);
        assert_eq!((rtr.max_dest_rd_atomic, rts.max_rd_atomic), (Some(2), Some(2)));
        assert_eq!((rts.retry_cnt, rts.rnr_retry), (Some(5), Some(rnr_retry)));
    }
}

fn private_data(rig: &Rig, there: usize, back: usize) {
    let mut it = Handshake::new(rig, Tcp);
    let request = it.request(&it.client.param().private_data(pattern(1, there)));
    assert_eq!(request.param.private_data, padded(1, there, 56));
    let response = it.respond(&it.server.param().private_data(pattern(2, back)));
    assert_eq!(response.param.private_data, padded(2, back, 196));
}

fn private_data_arrives_padded(rig: &Rig) {
    private_data(rig, 5, 7);
    private_data(rig, 0, 0);
}

fn private_data_arrives_at_its_limit(rig: &Rig) {
    private_data(rig, 56, 196);
}

fn a_request_takes_56_bytes_at_most(rig: &Rig) {
    let Handshake { client, server, .. } = &Handshake::new(rig, Tcp);
    for len in [57, 256 + 8] {
        refused(
            client.cm.connect(client.id, &client.param().private_data(vec![1; len])),
            &[EINVAL],
        );
    }
    server.cm.has_no_event();
}

/// When an accept fails, the kernel rejects the peer.
fn a_response_takes_196_bytes_at_most(rig: &Rig) {
    let Handshake { client, server, .. } = &Handshake::requested(rig);
    refused(server.cm.accept(server.id, &server.param().private_data([1; 197])), &[EINVAL]);
    client.cm.rejected(client.id, RejectReason::CONSUMER_DEFINED);
}

fn the_server_waits_for_the_client_to_establish(rig: &Rig) {
    let it = Handshake::requested(rig);
    it.respond(&it.server.param());
    it.server.cm.has_no_event();
    it.client.cm.establish(it.client.id).unwrap();
    it.server.expect(E::ESTABLISHED);
}

fn data_may_stand_in_for_the_last_message(rig: &Rig) {
    let it = Handshake::requested(rig);
    it.respond(&it.server.param());
    it.client.ready_qp();
    it.client.end.deliver(&it.server.end, 8, 1);
    it.server.cm.notify_established(it.server.id).unwrap();
    it.server.expect(E::ESTABLISHED);
    it.client.cm.establish(it.client.id).unwrap();
    it.server.cm.has_no_event();
}

fn a_wildcard_listener_takes_requests(rig: &Rig) {
    need(rig.b.ip().is_ipv4(), "an IPv4 address");
    let mut it = Handshake::new(rig, Tcp);
    let listener = it.server.cm.id(Tcp);
    it.server.cm.bind_addr(listener, (Ipv4Addr::UNSPECIFIED, 0).into()).unwrap();
    it.server.cm.listen(listener, 0).unwrap();
    let addr = SocketAddr::new(rig.b.ip(), it.server.cm.local(listener).port());
    it.client.id = it.client.cm.routed(Tcp, addr);
    let request = it.request(&it.client.param());
    assert_eq!((request.listener, it.server.cm.local(request.id)), (Some(listener), addr));
    it.finish();
}

fn a_connection_outlives_its_listener(rig: &Rig) {
    let it = Handshake::requested(rig);
    it.server.cm.destroy_id(it.listener).unwrap();
    it.finish();
    it.client.end.deliver(&it.server.end, 8, 1);
}

fn no_step_is_taken_twice(rig: &Rig) {
    let Handshake { client, server, .. } = &Handshake::established(rig);
    refused(client.cm.connect(client.id, &client.param()), &[EINVAL]);
    refused(server.cm.reject(server.id, &[]), &[EINVAL]);
    client.end.deliver(&server.end, 8, 1);
}

/// The kernel drops a request that does not fit in the backlog, and takes the client's retry.
fn a_full_backlog_holds_a_request_back(rig: &Rig) {
    let (client, server, second) = Channel::with_full_backlog(rig);
    rig.a.sleep(5 * QUIET_PERIOD);
    server.next(E::CONNECT_REQUEST);
    assert_eq!(server.get_event(server.handle).unwrap(), None, "the backlog held two");
    let late = server.next(E::CONNECT_REQUEST);
    assert_eq!(server.query_id(late.id).unwrap().peer, Some(client.local(second)));
}

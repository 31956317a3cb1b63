//! Cases for connections that are rejected or abandoned before they are established.

use PortSpace::Tcp;
use RejectReason as R;

use crate::support::*;

cases![
    a_reject_carries_private_data,
    a_reject_takes_148_bytes_at_most,
    a_listener_serves_on_after_a_reject,
    a_port_with_no_listener_rejects,
    a_bound_port_that_does_not_listen_rejects,
    a_udp_listener_does_not_answer_tcp,
    the_client_may_reject_the_response,
    destroying_a_request_rejects_it,
    destroying_a_listener_rejects_what_it_holds,
    a_request_whose_client_has_gone_is_not_accepted,
    a_client_that_leaves_after_the_response_rejects_it,
    a_server_that_leaves_after_accepting_rejects,
    a_qp_that_is_connected_already_is_stale,
];

fn a_reject_carries_private_data(rig: &Rig) {
    for len in [0, 19, 148] {
        let Handshake { client, server, .. } = &Handshake::requested(rig);
        server.cm.reject(server.id, &pattern(1, len)).unwrap();
        let event = client.cm.rejected(client.id, R::CONSUMER_DEFINED);
        assert_eq!(event.param.private_data, padded(1, len, 148));
    }
}

fn a_reject_takes_148_bytes_at_most(rig: &Rig) {
    let it = Handshake::requested(rig);
    refused(it.server.cm.reject(it.server.id, &[1; 149]), &[EINVAL]);
    it.finish();
}

fn a_listener_serves_on_after_a_reject(rig: &Rig) {
    let mut it = Handshake::requested(rig);
    it.server.cm.reject(it.server.id, &[]).unwrap();
    it.client.cm.rejected(it.client.id, R::CONSUMER_DEFINED);
    it.client.id = it.client.cm.routed(Tcp, it.addr);
    it.request(&it.client.param());
    it.finish();
}

/// Destroys the listener, calls `instead` with its address, and requires that a request to that
/// address is rejected with `INVALID_SERVICE_ID`.
#[track_caller]
fn finds_no_service(rig: &Rig, instead: impl FnOnce(&Channel, std::net::SocketAddr)) {
    let Handshake { client, server, addr, .. } = &Handshake::new(rig, Tcp);
    server.destroy_id();
    instead(&server.cm, *addr);
    client.cm.connect(client.id, &client.param()).unwrap();
    client.cm.rejected(client.id, R::INVALID_SERVICE_ID);
}

fn a_port_with_no_listener_rejects(rig: &Rig) {
    finds_no_service(rig, |_, _| ());
}

fn a_bound_port_that_does_not_listen_rejects(rig: &Rig) {
    finds_no_service(rig, |cm, addr| cm.bind_addr(cm.id(Tcp), addr).unwrap());
}

fn a_udp_listener_does_not_answer_tcp(rig: &Rig) {
    finds_no_service(rig, |cm, addr| {
        let id = cm.id(PortSpace::Udp);
        cm.bind_addr(id, addr).unwrap();
        cm.listen(id, 1).unwrap();
    });
}

fn responded(rig: &Rig) -> Handshake {
    let it = Handshake::requested(rig);
    it.respond(&it.server.param());
    it
}

fn the_client_may_reject_the_response(rig: &Rig) {
    let Handshake { client, server, .. } = &responded(rig);
    client.cm.reject(client.id, &pattern(1, 9)).unwrap();
    let event = server.cm.rejected(server.id, R::CONSUMER_DEFINED);
    assert_eq!(event.param.private_data, padded(1, 9, 148));
}

fn destroying_a_request_rejects_it(rig: &Rig) {
    let Handshake { client, server, .. } = &Handshake::requested(rig);
    server.destroy_id();
    client.cm.rejected(client.id, R::CONSUMER_DEFINED);
}

fn destroying_a_listener_rejects_what_it_holds(rig: &Rig) {
    let Handshake { client, server, .. } = &Handshake::new(rig, Tcp);
    client.cm.connect(client.id, &client.param()).unwrap();
    server.cm.await_event();
    server.destroy_id();
    client.cm.rejected(client.id, R::CONSUMER_DEFINED);
    server.cm.has_no_event();
}

/// Linux gives a passive id no event until it has accepted. The case therefore sends a second
/// request, whose arrival shows that the first client's reject has arrived too.
fn a_request_whose_client_has_gone_is_not_accepted(rig: &Rig) {
    let mut it = Handshake::requested(rig);
    let abandoned = it.server.id;
    it.client.destroy_id();
    it.client.end = End::new(&it.client.end.dev, RC);
    it.client.id = it.client.cm.routed(Tcp, it.addr);
    it.request(&it.client.param());
    it.server.cm.has_no_event();
    refused(it.server.cm.accept(abandoned, &it.server.param()), &[EINVAL]);
    it.finish();
}

fn a_client_that_leaves_after_the_response_rejects_it(rig: &Rig) {
    let Handshake { client, server, .. } = &responded(rig);
    client.destroy_id();
    server.cm.rejected(server.id, R::CONSUMER_DEFINED);
}

fn a_server_that_leaves_after_accepting_rejects(rig: &Rig) {
    let Handshake { client, server, .. } = &responded(rig);
    server.destroy_id();
    client.cm.rejected(client.id, R::CONSUMER_DEFINED);
}

fn a_qp_that_is_connected_already_is_stale(rig: &Rig) {
    let Handshake { client, addr, server: _server, .. } = &Handshake::established(rig);
    let other = client.cm.sibling();
    let id = other.routed(Tcp, *addr);
    other.connect(id, &client.param()).unwrap();
    other.rejected(id, R::STALE_CONN);
}

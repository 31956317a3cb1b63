//! Cases for disconnecting.

use CmEventKind as E;

use crate::support::*;

cases![
    the_client_disconnects,
    the_server_disconnects,
    both_disconnect_at_once,
    time_wait_ends_with_an_event,
    disconnected_leaves_the_qp_as_it_is,
    disconnecting_again_does_no_harm,
    destroying_a_connected_id_disconnects_its_peer,
    destroying_the_id_answers_a_disconnect,
    destroying_an_id_drops_its_events,
    an_ended_connection_does_not_start_again,
];

/// Disconnects from `caller`, and requires that both sides get `DISCONNECTED`.
#[track_caller]
fn disconnect(caller: &CmSide, other: &CmSide) {
    caller.cm.disconnect(caller.id).unwrap();
    other.expect(E::DISCONNECTED);
    other.cm.disconnect(other.id).unwrap();
    caller.expect(E::DISCONNECTED);
}

fn the_client_disconnects(rig: &Rig) {
    let it = Handshake::established(rig);
    disconnect(&it.client, &it.server);
}

fn the_server_disconnects(rig: &Rig) {
    let it = Handshake::established(rig);
    disconnect(&it.server, &it.client);
}

fn both_disconnect_at_once(rig: &Rig) {
    let it = Handshake::established(rig);
    let parties = [&it.client, &it.server];
    parties.iter().for_each(|party| party.cm.disconnect(party.id).unwrap());
    parties.iter().for_each(|party| _ = party.expect(E::DISCONNECTED));
}

fn time_wait_ends_with_an_event(rig: &Rig) {
    let it = Handshake::established(rig);
    disconnect(&it.client, &it.server);
    it.client.expect(E::TIMEWAIT_EXIT);
    it.server.expect(E::TIMEWAIT_EXIT);
}

fn disconnected_leaves_the_qp_as_it_is(rig: &Rig) {
    let Handshake { client, server, .. } = &Handshake::established(rig);
    server.end.recv(1);
    client.cm.disconnect(client.id).unwrap();
    server.expect(E::DISCONNECTED);
    server.end.receives_nothing();
    assert_eq!(server.end.state(), QpState::Rts);
}

fn disconnecting_again_does_no_harm(rig: &Rig) {
    let it = Handshake::established(rig);
    disconnect(&it.client, &it.server);
    it.client.cm.disconnect(it.client.id).unwrap();
    it.client.expect(E::TIMEWAIT_EXIT);
}

fn destroying_a_connected_id_disconnects_its_peer(rig: &Rig) {
    let it = Handshake::established(rig);
    it.client.destroy_id();
    it.server.expect(E::DISCONNECTED);
    let it = Handshake::established(rig);
    it.server.destroy_id();
    it.client.expect(E::DISCONNECTED);
}

fn destroying_the_id_answers_a_disconnect(rig: &Rig) {
    let Handshake { client, server, .. } = &Handshake::established(rig);
    client.cm.disconnect(client.id).unwrap();
    server.expect(E::DISCONNECTED);
    server.destroy_id();
    client.expect(E::DISCONNECTED);
}

fn destroying_an_id_drops_its_events(rig: &Rig) {
    let Handshake { client, server, .. } = &Handshake::established(rig);
    client.cm.disconnect(client.id).unwrap();
    server.cm.await_event();
    server.destroy_id();
    server.cm.has_no_event();
}

fn an_ended_connection_does_not_start_again(rig: &Rig) {
    let it = Handshake::established(rig);
    disconnect(&it.client, &it.server);
    refused(it.client.cm.connect(it.client.id, &it.client.param()), &[EINVAL]);
}

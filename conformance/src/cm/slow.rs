//! Cases for the CM's timeouts, which take over a minute.

use std::time::Duration;

use CmEventKind as E;

use crate::support::*;

cases![
    an_unanswered_request_times_out,
    an_unanswered_disconnect_still_ends,
    establishing_needs_a_response
];

/// Returns the next event, which must come only after the CM's 16 tries of about four seconds each.
#[track_caller]
fn after_the_retries(cm: &Channel) -> (CmEventKind, CmIdHandle, i32) {
    let start = cm.host.provider.now();
    let event = cm.event_within(Duration::from_secs(600)).expect("it never timed out");
    let took = cm.host.provider.now() - start;
    assert!(took > Duration::from_secs(30), "{} came after only {took:?}", event.kind);
    (event.kind, event.id, event.status)
}

fn an_unanswered_request_times_out(rig: &Rig) {
    let (client, _server, id) = Channel::with_full_backlog(rig);
    assert_eq!(after_the_retries(&client), (E::UNREACHABLE, id, -libc::ETIMEDOUT));
}

fn an_unanswered_disconnect_still_ends(rig: &Rig) {
    let Handshake { client, server, .. } = &Handshake::established(rig);
    client.cm.disconnect(client.id).unwrap();
    server.expect(E::DISCONNECTED);
    assert_eq!(after_the_retries(&client.cm), (E::DISCONNECTED, client.id, -libc::ETIMEDOUT));
}

/// The call is refused at once. The case is slow because Linux then holds the id until its request
/// has timed out.
fn establishing_needs_a_response(rig: &Rig) {
    let it = Handshake::requested(rig);
    refused(it.client.cm.establish(it.client.id), &[EINVAL]);
}

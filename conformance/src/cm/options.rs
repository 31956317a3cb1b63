//! Cases for the options of an id, and for moving an id between channels.

use std::net::{Ipv6Addr, SocketAddr};

use CmEventKind as E;
use PortSpace::Tcp;
use libc::EADDRINUSE;
use softverbs_api::Ece;

use crate::support::*;

cases![
    the_ack_timeout_reaches_the_qp,
    the_type_of_service_reaches_both_qps,
    reuse_lets_ids_share_an_address,
    reuse_needs_every_holder_to_agree,
    a_shared_address_takes_no_listener,
    reuse_is_set_before_listening,
    ece_options_cross_over,
    an_ece_reject_has_its_own_reason,
    migrating_moves_queued_events,
    a_migrated_request_goes_on_in_its_new_channel,
    an_ipv6_wildcard_takes_ipv4_unless_told_not_to,
];

fn the_ack_timeout_reaches_the_qp(rig: &Rig) {
    let mut it = Handshake::with(rig, Tcp, &[CmOption::AckTimeout(20)]);
    it.request(&it.client.param());
    it.server.cm.set_option(it.server.id, CmOption::AckTimeout(21)).unwrap();
    it.finish();
    assert_eq!(
        (it.client.end.query().timeout, it.server.end.query().timeout),
        (Some(20), Some(21))
    );
}

fn the_type_of_service_reaches_both_qps(rig: &Rig) {
    need(rig.a.is_roce(), "an Ethernet port");
    let mut it = Handshake::with(rig, Tcp, &[CmOption::Tos(0x68)]);
    it.request(&it.client.param());
    it.finish();
    for party in [&it.client, &it.server] {
        assert_eq!(party.attrs(QpState::Rtr).av.unwrap().grh.unwrap().traffic_class, 0x68);
    }
    it.client.end.deliver(&it.server.end, 8, 1);
}

fn reusing(cm: &Channel, addr: SocketAddr) -> Result<CmIdHandle, Error> {
    let id = cm.id(Tcp);
    cm.set_option(id, CmOption::ReuseAddr(true)).unwrap();
    cm.bind_addr(id, addr).map(|()| id)
}

fn reuse_lets_ids_share_an_address(rig: &Rig) {
    let mut it = Handshake::new(rig, Tcp);
    let cm = &it.client.cm;
    let addr = cm.local(reusing(cm, cm.any_port()).unwrap());
    it.client.id = reusing(cm, addr).unwrap();
    cm.route(it.client.id, it.addr);
    it.request(&it.client.param());
    assert_eq!(it.server.cm.query_id(it.server.id).unwrap().peer, Some(addr));
    it.finish();
}

fn reuse_needs_every_holder_to_agree(rig: &Rig) {
    let cm = Channel::new(&rig.a);
    refused(reusing(&cm, cm.bound(Tcp).1), &[EADDRINUSE]);
    let addr = cm.local(reusing(&cm, cm.any_port()).unwrap());
    refused(cm.bind_addr(cm.id(Tcp), addr), &[EADDRINUSE]);
}

fn a_shared_address_takes_no_listener(rig: &Rig) {
    let cm = Channel::new(&rig.a);
    let first = reusing(&cm, cm.any_port()).unwrap();
    let second = reusing(&cm, cm.local(first)).unwrap();
    refused(cm.listen(first, 1), &[EADDRINUSE]);
    cm.destroy_id(second).unwrap();
    cm.listen(first, 1).unwrap();
    refused(reusing(&cm, cm.local(first)), &[EADDRINUSE]);
}

fn reuse_is_set_before_listening(rig: &Rig) {
    let cm = Channel::new(&rig.a);
    refused(cm.set_option(cm.listener(Tcp).0, CmOption::ReuseAddr(true)), &[EINVAL]);
}

fn ece_options_cross_over(rig: &Rig) {
    let mut it = Handshake::new(rig, Tcp);
    let (asked, granted) = (Ece::new(0x12_3456, 0b111), Ece::new(0x12_3456, 0b101));
    unwrap_or_skip(it.client.cm.set_local_ece(it.client.id, asked), "ECE");
    it.request(&it.client.param());
    assert_eq!(it.server.cm.get_remote_ece(it.server.id), Ok(asked));
    it.server.cm.set_local_ece(it.server.id, granted).unwrap();
    it.finish();
    assert_eq!(it.client.cm.get_remote_ece(it.client.id), Ok(granted));
}

fn an_ece_reject_has_its_own_reason(rig: &Rig) {
    let Handshake { client, server, .. } = &Handshake::requested(rig);
    unwrap_or_skip(server.cm.reject_ece(server.id, &[]), "ECE");
    client.cm.rejected(client.id, RejectReason::VENDOR_OPTION_NOT_SUPPORTED);
}

fn migrating_moves_queued_events(rig: &Rig) {
    let old = Channel::new(&rig.a);
    let (new, id) = (old.sibling(), old.id(Tcp));
    old.resolve_addr(id, None, SocketAddr::new(rig.b.ip(), 7471), WAIT_LIMIT).unwrap();
    old.await_event();
    old.migrate_id(id, new.handle).unwrap();
    old.has_no_event();
    new.expect(id, E::ADDR_RESOLVED);
    new.destroy_id(id).unwrap();
}

fn a_migrated_request_goes_on_in_its_new_channel(rig: &Rig) {
    let mut it = Handshake::requested(rig);
    let new = it.server.cm.sibling();
    new.migrate_id(it.server.id, new.handle).unwrap();
    let old = std::mem::replace(&mut it.server.cm, new);
    it.finish();
    old.has_no_event();
}

fn an_ipv6_wildcard_takes_ipv4_unless_told_not_to(rig: &Rig) {
    need(rig.b.ip().is_ipv4(), "an IPv4 address");
    for only in [false, true] {
        let Handshake { client, server, .. } = &Handshake::new(rig, Tcp);
        let listener = server.cm.id(Tcp);
        server.cm.set_option(listener, CmOption::AfOnly(only)).unwrap();
        server.cm.bind_addr(listener, (Ipv6Addr::UNSPECIFIED, 0).into()).unwrap();
        server.cm.listen(listener, 1).unwrap();
        let id =
            client.cm.routed(Tcp, SocketAddr::new(rig.b.ip(), server.cm.local(listener).port()));
        client.cm.connect(id, &client.param()).unwrap();
        match only {
            true => _ = client.cm.expect(id, E::REJECTED),
            false => _ = server.cm.next(E::CONNECT_REQUEST),
        }
    }
}

//! Cases for service look-ups in the UDP port space.

use CmEventKind as E;
use PortSpace::Udp;
use softverbs_api::UDP_QKEY;

use crate::support::*;

cases![
    a_look_up_says_where_to_send,
    private_data_arrives_padded_and_at_its_limit,
    a_request_takes_180_bytes_at_most,
    a_reply_takes_136_bytes_at_most,
    a_reject_makes_it_unreachable,
    a_port_with_no_listener_is_unreachable,
];

/// The status of a look-up for a service that nobody offers.
const UNSUPPORTED: i32 = 1;
/// The status of a look-up that the service refused.
const REJECTED: i32 = 2;

fn a_look_up_says_where_to_send(rig: &Rig) {
    let mut it = Handshake::new(rig, Udp);
    it.request(&it.client.param());
    it.client.ready_qp();
    let service = it.respond(&it.server.param()).ud.expect("it says where to send");
    let (client, server) = (&mut it.client.end, &mut it.server.end);
    assert_eq!((service.qp_num, service.qkey), (server.qp.qp_num, UDP_QKEY));
    client.target = client.datagrams_at(&service.ah_attr, service.qp_num, service.qkey);
    let wc = client.deliver(server, 100, 1);
    server.target = server.datagrams_at(&server.reply_path(&wc), wc.src_qp, UDP_QKEY);
    server.deliver(client, 100, 2);
    it.server.cm.has_no_event();
}

fn private_data_arrives_padded_and_at_its_limit(rig: &Rig) {
    for (there, back) in [(3, 4), (180, 136)] {
        let mut it = Handshake::new(rig, Udp);
        let request = it.request(&it.client.param().private_data(pattern(1, there)));
        assert_eq!(request.param.private_data, padded(1, there, 180));
        let reply = it.respond(&it.server.param().private_data(pattern(2, back)));
        assert_eq!(reply.param.private_data, padded(2, back, 136));
    }
}

fn a_request_takes_180_bytes_at_most(rig: &Rig) {
    let Handshake { client, .. } = &Handshake::new(rig, Udp);
    refused(client.cm.connect(client.id, &client.param().private_data([1; 181])), &[EINVAL]);
}

fn a_reply_takes_136_bytes_at_most(rig: &Rig) {
    let mut it = Handshake::new(rig, Udp);
    it.request(&it.client.param());
    let server = &it.server;
    refused(server.cm.reject(server.id, &[1; 137]), &[EINVAL]);
    refused(server.cm.accept(server.id, &server.param().private_data([1; 137])), &[EINVAL]);
}

fn a_reject_makes_it_unreachable(rig: &Rig) {
    let mut it = Handshake::new(rig, Udp);
    it.request(&it.client.param());
    it.server.cm.reject(it.server.id, &pattern(1, 9)).unwrap();
    let event = it.client.expect(E::UNREACHABLE);
    assert_eq!((event.status, event.param.private_data), (REJECTED, padded(1, 9, 136)));
}

fn a_port_with_no_listener_is_unreachable(rig: &Rig) {
    let Handshake { client, server, .. } = &Handshake::new(rig, Udp);
    server.destroy_id();
    client.cm.connect(client.id, &client.param()).unwrap();
    assert_eq!(client.expect(E::UNREACHABLE).status, UNSUPPORTED);
}

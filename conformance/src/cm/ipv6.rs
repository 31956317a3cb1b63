//! Cases for connections and datagrams between IPv6 addresses.

use crate::support::*;

cases![a_connection_carries_data, a_datagram_is_answered];

fn over_ipv6(rig: &Rig) -> Rig {
    Rig::new(rig.a.ipv6(), rig.b.ipv6())
}

fn a_connection_carries_data(rig: &Rig) {
    let it = Handshake::established(&over_ipv6(rig));
    assert!(it.client.cm.local(it.client.id).is_ipv6());
    it.client.end.deliver(&it.server.end, 5000, 1);
    it.server.end.deliver(&it.client.end, 5000, 2);
}

fn a_datagram_is_answered(rig: &Rig) {
    let rig = over_ipv6(rig);
    let (a, mut b) = rig.pair(UD);
    let wc = a.deliver(&b, 100, 1);
    b.mr.holds(8, &[rig.a.gid.gid.0, rig.b.gid.gid.0].concat());
    b.target = b.datagrams_at(&b.reply_path(&wc), wc.src_qp, QKEY);
    b.deliver(&a, 100, 2);
}

//! Cases for address handles.

use crate::support::*;

cases![
    it_is_created_and_destroyed,
    roce_needs_a_grh,
    a_port_out_of_range_is_refused,
    a_gid_index_without_a_gid_is_refused,
    one_handle_reaches_every_qp_of_a_port,
    a_completion_gives_the_way_back,
];

fn it_is_created_and_destroyed(rig: &Rig) {
    let dev = Device::open(&rig.a);
    let [first, second] = [(); 2].map(|()| dev.create_ah(dev.pd, &rig.a.path_to(&rig.b)).unwrap());
    assert_ne!(first, second);
    dev.destroy_ah(first).unwrap();
    refused(dev.destroy_ah(first), &[EINVAL]);
    dev.destroy_ah(second).unwrap();
}

fn roce_needs_a_grh(rig: &Rig) {
    need(rig.a.is_roce(), "an Ethernet port");
    let dev = Device::open(&rig.a);
    refused(dev.create_ah(dev.pd, &AhAttr::new(rig.a.port).dlid(1)), &[EINVAL]);
}

fn a_port_out_of_range_is_refused(rig: &Rig) {
    let (dev, mut path) = (Device::open(&rig.a), rig.a.path_to(&rig.b));
    for port in [0, rig.a.attr.phys_port_cnt + 1] {
        path.port = port;
        refused(dev.create_ah(dev.pd, &path), &[EINVAL]);
    }
}

/// The kernel returns `ENODATA` for an empty entry, and `EINVAL` for an index past the table.
fn a_gid_index_without_a_gid_is_refused(rig: &Rig) {
    need(rig.a.is_roce(), "an Ethernet port");
    let (dev, mut path) = (Device::open(&rig.a), rig.a.path_to(&rig.b));
    path.grh.as_mut().unwrap().sgid_index = 250;
    refused(dev.create_ah(dev.pd, &path), &[EINVAL, libc::ENODATA]);
}

fn one_handle_reaches_every_qp_of_a_port(rig: &Rig) {
    let (mut a, b) = rig.pair(UD);
    let c = End::new(&b.dev, UD);
    c.bring_to(QpState::Rts, &a);
    a.deliver(&b, 16, 1);
    let Target::Ud { ah, qkey, .. } = a.target else { unreachable!() };
    a.target = Target::Ud { ah, qp_num: c.qp.qp_num, qkey };
    a.deliver(&c, 16, 2);
}

fn a_completion_gives_the_way_back(rig: &Rig) {
    let (a, mut b) = rig.pair(UD);
    let wc = a.deliver(&b, 16, 1);
    let path = b.reply_path(&wc);
    assert_eq!(path.grh.unwrap().dgid, rig.a.gid.gid);
    b.target = b.datagrams_at(&path, wc.src_qp, QKEY);
    b.deliver(&a, 16, 2);
}

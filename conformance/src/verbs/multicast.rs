//! Cases for multicast groups, which are joined through the CM and attached to with verbs.

use std::net::{IpAddr, Ipv4Addr};

use softverbs_api::{Gid, JoinMode, MULTICAST_QPN, UDP_QKEY, UdParam};

use crate::support::*;

cases![
    a_join_says_where_to_send,
    only_the_udp_port_space_joins,
    leaving_needs_a_join,
    an_attached_qp_receives,
    every_attached_qp_gets_a_copy,
    attaching_twice_gives_one_copy,
    a_detached_qp_receives_nothing,
    groups_stay_apart,
    only_ud_attaches,
    a_unicast_gid_is_refused,
    detaching_needs_an_attachment,
    an_attached_qp_is_busy,
];

const GROUP: IpAddr = IpAddr::V4(Ipv4Addr::new(239, 83, 86, 1));
const OTHER_GROUP: IpAddr = IpAddr::V4(Ipv4Addr::new(239, 83, 86, 2));

/// A UD QP in RTS that sends to a group which its host has joined. The QP starts detached.
struct Member {
    end: End,
    group: UdParam,
    _membership: Channel,
}

impl Member {
    fn new(host: &Host, group: IpAddr) -> Self {
        need(host.attr.max_mcast_grp > 0, "multicast");
        let cm = Channel::new(host);
        let (id, _) = cm.bound(PortSpace::Udp);
        cm.join_multicast(id, group, JoinMode::FullMember).unwrap();
        let event = cm.expect(id, CmEventKind::MULTICAST_JOIN);
        assert_eq!(event.group, Some(group));
        let group = event.ud.expect("a join says where to send");
        let mut end = End::new(&Device::open(host), UD);
        end.bring_to(QpState::Rts, &end);
        end.modify(QpAttr::default().qkey(group.qkey));
        end.target = end.datagrams_at(&group.ah_attr, group.qp_num, group.qkey);
        Self { end, group, _membership: cm }
    }

    fn gid(&self) -> Gid {
        self.group.ah_attr.grh.expect("a group has a GID").dgid
    }

    fn attach(&self, qp: QpInfo) -> Result<(), Error> {
        self.end.dev.attach_mcast(qp.handle, self.gid(), self.group.ah_attr.dlid)
    }

    fn detach(&self) -> Result<(), Error> {
        self.end.dev.detach_mcast(self.end.qp.handle, self.gid(), self.group.ah_attr.dlid)
    }

    fn attached(host: &Host, group: IpAddr) -> Self {
        let member = Self::new(host, group);
        member.attach(member.end.qp).unwrap();
        member
    }
}

fn a_join_says_where_to_send(rig: &Rig) {
    let member = Member::new(&rig.a, GROUP);
    assert_eq!((member.group.qp_num, member.group.qkey), (MULTICAST_QPN, UDP_QKEY));
    assert!(member.gid().is_multicast(), "{}", member.gid());
}

fn only_the_udp_port_space_joins(rig: &Rig) {
    let cm = Channel::new(&rig.a);
    refused(cm.join_multicast(cm.id(PortSpace::Udp), GROUP, JoinMode::FullMember), &[EINVAL]);
    refused(cm.join_multicast(cm.bound(PortSpace::Tcp).0, GROUP, JoinMode::FullMember), &[EINVAL]);
}

fn leaving_needs_a_join(rig: &Rig) {
    let cm = Channel::new(&rig.a);
    let (id, _) = cm.bound(PortSpace::Udp);
    cm.join_multicast(id, GROUP, JoinMode::SendOnly).unwrap();
    cm.expect(id, CmEventKind::MULTICAST_JOIN);
    refused(cm.leave_multicast(id, OTHER_GROUP), &[libc::EADDRNOTAVAIL]);
    cm.leave_multicast(id, GROUP).unwrap();
    refused(cm.leave_multicast(id, GROUP), &[libc::EADDRNOTAVAIL]);
}

fn an_attached_qp_receives(rig: &Rig) {
    let (sender, member) = (Member::new(&rig.a, GROUP), Member::attached(&rig.b, GROUP));
    sender.end.recv(1);
    assert_eq!(sender.end.deliver(&member.end, 200, 1).src_qp, sender.end.qp.qp_num);
    sender.end.receives_nothing();
}

fn every_attached_qp_gets_a_copy(rig: &Rig) {
    let members = [&rig.a, &rig.a, &rig.b, &rig.b].map(|host| Member::attached(host, GROUP));
    members.iter().for_each(|member| member.end.recv(1));
    let sender = &members[0].end;
    sender.run(SendOp::Send, &[sender.mr.filled(PAGE, 200, 1)]);
    members.iter().for_each(|member| _ = member.end.got(1, 200, 1));
}

fn attaching_twice_gives_one_copy(rig: &Rig) {
    let (sender, member) = (Member::new(&rig.a, GROUP), Member::attached(&rig.b, GROUP));
    member.attach(member.end.qp).unwrap();
    (1..=2).for_each(|id| member.end.recv(id));
    sender.end.send(1, 8);
    member.end.got(1, 8, 1);
    member.end.receives_nothing();
}

/// Requires that a send to the group reaches a member, and does not reach `outsider`.
#[track_caller]
fn does_not_receive(rig: &Rig, outsider: &Member) {
    let (sender, member) = (Member::new(&rig.a, GROUP), Member::attached(&rig.b, GROUP));
    outsider.end.recv(1);
    sender.end.deliver(&member.end, 8, 1);
    outsider.end.receives_nothing();
}

fn a_detached_qp_receives_nothing(rig: &Rig) {
    let former = Member::attached(&rig.b, GROUP);
    former.detach().unwrap();
    does_not_receive(rig, &former);
}

fn groups_stay_apart(rig: &Rig) {
    does_not_receive(rig, &Member::attached(&rig.b, OTHER_GROUP));
}

fn only_ud_attaches(rig: &Rig) {
    let member = Member::new(&rig.a, GROUP);
    for setup in transports(rig).into_iter().filter(|setup| setup.qp_type != QpType::Ud) {
        refused(member.attach(End::new(&member.end.dev, setup).qp), &[EINVAL]);
    }
}

fn a_unicast_gid_is_refused(rig: &Rig) {
    let Member { end, group, .. } = &Member::new(&rig.a, GROUP);
    refused(end.dev.attach_mcast(end.qp.handle, rig.a.gid.gid, group.ah_attr.dlid), &[EINVAL]);
}

fn detaching_needs_an_attachment(rig: &Rig) {
    refused(Member::new(&rig.a, GROUP).detach(), &[EINVAL]);
}

fn an_attached_qp_is_busy(rig: &Rig) {
    let member = Member::attached(&rig.a, GROUP);
    refused(member.end.dev.destroy_qp(member.end.qp.handle), &[EBUSY]);
    member.detach().unwrap();
    member.end.destroy();
}

//! Scenarios for the UDP port space: service look-ups and multicast.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use softverbs_api::cm::CmId;
use softverbs_api::{
    CmEventKind as Kind, ConnParam, ErrorKind, JoinMode, MULTICAST_QPN, PortSpace,
};
use softverbs_api::{QpType, Result, UDP_QKEY, UdParam};

use super::Side;
use super::steps::{RESOLVE, assert_padded, expect, next};
use super::traffic::{MESSAGES, Queues, Role};
use crate::rig::QUIET_PERIOD;

scenarios! {
    udp_port_space: udp_server, udp_client;
    multicast_join_and_leave: member, |side| sender(side, JoinMode::FullMember),
        needs need_multicast;
    multicast_send_only_join: member, |side| sender(side, JoinMode::SendOnly),
        needs need_multicast;
}

fn need_multicast(rig: &crate::Rig) {
    crate::case::need(rig.a.attr.max_mcast_grp > 0, "multicast");
}

fn udp_server(side: &Side) -> Result<()> {
    let listener = side.listen(PortSpace::Udp)?;
    let event = next(&listener, Kind::CONNECT_REQUEST)?;
    assert_padded(event.private_data(), "where");
    let (queues, port) = (Queues::own_of(event.id(), QpType::Ud)?, event.id().query()?.port);
    event.id().accept(&ConnParam::new().private_data("here"))?;
    for number in 0..MESSAGES {
        let (ah, qp_num) = queues.receive(Role::Client, number, |done| {
            done.result().and_then(|got| Ok((queues.pd.create_reply_ah(done, port)?, got.src_qp)))
        })??;
        queues.run(queues.send(Role::Server, number)?.to(&ah, qp_num, UDP_QKEY))?;
    }
    side.barrier()
}

fn udp_client(side: &Side) -> Result<()> {
    let id = side.resolve_server(PortSpace::Udp)?;
    let queues = Queues::own_of(&id, QpType::Ud)?;
    id.connect(&ConnParam::new().private_data("where"))?;
    let found = expect(&id, Kind::ESTABLISHED)?;
    assert_padded(found.private_data(), "here");
    let server = found.ud().expect("where to send");
    assert_eq!(server.qkey, UDP_QKEY);
    let ah = queues.pd.create_ah(&server.ah_attr)?;
    for number in 0..MESSAGES {
        queues.run(queues.send(Role::Client, number)?.to(&ah, server.qp_num, server.qkey))?;
        let from = queues.receive(Role::Server, number, |done| done.result())??;
        assert_eq!(from.src_qp, server.qp_num);
    }
    side.barrier()
}

/// Joins `group` on a bound id.
fn join(id: &CmId, group: IpAddr, mode: JoinMode) -> Result<(Queues, UdParam)> {
    id.resolve_addr(None, (group, 0), RESOLVE)?;
    expect(id, Kind::ADDR_RESOLVED)?;
    let queues = Queues::own_of(id, QpType::Ud)?;
    id.join_multicast(group, mode)?;
    let joined = expect(id, Kind::MULTICAST_JOIN)?;
    assert_eq!(joined.group(), Some(group));
    Ok((queues, joined.ud().expect("where to send")))
}

fn bound(side: &Side) -> Result<CmId> {
    let id = side.new_id(PortSpace::Udp)?;
    id.bind_addr((side.ip, 0)).map(|()| id)
}

fn member(side: &Side) -> Result<()> {
    let id = bound(side)?;
    // The group's address contains the port, so that no concurrent run uses the same group.
    let port = id.local_addr()?.port();
    let group: IpAddr = match side.ip {
        IpAddr::V4(_) => Ipv4Addr::from_bits(0xef4d_0000 | u32::from(port)).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0, 0x4d, port).into(),
    };
    let (queues, _) = join(&id, group, JoinMode::FullMember)?;
    side.send_value(group)?;
    for number in 0..MESSAGES {
        queues.receive(Role::Client, number, |_| ())?;
        side.barrier()?;
    }
    id.leave_multicast(group)?;
    let again = id.leave_multicast(group).map_err(|error| error.kind());
    assert_eq!(again, Err(ErrorKind::AddrNotAvailable));
    side.barrier()?;
    side.barrier()?;
    assert_silent(&queues, "a QP that has left")
}

fn sender(side: &Side, mode: JoinMode) -> Result<()> {
    let (id, group) = (bound(side)?, side.recv_value()?);
    let (queues, to) = join(&id, group, mode)?;
    assert_eq!(to.qp_num, MULTICAST_QPN);
    let ah = queues.pd.create_ah(&to.ah_attr)?;
    // The last message is sent after the member has left the group.
    for number in 0..=MESSAGES {
        if number == MESSAGES {
            side.barrier()?;
        }
        queues.run(queues.send(Role::Client, number)?.to(&ah, to.qp_num, to.qkey))?;
        if mode == JoinMode::FullMember {
            queues.receive(Role::Client, number, |_| ())?;
        }
        side.barrier()?;
    }
    assert_silent(&queues, "a QP that only sends, or has had each message once,")?;
    id.leave_multicast(group)
}

fn assert_silent(queues: &Queues, who: &str) -> Result<()> {
    match queues.receives.wait(QUIET_PERIOD) {
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(()),
        other => other.map(|done| panic!("{who} got {done:?}")),
    }
}

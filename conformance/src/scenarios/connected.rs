//! Scenarios for connections whose QPs are created and moved by their CM ids.

use std::net::SocketAddr;

use softverbs_api::cm::CmId;
use softverbs_api::{Access, AddrInfo, CmEventKind as Kind, CmOption, ConnParam, ErrorKind};
use softverbs_api::{PortSpace, QpState, RejectReason, RemoteAddr, Result, SendRequest, WcStatus};

use super::Side;
use super::steps::{accept, assert_padded, connect, expect, next, request};
use super::traffic::{MESSAGE_LEN, MESSAGES, Queues, RECEIVES, Role, message};
use crate::rig::WAIT_LIMIT;

scenarios! {
    event_driven_ids: event_server, event_client;
    synchronous_ids_from_getaddrinfo: synchronous_server, synchronous_client;
    addresses_from_resolve_addrinfo: addrinfo_server, addrinfo_client;
    several_connections_on_one_listener: several_server, several_client;
    reject_with_private_data_then_accept: rejecting_server, rejected_client;
    ack_timeout_option: timeout_server, timeout_client;
    read_depths_are_negotiated: depth_server, depth_client;
    migrated_id: migrating_server, plain_client;
    remote_write: written_server, writing_client;
    remote_read: read_server, reading_client;
}

const TCP: PortSpace = PortSpace::Tcp;

/// Accepts `id`, answers its messages and waits for the client to leave.
fn serve(side: &Side, id: &CmId) -> Result<()> {
    accept(id)?.pong_all()?;
    side.await_disconnect(id)
}

fn connect_and_ping(side: &Side, id: &CmId) -> Result<()> {
    connect(id)?.ping_all()?;
    side.disconnect(id)
}

fn plain_client(side: &Side) -> Result<()> {
    connect_and_ping(side, &side.resolve_server(TCP)?)
}

fn event_server(side: &Side) -> Result<()> {
    let listener = side.listen(TCP)?;
    let event = next(&listener, Kind::CONNECT_REQUEST)?;
    let (id, queues) = (event.id(), Queues::own(event.id())?);
    assert_padded(event.private_data(), "knock");
    assert_eq!((id.local_addr()?, id.peer_addr()?), (listener.local_addr()?, side.recv_value()?));
    id.accept(&ConnParam::new().private_data("come in"))?;
    expect(id, Kind::ESTABLISHED)?;
    queues.pong_all()?;
    side.disconnect(id)?;
    assert_flushed(&queues)
}

fn event_client(side: &Side) -> Result<()> {
    let id = side.resolve_server(TCP)?;
    let queues = Queues::own(&id)?;
    assert_eq!(queues.qp.state()?, QpState::Init);
    side.send_value(id.local_addr()?)?;
    id.connect(&ConnParam::new().private_data("knock"))?;
    assert_padded(expect(&id, Kind::ESTABLISHED)?.private_data(), "come in");
    queues.ping_all()?;
    side.barrier()?;
    expect(&id, Kind::DISCONNECTED)?;
    assert_eq!(queues.qp.state()?, QpState::Rts, "the event alone does not move the QP");
    id.disconnect()?;
    assert_flushed(&queues)
}

fn assert_flushed(queues: &Queues) -> Result<()> {
    assert_eq!(queues.qp.state()?, QpState::Error);
    for _ in 0..RECEIVES {
        assert_eq!(queues.receives.wait(WAIT_LIMIT)?.status(), WcStatus::WR_FLUSH_ERR);
    }
    Ok(())
}

fn synchronous_server(side: &Side) -> Result<()> {
    let hints = AddrInfo::new(TCP).passive(true);
    let listener = side.host.create_endpoint(&hints.lookup(Some(&side.ip.to_string()), None)?)?;
    side.announce(&listener)?;
    let id = listener.get_request(WAIT_LIMIT)?;
    assert_padded(id.last_event().expect("the request").private_data(), "knock");
    let queues = Queues::own(&id)?;
    id.accept(&ConnParam::new())?;
    queues.pong_all()?;
    side.barrier()?;
    id.disconnect()
}

fn synchronous_client(side: &Side) -> Result<()> {
    let server: SocketAddr = side.recv_value()?;
    let (node, service) = (server.ip().to_string(), server.port().to_string());
    let info = AddrInfo::new(TCP).src((side.ip, 0).into()).lookup(Some(&node), Some(&service))?;
    let id = side.host.create_endpoint(&info)?;
    let queues = Queues::own(&id)?;
    id.connect(&ConnParam::new().private_data("knock"))?;
    assert_eq!(id.last_event().map(|event| event.kind()), Some(Kind::ESTABLISHED));
    queues.ping_all()?;
    side.barrier()?;
    id.disconnect()?;
    assert_flushed(&queues)
}

fn resolved(id: &CmId, addr: SocketAddr, hints: AddrInfo) -> Result<AddrInfo> {
    id.resolve_addrinfo(Some(&addr.ip().to_string()), Some(&addr.port().to_string()), &hints)?;
    expect(id, Kind::ADDRINFO_RESOLVED)?;
    id.query_addrinfo()
}

fn addrinfo_server(side: &Side) -> Result<()> {
    let listener = side.new_id(TCP)?;
    let info = resolved(&listener, (side.ip, 0).into(), AddrInfo::new(TCP).passive(true))?;
    listener.bind_addr(info.src.expect("a passive look-up fills src"))?;
    side.announce(&listener)?;
    serve(side, &request(&listener)?)
}

fn addrinfo_client(side: &Side) -> Result<()> {
    let (id, hints) = (side.new_id(TCP)?, AddrInfo::new(TCP).numeric_host(true));
    id.resolve_addrinfo(Some("no address"), None, &hints)?;
    assert_eq!(expect(&id, Kind::ADDRINFO_ERROR)?.status(), -libc::ENOENT);
    side.resolve(&id, resolved(&id, side.recv_value()?, hints)?.dst.expect("a look-up fills dst"))?;
    connect_and_ping(side, &id)
}

const SEVERAL: usize = 4;

fn several_server(side: &Side) -> Result<()> {
    let listener = side.listen(TCP)?;
    let mut ends = Vec::new();
    for _ in 0..SEVERAL {
        let id = request(&listener)?;
        ends.push((accept(&id)?, id));
        side.barrier()?;
    }
    // Each connection uses different messages, so that one on the wrong connection is noticed.
    for number in 0..MESSAGES {
        ends.iter().enumerate().try_for_each(|(at, end)| end.0.pong(number + at))?;
    }
    ends.iter().try_for_each(|end| side.await_disconnect(&end.1))
}

fn several_client(side: &Side) -> Result<()> {
    let (server, channel) = (side.recv_value()?, side.host.create_event_channel()?);
    let mut ends = Vec::new();
    for _ in 0..SEVERAL {
        let id = channel.create_id(TCP)?;
        side.resolve(&id, server)?;
        ends.push((connect(&id)?, id));
        side.barrier()?;
    }
    assert_eq!(ends[0].0.pd, ends[1].0.pd, "ids of one device share a PD");
    for number in 0..MESSAGES {
        ends.iter().enumerate().try_for_each(|(at, end)| end.0.ping(number + at))?;
    }
    ends.iter().try_for_each(|end| side.disconnect(&end.1))
}

fn rejecting_server(side: &Side) -> Result<()> {
    let listener = side.listen(TCP)?;
    request(&listener)?.reject("connection rejected")?;
    side.send_value(listener.local_addr()?)?;
    serve(side, &request(&listener)?)
}

fn rejected_client(side: &Side) -> Result<()> {
    let id = side.resolve_server(TCP)?;
    let queues = Queues::own(&id)?;
    id.connect(&ConnParam::new())?;
    let event = expect(&id, Kind::REJECTED)?;
    assert_padded(event.private_data(), "connection rejected");
    let refused = ErrorKind::Rejected(RejectReason::CONSUMER_DEFINED);
    assert_eq!(event.error().map(|error| error.kind()), Some(refused));
    assert_flushed(&queues)?;
    plain_client(side)
}

fn timeout_server(side: &Side) -> Result<()> {
    let listener = side.listen(TCP)?;
    let id = request(&listener)?;
    id.set_option(CmOption::AckTimeout(17))?;
    let queues = accept(&id)?;
    assert_eq!(queues.qp.query()?.timeout, Some(17));
    queues.pong_all()?;
    side.await_disconnect(&id)
}

fn timeout_client(side: &Side) -> Result<()> {
    let id = side.resolve_server(TCP)?;
    id.set_option(CmOption::AckTimeout(21))?;
    let queues = connect(&id)?;
    assert_eq!(queues.qp.query()?.timeout, Some(21));
    queues.ping_all()?;
    side.disconnect(&id)
}

/// Returns the QP's responder depth and its initiator depth.
fn depths(queues: &Queues) -> Result<(Option<u8>, Option<u8>)> {
    queues.qp.query().map(|attr| (attr.max_dest_rd_atomic, attr.max_rd_atomic))
}

fn depth_server(side: &Side) -> Result<()> {
    let listener = side.listen(TCP)?;
    let event = next(&listener, Kind::CONNECT_REQUEST)?;
    assert_eq!((event.param().responder_resources, event.param().initiator_depth), (4, 2));
    let queues = accept(event.id())?;
    assert_eq!(depths(&queues)?, (Some(4), Some(2)));
    queues.pong_all()?;
    side.await_disconnect(event.id())
}

fn depth_client(side: &Side) -> Result<()> {
    let id = side.resolve_server(TCP)?;
    let queues = Queues::own(&id)?;
    if let limit @ ..254 = queues.pd.context().query_device()?.max_qp_rd_atom {
        let refused = id.connect(&ConnParam::new().responder_resources(limit as u8 + 1));
        assert_eq!(refused.map_err(|error| error.errno()), Err(libc::EINVAL));
    }
    id.connect(&ConnParam::new().responder_resources(2).initiator_depth(4))?;
    expect(&id, Kind::ESTABLISHED)?;
    assert_eq!(depths(&queues)?, (Some(2), Some(4)));
    queues.ping_all()?;
    side.disconnect(&id)
}

fn migrating_server(side: &Side) -> Result<()> {
    let listener = side.listen(TCP)?;
    let id = request(&listener)?;
    id.migrate(Some(&side.host.create_event_channel()?))?;
    serve(side, &id)?;
    assert!(listener.channel().poll()?.is_none(), "an event stayed on the old channel");
    Ok(())
}

fn all_messages(role: Role) -> Vec<u8> {
    (0..MESSAGES).flat_map(|number| message(role, number)).collect()
}

/// Offers the client a region that holds `content`, with `access`. Returns the region's content
/// after the client has disconnected.
fn offer(side: &Side, content: Vec<u8>, access: Access) -> Result<Vec<u8>> {
    let listener = side.listen(TCP)?;
    let id = request(&listener)?;
    let region = Queues::own(&id)?.pd.alloc_shared(content.len(), access)?;
    region.write(0, content)?;
    id.accept(&ConnParam::new().private_data(region.remote().to_bytes()))?;
    expect(&id, Kind::ESTABLISHED)?;
    side.await_disconnect(&id)?;
    region.to_vec()
}

/// Connects, and calls `visit` with each message's number and its address in the server's region.
fn visit(side: &Side, visit: impl Fn(&Queues, usize, RemoteAddr) -> Result<()>) -> Result<()> {
    let id = side.resolve_server(TCP)?;
    let queues = connect(&id)?;
    let accepted = id.last_event().expect("ESTABLISHED");
    let start = RemoteAddr::from_bytes(accepted.private_data()).expect("an address");
    for number in 0..MESSAGES {
        visit(&queues, number, start.offset((number * MESSAGE_LEN) as u64))?;
    }
    side.disconnect(&id)
}

fn written_server(side: &Side) -> Result<()> {
    let after =
        offer(side, all_messages(Role::Server), Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
    assert!(after == all_messages(Role::Client), "the region does not hold what was written");
    Ok(())
}

fn writing_client(side: &Side) -> Result<()> {
    visit(side, |queues, number, to| {
        let buf = queues.pd.buf_from(message(Role::Client, number))?;
        queues.run(SendRequest::write(buf, to)).map(drop)
    })
}

fn read_server(side: &Side) -> Result<()> {
    offer(side, all_messages(Role::Server), Access::REMOTE_READ).map(drop)
}

fn reading_client(side: &Side) -> Result<()> {
    visit(side, |queues, number, from| {
        let done = queues.run(SendRequest::read(queues.pd.alloc_buf(MESSAGE_LEN)?, from))?;
        assert!(done.into_buf()?[..] == message(Role::Server, number), "read {number} is wrong");
        Ok(())
    })
}

//! The ways in which making a connection fails.

use std::net::SocketAddr;
use std::time::Duration;

use softverbs::cm::CmId;
use softverbs::sim::{Action, Direction, Fault, PacketKind, Rule, Simulation};
use softverbs::{AddrInfo, CmEventKind, ConnOptions, ConnParam, Error, Host, Listener, PortSpace};
use softverbs::{QpCap, QpInit, QpType, Result};

use crate::{PATIENCE, says};

/// Makes a client at 10.0.0.1, and a listener at 10.0.0.2:7000.
fn client_and_listener() -> Result<(Simulation, Host, Listener)> {
    let sim = Simulation::new(0);
    let (client, server) = (sim.host()?, sim.host()?);
    let listener = server.listen((server.ip()?, 7000))?;
    Ok((sim, client, listener))
}

fn addr(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn give_qp(id: &CmId) -> Result<()> {
    let pd = id.pd()?;
    id.create_qp(&pd, &QpInit::new(QpType::Rc, &pd.context().create_cq(2)?, QpCap::new(1, 1)))
        .map(drop)
}

/// Starts to connect, and returns the id that will get the outcome.
fn start_connect(client: &Host, to: SocketAddr) -> Result<CmId> {
    let id = client.create_endpoint(&AddrInfo::new(PortSpace::Tcp).dst(to))?;
    id.migrate(Some(&client.create_event_channel()?))?;
    give_qp(&id)?;
    id.connect(&ConnParam::new()).map(|()| id)
}

#[track_caller]
fn failure(id: &CmId, kind: CmEventKind) -> Error {
    let event = id.channel().wait(10 * PATIENCE).unwrap();
    assert_eq!(event.kind(), kind);
    event.error().expect("an error")
}

#[test]
fn addr_error() -> Result<()> {
    let (_sim, client, _listener) = client_and_listener()?;
    let id = client.create_event_channel()?.create_id(PortSpace::Tcp)?;
    id.resolve_addr(None, addr("10.0.0.9:7000"), Duration::from_secs(1))?;
    says(failure(&id, CmEventKind::ADDR_ERROR), &["no route to 10.0.0.9"]);
    Ok(())
}

#[test]
fn rejected_for_want_of_a_listener() -> Result<()> {
    let (_sim, client, _listener) = client_and_listener()?;
    let error = client.connect(addr("10.0.0.2:7001")).unwrap_err();
    says(error, &["connect", "nobody listens on 10.0.0.2:7001", "Connection refused"]);
    Ok(())
}

#[test]
fn rejected_by_the_program() -> Result<()> {
    let (_sim, client, listener) = client_and_listener()?;
    let to = listener.local_addr();
    let server = client.spawn("server", move || listener.request(None)?.reject("too many"))?;
    says(client.connect(to).unwrap_err(), &["10.0.0.2:7000 refused", "rejected", "\"too many\""]);
    server.join()?
}

#[test]
fn rejected_by_a_client_that_gave_up() -> Result<()> {
    let (_sim, client, listener) = client_and_listener()?;
    let id = start_connect(&client, listener.local_addr())?;
    let request = listener.request(PATIENCE)?;
    drop(id);
    says(request.accept([]).unwrap_err(), &["accept", "gave up"]);

    let id = start_connect(&client, listener.local_addr())?;
    let request = listener.request(PATIENCE)?;
    drop(id);
    client.sleep(Duration::from_secs(1))?;
    says(request.accept([]).unwrap_err(), &["accept: the peer gave up first"]);
    Ok(())
}

#[test]
fn unreachable_for_either_side() -> Result<()> {
    let (sim, client, listener) = client_and_listener()?;
    sim.inject(Fault::Partition(Direction::All))?;
    let error = failure(&start_connect(&client, listener.local_addr())?, CmEventKind::UNREACHABLE);
    says(error, &["10.0.0.2:7000 did not answer", "sent 16 times"]);

    sim.inject(Fault::Heal)?;
    sim.inject(Fault::Rule(Rule::new(Action::Drop, PacketKind::Rep)))?;
    let server = listener.host().create_id(PortSpace::Tcp)?;
    server.bind_addr(addr("10.0.0.2:7001"))?;
    server.listen(0)?;
    let _id = start_connect(&client, server.local_addr()?)?;
    let request = server.get_request(PATIENCE)?;
    give_qp(&request)?;
    says(request.accept(&ConnParam::new()).unwrap_err(), &["accept: 10.0.0.1", "did not answer"]);
    Ok(())
}

#[test]
fn unreachable_for_a_ud_service_that_is_not_there() -> Result<()> {
    let (_sim, client, listener) = client_and_listener()?;
    let id = client.create_endpoint(&AddrInfo::new(PortSpace::Udp).dst(listener.local_addr()))?;
    says(
        id.connect(&ConnParam::new()).unwrap_err(),
        &["connect", "nobody listens on 10.0.0.2:7000"],
    );
    Ok(())
}

#[test]
fn refused_calls() -> Result<()> {
    let (_sim, client, listener) = client_and_listener()?;
    let (server, at) = (listener.host(), listener.local_addr());
    says(server.listen(at).unwrap_err(), &["bind_addr: another id is bound to 10.0.0.2:7000"]);
    says(client.listen(at).unwrap_err(), &["bind_addr: no device has 10.0.0.2", "10.0.0.1"]);
    let id = client.create_id(PortSpace::Tcp)?;
    says(id.resolve_route(PATIENCE).unwrap_err(), &["resolve_route: the id", "address"]);
    let error = client.connect_with(at, ConnOptions::new().private_data([0; 57])).unwrap_err();
    says(error, &["private data has 57 bytes, and at most 56 fit"]);
    listener.close();
    says(listener.accept(None).unwrap_err(), &["accept: the listener was closed"]);
    Ok(())
}

#[test]
fn a_broken_connection_keeps_its_first_cause() -> Result<()> {
    let (sim, client, listener) = client_and_listener()?;
    let to = listener.local_addr();
    let server = client.spawn("server", move || listener.accept(None))?;
    let (near, _far) = (client.connect(to)?, server.join()??);
    sim.inject(Fault::Partition(Direction::All))?;
    says(near.send("lost").unwrap_err(), &["send: RETRY_EXC_ERR: send of 4 B"]);
    says(
        near.recv(None).unwrap_err(),
        &["recv: the connection with 10.0.0.2:7000", "RETRY_EXC_ERR"],
    );
    Ok(())
}

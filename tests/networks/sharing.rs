//! Several processes, or hosts, on one address.

use std::net::UdpSocket;
use std::time::Duration;

use softverbs::sim::wire::Psn;
use softverbs::sim::wire::mad::{self, IpHeader, Mad, Message, SidrReq};
use softverbs::sim::{HostConfig, Network};
use softverbs::*;

use crate::process::Process;
use crate::support::*;

fn process_of(queue: &Queue) -> u32 {
    queue.qp.qp_num() >> 17
}

#[test]
fn each_request_finds_the_process_that_listens() -> Result<()> {
    for network in [shared()?, Network::builder().ipv6(true).udp()?] {
        let mut others = [(); 3].map(|()| Process::join(&network));
        let listeners: Vec<_> = (7001..).zip(&mut others).map(|(port, it)| it.echo(port)).collect();
        let host = network.host()?;
        for listener in listeners {
            assert_eq!(listener.ip(), host.ip()?);
            check_echo(&host.connect(listener)?)?;
        }
        let refused = host.connect((host.ip()?, 7000)).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::Rejected(RejectReason::INVALID_SERVICE_ID));
    }
    Ok(())
}

#[test]
fn a_port_has_one_holder_until_that_one_ends() -> Result<()> {
    let network = shared()?;
    let (host, mut other) = (network.host()?, Process::join(&network));
    let taken = other.echo(7471);
    for address in [taken, ([0, 0, 0, 0], 7471).into()] {
        let error = host.listen(address).unwrap_err();
        assert_eq!((error.kind(), error.errno()), (ErrorKind::AddrInUse, libc::EADDRINUSE));
    }
    // Port spaces and networks have their own ports.
    host.create_id(PortSpace::Udp)?.bind_addr(taken)?;
    shared()?.host()?.listen(taken)?;

    other.kill();
    let listener = host.listen(taken)?;
    let mut third = Process::join(&network);
    assert!(third.ask("echo 7471").contains("Address already in use"));
    drop(listener);
    // A process that another test is starting has a copy of every descriptor until it execs.
    eventually("the port to be free", || {
        (third.ask("echo 7471") == taken.to_string()).then_some(())
    });
    check_echo(&host.connect(taken)?)
}

#[test]
fn killing_a_process_disconnects_its_peers_and_no_others() -> Result<()> {
    for network in [shared()?, Network::udp()?] {
        let mut others = [(); 3].map(|()| Process::join(&network));
        let listeners = [others[0].echo(7001), others[1].echo(7002)];
        let host = network.host()?;
        let (doomed, spared) = (host.connect(listeners[0])?, host.connect(listeners[1])?);
        let listener = host.listen((host.ip()?, 0))?;
        let accepted = std::thread::scope(|scope| {
            let accepting = scope.spawn(|| listener.accept(PATIENCE));
            assert_eq!(others[2].ask(&format!("call {}", listener.local_addr())), "connected");
            accepting.join().unwrap()
        })?;

        // Nothing is in flight, so no retry could reveal the peer's death.
        for (victim, connection) in [(0, doomed), (2, accepted)] {
            others[victim].kill();
            assert_eq!(connection.recv(PATIENCE).unwrap_err().kind(), ErrorKind::Disconnected);
            check_echo(&spared)?;
        }
        let mut successor = Process::join(&network);
        check_echo(&host.connect(successor.echo(7001))?)?;
    }
    Ok(())
}

#[test]
fn a_process_index_is_used_again_without_harm_to_its_new_holder() -> Result<()> {
    let network = shared()?;
    let host = network.host()?;
    for _ in 0..20 {
        check_pair(&pair(&network.host()?, &host, LOCALHOST)?)?;
        check_pair(&pair(&host, &network.host()?, LOCALHOST)?)?;
    }
    Ok(())
}

#[test]
fn outside_packets_are_relayed_before_and_after_the_first_process_dies() -> Result<()> {
    let network = shared()?;
    let mut first = Process::join(&network);
    first.echo(7471);
    let hosts = [network.host()?, network.host()?];
    let queues = [Queue::ud(&hosts[0])?, Queue::ud(&hosts[1])?];
    assert!(queues.iter().all(|queue| process_of(queue) != 0));
    let outsider = Outsider::new(base_port(&network, &hosts[0])?);
    let send = |queue: &Queue, message| {
        outsider.send(&outsider.sealed(&ud_headers(queue.qp.qp_num()), message))
    };

    for queue in &queues {
        send(queue, b"before");
        assert_eq!(queue.next_datagram(PATIENCE)?, b"before");
    }
    first.kill();
    for queue in &queues {
        let message = eventually("a takeover", || {
            send(queue, b"after");
            queue.next_datagram(Duration::from_millis(50)).ok()
        });
        assert_eq!(message, b"after");
    }
    Ok(())
}

#[test]
fn an_outside_request_is_relayed_to_the_listener() -> Result<()> {
    let network = shared()?;
    let hosts = [network.host()?, network.host()?];
    let _holds_the_base_port = Queue::ud(&hosts[0])?;
    let id = hosts[1].create_event_channel()?.create_id(PortSpace::Udp)?;
    id.bind_addr((LOCALHOST, 7471))?;
    id.listen(1)?;

    let header = IpHeader { src: (LOCALHOST, 9).into(), dst: LOCALHOST };
    let request = SidrReq {
        request_id: 5,
        pkey: 0xffff,
        service_id: mad::service_id(PortSpace::Udp as u16, 7471),
        private_data: header.followed_by(b"hello").unwrap(),
    };
    let outsider = Outsider::new(base_port(&network, &hosts[0])?);
    let mad = Mad::new(1, Message::SidrReq(request)).to_bytes();
    outsider.send(&outsider.sealed(&Mad::headers(Psn::new(0)), &mad));
    let event = id.channel().wait(PATIENCE)?.require(CmEventKind::CONNECT_REQUEST)?;
    assert!(event.private_data().starts_with(b"hello"));
    Ok(())
}

#[test]
fn an_address_has_128_process_indexes() -> Result<()> {
    // The address is in a private subnet, since no other program has a port there.
    let network = Network::udp()?;
    let first = network.host()?;
    let address = first.ip()?;
    let another = || network.host_with(HostConfig::new().address(address));
    let rest = (1..128).map(|_| another()).collect::<Result<Vec<_>>>()?;
    let error = another().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddrInUse);
    assert!(error.explanation().contains("all 128 process indexes"), "{error}");
    assert_eq!(process_of(&Queue::ud(&rest[126])?), 127);
    check_pair(&pair(&rest[126], &rest[64], address)?)
}

#[test]
fn a_forked_child_takes_its_own_process_index_and_keeps_nothing_of_its_parent() -> Result<()> {
    let network = shared()?;
    let mut parent = Process::join(&network);
    let listener = parent.echo(7471);
    let host = network.host()?;
    let connection = host.connect(listener)?;
    assert_eq!(parent.ask(&format!("fork-and-call {listener}")), "echoed");
    check_echo(&connection)?;

    parent.kill();
    assert_eq!(connection.recv(PATIENCE).unwrap_err().kind(), ErrorKind::Disconnected);
    host.listen(listener)?;
    // The forked child is still there, and still runs commands.
    check_echo(&host.connect(parent.echo(7472))?)
}

#[test]
fn a_host_that_only_looks_at_its_device_takes_no_process_index() -> Result<()> {
    let network = shared()?;
    let idle = network.host()?;
    let context = idle.open_default()?;
    assert_eq!(context.query_port(1)?.active_mtu, Mtu::B4096);
    let port = base_port(&network, &idle)?;
    eventually("the base port to be free", || UdpSocket::bind(port).ok());
    Ok(())
}

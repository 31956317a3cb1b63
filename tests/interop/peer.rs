//! One end of a conversation between two RDMA stacks; `scripts/ci-interop.sh` runs both ends.
//!
//! usage: interop-peer listen|connect LISTENER_IP PATH
//!
//! The backend comes from the environment. The ends signal each other through files that start with
//! PATH. Every step tolerates packet loss, and every byte is checked.

mod connected;
mod datagram;

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use softverbs::cm::CmId;
use softverbs::*;

use self::connected::Link;

/// A timeout that is longer than any step takes in an emulated guest on a busy machine.
const PATIENCE: Duration = Duration::from_secs(120);
const PORT: u16 = 7471;
const CLOSED_PORT: u16 = 7472;

/// What a connect request asks for, in the first byte of its private data.
const REFUSE: u8 = 1;
const CONNECTOR_ENDS: u8 = 2;
const LISTENER_ENDS: u8 = 3;

/// Returns bytes that differ with `seed` and do not repeat at any packet size.
fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let byte = |at: u64| ((at + (seed << 24)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (0..len as u64).map(byte).collect()
}

/// Makes an id with a route to `to`.
fn routed(host: &Host, space: PortSpace, to: SocketAddr) -> Result<CmId> {
    let id = host.create_id(space)?;
    id.resolve_addr(None, to, PATIENCE)?;
    id.resolve_route(PATIENCE)?;
    Ok(id)
}

fn listening(host: &Host, space: PortSpace, at: SocketAddr) -> Result<CmId> {
    let id = host.create_id(space)?;
    id.bind_addr(at)?;
    id.listen(8)?;
    Ok(id)
}

/// Returns the private data of an id's last event.
fn private_data(id: &CmId) -> Vec<u8> {
    id.last_event().expect("the id has had an event").private_data().to_vec()
}

fn listen(host: &Host, at: SocketAddr, ready: &Path, done: &Path) -> Result<()> {
    let listener = listening(host, PortSpace::Tcp, at)?;
    let service = listening(host, PortSpace::Udp, at)?;
    std::fs::write(ready, "").expect("write the ready file");
    loop {
        let id = listener.get_request(PATIENCE)?;
        let request = private_data(&id);
        // A request whose refusal was lost comes again.
        if request[0] == REFUSE {
            id.reject(pattern(1, 148))?;
            continue;
        }
        let link = Link::new(id, true)?;
        assert_eq!(request[13..], pattern(2, 43), "the request's private data");
        let answer = [&link.offer()[..], &pattern(3, 184)].concat();
        link.id.accept(&ConnParam::new().private_data(answer))?;
        link.converse(host, &request[1..], request[0] == LISTENER_ENDS)?;
        if request[0] == LISTENER_ENDS {
            return datagram::echo(&service, || done.exists());
        }
    }
}

fn connect(host: &Host, to: SocketAddr, ready: &Path, done: &Path) -> Result<()> {
    let start = host.now();
    while !ready.exists() {
        assert!(host.now() - start < 2 * PATIENCE, "the listener never became ready");
        host.sleep(Duration::from_millis(50))?;
    }
    for (port, reason) in
        [(CLOSED_PORT, RejectReason::INVALID_SERVICE_ID), (PORT, RejectReason::CONSUMER_DEFINED)]
    {
        let link = Link::new(routed(host, PortSpace::Tcp, (to.ip(), port).into())?, false)?;
        let error = link.id.connect(&ConnParam::new().private_data([REFUSE])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Rejected(reason), "{error}");
        assert!(port == CLOSED_PORT || private_data(&link.id) == pattern(1, 148));
    }
    for ending in [CONNECTOR_ENDS, LISTENER_ENDS] {
        let link = Link::new(routed(host, PortSpace::Tcp, to)?, false)?;
        let request = [&[ending][..], &link.offer(), &pattern(2, 43)].concat();
        link.id.connect(&ConnParam::new().private_data(request))?;
        let answer = private_data(&link.id);
        assert_eq!(answer[12..], pattern(3, 184), "the answer's private data");
        link.converse(host, &answer, ending == CONNECTOR_ENDS)?;
    }
    datagram::ping(&routed(host, PortSpace::Udp, to)?)?;
    std::fs::write(done, "").expect("write the done file");
    Ok(())
}

fn main() -> Result<()> {
    const USAGE: &str = "usage: interop-peer listen|connect LISTENER_IP PATH";
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [role, ip, path] = &args[..] else { panic!("{USAGE}") };
    let addr = SocketAddr::new(ip.parse::<IpAddr>().expect(USAGE), PORT);
    let (ready, done) = (format!("{path}.ready"), format!("{path}.done"));
    match role.as_str() {
        "listen" => listen(&from_env()?, addr, ready.as_ref(), done.as_ref()),
        "connect" => connect(&from_env()?, addr, ready.as_ref(), done.as_ref()),
        _ => panic!("{USAGE}"),
    }
}

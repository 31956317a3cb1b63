//! Scenarios for `Listener` and `Connection`.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::sync::Arc;

use softverbs_api::{Access, ConnOptions, Connection, ErrorKind, Listener, RejectReason};
use softverbs_api::{RemoteAddr, Result, WcStatus};

use super::Side;
use super::steps::assert_padded;
use super::traffic::{MESSAGE_LEN, MESSAGES, Role, message};
use crate::rig::{QUIET_PERIOD, WAIT_LIMIT};
use crate::support::need_atomics;

scenarios! {
    short_path_both_ways_at_once: |side| duplex(side, Role::Server), |side| duplex(side, Role::Client);
    short_path_slow_receiver: slow_server, fast_client;
    short_path_one_sided: memory_server, memory_client, needs need_atomics;
    short_path_refusals: refusing_server, refused_client;
}

fn options() -> ConnOptions {
    ConnOptions::new().max_message(MESSAGE_LEN).depth(4)
}

fn listen(side: &Side) -> Result<Listener> {
    let listener = side.host.listen_with((side.ip, 0), options())?;
    side.send_value(listener.local_addr()).map(|()| listener)
}

fn connect(side: &Side) -> Result<Connection> {
    side.host.connect_with(side.recv_value::<SocketAddr>()?, options())
}

/// Asserts that a call failed as `kind`, and returns the error's message.
#[track_caller]
fn fails<T: Debug>(result: Result<T>, kind: ErrorKind) -> String {
    let error = result.expect_err("the call must fail");
    assert_eq!(error.kind(), kind, "{error}");
    error.to_string()
}

/// Sends from two new threads while this thread receives.
fn duplex(side: &Side, role: Role) -> Result<()> {
    let (connection, peer) = match role {
        Role::Server => (Arc::new(listen(side)?.accept(WAIT_LIMIT)?), Role::Client),
        Role::Client => (Arc::new(connect(side)?), Role::Server),
    };
    let senders = [0, 1].map(|first| {
        let connection = connection.clone();
        let mut numbers = (first..MESSAGES).step_by(2);
        side.host
            .spawn("sender", move || numbers.try_for_each(|n| connection.send(message(role, n))))
    });
    let mut due = [0, 1];
    for _ in 0..MESSAGES {
        let got = connection.recv(WAIT_LIMIT)?;
        *due.iter_mut().find(|n| got == message(peer, **n)).expect("a message that is due") += 2;
    }
    senders.into_iter().try_for_each(|sender| sender?.join()?)?;
    side.barrier()
}

fn slow_server(side: &Side) -> Result<()> {
    let connection = listen(side)?.accept(WAIT_LIMIT)?;
    fails(connection.recv(QUIET_PERIOD), ErrorKind::TimedOut);
    side.barrier()?;
    for number in 0..MESSAGES {
        if number == 0 {
            side.host.sleep(QUIET_PERIOD)?;
        } else if number == MESSAGES - 3 {
            // The sender drops its connection here, and its last messages must still be delivered.
            side.barrier()?;
        }
        assert!(connection.recv(WAIT_LIMIT)? == message(Role::Client, number), "message {number}");
    }
    assert!(fails(connection.recv(WAIT_LIMIT), ErrorKind::Disconnected).contains("the peer disc"));
    fails(connection.send("too late"), ErrorKind::Disconnected);
    Ok(())
}

fn fast_client(side: &Side) -> Result<()> {
    let connection = connect(side)?;
    let too_long = connection.send([0; MESSAGE_LEN + 1]);
    assert!(fails(too_long, ErrorKind::InvalidInput).contains("max_message"));
    side.barrier()?;
    (0..MESSAGES).try_for_each(|number| connection.send(message(Role::Client, number)))?;
    drop(connection);
    side.barrier()
}

/// The length of a transfer that is longer than one message, and is not a multiple of it.
const SPAN: usize = MESSAGES * MESSAGE_LEN - 3;

fn span() -> Vec<u8> {
    (0..MESSAGES).flat_map(|number| message(Role::Client, number)).take(SPAN).collect()
}

fn memory_server(side: &Side) -> Result<()> {
    let request = listen(side)?.request(WAIT_LIMIT)?;
    let region = request.pd()?.alloc_shared(8 + SPAN, Access::READ_WRITE_ATOMIC)?;
    let _connection = request.accept(region.remote().to_bytes())?;
    side.barrier()?;
    assert_eq!(region.load(0)?, 9);
    assert!(region.slice(8..)?.to_vec()? == span(), "the region does not hold what was written");
    Ok(())
}

fn memory_client(side: &Side) -> Result<()> {
    let connection = connect(side)?;
    let start = RemoteAddr::from_bytes(connection.private_data()).expect("an address");
    let mut back = vec![0; SPAN];
    connection.write(span(), start.offset(8))?;
    connection.read(&mut back, start.offset(8))?;
    assert!(back == span(), "the read differs from the write");
    assert_eq!(connection.fetch_add(start, 5)?, 0);
    assert_eq!(
        (connection.compare_swap(start, 4, 1)?, connection.compare_swap(start, 5, 9)?),
        (5, 5)
    );

    let past_the_end = connection.read(&mut [0; 9], start.offset(SPAN as u64));
    fails(past_the_end, ErrorKind::Completion(WcStatus::REM_ACCESS_ERR));
    assert!(fails(connection.send(""), ErrorKind::Disconnected).contains("REM_ACCESS_ERR"));
    side.barrier()
}

fn refusing_server(side: &Side) -> Result<()> {
    let listener = listen(side)?;
    let request = listener.request(WAIT_LIMIT)?;
    assert_padded(request.private_data(), "version 1");
    request.reject("too old")?;
    side.barrier()?;
    fails(listener.accept(QUIET_PERIOD), ErrorKind::TimedOut);
    drop(listener);
    side.barrier()?;
    side.barrier()
}

fn refused_client(side: &Side) -> Result<()> {
    let server: SocketAddr = side.recv_value()?;
    let connect = |data: &[u8]| side.host.connect_with(server, options().private_data(data));
    fails(connect(&[1; 57]), ErrorKind::InvalidInput);
    let why = fails(connect(b"version 1"), ErrorKind::Rejected(RejectReason::CONSUMER_DEFINED));
    assert!(why.contains("\"too old\"") && why.contains(&server.to_string()), "{why}");
    side.barrier()?;
    side.barrier()?;
    fails(connect(b""), ErrorKind::Rejected(RejectReason::INVALID_SERVICE_ID));
    side.barrier()
}

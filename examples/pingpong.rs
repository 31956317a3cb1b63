//! Times verified sends, writes and reads between two endpoints.
//!
//! ```text
//! pingpong                      both ends in one process
//! pingpong server [PORT]        serves one client, and prints the address to give it
//! pingpong client ADDRESS:PORT
//! ```
//!
//! `SOFTVERBS_BACKEND` picks the backend; the default is the emulator on UDP.

#![forbid(unsafe_code)]
// `println!` panics when the reader of a pipe has gone.
#![deny(clippy::print_stdout, clippy::print_stderr)]

use std::error::Error;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use softverbs::{Access, Connection, ErrorKind, Host, Listener, RemoteAddr};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const ROUNDS: usize = 1000;
const SIZE: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(30);

enum Role {
    Both,
    Server(u16),
    Client(SocketAddr),
}

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args_os().skip(1).map(|arg| arg.display().to_string()).collect();
    let (error, status) = match role(&args.iter().map(String::as_str).collect::<Vec<_>>()).map(run)
    {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => (error, 1),
        Err(usage) => (usage, 2),
    };
    if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) {
        let _ = writeln!(io::stderr(), "pingpong: {error}");
    }
    ExitCode::from(status)
}

fn role(args: &[&str]) -> Result<Role> {
    Ok(match *args {
        [] => Role::Both,
        ["server"] => Role::Server(7471),
        ["server", port] => {
            Role::Server(port.parse().map_err(|_| format!("{port:?} is not a port number"))?)
        }
        ["client", addr] => {
            Role::Client(addr.parse().map_err(|_| format!("{addr:?} is not ADDRESS:PORT"))?)
        }
        _ => return Err("usage: pingpong [server [PORT] | client ADDRESS:PORT]".into()),
    })
}

fn run(role: Role) -> Result {
    let host = softverbs::from_env()?;
    match role {
        Role::Both => {
            let listener = host.listen((host.ip()?, 0))?;
            let addr = listener.local_addr();
            let server = host.spawn("server", move || serve(&listener))?;
            client(&host, addr)?;
            server.join()?
        }
        Role::Server(port) => {
            let listener = host.listen((host.ip()?, port))?;
            writeln!(io::stdout(), "listening on {}", listener.local_addr())?;
            serve(&listener)
        }
        Role::Client(addr) => client(&host, addr),
    }
}

/// Returns the payload of one round. Each round has a different one.
fn pattern(round: usize) -> [u8; SIZE] {
    std::array::from_fn(|at| (round >> (at % 2 * 8)) as u8 ^ at as u8)
}

/// Offers a table with a row for each round, and echoes messages until the client leaves.
fn serve(listener: &Listener) -> Result {
    let request = listener.request(None)?;
    let rights = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
    let table = request.pd()?.alloc_shared(ROUNDS * SIZE, rights)?;
    let client = request.accept(table.remote().to_bytes())?;
    loop {
        match client.recv(TIMEOUT).and_then(|message| client.send(message)) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::Disconnected => break,
            Err(error) => return Err(error.into()),
        }
    }
    if !table.to_vec()?.chunks(SIZE).eq((0..ROUNDS).map(pattern)) {
        return Err("the table does not hold what the client should have written".into());
    }
    writeln!(io::stdout(), "the server verified {ROUNDS} writes from {}", client.peer_addr())?;
    Ok(())
}

fn client(host: &Host, addr: SocketAddr) -> Result {
    let server = host.connect(addr)?;
    let table = RemoteAddr::from_bytes(server.private_data()).ok_or("the server named no table")?;
    let row = |round: usize| table.offset((round * SIZE) as u64);
    let (backend, device) = (host.provider().backend(), server.pd().context().name());
    writeln!(io::stdout(), "connected to {addr} through {device} on the {backend} backend")?;

    measure(host, "send + echo", |round| echo(&server, round))?;
    measure(host, "write", |round| Ok(server.write(pattern(round), row(round))?))?;
    measure(host, "read", |round| {
        let mut bytes = [0; SIZE];
        server.read(&mut bytes, row(round))?;
        verify(&bytes, round)
    })
}

fn echo(server: &Connection, round: usize) -> Result {
    server.send(pattern(round))?;
    verify(&server.recv(TIMEOUT)?, round)
}

fn verify(bytes: &[u8], round: usize) -> Result {
    if bytes != pattern(round) {
        return Err(format!("round {round} came back as {bytes:02x?}").into());
    }
    Ok(())
}

/// Runs every round of `step`, and prints how long one takes.
fn measure(host: &Host, name: &str, step: impl Fn(usize) -> Result) -> Result {
    let mut times = Vec::with_capacity(ROUNDS);
    for round in 0..ROUNDS {
        let start = host.now();
        step(round)?;
        times.push(host.now() - start);
    }
    times.sort();
    let (median, tail) = (times[ROUNDS / 2], times[ROUNDS * 99 / 100]);
    writeln!(
        io::stdout(),
        "{name:>11}: {ROUNDS} x {SIZE} B, round trip {median:.1?} (99% within {tail:.1?})"
    )?;
    Ok(())
}

#[cfg(feature = "sim")]
#[test]
fn both_ends_verify_every_round() -> Result {
    run(Role::Both)
}

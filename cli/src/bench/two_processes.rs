//! The rows of the `udp` link, against a peer process that spins on its CQ.

use std::io::{self, Read, Write};
use std::process::Stdio;
use std::time::Duration;

use softverbs::sim::{Conditions, Direction, Fault, Network};
use softverbs::{Endpoint, RemoteAddr, SendRequest};

use super::outside::Running;
use super::pair::{End, SMALL};
use super::{Result, gbit, median_time, worker};

pub const LARGE: usize = 64 << 10;

/// Exchanges endpoints and write targets with the peer, connects, and returns the peer's target.
fn handshake(
    end: &End,
    target: RemoteAddr,
    mut from: impl Read,
    mut to: impl Write,
) -> Result<RemoteAddr> {
    let mut theirs = [0; 44];
    to.write_all(&[&end.qp.endpoint()?.to_bytes()[..], &target.to_bytes()].concat())?;
    to.flush()?;
    from.read_exact(&mut theirs)?;
    let peer = Endpoint::from_bytes(&theirs[..32]).zip(RemoteAddr::from_bytes(&theirs[32..]));
    let (endpoint, target) = peer.ok_or("the peer sent no endpoint")?;
    end.qp.connect(&endpoint)?;
    end.post_receives(16)?;
    to.write_all(b"!").and_then(|()| to.flush())?;
    from.read_exact(&mut [0])?;
    Ok(target)
}

fn inject_loss(network: &Network, loss: f64) -> Result<()> {
    if loss > 0.0 {
        network.inject(Fault::Conditions(Direction::All, Conditions::new().loss(loss)))?;
    }
    Ok(())
}

/// Runs the peer, which answers each send and offers memory to write until its input closes.
pub fn serve(network: &str, loss: f64) -> Result<()> {
    let network = Network::builder().join(network)?;
    inject_loss(&network, loss)?;
    let end = End::new(&network.host()?)?;
    let (target, answer) = (end.target(LARGE)?, end.pd.buf_from([1; SMALL])?.freeze());
    handshake(&end, target.remote(), io::stdin(), io::stdout())?;
    std::thread::spawn(|| std::process::exit(io::stdin().read(&mut [0]).map_or(1, |_| 0)));
    loop {
        let Some(completion) = end.cq.poll()? else { continue };
        if completion.result()?.opcode.is_recv() {
            end.qp.post_send(SendRequest::send(answer.clone()))?;
            end.qp.post_recv(0, completion.into_buf()?)?;
        }
    }
}

/// Starts a peer, and calls `measure` with the local end and the peer's memory.
pub fn with_peer(loss: f64, measure: impl FnOnce(&End, RemoteAddr) -> Result<f64>) -> Result<f64> {
    let network = Network::udp()?;
    inject_loss(&network, loss)?;
    let end = End::new(&network.host()?)?;
    let mut command = worker(&["peer", &network.id().unwrap_or_default(), &loss.to_string()])?;
    let mut peer = Running::start(command.stdin(Stdio::piped()))?;
    let pipes = peer.0.stdout.as_mut().zip(peer.0.stdin.as_mut()).ok_or("the peer has no pipes")?;
    measure(&end, handshake(&end, RemoteAddr::default(), pipes.0, pipes.1)?)
}

/// Returns half the round-trip time of signalled 64 B sends, in µs.
pub fn latency(span: Duration) -> Result<f64> {
    with_peer(0.0, |end, _| {
        let (message, mut spare) = (end.pd.buf_from([1; SMALL])?.freeze(), None);
        let round_trip = median_time(span, || {
            end.qp.post_send(SendRequest::send(message.clone()))?;
            spare.take().map(|buf| end.qp.post_recv(0, buf)).transpose()?;
            spare = Some(end.next_receive()?);
            Ok(())
        });
        Ok(round_trip? * 0.5e6)
    })
}

fn write_bandwidth(loss: f64, span: Duration) -> Result<f64> {
    with_peer(loss, |end, to| Ok(gbit(end.write_rate(span, to, LARGE, (1, 32))? * LARGE as f64)))
}

/// Returns the Gbit/s of 64 KiB writes.
pub fn bandwidth(span: Duration) -> Result<f64> {
    write_bandwidth(0.0, span)
}

/// Returns the Gbit/s of 64 KiB writes when 1% of the packets are lost in each direction.
pub fn lossy_bandwidth(span: Duration) -> Result<f64> {
    write_bandwidth(0.01, span)
}

/// Returns millions of 64 B writes per second, posted in lists of 32.
pub fn message_rate(span: Duration) -> Result<f64> {
    with_peer(0.0, |end, to| Ok(end.write_rate(span, to, SMALL, (32, 4))? / 1e6))
}

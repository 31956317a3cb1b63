//! The machine's limits: bare sockets on loopback, and a bare copy.

use std::hint::black_box;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use super::{Result, gbit, median_time, rate};

fn set_option(socket: &UdpSocket, level: i32, name: i32, value: i32) -> io::Result<()> {
    // SAFETY: the value is an `int`, and is passed with its size.
    let result =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), 4) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Unconnected, as the emulator's sockets must be.
fn socket() -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    socket.set_nonblocking(true)?;
    set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUF, 4 << 20)?;
    Ok(socket)
}

/// Runs `measure` while another thread repeats `serve`.
fn against<T>(mut serve: impl FnMut() + Send, measure: impl FnOnce() -> T) -> T {
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                serve();
            }
        });
        let result = measure();
        stop.store(true, Relaxed);
        result
    })
}

/// The lengths of a 64 B send and of an ACK.
const SEND: usize = 80;
const ACK: usize = 20;

/// Half a round trip between two sockets, in µs. Both sides spin.
fn ping_pong(
    span: Duration,
    (near, far): (UdpSocket, UdpSocket),
    len: usize,
    receive: impl Fn(&UdpSocket) -> bool + Sync,
) -> Result<f64> {
    let (from, to, message) = (near.local_addr()?, far.local_addr()?, vec![0; len]);
    let give_up = Instant::now() + span + Duration::from_secs(5);
    let echo = || drop(receive(&far).then(|| far.send_to(&message, from)));
    let round_trip = || {
        near.send_to(&message, to)?;
        while !receive(&near) {
            if Instant::now() > give_up {
                return Err("a datagram was lost on loopback".into());
            }
        }
        Ok(())
    };
    Ok(against(echo, || median_time(span, round_trip))? * 0.5e6)
}

/// That of a datagram the size of a 64 B send.
pub fn udp_latency(span: Duration) -> Result<f64> {
    ping_pong(span, (socket()?, socket()?), SEND, |socket| socket.recv(&mut [0; SEND]).is_ok())
}

/// That of a train of such a datagram and an ACK, received with the IP fields that a GRH shows.
pub fn udp_latency_with_ack(span: Duration) -> Result<f64> {
    let sockets = (socket()?, socket()?);
    for socket in [&sockets.0, &sockets.1] {
        set_option(socket, libc::SOL_UDP, libc::UDP_SEGMENT, SEND as i32)?;
        set_option(socket, libc::SOL_UDP, libc::UDP_GRO, 1)?;
        set_option(socket, libc::IPPROTO_IP, libc::IP_RECVTOS, 1)?;
        set_option(socket, libc::IPPROTO_IP, libc::IP_RECVTTL, 1)?;
    }
    ping_pong(span, sockets, SEND + ACK, |socket| {
        let [mut data, mut source, mut controls] = [[0u64; 16]; 3];
        let room = size_of_val(&data);
        let mut data = libc::iovec { iov_base: data.as_mut_ptr().cast(), iov_len: room };
        // SAFETY: zeros are a valid header, and each pointer in it comes with its true length.
        unsafe {
            let mut header: libc::msghdr = std::mem::zeroed();
            (header.msg_iov, header.msg_iovlen) = (&raw mut data, 1);
            (header.msg_name, header.msg_namelen) = (source.as_mut_ptr().cast(), room as _);
            (header.msg_control, header.msg_controllen) = (controls.as_mut_ptr().cast(), room as _);
            libc::recvmsg(socket.as_raw_fd(), &mut header, 0) > 0
        }
    })
}

/// The bytes per second that arrive when datagrams of `segment` bytes go in trains of these
/// lengths, by turns. The sender first shows each train to `prepare`.
fn stream(span: Duration, segment: usize, trains: &[usize], prepare: fn(&[u8])) -> Result<f64> {
    /// Keeps the receiver's buffer from overflowing.
    const IN_FLIGHT: u64 = 128 << 10;
    let (near, far, received) = (socket()?, socket()?, AtomicU64::new(0));
    if trains != [1] {
        set_option(&near, libc::SOL_UDP, libc::UDP_SEGMENT, segment as i32)?;
        set_option(&far, libc::SOL_UDP, libc::UDP_GRO, 1)?;
    }
    let (to, train, mut room) = (far.local_addr()?, vec![1; 1 << 16], vec![0; 1 << 16]);
    let sink = || drop(far.recv(&mut room).map(|len| received.fetch_add(len as u64, Relaxed)));
    Ok(against(sink, || {
        let (start, mut sent, mut lengths) = (Instant::now(), 0, trains.iter().cycle());
        while start.elapsed() < span {
            if sent < received.load(Relaxed) + IN_FLIGHT {
                let len = segment * lengths.next().unwrap_or(&1);
                prepare(&train[..len]);
                sent += near.send_to(&train[..len], to).unwrap_or(0) as u64;
            }
        }
        received.load(Relaxed) as f64 / start.elapsed().as_secs_f64()
    }))
}

/// Gbit/s in the longest trains of full packets.
pub fn udp_bandwidth(span: Duration) -> Result<f64> {
    stream(span, 4112, &[15], |_| ()).map(gbit)
}

/// The trains of a 64 KiB write, whose first packet is longer than the rest.
const WRITE: [usize; 2] = [2, 14];

/// Gbit/s in those trains.
pub fn udp_bandwidth_in_two_trains(span: Duration) -> Result<f64> {
    stream(span, 4112, &WRITE, |_| ()).map(gbit)
}

/// The same with a CRC of what is sent: the least that a RoCEv2 sender must do.
pub fn udp_bandwidth_with_crc(span: Duration) -> Result<f64> {
    stream(span, 4112, &WRITE, |train| _ = black_box(crc32fast::hash(train))).map(gbit)
}

/// Millions of small datagrams per second, one to a call.
pub fn udp_rate(span: Duration) -> Result<f64> {
    Ok(stream(span, 96, &[1], |_| ())? / 96e6)
}

/// Gbit/s of copying 1 MiB.
pub fn memcpy(span: Duration) -> Result<f64> {
    let (from, mut to) = (vec![1u8; 1 << 20], vec![2; 1 << 20]);
    let copies = rate(span, 8, || {
        black_box(&mut to).copy_from_slice(black_box(&from));
        Ok(())
    });
    Ok(gbit(copies? * f64::from(1 << 20)))
}

/// The µs to connect over loopback, echo 64 B and close, all on one thread.
pub fn tcp_setup(span: Duration) -> Result<f64> {
    let (listener, mut message) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, [0; 64]);
    // Short, since each closed connection keeps its port for a minute.
    let seconds = median_time(span.min(Duration::from_millis(30)), || {
        let mut client = TcpStream::connect(listener.local_addr()?)?;
        let (mut server, _) = listener.accept()?;
        client.write_all(&message)?;
        server.read_exact(&mut message)?;
        server.write_all(&message)?;
        Ok(client.read_exact(&mut message)?)
    });
    Ok(seconds? * 1e6)
}

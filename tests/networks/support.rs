//! What the tests have in common.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use softverbs::sim::Network;
use softverbs::sim::wire::{Envelope, Headers, Opcode, Psn, icrc};
use softverbs::*;

/// A timeout that is longer than anything takes on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
pub const QKEY: u32 = 0x1234;

/// Makes a private network whose hosts all have 127.0.0.1.
pub fn shared() -> Result<Network> {
    Network::builder().shared_address(true).udp()
}

/// Returns the base port of `host`, which is where an outside peer sends.
pub fn base_port(network: &Network, host: &Host) -> Result<SocketAddr> {
    let id = network.id().unwrap();
    Ok((host.ip()?, id.rsplit(':').next().unwrap().parse().unwrap()).into())
}

/// Tries until `attempt` returns something.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + len) as u8).collect()
}

/// Sends messages of one packet and of many, and checks that each comes back.
pub fn check_echo(connection: &Connection) -> Result<()> {
    for len in [1, 4097, 60_000] {
        connection.send(pattern(len))?;
        assert!(connection.recv(PATIENCE)? == pattern(len), "the echo of {len} bytes differs");
    }
    Ok(())
}

/// Connects `client` to a new listener of `server` on `ip`. Returns the client's end first.
pub fn pair(client: &Host, server: &Host, ip: IpAddr) -> Result<(Connection, Connection)> {
    let listener = server.listen((ip, 0))?;
    std::thread::scope(|scope| {
        let accepting = scope.spawn(|| listener.accept(PATIENCE));
        Ok((client.connect(listener.local_addr())?, accepting.join().unwrap()?))
    })
}

/// Checks that a message of many packets passes each way.
pub fn check_pair((a, b): &(Connection, Connection)) -> Result<()> {
    for (from, to) in [(a, b), (b, a)] {
        from.send(pattern(60_000))?;
        assert!(to.recv(PATIENCE)? == pattern(60_000));
    }
    Ok(())
}

/// A QP with a PD and a CQ of its own.
pub struct Queue {
    pub qp: Qp,
    pub cq: Cq,
    pub pd: Pd,
}

impl Queue {
    pub fn new(host: &Host, qp_type: QpType) -> Result<Self> {
        let context = host.open_default()?;
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(256)?);
        let qp = pd.create_qp(&QpInit::new(qp_type, &cq, QpCap::new(128, 128)))?;
        Ok(Self { qp, cq, pd })
    }

    /// Makes a UD QP that is ready to receive 64 short messages.
    pub fn ud(host: &Host) -> Result<Self> {
        let this = Self::new(host, QpType::Ud)?;
        this.qp.bring_up(&QpAttr::default().qkey(QKEY))?;
        for _ in 0..64 {
            this.qp.post_recv(0, this.pd.alloc_buf(256)?)?;
        }
        Ok(this)
    }

    /// Returns the payload of the next UD message.
    pub fn next_datagram(&self, timeout: Duration) -> Result<Vec<u8>> {
        Ok(self.cq.wait(timeout)?.into_buf()?[GRH_LEN..].to_vec())
    }

    /// Sends a message and waits for its completion. On UD, `to` says where.
    pub fn send(&self, message: &[u8], to: Option<(IpAddr, u32)>) -> Result<()> {
        let mut request = SendRequest::send(self.pd.buf_from(message)?).signaled(true);
        if let Some((ip, qpn)) = to {
            let ah = self.pd.create_ah(&AhAttr::new(1).grh(GlobalRoute::new(ip.into(), 0)))?;
            request = request.to(&ah, qpn, QKEY);
        }
        self.qp.post_send(request)?;
        self.cq.wait(PATIENCE)?.result().map(drop)
    }
}

/// A bare socket that stands for another RoCEv2 stack, which knows nothing of process indexes.
pub struct Outsider {
    socket: UdpSocket,
    base_port: SocketAddr,
}

impl Outsider {
    pub fn new(base_port: SocketAddr) -> Self {
        Self { socket: UdpSocket::bind((base_port.ip(), 0)).unwrap(), base_port }
    }

    /// Returns a packet with the right ICRC.
    pub fn sealed(&self, headers: &Headers, payload: &[u8]) -> Vec<u8> {
        let mut envelope = Envelope::new(self.base_port.ip(), self.base_port.ip());
        envelope.src_port = self.socket.local_addr().unwrap().port();
        envelope.dst_port = self.base_port.port();
        let mut packet = headers.to_packet(payload);
        icrc::seal(&envelope, &mut packet);
        packet
    }

    pub fn send(&self, datagram: &[u8]) {
        self.socket.send_to(datagram, self.base_port).unwrap();
    }
}

/// Returns the headers of a UD send to `qpn`.
pub fn ud_headers(qpn: u32) -> Headers {
    let mut headers = Headers::new(Opcode::UD_SEND_ONLY, qpn, Psn::new(0));
    (headers.deth.qkey, headers.deth.src_qp) = (QKEY, 99);
    headers
}

//! The IP and UDP headers around a packet.
//!
//! A socket hides these headers, but the ICRC covers them, a capture shows them and a UD receive
//! starts with them. So this module rebuilds them from the fields that are known.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Deref;

use super::{ROCE_PORT, field};

/// The length of the Global Route Header that starts each UD receive buffer.
pub const GRH_LEN: usize = 40;

pub(super) const IPV4_LEN: usize = 20;
pub(super) const IPV6_LEN: usize = 40;
pub(super) const UDP_LEN: usize = 8;
const PROTOCOL_UDP: u8 = 17;
const DONT_FRAGMENT: u8 = 0x40;

/// The fields of the IP and UDP headers that can differ between RoCEv2 packets.
///
/// The headers are IPv4 when both addresses are, and IPv6 otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub src: IpAddr,
    pub dst: IpAddr,
    pub src_port: u16,
    pub dst_port: u16,
    /// The traffic class, which IPv4 calls the type of service.
    pub traffic_class: u8,
    /// The hop limit, which IPv4 calls the time to live.
    pub hop_limit: u8,
    /// The 20-bit flow label, which only IPv6 has.
    pub flow_label: u32,
    /// The identification field, which only IPv4 has.
    pub ip_id: u16,
}

/// The bytes of an IP header and the UDP header after it.
#[derive(Clone, Copy, Debug)]
pub struct IpUdpHeaders {
    bytes: [u8; IPV6_LEN + UDP_LEN],
    len: usize,
}

impl Deref for IpUdpHeaders {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl Envelope {
    /// Linux's hop limit for unicast.
    pub const DEFAULT_HOP_LIMIT: u8 = 64;

    /// Makes an envelope from and to the RoCEv2 port. Its hop limit is 64, and the rest is zero.
    #[inline]
    pub const fn new(src: IpAddr, dst: IpAddr) -> Self {
        Self {
            src,
            dst,
            src_port: ROCE_PORT,
            dst_port: ROCE_PORT,
            traffic_class: 0,
            hop_limit: Self::DEFAULT_HOP_LIMIT,
            flow_label: 0,
            ip_id: 0,
        }
    }

    #[inline]
    pub const fn is_ipv4(&self) -> bool {
        self.src.is_ipv4() && self.dst.is_ipv4()
    }

    /// Returns the headers for a packet of this length. The UDP checksum is zero, as RoCEv2 asks.
    pub fn headers(&self, packet_len: usize) -> IpUdpHeaders {
        let mut bytes = [0; IPV6_LEN + UDP_LEN];
        let len = self.emit(packet_len, &mut bytes);
        if self.is_ipv4() {
            let checksum = internet_checksum(&bytes[..IPV4_LEN]);
            bytes[10..12].copy_from_slice(&checksum.to_be_bytes());
        }
        IpUdpHeaders { bytes, len }
    }

    /// Returns the GRH of a UD receive: the IPv6 header, or 20 zeros and the IPv4 header.
    pub fn grh(&self, packet_len: usize) -> [u8; GRH_LEN] {
        let headers = self.headers(packet_len);
        let ip = &headers[..headers.len() - UDP_LEN];
        let mut grh = [0; GRH_LEN];
        grh[GRH_LEN - ip.len()..].copy_from_slice(ip);
        grh
    }

    /// Writes both headers, but no checksum, to zeroed memory, and returns their length.
    #[inline]
    pub(super) fn emit(&self, packet_len: usize, out: &mut [u8]) -> usize {
        let udp_len = (UDP_LEN + packet_len) as u16;
        let ip_len = if let (IpAddr::V4(src), IpAddr::V4(dst)) = (self.src, self.dst) {
            out[..2].copy_from_slice(&[0x45, self.traffic_class]);
            out[2..4].copy_from_slice(&udp_len.wrapping_add(IPV4_LEN as u16).to_be_bytes());
            out[4..6].copy_from_slice(&self.ip_id.to_be_bytes());
            out[6..10].copy_from_slice(&[DONT_FRAGMENT, 0, self.hop_limit, PROTOCOL_UDP]);
            out[12..16].copy_from_slice(&src.octets());
            out[16..20].copy_from_slice(&dst.octets());
            IPV4_LEN
        } else {
            let first = 6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff;
            out[..4].copy_from_slice(&first.to_be_bytes());
            out[4..6].copy_from_slice(&udp_len.to_be_bytes());
            out[6..8].copy_from_slice(&[PROTOCOL_UDP, self.hop_limit]);
            out[8..24].copy_from_slice(&as_ipv6(self.src).octets());
            out[24..40].copy_from_slice(&as_ipv6(self.dst).octets());
            IPV6_LEN
        };
        let udp = &mut out[ip_len..ip_len + UDP_LEN];
        udp[..2].copy_from_slice(&self.src_port.to_be_bytes());
        udp[2..4].copy_from_slice(&self.dst_port.to_be_bytes());
        udp[4..6].copy_from_slice(&udp_len.to_be_bytes());
        ip_len + UDP_LEN
    }

    /// Splits an IP datagram into its envelope and its UDP payload.
    ///
    /// Returns `None` unless it is a whole UDP datagram with no IP options or extension headers.
    pub fn parse(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let (mut envelope, udp) = match *datagram.first()? {
            0x45 => {
                let (ip, udp) = datagram.split_first_chunk::<IPV4_LEN>()?;
                let address = |at| Ipv4Addr::from(field::<4>(ip, at)).into();
                let envelope = Self {
                    traffic_class: ip[1],
                    hop_limit: ip[8],
                    ip_id: u16::from_be_bytes(field(ip, 4)),
                    ..Self::new(address(12), address(16))
                };
                (ip[9] == PROTOCOL_UDP).then_some((envelope, udp))?
            }
            0x60..=0x6f => {
                let (ip, udp) = datagram.split_first_chunk::<IPV6_LEN>()?;
                let address = |at| Ipv6Addr::from(field::<16>(ip, at)).into();
                let first = u32::from_be_bytes(field(ip, 0));
                let envelope = Self {
                    traffic_class: (first >> 20) as u8,
                    hop_limit: ip[7],
                    flow_label: first & 0xf_ffff,
                    ..Self::new(address(8), address(24))
                };
                (ip[6] == PROTOCOL_UDP).then_some((envelope, udp))?
            }
            _ => return None,
        };
        let header = udp.first_chunk::<UDP_LEN>()?;
        envelope.src_port = u16::from_be_bytes(field(header, 0));
        envelope.dst_port = u16::from_be_bytes(field(header, 2));
        Some((envelope, udp.get(UDP_LEN..u16::from_be_bytes(field(header, 4)).into())?))
    }
}

fn as_ipv6(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped(),
        IpAddr::V6(v6) => v6,
    }
}

fn internet_checksum(header: &[u8]) -> u16 {
    let words = header.as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word)));
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    !(fold(fold(words.sum())) as u16)
}

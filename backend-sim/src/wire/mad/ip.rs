//! How IP addresses and ports travel in CM messages: the service id and the private header.

use std::net::{IpAddr, SocketAddr};

use crate::wire::field;

/// Returns the service id of a port in a port space.
pub const fn service_id(port_space: u16, port: u16) -> u64 {
    (port_space as u64) << 16 | port as u64
}

/// Returns the port space and the port of a service id, if it has that form.
pub fn split_service_id(id: u64) -> Option<(u16, u16)> {
    u32::try_from(id).ok().map(|id| ((id >> 16) as u16, id as u16))
}

/// The header at the start of the private data of a REQ or a SIDR_REQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    pub src: SocketAddr,
    /// The destination, which is of the same family as `src`.
    pub dst: IpAddr,
}

impl IpHeader {
    pub const LEN: usize = 36;

    /// Splits private data into this header and the program's bytes, if it starts with one.
    pub fn parse(private_data: &[u8]) -> Option<(Self, &[u8])> {
        let (header, rest) = private_data.split_first_chunk::<{ Self::LEN }>()?;
        let address = |at: usize| match (header[0], header[1] >> 4) {
            (0, 4) => Some(IpAddr::from(field::<4>(header, at + 12))),
            (0, 6) => Some(IpAddr::from(field::<16>(header, at))),
            _ => None,
        };
        let src = SocketAddr::new(address(4)?, u16::from_be_bytes(field(header, 2)));
        Some((Self { src, dst: address(20)? }, rest))
    }

    /// Returns private data of this header, `rest` and then zeros, or `None` if that does not fit.
    pub fn followed_by<const N: usize>(&self, rest: &[u8]) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        bytes.get_mut(Self::LEN..Self::LEN + rest.len())?.copy_from_slice(rest);
        bytes[1] = if self.src.is_ipv4() { 4 << 4 } else { 6 << 4 };
        bytes[2..4].copy_from_slice(&self.src.port().to_be_bytes());
        for (address, end) in [(self.src.ip(), 20), (self.dst, Self::LEN)] {
            match address {
                IpAddr::V4(v4) => bytes[end - 4..end].copy_from_slice(&v4.octets()),
                IpAddr::V6(v6) => bytes[end - 16..end].copy_from_slice(&v6.octets()),
            }
        }
        Some(bytes)
    }
}

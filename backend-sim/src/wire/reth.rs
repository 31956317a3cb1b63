//! The RDMA Extended Transport Header, which names the remote memory of a read or write.

use super::field;

/// The RDMA Extended Transport Header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reth {
    pub addr: u64,
    pub rkey: u32,
    /// The length of the whole message, not of this packet.
    pub len: u32,
}

impl Reth {
    pub const LEN: usize = 16;

    #[inline]
    pub fn parse(bytes: &[u8; Self::LEN]) -> Self {
        Self {
            addr: u64::from_be_bytes(field(bytes, 0)),
            rkey: u32::from_be_bytes(field(bytes, 8)),
            len: u32::from_be_bytes(field(bytes, 12)),
        }
    }

    #[inline]
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&self.addr.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.rkey.to_be_bytes());
        bytes[12..].copy_from_slice(&self.len.to_be_bytes());
        bytes
    }
}

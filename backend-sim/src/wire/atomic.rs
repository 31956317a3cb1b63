//! The Atomic Extended Transport Header, on compare-and-swap and fetch-and-add requests.

use super::field;

/// The Atomic Extended Transport Header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AtomicEth {
    pub addr: u64,
    pub rkey: u32,
    /// The value to swap in, or to add.
    pub swap_add: u64,
    /// The value to compare with. Fetch-and-add ignores it.
    pub compare: u64,
}

impl AtomicEth {
    pub const LEN: usize = 28;

    #[inline]
    pub fn parse(bytes: &[u8; Self::LEN]) -> Self {
        Self {
            addr: u64::from_be_bytes(field(bytes, 0)),
            rkey: u32::from_be_bytes(field(bytes, 8)),
            swap_add: u64::from_be_bytes(field(bytes, 12)),
            compare: u64::from_be_bytes(field(bytes, 20)),
        }
    }

    #[inline]
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&self.addr.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.rkey.to_be_bytes());
        bytes[12..20].copy_from_slice(&self.swap_add.to_be_bytes());
        bytes[20..].copy_from_slice(&self.compare.to_be_bytes());
        bytes
    }
}

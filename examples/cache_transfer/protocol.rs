//! What the two sides agree on.
//!
//! A sender connects with its id as private data, and the receiver accepts with a [`Welcome`]. The
//! sender writes each block to its [`slot`], with the block's number as immediate data. The
//! receiver answers with a credit: an empty send whose immediate data is the number of blocks that
//! it has stored.

use softverbs::RemoteAddr;

/// The size of a block in bytes.
pub const BLOCK: usize = 16 << 10;
/// The number of blocks that a sender may be ahead of its last credit.
pub const WINDOW: u32 = 8;
/// The number of senders. Their ids start at 0.
pub const SENDERS: usize = 3;

/// Returns the offset of a block in its sender's window.
pub fn slot(block: u32) -> usize {
    (block % WINDOW) as usize * BLOCK
}

pub struct Welcome {
    /// The number of the sender's blocks that the receiver already has.
    pub stored: u32,
    /// The start of the sender's window in the receiver's arena.
    pub window: RemoteAddr,
}

impl Welcome {
    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.stored.to_be_bytes()[..], &self.window.to_bytes()].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (stored, window) = bytes.split_first_chunk()?;
        Some(Self { stored: u32::from_be_bytes(*stored), window: RemoteAddr::from_bytes(window)? })
    }
}

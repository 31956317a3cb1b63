//! Access rights, remote addresses and window types.

flags! {
    /// What may be done to a memory region or window, or through a QP. Local reads always may.
    #[doc(alias = "ibv_access_flags")]
    Access(u32) {
        /// The device may write it for local requests. Remote writes and atomics need this too.
        LOCAL_WRITE = 1,
        /// Peers may write it.
        REMOTE_WRITE = 1 << 1,
        /// Peers may read it.
        REMOTE_READ = 1 << 2,
        /// Peers may run atomics on it.
        REMOTE_ATOMIC = 1 << 3,
        /// Memory windows may be bound to it.
        MW_BIND = 1 << 4,
        /// Addresses are offsets from its start.
        ZERO_BASED = 1 << 5,
        /// Pages are found when used, not pinned when registered.
        ON_DEMAND = 1 << 6,
        /// With `ON_DEMAND`: all its pages are huge pages.
        HUGETLB = 1 << 7,
        /// The device may reorder its writes to it. A device without this ignores the flag.
        RELAXED_ORDERING = 1 << 20,
    }
}

impl Access {
    /// Local writes, and remote reads, writes and atomics.
    pub const READ_WRITE_ATOMIC: Self = Self::LOCAL_WRITE
        .union(Self::REMOTE_WRITE)
        .union(Self::REMOTE_READ)
        .union(Self::REMOTE_ATOMIC);
}

/// A place in a peer's memory, and the key that opens it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RemoteAddr {
    /// The address, as the peer's region or window counts it.
    pub addr: u64,
    /// The region's or window's remote key.
    pub rkey: u32,
}

impl RemoteAddr {
    /// The place `addr` under `rkey`.
    pub const fn new(addr: u64, rkey: u32) -> Self {
        Self { addr, rkey }
    }

    /// The place `bytes` further on. The peer checks the bounds.
    #[must_use]
    pub const fn offset(self, bytes: u64) -> Self {
        Self { addr: self.addr.wrapping_add(bytes), rkey: self.rkey }
    }

    /// Its form for private data or a message: the address, then the key, both big-endian.
    pub fn to_bytes(self) -> [u8; 12] {
        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&self.addr.to_be_bytes());
        bytes[8..].copy_from_slice(&self.rkey.to_be_bytes());
        bytes
    }

    /// Reads [`to_bytes`](Self::to_bytes) from the front of `bytes`; `None` if they are too few.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (addr, rest) = bytes.split_first_chunk()?;
        Some(Self::new(u64::from_be_bytes(*addr), u32::from_be_bytes(*rest.first_chunk()?)))
    }
}

/// How a memory window is bound and invalidated.
#[doc(alias = "ibv_mw_type")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MwType {
    /// Bound by a verb, usable through any QP of its PD, and unbound by a bind of length 0.
    Type1 = 1,
    /// Bound by a work request, usable through that QP alone, and unbound by invalidation.
    Type2 = 2,
}

/// What a prefetch asks of an on-demand region.
#[doc(alias = "ibv_advise_mr_advice")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Advice {
    /// Bring the pages in for reading.
    Prefetch = 0,
    /// Bring the pages in for writing.
    PrefetchWrite = 1,
    /// Map the pages that are already in, and bring in none.
    PrefetchNoFault = 2,
}

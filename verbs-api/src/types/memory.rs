//! Access rights, remote addresses and window types.

flags! {
    /// The access rights of a memory region, a memory window or a QP. Local reads are always
    /// allowed.
    #[doc(alias = "ibv_access_flags")]
    Access(u32) {
        /// The device may write the memory for local requests. A region with `REMOTE_WRITE` or
        /// `REMOTE_ATOMIC` also needs this flag.
        LOCAL_WRITE = 1,
        /// Peers may write the memory.
        REMOTE_WRITE = 1 << 1,
        /// Peers may read the memory.
        REMOTE_READ = 1 << 2,
        /// Peers may perform atomic operations on the memory.
        REMOTE_ATOMIC = 1 << 3,
        /// Memory windows may be bound to the region.
        MW_BIND = 1 << 4,
        /// Addresses are offsets from the start of the region or window.
        ZERO_BASED = 1 << 5,
        /// Pages are faulted in when they are used, instead of being pinned at registration.
        ON_DEMAND = 1 << 6,
        /// All pages of the region are huge pages. Use this together with `ON_DEMAND`.
        HUGETLB = 1 << 7,
        /// The device may reorder its writes to the memory. A device that does not support this
        /// ignores the flag.
        RELAXED_ORDERING = 1 << 20,
    }
}

impl Access {
    /// The rights for local writes and for remote reads, writes and atomics.
    pub const READ_WRITE_ATOMIC: Self = Self::LOCAL_WRITE
        .union(Self::REMOTE_WRITE)
        .union(Self::REMOTE_READ)
        .union(Self::REMOTE_ATOMIC);
}

/// An address in a peer's memory, with the rkey that grants access to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RemoteAddr {
    /// The address, in the address space of the peer's region or window.
    pub addr: u64,
    /// The region's or window's remote key.
    pub rkey: u32,
}

impl RemoteAddr {
    /// Creates a remote address from its two parts.
    pub const fn new(addr: u64, rkey: u32) -> Self {
        Self { addr, rkey }
    }

    /// Returns the address that lies `bytes` further on, with the same rkey. Only the peer checks
    /// the bounds.
    #[must_use]
    pub const fn offset(self, bytes: u64) -> Self {
        Self { addr: self.addr.wrapping_add(bytes), rkey: self.rkey }
    }

    /// Serialises the value, to send it in private data or a message. The address comes first and
    /// then the rkey, both big-endian.
    pub fn to_bytes(self) -> [u8; 12] {
        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&self.addr.to_be_bytes());
        bytes[8..].copy_from_slice(&self.rkey.to_be_bytes());
        bytes
    }

    /// Parses the output of [`to_bytes`](Self::to_bytes) from the start of `bytes`. Returns `None`
    /// if `bytes` is too short.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (addr, rest) = bytes.split_first_chunk()?;
        Some(Self::new(u64::from_be_bytes(*addr), u32::from_be_bytes(*rest.first_chunk()?)))
    }
}

/// The type of a memory window, which determines how it is bound and invalidated.
#[doc(alias = "ibv_mw_type")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MwType {
    /// The window is bound with `ibv_bind_mw`, can be used through any QP of its PD, and is unbound
    /// by a bind of length 0.
    Type1 = 1,
    /// The window is bound by a work request, can be used only through the QP that bound it, and is
    /// unbound by invalidation.
    Type2 = 2,
}

/// The kind of prefetch to perform on an on-demand region.
#[doc(alias = "ibv_advise_mr_advice")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Advice {
    /// Faults the pages in for reading.
    Prefetch = 0,
    /// Faults the pages in for writing.
    PrefetchWrite = 1,
    /// Maps the pages that are already resident, and faults none in.
    PrefetchNoFault = 2,
}

//! What a backend is told when it makes an object, and what it answers.

use std::fmt::Debug;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::handle::*;
use crate::{Access, QpCap, QpType, SendOps, SrqAttr};

/// The address by which work requests and peers name the first byte of a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Iova {
    /// Its address in the process, as `ibv_reg_mr` has it.
    #[default]
    Pointer,
    /// The backend's choice. A simulation picks one that is the same in every run.
    Any,
    /// This address. It must have the same offset in its page as the memory has.
    At(u64),
}

/// Memory to register.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MrDesc {
    /// Its first byte. Null with a length of `usize::MAX` and `ON_DEMAND` is the address space.
    pub ptr: *mut u8,
    /// Its length in bytes.
    pub len: usize,
    /// What may be done to it.
    pub access: Access,
    /// The address that names its first byte. `ZERO_BASED` makes it 0.
    pub iova: Iova,
    /// Whether Rust code may use it while the device does. Both sides then go through
    /// [`words`](super::words): `ptr` is aligned to 8, and the memory extends to a multiple of 8.
    pub shared: bool,
}

impl MrDesc {
    /// `len` bytes at `ptr`, named by their address in the process.
    pub const fn new(ptr: *mut u8, len: usize, access: Access) -> Self {
        Self { ptr, len, access, iova: Iova::Pointer, shared: false }
    }

    setters!(iova: Iova, shared: bool);
}

/// A registered region.
#[doc(alias = "ibv_mr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MrInfo {
    /// Its handle.
    pub handle: MrHandle,
    /// The key for local requests.
    pub lkey: u32,
    /// The key for peers.
    pub rkey: u32,
    /// The address that names its first byte, under either key.
    pub iova: u64,
}

impl MrInfo {
    /// A region with these keys, whose first byte is at `iova`.
    pub const fn new(handle: MrHandle, lkey: u32, rkey: u32, iova: u64) -> Self {
        Self { handle, lkey, rkey, iova }
    }
}

/// What to change about a registered region.
#[doc(alias = "ibv_rereg_mr_flags")]
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct MrChange {
    /// Other memory: its first byte, which also becomes its iova, and its length.
    pub memory: Option<(*mut u8, usize)>,
    /// Another PD.
    pub pd: Option<PdHandle>,
    /// Other rights.
    pub access: Option<Access>,
}

impl MrChange {
    setters!(some memory: (*mut u8, usize), pd: PdHandle, access: Access);
}

/// A completion queue to make.
#[doc(alias = "ibv_cq_init_attr_ex")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CqDesc {
    /// The least number of completions that it must hold.
    pub entries: u32,
    /// Where its events go.
    pub channel: Option<CompChannelHandle>,
    /// The interrupt vector of its events.
    pub comp_vector: u32,
    /// Whether completions carry the time.
    pub timestamps: bool,
    /// The parent domain whose allocator holds its entries.
    pub parent_domain: Option<PdHandle>,
}

impl CqDesc {
    /// A plain CQ of at least `entries`.
    pub const fn new(entries: u32) -> Self {
        Self { entries, channel: None, comp_vector: 0, timestamps: false, parent_domain: None }
    }

    setters!(some channel: CompChannelHandle, parent_domain: PdHandle);
    setters!(comp_vector: u32, timestamps: bool);
}

/// A new completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CqInfo {
    /// Its handle.
    pub handle: CqHandle,
    /// The number of completions that it holds.
    pub entries: u32,
}

impl CqInfo {
    /// A CQ that holds `entries`.
    pub const fn new(handle: CqHandle, entries: u32) -> Self {
        Self { handle, entries }
    }
}

/// A queue pair to make.
#[doc(alias = "ibv_qp_init_attr", alias = "ibv_qp_init_attr_ex")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpDesc {
    /// Its transport.
    pub qp_type: QpType,
    /// Its PD. All but `XrcRecv` need one.
    pub pd: Option<PdHandle>,
    /// Where its send queue completes. All but `XrcRecv` need one.
    pub send_cq: Option<CqHandle>,
    /// Where its receives complete. All but the XRC types need one.
    pub recv_cq: Option<CqHandle>,
    /// The SRQ that it takes receives from, in place of a queue of its own.
    pub srq: Option<SrqHandle>,
    /// The domain of an `XrcRecv` QP.
    pub xrcd: Option<XrcdHandle>,
    /// The least sizes of its queues.
    pub cap: QpCap,
    /// Whether every send-queue request is signalled, whatever its flags.
    pub sq_sig_all: bool,
    /// The operations that it is for, which makes it an extended QP. Atomic writes need one.
    pub send_ops: Option<SendOps>,
}

impl QpDesc {
    /// A QP with nothing attached yet.
    pub const fn new(qp_type: QpType, cap: QpCap) -> Self {
        let (pd, send_cq, recv_cq, srq, xrcd) = (None, None, None, None, None);
        Self { qp_type, pd, send_cq, recv_cq, srq, xrcd, cap, sq_sig_all: false, send_ops: None }
    }

    /// Has both queues complete on `cq`.
    #[must_use]
    pub fn cq(self, cq: CqHandle) -> Self {
        self.send_cq(cq).recv_cq(cq)
    }

    setters!(some pd: PdHandle, send_cq: CqHandle, recv_cq: CqHandle);
    setters!(some srq: SrqHandle, xrcd: XrcdHandle, send_ops: SendOps);
    setters!(sq_sig_all: bool);
}

/// A new queue pair, in RESET.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpInfo {
    /// Its handle.
    pub handle: QpHandle,
    /// Its number.
    pub qp_num: u32,
    /// The sizes that its queues were given.
    pub cap: QpCap,
}

impl QpInfo {
    /// A QP with this number and these sizes.
    pub const fn new(handle: QpHandle, qp_num: u32, cap: QpCap) -> Self {
        Self { handle, qp_num, cap }
    }
}

/// A shared receive queue to make.
#[doc(alias = "ibv_srq_init_attr_ex")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrqDesc {
    /// The PD of its buffers.
    pub pd: PdHandle,
    /// Its least size. The limit is ignored.
    pub attr: SrqAttr,
    /// For an XRC SRQ: its domain, and where its receives complete.
    pub xrc: Option<(XrcdHandle, CqHandle)>,
}

impl SrqDesc {
    /// An ordinary SRQ.
    pub const fn new(pd: PdHandle, attr: SrqAttr) -> Self {
        Self { pd, attr, xrc: None }
    }

    setters!(some xrc: (XrcdHandle, CqHandle));
}

/// A new shared receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrqInfo {
    /// Its handle.
    pub handle: SrqHandle,
    /// The size that it was given.
    pub attr: SrqAttr,
    /// The number that senders name an XRC SRQ by.
    pub srq_num: Option<u32>,
}

impl SrqInfo {
    /// An SRQ of this size, which has a number if it is for XRC.
    pub const fn new(handle: SrqHandle, attr: SrqAttr, srq_num: Option<u32>) -> Self {
        Self { handle, attr, srq_num }
    }
}

/// An XRC domain to open.
#[doc(alias = "ibv_xrcd_init_attr")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct XrcdDesc<'a> {
    /// A file that names the domain: all who give the same file open the same domain.
    pub file: Option<BorrowedFd<'a>>,
    /// Whether to make the domain if there is none.
    pub create: bool,
    /// Whether to fail if there is one.
    pub exclusive: bool,
}

impl Default for XrcdDesc<'_> {
    /// A new domain that no file names.
    fn default() -> Self {
        Self { file: None, create: true, exclusive: false }
    }
}

impl<'a> XrcdDesc<'a> {
    setters!(some file: BorrowedFd<'a>);
    setters!(create: bool, exclusive: bool);
}

/// The answer of a [`QueueAllocator`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocation {
    /// The memory asked for.
    At(NonNull<u8>),
    /// The device is to allocate as it would without an allocator.
    UseDefault,
    /// There is no memory: the verb fails with `ENOMEM`.
    Refused,
}

/// Supplies the memory of the queues made in a parent domain. It must not call into the backend.
///
/// # Safety
///
/// [`Allocation::At`] is memory of the size and alignment asked for, zeroed, which nothing else
/// uses until it is freed.
pub unsafe trait QueueAllocator: Debug + Send + Sync {
    /// Allocates. `resource_type` is the device's own code for what the memory is to hold.
    fn alloc(&self, size: usize, alignment: usize, resource_type: u64) -> Allocation;

    /// Frees.
    ///
    /// # Safety
    ///
    /// `ptr` came from [`alloc`](Self::alloc) with this `resource_type`, and is not used again.
    unsafe fn free(&self, ptr: NonNull<u8>, resource_type: u64);
}

/// A parent domain to make: a PD with a thread domain and an allocator, usable wherever a PD is.
#[doc(alias = "ibv_parent_domain_init_attr")]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParentDomainDesc {
    /// The PD whose protection it shares.
    pub pd: PdHandle,
    /// Its thread domain.
    pub td: Option<TdHandle>,
    /// The allocator of its queues.
    pub allocator: Option<Arc<dyn QueueAllocator>>,
}

impl ParentDomainDesc {
    /// A parent domain over `pd` that adds nothing yet.
    pub const fn new(pd: PdHandle) -> Self {
        Self { pd, td: None, allocator: None }
    }

    setters!(some td: TdHandle, allocator: Arc<dyn QueueAllocator>);
}

/// How a QP spreads its frames over others: receive-side scaling, which only C programs can use.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct RssDesc<'a> {
    /// The key of the Toeplitz hash.
    pub key: [u8; RssDesc::KEY_LEN],
    /// What is hashed, as in `ibv_rx_hash_fields`.
    pub fields: u8,
    /// The raw packet QPs that the hash chooses among.
    pub queues: &'a [QpHandle],
}

impl RssDesc<'_> {
    pub const KEY_LEN: usize = 40;
    pub const MAX_QUEUES: usize = 2048;
}

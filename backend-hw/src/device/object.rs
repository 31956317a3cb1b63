//! The kinds of object in a context, and how each is found and destroyed.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Weak};

use parking_lot::{MappedRwLockReadGuard, MappedRwLockWriteGuard, Mutex};
use softverbs_abi::c::*;
use softverbs_api::raw::*;
use softverbs_api::{Access, Error, QpCap, QpType, Result, SendOps};

use super::Device;
use super::memory::UnbindRegion;
use crate::failure::Verb;
use crate::ffi::Ptr;

pub(super) struct Pd {
    pub raw: Ptr<ibv_pd>,
    /// Keeps a parent domain's allocator alive, since the driver holds a pointer to it.
    pub _parent: Option<Arc<Parent>>,
    /// The region that this PD's windows share, while it has any.
    pub unbind_region: Mutex<Weak<UnbindRegion>>,
}

pub(super) struct Parent {
    pub allocator: Option<Arc<dyn QueueAllocator>>,
    pub _td: Option<Arc<()>>,
}

pub(super) struct Td {
    pub raw: Ptr<ibv_td>,
    /// Each parent domain that uses the thread domain holds a clone.
    pub users: Arc<()>,
}

pub(super) struct Mr {
    pub raw: Ptr<ibv_mr>,
    pub iova: u64,
    /// The address of the memory in the process, or `None` for device memory.
    pub ptr: Option<usize>,
    pub len: usize,
    pub access: Access,
    pub shared: bool,
}

pub(super) struct Mw {
    pub raw: Ptr<ibv_mw>,
    pub unbind_region: Arc<UnbindRegion>,
}

pub(super) struct Dm {
    pub raw: Ptr<ibv_dm>,
    pub len: usize,
}

pub(super) struct Channel {
    pub raw: Ptr<ibv_comp_channel>,
    pub waitable: Arc<dyn Waitable>,
}

pub(super) struct Cq {
    pub raw: Ptr<ibv_cq>,
    /// Whether `raw` is an `ibv_cq_ex` whose completions carry the time.
    pub timestamps: bool,
    /// On EFA, the completions that were taken from the driver while a QP was destroyed.
    pub backlog: Option<Mutex<VecDeque<Wc>>>,
}

pub(super) struct Srq {
    pub raw: Ptr<ibv_srq>,
    /// The size that was reported at creation.
    pub max_wr: u32,
}

pub(super) struct Qp {
    pub raw: Ptr<ibv_qp>,
    pub qp_type: QpType,
    pub has_recv_queue: bool,
    /// The sizes that were reported at creation, or `None` for a QP from `open_qp`.
    pub cap: Option<QpCap>,
    /// The operations that an extended QP has declared.
    pub send_ops: Option<SendOps>,
    /// The `ibv_wr_*` interface, if the QP posts through it.
    pub builder: Option<Ptr<ibv_qp_ex>>,
    /// Whether `modify_qp` has moved the QP to RTS since it was last in RESET.
    pub reached_rts: bool,
}

/// Ties a type of handle to the type of object that it names.
pub(super) trait Handle: Copy {
    type Object;
    const NOUN: &str;
    fn new(number: u64) -> Self;
    fn number(self) -> u64;
    fn wrap(object: Self::Object) -> Object;
    fn pick(object: &Object) -> Option<&Self::Object>;
    fn pick_mut(object: &mut Object) -> Option<&mut Self::Object>;
}

macro_rules! objects {
    ($($variant:ident($object:ty) = $handle:ident, $noun:literal;)*) => {
        pub(super) enum Object {
            $($variant($object),)*
        }

        $(impl Handle for $handle {
            type Object = $object;
            const NOUN: &str = $noun;

            fn new(number: u64) -> Self {
                Self(number)
            }

            #[inline]
            fn number(self) -> u64 {
                self.0
            }

            fn wrap(object: $object) -> Object {
                Object::$variant(object)
            }

            #[inline]
            fn pick(object: &Object) -> Option<&$object> {
                if let Object::$variant(object) = object { Some(object) } else { None }
            }

            fn pick_mut(object: &mut Object) -> Option<&mut $object> {
                if let Object::$variant(object) = object { Some(object) } else { None }
            }
        })*
    };
}

objects! {
    Pd(Pd) = PdHandle, "PD";
    Td(Td) = TdHandle, "thread domain";
    Xrcd(Ptr<ibv_xrcd>) = XrcdHandle, "XRC domain";
    Mr(Mr) = MrHandle, "memory region";
    Mw(Mw) = MwHandle, "memory window";
    Dm(Dm) = DmHandle, "device memory";
    Channel(Channel) = CompChannelHandle, "completion channel";
    Cq(Cq) = CqHandle, "CQ";
    Srq(Srq) = SrqHandle, "SRQ";
    Qp(Qp) = QpHandle, "QP";
    Ah(Ptr<ibv_ah>) = AhHandle, "address handle";
    Flow(Ptr<ibv_flow>) = FlowHandle, "flow rule";
}

/// Gives access to an object, and keeps other threads from destroying it.
pub(super) type Guard<'a, H> = MappedRwLockReadGuard<'a, <H as Handle>::Object>;

/// Converts a handle to the user context of its C object, from which events recover the handle.
pub(super) fn as_context(handle: impl Handle) -> *mut c_void {
    std::ptr::without_provenance_mut(handle.number() as usize)
}

/// Undoes [`as_context`].
pub(super) fn from_context<H: Handle>(context: *mut c_void) -> H {
    H::new(context.addr() as u64)
}

#[cold]
fn unknown<H: Handle>(verb: Verb) -> Error {
    verb.invalid(format!("the {} is destroyed, or belongs to another context", H::NOUN))
}

impl Device {
    /// Stores the object that `make` returns for a new handle.
    pub(super) fn add<H: Handle, R>(
        &self,
        make: impl FnOnce(H) -> Result<(H::Object, R)>,
    ) -> Result<R> {
        self.objects.insert(|number| make(H::new(number)).map(|(made, rest)| (H::wrap(made), rest)))
    }

    #[inline]
    pub(super) fn get<H: Handle>(&self, verb: Verb, handle: H) -> Result<Guard<'_, H>> {
        self.objects.get(handle.number(), H::pick).ok_or_else(|| unknown::<H>(verb))
    }

    pub(super) fn get_some<H: Handle>(
        &self,
        verb: Verb,
        handle: Option<H>,
    ) -> Result<Option<Guard<'_, H>>> {
        handle.map(|handle| self.get(verb, handle)).transpose()
    }

    /// Locks an object exclusively. Locks are taken in the order QP, region, window, the rest.
    pub(super) fn get_mut<H: Handle>(
        &self,
        verb: Verb,
        handle: H,
    ) -> Result<MappedRwLockWriteGuard<'_, H::Object>> {
        self.get(verb, handle).map(drop)?;
        self.objects.get_mut(handle.number(), H::pick_mut).ok_or_else(|| unknown::<H>(verb))
    }

    pub(super) fn destroy<H: Handle>(&self, verb: &'static str, handle: H) -> Result<()> {
        let verb = Verb(verb, "the device refused; other objects may still use it");
        self.get(verb, handle).map(drop)?;
        // SAFETY: the table holds the object for this thread alone, and forgets it on success.
        let release = |object: &Object| verb.status(unsafe { self.release(object) });
        self.objects.remove(handle.number(), release).ok_or_else(|| unknown::<H>(verb))?
    }

    /// Destroys the C object, and returns the library's status.
    ///
    /// # Safety
    ///
    /// The object belongs to this context and is not in use. After a status of 0 it is never used
    /// again.
    pub(super) unsafe fn release(&self, object: &Object) -> c_int {
        let (lib, context) = (self.lib, self.context.0);
        // SAFETY: the caller guarantees that nothing else uses the object.
        let status = unsafe {
            match object {
                Object::Pd(pd) => Some((lib.ibv_dealloc_pd)(pd.raw.0)),
                Object::Td(td) if Arc::strong_count(&td.users) > 1 => Some(libc::EBUSY),
                Object::Td(td) => extended!(context, dealloc_td).map(|free| free(td.raw.0)),
                Object::Xrcd(xrcd) => extended!(context, close_xrcd).map(|free| free(xrcd.0)),
                Object::Mr(mr) => Some((lib.ibv_dereg_mr)(mr.raw.0)),
                Object::Mw(mw) => (*context).ops.dealloc_mw.map(|free| free(mw.raw.0)),
                Object::Dm(dm) => extended!(context, free_dm).map(|free| free(dm.raw.0)),
                Object::Channel(channel) => Some((lib.ibv_destroy_comp_channel)(channel.raw.0)),
                Object::Cq(cq) => Some((lib.ibv_destroy_cq)(cq.raw.0)),
                Object::Srq(srq) => Some((lib.ibv_destroy_srq)(srq.raw.0)),
                Object::Qp(qp) => Some((lib.ibv_destroy_qp)(qp.raw.0)),
                Object::Ah(ah) => Some((lib.ibv_destroy_ah)(ah.0)),
                Object::Flow(flow) => extended!(context, ibv_destroy_flow).map(|free| free(flow.0)),
            }
        };
        status.unwrap_or(libc::EOPNOTSUPP)
    }
}

//! Protection, thread, parent and XRC domains.

use std::ffi::c_void;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use softverbs_abi::c::*;
use softverbs_api::Result;
use softverbs_api::raw::*;

use super::Device;
use super::object::{Parent, Pd, Td};
use crate::failure::Verb;
use crate::ffi::Ptr;

impl Device {
    pub(super) fn new_pd(&self) -> Result<PdHandle> {
        // SAFETY: the context is open.
        let alloc = || unsafe { (self.lib.ibv_alloc_pd)(self.context.0) };
        self.add(|handle| {
            let raw = Ptr(Verb::plain("alloc_pd").create(alloc)?);
            Ok((Pd { raw, _parent: None, unbind_region: Default::default() }, handle))
        })
    }

    pub(super) fn new_td(&self) -> Result<TdHandle> {
        const VERB: Verb = Verb::plain("alloc_td");
        let context = self.context.0;
        // SAFETY: the context is open.
        self.add(|handle| unsafe {
            let alloc = VERB.provided(extended!(context, alloc_td))?;
            let td = VERB.create(|| alloc(context, &mut Default::default()))?;
            Ok((Td { raw: Ptr(td), users: Arc::default() }, handle))
        })
    }

    pub(super) fn new_parent_domain(&self, desc: &ParentDomainDesc) -> Result<PdHandle> {
        const VERB: Verb = Verb::plain("alloc_parent_domain");
        let (pd, td) = (self.get(VERB, desc.pd)?, self.get_some(VERB, desc.td)?);
        let users = td.as_ref().map(|td| td.users.clone());
        let parent = Arc::new(Parent { allocator: desc.allocator.clone(), _td: users });
        // The driver is not told of the thread domain: it would stop locking the domain's queues,
        // which safe code may use from any thread.
        let mut c = ibv_parent_domain_init_attr { pd: pd.raw.0, ..Default::default() };
        if let Some(allocator) = &parent.allocator {
            c.comp_mask =
                IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
            c.alloc = Some(allocate);
            c.free = Some(free);
            c.pd_context = std::ptr::from_ref(allocator).cast_mut().cast();
        }
        let context = self.context.0;
        // SAFETY: the PD is held, and the allocator is stored with the new domain.
        self.add(|handle| unsafe {
            let alloc = VERB.provided(extended!(context, alloc_parent_domain))?;
            let raw = Ptr(VERB.create(|| alloc(context, &mut c))?);
            Ok((Pd { raw, _parent: Some(parent), unbind_region: Default::default() }, handle))
        })
    }

    pub(super) fn new_xrcd(&self, desc: &XrcdDesc<'_>) -> Result<XrcdHandle> {
        const VERB: Verb =
            Verb("open_xrcd", "the file and flags name no domain that may be opened");
        let mut c = ibv_xrcd_init_attr {
            comp_mask: IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
            fd: desc.file.map_or(-1, |file| file.as_raw_fd()),
            oflags: (i32::from(desc.create) * libc::O_CREAT)
                | (i32::from(desc.exclusive) * libc::O_EXCL),
        };
        let context = self.context.0;
        // SAFETY: the context is open.
        self.add(|handle| unsafe {
            let open = VERB.provided(extended!(context, open_xrcd))?;
            Ok((Ptr(VERB.create(|| open(context, &mut c))?), handle))
        })
    }
}

unsafe extern "C" fn allocate(
    _pd: *mut ibv_pd,
    context: *mut c_void,
    size: usize,
    alignment: usize,
    resource_type: u64,
) -> *mut c_void {
    // SAFETY: the context is the allocator in the domain's `Parent`, which outlives its queues.
    let allocator = unsafe { &*context.cast::<Arc<dyn QueueAllocator>>() };
    match catch_unwind(AssertUnwindSafe(|| allocator.alloc(size, alignment, resource_type))) {
        Ok(Allocation::At(memory)) => memory.as_ptr().cast(),
        Ok(Allocation::UseDefault) => IBV_ALLOCATOR_USE_DEFAULT,
        Ok(Allocation::Refused) | Err(_) => null_mut(),
    }
}

unsafe extern "C" fn free(
    _pd: *mut ibv_pd,
    context: *mut c_void,
    memory: *mut c_void,
    resource_type: u64,
) {
    let Some(memory) = NonNull::new(memory.cast()) else { return };
    // SAFETY: the context is as in `allocate`, and the driver frees each allocation once.
    let free =
        || unsafe { (*context.cast::<Arc<dyn QueueAllocator>>()).free(memory, resource_type) };
    // A panic has been reported by its hook, and must not unwind into the driver.
    _ = catch_unwind(AssertUnwindSafe(free));
}

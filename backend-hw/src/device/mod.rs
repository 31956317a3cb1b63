//! One open device.
//!
//! Every `unsafe` block here and below rests on one fact: the context stays open as long as the
//! `Device` lives, and a C object as long as the guard that the table gave for it. Their `SAFETY`
//! comments call such an object *held*.

mod cq;
mod domain;
mod memory;
mod object;
mod post;
mod qp;
mod query;
mod srq;
mod table;
mod verbs;

use std::sync::Arc;

use softverbs_abi::c::{ibv_context, ibv_device};
use softverbs_api::Result;
use softverbs_api::raw::Waitable;

use self::object::Object;
use self::table::Table;
pub(crate) use self::table::next_serial;
use crate::driver::Ptr;
use crate::failure::Verb;
use crate::library::Ibverbs;
use crate::wait;

const _: () = assert!(usize::BITS == 64, "handles travel in the C objects' context pointers");

const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

pub(crate) struct Device {
    lib: &'static Ibverbs,
    name: String,
    context: Ptr<ibv_context>,
    async_events: Arc<dyn Waitable>,
    ports: u8,
    /// Whether this is Soft-RoCE, whose driver needs two guards when posting.
    soft_roce: bool,
    objects: Table<Object>,
}

impl Device {
    /// # Safety
    ///
    /// `device` is of a list that is not yet freed.
    pub unsafe fn open(lib: &'static Ibverbs, name: &str, device: *mut ibv_device) -> Result<Self> {
        const VERB: Verb = Verb::plain("open_device");
        // SAFETY: the caller's promise; an open context has its event descriptor.
        unsafe {
            let context = VERB.made((lib.ibv_open_device)(device))?;
            let async_events = wait::event_queue(VERB, (*context).async_fd)
                .inspect_err(|_| _ = (lib.ibv_close_device)(context))?;
            let (name, context) = (name.to_owned(), Ptr(context));
            let objects = Table::new();
            let mut device =
                Self { lib, name, context, async_events, ports: 0, soft_roce: false, objects };
            let attr = device.device_attr()?;
            (device.ports, device.soft_roce) =
                (attr.phys_port_cnt, attr.vendor_id == SOFT_ROCE_VENDOR);
            Ok(device)
        }
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Device").field(&self.name).finish()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // Newest first frees children before parents, except after a bind or a re-registration.
        let mut left = self.objects.drain();
        loop {
            let before = left.len();
            // SAFETY: nothing else can reach the objects, and a released one leaves the list.
            left.retain(|object| unsafe { self.release(object) } != 0);
            if left.len() == before {
                break;
            }
        }
        // SAFETY: this is the context's last use. The kernel destroys whatever is left in it.
        unsafe { (self.lib.ibv_close_device)(self.context.0) };
    }
}

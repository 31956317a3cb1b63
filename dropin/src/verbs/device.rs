//! The list of devices.

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

use softverbs_abi::c::*;
use softverbs_abi::convert::write_text;
use softverbs_api::{DeviceInfo, Result};

use crate::boundary::or_null;
use crate::fork::once;
use crate::object::{Object, Out, Ptr};
use crate::settings::provider;

export! {
    "IBVERBS_1.1": ibv_get_device_list, ibv_free_device_list;
    "IBVERBS_1.1": ibv_get_device_name, ibv_get_device_guid;
    "IBVERBS_1.9": ibv_get_device_index;
}

/// An `ibv_device` followed by zeros, which vendor libraries read to see whether it is theirs.
#[repr(C)]
pub struct Padded(ibv_device, [usize; 8]);

pub struct DeviceState {
    pub info: DeviceInfo,
    index: c_int,
}

pub type Device = Object<Padded, DeviceState>;

/// Returns the process's devices, which are never freed.
pub fn devices() -> Result<&'static [Ptr<Device>]> {
    static DEVICES: OnceLock<Result<Vec<Ptr<Device>>>> = OnceLock::new();
    let list = || Ok(provider()?.devices()?.into_iter().zip(0..).map(describe).collect());
    once(&DEVICES, list).as_deref().map_err(Clone::clone)
}

fn describe((info, index): (DeviceInfo, c_int)) -> Ptr<Device> {
    let c = ibv_device {
        node_type: IBV_NODE_CA,
        transport_type: IBV_TRANSPORT_IB,
        name: write_text(&info.name),
        dev_name: write_text(&format!("uverbs{index}")),
        dev_path: write_text(&format!("/sys/class/infiniband_verbs/uverbs{index}")),
        ibdev_path: write_text(&format!("/sys/class/infiniband/{}", info.name)),
        ..Default::default()
    };
    Ptr::new(Padded(c, [0; 8]), DeviceState { info, index })
}

/// Copies `items` to a null-terminated array that `free` releases, and sets `count` if present.
pub fn null_terminated<T>(items: &[Ptr<T>], count: Out<'_, c_int>) -> *mut Ptr<T> {
    let _ = count.set(items.len() as c_int);
    // SAFETY: the allocation has room for the items and for one more, which stays null.
    unsafe {
        let list = libc::calloc(items.len() + 1, size_of::<Ptr<T>>()).cast::<Ptr<T>>();
        if !list.is_null() {
            list.copy_from_nonoverlapping(items.as_ptr(), items.len());
        }
        list
    }
}

extern "C" fn ibv_get_device_list(count: Out<'_, c_int>) -> *mut Ptr<Device> {
    or_null("get_device_list", || Ok(null_terminated(devices()?, count)))
}

unsafe extern "C" fn ibv_free_device_list(list: *mut Ptr<Device>) {
    // SAFETY: by the C contract it is from `null_terminated`.
    unsafe { libc::free(list.cast()) }
}

extern "C" fn ibv_get_device_name(device: Ptr<Device>) -> *const c_char {
    let name =
        |device: &Device| device.c().wrapping_byte_add(std::mem::offset_of!(ibv_device, name));
    device.optional().map_or(std::ptr::null(), |device| name(device).cast())
}

extern "C" fn ibv_get_device_guid(device: Ptr<Device>) -> Be64 {
    device.optional().map_or(0, |device| device.info.guid.to_be())
}

extern "C" fn ibv_get_device_index(device: Ptr<Device>) -> c_int {
    device.optional().map_or(-1, |device| device.index)
}

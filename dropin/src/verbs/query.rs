//! Queries of devices, ports, GIDs and P_Keys.

use std::ffi::c_int;
use std::mem::offset_of;

use softverbs_abi::c::*;
use softverbs_api::{GidEntry, GidType, Result};

use super::context::Context;
use crate::boundary::*;
use crate::object::{Out, Ptr, non_null};

export! {
    "IBVERBS_1.1": ibv_query_device, ibv_query_port, ibv_query_gid, ibv_query_pkey;
    "IBVERBS_1.5": ibv_get_pkey_index;
    "IBVERBS_1.11": _ibv_query_gid_ex, _ibv_query_gid_table;
    "IBVERBS_1.16": ibv_query_port_speed;
}
export_private!(ibv_query_gid_type, ibv_query_gid_type);

/// Writes `value` to a structure of `size` bytes, truncating it or padding it with zeros.
unsafe fn write_sized<T>(out: *mut T, size: usize, value: T) -> Result<()> {
    let out = non_null(std::ptr::NonNull::new(out))?.as_ptr().cast::<u8>();
    // SAFETY: the caller has `size` bytes there.
    unsafe {
        out.write_bytes(0, size);
        out.copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

pub extern "C" fn ibv_query_device(context: Ptr<Context>, out: Out<'_, ibv_device_attr>) -> c_int {
    or_errno("query_device", || {
        out.set(ibv_device_attr_ex::from(&context.get()?.verbs.query_device()?).orig_attr)
    })
}

pub unsafe extern "C" fn query_device_ex(
    context: Ptr<Context>,
    input: Option<&ibv_query_device_ex_input>,
    out: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    or_errno("query_device_ex", || {
        if input.is_some_and(|input| input.comp_mask != 0) {
            return Err(invalid("the input's comp_mask must be 0"));
        }
        let mut attr = (&context.get()?.verbs.query_device()?).into();
        super::rss::add_caps(&mut attr);
        // SAFETY: the caller keeps the C contract.
        unsafe { write_sized(out, size, attr) }
    })
}

pub unsafe extern "C" fn query_port(
    context: Ptr<Context>,
    port: u8,
    out: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    // SAFETY: the caller keeps the C contract.
    or_errno("query_port", || unsafe {
        write_sized(out, size, (&context.get()?.verbs.query_port(port)?).into())
    })
}

/// Serves programs whose `ibv_port_attr` ends before `port_cap_flags2`.
pub unsafe extern "C" fn ibv_query_port(
    context: Ptr<Context>,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the caller keeps the C contract.
    unsafe { query_port(context, port, out, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

extern "C" fn ibv_query_port_speed(context: Ptr<Context>, port: u32, out: Out<'_, u64>) -> c_int {
    /// The lane count for each `active_width` bit, and 100 Mbit/s for each `active_speed` bit.
    const LANES: [u64; 5] = [1, 4, 8, 12, 2];
    const SPEEDS: [u64; 8] = [25, 50, 100, 100, 140, 250, 500, 1000];
    or_errno("query_port_speed", || {
        let port = context.get()?.verbs.query_port(port_number(port)?)?;
        let of = |table: &[u64], code: u8| *table.get(code.trailing_zeros() as usize).unwrap_or(&0);
        out.set(of(&LANES, port.active_width) * of(&SPEEDS, port.active_speed))
    })
}

fn port_number(port: u32) -> Result<u8> {
    port.try_into().map_err(|_| invalid(format!("there is no port {port}")))
}

/// An empty table entry reads as a GID of zeros.
extern "C" fn ibv_query_gid(
    context: Ptr<Context>,
    port: u8,
    index: c_int,
    out: Out<'_, [u8; 16]>,
) -> c_int {
    or_minus_one("query_gid", || {
        let entry = context.get()?.verbs.query_gid(port, unsigned("the index", index)?)?;
        out.set(entry.unwrap_or_default().gid.0)
    })
}

/// Writes 1 for a RoCEv2 entry, and 0 for any other.
extern "C" fn ibv_query_gid_type(
    context: Ptr<Context>,
    port: u8,
    index: u32,
    out: Out<'_, u32>,
) -> c_int {
    or_minus_one("query_gid_type", || {
        let entry = context.get()?.verbs.query_gid(port, index)?;
        out.set(entry.is_some_and(|entry| entry.gid_type == GidType::ROCE_V2).into())
    })
}

fn check_gid_query(flags: u32, entry_size: usize) -> Result<()> {
    if flags != 0 || entry_size < size_of::<ibv_gid_entry>() {
        return Err(invalid("the flags must be 0, and an entry must hold an ibv_gid_entry"));
    }
    Ok(())
}

unsafe extern "C" fn _ibv_query_gid_ex(
    context: Ptr<Context>,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    or_errno("query_gid_ex", || {
        check_gid_query(flags, size)?;
        let entry = context.get()?.verbs.query_gid(port_number(port)?, index)?;
        // SAFETY: the caller keeps the C contract.
        unsafe { write_sized(out, size, (&entry.ok_or_else(|| expected(libc::ENODATA))?).into()) }
    })
}

/// Returns the number of entries, or a negative errno.
unsafe extern "C" fn _ibv_query_gid_table(
    context: Ptr<Context>,
    out: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let mut entries = Vec::<GidEntry>::new();
    let errno = or_errno("query_gid_table", || {
        check_gid_query(flags, size)?;
        let verbs = &context.get()?.verbs;
        for port in 1..=verbs.query_device()?.phys_port_cnt {
            entries.extend(verbs.query_gid_table(port)?);
        }
        if entries.len() > room {
            return Err(invalid(format!("there is room for {room} of {} GIDs", entries.len())));
        }
        // SAFETY: by the C contract `out` has `room` entries of `size` bytes.
        entries.iter().enumerate().try_for_each(|(at, entry)| unsafe {
            write_sized(out.wrapping_byte_add(at * size), size, entry.into())
        })
    });
    if errno == 0 { entries.len() as isize } else { -errno as isize }
}

extern "C" fn ibv_query_pkey(
    context: Ptr<Context>,
    port: u8,
    index: c_int,
    out: Out<'_, Be16>,
) -> c_int {
    or_minus_one("query_pkey", || {
        out.set(context.get()?.verbs.query_pkey(port, unsigned("the index", index)?)?.to_be())
    })
}

extern "C" fn ibv_get_pkey_index(context: Ptr<Context>, port: u8, pkey: Be16) -> c_int {
    let index = or_null("get_pkey_index", || {
        let verbs = &context.get()?.verbs;
        let mut indexes = 0..verbs.query_port(port)?.pkey_tbl_len;
        let found = indexes.find(|&index| verbs.query_pkey(port, index) == Ok(u16::from_be(pkey)));
        found.map(Some).ok_or_else(|| expected(libc::ENOENT))
    });
    index.map_or(-1, c_int::from)
}

pub extern "C" fn query_rt_values(
    context: Ptr<Context>,
    values: Option<&mut ibv_values_ex>,
) -> c_int {
    or_errno("query_rt_values_ex", || {
        let values = non_null(values)?;
        only_bits("comp_mask", values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK)?;
        if values.comp_mask != 0 {
            // Drivers put the whole count of ticks in the nanoseconds.
            let ticks = context.get()?.verbs.query_clock()?;
            values.raw_clock = libc::timespec { tv_sec: 0, tv_nsec: ticks as i64 };
        }
        Ok(())
    })
}

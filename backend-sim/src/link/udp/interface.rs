//! The network interface behind an address.

use std::ffi::{CStr, CString};
use std::io;
use std::net::IpAddr;

/// What the link needs to know of an interface.
#[derive(Clone, Copy, Debug)]
pub(super) struct Interface {
    pub index: u32,
    /// The longest IP datagram.
    pub mtu: usize,
}

impl Interface {
    /// The interface that has `address`, if any does.
    pub fn with_address(address: IpAddr) -> io::Result<Option<Self>> {
        let found = if_addrs::get_if_addrs()?.into_iter().find(|entry| entry.ip() == address);
        let Some(entry) = found else { return Ok(None) };
        let mtu = super::os::interface_mtu(&CString::new(entry.name)?)?;
        Ok(Some(Self { index: entry.index.unwrap_or(0), mtu }))
    }
}

/// The index of the loopback interface, or 0.
pub(super) fn loopback_index() -> u32 {
    // SAFETY: the names are C strings.
    let index = |name: &CStr| unsafe { libc::if_nametoindex(name.as_ptr()) };
    [c"lo", c"lo0"].into_iter().map(index).find(|&index| index != 0).unwrap_or(0)
}

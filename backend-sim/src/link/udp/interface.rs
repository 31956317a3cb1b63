//! The network interface behind an address that is not loopback.

use std::ffi::CStr;
use std::io;
use std::net::IpAddr;

use crate::sys::check;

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
        let mut list = std::ptr::null_mut();
        // SAFETY: `list` is a valid place for the result.
        check(unsafe { libc::getifaddrs(&mut list) })?;
        // SAFETY: each link is null or points to an entry that lives until `freeifaddrs`.
        let entry = |link: *mut libc::ifaddrs| unsafe { link.as_ref() };
        let found = std::iter::successors(entry(list), |this| entry(this.ifa_next))
            .find(|entry| address_of(entry) == Some(address))
            // SAFETY: an entry's name is a C string that lives as long as the list.
            .map(|entry| unsafe { CStr::from_ptr(entry.ifa_name) }.to_owned());
        // SAFETY: the list came from `getifaddrs`, and nothing borrows from it any more.
        unsafe { libc::freeifaddrs(list) };

        let Some(name) = found else { return Ok(None) };
        // SAFETY: `name` is a C string.
        let index = unsafe { libc::if_nametoindex(name.as_ptr()) };
        Ok(Some(Self { index, mtu: super::os::interface_mtu(&name)? }))
    }
}

/// The index of the loopback interface, or 0.
pub(super) fn loopback_index() -> u32 {
    // SAFETY: the names are C strings.
    let index = |name: &CStr| unsafe { libc::if_nametoindex(name.as_ptr()) };
    [c"lo", c"lo0"].into_iter().map(index).find(|&index| index != 0).unwrap_or(0)
}

fn address_of(entry: &libc::ifaddrs) -> Option<IpAddr> {
    let address = entry.ifa_addr;
    // SAFETY: the pointer is null or points to a socket address of the family that it states.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(v4.sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                Some(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}

//! Converts socket addresses.

use std::net::{SocketAddr, SocketAddrV6};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};

/// Returns the C form of a socket address, and its length. `None` gives zeros and a length of 0.
pub fn sockaddr_to_c(addr: impl Into<Option<SocketAddr>>) -> (sockaddr_storage, socklen_t) {
    // SAFETY: the storage holds only integers.
    let mut storage: sockaddr_storage = unsafe { std::mem::zeroed() };
    let len = match addr.into() {
        None => 0,
        Some(SocketAddr::V4(v4)) => {
            // SAFETY: the storage has the size and alignment of any address.
            let c = unsafe { &mut *(&raw mut storage).cast::<sockaddr_in>() };
            (c.sin_family, c.sin_port) = (libc::AF_INET as _, v4.port().to_be());
            c.sin_addr.s_addr = v4.ip().to_bits().to_be();
            size_of_val(c)
        }
        Some(SocketAddr::V6(v6)) => {
            // SAFETY: the storage has the size and alignment of any address.
            let c = unsafe { &mut *(&raw mut storage).cast::<sockaddr_in6>() };
            (c.sin6_family, c.sin6_port) = (libc::AF_INET6 as _, v6.port().to_be());
            (c.sin6_flowinfo, c.sin6_scope_id) = (v6.flowinfo(), v6.scope_id());
            c.sin6_addr.s6_addr = v6.ip().octets();
            size_of_val(c)
        }
    };
    (storage, len as socklen_t)
}

/// Returns the IPv4 or IPv6 address at `addr`, or `None` if it is null or of another family.
///
/// # Safety
///
/// `addr` is null, or points to a whole address of the family that it states.
pub unsafe fn sockaddr_from_c(addr: *const sockaddr) -> Option<SocketAddr> {
    if addr.is_null() {
        return None;
    }
    // SAFETY: the caller guarantees the address. The reads are unaligned, since a `sockaddr` may
    // be less aligned than the address in it.
    unsafe {
        match (&raw const (*addr).sa_family).read_unaligned().into() {
            libc::AF_INET => {
                let c = addr.cast::<sockaddr_in>().read_unaligned();
                Some((c.sin_addr.s_addr.to_ne_bytes(), u16::from_be(c.sin_port)).into())
            }
            libc::AF_INET6 => {
                let c = addr.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (c.sin6_addr.s6_addr.into(), u16::from_be(c.sin6_port));
                Some(SocketAddrV6::new(ip, port, c.sin6_flowinfo, c.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}

/// Returns the IPv4 or IPv6 address in `storage`, if it holds one.
pub fn sockaddr_from_storage(storage: &sockaddr_storage) -> Option<SocketAddr> {
    // SAFETY: the storage is as large as any address.
    unsafe { sockaddr_from_c(std::ptr::from_ref(storage).cast()) }
}

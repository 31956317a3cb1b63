//! The network interface behind an address.

use std::ffi::{CStr, CString};
use std::net::IpAddr;

use softverbs_api::{Error, ErrorKind, Mtu, Result};

use crate::os::failed;
use crate::wire::{MAX_PACKET, MAX_PAYLOAD};

/// The properties that a device takes from the interface behind its address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interface {
    pub index: u32,
    /// The largest path MTU whose packets fit the interface.
    pub mtu: Mtu,
}

impl Interface {
    pub(super) fn loopback() -> Self {
        // SAFETY: the names are C strings.
        let index = |name: &CStr| unsafe { libc::if_nametoindex(name.as_ptr()) };
        let index = [c"lo", c"lo0"].into_iter().map(index).find(|&index| index != 0);
        Self { index: index.unwrap_or(0), mtu: Mtu::B4096 }
    }

    pub(super) fn with_address(ip: IpAddr) -> Result<Self> {
        const IP_AND_UDP: usize = 48;
        let refuse = |why: String| Error::new(ErrorKind::AddrNotAvailable, why);
        let unlisted = |error| failed(&error, "cannot list the network interfaces");
        let entry =
            if_addrs::get_if_addrs().map_err(unlisted)?.into_iter().find(|it| it.ip() == ip);
        let entry = entry
            .ok_or_else(|| refuse(format!("no network interface of this machine has {ip}")))?;
        let name = CString::new(entry.name).unwrap_or_default();
        let longest = super::io_calls::interface_mtu(&name).map_err(unlisted)?;
        let room = longest.saturating_sub(IP_AND_UDP + MAX_PACKET - MAX_PAYLOAD);
        let mtu = Mtu::ALL.into_iter().rfind(|mtu| mtu.bytes() as usize <= room);
        let mtu = mtu.ok_or_else(|| refuse(format!("the MTU at {ip}, {longest}, is too small")))?;
        Ok(Self { index: entry.index.unwrap_or(0), mtu })
    }
}

//! What passes between the engine and its driver, packets aside.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use softverbs_api::Mtu;

use super::Witness;
use crate::{CmTimeouts, Limits};

/// The bits of a QP number below its slot.
pub(crate) const QPN_SLOT_SHIFT: u32 = 17;

/// Why a host has not answered, as far as the link can tell. A NIC on a lossless fabric has neither
/// excuse, so neither costs a retry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Silence {
    Unexplained,
    /// It has had no CPU since the last timeout: it is stopped, or starved.
    #[cfg_attr(not(linux_io), allow(dead_code))]
    Stalled,
    /// Its socket buffer, or ours, has overflowed lately.
    Overflowed,
}

/// Asked at an ACK timeout, about the host of this address and QP.
pub(crate) type WhySilent<'a> = &'a mut dyn FnMut(IpAddr, u32) -> Silence;

/// What one device is.
#[derive(Clone, Debug)]
pub(crate) struct DeviceConfig {
    pub name: String,
    /// Its GID table, in order. Not empty.
    pub addresses: Vec<IpAddr>,
    /// The interface that its GIDs report, or 0.
    pub ifindex: u32,
    pub active_mtu: Mtu,
    /// Has passed [`Limits::check`].
    pub limits: Limits,
}

/// What one host is.
#[derive(Clone, Debug)]
pub(crate) struct EngineConfig {
    /// Not empty.
    pub devices: Vec<DeviceConfig>,
    /// Picks QP numbers, keys and addresses. Hosts should differ in it, so that a program which
    /// mixes up its own and its peer's fails.
    pub seed: u64,
    /// Whether the clock is real. If so, signals have descriptors.
    pub real_time: bool,
    /// The floor under ACK timeouts: zero in simulated time.
    pub min_ack_timeout: Duration,
    /// Has passed [`CmTimeouts::check`].
    pub cm: CmTimeouts,
    /// Shared by the hosts of one network in this process.
    pub witness: Arc<Witness>,
}

/// A device starts or stops listening to a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Membership {
    /// The device's address: of the group's family, if it has one.
    pub local: IpAddr,
    pub group: IpAddr,
    pub joined: bool,
}

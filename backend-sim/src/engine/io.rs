//! What passes between the engine and its driver, packets aside.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use softverbs_api::Mtu;

use super::Witness;
use crate::wire::{Envelope, Headers, MAX_PACKET, MAX_PAYLOAD};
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

/// A batch of packets to send, back to back in one reusable buffer, each with its ICRC zeroed.
///
/// It is full at 256 packets or 256 KiB, and overshoots by at most one packet.
#[derive(Debug, Default)]
pub(crate) struct Outbox {
    /// Only grows; the packets fill the first `used` bytes.
    bytes: Vec<u8>,
    used: usize,
    packets: Vec<(Envelope, usize)>,
}

impl Outbox {
    const MAX_PACKETS: usize = 256;
    const MAX_BYTES: usize = 256 << 10;

    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.packets.len() >= Self::MAX_PACKETS || self.used >= Self::MAX_BYTES
    }

    /// Whether a packet with this much payload may be the last that fits.
    pub fn fills_with(&self, payload_len: usize) -> bool {
        let most = MAX_PACKET - MAX_PAYLOAD + payload_len;
        self.packets.len() + 1 >= Self::MAX_PACKETS || self.used + most >= Self::MAX_BYTES
    }

    pub fn clear(&mut self) {
        self.used = 0;
        self.packets.clear();
    }

    /// Each packet's envelope and length, and the bytes of them all.
    pub fn parts(&mut self) -> (&mut [(Envelope, usize)], &mut [u8]) {
        (&mut self.packets, &mut self.bytes[..self.used])
    }

    /// Its bytes from `at`, where [`size`](Self::size) said that a packet would start.
    pub fn bytes_from(&mut self, at: usize) -> &mut [u8] {
        &mut self.bytes[at..self.used]
    }

    /// The number of packets and of bytes.
    pub fn size(&self) -> (usize, usize) {
        (self.packets.len(), self.used)
    }

    /// Adds a packet, and gives the place for its payload.
    #[inline]
    pub fn push(&mut self, to: &Envelope, headers: &Headers, payload_len: usize) -> &mut [u8] {
        headers.frame(payload_len, self.append(to, headers.packet_len(payload_len)))
    }

    #[inline]
    fn append(&mut self, to: &Envelope, len: usize) -> &mut [u8] {
        let start = self.used;
        self.used += len;
        if self.bytes.len() < self.used {
            self.bytes.resize(self.used, 0);
        }
        self.packets.push((*to, len));
        &mut self.bytes[start..self.used]
    }

    /// Adds a packet whose payload `fill` writes, unless that fails.
    #[inline]
    pub fn try_push<E>(
        &mut self,
        to: &Envelope,
        headers: &Headers,
        payload_len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let before = self.packets.len();
        fill(self.push(to, headers, payload_len)).inspect_err(|_| self.truncate(before))
    }

    /// Adds a packet that is already whole.
    pub fn push_packet(&mut self, to: &Envelope, packet: &[u8]) {
        self.append(to, packet.len()).copy_from_slice(packet);
    }

    /// Where its packets go, if that is one address.
    #[inline]
    pub fn sole_destination(&self) -> Option<IpAddr> {
        let ((first, _), rest) = self.packets.split_first()?;
        rest.iter().all(|(other, _)| other.dst == first.dst).then_some(first.dst)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Envelope, &[u8])> {
        self.packets.iter().scan(0, |end, (envelope, len)| {
            *end += len;
            Some((envelope, &self.bytes[*end - len..*end]))
        })
    }

    /// Takes back all but the first `packets`.
    pub fn truncate(&mut self, packets: usize) {
        self.used -= self.packets.drain(packets..).map(|(_, len)| len).sum::<usize>();
    }
}

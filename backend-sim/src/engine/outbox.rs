//! The packets that the engine has for its driver.

use std::net::IpAddr;

use crate::wire::icrc::Sum;
use crate::wire::{Envelope, Headers, MAX_PACKET, MAX_PAYLOAD};

/// What an outbox knows of a packet besides its bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Queued {
    pub envelope: Envelope,
    pub len: u32,
    /// That of its payload, if it was taken.
    pub sum: Option<Sum>,
}

/// The place for a packet's payload.
pub(crate) struct Payload<'a> {
    pub bytes: &'a mut [u8],
    /// The place for its sum, if one is wanted.
    pub sum: Option<&'a mut Option<Sum>>,
}

/// A batch of packets to send, back to back in one reusable buffer, each with its ICRC zeroed.
///
/// It is full at 256 packets or 256 KiB, and overshoots by at most one packet.
#[derive(Debug, Default)]
pub(crate) struct Outbox {
    /// Only grows; the packets fill the first `used` bytes.
    bytes: Vec<u8>,
    used: usize,
    packets: Vec<Queued>,
    /// Whether to sum full payloads as they are copied in.
    pub sums: bool,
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

    /// Its packets, and the bytes of them all.
    pub fn parts(&mut self) -> (&[Queued], &mut [u8]) {
        (&self.packets, &mut self.bytes[..self.used])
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
        self.packets.push(Queued { envelope: *to, len: len as u32, sum: None });
        &mut self.bytes[start..self.used]
    }

    /// Adds a packet whose payload `fill` writes, unless that fails.
    #[inline]
    pub fn try_push<E>(
        &mut self,
        to: &Envelope,
        headers: &Headers,
        payload_len: usize,
        fill: impl FnOnce(Payload<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (before, start) = self.size();
        self.append(to, headers.packet_len(payload_len));
        let bytes = headers.frame(payload_len, &mut self.bytes[start..self.used]);
        let sum = self.packets.last_mut().filter(|_| self.sums).map(|packet| &mut packet.sum);
        fill(Payload { bytes, sum }).inspect_err(|_| self.truncate(before))
    }

    /// Adds a packet that is already whole.
    pub fn push_packet(&mut self, to: &Envelope, packet: &[u8]) {
        self.append(to, packet.len()).copy_from_slice(packet);
    }

    /// Where its packets go, if that is one address.
    #[inline]
    pub fn sole_destination(&self) -> Option<IpAddr> {
        let (first, rest) = self.packets.split_first()?;
        let dst = first.envelope.dst;
        rest.iter().all(|other| other.envelope.dst == dst).then_some(dst)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Envelope, &[u8])> {
        self.packets.iter().scan(0, |end, packet| {
            let start = std::mem::replace(end, *end + packet.len as usize);
            Some((&packet.envelope, &self.bytes[start..*end]))
        })
    }

    /// Takes back all but the first `packets`.
    pub fn truncate(&mut self, packets: usize) {
        self.used -= self.packets.drain(packets..).map(|it| it.len as usize).sum::<usize>();
    }
}

//! The invariant CRC: a CRC-32 of a packet and of those IP and UDP fields that no router changes.
//!
//! A CRC is linear: each byte adds its value times a power of x that depends only on its offset. So
//! the addresses and ports are hashed once for a [`Flow`], the few other bytes of the headers are
//! looked up in tables, and a packet is hashed in one pass without being copied.

mod polynomial;

use crc32fast::Hasher;

use self::polynomial::{Field, multiply, shifts};
use super::ip::{IPV4_LEN, IPV6_LEN, UDP_LEN};
use super::{Bth, Envelope, ICRC_LEN};

/// The number of bytes of ones that stand in for InfiniBand's local route header.
const LRH_LEN: usize = 8;

/// The part of the ICRC that all packets from one address and port to another have in common.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    /// The CRC that the masked headers would have if their lengths and ID were zero.
    crc: u32,
    ipv4: bool,
}

impl Flow {
    pub fn of(envelope: &Envelope) -> Self {
        let mut masked = [0; LRH_LEN + IPV6_LEN + UDP_LEN];
        let ones = Envelope { traffic_class: !0, hop_limit: !0, flow_label: !0, ..*envelope };
        let end = LRH_LEN + ones.emit(0, &mut masked[LRH_LEN..]);
        masked[..LRH_LEN].fill(!0);
        if envelope.is_ipv4() {
            masked[LRH_LEN + 10..LRH_LEN + 12].fill(!0); // The header checksum.
        }
        masked[end - 2..end].fill(!0); // The UDP checksum.
        let whole = Self { crc: crc32fast::hash(&masked[..end]), ipv4: envelope.is_ipv4() };
        // Addition is XOR, so adding the lengths and the ID again takes them out.
        Self { crc: whole.of_headers(0, envelope.ip_id), ..whole }
    }

    /// Returns the CRC of the masked headers of one packet.
    #[inline]
    fn of_headers(self, packet_len: usize, ip_id: u16) -> u32 {
        let udp_len = (UDP_LEN + packet_len) as u16;
        let add = |field: &Field<2>, value: u16| field.of(value.to_be_bytes());
        let in_ip = match self.ipv4 {
            true => add(&IPV4_LENGTH, udp_len.wrapping_add(IPV4_LEN as u16)) ^ add(&IPV4_ID, ip_id),
            false => add(&IPV6_LENGTH, udp_len),
        };
        self.crc ^ in_ip ^ add(&UDP_LENGTH, udp_len)
    }

    /// Returns the right ICRC for `packet`, or `None` if it has no room for a BTH and an ICRC.
    #[inline]
    fn crc(self, ip_id: u16, packet: &[u8]) -> Option<u32> {
        let (covered, _) = packet.split_last_chunk::<ICRC_LEN>()?;
        // The congestion bits count as ones.
        let zeros = !covered.first_chunk::<{ Bth::LEN }>()?[CONGESTION_AT];
        let mut hasher =
            Hasher::new_with_initial(self.of_headers(packet.len(), ip_id) ^ CONGESTION.of([zeros]));
        hasher.update(covered);
        Some(hasher.finalize())
    }

    /// Writes the ICRC into the last four bytes of `packet`, unless it is too short to have one.
    #[inline]
    pub fn seal(self, ip_id: u16, packet: &mut [u8]) {
        if let (Some(crc), Some(trailer)) = (self.crc(ip_id, packet), packet.last_chunk_mut()) {
            *trailer = crc.to_le_bytes();
        }
    }

    /// Updates the ICRC of a packet whose IPv4 ID changes. An ICRC that was wrong stays wrong.
    pub fn renumber(self, old_id: u16, new_id: u16, packet: &mut [u8]) {
        let icrc = self.mismatch(old_id, packet).zip(self.crc(new_id, packet));
        if let (Some((mismatch, right)), Some(trailer)) = (icrc, packet.last_chunk_mut()) {
            *trailer = (right ^ mismatch).to_le_bytes();
        }
    }

    /// Returns the IPv4 ID with which the ICRC of `packet` is right, if there is one.
    ///
    /// A socket does not show the ID. This tries `guess` first, and otherwise solves for the ID,
    /// which leaves 16 bits of the check. IPv6 has no ID, so there the whole check holds.
    #[inline]
    pub fn recover_ip_id(self, guess: u16, packet: &[u8]) -> Option<u16> {
        match self.mismatch(guess, packet)? {
            0 => Some(guess),
            mismatch if self.ipv4 => Some(guess ^ change_of_id(mismatch, packet.len())?),
            _ => None,
        }
    }

    /// Returns the bits in which the ICRC of `packet` differs from the right one.
    #[inline]
    fn mismatch(self, ip_id: u16, packet: &[u8]) -> Option<u32> {
        Some(self.crc(ip_id, packet)? ^ u32::from_le_bytes(*packet.last_chunk()?))
    }
}

/// Works as [`Flow::seal`] does, for a single packet.
pub fn seal(envelope: &Envelope, packet: &mut [u8]) {
    Flow::of(envelope).seal(envelope.ip_id, packet);
}

/// Returns whether `packet` ends in the right ICRC for exactly this envelope.
pub fn verify(envelope: &Envelope, packet: &[u8]) -> bool {
    Flow::of(envelope).mismatch(envelope.ip_id, packet) == Some(0)
}

/// Works as [`Flow::recover_ip_id`] does, for a single packet.
pub fn recover_ip_id(envelope: &Envelope, packet: &[u8]) -> Option<u16> {
    Flow::of(envelope).recover_ip_id(envelope.ip_id, packet)
}

/// Returns the change in the IPv4 ID that changes the ICRC by `mismatch`, if there is one.
#[cold]
fn change_of_id(mismatch: u32, packet_len: usize) -> Option<u16> {
    static BACK_BYTES: [u32; 256] = shifts(-1);
    static BACK_256_BYTES: [u32; 256] = shifts(-256);
    // This divides the mismatch by x^8n, where n counts the bytes from the ID to the ICRC.
    let bytes = u16::try_from(FROM_ID + packet_len - ICRC_LEN).ok()?;
    let [high, low] = bytes.to_be_bytes().map(usize::from);
    let change = multiply(multiply(mismatch, BACK_BYTES[low]), BACK_256_BYTES[high]);
    Some(u16::try_from(change).ok()?.swap_bytes())
}

/// The number of bytes from the IPv4 ID to the packet.
const FROM_ID: usize = IPV4_LEN - 4 + UDP_LEN;
/// The offset of the congestion bits in the BTH.
const CONGESTION_AT: usize = 4;

static IPV4_LENGTH: Field<2> = Field::before((IPV4_LEN - 2 + UDP_LEN) as isize);
static IPV4_ID: Field<2> = Field::before(FROM_ID as isize);
static IPV6_LENGTH: Field<2> = Field::before((IPV6_LEN - 4 + UDP_LEN) as isize);
static UDP_LENGTH: Field<2> = Field::before((UDP_LEN - 4) as isize);
static CONGESTION: Field<1> = Field::before(-(CONGESTION_AT as isize));

//! The invariant CRC: a CRC-32 of a packet and of those IP and UDP fields that no router changes.
//!
//! A CRC is linear: each byte adds its value times a power of x that depends only on its place. So
//! the addresses and ports are hashed once for a [`Flow`], the few other bytes of the headers are
//! looked up, and a packet takes one pass where it lies.

use crc32fast::Hasher;

use super::ip::{IPV4_LEN, IPV6_LEN, UDP_LEN};
use super::{Bth, Envelope, ICRC_LEN};

/// Ones that stand in for InfiniBand's local route header.
const LRH_LEN: usize = 8;

/// What the packets from one address and port to another have in common, for their ICRCs.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    /// The CRC of the masked headers, were their lengths and ID zero.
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
        // To add those fields again is to take them out.
        Self { crc: whole.with(0, envelope.ip_id), ..whole }
    }

    /// The CRC of the masked headers of one packet.
    #[inline(always)]
    fn with(self, packet_len: usize, ip_id: u16) -> u32 {
        let udp_len = (UDP_LEN + packet_len) as u16;
        let in_ip = match self.ipv4 {
            true => IPV4_LENGTH.of(udp_len.wrapping_add(IPV4_LEN as u16)) ^ IPV4_ID.of(ip_id),
            false => IPV6_LENGTH.of(udp_len),
        };
        self.crc ^ in_ip ^ UDP_LENGTH.of(udp_len)
    }

    /// The ICRC that belongs in the last four bytes of `packet`, or `None` if it has no room for a
    /// BTH and an ICRC.
    #[inline]
    fn compute(self, ip_id: u16, packet: &[u8]) -> Option<u32> {
        let (covered, _) = packet.split_last_chunk::<ICRC_LEN>()?;
        // The congestion bits count as ones.
        let zeros = !covered.first_chunk::<{ Bth::LEN }>()?[CONGESTION_AT];
        let start = self.with(packet.len(), ip_id) ^ CONGESTION[usize::from(zeros)];
        let mut hasher = Hasher::new_with_initial(start);
        hasher.update(covered);
        Some(hasher.finalize())
    }

    /// Writes the ICRC into the last four bytes of `packet`. Leaves alone what is too short for one.
    #[inline]
    pub fn seal(self, ip_id: u16, packet: &mut [u8]) {
        if let (Some(icrc), Some(place)) = (self.compute(ip_id, packet), packet.last_chunk_mut()) {
            *place = icrc.to_le_bytes();
        }
    }

    /// Changes the ICRC of a packet whose IPv4 ID changes. One that was wrong stays wrong.
    pub fn renumber(self, old_id: u16, new_id: u16, packet: &mut [u8]) {
        let icrc = self.mismatch(old_id, packet).zip(self.compute(new_id, packet));
        if let (Some((mismatch, right)), Some(place)) = (icrc, packet.last_chunk_mut()) {
            *place = (right ^ mismatch).to_le_bytes();
        }
    }

    /// The IPv4 ID with which the ICRC of `packet` is right, if there is one.
    ///
    /// A socket does not show the ID. `guess` is tried first; failing that the ID is solved for,
    /// which leaves 16 bits of the check. IPv6 has no ID, so there the whole check holds.
    #[inline]
    pub fn recover_ip_id(self, guess: u16, packet: &[u8]) -> Option<u16> {
        match self.mismatch(guess, packet)? {
            0 => Some(guess),
            mismatch if self.ipv4 => Some(guess ^ change_of_id(mismatch, packet.len())?),
            _ => None,
        }
    }

    /// The bits in which the ICRC of `packet` differs from the right one.
    #[inline]
    fn mismatch(self, ip_id: u16, packet: &[u8]) -> Option<u32> {
        Some(self.compute(ip_id, packet)? ^ u32::from_le_bytes(*packet.last_chunk()?))
    }
}

/// [`Flow::seal`] for a lone packet.
pub fn seal(envelope: &Envelope, packet: &mut [u8]) {
    Flow::of(envelope).seal(envelope.ip_id, packet);
}

/// Whether `packet` ends in the right ICRC for exactly this envelope.
pub fn verify(envelope: &Envelope, packet: &[u8]) -> bool {
    Flow::of(envelope).mismatch(envelope.ip_id, packet) == Some(0)
}

/// [`Flow::recover_ip_id`] for a lone packet.
pub fn recover_ip_id(envelope: &Envelope, packet: &[u8]) -> Option<u16> {
    Flow::of(envelope).recover_ip_id(envelope.ip_id, packet)
}

/// The change in the IPv4 ID that changes the ICRC by `mismatch`, if there is one.
#[cold]
fn change_of_id(mismatch: u32, packet_len: usize) -> Option<u16> {
    // It was multiplied by x^8n, where n counts the bytes from the ID to the ICRC. Divide.
    let bytes = u16::try_from(IPV4_LEN - ID_AT + UDP_LEN + packet_len - ICRC_LEN).ok()?;
    let [high, low] = bytes.to_be_bytes().map(usize::from);
    let change = multiply(multiply(mismatch, BACK_BYTES[low]), BACK_PAGES[high]);
    Some(u16::try_from(change).ok()?.swap_bytes())
}

/// What each value of a 16-bit field adds to the CRC of the headers.
struct Field([[u32; 256]; 2]);

impl Field {
    /// The field that starts this many bytes before the packet.
    const fn before(bytes: usize) -> Self {
        let forward = powers(square(X, 3));
        Self([multiples(forward[bytes]), multiples(forward[bytes - 1])])
    }

    #[inline(always)]
    fn of(&self, value: u16) -> u32 {
        let [high, low] = value.to_be_bytes().map(usize::from);
        self.0[0][high] ^ self.0[1][low]
    }
}

/// Offsets in the IPv4 header, and in the BTH.
const ID_AT: usize = 4;
const CONGESTION_AT: usize = 4;

static IPV4_LENGTH: Field = Field::before(IPV4_LEN - 2 + UDP_LEN);
static IPV4_ID: Field = Field::before(IPV4_LEN - ID_AT + UDP_LEN);
static IPV6_LENGTH: Field = Field::before(IPV6_LEN - 4 + UDP_LEN);
static UDP_LENGTH: Field = Field::before(UDP_LEN - 4);
/// What to add to the CRC of the headers, to the same effect as flipping these congestion bits.
static CONGESTION: [u32; 256] = multiples(BACK_BYTES[CONGESTION_AT]);

// Polynomials modulo that of CRC-32, in the CRC's own bit order: the top bit is x^0.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;
const X: u32 = ONE >> 1;
/// x^-1. The polynomial P is zero, so x times (P - 1) / x is one.
const X_INVERSE: u32 = POLYNOMIAL << 1 | 1;

/// x^-8n for each n below 256.
static BACK_BYTES: [u32; 256] = powers(square(X_INVERSE, 3));
/// x^-8n for each multiple n of 256.
static BACK_PAGES: [u32; 256] = powers(square(X_INVERSE, 3 + 8));

const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        product ^= b * (a >> 31);
        a <<= 1;
        b = (b >> 1) ^ (POLYNOMIAL * (b & 1));
    }
    product
}

const fn square(base: u32, times: u32) -> u32 {
    if times == 0 { base } else { square(multiply(base, base), times - 1) }
}

const fn powers(base: u32) -> [u32; 256] {
    let (mut table, mut n) = ([ONE; 256], 1);
    while n < table.len() {
        table[n] = multiply(table[n - 1], base);
        n += 1;
    }
    table
}

/// `factor` times each byte.
const fn multiples(factor: u32) -> [u32; 256] {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < table.len() {
        table[byte] = multiply(byte as u32, factor);
        byte += 1;
    }
    table
}

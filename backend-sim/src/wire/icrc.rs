//! The invariant CRC: a CRC-32 of a packet and of those IP and UDP fields that no router changes.

use crc32fast::Hasher;

use super::ip::{IPV6_LEN, UDP_LEN};
use super::{Bth, Envelope, ICRC_LEN};

/// Ones that stand in for InfiniBand's local route header.
const LRH_LEN: usize = 8;
/// A packet up to this long is copied beside its masked headers and hashed in one pass.
const SHORT: usize = 128;

/// The ICRC that belongs in the last four bytes of `packet`, or `None` if it has no room for a BTH
/// and an ICRC.
fn compute(envelope: &Envelope, packet: &[u8]) -> Option<[u8; ICRC_LEN]> {
    let covered = &packet[..packet.len().checked_sub(ICRC_LEN).filter(|&len| len >= Bth::LEN)?];
    let mut masked = [0; LRH_LEN + IPV6_LEN + UDP_LEN + SHORT];
    let ones = Envelope { traffic_class: !0, hop_limit: !0, flow_label: !0, ..*envelope };
    let bth = LRH_LEN + ones.emit(packet.len(), &mut masked[LRH_LEN..]);
    let (head, tail) =
        covered.split_at(if covered.len() <= SHORT { covered.len() } else { Bth::LEN });
    masked[bth..bth + head.len()].copy_from_slice(head);

    masked[..LRH_LEN].fill(!0);
    if envelope.is_ipv4() {
        masked[LRH_LEN + 10..LRH_LEN + 12].fill(!0); // The header checksum.
    }
    masked[bth - 2..bth].fill(!0); // The UDP checksum.
    masked[bth + 4] = !0; // The congestion bits.

    let mut hasher = Hasher::new();
    hasher.update(&masked[..bth + head.len()]);
    if !tail.is_empty() {
        hasher.update(tail);
    }
    Some(hasher.finalize().to_le_bytes())
}

/// Writes the ICRC into the last four bytes of `packet`. Leaves alone what is too short for one.
pub fn seal(envelope: &Envelope, packet: &mut [u8]) {
    if let (Some(icrc), Some(place)) = (compute(envelope, packet), packet.last_chunk_mut()) {
        *place = icrc;
    }
}

/// Whether `packet` ends in the right ICRC for exactly this envelope.
pub fn verify(envelope: &Envelope, packet: &[u8]) -> bool {
    mismatch(envelope, packet) == Some(0)
}

/// The IPv4 ID with which the ICRC of `packet` is right, if there is one.
///
/// A socket does not show the ID. `envelope.ip_id` is tried first; failing that the ID is solved
/// for, which leaves 16 bits of the check. IPv6 has no ID, so there this is [`verify`].
pub fn recover_ip_id(envelope: &Envelope, packet: &[u8]) -> Option<u16> {
    let mismatch = mismatch(envelope, packet)?;
    if mismatch == 0 {
        return Some(envelope.ip_id);
    }
    if !envelope.is_ipv4() {
        return None;
    }
    // A CRC is linear: a change in the ID changes it by that change times x^8n, where n counts the
    // bytes from the ID, at offset 4 of the IP header, to the ICRC. Divide to get the change back.
    let bytes = u16::try_from(16 + UDP_LEN + packet.len() - ICRC_LEN).ok()?;
    let [high, low] = bytes.to_be_bytes().map(usize::from);
    let change = multiply(multiply(mismatch, BACK_BYTES[low]), BACK_PAGES[high]);
    Some(envelope.ip_id ^ u16::try_from(change).ok()?.swap_bytes())
}

/// The bits in which the ICRC of `packet` differs from the right one.
fn mismatch(envelope: &Envelope, packet: &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(compute(envelope, packet)?) ^ u32::from_le_bytes(*packet.last_chunk()?))
}

// Polynomials modulo that of CRC-32, in the CRC's own bit order: the top bit is x^0.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;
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

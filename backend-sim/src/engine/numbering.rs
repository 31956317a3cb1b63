//! QP numbers, SRQ numbers and CM ids.
//!
//! Several processes may have devices on one address. Each has a *process index*, which it puts in
//! the top bits of the numbers that it gives out, so that a packet names the process that it is for.

const INDEX_BITS: u32 = 7;
/// The most processes on one address.
pub(crate) const MAX_PROCESSES: u8 = 1 << INDEX_BITS;
/// The number of bits below the process index, in a QP number and in a CM communication id.
pub(crate) const QPN_SERIAL_BITS: u32 = 24 - INDEX_BITS;
pub(crate) const CM_ID_SERIAL_BITS: u32 = 32 - INDEX_BITS;

pub(crate) fn process_of_qp(qpn: u32) -> u8 {
    (qpn >> QPN_SERIAL_BITS) as u8
}

pub(crate) fn process_of_cm_id(id: u32) -> u8 {
    (id >> CM_ID_SERIAL_BITS) as u8
}

/// Converts between table indexes and the numbers of QPs and SRQs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Numbering {
    pub process: u8,
    /// Where the numbers start, so that two hosts seldom have the same ones.
    offset: u32,
}

impl Numbering {
    /// The specification reserves the lowest numbers, and all ones means multicast.
    const FIRST: u32 = 16;
    const COUNT: u32 = (1 << QPN_SERIAL_BITS) - 1 - Self::FIRST;

    pub fn new(salt: u32) -> Self {
        Self { process: 0, offset: salt % Self::COUNT }
    }

    pub fn number(&self, index: u32) -> u32 {
        let serial = Self::FIRST + (index + self.offset) % Self::COUNT;
        u32::from(self.process) << QPN_SERIAL_BITS | serial
    }

    /// Returns the index that `number` would have. The caller checks that the object at that index
    /// has this number.
    pub fn index(&self, number: u32) -> u32 {
        let serial = number & ((1 << QPN_SERIAL_BITS) - 1);
        (serial + 2 * Self::COUNT - Self::FIRST - self.offset) % Self::COUNT
    }
}

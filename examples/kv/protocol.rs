//! The table's layout and the messages, which client and server share.

use softverbs::RemoteAddr;

pub const SLOTS: usize = 256;
pub const SLOT_LEN: usize = 256;
/// A slot has a checksum, two lengths, the key and the value.
pub const MAX_ENTRY: usize = SLOT_LEN - 10;

/// Asks to store the slot in the body. The answer is no if the table is full.
pub const PUT: u64 = 1;
/// Asks whether the session with this number is still connected.
pub const IS_ALIVE: u64 = 2;
/// Answers a request, with 1 for yes and 0 for no.
pub const ANSWER: u64 = 3;

/// Encodes a message from its kind, a number and a body.
pub fn message(kind: u64, number: u64, body: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes(), &number.to_le_bytes(), body].concat()
}

pub fn parse(message: &[u8]) -> Option<(u64, u64, &[u8])> {
    let (kind, rest) = message.split_first_chunk()?;
    let (number, body) = rest.split_first_chunk()?;
    Some((u64::from_le_bytes(*kind), u64::from_le_bytes(*number), body))
}

/// The lock holds this, or the number of the session that has it.
pub const UNLOCKED: u64 = 0;

/// The server's private data when it accepts.
pub struct Welcome {
    pub table: RemoteAddr,
    pub lock: RemoteAddr,
    pub session: u64,
}

impl Welcome {
    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.table.to_bytes()[..], &self.lock.to_bytes(), &self.session.to_be_bytes()].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Some(Self {
            table: RemoteAddr::from_bytes(bytes)?,
            lock: RemoteAddr::from_bytes(bytes.get(12..)?)?,
            session: u64::from_be_bytes(*bytes.get(24..)?.first_chunk()?),
        })
    }
}

pub enum Slot<'a> {
    Empty,
    Entry {
        key: &'a [u8],
        value: &'a [u8],
    },
    /// The client read the slot while the server was writing it.
    Torn,
}

impl<'a> Slot<'a> {
    /// Encodes a slot, or returns `None` if the key and value are too long.
    pub fn encode(key: &[u8], value: &[u8]) -> Option<Vec<u8>> {
        (key.len() + value.len() <= MAX_ENTRY).then(|| {
            let mut body = [&[key.len() as u8, value.len() as u8], key, value].concat();
            body.resize(SLOT_LEN - 8, 0);
            [&hash(&body).to_be_bytes()[..], &body].concat()
        })
    }

    pub fn decode(bytes: &'a [u8]) -> Self {
        let entry = || {
            let (sum, body) = bytes.split_first_chunk().filter(|_| bytes.len() == SLOT_LEN)?;
            let (key, rest) = body[2..].split_at_checked(body[0].into())?;
            let value = rest.get(..body[1].into())?;
            (u64::from_be_bytes(*sum) == hash(body)).then_some(Self::Entry { key, value })
        };
        let blank = bytes.iter().all(|byte| *byte == 0);
        entry().unwrap_or(if blank { Self::Empty } else { Self::Torn })
    }
}

/// Returns the offsets of the slots that `key` may be in, in the order to try them.
pub fn probe(key: &[u8]) -> impl Iterator<Item = usize> + use<> {
    let home = hash(key) as usize % SLOTS;
    (home..home + SLOTS).map(|slot| slot % SLOTS * SLOT_LEN)
}

/// Computes FNV-1a, which gives the same result on every machine.
fn hash(bytes: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

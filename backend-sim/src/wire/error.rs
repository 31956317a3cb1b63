//! Why a datagram is not a RoCEv2 packet.

/// The reason that [`Packet::parse`](super::Packet::parse) refused its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("{len} bytes are too few for the headers and the ICRC, which take {needed}")]
    Truncated { len: usize, needed: usize },
    #[error("the length, {0} bytes, is not a multiple of four")]
    Unaligned(usize),
    #[error("opcode {0:#04x} is reserved or not supported")]
    UnknownOpcode(u8),
    #[error("transport header version {0} is not 0")]
    Version(u8),
    #[error("the pad count is {0}, but there is no payload")]
    Padding(u8),
    #[error("{0} bytes of payload follow an opcode that takes none")]
    UnexpectedPayload(usize),
    #[error("a payload of {0} bytes exceeds the largest MTU")]
    Oversized(usize),
    #[error("AETH syndrome {0:#04x} is reserved")]
    ReservedSyndrome(u8),
}

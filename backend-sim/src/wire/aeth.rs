//! The ACK Extended Transport Header, on acknowledgements and read responses.

use super::{ParseError, join_word, split_word};

/// Why a responder refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Nak {
    PsnSequence = 0,
    InvalidRequest = 1,
    RemoteAccess = 2,
    RemoteOperational = 3,
    /// This code is defined only for the reliable datagram service.
    InvalidRdRequest = 4,
}

/// The kind of acknowledgement that an AETH carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Syndrome {
    /// An ACK. `credits` is the 5-bit code for the receives posted, or [`Syndrome::NO_CREDITS`].
    Ack {
        credits: u8,
    },
    /// A "receiver not ready" NAK. `timer` is the 5-bit code for the time to wait.
    RnrNak {
        timer: u8,
    },
    Nak(Nak),
}

impl Syndrome {
    /// The credit code of a responder that does not count receives.
    pub const NO_CREDITS: u8 = 0x1f;
    /// An acknowledgement without end-to-end flow control.
    pub const ACK: Self = Self::Ack { credits: Self::NO_CREDITS };

    #[inline]
    pub fn from_u8(byte: u8) -> Result<Self, ParseError> {
        Ok(match (byte >> 5 & 3, byte & 0x1f) {
            (0, credits) => Self::Ack { credits },
            (1, timer) => Self::RnrNak { timer },
            (3, 0) => Self::Nak(Nak::PsnSequence),
            (3, 1) => Self::Nak(Nak::InvalidRequest),
            (3, 2) => Self::Nak(Nak::RemoteAccess),
            (3, 3) => Self::Nak(Nak::RemoteOperational),
            (3, 4) => Self::Nak(Nak::InvalidRdRequest),
            _ => return Err(ParseError::ReservedSyndrome(byte)),
        })
    }

    #[inline]
    pub const fn to_u8(self) -> u8 {
        match self {
            Self::Ack { credits } => credits & 0x1f,
            Self::RnrNak { timer } => 0x20 | timer & 0x1f,
            Self::Nak(code) => 0x60 | code as u8,
        }
    }
}

/// The ACK Extended Transport Header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aeth {
    pub syndrome: Syndrome,
    /// The message sequence number: how many requests the responder has completed, in 24 bits.
    pub msn: u32,
}

impl Aeth {
    pub const LEN: usize = 4;

    /// Makes the header of a plain acknowledgement.
    #[inline]
    pub const fn ack(msn: u32) -> Self {
        Self { syndrome: Syndrome::ACK, msn }
    }

    #[inline]
    pub fn parse(bytes: &[u8; Self::LEN]) -> Result<Self, ParseError> {
        let (syndrome, msn) = split_word(*bytes);
        Ok(Self { syndrome: Syndrome::from_u8(syndrome)?, msn })
    }

    #[inline]
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        join_word(self.syndrome.to_u8(), self.msn)
    }
}

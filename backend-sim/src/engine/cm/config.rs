//! The connection manager's timeouts.

use std::time::Duration;

use softverbs_api::{Error, ErrorKind, Result};

/// How long the connection manager waits for its peers. The defaults are Linux's.
///
/// A time of `n` means 4.096 µs × 2ⁿ. As on Linux, it is rounded to a power of two of milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CmTimeouts {
    /// How long a request waits for its answer before a retry. The default, 20, is about 4 s.
    pub response: u8,
    /// How often a request is sent again. The default is 15, which is also the most.
    pub retries: u8,
    /// How long a packet may stay in the network. The default is 16. A QP's ACK timeout is one more
    /// than this, unless `CmOption::AckTimeout` sets it.
    pub packet_lifetime: u8,
}

impl Default for CmTimeouts {
    fn default() -> Self {
        Self { response: 20, retries: 15, packet_lifetime: 16 }
    }
}

impl CmTimeouts {
    /// Sets [`response`](field@Self::response).
    #[must_use]
    pub fn response(self, response: u8) -> Self {
        Self { response, ..self }
    }

    /// Sets [`retries`](field@Self::retries).
    #[must_use]
    pub fn retries(self, retries: u8) -> Self {
        Self { retries, ..self }
    }

    /// Sets [`packet_lifetime`](field@Self::packet_lifetime).
    #[must_use]
    pub fn packet_lifetime(self, packet_lifetime: u8) -> Self {
        Self { packet_lifetime, ..self }
    }

    /// Refuses values that a REQ cannot carry.
    pub(crate) fn check(&self) -> Result<()> {
        for (name, value, most) in [
            ("response timeout", self.response, MAX_TIMEOUT),
            ("retry count", self.retries, 15),
            ("packet lifetime", self.packet_lifetime, MAX_TIMEOUT - 1),
        ] {
            if value > most {
                let why = format!("the CM's {name} is {value}, and at most {most} is allowed");
                return Err(Error::new(ErrorKind::InvalidInput, why));
            }
        }
        Ok(())
    }
}

/// The largest timeout code, as timeouts have five bits on the wire.
pub(super) const MAX_TIMEOUT: u8 = 31;

/// Returns the time that a timeout code stands for.
pub(super) fn duration(code: u8) -> Duration {
    Duration::from_millis(1 << code.min(MAX_TIMEOUT).saturating_sub(8))
}

/// Adds two timeout codes. The rounded sum is the larger time, or twice that if they are close.
pub(super) fn sum(a: u8, b: u8) -> u8 {
    (a.max(b).saturating_add((a.abs_diff(b) <= 1).into())).min(MAX_TIMEOUT)
}

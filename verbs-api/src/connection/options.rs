//! The settings of a connection.

use std::time::Duration;

use crate::Pd;

/// The settings of a [`Connection`](super::Connection). Pass them to
/// [`Host::connect_with`](crate::Host::connect_with) or
/// [`Host::listen_with`](crate::Host::listen_with).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnOptions {
    /// The maximum message size in bytes, at least 8. The default is 64 KiB. Use the same value at
    /// both ends.
    pub max_message: usize,
    /// The number of messages that can wait to be received before the peer's sends block, at least
    /// 1. The default is 8.
    pub depth: u32,
    /// The timeout for connecting, and for each send, read, write and atomic. The default is 30 s.
    pub timeout: Duration,
    /// The PD to use instead of the device's default PD.
    pub pd: Option<Pd>,
    /// Private data for the peer. The limit is 56 bytes when connecting and 196 when accepting.
    pub private_data: Vec<u8>,
}

impl ConnOptions {
    /// Returns the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    setters!(bytes private_data);
    setters!(max_message: usize, depth: u32, timeout: Duration);
    setters!(cloned pd: Pd);
}

impl Default for ConnOptions {
    fn default() -> Self {
        let timeout = Duration::from_secs(30);
        Self { max_message: 64 << 10, depth: 8, timeout, pd: None, private_data: Vec::new() }
    }
}

//! The settings of a connection.

use std::time::Duration;

use crate::Pd;

/// The settings of a [`Connection`](super::Connection), for
/// [`Host::connect_with`](crate::Host::connect_with) and [`Host::listen_with`](crate::Host::listen_with).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnOptions {
    /// The longest message, 64 KiB by default. Give both ends the same.
    pub max_message: usize,
    /// How many messages can wait to be received before the peer's sends block; 8 by default.
    pub depth: u32,
    /// The time allowed to connect, and for each send, read, write and atomic; 30 s by default.
    pub timeout: Duration,
    /// The PD to use, in place of the device's default one.
    pub pd: Option<Pd>,
    /// Bytes for the peer: at most 56 to connect, and 196 to accept.
    pub private_data: Vec<u8>,
}

impl ConnOptions {
    /// The defaults.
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

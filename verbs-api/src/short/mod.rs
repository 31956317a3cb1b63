//! The short path: listen, connect, send, receive, read and write, built on the CM and the verbs.

mod connection;
mod listener;
mod options;

pub use connection::Connection;
pub use listener::{ConnRequest, Listener};
pub use options::ConnOptions;

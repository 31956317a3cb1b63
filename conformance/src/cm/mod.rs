//! The kernel's half of connection management, and its failures above all.

mod bind;
mod connect;
mod datagram;
mod ipv6;
mod options;
mod reject;
mod slow;
mod teardown;

groups![bind, connect, reject, teardown, datagram, options, ipv6, slow];

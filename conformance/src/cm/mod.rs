//! Cases for the part of connection management that the kernel implements, mainly its failures.

mod bind;
mod connect;
mod datagram;
mod ipv6;
mod options;
mod reject;
mod slow;
mod teardown;

groups![bind, connect, reject, teardown, datagram, options, ipv6, slow];

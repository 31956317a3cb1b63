//! Cases for the optional verbs. A device that lacks a feature skips that feature's cases.

mod caps;
mod cq;
mod device_memory;
mod domains;
mod odp;
mod qp;
mod raw_packet;
mod regions;
mod srq;
mod windows;
mod xrc;

pub(crate) use raw_packet::need_frame_loopback;

groups![srq, xrc, raw_packet, qp, cq, domains, windows, regions, device_memory, odp, caps];

//! The rest of the verbs. A device that does not report a feature skips its cases.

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

groups![srq, xrc, raw_packet, qp, cq, domains, windows, regions, device_memory, odp, caps];

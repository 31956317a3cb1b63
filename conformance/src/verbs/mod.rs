//! Cases for the core verbs, and for the RC, UC and UD transports.

mod ah;
mod atomic;
mod channel;
mod cq;
mod device;
mod flush;
mod modify;
mod mr;
mod multicast;
mod post;
mod protection;
mod qp;
mod rdma;
mod retry;
mod send;
mod states;
mod transitions;
mod uc;
mod ud;

groups![
    device,
    mr,
    cq,
    channel,
    ah,
    qp,
    modify,
    transitions,
    post,
    send,
    rdma,
    atomic,
    protection,
    retry,
    flush,
    states,
    uc,
    ud,
    multicast,
];

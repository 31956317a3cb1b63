//! Moves the KV caches of several prefill workers to one decode worker, on tokio. It needs
//! `--features tokio`.
//!
//! Each side keeps its blocks in a mapped arena. A sender has several RDMA writes in flight, and
//! credits keep it within its window of the receiver's arena. All senders share the receiver's SRQ
//! and CQ. After a failure a sender reconnects, and goes on from the first block that is missing.
//! `tests/tokio/example.rs` runs this code under crashes and loss.

#![deny(unsafe_code)]

mod arena;
mod protocol;
mod receiver;
mod sender;

use std::error::Error;

use tokio::task::JoinSet;

use crate::protocol::{BLOCK, SENDERS};
use crate::receiver::{Caches, Receiver};
use crate::sender::Sender;

const BLOCKS: usize = 64;

fn cache_of(sender: u8) -> Vec<u8> {
    (0..BLOCKS * BLOCK).map(|at| (at % 251) as u8 ^ sender).collect()
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let host = softverbs::from_env()?;
    let (mut receiver, mut caches) = (Receiver::listen(&host, (host.ip()?, 0))?, Caches::default());
    let (addr, mut senders) = (receiver.addr()?, JoinSet::new());
    for id in 0..SENDERS as u8 {
        senders.spawn(Sender::new(&host, addr, id, &cache_of(id))?.run());
    }

    // The receiver restarts when it has a quarter of the first cache.
    receiver.run_until(&mut caches, |caches| caches[0].len() >= BLOCKS / 4 * BLOCK).await?;
    drop(receiver);
    let mut receiver = Receiver::listen(&host, addr)?;
    let connections = tokio::select! {
        sent = senders.join_all() => sent.into_iter().sum::<softverbs::Result<u32>>()?,
        Err(error) = receiver.run_until(&mut caches, |_| false) => return Err(error.into()),
    };

    assert!((0..).zip(&caches).all(|(id, cache)| *cache == cache_of(id)), "a cache is damaged");
    println!("{SENDERS} caches of {BLOCKS} blocks arrived intact, over {connections} connections");
    Ok(())
}

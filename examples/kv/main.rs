//! A key-value store. A put is a send, a get is a one-sided read, and the lock is a
//! compare-and-swap. Clients reconnect after a failure. `tests/kv.rs` runs it under faults.

#![forbid(unsafe_code)]

mod client;
mod protocol;
mod server;

use std::error::Error;

use softverbs::Host;

use crate::client::Client;
use crate::server::{Disk, Server};

const USAGE: &str = "usage: kv [serve IP:PORT | put IP:PORT KEY VALUE | get IP:PORT KEY]";

fn main() -> Result<(), Box<dyn Error>> {
    let host = softverbs::from_env()?;
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => demonstrate(&host)?,
        ["serve", addr] => {
            Server::start(&host, addr.parse::<std::net::SocketAddr>()?, &Disk::default())?
                .wait()?;
        }
        ["put", addr, key, value] => {
            Client::new(&host, addr.parse()?).put(key.as_bytes(), value.as_bytes())?;
        }
        ["get", addr, key] => {
            let value = Client::new(&host, addr.parse()?).get(key.as_bytes())?;
            println!("{}", String::from_utf8_lossy(&value.ok_or("no such key")?));
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}

/// Lets three clients update one value while the server stops and restarts.
fn demonstrate(host: &Host) -> softverbs::Result<()> {
    let disk = Disk::default();
    let server = Server::start(host, (host.ip()?, 0), &disk)?;
    let addr = server.addr();
    let mut reader = Client::new(host, addr);
    reader.put(b"greeting", b"hello")?;

    let guests = [b"abcdefgh", b"ijklmnop", b"qrstuvwx"].map(|letters| {
        let mut client = Client::new(host, addr);
        host.spawn("guest", move || {
            letters.iter().try_for_each(|letter| {
                client.update(b"book", |book| {
                    let mut book = book.unwrap_or_default();
                    if !book.contains(letter) {
                        book.push(*letter);
                    }
                    book
                })
            })
        })
    });
    while reader.get(b"book")?.is_none() {}
    server.stop();
    let server = Server::start(host, addr, &disk)?;
    guests.into_iter().try_for_each(|guest| guest?.join()?)?;

    let book = reader.get(b"book")?.unwrap_or_default();
    println!("the book says: {}", String::from_utf8_lossy(&book));
    println!("the reader connected {} times", reader.connections());
    assert_eq!(book.len(), 24, "an update was lost");
    assert_eq!(reader.get(b"greeting")?.as_deref(), Some(&b"hello"[..]));
    server.stop();
    Ok(())
}

//! An echo server with a task for each client, on tokio. It needs `--features tokio`.

use softverbs::{Connection, Listener, Result};

async fn serve(listener: Listener) -> Result<()> {
    loop {
        tokio::spawn(echo(listener.accept_async().await?));
    }
}

/// Echoes messages, and fails with `Disconnected` when the client leaves.
async fn echo(client: Connection) -> Result<()> {
    loop {
        client.send_async(client.recv_async().await?).await?;
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let host = softverbs::from_env()?;
    let listener = host.listen((host.ip()?, 0))?;
    let addr = listener.local_addr();
    tokio::spawn(serve(listener));

    let server = host.connect_async(addr).await?;
    server.send_async("hello").await?;
    println!("the server says: {}", String::from_utf8_lossy(&server.recv_async().await?));
    Ok(())
}

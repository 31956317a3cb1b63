//! Two endpoints connect, exchange a message, and one reads the other's memory.

use softverbs::{Access, RemoteAddr, Result};

fn main() -> Result<()> {
    // This is the emulator, or a NIC with `--features hw` and SOFTVERBS_BACKEND=hw.
    let host = softverbs::from_env()?;
    let listener = host.listen((host.ip()?, 0))?;
    let addr = listener.local_addr();

    let server = host.spawn("server", move || -> Result<()> {
        let client = listener.accept(None)?;
        let memory = client.pd().alloc_shared(64, Access::REMOTE_READ)?;
        memory.write(0, "hello, RDMA")?;
        client.send(memory.remote().to_bytes())?;
        // The client reads `memory` while this thread does nothing.
        println!("the client says: {}", String::from_utf8_lossy(&client.recv(None)?));
        Ok(())
    })?;

    let server_end = host.connect(addr)?;
    let remote = RemoteAddr::from_bytes(&server_end.recv(None)?).expect("an address and a key");
    let mut text = [0; 11];
    server_end.read(&mut text, remote)?;
    assert_eq!(&text, b"hello, RDMA");
    server_end.send("got it")?;
    server.join()?
}

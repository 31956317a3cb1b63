//! Chooses between the Linux and the portable form of the `udp` link.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(linux_io, softverbs_portable)");
    // `--cfg softverbs_portable` builds the portable form on Linux, to test it.
    let linux = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    if linux && std::env::var_os("CARGO_CFG_SOFTVERBS_PORTABLE").is_none() {
        println!("cargo::rustc-cfg=linux_io");
    }
}

//! Chooses between the Linux and the portable form of the `udp` link.

/// Set at build time, this builds the portable form on Linux too, to test it.
const PORTABLE: &str = "SOFTVERBS_PORTABLE_IO";

fn main() {
    println!("cargo::rerun-if-env-changed={PORTABLE}");
    println!("cargo::rustc-check-cfg=cfg(linux_io)");
    let linux = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    if linux && std::env::var_os(PORTABLE).is_none() {
        println!("cargo::rustc-cfg=linux_io");
    }
}

//! The C interface of libibverbs and librdmacm, declared in Rust so that building needs neither
//! their headers nor clang.
//!
//! The hardware backend uses it to call those libraries, and the drop-in libraries to stand in for
//! them. `cargo test -p softverbs-abi --features header-check` compares every declaration with the
//! system's headers.

pub mod c;
pub mod convert;

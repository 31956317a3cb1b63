//! `libibverbs.so.1` and `librdmacm.so.1` over the emulator: what `softverbs run` preloads.
//!
//! This crate has no Rust interface. It holds the code of both libraries, so that a process has one
//! emulator; `librdmacm.so.1` is an empty shell that depends on it. It translates and keeps the
//! books that the C libraries keep. Every decision about the protocol is the backend's.
//!
//! Each entry point trusts its caller as the C function of its name does: a pointer is null, or
//! is to a live object of the kind that the manual page says. That is "the C contract" in the
//! safety comments.

#![cfg(all(
    target_os = "linux",
    target_env = "gnu",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]

#[macro_use]
mod export;
#[macro_use]
mod object;

mod boundary;
mod cm;
mod events;
mod fork;
mod names;
mod paths;
mod report;
mod settings;
mod unsupported;
mod verbs;

//! Sends forged packets and CM messages into live connections of every transport.

#![no_main]

use softverbs_model::{Case, Machine, Subject};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let case = Case::from_bytes(Machine::Forgery, bytes);
    if let Err(failure) = case.run(&Subject::simulated()) {
        panic!("{failure}\n{case:?}");
    }
});

//! Checks sequences of legal and illegal verbs against the model of the QP machine.

#![no_main]

use softverbs_model::{Case, Machine, Subject};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let case = Case::from_bytes(Machine::Qp, bytes);
    if let Err(failure) = case.run(&Subject::simulated()) {
        panic!("{failure}\n{case:?}");
    }
});

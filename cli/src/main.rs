//! The softverbs command.

fn main() {}

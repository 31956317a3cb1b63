//! Types, backend traits and the safe layer of softverbs.

//! Backend-neutral conformance cases for softverbs.

//! The RoCEv2 emulator of softverbs.

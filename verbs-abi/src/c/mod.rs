//! The structures and constants of `<infiniband/verbs.h>` and `<rdma/rdma_cma.h>`, under their C
//! names, as of rdma-core 44. Later versions only append to them.
//!
//! A C enumeration is an integer here, since C may store any value in one. `Default` gives all
//! zeros, as `= {}` does in C.

#![allow(non_camel_case_types, non_snake_case, missing_docs)]

use std::ffi::{c_char, c_int, c_void};

use libc::{pthread_cond_t, pthread_mutex_t, sockaddr, sockaddr_storage, socklen_t, timespec};

#[macro_use]
mod declare;

/// Re-exports the modules, each of which holds one `abi!` block.
macro_rules! modules {
    ($($module:ident),*) => {
        $(pub use $module::*;)*

        /// Returns every size, alignment, offset and constant declared here, each as a C expression
        /// with the value that Rust gives it.
        #[cfg(feature = "header-check")]
        pub fn facts() -> Vec<(String, i128)> {
            [$($module::module_facts()),*].concat()
        }
    };
}

mod cm;
mod context;
mod cq;
mod device;
mod flow;
mod memory;
mod mlx5;
mod port;
mod qp;
mod srq;
mod wr;

modules!(cm, context, cq, device, flow, memory, mlx5, port, qp, srq, wr);

/// Sixteen bits in network byte order.
pub type Be16 = u16;
/// Thirty-two bits in network byte order.
pub type Be32 = u32;
/// Sixty-four bits in network byte order.
pub type Be64 = u64;

/// The `abi_compat` of a context that is the last member of a [`verbs_context`].
pub const VERBS_ABI_IS_EXTENDED: *mut c_void = std::ptr::without_provenance_mut(usize::MAX);

/// A parent domain's allocator returns this to leave an allocation to the driver.
pub const IBV_ALLOCATOR_USE_DEFAULT: *mut c_void = std::ptr::without_provenance_mut(usize::MAX);

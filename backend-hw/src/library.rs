//! The entry points of libibverbs and librdmacm.
//!
//! They are looked up at run time, so that building needs neither library, or taken at link time
//! from `rdma-sys` under the feature of that name.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use libc::sockaddr;
use softverbs_abi::c::*;
use softverbs_api::{Error, ErrorKind, Result};

/// Declares a table of functions, and `get`, which fills it once.
macro_rules! entry_points {
    ($table:ident from $soname:literal of $package:literal {
        $(fn $name:ident($($arg:ty),*) $(-> $ret:ty)?;)*
    }) => {
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($arg),*) $(-> $ret)?,)*
        }

        impl $table {
            /// Returns the table, or `NotFound` with the reason why the library cannot be used.
            pub fn get() -> Result<&'static Self> {
                static TABLE: OnceLock<Result<$table, String>> = OnceLock::new();
                let table = TABLE.get_or_init(Self::fill).as_ref();
                table.map_err(|why| Error::new(ErrorKind::NotFound, why.as_str()))
            }

            /// Returns a table whose functions all abort, for a test to fill in those that it
            /// needs.
            #[cfg(test)]
            pub fn unimplemented() -> Self {
                $(extern "C" fn $name($(_: $arg),*) $(-> $ret)? {
                    unimplemented!(stringify!($name))
                })*
                Self { $($name,)* }
            }

            #[cfg(not(feature = "rdma-sys"))]
            fn fill() -> Result<Self, String> {
                let library = loaded::Library::open($soname, $package)?;
                // SAFETY: each field's type is the prototype that the header gives its name.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }

            #[cfg(feature = "rdma-sys")]
            fn fill() -> Result<Self, String> {
                // SAFETY: both crates declare the header's prototype, each in its own types.
                unsafe {
                    Ok(Self {
                        $($name: std::mem::transmute::<*const (), unsafe extern "C" fn($($arg),*) $(-> $ret)?>(
                            linked::$name as *const (),
                        ),)*
                    })
                }
            }
        }
    };
}

entry_points!(Ibverbs from "libibverbs.so.1" of "libibverbs1 and ibverbs-providers" {
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_get_device_guid(*mut ibv_device) -> Be64;
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    fn _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut Be16) -> c_int;
    fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(*mut ibv_async_event);
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
    fn ibv_rereg_mr(*mut ibv_mr, u32, *mut ibv_pd, *mut c_void, usize, u32) -> c_int;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, u32);
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    fn ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, u32) -> c_int;
    fn ibv_query_srq(*mut ibv_srq, *mut ibv_srq_attr) -> c_int;
    fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
    fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, u32, *mut ibv_qp_init_attr) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    fn ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
    fn ibv_query_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
    fn ibv_set_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
    fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
    fn ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    fn ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
});

entry_points!(Rdmacm from "librdmacm.so.1" of "librdmacm1" {
    fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_destroy_event_channel(*mut rdma_event_channel);
    fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int;
    fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    fn rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
    fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
    fn rdma_bind_addr(*mut rdma_cm_id, *mut sockaddr) -> c_int;
    fn rdma_resolve_addr(*mut rdma_cm_id, *mut sockaddr, *mut sockaddr, c_int) -> c_int;
    fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    fn rdma_reject_ece(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    fn rdma_establish(*mut rdma_cm_id) -> c_int;
    fn rdma_notify(*mut rdma_cm_id, u32) -> c_int;
    fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
    fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut u32) -> c_int;
    fn rdma_set_local_ece(*mut rdma_cm_id, *mut ibv_ece) -> c_int;
    fn rdma_get_remote_ece(*mut rdma_cm_id, *mut ibv_ece) -> c_int;
    fn rdma_join_multicast_ex(*mut rdma_cm_id, *mut rdma_cm_join_mc_attr_ex, *mut c_void) -> c_int;
    fn rdma_leave_multicast(*mut rdma_cm_id, *mut sockaddr) -> c_int;
});

#[cfg(feature = "rdma-sys")]
mod linked {
    pub use rdma_sys::*;

    unsafe extern "C" {
        // `rdma-sys` binds no name that starts with an underscore. Only the address is taken.
        pub fn _ibv_query_gid_ex();
        pub fn _ibv_query_gid_table();
    }
}

#[cfg(not(feature = "rdma-sys"))]
mod loaded {
    use std::mem::ManuallyDrop;

    /// A shared library that stays loaded until the process ends.
    pub struct Library {
        handle: ManuallyDrop<libloading::Library>,
        soname: &'static str,
    }

    impl Library {
        pub fn open(soname: &'static str, package: &str) -> Result<Self, String> {
            // SAFETY: the initialisers of rdma-core's libraries ask nothing of the caller.
            match unsafe { libloading::Library::new(soname) } {
                Ok(handle) => Ok(Self { handle: ManuallyDrop::new(handle), soname }),
                Err(cause) => Err(format!(
                    "cannot load {soname} ({cause}); install rdma-core (on Debian and Ubuntu: \
                     {package}), or choose the emulator, which is backend udp"
                )),
            }
        }

        /// Looks up a function.
        ///
        /// # Safety
        ///
        /// `F` is the type of the function called `name`.
        pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
            // SAFETY: the caller guarantees the type, and the library is never unloaded.
            let found = unsafe { self.handle.get::<F>(name.as_bytes()) };
            found
                .map(|function| *function)
                .map_err(|_| format!("{} lacks {name}; install rdma-core 32 or later", self.soname))
        }
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn a_missing_library_is_named_with_its_package() {
            let why = Library::open("libsoftverbs-absent.so.1", "absent1").err().unwrap();
            assert!(why.starts_with("cannot load libsoftverbs-absent.so.1"), "{why}");
            assert!(why.contains("install rdma-core") && why.contains("absent1"), "{why}");
        }

        #[test]
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        fn a_missing_function_asks_for_a_newer_library() {
            let library = Library::open("libc.so.6", "libc6").unwrap();
            // SAFETY: the function does not exist, and is not called.
            let why = unsafe { library.function::<extern "C" fn()>("ibv_set_ece") }.unwrap_err();
            assert_eq!(why, "libc.so.6 lacks ibv_set_ece; install rdma-core 32 or later");
        }
    }
}

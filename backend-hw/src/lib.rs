//! The softverbs backend for real RDMA devices, over libibverbs and librdmacm.

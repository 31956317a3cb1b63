//! RDMA programming that needs no RDMA hardware.

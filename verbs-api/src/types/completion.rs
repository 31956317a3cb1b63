//! The flags, status codes and opcodes of work requests and their completions.

flags! {
    /// The flags of a send work request.
    #[doc(alias = "ibv_send_flags")]
    SendFlags(u32) {
        /// The request starts only after earlier reads and atomics have completed.
        FENCE = 1,
        /// The request generates a completion when it succeeds. A failed request always generates
        /// one.
        SIGNALED = 1 << 1,
        /// The message wakes a receiver that waits only for solicited completions.
        SOLICITED = 1 << 2,
        /// The data is copied during the post, and its lkeys are not checked.
        INLINE = 1 << 3,
    }
}

open_enum! {
    /// The status of a work completion.
    #[doc(alias = "ibv_wc_status")]
    WcStatus(u32) {
        /// The request succeeded.
        SUCCESS = 0,
        /// The message is too long for the receive buffer, or for the port.
        LOC_LEN_ERR = 1,
        /// The request is not valid for the QP.
        LOC_QP_OP_ERR = 2,
        /// A local EE context operation failed. This applies only to the reliable datagram
        /// transport.
        LOC_EEC_OP_ERR = 3,
        /// A local buffer is not covered by its lkey.
        LOC_PROT_ERR = 4,
        /// The request was flushed because the QP was in an error state. It may have been partly
        /// executed.
        WR_FLUSH_ERR = 5,
        /// A memory window could not be bound or invalidated.
        MW_BIND_ERR = 6,
        /// The response does not match the request.
        BAD_RESP_ERR = 7,
        /// An incoming write with immediate violated the protection of the local region.
        LOC_ACCESS_ERR = 8,
        /// The responder found the request invalid.
        REM_INV_REQ_ERR = 9,
        /// The responder refused the rkey, the range or the access.
        REM_ACCESS_ERR = 10,
        /// The responder failed for a reason of its own, such as a bad receive buffer.
        REM_OP_ERR = 11,
        /// The responder did not answer before the transport retries ran out.
        RETRY_EXC_ERR = 12,
        /// The responder did not post a receive before the RNR retries ran out.
        RNR_RETRY_EXC_ERR = 13,
        /// The request violated the reliable datagram domain. This applies only to that transport.
        LOC_RDD_VIOL_ERR = 14,
        /// The responder found a reliable datagram or XRC request invalid.
        REM_INV_RD_REQ_ERR = 15,
        /// The peer aborted the operation.
        REM_ABORT_ERR = 16,
        /// The EE context number is invalid. This applies only to the reliable datagram transport.
        INV_EECN_ERR = 17,
        /// The EE context's state is invalid. This applies only to the reliable datagram transport.
        INV_EEC_STATE_ERR = 18,
        /// The device failed.
        FATAL_ERR = 19,
        /// A response timed out.
        RESP_TIMEOUT_ERR = 20,
        /// The request failed for a reason that no other status covers.
        GENERAL_ERR = 21,
    }
}

open_enum! {
    /// The operation that a successful work request performed.
    #[doc(alias = "ibv_wc_opcode")]
    WcOpcode(u32) {
        /// A send of any kind.
        SEND = 0,
        /// An RDMA write, with or without immediate data.
        RDMA_WRITE = 1,
        /// An RDMA read.
        RDMA_READ = 2,
        /// A compare-and-swap.
        COMP_SWAP = 3,
        /// A fetch-and-add.
        FETCH_ADD = 4,
        /// The bind of a memory window.
        BIND_MW = 5,
        /// A local invalidate.
        LOCAL_INV = 6,
        /// An atomic write.
        ATOMIC_WRITE = 9,
        /// A receive that a send filled.
        RECV = 128,
        /// A receive that a write with immediate consumed.
        RECV_RDMA_WITH_IMM = 129,
    }
}

impl WcOpcode {
    /// Returns whether this is the opcode of a receive completion.
    pub const fn is_recv(self) -> bool {
        self.0 & Self::RECV.0 != 0
    }
}

flags! {
    /// The flags of a successful receive completion.
    #[doc(alias = "ibv_wc_flags")]
    WcFlags(u32) {
        /// The buffer starts with a GRH.
        GRH = 1,
        /// The message carried immediate data.
        WITH_IMM = 1 << 1,
        /// The message invalidated an rkey.
        WITH_INV = 1 << 3,
    }
}

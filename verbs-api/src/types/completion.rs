//! The codes of work requests and their completions.

flags! {
    /// Options of one send-queue request.
    #[doc(alias = "ibv_send_flags")]
    SendFlags(u32) {
        /// Start only when earlier reads and atomics have completed.
        FENCE = 1,
        /// Report success with a completion. Failure is always reported.
        SIGNALED = 1 << 1,
        /// Wake a receiver that waits for solicited completions only.
        SOLICITED = 1 << 2,
        /// Copy the data during the post; its keys are not checked.
        INLINE = 1 << 3,
    }
}

open_enum! {
    /// How a work request ended.
    #[doc(alias = "ibv_wc_status")]
    WcStatus(u32) {
        /// It succeeded.
        SUCCESS = 0,
        /// The message is too long for the receive buffer, or for the port.
        LOC_LEN_ERR = 1,
        /// The request does not suit the QP.
        LOC_QP_OP_ERR = 2,
        /// Reliable datagram only.
        LOC_EEC_OP_ERR = 3,
        /// A local buffer is not covered by its lkey.
        LOC_PROT_ERR = 4,
        /// The QP was in an error state, so the request was not carried out, or not wholly.
        WR_FLUSH_ERR = 5,
        /// A memory window could not be bound or invalidated.
        MW_BIND_ERR = 6,
        /// The responder's answer does not fit the request.
        BAD_RESP_ERR = 7,
        /// An incoming write with immediate broke the rules of the local region.
        LOC_ACCESS_ERR = 8,
        /// The responder found the request invalid.
        REM_INV_REQ_ERR = 9,
        /// The responder refused the rkey, the range or the access.
        REM_ACCESS_ERR = 10,
        /// The responder failed for a reason of its own, such as a bad receive buffer.
        REM_OP_ERR = 11,
        /// The responder did not answer within the retries.
        RETRY_EXC_ERR = 12,
        /// The responder had no receive posted within the RNR retries.
        RNR_RETRY_EXC_ERR = 13,
        /// Reliable datagram only.
        LOC_RDD_VIOL_ERR = 14,
        /// The responder found a reliable datagram or XRC request invalid.
        REM_INV_RD_REQ_ERR = 15,
        /// The peer gave the operation up.
        REM_ABORT_ERR = 16,
        /// Reliable datagram only.
        INV_EECN_ERR = 17,
        /// Reliable datagram only.
        INV_EEC_STATE_ERR = 18,
        /// The device failed.
        FATAL_ERR = 19,
        /// A response timed out.
        RESP_TIMEOUT_ERR = 20,
        /// Any other failure.
        GENERAL_ERR = 21,
    }
}

open_enum! {
    /// What a successful work request did.
    #[doc(alias = "ibv_wc_opcode")]
    WcOpcode(u32) {
        /// A send of any kind.
        SEND = 0,
        /// A write, with or without immediate.
        RDMA_WRITE = 1,
        /// A read.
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
    /// Whether it is the completion of a receive.
    pub const fn is_recv(self) -> bool {
        self.0 & Self::RECV.0 != 0
    }
}

flags! {
    /// What a successful receive came with.
    #[doc(alias = "ibv_wc_flags")]
    WcFlags(u32) {
        /// The buffer starts with a GRH.
        GRH = 1,
        /// An immediate value.
        WITH_IMM = 1 << 1,
        /// An rkey that the sender invalidated.
        WITH_INV = 1 << 3,
    }
}

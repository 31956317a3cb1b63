//! The kinds of asynchronous event.

open_enum! {
    /// The type of an asynchronous event, which reports something that happened outside any work
    /// request.
    #[doc(alias = "ibv_event_type")]
    AsyncEventKind(u32) {
        /// A CQ overran.
        CQ_ERR = 0,
        /// A QP failed in a way that no completion reports.
        QP_FATAL = 1,
        /// A QP failed because its peer sent an invalid request.
        QP_REQ_ERR = 2,
        /// A QP failed because its peer violated access rights.
        QP_ACCESS_ERR = 3,
        /// A QP in RTR received its first packet.
        COMM_EST = 4,
        /// A QP in SQD has finished the requests that it had started.
        SQ_DRAINED = 5,
        /// A QP moved to its alternate path.
        PATH_MIG = 6,
        /// A QP could not move to its alternate path.
        PATH_MIG_ERR = 7,
        /// The device failed.
        DEVICE_FATAL = 8,
        /// A port came up.
        PORT_ACTIVE = 9,
        /// A port went down.
        PORT_ERR = 10,
        /// A port's LID changed.
        LID_CHANGE = 11,
        /// A port's P_Key table changed.
        PKEY_CHANGE = 12,
        /// A port's subnet manager changed.
        SM_CHANGE = 13,
        /// An SRQ failed.
        SRQ_ERR = 14,
        /// An SRQ holds fewer requests than its limit.
        SRQ_LIMIT_REACHED = 15,
        /// A QP in Error will take no more requests from its SRQ.
        QP_LAST_WQE_REACHED = 16,
        /// The subnet manager asks clients to register again.
        CLIENT_REREGISTER = 17,
        /// A port's GID table changed.
        GID_CHANGE = 18,
    }
}

//! Where Soft-RoCE departs from the specification or the man pages.
//!
//! The one table serves the models here and the conformance suite. It is in this crate because
//! applications link this one, and must not get the suite with it.

use softverbs_api::DeviceAttr;

use crate::quirk::Quirk;

/// A known fault of Soft-RoCE. Steps that would show it are passed over there.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Deviation {
    /// What Soft-RoCE does.
    pub what: &'static str,
    /// What the models avoid for it. `None` if no step on a real device would show it.
    pub(crate) quirk: Option<Quirk>,
    /// Each failure's message has one of these. With none a race decides, and no case is run.
    #[doc(hidden)]
    pub symptoms: &'static [&'static str],
    /// The names of the conformance cases that it fails.
    #[doc(hidden)]
    pub cases: &'static [&'static str],
}

impl Deviation {
    /// Those of a real device.
    #[doc(hidden)]
    pub fn of_hardware(attr: &DeviceAttr) -> &'static [Self] {
        if attr.vendor_id == SOFT_ROCE_VENDOR { SOFT_ROCE_DEVIATIONS } else { &[] }
    }
}

/// The vendor number that Soft-RoCE reports, which no vendor owns.
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

/// The deviations of Soft-RoCE in Linux 6.1. `docs/fidelity.md` has the evidence for each.
pub const SOFT_ROCE_DEVIATIONS: &[Deviation] = &[
    Deviation {
        what: "a buffer with a wrong key, PD or right completes with LOC_QP_OP_ERR",
        quirk: Some(Quirk::LocalFault),
        symptoms: &["ended LOC_QP_OP_ERR", "left: LOC_QP_OP_ERR"],
        cases: &[
            "verbs::protection::a_wrong_lkey_is_refused",
            "verbs::protection::a_deregistered_lkey_is_refused",
            "verbs::protection::an_lkey_of_another_pd_is_refused",
            "verbs::protection::a_wrong_lkey_in_a_later_sge_is_refused",
            "verbs::protection::a_send_whose_region_is_gone_fails",
            "safe::lifetimes::a_buffer_of_another_pd_fails_on_the_device",
        ],
    },
    Deviation {
        what: "a receive that cannot take its message completes with LOC_QP_OP_ERR",
        quirk: Some(Quirk::ReceiveFault),
        symptoms: &["ended LOC_QP_OP_ERR"],
        cases: &[
            "verbs::protection::a_receive_with_a_wrong_lkey_fails_both_ends",
            "verbs::protection::a_receive_needs_local_write",
            "verbs::protection::a_receive_past_its_region_fails_both_ends",
            "verbs::protection::a_receive_of_another_pd_fails_both_ends",
            "verbs::protection::a_receive_whose_region_is_gone_fails_both_ends",
            "verbs::send::a_receive_that_is_too_short_fails_both_ends",
            "verbs::send::a_receive_that_ends_in_a_later_packet_fails_both_ends",
            "verbs::uc::a_short_receive_fails_only_the_receiver",
            "verbs::ud::a_receive_without_room_for_the_grh_fails",
        ],
    },
    Deviation {
        what: "a send failure takes a UC or UD QP to ERR",
        quirk: Some(Quirk::SendQueueError),
        symptoms: &["the QP is in ERR"],
        cases: &[
            "verbs::states::uc_survives_a_send_failure_in_sqe",
            "verbs::states::ud_survives_a_send_failure_in_sqe",
            "verbs::transitions::uc_from_sqe",
            "verbs::transitions::ud_from_sqe",
        ],
    },
    Deviation {
        what: "it raises no QP_ACCESS_ERR, QP_REQ_ERR, COMM_EST or QP_LAST_WQE_REACHED",
        quirk: Some(Quirk::QpEvents),
        symptoms: &["never came"],
        cases: &[
            "verbs::protection::an_access_fault_raises_an_event_at_the_responder",
            "verbs::protection::a_right_that_the_qp_lacks_raises_an_event_at_the_responder",
            "verbs::states::the_first_packet_in_rtr_raises_comm_est",
            "extended::srq::a_qp_in_error_raises_last_wqe_reached",
            "safe::shared_queues::a_failed_qp_reports_its_last_wqe",
        ],
    },
    Deviation {
        what: "it raises SQ_DRAINED unasked",
        quirk: Some(Quirk::QpEvents),
        symptoms: &["SQ_DRAINED came unasked"],
        cases: &["verbs::states::drained_is_reported_only_on_request"],
    },
    Deviation {
        what: "a send that waits out an RNR NAK may count as drained",
        quirk: Some(Quirk::Draining),
        symptoms: &[],
        cases: &["verbs::states::sqd_finishes_a_started_send_first"],
    },
    Deviation {
        what: "a send posted in SQD does not start at the move to RTS",
        quirk: Some(Quirk::PostInSqd),
        symptoms: &["a completion never came"],
        cases: &["verbs::states::sqd_holds_new_sends_until_rts"],
    },
    Deviation {
        what: "a receive posted in ERR is not flushed",
        quirk: Some(Quirk::PostInError),
        symptoms: &["a completion never came"],
        cases: &["verbs::flush::a_receive_posted_in_error_flushes"],
    },
    Deviation {
        what: "a send slot is free as soon as its request is acknowledged",
        quirk: Some(Quirk::FullQueue),
        symptoms: &["the call succeeded"],
        cases: &[
            "verbs::post::unsignalled_requests_fill_the_queue",
            "verbs::post::a_send_slot_frees_only_when_polled",
        ],
    },
    Deviation {
        what: "creating a QP or SRQ reports the depth asked for, not the depth given",
        quirk: None,
        symptoms: &["but it has"],
        cases: &[
            "verbs::qp::creating_and_querying_report_the_same_depths",
            "extended::srq::creating_and_querying_report_the_same_size",
        ],
    },
    Deviation {
        what: "a modify takes a P_Key index or a responder depth over the device's limit",
        quirk: Some(Quirk::UncheckedValue),
        symptoms: &["the call succeeded"],
        cases: &[
            "verbs::modify::a_pkey_index_out_of_range_is_refused",
            "verbs::modify::a_responder_depth_over_the_limit_is_refused",
        ],
    },
    Deviation {
        what: "a responder serves more reads at once than its depth",
        quirk: None,
        symptoms: &["the first failure is None"],
        cases: &["verbs::rdma::more_reads_than_the_responder_serves_fail"],
    },
    Deviation {
        what: "a Q_Key with the top bit set is sent as it is",
        quirk: Some(Quirk::OwnQkey),
        symptoms: &["a completion never came"],
        cases: &["verbs::ud::a_qkey_with_the_top_bit_means_the_senders_own"],
    },
    Deviation {
        what: "an SRQ's buffers are checked against the QP's PD",
        quirk: None,
        symptoms: &["ended REM_OP_ERR"],
        cases: &["extended::srq::its_buffers_belong_to_its_own_pd"],
    },
    Deviation {
        what: "an extended QP miscounts the length of a list of SGEs",
        quirk: Some(Quirk::ExtendedList),
        symptoms: &["not all of the data"],
        cases: &["extended::qp::a_write_is_gathered"],
    },
    Deviation {
        what: "its library offers the atomic write, which the kernel lacks",
        quirk: None,
        symptoms: &["ended LOC_QP_OP_ERR", "value: LOC_QP_OP_ERR"],
        cases: &[
            "extended::qp::an_atomic_write_lands",
            "extended::qp::an_atomic_write_needs_alignment",
            "extended::qp::an_atomic_write_needs_the_right_to_write",
            "safe::extended::an_extended_qp_writes_atomically",
        ],
    },
    Deviation {
        what: "a window opens the whole of its region",
        quirk: Some(Quirk::OutsideWindow),
        symptoms: &["ended SUCCESS"],
        cases: &["extended::windows::a_window_ends_where_it_was_bound"],
    },
    Deviation {
        what: "a receive that invalidated a key has flag 0x4",
        quirk: Some(Quirk::RemoteInvalidation),
        symptoms: &["the flags are 0x4", "left: None"],
        cases: &[
            "extended::windows::a_receive_says_that_it_invalidated",
            "safe::regions::a_send_invalidates_a_window",
        ],
    },
    Deviation {
        what: "a send that invalidates a wrong key is acknowledged",
        quirk: Some(Quirk::RemoteInvalidation),
        symptoms: &["ended SUCCESS"],
        cases: &["extended::windows::a_send_that_invalidates_a_wrong_key_fails"],
    },
    Deviation {
        what: "invalidating a window that is not bound crashes the kernel",
        quirk: Some(Quirk::BadInvalidation),
        symptoms: &[],
        cases: &[],
    },
    Deviation {
        what: "a failed send does not wake a CQ that is armed for solicited completions",
        quirk: Some(Quirk::SolicitedFailure),
        symptoms: &[],
        cases: &[],
    },
    Deviation {
        what: "a request is never retried if a later one has a bad buffer",
        quirk: Some(Quirk::FaultBehindRetry),
        symptoms: &[],
        cases: &[],
    },
    Deviation { what: "a `retry_cnt` of 7 never runs out", quirk: None, symptoms: &[], cases: &[] },
];

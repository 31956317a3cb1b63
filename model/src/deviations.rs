//! The known ways in which Soft-RoCE departs from the specification or the man pages.
//!
//! The models and the conformance suite share this table. It is in this crate because applications
//! link this crate, and must not get the suite with it.

use std::sync::LazyLock;

use softverbs_api::DeviceAttr;

use crate::quirk::Quirk;

/// A known fault of Soft-RoCE. On that device, the models skip the steps that would show it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Deviation {
    /// What Soft-RoCE does.
    pub what: &'static str,
    kernels: Kernels,
    /// What the models avoid because of it. This is `None` if no step would show it.
    pub(crate) quirk: Option<Quirk>,
    /// The failures that it causes, each as the whole first line of the failure's message.
    /// If there is none, a race decides the outcome, and the suite does not run its cases.
    #[doc(hidden)]
    pub symptoms: &'static [&'static str],
    /// The names of the conformance cases that it fails.
    #[doc(hidden)]
    pub cases: &'static [&'static str],
}

/// Which of the two tested kernels have a deviation.
#[derive(Clone, Copy, Debug)]
enum Kernels {
    Both,
    Only6_1,
    Only6_12,
}

impl Kernels {
    /// Returns whether a kernel with this `uname -r` may have the deviation. A version between the
    /// two tested ones, or one that cannot be parsed, may have the deviations of either.
    fn include(self, release: &str) -> bool {
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
        let (Some(Ok(major)), Some(Ok(minor))) = (numbers.next(), numbers.next()) else {
            return true;
        };
        match self {
            Self::Both => true,
            Self::Only6_1 => (major, minor) < (6, 12),
            Self::Only6_12 => (major, minor) > (6, 1),
        }
    }
}

impl Deviation {
    /// Returns the deviations of a real device under the running kernel.
    #[doc(hidden)]
    pub fn of_hardware(attr: &DeviceAttr) -> &'static [Self] {
        static OF_THIS_KERNEL: LazyLock<Vec<Deviation>> = LazyLock::new(|| {
            let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
            SOFT_ROCE_DEVIATIONS.iter().filter(|it| it.kernels.include(&release)).copied().collect()
        });
        if attr.vendor_id == SOFT_ROCE_VENDOR { &OF_THIS_KERNEL } else { &[] }
    }

    /// Returns the tested Linux versions that have the deviation, as the manual lists them.
    #[doc(hidden)]
    pub fn kernels(&self) -> &'static str {
        match self.kernels {
            Kernels::Both => "6.1, 6.12",
            Kernels::Only6_1 => "6.1",
            Kernels::Only6_12 => "6.12",
        }
    }
}

/// The vendor number that Soft-RoCE reports, which no vendor owns.
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

/// The deviations of Soft-RoCE in Linux 6.1 and 6.12. `docs/fidelity.md` has the evidence for each.
pub const SOFT_ROCE_DEVIATIONS: &[Deviation] = &[
    Deviation {
        what: "a buffer with a wrong key, PD or right completes with LOC_QP_OP_ERR",
        kernels: Kernels::Only6_1,
        quirk: Some(Quirk::LocalFault),
        symptoms: &["a send ended LOC_QP_OP_ERR; wanted LOC_PROT_ERR"],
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
        what: "a request that fails before it is sent completes with WR_FLUSH_ERR",
        kernels: Kernels::Only6_12,
        quirk: Some(Quirk::LocalFault),
        symptoms: &[
            "a send ended WR_FLUSH_ERR; wanted LOC_PROT_ERR",
            "a send ended WR_FLUSH_ERR; wanted LOC_QP_OP_ERR",
            "a send ended WR_FLUSH_ERR; wanted MW_BIND_ERR",
            "a send ended WR_FLUSH_ERR; wanted MW_BIND_ERR or LOC_PROT_ERR or LOC_QP_OP_ERR",
        ],
        cases: &[
            "verbs::protection::a_wrong_lkey_is_refused",
            "verbs::protection::a_deregistered_lkey_is_refused",
            "verbs::protection::an_lkey_of_another_pd_is_refused",
            "verbs::protection::a_local_range_past_the_region_is_refused",
            "verbs::protection::a_local_range_before_the_region_is_refused",
            "verbs::protection::a_wrong_lkey_in_a_later_sge_is_refused",
            "verbs::protection::a_local_fault_spares_the_peer",
            "verbs::protection::a_send_whose_region_is_gone_fails",
            "verbs::flush::a_send_failure_flushes_receives",
            "verbs::states::uc_survives_a_send_failure_in_sqe",
            "verbs::states::ud_survives_a_send_failure_in_sqe",
            "verbs::transitions::uc_from_sqe",
            "verbs::transitions::ud_from_sqe",
            "verbs::uc::it_has_no_reads",
            "verbs::uc::it_has_no_atomics",
            "verbs::ud::it_has_no_writes_or_reads",
            "extended::windows::type_2_is_not_bound_twice",
            "extended::windows::type_1_cannot_be_invalidated",
            "extended::windows::the_region_must_allow_binding",
            "extended::windows::a_writable_window_needs_local_write",
            "extended::windows::a_window_must_lie_within_its_region",
            "extended::windows::a_window_must_be_in_the_pd_of_its_qp",
            "safe::lifetimes::a_buffer_of_another_pd_fails_on_the_device",
        ],
    },
    Deviation {
        what: "a receive that cannot take its message completes with LOC_QP_OP_ERR",
        kernels: Kernels::Both,
        quirk: Some(Quirk::ReceiveFault),
        symptoms: &[
            "a receive ended LOC_QP_OP_ERR; wanted LOC_PROT_ERR",
            "a receive ended LOC_QP_OP_ERR; wanted LOC_LEN_ERR",
        ],
        cases: &[
            "verbs::protection::a_receive_with_a_wrong_lkey_fails_both_ends",
            "verbs::protection::a_receive_needs_local_write",
            "verbs::protection::a_receive_past_its_region_fails_both_ends",
            "verbs::protection::a_receive_of_another_pd_fails_both_ends",
            "verbs::protection::a_receive_whose_region_is_gone_fails_both_ends",
            "verbs::send::a_receive_that_is_too_short_fails_both_ends",
            "verbs::send::a_receive_that_ends_in_a_later_packet_fails_both_ends",
            "verbs::uc::a_short_receive_fails_only_the_receiver",
        ],
    },
    Deviation {
        what: "a datagram that is too long fails its receive with LOC_QP_OP_ERR",
        kernels: Kernels::Only6_1,
        quirk: Some(Quirk::ReceiveFault),
        symptoms: &["a receive ended LOC_QP_OP_ERR; wanted LOC_LEN_ERR or SUCCESS"],
        cases: &["verbs::ud::a_receive_without_room_for_the_grh_fails"],
    },
    Deviation {
        what: "a send that is too long for its receive completes with REM_OP_ERR",
        kernels: Kernels::Both,
        quirk: Some(Quirk::ReceiveFault),
        symptoms: &["a send ended REM_OP_ERR; wanted REM_INV_REQ_ERR"],
        cases: &[
            "verbs::send::a_receive_that_is_too_short_fails_both_ends",
            "verbs::send::a_receive_that_ends_in_a_later_packet_fails_both_ends",
        ],
    },
    Deviation {
        what: "a send failure takes a UC or UD QP to ERR",
        kernels: Kernels::Both,
        quirk: Some(Quirk::SendQueueError),
        symptoms: &["the QP is in ERR; wanted SQE"],
        cases: &[
            "verbs::states::uc_survives_a_send_failure_in_sqe",
            "verbs::states::ud_survives_a_send_failure_in_sqe",
            "verbs::transitions::uc_from_sqe",
            "verbs::transitions::ud_from_sqe",
        ],
    },
    Deviation {
        what: "it raises no QP_ACCESS_ERR, QP_REQ_ERR or COMM_EST",
        kernels: Kernels::Both,
        quirk: Some(Quirk::QpEvents),
        symptoms: &[
            "the event QP_ACCESS_ERR never came",
            "the event QP_REQ_ERR never came",
            "the event COMM_EST never came",
        ],
        cases: &[
            "verbs::protection::an_access_fault_raises_an_event_at_the_responder",
            "verbs::protection::a_right_that_the_qp_lacks_raises_an_event_at_the_responder",
            "verbs::states::the_first_packet_in_rtr_raises_comm_est",
        ],
    },
    Deviation {
        what: "it raises no QP_LAST_WQE_REACHED",
        kernels: Kernels::Only6_1,
        quirk: Some(Quirk::QpEvents),
        symptoms: &["the event QP_LAST_WQE_REACHED never came"],
        cases: &[
            "extended::srq::a_qp_in_error_raises_last_wqe_reached",
            "safe::shared_queues::a_failed_qp_reports_its_last_wqe",
        ],
    },
    Deviation {
        what: "it raises SQ_DRAINED unasked",
        kernels: Kernels::Both,
        quirk: Some(Quirk::QpEvents),
        symptoms: &["the event SQ_DRAINED came unasked"],
        cases: &["verbs::states::drained_is_reported_only_on_request"],
    },
    Deviation {
        what: "a send that waits out an RNR NAK may count as drained",
        kernels: Kernels::Both,
        quirk: Some(Quirk::Draining),
        symptoms: &[],
        cases: &["verbs::states::sqd_finishes_a_started_send_first"],
    },
    Deviation {
        what: "a send posted in SQD does not start at the move to RTS",
        kernels: Kernels::Both,
        quirk: Some(Quirk::PostInSqd),
        symptoms: &["the completion of send 1 never came"],
        cases: &["verbs::states::sqd_holds_new_sends_until_rts"],
    },
    Deviation {
        what: "a receive posted in ERR is not flushed",
        kernels: Kernels::Both,
        quirk: Some(Quirk::PostInError),
        symptoms: &["the completion of receive 2 never came"],
        cases: &["verbs::flush::a_receive_posted_in_error_flushes"],
    },
    Deviation {
        what: "a send slot is free as soon as its request is acknowledged",
        kernels: Kernels::Both,
        quirk: Some(Quirk::FullQueue),
        symptoms: &["the call succeeded; wanted ENOMEM"],
        cases: &[
            "verbs::post::unsignalled_requests_fill_the_queue",
            "verbs::post::a_send_slot_frees_only_when_polled",
        ],
    },
    Deviation {
        what: "creating a QP or SRQ reports the depth asked for, not the depth given",
        kernels: Kernels::Only6_1,
        quirk: None,
        symptoms: &[
            "the QP was made with depths (20, 9), but it has (31, 15)",
            "the SRQ was made with size 8, but it holds 15",
        ],
        cases: &[
            "verbs::qp::creating_and_querying_report_the_same_depths",
            "extended::srq::creating_and_querying_report_the_same_size",
        ],
    },
    Deviation {
        what: "a modify takes a P_Key index or a responder depth over the device's limit",
        kernels: Kernels::Both,
        quirk: Some(Quirk::UncheckedValue),
        symptoms: &["the call succeeded; wanted EINVAL"],
        cases: &[
            "verbs::modify::a_pkey_index_out_of_range_is_refused",
            "verbs::modify::a_responder_depth_over_the_limit_is_refused",
        ],
    },
    Deviation {
        what: "a Q_Key with the top bit set is sent as it is",
        kernels: Kernels::Both,
        quirk: Some(Quirk::OwnQkey),
        symptoms: &["the completion of receive 1 never came"],
        cases: &["verbs::ud::a_qkey_with_the_top_bit_means_the_senders_own"],
    },
    Deviation {
        what: "an SRQ's buffers are checked against the QP's PD",
        kernels: Kernels::Both,
        quirk: None,
        symptoms: &["a send ended REM_OP_ERR; wanted SUCCESS"],
        cases: &["extended::srq::its_buffers_belong_to_its_own_pd"],
    },
    Deviation {
        what: "an extended QP miscounts the length of a list of SGEs",
        kernels: Kernels::Both,
        quirk: Some(Quirk::ExtendedList),
        symptoms: &["the write placed 4 of 5000 bytes"],
        cases: &["extended::qp::a_write_is_gathered"],
    },
    Deviation {
        what: "its library offers the atomic write, which the kernel lacks",
        kernels: Kernels::Only6_1,
        quirk: None,
        symptoms: &[
            "a send ended LOC_QP_OP_ERR; wanted SUCCESS",
            "a send ended LOC_QP_OP_ERR; wanted REM_INV_REQ_ERR",
            "a send ended LOC_QP_OP_ERR; wanted REM_ACCESS_ERR",
            "a send ended LOC_QP_OP_ERR; wanted REM_INV_REQ_ERR or REM_ACCESS_ERR",
        ],
        cases: &[
            "extended::qp::an_atomic_write_lands",
            "extended::qp::an_atomic_write_needs_alignment",
            "extended::qp::an_atomic_write_needs_the_right_to_write",
            "extended::qp::an_atomic_write_needs_the_right_of_the_qp",
            "extended::qp::an_atomic_write_stays_within_its_region",
            "extended::qp::an_atomic_write_follows_the_write_before_it",
            "extended::qp::an_atomic_write_uses_no_receive",
            "extended::qp::a_duplicate_atomic_write_is_not_applied_again",
            "safe::extended::an_extended_qp_writes_atomically",
        ],
    },
    Deviation {
        what: "a request is never retried if an atomic write follows it",
        kernels: Kernels::Only6_1,
        quirk: None,
        symptoms: &["the completion of send 1 never came"],
        cases: &["extended::qp::an_atomic_write_is_retried"],
    },
    Deviation {
        what: "an atomic write that is retried goes to address 0",
        kernels: Kernels::Only6_12,
        quirk: None,
        symptoms: &["a send ended REM_ACCESS_ERR; wanted SUCCESS"],
        cases: &["extended::qp::an_atomic_write_is_retried"],
    },
    Deviation {
        what: "a window opens the whole of its region",
        kernels: Kernels::Both,
        quirk: Some(Quirk::OutsideWindow),
        symptoms: &["a send ended SUCCESS; wanted REM_ACCESS_ERR"],
        cases: &["extended::windows::a_window_ends_where_it_was_bound"],
    },
    Deviation {
        what: "a receive that invalidated a key has flag 0x4",
        kernels: Kernels::Both,
        quirk: Some(Quirk::RemoteInvalidation),
        symptoms: &["the flags are 0x4; wanted WITH_INV", "the receive names no invalidated key"],
        cases: &[
            "extended::windows::a_receive_says_that_it_invalidated",
            "safe::regions::a_send_invalidates_a_window",
        ],
    },
    Deviation {
        what: "invalidating a window that is not bound crashes the kernel",
        kernels: Kernels::Both,
        quirk: Some(Quirk::BadInvalidation),
        symptoms: &[],
        cases: &[],
    },
    Deviation {
        what: "a failed send does not wake a CQ that is armed for solicited completions",
        kernels: Kernels::Both,
        quirk: Some(Quirk::SolicitedFailure),
        symptoms: &[],
        cases: &[],
    },
    Deviation {
        what: "a flushed receive does not wake a CQ that is armed for solicited completions",
        kernels: Kernels::Only6_12,
        quirk: Some(Quirk::SolicitedFlush),
        symptoms: &["the CQ event never came"],
        cases: &["verbs::channel::a_failure_counts_as_solicited"],
    },
    Deviation {
        what: "a request is never retried if a later one has a bad buffer",
        kernels: Kernels::Both,
        quirk: Some(Quirk::FaultBehindRetry),
        symptoms: &[],
        cases: &[],
    },
    Deviation {
        what: "a modify that leaves out the state takes attributes that the state forbids",
        kernels: Kernels::Only6_12,
        quirk: Some(Quirk::IllegalMaskWithoutState),
        symptoms: &[],
        cases: &[],
    },
    Deviation {
        what: "a QP whose send queue has wrapped around never drains in SQD",
        kernels: Kernels::Only6_12,
        quirk: Some(Quirk::DrainAfterWrap),
        symptoms: &[],
        cases: &[],
    },
    Deviation {
        what: "a `retry_cnt` of 7 never runs out",
        kernels: Kernels::Both,
        quirk: None,
        symptoms: &[],
        cases: &[],
    },
];

#[cfg(test)]
mod tests {
    use super::Kernels::{Both, Only6_1, Only6_12};

    #[test]
    fn a_tested_kernel_has_only_its_own_deviations() {
        let included = |release| [Both, Only6_1, Only6_12].map(|kernels| kernels.include(release));
        for old in ["5.15.0-91-generic", "6.1.0-59-amd64\n"] {
            assert_eq!(included(old), [true, true, false], "{old}");
        }
        for new in ["6.12.122+deb12-amd64\n", "6.12-rc1", "7.0.1"] {
            assert_eq!(included(new), [true, false, true], "{new}");
        }
        for untested in ["6.2.0", "6.8.0-45-generic", "", "six"] {
            assert_eq!(included(untested), [true; 3], "{untested}");
        }
    }
}

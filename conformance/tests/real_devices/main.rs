//! The suite accepts from a real device what its driver is known to do, and not from the emulator.

mod stand_in;

use std::sync::Arc;

use softverbs::sim::Network;
use softverbs_api::Access;
use softverbs_conformance::{Host, Outcome, Rig, cases};

use self::stand_in::Behaviour::{self, *};
use self::stand_in::StandIn;

/// Runs the case `name` on two stand-ins that give `backend` as their name.
fn run(behaviour: Behaviour, backend: &'static str, name: &str) -> Outcome {
    let case = cases().find(|case| case.name() == name).unwrap_or_else(|| panic!("no {name}"));
    let (network, state) = (Network::builder().memory(), Arc::default());
    let host = || {
        let (inner, state) = (network.host().unwrap().provider().clone(), Arc::clone(&state));
        Host::new(Arc::new(StandIn { inner, behaviour, backend, state }), None).unwrap()
    };
    case.run(&Rig::new(host(), host()))
}

#[track_caller]
fn passes_on_hardware(behaviour: Behaviour, names: &[&str]) {
    for name in names {
        assert_eq!(run(behaviour, "hw", name), Outcome::Passed, "{name}");
    }
}

#[track_caller]
fn is_skipped_on_hardware(behaviour: Behaviour, names: &[&str], reason: &str) {
    for name in names {
        let outcome = run(behaviour, "hw", name);
        assert!(
            matches!(&outcome, Outcome::Skipped(why) if why.contains(reason)),
            "{name}: {outcome:?}"
        );
    }
}

#[track_caller]
fn fails(behaviour: Behaviour, backend: &'static str, names: &[&str], reason: &str) {
    for name in names {
        let outcome = run(behaviour, backend, name);
        assert!(
            matches!(&outcome, Outcome::Failed(why) if why.contains(reason)),
            "{name}: {outcome:?}"
        );
    }
}

/// Requires that the cases pass on a real device, and fail for `reason` on the emulator.
#[track_caller]
fn only_hardware_may(behaviour: Behaviour, names: &[&str], reason: &str) {
    passes_on_hardware(behaviour, names);
    fails(behaviour, "memory", names, reason);
}

const SQD_CASES: &[&str] = &[
    "verbs::states::sqd_holds_new_sends_until_rts",
    "verbs::states::sqd_still_receives",
    "verbs::states::attributes_changed_in_sqd_apply_in_rts",
    "verbs::states::an_idle_queue_reports_that_it_has_drained",
    "verbs::states::drained_is_reported_only_on_request",
    "verbs::states::sqd_finishes_a_started_send_first",
];

#[test]
fn a_device_may_refuse_sqd() {
    let every_state = [
        "verbs::transitions::rc",
        "verbs::transitions::uc",
        "verbs::transitions::ud",
        "verbs::qp::it_is_destroyed_in_every_state",
    ];
    only_hardware_may(RefusesSqd(libc::EINVAL), &every_state, "modify_qp");
    is_skipped_on_hardware(RefusesSqd(libc::EINVAL), SQD_CASES, "refuses the SQD state");
    fails(RefusesSqd(libc::EINVAL), "memory", SQD_CASES, "modify_qp");
    fails(RefusesSqd(libc::EIO), "hw", SQD_CASES, "wanted EINVAL or EOPNOTSUPP");
}

#[test]
fn a_post_in_too_early_a_state_may_give_enomem_or_be_ignored() {
    let send = "verbs::states::nothing_is_sent_before_rts";
    only_hardware_may(RefusesEarlySend(libc::ENOMEM), &[send], "gave ENOMEM");
    fails(RefusesEarlySend(libc::EBUSY), "hw", &[send], "gave EBUSY");
    let both = [send, "verbs::states::nothing_is_received_in_reset"];
    only_hardware_may(IgnoresEarlyPost, &both, "the call succeeded");
}

#[test]
fn only_the_rights_that_need_a_responder_depth_may_be_hidden() {
    let names = [
        "verbs::modify::rc_reports_what_was_set",
        "extended::qp::each_transport_reports_what_was_set",
    ];
    only_hardware_may(HidesRights(Access::REMOTE_READ | Access::REMOTE_ATOMIC), &names, "access");
    fails(HidesRights(Access::REMOTE_WRITE), "hw", &names, "access");
}

#[test]
fn a_query_may_overstate_an_srq_but_creation_must_be_exact() {
    let same_size = "extended::srq::creating_and_querying_report_the_same_size";
    only_hardware_may(OverstatesSrq, &[same_size], "max_wr: 17");
    let full = "extended::srq::a_full_srq_names_the_request_that_did_not_fit";
    only_hardware_may(OverstatesSrq, &[full], "it holds 8");
    fails(UnderstatesSrq, "hw", &[same_size], "made with size 7, but it holds 8");
}

#[test]
fn a_key_may_be_used_again() {
    only_hardware_may(
        ReusesKeys,
        &["verbs::mr::a_new_region_does_not_revive_an_old_key"],
        "ended SUCCESS",
    );
}

#[test]
fn an_atomic_may_ignore_the_length_of_its_buffer() {
    only_hardware_may(
        ForcesAtomicLength,
        &["verbs::atomic::a_short_result_buffer_fails"],
        "ended SUCCESS",
    );
}

#[test]
fn a_bind_may_reach_past_its_region() {
    only_hardware_may(
        TakesAnyBind,
        &["extended::windows::a_window_must_lie_within_its_region"],
        "ended SUCCESS",
    );
}

#[test]
fn prefetching_a_plain_region_may_give_enoent() {
    only_hardware_may(
        PrefetchFindsNoRegion,
        &["extended::odp::prefetching_needs_a_sound_range_on_demand"],
        "No such file",
    );
}

#[test]
fn an_infiniband_address_handle_need_not_hold_its_pd() {
    is_skipped_on_hardware(InfiniBand, &["verbs::device::a_pd_with_an_ah_is_busy"], "Ethernet");
}

#[test]
fn a_datagram_that_is_too_long_may_be_dropped() {
    only_hardware_may(
        DropsLongDatagram,
        &["verbs::ud::a_receive_without_room_for_the_grh_fails"],
        "ended SUCCESS",
    );
}

#[test]
fn a_responder_may_serve_more_reads_than_its_depth() {
    only_hardware_may(
        ServesExtraReads,
        &["verbs::rdma::more_reads_than_the_responder_serves_fail"],
        "the first failure",
    );
}

#[test]
fn a_send_that_invalidates_a_wrong_key_may_be_acknowledged() {
    only_hardware_may(
        AcknowledgesBadSend,
        &["extended::windows::a_send_that_invalidates_a_wrong_key_fails"],
        "ended SUCCESS",
    );
}

#[test]
fn a_bad_receive_is_too_long_to_arrive_in_its_completion() {
    let names = [
        "verbs::protection::a_receive_with_a_wrong_lkey_fails_both_ends",
        "verbs::protection::a_receive_needs_local_write",
        "verbs::protection::a_receive_past_its_region_fails_both_ends",
        "verbs::protection::a_receive_of_another_pd_fails_both_ends",
        "verbs::protection::a_receive_whose_region_is_gone_fails_both_ends",
        "verbs::send::a_receive_that_is_too_short_fails_both_ends",
        "verbs::uc::a_short_receive_fails_only_the_receiver",
        "extended::odp::an_inaccessible_receive_fails",
    ];
    passes_on_hardware(ScattersToCqe, &names);
}

#[test]
fn a_port_need_not_receive_its_own_frames() {
    let names = [
        "extended::raw_packet::rules_match_on_udp",
        "safe::extended::a_flow_steers_frames_until_it_is_dropped",
    ];
    is_skipped_on_hardware(LoopsNoFrameBack, &names, "frames that it sends");
}

#[test]
fn frames_are_not_sent_from_shared_memory() {
    let names = [
        "extended::raw_packet::a_hundred_frames_arrive_whole",
        "safe::extended::a_flow_steers_frames_until_it_is_dropped",
    ];
    passes_on_hardware(RefusesSharedSend, &names);
}

#[test]
fn a_case_is_skipped_if_the_backend_refuses_its_shared_memory() {
    for behaviour in [RefusesSharedSend, RefusesSharedReceive] {
        let names = ["verbs::send::a_megabyte_arrives"];
        is_skipped_on_hardware(behaviour, &names, "the stand-in refuses it");
        fails(behaviour, "memory", &names, "the stand-in refuses it");
    }
}

#[test]
fn an_extended_qp_may_post_part_of_a_list() {
    let names = ["extended::qp::a_list_is_posted_whole_or_not_at_all"];
    only_hardware_may(PostsListInPart, &names, "the first request that was not posted");
}

#[test]
fn an_iwarp_port_is_not_checked() {
    is_skipped_on_hardware(Iwarp, &["verbs::device::pds_are_distinct"], "RoCE or an InfiniBand");
}

#[test]
fn a_device_without_uc_is_still_checked_on_rc_and_ud() {
    let names = [
        "verbs::cq::one_cq_serves_several_qps",
        "verbs::flush::receives_flush_in_order",
        "verbs::flush::a_send_posted_in_error_flushes",
        "verbs::post::only_signalled_requests_complete",
        "verbs::post::inline_data_needs_no_key",
        "verbs::qp::two_qps_of_one_context_connect",
        "extended::qp::each_transport_carries_messages",
        "safe::posting::uc_and_ud_come_up_without_the_cm",
    ];
    passes_on_hardware(HasFewFeatures, &names);
    is_skipped_on_hardware(HasFewFeatures, &["verbs::uc::a_write_lands"], "UC");
}

#[test]
fn a_scenario_is_skipped_for_a_feature_that_the_device_lacks() {
    is_skipped_on_hardware(HasFewFeatures, &["scenarios::short::short_path_one_sided"], "atomics");
    let multicast = [
        "scenarios::datagram::multicast_join_and_leave",
        "scenarios::datagram::multicast_send_only_join",
    ];
    is_skipped_on_hardware(HasFewFeatures, &multicast, "multicast");
}

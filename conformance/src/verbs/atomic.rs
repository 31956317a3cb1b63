//! Cases for compare-and-swap and fetch-and-add.

use crate::support::*;

cases![
    fetch_add_returns_the_old_value,
    fetch_add_wraps,
    compare_swap_swaps_on_a_match,
    compare_swap_leaves_a_mismatch,
    a_misaligned_target_is_invalid,
    the_result_buffer_may_be_misaligned,
    a_short_result_buffer_fails,
    adds_from_several_qps_lose_nothing,
    an_atomic_sees_the_write_before_it,
];

/// Returns a connected pair with `value` in the second word of the responder's buffer.
fn pair_with_word(rig: &Rig, value: u64) -> (End, End) {
    need_atomics(rig);
    let (a, b) = rig.pair(RC);
    b.mr.write(8, &value.to_ne_bytes());
    (a, b)
}

fn fetch_add_returns_the_old_value(rig: &Rig) {
    let (a, b) = pair_with_word(rig, 0x0102_0304_ffff_ffff);
    let wc = a.run(SendOp::FetchAdd(b.mr.remote(8), 2), &[a.mr.sge(0, 8)]);
    assert_eq!((wc.opcode, wc.byte_len), (WcOpcode::FETCH_ADD, 8));
    assert_eq!((a.mr.word(0), b.mr.word(8)), (0x0102_0304_ffff_ffff, 0x0102_0305_0000_0001));
}

fn fetch_add_wraps(rig: &Rig) {
    let (a, b) = pair_with_word(rig, 5);
    a.run(SendOp::FetchAdd(b.mr.remote(8), u64::MAX), &[a.mr.sge(0, 8)]);
    assert_eq!([0, 8, 16].map(|at| b.mr.word(at)), [0, 4, 0]);
}

/// Runs a compare-and-swap with `compare` on a word that holds 7, and returns the word's new value.
fn after_swap(rig: &Rig, compare: u64) -> u64 {
    let (a, b) = pair_with_word(rig, 7);
    let op = SendOp::CompareSwap { remote: b.mr.remote(8), compare, swap: 1 << 60 };
    let wc = a.run(op, &[a.mr.sge(0, 8)]);
    assert_eq!((wc.opcode, wc.byte_len, a.mr.word(0)), (WcOpcode::COMP_SWAP, 8, 7));
    b.mr.word(8)
}

fn compare_swap_swaps_on_a_match(rig: &Rig) {
    assert_eq!(after_swap(rig, 7), 1 << 60);
}

fn compare_swap_leaves_a_mismatch(rig: &Rig) {
    assert_eq!(after_swap(rig, 7 | 1 << 40), 7);
}

fn a_misaligned_target_is_invalid(rig: &Rig) {
    let (a, b) = pair_with_word(rig, 0);
    match a.try_post(&[a.wr(1, SendOp::FetchAdd(b.mr.remote(4), 1), &[a.mr.sge(0, 8)])]) {
        Ok(()) => _ = a.send_ends(1, &[WcStatus::REM_INV_REQ_ERR]),
        refusal => refused(refusal, &[EINVAL]),
    }
    b.mr.untouched(0, 16);
}

fn the_result_buffer_may_be_misaligned(rig: &Rig) {
    let (a, b) = pair_with_word(rig, u64::MAX - 1);
    a.run(SendOp::FetchAdd(b.mr.remote(8), 0), &[a.mr.sge(3, 8)]);
    assert_eq!(a.mr.word(3), u64::MAX - 1);
}

/// mlx5 ignores the length of the entry, and stores all eight bytes (`set_data_ptr_seg_atomic`).
fn a_short_result_buffer_fails(rig: &Rig) {
    let (a, b) = pair_with_word(rig, u64::MAX);
    let statuses = rig.a.accepted(&[WcStatus::LOC_LEN_ERR], &[WcStatus::SUCCESS]);
    match a.try_post(&[a.wr(1, SendOp::FetchAdd(b.mr.remote(8), 0), &[a.mr.sge(0, 4)])]) {
        Ok(()) if a.send_ends(1, &statuses).status == WcStatus::SUCCESS => {
            return assert_eq!([a.mr.word(0), a.mr.word(8)], [u64::MAX, 0]);
        }
        Ok(()) => {}
        refusal => refused(refusal, &[EINVAL]),
    }
    a.mr.untouched(4, 4);
}

fn adds_from_several_qps_lose_nothing(rig: &Rig) {
    let (first, b) = pair_with_word(rig, 0);
    let others = [(); 3].map(|()| rig.pair_into(&b.dev, RC, |desc| desc));
    let ends = [&first, &others[0].0, &others[1].0, &others[2].0];
    for id in 0..25 {
        let add = SendOp::FetchAdd(b.mr.remote(8), 1);
        ends.iter().for_each(|end| end.post(id, add, &[end.mr.sge(8 * id as usize, 8)]));
    }
    let fetched = |end: &End, id: u64| end.mr.word(8 * end.sent(id).wr_id as usize);
    let mut seen = Vec::from_iter((0..25).flat_map(|id| ends.map(|end| fetched(end, id))));
    seen.sort_unstable();
    assert_eq!((seen, b.mr.word(8)), (Vec::from_iter(0..100), 100));
}

fn an_atomic_sees_the_write_before_it(rig: &Rig) {
    let (a, b) = pair_with_word(rig, 0);
    a.mr.write(0, &40u64.to_ne_bytes());
    a.post(1, SendOp::Write(b.mr.remote(8)), &[a.mr.sge(0, 8)]);
    a.post(2, SendOp::FetchAdd(b.mr.remote(8), 2), &[a.mr.sge(8, 8)]);
    a.sent(1);
    a.sent(2);
    assert_eq!((a.mr.word(8), b.mr.word(8)), (40, 42));
}

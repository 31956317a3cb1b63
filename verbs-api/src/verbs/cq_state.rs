//! What a CQ keeps between polls.
//!
//! A poll normally hands the device's completions straight to its caller. Two things take
//! completions from the device on behalf of others: the task that serves submissions, and the drain
//! of a QP. The completions that they do not want go to the backlog, from which polls take first.

use std::collections::VecDeque;

use super::shared_wr_table::WrTableCache;
#[cfg(feature = "tokio")]
use super::submission::Slots;
use super::wr_table::{Entry, SLOT_BITS};
use super::{Completion, Context};
use crate::raw::Wc;

/// A completion from the backlog, after the unsignalled sends that it ends.
pub(super) type Unpolled = (Vec<Entry>, Completion);

#[derive(Default)]
pub(super) struct CqState {
    pub tables: WrTableCache,
    /// The completions that have left the device and have not been polled, oldest first. Each has
    /// the id of its request's table, and the number of its entries in `unsignaled`.
    backlog: VecDeque<(u64, usize, Completion)>,
    /// The unsignalled sends that the backlog's completions end, in the same order. They are kept
    /// until their completion is polled, because a reset must return them until then.
    unsignaled: VecDeque<Entry>,
    #[cfg(feature = "tokio")]
    pub submissions: Slots,
    /// The number of completions taken since the device's CQ was last found empty.
    run: u64,
    longest_run: u64,
}

impl CqState {
    /// Records that a poll of the device for `wanted` completions got `taken`.
    #[inline]
    pub fn count(&mut self, taken: usize, wanted: usize) {
        self.run += taken as u64;
        if taken < wanted {
            self.longest_run = self.longest_run.max(std::mem::take(&mut self.run));
        }
    }

    /// Returns whether the device's CQ may ever have held `capacity` completions at once.
    pub fn may_have_filled(&self, capacity: u32) -> bool {
        self.longest_run.max(self.run) >= capacity.into()
    }

    /// Returns whether the device's completions must go through [`sort`](Self::sort).
    #[inline]
    pub fn must_sort(&self) -> bool {
        #[cfg(feature = "tokio")]
        if self.submissions.any_in_flight() {
            return true;
        }
        !self.backlog.is_empty()
    }

    /// Gives each of `wcs` to its submission, or else adds it to the backlog.
    pub fn sort(&mut self, context: &Context, wcs: &[Wc], timestamps: bool) {
        for wc in wcs {
            let before = self.unsignaled.len();
            let keep = |earlier| self.unsignaled.push_back(earlier);
            let Some(entry) = self.tables.complete_with(context, wc.wr_id, keep) else { continue };
            #[cfg(feature = "tokio")]
            if let Some(slot) = entry.submission {
                self.unsignaled.truncate(before);
                self.submissions.finish(slot, Completion::new(context, wc, timestamps, entry));
                continue;
            }
            let completion = Completion::new(context, wc, timestamps, entry);
            self.backlog.push_back((
                wc.wr_id >> SLOT_BITS,
                self.unsignaled.len() - before,
                completion,
            ));
        }
    }

    pub fn backlog_len(&self) -> usize {
        self.backlog.len()
    }

    /// Removes the oldest completion from the backlog.
    pub fn pop(&mut self) -> Option<Completion> {
        let (_, unsignaled, completion) = self.backlog.pop_front()?;
        self.unsignaled.drain(..unsignaled);
        Some(completion)
    }

    /// Moves the completions that `pick` accepts from the backlog to `out`, in their order. `pick`
    /// also gets the id of the request's table.
    pub fn extract(&mut self, out: &mut Vec<Unpolled>, pick: impl Fn(u64, &Completion) -> bool) {
        for _ in 0..self.backlog.len() {
            match self.backlog.pop_front() {
                Some((table, unsignaled, completion)) if pick(table, &completion) => {
                    out.push((self.unsignaled.drain(..unsignaled).collect(), completion));
                }
                Some(other) => {
                    self.unsignaled.rotate_left(other.1);
                    self.backlog.push_back(other);
                }
                None => break,
            }
        }
    }
}

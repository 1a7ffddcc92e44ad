//! What a primary has yet to copy to a backup that lacks it.
//!
//! A bucket is copied between two of its rounds, and followed from then on, so training never stops for
//! it. A table goes in pieces, with rounds in between.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use gradmill_proto::data::BucketId;

/// Enough to keep a link busy, and few enough that a round does not wait long behind them.
const COPIES_AT_ONCE: usize = 4;

const ALL_ROWS: Range<usize> = 0..usize::MAX;

#[derive(Debug, Default)]
pub(crate) struct Copying {
    /// The keys and slices of which the backup knows nothing yet. Their rounds commit without it.
    pub(crate) unknown: BTreeSet<BucketId>,
    queue: VecDeque<(BucketId, Range<usize>)>,
    under_way: usize,
    /// Whether the scheduler has yet to hear that the backup is whole.
    pub(crate) is_owed: bool,
}

impl Copying {
    /// For a backup that has nothing.
    pub(crate) fn of_all(unknown: BTreeSet<BucketId>) -> Self {
        let queue = unknown.iter().map(|&id| (id, ALL_ROWS)).collect();
        Self { unknown, queue, is_owed: true, ..Self::default() }
    }

    pub(crate) fn loaded(&mut self, id: BucketId) {
        self.queue.push_back((id, ALL_ROWS));
    }

    /// What is to be copied next, if there is room for another copy.
    pub(crate) fn next(&self) -> Option<(BucketId, Range<usize>)> {
        self.queue.front().filter(|_| self.under_way < COPIES_AT_ONCE).cloned()
    }

    /// Call once that has been started, or has turned out not to exist any more.
    pub(crate) fn pass(&mut self, is_started: bool) {
        self.queue.pop_front();
        self.under_way += usize::from(is_started);
    }

    /// The backup has one more copy. `rest` has the rows that it left out.
    pub(crate) fn confirmed(&mut self, id: BucketId, rest: Range<usize>) {
        self.under_way -= 1;
        self.queue.extend((!rest.is_empty()).then_some((id, rest)));
    }

    pub(crate) fn is_done(&self) -> bool {
        self.queue.is_empty() && self.under_way == 0
    }
}

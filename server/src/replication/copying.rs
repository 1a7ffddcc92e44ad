//! Tracks what a primary has yet to copy to a backup.
//!
//! A bucket is copied between two of its rounds, and the backup follows its log entries from then
//! on, so training never stops for a copy. A table is copied in pieces, with rounds in between.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use gradmill_proto::data::BucketId;

/// The most copies in flight. This is enough to keep a link busy, and few enough that a round does
/// not wait long behind them.
const COPIES_AT_ONCE: usize = 4;

const ALL_ROWS: Range<usize> = 0..usize::MAX;

#[derive(Debug, Default)]
pub(crate) struct CopyProgress {
    /// The buckets, one for each key, that the backup does not have yet. Their results are not
    /// logged to this backup.
    pub(crate) unknown: BTreeSet<BucketId>,
    /// The buckets that remain to be copied, each with the range of a table's cursors that is left.
    queue: VecDeque<(BucketId, Range<usize>)>,
    under_way: usize,
    /// Whether the scheduler must still be told, once the copying is done, that the backup is
    /// whole.
    pub(crate) must_report: bool,
}

impl CopyProgress {
    /// Plans the copies for an empty backup.
    pub(crate) fn for_empty_backup(unknown: BTreeSet<BucketId>) -> Self {
        let queue = unknown.iter().map(|&id| (id, ALL_ROWS)).collect();
        Self { unknown, queue, must_report: true, ..Self::default() }
    }

    /// Queues a bucket to be copied again, because a checkpoint has been loaded into it.
    pub(crate) fn loaded(&mut self, id: BucketId) {
        self.queue.push_back((id, ALL_ROWS));
    }

    /// Returns what is to be copied next, if there is room for another copy.
    pub(crate) fn peek(&self) -> Option<(BucketId, Range<usize>)> {
        self.queue.front().filter(|_| self.under_way < COPIES_AT_ONCE).cloned()
    }

    /// Removes the head of the queue, once its copy has started or its bucket has turned out not to
    /// exist any more.
    pub(crate) fn pop(&mut self, is_started: bool) {
        self.queue.pop_front();
        self.under_way += usize::from(is_started);
    }

    /// Records that the backup has confirmed a copy. `rest` is what remains to be copied of a
    /// table.
    pub(crate) fn confirmed(&mut self, id: BucketId, rest: Range<usize>) {
        self.under_way -= 1;
        if !rest.is_empty() {
            self.queue.push_back((id, rest));
        }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.queue.is_empty() && self.under_way == 0
    }
}

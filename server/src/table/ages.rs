//! Tracks when each row was last written, and keeps each partition's rows in a doubly linked list
//! in that order. Eviction then finds the oldest row without a search.

use bytemuck::{Pod, Zeroable};
use gradmill_common::storage::hints::prefetch;
use gradmill_common::table::{PARTITIONS, partition_of};

use super::addressing::{NONE, Slot};
use super::pages::Pages;

/// A row's stamp, and its neighbours in its partition's list.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(super) struct Age {
    stamp: u64,
    older: Slot,
    newer: Slot,
}

#[derive(Clone, Copy)]
struct AgeList {
    oldest: Slot,
    newest: Slot,
    len: u64,
}

const EMPTY: AgeList = AgeList { oldest: NONE, newest: NONE, len: 0 };

/// The ages of a table's rows.
///
/// Invariant: each list is ordered by stamp, and then by id. That holds because each change has a
/// higher stamp than all before it, and takes its ids in ascending order.
pub(super) struct Ages {
    /// One [`Age`] for each row, by slot.
    pub(super) pages: Pages,
    /// One list for each partition. This is `None` from when rows arrive out of order until they
    /// are [sorted](Self::sort).
    lists: Option<Box<[AgeList; PARTITIONS]>>,
}

impl Ages {
    pub(super) fn new(pages: Pages) -> Self {
        Self { pages, lists: Some(Box::new([EMPTY; PARTITIONS])) }
    }

    pub(super) fn stamp(&self, slot: Slot) -> u64 {
        self.pages.get_as::<Age>(slot).stamp
    }

    pub(super) fn prefetch(&self, slot: Slot) {
        prefetch(bytemuck::bytes_of(self.pages.get_as::<Age>(slot)));
    }

    /// Returns the slot of a partition's oldest row, and the partition's number of rows. Returns
    /// `None` if it has no rows, or if the rows are not sorted.
    pub(super) fn oldest(&self, partition: usize) -> Option<(Slot, u64)> {
        let AgeList { oldest, len, .. } = self.lists.as_ref()?[partition];
        (len > 0).then_some((oldest, len))
    }

    /// Adds a row that is in no list to its partition's list, as the newest.
    pub(super) fn append(&mut self, slot: Slot, id: u64, stamp: u64) {
        let partition = partition_of(id);
        let older = self.lists.as_ref().map_or(NONE, |lists| lists[partition].newest);
        *self.pages.get_mut_as(slot) = Age { stamp, older, newer: NONE };
        if let Some(lists) = &mut self.lists {
            lists[partition].len += 1;
            self.join(partition, older, slot);
            self.join(partition, slot, NONE);
        }
    }

    pub(super) fn unlink(&mut self, slot: Slot, id: u64) {
        if let Some(lists) = &mut self.lists {
            let partition = partition_of(id);
            let Age { older, newer, .. } = *self.pages.get_as(slot);
            lists[partition].len -= 1;
            self.join(partition, older, newer);
        }
    }

    /// Records that a row has moved from slot `from` to slot `to`. The row that was at `to` must
    /// have been unlinked.
    pub(super) fn move_row(&mut self, from: Slot, to: Slot, id: u64) {
        let age: Age = *self.pages.get_as(from);
        *self.pages.get_mut_as(to) = age;
        self.join(partition_of(id), age.older, to);
        self.join(partition_of(id), to, age.newer);
    }

    /// Drops the lists until the next [`sort`](Self::sort). Call this before adding rows from a
    /// checkpoint or a primary, which come in any order.
    pub(super) fn forget_order(&mut self) {
        self.lists = None;
    }

    /// Rebuilds the lists if they have been dropped. `ids` gives the id of every row, in slot
    /// order.
    pub(super) fn sort(&mut self, ids: impl Iterator<Item = u64>) {
        if self.lists.is_none() {
            let mut rows =
                Vec::from_iter(ids.zip(0..).map(|(id, slot)| (self.stamp(slot), id, slot)));
            rows.sort_unstable();
            self.lists = Some(Box::new([EMPTY; PARTITIONS]));
            for (stamp, id, slot) in rows {
                self.append(slot, id, stamp);
            }
        }
    }

    /// Makes two rows neighbours. `NONE` stands for an end of the list.
    fn join(&mut self, partition: usize, older: Slot, newer: Slot) {
        let Some(lists) = &mut self.lists else { return };
        match older {
            NONE => lists[partition].oldest = newer,
            _ => self.pages.get_mut_as::<Age>(older).newer = newer,
        }
        match newer {
            NONE => lists[partition].newest = older,
            _ => self.pages.get_mut_as::<Age>(newer).older = older,
        }
    }
}

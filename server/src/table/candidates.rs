//! Counts the rounds in which each candidate has been pushed, so that an id gets a row only after
//! `admit_after` of them.
//!
//! The counts are kept in a set-associative cache. A partition has a fixed number of sets of eight
//! entries, and an id hashes to one set. A new candidate evicts the entry of that set which has
//! gone longest without a push. An entry takes 4 bytes: a count, and a *tag* of 26 bits of the id's
//! hash. So about one new id in eight million starts from another id's count.

use std::ops::Range;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::storage::hints::prefetch;
use gradmill_common::table::{Retention, mix, partition_of};

use super::bits::Bits;
use super::pages::Pages;

/// Eight entries, the most recently pushed first. An entry with a count of 0 is free.
type Set = [u32; 8];

pub(super) const SET_BYTES: usize = size_of::<Set>();
const COUNT_MASK: u32 = (1 << Retention::COUNT_BITS) - 1;

pub(super) struct Candidates {
    admit_after: u32,
    partitions: Range<usize>,
    /// The number of sets in each partition. If it is 0, every id is admitted at once.
    sets: usize,
    pages: Pages,
    /// The sets that have changed since the latest save.
    changed: Bits,
}

impl Candidates {
    /// The sets have no memory yet, so call [`allocate`](Self::allocate) before any other use.
    pub(super) fn new(retention: &Retention, partitions: Range<usize>, pages: Pages) -> Self {
        let sets = retention.candidates_per_partition().div_ceil(Set::default().len());
        Self {
            admit_after: retention.admit_after.unwrap_or(1),
            partitions,
            sets,
            pages,
            changed: Bits::default(),
        }
    }

    pub(super) fn allocate(&mut self) -> Result<()> {
        self.pages.grow_to(self.sets * self.partitions.len())
    }

    pub(super) fn prefetch(&self, id: u64) {
        if let Some((set, _)) = self.locate(id) {
            prefetch(self.pages.get(set));
        }
    }

    /// Whether one more round with this id admits it.
    pub(super) fn is_due(&self, id: u64) -> bool {
        self.locate(id).is_none_or(|(set, tag)| {
            let set = self.pages.get_as::<Set>(set);
            position(set, tag).map_or(0, |at| set[at] & COUNT_MASK) + 1 >= self.admit_after
        })
    }

    /// Counts a round in which `id` was pushed and got no row.
    pub(super) fn count(&mut self, id: u64) {
        let Some((set, tag)) = self.locate(id) else { return };
        self.changed.insert(set);
        let set = self.pages.get_mut_as::<Set>(set);
        let known = position(set, tag);
        let rounds = known.map_or(0, |at| set[at] & COUNT_MASK);
        // Move the id's entry to the front. A new id takes the place of the last entry.
        let last = known.unwrap_or(set.len() - 1);
        set[..=last].rotate_right(1);
        set[0] = tag | (rounds + 1).min(COUNT_MASK);
    }

    /// Frees the id's entry, if it has one.
    pub(super) fn forget(&mut self, id: u64) {
        let Some((number, tag)) = self.locate(id) else { return };
        let set = self.pages.get_mut_as::<Set>(number);
        if let Some(at) = position(set, tag) {
            self.changed.insert(number);
            set[at] = 0;
            set[at..].rotate_left(1);
        }
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.sets > 0
    }

    /// Returns all sets of a partition, for a checkpoint or a backup.
    pub(super) fn export(&self, partition: usize) -> Bytes {
        Vec::from_iter(self.sets_of(partition).map(|set| self.pages.get(set))).concat().into()
    }

    /// Returns the sets of a partition that have changed since the last call, and their indices
    /// within the partition.
    pub(super) fn export_changed(&mut self, partition: usize) -> (Bytes, Bytes) {
        let all = self.sets_of(partition);
        let mut sets = Vec::new();
        let mut numbers = Vec::new();
        for set in all.clone().filter(|&set| self.changed.remove(set)) {
            sets.extend_from_slice(self.pages.get(set));
            numbers.extend((set - all.start).to_le_bytes());
        }
        (sets.into(), numbers.into())
    }

    /// Undoes [`export`](Self::export). Sets from a table with another `max_candidates` do not fit
    /// and are ignored, so their ids start counting anew.
    pub(super) fn import(&mut self, partition: usize, exported: &[u8]) {
        if exported.len() == self.sets * SET_BYTES && self.partitions.contains(&partition) {
            for (set, bytes) in self.sets_of(partition).zip(exported.chunks(SET_BYTES)) {
                self.pages.get_mut(set).copy_from_slice(bytes);
            }
        }
    }

    fn sets_of(&self, partition: usize) -> Range<u32> {
        let first = (partition - self.partitions.start) * self.sets;
        first as u32..(first + self.sets) as u32
    }

    /// Returns the index of the id's set, and the id's tag. Returns `None` if the table counts no
    /// candidates, or if the id belongs to another shard.
    fn locate(&self, id: u64) -> Option<(u32, u32)> {
        let partition = partition_of(id);
        if !self.is_in_use() || !self.partitions.contains(&partition) {
            return None;
        }
        let hash = mix(mix(id));
        // The high half of the hash, scaled to the number of sets, picks the set. The low half
        // gives the tag.
        let set_in_partition = ((hash >> 32) * self.sets as u64) >> 32;
        let tag = hash as u32 & !COUNT_MASK;
        Some((self.sets_of(partition).start + set_in_partition as u32, tag))
    }
}

/// The index of the entry that has this tag and is in use.
fn position(set: &Set, tag: u32) -> Option<usize> {
    set.iter().position(|&entry| entry & !COUNT_MASK == tag && entry & COUNT_MASK > 0)
}

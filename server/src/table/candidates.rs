//! The ids that have been pushed but have no row yet, each with its number of rounds.
//!
//! A partition has a fixed number of sets of eight, and an id hashes to one set. A new candidate pushes out the
//! one there that has gone longest without a push. An entry takes 4 bytes: a count and 26 bits of a hash, so
//! about one new id in eight million starts from another's count.

use std::ops::Range;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::storage::hints::prefetch;
use gradmill_common::table::{Retention, mix, partition_of};

use super::bits::Bits;
use super::pages::Pages;

/// The latest comes first. An entry with a count of 0 is free.
type Set = [u32; 8];

pub(super) const SET_BYTES: usize = size_of::<Set>();
const COUNT_MASK: u32 = (1 << Retention::COUNT_BITS) - 1;

pub(super) struct Candidates {
    admit_after: u32,
    partitions: Range<usize>,
    /// For each partition. With 0, every id is admitted at once.
    sets: usize,
    pages: Pages,
    /// The sets that have changed since the latest save.
    changed: Bits,
}

impl Candidates {
    /// It is of no use until [`allocate`](Self::allocate).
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

    /// Counts a round in which it was pushed and got no row.
    pub(super) fn count(&mut self, id: u64) {
        let Some((set, tag)) = self.locate(id) else { return };
        self.changed.insert(set);
        let set = self.pages.get_mut_as::<Set>(set);
        let known = position(set, tag);
        let rounds = known.map_or(0, |at| set[at] & COUNT_MASK);
        let last = known.unwrap_or(set.len() - 1);
        set[..=last].rotate_right(1);
        set[0] = tag | (rounds + 1).min(COUNT_MASK);
    }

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

    pub(super) fn export(&self, partition: usize) -> Bytes {
        Vec::from_iter(self.sets_of(partition).map(|set| self.pages.get(set))).concat().into()
    }

    /// The sets of a partition that have changed since this was last called, and their numbers in it.
    pub(super) fn export_changed(&mut self, partition: usize) -> (Bytes, Bytes) {
        let (all, mut sets, mut numbers) = (self.sets_of(partition), Vec::new(), Vec::new());
        for set in all.clone().filter(|&set| self.changed.remove(set)) {
            sets.extend_from_slice(self.pages.get(set));
            numbers.extend((set - all.start).to_le_bytes());
        }
        (sets.into(), numbers.into())
    }

    /// Those of a table with another `max_candidates` are of no use, and their ids start counting anew.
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

    /// The id's set, and its entry without the count.
    fn locate(&self, id: u64) -> Option<(u32, u32)> {
        let partition = partition_of(id);
        (self.is_in_use() && self.partitions.contains(&partition)).then(|| {
            let hash = mix(mix(id));
            let within = ((hash >> 32) * self.sets as u64) >> 32;
            (self.sets_of(partition).start + within as u32, hash as u32 & !COUNT_MASK)
        })
    }
}

fn position(set: &Set, tag: u32) -> Option<usize> {
    set.iter().position(|&entry| entry & !COUNT_MASK == tag && entry & COUNT_MASK > 0)
}

//! Finds the distinct ids among those that a layer is given.

use gradmill_common::table::mix;

/// Marks an empty entry of the hash table.
const FREE: u32 = u32::MAX;

/// A [`Numbering`] takes fewer ids than this.
pub(super) const MAX_IDS: usize = FREE as usize - 1;

/// Numbers the distinct ids from 0, in the order in which they first occur.
pub(super) struct Numbering {
    /// A hash table of the numbers, with linear probing. Its size is a power of two.
    table: Vec<u32>,
    /// The id of each number, followed by room for more.
    ids: Vec<u64>,
    count: u32,
}

impl Numbering {
    /// Creates a numbering with room for `most` distinct ids.
    pub(super) fn new(most: usize) -> Self {
        let size = (most + most / 2 + 1).next_power_of_two();
        Self { table: vec![FREE; size], ids: vec![0; most + 1], count: 0 }
    }

    /// Returns the number of `id`, and assigns the next number if the id is new.
    ///
    /// The CPU could not predict whether an id is new, so no branch tests for that. Instead the id
    /// is written as a sentinel after the known ids, and an empty entry of the hash table is
    /// clamped to point at that sentinel.
    #[inline(always)]
    pub(super) fn number_of(&mut self, id: u64) -> u32 {
        let count = self.count;
        let mask = self.table.len() - 1;
        self.ids[count as usize] = id;
        let mut at = mix(id) as usize & mask;
        while self.ids[self.table[at].min(count) as usize] != id {
            at = (at + 1) & mask;
        }
        let number = self.table[at].min(count);
        self.table[at] = number;
        self.count += u32::from(number == count);
        number
    }

    /// Returns the id of each number.
    pub(super) fn ids(&self) -> &[u64] {
        &self.ids[..self.count as usize]
    }
}

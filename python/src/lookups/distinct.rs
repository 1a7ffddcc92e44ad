//! Finds the distinct ids among those that a layer is given.

use gradmill_common::table::mix;

const FREE: u32 = u32::MAX;

/// A [`Numbering`] takes fewer ids than this.
pub(super) const MAX_IDS: usize = FREE as usize - 1;

/// Gives each distinct id a number, from 0 on and in the order in which they come.
pub(super) struct Numbering {
    /// A hash table of the numbers. Its size is a power of two.
    table: Vec<u32>,
    /// The id of each number, and room for more.
    ids: Vec<u64>,
    count: u32,
}

impl Numbering {
    /// It has room for the `most` distinct ids that may come.
    pub(super) fn new(most: usize) -> Self {
        let size = (most + most / 2 + 1).next_power_of_two();
        Self { table: vec![FREE; size], ids: vec![0; most + 1], count: 0 }
    }

    /// A processor could not predict whether an id is new, so no branch asks that. The id is written to the place
    /// after those that have been found, and a free entry of the hash table leads there.
    #[inline(always)]
    pub(super) fn number_of(&mut self, id: u64) -> u32 {
        let (count, mask) = (self.count, self.table.len() - 1);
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

    /// The id of each number.
    pub(super) fn ids(&self) -> &[u64] {
        &self.ids[..self.count as usize]
    }
}

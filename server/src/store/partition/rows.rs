//! The rows of one partition, each with its optimizer state behind it.
//!
//! The index is a linear hash table: it has as many buckets as rows, and each new row splits one.
//! So it never stops to rehash, and takes 16 bytes a row. Rows and index lie in pages that never move.

use std::sync::Arc;

use gradmill_common::Result;
use gradmill_common::storage::ALIGNMENT;
use gradmill_common::table::mix;

use super::budget::Budget;

const PAGE_BYTES: usize = 64 << 10;
const LINKS_PER_PAGE: usize = 1 << 10;

/// Past this much of a row, the processor has noticed where a copy is going.
const WARMED_BYTES: usize = 512;

/// The number of a row, in the order of insertion.
pub(super) type Slot = u32;
const NONE: Slot = Slot::MAX;

/// Entry `n` serves both row `n` and bucket `n`.
#[derive(Clone, Copy, Default)]
struct Link {
    id: u64,
    next_in_bucket: Slot,
    first_of_bucket: Slot,
}

pub(super) struct Rows {
    budget: Arc<Budget>,
    len: usize,
    links: Vec<Box<[Link]>>,
    pages: Pages,
}

struct Pages {
    /// The size of a row with its state.
    stride: usize,
    /// A page holds 2 to the power of this many rows.
    shift: u32,
    all: Vec<Box<[u8]>>,
}

impl Pages {
    fn new(stride: usize) -> Self {
        Self { stride, shift: (PAGE_BYTES / stride).max(1).ilog2(), all: Vec::new() }
    }

    fn place(&self, slot: Slot) -> (usize, std::ops::Range<usize>) {
        let start = (slot as usize % (1 << self.shift)) * self.stride;
        (slot as usize >> self.shift, start..start + self.stride)
    }

    fn grow_to(&mut self, rows: usize, budget: &Budget) -> Result<()> {
        while self.all.len() << self.shift < rows {
            self.all.push(budget.take(self.stride << self.shift)?);
        }
        Ok(())
    }
}

impl Rows {
    pub(super) fn new(stride: usize, budget: Arc<Budget>) -> Self {
        Self { budget, len: 0, links: Vec::new(), pages: Pages::new(stride) }
    }

    pub(super) fn stride(&self) -> usize {
        self.pages.stride
    }

    pub(super) fn row(&self, slot: Slot) -> &[u8] {
        let (page, range) = self.pages.place(slot);
        &self.pages.all[page][range]
    }

    pub(super) fn row_mut(&mut self, slot: Slot) -> &mut [u8] {
        let (page, range) = self.pages.place(slot);
        &mut self.pages.all[page][range]
    }

    /// Rows lie far apart, so waiting for memory is most of the cost. Each pass here takes one step
    /// for all ids: those loads do not depend on each other, and their waits overlap.
    pub(super) fn find_all(&self, ids: &[u64]) -> Vec<Option<Slot>> {
        if self.len == 0 {
            return vec![None; ids.len()];
        }
        let first = |&id| self.link(self.bucket(id)).first_of_bucket;
        let mut slots = Vec::from_iter(ids.iter().map(first));
        let mut open = Vec::from_iter((0..ids.len()).filter(|&index| slots[index] != NONE));
        while !open.is_empty() {
            let links = Vec::from_iter(open.iter().map(|&index| *self.link(slots[index])));
            let mut links = links.into_iter();
            open.retain(|&index| {
                let other = links.next().filter(|link| link.id != ids[index]);
                other.is_some_and(|link| {
                    slots[index] = link.next_in_bucket;
                    link.next_in_bucket != NONE
                })
            });
        }
        slots.into_iter().map(|slot| (slot != NONE).then_some(slot)).collect()
    }

    /// Brings the first bytes of some rows into the cache, with overlapping waits likewise.
    pub(super) fn warm(&self, slots: &[Option<Slot>], bytes: usize) {
        let rows = Vec::from_iter(slots.iter().flatten().map(|&slot| self.row(slot)));
        for offset in (0..bytes.min(WARMED_BYTES)).step_by(ALIGNMENT) {
            std::hint::black_box(rows.iter().fold(0, |any, row| any | row[offset]));
        }
    }

    /// Makes room for so many more rows.
    pub(super) fn reserve(&mut self, more: usize) -> Result<()> {
        let rows = self.len + more;
        if rows >= NONE as usize {
            gradmill_common::invalid!("a partition holds fewer than 2^32 rows");
        }
        while self.links.len() * LINKS_PER_PAGE < rows {
            self.links.push(self.budget.take(LINKS_PER_PAGE)?);
        }
        self.pages.grow_to(rows, &self.budget)
    }

    /// Adds a row of zeros. There is room for it, and its id is new.
    pub(super) fn insert(&mut self, id: u64) -> Slot {
        let slot = self.len as Slot;
        self.len += 1;
        *self.link_mut(slot) = Link { id, next_in_bucket: NONE, first_of_bucket: NONE };
        let parent = slot - self.len.next_power_of_two() as Slot / 2;
        let mut moving = std::mem::replace(&mut self.link_mut(parent).first_of_bucket, NONE);
        while moving != NONE {
            let next = self.link(moving).next_in_bucket;
            self.chain(moving);
            moving = next;
        }
        self.chain(slot);
        slot
    }

    /// Gives every row a new size, and keeps its first bytes. If that fails, nothing has changed.
    pub(super) fn resize_rows(&mut self, stride: usize, kept_bytes: usize) -> Result<()> {
        let mut pages = Pages::new(stride);
        let grown = pages.grow_to(self.len, &self.budget);
        if grown.is_ok() {
            for slot in 0..self.len as Slot {
                let (page, range) = pages.place(slot);
                pages.all[page][range][..kept_bytes].copy_from_slice(&self.row(slot)[..kept_bytes]);
            }
            std::mem::swap(&mut pages, &mut self.pages);
        }
        self.budget.give_back(pages.all);
        grown
    }

    fn chain(&mut self, slot: Slot) {
        let bucket = self.bucket(self.link(slot).id);
        let first = std::mem::replace(&mut self.link_mut(bucket).first_of_bucket, slot);
        self.link_mut(slot).next_in_bucket = first;
    }

    /// One that does not exist yet is still part of the bucket that it will split from.
    fn bucket(&self, id: u64) -> Slot {
        let size = self.len.next_power_of_two();
        let bucket = mix(id) as usize & (size - 1);
        (if bucket < self.len { bucket } else { bucket - size / 2 }) as Slot
    }

    fn link(&self, slot: Slot) -> &Link {
        &self.links[slot as usize / LINKS_PER_PAGE][slot as usize % LINKS_PER_PAGE]
    }

    fn link_mut(&mut self, slot: Slot) -> &mut Link {
        &mut self.links[slot as usize / LINKS_PER_PAGE][slot as usize % LINKS_PER_PAGE]
    }
}

impl Drop for Rows {
    fn drop(&mut self) {
        self.budget.give_back(std::mem::take(&mut self.links));
        self.budget.give_back(std::mem::take(&mut self.pages.all));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_found_at_every_size_and_keeps_its_bytes_when_rows_grow() {
        let mut rows = Rows::new(8, Budget::new(None));
        let ids = Vec::from_iter((0..3000).map(|n| u64::MAX - (n << 32)));
        for (count, &id) in ids.iter().enumerate() {
            let found = rows.find_all(&ids[count.saturating_sub(300)..=count]);
            assert!(
                found
                    .into_iter()
                    .rev()
                    .enumerate()
                    .all(|(back, slot)| { slot == (back > 0).then(|| (count - back) as Slot) })
            );
            rows.reserve(1).unwrap();
            let slot = rows.insert(id);
            rows.row_mut(slot).copy_from_slice(&id.to_le_bytes());
        }
        rows.resize_rows(100, 8).unwrap();
        for (slot, id) in rows.find_all(&ids).into_iter().zip(ids) {
            assert_eq!(rows.row(slot.unwrap()), [&id.to_le_bytes()[..], &[0; 92]].concat());
        }
    }
}

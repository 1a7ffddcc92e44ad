//! The rows that a shard has of a table, each with its optimizer state behind it.
//!
//! The index is a linear hash table: it has as many chains as rows, and each new row splits one.
//! So it never stops to rehash, and takes 16 bytes a row.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use gradmill_common::Result;
use gradmill_common::storage::hints::prefetch;
use gradmill_common::table::mix;

use super::pages::Pages;
use crate::budget::Account;

/// The number of a row, in the order of insertion.
pub(super) type Slot = u32;
const NONE: Slot = Slot::MAX;

/// Entry `n` serves both row `n` and chain `n`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Link {
    id: u64,
    next_in_chain: Slot,
    first_of_chain: Slot,
}

pub(super) struct Rows {
    len: usize,
    links: Pages,
    pages: Pages,
}

impl Rows {
    pub(super) fn new(stride: usize, account: Arc<Account>) -> Self {
        let links = Pages::new(size_of::<Link>(), account);
        Self { len: 0, pages: links.sibling(stride), links }
    }

    /// Returns an empty set of rows that is charged to the same account.
    pub(super) fn emptied(&self) -> Self {
        let pages = self.pages.sibling(self.stride());
        Self { len: 0, links: pages.sibling(size_of::<Link>()), pages }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn id(&self, slot: Slot) -> u64 {
        self.link(slot).id
    }

    /// The size of a row with its state.
    pub(super) fn stride(&self) -> usize {
        self.pages.stride()
    }

    pub(super) fn row(&self, slot: Slot) -> &[u8] {
        self.pages.get(slot)
    }

    pub(super) fn row_mut(&mut self, slot: Slot) -> &mut [u8] {
        self.pages.get_mut(slot)
    }

    /// Links lie far apart, so waiting for memory is most of the cost. Each pass here takes one step
    /// for all ids, and prefetches what the next will need.
    pub(super) fn find_all(&self, ids: &[u64]) -> Vec<Option<Slot>> {
        let mut found = vec![None; ids.len()];
        if self.len == 0 {
            return found;
        }
        let mut open =
            Vec::from_iter(ids.iter().map(|&id| self.coming(self.chain_of(id))).enumerate());
        let follow =
            |link: &mut _, slot| (slot != NONE).then(|| *link = self.coming(slot)).is_some();
        open.retain_mut(|(_, chain)| {
            let first = chain.1.first_of_chain;
            follow(chain, first)
        });
        while !open.is_empty() {
            open.retain_mut(|(index, link)| {
                let (slot, &Link { id, next_in_chain, .. }) = *link;
                found[*index] = (id == ids[*index]).then_some(slot);
                id != ids[*index] && follow(link, next_in_chain)
            });
        }
        found
    }

    #[inline(always)]
    fn coming(&self, slot: Slot) -> (Slot, &Link) {
        let link = self.link(slot);
        prefetch(bytemuck::bytes_of(link));
        (slot, link)
    }

    /// As [`find_all`](Self::find_all), and makes room for the rows that do not exist.
    pub(super) fn find_and_reserve(&mut self, ids: &[u64]) -> Result<Vec<Option<Slot>>> {
        let slots = self.find_all(ids);
        self.reserve(slots.iter().filter(|slot| slot.is_none()).count())?;
        Ok(slots)
    }

    pub(super) fn reserve(&mut self, more: usize) -> Result<()> {
        let rows = self.len + more;
        if rows >= NONE as usize {
            gradmill_common::invalid!("a shard holds fewer than 2^32 rows of a table");
        }
        self.links.grow_to(rows)?;
        self.pages.grow_to(rows)
    }

    /// Adds a row of zeros. There is room for it, and its id is new.
    pub(super) fn insert(&mut self, id: u64) -> Slot {
        let slot = self.len as Slot;
        self.len += 1;
        *self.link_mut(slot) = Link { id, next_in_chain: NONE, first_of_chain: NONE };
        let parent = slot - self.len.next_power_of_two() as Slot / 2;
        let mut moving = self.replace_first(parent, NONE);
        while moving != NONE {
            let next = self.link(moving).next_in_chain;
            self.put_in_chain(moving);
            moving = next;
        }
        self.put_in_chain(slot);
        slot
    }

    /// Empty pages for rows of another size.
    pub(super) fn pages_for(&self, stride: usize) -> Pages {
        self.pages.sibling(stride)
    }

    /// Moves the first bytes of every row to such pages. If that fails, nothing has changed.
    pub(super) fn move_to(&mut self, mut pages: Pages, kept_bytes: usize) -> Result<()> {
        pages.grow_to(self.len)?;
        for slot in 0..self.len as Slot {
            pages.get_mut(slot)[..kept_bytes].copy_from_slice(&self.row(slot)[..kept_bytes]);
        }
        self.pages = pages;
        Ok(())
    }

    fn put_in_chain(&mut self, slot: Slot) {
        let chain = self.chain_of(self.link(slot).id);
        self.link_mut(slot).next_in_chain = self.replace_first(chain, slot);
    }

    fn replace_first(&mut self, chain: Slot, slot: Slot) -> Slot {
        let first = self.link(chain).first_of_chain;
        self.link_mut(chain).first_of_chain = slot;
        first
    }

    /// One that does not exist yet is still part of the chain that it will split from.
    fn chain_of(&self, id: u64) -> Slot {
        let size = self.len.next_power_of_two();
        let chain = mix(id) as usize & (size - 1);
        (if chain < self.len { chain } else { chain - size / 2 }) as Slot
    }

    #[inline(always)]
    fn link(&self, slot: Slot) -> &Link {
        self.links.get_as(slot)
    }

    fn link_mut(&mut self, slot: Slot) -> &mut Link {
        bytemuck::from_bytes_mut(self.links.get_mut(slot))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_found_at_every_size_and_keeps_its_bytes_when_rows_grow() {
        let mut rows = Rows::new(8, crate::budget::Budget::new(usize::MAX, 1).open_account());
        let ids = Vec::from_iter((0..9000).map(|n| u64::MAX - (n << 32)));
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
        rows.move_to(rows.pages_for(100), 8).unwrap();
        for (slot, id) in rows.find_all(&ids).into_iter().zip(ids) {
            assert_eq!(rows.row(slot.unwrap()), [&id.to_le_bytes()[..], &[0; 92]].concat());
        }
    }
}

//! The rows that a shard has of a table, each with its optimizer state behind it.
//!
//! The index is a linear hash table: it has as many chains as rows, and each new row splits one.
//! So it never stops to rehash, and takes 16 bytes a row. The last row takes the place of one that
//! goes, so there are no holes.

use std::collections::BTreeMap;
use std::hint::select_unpredictable;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use gradmill_common::Result;
use gradmill_common::storage::hints::{LOOKAHEAD, prefetch};
use gradmill_common::table::mix;
use gradmill_proto::data::Scan;

use super::ages::{Age, Ages};
use super::capture::{Capture, Changes};
use super::layers::{Fate, Layers};
use super::pages::Pages;
use crate::budget::Account;

/// Where a row is. It holds until any row is removed.
pub(super) type Slot = u32;
pub(super) const NONE: Slot = Slot::MAX;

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
    /// Only if rows go by their age.
    ages: Option<Ages>,
    /// By rank, each worker's latest read since a row has come or gone.
    reads: BTreeMap<u32, Read>,
    /// These three are told of each row before it changes.
    pub(super) layers: Layers,
    pub(super) changes: Option<Changes>,
    pub(super) capture: Option<Capture>,
}

/// A worker's next push nearly always has the ids that it has just read, which then need not be found again.
struct Read {
    ids: Vec<u64>,
    slots: Vec<Option<Slot>>,
}

/// Where a scan meets an id: the low half of its hash, with the bits reversed.
pub(super) fn scan_order(id: u64) -> u64 {
    (mix(id) as u32).reverse_bits().into()
}

impl Rows {
    /// The first `weight_bytes` of a row are its weights.
    pub(super) fn new(
        stride: usize,
        weight_bytes: usize,
        keeps_ages: bool,
        account: Arc<Account>,
    ) -> Self {
        let links = Pages::new(size_of::<Link>(), account);
        let ages = keeps_ages.then(|| Ages::new(links.sibling(size_of::<Age>())));
        Self {
            len: 0,
            pages: links.sibling(stride),
            links,
            ages,
            reads: BTreeMap::new(),
            layers: Layers::new(weight_bytes),
            changes: None,
            capture: None,
        }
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

    /// For a loop that has come to the first of these `slots`: starts to fetch a row that it will soon need.
    #[inline]
    pub(super) fn prefetch_ahead(&self, slots: &[Option<Slot>]) {
        if let Some(&Some(slot)) = slots.get(LOOKAHEAD) {
            prefetch(self.row(slot));
        }
    }

    /// Links lie far apart, so waiting for memory is most of the cost. Each pass here takes one step along the
    /// chains of a batch of ids, and prefetches what the next will need. No branch depends on what it reads, since
    /// a processor could not predict that.
    pub(super) fn find_all(&self, ids: &[u64]) -> Vec<Option<Slot>> {
        const BATCH: usize = 256;
        if self.len == 0 {
            return vec![None; ids.len()];
        }
        let (mut found, last) = (Vec::with_capacity(ids.len()), self.len as Slot - 1);
        let fetch = |slot: Slot| {
            let link = self.link(slot.min(last));
            prefetch(bytemuck::bytes_of(link));
            link
        };
        let (mut slots, mut links, mut open) = ([NONE; BATCH], [fetch(0); BATCH], [0; BATCH]);
        for batch in ids.chunks(BATCH) {
            for (link, &id) in links.iter_mut().zip(batch) {
                *link = fetch(self.chain_of(id));
            }
            // The first so many of `open` are the indices of the ids that are still being looked for.
            let mut count = 0;
            for index in 0..batch.len() {
                slots[index] = links[index].first_of_chain;
                links[index] = fetch(slots[index]);
                open[count] = index;
                count += usize::from(slots[index] != NONE);
            }
            while count > 0 {
                for position in 0..std::mem::take(&mut count) {
                    let index = open[position];
                    let Link { id, next_in_chain, .. } = *links[index];
                    let is_other = id != batch[index];
                    slots[index] = select_unpredictable(is_other, next_in_chain, slots[index]);
                    links[index] = fetch(slots[index]);
                    open[count] = index;
                    count += usize::from(is_other & (next_in_chain != NONE));
                }
            }
            found.extend(slots[..batch.len()].iter().map(|&slot| (slot != NONE).then_some(slot)));
        }
        found
    }

    /// Keeps what `find_all` has given for a worker's read.
    pub(super) fn remember(&mut self, rank: u32, ids: Vec<u64>, slots: Vec<Option<Slot>>) {
        self.reads.insert(rank, Read { ids, slots });
    }

    /// The slots of these ids, as a payload has them, if they are those of a remembered read.
    pub(super) fn recall(&self, ids: &[u8]) -> Option<&[Option<Slot>]> {
        let read = self.reads.values().find(|read| bytemuck::cast_slice::<_, u8>(&read.ids) == ids);
        read.map(|read| &read.slots[..])
    }

    /// Called for each row that comes or goes, and so nearly always with nothing to do.
    fn forget_reads(&mut self) {
        if !self.reads.is_empty() {
            self.reads.clear();
        }
    }

    /// Takes the memory for so many more rows.
    pub(super) fn reserve(&mut self, more: usize) -> Result<()> {
        let rows = self.len + more;
        if rows >= NONE as usize {
            gradmill_common::invalid!("a shard holds fewer than 2^32 rows of a table");
        }
        self.all_pages().try_for_each(|pages| pages.grow_to(rows))
    }

    /// The same for as many as there is memory for, and returns how many that is.
    pub(super) fn reserve_up_to(&mut self, wanted: usize) -> usize {
        // In small steps, so that the last memory does not go to one list alone.
        const STEP: usize = 256;
        let mut room = self.room();
        while room < wanted && self.reserve(wanted.min(room + STEP)).is_ok() {
            room = self.room();
        }
        self.room().min(wanted)
    }

    /// Gives back the memory beyond that for so many `more` rows.
    pub(super) fn shrink(&mut self, more: usize) {
        let rows = self.len + more;
        self.all_pages().for_each(|pages| pages.shrink_to(rows));
    }

    fn room(&mut self) -> usize {
        let capacity = self.all_pages().map(|pages| pages.capacity()).min().unwrap_or(0);
        capacity.min(NONE as usize - 1) - self.len
    }

    fn all_pages(&mut self) -> impl Iterator<Item = &mut Pages> {
        let ages = self.ages.as_mut().map(|ages| &mut ages.pages);
        [&mut self.links, &mut self.pages].into_iter().chain(ages)
    }

    /// Adds a row of zeros, as the newest. There is room for it, and its id is new.
    pub(super) fn insert(&mut self, id: u64, stamp: u64) -> Slot {
        self.forget_reads();
        let slot = self.len as Slot;
        self.layers.record(id, Fate::Inserted, &[]);
        if let Some(changes) = &mut self.changes {
            changes.insert(slot);
        }
        self.len += 1;
        *self.link_mut(slot) = Link { id, next_in_chain: NONE, first_of_chain: NONE };
        let parent = slot - self.len.next_power_of_two() as Slot / 2;
        self.prefetch_splits(parent);
        self.spread(parent);
        self.put_in_chain(slot);
        if let Some(ages) = &mut self.ages {
            ages.append(slot, id, stamp);
        }
        slot
    }

    /// Starts to fetch the chain that an id will soon be added to.
    pub(super) fn prefetch_chain(&self, id: u64) {
        if self.len > 0 {
            prefetch(bytemuck::bytes_of(self.link(self.chain_of(id))));
        }
    }

    /// Chains split in their order. This starts to fetch the first three rows of those that come after `chain`,
    /// each once the one before it has had time to arrive.
    fn prefetch_splits(&self, chain: Slot) {
        let link = |slot: Slot| self.link(slot.min(self.len as Slot - 1));
        let first = |distance: Slot| link(link(chain.saturating_add(distance)).first_of_chain);
        let second = |distance: Slot| link(first(distance).next_in_chain);
        for ahead in [first(9), second(6), link(second(3).next_in_chain)] {
            prefetch(bytemuck::bytes_of(ahead));
        }
    }

    /// Call before the rows of these `ids` are written, as far as they have `slots`.
    pub(super) fn before_writes(&mut self, ids: &[u64], slots: &[Option<Slot>]) {
        if let Some(changes) = &mut self.changes {
            slots.iter().flatten().for_each(|&slot| changes.written.insert(slot));
        }
        if self.layers.is_empty() && self.capture.is_none() {
            return;
        }
        for (index, (&id, &slot)) in ids.iter().zip(slots).enumerate() {
            self.prefetch_ahead(&slots[index..]);
            if let Some(slot) = slot {
                self.layers.record(id, Fate::Written, self.pages.get(slot));
                self.copy_out_early(slot);
            }
        }
    }

    /// Gives the capture a row that is about to change, unless it has that one or does not need it.
    #[inline]
    fn copy_out_early(&mut self, slot: Slot) {
        if self.capture.as_mut().is_some_and(|capture| capture.claim(slot)) {
            self.copy_out(slot);
        }
    }

    #[inline]
    pub(super) fn copy_out(&mut self, slot: Slot) {
        let (id, stamp) = (self.id(slot), self.stamp(slot));
        if let Some(capture) = &mut self.capture {
            capture.add(id, stamp, self.pages.get(slot));
        }
    }

    /// When the row was last written, if rows go by their age.
    pub(super) fn stamp(&self, slot: Slot) -> Option<u64> {
        self.ages.as_ref().map(|ages| ages.stamp(slot))
    }

    /// Makes a row the newest.
    pub(super) fn touch(&mut self, slot: Slot, id: u64, stamp: u64) {
        if let Some(ages) = &mut self.ages {
            ages.unlink(slot, id);
            ages.append(slot, id, stamp);
        }
    }

    pub(super) fn remove(&mut self, slot: Slot) {
        self.forget_reads();
        let last = self.len as Slot - 1;
        let (id, last_id) = (self.id(slot), self.id(last));
        self.layers.record(id, Fate::Removed, self.pages.get(slot));
        self.copy_out_early(slot);
        self.copy_out_early(last);
        if let Some(changes) = &mut self.changes {
            changes.remove(id, slot, last);
        }
        self.take_from_chain(slot);
        if let Some(ages) = &mut self.ages {
            ages.unlink(slot, id);
        }
        if slot != last {
            self.take_from_chain(last);
            self.link_mut(slot).id = last_id;
            self.put_in_chain(slot);
            if let Some(ages) = &mut self.ages {
                ages.move_row(last, slot, last_id);
            }
        }
        self.pages.move_record(last, slot);
        self.len -= 1;
        self.spread(last);
    }

    /// Removes those of these distinct ids that have rows, and returns how many that is.
    pub(super) fn remove_all(&mut self, ids: &[u64]) -> usize {
        let mut slots = Vec::from_iter(self.find_all(ids).into_iter().flatten());
        // From the last on, so that no row moves which is yet to go.
        slots.sort_unstable();
        slots.dedup();
        slots.iter().rev().for_each(|&slot| self.remove(slot));
        slots.len()
    }

    pub(super) fn ages(&self) -> Option<&Ages> {
        self.ages.as_ref()
    }

    /// See [`Ages::forget_order`].
    pub(super) fn forget_order(&mut self) {
        self.ages.iter_mut().for_each(Ages::forget_order);
    }

    pub(super) fn sort_by_age(&mut self) {
        let ids = (0..self.len as Slot).map(|slot| self.links.get_as::<Link>(slot).id);
        if let Some(ages) = &mut self.ages {
            ages.sort(ids);
        }
    }

    /// About `most` rows from `cursor` on, and the cursor after them.
    ///
    /// A cursor is a [`scan_order`]. In that order each chain is one stretch, however
    /// chains split and merge between two calls.
    pub(super) fn scan(&self, mut cursor: u64, most: usize) -> (Vec<Slot>, u64) {
        let (mut slots, size) = (Vec::new(), self.len.next_power_of_two());
        while self.len > 0 && cursor < Scan::END && slots.len() < most {
            let chain = self.chain_at((cursor as u32).reverse_bits().into());
            let mut slot = self.link(chain).first_of_chain;
            while slot != NONE {
                let Link { id, next_in_chain, .. } = *self.link(slot);
                slots.extend((scan_order(id) >= cursor).then_some(slot));
                slot = next_in_chain;
            }
            let is_split = (chain as usize | (size / 2)) < self.len;
            let stretch = Scan::END >> (size.ilog2() - u32::from(!is_split));
            cursor = (cursor | (stretch - 1)) + 1;
        }
        (slots, if self.len == 0 { Scan::END } else { cursor })
    }

    /// Empty pages for rows of another size.
    pub(super) fn pages_for(&self, stride: usize) -> Pages {
        self.pages.sibling(stride)
    }

    /// Moves the first bytes of every row to such pages. If that fails, nothing has changed.
    pub(super) fn move_to(&mut self, mut pages: Pages, kept_bytes: usize) -> Result<()> {
        pages.grow_to(self.len)?;
        // Every row changes, so the next checkpoint needs them all.
        self.changes = None;
        for slot in 0..self.len as Slot {
            self.copy_out_early(slot);
            pages.get_mut(slot)[..kept_bytes].copy_from_slice(&self.row(slot)[..kept_bytes]);
        }
        self.pages = pages;
        Ok(())
    }

    /// Moves the rows of a chain to those in which they now belong.
    fn spread(&mut self, chain: Slot) {
        let mut moving = self.replace_first(chain, NONE);
        while moving != NONE {
            let next = self.link(moving).next_in_chain;
            self.put_in_chain(moving);
            moving = next;
        }
    }

    fn take_from_chain(&mut self, slot: Slot) {
        let Link { id, next_in_chain: next, .. } = *self.link(slot);
        let chain = self.chain_of(id);
        let mut before = self.link(chain).first_of_chain;
        if before == slot {
            self.link_mut(chain).first_of_chain = next;
            return;
        }
        while self.link(before).next_in_chain != slot {
            before = self.link(before).next_in_chain;
        }
        self.link_mut(before).next_in_chain = next;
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

    fn chain_of(&self, id: u64) -> Slot {
        self.chain_at(mix(id))
    }

    /// One that does not exist yet is still part of the chain that it will split from.
    fn chain_at(&self, hash: u64) -> Slot {
        let size = self.len.next_power_of_two();
        let chain = hash as usize & (size - 1);
        select_unpredictable(chain < self.len, chain, chain & !(size / 2)) as Slot
    }

    #[inline(always)]
    fn link(&self, slot: Slot) -> &Link {
        self.links.get_as(slot)
    }

    fn link_mut(&mut self, slot: Slot) -> &mut Link {
        self.links.get_mut_as(slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_found_at_every_size_and_keeps_its_bytes_when_rows_grow() {
        let mut rows =
            Rows::new(8, 8, false, crate::budget::Budget::new(usize::MAX).open_account(0));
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
            let slot = rows.insert(id, 0);
            rows.row_mut(slot).copy_from_slice(&id.to_le_bytes());
        }
        rows.move_to(rows.pages_for(100), 8).unwrap();
        for (slot, id) in rows.find_all(&ids).into_iter().zip(ids) {
            assert_eq!(rows.row(slot.unwrap()), [&id.to_le_bytes()[..], &[0; 92]].concat());
        }
    }

    #[test]
    fn a_scan_meets_each_row_that_stays_once_while_others_come_and_go() {
        let account = crate::budget::Budget::new(usize::MAX).open_account(0);
        for stay in [0, 1, 2, 3, 100, 1000] {
            let mut rows = Rows::new(8, 8, true, account.clone());
            let add = |rows: &mut Rows, id: u64| {
                rows.reserve(1).unwrap();
                let slot = rows.insert(id, id);
                rows.row_mut(slot).copy_from_slice(&id.to_le_bytes());
            };
            (0..stay).for_each(|id| add(&mut rows, id));
            let (mut cursor, mut met, mut passing) = (0, Vec::new(), Vec::new());
            while cursor < Scan::END {
                assert_eq!(rows.remove_all(&passing), passing.len());
                passing = Vec::from_iter((0..mix(cursor) % 3000).map(|n| stay + n));
                passing.iter().for_each(|&id| add(&mut rows, id));
                let slots;
                (slots, cursor) = rows.scan(cursor, 50);
                assert!(slots.iter().all(|&slot| rows.row(slot) == rows.id(slot).to_le_bytes()));
                met.extend(slots.iter().map(|&slot| rows.id(slot)).filter(|&id| id < stay));
            }
            met.sort_unstable();
            assert_eq!(met, Vec::from_iter(0..stay));
        }
        assert_eq!(account.bytes(), 0);
    }
}

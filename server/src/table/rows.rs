//! Stores the rows that a shard holds of a table, each followed by its optimizer state, and finds
//! them by id.
//!
//! The index is a linear hash table: it has as many chains as rows, and each new row splits one
//! chain. So it never pauses to rehash, and takes 16 bytes a row. When a row is removed, the last
//! row moves into its slot, so there are no holes.

use std::collections::BTreeMap;
use std::hint::select_unpredictable;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use gradmill_common::Result;
use gradmill_common::storage::hints::{LOOKAHEAD, prefetch};
use gradmill_common::table::mix;
use gradmill_proto::data::Scan;

use super::addressing::{NONE, Slot, scan_order};
use super::ages::{Age, Ages};
use super::capture::{Capture, Changes};
use super::layers::{Layers, RowChange};
use super::pages::Pages;
use crate::budget::Account;

/// An entry of the index. There are as many chains as rows, so entry `n` serves both: `id` and
/// `next_in_chain` belong to row `n`, and `first_of_chain` to chain `n`.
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
    /// Present only if the table evicts rows by their age.
    ages: Option<Ages>,
    /// Each worker's latest read, by rank. These are dropped whenever a row is inserted or removed.
    reads: BTreeMap<u32, RememberedRead>,
    /// Old rows for readers. Like `changes` and `capture`, this is told of each row before the row
    /// changes.
    pub(super) layers: Layers,
    /// What has changed since the latest save, or `None` if the next save must be a full one.
    pub(super) changes: Option<Changes>,
    /// The save that is under way, if any.
    pub(super) capture: Option<Capture>,
}

/// The slots that a worker's read has found. The worker's next push nearly always has the same ids,
/// which then need not be looked up again.
struct RememberedRead {
    ids: Vec<u64>,
    slots: Vec<Option<Slot>>,
}

impl Rows {
    /// A row takes `stride` bytes, of which the first `weight_bytes` are its weights.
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

    /// Prefetches the row `LOOKAHEAD` places ahead, for a loop that has reached the first of
    /// `slots`.
    #[inline]
    pub(super) fn prefetch_ahead(&self, slots: &[Option<Slot>]) {
        if let Some(&Some(slot)) = slots.get(LOOKAHEAD) {
            prefetch(self.row(slot));
        }
    }

    /// Returns the slot of each id, or `None` for an id that has no row.
    ///
    /// Links lie far apart, so waiting for memory is most of the cost. Each pass here takes one
    /// step along the chains of a batch of ids, and prefetches what the next pass will need. No
    /// branch depends on the links that it reads, since a processor could not predict such a
    /// branch.
    pub(super) fn find_all(&self, ids: &[u64]) -> Vec<Option<Slot>> {
        const BATCH: usize = 256;
        if self.len == 0 {
            return vec![None; ids.len()];
        }
        let mut found = Vec::with_capacity(ids.len());
        let last = self.len as Slot - 1;
        // Clamping to `last` lets `NONE` be fetched too, without a branch.
        let fetch = |slot: Slot| {
            let link = self.link(slot.min(last));
            prefetch(bytemuck::bytes_of(link));
            link
        };
        // For each id of a batch: the slot that it is compared with next, and that slot's link.
        let mut slots = [NONE; BATCH];
        let mut links = [fetch(0); BATCH];
        let mut open = [0; BATCH];
        for batch in ids.chunks(BATCH) {
            for (link, &id) in links.iter_mut().zip(batch) {
                *link = fetch(self.chain_of(id));
            }
            // `open[..count]` has the indices of the ids that are still being looked for. Each
            // index is written there in any case, and kept only if `count` moves past it.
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

    /// Remembers the slots that `find_all` has returned for a worker's read.
    pub(super) fn remember(&mut self, rank: u32, ids: Vec<u64>, slots: Vec<Option<Slot>>) {
        self.reads.insert(rank, RememberedRead { ids, slots });
    }

    /// Returns the slots of `ids` if a remembered read had exactly these ids. They are given as the
    /// bytes of a payload.
    pub(super) fn recall(&self, ids: &[u8]) -> Option<&[Option<Slot>]> {
        let read = self.reads.values().find(|read| bytemuck::cast_slice::<_, u8>(&read.ids) == ids);
        read.map(|read| &read.slots[..])
    }

    /// Drops the remembered reads. This runs for each row that is inserted or removed, so there is
    /// nearly always nothing to drop.
    fn forget_reads(&mut self) {
        if !self.reads.is_empty() {
            self.reads.clear();
        }
    }

    /// Allocates the memory for `more` additional rows.
    pub(super) fn reserve(&mut self, more: usize) -> Result<()> {
        let rows = self.len + more;
        if rows >= NONE as usize {
            gradmill_common::invalid!("a shard holds fewer than 2^32 rows of a table");
        }
        self.all_pages().try_for_each(|pages| pages.grow_to(rows))
    }

    /// Allocates the memory for as many of `wanted` additional rows as fit, and returns how many
    /// that is.
    pub(super) fn reserve_up_to(&mut self, wanted: usize) -> usize {
        // Grow in small steps, so that the last of the memory does not all go to one of the page
        // lists.
        const STEP: usize = 256;
        let mut room = self.room();
        while room < wanted && self.reserve(wanted.min(room + STEP)).is_ok() {
            room = self.room();
        }
        self.room().min(wanted)
    }

    /// Gives back all memory but that for the present rows and `more` additional ones.
    pub(super) fn shrink(&mut self, more: usize) {
        let rows = self.len + more;
        for pages in self.all_pages() {
            pages.shrink_to(rows);
        }
    }

    /// How many more rows fit in the memory that is allocated.
    fn room(&mut self) -> usize {
        let capacity = self.all_pages().map(|pages| pages.capacity()).min().unwrap_or(0);
        capacity.min(NONE as usize - 1) - self.len
    }

    fn all_pages(&mut self) -> impl Iterator<Item = &mut Pages> {
        let ages = self.ages.as_mut().map(|ages| &mut ages.pages);
        [&mut self.links, &mut self.pages].into_iter().chain(ages)
    }

    /// Adds a row of zeros as the newest row, and returns its slot. The caller must have reserved
    /// room for it, and the id must have no row yet.
    pub(super) fn insert(&mut self, id: u64, stamp: u64) -> Slot {
        self.forget_reads();
        let slot = self.len as Slot;
        self.layers.record(id, RowChange::Inserted, &[]);
        if let Some(changes) = &mut self.changes {
            changes.insert(slot);
        }
        self.len += 1;
        *self.link_mut(slot) = Link { id, next_in_chain: NONE, first_of_chain: NONE };
        // The new chain splits off from the chain whose number differs only in the top bit.
        let parent = slot - self.len.next_power_of_two() as Slot / 2;
        self.prefetch_splits(parent);
        self.rehash_chain(parent);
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

    /// Prefetches for the chains that the next inserts will split, which are those after `chain`. A
    /// row's address is known only from the link before it, so the first, second and third rows of
    /// a chain are fetched 9, 6 and 3 inserts ahead, each once the previous one has had time to
    /// arrive.
    fn prefetch_splits(&self, chain: Slot) {
        let link = |slot: Slot| self.link(slot.min(self.len as Slot - 1));
        let first = |distance: Slot| link(link(chain.saturating_add(distance)).first_of_chain);
        let second = |distance: Slot| link(first(distance).next_in_chain);
        for ahead in [first(9), second(6), link(second(3).next_in_chain)] {
            prefetch(bytemuck::bytes_of(ahead));
        }
    }

    /// Call before the rows of `ids` are written, so that deltas, readers and a running save see
    /// what they need. Ids with no slot are ignored.
    pub(super) fn before_writes(&mut self, ids: &[u64], slots: &[Option<Slot>]) {
        if let Some(changes) = &mut self.changes {
            for &slot in slots.iter().flatten() {
                changes.written.insert(slot);
            }
        }
        if self.layers.is_empty() && self.capture.is_none() {
            return;
        }
        for (index, (&id, &slot)) in ids.iter().zip(slots).enumerate() {
            self.prefetch_ahead(&slots[index..]);
            if let Some(slot) = slot {
                self.layers.record(id, RowChange::Written, self.pages.get(slot));
                self.copy_out_early(slot);
            }
        }
    }

    /// Copies a row that is about to change into the capture, if the capture still needs it.
    #[inline]
    fn copy_out_early(&mut self, slot: Slot) {
        if self.capture.as_mut().is_some_and(|capture| capture.claim(slot)) {
            self.copy_out(slot);
        }
    }

    /// Copies a row that has been claimed into the capture.
    #[inline]
    pub(super) fn copy_out(&mut self, slot: Slot) {
        let id = self.id(slot);
        let stamp = self.stamp(slot);
        if let Some(capture) = &mut self.capture {
            capture.add(id, stamp, self.pages.get(slot));
        }
    }

    /// When the row was last written, if the table keeps ages.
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

    /// Removes a row, and moves the last row into its slot.
    pub(super) fn remove(&mut self, slot: Slot) {
        self.forget_reads();
        let last = self.len as Slot - 1;
        let id = self.id(slot);
        let last_id = self.id(last);
        self.layers.record(id, RowChange::Removed, self.pages.get(slot));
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
        // The last chain has gone with the last slot, so its rows return to the chain that it split
        // from.
        self.rehash_chain(last);
    }

    /// Removes the rows of those `ids` that have one, and returns how many it has removed.
    pub(super) fn remove_all(&mut self, ids: &[u64]) -> usize {
        let mut slots = Vec::from_iter(self.find_all(ids).into_iter().flatten());
        // Remove from the highest slot down, so that no row moves which is yet to be removed.
        slots.sort_unstable();
        slots.dedup();
        for &slot in slots.iter().rev() {
            self.remove(slot);
        }
        slots.len()
    }

    pub(super) fn ages(&self) -> Option<&Ages> {
        self.ages.as_ref()
    }

    /// See [`Ages::forget_order`].
    pub(super) fn forget_order(&mut self) {
        if let Some(ages) = &mut self.ages {
            ages.forget_order();
        }
    }

    pub(super) fn sort_by_age(&mut self) {
        let ids = (0..self.len as Slot).map(|slot| self.links.get_as::<Link>(slot).id);
        if let Some(ages) = &mut self.ages {
            ages.sort(ids);
        }
    }

    /// Returns the slots of about `most` rows from `cursor` on, and the cursor after them.
    ///
    /// A cursor is a [`scan_order`]. In that order each chain covers one contiguous range, so a
    /// cursor stays valid however chains split and merge between two calls.
    pub(super) fn scan(&self, mut cursor: u64, most: usize) -> (Vec<Slot>, u64) {
        let mut slots = Vec::new();
        let size = self.len.next_power_of_two();
        while self.len > 0 && cursor < Scan::END && slots.len() < most {
            let chain = self.chain_at((cursor as u32).reverse_bits().into());
            let mut slot = self.link(chain).first_of_chain;
            while slot != NONE {
                let Link { id, next_in_chain, .. } = *self.link(slot);
                if scan_order(id) >= cursor {
                    slots.push(slot);
                }
                slot = next_in_chain;
            }
            // A chain that has not been split yet is picked by one hash bit fewer, and so covers
            // twice the range. Move the cursor to the end of this chain's range.
            let is_split = (chain as usize | (size / 2)) < self.len;
            let hash_bits = size.ilog2() - u32::from(!is_split);
            let range_len = Scan::END >> hash_bits;
            cursor = (cursor | (range_len - 1)) + 1;
        }
        (slots, if self.len == 0 { Scan::END } else { cursor })
    }

    /// Returns an empty list of records of `stride` bytes, charged to the same account.
    pub(super) fn pages_for(&self, stride: usize) -> Pages {
        self.pages.sibling(stride)
    }

    /// Moves every row to `pages`, which may have another stride, and keeps the first `kept_bytes`
    /// of each. If it fails, nothing has changed.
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

    /// Empties a chain, and puts each of its rows into the chain that it belongs to at the table's
    /// present size.
    fn rehash_chain(&mut self, chain: Slot) {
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

    /// Makes `slot` the first of a chain, and returns the slot that was first before.
    fn replace_first(&mut self, chain: Slot, slot: Slot) -> Slot {
        let first = self.link(chain).first_of_chain;
        self.link_mut(chain).first_of_chain = slot;
        first
    }

    fn chain_of(&self, id: u64) -> Slot {
        self.chain_at(mix(id))
    }

    /// The chain for a hash. The low bits of the hash pick it. If that chain does not exist yet,
    /// its rows are still in the chain that it will split from.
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
            // The newest id has no row yet, and each one before it has the slot of its turn.
            for (back, slot) in found.into_iter().rev().enumerate() {
                let expected = if back > 0 { Some((count - back) as Slot) } else { None };
                assert_eq!(slot, expected);
            }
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
            for id in 0..stay {
                add(&mut rows, id);
            }
            let mut cursor = 0;
            let mut met = Vec::new();
            let mut passing = Vec::new();
            while cursor < Scan::END {
                assert_eq!(rows.remove_all(&passing), passing.len());
                passing = Vec::from_iter((0..mix(cursor) % 3000).map(|n| stay + n));
                for &id in &passing {
                    add(&mut rows, id);
                }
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

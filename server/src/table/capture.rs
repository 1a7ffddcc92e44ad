//! Preserves a table's rows as they were at a save while training goes on, and tracks which rows
//! have changed since, for a delta.
//!
//! The checkpoint's writer copies the rows out in slot order. A row that is about to change before
//! its turn is copied out at once, so a capture takes memory only for the rows that training
//! reaches first.

use std::collections::VecDeque;
use std::ops::Range;

use gradmill_checkpoint::{Id, SavedPart};
use gradmill_common::table::partition_of;

use super::addressing::Slot;
use super::bits::Bits;
use super::packing::{PackedRows, Packer};
use crate::budget::Charge;

/// A part is closed once it has this size.
const PART_BYTES: usize = 1 << 20;

/// What has happened to a table since a save, for the delta that may follow it.
pub(super) struct Changes {
    pub(super) since: Id,
    /// The slots of the rows that have been written or inserted since the save.
    pub(super) written: Bits,
    /// The slots of the rows that have been inserted since the save. The save does not have them,
    /// so a delta need not record their removal.
    inserted: Bits,
    /// The ids of the saved rows that have been removed since.
    pub(super) removed: Vec<u64>,
}

/// A save of a table that is under way.
pub(super) struct Capture {
    pub(super) draft: Id,
    packer: Packer,
    partitions: Range<usize>,
    /// The slots of the rows that have not been copied out yet. None of them is below `next`.
    pending: Bits,
    next: Slot,
    /// The part that is being filled, for each partition.
    open: Vec<PackedRows>,
    /// The finished parts, which wait for the writer.
    closed: VecDeque<SavedPart>,
    closed_bytes: usize,
    /// Counts `closed_bytes` against the budget.
    charge: Charge,
}

impl Changes {
    pub(super) fn since(save: Id) -> Self {
        Self {
            since: save,
            written: Bits::default(),
            inserted: Bits::default(),
            removed: Vec::new(),
        }
    }

    pub(super) fn insert(&mut self, slot: Slot) {
        self.written.insert(slot);
        self.inserted.insert(slot);
    }

    /// Records that the row of `id` is removed from `slot`, and that the row at `last` moves there.
    pub(super) fn remove(&mut self, id: u64, slot: Slot, last: Slot) {
        self.written.remove(slot);
        if !self.inserted.remove(slot) {
            self.removed.push(id);
        }
        for bits in [&mut self.written, &mut self.inserted] {
            if bits.remove(last) {
                bits.insert(slot);
            }
        }
    }
}

impl Capture {
    /// `pending` has the slots of the rows to save. `heads` has one part with no rows for each
    /// partition, and the writer gets those parts first.
    pub(super) fn new(
        draft: Id,
        packer: Packer,
        partitions: Range<usize>,
        pending: Bits,
        heads: Vec<SavedPart>,
        charge: Charge,
    ) -> Self {
        Self {
            draft,
            packer,
            open: partitions.clone().map(|_| PackedRows::default()).collect(),
            partitions,
            pending,
            next: 0,
            closed_bytes: heads.iter().map(SavedPart::bytes).sum(),
            closed: heads.into(),
            charge,
        }
    }

    /// Takes the row at `slot` off the pending set, and returns whether it was pending. If it was,
    /// the caller must [`add`](Self::add) it.
    #[inline]
    pub(super) fn claim(&mut self, slot: Slot) -> bool {
        self.pending.remove(slot)
    }

    /// Takes the lowest pending slot off the pending set and returns it. The caller must
    /// [`add`](Self::add) its row.
    #[inline]
    pub(super) fn claim_next(&mut self) -> Option<Slot> {
        let slot = self.pending.pop_from(self.next)?;
        self.next = slot;
        Some(slot)
    }

    /// Copies out a row that has been claimed.
    #[inline]
    pub(super) fn add(&mut self, id: u64, stamp: Option<u64>, row: &[u8]) {
        let partition = partition_of(id);
        let open = &mut self.open[partition - self.partitions.start];
        if self.packer.add(open, PART_BYTES, id, stamp, row) {
            self.close(partition);
        }
    }

    /// Whether the capture holds more than the server has room for, so that it must be given up.
    pub(super) fn is_too_large(&self) -> bool {
        self.closed_bytes > 64 * PART_BYTES && self.charge.is_overdrawn()
    }

    pub(super) fn has_part(&self) -> bool {
        !self.closed.is_empty()
    }

    /// Closes the parts that are still being filled. Call this once no row is pending.
    pub(super) fn close_all(&mut self) {
        for partition in self.partitions.clone() {
            self.close(partition);
        }
    }

    pub(super) fn take_part(&mut self) -> Option<SavedPart> {
        let part = self.closed.pop_front()?;
        self.closed_bytes -= part.bytes();
        self.charge.set(self.closed_bytes);
        Some(part)
    }

    fn close(&mut self, partition: usize) {
        let packed = std::mem::take(&mut self.open[partition - self.partitions.start]);
        let part = self.packer.part(packed, partition);
        if part.shape[0] > 0 {
            self.closed_bytes += part.bytes();
            self.charge.set(self.closed_bytes);
            self.closed.push_back(part);
        }
    }
}

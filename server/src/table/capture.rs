//! A table's rows as they were at a save, while training goes on, and which of them have changed since.
//!
//! The writer copies the rows out in the order of their slots. One that is about to change before its turn is copied
//! out at once, so a capture takes memory only for the rows that training reaches first.

use std::collections::VecDeque;
use std::ops::Range;

use gradmill_checkpoint::{Id, Part};
use gradmill_common::table::partition_of;

use super::bits::Bits;
use super::packing::{Packed, Packer};
use super::rows::Slot;
use crate::budget::Charge;

/// A part is closed once it has this size.
const PART_BYTES: usize = 1 << 20;

/// What has happened to a table since a save, for the delta that may follow it.
pub(super) struct Changes {
    pub(super) since: Id,
    pub(super) written: Bits,
    /// The rows that have come since. The save does not have them, so it need not be told if they go.
    inserted: Bits,
    pub(super) removed: Vec<u64>,
}

pub(super) struct Capture {
    pub(super) draft: Id,
    packer: Packer,
    partitions: Range<usize>,
    /// The rows that have not been copied out. None of them is below `next`.
    pending: Bits,
    next: Slot,
    /// By partition.
    open: Vec<Packed>,
    closed: VecDeque<Part>,
    closed_bytes: usize,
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

    /// The row of `id` goes, and the `last` takes its slot.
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
    /// `heads` has one part for each partition, with no rows. They come first.
    pub(super) fn new(
        draft: Id,
        packer: Packer,
        partitions: Range<usize>,
        pending: Bits,
        heads: Vec<Part>,
        charge: Charge,
    ) -> Self {
        Self {
            draft,
            packer,
            open: partitions.clone().map(|_| Packed::default()).collect(),
            partitions,
            pending,
            next: 0,
            closed_bytes: heads.iter().map(Part::bytes).sum(),
            closed: heads.into(),
            charge,
        }
    }

    /// Whether the row at `slot` is still to be copied out. From now on it is not.
    #[inline]
    pub(super) fn claim(&mut self, slot: Slot) -> bool {
        self.pending.remove(slot)
    }

    /// The same for the next row whose turn has come.
    #[inline]
    pub(super) fn claim_next(&mut self) -> Option<Slot> {
        self.pending.pop_from(self.next).inspect(|&slot| self.next = slot)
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

    /// Whether it keeps more than the server has room for.
    pub(super) fn is_too_large(&self) -> bool {
        self.closed_bytes > 64 * PART_BYTES && self.charge.is_overdrawn()
    }

    pub(super) fn has_part(&self) -> bool {
        !self.closed.is_empty()
    }

    /// Call once no row is pending.
    pub(super) fn close_all(&mut self) {
        self.partitions.clone().for_each(|partition| self.close(partition));
    }

    pub(super) fn take_part(&mut self) -> Option<Part> {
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

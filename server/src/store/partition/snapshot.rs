//! A partition's rows, into a checkpoint or a backup, and out of one.

use std::ops::Range;

use gradmill_common::Result;
use gradmill_common::checkpoint::{Part, damaged};
use gradmill_common::table::ID_BYTES;

use super::Partition;
use super::rows::Slot;

impl Partition {
    /// Takes about `bytes` of `rows`, and returns the rest of them.
    pub(in crate::store) fn fill(
        &self,
        rows: Range<usize>,
        bytes: usize,
        blank: Part,
    ) -> (Part, Range<usize>) {
        let (end, stride) = (rows.end.min(self.rows.len()), self.rows.stride());
        let cut = end.min(rows.start + bytes.div_ceil(ID_BYTES + stride));
        let slots = (rows.start..cut).map(|slot| slot as Slot);
        let shape = [slots.len(), stride / self.wide_bytes, self.wide_bytes / blank.dtype.size()];
        let ids = Vec::from_iter(slots.clone().flat_map(|slot| self.rows.id(slot).to_le_bytes()));
        let values = Vec::from_iter(slots.map(|slot| self.rows.row(slot))).concat();
        (
            Part { history: self.history, shape, values: values.into(), ids: ids.into(), ..blank },
            cut..end,
        )
    }

    /// One of the same table and on the same account, with no rows.
    pub(in crate::store) fn emptied(&self) -> Self {
        let (rows, initial) = (self.rows.emptied(), self.initial.clone());
        Self { rows, initial, history: None, held: None, ..*self }
    }

    pub(in crate::store) fn restore(&mut self, part: &Part, file: &str) -> Result<()> {
        let mut ids = Vec::from_iter(part.rows().map(|(id, _)| id));
        ids.sort_unstable();
        if !ids.is_sorted_by(|a, b| a < b) || self.rows.find_all(&ids).iter().any(Option::is_some) {
            return Err(damaged(file, format_args!("it repeats a row of key {}", part.key)));
        }
        self.overwrite(part, false)
    }

    /// A backup follows the rounds while it is being copied, so it may have some of these rows, with
    /// values that mean nothing yet.
    pub(in crate::store) fn overwrite(&mut self, part: &Part, is_first: bool) -> Result<()> {
        if is_first {
            *self = self.emptied();
        }
        let stride = part.shape[1] * self.wide_bytes;
        if stride > self.rows.stride() {
            self.rows.resize_rows(stride, self.rows.stride())?;
        }
        let slots = self.make_room(&Vec::from_iter(part.rows().map(|(id, _)| id)), None)?;
        for ((id, row), slot) in part.rows().zip(slots) {
            let slot = slot.unwrap_or_else(|| self.rows.insert(id));
            let (given, unused) = self.rows.row_mut(slot).split_at_mut(stride);
            given.copy_from_slice(row);
            unused.fill(0);
        }
        self.history = part.history;
        Ok(())
    }
}

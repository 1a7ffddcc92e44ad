//! A partition's rows, into a checkpoint and out of one.

use gradmill_common::Result;
use gradmill_common::checkpoint::{Part, damaged};
use gradmill_common::table::ID_BYTES;

use super::Partition;
use super::rows::Slot;

const PART_BYTES: usize = 8 << 20;

impl Partition {
    /// An empty partition has one too.
    pub(in crate::store) fn parts(&self) -> usize {
        self.rows.len().div_ceil(self.rows_per_part()).max(1)
    }

    pub(in crate::store) fn fill(&self, number: usize, blank: Part) -> Part {
        let (most, stride) = (self.rows_per_part(), self.rows.stride());
        let slots = (number * most..self.rows.len()).take(most).map(|slot| slot as Slot);
        let shape = [slots.len(), stride / self.wide_bytes, self.wide_bytes / blank.dtype.size()];
        let ids = Vec::from_iter(slots.clone().flat_map(|slot| self.rows.id(slot).to_le_bytes()));
        let values = Vec::from_iter(slots.map(|slot| self.rows.row(slot))).concat();
        Part { history: self.history, shape, values: values.into(), ids: ids.into(), ..blank }
    }

    /// One of the same table and under the same budget, with no rows.
    pub(in crate::store) fn emptied(&self) -> Self {
        let (rows, initial) = (self.rows.emptied(), self.initial.clone());
        Self { rows, initial, history: None, held: None, ..*self }
    }

    pub(in crate::store) fn restore(&mut self, part: &Part, file: &str) -> Result<()> {
        let stride = part.shape[1] * self.wide_bytes;
        if stride > self.rows.stride() {
            self.rows.resize_rows(stride, self.rows.stride())?;
        }
        let mut ids = Vec::from_iter(part.rows().map(|(id, _)| id));
        ids.sort_unstable();
        if !ids.is_sorted_by(|a, b| a < b) || self.rows.find_all(&ids).iter().any(Option::is_some) {
            return Err(damaged(file, format_args!("it repeats a row of key {}", part.key)));
        }
        self.rows.reserve(ids.len())?;
        for (id, row) in part.rows() {
            let slot = self.rows.insert(id);
            self.rows.row_mut(slot)[..stride].copy_from_slice(row);
        }
        self.history = part.history;
        Ok(())
    }

    fn rows_per_part(&self) -> usize {
        PART_BYTES.div_ceil(ID_BYTES + self.rows.stride())
    }
}

//! A table's rows, into a checkpoint or a backup, and out of one.

use std::ops::Range;

use bytes::Bytes;
use gradmill_checkpoint::{Part, damaged};
use gradmill_common::Result;
use gradmill_common::device::magnitude;
use gradmill_common::key::SLICE_BYTES;
use gradmill_common::table::{ID_BYTES, partition_of};

use super::rows::Slot;
use super::weights::Weights;
use super::{State, Table};
use crate::work::{Computed, Copied};

/// How much of a table is copied for a checkpoint at once.
const CHUNK_BYTES: usize = 16 << 20;

/// The rows that have been read for a table, and are not yet in place.
pub(crate) struct Restored(Box<Weights>);

impl Table {
    /// A part has rows of one partition, whatever the number of shards.
    pub(crate) fn parts(&self) -> impl Iterator<Item = Part> + Send {
        let mut rest = Some(0..usize::MAX);
        let next_chunk = move || {
            let weights = &self.state.lock().weights;
            let (chunk, more) = weights.split_rows(rest.take()?, CHUNK_BYTES);
            rest = Some(more).filter(|more| !more.is_empty());
            let mut slots = vec![Vec::new(); self.partitions.len()];
            for slot in chunk.clone() {
                slots[partition_of(weights.rows.id(slot)) - self.partitions.start].push(slot);
            }
            // A load expects every partition, so the first chunk has the empty ones too.
            let partitions = self
                .partitions
                .clone()
                .zip(slots)
                .filter(|(_, slots)| chunk.start == 0 || !slots.is_empty());
            Some(Vec::from_iter(
                partitions.map(|(partition, slots)| self.part(weights, partition, &slots)),
            ))
        };
        std::iter::from_fn(next_chunk).flatten()
    }

    /// A part for a backup has rows of any of the bucket's partitions.
    pub(crate) fn copy(&self, term: u64, rows: Range<usize>) -> Result<Computed> {
        let State { weights, steps, .. } = &*self.state.lock();
        let (chunk, rest) = weights.split_rows(rows, SLICE_BYTES);
        let part = self.part(weights, self.partitions.start, &Vec::from_iter(chunk.clone()));
        let (is_first, bound) = (chunk.start == 0, weights.bound.value);
        let prepared =
            steps.iter().filter(|_| is_first).map(|(&series, step)| Ok((series, step.logged()?)));
        let copied = Copied { part, is_first, bound, prepared: prepared.collect::<Result<_>>()? };
        Ok(Computed::Copied { term, copied: Box::new(copied), rest })
    }

    /// A backup follows the rounds while it is being copied, so it may have some of these rows, with
    /// values that mean nothing yet.
    pub(crate) fn overwrite(
        &self,
        Copied { part, is_first, bound, .. }: &Copied,
    ) -> Result<Computed> {
        let weights = &mut self.state.lock().weights;
        if *is_first {
            *weights = weights.emptied();
        }
        weights.take_rows(part)?;
        (weights.history, weights.bound.value) = (part.history, *bound);
        Ok(Computed::Overwritten(Bytes::new()))
    }

    pub(crate) fn restore(
        &self,
        part: &Part,
        file: &str,
        read: &mut Option<Restored>,
    ) -> Result<()> {
        let Restored(weights) =
            read.get_or_insert_with(|| Restored(Box::new(self.state.lock().weights.emptied())));
        let mut ids = Vec::from_iter(part.rows().map(|(id, _)| id));
        ids.sort_unstable();
        if !ids.is_sorted_by(|a, b| a < b)
            || weights.rows.find_all(&ids).iter().any(Option::is_some)
        {
            return Err(damaged(file, format_args!("it repeats a row of key {}", part.key)));
        }
        weights.take_rows(part)?;
        // A partition that has skipped a round for lack of memory is a step behind the others.
        if part
            .history
            .is_some_and(|history| weights.history.is_none_or(|known| history.is_ahead_of(&known)))
        {
            weights.history = part.history;
        }
        let rows = part.rows().map(|(_, row)| &row[..weights.wide_bytes]);
        weights.bound.value = weights.bound.value.max(magnitude(part.dtype, rows));
        Ok(())
    }

    pub(crate) fn install(&self, Restored(restored): Restored) {
        let weights = &mut self.state.lock().weights;
        let version = weights.version + 1;
        *weights = *restored;
        weights.version = version;
    }

    fn part(&self, weights: &Weights, partition: usize, slots: &[Slot]) -> Part {
        let Weights { rows, history, wide_bytes, dtype, .. } = weights;
        Part {
            key: self.spec.key.clone(),
            slice: partition,
            history: *history,
            dtype: dtype.wide(),
            shape: [slots.len(), rows.stride() / wide_bytes, self.spec.layout.elements()],
            values: Vec::from_iter(slots.iter().map(|&slot| rows.row(slot))).concat().into(),
            ids: Vec::from_iter(slots.iter().flat_map(|&slot| rows.id(slot).to_le_bytes())).into(),
        }
    }
}

impl Weights {
    /// The first `bytes` or so of those of `rows` that exist, and the rest of them.
    fn split_rows(&self, rows: Range<usize>, bytes: usize) -> (Range<Slot>, Range<usize>) {
        let end = rows.end.min(self.rows.len());
        let cut = end.min(rows.start + bytes.div_ceil(ID_BYTES + self.rows.stride()));
        (rows.start as Slot..cut as Slot, cut..end)
    }

    /// Sets the weights and state of the part's rows.
    fn take_rows(&mut self, part: &Part) -> Result<()> {
        self.reserve_state(part.shape[1] - 1)?;
        let slots = self.rows.find_and_reserve(&Vec::from_iter(part.rows().map(|(id, _)| id)))?;
        for ((id, row), slot) in part.rows().zip(slots) {
            let slot = slot.unwrap_or_else(|| self.rows.insert(id));
            let (given, unused) = self.rows.row_mut(slot).split_at_mut(row.len());
            given.copy_from_slice(row);
            unused.fill(0);
        }
        Ok(())
    }
}

//! A table's rows, into a checkpoint or a backup, and out of one.

use std::ops::Range;

use bytes::Bytes;
use gradmill_checkpoint::{Extras, Part, damaged};
use gradmill_common::Result;
use gradmill_common::device::magnitude;
use gradmill_common::key::SLICE_BYTES;
use gradmill_common::table::{ID_BYTES, ids_in, partition_of};
use gradmill_proto::data::Scan;
use gradmill_proto::job::LogId;

use super::rows::Slot;
use super::weights::Weights;
use super::{State, Table};
use crate::work::{Computed, Copied};

/// How much of a table is copied for a checkpoint at once.
const CHUNK_BYTES: usize = 16 << 20;

/// The rows that have been read for a table, and are not yet in place.
pub(crate) struct Restored(Box<Weights>);

impl Table {
    /// A part has rows of one partition, whatever the number of shards. Nothing changes the table meanwhile.
    pub(crate) fn parts(&self) -> impl Iterator<Item = Part> + Send {
        let mut next = Some(0);
        let next_chunk = move || {
            let (weights, start) = (&self.state.lock().weights, next.take()?);
            let end = weights.rows.len().min(start + weights.rows_in(CHUNK_BYTES));
            next = Some(end).filter(|&end| end < weights.rows.len());
            let mut slots = vec![Vec::new(); self.partitions.len()];
            for slot in start as Slot..end as Slot {
                slots[partition_of(weights.rows.id(slot)) - self.partitions.start].push(slot);
            }
            // A load expects every partition, so the first chunk has the empty ones too.
            let partitions = self
                .partitions
                .clone()
                .zip(slots)
                .filter(|(_, slots)| start == 0 || !slots.is_empty());
            Some(Vec::from_iter(
                partitions
                    .map(|(partition, slots)| self.part(weights, partition, &slots, start == 0)),
            ))
        };
        std::iter::from_fn(next_chunk).flatten()
    }

    /// A part for a backup has rows of any of the bucket's partitions. `rest` starts at the cursor of a scan, and
    /// past the end of that it counts the partitions whose candidates have been copied. Those come last, as a
    /// backup counts them rightly only once it knows which ids have rows.
    pub(crate) fn copy(&self, log: LogId, rest: Range<usize>) -> Result<Computed> {
        let State { weights, steps, .. } = &*self.state.lock();
        let (first, scan_end) = (self.partitions.start, Scan::END as usize);
        let (part, next) = match rest.start.checked_sub(scan_end) {
            None => {
                let (slots, cursor) =
                    weights.rows.scan(rest.start as u64, weights.rows_in(SLICE_BYTES));
                (self.part(weights, first, &slots, false), cursor as usize)
            }
            Some(copied) => (self.part(weights, first + copied, &[], true), rest.start + 1),
        };
        let end = scan_end + if weights.candidates.is_in_use() { self.partitions.len() } else { 0 };
        let (is_first, bound) = (rest.start == 0, weights.bound.value);
        let prepared = steps
            .iter()
            .filter(|_| is_first)
            .map(|(&series, step)| Ok((series, step.logged(&self.resources.host.private)?)));
        let copied = Copied { part, is_first, bound, prepared: prepared.collect::<Result<_>>()? };
        Ok(Computed::Copied { log, copied: Box::new(copied), rest: next..end })
    }

    /// A backup follows the rounds while it is being copied, so it may have some of these rows, with
    /// values that mean nothing yet.
    pub(crate) fn overwrite(
        &self,
        Copied { part, is_first, bound, .. }: &Copied,
    ) -> Result<Computed> {
        let State { weights, expected, .. } = &mut *self.state.lock();
        if *is_first {
            expected.clear();
            *weights = self.emptied(weights)?;
            weights.candidates.allocate()?;
        }
        (weights.rounds, weights.history, weights.bound.value) =
            (part.extras.rounds, part.history, *bound);
        weights.take_rows(part)?;
        self.publish_counts(weights);
        Ok(Computed::Overwritten(Bytes::new()))
    }

    pub(crate) fn restore(
        &self,
        part: &Part,
        file: &str,
        read: &mut Option<Restored>,
    ) -> Result<()> {
        let Restored(weights) = match read {
            Some(read) => read,
            None => read.insert(Restored(Box::new(self.emptied(&self.state.lock().weights)?))),
        };
        weights.candidates.allocate()?;
        let mut ids = ids_in(&part.ids);
        ids.sort_unstable();
        if !ids.is_sorted_by(|a, b| a < b)
            || weights.rows.find_all(&ids).iter().any(Option::is_some)
        {
            return Err(damaged(file, format_args!("it repeats a row of key {}", part.key)));
        }
        // Under a quorum, one partition may be a round behind another.
        weights.rounds = weights.rounds.max(part.extras.rounds);
        if part
            .history
            .is_some_and(|history| weights.history.is_none_or(|known| history.is_ahead_of(&known)))
        {
            weights.history = part.history;
        }
        weights.take_rows(part)?;
        let rows = part.rows().map(|(_, row)| &row[..weights.format.wide_bytes]);
        weights.bound.value = weights.bound.value.max(magnitude(part.dtype, rows));
        Ok(())
    }

    pub(crate) fn install(&self, Restored(mut restored): Restored) {
        restored.rows.sort_by_age();
        let weights = &mut self.state.lock().weights;
        (restored.version, restored.counts) = (weights.version + 1, weights.counts);
        *weights = *restored;
        self.publish_counts(weights);
    }

    /// A table like `weights` with no rows.
    fn emptied(&self, weights: &Weights) -> Result<Weights> {
        let mut empty = Weights::new(&self.spec, self.partitions.clone(), self.account.clone());
        (empty.is_bound_shared, empty.version, empty.counts) =
            (false, weights.version + 1, weights.counts);
        empty.reserve_state(weights.state_bytes())?;
        Ok(empty)
    }

    fn part(
        &self,
        weights: &Weights,
        partition: usize,
        slots: &[Slot],
        with_candidates: bool,
    ) -> Part {
        let Weights { rows, history, format, rounds, .. } = weights;
        let is_row_wise = history.is_some_and(|history| history.is_row_wise());
        let tensors = if is_row_wise { 0 } else { weights.state_bytes() / format.wide_bytes };
        let (state_bytes, stride) =
            (tensors * format.wide_bytes, (1 + tensors) * format.wide_bytes);
        let mut wide = weights.scratch(state_bytes, 1);
        let wide = &mut bytemuck::cast_slice_mut(&mut wide)[..stride];
        let (mut values, mut row_state) = (Vec::with_capacity(slots.len() * stride), Vec::new());
        for row in slots.iter().map(|&slot| rows.row(slot)) {
            format.load(row, state_bytes, wide);
            values.extend_from_slice(wide);
            if is_row_wise {
                row_state.extend_from_slice(&row[format.stored_bytes..][..format.number_bytes()]);
            }
        }
        let list = |number: &dyn Fn(Slot) -> u64| {
            Bytes::from(
                Vec::from_iter(slots.iter().map(|&slot| number(slot).to_le_bytes()))
                    .into_flattened(),
            )
        };
        let extras = Extras {
            rounds: *rounds,
            row_state: row_state.into(),
            stamps: rows.ages().map(|ages| list(&|slot| ages.stamp(slot))).unwrap_or_default(),
            candidates: if with_candidates {
                weights.candidates.export(partition)
            } else {
                Bytes::new()
            },
        };
        Part {
            key: self.spec.key.clone(),
            slice: partition,
            history: *history,
            dtype: format.dtype.wide(),
            shape: [slots.len(), 1 + tensors, self.spec.layout.elements()],
            values: values.into(),
            ids: list(&|slot| rows.id(slot)),
            extras,
        }
    }
}

impl Weights {
    /// How many rows make about so many bytes of a part.
    fn rows_in(&self, bytes: usize) -> usize {
        bytes.div_ceil(ID_BYTES + self.format.wide_bytes + self.state_bytes())
    }

    /// Sets the weights, state and age of the part's rows, and takes its candidates.
    fn take_rows(&mut self, part: &Part) -> Result<()> {
        let (format, Extras { row_state, stamps, candidates, .. }) = (self.format, &part.extras);
        let is_row_wise =
            !row_state.is_empty() || self.history.is_some_and(|history| history.is_row_wise());
        let tensor_bytes = (part.shape[1] - 1) * format.wide_bytes;
        self.reserve_state(tensor_bytes.max(usize::from(is_row_wise) * format.number_bytes()))?;
        self.candidates.import(part.slice, candidates);
        self.rows.remove_all(&ids_in(&part.ids));
        self.rows.reserve(part.shape[0])?;
        if part.shape[0] > 0 {
            self.rows.forget_order();
        }

        let (mut stamps, now) = (ids_in(stamps).into_iter(), self.now());
        let (mut numbers, mut wide) =
            (row_state.chunks(format.number_bytes()), self.scratch(tensor_bytes, 1));
        let wide = &mut bytemuck::cast_slice_mut(&mut wide)[..format.wide_bytes + tensor_bytes];
        for (id, row) in part.rows() {
            let stamp = self.adopt_stamp(stamps.next(), now);
            self.latest_stamp = self.latest_stamp.max(stamp);
            let slot = self.rows.insert(id, stamp);
            // A file's bytes may not be aligned.
            wide.copy_from_slice(row);
            format.store(wide, None, self.rows.row_mut(slot));
            if let Some(number) = numbers.next() {
                self.rows.row_mut(slot)[format.stored_bytes..][..number.len()]
                    .copy_from_slice(number);
            }
        }
        Ok(())
    }
}

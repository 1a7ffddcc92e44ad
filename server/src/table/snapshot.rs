//! A table's rows, into a checkpoint or a backup, and out of one.

use std::ops::Range;

use bytes::Bytes;
use gradmill_checkpoint::{Delta, Extras, Id, Part, damaged};
use gradmill_common::device::magnitude;
use gradmill_common::key::SLICE_BYTES;
use gradmill_common::table::{ID_BYTES, ids_in, partition_of};
use gradmill_common::{Error, Result};
use gradmill_proto::data::Scan;
use gradmill_proto::job::LogId;
use parking_lot::MutexGuard;

use super::bits::Bits;
use super::capture::{Capture, Changes};
use super::packing::{Packed, Packer};
use super::rows::Slot;
use super::weights::Weights;
use super::{State, Table};
use crate::work::{Computed, Copied};

/// A save copies so much of a table at once, and then lets training go on.
const LOCKED_BYTES: usize = 256 << 10;

/// The rows that have been read for a table, and are not yet in place.
pub(crate) struct Restored(Box<Weights>);

impl Table {
    /// Keeps the present rows for a draft: all of them or, if it knows what has changed since the `base`, only
    /// that. Each part has rows of one partition, whatever the number of shards.
    pub(crate) fn capture(&self, draft: Id, base: Option<Id>) {
        let weights = &mut self.state.lock().weights;
        let changes = weights.rows.changes.replace(Changes::since(draft));
        let changes = changes.filter(|changes| Some(changes.since) == base);
        let packer = Packer::new(&self.spec, weights, changes.is_some());
        let mut removed = vec![Vec::new(); self.partitions.len()];
        for &id in changes.iter().flat_map(|changes| &changes.removed) {
            removed[partition_of(id) - self.partitions.start].extend(id.to_le_bytes());
        }
        let head = |(partition, removed): (usize, Vec<u8>)| {
            let mut part = packer.part(Packed::default(), partition);
            let (changed, candidate_sets) = weights.candidates.export_changed(partition);
            part.extras.candidates = match &mut part.delta {
                Some(delta) => {
                    *delta = Delta { removed: removed.into(), candidate_sets };
                    changed
                }
                None => weights.candidates.export(partition),
            };
            part
        };
        let heads = self.partitions.clone().zip(removed).map(head).collect();
        let pending = changes.map_or_else(|| Bits::below(weights.rows.len()), |all| all.written);
        let (partitions, charge) = (self.partitions.clone(), self.resources.budget.charge(0));
        weights.rows.capture =
            Some(Capture::new(draft, packer, partitions, pending, heads, charge));
    }

    /// The next part of that capture, or `None` after the last. Training waits while it is made.
    pub(crate) fn next_part(&self, draft: Id) -> Result<Option<Part>> {
        loop {
            let mut state = self.state.lock();
            let rows = &mut state.weights.rows;
            for _ in 0..LOCKED_BYTES.div_ceil(rows.stride()) {
                let Some(capture) = rows.capture.as_mut().filter(|each| each.draft == draft) else {
                    return Err(Error::Checkpoint(format!(
                        "more rows of table {} have changed during the save than the server can keep under \
                         its GRADMILL_MEMORY_LIMIT; use save in place of save_async",
                        self.spec.key
                    )));
                };
                if capture.has_part() {
                    return Ok(capture.take_part());
                }
                let Some(slot) = capture.claim_next() else {
                    capture.close_all();
                    return Ok(capture.take_part());
                };
                rows.copy_out(slot);
            }
            MutexGuard::unlock_fair(state);
        }
    }

    pub(crate) fn end_capture(&self, draft: Id) {
        self.state.lock().weights.rows.capture.take_if(|capture| capture.draft == draft);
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
        let (mut packer, mut packed) = (Packer::new(&self.spec, weights, false), Packed::default());
        let rows = &weights.rows;
        for &slot in slots {
            packer.add(&mut packed, SLICE_BYTES, rows.id(slot), rows.stamp(slot), rows.row(slot));
        }
        let mut part = packer.part(packed, partition);
        if with_candidates {
            part.extras.candidates = weights.candidates.export(partition);
        }
        part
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

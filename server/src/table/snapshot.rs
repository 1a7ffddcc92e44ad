//! Copies a table's rows to a checkpoint or a backup, and restores them from one.

use std::ops::Range;

use bytes::Bytes;
use gradmill_checkpoint::{Delta, Extras, Id, SavedPart, damaged};
use gradmill_common::device::magnitude;
use gradmill_common::key::SLICE_BYTES;
use gradmill_common::table::{ID_BYTES, ids_in, partition_of};
use gradmill_common::{Error, Result};
use gradmill_proto::data::Scan;
use gradmill_proto::job::LogId;
use parking_lot::MutexGuard;

use super::addressing::Slot;
use super::bits::Bits;
use super::capture::{Capture, Changes};
use super::packing::PackedRows;
use super::weights::Weights;
use super::{State, Table};
use crate::work::{Computed, CopiedPart};

/// How much of a table a save copies under one hold of the lock, before it lets training go on.
const LOCKED_BYTES: usize = 256 << 10;

/// A table's rows from a checkpoint, which are not yet installed.
pub(crate) struct RestoredWeights(Box<Weights>);

impl Table {
    /// Starts a capture of the present rows for `draft`. If the table has tracked its changes since
    /// the checkpoint `base`, it captures only those. Each part has rows of one partition, so that
    /// any number of shards can load it.
    pub(crate) fn capture(&self, draft: Id, base: Option<Id>) {
        let weights = &mut self.state.lock().weights;
        let changes = weights.rows.changes.replace(Changes::since(draft));
        let changes = changes.filter(|changes| Some(changes.since) == base);
        let packer = weights.packer(&self.spec, changes.is_some());
        let mut removed = vec![Vec::new(); self.partitions.len()];
        for &id in changes.iter().flat_map(|changes| &changes.removed) {
            removed[partition_of(id) - self.partitions.start].extend(id.to_le_bytes());
        }
        // A partition's first part has no rows. It carries the candidates and the removed ids.
        let head = |(partition, removed): (usize, Vec<u8>)| {
            let mut part = packer.part(PackedRows::default(), partition);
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
        let pending = match changes {
            Some(changes) => changes.written,
            None => Bits::below(weights.rows.len()),
        };
        let partitions = self.partitions.clone();
        let charge = self.resources.budget.charge(0);
        weights.rows.capture =
            Some(Capture::new(draft, packer, partitions, pending, heads, charge));
    }

    /// Returns the next part of the capture for `draft`, or `None` after the last. It holds the
    /// table's lock while it copies, and hands it over after every [`LOCKED_BYTES`].
    pub(crate) fn next_part(&self, draft: Id) -> Result<Option<SavedPart>> {
        loop {
            let mut state = self.state.lock();
            let rows = &mut state.weights.rows;
            for _ in 0..LOCKED_BYTES.div_ceil(rows.stride()) {
                let Some(capture) = rows.capture.as_mut().filter(|open| open.draft == draft) else {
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

    /// Copies the next piece of the table for a backup. The piece may have rows of any of the
    /// bucket's partitions.
    ///
    /// `rest.start` says where to go on. Below [`Scan::END`] it is the cursor of a scan over the
    /// rows. From there on it counts the partitions whose candidates have been copied. Candidates
    /// come last, because a backup counts them correctly only once it knows which ids have rows.
    pub(crate) fn copy(&self, log: LogId, rest: Range<usize>) -> Result<Computed> {
        let State { weights, steps, .. } = &*self.state.lock();
        let first = self.partitions.start;
        let scan_end = Scan::END as usize;
        let (part, next) = match rest.start.checked_sub(scan_end) {
            None => {
                let (slots, cursor) =
                    weights.rows.scan(rest.start as u64, weights.rows_in(SLICE_BYTES));
                (self.part(weights, first, &slots, false), cursor as usize)
            }
            Some(copied) => (self.part(weights, first + copied, &[], true), rest.start + 1),
        };
        let end = scan_end + if weights.candidates.is_in_use() { self.partitions.len() } else { 0 };
        let is_first = rest.start == 0;
        let mut prepared = Vec::new();
        if is_first {
            for (&series, step) in steps {
                prepared.push((series, step.logged(&self.resources.host.private)?));
            }
        }
        let copied = CopiedPart { part, is_first, bound: weights.bound.value, prepared };
        Ok(Computed::Copied { log, copied: Box::new(copied), rest: next..end })
    }

    /// On a backup: installs one piece of the primary's copy. A backup repeats rounds while it is
    /// being copied, so it may already have some of these rows, with values that mean nothing. The
    /// piece replaces them.
    pub(crate) fn overwrite(
        &self,
        CopiedPart { part, is_first, bound, .. }: &CopiedPart,
    ) -> Result<Computed> {
        let State { weights, expected, .. } = &mut *self.state.lock();
        if *is_first {
            expected.clear();
            *weights = self.emptied(weights)?;
            weights.candidates.allocate()?;
        }
        weights.rounds = part.extras.rounds;
        weights.history = part.history;
        weights.bound.value = *bound;
        weights.take_rows(part)?;
        self.publish_counts(weights);
        Ok(Computed::Overwritten(Bytes::new()))
    }

    /// Adds one part of a checkpoint to `read`, a new table that is built beside the present one. A
    /// repeated id means that `file` is damaged.
    pub(crate) fn restore(
        &self,
        part: &SavedPart,
        file: &str,
        read: &mut Option<RestoredWeights>,
    ) -> Result<()> {
        let RestoredWeights(weights) = match read {
            Some(read) => read,
            None => {
                read.insert(RestoredWeights(Box::new(self.emptied(&self.state.lock().weights)?)))
            }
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

    /// Replaces the table's rows with the restored ones.
    pub(crate) fn install(&self, RestoredWeights(mut restored): RestoredWeights) {
        restored.rows.sort_by_age();
        let weights = &mut self.state.lock().weights;
        restored.version = weights.version + 1;
        restored.counts = weights.counts;
        *weights = *restored;
        self.publish_counts(weights);
    }

    /// Returns a table with no rows that is to replace `weights`. It has the same room for state in
    /// each row, and continues the version and the counts.
    fn emptied(&self, weights: &Weights) -> Result<Weights> {
        let mut empty = Weights::new(&self.spec, self.partitions.clone(), self.account.clone());
        empty.is_bound_shared = false;
        empty.version = weights.version + 1;
        empty.counts = weights.counts;
        empty.reserve_state(weights.state_bytes())?;
        Ok(empty)
    }

    /// Packs the rows at `slots` into a part for a backup, with the candidates of `partition` if
    /// asked.
    fn part(
        &self,
        weights: &Weights,
        partition: usize,
        slots: &[Slot],
        with_candidates: bool,
    ) -> SavedPart {
        let mut packer = weights.packer(&self.spec, false);
        let mut packed = PackedRows::default();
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
    /// About how many rows make a part of `bytes` bytes.
    fn rows_in(&self, bytes: usize) -> usize {
        bytes.div_ceil(ID_BYTES + self.format.wide_bytes + self.state_bytes())
    }

    /// Stores the part's rows with their state and age, in place of any rows with the same ids, and
    /// imports its candidates.
    fn take_rows(&mut self, part: &SavedPart) -> Result<()> {
        let format = self.format;
        let Extras { row_state, stamps, candidates, .. } = &part.extras;
        let is_row_wise =
            !row_state.is_empty() || self.history.is_some_and(|history| history.is_row_wise());
        let tensor_bytes = (part.shape[1] - 1) * format.wide_bytes;
        let row_state_bytes = if is_row_wise { format.number_bytes() } else { 0 };
        self.reserve_state(tensor_bytes.max(row_state_bytes))?;
        self.candidates.import(part.slice, candidates);
        self.rows.remove_all(&ids_in(&part.ids));
        self.rows.reserve(part.shape[0])?;
        if part.shape[0] > 0 {
            self.rows.forget_order();
        }

        let mut stamps = ids_in(stamps).into_iter();
        let now = self.now();
        let mut numbers = row_state.chunks(format.number_bytes());
        let mut wide = self.format.scratch(tensor_bytes, 1);
        let wide = &mut bytemuck::cast_slice_mut(&mut wide)[..format.wide_bytes + tensor_bytes];
        for (id, row) in part.rows() {
            let stamp = self.adopt_stamp(stamps.next(), now);
            self.latest_stamp = self.latest_stamp.max(stamp);
            let slot = self.rows.insert(id, stamp);
            // The row goes through an aligned buffer, because a file's bytes may not be aligned.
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

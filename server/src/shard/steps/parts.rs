//! Lets a step's parts outlive both the worker that ran them and the server that added them up.
//!
//! Once all parts have arrived, the workers leave the code that could compute them again. So in a
//! replicated job no worker hears that the last part has arrived until the backup has them all. The
//! backup gets each bucket's sum as soon as that is final, and what is not in a sum at the end.

use bytes::Bytes;
use gradmill_proto::data::BucketId;
use gradmill_proto::log::{Entry, EntryKind, PartsEntry, Payload, StepEntry, SumInfo};
use gradmill_proto::step::{Contribution, SeriesId, StepReply};

use super::Shard;
use crate::step::{ArrivedParts, Stage};

impl Shard {
    /// Tells the workers which of their parts have arrived, once the backups know enough.
    pub(super) fn confirm_parts(&mut self, id: SeriesId) {
        let open = &self.series[&id].open;
        if self.job.is_replicated && matches!(open.stage, Stage::Gathering) {
            if open.parts.is_complete() && !open.are_parts_logged {
                // The stores may still be copying their sums.
                if self.context.has_step_work(id) {
                    return;
                }
                self.log_unsummed_parts(id);
            } else if open.logged_parts.is_empty()
                && open.unconfirmed_parts.values().any(|&count| count > 0)
            {
                // A backup that takes over with only this entry retries the attempt. The workers
                // then know that what they have heard so far no longer holds.
                self.log_parts(
                    id,
                    Entry::of_shard(entry_kind(id, PartsEntry::Begun), Bytes::new()),
                );
            }
        }
        let series = self.series.entry(id).or_default();
        let attempt = series.progress.attempt;
        let unconfirmed = std::mem::take(&mut series.open.unconfirmed_parts);
        if matches!(series.open.stage, Stage::Gathering) {
            for (rank, count) in unconfirmed {
                self.send_when_logged(rank, id, attempt, StepReply::HasParts(count));
            }
        }
    }

    /// Takes the copy that a bucket's store has made of its sum.
    pub(super) fn log_sum(
        &mut self,
        id: SeriesId,
        bucket_id: BucketId,
        copy: Option<(SumInfo, Bytes)>,
    ) {
        match copy.zip(self.buckets.get(bucket_id)) {
            Some(((info, sum), bucket)) => {
                let kind = entry_kind(id, PartsEntry::Sum(info));
                self.log_parts(id, Entry::of_keys(bucket_id, bucket.num_keys(), kind, sum))
            }
            None => self.series.entry(id).or_default().open.has_uncopied_sum = true,
        }
    }

    /// Logs the contributions that are in no sum, and then that the backups have all parts.
    fn log_unsummed_parts(&mut self, id: SeriesId) {
        let open = &mut self.series.entry(id).or_default().open;
        open.are_parts_logged = true;
        if open.has_uncopied_sum {
            tracing::warn!(
                "shard {} could not copy a sum for its backup, so this step would not survive the \
                 loss of both this server and a worker",
                self.number
            );
            return;
        }
        let senders = open.parts.encode();
        for bucket_id in open.buckets.clone() {
            let Some(bucket) = self.buckets.get(bucket_id) else { continue };
            let keys = bucket.num_keys();
            for (rank, content, payload) in bucket.unsummed_parts(id) {
                let kind = entry_kind(id, PartsEntry::Unsummed { rank, content });
                self.log_parts(id, Entry::of_keys(bucket_id, keys, kind, payload));
            }
        }
        self.log_parts(id, Entry::of_shard(entry_kind(id, PartsEntry::Complete), senders));
    }

    /// Sends an entry to the backups, and keeps it for any backup that is added later.
    fn log_parts(&mut self, id: SeriesId, entry: Entry) {
        self.logs.append(&entry, &mut self.context.actions);
        self.series.entry(id).or_default().open.logged_parts.push(entry);
    }

    /// On a backup that has become the primary: goes on with each attempt of which it has all parts.
    pub(in crate::shard) fn restore_parts(&mut self) {
        for id in Vec::from_iter(self.series.keys().copied()) {
            let open = &mut self.series.entry(id).or_default().open;
            let Some(last) = open.logged_parts.last() else { continue };
            let is_complete = last.kind == entry_kind(id, PartsEntry::Complete);
            if !is_complete || !matches!(open.stage, Stage::Gathering) {
                continue;
            }
            open.parts = ArrivedParts::decode(&last.payload.values);
            open.are_parts_logged = true;
            let entries = open.logged_parts.clone();
            // The old primary may have begun to prepare the step.
            self.drop_followed_attempt(id);
            let mut entries = (0..).zip(entries);
            if let Err(reason) =
                entries.try_for_each(|(sequence, entry)| self.restore(id, sequence, entry))
            {
                tracing::warn!(
                    "shard {} cannot restore the parts of a step: {reason}",
                    self.number
                );
                self.vote_to_retry(id);
            }
        }
    }

    /// Hands one logged entry to its buckets. `sequence` is the entry's place among the others.
    fn restore(&mut self, id: SeriesId, sequence: u64, entry: Entry) -> Result<(), String> {
        let Entry { bucket: first, keys, kind, payload: Payload { mut values, .. } } = entry;
        let EntryKind::Step(_, StepEntry::Parts(entry)) = kind else { return Ok(()) };
        match entry {
            PartsEntry::Begun | PartsEntry::Complete => Ok(()),
            PartsEntry::Sum(info) => {
                let covered = self.buckets.covering(first, keys);
                for bucket_id in covered.ok_or_else(|| self.not_held(first))? {
                    let Some(bucket) = self.buckets.get_mut(bucket_id) else { continue };
                    let sum = values.split_to(bucket.sum_bytes().min(values.len()));
                    bucket.restore_sum(id, info, sum, &mut self.context)?;
                    self.series.entry(id).or_default().open.buckets.insert(bucket_id);
                }
                Ok(())
            }
            PartsEntry::Unsummed { rank, content } => {
                // As contributions of one part, these are added in the order of their sequences.
                let contribution = Contribution {
                    sequence,
                    bucket: first,
                    keys,
                    priority: 0,
                    part: Some(0),
                    content,
                    payload: values,
                };
                if keys == 1 {
                    self.add_to_bucket(rank, id, contribution)
                } else {
                    self.add_to_each(rank, id, contribution)
                }
            }
        }
    }
}

fn entry_kind(id: SeriesId, entry: PartsEntry) -> EntryKind {
    EntryKind::Step(id, StepEntry::Parts(entry))
}

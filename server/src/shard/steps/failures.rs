//! What becomes of steps when a worker is lost, or when the shard gets another primary.
//!
//! The backup has everything that a shard has prepared before any worker hears its vote. So once
//! all votes are cast, the step can be applied whichever node is lost, and until then it can be
//! retried. A step with parts cannot always be retried, so `parts.rs` gives the backup its sums
//! earlier.

use std::collections::BTreeMap;

use bytes::Bytes;
use gradmill_proto::job::Presence;
use gradmill_proto::log::{Entry, EntryKind, SeriesProgress, StepEntry};
use gradmill_proto::step::{SeriesId, StepReply};

use super::Shard;
use crate::shard::phase::Phase;
use crate::step::{Attempt, Series, Stage, roster_hash};

impl Shard {
    /// Forgets a process that has lost its rank. Its contributions may be incomplete and cannot be
    /// taken out of the sums, so the attempts that it took part in are retried, unless they have
    /// all their parts.
    pub(in crate::shard) fn vacate_steps(&mut self, rank: u32) {
        let is_affected = |id: &SeriesId| id.owner.is_none_or(|owner| owner == rank);
        for id in Vec::from_iter(self.series.keys().copied().filter(is_affected)) {
            let series = self.series.entry(id).or_default();
            series.read_tickets.remove(&rank);
            let open = &mut series.open;
            open.unconfirmed_parts.remove(&rank);
            open.reads.retain(|(reader, _)| *reader != rank);
            for pulls in open.pulls.values_mut() {
                pulls.retain(|pull| pull.rank != rank);
            }
            let was_contributor = open.contributors.remove(&rank).is_some();
            open.has_lost_owner |= was_contributor && id.owner.is_some();
            // Under a quorum, another shard may have counted the worker even if this one has not
            // heard from it.
            let must_retry =
                (was_contributor || open.quorum.is_some()) && !open.parts.is_complete();
            if must_retry && self.phase == Phase::Serving {
                self.vote_to_retry(id);
            }
        }
        for other in 0..self.context.num_workers() {
            self.send_orphan_votes(other);
        }
    }

    /// Whether the shard has voted in a series that belongs to one worker, and the process that
    /// began the attempt is gone.
    pub(super) fn is_orphan(&self, id: SeriesId) -> bool {
        let series = &self.series[&id];
        let Some(owner) = id.owner else { return false };
        let Some(holder) = self.job.workers.get(owner as usize) else { return false };
        let is_from_lost_process = |roster| {
            holder.presence == Presence::Lost
                || roster != roster_hash(&self.job, [owner].into_iter())
        };
        let vote = series.progress.vote.as_ref();
        vote.is_some_and(|vote| {
            series.open.has_lost_owner
                || (vote.proposal.is_some() && is_from_lost_process(vote.roster))
        })
    }

    /// Sends a worker the votes of orphaned attempts. Other shards may already have applied such a
    /// step, so any worker is asked to finish it.
    pub(in crate::shard) fn send_orphan_votes(&mut self, rank: u32) {
        let orphans = self
            .series
            .iter()
            .filter(|(id, _)| self.phase == Phase::Serving && self.is_orphan(**id));
        let votes = orphans.filter_map(|(&id, series)| {
            Some((id, series.progress.attempt, series.progress.vote.clone()?))
        });
        for (id, attempt, vote) in Vec::from_iter(votes) {
            self.send_when_logged(rank, id, attempt, StepReply::Voted(vote));
        }
    }

    pub(in crate::shard) fn log_progress(&mut self, id: SeriesId) {
        if !self.logs.open.is_empty() {
            self.logs.append(&self.progress_entry(id), &mut self.context.actions);
        }
    }

    pub(in crate::shard) fn progress_entry(&self, id: SeriesId) -> Entry {
        let kind = EntryKind::Step(id, StepEntry::Progress(self.series[&id].progress.clone()));
        Entry::of_shard(kind, Bytes::new())
    }

    /// On a backup: takes the primary's progress in a series. An entry without a vote begins a new
    /// attempt, so the buckets drop what they still have of an earlier one.
    pub(in crate::shard) fn follow_progress(&mut self, id: SeriesId, progress: SeriesProgress) {
        let series = self.series.entry(id).or_default();
        series.open.stage = if progress.vote.is_some() { Stage::Voted } else { Stage::Gathering };
        series.open.logged_parts.clear();
        let is_anew = progress.vote.is_none() || progress.attempt != series.progress.attempt;
        series.progress = progress;
        if is_anew {
            self.drop_followed_attempt(id);
        }
    }

    /// Has the buckets drop what a primary has logged of the open attempt's preparation.
    pub(super) fn drop_followed_attempt(&mut self, id: SeriesId) {
        for bucket_id in std::mem::take(&mut self.series.entry(id).or_default().open.buckets) {
            if let Some(bucket) = self.buckets.get_mut(bucket_id) {
                bucket.end_step(id, None, true, &mut self.context);
            }
        }
    }

    /// On a backup that has become the primary: marks the attempts that the old primary had begun
    /// to apply when it was lost.
    pub(in crate::shard) fn find_partly_applied_steps(&mut self) {
        for (id, series) in &mut self.series {
            let open = BTreeMap::from([(id.clock, series.progress.steps)]);
            series.open.is_partly_applied = series.progress.vote.is_some()
                && self.buckets.iter().any(|bucket| bucket.is_past(&open));
        }
    }

    /// Votes to retry each attempt that has begun and is still gathering, unless it has all its
    /// parts. A backup that has become the primary may have only some of what the old primary had,
    /// and a primary that hands over cannot pass its sums on.
    pub(in crate::shard) fn retry_begun_steps(&mut self) {
        let begun = self.series.iter().filter(|(_, Series { open, .. })| {
            let has_begun = !open.buckets.is_empty() || !open.logged_parts.is_empty();
            has_begun && !open.parts.is_complete()
        });
        for id in Vec::from_iter(begun.map(|(&id, _)| id)) {
            self.vote_to_retry(id);
        }
    }

    /// Whether no bucket has contributions that the workers would have to resend after a handover.
    pub(in crate::shard) fn is_between_steps(&self) -> bool {
        self.series.values().all(|series| series.open.buckets.is_empty())
    }

    /// Whether a step has all its parts here. The shard must keep them until the step ends, because
    /// the workers may no longer be able to compute them again.
    pub(in crate::shard) fn has_all_parts_of_a_step(&self) -> bool {
        self.series.values().any(|series| series.open.parts.is_complete())
    }

    /// Gives up the open attempts before a handover. The stores must be idle. Returns true once no
    /// attempt is being prepared or applied, and the backups have confirmed everything.
    pub(in crate::shard) fn abandon_steps(&mut self) -> bool {
        let is_busy = |stage: &Stage| matches!(stage, Stage::Preparing { .. } | Stage::Ending(_));
        if self.series.values().any(|series| is_busy(&series.open.stage)) {
            return false;
        }
        self.retry_begun_steps();
        for series in self.series.values_mut() {
            let Attempt { stage, buckets, .. } = std::mem::take(&mut series.open);
            series.open = Attempt { stage, buckets, ..Attempt::default() };
        }
        self.logs.are_confirmed()
    }
}

//! What becomes of steps when a worker is lost, or when the shard gets another primary.
//!
//! The backup has all that a shard has prepared before anybody hears its vote. So once all votes are cast,
//! the step can be applied whoever is lost, and until then it can be retried.

use std::collections::BTreeMap;

use gradmill_proto::data::BucketId;
use gradmill_proto::job::Presence;
use gradmill_proto::log::{Entry, EntryKind, Payload, Standing, StepEntry};
use gradmill_proto::step::{SeriesId, StepReply};

use super::Shard;
use crate::shard::duty::Duty;
use crate::step::{Attempt, Stage, roster_hash};

impl Shard {
    /// Forgets a process that has lost its rank. What it has contributed may be in the sums, or lack a part.
    pub(in crate::shard) fn vacate_steps(&mut self, rank: u32) {
        for id in Vec::from_iter(
            self.series.keys().copied().filter(|id| id.owner.is_none_or(|owner| owner == rank)),
        ) {
            let series = self.series.entry(id).or_default();
            series.read_tickets.remove(&rank);
            let open = &mut series.open;
            open.reads.retain(|(reader, _)| *reader != rank);
            open.pulls.values_mut().for_each(|pulls| pulls.retain(|pull| pull.rank != rank));
            let was_member = open.members.remove(&rank).is_some();
            open.has_lost_owner |= was_member && id.owner.is_some();
            // Under a quorum, another shard may have counted it.
            let is_spoilt = (was_member || open.quorum.is_some()) && !open.parts.is_complete();
            if is_spoilt && self.duty == Duty::Serving {
                self.vote_to_retry(id);
            }
        }
        (0..self.context.num_workers()).for_each(|other| self.tell_of_orphans(other));
    }

    /// Whether the series is one worker's own, and the process that began its attempt is gone.
    pub(super) fn is_orphan(&self, id: SeriesId) -> bool {
        let (series, Some(owner)) = (&self.series[&id], id.owner) else { return false };
        let Some(holder) = self.job.workers.get(owner as usize) else { return false };
        let is_anothers = |roster| {
            holder.presence == Presence::Lost
                || roster != roster_hash(&self.job, [owner].into_iter())
        };
        let vote = series.standing.vote.as_ref();
        vote.is_some_and(|vote| {
            series.open.has_lost_owner || (vote.proposal.is_some() && is_anothers(vote.roster))
        })
    }

    /// Other shards may have applied such a step, so any worker is asked to see it through.
    pub(in crate::shard) fn tell_of_orphans(&mut self, rank: u32) {
        let orphans =
            self.series.iter().filter(|(id, _)| self.duty == Duty::Serving && self.is_orphan(**id));
        let votes = orphans.filter_map(|(&id, series)| {
            Some((id, series.standing.attempt, series.standing.vote.clone()?))
        });
        for (id, attempt, vote) in Vec::from_iter(votes) {
            self.tell(rank, id, attempt, StepReply::Voted(vote));
        }
    }

    pub(in crate::shard) fn log_standing(&mut self, id: SeriesId) {
        if !self.logs.open.is_empty() {
            self.logs.append(&self.standing_entry(id), &mut self.context.actions);
        }
    }

    pub(in crate::shard) fn standing_entry(&self, id: SeriesId) -> Entry {
        let kind = EntryKind::Step(id, StepEntry::Standing(self.series[&id].standing.clone()));
        Entry { bucket: BucketId::of_key(0), keys: 1, kind, payload: Payload::default() }
    }

    /// Without a vote, the entry begins an attempt, and what the backup still has is from an earlier one.
    pub(in crate::shard) fn follow_standing(&mut self, id: SeriesId, standing: Standing) {
        let series = self.series.entry(id).or_default();
        series.open.stage = if standing.vote.is_some() { Stage::Voted } else { Stage::Gathering };
        if standing.vote.is_none() || standing.attempt != series.standing.attempt {
            for place in std::mem::take(&mut series.open.buckets) {
                if let Some(bucket) = self.buckets.get_mut(place) {
                    bucket.end_step(id, None, true, &mut self.context);
                }
            }
        }
        series.standing = standing;
    }

    /// For a backup that has become the primary, which may have been lost while it applied a step.
    pub(in crate::shard) fn find_partly_applied_steps(&mut self) {
        for (id, series) in &mut self.series {
            let open = BTreeMap::from([(id.clock, series.standing.steps)]);
            series.open.is_partly_applied = series.standing.vote.is_some()
                && self.buckets.iter().any(|bucket| bucket.is_past(&open));
        }
    }

    /// For a backup that has become the primary. It may have only a part of what was being prepared.
    pub(in crate::shard) fn take_over_steps(&mut self) {
        let begun = self.series.iter().filter(|(_, series)| !series.open.buckets.is_empty());
        Vec::from_iter(begun.map(|(&id, _)| id)).into_iter().for_each(|id| self.vote_to_retry(id));
    }

    /// Whether no step has sent the shard anything that a handover would have the workers send again.
    pub(in crate::shard) fn is_between_steps(&self) -> bool {
        self.series.values().all(|series| series.open.buckets.is_empty())
    }

    /// Whether a step has all its parts here. Their senders may be gone, so they must stay until its end.
    pub(in crate::shard) fn has_all_parts_of_a_step(&self) -> bool {
        self.series.values().any(|series| series.open.parts.is_complete())
    }

    /// For a primary that hands the shard over, and whose stores are idle. Returns whether the backup has all.
    pub(in crate::shard) fn abandon_steps(&mut self) -> bool {
        let is_busy = |stage: &Stage| matches!(stage, Stage::Preparing { .. } | Stage::Ending(_));
        if self.series.values().any(|series| is_busy(&series.open.stage)) {
            return false;
        }
        self.take_over_steps();
        for series in self.series.values_mut() {
            let Attempt { stage, buckets, .. } = std::mem::take(&mut series.open);
            series.open = Attempt { stage, buckets, ..Attempt::default() };
        }
        self.logs.are_confirmed()
    }
}

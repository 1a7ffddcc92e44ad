//! Prepares an attempt once every worker is ready, votes, and carries out the decision.

use std::sync::Arc;

use gradmill_proto::data::{BucketId, Outcome};
use gradmill_proto::log::Applied;
use gradmill_proto::step::{SeriesId, StepReply, Tally, Wish};

use super::{Shard, expects};
use crate::events::{Action, GraceTimer};
use crate::step::Stage;
use crate::work::step::StepResult;

/// The shard that picks who counts under a quorum.
const QUORUM_SHARD: u32 = 0;

impl Shard {
    /// Takes the open attempt through as many stages as it can pass now.
    pub(super) fn advance_attempt(&mut self, id: SeriesId) {
        if self.series[&id].open.is_vote_wanted && !self.must_keep_parts(id) {
            self.vote_to_retry(id);
        }
        if matches!(self.series[&id].open.stage, Stage::Gathering)
            && let Some(absent) = self.find_absent(id)
        {
            self.begin_preparing(id, absent);
        }
        self.prepare_due(id);
        if self.context.has_step_work(id) {
            return;
        }
        match &mut self.series.entry(id).or_default().open.stage {
            Stage::Preparing { vote, due, .. } if due.is_empty() => {
                let vote = std::mem::take(&mut **vote);
                self.cast_vote(id, vote)
            }
            Stage::Ending(decision) => {
                let decision = decision.clone();
                self.finish_attempt(id, decision)
            }
            _ => {}
        }
    }

    /// Whether the attempt has all its parts, and some worker is left to end it. A retry would lose
    /// the parts of any worker that has died since it sent them.
    fn must_keep_parts(&self, id: SeriesId) -> bool {
        let series = &self.series[&id];
        let is_expected = |rank| expects(&self.context.attendance, id, series, rank);
        series.open.parts.is_complete() && (0..self.context.num_workers()).any(is_expected)
    }

    /// Returns the ranks that do not count, once all other workers are ready. Until then it returns
    /// `None`, and starts the grace period if there is a quorum.
    fn find_absent(&mut self, id: SeriesId) -> Option<Vec<u32>> {
        let series = self.series.get_mut(&id)?;
        let workers = self.context.num_workers();
        let follows_quorum = series.open.quorum.is_some() && self.number != QUORUM_SHARD;
        if series.open.ready == 0 || (follows_quorum && series.open.absent.is_none()) {
            return None;
        }
        let mut rank = series.open.ready_below;
        let counts = |rank: u32| match &series.open.absent {
            Some(absent) => absent.binary_search(&rank).is_err(),
            None => expects(&self.context.attendance, id, series, rank),
        };
        while rank < workers && (series.open.intent_of(rank).is_some() || !counts(rank)) {
            rank += 1;
        }
        if rank == workers {
            // A series that belongs to one worker does not list all the others as absent.
            return Some(
                (0..workers).filter(|&rank| id.owner.is_none() && !counts(rank)).collect(),
            );
        }
        let open = &mut series.open;
        open.ready_below = rank;
        if let Some((quorum, grace)) = open.quorum.filter(|_| !follows_quorum)
            && open.ready >= quorum
            && !std::mem::replace(&mut open.is_grace_running, true)
        {
            self.context
                .actions
                .push(Action::StartGrace(GraceTimer::Attempt(id, series.progress.attempt), grace));
        }
        None
    }

    /// Ends a quorum's grace period, so that the attempt goes on without the workers that are not
    /// ready. It does nothing if the attempt is no longer gathering.
    pub(in crate::shard) fn end_grace(&mut self, id: SeriesId, attempt: u64) {
        let Some(series) =
            self.series.get_mut(&id).filter(|series| series.progress.attempt == attempt)
        else {
            return;
        };
        let open = &mut series.open;
        let now = self.context.now;
        if open.is_grace_running && matches!(open.stage, Stage::Gathering) {
            let late = Vec::from_iter(
                (0..self.context.num_workers()).filter(|&rank| open.intent_of(rank).is_none()),
            );
            for &rank in &late {
                self.context.meter.awaited(rank, open.since.unwrap_or(now), now);
            }
            open.absent = Some(late);
            self.series_to_advance.insert(id);
        }
    }

    fn begin_preparing(&mut self, id: SeriesId, absent: Vec<u32>) {
        let open = &mut self.series.entry(id).or_default().open;
        let (roster, mut vote) = open.call_roll(&self.job, absent);
        let Some(roster) = roster else { return self.cast_vote(id, vote) };
        let buckets = open.buckets.iter().filter_map(|&bucket_id| self.buckets.get(bucket_id));
        vote.touched.extend(
            buckets.filter(|bucket| bucket.has_gradient_in(id)).flat_map(|bucket| bucket.keys()),
        );
        let needs_sums = roster.applies_updates() || roster.proposal.keeps_sums;
        let due = if needs_sums { open.buckets.clone() } else { Default::default() };
        open.stage = Stage::Preparing { roster, vote: Box::new(vote), due };
    }

    /// Has each due bucket prepare the step. A bucket whose keys the proposal treats differently is
    /// split first, and stays due until then.
    fn prepare_due(&mut self, id: SeriesId) {
        let Stage::Preparing { roster, vote, due } =
            &mut self.series.entry(id).or_default().open.stage
        else {
            return;
        };
        due.retain(|&bucket_id| {
            let Some(bucket) = self.buckets.get_mut(bucket_id) else { return false };
            let is_mixed = bucket.must_split || !roster.proposal.is_uniform(bucket.keys());
            if !is_mixed {
                vote.previews_hold &= bucket.prepare_step(id, roster, &mut self.context);
            }
            is_mixed
        });
        let mixed = due.clone();
        self.split(mixed);
    }

    /// Adds the result of one bucket's preparation to the shard's vote.
    pub(super) fn count_preparation(
        &mut self,
        bucket_id: BucketId,
        id: SeriesId,
        result: StepResult,
    ) {
        let Stage::Preparing { roster, vote, due } =
            &mut self.series.entry(id).or_default().open.stage
        else {
            return;
        };
        match result {
            StepResult::Prepared { squared_norms, bound, refused_rows, .. } => {
                vote.bound = vote.bound.max(bound);
                vote.note_refused(bucket_id.key, refused_rows);
                let Some(update) = roster.proposal.update_of(bucket_id.key) else { return };
                for unscaled in squared_norms {
                    let squared_norm = unscaled * update.scale * update.scale;
                    if squared_norm.is_finite() {
                        vote.squared_norms.entry(update.group).or_default().add(squared_norm);
                    } else {
                        vote.record_failure(bucket_id.key, Outcome::NotFinite { worker: None });
                    }
                }
            }
            StepResult::Refused(outcome) => vote.record_failure(bucket_id.key, outcome),
            // The bucket must be split, and its keys prepared again.
            _ => {
                due.insert(bucket_id);
            }
        }
    }

    /// Votes to retry the attempt, unless the shard has already begun to prepare it.
    pub(super) fn vote_to_retry(&mut self, id: SeriesId) {
        if matches!(self.series[&id].open.stage, Stage::Gathering) {
            self.cast_vote(id, Tally::default());
        }
    }

    /// Logs the shard's vote, and sends it to the attempt's contributors. If the attempt is an orphan,
    /// all workers get it.
    fn cast_vote(&mut self, id: SeriesId, vote: Tally) {
        let series = self.series.entry(id).or_default();
        let vote = Arc::new(vote);
        series.progress.vote = Some(vote.clone());
        series.open.stage = Stage::Voted;
        series.open.logged_parts.clear();
        let attempt = series.progress.attempt;
        let mut ranks = Vec::from_iter(series.open.contributors.keys().copied());
        if self.is_orphan(id) {
            ranks = Vec::from_iter(0..self.context.num_workers());
        }
        self.log_progress(id);
        for rank in ranks {
            self.send_when_logged(rank, id, attempt, StepReply::Voted(vote.clone()));
        }
    }

    /// Has the buckets apply or drop the attempt. A decision to apply is ignored unless this shard
    /// has voted for that.
    pub(super) fn decide(&mut self, id: SeriesId, decision: Arc<Tally>) {
        let series = self.series.entry(id).or_default();
        let has_agreed = series.progress.vote.as_ref().is_some_and(|vote| vote.applies());
        if matches!(series.open.stage, Stage::Ending(_)) || (decision.applies() && !has_agreed) {
            return;
        }
        let applied = |bucket_id: BucketId| {
            let update =
                decision.proposal.as_ref().filter(|_| decision.applies())?.update_of(bucket_id.key);
            let scale = update.map_or(1.0, |update| decision.clipping_of(update));
            Some(Applied { scale, bound: decision.bound, index: series.progress.steps })
        };
        let revision = series.revision(id);
        if decision.wish().is_some_and(Wish::uses_number) {
            self.versions.loaded_step = None;
        }
        for bucket_id in std::mem::take(&mut series.open.buckets) {
            if let Some(bucket) = self.buckets.get_mut(bucket_id) {
                if decision.applies() {
                    bucket.hold_rows(revision, &mut self.context);
                }
                bucket.end_step(id, applied(bucket_id), false, &mut self.context);
            }
        }
        series.open.stage = Stage::Ending(decision);
    }

    /// Opens the next attempt once all buckets have carried out the decision, and answers the
    /// workers.
    fn finish_attempt(&mut self, id: SeriesId, decision: Arc<Tally>) {
        let series = self.series.entry(id).or_default();
        let over = std::mem::take(&mut series.open);
        let progress = &mut series.progress;
        if let Some(proposal) = &decision.proposal {
            progress.settled = Some(decision.clone());
            progress.settled_attempt = progress.attempt;
            if proposal.wish.uses_number() {
                progress.steps += 1;
                progress.next_number = proposal.next_number;
            }
        }
        progress.attempt += 1;
        progress.last = Some(decision.clone());
        progress.vote = None;
        if decision.applies() {
            progress.unchanged_from = progress.attempt;
        }
        if let Some(since) = over.since.filter(|_| decision.wish() == Some(Wish::Commit)) {
            self.context.meter.rounds.time.add_time(self.context.now - since);
        }
        self.log_progress(id);
        self.answer_remaining_pulls(over.pulls, decision.applies());
        for rank in over.contributors.into_keys() {
            self.send_end(rank, id);
        }
    }
}

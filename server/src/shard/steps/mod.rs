//! A shard's side of the protocol in `step.proto`.

mod contributions;
mod failures;
mod parts;
mod reads;
mod votes;

use std::sync::Arc;

use gradmill_proto::data::{Attendance, BucketId, Peer, Reply};
use gradmill_proto::log::SeriesProgress;
use gradmill_proto::step::{SeriesId, StepReply, StepRequest, Tally};

use super::Shard;
use super::phase::Phase;
use crate::events::Action;
use crate::replication::DeferredOutput;
use crate::step::{Series, Stage};
use crate::work::step::StepResult;

/// Whether the next step of a series waits for a worker.
fn expects(attendance: &[Attendance], id: SeriesId, series: &Series, rank: u32) -> bool {
    match id.owner {
        Some(owner) => rank == owner,
        None => attendance[rank as usize].covers(id.clock, series.progress.steps, None),
    }
}

impl Shard {
    /// Takes a worker's request for an attempt of a series. A resend for an attempt that is over
    /// gets the decision again.
    pub(super) fn step_request(
        &mut self,
        rank: u32,
        id: SeriesId,
        attempt: u64,
        request: StepRequest,
    ) {
        let is_open_to_all = matches!(request, StepRequest::Resolve | StepRequest::Decide(_));
        if id.owner.is_some_and(|owner| {
            owner >= self.context.num_workers() || (owner != rank && !is_open_to_all)
        }) {
            return;
        }
        let series = self.series.entry(id).or_default();
        let progress = &series.progress;
        let is_gathering = matches!(series.open.stage, Stage::Gathering);
        let request = match request {
            StepRequest::Read(read) if !read.is_current => return self.read_step(rank, id, read),
            // A stale contribution needs no reply, because the seal that follows it gets one.
            StepRequest::Contribute(_) if attempt != progress.attempt || !is_gathering => return,
            _ if attempt > progress.attempt => return,
            StepRequest::Seal { intent: Some(_), .. } | StepRequest::Decide(_)
                if attempt == progress.settled_attempt
                    && let Some(decision) = progress.settled.clone() =>
            {
                let reply = ended(progress, decision);
                return self.send_when_logged(rank, id, attempt, reply);
            }
            _ if attempt < progress.attempt => return self.send_end(rank, id),
            request => request,
        };
        series.open.contributors.entry(rank).or_default();
        self.series_to_advance.insert(id);
        match (request, series.progress.vote.clone()) {
            (StepRequest::Decide(decision), _) => self.decide(id, decision),
            (_, Some(vote)) => self.send_when_logged(rank, id, attempt, StepReply::Voted(vote)),
            _ if !is_gathering => {}
            (StepRequest::Contribute(contribution), _) => self.contribute(rank, id, contribution),
            (StepRequest::Seal { sent, intent, parts }, _) => {
                series.open.since.get_or_insert(self.context.now);
                if let Some(parts) = &parts {
                    series.open.parts.expect(parts.total);
                }
                self.update_contributor(rank, id, |contributor| {
                    if let Some(parts) = parts {
                        contributor.finish_parts(parts);
                    }
                    contributor.seal(sent, intent)
                })
            }
            (StepRequest::Read(read), _) => {
                let reads = &mut series.open.reads;
                reads.retain(|(other, earlier)| *other != rank || earlier.ticket > read.ticket);
                reads.push((rank, read));
            }
            (StepRequest::Parts(parts), _) => {
                series.open.parts.expect(parts.total);
                self.update_contributor(rank, id, |contributor| contributor.finish_parts(parts))
            }
            (StepRequest::Resolve, _) if !expects(&self.context.attendance, id, series, rank) => {
                series.open.is_vote_wanted = true
            }
            (StepRequest::Resolve, _) => self.vote_to_retry(id),
            (StepRequest::GoWithout(mut absent), _) => {
                absent.sort_unstable();
                series.open.absent.get_or_insert(absent);
            }
        }
    }

    /// Takes the result of a bucket's work for a step. If the work changed anything, every backup
    /// already has that change.
    pub(super) fn step_computed(&mut self, id: BucketId, series: SeriesId, result: StepResult) {
        self.count_step_work(series);
        self.series_to_advance.insert(series);
        let Some(bucket) = self.buckets.get_mut(id) else { return };
        if let StepResult::Ended { value: Some(_), .. } = result {
            let revision = self.series.entry(series).or_default().revision(series);
            bucket.hold_value(revision, &mut self.context);
        }
        bucket.step_computed(series, &result, &mut self.context);
        if bucket.must_split {
            self.splitting.insert(id);
        }
        match result {
            StepResult::Added => {}
            StepResult::SumCopied(copy) => self.log_sum(series, id, copy),
            StepResult::Previewed(_) | StepResult::Ended { .. } => self.answer_pulls(series, id),
            StepResult::Read { rank, piece } => {
                let reply = Reply::Step { series, attempt: 0, reply: StepReply::Piece(piece) };
                self.act(Action::Reply(Peer::Worker(rank), reply));
            }
            result => self.count_preparation(id, series, result),
        }
    }

    /// Records that one piece of a series' work is no longer outstanding.
    pub(super) fn count_step_work(&mut self, series: SeriesId) {
        self.context.step_work.entry(series).and_modify(|count| *count -= 1);
    }

    /// Advances each series that an event has touched.
    pub(super) fn advance_steps(&mut self) {
        while let Some(id) = self.series_to_advance.pop_first() {
            if matches!(self.phase, Phase::Serving | Phase::Yielding(_)) {
                self.confirm_parts(id);
                self.start_waiting_reads(id);
                self.advance_attempt(id);
            }
        }
    }

    /// Records that bucket `id`, which takes part in these `series`, has been split into `parts`.
    pub(super) fn note_split(
        &mut self,
        id: BucketId,
        series: &[SeriesId],
        parts: impl Iterator<Item = BucketId> + Clone,
    ) {
        for &series in series {
            let open = &mut self.series.entry(series).or_default().open;
            open.buckets.extend(parts.clone());
            if let Stage::Preparing { due, .. } = &mut open.stage
                && due.contains(&id)
            {
                due.extend(parts.clone());
            }
            self.series_to_advance.insert(series);
        }
    }

    /// Sends a vote or the end of an attempt, once the backups have it. No worker may hear of
    /// either sooner.
    fn send_when_logged(&mut self, rank: u32, series: SeriesId, attempt: u64, reply: StepReply) {
        self.defer(DeferredOutput::Reply(
            Peer::Worker(rank),
            Reply::Step { series, attempt, reply },
        ));
    }

    /// Tells a worker how the series' latest finished attempt has ended.
    fn send_end(&mut self, rank: u32, id: SeriesId) {
        let progress = &self.series[&id].progress;
        if let Some((attempt, decision)) =
            progress.attempt.checked_sub(1).zip(progress.last.clone())
        {
            self.send_when_logged(rank, id, attempt, ended(progress, decision));
        }
    }

    /// Panics if the series and the buckets disagree, or if a series' stage and vote do.
    pub(super) fn check_steps(&self) {
        for bucket in self.buckets.iter() {
            for series in bucket.open_steps() {
                let is_listed = self.series[&series].open.buckets.contains(&bucket.id());
                assert!(is_listed, "{:?} would keep a step of {series:?} for good", bucket.id());
            }
        }
        for (id, Series { progress, open, .. }) in &self.series {
            for &listed in &open.buckets {
                let has_it = self
                    .buckets
                    .get(listed)
                    .is_some_and(|bucket| bucket.open_steps().any(|open| open == *id));
                assert!(has_it, "{id:?} lists {listed:?} in vain");
            }
            match &open.stage {
                Stage::Gathering | Stage::Preparing { .. } => {
                    assert!(progress.vote.is_none(), "{id:?} would vote twice")
                }
                Stage::Voted => assert!(progress.vote.is_some(), "{id:?} has lost its vote"),
                Stage::Ending(decision) => assert!(
                    !decision.applies()
                        || progress.vote.as_ref().is_some_and(|vote| vote.applies()),
                    "{id:?} applies a step that it has not prepared"
                ),
            }
        }
    }
}

fn ended(progress: &SeriesProgress, decision: Arc<Tally>) -> StepReply {
    let accepted = progress.settled.as_ref().and_then(|settled| settled.proposal.as_ref());
    let mark = accepted.map_or(0, |proposal| proposal.mark);
    StepReply::Ended { decision, steps: progress.steps, mark }
}

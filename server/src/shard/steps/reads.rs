//! Workers' reads that concern steps: sums, norms and optimizer state, and the weights before or
//! after a step.

use std::collections::BTreeMap;
use std::time::Instant;

use gradmill_common::node::NodeId;
use gradmill_proto::control::{Activity, Wait};
use gradmill_proto::data::{BucketId, Operation, Outcome, Peer, Reply, Request, SurveyReply, When};
use gradmill_proto::step::{KeySet, Read, SeriesId, StepReply, Subject};

use super::{Shard, expects};
use crate::events::Action;
use crate::pending::{self, PendingRequest};
use crate::step::{Stage, WaitingPull};

impl Shard {
    /// Handles a bucket request for `keys` keys from `first` on, if its answer depends on a series.
    /// Returns false if the request must still go to the buckets. If it asks for the weights before
    /// a step that has been applied, its subject is changed to say so.
    pub(in crate::shard) fn intercept_for_steps(
        &mut self,
        rank: u32,
        (first, keys): (BucketId, u32),
        pending: &mut PendingRequest,
        op: &Operation,
    ) -> bool {
        match op {
            Operation::Pull { when: When::After { series: id, attempt, assumed }, .. } => {
                // The pull may have overtaken the worker's first request in this series.
                let series = self.series.entry(*id).or_default();
                if *attempt < series.progress.unchanged_from {
                    return false;
                }
                // The attempt has changed nothing. Send no value, because the old weights would
                // overwrite outputs that the script may have edited.
                if *attempt != series.progress.attempt {
                    let reply = pending.reply(first, keys, Outcome::Unchanged, None);
                    self.act(Action::Reply(Peer::Worker(rank), reply));
                    return true;
                }
                let pulls = series.open.pulls.entry(first).or_default();
                pulls.retain(|pull| (pull.rank, pull.pending.ticket) != (rank, pending.ticket));
                pulls.push(WaitingPull { rank, keys, pending: *pending, assumed: assumed.clone() });
                self.answer_pulls(*id, first);
                true
            }
            Operation::Pull { when: When::BeforeSteps(steps), .. }
            | Operation::Rows { when: When::BeforeSteps(steps), .. } => {
                if self.buckets.holding(first).is_some_and(|bucket| bucket.is_past(steps)) {
                    pending.subject = pending::Subject::BeforeStep;
                }
                false
            }
            // For a newcomer, the steps of a series are the rounds of its clock.
            Operation::Survey { .. } => {
                let find = |owner| self.series.get(&SeriesId { clock: first.key, owner });
                let Some(series) = find(None).or(find(Some(rank))) else { return false };
                let survey_reply = SurveyReply {
                    round: series.progress.steps,
                    step: series.progress.next_number,
                    is_loaded: false,
                };
                self.act(Action::Reply(
                    Peer::Worker(rank),
                    pending.reply(first, keys, Outcome::Done, Some(survey_reply.encode())),
                ));
                true
            }
            _ => false,
        }
    }

    /// Answers the pulls that wait at one bucket, if the bucket has a preview for them or has
    /// applied the step.
    pub(super) fn answer_pulls(&mut self, id: SeriesId, bucket_id: BucketId) {
        let open = &mut self.series.entry(id).or_default().open;
        let Some(pulls) = open.pulls.get_mut(&bucket_id) else { return };
        let Some(bucket) = self.buckets.get_mut(bucket_id) else { return };
        match &open.stage {
            Stage::Gathering => bucket.preview(id, pulls, &mut self.context),
            Stage::Ending(decision)
                if decision.applies() && bucket.is_done_with(id) && !bucket.must_split =>
            {
                let keys = bucket.num_keys();
                for pull in pulls.extract_if(.., |pull| pull.keys == keys) {
                    let _only_pushes_fail =
                        bucket.request(pull.rank, pull.pending, None, &mut self.context);
                }
            }
            _ => {}
        }
    }

    /// Answers the pulls that still wait when an attempt ends.
    pub(super) fn answer_remaining_pulls(
        &mut self,
        pulls: BTreeMap<BucketId, Vec<WaitingPull>>,
        has_applied: bool,
    ) {
        for (bucket, pulls) in pulls {
            for WaitingPull { rank, keys, pending, .. } in pulls {
                if has_applied {
                    let PendingRequest { ticket, priority, codec, .. } = pending;
                    let op = Operation::Pull { codec, when: When::Now };
                    self.request(rank, Request::Bucket { bucket, keys, ticket, priority, op });
                } else {
                    let reply = pending.reply(bucket, keys, Outcome::Unchanged, None);
                    self.act(Action::Reply(Peer::Worker(rank), reply));
                }
            }
        }
    }

    /// Starts the reads of the open attempt, once every expected worker has sealed and so the sums
    /// are complete.
    pub(super) fn start_waiting_reads(&mut self, id: SeriesId) {
        let series = self.series.entry(id).or_default();
        let workers = self.context.num_workers();
        if series.open.reads.is_empty() || !matches!(series.open.stage, Stage::Gathering) {
            return;
        }
        let is_awaited = |&rank: &u32| {
            expects(&self.context.attendance, id, series, rank) && !series.open.is_sealed_by(rank)
        };
        series.open.sealed_below =
            (series.open.sealed_below..workers).find(is_awaited).unwrap_or(workers);
        if series.open.sealed_below == workers {
            for (rank, read) in std::mem::take(&mut series.open.reads) {
                self.read_step(rank, id, read);
            }
        }
    }

    /// Has each bucket that a read concerns compute its piece, and tells the worker how many pieces
    /// to expect.
    pub(super) fn read_step(&mut self, rank: u32, id: SeriesId, read: Read) {
        let series = self.series.entry(id).or_default();
        // A resent read is ignored. The buckets may have been regrouped since, and the new pieces
        // would mix with the first ones.
        let latest = series.read_tickets.entry(rank).or_default();
        if read.ticket <= *latest {
            return;
        }
        *latest = read.ticket;
        let mut pieces = 0;
        let mut touched = KeySet::default();
        for keys in &read.keys {
            for bucket in self.buckets.overlapping(keys).filter(|bucket| bucket.exists()) {
                let common = keys.start.max(bucket.keys().start)..keys.end.min(bucket.keys().end);
                let has_gradient = bucket.has_gradient_in(id);
                if has_gradient {
                    touched.extend(common.clone());
                }
                if read.subject != Subject::Touched && (has_gradient || !read.is_current) {
                    bucket.read_step(id, rank, &read, common, &mut self.context);
                    pieces += 1;
                }
            }
        }
        let attempt = series.progress.attempt;
        let reply = StepReply::Listing { ticket: read.ticket, pieces, touched };
        self.act(Action::Reply(Peer::Worker(rank), Reply::Step { series: id, attempt, reply }));
    }

    /// Adds to `activity` the waits in steps that began before `cutoff`.
    pub(in crate::shard) fn add_step_activity(
        &mut self,
        now: Instant,
        cutoff: Instant,
        activity: &mut Activity,
    ) {
        for (&id, series) in &self.series {
            let open = &series.open;
            let is_waiting = matches!(open.stage, Stage::Gathering) && !open.is_grace_running;
            let Some(since) = open.since.filter(|&since| is_waiting && since <= cutoff) else {
                continue;
            };
            let ready =
                open.contributors.keys().copied().filter(|&rank| open.intent_of(rank).is_some());
            let waiting = Vec::from_iter(ready.chain(open.reads.iter().map(|(rank, _)| *rank)));
            let pulls = open.pulls.values().flatten().map(|pull| (pull.rank, pull.keys));
            for (rank, requests) in waiting.iter().map(|&rank| (rank, 1)).chain(pulls) {
                *activity.parked.entry(rank).or_default() += u64::from(requests);
            }
            let is_awaited = |rank: &u32| {
                expects(&self.context.attendance, id, series, *rank) && !waiting.contains(rank)
            };
            let awaited = Vec::from_iter((0..self.context.num_workers()).filter(is_awaited));
            if !waiting.is_empty() && !awaited.is_empty() {
                for &rank in &awaited {
                    self.context.meter.awaited(rank, since, now);
                }
                activity.waits.push(Wait {
                    waiting: waiting.into_iter().map(NodeId::worker).collect(),
                    awaited: awaited.into_iter().map(NodeId::worker).collect(),
                    what: "a step".into(),
                    duration: now - since,
                });
            }
        }
    }
}

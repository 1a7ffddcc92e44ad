//! What workers read of steps: sums, norms and state, and the weights before or after one.

use std::collections::BTreeMap;
use std::time::Instant;

use gradmill_common::node::NodeId;
use gradmill_proto::control::{Activity, Wait};
use gradmill_proto::data::{BucketId, Operation, Outcome, Peer, Reply, Request, Turn, When};
use gradmill_proto::step::{KeySet, Read, SeriesId, StepReply, Subject};

use super::{Shard, expects};
use crate::bucket::{self, Asked};
use crate::events::Action;
use crate::step::{Stage, WaitingPull};

impl Shard {
    /// Looks at a request for so many `keys` from `first` on. Returns whether a series has taken it.
    pub(in crate::shard) fn concerns_steps(
        &mut self,
        rank: u32,
        (first, keys): (BucketId, u32),
        asked: &mut Asked,
        op: &Operation,
    ) -> bool {
        match op {
            Operation::Pull { when: When::After { series: id, attempt, assumed }, .. } => {
                // It may have passed the worker's first word in the series.
                let series = self.series.entry(*id).or_default();
                if *attempt < series.standing.unchanged_from {
                    return false;
                }
                // The old weights must not land in outputs that the script may have edited.
                if *attempt != series.standing.attempt {
                    let reply = asked.reply(first, keys, Outcome::Unchanged, None);
                    self.act(Action::Reply(Peer::Worker(rank), reply));
                    return true;
                }
                let pulls = series.open.pulls.entry(first).or_default();
                pulls.retain(|pull| (pull.rank, pull.asked.ticket) != (rank, asked.ticket));
                pulls.push(WaitingPull { rank, keys, asked: *asked, assumed: assumed.clone() });
                self.answer_pulls(*id, first);
                true
            }
            Operation::Pull { when: When::BeforeSteps(steps), .. }
            | Operation::Rows { when: When::BeforeSteps(steps), .. } => {
                if self.buckets.holding(first).is_some_and(|bucket| bucket.is_past(steps)) {
                    asked.subject = bucket::Subject::BeforeStep;
                }
                false
            }
            // For a newcomer, the steps of a series are the rounds of its clock.
            Operation::Survey { .. } => {
                let find = |owner| self.series.get(&SeriesId { clock: first.key, owner });
                let Some(series) = find(None).or(find(Some(rank))) else { return false };
                let turn = Turn {
                    round: series.standing.steps,
                    step: series.standing.next_number,
                    is_loaded: false,
                };
                self.act(Action::Reply(
                    Peer::Worker(rank),
                    asked.reply(first, keys, Outcome::Done, Some(turn.encode())),
                ));
                true
            }
            _ => false,
        }
    }

    /// Answers the pulls that wait at one bucket, if it has a preview for them or has applied the step.
    pub(super) fn answer_pulls(&mut self, id: SeriesId, place: BucketId) {
        let open = &mut self.series.entry(id).or_default().open;
        let (Some(pulls), Some(bucket)) = (open.pulls.get_mut(&place), self.buckets.get_mut(place))
        else {
            return;
        };
        match &open.stage {
            Stage::Gathering => bucket.preview(id, pulls, &mut self.context),
            Stage::Ending(decision)
                if decision.applies() && bucket.is_done_with(id) && !bucket.must_split =>
            {
                let keys = bucket.num_keys();
                for pull in pulls.extract_if(.., |pull| pull.keys == keys) {
                    let _only_pushes_fail =
                        bucket.request(pull.rank, pull.asked, None, &mut self.context);
                }
            }
            _ => {}
        }
    }

    pub(super) fn answer_remaining_pulls(
        &mut self,
        pulls: BTreeMap<BucketId, Vec<WaitingPull>>,
        has_applied: bool,
    ) {
        for (bucket, pulls) in pulls {
            for WaitingPull { rank, keys, asked, .. } in pulls {
                let (Asked { ticket, priority, codec, .. }, when) = (asked, When::Now);
                match has_applied {
                    true => self.request(
                        rank,
                        Request::Bucket {
                            bucket,
                            keys,
                            ticket,
                            priority,
                            op: Operation::Pull { codec, when },
                        },
                    ),
                    false => self.act(Action::Reply(
                        Peer::Worker(rank),
                        asked.reply(bucket, keys, Outcome::Unchanged, None),
                    )),
                }
            }
        }
    }

    /// Starts the reads of the open attempt, once its sums are whole.
    pub(super) fn start_waiting_reads(&mut self, id: SeriesId) {
        let (series, workers) = (self.series.entry(id).or_default(), self.context.num_workers());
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

    pub(super) fn read_step(&mut self, rank: u32, id: SeriesId, read: Read) {
        let series = self.series.entry(id).or_default();
        // A repeated read could find other buckets, and its pieces would mix with those of the first.
        let latest = series.read_tickets.entry(rank).or_default();
        if read.ticket <= *latest {
            return;
        }
        *latest = read.ticket;
        let (mut pieces, mut touched) = (0, KeySet::default());
        for keys in &read.keys {
            for bucket in self.buckets.overlapping(keys).filter(|bucket| bucket.exists()) {
                let common = keys.start.max(bucket.keys().start)..keys.end.min(bucket.keys().end);
                let has_gradient = bucket.has_gradient_in(id);
                touched.extend(common.clone().filter(|_| has_gradient));
                if read.subject != Subject::Touched && (has_gradient || !read.is_current) {
                    bucket.read_step(id, rank, &read, common, &mut self.context);
                    pieces += 1;
                }
            }
        }
        let (attempt, reply) =
            (series.standing.attempt, StepReply::Listing { ticket: read.ticket, pieces, touched });
        self.act(Action::Reply(Peer::Worker(rank), Reply::Step { series: id, attempt, reply }));
    }

    /// Adds who waits for whom in steps, as far as that has gone on since before `cutoff`.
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
            let ready = open.members.keys().copied().filter(|&rank| open.intent_of(rank).is_some());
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
                awaited.iter().for_each(|&rank| self.context.meter.awaited(rank, since, now));
                let [waiting, awaited] =
                    [waiting, awaited].map(|ranks| ranks.into_iter().map(NodeId::worker).collect());
                activity.waits.push(Wait {
                    waiting,
                    awaited,
                    what: "a step".into(),
                    duration: now - since,
                });
            }
        }
    }
}

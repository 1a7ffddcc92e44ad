//! When a worker's request is answered, and whom it waits for until then.

use std::time::Instant;

use gradmill_common::key::Mode;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_proto::data::{Outcome, Peer, Reply, SurveyReply};

use super::{Bucket, ClosedRound, Context, Stage};
use crate::events::Action;
use crate::pending::{PendingRequest, Subject};

/// A wait of some workers for others at a bucket, for the scheduler's reports.
#[derive(Debug)]
pub(crate) struct Stall {
    pub(crate) waiting: Vec<u32>,
    pub(crate) awaited: Vec<u32>,
    /// Describes what they wait for, such as "round 3".
    pub(crate) what: String,
    pub(crate) since: Instant,
}

impl Bucket {
    pub(super) fn answer_all(&mut self, context: &mut Context) {
        for rank in self.workers.ranks() {
            self.answer(rank, context);
        }
    }

    /// Answers the pending request of worker `rank`, if nothing holds it up any more.
    pub(super) fn answer(&mut self, rank: u32, context: &mut Context) {
        let worker = self.workers.get(rank);
        let Some(pending) = worker.pending.filter(|_| self.exists() && !self.must_split) else {
            return;
        };
        let outcome = match pending.subject {
            Subject::Push(round) if round >= worker.committed => {
                return self.ask_for_decision(rank, pending.ticket, context);
            }
            Subject::Push(round) if round + 1 == worker.committed => worker.outcome.clone(),
            Subject::Survey(min_rounds) => {
                return self.answer_survey(rank, pending, min_rounds, context);
            }
            _ => Outcome::Done,
        };
        if pending.wants_value && self.is_too_far_ahead(rank, context) {
            return;
        }
        if self.workers.get(rank).rows.as_ref().is_some_and(|rows| rows.0 == pending.ticket) {
            return self.serve_rows(rank, pending.subject, context);
        }
        let value = self.value_for(pending.subject).filter(|_| pending.wants_value);
        match value.map(|value| value.get(pending.codec)).transpose() {
            Ok(value) => self.reply(Peer::Worker(rank), pending, outcome, value, context),
            Err(unreadable) => {
                self.reply(Peer::Worker(rank), pending, unreadable.into(), None, context)
            }
        }
        let worker = self.workers.get_mut(rank);
        worker.pending = None;
        if pending.wants_value {
            worker.read_at = Some(self.updates);
        }
    }

    /// Sends the bucket's vote to worker `rank`, if that worker coordinates a prepared round.
    fn ask_for_decision(&self, rank: u32, ticket: u64, context: &mut Context) {
        let vote = self.closed.iter().find_map(|closed| match &closed.stage {
            Stage::Prepared(vote) if self.coordinator(closed, context) == Some(rank) => {
                Some(vote.clone())
            }
            _ => None,
        });
        if let Some(vote) = vote {
            let reply = Reply::Prepared { bucket: self.id, ticket, vote };
            context.actions.push(Action::Reply(Peer::Worker(rank), reply));
        }
    }

    /// Answers a survey with the round at which the worker is to start, once that is known. A
    /// replacement repeats any round that its predecessor did not see committed. A worker that
    /// joins a job which has gone on without it starts at the first round that it can still push.
    fn answer_survey(
        &mut self,
        rank: u32,
        pending: PendingRequest,
        min_rounds: u64,
        context: &mut Context,
    ) {
        let worker = self.workers.get(rank);
        let has_rounds = self.spec().mode.has_rounds();
        let is_due = if has_rounds {
            self.rounds() >= min_rounds || self.is_only_pusher(rank, context)
        } else {
            worker.committed == worker.pushed
        };
        if !is_due {
            return;
        }
        let round = match (context.on_worker_loss, has_rounds) {
            (OnWorkerLoss::Continue, true) => self.open.number,
            (OnWorkerLoss::Continue, false) => {
                let others = self.expected(context).filter(|&other| other != rank);
                let slowest = others.map(|other| self.workers.get(other).committed).min();
                slowest.unwrap_or(0).max(worker.committed)
            }
            (_, true) => self.rounds(),
            (_, false) => worker.committed,
        };
        let survey_reply = SurveyReply {
            round,
            step: round.wrapping_add(self.step_offset),
            is_loaded: self.is_loaded,
        };
        self.reply(
            Peer::Worker(rank),
            pending,
            Outcome::Done,
            Some(survey_reply.encode()),
            context,
        );
        self.workers.get_mut(rank).pending = None;
    }

    /// In `stale` mode, the fewest committed pushes that any attending worker has.
    pub(super) fn slowest(&mut self, context: &Context) -> Option<u64> {
        matches!(self.spec().mode, Mode::Stale(_))
            .then(|| self.workers.slowest(self.id.key, &context.attendance))
    }

    /// How many committed pushes every worker must have before worker `rank` may pull.
    fn needed_by(&self, rank: u32) -> u64 {
        let Mode::Stale(bound) = self.spec().mode else { return 0 };
        self.workers.get(rank).committed.saturating_sub(bound)
    }

    /// Whether a pull of worker `rank` must wait for a slower one.
    pub(super) fn is_too_far_ahead(&mut self, rank: u32, context: &Context) -> bool {
        let needed = self.needed_by(rank);
        needed > 0 && self.slowest(context).is_some_and(|slowest| slowest < needed)
    }

    /// The workers that hold up a pull of worker `rank`.
    fn too_far_behind(&self, rank: u32, context: &Context) -> impl Iterator<Item = u32> {
        let needed = self.needed_by(rank);
        (0..context.num_workers()).filter(move |&other| {
            let committed = self.workers.get(other).committed;
            committed < needed
                && context.attendance[other as usize].covers(self.id.key, committed, None)
        })
    }

    /// The workers whose request here stays unanswered until another worker pushes.
    pub(crate) fn parked(&mut self, context: &Context) -> Vec<u32> {
        if !self.closed.is_empty() || self.has_quorum() || self.must_split {
            return Vec::new();
        }
        let unanswered = Vec::from_iter(self.workers.unanswered());
        let is_parked = |&(rank, pending): &(u32, PendingRequest)| match pending.subject {
            Subject::Push(round) if round >= self.workers.get(rank).committed => true,
            _ => pending.wants_value && self.is_too_far_ahead(rank, context),
        };
        unanswered.into_iter().filter(is_parked).map(|(rank, _)| rank).collect()
    }

    /// Returns who waits here for which other workers, if the oldest pending request is no newer
    /// than `cutoff`.
    pub(crate) fn stall(&self, cutoff: Instant, context: &Context) -> Option<Stall> {
        let oldest = self.workers.unanswered().map(|(rank, pending)| (pending.since, rank)).min();
        let (since, rank) = oldest.filter(|(since, _)| *since <= cutoff)?;
        let prepared = self
            .closed
            .iter()
            .find(|closed| matches!(closed.stage, Stage::Prepared(_)) && closed.ranks.len() > 1);
        let (waiting, awaited, what): (Vec<_>, Vec<_>, _) = match prepared {
            Some(closed @ ClosedRound { number, ranks, clips_norm, .. }) => {
                let coordinator = self.coordinator(closed, context);
                (
                    ranks.iter().copied().filter(|&other| Some(other) != coordinator).collect(),
                    Vec::from_iter(coordinator),
                    format!(
                        "the {} round {number}",
                        if *clips_norm { "clip_norm group of" } else { "decision on" }
                    ),
                )
            }
            None if !self.open.is_empty() => (
                self.open.ranks().collect(),
                self.expected(context)
                    .filter(|&other| self.workers.get(other).pushed <= self.open.number)
                    .collect(),
                format!("round {}", self.open.number),
            ),
            None => (
                vec![rank],
                self.too_far_behind(rank, context).collect(),
                format!("a {} pull", self.spec().mode),
            ),
        };
        if waiting.is_empty() || awaited.is_empty() {
            return None;
        }
        Some(Stall { waiting, awaited, what, since })
    }
}

//! Takes the store's results and the coordinators' decisions, and ends rounds.

use bytes::Bytes;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_proto::data::{Decision, Outcome};

use super::value::Value;
use super::{Bucket, Closed, Context, Stage};
use crate::work::{Computed, RoundId, Work, skipped};

impl Bucket {
    /// Takes the result of its oldest work. If that changed anything, the backup has it.
    pub(crate) fn computed(&mut self, computed: Computed, context: &mut Context) {
        match computed {
            // These end the bucket or the server, or are for the backup or for the shard.
            Computed::Created(Err(_))
            | Computed::Broken(_)
            | Computed::Copied { .. }
            | Computed::Step(..)
            | Computed::Overwritten(_) => {}
            Computed::Rows { peer, ticket, outcome, value } => {
                self.rows_served(peer, ticket, outcome, value, context)
            }
            Computed::Created(Ok(ref value)) | Computed::Loaded(ref value) => {
                self.is_loaded = matches!(computed, Computed::Loaded(_));
                self.value = Some(Value::new(value.clone(), self.spec().layout.dtype()));
                self.answer_all(context);
            }
            Computed::Prepared { round, vote } => {
                self.set_stage(round, Stage::Prepared(vote));
                self.forget_orphans(context);
                self.skip_uncoordinated(context);
                let closed = self.closed.iter().find(|closed| closed.id == round);
                if let Some(coordinator) =
                    closed.and_then(|closed| self.coordinator(closed, context))
                {
                    self.answer(coordinator, context);
                }
            }
            Computed::NeedsSplit { round } => {
                self.set_stage(round, Stage::NeedsSplit);
                self.must_split = true;
            }
            Computed::Ended { round, outcome, value } => {
                self.end_round(round, outcome, value, context)
            }
        }
    }

    fn set_stage(&mut self, round: RoundId, stage: Stage) {
        if let Some(closed) = self.closed.iter_mut().find(|closed| closed.id == round) {
            closed.stage = stage;
        }
    }

    fn end_round(
        &mut self,
        round: RoundId,
        outcome: Outcome,
        value: Option<Bytes>,
        context: &mut Context,
    ) {
        let Some(position) = self.closed.iter().position(|closed| closed.id == round) else {
            return;
        };
        let (closed, mode) = (self.closed.remove(position), self.spec().mode);
        self.measure_commit(&closed, context);
        if value.is_some() {
            self.hold_value(self.revision_of_round(closed.number), context);
        }
        self.turn_over(value, context);
        self.step_offset = closed.step.wrapping_sub(closed.number + 1);
        let slowest = self.slowest(context);
        closed.ranks.iter().for_each(|&rank| self.workers.commit(rank, outcome.clone()));
        closed.late.iter().for_each(|&rank| self.workers.commit(rank, Outcome::Dropped));
        closed.ranks.iter().chain(&closed.late).for_each(|&rank| self.answer(rank, context));
        // A stale pull may have waited for the slowest worker, and a newcomer for the round.
        if slowest != self.slowest(context) {
            closed.ranks.iter().for_each(|&rank| self.measure_stale_pulls(rank, context));
            self.answer_all(context);
        } else if mode.has_rounds() && context.on_worker_loss == OnWorkerLoss::Continue {
            self.answer_all(context);
        }
        self.advance(context);
    }

    /// Takes the value that a round has left, or `None` if that is the old one.
    pub(super) fn turn_over(&mut self, value: Option<Bytes>, context: &Context) {
        if self.keeps_previous(context) {
            self.previous.clone_from(&self.value);
        }
        if let Some(value) = value {
            self.value = Some(Value::new(value, self.spec().layout.dtype()));
        }
    }

    /// Who gives the decision on a round: its lowest rank that is still there.
    pub(super) fn coordinator(&self, closed: &Closed, context: &Context) -> Option<u32> {
        let is_there = |&rank: &u32| {
            context.attendance[rank as usize].covers(self.id.key, closed.number, None)
        };
        closed.ranks.iter().copied().find(is_there)
    }

    /// Takes a decision on the prepared round `number` of this `coordinator`, if there is one.
    pub(crate) fn decide(
        &mut self,
        coordinator: Option<u32>,
        number: u64,
        decision: Decision,
        context: &mut Context,
    ) {
        let is_meant = |closed: &&Closed| {
            matches!(closed.stage, Stage::Prepared(_))
                && closed.number == number
                && self.coordinator(closed, context) == coordinator
        };
        if let Some(round) = self.closed.iter().find(is_meant).map(|closed| closed.id) {
            self.set_stage(round, Stage::Computing);
            self.hold_rows(self.revision_of_round(number), context);
            self.compute(Work::Decide(round, decision), context);
        }
    }

    /// Skips the prepared rounds whose workers are all lost.
    pub(super) fn skip_uncoordinated(&mut self, context: &mut Context) {
        let is_due = |closed: &&Closed| {
            matches!(closed.stage, Stage::Prepared(_))
                && self.coordinator(closed, context).is_none()
        };
        for number in Vec::from_iter(self.closed.iter().filter(is_due).map(|closed| closed.number))
        {
            self.decide(
                None,
                number,
                Decision::Skip(skipped("all of its workers were lost")),
                context,
            );
        }
    }

    /// Forgets the requests of a process that has lost its rank. Its pushes still count, but for one that
    /// is a round by itself and needs its decision. A replacement pushes that again.
    pub(crate) fn vacate(&mut self, rank: u32, context: &mut Context) {
        if self.workers.ranks().contains(&rank) {
            let worker = self.workers.get_mut(rank);
            (worker.latest_ticket, worker.asked, worker.rows) = (0, None, None);
        }
        if !self.spec().mode.has_rounds() {
            for closed in self.closed.iter_mut().filter(|closed| closed.ranks.contains(&rank)) {
                closed.is_orphan = true;
            }
            self.forget_orphans(context);
        }
    }

    fn forget_orphans(&mut self, context: &mut Context) {
        let is_due =
            |closed: &mut Closed| closed.is_orphan && matches!(closed.stage, Stage::Prepared(_));
        for Closed { id, ranks, .. } in Vec::from_iter(self.closed.extract_if(.., is_due)) {
            self.compute(Work::Forget(Some(id)), context);
            for rank in ranks {
                let worker = self.workers.get_mut(rank);
                worker.pushed = worker.committed;
                self.answer(rank, context);
            }
        }
    }
}

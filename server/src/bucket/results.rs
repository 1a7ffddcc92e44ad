//! Takes the store's results and the coordinators' decisions, and ends rounds.

use bytes::Bytes;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_proto::data::{Decision, Outcome};

use super::value::Value;
use super::{Bucket, ClosedRound, Context, Stage};
use crate::work::{Computed, RoundId, Work, skipped};

impl Bucket {
    /// Takes the result of the bucket's oldest work. If the work changed anything, the backup
    /// already has that change.
    pub(crate) fn computed(&mut self, computed: Computed, context: &mut Context) {
        match computed {
            // The shard handles these results itself, or they occur only on a backup.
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

    /// Commits a closed round: installs its value, and answers the workers that waited for it.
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
        let closed = self.closed.remove(position);
        let mode = self.spec().mode;
        self.measure_commit(&closed, context);
        if value.is_some() {
            self.hold_value(self.revision_of_round(closed.number), context);
        }
        self.install_value(value, context);
        self.step_offset = closed.step.wrapping_sub(closed.number + 1);
        let slowest = self.slowest(context);
        for &rank in &closed.ranks {
            self.workers.commit(rank, outcome.clone());
        }
        for &rank in &closed.late {
            self.workers.commit(rank, Outcome::Dropped);
        }
        for &rank in closed.ranks.iter().chain(&closed.late) {
            self.answer(rank, context);
        }
        // Other requests may have waited too: a stale pull for the slowest worker, or a newcomer's
        // survey for this round.
        if slowest != self.slowest(context) {
            for &rank in &closed.ranks {
                self.measure_stale_pulls(rank, context);
            }
            self.answer_all(context);
        } else if mode.has_rounds() && context.on_worker_loss == OnWorkerLoss::Continue {
            self.answer_all(context);
        }
        self.advance(context);
    }

    /// Installs the value that a round or step has produced. `None` means that it has not changed.
    pub(super) fn install_value(&mut self, value: Option<Bytes>, context: &Context) {
        if self.keeps_previous(context) {
            self.previous.clone_from(&self.value);
        }
        if let Some(value) = value {
            self.value = Some(Value::new(value, self.spec().layout.dtype()));
        }
    }

    /// Returns the worker that decides on a round: the round's lowest rank that is still there.
    pub(super) fn coordinator(&self, closed: &ClosedRound, context: &Context) -> Option<u32> {
        let is_there = |&rank: &u32| {
            context.attendance[rank as usize].covers(self.id.key, closed.number, None)
        };
        closed.ranks.iter().copied().find(is_there)
    }

    /// Applies a decision to the prepared round `number`, if there is one and it has this
    /// `coordinator`.
    pub(crate) fn decide(
        &mut self,
        coordinator: Option<u32>,
        number: u64,
        decision: Decision,
        context: &mut Context,
    ) {
        let is_target = |closed: &&ClosedRound| {
            matches!(closed.stage, Stage::Prepared(_))
                && closed.number == number
                && self.coordinator(closed, context) == coordinator
        };
        if let Some(round) = self.closed.iter().find(is_target).map(|closed| closed.id) {
            self.set_stage(round, Stage::Computing);
            self.hold_rows(self.revision_of_round(number), context);
            self.compute(Work::Decide(round, decision), context);
        }
    }

    /// Skips the prepared rounds whose workers are all lost.
    pub(super) fn skip_uncoordinated(&mut self, context: &mut Context) {
        let is_due = |closed: &&ClosedRound| {
            matches!(closed.stage, Stage::Prepared(_))
                && self.coordinator(closed, context).is_none()
        };
        let numbers = Vec::from_iter(self.closed.iter().filter(is_due).map(|closed| closed.number));
        for number in numbers {
            let decision = Decision::Skip(skipped("all of its workers were lost"));
            self.decide(None, number, decision, context);
        }
    }

    /// Forgets the requests of a process that has lost its rank. Its pushes still count, except for
    /// a push that is a round by itself and needs that process's decision. A replacement sends such
    /// a push again.
    pub(crate) fn vacate(&mut self, rank: u32, context: &mut Context) {
        if self.workers.ranks().contains(&rank) {
            let worker = self.workers.get_mut(rank);
            worker.latest_ticket = 0;
            worker.pending = None;
            worker.rows = None;
        }
        if !self.spec().mode.has_rounds() {
            for closed in self.closed.iter_mut().filter(|closed| closed.ranks.contains(&rank)) {
                closed.is_orphan = true;
            }
            self.forget_orphans(context);
        }
    }

    /// Drops the prepared rounds whose only worker is lost, as if they had never been pushed.
    fn forget_orphans(&mut self, context: &mut Context) {
        let is_due = |closed: &mut ClosedRound| {
            closed.is_orphan && matches!(closed.stage, Stage::Prepared(_))
        };
        for ClosedRound { id, ranks, .. } in Vec::from_iter(self.closed.extract_if(.., is_due)) {
            self.compute(Work::Forget(Some(id)), context);
            for rank in ranks {
                let worker = self.workers.get_mut(rank);
                worker.pushed = worker.committed;
                self.answer(rank, context);
            }
        }
    }
}

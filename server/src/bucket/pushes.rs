//! Takes workers' requests, collects pushes into rounds, and closes the rounds.

use gradmill_common::byte_ranges::Content;
use gradmill_common::engine::SMALL_BYTES;
use gradmill_common::key::Mode;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_proto::data::{Form, Outcome, Push, Update};

use super::round::{GraceState, Round};
use super::{Bucket, ClosedRound, Context, Stage};
use crate::events::{Action, GraceTimer};
use crate::pending::PendingRequest;
use crate::work::Work;

impl Bucket {
    /// Takes a worker's request, which may be a resend. `Err` says why it is rejected, in which
    /// case nothing has changed.
    pub(crate) fn request(
        &mut self,
        rank: u32,
        pending: PendingRequest,
        push: Option<Push>,
        context: &mut Context,
    ) -> Result<(), String> {
        let worker = self.workers.get(rank);
        if pending.ticket < worker.latest_ticket {
            return Ok(());
        }
        let new_push = push.filter(|push| push.round >= worker.pushed);
        if let Some(push) = &new_push {
            self.check(rank, push, context)?;
        }
        let worker = self.workers.get_mut(rank);
        worker.latest_ticket = pending.ticket;
        worker.pending = Some(pending);
        if let Some(push) = new_push {
            worker.pushed = push.round + 1;
            self.accept(rank, push, context);
        }
        self.answer(rank, context);
        Ok(())
    }

    /// Checks that a new push is well formed, and is for a round that the worker may push now.
    fn check(&self, rank: u32, push: &Push, context: &Context) -> Result<(), String> {
        let worker = self.workers.get(rank);
        let dtype = self.spec().layout.dtype();
        let mode = self.spec().mode;
        // A push may skip rounds in two cases: a newcomer was not there for them, or this is a
        // former backup, which was never told of the pushes that a quorum dropped.
        let may_skip = || {
            (mode.has_rounds() && push.round <= self.open.number)
                || (context.on_worker_loss == OnWorkerLoss::Continue
                    && push.round < u64::MAX / 2
                    && (!mode.has_rounds() || self.is_only_pusher(rank, context)))
        };
        if let Some(gradient) = &push.gradient {
            self.check_gradient(gradient, push.form)?;
        }
        self.check_update(&push.update)?;
        if worker.committed < worker.pushed || (push.round != worker.committed && !may_skip()) {
            Err(format!("expected round {}, got {}", worker.committed, push.round))
        } else if !(push.weight > 0.0
            && push.weight.is_finite()
            && (dtype.is_float() || push.weight == 1.0))
        {
            Err(format!("a push of {dtype} cannot have weight {}", push.weight))
        } else if push.update.norm_clipping().is_some() && mode != Mode::Sync {
            Err(format!("clip_norm needs sync mode, not {mode}"))
        } else {
            Ok(())
        }
    }

    pub(super) fn check_update(&self, update: &Update) -> Result<(), String> {
        match (update, self.spec().layout.dtype()) {
            (Update::Optimizer(_), dtype) if !dtype.is_float() => {
                Err(format!("{dtype} cannot be optimized"))
            }
            (Update::Optimizer(settings), _)
                if settings.is_row_wise() && !self.store.is_table() =>
            {
                Err("a row-wise optimizer is for tables only".into())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn check_gradient(&self, gradient: &[u8], form: Form) -> Result<(), String> {
        let bytes = gradient.len();
        let dtype = self.spec().layout.dtype();
        let expected = match form {
            Form::Rows => return self.check_rows(gradient, Content::Data),
            _ if self.store.is_table() => return Err("a table takes only rows".into()),
            Form::Dense => self.store.bytes(),
            Form::Coded(codec) if dtype.is_float() => {
                codec.bytes(self.store.bytes() / dtype.size())
            }
            Form::Coded(codec) => return Err(format!("{dtype} cannot travel as {codec}")),
        };
        if bytes != expected {
            return Err(format!("expected {expected} bytes, got {bytes}"));
        }
        Ok(())
    }

    /// Adds a checked push to its round. In a mode without rounds, each push is a round by itself.
    fn accept(&mut self, rank: u32, push: Push, context: &mut Context) {
        self.measure_push(rank, push.round, context);
        if !self.spec().mode.has_rounds() {
            let mut alone = Round::new(push.round);
            alone.add(rank, push, false);
            return self.close(alone, context);
        }
        if push.round < self.open.number {
            match self.closed.iter_mut().find(|closed| closed.number == push.round) {
                Some(closed) => closed.late.push(rank),
                None => self.workers.commit(rank, Outcome::Dropped),
            }
            return;
        }
        self.open.number = push.round;
        self.open.opened_at.get_or_insert(context.now);
        self.open.add(rank, push, context.deterministic);
        self.advance(context);
    }

    /// Closes the open round if no push is missing or its grace period is over. Otherwise it folds
    /// the gradients that can be added already, and starts the grace period once there is a quorum.
    pub(super) fn advance(&mut self, context: &mut Context) {
        if self.must_split {
            return;
        }
        let key = self.id.key;
        let round = self.open.number;
        let position = self.open.position;
        let expects = |rank: u32| context.attendance[rank as usize].covers(key, round, position);
        let is_whole = self.open.settle(context.num_workers(), expects);
        if (is_whole || self.open.grace == GraceState::Over) && self.closed.is_empty() {
            if !is_whole {
                self.measure_quorum(context);
            }
            let closed = std::mem::replace(&mut self.open, Round::new(round + 1));
            return self.close(closed, context);
        }
        if self.num_keys() == 1
            && self.store.bytes() >= SMALL_BYTES
            && let Some(work) = self.open.fold()
        {
            self.compute(work, context);
        }
        if let Mode::Quorum { grace, .. } = self.spec().mode
            && self.has_quorum()
            && self.open.grace == GraceState::NotBegun
        {
            self.open.grace = GraceState::Running;
            context.actions.push(Action::StartGrace(GraceTimer::Round(self.id, round), grace));
        }
    }

    pub(super) fn has_quorum(&self) -> bool {
        let Mode::Quorum { pushes, .. } = self.spec().mode else { return false };
        self.open.ranks().len() >= pushes as usize
    }

    /// Ends the grace period of round `number`, if that round is still open and has its quorum.
    pub(crate) fn end_grace(&mut self, number: u64, context: &mut Context) {
        if self.open.number == number && self.has_quorum() {
            self.open.grace = GraceState::Over;
            self.advance(context);
        }
    }

    /// The ranks whose attendance covers the open round.
    pub(super) fn expected(&self, context: &Context) -> impl Iterator<Item = u32> {
        let key = self.id.key;
        let number = self.open.number;
        let position = self.open.position;
        (0..context.num_workers())
            .filter(move |&rank| context.attendance[rank as usize].covers(key, number, position))
    }

    /// Whether no round is under way and no other worker is expected, so that no round will close
    /// unless worker `rank` pushes.
    pub(super) fn is_only_pusher(&self, rank: u32, context: &Context) -> bool {
        self.closed.is_empty()
            && self.open.is_empty()
            && self.expected(context).all(|other| other == rank)
    }

    /// Hands a round to the store, and tracks it until it is over.
    fn close(&mut self, round: Round, context: &mut Context) {
        let spec = self.spec();
        let id = self.next_round_id;
        // Under a quorum, each bucket of a key may count different pushes, so no one decision could
        // apply to all of them.
        let has_siblings =
            spec.buckets(context.num_shards) > 1 && !matches!(spec.mode, Mode::Quorum { .. });
        let number = round.number;
        let ranks = round.ranks().collect();
        let step = round.step;
        let opened_at = round.opened_at;
        let closing = round.close(spec.reduce, has_siblings);
        self.next_round_id += 1;
        self.closed.push(ClosedRound {
            id,
            number,
            ranks,
            late: Vec::new(),
            step,
            stage: Stage::Computing,
            clips_norm: closing
                .as_ref()
                .is_ok_and(|closing| closing.update.norm_clipping().is_some()),
            is_orphan: false,
            retained: (self.num_keys() > 1).then(|| closing.clone()),
            opened_at: opened_at.unwrap_or(context.now),
            closed_at: context.now,
        });
        self.hold_rows(self.revision_of_round(number), context);
        self.keep_previous_rows(context);
        self.compute(Work::ending(id, closing), context);
    }

    /// Checks the rounds and pending requests again, after a change in which workers they wait for.
    pub(crate) fn reconsider(&mut self, context: &mut Context) {
        self.open.unsettle();
        self.workers.forget_slowest();
        self.advance(context);
        self.skip_uncoordinated(context);
        self.answer_all(context);
    }
}

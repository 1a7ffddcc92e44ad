//! Takes requests, gathers pushes into rounds, and closes those.

use gradmill_common::engine::SMALL_BYTES;
use gradmill_common::key::Mode;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::runs::Content;
use gradmill_proto::data::{Form, Outcome, Push, Update};

use super::round::{Grace, Round};
use super::{Asked, Bucket, Closed, Context, Stage};
use crate::events::{self, Action};
use crate::work::Work;

impl Bucket {
    /// Takes a request, which may be a resend. `Err` says why it changes nothing.
    pub(crate) fn request(
        &mut self,
        rank: u32,
        asked: Asked,
        push: Option<Push>,
        context: &mut Context,
    ) -> Result<(), String> {
        let worker = self.workers.get(rank);
        if asked.ticket < worker.latest_ticket {
            return Ok(());
        }
        let new_push = push.filter(|push| push.round >= worker.pushed);
        if let Some(push) = &new_push {
            self.check(rank, push, context)?;
        }
        let worker = self.workers.get_mut(rank);
        (worker.latest_ticket, worker.asked) = (asked.ticket, Some(asked));
        if let Some(push) = new_push {
            worker.pushed = push.round + 1;
            self.accept(rank, push, context);
        }
        self.answer(rank, context);
        Ok(())
    }

    fn check(&self, rank: u32, push: &Push, context: &Context) -> Result<(), String> {
        let (worker, dtype, mode) =
            (self.workers.get(rank), self.spec().layout.dtype(), self.spec().mode);
        // A newcomer skips the rounds that it was not there for, and a backup is not told of pushes
        // that a quorum has dropped.
        let may_skip = || {
            (mode.has_rounds() && push.round <= self.open.number)
                || (context.on_worker_loss == OnWorkerLoss::Continue
                    && push.round < u64::MAX / 2
                    && (!mode.has_rounds() || self.is_alone(rank, context)))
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
        let (bytes, dtype) = (gradient.len(), self.spec().layout.dtype());
        let expected = match form {
            Form::Rows => return self.check_rows(gradient, Content::Data),
            _ if self.store.is_table() => return Err("a table takes only rows".into()),
            Form::Dense => self.store.bytes(),
            Form::Coded(codec) if dtype.is_float() => {
                codec.bytes(self.store.bytes() / dtype.size())
            }
            Form::Coded(codec) => return Err(format!("{dtype} cannot travel as {codec}")),
        };
        (bytes == expected)
            .then_some(())
            .ok_or_else(|| format!("expected {expected} bytes, got {bytes}"))
    }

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

    /// Closes the open round if nobody is missing, and otherwise adds up what it can.
    pub(super) fn advance(&mut self, context: &mut Context) {
        if self.must_split {
            return;
        }
        let (key, round, position) = (self.id.key, self.open.number, self.open.position);
        let expects = |rank: u32| context.attendance[rank as usize].covers(key, round, position);
        let is_whole = self.open.settle(context.num_workers(), expects);
        if (is_whole || self.open.grace == Grace::Over) && self.closed.is_empty() {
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
            && self.open.grace == Grace::NotBegun
        {
            self.open.grace = Grace::Running;
            context.actions.push(Action::StartGrace(events::Grace::Round(self.id, round), grace));
        }
    }

    pub(super) fn has_quorum(&self) -> bool {
        matches!(self.spec().mode, Mode::Quorum { pushes, .. } if self.open.ranks().len() >= pushes as usize)
    }

    /// Closes round `number` on its quorum, unless that has happened.
    pub(crate) fn end_grace(&mut self, number: u64, context: &mut Context) {
        if self.open.number == number && self.has_quorum() {
            self.open.grace = Grace::Over;
            self.advance(context);
        }
    }

    /// The workers that can be counted on to push the open round.
    pub(super) fn expected(&self, context: &Context) -> impl Iterator<Item = u32> {
        let (key, number, position) = (self.id.key, self.open.number, self.open.position);
        (0..context.num_workers())
            .filter(move |&rank| context.attendance[rank as usize].covers(key, number, position))
    }

    /// Whether no round will close here unless worker `rank` pushes.
    pub(super) fn is_alone(&self, rank: u32, context: &Context) -> bool {
        self.closed.is_empty()
            && self.open.is_empty()
            && self.expected(context).all(|other| other == rank)
    }

    fn close(&mut self, round: Round, context: &mut Context) {
        let (spec, id) = (self.spec(), self.next_round_id);
        // The buckets of a key with a quorum may each have other pushes, so no decision could be for all.
        let has_siblings =
            spec.buckets(context.num_shards) > 1 && !matches!(spec.mode, Mode::Quorum { .. });
        let (number, ranks, step, opened_at) =
            (round.number, round.ranks().collect(), round.step, round.opened_at);
        let closing = round.close(spec.reduce, has_siblings);
        self.next_round_id += 1;
        self.closed.push(Closed {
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

    /// Goes on after a change in whom the rounds wait for.
    pub(crate) fn reconsider(&mut self, context: &mut Context) {
        self.open.unsettle();
        self.workers.forget_slowest();
        self.advance(context);
        self.skip_uncoordinated(context);
        self.answer_all(context);
    }
}

//! Decides what becomes of a table's round, and applies it. In this module an `Err` is the outcome
//! of a round that has changed nothing.

use std::sync::Arc;

use gradmill_common::optim::Settings;
use gradmill_proto::data::{Decision, Outcome, Update, Vote};
use gradmill_proto::log::Effect;

use super::sum::Total;
use super::turnover_source::Cause;
use super::weights::{OptimizerStep, ResizedPages};
use super::{State, Table};
use crate::guard::{GradientBound, OVERFLOW, check_together};
use crate::work::{Change, Closing, Computed, Report, RoundId, skipped};

pub(super) const NO_UPDATER: &str =
    "an updater takes no tables; give this one an optimizer, or opt it out";

/// A round that waits for its decision.
pub(super) struct PreparedRound {
    /// `None` in a round of abstentions.
    total: Option<Total>,
    settings: Arc<Settings>,
    /// Allocated before the bucket votes, so that a commit cannot fail for lack of this memory.
    room: ResizedPages,
    bound: f64,
    /// The version of the weights on which the bucket's vote was based.
    version: u64,
}

impl Table {
    /// Applies a round at once if this bucket can decide alone. Otherwise it prepares the round and
    /// votes. A vote is needed if the round clips the norm, or if the table has other buckets and
    /// the round is not sure to succeed on all of them.
    pub(super) fn close(
        &self,
        state: &mut State,
        round: RoundId,
        closing: Closing,
        has_updater: bool,
    ) -> Result<Report, Outcome> {
        let Closing { addends, divisor, update, has_siblings, .. } = closing;
        let layout = &self.spec.layout;
        let host = &self.resources.host.private;
        let weights = &mut state.weights;
        let sum = || {
            if addends.is_empty() {
                None
            } else {
                Some(Total::from_addends(layout, &addends, divisor))
            }
        };
        let factor = divisor.unwrap_or(1.0).recip();
        let mut gradient = GradientBound::default();
        gradient.add(&self.spec, &addends);
        let settings = match update {
            Update::Optimizer(settings) => settings,
            Update::Default if has_updater => {
                return Err(skipped(NO_UPDATER));
            }
            _ => {
                return self.apply(
                    state,
                    Some(round),
                    sum(),
                    None,
                    gradient.of_sum * factor,
                    Outcome::Done,
                );
            }
        };

        gradient.check_finite()?;
        let total = sum();
        let clips = settings.clip_norm.is_some();
        let squared_norms = match &total {
            Some(total) if clips => total.squared_norms(),
            _ => Vec::new(),
        };
        // The whole clipping group's norm is at least this bucket's, so the real scale is no larger
        // than this one, and a trial with this one is on the safe side.
        let scale = settings.norm_scale(squared_norms.iter().sum()).ok_or(OVERFLOW)?;
        // This is also `None` if the rows must grow for new state, because another server may have
        // no room for that.
        let foreseen = weights.foresee(&gradient, &settings, factor);
        let bound = match (&total, foreseen) {
            (None, _) => weights.bound.under(&settings),
            (_, Some(bound)) => bound,
            (Some(total), None) => {
                weights.try_on_copy(total, &settings, scale, host).map_err(skipped)??
            }
        };
        let needs_decision = clips || (has_siblings && total.is_some() && foreseen.is_none());
        if !needs_decision {
            return self.apply(
                state,
                Some(round),
                total,
                Some(OptimizerStep {
                    settings: &settings,
                    scale: 1.0,
                    room: ResizedPages::default(),
                }),
                bound,
                Outcome::Done,
            );
        }
        check_together(layout.dtype(), bound, state.prepared.values().map(|other| other.bound))?;
        let room = if total.is_some() {
            weights.make_room(&settings).map_err(skipped)?
        } else {
            ResizedPages::default()
        };
        state.prepared.insert(
            round,
            PreparedRound { total, settings, room, bound, version: weights.version },
        );
        Ok(Computed::Prepared { round, vote: Vote { squared_norms, bound } }.into())
    }

    /// Commits or skips a prepared round.
    pub(super) fn decide(
        &self,
        state: &mut State,
        round: RoundId,
        decision: Decision,
    ) -> Result<Report, Outcome> {
        let (commit, PreparedRound { total, settings, room, version, .. }) =
            match (decision, state.prepared.remove(&round)) {
                (Decision::Commit(commit), Some(prepared)) => (commit, prepared),
                (Decision::Commit(_), None) => return Err(skipped("it was never prepared")),
                (Decision::Skip(outcome), _) => return Err(outcome),
            };
        // Rows may have been set since the vote or, without `sync`, other workers' pushes may have
        // been applied. The round is then tried again.
        let host = &self.resources.host.private;
        let retried_bound = match &total {
            Some(total) if version != state.weights.version => state
                .weights
                .try_on_copy(total, &settings, commit.scale, host)
                .map_err(skipped)??,
            _ => 0.0,
        };
        let bound = commit.bound.max(retried_bound);
        self.apply(
            state,
            Some(round),
            total,
            Some(OptimizerStep { settings: &settings, scale: commit.scale, room }),
            bound,
            Outcome::Committed(commit),
        )
    }

    /// On a backup: repeats a round that the primary has applied.
    pub(super) fn redo(&self, state: &mut State, change: Change) -> Result<Report, Outcome> {
        let total = Total::from_payload(&self.spec.layout, &change.payload).map_err(skipped)?;
        let optimizer = change.effect.optimizer.as_ref();
        let optimizer_step = optimizer.map(|(settings, scale)| OptimizerStep {
            settings,
            scale: *scale,
            room: ResizedPages::default(),
        });
        let report =
            self.apply(state, None, Some(total), optimizer_step, change.bound, Outcome::Done)?;
        // A backup passes nothing on, so the report's change and turnovers are dropped.
        Ok(report.computed.into())
    }

    /// Applies a sum to the rows. Without an `optimizer_step`, the sum replaces them. `bound` is
    /// the bound on the new rows. `round` is `None` when a backup repeats its primary's change.
    fn apply(
        &self,
        state: &mut State,
        round: Option<RoundId>,
        total: Option<Total>,
        optimizer_step: Option<OptimizerStep<'_>>,
        bound: f64,
        outcome: Outcome,
    ) -> Result<Report, Outcome> {
        let ended = |outcome| Computed::Ended { round: round.unwrap_or(0), outcome, value: None };
        let Some(total) = total else { return Ok(ended(outcome).into()) };
        let (weights, mut source) = state.for_change(round.is_none());
        let optimizer = optimizer_step
            .as_ref()
            .map(|optimizer_step| (optimizer_step.settings.clone(), optimizer_step.scale));
        let applied = match optimizer_step {
            None => weights.replace(&total, bound, Cause::Push, &mut source),
            Some(optimizer_step) => weights.optimize(&total, optimizer_step, bound, &mut source),
        };
        applied.map_err(skipped)?;
        let effect = Effect { optimizer, is_lazy: false };
        let payload = if self.resources.has_backup() {
            Some(total.payload(&self.resources.host.private).map_err(skipped)?)
        } else {
            None
        };
        Ok(Report {
            computed: ended(outcome.with_refused_rows(source.refused())),
            change: payload
                .map(|payload| Box::new(Change { effect, payload, bound: weights.bound.value })),
            turnovers: source.for_backup(&weights.retention),
        })
    }
}

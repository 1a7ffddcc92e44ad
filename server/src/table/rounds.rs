//! Decides what becomes of a table's round. An `Err` is the outcome of one that has changed nothing.

use std::sync::Arc;

use gradmill_common::optim::Settings;
use gradmill_proto::data::{Decision, Outcome, Update, Vote};
use gradmill_proto::log::Application;

use super::sum::Total;
use super::turnover::Cause;
use super::weights::{Descent, Room};
use super::{State, Table};
use crate::guard::{GradientBound, OVERFLOW, check_together};
use crate::work::{Change, Closing, Computed, Report, RoundId, skipped};

pub(super) const NO_UPDATER: &str =
    "an updater takes no tables; give this one an optimizer, or opt it out";

/// A round that waits for its decision.
pub(super) struct Prepared {
    /// `None` in a round of abstentions.
    total: Option<Total>,
    settings: Arc<Settings>,
    /// Taken before the bucket votes, so that a commit cannot fail on it.
    room: Room,
    bound: f64,
    /// That of the weights for which the bucket has voted.
    version: u64,
}

impl Table {
    pub(super) fn close(
        &self,
        state: &mut State,
        round: RoundId,
        closing: Closing,
        has_updater: bool,
    ) -> Result<Report, Outcome> {
        let Closing { addends, divisor, update, has_siblings, .. } = closing;
        let (layout, host, weights) =
            (&self.spec.layout, &self.resources.host.private, &mut state.weights);
        let sum = || (!addends.is_empty()).then(|| Total::of(layout, &addends, divisor));
        let (mut gradient, factor) = (GradientBound::default(), divisor.unwrap_or(1.0).recip());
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
        let (total, clips) = (sum(), settings.clip_norm.is_some());
        let squared_norms =
            total.as_ref().filter(|_| clips).map_or(Vec::new(), Total::squared_norms);
        // The norm of the whole group is no smaller than this bucket's, so its scale is no larger.
        let scale = settings.norm_scale(squared_norms.iter().sum()).ok_or(OVERFLOW)?;
        // Another server may have no room for larger rows.
        let foreseen = weights.foresee(&gradient, &settings, factor);
        let bound = match (&total, foreseen) {
            (None, _) => weights.bound.under(&settings),
            (_, Some(bound)) => bound,
            (Some(total), None) => {
                weights.try_on_copy(total, &settings, scale, host).map_err(skipped)??
            }
        };
        if !(clips || (has_siblings && total.is_some() && foreseen.is_none())) {
            return self.apply(
                state,
                Some(round),
                total,
                Some(Descent { settings: &settings, scale: 1.0, room: Room::default() }),
                bound,
                Outcome::Done,
            );
        }
        check_together(layout.dtype(), bound, state.prepared.values().map(|other| other.bound))?;
        let room = total
            .as_ref()
            .map_or(Ok(Room::default()), |_| weights.make_room(&settings))
            .map_err(skipped)?;
        state
            .prepared
            .insert(round, Prepared { total, settings, room, bound, version: weights.version });
        Ok(Computed::Prepared { round, vote: Vote { squared_norms, bound } }.into())
    }

    pub(super) fn decide(
        &self,
        state: &mut State,
        round: RoundId,
        decision: Decision,
    ) -> Result<Report, Outcome> {
        let (commit, Prepared { total, settings, room, version, .. }) =
            match (decision, state.prepared.remove(&round)) {
                (Decision::Commit(commit), Some(prepared)) => (commit, prepared),
                (Decision::Commit(_), None) => return Err(skipped("it was never prepared")),
                (Decision::Skip(outcome), _) => return Err(outcome),
            };
        // Rows may have been set since the vote or, without `sync`, other workers' pushes applied.
        let retried = total.as_ref().filter(|_| version != state.weights.version).map(|total| {
            state
                .weights
                .try_on_copy(total, &settings, commit.scale, &self.resources.host.private)
                .map_err(skipped)?
        });
        let bound = commit.bound.max(retried.unwrap_or(Ok(0.0))?);
        self.apply(
            state,
            Some(round),
            total,
            Some(Descent { settings: &settings, scale: commit.scale, room }),
            bound,
            Outcome::Committed(commit),
        )
    }

    pub(super) fn redo(&self, state: &mut State, change: Change) -> Result<Report, Outcome> {
        let total = Total::received(&self.spec.layout, &change.payload).map_err(skipped)?;
        let optimizer = change.application.optimizer.as_ref();
        let descent = optimizer.map(|(settings, scale)| Descent {
            settings,
            scale: *scale,
            room: Room::default(),
        });
        Ok(self
            .apply(state, None, Some(total), descent, change.bound, Outcome::Done)?
            .computed
            .into())
    }

    /// Without a `descent`, the sum replaces the rows. `bound` is that on the new rows. What a backup repeats is
    /// no `round` of its own.
    fn apply(
        &self,
        state: &mut State,
        round: Option<RoundId>,
        total: Option<Total>,
        descent: Option<Descent<'_>>,
        bound: f64,
        outcome: Outcome,
    ) -> Result<Report, Outcome> {
        let ended = |outcome| Computed::Ended { round: round.unwrap_or(0), outcome, value: None };
        let Some(total) = total else { return Ok(ended(outcome).into()) };
        let (weights, mut authority) = state.for_change(round.is_none());
        let optimizer = descent.as_ref().map(|descent| (descent.settings.clone(), descent.scale));
        let applied = match descent {
            None => weights.replace(&total, bound, Cause::Push, &mut authority),
            Some(descent) => weights.optimize(&total, descent, bound, &mut authority),
        };
        applied.map_err(skipped)?;
        let application = Application { optimizer, is_lazy: false };
        let payload = self
            .resources
            .has_backup()
            .then(|| total.payload(&self.resources.host.private))
            .transpose()
            .map_err(skipped)?;
        Ok(Report {
            computed: ended(outcome.without(authority.refused())),
            change: payload.map(|payload| {
                Box::new(Change { application, payload, bound: weights.bound.value })
            }),
            turnovers: authority.for_backup(&weights.retention),
        })
    }
}

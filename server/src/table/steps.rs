//! The work that a table does for a step. Unlike a dense bucket, it does not add gradients up as
//! they arrive, but gets them all when the step is prepared.

use bytes::Bytes;
use gradmill_common::storage::Storage;
use gradmill_common::table::{ids_in, records};
use gradmill_common::{Result, invalid};
use gradmill_proto::data::{Form, Outcome, Update};
use gradmill_proto::log::{Applied, Effect};
use gradmill_proto::magnitude::of_payload;
use gradmill_proto::step::{Content, SeriesId, Subject};

use super::rounds::NO_UPDATER;
use super::sum::Total;
use super::turnover_source::{Cause, TurnoverSource};
use super::weights::{OptimizerStep, ResizedPages, Weights};
use super::{State, Table};
use crate::guard::{GradientBound, OVERFLOW, UNKNOWN};
use crate::work::step::{LoggedStep, Plan, Preparation, StepResult, StepWork};
use crate::work::{Computed, Report, skipped};

/// A step that waits for its decision.
pub(super) struct PreparedStep {
    plan: Plan,
    /// The sum of the gradients, or `None` if the plan does not apply one.
    total: Option<Total>,
    gradient: GradientBound,
    room: ResizedPages,
    /// The version of the weights on which the bucket's vote was based.
    version: u64,
}

impl PreparedStep {
    /// Returns this step in the form in which a backup gets it.
    pub(super) fn logged(&self, host: &Storage) -> Result<LoggedStep> {
        Ok(LoggedStep {
            plan: self.plan.clone(),
            sum: self.total.as_ref().map(|total| total.payload(host)).transpose()?,
        })
    }
}

impl Table {
    /// Does one piece of work for a step. An error is fatal to the server.
    pub(super) fn work_on_step(
        &self,
        state: &mut State,
        series: SeriesId,
        work: StepWork,
        has_updater: bool,
    ) -> Result<Report> {
        let mut turnovers = Vec::new();
        let result = match work {
            StepWork::Prepare(preparation) => self
                .prepare(state, series, *preparation, has_updater)
                .unwrap_or_else(StepResult::Refused),
            StepWork::Follow(logged) => {
                let LoggedStep { plan, sum } = *logged;
                let total =
                    sum.map(|sum| Total::from_payload(&self.spec.layout, &sum)).transpose()?;
                let gradient = GradientBound::default().of_magnitude(UNKNOWN);
                let version = state.weights.version;
                state.steps.insert(
                    series,
                    PreparedStep { plan, total, gradient, room: ResizedPages::default(), version },
                );
                StepResult::Added
            }
            StepWork::End { applied, is_checked } => {
                let step = applied.zip(state.steps.remove(&series));
                let (weights, mut source) = state.for_change(is_checked);
                let committed =
                    step.map(|(applied, step)| self.commit(weights, step, applied, &mut source));
                turnovers = source.for_backup(&weights.retention);
                let applied = match committed {
                    // A backup that cannot repeat its primary's step would differ from it.
                    Some(Err(Outcome::Skipped(reason))) if is_checked => invalid!("{reason}"),
                    Some(Err(outcome)) => {
                        tracing::warn!(
                            "a part of table {} misses a step: {outcome:?}",
                            self.spec.key
                        );
                        None
                    }
                    other => other.and_then(Result::ok),
                };
                StepResult::Ended { applied, value: None }
            }
            StepWork::Read { rank, subject, mut piece, .. } => {
                piece.payload =
                    if subject == Subject::SquaredNorms { state.last_norms.clone() } else { None };
                StepResult::Read { rank, piece }
            }
            StepWork::Measure { rank, addends, mut piece } => {
                let norms = Total::from_addends(&self.spec.layout, &addends, None).squared_norms();
                piece.payload = Some(Bytes::copy_from_slice(bytemuck::cast_slice(&norms)));
                state.last_norms.clone_from(&piece.payload);
                StepResult::Read { rank, piece }
            }
            StepWork::Add { .. }
            | StepWork::Preview(_)
            | StepWork::CopySum { .. }
            | StepWork::RestoreSum(..) => {
                unreachable!("a table is only summed at the end")
            }
        };
        Ok(Report { turnovers, ..Computed::Step(series, result).into() })
    }

    /// Checks that the step can be applied, reserves memory for it, and keeps it until its
    /// decision. An `Err` says why the bucket refuses the step.
    fn prepare(
        &self,
        state: &mut State,
        series: SeriesId,
        preparation: Preparation,
        has_updater: bool,
    ) -> Result<StepResult, Outcome> {
        let Preparation { addends, divisor, update, scale, writes, .. } = preparation;
        let layout = &self.spec.layout;
        let weights = &mut state.weights;
        let effect_of = |optimizer| Effect { optimizer, is_lazy: false };
        // With no gradient there is nothing to apply, whatever the update.
        let update = if addends.is_empty() { None } else { update };
        let effect = match update {
            Some(Update::Default) if has_updater => return Err(skipped(NO_UPDATER)),
            Some(Update::Optimizer(settings)) => Some(effect_of(Some((settings, scale)))),
            Some(_) => Some(effect_of(None)),
            None => None,
        };
        let total = if effect.is_some() {
            Some(Total::from_addends(layout, &addends, divisor))
        } else {
            None
        };
        let mut gradient = GradientBound::default();
        gradient.add(&self.spec, &addends);
        let plan = Plan { effect, writes, keeps_sum: false };
        let version = weights.version;
        let mut step =
            PreparedStep { plan, total, gradient, room: ResizedPages::default(), version };

        // The bound covers the whole table, so the vote must tell the other buckets how large the
        // rows are that this step sets or replaces.
        let mut bound = self.largest_written(&step.plan);
        let host = &self.resources.host.private;
        let mut squared_norms = Vec::new();
        match (&step.total, step.plan.optimizer()) {
            (Some(total), Some((settings, scale))) => {
                gradient.check_finite()?;
                if settings.clip_norm.is_some() {
                    squared_norms = total.squared_norms();
                }
                let clipping = settings
                    .norm_scale(squared_norms.iter().sum::<f64>() * scale * scale)
                    .ok_or(OVERFLOW)?;
                let factor = scale / divisor.unwrap_or(1.0);
                let after = match weights.foresee(&gradient, &settings, factor) {
                    Some(bound) => bound,
                    None => weights
                        .try_on_copy(total, &settings, scale * clipping, host)
                        .map_err(skipped)??,
                };
                bound = bound.max(after);
                step.room = weights.make_room(&settings).map_err(skipped)?;
            }
            (Some(_), None) => bound = bound.max(gradient.of_sum / divisor.unwrap_or(1.0)),
            (None, _) => {}
        }
        let logged = if self.resources.has_backup() {
            Some(step.logged(host).map_err(skipped)?)
        } else {
            None
        };
        let refused_rows = self.reserve(weights, &step);
        state.steps.insert(series, step);
        Ok(StepResult::Prepared {
            refused_rows,
            squared_norms: squared_norms.into(),
            bound,
            logged: logged.map(Box::new),
        })
    }

    /// The largest magnitude in the rows that the plan sets.
    fn largest_written(&self, plan: &Plan) -> f64 {
        written(plan).map(|records| of_payload(&self.spec, Form::Rows, records)).fold(0.0, f64::max)
    }

    /// Allocates the memory for the rows that the step adds, and returns how many of them do not
    /// fit.
    fn reserve(&self, weights: &mut Weights, step: &PreparedStep) -> u64 {
        let set = written(&step.plan).flat_map(|rows| records(rows, self.spec.layout.bytes()));
        let pushed = step.total.as_ref().map_or(&[][..], |total| &total.ids);
        weights.reserve_for(pushed, &Vec::from_iter(set.map(|(id, _)| id)))
    }

    /// Applies a prepared step: first its update, and then the rows that it sets or deletes. If it
    /// fails on a primary, it has changed nothing.
    fn commit(
        &self,
        weights: &mut Weights,
        step: PreparedStep,
        mut applied: Applied,
        source: &mut TurnoverSource<'_>,
    ) -> Result<Applied, Outcome> {
        // Rows may have been set since the vote or, on an asynchronous store, other steps may have
        // been applied. The primary then checks the step again.
        let is_outdated =
            matches!(source, TurnoverSource::Own(_)) && step.version != weights.version;
        let PreparedStep { plan, total, gradient, room, .. } = step;
        match (&total, plan.optimizer()) {
            (Some(total), Some((settings, scale))) => {
                let scale = scale * applied.scale;
                if is_outdated {
                    let bound = match weights.foresee(&gradient, &settings, scale) {
                        Some(bound) => bound,
                        None => weights
                            .try_on_copy(total, &settings, scale, &self.resources.host.private)
                            .map_err(skipped)??,
                    };
                    applied.bound = applied.bound.max(bound);
                }
                let optimizer_step = OptimizerStep { settings: &settings, scale, room };
                weights.optimize(total, optimizer_step, applied.bound, source).map_err(skipped)?
            }
            (Some(total), None) => {
                weights.replace(total, applied.bound, Cause::Push, source).map_err(skipped)?
            }
            (None, _) => {}
        }
        for (content, payload) in &plan.writes {
            if *content == Content::DeletedRows {
                weights.delete(&ids_in(payload));
            } else {
                let rows = self.total_of(payload.clone());
                weights.replace(&rows, applied.bound, Cause::Set, source).map_err(skipped)?;
            }
        }
        Ok(applied)
    }
}

/// The records of the rows that the plan sets, one payload for each write.
fn written(plan: &Plan) -> impl Iterator<Item = &Bytes> {
    plan.writes
        .iter()
        .filter(|(content, _)| *content != Content::DeletedRows)
        .map(|(_, records)| records)
}

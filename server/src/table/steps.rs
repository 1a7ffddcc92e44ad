//! A table's part in steps. Its gradients are added up only when the step is prepared.

use bytes::Bytes;
use gradmill_common::table::records;
use gradmill_common::{Result, invalid};
use gradmill_proto::data::{Form, Outcome, Update};
use gradmill_proto::log::{Application, Applied};
use gradmill_proto::magnitude::of_payload;
use gradmill_proto::step::SeriesId;

use super::rounds::NO_UPDATER;
use super::sum::Total;
use super::weights::{Room, Weights};
use super::{State, Table};
use crate::guard::{GradientBound, OVERFLOW, UNKNOWN};
use crate::step::work::{Logged, Plan, Preparation, StepResult, StepWork};
use crate::work::skipped;

/// A step that waits for its decision.
pub(super) struct PreparedStep {
    plan: Plan,
    /// `None` unless the plan applies it.
    total: Option<Total>,
    gradient: GradientBound,
    room: Room,
    /// That of the weights for which the bucket has voted.
    version: u64,
}

impl PreparedStep {
    pub(super) fn logged(&self) -> Result<Logged> {
        Ok(Logged {
            plan: self.plan.clone(),
            sum: self.total.as_ref().map(Total::payload).transpose()?,
        })
    }
}

impl Table {
    /// An error breaks the server.
    pub(super) fn work_on_step(
        &self,
        state: &mut State,
        series: SeriesId,
        work: StepWork,
        has_updater: bool,
    ) -> Result<StepResult> {
        Ok(match work {
            StepWork::Prepare(preparation) => self
                .prepare(state, series, *preparation, has_updater)
                .unwrap_or_else(StepResult::Refused),
            StepWork::Follow(logged) => {
                let (Logged { plan, sum }, host) = (*logged, &self.resources.host.private);
                let total =
                    sum.map(|sum| Total::received(&self.spec.layout, &sum, host)).transpose()?;
                let (gradient, version) =
                    (GradientBound::default().of_magnitude(UNKNOWN), state.weights.version);
                state.steps.insert(
                    series,
                    PreparedStep { plan, total, gradient, room: Room::default(), version },
                );
                StepResult::Added
            }
            StepWork::End { applied, is_checked } => {
                let step = applied.zip(state.steps.remove(&series));
                let applied = match step.map(|(applied, step)| {
                    self.commit(&mut state.weights, step, applied, is_checked)
                }) {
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
            StepWork::Read { rank, piece, .. } => StepResult::Read { rank, piece },
            StepWork::Add { .. } | StepWork::Preview(_) => {
                unreachable!("a table is only summed at the end")
            }
        })
    }

    fn prepare(
        &self,
        state: &mut State,
        series: SeriesId,
        preparation: Preparation,
        has_updater: bool,
    ) -> Result<StepResult, Outcome> {
        let Preparation { addends, divisor, update, scale, writes, .. } = preparation;
        let (layout, weights) = (&self.spec.layout, &mut state.weights);
        let optimizer = match update.filter(|_| !addends.is_empty()) {
            Some(Update::Default) if has_updater => return Err(skipped(NO_UPDATER)),
            Some(Update::Optimizer(settings)) => Some(Some((settings, scale))),
            update => update.map(|_| None),
        };
        let effect = optimizer.map(|optimizer| Application { optimizer, is_lazy: false });
        let sum = |_| Total::of(layout, &addends, divisor, &self.resources.host.private);
        let total = effect.as_ref().map(sum).transpose().map_err(skipped)?;
        let mut gradient = GradientBound::default();
        gradient.add(&self.spec, &addends);
        let (plan, version) = (Plan { effect, writes, keeps_sum: false }, weights.version);
        let mut step = PreparedStep { plan, total, gradient, room: Room::default(), version };

        // The other buckets must learn how large the rows are that replace others.
        let mut bound = self.largest_written(&step.plan);
        let mut squared_norms = Vec::new();
        self.reserve(weights, &step).map_err(skipped)?;
        match (&step.total, step.plan.optimizer()) {
            (Some(total), Some((settings, scale))) => {
                gradient.check_finite()?;
                squared_norms.extend(
                    settings.clip_norm.map(|_| total.squared_norms(layout)).into_iter().flatten(),
                );
                let clipping = settings
                    .norm_scale(squared_norms.iter().sum::<f64>() * scale * scale)
                    .ok_or(OVERFLOW)?;
                let after =
                    match weights.foresee(&gradient, &settings, scale / divisor.unwrap_or(1.0)) {
                        Some(bound) => bound,
                        None => weights
                            .try_on_copy(
                                total,
                                &settings,
                                scale * clipping,
                                &self.resources.host.private,
                            )
                            .map_err(skipped)??,
                    };
                bound = bound.max(after);
                if !weights.has_state_for(&settings) {
                    step.room = weights.make_room(total, &settings).map_err(skipped)?;
                }
            }
            (Some(_), None) => bound = bound.max(gradient.of_sum / divisor.unwrap_or(1.0)),
            (None, _) => {}
        }
        let logged =
            self.resources.is_replicated.then(|| step.logged()).transpose().map_err(skipped)?;
        state.steps.insert(series, step);
        Ok(StepResult::Prepared {
            squared_norms: squared_norms.into(),
            bound,
            logged: logged.map(Box::new),
        })
    }

    fn largest_written(&self, plan: &Plan) -> f64 {
        let largest = |(_, records): &(_, Bytes)| of_payload(&self.spec, Form::Rows, records);
        plan.writes.iter().map(largest).fold(0.0, f64::max)
    }

    /// Takes the memory of all rows that the step adds.
    fn reserve(&self, weights: &mut Weights, step: &PreparedStep) -> Result<()> {
        let written =
            step.plan.writes.iter().flat_map(|(_, rows)| records(rows, self.spec.layout.bytes()));
        let summed = step.total.iter().flat_map(|total| total.ids.iter().copied());
        let ids = Vec::from_iter(written.map(|(id, _)| id).chain(summed));
        // Looking them up is only worth its time on a server that is nearly full.
        weights.rows.reserve(ids.len()).or_else(|_| weights.rows.find_and_reserve(&ids).map(drop))
    }

    /// If it fails, it has changed nothing.
    fn commit(
        &self,
        weights: &mut Weights,
        step: PreparedStep,
        mut applied: Applied,
        is_checked: bool,
    ) -> Result<Applied, Outcome> {
        // Rows may have been set since the vote or, on an asynchronous store, other steps applied.
        let is_outdated = !is_checked && step.version != weights.version;
        if is_outdated {
            self.reserve(weights, &step).map_err(skipped)?;
        }
        let PreparedStep { plan, total, gradient, room, .. } = step;
        let written = plan.writes.iter().map(|(_, records)| self.total_of(records.clone()));
        let written = written.collect::<Result<Vec<_>>>().map_err(skipped)?;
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
                weights.optimize(total, &settings, scale, room, applied.bound).map_err(skipped)?
            }
            (Some(total), None) => weights.replace(total, applied.bound).map_err(skipped)?,
            (None, _) => {}
        }
        written
            .iter()
            .try_for_each(|rows| weights.replace(rows, applied.bound))
            .map_err(skipped)?;
        Ok(applied)
    }
}

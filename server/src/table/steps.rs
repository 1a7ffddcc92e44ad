//! A table's part in steps. Its gradients are added up only when the step is prepared.

use bytes::Bytes;
use gradmill_common::storage::Storage;
use gradmill_common::table::{ids_in, records};
use gradmill_common::{Result, invalid};
use gradmill_proto::data::{Form, Outcome, Update};
use gradmill_proto::log::{Application, Applied};
use gradmill_proto::magnitude::of_payload;
use gradmill_proto::step::{Content, SeriesId, Subject};

use super::rounds::NO_UPDATER;
use super::sum::Total;
use super::turnover::{Authority, Cause};
use super::weights::{Descent, Room, Weights};
use super::{State, Table};
use crate::guard::{GradientBound, OVERFLOW, UNKNOWN};
use crate::step::work::{Logged, Plan, Preparation, StepResult, StepWork};
use crate::work::{Computed, Report, skipped};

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
    pub(super) fn logged(&self, host: &Storage) -> Result<Logged> {
        Ok(Logged {
            plan: self.plan.clone(),
            sum: self.total.as_ref().map(|total| total.payload(host)).transpose()?,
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
    ) -> Result<Report> {
        let mut turnovers = Vec::new();
        let result = match work {
            StepWork::Prepare(preparation) => self
                .prepare(state, series, *preparation, has_updater)
                .unwrap_or_else(StepResult::Refused),
            StepWork::Follow(logged) => {
                let Logged { plan, sum } = *logged;
                let total = sum.map(|sum| Total::received(&self.spec.layout, &sum)).transpose()?;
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
                let (weights, mut authority) = state.for_change(is_checked);
                let committed =
                    step.map(|(applied, step)| self.commit(weights, step, applied, &mut authority));
                turnovers = authority.for_backup(&weights.retention);
                let applied = match committed {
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
                    state.last_norms.clone().filter(|_| subject == Subject::SquaredNorms);
                StepResult::Read { rank, piece }
            }
            StepWork::Measure { rank, addends, mut piece } => {
                let norms = Total::of(&self.spec.layout, &addends, None).squared_norms();
                piece.payload = Some(Bytes::copy_from_slice(bytemuck::cast_slice(&norms)));
                state.last_norms.clone_from(&piece.payload);
                StepResult::Read { rank, piece }
            }
            StepWork::Add { .. } | StepWork::Preview(_) => {
                unreachable!("a table is only summed at the end")
            }
        };
        Ok(Report { turnovers, ..Computed::Step(series, result).into() })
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
        let total = effect.as_ref().map(|_| Total::of(layout, &addends, divisor));
        let mut gradient = GradientBound::default();
        gradient.add(&self.spec, &addends);
        let (plan, version) = (Plan { effect, writes, keeps_sum: false }, weights.version);
        let mut step = PreparedStep { plan, total, gradient, room: Room::default(), version };

        // The other buckets must learn how large the rows are that replace others.
        let mut bound = self.largest_written(&step.plan);
        let mut squared_norms = Vec::new();
        match (&step.total, step.plan.optimizer()) {
            (Some(total), Some((settings, scale))) => {
                gradient.check_finite()?;
                squared_norms.extend(
                    settings.clip_norm.map(|_| total.squared_norms()).into_iter().flatten(),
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
                step.room = weights.make_room(&settings).map_err(skipped)?;
            }
            (Some(_), None) => bound = bound.max(gradient.of_sum / divisor.unwrap_or(1.0)),
            (None, _) => {}
        }
        let logged = self
            .resources
            .has_backup()
            .then(|| step.logged(&self.resources.host.private))
            .transpose()
            .map_err(skipped)?;
        let refused_rows = self.reserve(weights, &step);
        state.steps.insert(series, step);
        Ok(StepResult::Prepared {
            refused_rows,
            squared_norms: squared_norms.into(),
            bound,
            logged: logged.map(Box::new),
        })
    }

    fn largest_written(&self, plan: &Plan) -> f64 {
        written(plan).map(|records| of_payload(&self.spec, Form::Rows, records)).fold(0.0, f64::max)
    }

    /// Takes the memory of the rows that the step adds, and returns how many of them do not fit.
    fn reserve(&self, weights: &mut Weights, step: &PreparedStep) -> u64 {
        let set = written(&step.plan).flat_map(|rows| records(rows, self.spec.layout.bytes()));
        let pushed = step.total.as_ref().map_or(&[][..], |total| &total.ids);
        weights.reserve_for(pushed, &Vec::from_iter(set.map(|(id, _)| id)))
    }

    /// If it fails on a primary, it has changed nothing.
    fn commit(
        &self,
        weights: &mut Weights,
        step: PreparedStep,
        mut applied: Applied,
        authority: &mut Authority<'_>,
    ) -> Result<Applied, Outcome> {
        // Rows may have been set since the vote or, on an asynchronous store, other steps applied.
        let is_outdated = matches!(authority, Authority::Own(_)) && step.version != weights.version;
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
                let descent = Descent { settings: &settings, scale, room };
                weights.optimize(total, descent, applied.bound, authority).map_err(skipped)?
            }
            (Some(total), None) => {
                weights.replace(total, applied.bound, Cause::Push, authority).map_err(skipped)?
            }
            (None, _) => {}
        }
        for (content, payload) in &plan.writes {
            if *content == Content::DeletedRows {
                weights.delete(&ids_in(payload));
            } else {
                let rows = self.total_of(payload.clone());
                weights.replace(&rows, applied.bound, Cause::Set, authority).map_err(skipped)?;
            }
        }
        Ok(applied)
    }
}

/// The records of the rows that it sets.
fn written(plan: &Plan) -> impl Iterator<Item = &Bytes> {
    plan.writes
        .iter()
        .filter(|(content, _)| *content != Content::DeletedRows)
        .map(|(_, records)| records)
}

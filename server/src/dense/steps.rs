//! The work that a dense bucket does for a step: summing, previews, reads, preparing and
//! committing.
//!
//! Unlike a round's sum, a step's sum is never overwritten, because workers may read it both before
//! and after the commit. The update reads the sum and writes to a fresh buffer.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::{self, Cast, Sum, magnitude};
use gradmill_common::optim::{History, Settings};
use gradmill_common::storage::{Block, Span, copy};
use gradmill_common::{Error, Result};
use gradmill_proto::data::Update;
use gradmill_proto::log::{Applied, Effect, SumInfo};
use gradmill_proto::step::{Content, Piece, SeriesId, Subject};

use super::Dense;
use super::change::payload;
use super::lazy::TouchedRanges;
use super::plan::StopReason;
use super::task::{Goal, NewWeights, Task};
use super::tensors::{AttemptState, OptimizerState, PreparedStep, Total, ValueBuffers};
use super::trial::Trial;
use crate::guard::{GradientBound, OVERFLOW, UNKNOWN};
use crate::work::step::{LoggedStep, Plan, Preparation, StepResult, StepWork};
use crate::work::{Computed, skipped};

/// The weights and state that a plan overwrites before its update, converted to the store's
/// tensors.
#[derive(Default)]
struct PlannedWrites {
    weights: Option<Block>,
    /// `None` leaves the optimizer's state as it is, and `Some(None)` resets it.
    state: Option<Option<OptimizerState>>,
}

impl Task<'_> {
    /// Sets up the sum that `work` needs, for the kernels of the batch.
    pub(super) fn begin_step(&mut self, series: SeriesId, mut work: StepWork) {
        if !matches!(work, StepWork::End { .. }) {
            self.total = std::mem::take(&mut self.tensors.steps.entry(series).or_default().total);
        }
        match &mut work {
            StepWork::Add { addends, is_whole } => {
                if *is_whole {
                    self.tensors.last_sum = None;
                }
                self.addends = std::mem::take(addends);
            }
            StepWork::Prepare(preparation) => {
                self.tensors.last_sum = None;
                self.addends = std::mem::take(&mut preparation.addends);
                self.divisor = preparation.divisor;
                if let Some(edited) = preparation.edited_sum.take() {
                    self.total = Total::default();
                    self.addends = vec![edited];
                    self.divisor = None;
                }
            }
            _ => {}
        }
        self.goal = Goal::Step(series, Some(work));
        self.total.gradient.add(&self.store.spec, &self.addends);
        self.spread_rows();
    }

    pub(super) fn calls_updater_in_step(&self) -> bool {
        matches!(&self.goal, Goal::Step(_, Some(StepWork::Prepare(preparation)))
            if preparation.update == Some(Update::Default) && self.updater.is_some())
    }

    /// The sum of the open attempt if `is_current`, and otherwise the sum that the last step has
    /// left.
    pub(super) fn sum_to_read(&self, is_current: bool) -> Option<&Block> {
        if is_current {
            self.total.block.as_ref().filter(|_| self.total.error.is_none())
        } else {
            self.tensors.last_sum.as_deref()
        }
    }

    /// Does the rest of `work`, once the batch has made the sum. An error is fatal to the server.
    pub(super) fn work_on_step(&mut self, series: SeriesId, work: StepWork) -> Result<()> {
        if let Some(broken @ Error::Device { .. }) = &self.total.error {
            return Err(broken.clone());
        }
        let result = match work {
            StepWork::Add { .. } => StepResult::Added,
            StepWork::Preview(update) => {
                StepResult::Previewed(self.preview(update).unwrap_or(None))
            }
            StepWork::CopySum { mass } => {
                StepResult::SumCopied(self.copy_sum(mass).unwrap_or(None))
            }
            StepWork::RestoreSum(SumInfo { magnitude, culprit, .. }, sum) => {
                self.tensors.last_sum = None;
                self.total = Total {
                    block: Some(self.store.storage().copy_of(&sum[..])?),
                    gradient: GradientBound { of_sum: magnitude, culprit },
                    ..Total::default()
                };
                StepResult::Added
            }
            StepWork::Read { rank, subject, is_current, members, mut piece } => {
                // A piece with no payload tells the worker that the shard does not have what it
                // asked for.
                piece.payload = self.read(subject, is_current, members, &mut piece).unwrap_or(None);
                StepResult::Read { rank, piece }
            }
            StepWork::Prepare(preparation) => match self.prepare(series, *preparation) {
                Ok(prepared) => prepared,
                Err(StopReason::Failed(broken @ Error::Device { .. })) => return Err(broken),
                Err(_) if self.store.has_several_keys() => StepResult::NeedsSplit,
                Err(StopReason::Skip(outcome)) => StepResult::Refused(outcome),
                Err(StopReason::Failed(error)) => StepResult::Refused(skipped(error)),
                Err(StopReason::Split) => unreachable!("a bucket of one key is never split"),
            },
            StepWork::Measure { .. } => unreachable!("a dense key has its sum already"),
            StepWork::Follow(logged) => self.follow(series, *logged)?,
            StepWork::End { applied, is_checked } => self.end_step(series, applied, is_checked)?,
        };
        if let Some(attempt) = self.tensors.steps.get_mut(&series) {
            attempt.total = std::mem::take(&mut self.total);
        }
        self.result = Some(Computed::Step(series, result));
        Ok(())
    }

    /// Returns a copy of the open attempt's sum on the host, or `None` if there is no sum.
    fn copy_sum(&self, mass: f64) -> Result<Option<(SumInfo, Bytes)>> {
        let Some(sum) = self.sum_to_read(true) else { return Ok(None) };
        let GradientBound { of_sum: magnitude, culprit } = self.total.gradient;
        let copy = Arc::new(self.store.resources.host.private.copy_of(sum)?).lend()?;
        Ok(Some((SumInfo { mass, magnitude, culprit }, copy)))
    }

    /// Returns the value that `update` would give, computed on a copy of the optimizer's state.
    /// Returns `None` if there is no sum, or if this kind of update has no preview.
    fn preview(&self, update: Update) -> Result<Option<Bytes>> {
        let Some(sum) = self.sum_to_read(true) else { return Ok(None) };
        let store = self.store;
        let device = store.resources.device;
        let storage = store.storage();
        let new_weights = match update {
            Update::Replace => storage.copy_of(sum)?,
            Update::Optimizer(settings) if store.dtype().is_float() => {
                let state = self.tensors.state_for(&settings);
                let scalars = state
                    .map_or(History::new(&settings), |state| state.history)
                    .next_step(&settings, 1.0);
                let slot = |index| match state.and_then(|state| state.slots.get(index)) {
                    Some(slot) => store.resources.state().copy_of(slot),
                    None => store.resources.state().zeroed(sum.size()),
                };
                let mut slots = (0..scalars.state_slots()).map(slot).collect::<Result<Vec<_>>>()?;
                let mut new_weights = storage.alloc(sum.size())?;
                device.update(&mut [device::Update {
                    scalars,
                    dtype: store.dtype().wide(),
                    weights: self.tensors.weights()?,
                    gradient: Some(sum),
                    new_weights: &mut new_weights,
                    state: &mut slots,
                }])?;
                new_weights
            }
            _ => return Ok(None),
        };
        store.value_of(&Arc::new(new_weights)).map(Some)
    }

    /// Returns the sums, squared norms or optimizer state of the keys `members`, or `None` if the
    /// store does not have them. The sum of a lazy update cannot be read, as it covers only some
    /// elements.
    fn read(
        &self,
        subject: Subject,
        is_current: bool,
        members: Range<usize>,
        piece: &mut Piece,
    ) -> Result<Option<Bytes>> {
        let bytes = self.store.wide_bytes_of(members);
        let sum = self.sum_to_read(is_current);
        let blocks = match (subject, sum.filter(|sum| sum.size() == self.store.wide_bytes())) {
            (Subject::State, _) => {
                piece.history = self.tensors.optimizer.as_ref().map(|state| state.history);
                self.tensors.slots()
            }
            (Subject::Sums, Some(sum)) => std::slice::from_ref(sum),
            (Subject::SquaredNorms, Some(_)) => {
                return Ok(Some(Bytes::copy_from_slice(bytemuck::cast_slice(&self.squared_norms))));
            }
            _ => return Ok(None),
        };
        let mut all = self.store.resources.host.private.alloc(blocks.len() * bytes.len())?;
        for (index, block) in blocks.iter().enumerate() {
            let place = index * bytes.len()..(index + 1) * bytes.len();
            copy(block.span().slice(bytes.clone()), all.span_mut().slice(place))?;
        }
        Arc::new(all).lend().map(Some)
    }

    /// Checks that the step can be applied, reserves memory for it, and keeps it until its
    /// decision. If a check fails in a bucket of several keys, the sum stays in place so that it
    /// can be split.
    fn prepare(
        &mut self,
        series: SeriesId,
        preparation: Preparation,
    ) -> Result<StepResult, StopReason> {
        let Preparation { number, update, scale, writes, keeps_sum, .. } = preparation;
        if let Some(error) = &self.total.error {
            return Err(error.clone().into());
        }
        let touched = self.total.touched.clone();
        let gradient = self.total.gradient;
        let effect_of = |optimizer| Effect { optimizer, is_lazy: touched.is_some() };
        // With no gradient there is nothing to apply, whatever the update.
        let update = if self.total.block.is_some() { update } else { None };
        let effect = match (update, self.updater) {
            (Some(Update::Optimizer(settings)), _) => Some(effect_of(Some((settings, scale)))),
            (Some(Update::Default), Some(hooks)) => {
                self.call_updater(hooks, number)?;
                Some(effect_of(None))
            }
            (Some(_), _) => Some(effect_of(None)),
            (None, _) => None,
        };
        let plan = Plan { effect, writes, keeps_sum };
        let checked = match (&self.total.block, plan.optimizer()) {
            (Some(sum), Some((settings, scale))) => {
                gradient.check_finite().map_err(StopReason::from).and_then(|()| {
                    let factor = scale / self.divisor.unwrap_or(1.0);
                    self.check(
                        &plan,
                        (sum, touched.as_ref()),
                        &gradient,
                        &settings,
                        (scale, factor),
                    )
                })
            }
            _ => Ok(0.0),
        };
        let checked = checked.and_then(|bound| {
            self.reserve_for_commit(&plan)?;
            Ok(bound)
        });
        if checked.is_err() && self.store.has_several_keys() {
            return Err(StopReason::Split);
        }

        // The sum is kept even if a check has failed, because the workers may want to see what
        // spoilt their step.
        let sum = self.total.block.take().map(Arc::new);
        self.tensors.last_sum = if keeps_sum && touched.is_none() { sum.clone() } else { None };
        let bound = checked?;
        let prepared = PreparedStep { plan, sum, touched, gradient, version: self.tensors.version };
        let logged = if self.store.resources.has_backup() {
            Some(prepared.logged(self.store)?)
        } else {
            None
        };
        self.tensors.steps.entry(series).or_default().prepared = Some(prepared);
        let squared_norms = std::mem::take(&mut self.squared_norms);
        Ok(StepResult::Prepared {
            squared_norms,
            bound,
            refused_rows: 0,
            logged: logged.map(Box::new),
        })
    }

    /// Checks that an optimizer step cannot overflow, by a trial if the bounds cannot tell, and
    /// returns the bound on the weights after it. `scale` multiplies the sum. `factor` multiplies
    /// the gradients that the sum was made of, so it includes the divisor of a mean.
    fn check(
        &self,
        plan: &Plan,
        (sum, touched): (&Block, Option<&TouchedRanges>),
        gradient: &GradientBound,
        settings: &Settings,
        (scale, factor): (f64, f64),
    ) -> Result<f64, StopReason> {
        let store = self.store;
        let tensors = &*self.tensors;
        // The whole clipping group's norm is at least this bucket's, so the real scale is no larger
        // than this one, and a trial with this one is on the safe side.
        let clipping = settings
            .norm_scale(self.squared_norms.iter().sum::<f64>() * scale * scale)
            .ok_or(OVERFLOW)?;
        // The store's bound says nothing about weights or state that the plan overwrites.
        if plan.writes.is_empty()
            && let Some(bound) = gradient.foresee(store.dtype(), settings, factor, &tensors.bound)
        {
            return Ok(bound);
        }
        let written = PlannedWrites::from_plan(plan, store)?;
        let weights = match &written.weights {
            Some(weights) => weights,
            None => tensors.weights()?.as_ref(),
        };
        let state = written.state.as_ref().unwrap_or(&tensors.optimizer).as_ref();
        Ok(Trial { weights, state, sum, touched }.run(store, settings, scale * clipping)??)
    }

    /// Makes sure that the commit finds room for the optimizer's state.
    fn reserve_for_commit(&mut self, plan: &Plan) -> Result<()> {
        let store = self.store;
        let settings = plan.optimizer().map(|(settings, _)| settings);
        let is_state = |(content, _): &&(Content, Bytes)| matches!(content, Content::State(_));
        match (plan.writes.iter().find(is_state), settings) {
            (Some((_, state)), settings) => {
                let written = state.len().checked_div(store.wide_bytes()).unwrap_or(0);
                let kept = self.tensors.slots().len() + self.tensors.reserve.len();
                let needed = settings.map_or(0, |settings| settings.state_slots());
                store.book(written.max(kept).max(needed))
            }
            (None, Some(settings)) => {
                let lacking = self.tensors.lacking_slots(&settings);
                if lacking > 0 { self.tensors.reserve(store, lacking) } else { Ok(()) }
            }
            (None, None) => Ok(()),
        }
    }

    /// On a backup: keeps a step that the primary has prepared, until its decision.
    fn follow(
        &mut self,
        series: SeriesId,
        LoggedStep { plan, sum }: LoggedStep,
    ) -> Result<StepResult> {
        let effect = plan.effect.clone().unwrap_or_default();
        let total = sum.map(|sum| Total::from_payload(&effect, &sum, self.store)).transpose()?;
        let Total { block, touched, gradient, .. } = total.unwrap_or_default();
        let sum = block.map(Arc::new);
        let gradient = gradient.of_magnitude(UNKNOWN);
        self.tensors.last_sum =
            if plan.keeps_sum && touched.is_none() { sum.clone() } else { None };
        let prepared = PreparedStep { plan, sum, touched, gradient, version: self.tensors.version };
        self.tensors.steps.entry(series).or_default().prepared = Some(prepared);
        Ok(StepResult::Added)
    }

    /// Applies the prepared step or, if `applied` is `None`, drops it. `is_checked` says that a
    /// primary has already checked and applied the step.
    fn end_step(
        &mut self,
        series: SeriesId,
        applied: Option<Applied>,
        is_checked: bool,
    ) -> Result<StepResult> {
        let prepared = self.tensors.steps.remove(&series).and_then(|attempt| attempt.prepared);
        let Some((mut applied, prepared)) = applied.zip(prepared) else {
            return Ok(StepResult::Ended { applied: None, value: None });
        };
        let PreparedStep { plan, sum, touched, gradient, version } = prepared;
        let store = self.store;
        let sum = if plan.effect.is_some() { sum } else { None };
        let optimizer = plan.optimizer().map(|(settings, scale)| (settings, scale * applied.scale));
        // On an asynchronous store, other workers' steps may have been applied since the vote.
        if let Some((sum, (settings, scale))) = sum.as_ref().zip(optimizer.as_ref())
            && !is_checked
            && version != self.tensors.version
        {
            match self.check(&plan, (sum, touched.as_ref()), &gradient, settings, (*scale, *scale))
            {
                Ok(bound) => applied.bound = applied.bound.max(bound),
                Err(StopReason::Failed(error)) => return Err(error),
                Err(_) => {
                    tracing::warn!(
                        "a part of key {} misses a step, which would now overflow it",
                        store.spec.key
                    );
                    return Ok(StepResult::Ended { applied: None, value: None });
                }
            }
        }

        let written = self.install_writes(PlannedWrites::from_plan(&plan, store)?);
        let bound = if optimizer.is_some() { applied.bound } else { UNKNOWN };
        let planned = |weights, gradient, scalars| {
            ValueBuffers::alloc(store)
                .map(|copies| Some(NewWeights { weights, gradient, scalars, packed: None, copies }))
        };
        match (sum, touched) {
            (Some(sum), None) => {
                self.new_weights = match self.next_step(optimizer, bound)? {
                    // With no optimizer, the sum itself becomes the weights.
                    None => planned(sum, None, None)?,
                    scalars => {
                        planned(Arc::new(store.storage().alloc(sum.size())?), Some(sum), scalars)?
                    }
                }
            }
            // A lazy update overwrites the sum that it is given, so it gets a copy.
            (Some(sum), touched) => {
                self.total = Total {
                    block: Some(store.storage().copy_of(&*sum)?),
                    touched,
                    ..Total::default()
                };
                self.apply(optimizer, bound)?;
            }
            (None, _) => {}
        }
        // Overwritten weights need a new value even if no update follows.
        if self.new_weights.is_none()
            && let Some(weights) = written
        {
            self.new_weights = planned(weights, None, None)?;
        }
        Ok(StepResult::Ended { applied: Some(applied), value: None })
    }

    /// Installs the weights and state that a plan overwrites. Returns the new weights, if the plan
    /// has any.
    fn install_writes(
        &mut self,
        PlannedWrites { weights, state }: PlannedWrites,
    ) -> Option<Arc<Block>> {
        let tensors = &mut *self.tensors;
        if weights.is_some() || state.is_some() {
            tensors.before_change(self.store);
            tensors.bound.set(UNKNOWN, None);
        }
        if let Some(state) = state {
            tensors.optimizer = state;
            tensors.reserve.truncate(tensors.reserve.len().saturating_sub(tensors.slots().len()));
        }
        let weights = Arc::new(weights?);
        tensors.weights = Some(weights.clone());
        Some(weights)
    }
}

impl PlannedWrites {
    fn from_plan(plan: &Plan, store: &Dense) -> Result<Self> {
        let mut written = Self::default();
        for (content, payload) in &plan.writes {
            match *content {
                Content::Weights => {
                    let weights =
                        written.weights.insert(store.storage().alloc(store.wide_bytes())?);
                    // A sum of one term uploads the weights and converts them to the wide type.
                    store.resources.device.sum(&mut [Sum::of(
                        store.dtype(),
                        [Span::Host(payload)],
                        weights,
                    )])?;
                }
                Content::State(history) => {
                    let slots = payload
                        .chunks(store.wide_bytes().max(1))
                        .map(|slot| store.resources.state().copy_of(slot));
                    let slots = slots.collect::<Result<_>>()?;
                    written.state = Some(history.map(|history| OptimizerState { history, slots }));
                }
                _ => {}
            }
        }
        Ok(written)
    }
}

impl PreparedStep {
    /// Returns this step in the form in which a backup gets it.
    pub(super) fn logged(&self, store: &Dense) -> Result<LoggedStep> {
        let on_host = |sum: &Arc<Block>| {
            if sum.context().is_host() {
                sum.clone().lend()
            } else {
                Arc::new(store.resources.host.private.copy_of(&**sum)?).lend()
            }
        };
        // A lazy sum that is not applied is of no use, as workers cannot read it either.
        let is_wanted = self.plan.effect.is_some() || self.touched.is_none();
        let values = match &self.sum {
            Some(sum) if is_wanted => Some(on_host(sum)?),
            _ => None,
        };
        let sum = values.map(|values| payload(store, values, self.touched.as_ref()));
        Ok(LoggedStep { plan: self.plan.clone(), sum })
    }
}

impl AttemptState {
    /// Returns the state for one key of a bucket that is being split. `bytes` is that key's range
    /// in the wide tensors.
    pub(super) fn narrow(&self, store: &Dense, bytes: Range<usize>) -> Result<Self> {
        let part = |whole: &Block| store.storage().copy_of(whole.span().slice(bytes.clone()));
        let block = self.total.block.as_ref().map(part).transpose()?;
        let mut gradient = self.total.gradient;
        // Each key's sum is measured anew, so that only the keys at fault are blamed for a gradient
        // that is not finite.
        if let Some(block) = &block {
            let on_host = store.resources.host.private.copy_of(block)?;
            gradient = gradient.of_magnitude(magnitude(store.dtype().wide(), [on_host.bytes()?]));
        }
        let prepared = |whole: &PreparedStep| -> Result<_> {
            let sum = whole.sum.as_deref().map(part).transpose()?.map(Arc::new);
            Ok(PreparedStep { plan: whole.plan.clone(), sum, touched: None, ..*whole })
        };
        Ok(Self {
            total: Total { block, gradient, error: self.total.error.clone(), ..Total::default() },
            prepared: self.prepared.as_ref().map(prepared).transpose()?,
        })
    }
}

impl Dense {
    /// Converts wide `weights` to the value that replies lend: in the key's own type, and on the
    /// host. This runs outside a batch, so it launches its own kernel and waits for the device
    /// itself.
    pub(super) fn value_of(&self, weights: &Arc<Block>) -> Result<Bytes> {
        let ValueBuffers { mut rounded, mut downloaded } = ValueBuffers::alloc(self)?;
        if let Some(rounded) = &mut rounded {
            let from = self.dtype().wide();
            let to = self.dtype();
            self.resources.device.cast(&mut [Cast {
                source: weights.span(),
                from,
                target: rounded.span_mut(),
                to,
            }])?;
        }
        if let Some(downloaded) = &mut downloaded {
            downloaded.copy_from(rounded.as_ref().unwrap_or(weights))?;
        }
        ValueBuffers { rounded, downloaded }.into_value(weights)
    }
}

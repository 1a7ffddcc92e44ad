//! A dense bucket's part in steps.
//!
//! Unlike that of a round, a step's sum is never written over. Workers may read it, before the commit and
//! after it, and the update goes from it to a fresh buffer.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::{self, Cast, Sum, magnitude};
use gradmill_common::optim::{History, Settings};
use gradmill_common::storage::{Block, Span, copy};
use gradmill_common::{Error, Result};
use gradmill_proto::data::Update;
use gradmill_proto::log::{Application, Applied};
use gradmill_proto::step::{Content, Piece, SeriesId, Subject};

use super::Dense;
use super::change::payload;
use super::lazy::Touched;
use super::plan::Stop;
use super::task::{Fresh, Goal, Task};
use super::tensors::{Copies, OptimizerState, Total};
use super::trial::Trial;
use crate::guard::{GradientBound, OVERFLOW, UNKNOWN};
use crate::step::work::{Logged, Plan, Preparation, StepResult, StepWork};
use crate::work::{Computed, skipped};

/// What a store has of one attempt.
#[derive(Default)]
pub(super) struct Held {
    /// Its block moves to `prepared`.
    total: Total,
    pub(super) prepared: Option<PreparedStep>,
}

/// A step that waits for its decision.
pub(super) struct PreparedStep {
    plan: Plan,
    sum: Option<Arc<Block>>,
    touched: Option<Touched>,
    gradient: GradientBound,
    /// That of the weights for which the bucket has voted.
    version: u64,
}

/// The writes of a plan, as tensors of the store.
#[derive(Default)]
struct Written {
    weights: Option<Block>,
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
                self.tensors.last_sum.take_if(|_| *is_whole);
                self.addends = std::mem::take(addends);
            }
            StepWork::Prepare(preparation) => {
                self.tensors.last_sum = None;
                (self.addends, self.divisor) =
                    (std::mem::take(&mut preparation.addends), preparation.divisor);
                if let Some(edited) = preparation.edited_sum.take() {
                    (self.total, self.addends, self.divisor) =
                        (Total::default(), vec![edited], None);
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

    pub(super) fn sum_to_read(&self, is_current: bool) -> Option<&Block> {
        match is_current {
            true => self.total.block.as_ref().filter(|_| self.total.error.is_none()),
            false => self.tensors.last_sum.as_deref(),
        }
    }

    /// Does the rest of `work`, once the sum is made. An error breaks the server.
    pub(super) fn work_on_step(&mut self, series: SeriesId, work: StepWork) -> Result<()> {
        if let Some(broken @ Error::Device { .. }) = &self.total.error {
            return Err(broken.clone());
        }
        let result = match work {
            StepWork::Add { .. } => StepResult::Added,
            StepWork::Preview(update) => {
                StepResult::Previewed(self.preview(update).unwrap_or(None))
            }
            StepWork::Read { rank, subject, is_current, members, mut piece } => {
                // Without a payload, the worker is told that it is missing.
                piece.payload = self.read(subject, is_current, members, &mut piece).unwrap_or(None);
                StepResult::Read { rank, piece }
            }
            StepWork::Prepare(preparation) => match self.prepare(series, *preparation) {
                Ok(prepared) => prepared,
                Err(Stop::Failed(broken @ Error::Device { .. })) => return Err(broken),
                Err(_) if self.store.has_several_keys() => StepResult::NeedsSplit,
                Err(Stop::Skip(outcome)) => StepResult::Refused(outcome),
                Err(Stop::Failed(error)) => StepResult::Refused(skipped(error)),
                Err(Stop::Split) => unreachable!("a bucket of one key is never split"),
            },
            StepWork::Measure { .. } => unreachable!("a dense key has its sum already"),
            StepWork::Follow(logged) => self.follow(series, *logged)?,
            StepWork::End { applied, is_checked } => self.end_step(series, applied, is_checked)?,
        };
        if let Some(held) = self.tensors.steps.get_mut(&series) {
            held.total = std::mem::take(&mut self.total);
        }
        self.result = Some(Computed::Step(series, result));
        Ok(())
    }

    fn preview(&self, update: Update) -> Result<Option<Bytes>> {
        let (store, Some(sum)) = (self.store, self.sum_to_read(true)) else { return Ok(None) };
        let (device, storage) = (store.resources.device, store.storage());
        let fresh = match update {
            Update::Replace => storage.copy_of(sum)?,
            Update::Optimizer(settings) if store.dtype().is_float() => {
                let state = self.tensors.state_for(&settings);
                let step = state
                    .map_or(History::new(&settings), |state| state.history)
                    .next_step(&settings, 1.0);
                let slot = |index| match state.and_then(|state| state.slots.get(index)) {
                    Some(slot) => store.resources.state().copy_of(slot),
                    None => store.resources.state().zeroed(sum.size()),
                };
                let mut slots = (0..step.state_slots()).map(slot).collect::<Result<Vec<_>>>()?;
                let mut fresh = storage.alloc(sum.size())?;
                device.update(&mut [device::Update {
                    step,
                    dtype: store.dtype().wide(),
                    weights: self.tensors.weights()?,
                    gradient: Some(sum),
                    fresh: &mut fresh,
                    state: &mut slots,
                }])?;
                fresh
            }
            _ => return Ok(None),
        };
        store.value_of(&Arc::new(fresh)).map(Some)
    }

    fn read(
        &self,
        subject: Subject,
        is_current: bool,
        members: Range<usize>,
        piece: &mut Piece,
    ) -> Result<Option<Bytes>> {
        let (bytes, sum) = (self.store.wide_bytes_of(members), self.sum_to_read(is_current));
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

    /// If it fails, the sum is still there to be split.
    fn prepare(&mut self, series: SeriesId, preparation: Preparation) -> Result<StepResult, Stop> {
        let Preparation { number, update, scale, writes, keeps_sum, .. } = preparation;
        self.total.error.clone().map_or(Ok(()), Err)?;
        let optimizer = match (update.filter(|_| self.total.block.is_some()), self.updater) {
            (Some(Update::Optimizer(settings)), _) => Some(Some((settings, scale))),
            (Some(Update::Default), Some(hooks)) => {
                self.call_updater(hooks, number).map(|()| Some(None))?
            }
            (update, _) => update.map(|_| None),
        };
        let (touched, gradient) = (self.total.touched.clone(), self.total.gradient);
        let effect =
            optimizer.map(|optimizer| Application { optimizer, is_lazy: touched.is_some() });
        let plan = Plan { effect, writes, keeps_sum };
        let checked = match (&self.total.block, plan.optimizer()) {
            (Some(sum), Some((settings, scale))) => {
                gradient.check_finite().map_err(Stop::from).and_then(|()| {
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
        let checked = checked.and_then(|bound| Ok(self.take_memory(&plan).map(|()| bound)?));
        if checked.is_err() && self.store.has_several_keys() {
            return Err(Stop::Split);
        }

        // The workers may want to see a sum that has spoilt their step.
        let sum = self.total.block.take().map(Arc::new);
        self.tensors.last_sum = sum.clone().filter(|_| keeps_sum && touched.is_none());
        let bound = checked?;
        let prepared = PreparedStep { plan, sum, touched, gradient, version: self.tensors.version };
        let logged =
            self.store.resources.has_backup().then(|| prepared.logged(self.store)).transpose()?;
        self.tensors.steps.entry(series).or_default().prepared = Some(prepared);
        let squared_norms = std::mem::take(&mut self.squared_norms);
        Ok(StepResult::Prepared {
            squared_norms,
            bound,
            refused_rows: 0,
            logged: logged.map(Box::new),
        })
    }

    /// Returns the bound on the weights after an optimizer's step. `scale` multiplies the sum, and `factor`
    /// the gradients that it was made of.
    fn check(
        &self,
        plan: &Plan,
        (sum, touched): (&Block, Option<&Touched>),
        gradient: &GradientBound,
        settings: &Settings,
        (scale, factor): (f64, f64),
    ) -> Result<f64, Stop> {
        let (store, tensors) = (self.store, &*self.tensors);
        // The norm of the whole group is no smaller than this bucket's, so its scale is no larger.
        let clipping = settings
            .norm_scale(self.squared_norms.iter().sum::<f64>() * scale * scale)
            .ok_or(OVERFLOW)?;
        if let Some(bound) = gradient
            .foresee(store.dtype(), settings, factor, &tensors.bound)
            .filter(|_| plan.writes.is_empty())
        {
            return Ok(bound);
        }
        let written = Written::of(plan, store)?;
        let weights =
            written.weights.as_ref().map_or_else(|| tensors.weights().map(Arc::as_ref), Ok)?;
        let state = written.state.as_ref().unwrap_or(&tensors.optimizer).as_ref();
        Ok(Trial { weights, state, sum, touched }.run(store, settings, scale * clipping)??)
    }

    /// Makes sure that the commit finds room for the optimizer's state.
    fn take_memory(&mut self, plan: &Plan) -> Result<()> {
        let (store, settings) = (self.store, plan.optimizer().map(|(settings, _)| settings));
        let is_state = |(content, _): &&(Content, Bytes)| matches!(content, Content::State(_));
        match (plan.writes.iter().find(is_state), settings) {
            (Some((_, state)), settings) => {
                let written = state.len().checked_div(store.wide_bytes()).unwrap_or(0);
                let kept = self.tensors.slots().len() + self.tensors.reserve.len();
                store.book(
                    written.max(kept).max(settings.map_or(0, |settings| settings.state_slots())),
                )
            }
            (None, Some(settings)) => {
                let lacking = self.tensors.lacking_slots(&settings);
                if lacking > 0 { self.tensors.reserve(store, lacking) } else { Ok(()) }
            }
            (None, None) => Ok(()),
        }
    }

    fn follow(&mut self, series: SeriesId, Logged { plan, sum }: Logged) -> Result<StepResult> {
        let application = plan.effect.clone().unwrap_or_default();
        let total = sum.map(|sum| Total::of(&application, &sum, self.store)).transpose()?;
        let Total { block, touched, gradient, .. } = total.unwrap_or_default();
        let (sum, gradient) = (block.map(Arc::new), gradient.of_magnitude(UNKNOWN));
        self.tensors.last_sum = sum.clone().filter(|_| plan.keeps_sum && touched.is_none());
        let prepared = PreparedStep { plan, sum, touched, gradient, version: self.tensors.version };
        self.tensors.steps.entry(series).or_default().prepared = Some(prepared);
        Ok(StepResult::Added)
    }

    fn end_step(
        &mut self,
        series: SeriesId,
        applied: Option<Applied>,
        is_checked: bool,
    ) -> Result<StepResult> {
        let prepared = self.tensors.steps.remove(&series).and_then(|held| held.prepared);
        let Some((mut applied, prepared)) = applied.zip(prepared) else {
            return Ok(StepResult::Ended { applied: None, value: None });
        };
        let PreparedStep { plan, sum, touched, gradient, version } = prepared;
        let (store, sum) = (self.store, sum.filter(|_| plan.effect.is_some()));
        let optimizer = plan.optimizer().map(|(settings, scale)| (settings, scale * applied.scale));
        // On an asynchronous store, other workers' steps may have been applied since the vote.
        if let Some((sum, (settings, scale))) = sum.as_ref().zip(optimizer.as_ref())
            && !is_checked
            && version != self.tensors.version
        {
            match self.check(&plan, (sum, touched.as_ref()), &gradient, settings, (*scale, *scale))
            {
                Ok(bound) => applied.bound = applied.bound.max(bound),
                Err(Stop::Failed(error)) => return Err(error),
                Err(_) => {
                    tracing::warn!(
                        "a part of key {} misses a step, which would now overflow it",
                        store.spec.key
                    );
                    return Ok(StepResult::Ended { applied: None, value: None });
                }
            }
        }

        let written = self.put_in_place(Written::of(&plan, store)?);
        let bound = if optimizer.is_some() { applied.bound } else { UNKNOWN };
        let fresh = |weights, gradient, step| {
            Copies::alloc(store)
                .map(|copies| Some(Fresh { weights, gradient, step, packed: None, copies }))
        };
        match (sum, touched) {
            (Some(sum), None) => {
                self.fresh = match self.next_step(optimizer, bound)? {
                    None => fresh(sum, None, None)?,
                    step => fresh(Arc::new(store.storage().alloc(sum.size())?), Some(sum), step)?,
                }
            }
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
        if let Some(weights) = written.filter(|_| self.fresh.is_none()) {
            self.fresh = fresh(weights, None, None)?;
        }
        Ok(StepResult::Ended { applied: Some(applied), value: None })
    }

    /// Returns the weights, if they were written.
    fn put_in_place(&mut self, Written { weights, state }: Written) -> Option<Arc<Block>> {
        let tensors = &mut *self.tensors;
        if weights.is_some() || state.is_some() {
            tensors.before_change(self.store);
            tensors.bound.set(UNKNOWN, None);
        }
        if let Some(state) = state {
            tensors.optimizer = state;
            tensors.reserve.truncate(tensors.reserve.len().saturating_sub(tensors.slots().len()));
        }
        Some(tensors.weights.insert(Arc::new(weights?)).clone())
    }
}

impl Written {
    fn of(plan: &Plan, store: &Dense) -> Result<Self> {
        let mut written = Self::default();
        for (content, payload) in &plan.writes {
            match *content {
                Content::Weights => {
                    let weights =
                        written.weights.insert(store.storage().alloc(store.wide_bytes())?);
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
    pub(super) fn logged(&self, store: &Dense) -> Result<Logged> {
        let on_host = |sum: &Arc<Block>| match sum.context().is_host() {
            true => sum.clone().lend(),
            false => Arc::new(store.resources.host.private.copy_of(&**sum)?).lend(),
        };
        let is_wanted = self.plan.effect.is_some() || self.touched.is_none();
        let values = self.sum.as_ref().filter(|_| is_wanted).map(on_host).transpose()?;
        let sum = values.map(|values| payload(store, values, self.touched.as_ref()));
        Ok(Logged { plan: self.plan.clone(), sum })
    }
}

impl Held {
    /// The same for these `bytes` of the wide tensors of a bucket of several keys.
    pub(super) fn part(&self, store: &Dense, bytes: Range<usize>) -> Result<Self> {
        let part = |whole: &Block| store.storage().copy_of(whole.span().slice(bytes.clone()));
        let (block, mut gradient) =
            (self.total.block.as_ref().map(part).transpose()?, self.total.gradient);
        // Only the keys that are at fault must be blamed.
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
    /// What replies lend of these wide `weights`. It has the kernels and the wait of a batch to itself.
    pub(super) fn value_of(&self, weights: &Arc<Block>) -> Result<Bytes> {
        let Copies { mut rounded, mut downloaded } = Copies::alloc(self)?;
        if let Some(rounded) = &mut rounded {
            let (from, to) = (self.dtype().wide(), self.dtype());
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
        Copies { rounded, downloaded }.into_value(weights)
    }
}

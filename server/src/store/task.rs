//! One job on its way through a batch. Each kernel has a method that says what it needs of it.

use std::sync::Arc;

use gradmill_common::device::{self, Cast, Sum, Term};
use gradmill_common::dtype::{DType, Layout};
use gradmill_common::ndarray::NDArray;
use gradmill_common::optim::{Settings, Step};
use gradmill_common::protocol::data::{Form, Outcome, Update};
use gradmill_common::storage::{Block, Span, SpanMut};
use gradmill_common::{Error, Result};
use parking_lot::MutexGuard;

use super::batch::unless_broken;
use super::lazy::{Packed, Touched};
use super::tensors::{Copies, Tensors, Total};
use super::{Addend, Change, Computed, Job, Report, Store, skipped};
use crate::hooks::{Hooks, UpdateCall};

pub(super) struct Task<'a> {
    store: &'a Store,
    tensors: MutexGuard<'a, Tensors>,
    addends: Vec<Addend>,
    divisor: Option<f64>,
    goal: Goal<'a>,
    /// The new weights, once it is decided that there will be some.
    fresh: Option<Fresh>,
    result: Option<Computed>,
    /// Whether a backup will want the `change`.
    is_recorded: bool,
    change: Option<Box<Change>>,
}

/// What becomes of the sum.
enum Goal<'a> {
    /// It stays, for more gradients.
    Fold,
    /// It stays, and its norm is reported.
    Hold,
    Create {
        state_slots: usize,
    },
    Replace,
    Optimize {
        settings: Arc<Settings>,
        norm_scale: f64,
    },
    CallUpdater {
        hooks: &'a Hooks,
        round: u64,
    },
    Discard(Outcome),
}

struct Fresh {
    /// Until `step` has run, it holds the gradient.
    weights: Arc<Block>,
    step: Option<Step>,
    /// In a round of rows alone, `step` runs on this, and `weights` start as a copy of the old ones.
    packed: Option<Packed>,
    copies: Copies,
}

impl<'a> Task<'a> {
    pub(super) fn new(store: &'a Store, job: Job, updater: Option<&'a Hooks>) -> Self {
        let mut tensors = store.tensors.lock();
        let is_recorded = store.is_replicated && !matches!(job, Job::Init { .. } | Job::Redo(_));
        let (addends, divisor, goal) = match job {
            Job::Init { value: bytes, state_slots } => {
                let goal = Goal::Create { state_slots: state_slots as usize };
                (vec![Addend { rank: 0, bytes, form: Form::Dense, weight: 1.0 }], None, goal)
            }
            Job::Fold(addends) => (addends, None, Goal::Fold),
            Job::Close { round, addends, divisor, update } => {
                tensors.held = update.norm_clipping().cloned();
                let goal = match (update, updater) {
                    _ if tensors.held.is_some() => Goal::Hold,
                    (Update::Optimizer(settings), _) => {
                        Goal::Optimize { settings, norm_scale: 1.0 }
                    }
                    (Update::Default, Some(hooks)) => Goal::CallUpdater { hooks, round },
                    _ => Goal::Replace,
                };
                (addends, divisor, goal)
            }
            Job::Release { scale } => {
                let goal = match (scale.zip(tensors.held.take()), &tensors.round) {
                    (Some((norm_scale, settings)), _) => Goal::Optimize { settings, norm_scale },
                    (None, Total { error: Some(error), .. }) => Goal::Discard(skipped(error)),
                    (None, Total { not_finite, .. }) => {
                        Goal::Discard(Outcome::NotFinite { worker: not_finite.flatten() })
                    }
                };
                (Vec::new(), None, goal)
            }
            Job::Redo(change) => {
                let failed = |error| Total { error: Some(error), ..Total::default() };
                tensors.round = change.total(store).unwrap_or_else(failed);
                let optimize = |(settings, norm_scale)| Goal::Optimize { settings, norm_scale };
                (Vec::new(), None, change.application.optimizer.map_or(Goal::Replace, optimize))
            }
            Job::Forget => {
                (tensors.round, tensors.held) = Default::default();
                (Vec::new(), None, Goal::Fold)
            }
            Job::ReadRows { .. } | Job::WriteRows { .. } => unreachable!("only a table has rows"),
            Job::Copy { .. } | Job::Overwrite { .. } => unreachable!("a copy is in no batch"),
            Job::Discard(outcome) => (Vec::new(), None, Goal::Discard(outcome)),
        };
        let (fresh, result, change) = Default::default();
        let mut task =
            Self { store, tensors, addends, divisor, goal, fresh, result, is_recorded, change };
        task.spread_rows();
        task
    }

    /// Beside a dense gradient, or for a user's updater, absent rows count as zeros.
    fn spread_rows(&mut self) {
        let (is_rows, round) =
            (|addend: &Addend| addend.form == Form::Rows, &mut self.tensors.round);
        if !self.addends.iter().any(is_rows) {
            return;
        }
        let is_lazy = round.block.is_none()
            && self.addends.iter().all(is_rows)
            && !matches!(self.goal, Goal::CallUpdater { .. });
        let touched =
            if is_lazy { Touched::by(&self.addends, self.store) } else { Touched::all(self.store) };
        let mut rows = self.addends.iter_mut().filter(|addend| is_rows(addend));
        if let Err(error) = rows.try_for_each(|addend| touched.spread(addend, self.store)) {
            round.error = Some(error);
        }
        round.touched = is_lazy.then_some(touched);
    }

    /// Whether it creates a key that must leave some of the device's memory free.
    pub(super) fn needs_headroom(&self) -> bool {
        matches!(self.goal, Goal::Create { .. }) && !self.store.spec.is_outside_memory_limit()
    }

    pub(super) fn refuse_for_lack_of_room(&mut self) {
        let (bytes, context) = (self.store.wide_bytes(), self.store.device.context());
        self.tensors.round.error = Some(Error::OutOfMemory { bytes, context });
    }

    pub(super) fn is_summing(&self) -> bool {
        let Total { block, error, .. } = &self.tensors.round;
        error.is_none() && (!self.addends.is_empty() || (self.divisor.is_some() && block.is_some()))
    }

    pub(super) fn sum(&mut self) -> Option<Sum<'_>> {
        let resume = self.is_summing().then_some(self.tensors.round.block.is_some())?;
        let Total { block, touched, error, .. } = &mut self.tensors.round;
        if !resume {
            let elements = touched.as_ref().map_or(self.store.elements(), Touched::elements);
            let fresh =
                self.store.device.storage().alloc(elements * self.store.dtype().wide().size());
            *block = fresh.map_err(|failure| *error = Some(failure)).ok();
        }
        let (dtype, terms) = (self.store.dtype(), self.addends.iter().map(Addend::term).collect());
        Some(Sum { dtype, terms, total: block.as_mut()?, resume, divisor: self.divisor })
    }

    pub(super) fn summed(&mut self, finite: Result<bool, &Error>) {
        let total = &mut self.tensors.round;
        match finite {
            Ok(false) if !matches!(self.goal, Goal::Create { .. } | Goal::Replace) => {
                let culprit = || self.addends.iter().find(|addend| !addend.is_finite(self.store));
                let worker = total.not_finite.flatten().or_else(|| Some(culprit()?.rank));
                total.not_finite = Some(worker);
            }
            Ok(_) => {}
            Err(error) => total.error = Some(error.clone()),
        }
    }

    pub(super) fn held_sum(&self) -> Option<(DType, &Block)> {
        match (&self.goal, &self.tensors.round) {
            (Goal::Hold, Total { block: Some(sum), error: None, .. }) => {
                Some((self.store.dtype().wide(), sum))
            }
            _ => None,
        }
    }

    pub(super) fn measured(&mut self, squared_norm: Result<f64, &Error>) {
        match squared_norm {
            Ok(squared_norm) => self.result = Some(Computed::Held { squared_norm }),
            Err(error) => self.tensors.round.error = Some(error.clone()),
        }
    }

    /// Ends the round, or makes all ready for its update. It fails only with the device.
    pub(super) fn decide(&mut self) -> Result<()> {
        unless_broken(self.tensors.round.error.clone().map_or(Ok(()), Err)).map(drop)?;
        let must_be_finite = match self.goal {
            Goal::Fold => return Ok(()),
            Goal::Hold => return self.hold(),
            Goal::Optimize { .. } | Goal::CallUpdater { .. } => true,
            Goal::Create { .. } | Goal::Replace | Goal::Discard(_) => false,
        };
        let outcome = match (&self.goal, std::mem::take(&mut self.tensors.round)) {
            (Goal::Discard(outcome), _) => outcome.clone(),
            (_, Total { error: Some(error), .. }) => skipped(&error),
            (_, Total { not_finite: Some(worker), .. }) if must_be_finite => {
                Outcome::NotFinite { worker }
            }
            (_, Total { block: None, .. }) => Outcome::Done,
            (_, Total { block: Some(sum), touched, copies, .. }) => {
                match unless_broken(self.prepare(sum, touched, copies))? {
                    Ok(None) => Outcome::Done,
                    Ok(fresh) => {
                        self.fresh = fresh;
                        return Ok(());
                    }
                    Err(error) => {
                        self.change = None;
                        skipped(&error)
                    }
                }
            }
        };
        self.result = Some(match (&self.goal, outcome) {
            (Goal::Create { .. }, Outcome::Skipped(reason)) => Computed::Created(Err(reason)),
            (_, outcome) => Computed::Unchanged(outcome),
        });
        Ok(())
    }

    pub(super) fn update(&mut self) -> Option<device::Update<'_>> {
        let (fresh, tensors) = (self.fresh.as_mut()?, &mut *self.tensors);
        let (step, optimizer) = (fresh.step?, tensors.optimizer.as_mut()?);
        optimizer.history.count(&step);
        let (weights, fresh, state) = match &mut fresh.packed {
            Some(Packed { weights, fresh, state, .. }) => (&*weights, fresh, state),
            None => (
                &**tensors.weights.as_ref()?,
                Arc::get_mut(&mut fresh.weights)?,
                &mut optimizer.slots,
            ),
        };
        Some(device::Update { step, dtype: self.store.dtype().wide(), weights, fresh, state })
    }

    /// Puts the new weights and state of a round of rows into their places.
    pub(super) fn unpack(&mut self) -> Result<()> {
        let Some(Fresh { weights, packed: Some(packed), .. }) = &mut self.fresh else {
            return Ok(());
        };
        let slots = self.tensors.optimizer.iter_mut().flat_map(|optimizer| &mut optimizer.slots);
        let weights = Arc::get_mut(weights).map(|weights| (&packed.fresh, weights));
        let mut pairs = weights.into_iter().chain(packed.state.iter().zip(slots));
        pairs.try_for_each(|(part, whole)| packed.touched.scatter(part, whole, self.store))
    }

    pub(super) fn rounding(&mut self) -> Option<Cast<'_>> {
        let (Fresh { weights, copies: Copies { rounded, .. }, .. }, to) =
            (self.fresh.as_mut()?, self.store.dtype());
        Some(Cast {
            source: weights.span(),
            from: to.wide(),
            target: rounded.as_mut()?.span_mut(),
            to,
        })
    }

    pub(super) fn download(&mut self) -> Option<(Span<'_>, SpanMut<'_>)> {
        let Fresh { weights, copies: Copies { rounded, downloaded }, .. } = self.fresh.as_mut()?;
        Some((rounded.as_ref().unwrap_or(weights).span(), downloaded.as_mut()?.span_mut()))
    }

    /// Installs the new weights, if there are any.
    pub(super) fn finish(mut self) -> Option<Report> {
        let Some(Fresh { weights, copies, .. }) = self.fresh else {
            return Some(Report { computed: self.result?, change: self.change });
        };
        let value = copies.into_value(&weights);
        self.tensors.weights = Some(weights);
        let computed = match (value, self.goal) {
            (Ok(value), Goal::Create { .. }) => Computed::Created(Ok(value)),
            (Ok(value), _) => Computed::Updated(value),
            (Err(error), _) => Computed::Broken(error.to_string()),
        };
        Some(Report { computed, change: self.change })
    }

    fn hold(&mut self) -> Result<()> {
        let (store, tensors) = (self.store, &mut *self.tensors);
        if let (Some(settings), Some(_)) = (tensors.held.clone(), &tensors.round.block) {
            let slots = tensors.lacking_slots(&settings);
            match unless_broken(tensors.reserve(store, slots).and_then(|()| Copies::alloc(store)))?
            {
                Ok(copies) => tensors.round.copies = Some(copies),
                Err(error) => tensors.round.error = Some(error),
            }
        }
        self.result = match self.result.take() {
            // A NaN makes the whole group skip the round.
            _ if tensors.round.error.is_some() => Some(Computed::Held { squared_norm: f64::NAN }),
            measured => measured.or(Some(Computed::Held { squared_norm: 0.0 })),
        };
        Ok(())
    }

    /// `None` if no element changes.
    fn prepare(
        &mut self,
        sum: Block,
        touched: Option<Touched>,
        copies: Option<Copies>,
    ) -> Result<Option<Fresh>> {
        let copies = copies.map_or_else(|| Copies::alloc(self.store), Ok)?;
        // A backup does not run a user's updater, but takes its result.
        let (sum, touched) = match self.goal {
            Goal::CallUpdater { hooks, round } => (self.call_updater(sum, hooks, round)?, None),
            _ => (Arc::new(sum), touched),
        };
        if self.is_recorded {
            let optimizer = match &self.goal {
                Goal::Optimize { settings, norm_scale } => Some((settings.clone(), *norm_scale)),
                _ => None,
            };
            self.change = Some(Change::of(self.store, &sum, touched.as_ref(), optimizer)?);
        }
        let step = match &self.goal {
            Goal::Create { state_slots } => {
                self.tensors.reserve(self.store, *state_slots).map(|()| None)?
            }
            Goal::Optimize { settings, norm_scale } => {
                Some(self.tensors.next_step(self.store, settings, *norm_scale)?)
            }
            _ => None,
        };
        let (weights, packed) = match touched {
            None => (sum, None),
            Some(touched) if touched.elements() == 0 => {
                // As in a table, the step count is the key's.
                if let Some((optimizer, step)) = self.tensors.optimizer.as_mut().zip(step) {
                    optimizer.history.count(&step);
                }
                return Ok(None);
            }
            Some(touched) => {
                let fresh = Arc::into_inner(sum).ok_or(Error::Uninitialized)?;
                let old = self.tensors.weights.as_ref().ok_or(Error::Uninitialized)?;
                let gather = |whole| touched.gather(whole, self.store);
                let optimizer = self.tensors.optimizer.iter().filter(|_| step.is_some());
                let state = optimizer.flat_map(|optimizer| &optimizer.slots).map(gather);
                let (weights, state) = (gather(old)?, state.collect::<Result<_>>()?);
                let packed = Packed { touched, weights, fresh, state };
                (Arc::new(self.store.device.storage().copy_of(&**old)?), Some(packed))
            }
        };
        Ok(Some(Fresh { weights, step, packed, copies }))
    }

    fn call_updater(&self, sum: Block, hooks: &Hooks, round: u64) -> Result<Arc<Block>> {
        let Store { spec, index, .. } = self.store;
        let flat = [self.store.elements()];
        let shape = if spec.slices() == 1 { spec.layout.shape() } else { &flat };
        let layout = Layout::new(shape, self.store.dtype().wide())?;
        let gradient = &NDArray::from_block(Arc::new(sum), layout.clone())?;
        let weights = self.tensors.weights.clone().ok_or(Error::Uninitialized)?;
        let weights = &NDArray::from_block(weights, layout)?;
        let offset = spec.slice_bytes(*index).start / self.store.dtype().size();
        hooks.update(UpdateCall { key: &spec.key, round, offset, gradient, weights })?;
        Ok(weights.snapshot()?.into_block())
    }
}

impl Addend {
    fn term(&self) -> Term<'_> {
        Term { elements: Span::Host(&self.bytes), codec: self.form.codec(), weight: self.weight }
    }

    /// Asked only after a sum has gone wrong, to name the worker at fault.
    fn is_finite(&self, store: &Store) -> bool {
        let alone = |total: &mut Block| {
            let terms = vec![self.term()];
            store.device.sum(&mut [Sum { terms, ..Sum::of(store.dtype(), [], total) }])
        };
        let dtype = store.dtype();
        let elements = if self.form == Form::Dense {
            self.bytes.len() / dtype.size()
        } else {
            store.elements()
        };
        let scratch = store.device.storage().alloc(elements * dtype.wide().size());
        scratch.and_then(|mut total| alone(&mut total)).map_or(true, |finite| finite[0])
    }
}

//! One bucket's piece of work on its way through a batch.
//!
//! For each kernel, a [`Task`] has a method that returns its arguments, or `None` if it has no use
//! for that kernel. The task holds the lock on its store's tensors until it is finished.

use std::sync::Arc;

use gradmill_common::device::{self, Cast, Sum, Term};
use gradmill_common::dtype::DType;
use gradmill_common::optim::{Settings, UpdateScalars};
use gradmill_common::storage::{Block, Span, SpanMut};
use gradmill_common::{Error, Result};
use gradmill_proto::data::{Commit, Decision, Form, Outcome, Update};
use gradmill_proto::step::{SeriesId, Subject};
use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::Dense;
use super::lazy::{PackedTensors, TouchedRanges};
use super::tensors::{PreparedRound, Tensors, Total, ValueBuffers};
use crate::hooks::Hooks;
use crate::work::step::{StepResult, StepWork};
use crate::work::{Addend, Change, Closing, Computed, Report, RoundId, Work, skipped};

pub(super) struct Task<'a> {
    pub(super) store: &'a Dense,
    pub(super) tensors: MutexGuard<'a, Tensors>,
    pub(super) round: RoundId,
    /// The gradients that this task adds to `total`.
    pub(super) addends: Vec<Addend>,
    pub(super) divisor: Option<f64>,
    pub(super) total: Total,
    pub(super) goal: Goal<'a>,
    pub(super) updater: Option<&'a Hooks>,
    /// The squared norm of each key's sum, if the work needs them.
    pub(super) squared_norms: SmallVec<[f64; 1]>,
    /// The new weights, once it is decided that there will be some.
    pub(super) new_weights: Option<NewWeights>,
    /// The result to report. It stays `None` for work that has no report.
    pub(super) result: Option<Computed>,
    /// The change that a backup must repeat.
    pub(super) change: Option<Box<Change>>,
}

/// What a task does with the sum, once it is made.
#[derive(Clone)]
pub(super) enum Goal<'a> {
    /// Keep the sum for more gradients.
    Fold,
    /// Make the sum the first weights, and reserve memory for the optimizer's state.
    Create { state_slots: usize },
    /// Make the sum the new weights.
    Replace,
    /// Run an optimizer step with the sum as its gradient, or prepare the round for a vote.
    Optimize { settings: Arc<Settings>, has_siblings: bool },
    /// Apply a round that was prepared at this `version` of the weights.
    Commit { settings: Arc<Settings>, commit: Commit, version: u64 },
    /// On a backup: repeat a round that the primary has checked and applied.
    Redo { optimizer: Option<(Arc<Settings>, f64)>, bound: f64 },
    /// Let the user's updater compute the new weights from the sum.
    CallUpdater { hooks: &'a Hooks, round: u64 },
    /// Drop the sum, and end the round with this outcome.
    Discard(Outcome),
    /// Do some work for a step. `decide` takes the work out of the `Option` to run it.
    Step(SeriesId, Option<StepWork>),
}

/// New weights that the kernels are yet to compute, and that `finish` installs.
pub(super) struct NewWeights {
    pub(super) weights: Arc<Block>,
    /// The gradient, if it must not be overwritten. Otherwise `weights` holds the gradient until
    /// the update has run.
    pub(super) gradient: Option<Arc<Block>>,
    pub(super) scalars: Option<UpdateScalars>,
    /// In a lazy update, the kernel runs on these packed tensors, and `weights` starts as a copy of
    /// the old weights.
    pub(super) packed: Option<PackedTensors>,
    pub(super) copies: ValueBuffers,
}

impl<'a> Task<'a> {
    pub(super) fn new(store: &'a Dense, work: Work, updater: Option<&'a Hooks>) -> Self {
        let mut task = Self {
            store,
            tensors: store.tensors.lock(),
            round: 0,
            addends: Vec::new(),
            divisor: None,
            total: Total::default(),
            goal: Goal::Fold,
            updater,
            squared_norms: SmallVec::new(),
            new_weights: None,
            result: None,
            change: None,
        };
        match work {
            Work::Init { value: bytes, state_slots } => {
                task.addends.push(Addend {
                    rank: 0,
                    bytes,
                    form: Form::Dense,
                    weight: 1.0,
                    magnitude: None,
                });
                task.goal = Goal::Create { state_slots: state_slots as usize };
            }
            Work::Fold(addends) => task.continue_round(addends),
            Work::Close(round, Closing { number, addends, divisor, update, has_siblings }) => {
                task.round = round;
                task.divisor = divisor;
                task.goal = match (update, updater) {
                    (Update::Optimizer(settings), _) => Goal::Optimize { settings, has_siblings },
                    (Update::Default, Some(hooks)) => Goal::CallUpdater { hooks, round: number },
                    _ => Goal::Replace,
                };
                task.continue_round(addends);
            }
            Work::Discard(round, outcome) => {
                task.tensors.open = Total::default();
                task.round = round;
                task.goal = Goal::Discard(outcome);
            }
            Work::Decide(round, decision) => {
                task.round = round;
                task.goal = match (decision, task.tensors.prepared.remove(&round)) {
                    (
                        Decision::Commit(commit),
                        Some(PreparedRound { total, settings, version, .. }),
                    ) => {
                        task.total = total;
                        Goal::Commit { settings, commit, version }
                    }
                    (Decision::Commit(_), None) => Goal::Discard(skipped("it was never prepared")),
                    (Decision::Skip(outcome), _) => Goal::Discard(outcome),
                };
            }
            Work::Forget(Some(round)) => {
                task.tensors.prepared.remove(&round);
                // `Goal::Fold` stores the task's sum as the open one, so it must take that first.
                task.continue_round(Vec::new());
            }
            // The open sum goes too, because `Goal::Fold` replaces it with the task's empty one.
            Work::Forget(None) => task.tensors.prepared.clear(),
            Work::Redo(change) => {
                task.total = Total::from_payload(&change.effect, &change.payload, store)
                    .unwrap_or_else(|error| Total { error: Some(error), ..Total::default() });
                task.goal = Goal::Redo { optimizer: change.effect.optimizer, bound: change.bound };
            }
            Work::Step(series, work) => task.begin_step(series, work),
            Work::Rows(_) | Work::Expect(_) | Work::ReadPoint(_) => {
                unreachable!("only a table has rows")
            }
            Work::Copy { .. } | Work::Overwrite(_) => unreachable!("a copy is in no batch"),
        }
        task
    }

    /// Takes over the sum of the open round, to add `addends` to it.
    fn continue_round(&mut self, addends: Vec<Addend>) {
        self.total = std::mem::take(&mut self.tensors.open);
        self.addends = addends;
        if !matches!(self.goal, Goal::Replace) {
            self.total.gradient.add(&self.store.spec, &self.addends);
        }
        self.spread_rows();
    }

    /// Turns pushes of rows into dense addends. If the round has only such pushes, they cover just
    /// the touched elements and the update is lazy. Beside a dense gradient, or for a user's
    /// updater, they cover the whole slice, and absent rows count as zeros.
    pub(super) fn spread_rows(&mut self) {
        let is_rows = |addend: &Addend| addend.form == Form::Rows;
        if !self.addends.iter().any(is_rows) {
            return;
        }
        let is_lazy = self.total.block.is_none()
            && self.addends.iter().all(is_rows)
            && !matches!(self.goal, Goal::CallUpdater { .. })
            && !self.calls_updater_in_step();
        let touched = if is_lazy {
            TouchedRanges::by_addends(&self.addends, self.store)
        } else {
            TouchedRanges::all(self.store)
        };
        let mut rows = self.addends.iter_mut().filter(|addend| is_rows(addend));
        if let Err(error) = rows.try_for_each(|addend| touched.spread(addend, self.store)) {
            self.total.error = Some(error);
        }
        self.total.touched = is_lazy.then_some(touched);
    }

    /// Whether this task creates a key, and so must leave some of the device's memory free. Keys
    /// outside the memory limit are exempt.
    pub(super) fn needs_headroom(&self) -> bool {
        matches!(self.goal, Goal::Create { .. }) && !self.store.spec.is_outside_memory_limit()
    }

    pub(super) fn refuse_for_lack_of_room(&mut self) {
        let bytes = self.store.wide_bytes();
        let context = self.store.storage().context();
        self.total.error = Some(Error::OutOfMemory { bytes, context });
    }

    /// Whether the sum kernel has work for this task: gradients to add, or a sum to divide.
    pub(super) fn is_summing(&self) -> bool {
        let Total { block, error, .. } = &self.total;
        error.is_none() && (!self.addends.is_empty() || (self.divisor.is_some() && block.is_some()))
    }

    /// The arguments of the sum kernel. Allocates the sum's block if the round has none yet.
    pub(super) fn sum(&mut self) -> Option<Sum<'_>> {
        if !self.is_summing() {
            return None;
        }
        let dtype = self.store.dtype();
        let Total { block, touched, error, .. } = &mut self.total;
        let resume = block.is_some();
        if !resume {
            let elements = touched.as_ref().map_or(self.store.elements(), TouchedRanges::elements);
            match self.store.storage().alloc(elements * dtype.wide().size()) {
                Ok(allocated) => *block = Some(allocated),
                Err(failure) => *error = Some(failure),
            }
        }
        let terms = self.addends.iter().map(|Addend { bytes, form, weight, .. }| Term {
            elements: Span::Host(bytes),
            codec: form.codec(),
            weight: *weight,
        });
        Some(Sum {
            dtype,
            terms: terms.collect(),
            total: block.as_mut()?,
            resume,
            divisor: self.divisor,
        })
    }

    /// The arguments of the norm kernel: the sum of each key whose norm this task needs.
    pub(super) fn sums_to_measure(&self) -> impl Iterator<Item = (DType, Span<'_>)> {
        let current = self.sum_to_read(true);
        let all = 0..self.store.ends.len();
        let (sum, members) = match &self.goal {
            Goal::Optimize { settings, .. } if settings.clip_norm.is_some() => (current, all),
            Goal::Step(_, Some(StepWork::Prepare(preparation)))
                if preparation
                    .update
                    .as_ref()
                    .is_some_and(|update| update.norm_clipping().is_some()) =>
            {
                (current, all)
            }
            Goal::Step(
                _,
                Some(StepWork::Read {
                    subject: Subject::SquaredNorms, is_current, members, ..
                }),
            ) => (self.sum_to_read(*is_current), members.clone()),
            _ => (None, 0..0),
        };
        members.filter_map(move |member| {
            let sum = sum?;
            let bytes = self.store.wide_bytes_of(member..member + 1);
            // The sum of a lazy update is shorter than the key, as it has only touched elements.
            let end = bytes.end.min(sum.size());
            Some((self.store.dtype().wide(), sum.span().slice(bytes.start..end)))
        })
    }

    /// The arguments of the optimizer's kernel.
    pub(super) fn update(&mut self) -> Option<device::Update<'_>> {
        let planned = self.new_weights.as_mut()?;
        let tensors = &mut *self.tensors;
        let scalars = planned.scalars?;
        let optimizer = tensors.optimizer.as_mut()?;
        let gradient = planned.gradient.as_deref();
        let (weights, new_weights, state) = match &mut planned.packed {
            Some(PackedTensors { weights, new_weights, state, .. }) => {
                (&*weights, new_weights, state)
            }
            None => (
                &**tensors.weights.as_ref()?,
                Arc::get_mut(&mut planned.weights)?,
                &mut optimizer.slots,
            ),
        };
        Some(device::Update {
            scalars,
            dtype: self.store.dtype().wide(),
            weights,
            gradient,
            new_weights,
            state,
        })
    }

    /// After a lazy update, scatters the packed weights and state back into the full tensors.
    pub(super) fn unpack(&mut self) -> Result<()> {
        let Some(NewWeights { weights, packed: Some(packed), .. }) = &mut self.new_weights else {
            return Ok(());
        };
        let slots = self.tensors.optimizer.iter_mut().flat_map(|optimizer| &mut optimizer.slots);
        let weights = Arc::get_mut(weights).map(|weights| (&packed.new_weights, weights));
        let mut pairs = weights.into_iter().chain(packed.state.iter().zip(slots));
        pairs.try_for_each(|(part, whole)| packed.touched.scatter(part, whole, self.store))
    }

    /// The arguments of the kernel that rounds new weights to a 16-bit key's own type.
    pub(super) fn rounding(&mut self) -> Option<Cast<'_>> {
        let NewWeights { weights, copies: ValueBuffers { rounded, .. }, .. } =
            self.new_weights.as_mut()?;
        let to = self.store.dtype();
        Some(Cast {
            source: weights.span(),
            from: to.wide(),
            target: rounded.as_mut()?.span_mut(),
            to,
        })
    }

    /// The source and target of the copy that brings new weights from a GPU to the host.
    pub(super) fn download(&mut self) -> Option<(Span<'_>, SpanMut<'_>)> {
        let NewWeights { weights, copies: ValueBuffers { rounded, downloaded }, .. } =
            self.new_weights.as_mut()?;
        Some((rounded.as_ref().unwrap_or(weights).span(), downloaded.as_mut()?.span_mut()))
    }

    /// Installs the new weights, if there are any, and returns the task's report.
    pub(super) fn finish(mut self) -> Option<Report> {
        let mut computed = self.result?;
        if let Some(NewWeights { weights, copies, .. }) = self.new_weights {
            match (copies.into_value(&weights), &mut computed) {
                (
                    Ok(new_value),
                    Computed::Ended { value, .. }
                    | Computed::Step(_, StepResult::Ended { value, .. }),
                ) => *value = Some(new_value),
                (Ok(new_value), _) => computed = Computed::Created(Ok(new_value)),
                (Err(error), _) => computed = Computed::Broken(error.to_string()),
            }
            self.tensors.before_change(self.store);
            self.tensors.weights = Some(weights);
            self.tensors.version += 1;
        }
        Some(Report { change: self.change, ..computed.into() })
    }
}

//! One piece of work on its way through a batch. Each kernel has a method that says what it needs of it.

use std::sync::Arc;

use gradmill_common::device::{self, Cast, Sum, Term};
use gradmill_common::dtype::DType;
use gradmill_common::optim::{Settings, Step};
use gradmill_common::storage::{Block, Span, SpanMut};
use gradmill_common::{Error, Result};
use gradmill_proto::data::{Commit, Decision, Form, Outcome, Update};
use gradmill_proto::step::{SeriesId, Subject};
use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::Dense;
use super::lazy::{Packed, Touched};
use super::tensors::{Copies, Prepared, Tensors, Total};
use crate::hooks::Hooks;
use crate::step::work::{StepResult, StepWork};
use crate::work::{Addend, Change, Closing, Computed, Report, RoundId, Work, skipped};

pub(super) struct Task<'a> {
    pub(super) store: &'a Dense,
    pub(super) tensors: MutexGuard<'a, Tensors>,
    pub(super) round: RoundId,
    pub(super) addends: Vec<Addend>,
    pub(super) divisor: Option<f64>,
    pub(super) total: Total,
    pub(super) goal: Goal<'a>,
    pub(super) updater: Option<&'a Hooks>,
    /// That of each key's sum, if the work needs them.
    pub(super) squared_norms: SmallVec<[f64; 1]>,
    /// The new weights, once it is decided that there will be some.
    pub(super) fresh: Option<Fresh>,
    pub(super) result: Option<Computed>,
    pub(super) change: Option<Box<Change>>,
}

/// What becomes of the sum.
#[derive(Clone)]
pub(super) enum Goal<'a> {
    /// It stays, for more gradients.
    Fold,
    Create {
        state_slots: usize,
    },
    Replace,
    Optimize {
        settings: Arc<Settings>,
        has_siblings: bool,
    },
    /// The round was prepared at this `version` of the weights.
    Commit {
        settings: Arc<Settings>,
        commit: Commit,
        version: u64,
    },
    /// The primary has checked and applied the round.
    Redo {
        optimizer: Option<(Arc<Settings>, f64)>,
        bound: f64,
    },
    CallUpdater {
        hooks: &'a Hooks,
        round: u64,
    },
    Discard(Outcome),
    /// The work is taken out when it is done.
    Step(SeriesId, Option<StepWork>),
}

pub(super) struct Fresh {
    pub(super) weights: Arc<Block>,
    /// Without it, `weights` hold the gradient until `step` has run.
    pub(super) gradient: Option<Arc<Block>>,
    pub(super) step: Option<Step>,
    /// In a round of rows alone, `step` runs on this, and `weights` start as a copy of the old ones.
    pub(super) packed: Option<Packed>,
    pub(super) copies: Copies,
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
            fresh: None,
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
            Work::Fold(addends) => task.take_on(addends),
            Work::Close(round, Closing { number, addends, divisor, update, has_siblings }) => {
                (task.round, task.divisor) = (round, divisor);
                task.goal = match (update, updater) {
                    (Update::Optimizer(settings), _) => Goal::Optimize { settings, has_siblings },
                    (Update::Default, Some(hooks)) => Goal::CallUpdater { hooks, round: number },
                    _ => Goal::Replace,
                };
                task.take_on(addends);
            }
            Work::Discard(round, outcome) => {
                task.tensors.open = Total::default();
                (task.round, task.goal) = (round, Goal::Discard(outcome));
            }
            Work::Decide(round, decision) => {
                task.round = round;
                task.goal = match (decision, task.tensors.prepared.remove(&round)) {
                    (Decision::Commit(commit), Some(Prepared { total, settings, version, .. })) => {
                        task.total = total;
                        Goal::Commit { settings, commit, version }
                    }
                    (Decision::Commit(_), None) => Goal::Discard(skipped("it was never prepared")),
                    (Decision::Skip(outcome), _) => Goal::Discard(outcome),
                };
            }
            Work::Forget(Some(round)) => {
                task.tensors.prepared.remove(&round);
                task.take_on(Vec::new());
            }
            Work::Forget(None) => task.tensors.prepared.clear(),
            Work::Redo(change) => {
                task.total = Total::of(&change.application, &change.payload, store)
                    .unwrap_or_else(|error| Total { error: Some(error), ..Total::default() });
                task.goal =
                    Goal::Redo { optimizer: change.application.optimizer, bound: change.bound };
            }
            Work::Step(series, work) => task.begin_step(series, work),
            Work::Rows(_) | Work::Expect(_) | Work::Mark(_) => {
                unreachable!("only a table has rows")
            }
            Work::Copy { .. } | Work::Overwrite(_) => unreachable!("a copy is in no batch"),
        }
        task
    }

    /// Goes on with the sum of the open round.
    fn take_on(&mut self, addends: Vec<Addend>) {
        (self.total, self.addends) = (std::mem::take(&mut self.tensors.open), addends);
        if !matches!(self.goal, Goal::Replace) {
            self.total.gradient.add(&self.store.spec, &self.addends);
        }
        self.spread_rows();
    }

    /// Beside a dense gradient, or for a user's updater, absent rows count as zeros.
    pub(super) fn spread_rows(&mut self) {
        let is_rows = |addend: &Addend| addend.form == Form::Rows;
        if !self.addends.iter().any(is_rows) {
            return;
        }
        let is_lazy = self.total.block.is_none()
            && self.addends.iter().all(is_rows)
            && !matches!(self.goal, Goal::CallUpdater { .. })
            && !self.calls_updater_in_step();
        let touched =
            if is_lazy { Touched::by(&self.addends, self.store) } else { Touched::all(self.store) };
        let mut rows = self.addends.iter_mut().filter(|addend| is_rows(addend));
        if let Err(error) = rows.try_for_each(|addend| touched.spread(addend, self.store)) {
            self.total.error = Some(error);
        }
        self.total.touched = is_lazy.then_some(touched);
    }

    /// Whether it creates a key that must leave some of the device's memory free.
    pub(super) fn needs_headroom(&self) -> bool {
        matches!(self.goal, Goal::Create { .. }) && !self.store.spec.is_outside_memory_limit()
    }

    pub(super) fn refuse_for_lack_of_room(&mut self) {
        let (bytes, context) = (self.store.wide_bytes(), self.store.storage().context());
        self.total.error = Some(Error::OutOfMemory { bytes, context });
    }

    pub(super) fn is_summing(&self) -> bool {
        let Total { block, error, .. } = &self.total;
        error.is_none() && (!self.addends.is_empty() || (self.divisor.is_some() && block.is_some()))
    }

    pub(super) fn sum(&mut self) -> Option<Sum<'_>> {
        let resume = self.is_summing().then_some(self.total.block.is_some())?;
        let (Total { block, touched, error, .. }, dtype) = (&mut self.total, self.store.dtype());
        if !resume {
            let elements = touched.as_ref().map_or(self.store.elements(), Touched::elements);
            let fresh = self.store.storage().alloc(elements * dtype.wide().size());
            *block = fresh.map_err(|failure| *error = Some(failure)).ok();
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

    /// The sum of each key whose norm it needs.
    pub(super) fn sums_to_measure(&self) -> impl Iterator<Item = (DType, Span<'_>)> {
        let (current, all) = (
            self.total.block.as_ref().filter(|_| self.total.error.is_none()),
            0..self.store.ends.len(),
        );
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
            // A round of rows has only its touched part.
            let bytes = self.store.wide_bytes_of(member..member + 1);
            Some((
                self.store.dtype().wide(),
                sum?.span().slice(bytes.start..bytes.end.min(sum?.size())),
            ))
        })
    }

    pub(super) fn update(&mut self) -> Option<device::Update<'_>> {
        let (fresh, tensors) = (self.fresh.as_mut()?, &mut *self.tensors);
        let (step, optimizer) = (fresh.step?, tensors.optimizer.as_mut()?);
        let gradient = fresh.gradient.as_deref();
        let (weights, fresh, state) = match &mut fresh.packed {
            Some(Packed { weights, fresh, state, .. }) => (&*weights, fresh, state),
            None => (
                &**tensors.weights.as_ref()?,
                Arc::get_mut(&mut fresh.weights)?,
                &mut optimizer.slots,
            ),
        };
        Some(device::Update {
            step,
            dtype: self.store.dtype().wide(),
            weights,
            gradient,
            fresh,
            state,
        })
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
        let Fresh { weights, copies: Copies { rounded, .. }, .. } = self.fresh.as_mut()?;
        let to = self.store.dtype();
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
        let mut computed = self.result?;
        if let Some(Fresh { weights, copies, .. }) = self.fresh {
            match (copies.into_value(&weights), &mut computed) {
                (
                    Ok(fresh),
                    Computed::Ended { value, .. }
                    | Computed::Step(_, StepResult::Ended { value, .. }),
                ) => *value = Some(fresh),
                (Ok(fresh), _) => computed = Computed::Created(Ok(fresh)),
                (Err(error), _) => computed = Computed::Broken(error.to_string()),
            }
            self.tensors.before_change(self.store);
            self.tensors.weights = Some(weights);
            self.tensors.version += 1;
        }
        Some(Report { change: self.change, ..computed.into() })
    }
}

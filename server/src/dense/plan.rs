//! Decides what becomes of a summed round, and takes all the memory that its update will need.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::magnitude;
use gradmill_common::dtype::Layout;
use gradmill_common::ndarray::NDArray;
use gradmill_common::optim::{Settings, UpdateScalars};
use gradmill_common::storage::Block;
use gradmill_common::{Error, Result};
use gradmill_proto::data::{Outcome, Vote};

use super::lazy::PackedTensors;
use super::task::{Goal, NewWeights, Task};
use super::tensors::{PreparedRound, ValueBuffers};
use super::trial::Trial;
use crate::guard::{OVERFLOW, UNKNOWN, check_together};
use crate::hooks::{Hooks, UpdateCall};
use crate::work::{Change, Computed, skipped};

/// Why a round stops without changing anything.
pub(super) enum StopReason {
    /// The round is skipped with this outcome.
    Skip(Outcome),
    /// An allocation, the device or a user's updater has failed.
    Failed(Error),
    /// Each key of the bucket needs a round of its own.
    Split,
}

impl From<Outcome> for StopReason {
    fn from(outcome: Outcome) -> Self {
        Self::Skip(outcome)
    }
}

impl From<Error> for StopReason {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Task<'_> {
    /// Ends the round, prepares it for a vote, or sets up its update for the kernels. An error
    /// means that the device has failed.
    pub(super) fn decide(&mut self) -> Result<()> {
        if let Goal::Step(series, work) = &mut self.goal {
            let series = *series;
            let Some(work) = work.take() else { return Ok(()) };
            return self.work_on_step(series, work);
        }
        let round = self.round;
        let stop = match self.plan() {
            Ok(computed) => {
                self.result = computed;
                return Ok(());
            }
            Err(stop) => stop,
        };
        self.result = Some(match (stop, &self.goal) {
            (StopReason::Failed(broken @ Error::Device { .. }), _) => return Err(broken),
            (StopReason::Failed(error), Goal::Create { .. }) => {
                Computed::Created(Err(error.to_string()))
            }
            (StopReason::Skip(outcome), _) if !self.store.has_several_keys() => {
                Computed::Ended { round, outcome, value: None }
            }
            (StopReason::Failed(error), _) if !self.store.has_several_keys() => {
                Computed::Ended { round, outcome: skipped(error), value: None }
            }
            // Only some of the bucket's keys may be at fault, so each must have its own outcome.
            _ => Computed::NeedsSplit { round },
        });
        self.change = None;
        Ok(())
    }

    /// Acts on the task's goal, and returns the result to report, if the work has one. `finish`
    /// fills in the new value later.
    fn plan(&mut self) -> Result<Option<Computed>, StopReason> {
        let outcome = match (self.goal.clone(), &self.total.error) {
            (_, Some(broken @ Error::Device { .. })) => return Err(broken.clone().into()),
            (Goal::Fold, _) => {
                self.tensors.open = std::mem::take(&mut self.total);
                return Ok(None);
            }
            (Goal::Step(..), _) => return Ok(None),
            (Goal::Discard(outcome), _) => outcome,
            (_, Some(error)) => return Err(error.clone().into()),
            (Goal::Create { state_slots }, None) => {
                self.tensors.reserve(self.store, state_slots)?;
                self.apply(None, UNKNOWN)?;
                return Ok(Some(Computed::Created(Ok(Bytes::new()))));
            }
            (Goal::Replace, None) => self.apply(None, UNKNOWN)?,
            (Goal::Redo { optimizer, bound }, None) => self.apply(optimizer, bound)?,
            (Goal::Optimize { settings, has_siblings }, None) => {
                return self.optimize(settings, has_siblings).map(Some);
            }
            (Goal::Commit { settings, commit, version }, None) => {
                // Without `sync`, other workers' pushes may have been applied since the vote.
                let bound = if version == self.tensors.version {
                    commit.bound
                } else {
                    commit.bound.max(self.try_on_copy(&settings, commit.scale)?)
                };
                self.apply(Some((settings, commit.scale)), bound)?;
                Outcome::Committed(commit)
            }
            (Goal::CallUpdater { hooks, round }, None) => {
                self.call_updater(hooks, round)?;
                self.apply(None, UNKNOWN)?
            }
        };
        Ok(Some(Computed::Ended { round: self.round, outcome, value: None }))
    }

    /// Applies the optimizer at once if this bucket can decide alone. Otherwise it prepares the
    /// round and votes. A vote is needed if the round clips the norm, or if the key has other
    /// buckets and the round is not sure to succeed on all of them.
    fn optimize(
        &mut self,
        settings: Arc<Settings>,
        has_siblings: bool,
    ) -> Result<Computed, StopReason> {
        self.total.gradient.check_finite()?;
        let store = self.store;
        let round = self.round;
        let lacking = self.tensors.lacking_slots(&settings);
        let foreseen = match self.total.block {
            None => Some(self.tensors.bound.under(&settings)),
            // New optimizer state must be allocated, and another server may have no room for it.
            Some(_) if lacking > 0 => None,
            Some(_) => self.total.gradient.foresee(
                store.dtype(),
                &settings,
                self.divisor.unwrap_or(1.0).recip(),
                &self.tensors.bound,
            ),
        };
        let needs_decision = settings.clip_norm.is_some() || (has_siblings && foreseen.is_none());
        // The whole clipping group's norm is at least this bucket's, so the real scale is no larger
        // than this one, and a trial with this one is on the safe side.
        let scale = settings.norm_scale(self.squared_norms.iter().sum()).ok_or(OVERFLOW)?;
        let bound = match foreseen {
            Some(bound) => bound,
            None => self.try_on_copy(&settings, scale)?,
        };
        if !needs_decision {
            let outcome = self.apply(Some((settings, 1.0)), bound)?;
            return Ok(Computed::Ended { round, outcome, value: None });
        }
        check_together(
            store.dtype(),
            bound,
            self.tensors.prepared.values().map(|other| other.bound),
        )?;
        if self.total.block.is_some() {
            self.tensors.reserve(store, lacking)?;
            self.total.copies = Some(ValueBuffers::alloc(store)?);
        }
        let total = std::mem::take(&mut self.total);
        let version = self.tensors.version;
        self.tensors.prepared.insert(round, PreparedRound { total, settings, bound, version });
        Ok(Computed::Prepared {
            round,
            vote: Vote { squared_norms: self.squared_norms.to_vec(), bound },
        })
    }

    /// Tries the update on a copy, and returns the bound on the weights that it would leave.
    fn try_on_copy(&self, settings: &Settings, scale: f64) -> Result<f64, StopReason> {
        let Some(sum) = &self.total.block else { return Ok(self.tensors.bound.under(settings)) };
        let trial = Trial {
            weights: self.tensors.weights()?,
            state: self.tensors.optimizer.as_ref(),
            sum,
            touched: self.total.touched.as_ref(),
        };
        Ok(trial.run(self.store, settings, scale)??)
    }

    /// Sets up `self.new_weights` for the kernels. With an `optimizer` (its settings, and a factor
    /// for the gradient), the sum is the gradient of one step. Without one, the sum becomes the new
    /// weights. `bound` is the bound on the weights afterwards.
    pub(super) fn apply(
        &mut self,
        optimizer: Option<(Arc<Settings>, f64)>,
        bound: f64,
    ) -> Result<Outcome> {
        let store = self.store;
        let total = std::mem::take(&mut self.total);
        let Some(sum) = total.block else { return Ok(Outcome::Done) };
        let copies = match total.copies {
            Some(copies) => copies,
            None => ValueBuffers::alloc(store)?,
        };
        if store.resources.has_backup()
            && !matches!(self.goal, Goal::Create { .. } | Goal::Redo { .. } | Goal::Step(..))
        {
            self.change = Some(Change::from_sum(
                store,
                &sum,
                total.touched.as_ref(),
                optimizer.clone(),
                bound,
            )?);
        }
        let scalars = self.next_step(optimizer, bound)?;
        self.new_weights = match total.touched {
            None => Some(NewWeights {
                weights: Arc::new(sum),
                gradient: None,
                scalars,
                packed: None,
                copies,
            }),
            Some(touched) if touched.elements() == 0 => None,
            Some(touched) => {
                let old = self.tensors.weights()?;
                let gather = |whole: &Block| touched.gather(whole, store, store.storage());
                let weights = gather(old)?;
                let used_slots = scalars.map_or(0, |scalars| scalars.state_slots());
                let state = self
                    .tensors
                    .slots()
                    .iter()
                    .take(used_slots)
                    .map(gather)
                    .collect::<Result<_>>()?;
                let packed = Some(PackedTensors { touched, weights, new_weights: sum, state });
                Some(NewWeights {
                    weights: Arc::new(store.storage().copy_of(&**old)?),
                    gradient: None,
                    scalars,
                    packed,
                    copies,
                })
            }
        };
        Ok(Outcome::Done)
    }

    /// Returns the scalars of the next step of `optimizer`, if there is one, and records the step
    /// in the history. It also makes `bound` the bound on the weights. As in a table, the step
    /// count belongs to the key, so it rises even in a round that touches no row.
    pub(super) fn next_step(
        &mut self,
        optimizer: Option<(Arc<Settings>, f64)>,
        bound: f64,
    ) -> Result<Option<UpdateScalars>> {
        let tensors = &mut *self.tensors;
        let store = self.store;
        tensors.before_change(store);
        let scalars = optimizer
            .as_ref()
            .map(|(settings, scale)| tensors.next_step(store, settings, *scale))
            .transpose()?;
        if let Some((state, scalars)) = tensors.optimizer.as_mut().zip(scalars) {
            state.history.record_step(&scalars);
        }
        tensors.bound.set(bound, optimizer.as_ref().map(|(settings, _)| settings));
        Ok(scalars)
    }

    /// Runs the user's updater, and replaces the sum with the weights that it returns. A backup is
    /// sent those weights, and runs no updater itself.
    pub(super) fn call_updater(&mut self, hooks: &Hooks, round: u64) -> Result<(), StopReason> {
        let store = self.store;
        let wide = store.dtype().wide();
        if store.has_several_keys() {
            return Err(StopReason::Split);
        }
        self.total.gradient.check_finite()?;
        let Some(sum) = self.total.block.take() else { return Ok(()) };
        // Finite gradients may still have an infinite sum. Scan it only if the bound allows that.
        let may_have_overflowed =
            self.total.gradient.of_sum / self.divisor.unwrap_or(1.0).min(1.0) >= wide.largest();
        if may_have_overflowed
            && magnitude(wide, [store.resources.host.private.copy_of(&sum)?.bytes()?]).is_infinite()
        {
            return Err(OVERFLOW.into());
        }
        let spec = &store.spec;
        let flat = [store.elements()];
        let layout =
            Layout::new(if spec.slices() == 1 { spec.layout.shape() } else { &flat }, wide)?;
        let gradient = &NDArray::from_block(Arc::new(sum), layout.clone())?;
        let weights = &NDArray::from_block(self.tensors.weights()?.clone(), layout)?;
        let offset = spec.slice_bytes(store.index).start / store.dtype().size();
        hooks.update(UpdateCall { key: &spec.key, round, offset, gradient, weights })?;
        let result = store.storage().copy_of(weights.snapshot()?.span())?;
        // Finite weights must not become infinite when they are rounded to the key's 16-bit type.
        if store.dtype() != wide {
            let largest =
                magnitude(wide, [store.resources.host.private.copy_of(&result)?.bytes()?]);
            if largest.is_finite() && largest > store.dtype().largest() {
                return Err(OVERFLOW.into());
            }
        }
        self.total.block = Some(result);
        Ok(())
    }
}

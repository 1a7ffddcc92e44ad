//! Decides what becomes of a summed round, and takes all the memory that its update will need.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::magnitude;
use gradmill_common::dtype::Layout;
use gradmill_common::ndarray::NDArray;
use gradmill_common::optim::{Settings, Step};
use gradmill_common::storage::Block;
use gradmill_common::{Error, Result};
use gradmill_proto::data::{Outcome, Vote};

use super::lazy::Packed;
use super::task::{Fresh, Goal, Task};
use super::tensors::{Copies, Prepared};
use super::trial::Trial;
use crate::guard::{OVERFLOW, UNKNOWN, check_together};
use crate::hooks::{Hooks, UpdateCall};
use crate::work::{Change, Computed, skipped};

/// Why a round changes nothing.
pub(super) enum Stop {
    Skip(Outcome),
    Failed(Error),
    /// Each key of the bucket needs a round of its own.
    Split,
}

impl From<Outcome> for Stop {
    fn from(outcome: Outcome) -> Self {
        Self::Skip(outcome)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Task<'_> {
    /// Ends the round, prepares it, or makes all ready for its update. It fails only with the device.
    pub(super) fn decide(&mut self) -> Result<()> {
        if let Goal::Step(series, work) = &mut self.goal {
            let (series, work) = (*series, work.take());
            return work.map_or(Ok(()), |work| self.work_on_step(series, work));
        }
        let round = self.round;
        self.result = Some(match (self.plan(), &self.goal) {
            (Ok(computed), _) => {
                self.result = computed;
                return Ok(());
            }
            (Err(Stop::Failed(broken @ Error::Device { .. })), _) => return Err(broken),
            (Err(Stop::Failed(error)), Goal::Create { .. }) => {
                Computed::Created(Err(error.to_string()))
            }
            (Err(Stop::Skip(outcome)), _) if !self.store.has_several_keys() => {
                Computed::Ended { round, outcome, value: None }
            }
            (Err(Stop::Failed(error)), _) if !self.store.has_several_keys() => {
                Computed::Ended { round, outcome: skipped(error), value: None }
            }
            (Err(_), _) => Computed::NeedsSplit { round },
        });
        self.change = None;
        Ok(())
    }

    fn plan(&mut self) -> Result<Option<Computed>, Stop> {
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
                let bound = match version == self.tensors.version {
                    true => commit.bound,
                    false => commit.bound.max(self.try_on_copy(&settings, commit.scale)?),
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

    fn optimize(&mut self, settings: Arc<Settings>, has_siblings: bool) -> Result<Computed, Stop> {
        self.total.gradient.check_finite()?;
        let (store, round, lacking) =
            (self.store, self.round, self.tensors.lacking_slots(&settings));
        let foreseen = match self.total.block {
            None => Some(self.tensors.bound.under(&settings)),
            // Another server may have no room for the state.
            Some(_) if lacking > 0 => None,
            Some(_) => self.total.gradient.foresee(
                store.dtype(),
                &settings,
                self.divisor.unwrap_or(1.0).recip(),
                &self.tensors.bound,
            ),
        };
        let needs_decision = settings.clip_norm.is_some() || (has_siblings && foreseen.is_none());
        // The norm of the whole group is no smaller than this bucket's, so its scale is no larger.
        let scale = settings.norm_scale(self.squared_norms.iter().sum()).ok_or(OVERFLOW)?;
        let bound = foreseen.map_or_else(|| self.try_on_copy(&settings, scale), Ok)?;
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
            self.total.copies = Some(Copies::alloc(store)?);
        }
        let (total, version) = (std::mem::take(&mut self.total), self.tensors.version);
        self.tensors.prepared.insert(round, Prepared { total, settings, bound, version });
        Ok(Computed::Prepared {
            round,
            vote: Vote { squared_norms: self.squared_norms.to_vec(), bound },
        })
    }

    fn try_on_copy(&self, settings: &Settings, scale: f64) -> Result<f64, Stop> {
        let Some(sum) = &self.total.block else { return Ok(self.tensors.bound.under(settings)) };
        let (weights, state) = (self.tensors.weights()?, self.tensors.optimizer.as_ref());
        Ok(Trial { weights, state, sum, touched: self.total.touched.as_ref() }
            .run(self.store, settings, scale)??)
    }

    /// Makes the sum the new weights, or the gradient of a step of `optimizer`. `bound` is that on the
    /// weights afterwards.
    pub(super) fn apply(
        &mut self,
        optimizer: Option<(Arc<Settings>, f64)>,
        bound: f64,
    ) -> Result<Outcome> {
        let (store, total) = (self.store, std::mem::take(&mut self.total));
        let Some(sum) = total.block else { return Ok(Outcome::Done) };
        let copies = total.copies.map_or_else(|| Copies::alloc(store), Ok)?;
        if store.resources.has_backup()
            && !matches!(self.goal, Goal::Create { .. } | Goal::Redo { .. } | Goal::Step(..))
        {
            self.change =
                Some(Change::of(store, &sum, total.touched.as_ref(), optimizer.clone(), bound)?);
        }
        let step = self.next_step(optimizer, bound)?;
        self.fresh = match total.touched {
            None => {
                Some(Fresh { weights: Arc::new(sum), gradient: None, step, packed: None, copies })
            }
            Some(touched) if touched.elements() == 0 => None,
            Some(touched) => {
                let (old, slots) = (self.tensors.weights()?, self.tensors.slots());
                let gather = |whole: &Block| touched.gather(whole, store, store.storage());
                let state =
                    slots.iter().take(step.map_or(0, |step| step.state_slots())).map(gather);
                let (weights, state) = (gather(old)?, state.collect::<Result<_>>()?);
                let packed = Some(Packed { touched, weights, fresh: sum, state });
                Some(Fresh {
                    weights: Arc::new(store.storage().copy_of(&**old)?),
                    gradient: None,
                    step,
                    packed,
                    copies,
                })
            }
        };
        Ok(Outcome::Done)
    }

    /// Counts a step of `optimizer`, if there is one, after which `bound` is that on the weights. As in a
    /// table, the count is the key's, even where a round touches no row.
    pub(super) fn next_step(
        &mut self,
        optimizer: Option<(Arc<Settings>, f64)>,
        bound: f64,
    ) -> Result<Option<Step>> {
        let (tensors, store) = (&mut *self.tensors, self.store);
        tensors.before_change(store);
        let step = optimizer
            .as_ref()
            .map(|(settings, scale)| tensors.next_step(store, settings, *scale))
            .transpose()?;
        if let Some((state, step)) = tensors.optimizer.as_mut().zip(step) {
            state.history.count(&step);
        }
        tensors.bound.set(bound, optimizer.as_ref().map(|(settings, _)| settings));
        Ok(step)
    }

    /// Puts the updater's result in the place of the sum. A backup takes that, and runs no updater.
    pub(super) fn call_updater(&mut self, hooks: &Hooks, round: u64) -> Result<(), Stop> {
        let (store, wide) = (self.store, self.store.dtype().wide());
        if store.has_several_keys() {
            return Err(Stop::Split);
        }
        self.total.gradient.check_finite()?;
        let Some(sum) = self.total.block.take() else { return Ok(()) };
        if self.total.gradient.of_sum / self.divisor.unwrap_or(1.0).min(1.0) >= wide.largest()
            && magnitude(wide, [store.resources.host.private.copy_of(&sum)?.bytes()?]).is_infinite()
        {
            return Err(OVERFLOW.into());
        }
        let (spec, flat) = (&store.spec, [store.elements()]);
        let layout =
            Layout::new(if spec.slices() == 1 { spec.layout.shape() } else { &flat }, wide)?;
        let gradient = &NDArray::from_block(Arc::new(sum), layout.clone())?;
        let weights = &NDArray::from_block(self.tensors.weights()?.clone(), layout)?;
        let offset = spec.slice_bytes(store.index).start / store.dtype().size();
        hooks.update(UpdateCall { key: &spec.key, round, offset, gradient, weights })?;
        let result = store.storage().copy_of(weights.snapshot()?.span())?;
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

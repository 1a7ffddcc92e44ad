//! The tensors of one slice, and the arithmetic of its rounds.
//!
//! A round's sum is made in a fresh buffer from the pool, checked, and then turned into the new
//! weights in place. The old weights are never written, so replies can lend them out with no copy,
//! and a round that fails at any point has changed nothing.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::{Device, Sum, Term};
use gradmill_common::dtype::{DType, Layout};
use gradmill_common::engine::Var;
use gradmill_common::key::KeySpec;
use gradmill_common::ndarray::NDArray;
use gradmill_common::optim::{Settings, Step};
use gradmill_common::protocol::data::{Outcome, Update};
use gradmill_common::storage::Block;
use gradmill_common::{Error, Result};
use parking_lot::Mutex;

use crate::hooks::{Hooks, UpdateCall};

/// One worker's gradient.
#[derive(Debug, Clone)]
pub struct Addend {
    pub(crate) rank: u32,
    pub(crate) term: Term,
}

/// Work for a [`Store`]. Each but `Fold` gives one [`Computed`].
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Job {
    /// Take the first value.
    Init(Bytes),
    /// Add gradients to the sum of the open round.
    Fold(Vec<Addend>),
    /// Add the last gradients, and update. With `clip_norm`, hold the sum instead.
    Close { round: u64, addends: Vec<Addend>, divisor: Option<f64>, update: Update },
    /// Update with the held sum times `scale`, or skip the round.
    Release { scale: Option<f64> },
    /// Forget the sum, and end the round like this.
    Discard(Outcome),
}

impl Job {
    /// Whether a user's updater, if there is one, would be called.
    pub(crate) fn wants_updater(&self) -> bool {
        matches!(self, Self::Close { update: Update::Default, .. })
    }
}

/// The result of a [`Job`].
#[derive(Debug, Clone)]
pub enum Computed {
    /// The first value, or why it could not be stored.
    Created(Result<Bytes, String>),
    /// The round is committed, and this is the new value.
    Updated(Bytes),
    /// The round is over, and changed nothing.
    Unchanged(Outcome),
    /// The round is summed, and waits for a [`Job::Release`].
    #[allow(missing_docs)]
    Held { squared_norm: f64 },
}

/// The weights and optimizer state of one slice.
pub struct Store {
    device: &'static dyn Device,
    spec: Arc<KeySpec>,
    index: usize,
    /// Keeps this store's jobs in order on the engine.
    pub(crate) var: Var,
    tensors: Mutex<Tensors>,
}

#[derive(Default)]
struct Tensors {
    /// In the wide type: for a 16-bit key this is the master copy.
    weights: Option<Arc<Block>>,
    optimizer: Option<OptimizerState>,
    round: Total,
    held: Option<Arc<Settings>>,
}

struct OptimizerState {
    settings: Settings,
    steps: u64,
    slots: Vec<Block>,
}

/// The sum of a round so far.
#[derive(Default)]
struct Total {
    /// `None` while all pushes have been abstentions.
    block: Option<Block>,
    /// Set once the sum is not finite, to the worker at fault if there is one.
    not_finite: Option<Option<u32>>,
    error: Option<Error>,
}

impl Store {
    pub(crate) fn new(device: &'static dyn Device, spec: Arc<KeySpec>, index: usize) -> Self {
        Self { device, spec, index, var: Var::new(), tensors: Mutex::default() }
    }

    /// The size of the slice on the wire.
    pub(crate) fn bytes(&self) -> usize {
        self.spec.slice_bytes(self.index).len()
    }

    /// Does a job. With `updater`, that is what a key with no optimizer runs.
    pub fn run(&self, job: Job, updater: Option<&Hooks>) -> Option<Computed> {
        let tensors = &mut *self.tensors.lock();
        let result = match job {
            Job::Init(value) => {
                let created = self.create(tensors, &value).map_err(|error| error.to_string());
                return Some(Computed::Created(created));
            }
            Job::Fold(addends) => {
                self.add(&mut tensors.round, addends, None);
                return None;
            }
            Job::Close { round, addends, divisor, update } => {
                self.add(&mut tensors.round, addends, divisor);
                if let Some(settings) = update.norm_clipping() {
                    tensors.held = Some(settings.clone());
                    return Some(Computed::Held {
                        squared_norm: self.squared_norm(&tensors.round),
                    });
                }
                match (update, updater) {
                    (Update::Optimizer(settings), _) => {
                        self.finish(tensors, true, |tensors, sum| {
                            self.optimize(tensors, sum, &settings, 1.0)
                        })
                    }
                    (Update::Default, Some(hooks)) => self.finish(tensors, true, |tensors, sum| {
                        self.call_updater(tensors, sum, hooks, round)
                    }),
                    _ => self.finish(tensors, false, |_, sum| Ok(Arc::new(sum))),
                }
            }
            Job::Release { scale } => match scale.zip(tensors.held.take()) {
                Some((scale, settings)) => self.finish(tensors, true, |tensors, sum| {
                    self.optimize(tensors, sum, &settings, scale)
                }),
                None => Ok(Computed::Unchanged(Outcome::NotFinite {
                    worker: tensors.round.not_finite.flatten(),
                })),
            },
            Job::Discard(outcome) => Ok(Computed::Unchanged(outcome)),
        };
        tensors.round = Total::default();
        Some(
            result.unwrap_or_else(|error| Computed::Unchanged(Outcome::Skipped(error.to_string()))),
        )
    }

    fn dtype(&self) -> DType {
        self.spec.layout.dtype()
    }

    fn elements(&self) -> usize {
        self.bytes() / self.dtype().size()
    }

    fn wide_bytes(&self) -> usize {
        self.elements() * self.dtype().wide().size()
    }

    fn create(&self, tensors: &mut Tensors, value: &[u8]) -> Result<Bytes> {
        let mut weights = self.device.storage().alloc(self.wide_bytes())?;
        self.device.cast(value, self.dtype(), weights.bytes_mut(), self.dtype().wide());
        self.publish(tensors, |_| Ok(Arc::new(weights)))
    }

    fn add(&self, total: &mut Total, addends: Vec<Addend>, divisor: Option<f64>) {
        let resume = total.block.is_some();
        if !resume && addends.is_empty() {
            return;
        }
        let mut block = match total
            .block
            .take()
            .map_or_else(|| self.device.storage().alloc(self.wide_bytes()), Ok)
        {
            Ok(block) => block,
            Err(error) => return total.error = Some(error),
        };
        let (ranks, terms): (Vec<_>, Vec<_>) =
            addends.into_iter().map(|each| (each.rank, each.term)).unzip();
        if !self.device.sum(Sum { dtype: self.dtype(), terms: &terms, resume, divisor }, &mut block)
        {
            let culprit = || {
                ranks
                    .into_iter()
                    .zip(&terms)
                    .find(|(_, term)| !self.is_finite(term))
                    .map(|(rank, _)| rank)
            };
            total.not_finite = Some(total.not_finite.flatten().or_else(culprit));
        }
        total.block = Some(block);
    }

    fn is_finite(&self, term: &Term) -> bool {
        let alone = Sum {
            dtype: self.dtype(),
            terms: std::slice::from_ref(term),
            resume: false,
            divisor: None,
        };
        self.device
            .storage()
            .alloc(self.wide_bytes())
            .map_or(true, |mut scratch| self.device.sum(alone, &mut scratch))
    }

    fn squared_norm(&self, total: &Total) -> f64 {
        match &total.block {
            _ if total.error.is_some() => f64::NAN,
            Some(block) => self.device.squared_norm(self.dtype().wide(), block),
            None => 0.0,
        }
    }

    /// Ends a round, with `update` making the new weights from its sum.
    fn finish(
        &self,
        tensors: &mut Tensors,
        must_be_finite: bool,
        update: impl FnOnce(&mut Tensors, Block) -> Result<Arc<Block>>,
    ) -> Result<Computed> {
        match std::mem::take(&mut tensors.round) {
            Total { error: Some(error), .. } => Err(error),
            Total { not_finite: Some(worker), .. } if must_be_finite => {
                Ok(Computed::Unchanged(Outcome::NotFinite { worker }))
            }
            Total { block: None, .. } => Ok(Computed::Unchanged(Outcome::Done)),
            Total { block: Some(sum), .. } => {
                self.publish(tensors, |tensors| update(tensors, sum)).map(Computed::Updated)
            }
        }
    }

    /// Installs new weights, and returns them as workers see them.
    fn publish(
        &self,
        tensors: &mut Tensors,
        weights: impl FnOnce(&mut Tensors) -> Result<Arc<Block>>,
    ) -> Result<Bytes> {
        let (narrow, wide) = (self.dtype(), self.dtype().wide());
        // Allocated first: once the optimizer's state has moved on, nothing may fail.
        let rounded =
            (narrow != wide).then(|| self.device.storage().alloc(self.bytes())).transpose()?;
        let weights = weights(tensors)?;
        tensors.weights = Some(weights.clone());
        let value = rounded.map_or(weights.clone(), |mut rounded| {
            self.device.cast(weights.bytes(), wide, rounded.bytes_mut(), narrow);
            Arc::new(rounded)
        });
        Ok(value.lend())
    }

    fn optimize(
        &self,
        tensors: &mut Tensors,
        mut sum: Block,
        settings: &Settings,
        norm_scale: f64,
    ) -> Result<Arc<Block>> {
        let weights = tensors.weights.as_ref().ok_or(Error::Uninitialized)?;
        tensors.optimizer.take_if(|state| !settings.continues(&state.settings));
        let state = tensors.optimizer.get_or_insert(OptimizerState {
            settings: *settings,
            steps: 0,
            slots: Vec::new(),
        });
        let step = Step::new(settings, state.steps + 1, state.slots.is_empty(), norm_scale);
        while state.slots.len() < step.state_slots() {
            state.slots.push(self.device.storage().zeroed(self.wide_bytes())?);
        }
        self.device.update(&step, self.dtype().wide(), weights, &mut sum, &mut state.slots);
        state.steps += 1;
        Ok(Arc::new(sum))
    }

    fn call_updater(
        &self,
        tensors: &Tensors,
        sum: Block,
        hooks: &Hooks,
        round: u64,
    ) -> Result<Arc<Block>> {
        let flat = [self.elements()];
        let shape = if self.spec.slices() == 1 { self.spec.layout.shape() } else { &flat };
        let layout = Layout::new(shape, self.dtype().wide())?;
        let gradient = NDArray::from_block(Arc::new(sum), layout.clone())?;
        let weights =
            NDArray::from_block(tensors.weights.clone().ok_or(Error::Uninitialized)?, layout)?;
        let offset = self.spec.slice_bytes(self.index).start / self.dtype().size();
        hooks.update(UpdateCall {
            key: &self.spec.key,
            round,
            offset,
            gradient: &gradient,
            weights: &weights,
        })?;
        weights.snapshot()
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store(key {}, slice {})", self.spec.key, self.index)
    }
}

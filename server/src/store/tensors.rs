//! The memory of one slice.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::Context;
use gradmill_common::optim::{History, Settings, Step};
use gradmill_common::storage::Block;
use gradmill_common::{Error, Result};

use super::Store;
use super::lazy::Touched;

#[derive(Default)]
pub(super) struct Tensors {
    /// In the wide type: for a 16-bit key this is the master copy.
    pub(super) weights: Option<Arc<Block>>,
    pub(super) optimizer: Option<OptimizerState>,
    /// Zeros, for state that the optimizer will need.
    reserve: Vec<Block>,
    pub(super) round: Total,
    pub(super) held: Option<Arc<Settings>>,
}

pub(super) struct OptimizerState {
    pub(super) history: History,
    pub(super) slots: Vec<Block>,
}

/// The sum of a round so far.
#[derive(Default)]
pub(super) struct Total {
    /// `None` while all pushes have been abstentions.
    pub(super) block: Option<Block>,
    /// In a round of rows alone, the part of the slice that the block covers.
    pub(super) touched: Option<Touched>,
    /// Set once the sum is not finite, to the worker at fault if there is one.
    pub(super) not_finite: Option<Option<u32>>,
    pub(super) error: Option<Error>,
    /// Taken before the round is held, so that its group's verdict cannot fail on one slice.
    pub(super) copies: Option<Copies>,
}

/// Where the new weights go for the workers to read.
pub(super) struct Copies {
    /// For a 16-bit key.
    pub(super) rounded: Option<Block>,
    /// On the host, if the weights are on a GPU.
    pub(super) downloaded: Option<Block>,
}

impl Tensors {
    /// Works out the optimizer's next step, and gives it the state that it lacks.
    pub(super) fn next_step(
        &mut self,
        store: &Store,
        settings: &Settings,
        norm_scale: f64,
    ) -> Result<Step> {
        if self.weights.is_none() {
            return Err(Error::Uninitialized);
        }
        let lacking = self.lacking_slots(settings);
        self.reserve(store, lacking)?;
        self.optimizer.take_if(|state| !state.history.suits(settings));
        let new = || OptimizerState { history: History::new(settings), slots: Vec::new() };
        let state = self.optimizer.get_or_insert_with(new);
        let step = state.history.next_step(settings, norm_scale);
        state.slots.extend(self.reserve.drain(..).take(lacking));
        Ok(step)
    }

    pub(super) fn lacking_slots(&self, settings: &Settings) -> usize {
        let kept = self.optimizer.as_ref().filter(|state| state.history.suits(settings));
        settings.state_slots().saturating_sub(kept.map_or(0, |state| state.slots.len()))
    }

    /// Frees weights and state, and as much of the reserve as `slots` loaded tensors stand in for.
    pub(super) fn give_up_state(&mut self, slots: usize) {
        (self.weights, self.optimizer) = (None, None);
        self.reserve.truncate(self.reserve.len().saturating_sub(slots));
    }

    /// Takes all that is missing of `slots` blocks, or nothing.
    pub(super) fn reserve(&mut self, store: &Store, slots: usize) -> Result<()> {
        let in_use = self.optimizer.as_ref().map_or(0, |state| state.slots.len());
        store.book(1 + in_use + slots.max(self.reserve.len()))?;
        let zeros =
            (self.reserve.len()..slots).map(|_| store.device.storage().zeroed(store.wide_bytes()));
        self.reserve.extend(zeros.collect::<Result<Vec<_>>>()?);
        Ok(())
    }
}

impl Copies {
    /// What replies lend, once the copies have been made of `weights`.
    pub(super) fn into_value(self, weights: &Arc<Block>) -> Result<Bytes> {
        self.downloaded.or(self.rounded).map_or_else(|| weights.clone(), Arc::new).lend()
    }

    pub(super) fn alloc(store: &Store) -> Result<Self> {
        let (dtype, context) = (store.dtype(), store.device.context());
        let value_on = |context: Context| context.storage()?.alloc(store.bytes());
        Ok(Self {
            rounded: (dtype != dtype.wide()).then(|| value_on(context)).transpose()?,
            downloaded: (!context.is_host()).then(|| value_on(Context::Pinned)).transpose()?,
        })
    }
}

//! The memory of one dense bucket.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use gradmill_checkpoint::Id;
use gradmill_common::device::Context;
use gradmill_common::optim::{History, Settings, Step};
use gradmill_common::storage::Block;
use gradmill_common::{Error, Result};
use gradmill_proto::step::SeriesId;

use super::lazy::Touched;
use super::steps::Held;
use super::{Capture, Dense};
use crate::guard::{GradientBound, UNKNOWN, WeightBound};
use crate::work::RoundId;

pub(super) struct Tensors {
    /// In the wide type: for a 16-bit key this is the master copy.
    pub(super) weights: Option<Arc<Block>>,
    /// That of the whole key.
    pub(super) bound: WeightBound,
    pub(super) optimizer: Option<OptimizerState>,
    /// Zeros, for state that the optimizer will need.
    pub(super) reserve: Vec<Block>,
    /// The sum of the open round.
    pub(super) open: Total,
    pub(super) prepared: BTreeMap<RoundId, Prepared>,
    /// What it has of the open attempt of each series.
    pub(super) steps: BTreeMap<SeriesId, Held>,
    /// That of the latest step, if workers may still read it.
    pub(super) last_sum: Option<Arc<Block>>,
    /// Counts the changes of the weights.
    pub(super) version: u64,
    /// The latest save, if nothing has changed since, and its capture until that has a copy.
    pub(super) saved_in: Option<Id>,
    pub(super) capture: Weak<Capture>,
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
    /// In a round of rows alone, the part of the bucket that the block covers.
    pub(super) touched: Option<Touched>,
    pub(super) gradient: GradientBound,
    pub(super) error: Option<Error>,
    /// Taken before the bucket votes, so that a commit cannot fail on it.
    pub(super) copies: Option<Copies>,
}

/// A round that waits for its decision.
pub(super) struct Prepared {
    pub(super) total: Total,
    pub(super) settings: Arc<Settings>,
    pub(super) bound: f64,
    /// That of the weights for which the bucket has voted.
    pub(super) version: u64,
}

/// Where the new weights go for the workers to read.
pub(super) struct Copies {
    /// For a 16-bit key.
    pub(super) rounded: Option<Block>,
    /// On the host, if the weights are on a GPU.
    pub(super) downloaded: Option<Block>,
}

impl Default for Tensors {
    fn default() -> Self {
        Self {
            weights: None,
            bound: WeightBound::new(UNKNOWN),
            optimizer: None,
            reserve: Vec::new(),
            open: Total::default(),
            prepared: BTreeMap::new(),
            steps: BTreeMap::new(),
            last_sum: None,
            version: 0,
            saved_in: None,
            capture: Weak::new(),
        }
    }
}

impl Tensors {
    pub(super) fn weights(&self) -> Result<&Arc<Block>> {
        self.weights.as_ref().ok_or(Error::Uninitialized)
    }

    /// The tensors of state that are in use.
    pub(super) fn slots(&self) -> &[Block] {
        self.optimizer.as_ref().map_or(&[], |state| &state.slots)
    }

    /// The state that an optimizer with these settings goes on from.
    pub(super) fn state_for(&self, settings: &Settings) -> Option<&OptimizerState> {
        self.optimizer.as_ref().filter(|state| state.history.suits(settings))
    }

    /// Works out the optimizer's next step, and gives it the state that it lacks.
    pub(super) fn next_step(
        &mut self,
        store: &Dense,
        settings: &Settings,
        scale: f64,
    ) -> Result<Step> {
        self.weights()?;
        let lacking = self.lacking_slots(settings);
        self.reserve(store, lacking)?;
        self.optimizer.take_if(|state| !state.history.suits(settings));
        let new = || OptimizerState { history: History::new(settings), slots: Vec::new() };
        let state = self.optimizer.get_or_insert_with(new);
        let step = state.history.next_step(settings, scale);
        state.slots.extend(self.reserve.drain(..).take(lacking));
        Ok(step)
    }

    pub(super) fn lacking_slots(&self, settings: &Settings) -> usize {
        settings
            .state_slots()
            .saturating_sub(self.state_for(settings).map_or(0, |state| state.slots.len()))
    }

    /// Frees weights and state, and as much of the reserve as `slots` loaded tensors stand in for.
    pub(super) fn give_up_state(&mut self, slots: usize) {
        (self.weights, self.optimizer) = (None, None);
        self.reserve.truncate(self.reserve.len().saturating_sub(slots));
    }

    /// Takes all that is missing of `slots` blocks, or nothing.
    pub(super) fn reserve(&mut self, store: &Dense, slots: usize) -> Result<()> {
        store.book(self.slots().len() + slots.max(self.reserve.len()))?;
        let zeros =
            (self.reserve.len()..slots).map(|_| store.resources.state().zeroed(store.wide_bytes()));
        self.reserve.extend(zeros.collect::<Result<Vec<_>>>()?);
        Ok(())
    }
}

impl Copies {
    /// What replies lend, once the copies have been made of `weights`.
    pub(super) fn into_value(self, weights: &Arc<Block>) -> Result<Bytes> {
        self.downloaded.or(self.rounded).map_or_else(|| weights.clone(), Arc::new).lend()
    }

    pub(super) fn alloc(store: &Dense) -> Result<Self> {
        let (dtype, storage) = (store.dtype(), store.storage());
        let pinned = || Context::Pinned.storage()?.alloc(store.bytes);
        Ok(Self {
            rounded: (dtype != dtype.wide()).then(|| storage.alloc(store.bytes)).transpose()?,
            downloaded: (!storage.context().is_host()).then(pinned).transpose()?,
        })
    }
}

//! The memory of one dense bucket: its weights, its optimizer's state, and the sums of the rounds
//! and steps that are under way.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use gradmill_checkpoint::Id;
use gradmill_common::device::Context;
use gradmill_common::optim::{History, Settings, UpdateScalars};
use gradmill_common::storage::Block;
use gradmill_common::{Error, Result};
use gradmill_proto::step::SeriesId;

use super::Dense;
use super::capture::Capture;
use super::lazy::TouchedRanges;
use crate::guard::{GradientBound, UNKNOWN, WeightBound};
use crate::work::RoundId;
use crate::work::step::Plan;

pub(super) struct Tensors {
    /// The weights in the wide type, or `None` before the init. For a 16-bit key this is the master
    /// copy.
    pub(super) weights: Option<Arc<Block>>,
    /// The bound on the weights of the whole key, and not just of this slice.
    pub(super) bound: WeightBound,
    pub(super) optimizer: Option<OptimizerState>,
    /// Zeroed blocks that are set aside for state that the optimizer will need.
    pub(super) reserve: Vec<Block>,
    /// The sum of the open round.
    pub(super) open: Total,
    pub(super) prepared: BTreeMap<RoundId, PreparedRound>,
    /// What the store holds for the open attempt of each series.
    pub(super) steps: BTreeMap<SeriesId, AttemptState>,
    /// The sum of the latest step, if workers may still read it.
    pub(super) last_sum: Option<Arc<Block>>,
    /// Counts the changes of the weights.
    pub(super) version: u64,
    /// The latest save, if nothing has changed since. A delta based on that save leaves this bucket
    /// out.
    pub(super) saved_in: Option<Id>,
    /// The latest save's capture, until the tensors have been copied into it.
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
    /// In a lazy update, the elements of the bucket that `block` covers.
    pub(super) touched: Option<TouchedRanges>,
    pub(super) gradient: GradientBound,
    /// Why the sum could not be made, which ends the round when it closes.
    pub(super) error: Option<Error>,
    /// Allocated before the bucket votes, so that a commit cannot fail for lack of this memory.
    pub(super) copies: Option<ValueBuffers>,
}

/// A round that waits for its decision.
pub(super) struct PreparedRound {
    pub(super) total: Total,
    pub(super) settings: Arc<Settings>,
    pub(super) bound: f64,
    /// The version of the weights on which the bucket's vote was based.
    pub(super) version: u64,
}

/// What a store holds for the open attempt of one series.
#[derive(Default)]
pub(super) struct AttemptState {
    /// The sum so far. Its block moves to `prepared` when the step is prepared.
    pub(super) total: Total,
    pub(super) prepared: Option<PreparedStep>,
}

/// A step that waits for its decision.
pub(super) struct PreparedStep {
    pub(super) plan: Plan,
    pub(super) sum: Option<Arc<Block>>,
    pub(super) touched: Option<TouchedRanges>,
    pub(super) gradient: GradientBound,
    /// The version of the weights on which the bucket's vote was based.
    pub(super) version: u64,
}

/// The buffers that turn wide weights into the value that workers read.
pub(super) struct ValueBuffers {
    /// The weights in the key's own type, if that is a 16-bit type.
    pub(super) rounded: Option<Block>,
    /// The value in pinned host memory, if the weights are on a GPU.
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

    /// The state that an optimizer with these settings continues from, or `None` if it starts
    /// afresh.
    pub(super) fn state_for(&self, settings: &Settings) -> Option<&OptimizerState> {
        self.optimizer.as_ref().filter(|state| state.history.is_compatible_with(settings))
    }

    /// Works out the optimizer's next step. Drops the state of another kind of optimizer, and adds
    /// the state tensors that this one lacks.
    pub(super) fn next_step(
        &mut self,
        store: &Dense,
        settings: &Settings,
        scale: f64,
    ) -> Result<UpdateScalars> {
        // A key that has no weights fails here, before anything has changed.
        self.weights()?;
        let lacking = self.lacking_slots(settings);
        self.reserve(store, lacking)?;
        self.optimizer.take_if(|state| !state.history.is_compatible_with(settings));
        let new = || OptimizerState { history: History::new(settings), slots: Vec::new() };
        let state = self.optimizer.get_or_insert_with(new);
        let scalars = state.history.next_step(settings, scale);
        state.slots.extend(self.reserve.drain(..).take(lacking));
        Ok(scalars)
    }

    /// How many more state tensors an optimizer with these settings needs.
    pub(super) fn lacking_slots(&self, settings: &Settings) -> usize {
        settings
            .state_slots()
            .saturating_sub(self.state_for(settings).map_or(0, |state| state.slots.len()))
    }

    /// Makes room for a load: frees the weights and the state, and as much of the reserve as the
    /// `slots` loaded state tensors make unnecessary.
    pub(super) fn give_up_state(&mut self, slots: usize) {
        self.weights = None;
        self.optimizer = None;
        self.reserve.truncate(self.reserve.len().saturating_sub(slots));
    }

    /// Grows the reserve to at least `slots` blocks. If that fails, no block is added.
    pub(super) fn reserve(&mut self, store: &Dense, slots: usize) -> Result<()> {
        store.book(self.slots().len() + slots.max(self.reserve.len()))?;
        let zeros =
            (self.reserve.len()..slots).map(|_| store.resources.state().zeroed(store.wide_bytes()));
        self.reserve.extend(zeros.collect::<Result<Vec<_>>>()?);
        Ok(())
    }
}

impl ValueBuffers {
    /// Returns the value that replies lend, once the kernels have filled these buffers from
    /// `weights`.
    pub(super) fn into_value(self, weights: &Arc<Block>) -> Result<Bytes> {
        match self.downloaded.or(self.rounded) {
            Some(copy) => Arc::new(copy).lend(),
            None => weights.clone().lend(),
        }
    }

    pub(super) fn alloc(store: &Dense) -> Result<Self> {
        let dtype = store.dtype();
        let storage = store.storage();
        let rounded = if dtype == dtype.wide() { None } else { Some(storage.alloc(store.bytes)?) };
        let downloaded = if storage.context().is_host() {
            None
        } else {
            Some(Context::Pinned.storage()?.alloc(store.bytes)?)
        };
        Ok(Self { rounded, downloaded })
    }
}

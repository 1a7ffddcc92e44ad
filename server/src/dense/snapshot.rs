//! Copies a dense bucket's weights and state to a checkpoint or a backup, and restores them from
//! one.
//!
//! A bucket of several keys is split before it is copied to a backup or loaded.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_checkpoint::{Id, SavedPart, damaged};
use gradmill_common::Result;
use gradmill_common::key::KeySpec;
use gradmill_common::optim::History;
use gradmill_common::storage::{Block, copy};
use gradmill_proto::job::LogId;

use super::Dense;
use super::capture::Capture;
use super::tensors::{OptimizerState, Tensors};
use crate::guard::{UNKNOWN, WeightBound};
use crate::resources::Pools;
use crate::work::{Computed, CopiedPart};

/// A bucket's tensors from a checkpoint or a primary. They are in host memory, and not yet
/// installed.
pub(crate) struct RestoredTensors {
    /// The weights, and then the state.
    tensors: Vec<Block>,
    history: Option<History>,
    bound: f64,
}

impl Tensors {
    /// Call before any change of the weights or the state, so that a pending capture gets the old
    /// values and the next delta includes this bucket.
    pub(super) fn before_change(&mut self, store: &Dense) {
        self.saved_in = None;
        self.fill_capture(store);
    }

    /// Copies the present tensors into the pending capture, if there is one.
    fn fill_capture(&mut self, store: &Dense) {
        if let Some(capture) = std::mem::take(&mut self.capture).upgrade() {
            capture.fill(|member, spec| store.part(self, member, spec));
        }
    }
}

impl Dense {
    /// Starts a capture of the present tensors for `draft`. Returns `None` if they have not changed
    /// since the checkpoint `base`, so that a delta can leave them out.
    pub(crate) fn capture(
        &self,
        specs: Vec<Arc<KeySpec>>,
        draft: Id,
        base: Option<Id>,
    ) -> Option<Arc<Capture>> {
        let mut tensors = self.tensors.lock();
        if tensors.saved_in.replace(draft).is_some_and(|saved| Some(saved) == base) {
            return None;
        }
        let charge = self.resources.budget.charge((1 + tensors.slots().len()) * self.wide_bytes());
        let capture = Arc::new(Capture::new(specs, charge));
        tensors.capture = Arc::downgrade(&capture);
        Some(capture)
    }

    /// Takes the parts out of a capture, one for each key, and copies them first if no change has
    /// forced that yet.
    pub(crate) fn captured_parts(&self, capture: &Capture) -> Result<Vec<SavedPart>> {
        let mut tensors = self.tensors.lock();
        if std::ptr::eq(tensors.capture.as_ptr(), capture) {
            tensors.fill_capture(self);
        }
        capture.take_parts()
    }

    /// Returns the weights and state of one of the bucket's keys as a checkpoint part. `member` is
    /// the key's index in the bucket.
    fn part(&self, tensors: &Tensors, member: usize, spec: &KeySpec) -> Result<SavedPart> {
        let bytes = self.wide_bytes_of(member..member + 1);
        let dtype = self.dtype().wide();
        let weights = tensors.weights()?;
        let blocks = Vec::from_iter([&**weights].into_iter().chain(tensors.slots()));
        let values = if blocks.len() == 1 && weights.context().is_host() {
            // Weights are never written in place, so without state there is nothing to copy.
            weights.clone().lend()?.slice(bytes.clone())
        } else {
            let mut all = self.resources.host.private.alloc(blocks.len() * bytes.len())?;
            for (index, block) in blocks.iter().enumerate() {
                let place = index * bytes.len()..(index + 1) * bytes.len();
                copy(block.span().slice(bytes.clone()), all.span_mut().slice(place))?;
            }
            Arc::new(all).lend()?
        };
        Ok(SavedPart {
            key: spec.key.clone(),
            slice: self.index,
            history: tensors.optimizer.as_ref().map(|optimizer| optimizer.history),
            dtype,
            shape: [1, blocks.len(), bytes.len() / dtype.size()],
            values,
            ids: Bytes::new(),
            extras: Default::default(),
            delta: None,
        })
    }

    /// Copies the weights, the state and the prepared steps for a backup, all in one piece.
    pub(crate) fn copy(&self, log: LogId) -> Result<Computed> {
        debug_assert!(!self.has_several_keys());
        let tensors = self.tensors.lock();
        let part = self.part(&tensors, 0, &self.spec)?;
        let mut prepared = Vec::new();
        for (&series, attempt) in &tensors.steps {
            if let Some(step) = &attempt.prepared {
                prepared.push((series, step.logged(self)?));
            }
        }
        let copied = CopiedPart { part, is_first: true, bound: tensors.bound.value, prepared };
        Ok(Computed::Copied { log, copied: Box::new(copied), rest: 0..0 })
    }

    /// On a backup: installs the weights and state that the primary has copied.
    pub(crate) fn overwrite(
        &self,
        CopiedPart { part, bound, .. }: &CopiedPart,
    ) -> Result<Computed> {
        self.install(RestoredTensors { bound: *bound, ..self.unpack(part)? })
            .map(Computed::Overwritten)
    }

    /// Reads the bucket's part of a checkpoint into `read`, and books the memory that it needs. A
    /// second part for the same slice means that `file` is damaged.
    pub(crate) fn restore(
        &self,
        part: &SavedPart,
        file: &str,
        read: &mut Option<RestoredTensors>,
    ) -> Result<()> {
        if part.values.len() > self.account.bytes() {
            self.book(part.shape[1] - 1)?;
        }
        match read.replace(self.unpack(part)?) {
            None => Ok(()),
            Some(_) => Err(damaged(file, format_args!("it repeats a slice of key {}", part.key))),
        }
    }

    /// Replaces the weights and state with restored ones, and returns the new value.
    pub(crate) fn install(
        &self,
        RestoredTensors { tensors: blocks, history, bound }: RestoredTensors,
    ) -> Result<Bytes> {
        debug_assert!(!self.has_several_keys());
        let mut tensors = self.tensors.lock();
        let storage = self.storage();
        tensors.before_change(self);
        tensors.give_up_state(blocks.len() - 1);
        let to_device = |block: Block| {
            if storage.context().is_host() { Ok(block) } else { storage.copy_of(&block) }
        };
        let mut slots = blocks.into_iter().map(to_device).collect::<Result<Vec<_>>>()?;
        let weights = tensors.weights.insert(Arc::new(slots.remove(0))).clone();
        tensors.optimizer = history.map(|history| OptimizerState { history, slots });
        tensors.bound = WeightBound::new(bound);
        tensors.version += 1;
        self.value_of(&weights)
    }

    /// Copies the tensors of `part` into host memory. The caller has checked that the part fits the
    /// key.
    fn unpack(&self, part: &SavedPart) -> Result<RestoredTensors> {
        let size = part.weight_bytes();
        let Pools { values, private } = &self.resources.host;
        let tensor = |index| {
            let pool = if index == 0 { values } else { private };
            pool.copy_of(&part.values[index * size..][..size])
        };
        let tensors = (0..part.shape[1]).map(tensor).collect::<Result<_>>()?;
        Ok(RestoredTensors { tensors, history: part.history, bound: UNKNOWN })
    }
}

//! A dense key's weights and state, into a checkpoint or a backup, and out of one.
//!
//! A bucket of several keys is split before a copy or a load.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_checkpoint::{Id, Part, damaged};
use gradmill_common::key::KeySpec;
use gradmill_common::optim::History;
use gradmill_common::storage::{Block, copy};
use gradmill_common::{Error, Result};
use gradmill_proto::job::LogId;
use parking_lot::Mutex;

use super::Dense;
use super::tensors::{OptimizerState, Tensors};
use crate::budget::Charge;
use crate::guard::{UNKNOWN, WeightBound};
use crate::resources::Pools;
use crate::work::{Computed, Copied};

/// What has been read for a bucket, in host memory, and is not yet in place.
pub(crate) struct Restored {
    /// The weights, and then the state.
    tensors: Vec<Block>,
    history: Option<History>,
    bound: f64,
}

/// A bucket's weights and state as they were at a save. They are copied when the writer comes to them, or before their
/// next change if that is sooner.
pub(crate) struct Capture {
    /// Those of its keys.
    specs: Vec<Arc<KeySpec>>,
    parts: Mutex<Option<Result<Vec<Part>>>>,
    _charge: Charge,
}

impl Tensors {
    /// Call before any change of the weights or the state.
    pub(super) fn before_change(&mut self, store: &Dense) {
        self.saved_in = None;
        self.fill_capture(store);
    }

    fn fill_capture(&mut self, store: &Dense) {
        if let Some(capture) = std::mem::take(&mut self.capture).upgrade() {
            let parts = capture.specs.iter().enumerate();
            let parts = parts.map(|(member, spec)| store.part(self, member, spec)).collect();
            *capture.parts.lock() = Some(parts);
        }
    }
}

impl Dense {
    /// Keeps the present tensors for a draft, unless they are those of the `base`.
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
        let _charge = self.resources.budget.charge((1 + tensors.slots().len()) * self.wide_bytes());
        let capture = Arc::new(Capture { specs, parts: Mutex::default(), _charge });
        tensors.capture = Arc::downgrade(&capture);
        Some(capture)
    }

    /// One for each of its keys.
    pub(crate) fn captured_parts(&self, capture: &Capture) -> Result<Vec<Part>> {
        let mut tensors = self.tensors.lock();
        if std::ptr::eq(tensors.capture.as_ptr(), capture) {
            tensors.fill_capture(self);
        }
        let replaced = || Err(Error::Checkpoint("a later save has taken this one's place".into()));
        capture.parts.lock().take().unwrap_or_else(replaced)
    }

    /// A copy of what it has of one of its keys.
    fn part(&self, tensors: &Tensors, member: usize, spec: &KeySpec) -> Result<Part> {
        let (bytes, dtype) = (self.wide_bytes_of(member..member + 1), self.dtype().wide());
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
        Ok(Part {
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

    pub(crate) fn copy(&self, log: LogId) -> Result<Computed> {
        debug_assert!(!self.has_several_keys());
        let tensors = self.tensors.lock();
        let part = self.part(&tensors, 0, &self.spec)?;
        let prepared = tensors.steps.iter().filter_map(|(&series, held)| {
            Some(held.prepared.as_ref()?.logged(self).map(|logged| (series, logged)))
        });
        let (bound, prepared) = (tensors.bound.value, prepared.collect::<Result<_>>()?);
        let copied = Copied { part, is_first: true, bound, prepared };
        Ok(Computed::Copied { log, copied: Box::new(copied), rest: 0..0 })
    }

    pub(crate) fn overwrite(&self, Copied { part, bound, .. }: &Copied) -> Result<Computed> {
        self.install(Restored { bound: *bound, ..self.unpack(part)? }).map(Computed::Overwritten)
    }

    pub(crate) fn restore(
        &self,
        part: &Part,
        file: &str,
        read: &mut Option<Restored>,
    ) -> Result<()> {
        if part.values.len() > self.account.bytes() {
            self.book(part.shape[1] - 1)?;
        }
        match read.replace(self.unpack(part)?) {
            None => Ok(()),
            Some(_) => Err(damaged(file, format_args!("it repeats a slice of key {}", part.key))),
        }
    }

    /// Returns the new value.
    pub(crate) fn install(
        &self,
        Restored { tensors: blocks, history, bound }: Restored,
    ) -> Result<Bytes> {
        debug_assert!(!self.has_several_keys());
        let (mut tensors, storage) = (self.tensors.lock(), self.storage());
        tensors.before_change(self);
        tensors.give_up_state(blocks.len() - 1);
        let place = |block: Block| match storage.context().is_host() {
            true => Ok(block),
            false => storage.copy_of(&block),
        };
        let mut slots = blocks.into_iter().map(place).collect::<Result<Vec<_>>>()?;
        let weights = tensors.weights.insert(Arc::new(slots.remove(0))).clone();
        tensors.optimizer = history.map(|history| OptimizerState { history, slots });
        (tensors.bound, tensors.version) = (WeightBound::new(bound), tensors.version + 1);
        self.value_of(&weights)
    }

    /// `part` fits the key.
    fn unpack(&self, part: &Part) -> Result<Restored> {
        let size = part.weight_bytes();
        let Pools { values, private } = &self.resources.host;
        let tensor = |index| {
            (if index == 0 { values } else { private })
                .copy_of(&part.values[index * size..][..size])
        };
        let tensors = (0..part.shape[1]).map(tensor).collect::<Result<_>>()?;
        Ok(Restored { tensors, history: part.history, bound: UNKNOWN })
    }
}

//! A dense key's weights and state, into a checkpoint or a backup, and out of one.
//!
//! A bucket of several keys is split before any of this.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_checkpoint::{Part, damaged};
use gradmill_common::Result;
use gradmill_common::optim::History;
use gradmill_common::storage::{Block, copy};
use gradmill_proto::job::LogId;

use super::Dense;
use super::tensors::OptimizerState;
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

impl Dense {
    pub(crate) fn part(&self) -> Result<Part> {
        debug_assert!(!self.has_several_keys());
        let (tensors, size) = (self.tensors.lock(), self.wide_bytes());
        let blocks = Vec::from_iter([&**tensors.weights()?].into_iter().chain(tensors.slots()));
        let mut values = vec![0; blocks.len() * size];
        for (index, block) in blocks.iter().enumerate() {
            copy(block.span(), (&mut values[index * size..][..size]).into())?;
        }
        Ok(Part {
            key: self.spec.key.clone(),
            slice: self.index,
            history: tensors.optimizer.as_ref().map(|optimizer| optimizer.history),
            dtype: self.dtype().wide(),
            shape: [1, blocks.len(), self.elements()],
            values: values.into(),
            ids: Bytes::new(),
            extras: Default::default(),
        })
    }

    pub(crate) fn copy(&self, log: LogId) -> Result<Computed> {
        let (part, tensors) = (self.part()?, self.tensors.lock());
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

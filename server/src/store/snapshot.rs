//! A store's weights and state, into a checkpoint and out of one.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::checkpoint::{Part, damaged};
use gradmill_common::device::{Cast, Context};
use gradmill_common::key::KeySpec;
use gradmill_common::optim::History;
use gradmill_common::storage::{Block, copy};
use gradmill_common::{Error, Result};

use super::Store;
use super::partition::Partition;
use super::tensors::{Copies, OptimizerState};

/// What has been read for a store, in host memory, and is not yet in place.
pub(crate) struct Restored(Kind);

enum Kind {
    /// The weights, and then the state.
    Tensors(Vec<Block>, Option<History>),
    Rows(Box<Partition>),
}

impl Store {
    pub(crate) fn spec(&self) -> &KeySpec {
        &self.spec
    }

    /// Copies of all that it holds, each made when it is asked for. There is at least one.
    pub(crate) fn parts(&self) -> impl Iterator<Item = Result<Part>> + Send {
        let count = self.partition.as_ref().map_or(1, |partition| partition.lock().parts());
        (0..count).map(|number| {
            let blank = Part {
                key: self.spec.key.clone(),
                slice: self.index,
                history: None,
                dtype: self.dtype().wide(),
                shape: [0; 3],
                values: Bytes::new(),
                ids: Bytes::new(),
            };
            match &self.partition {
                Some(partition) => Ok(partition.lock().fill(number, blank)),
                None => self.fill(blank),
            }
        })
    }

    /// Adds a part, which fits the key, to what has been read.
    pub(crate) fn restore(
        &self,
        part: Part,
        file: &str,
        read: &mut Option<Restored>,
    ) -> Result<()> {
        let Some(partition) = &self.partition else {
            let (storage, size) = (Context::Cpu.storage()?, part.weight_bytes());
            let tensor = |index| storage.copy_of(&part.values[index * size..][..size]);
            let tensors = (0..part.shape[1]).map(tensor).collect::<Result<_>>()?;
            return match read.replace(Restored(Kind::Tensors(tensors, part.history))) {
                None => Ok(()),
                Some(_) => {
                    Err(damaged(file, format_args!("it repeats a slice of key {}", part.key)))
                }
            };
        };
        let mut rows = match read.take() {
            Some(Restored(Kind::Rows(rows))) => rows,
            _ => Box::new(partition.lock().emptied()),
        };
        rows.restore(&part, file)?;
        *read = Some(Restored(Kind::Rows(rows)));
        Ok(())
    }

    /// Returns the new value. It can fail only for lack of memory, or with the device.
    pub(crate) fn install(&self, Restored(restored): Restored) -> Result<Bytes> {
        let (blocks, history) = match restored {
            Kind::Tensors(blocks, history) => (blocks, history),
            Kind::Rows(rows) => {
                self.partition
                    .as_ref()
                    .ok_or(Error::Uninitialized)
                    .map(|old| *old.lock() = *rows)?;
                return Ok(Bytes::new());
            }
        };
        let (mut tensors, storage) = (self.tensors.lock(), self.device.storage());
        tensors.give_up_state(blocks.len() - 1);
        let place = |block: Block| match storage.context().is_host() {
            true => Ok(block),
            false => storage.copy_of(&block),
        };
        let mut slots = blocks.into_iter().map(place).collect::<Result<Vec<_>>>()?;
        let weights = tensors.weights.insert(Arc::new(slots.remove(0))).clone();
        tensors.optimizer = history.map(|history| OptimizerState { history, slots });

        let Copies { mut rounded, mut downloaded } = Copies::alloc(self)?;
        if let Some(rounded) = &mut rounded {
            let (from, to) = (self.dtype().wide(), self.dtype());
            self.device.cast(&mut [Cast {
                source: weights.span(),
                from,
                target: rounded.span_mut(),
                to,
            }])?;
        }
        if let Some(downloaded) = &mut downloaded {
            downloaded.copy_from(rounded.as_ref().unwrap_or(&weights))?;
        }
        Copies { rounded, downloaded }.into_value(&weights)
    }

    fn fill(&self, blank: Part) -> Result<Part> {
        let (tensors, size) = (self.tensors.lock(), self.wide_bytes());
        let weights = tensors.weights.as_deref().ok_or(Error::Uninitialized)?;
        let state = tensors.optimizer.iter().flat_map(|optimizer| &optimizer.slots);
        let blocks = Vec::from_iter([weights].into_iter().chain(state));
        let mut values = vec![0; blocks.len() * size];
        for (index, block) in blocks.iter().enumerate() {
            copy(block.span(), (&mut values[index * size..][..size]).into())?;
        }
        let history = tensors.optimizer.as_ref().map(|optimizer| optimizer.history);
        let shape = [1, blocks.len(), self.elements()];
        Ok(Part { history, shape, values: values.into(), ..blank })
    }
}

//! A store's weights and state, into a checkpoint or a backup, and out of one.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::checkpoint::{Part, damaged};
use gradmill_common::device::{Cast, Context};
use gradmill_common::key::{KeySpec, SLICE_BYTES};
use gradmill_common::optim::History;
use gradmill_common::storage::{Block, copy};
use gradmill_common::{Error, Result};

use super::partition::Partition;
use super::tensors::{Copies, OptimizerState};
use super::{Computed, Store};

/// The size of a table's parts in a checkpoint.
const PART_BYTES: usize = 8 << 20;

/// What has been read for a store, in host memory, and is not yet in place.
pub(crate) struct Restored(Kind);

enum Kind {
    /// The weights, and then the state.
    Tensors(Vec<Block>, Option<History>),
    Rows(Box<Partition>),
}

impl Restored {
    fn tensors(part: &Part) -> Result<Self> {
        let (storage, size) = (Context::Cpu.storage()?, part.weight_bytes());
        let tensor = |index| storage.copy_of(&part.values[index * size..][..size]);
        Ok(Self(Kind::Tensors(
            (0..part.shape[1]).map(tensor).collect::<Result<_>>()?,
            part.history,
        )))
    }
}

impl Store {
    pub(crate) fn spec(&self) -> &KeySpec {
        &self.spec
    }

    /// Copies of all that it holds, each made when it is asked for. There is at least one.
    pub(crate) fn parts(&self) -> impl Iterator<Item = Result<Part>> + Send {
        let mut rest = Some(0..usize::MAX);
        std::iter::from_fn(move || {
            let part = self.part(rest.take()?, PART_BYTES);
            Some(part.map(|(part, more)| {
                rest = Some(more).filter(|more| !more.is_empty());
                part
            }))
        })
    }

    pub(super) fn copy(&self, term: u64, rows: Range<usize>) -> Result<Computed> {
        let is_first = rows.start == 0;
        let (part, rest) = self.part(rows, SLICE_BYTES)?;
        Ok(Computed::Copied { term, part: Box::new(part), is_first, rest })
    }

    /// Returns the new value. The part fits the key.
    pub(super) fn overwrite(&self, part: Part, is_first: bool) -> Result<Bytes> {
        if let Some(partition) = &self.partition {
            return partition.lock().overwrite(&part, is_first).map(|()| Bytes::new());
        }
        self.install(Restored::tensors(&part)?)
    }

    /// A part that has no values yet.
    pub(crate) fn blank_part(&self) -> Part {
        let (key, slice, dtype) = (self.spec.key.clone(), self.index, self.dtype().wide());
        let (history, shape, values, ids) = Default::default();
        Part { key, slice, history, dtype, shape, values, ids }
    }

    /// Of a table, it takes about `bytes` of `rows`, and returns the rest of them.
    fn part(&self, rows: Range<usize>, bytes: usize) -> Result<(Part, Range<usize>)> {
        match &self.partition {
            Some(partition) => Ok(partition.lock().fill(rows, bytes, self.blank_part())),
            None => Ok((self.fill(self.blank_part())?, 0..0)),
        }
    }

    /// Adds a part, which fits the key, to what has been read.
    pub(crate) fn restore(
        &self,
        part: Part,
        file: &str,
        read: &mut Option<Restored>,
    ) -> Result<()> {
        let Some(partition) = &self.partition else {
            if part.values.len() > self.account.bytes() {
                self.book(part.shape[1])?;
            }
            return match read.replace(Restored::tensors(&part)?) {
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

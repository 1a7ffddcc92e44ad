//! Copies the values that come from the servers into the arrays of a call.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::{HashMap, HashMapExt};
use gradmill_common::Result;
use gradmill_common::dtype::DType;
use gradmill_common::engine::Completion;
use gradmill_common::ndarray::{Exclusive, NDArray};
use gradmill_common::storage::{
    ForeignArrays, SpanMut, TILE_BYTES, checksum, copy, copy_non_temporal,
};
use parking_lot::Mutex;

use super::InlineVec;
use super::catalog::KeyList;
use super::pending::Resolver;
use super::routing::Routing;
use crate::client::{Arrival, Output};

/// Outputs of this total size would not stay in a core's cache anyway, so they are written past it.
const UNCACHED_BYTES: usize = 8 << 20;

/// The memory into which one call's values are written.
pub(super) struct Outputs {
    memory: Memory,
    are_large: bool,
    checksums: Option<Checksums>,
}

/// The checksum of what has been written to each key's output, indexed by the key's place.
pub(super) type Checksums = Arc<Mutex<Vec<u64>>>;

enum Memory {
    Arrays(Arrays),
    Borrowed(ForeignArrays, Arc<KeyList>),
}

/// Outputs that are arrays of the engine.
///
/// The order of the fields matters, as they are dropped in it: the blocks must be released before
/// the operation completes.
#[derive(Default)]
struct Arrays {
    blocks: Vec<Exclusive>,
    /// For each key of the call, the block, bytes and type of each of its outputs.
    places: Vec<InlineVec<(usize, Range<usize>, DType)>>,
    undelivered_bytes: usize,
    /// Values for outputs on a GPU, each with its block and offset. They are uploaded when the call
    /// ends, because the driver's thread must not wait for a device.
    uploads: Vec<(usize, usize, Bytes)>,
    completion: Option<Completion>,
}

impl Outputs {
    pub(super) fn none() -> Self {
        Self { memory: Memory::Arrays(Arrays::default()), are_large: false, checksums: None }
    }

    pub(super) fn borrowed(arrays: ForeignArrays, list: Arc<KeyList>) -> Self {
        Self {
            are_large: list.bytes >= UNCACHED_BYTES,
            memory: Memory::Borrowed(arrays, list),
            checksums: None,
        }
    }

    /// Marks these outputs as belonging to a model of `bytes` in total, whose size then decides
    /// whether they are written past the cache. With `checksums`, what is written is also
    /// checksummed.
    pub(super) fn of_model(self, bytes: usize, checksums: Option<Checksums>) -> Self {
        Self { are_large: bytes >= UNCACHED_BYTES, checksums, ..self }
    }

    /// Takes exclusive access to the outputs of each key. Call this inside the engine operation
    /// that writes them.
    pub(super) fn take(completion: Completion, outputs: &[InlineVec<NDArray>]) -> Result<Self> {
        match Arrays::take(outputs) {
            Ok(arrays) => Ok(Self {
                are_large: arrays.undelivered_bytes >= UNCACHED_BYTES,
                memory: Memory::Arrays(Arrays { completion: Some(completion), ..arrays }),
                checksums: None,
            }),
            Err(error) => {
                completion.finish(Err(error.clone()));
                Err(error)
            }
        }
    }

    /// Copies or decodes a bucket's value into the outputs of its keys.
    pub(super) fn write(&mut self, Arrival { keys, bytes, value, codec }: Arrival) {
        let is_run = keys.len() > 1;
        let mut rest = &value[..];
        let put = if self.are_large {
            copy_non_temporal
        } else {
            |source: &[u8], target: &mut [u8]| target.copy_from_slice(source)
        };
        let mut checksums = self.checksums.as_ref().map(|all| all.lock());
        for place in keys {
            let bytes = if is_run { 0..self.memory.size(place) } else { bytes.clone() };
            let own = if is_run { rest.split_off(..bytes.len()).unwrap_or_default() } else { rest };
            let start = bytes.start;
            let mut sum = checksums.as_mut().map(|all| &mut all[place]);
            self.memory.fill(place, bytes, |target, dtype| match (codec, &mut sum) {
                (Some(codec), sum) => {
                    codec.decode(dtype, own, target);
                    if let Some(sum) = sum {
                        **sum ^= checksum(start, target);
                    }
                }
                (None, None) => put(own, target),
                (None, Some(sum)) => {
                    let tiles = own.chunks(TILE_BYTES).zip(target.chunks_mut(TILE_BYTES));
                    for (start, (tile, target)) in (start..).step_by(TILE_BYTES).zip(tiles) {
                        put(tile, target);
                        **sum ^= checksum(start, tile);
                    }
                }
            });
        }
    }

    /// Copies each row to every position at which the call listed its id.
    pub(super) fn write_rows(
        &mut self,
        Arrival { keys, bytes, value, .. }: Arrival,
        routing: &Routing,
    ) {
        let Memory::Arrays(arrays) = &mut self.memory else { return };
        for (block, place, _) in arrays.places[keys.start].clone() {
            arrays.undelivered_bytes -= match arrays.blocks[block].part_mut(place.clone()) {
                SpanMut::Host(output) => routing.scatter(bytes.clone(), &value, output),
                SpanMut::Device(_) => {
                    let parts = routing.places(bytes.clone());
                    arrays.uploads.extend(parts.iter().map(|(part, offset)| {
                        (block, place.start + offset, value.slice(part.clone()))
                    }));
                    parts.iter().map(|(part, _)| part.len()).sum()
                }
            };
        }
    }

    pub(super) fn has_uploads(&self) -> bool {
        matches!(&self.memory, Memory::Arrays(arrays) if !arrays.uploads.is_empty())
    }

    pub(super) fn finish(self, result: Result<Output>, resolver: Resolver) {
        match self.memory {
            Memory::Arrays(arrays) => arrays.finish(result, resolver),
            Memory::Borrowed(arrays, _) => {
                drop(arrays);
                resolver.resolve(result, None);
            }
        }
    }
}

impl Memory {
    /// Returns the size of an output of the key at `place`.
    fn size(&self, place: usize) -> usize {
        match self {
            Self::Arrays(arrays) => {
                arrays.places[place].first().map_or(0, |(_, bytes, _)| bytes.len())
            }
            Self::Borrowed(arrays, list) => arrays.size(list.members[place].position),
        }
    }

    /// Calls `write` to fill the range `bytes` of each output of the key at `place`.
    fn fill(&mut self, place: usize, bytes: Range<usize>, mut write: impl FnMut(&mut [u8], DType)) {
        let Arrays { blocks, places, undelivered_bytes, uploads, .. } = match self {
            Self::Arrays(arrays) => arrays,
            Self::Borrowed(arrays, list) => {
                let position = list.members[place].position;
                let dtype = arrays.dtype(position);
                return write(arrays.bytes_mut(position, bytes), dtype);
            }
        };
        for (block, whole, dtype) in &places[place] {
            let start = whole.start + bytes.start;
            match blocks[*block].part_mut(start..start + bytes.len()) {
                SpanMut::Host(target) => write(target, *dtype),
                SpanMut::Device(_) => {
                    let mut staged = vec![0; bytes.len()];
                    write(&mut staged, *dtype);
                    uploads.push((*block, start, staged.into()));
                }
            }
            *undelivered_bytes -= bytes.len();
        }
    }
}

impl Arrays {
    /// Takes the block of each output. Several outputs may be views of one block, which is taken
    /// only once.
    fn take(outputs: &[InlineVec<NDArray>]) -> Result<Self> {
        let mut arrays = Self::default();
        let mut taken = HashMap::with_capacity(outputs.len());
        for outs in outputs {
            let place = |out: &NDArray| {
                let block = match taken.entry(out.var().id()) {
                    Entry::Occupied(known) => *known.get(),
                    Entry::Vacant(new) => {
                        arrays.blocks.push(out.overwrite()?);
                        *new.insert(arrays.blocks.len() - 1)
                    }
                };
                arrays.undelivered_bytes += out.layout().bytes();
                Ok((block, out.byte_range(), out.dtype()))
            };
            arrays.places.push(outs.iter().map(place).collect::<Result<_>>()?);
        }
        Ok(arrays)
    }

    fn finish(self, result: Result<Output>, resolver: Resolver) {
        let Self { mut blocks, undelivered_bytes, uploads, completion, .. } = self;
        let uploaded = uploads.iter().try_for_each(|(block, start, value)| {
            copy(value[..].into(), blocks[*block].span_mut().slice(*start..start + value.len()))
        });
        let is_whole = uploaded.is_ok() && undelivered_bytes == 0;
        let result = uploaded.and(result);
        // Only outputs that were not written in full get the error. After a skipped round they hold
        // valid weights, and work on them must continue.
        let output_error = result.as_ref().err().filter(|_| !is_whole).cloned();
        if output_error.is_none() {
            for block in blocks.drain(..) {
                block.complete();
            }
        }
        drop(blocks);
        let fault = completion
            .and_then(|completion| completion.finish_with_fault(output_error.map_or(Ok(()), Err)));
        resolver.resolve(result, fault);
    }
}

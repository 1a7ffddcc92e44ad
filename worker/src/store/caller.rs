//! Where a call in flight meets its outputs.
//!
//! A call goes out as soon as its gradients are ready, and its outputs join it when they are free.
//! If it waited for both, calls whose outputs are views of one buffer would hold each other's
//! pushes back, and workers with different orders of keys would deadlock.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::{HashMap, HashMapExt};
use gradmill_common::Result;
use gradmill_common::codec::Codec;
use gradmill_common::dtype::DType;
use gradmill_common::engine::{Completion, Engine, Op, Property};
use gradmill_common::ndarray::{Exclusive, NDArray};
use gradmill_common::storage::hints::{LOOKAHEAD, prefetch};
use gradmill_common::storage::{SpanMut, copy, copy_past_cache};
use parking_lot::Mutex;

use super::Few;
use super::backlog::Claim;
use super::pending::Resolver;
use super::routing::Routing;
use crate::client::Output;

/// Outputs of this size in all would not stay in a core's cache anyway.
const UNCACHED_BYTES: usize = 8 << 20;

/// The driver's and the engine's common handle on a call.
#[derive(Clone)]
pub(crate) struct Caller(Arc<Mutex<State>>);

/// The value of one slice, for this range of an item's outputs.
pub(crate) struct Arrival {
    pub(crate) item: usize,
    pub(crate) range: Range<usize>,
    pub(crate) value: Bytes,
    pub(crate) codec: Option<Codec>,
}

struct State {
    /// `None` until they are free.
    outputs: Option<Result<Outputs>>,
    /// Slices that came before that.
    early: Vec<Arrival>,
    /// For each item of a pull of rows: where the rows that come belong.
    routings: Vec<Arc<Routing>>,
    result: Option<Result<Output>>,
    claim: Option<Claim>,
    resolver: Option<Resolver>,
}

/// The fields are dropped in this order: blocks must be back before the operation completes.
#[derive(Default)]
struct Outputs {
    blocks: Vec<Exclusive>,
    /// For each item of the call, the block, offset and type of each of its outputs.
    places: Vec<Few<(usize, usize, DType)>>,
    undelivered_bytes: usize,
    are_large: bool,
    /// Slices for outputs on a GPU, each with its block and offset. The driver's thread must not
    /// wait for a device, so they go up at the end.
    uploads: Vec<(usize, usize, Bytes)>,
    completion: Option<Completion>,
}

impl Caller {
    pub(super) fn new(resolver: Resolver, has_outputs: bool, claim: Option<Claim>) -> Self {
        let outputs = (!has_outputs).then(|| Ok(Outputs::default()));
        Self(Arc::new(Mutex::new(State {
            outputs,
            early: Vec::new(),
            routings: Vec::new(),
            result: None,
            claim,
            resolver: Some(resolver),
        })))
    }

    pub(super) fn routed(self, routings: Vec<Arc<Routing>>) -> Self {
        self.0.lock().routings = routings;
        self
    }

    /// Takes each item's outputs, inside the operation that writes them.
    pub(super) fn attach(&self, completion: Completion, items: &[Few<NDArray>]) {
        let outputs = match Outputs::take(items) {
            Ok(outputs) => Ok(Outputs { completion: Some(completion), ..outputs }),
            Err(error) => {
                completion.finish(Err(error.clone()));
                Err(error)
            }
        };
        let mut state = self.0.lock();
        state.outputs = Some(outputs);
        std::mem::take(&mut state.early).into_iter().for_each(|arrival| state.deliver(arrival));
        state.resolve();
    }

    pub(crate) fn deliver(&self, arrival: Arrival) {
        self.0.lock().deliver(arrival);
    }

    pub(crate) fn finish(self, result: Result<Output>) {
        let mut state = self.0.lock();
        state.result = Some(result);
        state.resolve();
    }
}

impl State {
    fn deliver(&mut self, arrival: Arrival) {
        let outputs = match &mut self.outputs {
            None => return self.early.push(arrival),
            Some(Err(_)) => return,
            Some(Ok(outputs)) => outputs,
        };
        let Arrival { item, range, value, codec } = arrival;
        match (self.routings.get(item), codec) {
            (Some(routing), _) => outputs.write(item, &value, &routing.places(range)),
            (None, Some(codec)) => outputs.decode(item, range, &value, codec),
            (None, None) => outputs.write(item, &value, &[(0..value.len(), range.start)]),
        }
    }

    /// Ends the call, if it has both its result and its outputs.
    fn resolve(&mut self) {
        if self.result.is_none() || self.outputs.is_none() {
            return;
        }
        let (Some(result), Some(outputs), Some(resolver)) =
            (self.result.take(), self.outputs.take(), self.resolver.take())
        else {
            return;
        };
        self.claim = None;
        match outputs {
            Err(error) => resolver.resolve(Err(error), None),
            Ok(outputs) if outputs.uploads.is_empty() => outputs.finish(result, resolver),
            Ok(outputs) => {
                let op = Op::new("upload").essential().property(Property::CopyToDevice);
                Engine::global().push(op, move || {
                    outputs.finish(result, resolver);
                    Ok(())
                });
            }
        }
    }
}

impl Outputs {
    /// Puts parts of `value` at their offsets in each output of an item.
    fn write(&mut self, item: usize, value: &Bytes, parts: &[(Range<usize>, usize)]) {
        for &(block, start, _) in &self.places[item] {
            let target = match parts {
                [(part, offset)] => {
                    self.blocks[block].part_mut(start + offset..start + offset + part.len())
                }
                _ => self.blocks[block].span_mut(),
            };
            match (target, parts) {
                (SpanMut::Host(bytes), [(part, _)]) if self.are_large => {
                    copy_past_cache(&value[part.clone()], bytes)
                }
                (SpanMut::Host(bytes), [(part, _)]) => bytes.copy_from_slice(&value[part.clone()]),
                (SpanMut::Host(bytes), _) => scatter(value, parts, &mut bytes[start..]),
                (SpanMut::Device(_), _) => self.uploads.extend(
                    parts
                        .iter()
                        .map(|(part, offset)| (block, start + offset, value.slice(part.clone()))),
                ),
            }
            self.undelivered_bytes -= parts.iter().map(|(part, _)| part.len()).sum::<usize>();
        }
    }

    fn decode(&mut self, item: usize, range: Range<usize>, coded: &[u8], codec: Codec) {
        for &(block, start, dtype) in &self.places[item] {
            let start = start + range.start;
            match self.blocks[block].part_mut(start..start + range.len()) {
                SpanMut::Host(bytes) => codec.decode(dtype, coded, bytes),
                SpanMut::Device(_) => {
                    let mut decoded = vec![0; range.len()];
                    codec.decode(dtype, coded, &mut decoded);
                    self.uploads.push((block, start, decoded.into()));
                }
            }
            self.undelivered_bytes -= range.len();
        }
    }

    fn finish(self, result: Result<Output>, resolver: Resolver) {
        let Self { mut blocks, undelivered_bytes, uploads, completion, .. } = self;
        let uploaded = uploads.iter().try_for_each(|(block, start, value)| {
            copy(value[..].into(), blocks[*block].span_mut().slice(*start..start + value.len()))
        });
        let is_whole = uploaded.is_ok() && undelivered_bytes == 0;
        let result = uploaded.and(result);
        // After a skipped round the outputs hold valid weights, and work on them must go on.
        let cut_short = result.as_ref().err().filter(|_| !is_whole).cloned();
        if cut_short.is_none() {
            blocks.drain(..).for_each(Exclusive::complete);
        }
        drop(blocks);
        let fault = completion
            .and_then(|completion| completion.finish_with_fault(cut_short.map_or(Ok(()), Err)));
        resolver.resolve(result, fault);
    }

    /// Some of the arrays may be views of one block.
    fn take(items: &[Few<NDArray>]) -> Result<Self> {
        let (mut outputs, mut taken) = (Self::default(), HashMap::with_capacity(items.len()));
        for outs in items {
            let place = |out: &NDArray| {
                let block = match taken.entry(out.var().id()) {
                    Entry::Occupied(known) => *known.get(),
                    Entry::Vacant(new) => {
                        outputs.blocks.push(out.overwrite()?);
                        *new.insert(outputs.blocks.len() - 1)
                    }
                };
                outputs.undelivered_bytes += out.layout().bytes();
                Ok((block, out.byte_range().start, out.dtype()))
            };
            outputs.places.push(outs.iter().map(place).collect::<Result<_>>()?);
        }
        Ok(Self { are_large: outputs.undelivered_bytes >= UNCACHED_BYTES, ..outputs })
    }
}

fn scatter(value: &[u8], parts: &[(Range<usize>, usize)], output: &mut [u8]) {
    for (index, (part, offset)) in parts.iter().enumerate() {
        if let Some((part, offset)) = parts.get(index + LOOKAHEAD) {
            prefetch(&output[*offset..][..part.len()]);
        }
        output[*offset..][..part.len()].copy_from_slice(&value[part.clone()]);
    }
}

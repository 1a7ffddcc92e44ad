//! What the driver holds for a call in flight: its engine operation, its outputs and its promise.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use gradmill_common::Result;
use gradmill_common::engine::Completion;
use gradmill_common::ndarray::{Exclusive, NDArray};

use super::pending::Resolver;
use crate::client::{Call, Output};
use crate::driver::Calls;

/// The fields are dropped in this order: outputs must be back before the operation completes.
pub(crate) struct Caller {
    blocks: Vec<Exclusive>,
    /// For each item of the call, the block and offset of each of its outputs.
    outputs: Vec<Vec<(usize, usize)>>,
    /// The bytes of all outputs that have yet to be delivered.
    undelivered: usize,
    claim: Option<Claim>,
    completion: Completion,
    resolver: Resolver,
}

impl Caller {
    pub(super) fn new(completion: Completion, resolver: Resolver) -> Self {
        Self {
            blocks: Vec::new(),
            outputs: Vec::new(),
            undelivered: 0,
            claim: None,
            completion,
            resolver,
        }
    }

    pub(super) fn hold(&mut self, claim: Claim) {
        self.claim = Some(claim);
    }

    /// Takes the memory of each item's outputs, some of which may be views of one block.
    pub(super) fn take_outputs<'a>(
        &mut self,
        items: impl Iterator<Item = &'a [NDArray]>,
    ) -> Result<()> {
        let mut taken = HashMap::with_capacity(items.size_hint().0);
        for outs in items {
            let place = |out: &NDArray| {
                let block = match taken.entry(out.var().id()) {
                    Entry::Occupied(known) => *known.get(),
                    Entry::Vacant(new) => {
                        self.blocks.push(out.overwrite()?);
                        *new.insert(self.blocks.len() - 1)
                    }
                };
                self.undelivered += out.layout().bytes();
                Ok((block, out.byte_range().start))
            };
            self.outputs.push(outs.iter().map(place).collect::<Result<_>>()?);
        }
        Ok(())
    }

    /// Passes the call on. From then, only its outputs are held: its gradients are lent, and its
    /// place in the order of each key is fixed.
    pub(super) fn hand_over(mut self, call: Call, calls: &Calls) {
        let inputs = self.completion.split_inputs();
        calls.send(call, self);
        drop(inputs);
    }

    pub(crate) fn deliver(&mut self, item: usize, offset: usize, value: &[u8]) {
        for &(block, start) in &self.outputs[item] {
            self.blocks[block].bytes_mut()[start + offset..][..value.len()].copy_from_slice(value);
            self.undelivered -= value.len();
        }
    }

    pub(crate) fn finish(self, result: Result<Output>) {
        let Self { mut blocks, undelivered, claim, completion, resolver, .. } = self;
        // An error stays on the outputs until someone has seen it. Without any, it would only
        // linger in the engine.
        let for_outputs = result.as_ref().err().filter(|_| !blocks.is_empty()).cloned();
        if undelivered == 0 {
            blocks.drain(..).for_each(Exclusive::complete);
        }
        drop((blocks, claim));
        let fault = completion.finish(for_outputs.map_or(Ok(()), Err));
        let _nobody_waits = resolver.send((result, fault));
    }
}

/// The bytes of the calls in flight. A push that nobody waits for could otherwise run ahead of the
/// servers until memory is gone.
#[derive(Debug, Default)]
pub(super) struct Backlog(Arc<AtomicUsize>);

impl Backlog {
    const BUDGET_BYTES: usize = 256 << 20;

    /// What the bookkeeping for one key's call costs, roughly.
    const OVERHEAD_BYTES: usize = 1 << 10;

    pub(super) fn is_full(&self) -> bool {
        self.0.load(Ordering::Relaxed) > Self::BUDGET_BYTES
    }

    pub(super) fn claim(&self, sizes: impl Iterator<Item = usize>) -> Claim {
        let bytes = sizes.map(|bytes| bytes + Self::OVERHEAD_BYTES).sum();
        self.0.fetch_add(bytes, Ordering::Relaxed);
        Claim { backlog: self.0.clone(), bytes }
    }
}

/// One call's share of the [`Backlog`].
pub(super) struct Claim {
    backlog: Arc<AtomicUsize>,
    bytes: usize,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.backlog.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

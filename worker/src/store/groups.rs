//! Collectives among any subset of the workers, for `torch.distributed` and for a large
//! `allreduce`. This module copies the inputs into segments and the results into the outputs, and
//! the shards do the reduction.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::storage::{ForeignMemory, copy_non_temporal};
use gradmill_common::{Result, invalid};
use gradmill_proto::collective::Terms;
use parking_lot::Mutex;

use super::caller::{Caller, KeptArrivals};
use super::pending::Resolver;
use super::{Pending, Worker};
use crate::client::{Arrival, Call, CollectiveLeg, Output};
use crate::driver::Receiver;

/// Legs of at least this size would not stay in a core's cache anyway, so they are copied past it.
const UNCACHED_BYTES: usize = 8 << 20;

/// The group id that `allreduce` uses. The ids of `torch.distributed` groups are hashes.
const ALLREDUCE_GROUP: u64 = 0;

/// One leg of a collective, with this worker's input and output memory for it. The input and the
/// output may be the same memory.
#[doc(hidden)]
pub struct CollectiveBuffers {
    /// Identifies the leg within the call. All members must give the leg the same number.
    pub number: u32,
    /// What all members of the leg must agree on.
    pub terms: Terms,
    /// The memory that this worker contributes, if any.
    pub input: Option<ForeignMemory>,
    /// The memory that receives the result, if this worker gets one.
    pub output: Option<ForeignMemory>,
}

/// Writes the results of a collective to its outputs as they arrive. The mutex holds `None` once
/// the call has finished.
struct Results(Mutex<Option<(Vec<Option<ForeignMemory>>, Resolver)>>);

impl Worker {
    /// Starts the next collective of `group`. All workers of the group must make their calls in the
    /// same order. The inputs have been copied by the time that this returns.
    #[doc(hidden)]
    pub fn collective(&self, group: u64, buffers: Vec<CollectiveBuffers>) -> Result<Pending> {
        self.check_is_member()?;
        if self.is_replacement() {
            invalid!(
                "a worker that has taken another's place cannot take part in a process group; restart the whole job"
            );
        }
        let mut legs = Vec::new();
        let mut outputs = Vec::new();
        for CollectiveBuffers { number, terms, input, output } in buffers {
            let rank = self.rank();
            let call = &terms.call;
            terms.check().or_else(|problem| invalid!("{call} is refused, as {problem}"))?;
            let fits = |memory: &Option<ForeignMemory>, is_needed: bool| {
                !is_needed || memory.as_ref().is_some_and(|memory| memory.size() == terms.bytes)
            };
            let is_member = terms.members.contains(&rank)
                && terms.members.iter().all(|&member| member < self.max_workers());
            if !is_member || !fits(&input, terms.gives(rank)) || !fits(&output, terms.takes(rank)) {
                invalid!("{call} is refused, as its tensors or its ranks do not suit each other");
            }
            let payloads = match input {
                Some(input) if terms.gives(rank) => self.pack(&terms, input.bytes())?,
                _ => Vec::new(),
            };
            legs.push(CollectiveLeg { number, terms: Arc::new(terms), payloads });
            outputs.push(output);
        }
        let (resolver, pending) = Pending::new(self, None);
        self.driver.threads.add_current();
        self.driver
            .calls
            .send(Call::Collective { group, legs }, Results(Mutex::new(Some((outputs, resolver)))));
        Ok(pending)
    }

    /// Runs the reduction of an `allreduce` as a collective, which spreads the work over all
    /// shards. The result is not kept in the journal, so a newcomer cannot ask for it later.
    pub(super) fn reduce_on_all_shards(
        &self,
        terms: Terms,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<()> {
        let payloads = self.pack(&terms, input)?;
        let legs = vec![CollectiveLeg { number: 0, terms: Arc::new(terms), payloads }];
        let (resolver, pending) = Pending::new(self, None);
        let kept = KeptArrivals::default();
        let caller = Caller::new(resolver, false, None).keeping(vec![kept.clone()]);
        self.driver.calls.send(Call::Collective { group: ALLREDUCE_GROUP, legs }, caller);
        pending.output()?;
        for Arrival { bytes, value, .. } in kept.lock().drain(..) {
            output[bytes].copy_from_slice(&value);
        }
        Ok(())
    }

    /// Copies `input` into one payload for each segment. A server on this host reads the payloads
    /// in place, from shared memory.
    fn pack(&self, terms: &Terms, input: &[u8]) -> Result<Vec<Bytes>> {
        let pack = |slice| {
            let source = &input[terms.slice_bytes(slice)];
            let mut block = self.driver.sharing.gradients.alloc(source.len())?;
            copy(source, block.bytes_mut()?, terms.bytes);
            Arc::new(block).lend()
        };
        (0..terms.slices() as u32).map(pack).collect()
    }
}

impl Receiver for Results {
    fn deliver(&self, Arrival { keys, bytes, value, .. }: Arrival) {
        if let Some((outputs, _)) = &mut *self.0.lock()
            && let Some(output) = &mut outputs[keys.start]
        {
            let leg_bytes = output.size();
            copy(&value, output.bytes_mut(bytes), leg_bytes);
        }
    }

    fn finish(&self, result: Result<Output>) {
        if let Some((outputs, resolver)) = self.0.lock().take() {
            drop(outputs);
            resolver.resolve(result, None);
        }
    }
}

/// Copies one segment of a leg, bypassing the cache if the whole leg is large.
fn copy(source: &[u8], target: &mut [u8], leg_bytes: usize) {
    if leg_bytes >= UNCACHED_BYTES {
        copy_non_temporal(source, target)
    } else {
        target.copy_from_slice(source)
    }
}

//! Collectives among any of the workers, for `torch.distributed`.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::storage::{ForeignMemory, copy_past_cache};
use gradmill_common::{Result, invalid};
use gradmill_proto::collective::Terms;
use parking_lot::Mutex;

use super::caller::{Caller, Kept};
use super::pending::Resolver;
use super::{Pending, Worker};
use crate::client::{Arrival, Call, CollectivePart, Output};
use crate::driver::Receiver;

/// A part of this size would not stay in a core's cache anyway.
const UNCACHED_BYTES: usize = 8 << 20;

/// Those of `torch.distributed` are named by a hash.
const ALLREDUCE_GROUP: u64 = 0;

/// One part of a collective, with this worker's memory for it. The two may be the same.
#[doc(hidden)]
#[allow(missing_docs)]
pub struct Share {
    /// All members give the part the same.
    pub number: u32,
    pub terms: Terms,
    pub input: Option<ForeignMemory>,
    pub output: Option<ForeignMemory>,
}

/// Writes the results as they come.
struct Results(Mutex<Option<(Vec<Option<ForeignMemory>>, Resolver)>>);

impl Worker {
    /// Starts the next call of `group`, whose workers must all make theirs in the same order. The inputs have
    /// been copied when it returns.
    #[doc(hidden)]
    pub fn collective(&self, group: u64, shares: Vec<Share>) -> Result<Pending> {
        self.check_is_member()?;
        if self.is_replacement() {
            invalid!(
                "a worker that has taken another's place cannot take part in a process group; restart the whole job"
            );
        }
        let (mut parts, mut outputs) = (Vec::new(), Vec::new());
        for Share { number, terms, input, output } in shares {
            let (rank, call) = (self.rank(), &terms.call);
            terms.check().or_else(|problem| invalid!("{call} is refused, as {problem}"))?;
            let fits = |memory: &Option<ForeignMemory>, is_needed: bool| {
                !is_needed || memory.as_ref().is_some_and(|memory| memory.size() == terms.bytes)
            };
            let is_member = terms.members.contains(&rank)
                && terms.members.iter().all(|&each| each < self.max_workers());
            if !is_member || !fits(&input, terms.gives(rank)) || !fits(&output, terms.takes(rank)) {
                invalid!("{call} is refused, as its tensors or its ranks do not suit each other");
            }
            let payloads = input
                .filter(|_| terms.gives(rank))
                .map(|input| self.pack(&terms, input.bytes()))
                .transpose()?;
            parts.push(CollectivePart {
                number,
                terms: Arc::new(terms),
                payloads: payloads.unwrap_or_default(),
            });
            outputs.push(output);
        }
        let (resolver, pending) = Pending::new(self, None);
        self.driver.threads.add_current();
        self.driver.calls.send(
            Call::Collective { group, parts },
            Results(Mutex::new(Some((outputs, resolver)))),
        );
        Ok(pending)
    }

    /// An `allreduce` that is spread over the shards, and whose result no newcomer can ask for.
    pub(super) fn reduce_on_all_shards(
        &self,
        terms: Terms,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<()> {
        let payloads = self.pack(&terms, input)?;
        let parts = vec![CollectivePart { number: 0, terms: Arc::new(terms), payloads }];
        let ((resolver, pending), kept) = (Pending::new(self, None), Kept::default());
        let caller = Caller::new(resolver, false, None).keeping(vec![kept.clone()]);
        self.driver.calls.send(Call::Collective { group: ALLREDUCE_GROUP, parts }, caller);
        pending.output()?;
        for Arrival { bytes, value, .. } in kept.lock().drain(..) {
            output[bytes].copy_from_slice(&value);
        }
        Ok(())
    }

    /// A server on this host reads the copy where it is.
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
            let whole = output.size();
            copy(&value, output.bytes_mut(bytes), whole);
        }
    }

    fn finish(&self, result: Result<Output>) {
        if let Some((outputs, resolver)) = self.0.lock().take() {
            drop(outputs);
            resolver.resolve(result, None);
        }
    }
}

/// Copies a slice of a part of so many bytes.
fn copy(source: &[u8], target: &mut [u8], whole: usize) {
    if whole >= UNCACHED_BYTES {
        copy_past_cache(source, target)
    } else {
        target.copy_from_slice(source)
    }
}

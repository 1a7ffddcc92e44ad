//! `barrier` and `broadcast`, which all workers call together. A broadcast is an ordinary round in
//! which only rank 0 contributes.

use bytes::Bytes;
use gradmill_common::key::Mode;
use gradmill_common::{Error, Result, invalid};

use super::arguments::{check_layout, pair, repeated};
use super::gather::Offer;
use super::{Arrays, InitOptions, Keys, Pending, Worker};
use crate::CallName;
use crate::client::Call;

impl Worker {
    /// Waits until every worker that has not left the job has called this too. Afterwards, a pull
    /// of an `async` or `stale` key sees all pushes that any worker made before the barrier.
    pub fn barrier(&self) -> Result<()> {
        self.check_is_member()?;
        self.without_delivery(self.barrier_async().wait())
    }

    /// Like [`barrier`](Self::barrier), but returns without waiting.
    pub fn barrier_async(&self) -> Pending {
        let catalog = self.catalog.lock();
        let without_rounds = catalog.entries().filter(|entry| !entry.spec.mode.has_rounds());
        // If the job waits for replacements, a replacement still sends the barriers of the setup.
        // They pass at once, unless its predecessor had not reached them.
        let is_awaited = catalog.position.is_catching_up && self.waits_for_replacements();
        let call = if catalog.is_behind_job() && !is_awaited {
            // The job passes this barrier without this worker, so make a call that does nothing.
            Call::Flush(Vec::new())
        } else {
            Call::Barrier(catalog.position())
        };
        self.call(call, without_rounds.map(|entry| &entry.turn))
    }

    /// Copies rank 0's `values` into every worker's `outs`.
    ///
    /// All workers must call this. It uses one round of the keys, which must be in `sync` mode.
    /// Keys that do not exist yet are created in that mode.
    pub fn broadcast<'a>(
        &self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<()> {
        let _name = CallName::set("broadcast");
        let keys = keys.into_keys();
        let values = values.into_arrays();
        let outs = outs.into_arrays();
        if values.len() != keys.len() || repeated(&keys).is_some() {
            invalid!("broadcast takes one value for each key");
        }
        // Check everything before creating any key, so that a refused call changes nothing.
        let mut new_keys = Vec::new();
        let mut new_values = Vec::new();
        for (position, (key, out)) in pair(&keys, &outs)?.enumerate() {
            let value = values[position % values.len()];
            let spec = self.catalog.lock().entry(key).ok().map(|entry| entry.spec.clone());
            if let Some(spec) = spec.as_ref().filter(|spec| spec.mode != Mode::Sync) {
                invalid!("key {key} is in {} mode, but broadcast needs sync", spec.mode);
            }
            let expected = spec.as_ref().map_or(value.layout(), |spec| &spec.layout);
            check_layout(key, expected, value.layout())?;
            check_layout(key, expected, out.layout())?;
            value.check_readable()?;
            if spec.is_none() && position < keys.len() {
                new_keys.push(key);
                new_values.push(value);
            }
        }
        self.init_with(new_keys, new_values, InitOptions::new().mode(Mode::Sync))?;
        let catalog = self.catalog.lock();
        let goes_by_rounds = catalog.goes_by_rounds();
        let is_behind_job = catalog.is_behind_job();
        drop(catalog);
        // A newcomer that is behind the job only pulls the keys, and must not do so before the
        // others have written them. So it joins this gather before its transfer, and the others
        // join after theirs.
        let meet = || self.gather(Offer::for_stage("broadcast"), Bytes::new()).map(drop);
        if goes_by_rounds && is_behind_job {
            meet()?;
        }
        let result = self.without_delivery(self.transfer().broadcast(keys, values, outs));
        if goes_by_rounds && !is_behind_job && !matches!(result, Err(Error::Interrupted)) {
            meet()?;
        }
        result
    }
}

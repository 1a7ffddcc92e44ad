//! What all workers call together: `barrier`, and on top of rounds, `broadcast` and `allreduce`.

use gradmill_common::device::Context;
use gradmill_common::key::{Key, Mode, Reduce};
use gradmill_common::ndarray::NDArray;
use gradmill_common::{Result, invalid};
use sha2::{Digest, Sha256};

use super::arguments::{check_layout, pair, repeated};
use super::{Arrays, InitOptions, Keys, Pending, Worker};
use crate::client::Call;

impl Worker {
    /// Waits for every worker that has not left. After it, a pull of an `async` or `stale` key
    /// sees all pushes that any worker made before it.
    pub fn barrier(&self) -> Result<()> {
        self.check_is_member()?;
        self.without_delivery(self.barrier_async().wait())
    }

    /// As [`barrier`](Self::barrier), without waiting.
    pub fn barrier_async(&self) -> Pending {
        let catalog = self.catalog.lock();
        let without_rounds = catalog.entries().filter(|entry| !entry.spec.mode.has_rounds());
        let call = if catalog.is_excused() {
            // The job passes this barrier without it, so the call only has to end.
            Call::Flush(Vec::new())
        } else {
            Call::Barrier(catalog.position())
        };
        self.call(call, without_rounds.map(|entry| &entry.turn))
    }

    /// Gives every worker rank 0's values. All workers call it, and it takes a round of the keys,
    /// which must be in `sync` mode. Keys that do not exist yet are created in that mode.
    pub fn broadcast<'a>(
        &self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<()> {
        let (keys, values, outs) = (keys.into_keys(), values.into_arrays(), outs.into_arrays());
        if values.len() != keys.len() || repeated(&keys).is_some() {
            invalid!("broadcast takes one value for each key");
        }
        // All is checked before any key is created, so that a refused call changes nothing.
        let (mut new_keys, mut new_values) = (Vec::new(), Vec::new());
        for (position, (key, out)) in pair(&keys, &outs)?.enumerate() {
            let value = values[position % values.len()];
            let spec = self.catalog.lock().entry(key).ok().map(|entry| entry.spec.clone());
            if let Some(spec) = spec.as_ref().filter(|spec| spec.mode != Mode::Sync) {
                invalid!("key {key} is in {} mode, but broadcast needs sync", spec.mode);
            }
            let expected = spec.as_ref().map_or(value.layout(), |spec| &spec.layout);
            check_layout(key, expected, value)?;
            check_layout(key, expected, out)?;
            value.check_readable()?;
            if spec.is_none() && position < keys.len() {
                new_keys.push(key);
                new_values.push(value);
            }
        }
        self.init_with(new_keys, new_values, InitOptions::new().mode(Mode::Sync))?;
        self.without_delivery(self.transfer().broadcast(keys, values, outs))
    }

    /// The sum or mean of every worker's `value`. It needs no key, and is never optimized.
    ///
    /// Workers must make these calls in the same order. A first round checks that their shapes,
    /// types and reductions agree, and the servers keep a buffer for each such combination.
    pub fn allreduce(&self, value: &NDArray, reduce: Reduce) -> Result<NDArray> {
        value.check_readable()?;
        if reduce == Reduce::Mean && !value.dtype().is_float() {
            invalid!("the mean needs a floating-point type, not {}", value.dtype());
        }
        let _turn = self.allreduce_turn.lock();
        if self.catalog.lock().is_excused() {
            return value.copy_to(Context::Cpu);
        }
        let signature = describe(value, reduce);
        let mine = hash(&signature) as i64;
        let totals =
            self.reduce_in(&NDArray::from_slice(&[1, mine], &[2])?, Reduce::Sum)?.read::<i64>()?;
        if totals[1] != totals[0].wrapping_mul(mine) {
            invalid!("this worker's allreduce is {signature}, but another worker's is not");
        }
        self.reduce_in(value, reduce)
    }

    fn reduce_in(&self, value: &NDArray, reduce: Reduce) -> Result<NDArray> {
        let key = Key::Scratch(hash(&describe(value, reduce)));
        if self.catalog.lock().entry(&key).is_err() {
            self.init_with(
                &key,
                value,
                InitOptions::new().mode(Mode::Sync).reduce(reduce).optimizer(None),
            )?;
        }
        let out = NDArray::empty(value.shape(), value.dtype())?;
        self.without_delivery(self.transfer().exact().pushpull(key, value, &out))?;
        Ok(out)
    }
}

fn describe(value: &NDArray, reduce: Reduce) -> String {
    format!("the {reduce:?} of {}", value.layout()).to_lowercase()
}

fn hash(signature: &str) -> u64 {
    Sha256::digest(signature).iter().fold(0, |hash, &byte| hash << 8 | u64::from(byte))
}

//! The options that all workers must share. Started by hand with others, they would deadlock, or
//! train on wrong shares.

use std::collections::BTreeMap;

use gradmill_common::ndarray::NDArray;
use gradmill_common::{Result, invalid};

use super::{Dataset, Options};
use crate::Worker;

const KEY: &str = "#transient-options";

/// A resumed run must share the first so many with its checkpoint too.
const LASTING: usize = 5;

pub(super) struct Agreed([(&'static str, i64); 9]);

impl Agreed {
    pub(super) fn reach(kv: &Worker, data: &Dataset, options: &Options) -> Result<Self> {
        let bits = |penalty: Option<f64>| penalty.map_or(-1, |x| x.to_bits() as i64);
        let mine = Self([
            ("--seed", options.seed as i64),
            ("--data", data.fingerprint() as i64),
            ("--model", options.model as i64),
            ("--l1", bits(options.l1)),
            ("--l2", bits(options.l2)),
            ("--epochs", options.epochs.into()),
            ("--checkpoint-every", options.checkpoint_every.unwrap_or(0) as i64),
            ("--parts", options.parts.unwrap_or(0).into()),
            ("--resume", options.resume.into()),
        ]);
        let mut pairs = mine.0.iter().zip(mine.publish(kv)?);
        if let Some(((name, _), _)) = pairs.find(|((_, own), first)| own != first) {
            invalid!(
                "its {name} differs from that of worker 0; start every worker with the same options"
            );
        }
        Ok(mine)
    }

    /// What a checkpoint records of them.
    pub(super) fn lasting(&self) -> BTreeMap<String, i64> {
        self.0[..LASTING].iter().map(|&(name, value)| (name.into(), value)).collect()
    }

    /// Returns those of worker 0.
    fn publish(&self, kv: &Worker) -> Result<Vec<i64>> {
        let values = NDArray::from_slice(&self.0.map(|(_, value)| value), &[self.0.len()])?;
        kv.broadcast(KEY, &values, &values)?;
        values.to_vec()
    }
}

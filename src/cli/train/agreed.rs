//! Checks that all workers have the same options. Workers that were started by hand with different
//! options would deadlock, or train on the wrong shares of the data.

use std::collections::BTreeMap;

use gradmill_common::ndarray::NDArray;
use gradmill_common::{Result, invalid};

use super::{Dataset, Options};
use crate::Worker;

/// The key through which worker 0 broadcasts its options. Checkpoints leave it out.
const KEY: &str = "#transient-options";

/// How many of the options, counted from the first, must also match those of a resumed checkpoint.
const CHECKPOINTED: usize = 5;

/// The options that all workers must share, each as its flag and its value encoded in an integer.
pub(super) struct AgreedOptions([(&'static str, i64); 9]);

impl AgreedOptions {
    /// Compares this worker's options with those of worker 0, and fails if any differs.
    pub(super) fn check(kv: &Worker, data: &Dataset, options: &Options) -> Result<Self> {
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
        for ((name, own), of_worker_0) in mine.0.iter().zip(mine.broadcast(kv)?) {
            if *own != of_worker_0 {
                invalid!(
                    "its {name} differs from that of worker 0; start every worker with the same options"
                );
            }
        }
        Ok(mine)
    }

    /// Returns the options that a checkpoint records.
    pub(super) fn for_checkpoint(&self) -> BTreeMap<String, i64> {
        self.0[..CHECKPOINTED].iter().map(|&(name, value)| (name.into(), value)).collect()
    }

    /// Broadcasts the values of worker 0's options, and returns them.
    fn broadcast(&self, kv: &Worker) -> Result<Vec<i64>> {
        let values = NDArray::from_slice(&self.0.map(|(_, value)| value), &[self.0.len()])?;
        kv.broadcast(KEY, &values, &values)?;
        values.to_vec()
    }
}

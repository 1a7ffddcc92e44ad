//! Saves and restores how far a training run has come.

use std::collections::BTreeMap;

use gradmill_common::{Error, Result, invalid};
use serde::{Deserialize, Serialize};

use crate::Worker;

/// The trainer's progress, which its checkpoints store as their `extra`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct ResumePoint {
    /// The number of completed rounds.
    pub(super) rounds: u64,
    /// The sum of all workers' losses in the current epoch so far.
    pub(super) loss: f64,
    /// The options that a resumed run must not change.
    pub(super) options: BTreeMap<String, i64>,
}

impl ResumePoint {
    pub(super) fn save(&self, kv: &Worker) -> Result<()> {
        let extra = serde_json::json!(self).to_string();
        kv.save(&format!("round-{}", self.rounds), extra.as_bytes())
    }

    /// Loads the latest checkpoint, and checks that it was saved with the same `options`. If there
    /// is no checkpoint, returns the start of training, so that the same command line works for the
    /// first run and for every restart.
    pub(super) fn load(kv: &Worker, options: &BTreeMap<String, i64>) -> Result<Self> {
        let point: Self = match kv.load("latest") {
            Err(Error::NoCheckpoint(_)) => Self::default(),
            extra => serde_json::from_slice(&extra?).map_err(|error| {
                Error::Checkpoint(format!("the latest checkpoint is not the trainer's: {error}"))
            })?,
        };
        let differs = |&(name, value): &(_, _)| options.get(name) != Some(value);
        if let Some((name, _)) = point.options.iter().find(differs) {
            invalid!(
                "its {name} differs from that of the checkpoint; resume with the same options"
            );
        }
        if kv.rank() == 0 && !kv.is_replacement() {
            tracing::info!("starting at round {}", point.rounds);
        }
        Ok(point)
    }
}

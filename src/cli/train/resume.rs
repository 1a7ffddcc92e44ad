//! Where a run stands in its checkpoints.

use std::collections::BTreeMap;

use gradmill_common::{Error, Result, invalid};
use serde::{Deserialize, Serialize};

use crate::Worker;

/// The `extra` of the trainer's checkpoints.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Position {
    /// How many are done.
    pub(super) rounds: u64,
    /// Of all workers, in the epoch so far.
    pub(super) loss: f64,
    /// Those that must stay the same.
    pub(super) options: BTreeMap<String, i64>,
}

impl Position {
    pub(super) fn save(&self, kv: &Worker) -> Result<()> {
        let extra = serde_json::json!(self).to_string();
        kv.save(&format!("round-{}", self.rounds), extra.as_bytes())
    }

    /// With no checkpoint it is the start, so that one command line serves for every attempt.
    pub(super) fn load(kv: &Worker, options: &BTreeMap<String, i64>) -> Result<Self> {
        let position: Self = match kv.load("latest") {
            Err(Error::NoCheckpoint(_)) => Self::default(),
            extra => serde_json::from_slice(&extra?).map_err(|error| {
                Error::Checkpoint(format!("the latest checkpoint is not the trainer's: {error}"))
            })?,
        };
        let differs = |&(name, value): &(_, _)| options.get(name) != Some(value);
        if let Some((name, _)) = position.options.iter().find(differs) {
            invalid!(
                "its {name} differs from that of the checkpoint; resume with the same options"
            );
        }
        if kv.rank() == 0 && !kv.is_replacement() {
            tracing::info!("starting at round {}", position.rounds);
        }
        Ok(position)
    }
}

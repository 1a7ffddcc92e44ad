//! What the buckets of a shard have in common.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use gradmill_common::liveness::OnWorkerLoss;
use gradmill_proto::data::Attendance;
use gradmill_proto::step::SeriesId;

use crate::budget::Budget;
use crate::events::Action;
use crate::meter::Meter;
use crate::versions::Holds;

/// The state that a shard lends to each call of a bucket, and where buckets queue their actions.
#[derive(Debug)]
pub(crate) struct Context {
    pub(crate) now: Instant,
    pub(crate) num_shards: u32,
    /// Whether gradients are added in the order of their ranks, and not as they arrive.
    pub(crate) deterministic: bool,
    pub(crate) on_worker_loss: OnWorkerLoss,
    /// By rank, which rounds wait for the worker.
    pub(crate) attendance: Vec<Attendance>,
    /// How many pieces of work have been handed out and have not reported yet.
    pub(crate) running: usize,
    /// By series, how many pieces of work have reports that have not taken effect yet.
    pub(crate) step_work: BTreeMap<SeriesId, usize>,
    pub(crate) holds: Holds,
    pub(crate) budget: Arc<Budget>,
    pub(crate) actions: Vec<Action>,
    pub(crate) meter: Meter,
}

impl Context {
    pub(crate) fn num_workers(&self) -> u32 {
        self.attendance.len() as u32
    }

    /// Whether any store has work of this series whose report has not taken effect yet.
    pub(crate) fn has_step_work(&self, series: SeriesId) -> bool {
        self.step_work.get(&series).is_some_and(|&count| count > 0)
    }
}

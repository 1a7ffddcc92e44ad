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

#[derive(Debug)]
pub(crate) struct Context {
    pub(crate) now: Instant,
    pub(crate) num_shards: u32,
    pub(crate) deterministic: bool,
    pub(crate) on_worker_loss: OnWorkerLoss,
    /// By rank.
    pub(crate) attendance: Vec<Attendance>,
    /// The pieces of work whose reports have yet to come.
    pub(crate) running: usize,
    /// Those of them that are for each series, until their reports have taken effect.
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
}

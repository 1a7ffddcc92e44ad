//! The progress of a step that has parts, and the reports by which the workers agree on it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use gradmill_common::node::NodeId;
use gradmill_common::{Error, Result, invalid};
use serde::{Deserialize, Serialize};

use super::dealing::{WorkerRecord, deal};
use crate::store::Worker;
use crate::store::gather::Offer;
use crate::store::payload::{decode, encode};

/// The job fails once this many workers have died on the same part.
const MAX_DEATHS: u8 = 3;

/// In each step in which a worker gets no part, its time per part is multiplied by this. A worker
/// that was too slow is thus tried again eventually.
const IDLE_DECAY: f64 = 0.97;

/// Figures by name. Each is summed over the parts of a step, in the order of the parts.
pub type Totals = BTreeMap<String, f64>;

/// A series' state for dealing parts.
#[derive(Debug, Default)]
pub(super) struct Dealing {
    pub(super) record: WorkerRecord,
    pub(super) step: Option<PartedStep>,
}

/// The progress of the latest step that has parts.
#[derive(Debug, Default)]
pub(super) struct PartedStep {
    pub(super) total: u32,
    /// The parts that each rank was given in the latest deal.
    assignment: BTreeMap<u32, Vec<u32>>,
    /// The parts of that deal that this worker has yet to start.
    pub(super) queue: VecDeque<u32>,
    pub(super) running: Option<(u32, Instant)>,
    /// This worker's parts, including the running one, each with its figures.
    pub(super) own: BTreeMap<u32, Totals>,
    /// The time that this worker has spent on its parts.
    pub(super) busy: Duration,
    /// Bytes that the worker which runs part 0 sends to all workers.
    pub(super) attachment: Bytes,
    /// For each part, how many workers were lost while it was dealt to them.
    deaths: BTreeMap<u32, u8>,
    /// Set once the shards have every part.
    pub(super) totals: Option<Totals>,
}

/// What a worker reports in each gather. In the payload, its attachment follows.
#[derive(Debug, Serialize, Deserialize)]
struct Report {
    record: WorkerRecord,
    /// The attempt in which the shards have this worker's parts.
    attempt: Option<u64>,
    /// This worker's parts with their figures. The figures are sent as bits, because JSON would not
    /// preserve every float.
    parts: BTreeMap<u32, BTreeMap<String, u64>>,
}

impl PartedStep {
    pub(super) fn new(total: u32) -> Self {
        Self { total, ..Self::default() }
    }

    /// Learns in a gather which parts the other workers have finished. If none is missing, this
    /// computes the totals. Otherwise it deals the missing parts.
    pub(super) fn exchange_reports(
        &mut self,
        worker: &Worker,
        record: &WorkerRecord,
        attempt: Option<u64>,
    ) -> Result<()> {
        let bits = |figures: &Totals| {
            figures.iter().map(|(name, value)| (name.clone(), value.to_bits())).collect()
        };
        let parts = self.own.iter().map(|(&part, figures)| (part, bits(figures))).collect();
        let own = encode(&Report { record: record.clone(), attempt, parts }, &self.attachment)?;
        let gathered =
            worker.gather(Offer::for_stage("parts").with_word(self.total.into()), own)?;
        if let Some(other) =
            gathered.entries.iter().find(|entry| entry.word != u64::from(self.total))
        {
            invalid!(
                "this step has {} parts here, but {} on worker {}",
                self.total,
                other.word,
                other.rank
            );
        }
        worker.num_workers.store(gathered.entries.len() as u32, Ordering::Relaxed);
        let mut reports = BTreeMap::<u32, (Report, Bytes)>::new();
        for (entry, payload) in gathered.payloads() {
            reports.insert(entry.rank, decode(&payload)?);
        }

        let held = BTreeMap::from_iter(reports.values().flat_map(|(report, _)| &report.parts));
        let missing = Vec::from_iter((0..self.total).filter(|part| !held.contains_key(part)));
        // After a retry, the shards may lack the parts of a worker that was lost after its report.
        let attempts = || reports.values().filter_map(|(report, _)| report.attempt);
        if missing.is_empty() && attempts().min() == attempts().max() {
            let mut totals = Totals::new();
            for (name, &bits) in held.into_values().flatten() {
                *totals.entry(name.clone()).or_default() += f64::from_bits(bits);
            }
            let first = reports.values().find(|(report, _)| report.parts.contains_key(&0));
            self.attachment = first.map(|(_, attachment)| attachment.clone()).unwrap_or_default();
            self.totals = Some(totals);
            return Ok(());
        }
        self.count_deaths(worker, |rank| !reports.contains_key(&rank))?;
        let records = Vec::from_iter(reports.values().map(|(report, _)| &report.record));
        let mut assignment = deal(&missing, &records);
        // If one more death on some part would fail the job, deal one part at a time, so that a
        // death is blamed on the right part.
        if self.deaths.values().any(|&deaths| deaths + 1 >= MAX_DEATHS) {
            for dealt in &mut assignment {
                dealt.truncate(1);
            }
        }
        self.assignment = reports.into_keys().zip(assignment).collect();
        self.queue = self.assignment.get(&worker.rank()).cloned().unwrap_or_default().into();
        Ok(())
    }

    /// Counts a death against each part that was dealt to a lost worker, and fails the job if a
    /// part is to blame for too many.
    fn count_deaths(&mut self, worker: &Worker, is_lost: impl Fn(u32) -> bool) -> Result<()> {
        for (&rank, dealt) in self.assignment.iter().filter(|(rank, _)| is_lost(**rank)) {
            for &part in dealt {
                let deaths = self.deaths.entry(part).or_default();
                *deaths += 1;
                if *deaths >= MAX_DEATHS && dealt.len() == 1 {
                    let reason = format!(
                        "{deaths} workers have died while they ran part {part} of this step"
                    );
                    return Err(worker
                        .blame(NodeId::worker(rank), reason)
                        .unwrap_or(Error::Closed));
                }
            }
        }
        Ok(())
    }

    /// Returns the new estimate of this worker's time for one part, given the estimate from
    /// `before` this step.
    pub(super) fn micros_per_part(&self, before: Option<u64>) -> Option<u64> {
        match (self.busy.as_micros() as u64).checked_div(self.own.len() as u64) {
            Some(now) => Some(before.map_or(now, |before| before.midpoint(now))),
            None => before.map(|before| (before as f64 * IDLE_DECAY) as u64),
        }
    }
}

//! The results of gathers that some worker may still ask for.

use std::collections::BTreeMap;

use bytes::Bytes;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_proto::job::JobView;
use gradmill_proto::journal::{EntryKind, Gathered};

/// The most memory that is spent on results for newcomers, not counting the latest result.
const MAX_KEPT_BYTES: usize = 64 << 20;

/// A rough size for one worker's entry in a result, and also for the result's own overhead.
const ENTRY_BYTES: usize = 128;

/// How many positions before the latest one keep their results. A replacement may go back by a
/// round, and its predecessor may have been a round behind the others.
const POSITIONS_KEPT: u64 = 2;

/// Identifies a gather by its position, and by its index among the gathers at that position.
pub(super) type GatherName = (u64, u64);

/// The results of completed gathers. Which of them are kept depends only on the sequence of
/// results, so a backup keeps the same ones as its primary.
#[derive(Debug, Default)]
pub(super) struct Results {
    /// The results of gathers outside any loop, which every newcomer will ask for.
    lasting: BTreeMap<GatherName, StoredResult>,
    /// The results of gathers inside a loop, which are dropped once no replacement could ask for
    /// them.
    passing: BTreeMap<GatherName, StoredResult>,
    /// The estimated size of all results that are kept.
    bytes: usize,
    /// The furthest gather in the script that has been completed.
    latest: Option<GatherName>,
}

#[derive(Debug)]
pub(super) struct StoredResult {
    pub(super) gathered: Gathered,
    payload: Bytes,
}

impl StoredResult {
    /// Returns the payload that the worker of this rank gets. In a private gather that is only its
    /// own payload or, if it offered none, the first one.
    pub(super) fn payload_for(&self, rank: u32) -> Bytes {
        if !self.gathered.is_private {
            return self.payload.clone();
        }
        let entries = &self.gathered.entries;
        let own = entries.iter().position(|entry| entry.rank == rank).unwrap_or(0);
        let mut rest = self.payload.clone();
        let mut payloads =
            entries.iter().map(|entry| rest.split_to(rest.len().min(entry.size as usize)));
        payloads.nth(own).unwrap_or_default()
    }

    fn bytes(&self) -> usize {
        self.payload.len() + (1 + self.gathered.entries.len()) * ENTRY_BYTES
    }
}

impl Results {
    pub(super) fn get(&self, name: GatherName) -> Option<&StoredResult> {
        self.lasting.get(&name).or(self.passing.get(&name))
    }

    /// Whether this gather has been completed, whether or not its result is kept.
    pub(super) fn is_over(&self, name: GatherName) -> bool {
        Some(name) <= self.latest
    }

    /// The kept results at `position`, in order. Lasting results are not included.
    pub(super) fn at(&self, position: u64) -> impl Iterator<Item = &StoredResult> {
        self.passing.range((position, 0)..=(position, u64::MAX)).map(|(_, kept)| kept)
    }

    /// Returns the index that the next gather at `position` will have.
    pub(super) fn next_index(&self, position: u64) -> u64 {
        match self.latest {
            Some((latest_position, index)) if latest_position == position => {
                index.saturating_add(1)
            }
            _ => 0,
        }
    }

    /// Stores the result of a gather, and drops older results that are too far behind or exceed the
    /// budget. Every member of this gather has had the earlier results, so only a newcomer could
    /// still want them, and a job that fails on a loss keeps none.
    pub(super) fn keep(&mut self, gathered: Gathered, payload: Bytes, job: &JobView) {
        let name = (gathered.position, gathered.index);
        let lasts = gathered.lasts;
        let budget = if job.on_worker_loss == OnWorkerLoss::Fail { 0 } else { MAX_KEPT_BYTES };
        if self.get(name).is_some() {
            return;
        }
        let is_behind = |(position, _): &GatherName| {
            gathered.position.saturating_sub(*position) > POSITIONS_KEPT
        };
        while !lasts
            && let Some(first) = self.passing.first_entry()
            && is_behind(first.key())
        {
            self.bytes -= first.remove().bytes();
        }
        // Lasting results are dropped last, and from the end, because every newcomer needs the
        // start of the setup first.
        while self.bytes > budget
            && let Some((_, kept)) = self.passing.pop_first().or_else(|| self.lasting.pop_last())
        {
            self.bytes -= kept.bytes();
        }
        let kept = StoredResult { gathered, payload };
        self.bytes += kept.bytes();
        self.latest = self.latest.max(Some(name));
        let results = if lasts { &mut self.lasting } else { &mut self.passing };
        results.insert(name, kept);
    }

    /// Returns a log entry for each kept result, in the order in which the gathers were completed.
    pub(super) fn entries(&self) -> impl Iterator<Item = (EntryKind, Bytes)> {
        let all = BTreeMap::from_iter(self.lasting.iter().chain(&self.passing));
        all.into_values()
            .map(|kept| (EntryKind::Result(kept.gathered.clone()), kept.payload.clone()))
    }
}

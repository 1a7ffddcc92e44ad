//! The results of gathers that some worker may still ask for.

use std::collections::BTreeMap;

use bytes::Bytes;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_proto::job::Job;
use gradmill_proto::journal::{EntryKind, Gathered};

/// The most that is kept for newcomers, beside the latest result.
const MOST_BYTES: usize = 64 << 20;

/// About what one worker's entry takes, and what a result takes with none.
const ENTRY_BYTES: usize = 128;

/// A replacement may go back by a round, and its predecessor may have been a round behind the others.
const POSITIONS_KEPT: u64 = 2;

/// The position of a gather, and its index there.
pub(super) type Name = (u64, u64);

/// What it keeps depends only on the results that it has been given, so a backup keeps the same.
#[derive(Debug, Default)]
pub(super) struct Results {
    /// Those from outside any loop, and the others.
    lasting: BTreeMap<Name, Kept>,
    passing: BTreeMap<Name, Kept>,
    bytes: usize,
    latest: Option<Name>,
}

#[derive(Debug)]
pub(super) struct Kept {
    pub(super) gathered: Gathered,
    payload: Bytes,
}

impl Kept {
    /// What the worker of this rank gets.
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
    pub(super) fn get(&self, name: Name) -> Option<&Kept> {
        self.lasting.get(&name).or(self.passing.get(&name))
    }

    /// Whether this gather has been completed, whether or not its result is kept.
    pub(super) fn is_over(&self, name: Name) -> bool {
        Some(name) <= self.latest
    }

    pub(super) fn at(&self, position: u64) -> impl Iterator<Item = &Kept> {
        self.passing.range((position, 0)..=(position, u64::MAX)).map(|(_, kept)| kept)
    }

    /// That of the next gather at a position.
    pub(super) fn next_index(&self, position: u64) -> u64 {
        let latest = self.latest.filter(|(at, _)| *at == position);
        latest.map_or(0, |(_, index)| index.saturating_add(1))
    }

    /// Every member of a gather has had the results before it, so only a newcomer can want those.
    pub(super) fn keep(&mut self, gathered: Gathered, payload: Bytes, job: &Job) {
        let (name, lasts) = ((gathered.position, gathered.index), gathered.lasts);
        let budget = if job.on_worker_loss == OnWorkerLoss::Fail { 0 } else { MOST_BYTES };
        if self.get(name).is_some() {
            return;
        }
        let is_behind = |(position, _): &Name| name.0.saturating_sub(*position) > POSITIONS_KEPT;
        while let Some(first) =
            self.passing.first_entry().filter(|at| !lasts && is_behind(at.key()))
        {
            self.bytes -= first.remove().bytes();
        }
        // The start of the setup is what every newcomer needs first.
        while self.bytes > budget
            && let Some((_, kept)) = self.passing.pop_first().or_else(|| self.lasting.pop_last())
        {
            self.bytes -= kept.bytes();
        }
        let kept = Kept { gathered, payload };
        (self.bytes, self.latest) = (self.bytes + kept.bytes(), self.latest.max(Some(name)));
        if lasts { &mut self.lasting } else { &mut self.passing }.insert(name, kept);
    }

    /// In the order in which they were completed.
    pub(super) fn entries(&self) -> impl Iterator<Item = (EntryKind, Bytes)> {
        let all = BTreeMap::from_iter(self.lasting.iter().chain(&self.passing));
        all.into_values()
            .map(|kept| (EntryKind::Result(kept.gathered.clone()), kept.payload.clone()))
    }
}

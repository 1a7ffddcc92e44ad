//! The logs to all of a primary's backups, and the results and replies that wait for them.

use std::collections::VecDeque;
use std::time::Instant;

use gradmill_proto::data::{BucketId, Peer, Reply};
use gradmill_proto::job::LogId;
use gradmill_proto::log::Entry;
use smallvec::SmallVec;

use super::Log;
use crate::events::Action;
use crate::work::Computed;

/// A result or reply that must not take effect until every backup has all earlier entries.
#[derive(Debug)]
pub(crate) enum DeferredOutput {
    Computed(BucketId, Computed),
    Reply(Peer, Reply),
}

#[derive(Debug)]
struct WaitingOutput {
    deferred: DeferredOutput,
    since: Instant,
    /// For each log, how many entries the backup must have confirmed.
    entries: SmallVec<[(LogId, u64); 2]>,
}

/// A primary's logs. A shard has at most one backup, and one more while it moves.
#[derive(Debug, Default)]
pub(crate) struct Logs {
    pub(crate) open: Vec<Log>,
    waiting: VecDeque<WaitingOutput>,
}

impl Logs {
    /// Returns the log to the backup of this rank.
    pub(crate) fn get_mut(&mut self, backup: u32) -> Option<&mut Log> {
        self.open.iter_mut().find(|log| log.id.backup == backup)
    }

    pub(crate) fn append(&mut self, entry: &Entry, actions: &mut Vec<Action>) {
        for log in &mut self.open {
            log.append(entry.clone(), actions);
        }
    }

    /// Queues `deferred` behind the entries so far, or returns it if there is nothing to wait for.
    pub(crate) fn defer(
        &mut self,
        now: Instant,
        deferred: DeferredOutput,
    ) -> Option<DeferredOutput> {
        if self.open.is_empty() && self.waiting.is_empty() {
            return Some(deferred);
        }
        let entries = self.open.iter().map(|log| (log.id, log.end())).collect();
        self.waiting.push_back(WaitingOutput { deferred, since: now, entries });
        None
    }

    /// Takes the oldest deferred item, if it need not wait any more.
    pub(crate) fn take_ready(&mut self) -> Option<DeferredOutput> {
        let is_ready = self.awaited().is_none();
        self.waiting.pop_front_if(|_| is_ready).map(|waiting| waiting.deferred)
    }

    /// Returns a log that the oldest deferred item waits for, and since when that item has waited.
    pub(crate) fn awaited(&self) -> Option<(&Log, Instant)> {
        let WaitingOutput { entries, since, .. } = self.waiting.front()?;
        let is_behind =
            |log: &&Log| entries.iter().any(|&(id, count)| id == log.id && log.confirmed < count);
        Some((self.open.iter().find(is_behind)?, *since))
    }

    /// The results of a bucket that have yet to be committed.
    pub(crate) fn uncommitted(&self, bucket: BucketId) -> impl Iterator<Item = &Computed> {
        self.waiting.iter().filter_map(move |waiting| match &waiting.deferred {
            DeferredOutput::Computed(id, computed) if *id == bucket => Some(computed),
            _ => None,
        })
    }

    /// Whether every backup has every entry, and nothing waits.
    pub(crate) fn are_confirmed(&self) -> bool {
        self.waiting.is_empty() && self.open.iter().all(Log::is_confirmed)
    }

    /// Whether any backup has yet to get a copy of something.
    pub(crate) fn are_copying(&self) -> bool {
        !self.open.iter().all(|log| log.copying.is_done())
    }
}

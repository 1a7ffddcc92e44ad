//! The logs to all of a primary's backups, and what waits for those.

use std::collections::VecDeque;
use std::time::Instant;

use gradmill_proto::data::{BucketId, Peer, Reply};
use gradmill_proto::job::LogId;
use gradmill_proto::log::Entry;
use smallvec::SmallVec;

use super::Log;
use crate::events::Action;
use crate::work::Computed;

/// Something that must not be seen before every backup has all that came before it.
#[derive(Debug)]
pub(crate) enum Deferred {
    Computed(BucketId, Computed),
    Reply(Peer, Reply),
}

#[derive(Debug)]
struct Waiting {
    deferred: Deferred,
    since: Instant,
    /// How many entries of each log it waits for.
    entries: SmallVec<[(LogId, u64); 2]>,
}

/// A shard has one backup at most, and one more while it moves.
#[derive(Debug, Default)]
pub(crate) struct Logs {
    pub(crate) open: Vec<Log>,
    waiting: VecDeque<Waiting>,
}

impl Logs {
    pub(crate) fn to(&mut self, backup: u32) -> Option<&mut Log> {
        self.open.iter_mut().find(|log| log.id.backup == backup)
    }

    pub(crate) fn append(&mut self, entry: &Entry, actions: &mut Vec<Action>) {
        self.open.iter_mut().for_each(|log| log.append(entry.clone(), actions));
    }

    /// Gives it back if there is nothing to wait for.
    pub(crate) fn defer(&mut self, now: Instant, deferred: Deferred) -> Option<Deferred> {
        if self.open.is_empty() && self.waiting.is_empty() {
            return Some(deferred);
        }
        let entries = self.open.iter().map(|log| (log.id, log.end())).collect();
        self.waiting.push_back(Waiting { deferred, since: now, entries });
        None
    }

    /// The oldest thing that need not wait any more.
    pub(crate) fn take_ready(&mut self) -> Option<Deferred> {
        let is_ready = self.awaited().is_none();
        self.waiting.pop_front_if(|_| is_ready).map(|waiting| waiting.deferred)
    }

    /// A log that something waits for, and since when.
    pub(crate) fn awaited(&self) -> Option<(&Log, Instant)> {
        let Waiting { entries, since, .. } = self.waiting.front()?;
        let is_behind =
            |log: &&Log| entries.iter().any(|&(id, count)| id == log.id && log.confirmed < count);
        Some((self.open.iter().find(is_behind)?, *since))
    }

    /// The results of a bucket that have yet to be committed.
    pub(crate) fn uncommitted(&self, bucket: BucketId) -> impl Iterator<Item = &Computed> {
        self.waiting.iter().filter_map(move |waiting| match &waiting.deferred {
            Deferred::Computed(id, computed) if *id == bucket => Some(computed),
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

//! What a primary does for its backups: it logs each result, and copies what a backup lacks.

use std::time::Instant;

use bytes::Bytes;
use gradmill_net::Reachability;
use gradmill_proto::control::SchedulerRequest;
use gradmill_proto::data::{BucketId, Outcome, Peer, Sender};
use gradmill_proto::job::{Backup, LogId};
use gradmill_proto::log::{Entry, EntryKind, Payload};

use super::Shard;
use super::journal::journal_entry;
use crate::bucket::Bucket;
use crate::events::Action;
use crate::pending::PendingRequest;
use crate::replication::{CopyProgress, DeferredOutput, Log};
use crate::work::{Computed, Report, Work};

/// A worker's rank, the number of its command, and the command's result.
pub(super) type CommandResult = (u32, u64, Result<Bytes, String>);

impl Shard {
    /// Opens a log to each of these `backups`, and closes all other logs. Results that waited only
    /// for a closed log are committed.
    pub(super) fn set_backups(&mut self, backups: &[Backup]) {
        let wanted = Vec::from_iter(backups.iter().map(|backup| self.replicas().log_to(backup)));
        for log in self.logs.open.extract_if(.., |log| !wanted.contains(&log.id)) {
            self.context.actions.push(Action::DialBackup(log.id.backup, None));
        }
        for (id, backup) in wanted.into_iter().zip(backups) {
            match self.logs.get_mut(id.backup) {
                // A scheduler that has restarted may have forgotten that the backup is whole.
                Some(log) => log.copying.must_report = !backup.is_whole,
                None => self.open_log(id, backup.is_whole),
            }
        }
        self.resources.set_has_backup(!backups.is_empty());
        self.release_ready();
    }

    /// Dials a backup and starts its log. Unless the backup `is_whole`, every bucket is queued to
    /// be copied.
    fn open_log(&mut self, id: LogId, is_whole: bool) {
        let each_key = |bucket: &Bucket| {
            let first = bucket.id();
            (0..bucket.num_keys()).map(move |offset| BucketId { key: first.key + offset, ..first })
        };
        // A bucket that is still being created needs no copy, as its creation will be in the log.
        let is_created = |bucket: &&Bucket| {
            let is_creation = |each: &Computed| matches!(each, Computed::Created(Ok(_)));
            bucket.exists() || self.logs.uncommitted(bucket.id()).any(is_creation)
        };
        let copying = if is_whole {
            CopyProgress::default()
        } else {
            CopyProgress::for_empty_backup(
                self.buckets.iter().filter(is_created).flat_map(each_key).collect(),
            )
        };
        let backup =
            Reachability::new(&self.job, id.backup, self.context.now).with_doubled_timeout();
        let sender = Sender {
            job: self.job.id,
            term: id.term,
            shard: self.number,
            peer: Peer::Primary,
            incarnation: self.job.servers[self.job.rank as usize].incarnation,
        };
        self.act(Action::DialBackup(id.backup, Some((backup.address.clone(), sender))));
        let mut log = Log::new(id, backup, copying);
        for (&id, series) in &self.series {
            log.append(self.progress_entry(id), &mut self.context.actions);
            for entry in &series.open.logged_parts {
                log.append(entry.clone(), &mut self.context.actions);
            }
        }
        for entry in self.journal.entries().filter(|_| !is_whole).map(journal_entry) {
            log.append(entry, &mut self.context.actions);
        }
        log.end_preamble();
        self.logs.open.push(log);
    }

    /// Logs a result, or holds it back to keep the log in order.
    ///
    /// A copy is sent with the bucket's counters, so it must wait until the bucket's earlier
    /// results have been committed. Later results wait behind it.
    pub(super) fn replicate(&mut self, id: BucketId, report: Report) {
        let is_early = || {
            matches!(report.computed, Computed::Copied { .. })
                && self.logs.uncommitted(id).next().is_some()
        };
        if let Some(later) = self.behind_copies.get_mut(&id) {
            later.push(report);
        } else if is_early() {
            self.behind_copies.insert(id, vec![report]);
        } else {
            self.log_result(id, report);
        }
    }

    /// Appends a result's entries to the logs, and commits the result once the backups have them.
    fn log_result(&mut self, id: BucketId, mut report: Report) {
        let bucket = self.buckets.get(id);
        let actions = &mut self.context.actions;
        let entries = match bucket {
            Some(bucket) if !self.logs.open.is_empty() => bucket.log_entries(&mut report),
            _ => Vec::new(),
        };
        for log in &mut self.logs.open {
            match report.computed {
                Computed::Copied { log: other, .. } if other != log.id => continue,
                Computed::Copied { .. } if log.copying.unknown.remove(&id) => {
                    if let Some(entry) = bucket.and_then(|bucket| bucket.creation_entry(None)) {
                        log.append(entry, actions);
                    }
                }
                Computed::Loaded(_) => {
                    log.copying.loaded(id);
                    self.after_load.get_or_insert_default();
                }
                _ => {}
            }
            if !log.copying.unknown.contains(&id) {
                for entry in &entries {
                    log.append(entry.clone(), actions);
                }
            }
        }
        self.defer(DeferredOutput::Computed(id, report.computed));
    }

    /// Removes a bucket, and answers the worker once the backups have heard of that.
    pub(super) fn remove(&mut self, bucket: BucketId, rank: u32, pending: PendingRequest) {
        self.buckets.remove(bucket);
        let entry = Entry { bucket, keys: 1, kind: EntryKind::Remove, payload: Payload::default() };
        self.logs.append(&entry, &mut self.context.actions);
        self.defer(DeferredOutput::Reply(
            Peer::Worker(rank),
            pending.reply(bucket, 1, Outcome::Done, None),
        ));
    }

    /// Takes the result of a command. After a load, the answer waits until the backups have the
    /// loaded state.
    pub(super) fn command_finished(
        &mut self,
        worker: u32,
        sequence: u64,
        result: Result<Bytes, String>,
    ) {
        match &mut self.after_load {
            Some(waiting) => waiting.push((worker, sequence, result)),
            None => self.answer_command(worker, sequence, result),
        }
    }

    /// Takes a backup's confirmation of the entries before `next`.
    pub(super) fn logged(&mut self, id: LogId, next: u64) {
        if let Some(log) = self.logs.get_mut(id.backup).filter(|log| log.id == id) {
            log.confirm(next);
            self.release_ready();
        }
    }

    /// Starts as many copies as there is room for, and tells the scheduler when a backup has become
    /// whole.
    pub(super) fn advance_copies(&mut self) {
        for index in 0..self.logs.open.len() {
            while let Some((id, rows)) = self.logs.open[index].copying.peek()
                && self.split(self.buckets.holding(id).map(Bucket::id))
            {
                let log = &mut self.logs.open[index];
                let bucket = self.buckets.get(id);
                log.copying.pop(bucket.is_some());
                if let Some(bucket) = bucket {
                    bucket.compute(Work::Copy { log: log.id, rows }, &mut self.context);
                }
            }
        }
        if self.logs.are_copying() {
            return;
        }
        for (worker, sequence, result) in self.after_load.take().into_iter().flatten() {
            self.answer_command(worker, sequence, result);
        }
        // The report waits for running commands, because a load could still change the stores.
        let must_report = |log: &&mut Log| log.copying.must_report && log.has_preamble();
        if let Some(log) =
            self.logs.open.iter_mut().find(must_report).filter(|_| self.running_commands == 0)
        {
            log.copying.must_report = false;
            let log = log.id;
            self.ask(SchedulerRequest::Copied { shard: self.number, log });
        }
    }

    /// Reports backups that have been unreachable for too long to the scheduler.
    pub(super) fn watch_backups(&mut self, now: Instant) {
        let node = self.node();
        let suspect = |Log { backup, .. }: &mut Log| {
            Some(SchedulerRequest::Suspect {
                cause: backup.give_up(now, node)?,
                incarnation: backup.incarnation,
            })
        };
        for request in Vec::from_iter(self.logs.open.iter_mut().filter_map(suspect)) {
            self.ask(request);
        }
    }

    /// Lets a result or reply take effect once every backup has all entries so far.
    pub(super) fn defer(&mut self, deferred: DeferredOutput) {
        match self.logs.defer(self.context.now, deferred) {
            Some(ready) => self.release(ready),
            None => self.release_ready(),
        }
    }

    fn release_ready(&mut self) {
        while let Some(deferred) = self.logs.take_ready() {
            self.release(deferred);
        }
        while let Some(&id) =
            self.behind_copies.keys().find(|&&id| self.logs.uncommitted(id).next().is_none())
        {
            for report in self.behind_copies.remove(&id).unwrap_or_default() {
                self.replicate(id, report);
            }
        }
    }

    fn release(&mut self, deferred: DeferredOutput) {
        match deferred {
            DeferredOutput::Computed(id, Computed::Copied { log: to, rest, .. }) => {
                if let Some(log) = self.logs.get_mut(to.backup).filter(|log| log.id == to) {
                    log.copying.confirmed(id, rest);
                }
            }
            DeferredOutput::Computed(id, computed) => self.commit(id, computed),
            DeferredOutput::Reply(peer, reply) => self.act(Action::Reply(peer, reply)),
        }
    }
}

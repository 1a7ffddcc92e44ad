//! What a primary does for its backup: it logs each result, and copies what the backup lacks.

use std::time::Instant;

use bytes::Bytes;
use gradmill_net::Reach;
use gradmill_proto::control::Ask;
use gradmill_proto::data::{BucketId, Outcome, Peer, Sender};
use gradmill_proto::log::{Entry, EntryKind, Payload};

use super::Shard;
use crate::bucket::{Asked, Bucket};
use crate::events::Action;
use crate::replication::{Commanded, Copying, Deferred, Log};
use crate::work::{Computed, Report, Work};

impl Shard {
    pub(super) fn open_log(&mut self) {
        let replicas = self.replicas();
        let Some(backup) = replicas.backup else { return };
        let each_key = |bucket: &Bucket| {
            let first = bucket.id();
            (0..bucket.num_keys()).map(move |offset| BucketId { key: first.key + offset, ..first })
        };
        let copying = match replicas.is_protected {
            true => Copying::default(),
            false => Copying::of_all(
                self.buckets.iter().filter(|bucket| bucket.exists()).flat_map(each_key).collect(),
            ),
        };
        let backup = Reach::new(&self.job, backup, self.context.now).twice_as_patient();
        let sender = Sender {
            job: self.job.id,
            term: replicas.term,
            shard: self.number,
            peer: Peer::Primary,
            incarnation: self.job.servers[self.job.rank as usize].incarnation,
        };
        self.act(Action::DialBackup(Some((backup.address.clone(), sender))));
        self.log = Some(Log::new(replicas.term, backup, copying));
        Vec::from_iter(self.series.keys().copied())
            .into_iter()
            .for_each(|series| self.log_standing(series));
    }

    /// The scheduler has dropped the backup, or it has all: what waited for it is committed.
    pub(super) fn close_log(&mut self) {
        let Some(mut log) = self.log.take() else { return };
        self.act(Action::DialBackup(None));
        let commands = log.copying.after_load.take();
        log.into_deferred().for_each(|deferred| self.release(deferred));
        self.answer_commands(commands);
    }

    pub(super) fn replicate(&mut self, id: BucketId, mut report: Report) {
        let Some(log) = &mut self.log else { return self.commit(id, report.computed) };
        let (bucket, actions) = (self.buckets.get(id), &mut self.context.actions);
        match report.computed {
            Computed::Copied { term, .. } if term != log.term => return,
            // All its earlier results are committed, so its counters are those of this copy.
            Computed::Copied { .. } if log.copying.unknown.remove(&id) => {
                if let Some(entry) = bucket.and_then(|bucket| bucket.creation(None)) {
                    log.append(entry, actions);
                }
            }
            Computed::Loaded(_) => log.copying.loaded(id),
            _ => {}
        }
        if log.copying.unknown.contains(&id) {
            return self.commit(id, report.computed);
        }
        for entry in bucket.map(|bucket| bucket.record(&mut report)).unwrap_or_default() {
            log.append(entry, actions);
        }
        self.defer(Deferred::Computed(id, report.computed));
    }

    pub(super) fn remove(&mut self, bucket: BucketId, rank: u32, asked: Asked) {
        self.buckets.remove(bucket);
        if let Some(log) = &mut self.log {
            let entry =
                Entry { bucket, keys: 1, kind: EntryKind::Remove, payload: Payload::default() };
            log.append(entry, &mut self.context.actions);
        }
        self.defer(Deferred::Reply(
            Peer::Worker(rank),
            asked.reply(bucket, 1, Outcome::Done, None),
        ));
    }

    pub(super) fn commanded(&mut self, worker: u32, sequence: u64, result: Result<Bytes, String>) {
        match self.log.as_mut().and_then(|log| log.copying.after_load.as_mut()) {
            Some(waiting) => waiting.push((worker, sequence, result)),
            None => self.answer_command(worker, sequence, result),
        }
    }

    pub(super) fn logged(&mut self, term: u64, next: u64) {
        if let Some(log) = self.log.as_mut().filter(|log| log.term == term) {
            log.confirm(next);
            self.release_ready();
        }
    }

    /// Starts what copies it may. Returns whether the backup has just become whole.
    pub(super) fn copy_on(&mut self) -> bool {
        while let Some((id, rows)) = self.log.as_ref().and_then(|log| log.copying.next())
            && self.split(self.buckets.holding(id).map(Bucket::id))
            && let Some(Log { copying, term, .. }) = &mut self.log
        {
            let bucket = self.buckets.get(id);
            copying.pass(bucket.is_some());
            if let Some(bucket) = bucket {
                bucket.compute(Work::Copy { term: *term, rows }, &mut self.context);
            }
        }
        let Some(Log { copying, .. }) = self.log.as_mut().filter(|log| log.copying.is_done())
        else {
            return false;
        };
        let commands = copying.after_load.take();
        self.answer_commands(commands);
        // An order that is being carried out could still change the stores.
        self.commands == 0
            && self.log.as_mut().is_some_and(|log| std::mem::take(&mut log.copying.is_owed))
    }

    pub(crate) fn watch_backup(&mut self, now: Instant) {
        let node = self.node();
        if let Some(Log { backup, .. }) = &mut self.log
            && let Some(cause) = backup.give_up(now, node)
        {
            let incarnation = backup.incarnation;
            self.ask(Ask::Suspect { incarnation, cause });
        }
    }

    fn answer_commands(&mut self, commands: Option<Vec<Commanded>>) {
        for (worker, sequence, result) in commands.into_iter().flatten() {
            self.answer_command(worker, sequence, result);
        }
    }

    pub(super) fn defer(&mut self, deferred: Deferred) {
        match &mut self.log {
            Some(log) => log.defer(self.context.now, deferred),
            None => self.release(deferred),
        }
        self.release_ready();
    }

    fn release_ready(&mut self) {
        while let Some(deferred) = self.log.as_mut().and_then(Log::take_ready) {
            self.release(deferred);
        }
    }

    fn release(&mut self, deferred: Deferred) {
        match deferred {
            Deferred::Computed(id, Computed::Copied { rest, .. }) => {
                if let Some(log) = &mut self.log {
                    log.copying.confirmed(id, rest);
                }
            }
            Deferred::Computed(id, computed) => self.commit(id, computed),
            Deferred::Reply(peer, reply) => self.act(Action::Reply(peer, reply)),
        }
    }
}

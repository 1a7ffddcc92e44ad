//! A backup applies its primary's log. It keeps each key in a bucket of its own, however the
//! primary groups them.

use gradmill_proto::data::{BucketId, Peer, Reply, Request};
use gradmill_proto::job::LogId;
use gradmill_proto::log::{Entry, EntryKind, Payload, StepEntry};

use super::Shard;
use super::phase::Phase;
use crate::bucket::Bucket;
use crate::events::Action;
use crate::work::Computed;

/// A backup confirms an entry on arrival, so that no round waits for the backup's arithmetic. It
/// stops confirming while more than this many pieces of work are unfinished, which bounds the
/// memory that a slow backup holds.
const MAX_LAG: usize = 32;

impl Shard {
    pub(super) fn receive_log(&mut self, request: Request) {
        let Request::Log { term, sequence, entry } = request else { return };
        if !self.is_backup_in(term) {
            return;
        }
        self.inbox.receive(sequence, *entry);
        while let Some(entry) = self.inbox.take() {
            let bucket = entry.bucket;
            if let Err(reason) = self.follow(entry) {
                return self.cannot_follow(bucket, reason);
            }
        }
    }

    pub(super) fn is_backup_in(&self, term: u64) -> bool {
        self.phase == Phase::Following && self.followed_log().is_some_and(|log| log.term == term)
    }

    /// The log that this server receives, if the shard map makes it a backup.
    pub(super) fn followed_log(&self) -> Option<LogId> {
        let replicas = self.replicas();
        Some(replicas.log_to(replicas.backup_on(self.job.rank)?))
    }

    /// Tells the primary how many entries have arrived, unless the backup lags too far.
    pub(super) fn confirm(&mut self) {
        if self.context.running <= MAX_LAG
            && let Some(LogId { term, .. }) = self.followed_log()
            && let Some(next) = self.inbox.confirm()
        {
            self.act(Action::Reply(Peer::Primary, Reply::Logged { term, next }));
        }
    }

    /// Takes the result of work that a log entry has started.
    pub(super) fn followed(&mut self, id: BucketId, computed: Computed) {
        if let Computed::Step(series, _) = computed {
            self.count_step_work(series);
        }
        if let Some(bucket) = self.buckets.get_mut(id)
            && let Err(reason) = bucket.followed(computed, &mut self.context)
        {
            self.cannot_follow(id, reason);
        }
    }

    /// Applies one log entry. An entry about several keys is cut into one for each key.
    fn follow(
        &mut self,
        Entry { bucket: first, keys, kind, mut payload }: Entry,
    ) -> Result<(), String> {
        const UNKNOWN: &str = "it was never created";
        match kind {
            EntryKind::Step(series, StepEntry::Progress(progress)) => {
                self.follow_progress(series, progress)
            }
            EntryKind::Step(series, StepEntry::Parts(_)) => {
                let entry = Entry { bucket: first, keys, kind, payload };
                self.series.entry(series).or_default().open.logged_parts.push(entry);
            }
            EntryKind::Round { .. } | EntryKind::Step(..) if keys > 1 => {
                for id in self.buckets.covering(first, keys).ok_or(UNKNOWN)? {
                    let bytes =
                        self.buckets.get(id).ok_or(UNKNOWN)?.sum_bytes().min(payload.values.len());
                    let payload =
                        Payload { values: payload.values.split_to(bytes), ..Payload::default() };
                    self.follow(Entry { bucket: id, keys: 1, kind: kind.clone(), payload })?;
                }
            }
            EntryKind::Step(series, _) => {
                let bucket = self.buckets.get_mut(first).ok_or(UNKNOWN)?;
                bucket.follow(kind, payload, &mut self.context)?;
                let listed = &mut self.series.entry(series).or_default().open.buckets;
                if bucket.open_steps().any(|open| open == series) {
                    listed.insert(first);
                } else {
                    listed.remove(&first);
                }
            }
            EntryKind::Journal(kind) => self.journal.follow(kind, &payload.values, &self.job),
            EntryKind::Remove => self.forget(first),
            EntryKind::Create { spec, state_slots, counters } => {
                self.forget(first);
                let mut bucket = self.create(first, spec, payload.values, state_slots)?;
                bucket.restore_counters(counters, &self.context);
                self.buckets.insert(bucket);
            }
            kind => {
                let bucket = self.buckets.get_mut(first).ok_or(UNKNOWN)?;
                bucket.follow(kind, payload, &mut self.context)?
            }
        }
        Ok(())
    }

    fn forget(&mut self, id: BucketId) {
        for series in self.buckets.remove(id).iter().flat_map(Bucket::open_steps) {
            self.series.entry(series).or_default().open.buckets.remove(&id);
        }
    }

    /// Fails the server, because a copy that has missed an entry must never serve.
    fn cannot_follow(&mut self, id: BucketId, reason: String) {
        let key = self
            .buckets
            .get(id)
            .map_or(String::new(), |bucket| format!(" of key {}", bucket.spec().key));
        self.phase = Phase::Broken;
        self.abort(format!("it cannot keep the backup of bucket {}{key}: {reason}", id.index));
    }
}

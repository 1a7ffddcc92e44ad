//! When a shard joins the buckets of small keys, and when it splits them.

use gradmill_proto::data::BucketId;

use super::Shard;
use super::phase::Phase;
use crate::bucket::Bucket;

impl Shard {
    /// Joins these buckets, which have consecutive keys, if that can be done now. Returns whether
    /// they were joined.
    pub(super) fn join(&mut self, ids: &[BucketId]) -> bool {
        // Checkpoints and copies to the backup work on single keys.
        let is_copying = self.logs.are_copying();
        if self.running_commands > 0 || is_copying {
            return false;
        }
        let parts = Vec::from_iter(ids.iter().filter_map(|&id| self.buckets.get(id)));
        let Some(joined) = Bucket::join(&parts, &self.context) else { return false };
        for &id in ids {
            self.buckets.remove(id);
        }
        self.buckets.insert(joined);
        // The pools have kept the small blocks of the separate keys, which will not be needed
        // again.
        self.resources.host.values.release_all();
        self.resources.host.private.release_all();
        true
    }

    /// Splits these buckets into single keys, now or as soon as their stores are idle. Returns
    /// whether all have been split.
    pub(super) fn split(&mut self, ids: impl IntoIterator<Item = BucketId>) -> bool {
        let mut is_done = true;
        for id in ids {
            let Some(bucket) = self.buckets.get_mut(id).filter(|bucket| bucket.num_keys() > 1)
            else {
                continue;
            };
            bucket.must_split = true;
            self.splitting.insert(id);
            is_done &= self.try_to_split(id);
        }
        is_done
    }

    /// Calls [`split`](Self::split) on every bucket of several keys.
    pub(super) fn split_all(&mut self) -> bool {
        self.split(Vec::from_iter(
            self.buckets.iter().filter(|bucket| bucket.num_keys() > 1).map(Bucket::id),
        ))
    }

    /// Splits the buckets that have become idle, and retries the postponed requests.
    pub(super) fn finish_splits(&mut self) {
        if self.splitting.is_empty() && self.postponed.is_empty() {
            return;
        }
        let waiting = self.splitting.len();
        self.split(self.splitting.clone());
        if self.splitting.len() < waiting || waiting == 0 {
            for (rank, request) in std::mem::take(&mut self.postponed) {
                self.request(rank, request);
            }
        }
    }

    fn try_to_split(&mut self, id: BucketId) -> bool {
        let Some(bucket) =
            self.buckets.get(id).filter(|bucket| bucket.can_split() && self.phase != Phase::Broken)
        else {
            return false;
        };
        match bucket.split(&mut self.context) {
            Ok(parts) => {
                let series = Vec::from_iter(bucket.open_steps());
                self.note_split(id, &series, parts.iter().map(Bucket::id));
                self.splitting.remove(&id);
                for part in parts {
                    let part = self.buckets.insert(part);
                    if self.phase == Phase::Serving {
                        part.reconsider(&mut self.context);
                    }
                }
                true
            }
            Err(error) => {
                let reason =
                    format!("it cannot split the bucket of key {}: {error}", bucket.spec().key);
                self.phase = Phase::Broken;
                self.abort(reason);
                false
            }
        }
    }
}

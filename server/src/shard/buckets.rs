//! A shard's buckets, found by any of their keys.

use std::collections::BTreeMap;
use std::ops::Range;

use gradmill_proto::data::{BucketId, KeyId};

use crate::bucket::Bucket;

#[derive(Debug, Default)]
pub(super) struct Buckets(BTreeMap<BucketId, Box<Bucket>>);

impl Buckets {
    /// The bucket that starts at `id`.
    pub(super) fn get(&self, id: BucketId) -> Option<&Bucket> {
        self.0.get(&id).map(Box::as_ref)
    }

    pub(super) fn get_mut(&mut self, id: BucketId) -> Option<&mut Bucket> {
        self.0.get_mut(&id).map(Box::as_mut)
    }

    /// The bucket that has this key and slice, wherever it starts.
    pub(super) fn holding(&self, id: BucketId) -> Option<&Bucket> {
        let (&start, bucket) = self.0.range(..=id).next_back()?;
        (start == id || (id.index == 0 && bucket.num_keys() > 1 && bucket.keys().contains(&id.key)))
            .then_some(bucket)
    }

    /// Returns, in order, the buckets that hold `keys` keys from `first` on. It returns `None` if a
    /// key is not here, or if there are several keys and not all are small.
    pub(super) fn covering(&self, first: BucketId, keys: u32) -> Option<Vec<BucketId>> {
        let mut found = Vec::new();
        let mut next = first;
        let end = first.key.checked_add(keys)?;
        while next.key < end {
            let bucket =
                self.holding(next).filter(|bucket| keys == 1 || bucket.spec().is_small())?;
            found.push(bucket.id());
            next = BucketId::of_key(bucket.keys().end);
        }
        Some(found)
    }

    /// The buckets that start at this key.
    pub(super) fn starting_at(&self, key: KeyId) -> impl Iterator<Item = &Bucket> {
        let all = BucketId::of_key(key)..=BucketId { key, index: u32::MAX };
        self.0.range(all).map(|(_, bucket)| bucket.as_ref())
    }

    /// The buckets that have any of these keys.
    pub(super) fn overlapping(&mut self, keys: &Range<KeyId>) -> impl Iterator<Item = &mut Bucket> {
        let start = self
            .holding(BucketId::of_key(keys.start))
            .map_or(BucketId::of_key(keys.start), Bucket::id);
        let found = self.0.range_mut(start..).take_while(|(id, _)| id.key < keys.end);
        found.map(|(_, bucket)| bucket.as_mut())
    }

    pub(super) fn insert(&mut self, bucket: Bucket) -> &mut Bucket {
        self.0.entry(bucket.id()).insert_entry(Box::new(bucket)).into_mut()
    }

    pub(super) fn remove(&mut self, id: BucketId) -> Option<Bucket> {
        self.0.remove(&id).map(|bucket| *bucket)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Bucket> {
        self.0.values().map(Box::as_ref)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Bucket> {
        self.0.values_mut().map(Box::as_mut)
    }

    pub(super) fn check_invariants(&self) {
        for bucket in self.iter() {
            bucket.check_invariants();
        }
        for (before, after) in self.iter().zip(self.iter().skip(1)) {
            assert!(
                before.num_keys() == 1 || before.keys().end <= after.id().key,
                "{:?} overlaps the next",
                before.id()
            );
        }
    }
}

//! Looks up the keys of a call once, and divides them into runs: ranges of small keys with
//! consecutive ids that travel as one request.
//!
//! A key's *position* is its index in the list as the caller gave it. Its *place* is its index
//! among the list's distinct keys, the *members*, which are sorted by id.

use std::ops::Range;
use std::sync::Arc;

use gradmill_common::Result;
use gradmill_common::key::{Key, KeySpec, MAX_BUCKET_KEYS, SLICE_BYTES};

use super::{Catalog, Entry};

/// A list of keys that has been looked up in a store's catalog. It stays valid for as long as that
/// store lives, so a caller that uses the same list repeatedly can keep it.
#[doc(hidden)]
#[derive(Debug)]
pub struct KeyList {
    /// The keys in the caller's order, including repeats.
    pub(in crate::store) keys: Vec<Key>,
    specs: Vec<Arc<KeySpec>>,
    /// For each element of `keys`, its index in `members`.
    pub(in crate::store) places: Vec<usize>,
    /// The distinct keys, in the order of their ids.
    pub(in crate::store) members: Vec<MemberKey>,
    /// The total size of the members' values.
    pub(in crate::store) bytes: usize,
    /// Ranges of members whose placement allows them to share a bucket. Their settings may still
    /// divide a range into several runs.
    neighbours: Vec<Range<usize>>,
}

/// One distinct key of a [`KeyList`].
#[derive(Debug, Clone, Copy)]
pub(in crate::store) struct MemberKey {
    /// The key's index in the catalog.
    pub(in crate::store) index: usize,
    /// The index of the key's first occurrence in the caller's list.
    pub(in crate::store) position: usize,
}

impl KeyList {
    /// Returns the keys in the caller's order.
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// Returns the spec of each key, in the same order as `keys`.
    pub fn specs(&self) -> &[Arc<KeySpec>] {
        &self.specs
    }

    /// Returns whether no key is listed twice.
    pub fn is_distinct(&self) -> bool {
        self.members.len() == self.keys.len()
    }
}

impl Catalog {
    pub(in crate::store) fn look_up(&self, keys: Vec<Key>) -> Result<KeyList> {
        let member = |(position, key)| Ok(MemberKey { index: self.index(key)?, position });
        let mut listed = keys.iter().enumerate().map(member).collect::<Result<Vec<_>>>()?;
        listed.sort_by_key(|member| self.at(member.index).id);
        let mut members = Vec::<MemberKey>::with_capacity(keys.len());
        let mut places = vec![0; keys.len()];
        for member in listed {
            if members.last().is_none_or(|last| last.index != member.index) {
                members.push(member);
            }
            places[member.position] = members.len() - 1;
        }

        let mut neighbours = Vec::<Range<usize>>::new();
        let mut range_bytes = 0;
        for (place, member) in members.iter().enumerate() {
            let entry = self.at(member.index);
            range_bytes += entry.spec.layout.bytes();
            match neighbours.last_mut() {
                Some(last)
                    if self.at(members[place - 1].index).precedes(entry)
                        && last.len() < MAX_BUCKET_KEYS
                        && range_bytes <= SLICE_BYTES =>
                {
                    last.end += 1
                }
                _ => {
                    neighbours.push(place..place + 1);
                    range_bytes = entry.spec.layout.bytes();
                }
            }
        }
        let bytes = members.iter().map(|member| self.at(member.index).spec.layout.bytes()).sum();
        let specs =
            places.iter().map(|&place| self.at(members[place].index).spec.clone()).collect();
        Ok(KeyList { keys, specs, places, members, bytes, neighbours })
    }

    /// Divides the members into runs: the longest ranges of neighbours whose next requests would
    /// have the same settings. With `is_collective`, compression is ignored.
    pub(in crate::store) fn runs(
        &self,
        list: &KeyList,
        pushes: bool,
        is_collective: bool,
    ) -> Vec<Range<usize>> {
        let is_alike = |first: &Entry, next: &Entry| {
            (is_collective || next.compression == first.compression)
                && (!pushes || (next.pushes == first.pushes && next.choice.is_same(&first.choice)))
        };
        self.runs_by(list, |first| self.supports_runs(first, pushes, is_collective), is_alike)
    }

    /// Like `runs`, for a step. The pushes and pulls of a step must be divided in the same way, so
    /// that they address the same buckets.
    pub(in crate::store) fn runs_in_step(&self, list: &KeyList) -> Vec<Range<usize>> {
        let is_alike = |first: &Entry, next: &Entry| {
            next.compression == first.compression && next.choice.is_same(&first.choice)
        };
        self.runs_by(list, |first| self.supports_runs(first, false, false), is_alike)
    }

    /// Divides each range of neighbours into runs. A run extends beyond its first key only if that
    /// key passes `may_start`, and then for as long as the following keys pass `is_alike`.
    fn runs_by(
        &self,
        list: &KeyList,
        may_start: impl Fn(&Entry) -> bool,
        is_alike: impl Fn(&Entry, &Entry) -> bool,
    ) -> Vec<Range<usize>> {
        let mut runs = Vec::with_capacity(list.neighbours.len());
        for neighbours in &list.neighbours {
            let mut start = neighbours.start;
            while start < neighbours.end {
                let first = self.at(list.members[start].index);
                let rest = &list.members[start + 1..neighbours.end];
                let followers = if !rest.is_empty() && may_start(first) {
                    rest.iter().take_while(|next| is_alike(first, self.at(next.index))).count()
                } else {
                    0
                };
                runs.push(start..start + 1 + followers);
                start += 1 + followers;
            }
        }
        runs
    }

    /// Returns whether the key may share a request with others. It may not if it is compressed,
    /// because a codec works on one key's blocks, or if its push clips the norm, which needs the
    /// norm of each key.
    fn supports_runs(&self, entry: &Entry, pushes: bool, is_collective: bool) -> bool {
        let clips_norm = || {
            self.assigned(&entry.spec, &entry.choice)
                .is_some_and(|assigned| assigned.optimizer.clips_norm())
        };
        let is_uncompressed = is_collective || matches!(self.codecs(entry), (None, None));
        is_uncompressed && !(pushes && clips_norm())
    }
}

impl Entry {
    /// Returns whether `next` may directly follow this key in a bucket.
    fn precedes(&self, next: &Self) -> bool {
        self.id + 1 == next.id
            && self.shard == next.shard
            && self.spec.may_join(&next.spec)
            && self.spec.key.is_transient() == next.spec.key.is_transient()
    }
}

//! The keys of a call, looked up once, and the runs in which they travel.

use std::ops::Range;
use std::sync::Arc;

use gradmill_common::Result;
use gradmill_common::key::{Key, KeySpec, MAX_BUCKET_KEYS, SLICE_BYTES};

use super::{Catalog, Entry};

/// What a store has found out about a list of keys. It stays true for as long as that store lives, so a
/// caller that uses a list again and again can keep it.
#[doc(hidden)]
#[derive(Debug)]
pub struct KeyList {
    /// As they were given.
    pub(in crate::store) keys: Vec<Key>,
    specs: Vec<Arc<KeySpec>>,
    /// For each of those, its place among the members.
    pub(in crate::store) places: Vec<usize>,
    /// The distinct keys, in the order of their ids.
    pub(in crate::store) members: Vec<Member>,
    /// The size of all their values.
    pub(in crate::store) bytes: usize,
    /// Ranges of members that may share a bucket, as far as their placement goes.
    neighbours: Vec<Range<usize>>,
}

#[derive(Debug, Clone, Copy)]
pub(in crate::store) struct Member {
    /// In the catalog.
    pub(in crate::store) index: usize,
    /// Where it first stands in the list.
    pub(in crate::store) position: usize,
}

impl KeyList {
    /// The keys, as they were given.
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// Those of the keys.
    pub fn specs(&self) -> &[Arc<KeySpec>] {
        &self.specs
    }

    /// Whether no key is listed twice.
    pub fn is_distinct(&self) -> bool {
        self.members.len() == self.keys.len()
    }
}

impl Catalog {
    pub(in crate::store) fn look_up(&self, keys: Vec<Key>) -> Result<KeyList> {
        let member = |(position, key)| Ok(Member { index: self.index(key)?, position });
        let mut listed = keys.iter().enumerate().map(member).collect::<Result<Vec<_>>>()?;
        listed.sort_by_key(|member| self.at(member.index).id);
        let (mut members, mut places) =
            (Vec::<Member>::with_capacity(keys.len()), vec![0; keys.len()]);
        for member in listed {
            if members.last().is_none_or(|last| last.index != member.index) {
                members.push(member);
            }
            places[member.position] = members.len() - 1;
        }

        let (mut neighbours, mut bytes) = (Vec::<Range<usize>>::new(), 0);
        for (place, member) in members.iter().enumerate() {
            let entry = self.at(member.index);
            bytes += entry.spec.layout.bytes();
            match neighbours.last_mut() {
                Some(last)
                    if self.at(members[place - 1].index).precedes(entry)
                        && last.len() < MAX_BUCKET_KEYS
                        && bytes <= SLICE_BYTES =>
                {
                    last.end += 1
                }
                _ => {
                    neighbours.push(place..place + 1);
                    bytes = entry.spec.layout.bytes();
                }
            }
        }
        let bytes = members.iter().map(|member| self.at(member.index).spec.layout.bytes()).sum();
        let specs =
            places.iter().map(|&place| self.at(members[place].index).spec.clone()).collect();
        Ok(KeyList { keys, specs, places, members, bytes, neighbours })
    }

    /// Cuts the members into runs: the longest ranges whose next requests would be all alike.
    pub(in crate::store) fn runs(
        &self,
        list: &KeyList,
        pushes: bool,
        is_exact: bool,
    ) -> Vec<Range<usize>> {
        let is_alike = |first: &Entry, next: &Entry| {
            (is_exact || next.compression == first.compression)
                && (!pushes || (next.pushes == first.pushes && next.choice.is_same(&first.choice)))
        };
        self.runs_by(list, |first| self.suits_runs(first, pushes, is_exact), is_alike)
    }

    /// The same for a step. Its pushes and pulls must be cut alike, so that they find the same buckets.
    pub(in crate::store) fn runs_in_step(&self, list: &KeyList) -> Vec<Range<usize>> {
        let is_alike = |first: &Entry, next: &Entry| {
            next.compression == first.compression && next.choice.is_same(&first.choice)
        };
        self.runs_by(list, |first| self.suits_runs(first, false, false), is_alike)
    }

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
                let (first, rest) =
                    (self.at(list.members[start].index), &list.members[start + 1..neighbours.end]);
                let followers = match !rest.is_empty() && may_start(first) {
                    true => {
                        rest.iter().take_while(|next| is_alike(first, self.at(next.index))).count()
                    }
                    false => 0,
                };
                runs.push(start..start + 1 + followers);
                start += 1 + followers;
            }
        }
        runs
    }

    /// A codec works on one key's blocks, and norm clipping needs the norm of each key.
    fn suits_runs(&self, entry: &Entry, pushes: bool, is_exact: bool) -> bool {
        let clips_norm = || {
            self.assigned(&entry.spec, &entry.choice)
                .is_some_and(|assigned| assigned.optimizer.clips_norm())
        };
        (is_exact || matches!(self.codecs(entry), (None, None))) && !(pushes && clips_norm())
    }
}

impl Entry {
    /// Whether `next` may follow it in a bucket.
    fn precedes(&self, next: &Self) -> bool {
        self.id + 1 == next.id
            && self.shard == next.shard
            && self.spec.may_join(&next.spec)
            && self.spec.key.is_transient() == next.spec.key.is_transient()
    }
}

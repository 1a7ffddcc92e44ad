//! Tracks `clip_norm` groups: the sets of keys that are clipped by one common norm.
//!
//! A group's round cannot end until this worker has pushed all of its keys. A wait for the round
//! before then would never return, so it is refused.

use std::collections::{BTreeMap, BTreeSet};

use gradmill_common::key::Key;
use gradmill_common::{Error, Result};

use super::Catalog;
use crate::client::GroupRound;

/// A round of a group of which this worker has pushed some keys, but not all.
#[derive(Debug)]
pub(super) struct OpenGroup {
    round: GroupRound,
    /// The key whose push opened the round. Error messages name it.
    pushed: Key,
    missing: BTreeSet<Key>,
}

impl OpenGroup {
    fn error(&self) -> Error {
        let missing = self.missing.first().unwrap_or(&self.pushed).clone();
        Error::PartialGroup { pushed: self.pushed.clone(), missing }
    }
}

impl Catalog {
    /// Fails if a push of `keys` would leave one of their groups incomplete, so that a wait for it
    /// could never end.
    pub(in crate::store) fn check_completes_groups(&self, keys: &[Key]) -> Result<()> {
        let groups: BTreeMap<_, _> =
            keys.iter().filter_map(|key| Some((self.group(key)?, key))).collect();
        for (group, pushed) in groups {
            let mut missing = self
                .open
                .get(&group)
                .map_or_else(|| self.members(group), |open| open.missing.clone());
            for key in keys {
                missing.remove(key);
            }
            if let Some(missing) = missing.pop_first() {
                return Err(Error::PartialGroup { pushed: pushed.clone(), missing });
            }
        }
        Ok(())
    }

    /// Fails if one of `keys` has been pushed in a round that still waits for other keys of its
    /// group.
    pub(in crate::store) fn check_not_held(&self, keys: &[Key]) -> Result<()> {
        self.open_rounds(keys).try_for_each(|id| self.check_round_is_whole(id))
    }

    /// Returns the ids of the incomplete group rounds in which any of `keys` has been pushed.
    pub(in crate::store) fn open_rounds(&self, keys: &[Key]) -> impl Iterator<Item = u64> {
        // Skip the look-ups in the usual case that no round is open.
        let keys = if self.open.is_empty() { &[] } else { keys };
        keys.iter().filter_map(|key| {
            let open = self.open.get(&self.group(key)?)?;
            (!open.missing.contains(key)).then_some(open.round.id)
        })
    }

    pub(in crate::store) fn check_round_is_whole(&self, id: u64) -> Result<()> {
        self.open.values().find(|open| open.round.id == id).map_or(Ok(()), |open| Err(open.error()))
    }

    pub(in crate::store) fn check_no_open_group(&self) -> Result<()> {
        self.open.values().next().map_or(Ok(()), |open| Err(open.error()))
    }

    pub(super) fn check_is_not_open(&self, group: u64) -> Result<()> {
        self.open.get(&group).map_or(Ok(()), |open| Err(open.error()))
    }

    /// Records a push of `key` in its group's round. The first push opens the round, and the last
    /// closes it.
    pub(super) fn join_round(&mut self, group: u64, key: &Key) -> GroupRound {
        let mut open = self.open.remove(&group).unwrap_or_else(|| {
            self.serial += 1;
            let missing = self.members(group);
            let buckets = missing
                .iter()
                .filter_map(|key| self.entry(key).ok())
                .map(|entry| entry.spec.buckets(self.num_shards))
                .sum();
            OpenGroup {
                round: GroupRound { id: self.serial, buckets },
                pushed: key.clone(),
                missing,
            }
        });
        open.missing.remove(key);
        let round = open.round;
        if !open.missing.is_empty() {
            self.open.insert(group, open);
        }
        round
    }

    /// Returns the id of the key's group, or `None` if its optimizer does not clip the norm.
    pub(super) fn group(&self, key: &Key) -> Option<u64> {
        let entry = self.entry(key).ok()?;
        let assigned = self.assigned(&entry.spec, &entry.choice)?;
        assigned.optimizer.clips_norm().then_some(assigned.group)
    }

    fn members(&self, group: u64) -> BTreeSet<Key> {
        self.indices.keys().filter(|key| self.group(key) == Some(group)).cloned().collect()
    }
}

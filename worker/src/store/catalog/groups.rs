//! The keys that share one `clip_norm`.
//!
//! Their round is held until this worker has pushed all of them. A wait before that could never
//! end, so it is refused.

use std::collections::{BTreeMap, BTreeSet};

use gradmill_common::key::Key;
use gradmill_common::{Error, Result};

use super::Catalog;
use crate::client::GroupRound;

/// A round of a group that this worker has pushed in part.
#[derive(Debug)]
pub(super) struct OpenGroup {
    round: GroupRound,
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
    /// Refuses a wait for a push of `keys` that would leave one of their groups short.
    pub(in crate::store) fn check_completes_groups(&self, keys: &[Key]) -> Result<()> {
        let groups: BTreeMap<_, _> =
            keys.iter().filter_map(|key| Some((self.group(key)?, key))).collect();
        for (group, pushed) in groups {
            let mut missing = self
                .open
                .get(&group)
                .map_or_else(|| self.members(group), |open| open.missing.clone());
            keys.iter().for_each(|key| drop(missing.take(key)));
            if let Some(missing) = missing.pop_first() {
                return Err(Error::PartialGroup { pushed: pushed.clone(), missing });
            }
        }
        Ok(())
    }

    /// Refuses keys that are in a partly pushed round of their group, which cannot end.
    pub(in crate::store) fn check_not_held(&self, keys: &[Key]) -> Result<()> {
        self.open_rounds(keys).try_for_each(|id| self.check_round_is_whole(id))
    }

    /// The partly pushed rounds of groups that `keys` are already in.
    pub(in crate::store) fn open_rounds(&self, keys: &[Key]) -> impl Iterator<Item = u64> {
        keys.iter().filter(|_| !self.open.is_empty()).filter_map(|key| {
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

    /// Counts `key` into its group's round, which the first push opens and the last closes.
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
        self.open.extend((!open.missing.is_empty()).then_some((group, open)));
        round
    }

    pub(super) fn group(&self, key: &Key) -> Option<u64> {
        let entry = self.entry(key).ok()?;
        let assigned = self.assigned(&entry.spec, &entry.choice)?;
        assigned.optimizer.clips_norm().then_some(assigned.group)
    }

    fn members(&self, group: u64) -> BTreeSet<Key> {
        self.indices.keys().filter(|key| self.group(key) == Some(group)).cloned().collect()
    }
}

//! The catalog: the keys that this worker knows, with their push counts, optimizers, codecs and
//! `clip_norm` groups. Every call is checked against it. Entries are never removed, so an index
//! into the catalog stays valid.

mod codecs;
mod groups;
mod key_list;
mod optimizers;
mod progress;

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use gradmill_common::codec::Compression;
use gradmill_common::engine::Var;
use gradmill_common::key::{Key, KeySpec};
use gradmill_common::optim::Optimizer;
use gradmill_common::validate::check_key_count;
use gradmill_common::{Error, Result};
use gradmill_proto::data::{KeyId, Update};
use gradmill_proto::step::KeySet;

use self::groups::OpenGroup;
pub use self::key_list::KeyList;
pub(super) use self::optimizers::OptimizerChoice;
use self::optimizers::{AssignedOptimizer, check_fit};
use super::encoder::Residual;
use super::position::Position;
use crate::client::{GroupRound, NewKey, Placed, Resumed};

/// What this worker knows about one key.
#[derive(Debug)]
pub(super) struct Entry {
    pub(super) id: KeyId,
    /// The shard of the key's first bucket.
    shard: u32,
    pub(super) spec: Arc<KeySpec>,
    /// An engine variable that keeps the calls on this key in order while they wait for their
    /// arrays.
    pub(super) turn: Var,
    /// The round number that a learning-rate schedule sees next. Broadcasts do not count.
    pub(super) pushes: u64,
    /// The number of pushes in this job, including broadcasts. A `load` changes `pushes`, but not
    /// this count.
    pub(super) turns: u64,
    /// Whether this worker has contributed to the open step, if the key is the clock of a series.
    pub(super) has_open_step: bool,
    choice: OptimizerChoice,
    /// A factor on the optimizer's learning rate. It is 1 except for tables, so keys that share a
    /// bucket never differ in it.
    rate_factor: f64,
    /// The key's own compression, or `None` if it follows the store's default.
    compression: Option<Compression>,
    residual: Residual,
}

#[derive(Debug, Default)]
pub(super) struct Catalog {
    /// This list only grows, so a [`KeyList`] can keep indices into it.
    entries: Vec<Entry>,
    indices: HashMap<Key, usize>,
    pub(super) num_shards: u32,
    /// The optimizer of the floating-point keys that have none of their own.
    default: Option<Arc<AssignedOptimizer>>,
    default_compression: Compression,
    /// The rounds of `clip_norm` groups that this worker has pushed only in part, by group id.
    open: BTreeMap<u64, OpenGroup>,
    /// The last id that was given out. Groups and their rounds share this counter.
    serial: u64,
    pub(super) position: Position,
    /// The step count of each clock in the checkpoint that was loaded last.
    pub(super) loaded_steps: BTreeMap<Key, u64>,
}

impl Catalog {
    pub(super) fn new(is_newcomer: bool, num_shards: u32) -> Self {
        Self { num_shards, position: Position::new(is_newcomer), ..Self::default() }
    }

    pub(super) fn index(&self, key: &Key) -> Result<usize> {
        self.indices.get(key).copied().ok_or_else(|| Error::UnknownKey { key: key.clone() })
    }

    pub(super) fn entry(&self, key: &Key) -> Result<&Entry> {
        self.index(key).map(|index| self.at(index))
    }

    pub(super) fn at(&self, index: usize) -> &Entry {
        &self.entries[index]
    }

    pub(super) fn at_mut(&mut self, index: usize) -> &mut Entry {
        &mut self.entries[index]
    }

    fn entry_mut(&mut self, key: &Key) -> Option<&mut Entry> {
        self.entries.get_mut(*self.indices.get(key)?)
    }

    pub(super) fn entries(&self) -> impl ExactSizeIterator<Item = &Entry> {
        self.entries.iter()
    }

    /// Returns the next round of each of the user's keys, as a schedule sees it, and the next step
    /// of each clock.
    pub(super) fn rounds(&self) -> BTreeMap<Key, u64> {
        let clocks = self.entries().filter(|entry| entry.spec.key.is_clock());
        let own = self.lasting().chain(clocks).map(|entry| (entry.spec.key.clone(), entry.pushes));
        self.loaded_steps.clone().into_iter().chain(own).collect()
    }

    /// Returns this worker's number of pushes of each of the user's keys, or 0 for a key without
    /// rounds. All workers have the same counts unless a round is half pushed.
    pub(super) fn pushes_in_rounds(&self) -> BTreeMap<Key, u64> {
        let turns = |entry: &Entry| if entry.spec.mode.has_rounds() { entry.turns } else { 0 };
        self.lasting().map(|entry| (entry.spec.key.clone(), turns(entry))).collect()
    }

    /// Continues from the rounds of a loaded checkpoint. The keys' residuals are cleared, because
    /// they belong to the weights from before the load.
    pub(super) fn resume(&mut self, rounds: &BTreeMap<Key, u64>) {
        let clocks = rounds.iter().filter(|(key, _)| key.is_clock());
        self.loaded_steps =
            clocks.map(|(key, &steps)| (key.clone(), steps.min(u64::MAX / 2))).collect();
        for (key, &round) in rounds {
            if let Some(entry) = self.entry_mut(key) {
                entry.pushes = round.min(u64::MAX / 2);
                entry.residual = Residual::default();
            }
        }
    }

    /// Sets a newcomer's push counts to those that it has learnt from the job.
    pub(super) fn take_up(&mut self, resumed: &[Resumed]) {
        let resumed = BTreeMap::from_iter(resumed.iter().map(|counts| (counts.key, counts)));
        for entry in &mut self.entries {
            if let Some(counts) = resumed.get(&entry.id) {
                entry.turns = counts.turns;
                entry.pushes = counts.step.max(entry.pushes);
            }
        }
    }

    /// Returns the entries that checkpoints keep, which are all but the transient ones.
    fn lasting(&self) -> impl Iterator<Item = &Entry> {
        self.entries().filter(|entry| !entry.spec.key.is_transient())
    }

    /// Checks keys that are about to be created, fills in the size of their optimizer's state, and
    /// returns their choice of optimizer.
    pub(super) fn check_new(
        &mut self,
        keys: &mut [NewKey],
        optimizer: Option<Option<Optimizer>>,
    ) -> Result<OptimizerChoice> {
        check_key_count(self.entries.len() + keys.len())?;
        let choice =
            optimizer.map_or(Ok(OptimizerChoice::Default), |optimizer| self.choose(optimizer))?;
        for NewKey { spec, state_slots, .. } in keys {
            if self.indices.contains_key(&spec.key) {
                return Err(Error::AlreadyInitialized { key: spec.key.clone() });
            }
            if let Some(assigned) = self.assigned(spec, &choice) {
                check_fit(spec, &assigned.optimizer)?;
                *state_slots = assigned.optimizer.settings(0)?.state_slots() as u32;
                self.check_is_not_open(assigned.group)?;
            }
        }
        Ok(choice)
    }

    /// Adds keys that the scheduler has placed. Keys that are already known are skipped.
    pub(super) fn insert(
        &mut self,
        keys: impl Iterator<Item = (Placed, Arc<KeySpec>)>,
        choice: &OptimizerChoice,
    ) {
        for (Placed { id, shard }, spec) in keys {
            // Two threads may have created the same key at once.
            let next_index = self.entries.len();
            let index = *self.indices.entry(spec.key.clone()).or_insert(next_index);
            if index == next_index {
                self.entries.push(Entry {
                    id,
                    shard,
                    turn: Var::new(),
                    pushes: self.loaded_steps.get(&spec.key).copied().unwrap_or(0),
                    spec,
                    turns: 0,
                    has_open_step: false,
                    choice: choice.clone(),
                    rate_factor: 1.0,
                    compression: None,
                    residual: Residual::default(),
                });
            }
        }
    }

    /// Counts a step that has been applied to these keys.
    pub(super) fn count_step(&mut self, touched: &KeySet) {
        for entry in &mut self.entries {
            if touched.contains(entry.id) {
                entry.pushes += 1;
            }
        }
    }

    /// Counts a push of the key at `index`. If `update` clips the norm, returns the round of the
    /// key's `clip_norm` group.
    pub(super) fn count_push(&mut self, index: usize, update: &Update) -> Option<GroupRound> {
        let entry = &mut self.entries[index];
        match update {
            Update::Broadcast => entry.residual = Residual::default(),
            _ => entry.pushes += 1,
        }
        entry.turns += 1;
        let key = update.norm_clipping().map(|_| entry.spec.key.clone())?;
        Some(self.join_round(self.group(&key)?, &key))
    }
}

//! The keys that this worker has initialised, their optimizers, codecs and `clip_norm` groups.

mod codecs;
mod groups;
mod key_list;
mod optimizers;

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use gradmill_common::codec::Compression;
use gradmill_common::engine::Var;
use gradmill_common::key::{Key, KeySpec, check_key_count};
use gradmill_common::optim::Optimizer;
use gradmill_common::{Error, Result};
use gradmill_proto::data::{KeyId, Update};
use gradmill_proto::step::KeySet;

use self::groups::OpenGroup;
pub use self::key_list::KeyList;
pub(super) use self::optimizers::Choice;
use self::optimizers::{Assigned, check_fit};
use super::compression::Residual;
use super::position::Position;
use super::steps::Series;
use crate::client::{GroupRound, NewKey, Placed, Resumed};

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) id: KeyId,
    /// That of its first bucket.
    shard: u32,
    pub(super) spec: Arc<KeySpec>,
    /// Keeps the calls on this key in order while they wait for their arrays.
    pub(super) turn: Var,
    /// The round that a schedule sees next. Broadcasts do not count.
    pub(super) pushes: u64,
    /// The pushes in this job, broadcasts too. A `load` changes `pushes`, but not this.
    pub(super) turns: u64,
    /// For the clock of a series: whether this worker has contributed to the open step.
    pub(super) has_open_step: bool,
    choice: Choice,
    /// A factor on its optimizer's rate. Only tables have one, so the keys of a bucket never differ in it.
    rate_factor: f64,
    /// `None` follows the default.
    compression: Option<Compression>,
    residual: Residual,
}

#[derive(Debug, Default)]
pub(super) struct Catalog {
    /// It only grows, so a [`KeyList`] can keep indices of it.
    entries: Vec<Entry>,
    indices: HashMap<Key, usize>,
    pub(super) num_shards: u32,
    default: Option<Arc<Assigned>>,
    default_compression: Compression,
    /// By the number of the group.
    open: BTreeMap<u64, OpenGroup>,
    /// Numbers both groups and their rounds.
    serial: u64,
    pub(super) position: Position,
    /// While the script is in an iteration of `steps`, and has not committed: where its pushes go.
    pub(super) open_step: Option<Arc<Series>>,
    /// The numbers of steps in the checkpoint that was loaded last, by their clocks.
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

    /// For each of the user's keys, the round that a schedule sees next, and for each clock the next step.
    pub(super) fn rounds(&self) -> BTreeMap<Key, u64> {
        let clocks = self.entries().filter(|entry| entry.spec.key.is_clock());
        let own = self.lasting().chain(clocks).map(|entry| (entry.spec.key.clone(), entry.pushes));
        self.loaded_steps.clone().into_iter().chain(own).collect()
    }

    /// For each of the user's keys, the turns that all workers must have taken when none is half done.
    pub(super) fn pushes_in_rounds(&self) -> BTreeMap<Key, u64> {
        let turns = |entry: &Entry| if entry.spec.mode.has_rounds() { entry.turns } else { 0 };
        self.lasting().map(|entry| (entry.spec.key.clone(), turns(entry))).collect()
    }

    /// Goes on from these rounds. What earlier pushes left out belongs to other weights.
    pub(super) fn resume(&mut self, rounds: &BTreeMap<Key, u64>) {
        let clocks = rounds.iter().filter(|(key, _)| key.is_clock());
        self.loaded_steps =
            clocks.map(|(key, &steps)| (key.clone(), steps.min(u64::MAX / 2))).collect();
        for (key, &round) in rounds {
            if let Some(entry) = self.entry_mut(key) {
                (entry.pushes, entry.residual) = (round.min(u64::MAX / 2), Residual::default());
            }
        }
    }

    /// Goes on from where a newcomer has found the job.
    pub(super) fn take_up(&mut self, resumed: &[Resumed]) {
        let resumed = BTreeMap::from_iter(resumed.iter().map(|each| (each.key, each)));
        for entry in &mut self.entries {
            if let Some(each) = resumed.get(&entry.id) {
                (entry.turns, entry.pushes) = (each.turns, each.step.max(entry.pushes));
            }
        }
    }

    /// Those that checkpoints keep.
    fn lasting(&self) -> impl Iterator<Item = &Entry> {
        self.entries().filter(|entry| !entry.spec.key.is_transient())
    }

    /// Checks keys that are about to be created, fills in the size of their optimizer's state, and
    /// returns their choice of optimizer.
    pub(super) fn check_new(
        &mut self,
        keys: &mut [NewKey],
        optimizer: Option<Option<Optimizer>>,
    ) -> Result<Choice> {
        check_key_count(self.entries.len() + keys.len())?;
        let choice = optimizer.map_or(Ok(Choice::Default), |optimizer| self.choose(optimizer))?;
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

    pub(super) fn insert(
        &mut self,
        keys: impl Iterator<Item = (Placed, Arc<KeySpec>)>,
        choice: &Choice,
    ) {
        for (Placed { id, shard }, spec) in keys {
            // Two threads may have created the same key at once.
            if *self.indices.entry(spec.key.clone()).or_insert(self.entries.len())
                == self.entries.len()
            {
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
        self.entries
            .iter_mut()
            .filter(|entry| touched.contains(entry.id))
            .for_each(|entry| entry.pushes += 1);
    }

    /// Takes the turn of the key at `index`. If `update` clips the norm, returns the group's round.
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

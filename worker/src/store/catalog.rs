//! The keys that this worker has initialised, their optimizers, codecs and `clip_norm` groups.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use gradmill_common::codec::{Codec, Compression};
use gradmill_common::engine::Var;
use gradmill_common::key::{Key, KeySpec, Mode, check_key_count};
use gradmill_common::optim::{Optimizer, Schedule};
use gradmill_common::protocol::data::{KeyId, Update};
use gradmill_common::{Error, Result, invalid};

use super::compression::{Encoder, Residual};
use super::resume::Pace;
use crate::client::{GroupRound, NewKey, Resumed};

/// An optimizer as it was set by one call. If it clips the norm, its keys are one group.
#[derive(Debug)]
pub(super) struct Assigned {
    optimizer: Optimizer,
    group: u64,
}

#[derive(Debug, Clone)]
pub(super) enum Choice {
    Default,
    OptedOut,
    Own(Arc<Assigned>),
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) id: KeyId,
    pub(super) spec: Arc<KeySpec>,
    /// Keeps the calls on this key in order while they wait for their arrays.
    pub(super) turn: Var,
    /// The round that a schedule sees next. Broadcasts do not count.
    pub(super) pushes: u64,
    /// Those that this job has made, broadcasts too, whatever it has loaded.
    pub(super) turns: u64,
    choice: Choice,
    /// `None` follows the default.
    compression: Option<Compression>,
    residual: Residual,
}

impl Entry {
    /// What one codec has left out must not come back much later, and all at once, with another.
    fn change_codec(&mut self, from: Compression, to: Compression) {
        let dtype = self.spec.layout.dtype();
        if from.codecs(dtype)[0] != to.codecs(dtype)[0] {
            self.residual = Residual::default();
        }
    }
}

/// A round of a group that this worker has pushed in part.
#[derive(Debug)]
struct OpenGroup {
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

#[derive(Debug, Default)]
pub(super) struct Catalog {
    entries: HashMap<Key, Entry>,
    default: Option<Arc<Assigned>>,
    default_compression: Compression,
    open: BTreeMap<u64, OpenGroup>,
    /// Numbers both groups and their rounds.
    serial: u64,
    pub(super) pace: Pace,
}

impl Catalog {
    pub(super) fn new(is_newcomer: bool) -> Self {
        Self { pace: Pace::new(is_newcomer), ..Self::default() }
    }

    pub(super) fn entry(&self, key: &Key) -> Result<&Entry> {
        self.entries.get(key).ok_or_else(|| Error::UnknownKey { key: key.clone() })
    }

    pub(super) fn entries(&self) -> impl ExactSizeIterator<Item = &Entry> {
        self.entries.values()
    }

    pub(super) fn has_optimizer(&self, key: &Key) -> Result<bool> {
        self.entry(key).map(|entry| self.assigned(&entry.spec, &entry.choice).is_some())
    }

    /// For each of the user's keys, the round that a schedule sees next.
    pub(super) fn rounds(&self) -> BTreeMap<Key, u64> {
        self.lasting().map(|entry| (entry.spec.key.clone(), entry.pushes)).collect()
    }

    /// For each of the user's keys, the turns that all workers must have taken when none is half done.
    pub(super) fn pushes_in_rounds(&self) -> BTreeMap<Key, u64> {
        let turns = |entry: &Entry| if entry.spec.mode.has_rounds() { entry.turns } else { 0 };
        self.lasting().map(|entry| (entry.spec.key.clone(), turns(entry))).collect()
    }

    /// Goes on from these rounds. What earlier pushes left out belongs to other weights.
    pub(super) fn resume(&mut self, rounds: &BTreeMap<Key, u64>) {
        for (key, &round) in rounds {
            if let Some(entry) = self.entries.get_mut(key) {
                (entry.pushes, entry.residual) = (round.min(u64::MAX / 2), Residual::default());
            }
        }
    }

    /// Goes on from where a newcomer has found the job.
    pub(super) fn take_up(&mut self, resumed: &[Resumed]) {
        let resumed = BTreeMap::from_iter(resumed.iter().map(|each| (each.key, each)));
        for entry in self.entries.values_mut() {
            if let Some(each) = resumed.get(&entry.id) {
                (entry.turns, entry.pushes) = (each.turns, each.step.max(entry.pushes));
            }
        }
    }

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
            if self.entries.contains_key(&spec.key) {
                return Err(Error::AlreadyInitialized { key: spec.key.clone() });
            }
            if let Some(assigned) = self.assigned(spec, &choice) {
                check_fit(spec, &assigned.optimizer)?;
                *state_slots = assigned.optimizer.settings(0)?.state_slots() as u32;
                self.open.get(&assigned.group).map_or(Ok(()), |open| Err(open.error()))?;
            }
        }
        Ok(choice)
    }

    pub(super) fn insert(
        &mut self,
        keys: impl Iterator<Item = (KeyId, Arc<KeySpec>)>,
        choice: &Choice,
    ) {
        // Two threads may have created the same key at once.
        for (id, spec) in keys {
            let key = spec.key.clone();
            self.entries.entry(key).or_insert(Entry {
                id,
                spec,
                turn: Var::new(),
                pushes: 0,
                turns: 0,
                choice: choice.clone(),
                compression: None,
                residual: Residual::default(),
            });
        }
    }

    pub(super) fn set_default_optimizer(&mut self, optimizer: Optimizer) -> Result<()> {
        self.check_no_open_group()?;
        let assigned = self.assign(optimizer)?;
        let follows = |entry: &&Entry| {
            matches!(entry.choice, Choice::Default) && entry.spec.layout.dtype().is_float()
        };
        self.entries()
            .filter(follows)
            .try_for_each(|entry| check_fit(&entry.spec, &assigned.optimizer))?;
        self.default = Some(assigned);
        Ok(())
    }

    pub(super) fn set_optimizer(
        &mut self,
        keys: &[Key],
        optimizer: Option<Optimizer>,
    ) -> Result<()> {
        self.check_no_open_group()?;
        for key in keys {
            let spec = &self.entry(key)?.spec;
            optimizer.iter().try_for_each(|optimizer| check_fit(spec, optimizer))?;
        }
        let choice = self.choose(optimizer)?;
        keys.iter().for_each(|key| self.set_choice(key, choice.clone()));
        Ok(())
    }

    pub(super) fn set_optimizer_groups(
        &mut self,
        groups: Vec<(Vec<Key>, Optimizer)>,
    ) -> Result<()> {
        self.check_no_open_group()?;
        let mut clipping = None;
        for (keys, optimizer) in &groups {
            let settings = optimizer.settings(0)?;
            let own =
                settings.clip_norm.map(|limit| (limit, settings.rescale_grad, settings.convention));
            if *clipping.get_or_insert(own) != own {
                invalid!(
                    "groups share one norm, so they must agree on clip_norm, and then on rescale_grad and convention"
                );
            }
            keys.iter().try_for_each(|key| check_fit(&self.entry(key)?.spec, optimizer))?;
        }
        self.serial += 1;
        for (keys, optimizer) in groups {
            let choice = Choice::Own(Arc::new(Assigned { optimizer, group: self.serial }));
            keys.iter().for_each(|key| self.set_choice(key, choice.clone()));
        }
        Ok(())
    }

    pub(super) fn set_default_learning_rate(&mut self, lr: Schedule) -> Result<()> {
        let Some(default) = &self.default else {
            invalid!("there is no default optimizer; call set_optimizer, or name the keys");
        };
        self.default = Some(with_rate(default, lr)?);
        Ok(())
    }

    pub(super) fn set_learning_rate(&mut self, keys: &[Key], lr: &Schedule) -> Result<()> {
        let change = |key| {
            let entry = self.entry(key)?;
            let Some(assigned) = self.assigned(&entry.spec, &entry.choice) else {
                invalid!("key {key} has no optimizer, and so no learning rate");
            };
            with_rate(assigned, lr.clone())
        };
        let changed: Vec<_> = keys.iter().map(change).collect::<Result<_>>()?;
        keys.iter()
            .zip(changed)
            .for_each(|(key, assigned)| self.set_choice(key, Choice::Own(assigned)));
        Ok(())
    }

    pub(super) fn set_default_compression(&mut self, compression: Compression) {
        let earlier = std::mem::replace(&mut self.default_compression, compression);
        let following = self.entries.values_mut().filter(|entry| entry.compression.is_none());
        following.for_each(|entry| entry.change_codec(earlier, compression));
    }

    pub(super) fn set_compression(&mut self, keys: &[Key], compression: Compression) -> Result<()> {
        for key in keys {
            let spec = &self.entry(key)?.spec;
            if compression != Compression::new()
                && (spec.is_table() || !spec.layout.dtype().is_float())
            {
                invalid!("key {key} is {spec}, but only floating-point tensors can be compressed");
            }
        }
        for key in keys {
            if let Some(entry) = self.entries.get_mut(key) {
                let earlier = entry.compression.replace(compression);
                entry.change_codec(earlier.unwrap_or(self.default_compression), compression);
            }
        }
        Ok(())
    }

    /// What compresses the key's next push, and the codec of its next pull.
    pub(super) fn codecs(&self, entry: &Entry) -> (Option<Encoder>, Option<Codec>) {
        if entry.spec.is_table() || matches!(entry.spec.key, Key::Scratch(_)) {
            return (None, None);
        }
        let (compression, dtype) =
            (entry.compression.unwrap_or(self.default_compression), entry.spec.layout.dtype());
        let ([push, pull], step) = (compression.codecs(dtype), compression.step());
        (push.map(|codec| Encoder { codec, step, dtype, residual: entry.residual.clone() }), pull)
    }

    /// What the next round of each of these distinct keys does. It changes nothing yet.
    pub(super) fn updates(&self, entries: &[&Entry]) -> Result<Vec<Update>> {
        // Most keys of a call share their optimizer and their round, and so their settings.
        let mut previous = (std::ptr::null(), 0, Update::Default);
        let update = |entry: &&Entry| {
            let Some(assigned) = self.assigned(&entry.spec, &entry.choice) else {
                return Ok(if matches!(entry.choice, Choice::OptedOut) {
                    Update::Replace
                } else {
                    Update::Default
                });
            };
            if (previous.0, previous.1) != (Arc::as_ptr(assigned), entry.pushes) {
                let settings = assigned.optimizer.settings(entry.pushes).map_err(|error| {
                    Error::Invalid(format!(
                        "key {}, round {}: {error}",
                        entry.spec.key, entry.pushes
                    ))
                })?;
                previous =
                    (Arc::as_ptr(assigned), entry.pushes, Update::Optimizer(Arc::new(settings)));
            }
            Ok(previous.2.clone())
        };
        entries.iter().map(update).collect()
    }

    /// Refuses a wait for a push of `keys` that would leave one of their groups short.
    pub(super) fn check_completes_groups(&self, keys: &[Key]) -> Result<()> {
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
    pub(super) fn check_not_held(&self, keys: &[Key]) -> Result<()> {
        self.open_rounds(keys).try_for_each(|id| self.check_round_is_whole(id))
    }

    /// The partly pushed rounds of groups that `keys` are already in.
    pub(super) fn open_rounds(&self, keys: &[Key]) -> impl Iterator<Item = u64> {
        keys.iter().filter(|_| !self.open.is_empty()).filter_map(|key| {
            let open = self.open.get(&self.group(key)?)?;
            (!open.missing.contains(key)).then_some(open.round.id)
        })
    }

    pub(super) fn check_round_is_whole(&self, id: u64) -> Result<()> {
        self.open.values().find(|open| open.round.id == id).map_or(Ok(()), |open| Err(open.error()))
    }

    pub(super) fn check_no_open_group(&self) -> Result<()> {
        self.open.values().next().map_or(Ok(()), |open| Err(open.error()))
    }

    /// Takes the key's turn. If `update` clips the norm, returns the group's round.
    pub(super) fn count_push(&mut self, key: &Key, update: &Update) -> Option<GroupRound> {
        let entry = self.entries.get_mut(key)?;
        match update {
            Update::Broadcast => entry.residual = Residual::default(),
            _ => entry.pushes += 1,
        }
        entry.turns += 1;
        let group = update.norm_clipping().and_then(|_| self.group(key))?;
        let mut open = self.open.remove(&group).unwrap_or_else(|| {
            self.serial += 1;
            let missing = self.members(group);
            let slices = missing.iter().map(|key| self.entries[key].spec.slices()).sum();
            OpenGroup {
                round: GroupRound { id: self.serial, slices },
                pushed: key.clone(),
                missing,
            }
        });
        open.missing.remove(key);
        let round = open.round;
        self.open.extend((!open.missing.is_empty()).then_some((group, open)));
        Some(round)
    }

    fn group(&self, key: &Key) -> Option<u64> {
        let entry = self.entries.get(key)?;
        let assigned = self.assigned(&entry.spec, &entry.choice)?;
        assigned.optimizer.clips_norm().then_some(assigned.group)
    }

    fn members(&self, group: u64) -> BTreeSet<Key> {
        self.entries.keys().filter(|key| self.group(key) == Some(group)).cloned().collect()
    }

    fn assigned<'a>(&'a self, spec: &KeySpec, choice: &'a Choice) -> Option<&'a Arc<Assigned>> {
        match choice {
            Choice::Default => self.default.as_ref().filter(|_| spec.layout.dtype().is_float()),
            Choice::OptedOut => None,
            Choice::Own(assigned) => Some(assigned),
        }
    }

    fn assign(&mut self, optimizer: Optimizer) -> Result<Arc<Assigned>> {
        optimizer.settings(0)?;
        self.serial += 1;
        Ok(Arc::new(Assigned { optimizer, group: self.serial }))
    }

    fn choose(&mut self, optimizer: Option<Optimizer>) -> Result<Choice> {
        optimizer.map_or(Ok(Choice::OptedOut), |optimizer| self.assign(optimizer).map(Choice::Own))
    }

    fn set_choice(&mut self, key: &Key, choice: Choice) {
        self.entries.entry(key.clone()).and_modify(|entry| entry.choice = choice);
    }
}

fn with_rate(assigned: &Assigned, lr: Schedule) -> Result<Arc<Assigned>> {
    let optimizer = assigned.optimizer.clone().lr(lr);
    optimizer.settings(0)?;
    Ok(Arc::new(Assigned { optimizer, group: assigned.group }))
}

fn check_fit(spec: &KeySpec, optimizer: &Optimizer) -> Result<()> {
    let KeySpec { key, layout, mode, .. } = spec;
    if !layout.dtype().is_float() {
        invalid!("key {key} holds {}, which cannot be optimized", layout.dtype());
    }
    if optimizer.clips_norm() && *mode != Mode::Sync {
        invalid!(
            "key {key} is in {mode} mode, but clip_norm needs sync; use clip_value, or another optimizer"
        );
    }
    Ok(())
}

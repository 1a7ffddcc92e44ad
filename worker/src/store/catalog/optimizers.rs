//! Tracks the optimizer of each key, and builds the `Update` that tells the servers what to do with
//! the key's next round or step.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use gradmill_common::key::{Key, KeySpec, Mode};
use gradmill_common::optim::{History, Optimizer, Schedule, StateKind};
use gradmill_common::{Error, Result, invalid};
use gradmill_proto::data::{KeyId, Update};
use gradmill_proto::step::{KeyUpdate, MAX_UPDATES};

use super::{Catalog, Entry};

/// The group id of the keys that are clipped by the norm of a whole step.
const WHOLE_STEP: u64 = u64::MAX;

/// An optimizer, shared by the keys that one call has assigned it to. If it clips the norm, all
/// keys with the same `group` id share one norm.
#[derive(Debug)]
pub(in crate::store) struct AssignedOptimizer {
    pub(super) optimizer: Optimizer,
    pub(super) group: u64,
}

/// Where a key's optimizer comes from.
#[derive(Debug, Clone)]
pub(in crate::store) enum OptimizerChoice {
    /// The key follows the store's default optimizer.
    Default,
    /// The key has no optimizer, and each round's result replaces its value.
    OptedOut,
    Own(Arc<AssignedOptimizer>),
}

impl OptimizerChoice {
    /// Returns whether two keys of the same element type have the same optimizer, given their
    /// choices.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Own(ours), Self::Own(theirs)) => Arc::ptr_eq(ours, theirs),
            (Self::Default, Self::Default) | (Self::OptedOut, Self::OptedOut) => true,
            _ => false,
        }
    }
}

impl Catalog {
    pub(in crate::store) fn has_optimizer(&self, key: &Key) -> Result<bool> {
        self.entry(key).map(|entry| self.assigned(&entry.spec, &entry.choice).is_some())
    }

    pub(in crate::store) fn is_default_row_wise(&self) -> bool {
        self.default.as_ref().is_some_and(|assigned| assigned.optimizer.is_row_wise())
    }

    pub(in crate::store) fn set_rate_factor(&mut self, key: &Key, factor: f64) -> Result<()> {
        if !self.entry(key)?.spec.is_table() || !(0.0..=1e9).contains(&factor) {
            invalid!("the rate of key {key} cannot be scaled by {factor}");
        }
        if let Some(entry) = self.entry_mut(key) {
            entry.rate_factor = factor;
        }
        Ok(())
    }

    pub(in crate::store) fn set_default_optimizer(&mut self, optimizer: Optimizer) -> Result<()> {
        self.check_no_open_group()?;
        let assigned = self.assign(optimizer)?;
        let follows = |entry: &&Entry| {
            matches!(entry.choice, OptimizerChoice::Default) && entry.spec.layout.dtype().is_float()
        };
        self.entries()
            .filter(follows)
            .try_for_each(|entry| check_fit(&entry.spec, &assigned.optimizer))?;
        self.default = Some(assigned);
        Ok(())
    }

    pub(in crate::store) fn set_optimizer(
        &mut self,
        keys: &[Key],
        optimizer: Option<Optimizer>,
    ) -> Result<()> {
        self.check_no_open_group()?;
        for key in keys {
            let spec = &self.entry(key)?.spec;
            if let Some(optimizer) = &optimizer {
                check_fit(spec, optimizer)?;
            }
        }
        let choice = self.choose(optimizer)?;
        for key in keys {
            self.set_choice(key, choice.clone());
        }
        Ok(())
    }

    pub(in crate::store) fn set_optimizer_groups(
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
            let choice =
                OptimizerChoice::Own(Arc::new(AssignedOptimizer { optimizer, group: self.serial }));
            for key in &keys {
                self.set_choice(key, choice.clone());
            }
        }
        Ok(())
    }

    pub(in crate::store) fn set_default_learning_rate(&mut self, lr: Schedule) -> Result<()> {
        let Some(default) = &self.default else {
            invalid!("there is no default optimizer; call set_optimizer, or name the keys");
        };
        self.default = Some(with_rate(default, lr)?);
        Ok(())
    }

    pub(in crate::store) fn set_learning_rate(
        &mut self,
        keys: &[Key],
        lr: &Schedule,
    ) -> Result<()> {
        // Keys that shared an optimizer also share its replacement, so that they can stay in one
        // bucket.
        let mut replacements = BTreeMap::new();
        let change = |key| {
            let entry = self.entry(key)?;
            let Some(assigned) = self.assigned(&entry.spec, &entry.choice) else {
                invalid!("key {key} has no optimizer, and so no learning rate");
            };
            replacements
                .entry(Arc::as_ptr(assigned))
                .or_insert_with(|| with_rate(assigned, lr.clone()))
                .clone()
        };
        let changed: Vec<_> = keys.iter().map(change).collect::<Result<_>>()?;
        for (key, assigned) in keys.iter().zip(changed) {
            self.set_choice(key, OptimizerChoice::Own(assigned));
        }
        Ok(())
    }

    /// Returns the update for the next round of each of these distinct keys, without counting a
    /// push.
    pub(in crate::store) fn updates<'a>(
        &self,
        entries: impl Iterator<Item = &'a Entry>,
    ) -> Result<Vec<Update>> {
        // Most keys of a call have the same optimizer and round, so the previous key's update is
        // reused if both match.
        let mut cached_for = (std::ptr::null(), 0);
        let mut cached = Update::Default;
        let update = |entry: &Entry| {
            let Some(assigned) = self.assigned(&entry.spec, &entry.choice) else {
                return Ok(if matches!(entry.choice, OptimizerChoice::OptedOut) {
                    Update::Replace
                } else {
                    Update::Default
                });
            };
            let optimizer_and_round = (Arc::as_ptr(assigned), entry.pushes);
            if cached_for != optimizer_and_round {
                let settings = assigned.optimizer.settings(entry.pushes).map_err(|error| {
                    Error::Invalid(format!(
                        "key {}, round {}: {error}",
                        entry.spec.key, entry.pushes
                    ))
                })?;
                cached_for = optimizer_and_round;
                cached = Update::Optimizer(Arc::new(settings));
            }
            Ok(at_rate_of(entry, cached.clone()))
        };
        entries.map(update).collect()
    }

    /// Returns the updates of step `number`. `entries` must be sorted by id, and pairs each key
    /// with the scale of its gradient. Consecutive keys with the same settings share one update.
    /// For `clip_norm`, see `Ending::clip_norm`.
    pub(in crate::store) fn step_updates<'a>(
        &self,
        entries: impl Iterator<Item = (&'a Entry, f64)>,
        number: u64,
        clip_norm: Option<f64>,
    ) -> Result<Vec<KeyUpdate>> {
        let mut updates = Vec::<KeyUpdate>::new();
        let mut previous: Option<&Entry> = None;
        for (entry, scale) in entries {
            let is_alike = |before: &Entry| {
                before.id + 1 == entry.id
                    && before.choice.is_same(&entry.choice)
                    && before.rate_factor == entry.rate_factor
                    && before.spec.layout.dtype().is_float() == entry.spec.layout.dtype().is_float()
            };
            match updates.last_mut() {
                Some(last) if last.scale == scale && previous.is_some_and(is_alike) => {
                    last.keys.end += 1
                }
                _ => {
                    let mut group = self
                        .assigned(&entry.spec, &entry.choice)
                        .map_or(0, |assigned| assigned.group);
                    let mut update = self.step_update(entry, number)?;
                    if let Update::Optimizer(settings) = &mut update
                        && clip_norm.is_some()
                        && !(entry.spec.is_table() && settings.clip_norm.is_some())
                    {
                        Arc::make_mut(settings).clip_norm = clip_norm;
                        group = WHOLE_STEP;
                    }
                    updates.push(KeyUpdate { keys: entry.id..entry.id + 1, update, scale, group });
                }
            }
            previous = Some(entry);
        }
        if updates.len() > MAX_UPDATES {
            invalid!(
                "a step takes at most {MAX_UPDATES} stretches of keys with different optimizers, not {}; create the \
                 keys that share one together",
                updates.len()
            );
        }
        Ok(updates)
    }

    /// Returns the update of one key in step `number`. Schedules see that number as the round.
    pub(in crate::store) fn step_update(&self, entry: &Entry, number: u64) -> Result<Update> {
        match (self.assigned(&entry.spec, &entry.choice), &entry.choice) {
            (None, OptimizerChoice::OptedOut) => Ok(Update::Replace),
            (None, _) => Ok(Update::Default),
            (Some(assigned), _) => match assigned.optimizer.settings(number) {
                Ok(settings) => Ok(at_rate_of(entry, Update::Optimizer(Arc::new(settings)))),
                Err(error) => invalid!("key {}, step {number}: {error}", entry.spec.key),
            },
        }
    }

    /// Returns a warning if a checkpoint has trained keys without optimizer state that their
    /// current optimizer can use. `states` and `rounds` come from the checkpoint.
    pub(in crate::store) fn warning_of_fresh_state(
        &self,
        states: impl Iterator<Item = (Range<KeyId>, Option<StateKind>)>,
        rounds: &BTreeMap<Key, u64>,
    ) -> Option<String> {
        let by_id = BTreeMap::from_iter(self.entries().map(|entry| (entry.id, entry)));
        let saved = states.flat_map(|(ids, state)| {
            let entries = by_id.range(ids.start..).take_while(move |(id, _)| ids.contains(id));
            entries.map(move |(_, entry)| (entry, state))
        });
        let mut fresh = saved.filter_map(|(entry, saved)| {
            let settings = self.assigned(&entry.spec, &entry.choice)?.optimizer.settings(0).ok()?;
            let key = &entry.spec.key;
            let ours = History::new(&settings).kind();
            let was_pushed = rounds.get(key).is_some_and(|&round| round > 0);
            match saved {
                Some(saved) if saved != ours => Some((key, ours, format!("the state of {saved}"))),
                None if was_pushed && (settings.state_slots() > 0 || settings.is_row_wise()) => {
                    Some((key, ours, "no optimizer state".into()))
                }
                _ => None,
            }
        });
        let (key, ours, saved) = fresh.next()?;
        let others = match fresh.count() {
            0 => String::new(),
            count => format!(", and so do those of {count} more"),
        };
        Some(format!(
            "the checkpoint has {saved} for key {key}, so its optimizer, {ours}, starts afresh{others}"
        ))
    }

    /// Returns the optimizer that applies to a key with this spec and choice, if any.
    pub(super) fn assigned<'a>(
        &'a self,
        spec: &KeySpec,
        choice: &'a OptimizerChoice,
    ) -> Option<&'a Arc<AssignedOptimizer>> {
        match choice {
            OptimizerChoice::Default if spec.layout.dtype().is_float() => self.default.as_ref(),
            OptimizerChoice::Default | OptimizerChoice::OptedOut => None,
            OptimizerChoice::Own(assigned) => Some(assigned),
        }
    }

    /// Validates `optimizer`, and gives it a new group id.
    fn assign(&mut self, optimizer: Optimizer) -> Result<Arc<AssignedOptimizer>> {
        optimizer.settings(0)?;
        self.serial += 1;
        Ok(Arc::new(AssignedOptimizer { optimizer, group: self.serial }))
    }

    pub(super) fn choose(&mut self, optimizer: Option<Optimizer>) -> Result<OptimizerChoice> {
        optimizer.map_or(Ok(OptimizerChoice::OptedOut), |optimizer| {
            self.assign(optimizer).map(OptimizerChoice::Own)
        })
    }

    fn set_choice(&mut self, key: &Key, choice: OptimizerChoice) {
        if let Some(entry) = self.entry_mut(key) {
            entry.choice = choice;
        }
    }
}

/// Multiplies the learning rate of `update` by the key's rate factor.
fn at_rate_of(entry: &Entry, mut update: Update) -> Update {
    if let Update::Optimizer(settings) = &mut update
        && entry.rate_factor != 1.0
    {
        Arc::make_mut(settings).lr = (settings.lr * entry.rate_factor).min(f32::MAX.into());
    }
    update
}

fn with_rate(assigned: &AssignedOptimizer, lr: Schedule) -> Result<Arc<AssignedOptimizer>> {
    let optimizer = assigned.optimizer.clone().lr(lr);
    optimizer.settings(0)?;
    Ok(Arc::new(AssignedOptimizer { optimizer, group: assigned.group }))
}

/// Fails if the key's type, kind or mode does not allow this optimizer.
pub(super) fn check_fit(spec: &KeySpec, optimizer: &Optimizer) -> Result<()> {
    let KeySpec { key, layout, mode, .. } = spec;
    if !layout.dtype().is_float() {
        invalid!("key {key} holds {}, which cannot be optimized", layout.dtype());
    }
    if optimizer.is_row_wise() && !spec.is_table() {
        invalid!(
            "key {key} is no table, so it cannot have a row-wise optimizer; set that for the tables alone"
        );
    }
    if optimizer.clips_norm() && *mode != Mode::Sync {
        invalid!(
            "key {key} is in {mode} mode, but clip_norm needs sync; use clip_value, or another optimizer"
        );
    }
    Ok(())
}

//! `resume_round`, and what a worker skips when it takes the place of another.
//!
//! Barriers and collectives are placed by the pushes that came before them. So a newcomer knows
//! which of them the job has done, or does, without it, with no record of its predecessor's.

use std::collections::{BTreeMap, BTreeSet};

use gradmill_common::key::Key;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::{Result, invalid};
use gradmill_proto::data::KeyId;

use super::catalog::Catalog;
use super::{Keys, Worker};
use crate::CallName;
use crate::client::Call;

/// Where this worker stands in the script that all workers run.
#[derive(Debug, Default)]
pub(super) struct Position {
    /// Those with rounds, of the keys that `resume_round` has named. `None` before that.
    keys: Option<Vec<Key>>,
    /// The first position at which this worker takes part. It is 0 unless it is a newcomer.
    first: u64,
    /// The keys on which a newcomer has taken part in a collective.
    joined: BTreeSet<KeyId>,
}

impl Position {
    pub(super) fn new(is_newcomer: bool) -> Self {
        Self { first: is_newcomer.into(), ..Self::default() }
    }
}

impl Catalog {
    /// See `Mark.position` in `scheduler.proto`.
    pub(super) fn position(&self) -> u64 {
        let Some(keys) = &self.position.keys else { return 0 };
        1 + keys.iter().filter_map(|key| Some(self.entry(key).ok()?.turns)).min().unwrap_or(0)
    }

    /// Whether `resume_round` has been called in a job that survives the loss of workers.
    pub(super) fn is_past_setup(&self) -> bool {
        self.position.keys.is_some()
    }

    /// Whether this worker is at these `rounds`, on the keys that `resume_round` has named.
    pub(super) fn is_at(&self, rounds: &BTreeMap<Key, u64>) -> bool {
        let mut keys = self.position.keys.iter().flatten();
        keys.all(|key| self.entry(key).is_ok_and(|entry| rounds.get(key) == Some(&entry.pushes)))
    }

    /// Whether barriers and collectives at this point of the script go by without this worker.
    pub(super) fn is_excused(&self) -> bool {
        self.position.first > 0 && self.position() < self.position.first
    }

    /// `None` if the round waits for every worker. The setup's do, but for `allreduce`: a newcomer
    /// repeats them, as one that was lost in mid-setup may owe the others its values.
    pub(super) fn position_of_collective(&self, key: &Key) -> Option<u64> {
        (self.is_past_setup() || matches!(key, Key::Scratch(_))).then(|| self.position())
    }

    /// Before `resume_round`, a newcomer's pushes would be taken for repeats, and vanish.
    pub(super) fn check_has_resumed(&self) -> Result<()> {
        if self.position.first > 0 && !self.is_past_setup() {
            invalid!(
                "this worker has taken the place of another; call resume_round before its first push"
            );
        }
        Ok(())
    }
}

impl Worker {
    /// Returns the round at which this worker's loop starts: 0 in a fresh job, that of the checkpoint
    /// after a `load`, and for a worker that has taken a lost one's place, where the job now is.
    ///
    /// Every worker calls it once, after its setup and with the keys that it pushes at every step.
    /// Pull them next, as a replacement then gets the weights that this round starts from.
    pub fn resume_round(&self, keys: impl Keys) -> Result<u64> {
        let _name = CallName::set("resume_round");
        self.check_is_member()?;
        let (mut keys, catalog) = (keys.into_keys(), self.catalog.lock());
        let named = keys.iter().map(|key| catalog.entry(key).map(|entry| (entry.id, entry.pushes)));
        let named = named.collect::<Result<Vec<_>>>()?;
        let Some(own_round) = named.iter().map(|(_, step)| *step).min() else {
            invalid!("resume_round needs at least one key");
        };
        if !self.survives_workers() || catalog.is_past_setup() {
            return Ok(own_round);
        }
        let is_named = BTreeSet::from_iter(named.iter().map(|(id, _)| *id));
        let others =
            catalog.entries().map(|entry| entry.id).filter(|id| !is_named.contains(id)).collect();
        let first_key = named[0].0;
        let call = if self.is_replacement() {
            Call::Resume { named, others }
        } else {
            Call::EndSetup(Vec::from_iter(is_named))
        };
        let pending = self.call(call, catalog.entries().map(|entry| &entry.turn));
        drop(catalog);
        let resumed = pending.output()?.resumed;

        let mut catalog = self.catalog.lock();
        catalog.take_up(&resumed);
        keys.retain(|key| catalog.entry(key).is_ok_and(|entry| entry.spec.mode.has_rounds()));
        let has_rounds = !keys.is_empty();
        catalog.position.keys = Some(keys);
        if self.is_replacement() && has_rounds && self.num_workers() > 1 {
            catalog.position.first = catalog.position() + 1;
        }
        Ok(resumed.iter().find(|each| each.key == first_key).map_or(own_round, |each| each.step))
    }

    /// Whether this worker joined after the start, in the place of one that was lost or has left.
    pub fn is_replacement(&self) -> bool {
        self.driver.job.is_for_newcomer()
    }

    /// Whether barriers and collectives at this point of the script go by without this worker.
    #[doc(hidden)]
    pub fn is_excused(&self) -> bool {
        self.catalog.lock().is_excused()
    }

    /// Whether the job can lose a worker, and go on.
    #[doc(hidden)]
    pub fn survives_workers(&self) -> bool {
        self.driver.job.on_worker_loss != OnWorkerLoss::Fail
    }

    /// Whether this worker takes part in a collective on `keys` now. If so, it knows their rounds.
    pub(super) fn takes_part(&self, keys: &[Key]) -> Result<bool> {
        let mut catalog = self.catalog.lock();
        if !self.is_replacement() || !catalog.is_past_setup() {
            return Ok(true);
        }
        if catalog.is_excused() {
            return Ok(false);
        }
        let mut ids =
            keys.iter().map(|key| Ok(catalog.entry(key)?.id)).collect::<Result<Vec<_>>>()?;
        ids.retain(|&id| catalog.position.joined.insert(id));
        drop(catalog);
        self.catch_up(ids).map(|()| true)
    }

    /// Finds the next round of keys that the job may have pushed without this newcomer.
    pub(super) fn catch_up(&self, others: Vec<KeyId>) -> Result<()> {
        let named = self.catalog.lock().position.keys.clone();
        let Some(named) = named.filter(|_| self.is_replacement() && !others.is_empty()) else {
            return Ok(());
        };
        // Once its first round is over, so is all that the others did without it.
        if self.catalog.lock().check_not_held(&named).is_ok() {
            self.wait_for(&named, Call::Drain)?.output()?;
        }
        let resumed = self.call(Call::Resume { named: Vec::new(), others }, []).output()?.resumed;
        self.catalog.lock().take_up(&resumed);
        Ok(())
    }
}

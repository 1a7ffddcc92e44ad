//! `resume_round`, with which a newcomer takes over in a loop of plain rounds.

use std::collections::BTreeSet;

use gradmill_common::key::Key;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::{Result, invalid};
use gradmill_proto::data::KeyId;

use super::position::Progress;
use super::{Keys, Worker};
use crate::CallName;
use crate::client::Call;

impl Worker {
    /// Returns the round at which this worker's loop starts. That is 0 in a fresh job, the
    /// checkpoint's round after a `load`, and the job's current round for a worker that replaces a
    /// lost one.
    ///
    /// Every worker calls this once, after its setup and with the keys that it pushes at every
    /// step. Pull those keys next, so that a replacement gets the weights that this round starts
    /// from.
    pub fn resume_round(&self, keys: impl Keys) -> Result<u64> {
        let _name = CallName::set("resume_round");
        self.check_is_member()?;
        let mut keys = keys.into_keys();
        let catalog = self.catalog.lock();
        let named = keys.iter().map(|key| catalog.entry(key).map(|entry| (entry.id, entry.pushes)));
        let named = named.collect::<Result<Vec<_>>>()?;
        let Some(own_round) = named.iter().map(|(_, step)| *step).min() else {
            invalid!("resume_round needs at least one key");
        };
        if !self.survives_worker_loss() || catalog.is_past_setup() {
            return Ok(own_round);
        }
        drop(catalog);
        if self.is_replacement() {
            for series in self.all_series() {
                series.find(self)?;
            }
        }
        let catalog = self.catalog.lock();
        let named_ids = BTreeSet::from_iter(named.iter().map(|(id, _)| *id));
        let others =
            catalog.entries().map(|entry| entry.id).filter(|id| !named_ids.contains(id)).collect();
        let first_key = named[0].0;
        let call = if self.is_replacement() {
            Call::Resume { named, others }
        } else {
            Call::EndSetup(Some(Vec::from_iter(named_ids)))
        };
        let pending = self.call(call, catalog.entries().map(|entry| &entry.turn));
        drop(catalog);
        let resumed = pending.output()?.resumed;

        let mut catalog = self.catalog.lock();
        catalog.take_up(&resumed);
        keys.retain(|key| catalog.entry(key).is_ok_and(|entry| entry.spec.mode.has_rounds()));
        let has_rounds = !keys.is_empty();
        catalog.position.progress = Progress::Rounds(keys);
        catalog.position.is_catching_up = false;
        catalog.position.turn_offsets = catalog.turn_offsets();
        catalog.position.seeks_at = self.is_replacement().then(|| catalog.position());
        if self.is_replacement() && has_rounds && self.max_workers() > 1 {
            catalog.position.first_attended = catalog.position() + 1;
        }
        let first = resumed.iter().find(|counts| counts.key == first_key);
        Ok(first.map_or(own_round, |counts| counts.step))
    }

    /// Returns whether this worker joined after the job's start, either in the place of a worker
    /// that was lost or has left, or as an additional one.
    pub fn is_replacement(&self) -> bool {
        self.driver.job.is_for_newcomer()
    }

    /// Returns whether the job runs this part of the script without this worker, or has already
    /// done so.
    #[doc(hidden)]
    pub fn is_behind_job(&self) -> bool {
        self.catalog.lock().is_behind_job()
    }

    /// Returns whether the job can continue after losing a worker.
    #[doc(hidden)]
    pub fn survives_worker_loss(&self) -> bool {
        self.driver.job.on_worker_loss != OnWorkerLoss::Fail
    }

    /// Returns whether the job waits for a lost worker to be replaced.
    #[doc(hidden)]
    pub fn waits_for_replacements(&self) -> bool {
        self.driver.job.on_worker_loss == OnWorkerLoss::Wait
    }

    /// Returns whether this worker takes part in a broadcast on `keys` at this point of the script.
    /// If it does, it has also caught up with those keys' rounds.
    pub(super) fn takes_part(&self, keys: &[Key]) -> Result<bool> {
        let mut catalog = self.catalog.lock();
        if !self.is_replacement() || !catalog.goes_by_rounds() {
            return Ok(true);
        }
        if catalog.is_behind_job() {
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
        let mut catalog = self.catalog.lock();
        let inherited = others.iter().filter_map(|id| catalog.position.later_keys.remove(id));
        let inherited = Vec::from_iter(inherited);
        catalog.take_up(&inherited);
        let named = match &catalog.position.progress {
            Progress::Rounds(named) if self.is_replacement() && !others.is_empty() => named.clone(),
            _ => return Ok(()),
        };
        drop(catalog);
        // Once its first round is over, so is all that the others did without it.
        if self.catalog.lock().check_not_held(&named).is_ok() {
            self.wait_for(&named, Call::Drain)?.output()?;
        }
        let resumed = self.call(Call::Resume { named: Vec::new(), others }, []).output()?.resumed;
        self.catalog.lock().take_up(&resumed);
        Ok(())
    }
}

//! Works out how far the script has come, from the worker's position and its keys' push counts.

use gradmill_common::{Result, invalid};
use gradmill_proto::journal::SETUP;

use super::Catalog;
use crate::store::position::Progress;

impl Catalog {
    /// See `BarrierId.position` in `scheduler.proto`.
    pub(in crate::store) fn position(&self) -> u64 {
        match &self.position.progress {
            Progress::Setup => SETUP,
            Progress::Rounds(_) => 1 + self.named_turns().min().unwrap_or(0),
            Progress::Steps(position) => *position,
        }
    }

    /// Returns whether this worker, under `resume_round`, has already pushed a part of the next
    /// round.
    pub(in crate::store) fn is_mid_round(&self) -> bool {
        let Progress::Rounds(keys) = &self.position.progress else { return false };
        self.turn_offsets() != self.position.turn_offsets
            || keys.iter().any(|key| self.entry(key).is_ok_and(|clock| clock.has_open_step))
    }

    /// Returns how many turns each key of `Progress::Rounds` is ahead of the key with the fewest.
    pub(in crate::store) fn turn_offsets(&self) -> Vec<u64> {
        let least = self.named_turns().min().unwrap_or(0);
        self.named_turns().map(|turns| turns - least).collect()
    }

    fn named_turns(&self) -> impl Iterator<Item = u64> {
        let keys =
            if let Progress::Rounds(keys) = &self.position.progress { &keys[..] } else { &[] };
        keys.iter().filter_map(|key| Some(self.entry(key).ok()?.turns))
    }

    /// Returns whether `resume_round` or `steps` has been called, in a job that survives the loss
    /// of workers.
    pub(in crate::store) fn is_past_setup(&self) -> bool {
        !matches!(self.position.progress, Progress::Setup)
    }

    /// Returns whether the position follows the rounds of `resume_round`.
    pub(in crate::store) fn goes_by_rounds(&self) -> bool {
        matches!(self.position.progress, Progress::Rounds(_))
    }

    /// Returns whether the job runs this part of the script without this worker, or has already
    /// done so.
    pub(in crate::store) fn is_behind_job(&self) -> bool {
        self.position.is_catching_up || self.position() < self.position.first_attended
    }

    /// Returns the position that a broadcast carries, or `None` if its round must wait for every
    /// worker.
    pub(in crate::store) fn position_of_collective(&self) -> Option<u64> {
        self.goes_by_rounds().then(|| self.position())
    }

    /// Fails if this newcomer has not found its place in the job yet. Until it has, the servers
    /// would take its pushes for resends, and silently drop them.
    pub(in crate::store) fn check_has_resumed(&self) -> Result<()> {
        if self.position.is_catching_up {
            invalid!(
                "this worker has joined a running job; call steps or resume_round before its first push"
            );
        }
        Ok(())
    }
}

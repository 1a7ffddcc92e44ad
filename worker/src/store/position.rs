//! Where a worker is in the script that all workers run. That names its barriers and gathers, so that a newcomer
//! gives each the name that the others do.

use std::collections::{BTreeMap, BTreeSet};

use gradmill_common::key::Key;
use gradmill_common::{Result, invalid};
use gradmill_proto::control::Mark;
use gradmill_proto::data::KeyId;
use gradmill_proto::journal::SETUP;

use super::catalog::Catalog;
use crate::client::Resumed;

/// The last position of each loop of steps is that of the code after it.
const AFTER_LOOP: u64 = Mark::FIRST_LOOP - 1;

const MOST_LOOPS: u64 = u64::MAX / Mark::FIRST_LOOP - 1;

/// What moves the position on. In a job that no worker can join, it stays in the setup.
#[derive(Debug, Default)]
pub(super) enum Progress {
    #[default]
    Setup,
    /// The pushes of these keys, which are those with rounds of the ones that `resume_round` has named.
    Rounds(Vec<Key>),
    /// The iterations of `steps`, which have come to this position.
    Steps(u64),
}

#[derive(Debug, Default)]
pub(super) struct Position {
    pub(super) progress: Progress,
    /// Whether this is a newcomer that has yet to find where the job is.
    pub(super) is_catching_up: bool,
    /// How many turns each named key was ahead of the last at `resume_round`, as by a broadcast in the setup.
    pub(super) leads: Vec<u64>,
    /// The position of the latest gather, and the index of the next one there.
    pub(super) next_gather: (u64, u64),
    /// For a newcomer under `steps`: how far the job has come with keys that this script has yet to create.
    pub(super) later_keys: BTreeMap<KeyId, Resumed>,
    /// The rest is for a newcomer under `resume_round`. Barriers and broadcasts before this position go by
    /// without it.
    pub(super) first: u64,
    /// The position of its first round, until it knows the index of a gather there.
    pub(super) seeks_at: Option<u64>,
    /// The keys on which it has taken part in a broadcast.
    pub(super) joined: BTreeSet<KeyId>,
}

impl Position {
    pub(super) fn new(is_newcomer: bool) -> Self {
        Self { is_catching_up: is_newcomer, ..Self::default() }
    }

    /// How many loops of steps the script has begun.
    pub(super) fn loops(&self) -> u64 {
        if let Progress::Steps(position) = self.progress { loop_of(position) } else { 0 }
    }

    pub(super) fn begin_loop(&mut self) {
        self.progress = Progress::Steps((self.loops() + 1).min(MOST_LOOPS) * Mark::FIRST_LOOP);
    }

    /// Without a number, all iterations of the loop have one position.
    pub(super) fn begin_iteration(&mut self, number: Option<u64>) {
        let within = number.map_or(0, |number| number.saturating_add(1).min(AFTER_LOOP - 1));
        self.progress = Progress::Steps(self.loops() * Mark::FIRST_LOOP + within);
    }

    pub(super) fn end_loop(&mut self) {
        if self.loops() > 0 {
            self.progress = Progress::Steps(self.loops() * Mark::FIRST_LOOP + AFTER_LOOP);
        }
    }
}

/// Which loop of steps a position is in or after, counted from 1.
pub(super) fn loop_of(position: u64) -> u64 {
    position / Mark::FIRST_LOOP
}

pub(super) fn is_outside_loops(position: u64) -> bool {
    position == SETUP || position % Mark::FIRST_LOOP == AFTER_LOOP
}

impl Catalog {
    /// See `Mark.position` in `scheduler.proto`.
    pub(super) fn position(&self) -> u64 {
        match &self.position.progress {
            Progress::Setup => SETUP,
            Progress::Rounds(_) => 1 + self.named_turns().min().unwrap_or(0),
            Progress::Steps(position) => *position,
        }
    }

    /// Under `resume_round`: whether it has pushed some of the next round already.
    pub(super) fn is_mid_round(&self) -> bool {
        let Progress::Rounds(keys) = &self.position.progress else { return false };
        self.leads() != self.position.leads
            || keys.iter().any(|key| self.entry(key).is_ok_and(|clock| clock.has_open_step))
    }

    pub(super) fn leads(&self) -> Vec<u64> {
        let least = self.named_turns().min().unwrap_or(0);
        self.named_turns().map(|turns| turns - least).collect()
    }

    fn named_turns(&self) -> impl Iterator<Item = u64> {
        let keys =
            if let Progress::Rounds(keys) = &self.position.progress { &keys[..] } else { &[] };
        keys.iter().filter_map(|key| Some(self.entry(key).ok()?.turns))
    }

    /// Whether `resume_round` or `steps` has been called in a job that survives the loss of workers.
    pub(super) fn is_past_setup(&self) -> bool {
        !matches!(self.position.progress, Progress::Setup)
    }

    pub(super) fn goes_by_rounds(&self) -> bool {
        matches!(self.position.progress, Progress::Rounds(_))
    }

    /// Whether the job has done this part of the script without this worker, or does so.
    pub(super) fn is_excused(&self) -> bool {
        self.position.is_catching_up || self.position() < self.position.first
    }

    /// That of a broadcast, unless its round waits for every worker.
    pub(super) fn position_of_collective(&self) -> Option<u64> {
        self.goes_by_rounds().then(|| self.position())
    }

    /// Until then, a newcomer's pushes would be taken for repeats, and vanish.
    pub(super) fn check_has_resumed(&self) -> Result<()> {
        if self.position.is_catching_up {
            invalid!(
                "this worker has joined a running job; call steps or resume_round before its first push"
            );
        }
        Ok(())
    }
}

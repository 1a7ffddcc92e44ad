//! Tracks a worker's position in the script that all workers run. Barriers and gathers are named by
//! their position, so a newcomer can give each one the same name as the other workers do.

use std::collections::{BTreeMap, BTreeSet};

use gradmill_common::key::Key;
use gradmill_proto::control::BarrierId;
use gradmill_proto::data::KeyId;
use gradmill_proto::journal::SETUP;

use crate::client::Resumed;

/// Each loop of steps has a range of positions. The last one in that range, at this offset, stands
/// for the code after the loop.
const AFTER_LOOP: u64 = BarrierId::FIRST_LOOP - 1;

const MAX_LOOPS: u64 = u64::MAX / BarrierId::FIRST_LOOP - 1;

/// What advances the position. In a job that no worker can join, the position stays at the setup.
#[derive(Debug, Default)]
pub(super) enum Progress {
    #[default]
    Setup,
    /// The pushes of these keys: the keys given to `resume_round` that have rounds.
    Rounds(Vec<Key>),
    /// The iterations of `steps`, which have reached this position.
    Steps(u64),
}

#[derive(Debug, Default)]
pub(super) struct Position {
    pub(super) progress: Progress,
    /// Whether this worker is a newcomer that has yet to find out where the job is.
    pub(super) is_catching_up: bool,
    /// For each key of `Progress::Rounds`, how many turns it was ahead of the key with the fewest
    /// when `resume_round` was called. A broadcast in the setup can put a key ahead.
    pub(super) turn_offsets: Vec<u64>,
    /// The position of the latest gather, and the index of the next gather at that position.
    pub(super) next_gather: (u64, u64),
    /// For a newcomer under `steps`: the job's progress with keys that this script has yet to
    /// create.
    pub(super) later_keys: BTreeMap<KeyId, Resumed>,
    /// For a newcomer under `resume_round`: the first position at which it takes part in barriers
    /// and broadcasts. Earlier ones complete without it.
    pub(super) first_attended: u64,
    /// For a newcomer under `resume_round`: the position of its first round, until it has learnt
    /// the index of a gather there.
    pub(super) seeks_at: Option<u64>,
    /// Whether the next gather is the first of a newcomer that has found no donor, and so runs all
    /// parts of the open step again.
    pub(super) starts_over: bool,
    /// For a newcomer under `resume_round`: the keys on which it has taken part in a broadcast.
    pub(super) joined: BTreeSet<KeyId>,
}

impl Position {
    pub(super) fn new(is_newcomer: bool) -> Self {
        Self { is_catching_up: is_newcomer, ..Self::default() }
    }

    /// Returns how many loops of steps the script has begun.
    pub(super) fn loops(&self) -> u64 {
        if let Progress::Steps(position) = self.progress { loop_of(position) } else { 0 }
    }

    pub(super) fn begin_loop(&mut self) {
        self.progress = Progress::Steps((self.loops() + 1).min(MAX_LOOPS) * BarrierId::FIRST_LOOP);
    }

    /// Moves to the iteration of step `number`. Without a number, all iterations of the loop share
    /// one position.
    pub(super) fn begin_iteration(&mut self, number: Option<u64>) {
        let within = number.map_or(0, |number| number.saturating_add(1).min(AFTER_LOOP - 1));
        self.progress = Progress::Steps(self.loops() * BarrierId::FIRST_LOOP + within);
    }

    pub(super) fn end_loop(&mut self) {
        if self.loops() > 0 {
            self.progress = Progress::Steps(self.loops() * BarrierId::FIRST_LOOP + AFTER_LOOP);
        }
    }
}

/// Returns the loop of steps that `position` is in or after, counted from 1.
pub(super) fn loop_of(position: u64) -> u64 {
    position / BarrierId::FIRST_LOOP
}

pub(super) fn is_outside_loops(position: u64) -> bool {
    position == SETUP || position % BarrierId::FIRST_LOOP == AFTER_LOOP
}

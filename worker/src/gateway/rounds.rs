//! Counts each key's pushes, so that one which names its round counts once however often it comes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use gradmill_common::key::Key;
use gradmill_common::{Error, Result};
use parking_lot::{Condvar, Mutex};
use tonic::Code;

use super::convert::Refusal;

/// How a push ended, once it has. A repeat of it gets the same.
pub(super) type Ending = Arc<OnceLock<Result<()>>>;

#[derive(Default)]
pub(super) struct Rounds {
    state: Mutex<State>,
    freed: Condvar,
}

#[derive(Default)]
struct State {
    /// For each key that has been pushed: how often, and how the last push ended.
    pushes: BTreeMap<Key, (u64, Ending)>,
    /// The keys of the pushes that are being started. Starting may block, so it holds no lock.
    starting: BTreeSet<Key>,
}

pub(super) enum Push<T> {
    /// What `start` gave. The caller must set the ending.
    New(T, Ending),
    /// The endings of the first calls, as far as those are the keys' last pushes.
    Repeat(Vec<Ending>),
}

impl Rounds {
    /// Calls `start`, unless `round` has been pushed before. If it fails, the turn is not used.
    pub(super) fn push<T>(
        &self,
        keys: &[Key],
        round: Option<u64>,
        start: impl FnOnce() -> Result<T, Error>,
    ) -> Result<Push<T>, Refusal> {
        let keys = BTreeSet::from_iter(keys.iter().cloned());
        let mut state = self.state.lock();
        self.freed.wait_while(&mut state, |state| !state.starting.is_disjoint(&keys));
        if let Some(round) = round {
            let due = |key| state.pushes.get(key).map_or(0, |(count, _)| *count);
            if keys.iter().all(|key| round < due(key)) {
                let latest = keys
                    .iter()
                    .map(|key| &state.pushes[key])
                    .filter(|(count, _)| round + 1 == *count);
                return Ok(Push::Repeat(latest.map(|(_, ending)| ending.clone()).collect()));
            }
            if let Some(key) = keys.iter().find(|key| round != due(key)) {
                let problem = format!(
                    "key {key}: the next round of this worker is {}, not {round}",
                    due(key)
                );
                return Err(Refusal::new(Code::FailedPrecondition, problem));
            }
        }

        state.starting.extend(keys.iter().cloned());
        let (started, ending) =
            (parking_lot::MutexGuard::unlocked(&mut state, start), Ending::default());
        for key in keys {
            state.starting.remove(&key);
            if started.is_ok() {
                let (count, last) = state.pushes.entry(key).or_default();
                (*count, *last) = (*count + 1, ending.clone());
            }
        }
        self.freed.notify_all();
        Ok(Push::New(started?, ending))
    }
}

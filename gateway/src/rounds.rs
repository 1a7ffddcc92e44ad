//! Makes pushes safe to repeat. The gateway counts each key's pushes, so that a push which names
//! its round counts once however often a client sends it.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use gradmill_common::Result;
use gradmill_common::key::Key;
use gradmill_proto::v1 as pb;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::SetOnce;
use tonic::Code;

use crate::convert::Refusal;

/// The result of a push, set once the push has ended. A repeat of the push gets the same result.
pub(crate) type Ending = Arc<SetOnce<Result<()>>>;

/// The count of each key's pushes.
#[derive(Default)]
pub(crate) struct Rounds {
    state: Mutex<State>,
    /// Notified whenever keys leave `State::starting`.
    freed: Condvar,
}

#[derive(Default)]
struct State {
    last: BTreeMap<Key, LastPush>,
    /// For each key that `ResumeRound` has named, the round at which its count starts.
    first: BTreeMap<Key, u64>,
    /// The keys whose pushes are being started. Starting may block, so the lock is not held
    /// meanwhile, and other pushes of these keys wait.
    starting: BTreeSet<Key>,
}

struct LastPush {
    round: u64,
    digest: u64,
    ending: Ending,
}

pub(crate) enum Push<T> {
    /// The push is new, and this is what `start` returned. The caller must set the ending.
    New(T, Ending),
    /// The push is a repeat, and these are the endings of the original calls.
    Repeat(Vec<Ending>),
}

impl Rounds {
    /// Calls `start`, unless this push repeats the last push of all its keys. If `start` fails, the
    /// round is not used up. `tensors` has one tensor for each key, or none for an abstention.
    pub(crate) fn push<T>(
        &self,
        keys: &[Key],
        tensors: &[pb::Tensor],
        round: Option<u64>,
        start: impl FnOnce() -> Result<T>,
    ) -> Result<Push<T>, Refusal> {
        let digests = keys.iter().enumerate().map(|(index, key)| (key, digest(tensors.get(index))));
        let digests = BTreeMap::from_iter(digests);
        let mut state = self.state.lock();
        self.freed
            .wait_while(&mut state, |state| keys.iter().any(|key| state.starting.contains(key)));
        if let Some(round) = round {
            let repeated = |(key, digest): (&&Key, &u64)| {
                let last = state
                    .last
                    .get(*key)
                    .filter(|last| (last.round, last.digest) == (round, *digest));
                last.map(|last| last.ending.clone())
            };
            if let Some(endings) = digests.iter().map(repeated).collect() {
                return Ok(Push::Repeat(endings));
            }
            if let Some(key) = keys.iter().find(|key| round != state.next_round(key)) {
                let problem = format!(
                    "key {key}: the next round of this worker is {}, not {round}, and this is no \
                     repeat of its last push",
                    state.next_round(key)
                );
                return Err(Refusal::new(Code::FailedPrecondition, problem));
            }
        }

        state.starting.extend(keys.iter().cloned());
        let started = MutexGuard::unlocked(&mut state, start);
        let ending = Ending::default();
        for (key, digest) in digests {
            state.starting.remove(key);
            if started.is_ok() {
                let last =
                    LastPush { round: state.next_round(key), digest, ending: ending.clone() };
                state.last.insert(key.clone(), last);
            }
        }
        self.freed.notify_all();
        Ok(Push::New(started?, ending))
    }

    /// Makes the count of each of `keys` start at `round`.
    pub(crate) fn start_at(&self, keys: Vec<Key>, round: u64) {
        self.state.lock().first.extend(keys.into_iter().map(|key| (key, round)));
    }

    /// Returns the ending of a key's last push, if that push was for `round`.
    pub(crate) fn ending(&self, key: &Key, round: u64) -> Option<Ending> {
        self.state
            .lock()
            .last
            .get(key)
            .filter(|last| last.round == round)
            .map(|last| last.ending.clone())
    }
}

impl State {
    /// Returns the round that the key's next push must name.
    fn next_round(&self, key: &Key) -> u64 {
        self.last
            .get(key)
            .map_or_else(|| self.first.get(key).copied().unwrap_or(0), |last| last.round + 1)
    }
}

/// Hashes a sample of a tensor. That is enough to tell a true repeat from a new push by a client
/// that has forgotten to advance its round.
fn digest(tensor: Option<&pb::Tensor>) -> u64 {
    const SAMPLE: usize = 1024;
    let mut hasher = DefaultHasher::new();
    if let Some(pb::Tensor { shape, data, values, .. }) = tensor {
        let head = &data[..data.len().min(SAMPLE)];
        let tail = &data[data.len().saturating_sub(SAMPLE)..];
        (shape, head, tail).hash(&mut hasher);
        for value in values.iter().take(SAMPLE) {
            value.to_bits().hash(&mut hasher);
        }
    }
    hasher.finish()
}

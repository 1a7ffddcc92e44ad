//! Counts each key's pushes, so that one which names its round counts once however often it comes.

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

/// How a push ended, once it has. A repeat of it gets the same.
pub(crate) type Ending = Arc<SetOnce<Result<()>>>;

#[derive(Default)]
pub(crate) struct Rounds {
    state: Mutex<State>,
    freed: Condvar,
}

#[derive(Default)]
struct State {
    last: BTreeMap<Key, LastPush>,
    /// Where `ResumeRound` has made the count start.
    first: BTreeMap<Key, u64>,
    /// The keys of the pushes that are being started. Starting may block, so it holds no lock.
    starting: BTreeSet<Key>,
}

struct LastPush {
    round: u64,
    digest: u64,
    ending: Ending,
}

pub(crate) enum Push<T> {
    /// What `start` gave. The caller must set the ending.
    New(T, Ending),
    /// The endings of the first calls.
    Repeat(Vec<Ending>),
}

impl Rounds {
    /// Calls `start`, unless this repeats the keys' last push. If it fails, the turn is not used.
    /// There is a tensor for each key, or none in an abstention.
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
            if let Some(key) = keys.iter().find(|key| round != state.due(key)) {
                let problem = format!(
                    "key {key}: the next round of this worker is {}, not {round}, and this is no \
                     repeat of its last push",
                    state.due(key)
                );
                return Err(Refusal::new(Code::FailedPrecondition, problem));
            }
        }

        state.starting.extend(keys.iter().cloned());
        let (started, ending) = (MutexGuard::unlocked(&mut state, start), Ending::default());
        for (key, digest) in digests {
            state.starting.remove(key);
            if started.is_ok() {
                let last = LastPush { round: state.due(key), digest, ending: ending.clone() };
                state.last.insert(key.clone(), last);
            }
        }
        self.freed.notify_all();
        Ok(Push::New(started?, ending))
    }

    pub(crate) fn start_at(&self, keys: Vec<Key>, round: u64) {
        self.state.lock().first.extend(keys.into_iter().map(|key| (key, round)));
    }

    /// The ending of a key's last push, if that was of `round`.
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
    fn due(&self, key: &Key) -> u64 {
        self.last
            .get(key)
            .map_or_else(|| self.first.get(key).copied().unwrap_or(0), |last| last.round + 1)
    }
}

/// Tells a repeat from the push of a client that has forgotten to count. A sample will do for that.
fn digest(tensor: Option<&pb::Tensor>) -> u64 {
    const SAMPLE: usize = 1024;
    let mut hasher = DefaultHasher::new();
    if let Some(pb::Tensor { shape, data, values, .. }) = tensor {
        (shape, &data[..data.len().min(SAMPLE)], &data[data.len().saturating_sub(SAMPLE)..])
            .hash(&mut hasher);
        values.iter().take(SAMPLE).for_each(|value| value.to_bits().hash(&mut hasher));
    }
    hasher.finish()
}

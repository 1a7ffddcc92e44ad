//! Tests keys that share buckets because they are created and pushed together, and rounds that are
//! skipped.
//!
//! In each round, each worker divides the small keys among its calls at random, so buckets are
//! merged and split at every point of their rounds. In one round, worker 0 pushes a bad value in a
//! single element of one key. That whole key must then skip the round, and no other key may.

use std::collections::BTreeMap;
use std::sync::Arc;

use gradmill::{DType, KeySpec, Layout, Mode, Optimizer, Reduce};
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_proto::data::{KeyId, Update};
use gradmill_worker::client::{Arrival, Call, CallId, Contribution, Item, NewKey, Output, Placed};
use rand::seq::SliceRandom;
use rand::{Rng, RngExt};

use crate::program::{MAX_ROUNDS, Plan, amount, tensor};

/// The small keys have 1, 2, 3 and 4 elements. Now and then a key of two slices follows them.
const SMALL: usize = 4;
const LARGE_ELEMENTS: usize = 140_000;

/// The learning rate. The largest finite gradient overflows when it is multiplied by this.
const RATE: f64 = 2.0;

#[derive(Debug)]
pub struct BatchPlan {
    keys: usize,
    mode: Mode,
    /// A round, a key, and the bad value that worker 0 pushes there as the last element.
    spoilt: (u64, usize, f64),
    /// The probability that two neighbouring small keys go into different calls.
    cuts: f64,
}

#[derive(Debug, Clone, Copy)]
pub enum BatchCall {
    Init,
    /// Pushes and pulls this many `keys`, starting at `first`.
    Push {
        first: usize,
        keys: usize,
        round: u64,
    },
}

impl BatchPlan {
    pub fn new(policy: Option<OnWorkerLoss>, rng: &mut impl Rng) -> Self {
        // The slices of a key may differ in the last push of a worker that was given up.
        let has_large = rng.random_bool(0.05) && policy != Some(OnWorkerLoss::Continue);
        let key = if has_large { SMALL } else { rng.random_range(0..SMALL) };
        Self {
            keys: SMALL + usize::from(has_large),
            mode: [Mode::Sync, Mode::Sync, Mode::Async, Mode::Stale(1)][rng.random_range(0..4)],
            spoilt: (
                rng.random_range(0..MAX_ROUNDS),
                key,
                if rng.random() { f64::NAN } else { f64::MAX },
            ),
            cuts: [0.0, 0.1, 0.4][rng.random_range(0..3)],
        }
    }

    /// Draws one worker's calls for a round.
    pub fn calls(&self, round: u64, rng: &mut impl Rng) -> Vec<BatchCall> {
        let starts = Vec::from_iter(
            (0..=self.keys).filter(|&key| key == 0 || key >= SMALL || rng.random_bool(self.cuts)),
        );
        let mut calls = Vec::from_iter(starts.windows(2).map(|pair| BatchCall::Push {
            first: pair[0],
            keys: pair[1] - pair[0],
            round,
        }));
        calls.shuffle(rng);
        calls
    }
}

fn elements(key: usize) -> usize {
    if key < SMALL { key + 1 } else { LARGE_ELEMENTS }
}

/// Makes and checks one worker's calls on the keys of a [`BatchPlan`].
pub struct Batch {
    plan: Arc<Plan>,
    rank: u32,
    placed: Vec<Placed>,
    /// The open calls, each with the value that every bucket has returned for each of its keys.
    calls: BTreeMap<CallId, (BatchCall, Vec<(usize, f64)>)>,
}

impl Batch {
    pub fn new(plan: Arc<Plan>, rank: u32) -> Self {
        Self { plan, rank, placed: Vec::new(), calls: BTreeMap::new() }
    }

    pub fn ids(&self) -> impl Iterator<Item = KeyId> {
        self.placed.iter().map(|placed| placed.id)
    }

    pub fn start(&mut self, id: CallId, call: BatchCall) -> Call {
        self.calls.insert(id, (call, Vec::new()));
        let batch = self.plan.batch.as_ref().unwrap();
        let BatchCall::Push { first, keys, round } = call else {
            let new_key = |key| {
                let layout = Layout::new(&[elements(key)], DType::F64).unwrap();
                let spec =
                    KeySpec::new(format!("b{key}").into(), layout, None, batch.mode, Reduce::Sum);
                NewKey { spec: Arc::new(spec), value: tensor(0.0, elements(key)), state_slots: 0 }
            };
            return Call::Init((0..batch.keys).map(new_key).collect());
        };
        let gradient = |key: usize| {
            let mut values =
                vec![-amount(self.rank, round) * (key + 1) as f64 / RATE; elements(key)];
            if (self.rank, round, key) == (0, batch.spoilt.0, batch.spoilt.1) {
                values[elements(key) - 1] = batch.spoilt.2;
            }
            values.into_iter().flat_map(f64::to_le_bytes)
        };
        let item = |run: &[usize]| {
            let push = Contribution {
                gradient: Ok(Some(
                    Vec::from_iter(run.iter().flat_map(|&key| gradient(key))).into(),
                )),
                codec: None,
                weight: 1.0,
                step: round + 1,
                position: None,
                update: Update::Optimizer(Arc::new(Optimizer::sgd(RATE).settings(round).unwrap())),
                group: None,
            };
            Item {
                key: self.placed[run[0]].id,
                keys: run.len() as u32,
                priority: 0,
                push: Some(push),
                pull: true,
                pull_codec: None,
            }
        };
        let are_neighbours = |&a: &usize, &b: &usize| {
            let [a, b] = [a, b].map(|key| self.placed[key]);
            (a.id.wrapping_add(1), a.shard) == (b.id, b.shard)
        };
        Call::Exchange(
            Vec::from_iter(first..first + keys).chunk_by(are_neighbours).map(item).collect(),
        )
    }

    pub fn deliver(&mut self, call: CallId, Arrival { keys, value, .. }: &Arrival) {
        let (BatchCall::Push { first, .. }, seen) = self.calls.get_mut(&call).unwrap() else {
            panic!("an init has no value")
        };
        let mut rest = &value[..];
        for key in *first + keys.start..*first + keys.end {
            let own = rest.split_off(..rest.len().min(8 * elements(key))).unwrap();
            let value = f64::from_le_bytes(own[..8].try_into().unwrap());
            assert!(own == tensor(value, own.len() / 8), "key {key} has changed in part");
            seen.push((key, value / (key + 1) as f64));
        }
    }

    /// Checks the values that a call has returned. `output` is `None` if the call has reported a
    /// skipped round.
    pub fn finish(&mut self, call: CallId, output: Option<Output>) {
        let (BatchCall::Push { first, keys, round }, seen) = self.calls.remove(&call).unwrap()
        else {
            self.placed = output.unwrap().keys;
            return;
        };
        let plan = &self.plan;
        let batch = self.plan.batch.as_ref().unwrap();
        let is_sync = batch.mode == Mode::Sync;
        let is_spoilt = |key, rank, theirs| {
            (theirs, key) == (batch.spoilt.0, batch.spoilt.1)
                && theirs < plan.rounds[0]
                && (is_sync || rank == 0)
        };
        let is_skipped = (first..first + keys).any(|key| is_spoilt(key, self.rank, round));
        // A replacement may repeat a push whose outcome is forgotten.
        assert!(
            output.is_none() == is_skipped || (is_skipped && plan.has_victims()),
            "round {round} of keys from {first}"
        );
        assert!((first..first + keys).all(|key| seen.iter().any(|(other, _)| *other == key)));
        for (key, value) in seen {
            for (rank, &rounds) in (0..).zip(&plan.rounds) {
                for theirs in 0..MAX_ROUNDS {
                    let allowed = match () {
                        _ if theirs >= rounds || (is_spoilt(key, rank, theirs) && rank == 0) => {
                            0..=0
                        }
                        _ if plan.has_gaps(rank) || plan.has_gaps(0) => 0..=1,
                        _ if is_spoilt(key, rank, theirs) => 0..=0,
                        _ if theirs <= round && (is_sync || rank == self.rank) => 1..=1,
                        _ if is_sync => 0..=0,
                        _ => 0..=1,
                    };
                    let count = (value / amount(rank, theirs)) as u64 % 4;
                    assert!(
                        value.is_finite() && allowed.contains(&count),
                        "key b{key}, round {round}: push {theirs} of worker {rank} counts {count} times"
                    );
                }
            }
        }
    }
}

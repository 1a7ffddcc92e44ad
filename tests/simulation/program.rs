//! What the simulated workers do, and what they must see.
//!
//! Every key runs SGD at a rate of 1, and each push adds a power of four of its own. The digits of
//! a value in base four therefore say how often each push has counted.
//!
//! Beside those, the keys of [`batch`](crate::batch) are pushed several at a time, and have rounds that
//! must be skipped.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bytes::Bytes;
use gradmill::{DType, Key, KeySpec, Layout, Mode, Optimizer, Reduce, Terms};
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::table::{TableSpec, partition_of, partitions_in};
use gradmill_proto::data::{KeyId, Recipient, RowVerb, Update};
use gradmill_proto::job::JobView;
use gradmill_proto::journal::Want;
use gradmill_worker::client::{
    Arrival, Call, CallId, Contribution, GroupRound, Item, NewKey, Output, Piece, RowItem, RowWork,
};
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use rand::{Rng, RngExt};

use crate::batch::{Batch, BatchCall, BatchPlan};
use crate::disk::Disk;
use crate::steps::StepPlan;
use crate::tables::TablePlan;

pub const MAX_ROUNDS: u64 = 6;
const ROW: u64 = 7;
const STALENESS: u64 = 1;
const CLIP_NORM: f64 = 3.0;
const QUORUM: Mode = Mode::Quorum { pushes: 1, grace: Duration::from_millis(10) };
const MODES: [Mode; 7] =
    [Mode::Sync, Mode::Sync, Mode::Async, Mode::Stale(STALENESS), QUORUM, Mode::Sync, Mode::Sync];

/// The keys that form a `clip_norm` group.
const CLIPPED: Range<usize> = 5..7;

/// No server has room for a bucket that holds just this.
pub const TOO_LARGE: f64 = -1.0;

/// What all workers of a job have in common.
#[derive(Debug)]
pub struct Plan {
    /// By rank. They differ, so workers leave while others go on.
    pub rounds: Vec<u64>,
    barrier_after: Vec<bool>,
    /// Of key 0, which now and then has several slices.
    pub elements: usize,
    /// Now and then one key is a table, of which one row is used.
    table: Option<usize>,
    /// The job starts with an init of all keys, one of which does not fit.
    false_start: bool,
    /// Worker 0 goes to a barrier that the others will never reach.
    pub deadlock: bool,
    /// Nodes will be lost, and the job is to go on.
    is_resilient: bool,
    pub policy: OnWorkerLoss,
    pub batch: Option<BatchPlan>,
    /// With this, the workers run [`Stepper`](crate::steps::Stepper) in place of [`Program`].
    pub steps: Option<StepPlan>,
    /// With any of these, they run [`Member`](crate::collectives::Member).
    pub collectives: Vec<Arc<Terms>>,
    /// With this, they run [`Streamer`](crate::tables::Streamer).
    pub table_stream: Option<TablePlan>,
    /// With this, they run [`Sharer`](crate::parts::Sharer).
    pub has_parts: bool,
    pub disk: Mutex<Disk>,
    /// How many snapshots the [reader](crate::reader) has read to their end.
    pub snapshots_read: Mutex<u32>,
    /// A bit for each rank that has been struck.
    pub struck: AtomicU32,
}

impl Plan {
    /// With a `policy`, it is for a job that survives losses.
    pub fn new(workers: u32, policy: Option<OnWorkerLoss>, rng: &mut impl Rng) -> Self {
        let is_resilient = policy.is_some();
        // The slices of a key may differ in the last push of a worker that was given up.
        let is_large = rng.random_bool(0.02) && policy != Some(OnWorkerLoss::Continue);
        let fewest = if is_resilient { MAX_ROUNDS - 2 } else { 1 };
        Self {
            rounds: (0..workers).map(|_| rng.random_range(fewest..=MAX_ROUNDS)).collect(),
            barrier_after: (0..MAX_ROUNDS).map(|_| rng.random_bool(0.3)).collect(),
            elements: if is_large { 140_000 } else { 2 },
            table: rng.random_bool(0.1).then(|| rng.random_range(1..=2)),
            false_start: !is_resilient && rng.random_bool(0.3),
            deadlock: !is_resilient && workers > 1 && rng.random_bool(0.05),
            is_resilient,
            policy: policy.unwrap_or_default(),
            batch: rng.random_bool(0.4).then(|| BatchPlan::new(policy, rng)),
            steps: None,
            table_stream: None,
            has_parts: false,
            collectives: Vec::new(),
            disk: Mutex::default(),
            snapshots_read: Mutex::default(),
            struck: AtomicU32::new(0),
        }
    }

    pub fn is_struck(&self, rank: u32) -> bool {
        self.struck.load(Ordering::Relaxed) >> rank & 1 == 1
    }

    pub fn is_any_struck(&self) -> bool {
        self.struck.load(Ordering::Relaxed) != 0
    }

    /// Whether the job may have gone on without some pushes of this rank.
    pub fn has_gaps(&self, rank: u32) -> bool {
        self.policy == OnWorkerLoss::Continue && self.is_struck(rank)
    }

    /// What a `sync` key holds after so many rounds.
    fn value(&self, key: usize, rounds: u64) -> f64 {
        let clip = |total: f64| total * (CLIP_NORM / (total * 2_f64.sqrt() + 1e-6)).min(1.0);
        let totals = (0..rounds).map(|round| self.total(round));
        if CLIPPED.contains(&key) { totals.map(clip).sum() } else { totals.sum() }
    }

    fn elements(&self, key: usize) -> usize {
        if key == 0 { self.elements } else { 1 }
    }

    /// The sum of a round in which all take part who have not left.
    pub fn total(&self, round: u64) -> f64 {
        let ranks = (0..).zip(&self.rounds).filter(|(_, rounds)| round < **rounds);
        ranks.map(|(rank, _)| amount(rank, round)).sum()
    }
}

pub fn amount(rank: u32, round: u64) -> f64 {
    (1_u64 << (2 * (u64::from(rank) * MAX_ROUNDS + round))) as f64
}

pub fn tensor(value: f64, elements: usize) -> Bytes {
    value.to_le_bytes().repeat(elements).into()
}

fn on_one_row(
    key: KeyId,
    shards: usize,
    push: Contribution,
    pull: bool,
    priority: i32,
) -> Vec<RowItem> {
    let bucket = (0..shards)
        .find(|&index| partitions_in(index, shards).contains(&partition_of(ROW)))
        .unwrap();
    let piece = |row: &[u8]| {
        let payload = gradmill_common::table::to_records(&[ROW], row).into();
        vec![Piece { bucket, bytes: 0..8, payload }]
    };
    let records = piece(push.gradient.as_ref().unwrap().as_ref().unwrap());
    let pull = pull.then(|| RowWork::Plain(RowVerb::Pull, piece(&[])));
    let works = [RowWork::Push(push, Some(Ok(records)))].into_iter().chain(pull);
    works.map(|work| RowItem { key, priority, work }).collect()
}

#[derive(Debug, Clone, Copy)]
enum Step {
    FalseStart,
    Init(usize),
    Push {
        key: usize,
        round: u64,
        pull: bool,
    },
    Batch(BatchCall),
    /// Waits for the pulls so far.
    Join,
    Resume,
    /// Of the weights that a round starts from.
    Pull {
        key: usize,
        round: u64,
    },
    Barrier {
        after: u64,
    },
    Command,
    Close {
        wait_for_others: bool,
    },
}

/// What one worker does.
pub trait Script {
    /// The next call, unless it must wait.
    fn next_call(&mut self) -> Option<(CallId, Call)>;
    fn is_done(&self) -> bool;
    fn is_closing(&self) -> bool;
    fn deliver(&mut self, call: CallId, arrival: &Arrival);
    /// Checks the result of a call. `slowest` is the fewest barriers that any worker has reached.
    fn finish(&mut self, call: CallId, output: Output, slowest: u64);
    /// Takes from a result only what it needs to go on.
    fn finish_unchecked(&mut self, call: CallId, output: Output);

    /// Takes the news that a round of `key` was skipped.
    fn skip(&mut self, _call: CallId, key: &Key) {
        panic!("a round of key {key} was skipped")
    }

    /// Takes the news that a collective cannot be completed.
    fn fail(&mut self, _call: CallId) {
        panic!("a collective has failed")
    }

    /// Takes the news that a call created no key.
    fn refuse(&mut self, _call: CallId) {
        panic!("a key was not created")
    }

    /// Takes a newcomer's request for a letter.
    fn hear_want(&mut self, _want: Want) {}

    fn expects_refusal(&self, _call: CallId) -> bool {
        false
    }

    /// Whether it can be given pulled values while messages are being garbled.
    fn checks_garbled_values(&self) -> bool {
        false
    }

    /// See [`Program::barriers_reached`].
    fn barriers_reached(&self) -> u64 {
        u64::MAX
    }
}

/// A script of rounds.
pub struct Program {
    plan: Arc<Plan>,
    rank: u32,
    servers: u32,
    shards: usize,
    batch: Batch,
    steps: VecDeque<Step>,
    ids: BTreeMap<usize, KeyId>,
    /// The calls that it waits for, each with the value that it has been given.
    awaited: BTreeMap<CallId, (Step, Option<f64>)>,
    calls: CallId,
    commands: u8,
    /// Where a newcomer has started, once it knows.
    first_round: Option<u64>,
    is_newcomer: bool,
    /// How many rounds lie before the last barrier that it has reached. `u64::MAX` if no barrier
    /// may count on it.
    barriers_reached: u64,
}

impl Program {
    pub fn new(plan: Arc<Plan>, job: &JobView, rng: &mut impl Rng) -> Self {
        let (rank, is_newcomer) = (job.rank, job.is_for_newcomer());
        let mut keys: Vec<_> = (0..MODES.len()).collect();
        keys.shuffle(rng);
        let mut steps: VecDeque<_> =
            keys.iter().flat_map(|&key| [Step::Init(key), Step::Join]).collect();
        // All at once, so that most strikes fall in the rounds.
        if plan.is_resilient {
            steps = keys.iter().map(|&key| Step::Init(key)).chain([Step::Join]).collect();
        }
        if plan.batch.is_some() {
            steps.extend([Step::Batch(BatchCall::Init), Step::Join]);
        }
        if plan.false_start {
            [Step::Join, Step::FalseStart].into_iter().for_each(|step| steps.push_front(step));
        }
        if plan.deadlock {
            steps.extend([
                if rank == 0 {
                    Step::Barrier { after: 0 }
                } else {
                    Step::Push { key: 0, round: 0, pull: true }
                },
                Step::Join,
            ]);
        }
        if plan.policy != OnWorkerLoss::Fail {
            steps.extend([Step::Resume, Step::Join]);
        }
        for round in 0..plan.rounds[rank as usize] {
            keys.shuffle(rng);
            let push = |&key| Step::Push {
                key,
                round,
                pull: MODES[key] == QUORUM
                    || plan.policy != OnWorkerLoss::Fail
                    || rng.random_bool(0.5),
            };
            steps.extend(keys.iter().map(push));
            steps.extend(
                plan.batch.iter().flat_map(|batch| batch.calls(round, rng)).map(Step::Batch),
            );
            steps.extend(rng.random_bool(0.2).then_some(Step::Command));
            steps.extend(
                plan.barrier_after[round as usize].then_some(Step::Barrier { after: round }),
            );
            steps.push_back(Step::Join);
        }
        steps.extend([Step::Close { wait_for_others: rng.random_bool(0.7) }, Step::Join]);
        let barriers_reached = if is_newcomer { u64::MAX } else { 0 };
        Self {
            batch: Batch::new(plan.clone(), rank),
            plan,
            rank,
            servers: job.first_servers,
            shards: job.shards.len(),
            steps,
            ids: BTreeMap::new(),
            awaited: BTreeMap::new(),
            calls: 0,
            commands: 0,
            first_round: None,
            is_newcomer,
            barriers_reached,
        }
    }

    fn all_ids(&self) -> impl Iterator<Item = KeyId> {
        self.ids.values().copied().chain(self.batch.ids())
    }

    fn new_key(&self, key: usize, value: f64) -> NewKey {
        let layout = Layout::new(&[self.plan.elements(key)], DType::F64).unwrap();
        let value = tensor(value, layout.elements());
        let zeros = TableSpec::default();
        let table = (self.plan.table == Some(key)).then_some(zeros);
        let spec = KeySpec::new(key.into(), layout, table, MODES[key], Reduce::Sum);
        NewKey { spec: Arc::new(spec), value, state_slots: 0 }
    }

    fn start_at(&mut self, first: u64) {
        (self.first_round, self.barriers_reached) = (Some(first), first);
        self.steps.retain(|step| !matches!(step, Step::Push { round, .. } | Step::Batch(BatchCall::Push { round, .. }) | Step::Barrier { after: round } if *round < first));
        if self.plan.policy == OnWorkerLoss::Wait && first < self.plan.rounds[self.rank as usize] {
            [0, CLIPPED.start]
                .into_iter()
                .for_each(|key| self.steps.push_front(Step::Pull { key, round: first }));
        }
    }

    fn check(&self, key: usize, round: u64, value: f64, dropped: bool) {
        let is_whole = !(0..self.plan.rounds.len() as u32).any(|rank| self.plan.has_gaps(rank));
        if MODES[key] == Mode::Sync && is_whole {
            let expected = self.plan.value(key, round + 1);
            return assert!(
                (value - expected).abs() < 1e-9,
                "key {key}, round {round}: {value}, not {expected}"
            );
        }
        if CLIPPED.contains(&key) {
            return;
        }
        for (rank, &rounds) in (0..).zip(&self.plan.rounds) {
            for theirs in 0..MAX_ROUNDS {
                let is_own = rank == self.rank && theirs >= self.first_round.unwrap_or(0);
                let allowed = match MODES[key] {
                    _ if theirs >= rounds || (is_own && theirs > round) => 0..=0,
                    // What became of a push that it repeats may be forgotten.
                    QUORUM if self.first_round == Some(round) => 0..=1,
                    QUORUM if (rank, theirs) == (self.rank, round) => {
                        u64::from(!dropped)..=u64::from(!dropped)
                    }
                    QUORUM => 0..=1,
                    _ if self.plan.has_gaps(rank) && !is_own => 0..=1,
                    _ if rank == self.rank => 1..=1,
                    Mode::Sync => u64::from(theirs <= round)..=u64::from(theirs <= round),
                    Mode::Stale(_) if theirs + STALENESS <= round => 1..=1,
                    _ => 0..=1,
                };
                let count = (value / amount(rank, theirs)) as u64 % 4;
                assert!(
                    allowed.contains(&count),
                    "key {key}, round {round}: push {theirs} of worker {rank} counts {count} times"
                );
            }
        }
    }
}

impl Script for Program {
    fn next_call(&mut self) -> Option<(CallId, Call)> {
        let step = self
            .steps
            .pop_front_if(|step| !matches!(step, Step::Join) || self.awaited.is_empty())?;
        let call = match step {
            Step::Join => return self.next_call(),
            Step::FalseStart => {
                let value = |key| if key == 3 { TOO_LARGE } else { 0.5 };
                Call::Init((0..MODES.len()).map(|key| self.new_key(key, value(key))).collect())
            }
            // Only rank 0's value may count, unless another may have to stand in for it.
            Step::Init(key) if self.plan.policy == OnWorkerLoss::Continue => {
                Call::Init(vec![self.new_key(key, 0.0)])
            }
            Step::Init(key) => Call::Init(vec![self.new_key(key, self.rank.into())]),
            Step::Resume if self.is_newcomer => Call::Resume {
                named: self.all_ids().map(|id| (id, 0)).collect(),
                others: Vec::new(),
            },
            Step::Resume => Call::EndSetup(Some(self.all_ids().collect())),
            Step::Batch(call) => self.batch.start(self.calls + 1, call),
            Step::Pull { key, .. } => Call::Exchange(vec![Item {
                key: self.ids[&key],
                keys: 1,
                priority: 0,
                push: None,
                pull: true,
                pull_codec: None,
            }]),
            Step::Push { key, round, pull } => {
                let group = CLIPPED
                    .contains(&key)
                    .then_some(GroupRound { id: round, buckets: CLIPPED.len() });
                let optimizer = if group.is_some() {
                    Optimizer::sgd(1.0).clip_norm(CLIP_NORM)
                } else {
                    Optimizer::sgd(1.0)
                };
                let gradient = Ok(Some(tensor(-amount(self.rank, round), self.plan.elements(key))));
                let update = Update::Optimizer(Arc::new(optimizer.settings(round).unwrap()));
                let push = Contribution {
                    gradient,
                    codec: None,
                    weight: 1.0,
                    step: round + 1,
                    position: None,
                    update,
                    group,
                };
                let (id, priority) = (self.ids[&key], key as i32);
                match self.plan.table == Some(key) {
                    true => Call::Rows(on_one_row(id, self.shards, push, pull, priority)),
                    false => Call::Exchange(vec![Item {
                        key: id,
                        keys: 1,
                        priority,
                        push: Some(push),
                        pull,
                        pull_codec: None,
                    }]),
                }
            }
            Step::Barrier { after } => {
                self.barriers_reached = after + 1;
                Call::Barrier(if self.plan.policy == OnWorkerLoss::Fail { 0 } else { after + 2 })
            }
            Step::Command => Call::Command {
                shards: (0..self.servers).collect(),
                recipient: Recipient::Controller(0),
                body: Bytes::new(),
            },
            Step::Close { wait_for_others } => {
                self.barriers_reached = u64::MAX;
                Call::Close { wait_for_others }
            }
        };
        self.calls += 1;
        if !matches!(step, Step::Push { pull: false, .. }) {
            self.awaited.insert(self.calls, (step, None));
        }
        Some((self.calls, call))
    }

    fn is_done(&self) -> bool {
        self.steps.is_empty()
    }

    fn is_closing(&self) -> bool {
        self.steps.len() <= 1
    }

    fn deliver(&mut self, call: CallId, arrival: &Arrival) {
        if let Some((Step::Batch(_), _)) = self.awaited.get(&call) {
            return self.batch.deliver(call, arrival);
        }
        let slice = &arrival.value;
        let seen = &mut self.awaited.get_mut(&call).unwrap().1;
        let value = *seen.get_or_insert(f64::from_le_bytes(slice[..8].try_into().unwrap()));
        assert!(*slice == tensor(value, slice.len() / 8));
    }

    fn finish(&mut self, call: CallId, output: Output, slowest: u64) {
        match self.awaited.remove(&call) {
            Some((Step::FalseStart, _)) => panic!("a key that does not fit was created"),
            Some((Step::Init(key), _)) => drop(self.ids.insert(key, output.keys[0].id)),
            Some((Step::Batch(_), _)) => self.batch.finish(call, Some(output)),
            Some((Step::Push { key, round, .. }, value)) => {
                self.check(key, round, value.unwrap(), !output.delivery.dropped.is_empty());
            }
            Some((Step::Barrier { after }, _)) => {
                assert!(slowest > after, "a barrier opened early")
            }
            Some((Step::Resume, _)) if self.is_newcomer => self.start_at(output.resumed[0].step),
            Some((Step::Pull { key, round }, value)) => {
                assert!(
                    (value.unwrap() - self.plan.value(key, round)).abs() < 1e-9,
                    "key {key} before round {round}"
                )
            }
            // A backup that takes over runs a command again.
            Some((Step::Command, _)) if self.plan.is_resilient => {
                assert!(output.replies.values().all(Result::is_ok))
            }
            Some((Step::Command, _)) => {
                // A controller replies with the number of commands that it has run for this worker.
                self.commands += 1;
                assert!(!output.replies.is_empty());
                output
                    .replies
                    .into_values()
                    .for_each(|reply| assert_eq!(reply.unwrap()[..], [self.commands]));
            }
            _ => {}
        }
    }

    fn finish_unchecked(&mut self, call: CallId, output: Output) {
        match self.awaited.get(&call) {
            Some((Step::Init(_) | Step::Batch(BatchCall::Init) | Step::Resume, _)) => {
                self.finish(call, output, 0)
            }
            _ => drop(self.awaited.remove(&call)),
        }
    }

    fn skip(&mut self, call: CallId, key: &Key) {
        assert!(
            matches!(self.awaited.remove(&call), Some((Step::Batch(_), _))),
            "a round of key {key} was skipped"
        );
        self.batch.finish(call, None);
    }

    fn refuse(&mut self, call: CallId) {
        assert!(self.expects_refusal(call));
        self.awaited.remove(&call);
    }

    fn expects_refusal(&self, call: CallId) -> bool {
        matches!(self.awaited.get(&call), Some((Step::FalseStart, _)))
    }

    fn barriers_reached(&self) -> u64 {
        self.barriers_reached
    }
}

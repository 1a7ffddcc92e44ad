//! The plan of a simulated job, the [`Script`] trait, and the default script, which trains in
//! rounds.
//!
//! Every key runs SGD at a rate of 1, and each push adds a distinct power of four. The digits of a
//! value in base four therefore say how often each push has counted.
//!
//! Some jobs also have the keys of [`batch`](crate::batch), which are pushed several at a time and
//! have rounds that must be skipped.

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
/// The mode of each key.
const MODES: [Mode; 7] =
    [Mode::Sync, Mode::Sync, Mode::Async, Mode::Stale(STALENESS), QUORUM, Mode::Sync, Mode::Sync];

/// The keys that form a `clip_norm` group.
const CLIPPED: Range<usize> = 5..7;

/// The simulated servers refuse to create a bucket with this one value, as if they were out of
/// memory.
pub const TOO_LARGE: f64 = -1.0;

/// The randomly drawn description of a job, and the state that its scripts share.
#[derive(Debug)]
pub struct Plan {
    /// The number of rounds of each rank. The numbers differ, so some workers leave while others go
    /// on.
    pub rounds: Vec<u64>,
    /// For each round, whether a barrier follows it.
    barrier_after: Vec<bool>,
    /// The number of elements of key 0. In a few jobs it is enough for several slices.
    pub elements: usize,
    /// The key that is a table, if any. Only one of its rows is used.
    table: Option<usize>,
    /// Whether the job starts with an init of all keys that fails, because one key does not fit.
    has_refused_init: bool,
    /// Whether worker 0 goes to a barrier that the others will never reach.
    pub deadlock: bool,
    /// Whether the job is meant to survive the loss of nodes.
    is_resilient: bool,
    pub policy: OnWorkerLoss,
    pub batch: Option<BatchPlan>,
    /// If set, the workers run [`StepScript`](crate::steps::StepScript) in place of
    /// [`RoundScript`].
    pub steps: Option<StepPlan>,
    /// If not empty, the workers run [`CollectiveScript`](crate::collectives::CollectiveScript).
    pub collectives: Vec<Arc<Terms>>,
    /// If set, the workers run [`TableScript`](crate::tables::TableScript).
    pub table_stream: Option<TablePlan>,
    /// If set, the workers run [`PartsScript`](crate::parts::PartsScript).
    pub has_parts: bool,
    pub disk: Mutex<Disk>,
    /// How many snapshots the [reader](crate::reader) has read to their end.
    pub snapshots_read: Mutex<u32>,
    /// A bit for the rank of each worker that has been killed or partitioned.
    pub victim_ranks: AtomicU32,
}

impl Plan {
    /// Draws a plan. If there is a `policy`, the plan is for a job that survives losses.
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
            has_refused_init: !is_resilient && rng.random_bool(0.3),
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
            victim_ranks: AtomicU32::new(0),
        }
    }

    pub fn is_victim(&self, rank: u32) -> bool {
        self.victim_ranks.load(Ordering::Relaxed) >> rank & 1 == 1
    }

    pub fn has_victims(&self) -> bool {
        self.victim_ranks.load(Ordering::Relaxed) != 0
    }

    /// Whether the job may have gone on without some pushes of this rank.
    pub fn has_gaps(&self, rank: u32) -> bool {
        self.policy == OnWorkerLoss::Continue && self.is_victim(rank)
    }

    /// Returns the value of a `sync` key after this many rounds.
    fn value(&self, key: usize, rounds: u64) -> f64 {
        let clip = |total: f64| total * (CLIP_NORM / (total * 2_f64.sqrt() + 1e-6)).min(1.0);
        let totals = (0..rounds).map(|round| self.total(round));
        if CLIPPED.contains(&key) { totals.map(clip).sum() } else { totals.sum() }
    }

    fn elements(&self, key: usize) -> usize {
        if key == 0 { self.elements } else { 1 }
    }

    /// Returns the sum of a round in which every worker that has not left takes part.
    pub fn total(&self, round: u64) -> f64 {
        let ranks = (0..).zip(&self.rounds).filter(|(_, rounds)| round < **rounds);
        ranks.map(|(rank, _)| amount(rank, round)).sum()
    }
}

/// Returns the power of four that this rank adds in this round.
pub fn amount(rank: u32, round: u64) -> f64 {
    (1_u64 << (2 * (u64::from(rank) * MAX_ROUNDS + round))) as f64
}

/// Returns the bytes of an f64 tensor in which every element is `value`.
pub fn tensor(value: f64, elements: usize) -> Bytes {
    value.to_le_bytes().repeat(elements).into()
}

/// Turns a push, and optionally a pull, into requests for [`ROW`] of a table.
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
enum Action {
    /// An init that must be refused.
    RefusedInit,
    Init(usize),
    Push {
        key: usize,
        round: u64,
        pull: bool,
    },
    Batch(BatchCall),
    /// Waits for all earlier calls, except pushes without a pull.
    Wait,
    Resume,
    /// Pulls the weights that a round starts from.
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

/// The program of one simulated worker. It makes calls, and checks their results.
pub trait Script {
    /// Returns the next call, or `None` if the script is waiting or done.
    fn next_call(&mut self) -> Option<(CallId, Call)>;
    fn is_done(&self) -> bool;
    fn is_closing(&self) -> bool;
    /// Takes a piece of the values that a call returns.
    fn deliver(&mut self, call: CallId, arrival: &Arrival);
    /// Checks the result of a call. `slowest` is the fewest barriers that any worker has reached.
    fn finish(&mut self, call: CallId, output: Output, slowest: u64);
    /// Replaces [`Self::finish`] while messages are being garbled. It takes from the result only
    /// what the script needs to go on.
    fn finish_unchecked(&mut self, call: CallId, output: Output);

    /// Called when a call reports that a round of `key` was skipped.
    fn skip(&mut self, _call: CallId, key: &Key) {
        panic!("a round of key {key} was skipped")
    }

    /// Called when a collective, a save or the read of a snapshot fails.
    fn fail(&mut self, _call: CallId) {
        panic!("a collective has failed")
    }

    /// Called when an init creates no key.
    fn refuse(&mut self, _call: CallId) {
        panic!("a key was not created")
    }

    /// Called when a newcomer asks this worker for a letter.
    fn hear_want(&mut self, _want: Want) {}

    fn expects_refusal(&self, _call: CallId) -> bool {
        false
    }

    /// Whether [`Self::deliver`] is still called while messages are being garbled.
    fn checks_garbled_values(&self) -> bool {
        false
    }

    /// See [`RoundScript::barriers_reached`].
    fn barriers_reached(&self) -> u64 {
        u64::MAX
    }
}

/// The script of a worker that trains in rounds.
pub struct RoundScript {
    plan: Arc<Plan>,
    rank: u32,
    servers: u32,
    shards: usize,
    batch: Batch,
    actions: VecDeque<Action>,
    ids: BTreeMap<usize, KeyId>,
    /// The calls that the script waits for, each with the value that it has returned so far.
    awaited: BTreeMap<CallId, (Action, Option<f64>)>,
    calls: CallId,
    commands: u8,
    /// The round at which a newcomer has resumed, once that is known.
    first_round: Option<u64>,
    is_newcomer: bool,
    /// The number of rounds before the last barrier that this worker has reached. It is `u64::MAX`
    /// if no barrier may count on this worker.
    barriers_reached: u64,
}

impl RoundScript {
    pub fn new(plan: Arc<Plan>, job: &JobView, rng: &mut impl Rng) -> Self {
        let (rank, is_newcomer) = (job.rank, job.is_for_newcomer());
        let mut keys: Vec<_> = (0..MODES.len()).collect();
        keys.shuffle(rng);
        let mut actions: VecDeque<_> =
            keys.iter().flat_map(|&key| [Action::Init(key), Action::Wait]).collect();
        // The inits go out together, so that most faults fall in the rounds and not in the setup.
        if plan.is_resilient {
            actions = keys.iter().map(|&key| Action::Init(key)).chain([Action::Wait]).collect();
        }
        if plan.batch.is_some() {
            actions.extend([Action::Batch(BatchCall::Init), Action::Wait]);
        }
        if plan.has_refused_init {
            actions.push_front(Action::Wait);
            actions.push_front(Action::RefusedInit);
        }
        if plan.deadlock {
            actions.extend([
                if rank == 0 {
                    Action::Barrier { after: 0 }
                } else {
                    Action::Push { key: 0, round: 0, pull: true }
                },
                Action::Wait,
            ]);
        }
        if plan.policy != OnWorkerLoss::Fail {
            actions.extend([Action::Resume, Action::Wait]);
        }
        for round in 0..plan.rounds[rank as usize] {
            keys.shuffle(rng);
            let push = |&key| Action::Push {
                key,
                round,
                pull: MODES[key] == QUORUM
                    || plan.policy != OnWorkerLoss::Fail
                    || rng.random_bool(0.5),
            };
            actions.extend(keys.iter().map(push));
            actions.extend(
                plan.batch.iter().flat_map(|batch| batch.calls(round, rng)).map(Action::Batch),
            );
            actions.extend(rng.random_bool(0.2).then_some(Action::Command));
            actions.extend(
                plan.barrier_after[round as usize].then_some(Action::Barrier { after: round }),
            );
            actions.push_back(Action::Wait);
        }
        actions.extend([Action::Close { wait_for_others: rng.random_bool(0.7) }, Action::Wait]);
        let barriers_reached = if is_newcomer { u64::MAX } else { 0 };
        Self {
            batch: Batch::new(plan.clone(), rank),
            plan,
            rank,
            servers: job.first_servers,
            shards: job.shards.len(),
            actions,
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

    /// Drops the actions of the rounds before `first`, at which a newcomer resumes.
    fn start_at(&mut self, first: u64) {
        self.first_round = Some(first);
        self.barriers_reached = first;
        self.actions.retain(|action| match action {
            Action::Push { round, .. }
            | Action::Batch(BatchCall::Push { round, .. })
            | Action::Barrier { after: round } => *round >= first,
            _ => true,
        });
        if self.plan.policy == OnWorkerLoss::Wait && first < self.plan.rounds[self.rank as usize] {
            for key in [0, CLIPPED.start] {
                self.actions.push_front(Action::Pull { key, round: first });
            }
        }
    }

    /// Checks how often each push has counted in `value`, which was pulled after this worker's push
    /// of `round`. `dropped` says whether a quorum has dropped that push.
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
                    // The server may have forgotten the outcome of a push that a newcomer repeats.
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

impl Script for RoundScript {
    fn next_call(&mut self) -> Option<(CallId, Call)> {
        let action = self
            .actions
            .pop_front_if(|action| !matches!(action, Action::Wait) || self.awaited.is_empty())?;
        let call = match action {
            Action::Wait => return self.next_call(),
            Action::RefusedInit => {
                let value = |key| if key == 3 { TOO_LARGE } else { 0.5 };
                Call::Init((0..MODES.len()).map(|key| self.new_key(key, value(key))).collect())
            }
            // Only rank 0's value may count, unless another may have to stand in for it.
            Action::Init(key) if self.plan.policy == OnWorkerLoss::Continue => {
                Call::Init(vec![self.new_key(key, 0.0)])
            }
            Action::Init(key) => Call::Init(vec![self.new_key(key, self.rank.into())]),
            Action::Resume if self.is_newcomer => Call::Resume {
                named: self.all_ids().map(|id| (id, 0)).collect(),
                others: Vec::new(),
            },
            Action::Resume => Call::EndSetup(Some(self.all_ids().collect())),
            Action::Batch(call) => self.batch.start(self.calls + 1, call),
            Action::Pull { key, .. } => Call::Exchange(vec![Item {
                key: self.ids[&key],
                keys: 1,
                priority: 0,
                push: None,
                pull: true,
                pull_codec: None,
            }]),
            Action::Push { key, round, pull } => {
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
                if self.plan.table == Some(key) {
                    Call::Rows(on_one_row(id, self.shards, push, pull, priority))
                } else {
                    Call::Exchange(vec![Item {
                        key: id,
                        keys: 1,
                        priority,
                        push: Some(push),
                        pull,
                        pull_codec: None,
                    }])
                }
            }
            Action::Barrier { after } => {
                self.barriers_reached = after + 1;
                Call::Barrier(if self.plan.policy == OnWorkerLoss::Fail { 0 } else { after + 2 })
            }
            Action::Command => Call::Command {
                shards: (0..self.servers).collect(),
                recipient: Recipient::Controller(0),
                body: Bytes::new(),
            },
            Action::Close { wait_for_others } => {
                self.barriers_reached = u64::MAX;
                Call::Close { wait_for_others }
            }
        };
        self.calls += 1;
        if !matches!(action, Action::Push { pull: false, .. }) {
            self.awaited.insert(self.calls, (action, None));
        }
        Some((self.calls, call))
    }

    fn is_done(&self) -> bool {
        self.actions.is_empty()
    }

    fn is_closing(&self) -> bool {
        self.actions.len() <= 1
    }

    fn deliver(&mut self, call: CallId, arrival: &Arrival) {
        if let Some((Action::Batch(_), _)) = self.awaited.get(&call) {
            return self.batch.deliver(call, arrival);
        }
        let slice = &arrival.value;
        let seen = &mut self.awaited.get_mut(&call).unwrap().1;
        let value = *seen.get_or_insert(f64::from_le_bytes(slice[..8].try_into().unwrap()));
        assert!(*slice == tensor(value, slice.len() / 8));
    }

    fn finish(&mut self, call: CallId, output: Output, slowest: u64) {
        match self.awaited.remove(&call) {
            Some((Action::RefusedInit, _)) => panic!("a key that does not fit was created"),
            Some((Action::Init(key), _)) => drop(self.ids.insert(key, output.keys[0].id)),
            Some((Action::Batch(_), _)) => self.batch.finish(call, Some(output)),
            Some((Action::Push { key, round, .. }, value)) => {
                self.check(key, round, value.unwrap(), !output.delivery.dropped.is_empty());
            }
            Some((Action::Barrier { after }, _)) => {
                assert!(slowest > after, "a barrier opened early")
            }
            Some((Action::Resume, _)) if self.is_newcomer => self.start_at(output.resumed[0].step),
            Some((Action::Pull { key, round }, value)) => {
                assert!(
                    (value.unwrap() - self.plan.value(key, round)).abs() < 1e-9,
                    "key {key} before round {round}"
                )
            }
            // A backup that takes over runs a command again.
            Some((Action::Command, _)) if self.plan.is_resilient => {
                assert!(output.replies.values().all(Result::is_ok))
            }
            Some((Action::Command, _)) => {
                // A controller replies with the number of commands that it has run for this worker.
                self.commands += 1;
                assert!(!output.replies.is_empty());
                for reply in output.replies.into_values() {
                    assert_eq!(reply.unwrap()[..], [self.commands]);
                }
            }
            _ => {}
        }
    }

    fn finish_unchecked(&mut self, call: CallId, output: Output) {
        match self.awaited.get(&call) {
            Some((Action::Init(_) | Action::Batch(BatchCall::Init) | Action::Resume, _)) => {
                self.finish(call, output, 0)
            }
            _ => drop(self.awaited.remove(&call)),
        }
    }

    fn skip(&mut self, call: CallId, key: &Key) {
        assert!(
            matches!(self.awaited.remove(&call), Some((Action::Batch(_), _))),
            "a round of key {key} was skipped"
        );
        self.batch.finish(call, None);
    }

    fn refuse(&mut self, call: CallId) {
        assert!(self.expects_refusal(call));
        self.awaited.remove(&call);
    }

    fn expects_refusal(&self, call: CallId) -> bool {
        matches!(self.awaited.get(&call), Some((Action::RefusedInit, _)))
    }

    fn barriers_reached(&self) -> u64 {
        self.barriers_reached
    }
}

//! A script in which workers train in steps, and check that each step is atomic.
//!
//! In each step a worker pushes the same amount to every element of some dense keys and table rows,
//! with the amounts of [`program`](crate::program). A step that is applied in part therefore leaves
//! elements that differ.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gradmill::{DType, Key, KeySpec, Layout, Mode, Optimizer, Reduce};
use gradmill_common::key::CLOCK_SUFFIX;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::table::{TableSpec, partition_of, partitions_in};
use gradmill_proto::data::{BucketId, Form, RowVerb, Update};
use gradmill_proto::job::JobView;
use gradmill_proto::step::{
    Content, Contribution, Intent, KeyUpdate, Proposal, SeriesId, Subject, Wish,
};
use gradmill_worker::client::{
    Arrival, Call, CallId, Item, NewKey, Output, Piece, Placed, RowItem, RowWork, StepCall,
};
use rand::{Rng, RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::program::{MAX_ROUNDS, Plan, Script, amount, tensor};

/// The indices of the keys. The small keys in `RUN` may travel as one request.
const CLOCK: usize = 0;
const RUN: std::ops::Range<usize> = 1..4;
const WIDE: usize = 4;
const TABLE: usize = 5;

const ROWS: [u64; 3] = [1, 7, 1 << 40];

/// The mode of a job's steps, and what happens in each.
#[derive(Debug)]
pub struct StepPlan {
    pub mode: Mode,
    /// The kind of each step.
    kinds: Vec<StepKind>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum StepKind {
    Commit,
    Skip,
    /// This rank pushes a NaN to this key.
    Nan(u32, usize),
}

impl StepPlan {
    pub fn new(workers: u32, rng: &mut impl Rng) -> Self {
        let quorum = Mode::Quorum { pushes: 1, grace: Duration::from_millis(10) };
        let mode =
            [Mode::Sync, Mode::Sync, Mode::Sync, Mode::Async, quorum][rng.random_range(0..5)];
        let kind = |_| match rng.random_range(0..8) {
            0 => StepKind::Skip,
            1 => StepKind::Nan(rng.random_range(0..workers), rng.random_range(RUN.start..=TABLE)),
            _ => StepKind::Commit,
        };
        Self { mode, kinds: (0..MAX_ROUNDS).map(kind).collect() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Action {
    Init,
    Find,
    Resume,
    /// Pulls the dense keys at the start of the step.
    PullBefore,
    Contribute,
    Preview,
    Seal,
    ReadSums,
    Retract,
    End(Wish),
    /// Pulls the rows after the step.
    PullRows,
    Linger,
    /// Pulls the dense keys once all workers are done.
    PullLast,
    /// Then pulls the rows, and checks them together with the dense keys.
    PullLastRows,
    Close,
}

/// The script of a worker that trains in steps. It waits for each call, except for contributions,
/// previews, seals and retractions.
pub struct StepScript {
    plan: Arc<Plan>,
    rng: ChaCha8Rng,
    rank: u32,
    shards: usize,
    is_newcomer: bool,
    keys: Vec<Placed>,
    actions: VecDeque<Action>,
    calls: CallId,
    awaited: Option<(CallId, Action)>,
    /// The values that the awaited call has returned so far.
    values: Vec<f64>,
    /// The latest preview that can still hold: its call, its values so far, and whether it has
    /// finished.
    preview: Option<(CallId, Vec<f64>, bool)>,
    /// The value that the preview must have, once the decision has said that it holds.
    promised: Option<f64>,
    /// The open step, or `u64::MAX` once the worker has closed.
    step: u64,
    /// The step at which this process has started.
    first_step: u64,
    /// What the dense keys held when they were last pulled.
    latest: Option<f64>,
}

impl StepScript {
    pub fn new(plan: Arc<Plan>, job: &JobView, rng: &mut impl Rng) -> Self {
        let is_newcomer = job.is_for_newcomer();
        let find = is_newcomer.then_some(Action::Find);
        let resume = (plan.policy != OnWorkerLoss::Fail).then_some(Action::Resume);
        Self {
            plan,
            rng: ChaCha8Rng::seed_from_u64(rng.random()),
            rank: job.rank,
            shards: job.shards.len(),
            is_newcomer,
            keys: Vec::new(),
            actions: [Some(Action::Init), find, resume].into_iter().flatten().collect(),
            calls: 0,
            awaited: None,
            values: Vec::new(),
            preview: None,
            promised: None,
            step: 0,
            first_step: 0,
            latest: None,
        }
    }

    fn steps(&self) -> &StepPlan {
        self.plan.steps.as_ref().unwrap()
    }

    /// Queues the actions of one attempt at the open step or, after the last step, those that end
    /// the script.
    fn queue_actions(&mut self) {
        if self.step >= self.plan.rounds[self.rank as usize] {
            let end = [Action::Linger, Action::PullLast, Action::PullLastRows, Action::Close];
            return self.actions.extend(end);
        }
        let is_sync = self.steps().mode == Mode::Sync;
        let is_interim = is_sync && self.rng.random_bool(0.05);
        let wish = match self.steps().kinds[self.step as usize] {
            _ if is_interim => Wish::Interim,
            StepKind::Skip => Wish::Skip,
            _ => Wish::Commit,
        };
        let retracts = self.rng.random_bool(0.1);
        let reads = is_sync && self.rng.random_bool(0.3);
        let choices = [
            (Action::PullBefore, self.step == self.first_step || self.rng.random_bool(0.2)),
            (Action::Contribute, retracts),
            (Action::Retract, retracts),
            (Action::Contribute, true),
            (Action::Preview, is_sync && self.rng.random_bool(0.4)),
            (Action::Seal, reads),
            (Action::ReadSums, reads),
            (Action::End(wish), true),
            (Action::PullRows, true),
        ];
        self.actions.extend(
            choices.into_iter().filter(|(_, is_chosen)| *is_chosen).map(|(action, _)| action),
        );
    }

    fn call(&mut self, action: Action) -> Call {
        let ids = Vec::from_iter(self.keys.iter().map(|key| key.id));
        let in_step = match action {
            Action::Init => {
                return Call::Init((CLOCK..=TABLE).map(|key| self.new_key(key)).collect());
            }
            Action::Resume if self.is_newcomer => {
                return Call::Resume {
                    named: vec![(ids[CLOCK], 0)],
                    others: ids[RUN.start..].to_vec(),
                };
            }
            Action::Resume => return Call::EndSetup(Some(vec![ids[CLOCK]])),
            Action::PullBefore | Action::PullLast => return Call::Exchange(self.pulls()),
            Action::PullRows | Action::PullLastRows => {
                let piece = |(bucket, row): (usize, u64)| Piece {
                    bucket,
                    bytes: 0..8,
                    payload: row.to_le_bytes().to_vec().into(),
                };
                let item = |row| RowItem {
                    key: ids[TABLE],
                    priority: 0,
                    work: RowWork::Plain(RowVerb::Pull, vec![piece((self.bucket_of(row), row))]),
                };
                return Call::Rows(ROWS.map(item).into());
            }
            Action::Linger => return Call::Linger,
            Action::Close => return Call::Close { wait_for_others: true },
            Action::Find => StepCall::Find,
            Action::Contribute => StepCall::Contribute(self.contributions()),
            Action::Preview => StepCall::Preview(
                self.pulls().into_iter().map(|item| (item, sgd_update())).collect(),
            ),
            Action::Seal => StepCall::Seal,
            Action::ReadSums => {
                let keys = Vec::from_iter(Some(ids[RUN.start]..ids[WIDE] + 1));
                StepCall::Read { subject: Subject::Sums, keys, is_current: true }
            }
            Action::Retract => StepCall::Retract,
            Action::End(wish) => StepCall::End { intent: self.intent(wish), pulls: self.pulls() },
        };
        let owner = (!self.steps().mode.has_rounds()).then_some(self.rank);
        Call::Step { series: SeriesId { clock: ids[CLOCK], owner }, turn: self.step, call: in_step }
    }

    fn intent(&self, wish: Wish) -> Intent {
        let keys = self.keys[RUN.start].id..self.keys[TABLE].id + 1;
        let update = (wish == Wish::Commit).then(|| KeyUpdate {
            keys,
            update: sgd_update(),
            scale: 1.0,
            group: 0,
        });
        let proposal = Proposal {
            wish,
            updates: Vec::from_iter(update),
            next_number: self.step + 1,
            keeps_sums: self.step % 2 == 1,
            mark: 0,
        };
        let quorum = match self.steps().mode {
            Mode::Quorum { pushes, grace } => Some((pushes, grace)),
            _ => None,
        };
        Intent { proposal: Arc::new(proposal), since: 0, has_withheld: false, digest: 0, quorum }
    }

    /// Returns the requests for the dense keys, each as its first key and its number of keys. The
    /// small keys go at random as a run or one by one, so that buckets split and merge.
    fn dense_requests(&mut self) -> Vec<(usize, usize)> {
        let may_join = self.keys[RUN].iter().all(|key| key.shard == self.keys[RUN.start].shard);
        if may_join && self.steps().mode == Mode::Sync && self.rng.random_bool(0.8) {
            vec![(RUN.start, RUN.len()), (WIDE, 1)]
        } else {
            (RUN.start..=WIDE).map(|key| (key, 1)).collect()
        }
    }

    fn pulls(&mut self) -> Vec<Item> {
        let requests = self.dense_requests().into_iter();
        let item = |(key, keys): (usize, usize)| Item {
            key: self.keys[key].id,
            keys: keys as u32,
            priority: 0,
            push: None,
            pull: true,
            pull_codec: None,
        };
        requests.map(item).collect()
    }

    fn contributions(&mut self) -> Vec<Contribution> {
        let requests = self.dense_requests();
        let kind = self.steps().kinds[self.step as usize];
        let value = |key| {
            if kind == StepKind::Nan(self.rank, key) {
                f64::NAN
            } else {
                -amount(self.rank, self.step)
            }
        };
        let mut all = Vec::new();
        let mut add = |key: usize, index: usize, keys: usize, form, payload: Bytes| {
            let is_spoilt = !payload.is_empty() && (key..key + keys).any(|key| value(key).is_nan());
            let magnitude = if is_spoilt { f64::INFINITY } else { amount(self.rank, self.step) };
            let content =
                Content::Gradient { form, weight: 1.0, mass: 1.0, magnitude, is_repeat: false };
            let bucket = BucketId { key: self.keys[key].id, index: index as u32 };
            all.push(Contribution {
                sequence: 0,
                bucket,
                keys: keys as u32,
                priority: 0,
                part: None,
                content,
                payload,
            });
        };
        for (first, keys) in requests {
            let spec = self.new_key(first).spec;
            for slice in 0..spec.slices() {
                let parts = (first..first + keys)
                    .map(|key| tensor(value(key), spec.slice_bytes(slice).len() / 8));
                add(first, slice, keys, Form::Dense, Vec::from_iter(parts).concat().into());
            }
        }
        for bucket in 0..self.shards {
            let rows = ROWS.iter().filter(|&&row| self.bucket_of(row) == bucket);
            let ids = Vec::from_iter(rows.copied());
            let records = gradmill_common::table::to_records(
                &ids,
                &value(TABLE).to_le_bytes().repeat(ids.len()),
            );
            add(TABLE, bucket, 1, Form::Rows, records.into());
        }
        all
    }

    fn bucket_of(&self, row: u64) -> usize {
        (0..self.shards)
            .find(|&index| partitions_in(index, self.shards).contains(&partition_of(row)))
            .unwrap()
    }

    fn new_key(&self, key: usize) -> NewKey {
        let layout =
            Layout::new(&[if key == WIDE { self.plan.elements } else { 1 }], DType::F64).unwrap();
        let table = (key == TABLE).then_some(TableSpec::default());
        let name = if key == CLOCK { Key::from(CLOCK_SUFFIX) } else { key.into() };
        let value = tensor(0.0, layout.elements());
        NewKey {
            spec: Arc::new(KeySpec::new(name, layout, table, self.steps().mode, Reduce::Sum)),
            value,
            state_slots: 0,
        }
    }

    /// Whether this worker's reads are all of one version, whose value the plan predicts.
    fn is_in_lockstep(&self) -> bool {
        self.steps().mode == Mode::Sync && !self.plan.has_gaps(self.rank)
    }

    /// Checks how often each push has counted in `value`, which all elements hold after this many
    /// steps.
    fn check(&self, value: f64, steps: u64) {
        let StepPlan { mode, kinds } = self.steps();
        for (rank, step) in (0..self.plan.rounds.len() as u32)
            .flat_map(|rank| (0..MAX_ROUNDS).map(move |step| (rank, step)))
        {
            let takes_part = |rank: u32| step < steps.min(self.plan.rounds[rank as usize]);
            let may_be_absent =
                |rank| matches!(mode, Mode::Quorum { .. }) || self.plan.has_gaps(rank);
            let least = u64::from(!may_be_absent(rank));
            let allowed = match kinds[step as usize] {
                _ if !takes_part(rank) => 0..=0,
                StepKind::Skip => 0..=0,
                StepKind::Nan(culprit, _) if culprit == rank => 0..=0,
                StepKind::Nan(culprit, _) if takes_part(culprit) && mode.has_rounds() => {
                    0..=u64::from(may_be_absent(culprit))
                }
                _ => least..=1,
            };
            let count = (value / amount(rank, step)) as u64 % 4;
            assert!(
                allowed.contains(&count),
                "after {steps} steps, step {step} of worker {rank} counts {count} times"
            );
        }
    }

    fn check_preview(&mut self) {
        if let (Some((_, values, true)), Some(promised)) = (&self.preview, self.promised) {
            assert_eq!(common_value(values), promised, "a preview was wrong");
            self.preview = None;
            self.promised = None;
        }
    }

    fn ended(&mut self, wish: Wish, output: Output) {
        let decision = output.step.decision;
        let values = std::mem::take(&mut self.values);
        let wish = decision.as_ref().map_or(Some(wish), |decision| decision.wish()).unwrap();
        self.step += u64::from(wish.uses_number());
        // A step that a replacement repeats is already over, and its outputs have the latest
        // values.
        let has_values = decision.as_ref().is_some_and(|decision| decision.applies());
        self.latest = (has_values && self.is_in_lockstep()).then(|| common_value(&values));
        if let Some(value) = self.latest {
            self.check(value, self.step);
        }
        self.promised = self.latest.filter(|_| output.step.previews_hold);
        self.preview.take_if(|_| self.promised.is_none());
        self.check_preview();
    }
}

impl Script for StepScript {
    fn next_call(&mut self) -> Option<(CallId, Call)> {
        if self.awaited.is_some() || self.is_done() {
            return None;
        }
        if self.actions.is_empty() {
            self.queue_actions();
        }
        let action = self.actions[0];
        self.calls += 1;
        match action {
            Action::Preview => {
                self.preview = Some((self.calls, Vec::new(), false));
                self.promised = None;
            }
            Action::Contribute | Action::Seal | Action::Retract => {}
            _ => self.awaited = Some((self.calls, action)),
        }
        // `Close` stays in the queue, because an empty queue means that a step must be planned.
        self.actions.pop_front_if(|action| *action != Action::Close);
        Some((self.calls, self.call(action)))
    }

    fn is_done(&self) -> bool {
        self.step == u64::MAX
    }

    fn is_closing(&self) -> bool {
        self.actions.back() == Some(&Action::Close)
    }

    fn deliver(&mut self, call: CallId, arrival: &Arrival) {
        let values = arrival.value.as_chunks().0.iter().map(|bytes| f64::from_le_bytes(*bytes));
        match &mut self.preview {
            Some((preview, seen, _)) if *preview == call => seen.extend(values),
            _ if self.awaited.is_some_and(|(awaited, _)| awaited == call) => {
                self.values.extend(values)
            }
            _ => {}
        }
    }

    fn finish(&mut self, call: CallId, output: Output, _slowest: u64) {
        if let Some((_, _, is_over)) =
            self.preview.as_mut().filter(|(preview, ..)| *preview == call)
        {
            *is_over = true;
            return self.check_preview();
        }
        let Some((_, action)) = self.awaited.filter(|(awaited, _)| *awaited == call) else {
            return;
        };
        match action {
            Action::End(wish) => self.ended(wish, output.clone()),
            Action::PullBefore if self.is_in_lockstep() => {
                self.check(common_value(&self.values), self.step)
            }
            Action::PullRows if self.latest.is_some() => {
                assert_eq!(
                    Some(common_value(&self.values)),
                    self.latest,
                    "a step has reached the table in part"
                )
            }
            Action::ReadSums
                if self.is_in_lockstep()
                    && self.steps().kinds[self.step as usize] == StepKind::Commit =>
            {
                let sums = output.step.pieces.iter().filter_map(|piece| piece.payload.as_ref());
                let sums = Vec::from_iter(
                    sums.flat_map(|sum| sum.as_chunks().0).map(|bytes| -f64::from_le_bytes(*bytes)),
                );
                let is_repeat = output.step.touched.is_none();
                let has_gaps =
                    self.plan.policy == OnWorkerLoss::Continue && self.plan.has_victims();
                assert!(is_repeat || has_gaps || common_value(&sums) == self.plan.total(self.step));
            }
            // The values are kept, so that they are checked together with the rows.
            Action::PullLast => {
                self.awaited = None;
                return;
            }
            Action::PullLastRows => {
                // A newcomer's step, or one that a lost worker has left, may be applied between the
                // pulls. They are then repeated.
                let may_race = self.plan.has_victims()
                    && (self.steps().mode == Mode::Async
                        || self.plan.policy == OnWorkerLoss::Continue);
                if may_race && self.values.iter().any(|value| *value != self.values[0]) {
                    self.actions.push_front(Action::PullLastRows);
                    self.actions.push_front(Action::PullLast);
                } else {
                    self.check(common_value(&self.values), MAX_ROUNDS);
                }
            }
            _ => {}
        }
        self.advance(action, &output);
    }

    fn finish_unchecked(&mut self, call: CallId, output: Output) {
        if let Some((_, action)) = self.awaited.filter(|(awaited, _)| *awaited == call) {
            self.step += u64::from(matches!(action, Action::End(_)));
            self.advance(action, &output);
        }
    }
}

impl StepScript {
    /// Updates the script's state after the awaited call has finished.
    fn advance(&mut self, finished: Action, output: &Output) {
        self.awaited = None;
        self.values = Vec::new();
        match finished {
            Action::Init => self.keys = output.keys.clone(),
            Action::Resume if self.is_newcomer => {
                let clock = output.resumed.iter().find(|each| each.key == self.keys[CLOCK].id);
                self.step = clock.map_or(0, |clock| clock.turns.min(MAX_ROUNDS));
                self.first_step = self.step;
            }
            Action::Close => self.step = u64::MAX,
            _ => {}
        }
    }
}

/// Returns an update by SGD at a rate of 1.
pub fn sgd_update() -> Update {
    Update::Optimizer(Arc::new(Optimizer::sgd(1.0).settings(0).unwrap()))
}

/// Asserts that all values are equal, and returns that value.
fn common_value(values: &[f64]) -> f64 {
    assert!(
        values.iter().all(|value| *value == values[0]),
        "a step was applied in part: {:?}",
        &values[..values.len().min(8)]
    );
    values[0]
}

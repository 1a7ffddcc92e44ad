//! A script in which workers push a drifting stream of ids to a table that admits, expires and
//! evicts rows.
//!
//! Each push adds 1 to a row, so the row's value counts the pushes since its admission. After each
//! round, the table is compared with a simple model.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use gradmill::{DType, Expiry, Key, KeySpec, Layout, Mode, Optimizer, Reduce};
use gradmill_common::key::CLOCK_SUFFIX;
use gradmill_common::table::{
    PARTITIONS, Retention, TableSpec, partition_of, partitions_in, records,
};
use gradmill_proto::data::{BucketId, Form, KeyId, RowVerb, Scan, Scanned, Update};
use gradmill_proto::job::JobView;
use gradmill_proto::step::{self, Content, Intent, KeyUpdate, Proposal, SeriesId, Wish};
use gradmill_worker::client::{
    Arrival, Call, CallId, Contribution, NewKey, Output, Piece, RowItem, RowWork, StepCall,
};
use rand::{Rng, RngExt};

use crate::program::{Plan, Script};

const ROUNDS: usize = 10;

/// What the workers of a job do to its table.
#[derive(Debug)]
pub struct TablePlan {
    retention: Retention,
    is_in_steps: bool,
    /// The ids that are pushed, by round and rank.
    pushed: Vec<Vec<BTreeSet<u64>>>,
    /// The ids that are deleted in each round. Only a job that trains in steps deletes any.
    deleted: Vec<BTreeSet<u64>>,
    /// The rows after each round.
    expected: Vec<BTreeMap<u64, f64>>,
}

impl TablePlan {
    pub fn new(workers: u32, rng: &mut impl Rng) -> Self {
        let retention = Retention {
            admit_after: Some(rng.random_range(1..=3)),
            max_candidates: Some(1 << 13),
            expire_after: rng.random_bool(0.7).then(|| Expiry::Rounds(rng.random_range(1..5))),
            max_rows: rng.random_bool(0.7).then(|| rng.random_range(64..200)),
        };
        let is_in_steps = rng.random();
        let mut ids = |round: usize, count| {
            BTreeSet::from_iter((0..count).map(|_| rng.random_range(0..250) + 20 * round as u64))
        };
        let pushed =
            (0..ROUNDS).map(|round| (0..workers).map(|_| ids(round, 80)).collect()).collect();
        let deleted =
            (0..ROUNDS).map(|round| ids(round, if is_in_steps { 10 } else { 0 })).collect();
        let mut plan = Self { retention, is_in_steps, pushed, deleted, expected: Vec::new() };
        plan.expected = plan.model();
        plan
    }

    /// Computes the rows that the table must have after each round.
    fn model(&self) -> Vec<BTreeMap<u64, f64>> {
        // `rows` has each row's value and the round of its last push. `candidates` has the number
        // of rounds in which each candidate has been pushed.
        let (mut rows, mut candidates) =
            (BTreeMap::<u64, (f64, u64)>::new(), BTreeMap::<u64, u32>::new());
        let after = |(round, (pushed, deleted)): (u64, (&Vec<BTreeSet<u64>>, &BTreeSet<u64>))| {
            for &id in BTreeSet::from_iter(pushed.iter().flatten()) {
                let rounds = candidates.remove(&id).unwrap_or(0) + 1;
                if rows.contains_key(&id) || Some(rounds) >= self.retention.admit_after {
                    let pushes = pushed.iter().filter(|ids| ids.contains(&id)).count() as f64;
                    rows.insert(id, (rows.get(&id).map_or(0.0, |row| row.0) + pushes, round));
                } else {
                    candidates.insert(id, rounds);
                }
            }
            if let Some(Expiry::Rounds(lifetime)) = self.retention.expire_after {
                rows.retain(|_, (_, last)| round - *last < lifetime);
            }
            let mut newest_first = Vec::from_iter(rows.iter().map(|(&id, &(_, last))| (last, id)));
            newest_first.sort_by(|a, b| b.cmp(a));
            let mut counts = [0; PARTITIONS];
            for (_, id) in newest_first {
                counts[partition_of(id)] += 1;
                if counts[partition_of(id)] > self.retention.cap_of(partition_of(id)) {
                    rows.remove(&id);
                }
            }
            rows.retain(|id, _| !deleted.contains(id));
            candidates.retain(|id, _| !deleted.contains(id));
            rows.iter().map(|(&id, &(value, _))| (id, value)).collect()
        };
        (0..).zip(self.pushed.iter().zip(&self.deleted)).map(after).collect()
    }
}

#[derive(Debug, Clone, Copy)]
enum Action {
    Init,
    Push(usize),
    Commit(usize),
    /// Reads the whole table after this round.
    Scan(usize),
    Close,
}

/// The script of a worker that pushes the stream of ids. It waits for each call except a push.
pub struct TableScript {
    plan: Arc<Plan>,
    rank: usize,
    shards: usize,
    /// The clock of the steps, and the table.
    keys: Vec<KeyId>,
    actions: VecDeque<Action>,
    calls: CallId,
    awaited: Option<(CallId, Action)>,
    seen: BTreeMap<u64, f64>,
}

impl TableScript {
    pub fn new(plan: Arc<Plan>, job: &JobView) -> Self {
        let is_in_steps = plan.table_stream.as_ref().unwrap().is_in_steps;
        let of_round = |round| {
            [
                Some(Action::Push(round)),
                is_in_steps.then_some(Action::Commit(round)),
                Some(Action::Scan(round)),
            ]
        };
        let rounds = (0..ROUNDS).flat_map(of_round).flatten();
        Self {
            plan,
            rank: job.rank as usize,
            shards: job.shards.len(),
            keys: Vec::new(),
            actions: [Action::Init].into_iter().chain(rounds).chain([Action::Close]).collect(),
            calls: 0,
            awaited: None,
            seen: BTreeMap::new(),
        }
    }

    fn table(&self) -> &TablePlan {
        self.plan.table_stream.as_ref().unwrap()
    }

    fn call(&self, action: Action) -> Call {
        let sgd_update = Update::Optimizer(Arc::new(Optimizer::sgd(1.0).settings(0).unwrap()));
        let on_rows = |work| Call::Rows(vec![RowItem { key: self.keys[1], priority: 0, work }]);
        let in_step = |round: usize, call| Call::Step {
            series: SeriesId { clock: self.keys[0], owner: None },
            turn: round as u64,
            call,
        };
        match action {
            Action::Init => {
                let table = TableSpec { retention: self.table().retention, ..TableSpec::default() };
                let new = |key, table, value: &[u8]| {
                    let spec = KeySpec::new(
                        key,
                        Layout::new(&[1], DType::F64).unwrap(),
                        table,
                        Mode::Sync,
                        Reduce::Sum,
                    );
                    NewKey {
                        spec: Arc::new(spec),
                        value: Bytes::copy_from_slice(value),
                        state_slots: 0,
                    }
                };
                Call::Init(vec![
                    new(Key::from(CLOCK_SUFFIX), None, &[0; 8]),
                    new("t".into(), Some(table), &[]),
                ])
            }
            Action::Push(round) if self.table().is_in_steps => {
                let gradient = Content::Gradient {
                    form: Form::Rows,
                    weight: 1.0,
                    mass: 1.0,
                    magnitude: 1.0,
                    is_repeat: false,
                };
                let deleted = self
                    .pieces(&self.table().deleted[round], &[])
                    .map(|piece| (Content::DeletedRows, piece));
                let contribution = |(content, Piece { bucket, payload, .. })| {
                    let bucket = BucketId { key: self.keys[1], index: bucket as u32 };
                    step::Contribution {
                        part: None,
                        sequence: 0,
                        bucket,
                        keys: 1,
                        priority: 0,
                        content,
                        payload,
                    }
                };
                let all = self.gradients(round).map(|piece| (gradient, piece)).chain(deleted);
                in_step(round, StepCall::Contribute(all.map(contribution).collect()))
            }
            Action::Push(round) => {
                let push = Contribution {
                    gradient: Ok(None),
                    codec: None,
                    weight: 1.0,
                    step: round as u64 + 1,
                    position: None,
                    update: sgd_update,
                    group: None,
                };
                on_rows(RowWork::Push(push, Some(Ok(self.gradients(round).collect()))))
            }
            Action::Commit(round) => {
                let update = KeyUpdate {
                    keys: self.keys[1]..self.keys[1] + 1,
                    update: sgd_update,
                    scale: 1.0,
                    group: 0,
                };
                let proposal = Proposal {
                    wish: Wish::Commit,
                    updates: vec![update],
                    next_number: round as u64 + 1,
                    keeps_sums: false,
                    mark: 0,
                };
                let intent = Intent {
                    proposal: Arc::new(proposal),
                    since: 0,
                    has_withheld: false,
                    digest: 0,
                    quorum: None,
                };
                in_step(round, StepCall::End { intent, pulls: Vec::new() })
            }
            Action::Scan(_) => {
                let piece = |bucket| Piece {
                    bucket,
                    bytes: 0..0,
                    payload: Scan { cursor: 0, rows: 10_000 }.encode(),
                };
                on_rows(RowWork::Plain(RowVerb::Scan, (0..self.shards).map(piece).collect()))
            }
            Action::Close => Call::Close { wait_for_others: true },
        }
    }

    fn gradients(&self, round: usize) -> impl Iterator<Item = Piece> {
        const MINUS_ONE: [u8; 8] = (-1.0_f64).to_le_bytes();
        self.pieces(&self.table().pushed[round][self.rank], &MINUS_ONE)
    }

    /// Returns one piece for each bucket, which pairs each of the bucket's `ids` with `row`.
    fn pieces(&self, ids: &BTreeSet<u64>, row: &[u8]) -> impl Iterator<Item = Piece> {
        (0..self.shards).map(move |bucket| {
            let own = ids
                .iter()
                .filter(|&&id| partitions_in(bucket, self.shards).contains(&partition_of(id)));
            let own = Vec::from_iter(own.copied());
            Piece {
                bucket,
                bytes: 0..0,
                payload: gradmill_common::table::to_records(&own, &row.repeat(own.len())).into(),
            }
        })
    }
}

impl Script for TableScript {
    fn next_call(&mut self) -> Option<(CallId, Call)> {
        let action = self.actions.pop_front_if(|_| self.awaited.is_none())?;
        self.calls += 1;
        self.awaited = (!matches!(action, Action::Push(_))).then_some((self.calls, action));
        Some((self.calls, self.call(action)))
    }

    fn is_done(&self) -> bool {
        self.actions.is_empty() && self.awaited.is_none()
    }

    fn is_closing(&self) -> bool {
        self.actions.is_empty()
    }

    fn deliver(&mut self, _: CallId, arrival: &Arrival) {
        let scanned = Scanned::decode(arrival.value.clone()).unwrap();
        assert_eq!(scanned.cursor, Scan::END);
        let rows = records(&scanned.records, 8);
        self.seen.extend(rows.map(|(id, row)| (id, f64::from_le_bytes(row.try_into().unwrap()))));
    }

    fn finish(&mut self, call: CallId, output: Output, _slowest: u64) {
        if let Some((_, Action::Scan(round))) = self.awaited.filter(|(awaited, _)| *awaited == call)
        {
            let seen = std::mem::take(&mut self.seen);
            assert!(
                seen == self.table().expected[round],
                "round {round} under {:?}",
                self.table().retention
            );
        }
        self.finish_unchecked(call, output);
    }

    fn finish_unchecked(&mut self, call: CallId, output: Output) {
        if let Some((_, Action::Init)) = self.awaited.take_if(|(awaited, _)| *awaited == call) {
            self.keys = output.keys.iter().map(|key| key.id).collect();
        }
    }
}

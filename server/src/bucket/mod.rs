//! The life of one bucket: its rounds, and when each worker's request is answered.

mod answers;
mod context;
mod entries;
mod measures;
mod pushes;
mod reads;
mod regroup;
mod results;
mod round;
mod rows;
mod steps;
mod value;
mod versions;
mod workers;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use gradmill_common::key::KeySpec;
use gradmill_proto::data::{BucketId, KeyId, Outcome, Peer, Vote};
use gradmill_proto::step::{SeriesId, StepIndex};
use smallvec::{SmallVec, smallvec};

pub(crate) use self::answers::Stall;
pub(crate) use self::context::Context;
use self::regroup::Backoff;
use self::round::Round;
use self::steps::OpenStep;
pub(crate) use self::value::Unreadable;
use self::value::Value;
use self::workers::Workers;
pub(crate) use self::workers::{Asked, Subject};
use crate::events::Action;
use crate::store::Store;
use crate::table::Mark;
use crate::work::{Closing, RoundId, Work};

/// A slice of a large key, a shard's partitions of a table, or small keys with consecutive ids.
///
/// Invariants:
/// - A worker has at most one request here that is not answered, and one push that is not committed.
/// - If the key has rounds, at most one is closed and not over, and the open round is the next.
/// - The keys of a bucket are in the same state in all but their values. No round of theirs is folded
///   or prepared, so they can be taken apart whenever the store has no work of theirs.
#[derive(Debug)]
pub(crate) struct Bucket {
    id: BucketId,
    members: SmallVec<[Member; 1]>,
    store: Arc<Store>,
    /// The committed value, once the store has taken the first.
    value: Option<Value>,
    /// That of the round before, if a replacement worker may ask for it.
    previous: Option<Value>,
    previous_rows: Option<Mark>,
    /// How far the step of a push is ahead of its round, modulo 2^64.
    step_offset: u64,
    is_loaded: bool,
    state_slots: u32,
    workers: Workers,
    open: Round,
    /// In the order in which they were closed.
    closed: Vec<Closed>,
    next_round_id: RoundId,
    steps: BTreeMap<SeriesId, OpenStep>,
    /// The work for those whose reports have yet to take effect.
    step_work: usize,
    /// The latest that it has applied.
    last_step: Option<StepIndex>,
    /// The rounds that this server has committed, and the meter's count at the last of them.
    updates: u64,
    counted_as: u64,
    /// Its keys are to be taken apart. Until then it closes no round and answers no request.
    pub(crate) must_split: bool,
    backoff: Backoff,
}

/// One key of a bucket.
#[derive(Debug)]
struct Member {
    spec: Arc<KeySpec>,
    /// Its part of the bucket's value.
    bytes: Range<usize>,
}

/// A round that takes no more pushes, and is not over.
#[derive(Debug, Clone)]
struct Closed {
    id: RoundId,
    number: u64,
    /// Ascending.
    ranks: SmallVec<[u32; 4]>,
    /// Those who missed the quorum. They wait too, so as to read this round's weights.
    late: Vec<u32>,
    step: u64,
    stage: Stage,
    clips_norm: bool,
    /// Without `sync`: the worker that pushed it has been lost, so no decision can come.
    is_orphan: bool,
    /// In a bucket of several keys: what the store was given, in case each key must do it by itself.
    retained: Option<Result<Closing, Outcome>>,
    opened_at: Instant,
    closed_at: Instant,
}

#[derive(Debug, Clone, PartialEq)]
enum Stage {
    /// It is with the store, or its result is on the way to the backup.
    Computing,
    /// It waits for the decision of its coordinator.
    Prepared(Vote),
    /// It waits for the bucket to be split.
    NeedsSplit,
}

impl Bucket {
    /// One of a single key, which has no value yet.
    fn empty(id: BucketId, store: Store, state_slots: u32) -> Self {
        Self {
            id,
            members: smallvec![Member { spec: store.spec().clone(), bytes: 0..store.bytes() }],
            store: Arc::new(store),
            value: None,
            previous: None,
            previous_rows: None,
            step_offset: 0,
            is_loaded: false,
            state_slots,
            workers: Workers::default(),
            open: Round::new(0),
            closed: Vec::new(),
            next_round_id: 0,
            steps: BTreeMap::new(),
            step_work: 0,
            last_step: None,
            updates: 0,
            counted_as: 0,
            must_split: false,
            backoff: Backoff::default(),
        }
    }

    pub(crate) fn new(
        id: BucketId,
        store: Store,
        value: Bytes,
        state_slots: u32,
        context: &mut Context,
    ) -> Self {
        let bucket = Self::empty(id, store, state_slots);
        bucket.compute(Work::Init { value, state_slots }, context);
        bucket
    }

    pub(crate) fn id(&self) -> BucketId {
        self.id
    }

    /// That of its first key. The others have the same type, mode and reduction.
    pub(crate) fn spec(&self) -> &KeySpec {
        &self.members[0].spec
    }

    pub(crate) fn num_keys(&self) -> u32 {
        self.members.len() as u32
    }

    pub(crate) fn keys(&self) -> Range<KeyId> {
        self.id.key..self.id.key.saturating_add(self.num_keys())
    }

    pub(crate) fn exists(&self) -> bool {
        self.value.is_some()
    }

    pub(crate) fn compute(&self, work: Work, context: &mut Context) {
        context.running += usize::from(work.reports());
        context.actions.push(Action::Compute { bucket: self.id, store: self.store.clone(), work });
    }

    /// The number of rounds that are committed, if the key has rounds.
    pub(crate) fn rounds(&self) -> u64 {
        let closed = self.closed.first().filter(|_| self.spec().mode.has_rounds());
        closed.map_or(self.open.number, |closed| closed.number)
    }

    fn reply(
        &self,
        peer: Peer,
        asked: Asked,
        outcome: Outcome,
        value: Option<Bytes>,
        context: &mut Context,
    ) {
        context
            .actions
            .push(Action::Reply(peer, asked.reply(self.id, self.num_keys(), outcome, value)));
    }

    /// Answers those who wait for a bucket that could not be created.
    pub(crate) fn refuse(self, reason: &str, context: &mut Context) {
        for (rank, asked) in self.workers.unanswered() {
            self.reply(Peer::Worker(rank), asked, Outcome::Skipped(reason.into()), None, context);
        }
    }

    pub(crate) fn for_loads(&self) -> Option<(BucketId, Arc<Store>)> {
        (!self.spec().key.is_transient()).then(|| (self.id, self.store.clone()))
    }

    /// `Err` says why the bucket cannot be removed.
    pub(crate) fn check_unused(&self) -> Result<(), String> {
        let has_steps = self.last_step.is_some() || !self.steps.is_empty() || self.step_work > 0;
        match !has_steps
            && self.workers.iter().all(|worker| worker.pushed == 0 && worker.asked.is_none())
        {
            true => Ok(()),
            false => Err("the bucket is in use".into()),
        }
    }

    pub(crate) fn check_invariants(&self) {
        let Self { id, members, closed, open, .. } = self;
        assert!(
            members.len() == 1 || members.iter().all(|member| member.spec.may_join(self.spec())),
            "{id:?} mixes keys"
        );
        assert_eq!(
            members.last().map(|last| last.bytes.end),
            Some(self.store.bytes()),
            "{id:?} has another size than its store"
        );
        if self.spec().mode.has_rounds() {
            assert!(closed.len() <= 1, "{id:?} has closed a round before the last was over");
            assert!(
                closed.iter().all(|closed| closed.number < open.number),
                "{id:?} has reopened a round"
            );
        }
        for Closed { stage, retained, .. } in closed {
            assert_eq!(retained.is_some(), members.len() > 1, "{id:?} could not split a round");
            assert!(
                members.len() == 1 || !matches!(stage, Stage::Prepared(_)),
                "{id:?} has prepared several keys"
            );
        }
        for (rank, worker) in (0..).zip(self.workers.iter()) {
            let in_closed = closed
                .iter()
                .filter(|closed| closed.ranks.contains(&rank) || closed.late.contains(&rank));
            let pushes = in_closed.count() + usize::from(open.has(rank));
            assert_eq!(
                pushes,
                usize::from(worker.committed < worker.pushed),
                "{id:?} has lost track of worker {rank}"
            );
        }
    }
}

//! The state machine of one bucket: its rounds, and when each worker's request is answered.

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
use crate::events::Action;
use crate::pending::PendingRequest;
use crate::read_point::ReadPoint;
use crate::store::Store;
use crate::work::{Closing, RoundId, Work};

/// A slice of a large key, a shard's partitions of a table, or small keys with consecutive ids.
///
/// Invariants:
/// - A worker has at most one unanswered request and one uncommitted push here.
/// - If the key has rounds, at most one round is closed and not over, and the open round is the
///   next.
/// - The keys of a bucket differ only in their values. A round of several keys is never folded or
///   prepared, so the bucket can be split whenever its store is idle.
#[derive(Debug)]
pub(crate) struct Bucket {
    id: BucketId,
    /// The bucket's keys, in the order of their ids.
    members: SmallVec<[MemberKey; 1]>,
    store: Arc<Store>,
    /// The committed value. It is `None` until the store has taken the initial value.
    value: Option<Value>,
    /// The value before the latest round or step, if a replacement worker may ask for it.
    previous: Option<Value>,
    /// For a table, the read point that keeps the rows from before the latest round or step.
    previous_rows: Option<ReadPoint>,
    /// How far the step number of a push is ahead of its round number, modulo 2^64.
    step_offset: u64,
    /// Whether the bucket has been loaded from a checkpoint.
    is_loaded: bool,
    /// How many tensors of optimizer state the key's `init` asked to reserve memory for.
    state_slots: u32,
    workers: Workers,
    open: Round,
    /// The rounds that are closed and not over, in the order in which they were closed.
    closed: Vec<ClosedRound>,
    next_round_id: RoundId,
    /// The bucket's part of the open attempt of each series.
    steps: BTreeMap<SeriesId, OpenStep>,
    /// How many pieces of work for steps have reports that have not taken effect yet.
    step_work: usize,
    /// The latest step that the bucket has applied.
    last_step: Option<StepIndex>,
    /// How many rounds and steps this server has committed for the bucket.
    updates: u64,
    /// The meter's count of rounds as of the bucket's latest update.
    meter_count: u64,
    /// Whether the bucket is waiting to be split into its keys. Meanwhile it closes no round and
    /// answers no request.
    pub(crate) must_split: bool,
    backoff: Backoff,
}

/// One key of a bucket.
#[derive(Debug)]
struct MemberKey {
    spec: Arc<KeySpec>,
    /// The key's range within the bucket's value.
    bytes: Range<usize>,
}

/// A round that takes no more pushes, and is not over.
#[derive(Debug, Clone)]
struct ClosedRound {
    id: RoundId,
    number: u64,
    /// The ranks whose pushes are in the round, ascending.
    ranks: SmallVec<[u32; 4]>,
    /// The ranks that missed the quorum. They wait too, so that they read this round's weights.
    late: Vec<u32>,
    step: u64,
    stage: Stage,
    clips_norm: bool,
    /// Only in a mode without rounds: the worker that pushed has been lost, so no decision can
    /// come.
    is_orphan: bool,
    /// In a bucket of several keys, a copy of what the store was given. If the bucket has to be
    /// split, each key repeats the round from this copy.
    retained: Option<Result<Closing, Outcome>>,
    opened_at: Instant,
    closed_at: Instant,
}

/// How far a closed round has come.
#[derive(Debug, Clone, PartialEq)]
enum Stage {
    /// The store is working on the round, or the result is on its way to the backup.
    Computing,
    /// The round waits for the decision of its coordinator.
    Prepared(Vote),
    /// The round waits for the bucket to be split.
    NeedsSplit,
}

impl Bucket {
    /// Returns a bucket of a single key that has no value yet.
    fn empty(id: BucketId, store: Store, state_slots: u32) -> Self {
        Self {
            id,
            members: smallvec![MemberKey { spec: store.spec().clone(), bytes: 0..store.bytes() }],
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
            meter_count: 0,
            must_split: false,
            backoff: Backoff::default(),
        }
    }

    /// Creates a bucket of a single key, and asks the store to take its initial `value`.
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

    /// The spec of the bucket's first key. The other keys have the same type, mode and reduction.
    pub(crate) fn spec(&self) -> &KeySpec {
        &self.members[0].spec
    }

    pub(crate) fn num_keys(&self) -> u32 {
        self.members.len() as u32
    }

    pub(crate) fn keys(&self) -> Range<KeyId> {
        self.id.key..self.id.key.saturating_add(self.num_keys())
    }

    /// Whether the bucket's initial value has been committed.
    pub(crate) fn exists(&self) -> bool {
        self.value.is_some()
    }

    /// Hands `work` to the driver, to be run on the bucket's store.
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
        pending: PendingRequest,
        outcome: Outcome,
        value: Option<Bytes>,
        context: &mut Context,
    ) {
        context
            .actions
            .push(Action::Reply(peer, pending.reply(self.id, self.num_keys(), outcome, value)));
    }

    /// Answers the waiting requests of a bucket that could not be created.
    pub(crate) fn refuse(self, reason: &str, context: &mut Context) {
        for (rank, pending) in self.workers.unanswered() {
            self.reply(Peer::Worker(rank), pending, Outcome::Skipped(reason.into()), None, context);
        }
    }

    /// Returns the store for a load to fill, unless checkpoints leave this key out.
    pub(crate) fn store_to_load(&self) -> Option<(BucketId, Arc<Store>)> {
        (!self.spec().key.is_transient()).then(|| (self.id, self.store.clone()))
    }

    /// Checks that no worker has used the bucket, so that it can be removed.
    pub(crate) fn check_unused(&self) -> Result<(), String> {
        let has_steps = self.last_step.is_some() || !self.steps.is_empty() || self.step_work > 0;
        let has_requests =
            self.workers.iter().any(|worker| worker.pushed > 0 || worker.pending.is_some());
        if has_steps || has_requests {
            return Err("the bucket is in use".into());
        }
        Ok(())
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
        for ClosedRound { stage, retained, .. } in closed {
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

//! A queue of requests, called a lane, for each bucket.
//!
//! Only the head of a lane is on the wire, and it stays the head until it is committed. That keeps
//! a worker's calls on a key in order, makes a resend unambiguous, and never lets one key hold up
//! another.

mod lane;
mod replies;
mod rows;
mod runs;
mod tensors;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use gradmill_common::Result;
use gradmill_common::key::{KeySpec, Mode};
use gradmill_proto::control::Placement;
use gradmill_proto::data::{BucketId, KeyId, Operation, SurveyReply, Update, When};

pub(super) use self::lane::LaneFailure;
use self::lane::{Lane, Queued};
use super::ballots::{BallotId, Ballots};
use super::{Action, CallId, Contribution, NewKey, protocol_error};

/// Says that a call's entry on one lane is over.
#[derive(Debug)]
pub(super) struct Settled {
    pub(super) call: CallId,
    /// The spec of the lane's first key. Any `failure` is about this key, as a lane of several keys
    /// has none.
    pub(super) spec: Arc<KeySpec>,
    /// The lane's number of keys, and so of parts that are over.
    pub(super) keys: u32,
    pub(super) failure: LaneFailure,
    /// The answer to a survey.
    pub(super) survey_reply: Option<(KeyId, SurveyReply)>,
}

/// All lanes of a worker.
///
/// What a call waits for is counted in *parts*: one for each key on each lane that the call is
/// queued on. That number stays the same when lanes are joined or split. These are not the parts of
/// a step.
///
/// Invariants:
/// - Each bucket of each known key is on exactly one lane.
/// - A lane of several keys has no failure to report, and only requests that suit a run.
/// - The tickets of a key's requests rise.
#[derive(Debug, Default)]
pub(super) struct Lanes {
    specs: BTreeMap<KeyId, Arc<KeySpec>>,
    /// The lanes, by their bucket. A run is filed under its first key.
    lanes: BTreeMap<BucketId, Lane>,
    ballots: Ballots,
    num_shards: u32,
    /// The last ticket that has been given out.
    ticket: u64,
    /// Whether this is a newcomer that has yet to reach `resume_round` or `steps`.
    pub(super) repeats_setup: bool,
    /// If the job waits for replacements: the keys that `resume_round` has named, and those that
    /// have since caused a warning because it has not.
    pub(super) named: Option<BTreeSet<KeyId>>,
    /// For a replacement: the step that it starts with in each series, by the series' clock. An
    /// entry is removed when the worker ends that step.
    pub(super) repeated_steps: BTreeMap<KeyId, u64>,
    /// For a newcomer: the next round of each key that the job has, but that its own script has yet
    /// to create.
    later_rounds: BTreeMap<KeyId, u64>,
    /// The finished entries, until the client counts them towards their calls.
    pub(super) settled: VecDeque<Settled>,
}

/// Returns the range of all buckets of `key`, to look up the lanes that start at that key.
fn buckets_of(key: KeyId) -> std::ops::RangeInclusive<BucketId> {
    BucketId::of_key(key)..=BucketId { key, index: u32::MAX }
}

impl Lanes {
    pub(super) fn new(first_ticket: u64, num_shards: u32) -> Self {
        Self { ticket: first_ticket, num_shards, ..Self::default() }
    }

    /// Creates the lanes of a key that the scheduler has placed, unless the key is known already.
    pub(super) fn add_key(
        &mut self,
        spec: &Arc<KeySpec>,
        Placement { id, shards, .. }: &Placement,
    ) -> Result<()> {
        if shards.len() != spec.buckets(self.num_shards)
            || shards.iter().any(|&shard| shard >= self.num_shards)
            || *id == KeyId::MAX
        {
            return Err(protocol_error(format_args!(
                "key {} is not placed on this job's servers",
                spec.key
            )));
        }
        match self.specs.get(id) {
            Some(known) if known == spec => return Ok(()),
            Some(_) => {
                return Err(protocol_error(format_args!("key {} has the id of another", spec.key)));
            }
            None => self.specs.insert(*id, spec.clone()),
        };
        for (index, &shard) in (0..).zip(shards) {
            let bytes = spec.slice_bytes(index as usize);
            self.lanes.insert(BucketId { key: *id, index }, Lane::new(spec.clone(), shard, bytes));
        }
        if let Some(round) = self.later_rounds.remove(id) {
            self.resume(*id, round, false);
        }
        Ok(())
    }

    pub(super) fn key_ids(&self, wanted: impl Fn(&KeySpec) -> bool) -> Vec<KeyId> {
        self.specs.iter().filter(|(_, spec)| wanted(spec)).map(|(id, _)| *id).collect()
    }

    /// Returns, for each key with unanswered requests, how many pushes this worker has made of it
    /// in all.
    pub(super) fn unfinished(&self) -> BTreeMap<KeyId, u64> {
        let busy = self.lanes.iter().filter(|(_, lane)| lane.is_busy());
        busy.flat_map(|(id, lane)| (id.key..id.key + lane.keys).map(|key| (key, lane.pushes)))
            .collect()
    }

    /// Counts the parts that are on the wire or at a server.
    pub(super) fn unanswered(&self) -> usize {
        self.lanes.values().filter(|lane| lane.is_busy()).map(|lane| lane.keys as usize).sum()
    }

    /// Returns the first key and the shard of each lane on which `call` is queued.
    pub(super) fn holding(&self, call: CallId) -> impl Iterator<Item = (&KeySpec, u32)> {
        let holding = self
            .lanes
            .values()
            .filter(move |lane| lane.queue.iter().any(|queued| queued.call == call));
        holding.map(|lane| (&*lane.spec, lane.shard))
    }

    /// Drops a key that was withdrawn, unless another thread's `init` of it is still under way.
    pub(super) fn forget(&mut self, id: KeyId) {
        self.isolate(id);
        if !self.lanes.range(buckets_of(id)).any(|(_, lane)| lane.is_busy()) {
            self.specs.remove(&id);
            self.lanes.extract_if(buckets_of(id), |_, _| true).for_each(drop);
        }
    }

    pub(super) fn spec(&self, id: KeyId) -> Option<&KeySpec> {
        self.specs.get(&id).map(Arc::as_ref)
    }

    pub(super) fn shard_of(&self, bucket: BucketId) -> Option<u32> {
        self.lanes.get(&bucket).or_else(|| Some(self.lane_of(bucket.key)?.1)).map(|lane| lane.shard)
    }

    /// Returns the shard of each of a key's buckets.
    pub(super) fn shards_of(&self, key: KeyId) -> impl Iterator<Item = u32> {
        let later = self.lanes.range(buckets_of(key)).filter(|(bucket, _)| bucket.index > 0);
        self.shard_of(BucketId::of_key(key)).into_iter().chain(later.map(|(_, lane)| lane.shard))
    }

    /// Returns the version that a read asks for: `when`, unless this is a replacement that repeats
    /// a step and so needs the value from before that step.
    fn when_repeating(&self, when: When) -> When {
        match when {
            When::Now if !self.repeated_steps.is_empty() => {
                When::BeforeSteps(self.repeated_steps.clone())
            }
            when => when,
        }
    }

    /// Makes `round` the round of the key's next push, and returns whether the key has rounds. With
    /// `rewinds`, reads until that push ask for the value from before that round.
    pub(super) fn resume(&mut self, id: KeyId, round: u64, rewinds: bool) -> bool {
        if self.spec(id).is_none() {
            self.later_rounds.insert(id, round);
        }
        self.isolate(id);
        for (_, lane) in self.lanes.range_mut(buckets_of(id)) {
            lane.pushes = round;
            lane.is_rewound = rewinds;
        }
        self.spec(id).is_some_and(|spec| spec.mode.has_rounds())
    }

    /// Queues a key's first value, and returns the number of parts.
    pub(super) fn init(
        &mut self,
        call: CallId,
        id: KeyId,
        key: &NewKey,
        actions: &mut Vec<Action>,
    ) -> usize {
        self.isolate(id);
        self.enqueue(id, actions, |_, lane| {
            let spec = lane.spec.clone();
            let value = key.value.slice(lane.bytes.clone());
            Queued::plain(
                call,
                Some(Operation::Init { spec, value, state_slots: key.state_slots }),
                true,
            )
        })
    }

    /// Queues the requests that undo a key's `init`, and returns the number of parts.
    pub(super) fn remove(&mut self, call: CallId, key: KeyId, actions: &mut Vec<Action>) -> usize {
        self.isolate(key);
        self.enqueue(key, actions, |_, _| Queued::plain(call, Some(Operation::Remove), true))
    }

    /// Asks each of a key's buckets where it stands, once it has come to round `min_rounds`.
    /// Returns the number of parts.
    pub(super) fn survey(
        &mut self,
        call: CallId,
        key: KeyId,
        min_rounds: u64,
        actions: &mut Vec<Action>,
    ) -> usize {
        self.isolate(key);
        self.enqueue(key, actions, |_, _| {
            Queued::plain(call, Some(Operation::Survey { min_rounds }), false)
        })
    }

    /// Queues a mark on the lanes of `keys`, and returns the number of parts. A mark sends nothing,
    /// and settles once all that is ahead of it has.
    pub(super) fn mark(
        &mut self,
        call: CallId,
        mut keys: Vec<KeyId>,
        reports: bool,
        actions: &mut Vec<Action>,
    ) -> usize {
        keys.sort_unstable();
        keys.dedup();
        let mut rest = &keys[..];
        let mut parts = 0;
        while let Some(&key) = rest.first() {
            let (start, count, is_busy) = self
                .lane_of(key)
                .map_or((key, 1, false), |(id, lane)| (id.key, lane.keys, lane.is_busy()));
            let marked = rest.partition_point(|&other| other < start + count);
            let is_whole = start == key && marked == count as usize;
            // The mark covers only some keys of a busy run, so split the run. The mark must not
            // wait for the other keys, whose round may need a call that comes after it.
            if !is_whole && is_busy {
                self.isolate(key);
                continue;
            }
            if is_whole {
                parts += self.enqueue(key, actions, |_, _| Queued::plain(call, None, reports));
            }
            rest = &rest[marked.max(1)..];
        }
        parts
    }

    /// Counts a push on the lanes that start at key `id`. Returns the push's round, and its ballot
    /// if the round may need a coordinator.
    fn take_turn(&mut self, id: KeyId, push: &Contribution) -> (u64, Option<BallotId>) {
        let mut round = 0;
        let mut keys = 0;
        let mut buckets = 0;
        for (_, lane) in self.lanes.range_mut(buckets_of(id)) {
            round = lane.pushes;
            keys = lane.keys;
            buckets += 1;
            lane.pushes = round + 1;
            lane.is_rewound = false;
        }
        if push.position.is_none()
            && let Some(named) = &mut self.named
        {
            for (&key, spec) in self.specs.range(id..id.saturating_add(keys)) {
                // Adding the key to the set means that it is warned about only once.
                if !named.insert(key) {
                    continue;
                }
                tracing::warn!(
                    "key {} is pushed, but resume_round did not name it, so a replacement could repeat or \
                     skip a push of it; name it, and abstain in the steps that have nothing for it",
                    spec.key
                );
            }
        }
        let has_quorum =
            || self.spec(id).is_some_and(|spec| matches!(spec.mode, Mode::Quorum { .. }));
        let (ballot, buckets, settings) = match (&push.update, push.group) {
            (Update::Optimizer(settings), Some(group)) => {
                (BallotId::Group(group.id), group.buckets, settings)
            }
            (Update::Optimizer(settings), None) if buckets > 1 && !has_quorum() => {
                (BallotId::Key(id, round), buckets, settings)
            }
            _ => return (round, None),
        };
        self.ballots.open(ballot, buckets, settings);
        (round, Some(ballot))
    }

    /// Queues one entry on every lane that starts at key `id`, and returns the number of parts.
    /// `make` is given the bucket's index and its lane.
    fn enqueue(
        &mut self,
        id: KeyId,
        actions: &mut Vec<Action>,
        mut make: impl FnMut(usize, &Lane) -> Queued,
    ) -> usize {
        let mut parts = 0;
        for (&bucket, lane) in self.lanes.range_mut(buckets_of(id)) {
            parts += lane.keys as usize;
            lane.push(
                bucket,
                make(bucket.index as usize, lane),
                &mut self.ticket,
                &mut self.settled,
                actions,
            );
        }
        parts
    }

    /// Sends again all that `shard` has not committed.
    pub(super) fn resend(&self, shard: u32, actions: &mut Vec<Action>) {
        actions.extend(
            self.lanes
                .iter()
                .filter(|(_, lane)| lane.shard == shard)
                .filter_map(|(&id, lane)| lane.head(id)),
        );
    }

    pub(super) fn check_invariants(&self) {
        let parts: usize = self.lanes.values().map(|lane| lane.keys as usize).sum();
        assert_eq!(
            parts,
            self.specs.values().map(|spec| spec.buckets(self.num_shards)).sum::<usize>(),
            "a bucket has no lane, or two"
        );
        for (id, lane) in &self.lanes {
            assert!(lane.ticket <= self.ticket, "{id:?} has a ticket from the future");
            let supports_runs = |queued: &Queued| {
                queued.error.is_none() && queued.op.as_ref().is_none_or(Operation::supports_runs)
            };
            assert!(
                lane.keys == 1
                    || (lane.unreported.is_none() && lane.queue.iter().all(supports_runs)),
                "{id:?} is no run"
            );
        }
    }
}

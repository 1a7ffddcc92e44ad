//! A queue of requests for each bucket.
//!
//! Only the head of a lane is on the wire, until its commit. That keeps a worker's calls on a key
//! in order, makes a resend unambiguous, and never lets one key hold up another.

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
use gradmill_proto::data::{BucketId, KeyId, Operation, Turn, Update, When};

pub(super) use self::lane::Trouble;
use self::lane::{Lane, Queued};
use super::ballots::{BallotId, Ballots};
use super::{Action, CallId, Contribution, NewKey, protocol_error};

/// A call's part on one lane is over.
#[derive(Debug)]
pub(super) struct Settled {
    pub(super) call: CallId,
    /// That of the lane's first key. Only a lane of one key has any trouble.
    pub(super) spec: Arc<KeySpec>,
    pub(super) keys: u32,
    pub(super) trouble: Trouble,
    /// The answer to a survey.
    pub(super) turn: Option<(KeyId, Turn)>,
}

/// What a call waits for is counted in *parts*: a key's share of one lane. That number stays the same
/// when lanes are joined or split.
///
/// Invariants:
/// - Each bucket of each known key is on exactly one lane.
/// - A lane of several keys has no trouble to report, and only requests that suit a run.
/// - The tickets of a key's requests rise.
#[derive(Debug, Default)]
pub(super) struct Lanes {
    specs: BTreeMap<KeyId, Arc<KeySpec>>,
    /// By their first key.
    lanes: BTreeMap<BucketId, Lane>,
    ballots: Ballots,
    num_shards: u32,
    /// The latest that has been given out.
    ticket: u64,
    /// In a newcomer, until `resume_round` or `steps`.
    pub(super) repeats_setup: bool,
    /// If the job waits for replacements: the keys that `resume_round` has named, or that have been
    /// warned of since.
    pub(super) named: Option<BTreeSet<KeyId>>,
    /// In a replacement, by the clock of each series: the step that it starts with, until it has ended that.
    pub(super) repeated_steps: BTreeMap<KeyId, u64>,
    /// In a newcomer: the next round of the keys that the job has, and its script has yet to create.
    later_rounds: BTreeMap<KeyId, u64>,
    pub(super) settled: VecDeque<Settled>,
}

/// The lanes that start at a key.
fn of_key(key: KeyId) -> std::ops::RangeInclusive<BucketId> {
    BucketId::of_key(key)..=BucketId { key, index: u32::MAX }
}

impl Lanes {
    pub(super) fn new(first_ticket: u64, num_shards: u32) -> Self {
        Self { ticket: first_ticket, num_shards, ..Self::default() }
    }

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

    /// For each key with requests outstanding, the pushes that it has had in all.
    pub(super) fn unfinished(&self) -> BTreeMap<KeyId, u64> {
        let busy = self.lanes.iter().filter(|(_, lane)| lane.is_busy());
        busy.flat_map(|(id, lane)| (id.key..id.key + lane.keys).map(|key| (key, lane.pushes)))
            .collect()
    }

    /// The parts that are on the wire or at a server.
    pub(super) fn unanswered(&self) -> usize {
        self.lanes.values().filter(|lane| lane.is_busy()).map(|lane| lane.keys as usize).sum()
    }

    /// The first key and the shard of each lane on which `call` is queued.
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
        if !self.lanes.range(of_key(id)).any(|(_, lane)| lane.is_busy()) {
            self.specs.remove(&id);
            self.lanes.extract_if(of_key(id), |_, _| true).for_each(drop);
        }
    }

    pub(super) fn spec(&self, id: KeyId) -> Option<&KeySpec> {
        self.specs.get(&id).map(Arc::as_ref)
    }

    pub(super) fn shard_of(&self, bucket: BucketId) -> Option<u32> {
        self.lanes.get(&bucket).or_else(|| Some(self.lane_of(bucket.key)?.1)).map(|lane| lane.shard)
    }

    /// That of each of a key's buckets.
    pub(super) fn shards_of(&self, key: KeyId) -> impl Iterator<Item = u32> {
        let later = self.lanes.range(of_key(key)).filter(|(bucket, _)| bucket.index > 0);
        self.shard_of(BucketId::of_key(key)).into_iter().chain(later.map(|(_, lane)| lane.shard))
    }

    /// What a read asks for in place of `when`, if this is a replacement that repeats a step.
    fn when_repeating(&self, when: When) -> When {
        match when {
            When::Now if !self.repeated_steps.is_empty() => {
                When::BeforeSteps(self.repeated_steps.clone())
            }
            when => when,
        }
    }

    /// Makes `round` the key's next, and returns whether the key has rounds.
    pub(super) fn resume(&mut self, id: KeyId, round: u64, rewinds: bool) -> bool {
        self.later_rounds.extend(self.spec(id).is_none().then_some((id, round)));
        self.isolate(id);
        for (_, lane) in self.lanes.range_mut(of_key(id)) {
            (lane.pushes, lane.is_rewound) = (round, rewinds);
        }
        self.spec(id).is_some_and(|spec| spec.mode.has_rounds())
    }

    /// Queues a key's first value. This and the next three return the number of parts.
    pub(super) fn init(
        &mut self,
        call: CallId,
        id: KeyId,
        key: &NewKey,
        actions: &mut Vec<Action>,
    ) -> usize {
        self.isolate(id);
        self.enqueue(id, actions, |_, lane| {
            let (spec, value) = (lane.spec.clone(), key.value.slice(lane.bytes.clone()));
            Queued::plain(
                call,
                Some(Operation::Init { spec, value, state_slots: key.state_slots }),
                true,
            )
        })
    }

    pub(super) fn remove(&mut self, call: CallId, key: KeyId, actions: &mut Vec<Action>) -> usize {
        self.isolate(key);
        self.enqueue(key, actions, |_, _| Queued::plain(call, Some(Operation::Remove), true))
    }

    /// Asks each bucket where it stands, once it has come to the round `reach`.
    pub(super) fn survey(
        &mut self,
        call: CallId,
        key: KeyId,
        reach: u64,
        actions: &mut Vec<Action>,
    ) -> usize {
        self.isolate(key);
        self.enqueue(key, actions, |_, _| {
            Queued::plain(call, Some(Operation::Survey { reach }), false)
        })
    }

    /// Sends nothing, and settles once all that is ahead of it on these keys has.
    pub(super) fn mark(
        &mut self,
        call: CallId,
        mut keys: Vec<KeyId>,
        reports: bool,
        actions: &mut Vec<Action>,
    ) -> usize {
        keys.sort_unstable();
        keys.dedup();
        let (mut rest, mut parts) = (&keys[..], 0);
        while let Some(&key) = rest.first() {
            let (start, count, is_busy) = self
                .lane_of(key)
                .map_or((key, 1, false), |(id, lane)| (id.key, lane.keys, lane.is_busy()));
            let marked = rest.partition_point(|&other| other < start + count);
            let is_whole = start == key && marked == count as usize;
            // It must not wait for the other keys of a run, whose round may need a call that follows it.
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

    /// Counts a push on the lanes that start at a key. Returns its round, and its ballot if it may need one.
    fn take_turn(&mut self, id: KeyId, push: &Contribution) -> (u64, Option<BallotId>) {
        let (mut round, mut keys, mut buckets) = (0, 0, 0);
        for (_, lane) in self.lanes.range_mut(of_key(id)) {
            (round, keys, buckets) = (lane.pushes, lane.keys, buckets + 1);
            (lane.pushes, lane.is_rewound) = (round + 1, false);
        }
        if let Some(named) = self.named.as_mut().filter(|_| push.position.is_none()) {
            for (_, spec) in
                self.specs.range(id..id.saturating_add(keys)).filter(|(key, _)| named.insert(**key))
            {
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

    /// Queues one request on every lane that starts at a key, and returns the number of parts.
    fn enqueue(
        &mut self,
        id: KeyId,
        actions: &mut Vec<Action>,
        mut make: impl FnMut(usize, &Lane) -> Queued,
    ) -> usize {
        let mut parts = 0;
        for (&bucket, lane) in self.lanes.range_mut(of_key(id)) {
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
            let suits_runs = |queued: &Queued| {
                queued.error.is_none() && queued.op.as_ref().is_none_or(Operation::suits_runs)
            };
            assert!(
                lane.keys == 1 || (lane.unreported.is_none() && lane.queue.iter().all(suits_runs)),
                "{id:?} is no run"
            );
        }
    }
}

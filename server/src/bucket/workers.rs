//! What a bucket knows of each worker.

use std::time::Instant;

use bytes::Bytes;
use gradmill_common::codec::Codec;
use gradmill_proto::data::{Attendance, BucketId, KeyId, Operation, Outcome, Reply, When};

use crate::work::RowRequest;

/// A request that is not yet answered.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Asked {
    pub(crate) ticket: u64,
    pub(crate) priority: i32,
    pub(crate) subject: Subject,
    pub(crate) wants_value: bool,
    /// That of the value.
    pub(crate) codec: Option<Codec>,
    pub(crate) since: Instant,
}

/// What the answer to a request depends on.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Subject {
    Latest,
    /// The sender's push of this round.
    Push(u64),
    /// The value as it was before this round.
    Before(u64),
    /// The value as it was before the bucket's latest step.
    BeforeStep,
    /// The sender's turn, once so many rounds are committed.
    Turn(u64),
}

impl Asked {
    pub(crate) fn new(ticket: u64, priority: i32, op: &Operation, now: Instant) -> Self {
        let (subject, wants_value, codec) = match op {
            Operation::Push(push) => (Subject::Push(push.round), push.pull, push.pull_codec),
            Operation::Pull { codec, when: When::BeforeRound(round) } => {
                (Subject::Before(*round), true, *codec)
            }
            Operation::Rows { when: When::BeforeRound(round), .. } => {
                (Subject::Before(*round), false, None)
            }
            Operation::Pull { codec, .. } => (Subject::Latest, true, *codec),
            Operation::Survey { reach } => (Subject::Turn(*reach), false, None),
            _ => (Subject::Latest, false, None),
        };
        Self { ticket, priority, subject, wants_value, codec, since: now }
    }

    pub(crate) fn reply(
        self,
        bucket: BucketId,
        keys: u32,
        outcome: Outcome,
        value: Option<Bytes>,
    ) -> Reply {
        Reply::Bucket { bucket, keys, ticket: self.ticket, priority: self.priority, outcome, value }
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct WorkerState {
    pub(super) latest_ticket: u64,
    pub(super) asked: Option<Asked>,
    /// The round after its latest push, and after its latest push that is over.
    pub(super) pushed: u64,
    pub(super) committed: u64,
    /// Of the last committed push, for a worker that missed the reply and sends it again.
    pub(super) outcome: Outcome,
    /// The ticket of its latest request for rows, and how far that has come.
    pub(super) rows: Option<Box<(u64, RowProgress)>>,
    /// The updates that the bucket had had at its latest pull.
    pub(super) read_at: Option<u64>,
}

#[derive(Debug, Clone)]
pub(super) enum RowProgress {
    /// In `stale` mode, a pull may have to wait for other workers.
    Waiting(RowRequest),
    Running,
    /// A resend gets this, and changes nothing again. A pull is simply done again.
    Written(Outcome),
}

#[derive(Debug, Clone, Default)]
pub(super) struct Workers {
    /// By rank, up to the highest that has had dealings with the bucket.
    states: Vec<WorkerState>,
    /// In `stale` mode, once a worker has needed it.
    slowest: Option<Slowest>,
}

/// The fewest pushes that any attending worker has had committed.
#[derive(Debug, Clone, Copy)]
struct Slowest {
    committed: u64,
    /// The lowest rank with so few. It only moves up until the count does, so finding it costs the same
    /// for each push with any number of workers.
    rank: usize,
}

const NEW: &WorkerState = &WorkerState {
    latest_ticket: 0,
    asked: None,
    pushed: 0,
    committed: 0,
    outcome: Outcome::Done,
    rows: None,
    read_at: None,
};

impl Workers {
    pub(super) fn get(&self, rank: u32) -> &WorkerState {
        self.states.get(rank as usize).unwrap_or(NEW)
    }

    pub(super) fn get_mut(&mut self, rank: u32) -> &mut WorkerState {
        if self.states.len() <= rank as usize {
            self.states.resize_with(rank as usize + 1, WorkerState::default);
        }
        &mut self.states[rank as usize]
    }

    /// The workers past these have done nothing here.
    pub(super) fn ranks(&self) -> std::ops::Range<u32> {
        0..self.states.len() as u32
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &WorkerState> {
        self.states.iter()
    }

    pub(super) fn unanswered(&self) -> impl Iterator<Item = (u32, Asked)> {
        (0..).zip(&self.states).filter_map(|(rank, state)| Some((rank, state.asked?)))
    }

    /// The fewest committed pushes of `key` that any attending worker has.
    pub(super) fn slowest(&mut self, key: KeyId, attendance: &[Attendance]) -> u64 {
        let count = |rank: usize| {
            let committed = self.get(rank as u32).committed;
            attendance[rank].covers(key, committed, None).then_some(committed)
        };
        let still = self.slowest.and_then(|Slowest { committed, rank }| {
            let rank = (rank..attendance.len()).find(|&rank| count(rank) == Some(committed))?;
            Some(Slowest { committed, rank })
        });
        let anew = || (0..attendance.len()).filter_map(|rank| Some((count(rank)?, rank))).min();
        let slowest = still.or_else(|| anew().map(|(committed, rank)| Slowest { committed, rank }));
        self.slowest = slowest;
        slowest.map_or(u64::MAX, |slowest| slowest.committed)
    }

    /// Call when the attendance has changed.
    pub(super) fn forget_slowest(&mut self) {
        self.slowest = None;
    }

    /// Ends the worker's latest push.
    pub(super) fn commit(&mut self, rank: u32, outcome: Outcome) {
        let state = self.get_mut(rank);
        (state.committed, state.outcome) = (state.pushed, outcome);
        let committed = state.committed;
        // A newcomer's first push may leave it behind all others.
        self.slowest.take_if(|slowest| committed <= slowest.committed);
    }

    /// Whether both have had the same pushes, with the same last outcomes, and neither has one under way.
    pub(super) fn is_level_with(&self, other: &Self) -> bool {
        let ranks = 0..self.states.len().max(other.states.len()) as u32;
        ranks.map(|rank| (self.get(rank), other.get(rank))).all(|(ours, theirs)| {
            let is_idle =
                |state: &WorkerState| state.asked.is_none() && state.pushed == state.committed;
            is_idle(ours)
                && is_idle(theirs)
                && (ours.committed, &ours.outcome) == (theirs.committed, &theirs.outcome)
        })
    }

    /// Takes in those of a bucket that is level with this one. No request that either would take may seem
    /// out of date afterwards.
    pub(super) fn merge(&mut self, other: &Self) {
        for (rank, state) in (0..).zip(&mut self.states) {
            (state.latest_ticket, state.rows) =
                (state.latest_ticket.min(other.get(rank).latest_ticket), None);
        }
    }
}

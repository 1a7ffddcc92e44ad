//! What a bucket knows of each worker.

use gradmill_proto::data::{Attendance, KeyId, Outcome};

use crate::pending::PendingRequest;
use crate::work::RowRequest;

/// What a bucket knows of one worker.
#[derive(Debug, Clone, Default)]
pub(super) struct WorkerState {
    /// A request with a lower ticket is out of date, and is ignored.
    pub(super) latest_ticket: u64,
    pub(super) pending: Option<PendingRequest>,
    /// The number of the round that follows the worker's latest push.
    pub(super) pushed: u64,
    /// The number of the round that follows the worker's latest push that is over.
    pub(super) committed: u64,
    /// The outcome of the last committed push, for a worker that missed the reply and resends.
    pub(super) outcome: Outcome,
    /// The ticket and the progress of the worker's latest request for rows.
    pub(super) rows: Option<Box<(u64, RowProgress)>>,
    /// The bucket's count of updates at the worker's latest pull, by which staleness is measured.
    pub(super) read_at: Option<u64>,
}

/// How far a request for rows has come.
#[derive(Debug, Clone)]
pub(super) enum RowProgress {
    /// The request has not started. In `stale` mode, a pull may have to wait for other workers.
    Waiting(RowRequest),
    Running,
    /// A write is done. A resend gets this outcome and does not write again. Reads need no such
    /// record, as they are simply repeated.
    Written(Outcome),
}

#[derive(Debug, Clone, Default)]
pub(super) struct Workers {
    /// By rank, up to the highest rank that has used the bucket.
    states: Vec<WorkerState>,
    /// In `stale` mode, the cached result of [`slowest`](Self::slowest).
    slowest: Option<SlowestWorker>,
}

/// The fewest pushes that any attending worker has had committed.
#[derive(Debug, Clone, Copy)]
struct SlowestWorker {
    committed: u64,
    /// The lowest rank with that count. This only moves up until the count rises, so the search has
    /// an amortized constant cost for each push, whatever the number of workers.
    rank: usize,
}

/// The state of a worker that has not used the bucket.
const NEW: &WorkerState = &WorkerState {
    latest_ticket: 0,
    pending: None,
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

    /// The ranks that have a state. Higher ranks have not used the bucket.
    pub(super) fn ranks(&self) -> std::ops::Range<u32> {
        0..self.states.len() as u32
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &WorkerState> {
        self.states.iter()
    }

    pub(super) fn unanswered(&self) -> impl Iterator<Item = (u32, PendingRequest)> {
        (0..).zip(&self.states).filter_map(|(rank, state)| Some((rank, state.pending?)))
    }

    /// Returns the fewest committed pushes of `key` that any attending worker has, or `u64::MAX` if
    /// no worker attends.
    pub(super) fn slowest(&mut self, key: KeyId, attendance: &[Attendance]) -> u64 {
        let count = |rank: usize| {
            let committed = self.get(rank as u32).committed;
            attendance[rank].covers(key, committed, None).then_some(committed)
        };
        let at_same_count = self.slowest.and_then(|SlowestWorker { committed, rank }| {
            let rank = (rank..attendance.len()).find(|&rank| count(rank) == Some(committed))?;
            Some(SlowestWorker { committed, rank })
        });
        let slowest = at_same_count.or_else(|| {
            let counts = (0..attendance.len()).filter_map(|rank| Some((count(rank)?, rank)));
            counts.min().map(|(committed, rank)| SlowestWorker { committed, rank })
        });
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
        state.committed = state.pushed;
        state.outcome = outcome;
        let committed = state.committed;
        // A newcomer's first push may leave it behind all others.
        self.slowest.take_if(|slowest| committed <= slowest.committed);
    }

    /// Whether each worker has the same committed pushes and the same last outcome at both buckets,
    /// and has no request under way at either.
    pub(super) fn has_same_state_as(&self, other: &Self) -> bool {
        let ranks = 0..self.states.len().max(other.states.len()) as u32;
        ranks.map(|rank| (self.get(rank), other.get(rank))).all(|(ours, theirs)| {
            let is_idle =
                |state: &WorkerState| state.pending.is_none() && state.pushed == state.committed;
            is_idle(ours)
                && is_idle(theirs)
                && (ours.committed, &ours.outcome) == (theirs.committed, &theirs.outcome)
        })
    }

    /// Merges in the workers of a bucket that is being joined with this one. The lower ticket is
    /// kept, so that no request which either bucket would have accepted seems out of date.
    pub(super) fn merge(&mut self, other: &Self) {
        for (rank, state) in (0..).zip(&mut self.states) {
            state.latest_ticket = state.latest_ticket.min(other.get(rank).latest_ticket);
            state.rows = None;
        }
    }
}

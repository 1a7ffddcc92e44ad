//! One lane, and the requests in it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use gradmill_common::Error;
use gradmill_common::key::KeySpec;
use gradmill_proto::data::{BucketId, Operation, Request, When};

use super::Settled;
use crate::client::ballots::BallotId;
use crate::client::{Action, CallId};

/// What has gone wrong with the requests of a lane.
#[derive(Debug, Default)]
pub(in crate::client) struct LaneFailure {
    pub(in crate::client) error: Option<Error>,
    /// Whether a push has missed its quorum.
    pub(in crate::client) dropped: bool,
}

impl LaneFailure {
    pub(super) fn is_none(&self) -> bool {
        self.error.is_none() && !self.dropped
    }
}

/// An entry in a lane's queue.
#[derive(Debug, Clone)]
pub(super) struct Queued {
    pub(super) call: CallId,
    /// The index of the lane's first key among the keys of the call.
    pub(super) place: usize,
    /// In a pull of rows, the range of bytes that this request's piece covers.
    pub(super) piece: Option<Range<usize>>,
    pub(super) priority: i32,
    /// The operation. `None` makes the entry a *mark*, which sends nothing and only lets its call
    /// wait for the entries ahead of it.
    pub(super) op: Option<Operation>,
    /// Whether the caller waits for this entry, and so is told of the lane's unreported failure.
    pub(super) reports: bool,
    /// For a push, the ballot that collects the votes on its round, if it may need one.
    pub(super) ballot: Option<BallotId>,
    /// An error from making the gradient, which is reported once the request is answered.
    pub(super) error: Option<Box<Error>>,
}

impl Queued {
    pub(super) fn plain(call: CallId, op: Option<Operation>, reports: bool) -> Self {
        Self { call, place: 0, piece: None, priority: 0, op, reports, ballot: None, error: None }
    }
}

/// The queue of requests for one bucket: a slice, a shard's part of a table, or a run of small
/// keys.
#[derive(Debug)]
pub(super) struct Lane {
    /// The spec of the lane's first key.
    pub(super) spec: Arc<KeySpec>,
    /// The number of keys, which is more than 1 for a run.
    pub(super) keys: u32,
    /// The bucket's range of bytes: within its one key or, for a run, of all its keys one after the
    /// other.
    pub(super) bytes: Range<usize>,
    pub(super) shard: u32,
    /// How many pushes this worker has queued or counts as having made, which is the round of the
    /// next.
    pub(super) pushes: u64,
    /// Set from when a newcomer takes the key up until its first push. Meanwhile the bucket may be
    /// a round ahead of this worker.
    pub(super) is_rewound: bool,
    /// The ticket of the request at the head, so that a late reply to an earlier one is ignored.
    pub(super) ticket: u64,
    pub(super) queue: VecDeque<Queued>,
    /// The failure of pushes that nobody waited for. The next call that waits on this lane takes
    /// it.
    pub(super) unreported: LaneFailure,
}

impl Lane {
    pub(super) fn new(spec: Arc<KeySpec>, shard: u32, bytes: Range<usize>) -> Self {
        Self {
            spec,
            keys: 1,
            bytes,
            shard,
            pushes: 0,
            is_rewound: false,
            ticket: 0,
            queue: VecDeque::new(),
            unreported: LaneFailure::default(),
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Returns the version that a read asks for: `when`, unless this is a replacement that repeats
    /// a round and so needs the value from before that round.
    pub(super) fn when_rewound(&self, when: &When) -> When {
        if self.is_rewound { When::BeforeRound(self.pushes) } else { when.clone() }
    }

    /// Whether a reply with this ticket answers the request at the head.
    pub(super) fn awaits(&self, ticket: u64) -> bool {
        self.is_busy() && self.ticket == ticket
    }

    /// Returns the action that sends the request at the head, if there is one.
    pub(super) fn head(&self, bucket: BucketId) -> Option<Action> {
        let Queued { priority, op, .. } = self.queue.front()?;
        let Self { keys, ticket, .. } = *self;
        Some(Action::Send(
            self.shard,
            Request::Bucket { bucket, keys, ticket, priority: *priority, op: op.clone()? },
        ))
    }

    /// Appends an entry, and starts it if the lane was idle. `ticket` is the last ticket that the
    /// worker has given out.
    pub(super) fn push(
        &mut self,
        bucket: BucketId,
        queued: Queued,
        ticket: &mut u64,
        settled: &mut VecDeque<Settled>,
        actions: &mut Vec<Action>,
    ) {
        // Start with room for just one entry. Most lanes never hold more, and a model may have very
        // many lanes.
        if self.queue.capacity() == 0 {
            self.queue.reserve_exact(1);
        }
        self.queue.push_back(queued);
        if self.queue.len() == 1 {
            self.start(bucket, ticket, settled, actions);
        }
    }

    /// Settles the marks at the head of the queue, and sends the request behind them with a new
    /// ticket.
    pub(super) fn start(
        &mut self,
        bucket: BucketId,
        ticket: &mut u64,
        settled: &mut VecDeque<Settled>,
        actions: &mut Vec<Action>,
    ) {
        while let Some(mark) = self.queue.pop_front_if(|head| head.op.is_none()) {
            let failure = if mark.reports {
                std::mem::take(&mut self.unreported)
            } else {
                LaneFailure::default()
            };
            settled.push_back(Settled {
                call: mark.call,
                spec: self.spec.clone(),
                keys: self.keys,
                failure,
                survey_reply: None,
            });
        }
        *ticket += 1;
        self.ticket = *ticket;
        actions.extend(self.head(bucket));
    }
}

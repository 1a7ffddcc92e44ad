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

#[derive(Debug, Default)]
pub(in crate::client) struct Trouble {
    pub(in crate::client) error: Option<Error>,
    pub(in crate::client) dropped: bool,
}

impl Trouble {
    pub(super) fn is_none(&self) -> bool {
        self.error.is_none() && !self.dropped
    }
}

#[derive(Debug, Clone)]
pub(super) struct Queued {
    pub(super) call: CallId,
    /// The place of its first key among those of the call.
    pub(super) place: usize,
    /// The bytes of its piece, in a pull of rows.
    pub(super) piece: Option<Range<usize>>,
    pub(super) priority: i32,
    /// `None` only marks a place in the queue, for a call that waits for what is ahead of it.
    pub(super) op: Option<Operation>,
    /// Whether its caller waits for it, and so is told of the lane's trouble.
    pub(super) reports: bool,
    pub(super) ballot: Option<BallotId>,
    /// It has arisen in making the gradient.
    pub(super) error: Option<Box<Error>>,
}

impl Queued {
    pub(super) fn plain(call: CallId, op: Option<Operation>, reports: bool) -> Self {
        Self { call, place: 0, piece: None, priority: 0, op, reports, ballot: None, error: None }
    }
}

/// The requests for one bucket: of a slice, of a shard's part of a table, or of a run of small keys.
#[derive(Debug)]
pub(super) struct Lane {
    /// That of its first key.
    pub(super) spec: Arc<KeySpec>,
    pub(super) keys: u32,
    /// Its bytes of its one key, or those of all its keys one after the other.
    pub(super) bytes: Range<usize>,
    pub(super) shard: u32,
    /// The round of its next push.
    pub(super) pushes: u64,
    /// From a newcomer's start on the key until its first push: the bucket may be a round ahead.
    pub(super) is_rewound: bool,
    /// Numbers the head's request, so that a late reply to an earlier one is ignored.
    pub(super) ticket: u64,
    pub(super) queue: VecDeque<Queued>,
    /// Of pushes that nobody waited for. The next call that waits here takes it.
    pub(super) unreported: Trouble,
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
            unreported: Trouble::default(),
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.queue.is_empty()
    }

    /// What a read asks for in place of `when`, if this is a replacement that repeats a round.
    pub(super) fn when_rewound(&self, when: &When) -> When {
        if self.is_rewound { When::BeforeRound(self.pushes) } else { when.clone() }
    }

    /// Whether a reply with this ticket is for its head.
    pub(super) fn awaits(&self, ticket: u64) -> bool {
        self.is_busy() && self.ticket == ticket
    }

    pub(super) fn head(&self, bucket: BucketId) -> Option<Action> {
        let Queued { priority, op, .. } = self.queue.front()?;
        let (keys, ticket) = (self.keys, self.ticket);
        Some(Action::Send(
            self.shard,
            Request::Bucket { bucket, keys, ticket, priority: *priority, op: op.clone()? },
        ))
    }

    /// `ticket` is the worker's latest.
    pub(super) fn push(
        &mut self,
        bucket: BucketId,
        queued: Queued,
        ticket: &mut u64,
        settled: &mut VecDeque<Settled>,
        actions: &mut Vec<Action>,
    ) {
        // Most lanes never hold more than one, and a model may have very many.
        self.queue.reserve_exact(usize::from(self.queue.capacity() == 0));
        self.queue.push_back(queued);
        if self.queue.len() == 1 {
            self.start(bucket, ticket, settled, actions);
        }
    }

    /// Passes the marks at the head of the queue, and sends the request behind them.
    pub(super) fn start(
        &mut self,
        bucket: BucketId,
        ticket: &mut u64,
        settled: &mut VecDeque<Settled>,
        actions: &mut Vec<Action>,
    ) {
        while let Some(mark) = self.queue.pop_front_if(|head| head.op.is_none()) {
            let trouble = if mark.reports {
                std::mem::take(&mut self.unreported)
            } else {
                Trouble::default()
            };
            settled.push_back(Settled {
                call: mark.call,
                spec: self.spec.clone(),
                keys: self.keys,
                trouble,
                turn: None,
            });
        }
        *ticket += 1;
        self.ticket = *ticket;
        actions.extend(self.head(bucket));
    }
}

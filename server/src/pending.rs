//! A request for a bucket while it waits for its answer, at the bucket itself or in a step.

use std::time::Instant;

use bytes::Bytes;
use gradmill_common::codec::Codec;
use gradmill_proto::data::{BucketId, Operation, Outcome, Reply, When};

/// A request that has not been answered yet.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PendingRequest {
    pub(crate) ticket: u64,
    pub(crate) priority: i32,
    pub(crate) subject: Subject,
    pub(crate) wants_value: bool,
    /// The codec in which the value is wanted.
    pub(crate) codec: Option<Codec>,
    /// When the request arrived.
    pub(crate) since: Instant,
}

/// What the answer to a request depends on.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Subject {
    /// The latest committed value.
    Latest,
    /// The outcome of the sender's push of this round.
    Push(u64),
    /// The value as it was before this round.
    Before(u64),
    /// The value as it was before the bucket's latest step.
    BeforeStep,
    /// The round at which the sender is to start. It is answered once this many rounds are
    /// committed.
    Survey(u64),
}

impl PendingRequest {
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
            Operation::Survey { min_rounds } => (Subject::Survey(*min_rounds), false, None),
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

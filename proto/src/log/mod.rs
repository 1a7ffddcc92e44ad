//! The log that a shard's primary sends to its backup. See `Log` in `server.proto`.

pub(crate) mod wire;

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::key::KeySpec;
use gradmill_common::optim::{History, Settings};

use super::bucket::{BucketId, Outcome};
use super::step::{Content, SeriesId, StepIndex, Tally};

/// One change of a bucket.
#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    /// The bucket that has changed.
    pub bucket: BucketId,
    /// How many keys the change covers, from the bucket's first key on.
    pub keys: u32,
    /// What has happened.
    pub kind: EntryKind,
    /// The tensors that go with the change.
    pub payload: Payload,
}

impl Entry {
    /// Returns an entry that is about the whole shard. Its bucket is only a placeholder.
    pub fn of_shard(kind: EntryKind, values: Bytes) -> Self {
        Self::of_keys(BucketId::of_key(0), 1, kind, values)
    }

    /// Returns an entry about a run of keys, whose payload has no places.
    pub fn of_keys(bucket: BucketId, keys: u32, kind: EntryKind, values: Bytes) -> Self {
        Self { bucket, keys, kind, payload: Payload { values, ..Payload::default() } }
    }
}

/// The tensors of an entry. What they mean depends on its [`EntryKind`].
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Payload {
    /// Usually the ids or runs that the entry touches.
    pub places: Bytes,
    /// Usually the values at those places.
    pub values: Bytes,
}

/// What has happened to the bucket.
#[derive(Debug, Clone, PartialEq)]
pub enum EntryKind {
    /// The start of a large entry. Its payload goes in front of the next entry's.
    More,
    /// The bucket was created. `values` are its first value.
    Create {
        /// The spec of its key.
        spec: Arc<KeySpec>,
        /// How many tensors to reserve for optimizer state.
        state_slots: u32,
        /// How far the bucket had come with that value.
        counters: Counters,
    },
    /// A round has ended, and `values` are its sum.
    Round {
        /// The round's number.
        number: u64,
        /// The workers whose pushes were in the round.
        ranks: Vec<u32>,
        /// The round number that the key's schedule sees, as in a push.
        step: u64,
        /// A bound on the magnitude of the key's weights after the round.
        bound: f64,
        /// What has become of the round.
        outcome: Outcome,
        /// What was done with the sum, or `None` if the round changed nothing.
        effect: Option<Effect>,
    },
    /// Rows of a table were set. `values` are their records.
    SetRows {
        /// A bound on the magnitude of the table's weights afterwards.
        bound: f64,
    },
    /// Rows of a table were deleted. `places` are their ids.
    DeleteRows,
    /// Which rows come and go in a change that a later entry has. `places` are the ids that got no
    /// row, and `values` are the ids whose rows were dropped after the change.
    Turnover {
        /// The stamp that the change gives its rows, from which their age is measured.
        stamp: u64,
    },
    /// A copy of a slice or of some rows, with their optimizer state, as in a checkpoint.
    Part {
        /// The history of the optimizer's state.
        history: Option<History>,
        /// How many tensors each row or slice has: its weights, and then its state.
        tensors: usize,
        /// The size in bytes of each list in `places`: ids, row state, stamps and candidates.
        sizes: Vec<u64>,
        /// The number of the slice or partition.
        slice: usize,
        /// How many rounds a table has applied.
        rounds: u64,
        /// This is the first part of a copy, so a table drops its rows before it takes these.
        is_first: bool,
        /// Whether a checkpoint was loaded into the bucket.
        is_loaded: bool,
        /// A bound on the magnitude of the key's weights.
        bound: f64,
    },
    /// The bucket was removed.
    Remove,
    /// A change in a series of steps.
    Step(SeriesId, StepEntry),
    /// A change of the journal.
    Journal(crate::journal::EntryKind),
}

/// What has happened in a series.
#[derive(Debug, Clone, PartialEq)]
pub enum StepEntry {
    /// A contribution that belongs to the next `Prepared`. `values` are its payload.
    Write(Content),
    /// The bucket has prepared a step.
    Prepared {
        /// Whether the entry's payload is a sum.
        has_sum: bool,
        /// Whether workers may still read the sum after the step.
        keeps_sum: bool,
        /// What is to be done with the sum, or `None` if it is not to be applied.
        effect: Option<Effect>,
    },
    /// The bucket has applied the step that it had prepared or, with `None`, has dropped it.
    Ended(Option<Applied>),
    /// The series has moved on. This is not about the entry's bucket.
    Progress(SeriesProgress),
    /// A piece of the attempt's parts, which a backup keeps in case it becomes the primary.
    Parts(PartsEntry),
}

/// What a backup is told of the parts of an attempt.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum PartsEntry {
    /// A worker is about to hear that the shard has some of its parts.
    Begun,
    /// `values` are the sum of the parts' gradients for the entry's bucket, in the wide type.
    Sum(SumInfo),
    /// `values` are a contribution to the entry's bucket that is not in the sum.
    Unsummed {
        /// The worker that has sent it.
        rank: u32,
        /// What it is.
        content: Content,
    },
    /// The earlier entries cover all parts. `values` have the incarnation of each part's sender.
    Complete,
}

/// What is known of the gradients that a sum was made of.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SumInfo {
    /// What they add to the divisor of a mean.
    pub mass: f64,
    /// A bound on the magnitude of the sum's elements.
    pub magnitude: f64,
    /// The lowest rank that has sent a gradient that is not finite.
    pub culprit: Option<u32>,
}

/// How a bucket applies a step that it has prepared.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Applied {
    /// The factor of norm clipping.
    pub scale: f64,
    /// A bound on the magnitude of the new weights.
    pub bound: f64,
    /// The index of the step in its series.
    pub index: u64,
}

/// How far a series has come at one shard.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SeriesProgress {
    /// The number of the current attempt.
    pub attempt: u64,
    /// How many steps the series has had.
    pub steps: u64,
    /// The number that users will see for the next step.
    pub next_number: u64,
    /// No attempt from this one on has been applied.
    pub unchanged_from: u64,
    /// The decision on the previous attempt.
    pub last: Option<Arc<Tally>>,
    /// The shard's vote in the current attempt.
    pub vote: Option<Arc<Tally>>,
    /// The latest decision that was not a retry.
    pub settled: Option<Arc<Tally>>,
    /// The attempt that `settled` has ended.
    pub settled_attempt: u64,
}

/// How far a bucket has come.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Counters {
    /// How many rounds the bucket has had.
    pub rounds: u64,
    /// How far the step of a push is ahead of its round, modulo 2^64.
    pub step: u64,
    /// For each rank, how many of its pushes are committed, and the outcome of the last.
    pub workers: Vec<(u64, Outcome)>,
    /// The last step that the bucket has applied.
    pub last_step: Option<StepIndex>,
}

/// What was done with a sum.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Effect {
    /// The optimizer's settings, with a factor for its gradient, such as that of norm clipping. If
    /// `None`, the sum replaced the weights.
    pub optimizer: Option<(Arc<Settings>, f64)>,
    /// The sum covers only some runs of an ordinary key.
    pub is_lazy: bool,
}

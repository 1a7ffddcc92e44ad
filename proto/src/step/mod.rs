//! The messages of steps, between a worker and a shard. See `step.proto`.

mod key_set;
mod tally;
pub(crate) mod wire;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gradmill_common::key::KeyId;
use gradmill_common::optim::History;

pub use self::key_set::KeySet;
pub use self::tally::Tally;
use crate::bucket::{BucketId, Form, Update};

/// The most entries in a proposal. They are limited because every vote repeats them.
pub const MAX_UPDATES: usize = 1 << 12;

/// The most parts in a step.
pub const MAX_PARTS: u32 = 1 << 12;

/// Identifies a series, which is the steps of one loop or one optimizer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeriesId {
    /// The hidden key that stands for the series.
    pub clock: KeyId,
    /// On an asynchronous store, the rank of the worker whose own series this is.
    pub owner: Option<u32>,
}

/// Identifies a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepIndex {
    /// The clock of the step's series.
    pub clock: KeyId,
    /// How many steps of that series came before it in this job.
    pub index: u64,
}

/// What a worker tells a shard about an attempt.
#[derive(Debug, Clone, PartialEq)]
pub enum StepRequest {
    /// Adds a contribution to the attempt.
    Contribute(Box<Contribution>),
    /// Ends the worker's contributions. It abstains on the keys that it has not pushed.
    Seal {
        /// The seal takes effect once the shard has this many of the worker's contributions.
        sent: u64,
        /// How the worker wants the attempt to end, or `None` while it only wants to read the sums.
        intent: Option<Intent>,
        /// The worker's latest [`Parts`], which the seal could otherwise overtake.
        parts: Option<Parts>,
    },
    /// Reads what the shard holds.
    Read(Read),
    /// Makes the shard vote now. A shard that is not ready votes for a retry.
    Resolve,
    /// Passes on which workers shard 0 has left out under a quorum.
    GoWithout(Vec<u32>),
    /// The decision, which ends the attempt.
    Decide(Arc<Tally>),
    /// Says which parts the worker has finished. It is answered with [`StepReply::HasParts`].
    Parts(Parts),
}

/// The parts of a step that a worker has finished.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Parts {
    /// This takes effect once the shard has this many of the worker's contributions.
    pub sent: u64,
    /// How many parts the step has.
    pub total: u32,
    /// The numbers of the finished parts.
    pub finished: Vec<u32>,
}

/// What a worker has for one bucket in an attempt.
#[derive(Debug, Clone, PartialEq)]
pub struct Contribution {
    /// Numbers the worker's contributions to this shard in this attempt, so that a resend counts
    /// once.
    pub sequence: u64,
    /// The bucket.
    pub bucket: BucketId,
    /// How many keys this covers, from the bucket's first key on.
    pub keys: u32,
    /// A larger priority is sent first.
    pub priority: i32,
    /// The part of the step that this belongs to, if the step has parts.
    pub part: Option<u32>,
    /// What the payload is.
    pub content: Content,
    /// The tensor's bytes.
    pub payload: Bytes,
}

/// What the payload of a contribution is.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Content {
    /// A gradient to add to the sum.
    Gradient {
        /// How its bytes are laid out.
        form: Form,
        /// Its factor in the sum.
        weight: f64,
        /// What it adds to the divisor of a mean.
        mass: f64,
        /// Its largest magnitude, or infinity if an element is not finite.
        magnitude: f64,
        /// Whether the worker has already pushed the key in this step. Repeats are added last.
        is_repeat: bool,
    },
    /// A tensor that replaces the sum.
    EditedSum,
    /// The weights that the update starts from.
    Weights,
    /// Weights that replace the leader's, if their sender has a lower rank.
    LowestRankWeights,
    /// The optimizer state that the update starts from. Its history is `None` for a fresh start.
    State(Option<History>),
    /// Records of a table, which are stored after the update.
    Rows,
    /// The ids of rows, which are deleted after the update.
    DeletedRows,
}

impl Content {
    /// Whether this content counts only if the leader sends it.
    pub fn is_leaders(&self) -> bool {
        matches!(self, Self::EditedSum | Self::Weights | Self::State(_))
    }

    /// Whether this content may be for a run of several keys.
    pub fn supports_runs(&self) -> bool {
        matches!(self, Self::Gradient { form: Form::Dense, .. } | Self::EditedSum)
    }
}

/// Orders workers by how long they have served. The one that has served longest sorts first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seniority {
    /// The epoch in which the worker joined, or 0 if it has been there from the start.
    pub since: u64,
    /// The worker's rank, which breaks ties.
    pub rank: u32,
}

/// How one worker wants an attempt to end.
#[derive(Debug, Clone, PartialEq)]
pub struct Intent {
    /// What is to be done if this worker leads.
    pub proposal: Arc<Proposal>,
    /// As in [`Seniority`], but larger for a worker that should lead only as a last resort.
    pub since: u64,
    /// The worker has not sent what only a leader needs to send. If it leads, the step is retried.
    pub has_withheld: bool,
    /// A number for the workers to compare, or 0 for none. See [`Tally::is_unanimous`].
    pub digest: u64,
    /// If set, the step goes on without stragglers once it has this many intents, and the grace
    /// time has passed.
    pub quorum: Option<(u32, Duration)>,
}

/// What is to be done in a step if the worker that proposes it leads.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Proposal {
    /// How the step is to end.
    pub wish: Wish,
    /// In ascending order of keys. A key that no entry covers stays as it is.
    pub updates: Vec<KeyUpdate>,
    /// The number that users will see for the next step.
    pub next_number: u64,
    /// Whether the sums stay readable until the next sums are complete.
    pub keeps_sums: bool,
    /// How far the script has come, in a framework's own terms.
    pub mark: u64,
}

impl Proposal {
    /// Returns the entry that covers `key`, if any.
    pub fn update_of(&self, key: KeyId) -> Option<&KeyUpdate> {
        let first = self.updates.partition_point(|each| each.keys.end <= key);
        self.updates.get(first).filter(|each| each.keys.contains(&key))
    }

    /// Whether one entry covers all of `keys`, or no entry covers any of them.
    pub fn is_uniform(&self, keys: Range<KeyId>) -> bool {
        let first = self.updates.partition_point(|each| each.keys.end <= keys.start);
        self.updates.get(first).is_none_or(|KeyUpdate { keys: covered, .. }| {
            covered.start >= keys.end || (covered.start <= keys.start && keys.end <= covered.end)
        })
    }
}

/// How a step is to end.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Wish {
    /// Let the other workers decide.
    #[default]
    Idle,
    /// Change nothing, and use the step's number again.
    Discard,
    /// Change nothing, and go on to the next number.
    Skip,
    /// Apply the updates, and go on to the next number.
    Commit,
    /// Apply the updates, but keep the step open.
    Interim,
}

impl Wish {
    /// Whether the shards apply the proposal's updates.
    pub fn applies_updates(self) -> bool {
        matches!(self, Self::Commit | Self::Interim)
    }

    /// Whether the step's number is used up, so that the series goes on to the next.
    pub fn uses_number(self) -> bool {
        matches!(self, Self::Commit | Self::Skip)
    }
}

/// What becomes of the sums of some keys.
#[derive(Debug, Clone, PartialEq)]
pub struct KeyUpdate {
    /// The keys that this entry covers.
    pub keys: Range<KeyId>,
    /// What to do with their sums.
    pub update: Update,
    /// A factor for the gradient that the optimizer gets.
    pub scale: f64,
    /// Keys of the same group share a `clip_norm`.
    pub group: u64,
}

/// One worker's read of what a shard holds for a step.
#[derive(Debug, Clone, PartialEq)]
pub struct Read {
    /// Rises with each read. The replies repeat it.
    pub ticket: u64,
    /// What to read.
    pub subject: Subject,
    /// The keys to read, in ascending order.
    pub keys: Vec<Range<KeyId>>,
    /// If true, the read is about this attempt, and waits for every worker's seal. Otherwise it is
    /// about what the last attempt has left.
    pub is_current: bool,
}

/// What a read is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    /// Only which keys have a gradient.
    Touched,
    /// The sums, in the wide type.
    Sums,
    /// The squared norm of each key's sum, as an f64.
    SquaredNorms,
    /// The optimizer's state.
    State,
}

/// What a shard tells a worker about an attempt.
#[derive(Debug, Clone, PartialEq)]
pub enum StepReply {
    /// The shard's vote.
    Voted(Arc<Tally>),
    /// The attempt has ended.
    Ended {
        /// How it has ended.
        decision: Arc<Tally>,
        /// How many steps the series had had by then.
        steps: u64,
        /// The mark of the latest proposal that has been accepted.
        mark: u64,
    },
    /// A part of the answer to a read.
    Piece(Box<Piece>),
    /// Says how many pieces answer a read.
    Listing {
        /// The read's ticket.
        ticket: u64,
        /// The number of pieces.
        pieces: u64,
        /// The keys that have a gradient.
        touched: KeySet,
    },
    /// How many of the worker's parts the shard has received in full.
    HasParts(u32),
}

/// A part of the answer to a read, which covers some keys of one bucket.
#[derive(Debug, Clone, PartialEq)]
pub struct Piece {
    /// The read's ticket.
    pub ticket: u64,
    /// The bucket.
    pub bucket: BucketId,
    /// How many keys this covers, from the bucket's first key on.
    pub keys: u32,
    /// What was read, or `None` if the shard does not have it.
    pub payload: Option<Bytes>,
    /// If the read is for the optimizer's state, the history of that state.
    pub history: Option<History>,
}

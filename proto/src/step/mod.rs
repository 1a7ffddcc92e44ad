//! The messages of steps, between a worker and a shard: `step.proto`.

mod key_set;
mod tally;
pub(crate) mod wire;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gradmill_common::optim::History;

pub use self::key_set::KeySet;
pub use self::tally::Tally;
use crate::data::{BucketId, Form, KeyId, Update};

/// The most entries in a proposal. Every vote repeats them.
pub const MAX_UPDATES: usize = 1 << 12;

/// The most parts in a step.
pub const MAX_PARTS: u32 = 1 << 12;

/// The steps of one loop or one optimizer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeriesId {
    pub clock: KeyId,
    pub owner: Option<u32>,
}

/// A step, by how many of its series came before it in this job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepIndex {
    pub clock: KeyId,
    pub index: u64,
}

/// What a worker tells a shard about an attempt.
#[derive(Debug, Clone, PartialEq)]
pub enum StepRequest {
    Contribute(Box<Contribution>),
    Seal { sent: u64, intent: Option<Intent>, parts: Option<Parts> },
    Read(Read),
    Resolve,
    GoWithout(Vec<u32>),
    Decide(Arc<Tally>),
    Parts(Parts),
}

/// The parts of a step that a worker has finished.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Parts {
    pub sent: u64,
    pub total: u32,
    pub finished: Vec<u32>,
}

/// What a worker has for one bucket, or for so many `keys` from its first on.
#[derive(Debug, Clone, PartialEq)]
pub struct Contribution {
    pub sequence: u64,
    pub bucket: BucketId,
    pub keys: u32,
    pub priority: i32,
    pub part: Option<u32>,
    pub content: Content,
    pub payload: Bytes,
}

/// What the payload of a contribution is.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Content {
    Gradient { form: Form, weight: f64, mass: f64, magnitude: f64, is_repeat: bool },
    EditedSum,
    Weights,
    State(Option<History>),
    Rows,
    DeletedRows,
}

impl Content {
    /// Whether it counts only if the leader sends it.
    pub fn is_leaders(&self) -> bool {
        matches!(self, Self::EditedSum | Self::Weights | Self::State(_))
    }

    /// Whether it may be for several keys at once.
    pub fn suits_runs(&self) -> bool {
        matches!(self, Self::Gradient { form: Form::Dense, .. } | Self::EditedSum)
    }
}

/// The worker that has served longest is the least.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seniority {
    pub since: u64,
    pub rank: u32,
}

/// How one worker wants an attempt to end.
#[derive(Debug, Clone, PartialEq)]
pub struct Intent {
    pub proposal: Arc<Proposal>,
    pub since: u64,
    pub has_withheld: bool,
    pub digest: u64,
    /// With its grace time.
    pub quorum: Option<(u32, Duration)>,
}

/// What is to be done if its worker leads.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Proposal {
    pub wish: Wish,
    pub updates: Vec<KeyUpdate>,
    pub next_number: u64,
    pub keeps_sums: bool,
    pub mark: u64,
}

impl Proposal {
    /// The entry that covers `key`.
    pub fn update_of(&self, key: KeyId) -> Option<&KeyUpdate> {
        let first = self.updates.partition_point(|each| each.keys.end <= key);
        self.updates.get(first).filter(|each| each.keys.contains(&key))
    }

    /// Whether it says the same of all these keys.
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
    #[default]
    Idle,
    Discard,
    Skip,
    Commit,
    Interim,
}

impl Wish {
    pub fn applies_updates(self) -> bool {
        matches!(self, Self::Commit | Self::Interim)
    }

    pub fn uses_number(self) -> bool {
        matches!(self, Self::Commit | Self::Skip)
    }
}

/// What becomes of the sums of some keys.
#[derive(Debug, Clone, PartialEq)]
pub struct KeyUpdate {
    pub keys: Range<KeyId>,
    pub update: Update,
    pub scale: f64,
    pub group: u64,
}

/// One worker's look at what a shard holds.
#[derive(Debug, Clone, PartialEq)]
pub struct Read {
    pub ticket: u64,
    pub subject: Subject,
    pub keys: Vec<Range<KeyId>>,
    pub is_current: bool,
}

/// What a read is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Touched,
    Sums,
    SquaredNorms,
    State,
}

/// What a shard tells a worker about an attempt.
#[derive(Debug, Clone, PartialEq)]
pub enum StepReply {
    Voted(Arc<Tally>),
    Ended { decision: Arc<Tally>, steps: u64, mark: u64 },
    Piece(Box<Piece>),
    Listing { ticket: u64, pieces: u64, touched: KeySet },
    HasParts(u32),
}

/// A part of the answer to a read: so many `keys` from the first of `bucket` on.
#[derive(Debug, Clone, PartialEq)]
pub struct Piece {
    pub ticket: u64,
    pub bucket: BucketId,
    pub keys: u32,
    pub payload: Option<Bytes>,
    pub history: Option<History>,
}

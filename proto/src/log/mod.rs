//! From a shard's primary to its backup: `Log` in `server.proto`.

pub(crate) mod wire;

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::key::KeySpec;
use gradmill_common::optim::{History, Settings};

use super::data::{BucketId, Outcome};
use super::step::{Content, SeriesId, StepIndex, Tally};

/// One change of a bucket, or of so many `keys` from its first on.
#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    pub bucket: BucketId,
    pub keys: u32,
    pub kind: EntryKind,
    pub payload: Payload,
}

/// The tensors of an entry: the ids or runs that it touches, and their values.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Payload {
    pub places: Bytes,
    pub values: Bytes,
}

/// What has happened to the bucket.
#[derive(Debug, Clone, PartialEq)]
pub enum EntryKind {
    More,
    Create {
        spec: Arc<KeySpec>,
        state_slots: u32,
        counters: Counters,
    },
    Round {
        number: u64,
        ranks: Vec<u32>,
        step: u64,
        bound: f64,
        outcome: Outcome,
        effect: Option<Application>,
    },
    SetRows {
        bound: f64,
    },
    DeleteRows,
    Turnover {
        stamp: u64,
    },
    Part {
        history: Option<History>,
        tensors: usize,
        sizes: Vec<u64>,
        slice: usize,
        rounds: u64,
        is_first: bool,
        is_loaded: bool,
        bound: f64,
    },
    Remove,
    Step(SeriesId, StepEntry),
    Journal(crate::journal::EntryKind),
}

/// What has happened in a series.
#[derive(Debug, Clone, PartialEq)]
pub enum StepEntry {
    Write(Content),
    Prepared {
        has_sum: bool,
        keeps_sum: bool,
        effect: Option<Application>,
    },
    /// `None` if the bucket has dropped what it had.
    Ended(Option<Applied>),
    Standing(Standing),
}

/// How a bucket applies a step that it has prepared.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Applied {
    pub scale: f64,
    pub bound: f64,
    pub index: u64,
}

/// How far a series has come at one shard.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Standing {
    pub attempt: u64,
    pub steps: u64,
    pub next_number: u64,
    pub unchanged_from: u64,
    pub last: Option<Arc<Tally>>,
    pub vote: Option<Arc<Tally>>,
    pub settled: Option<Arc<Tally>>,
    pub settled_attempt: u64,
}

/// How far a bucket has come.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Counters {
    pub rounds: u64,
    pub step: u64,
    /// By rank: the pushes that are committed, and what became of the last.
    pub workers: Vec<(u64, Outcome)>,
    pub last_step: Option<StepIndex>,
}

/// What was done with a sum.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Application {
    /// With a factor for its gradient, such as that of norm clipping. Without one, the sum replaced the weights.
    pub optimizer: Option<(Arc<Settings>, f64)>,
    /// The sum covers only some runs of an ordinary key.
    pub is_lazy: bool,
}

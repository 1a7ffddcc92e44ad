//! From a shard's primary to its backup: `Log` in `server.proto`.

pub(crate) mod wire;

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::key::KeySpec;
use gradmill_common::optim::{History, Settings};

use super::data::{BucketId, Outcome};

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
    SetRows,
    Part {
        history: Option<History>,
        tensors: usize,
        is_first: bool,
        is_loaded: bool,
        bound: f64,
    },
    Remove,
}

/// How far a bucket has come.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Counters {
    pub rounds: u64,
    pub step: u64,
    /// By rank: the pushes that are committed, and what became of the last.
    pub workers: Vec<(u64, Outcome)>,
}

/// What was done with a sum.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Application {
    /// With the factor of norm clipping. Without one, the sum replaced the weights.
    pub optimizer: Option<(Arc<Settings>, f64)>,
    /// The sum covers only some runs of an ordinary key.
    pub is_lazy: bool,
}

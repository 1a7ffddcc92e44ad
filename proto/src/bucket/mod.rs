//! The types that rounds, steps and the log have in common. See `bucket.proto`.

pub(crate) mod wire;

use std::sync::Arc;

use gradmill_common::codec::Codec;
use gradmill_common::key::KeyId;
use gradmill_common::optim::Settings;

/// Identifies a bucket: a slice of a key, the small keys that start with `key`, or a range of a
/// table's partitions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BucketId {
    /// The id of the bucket's first key.
    pub key: KeyId,
    /// Which of that key's buckets this is.
    pub index: u32,
}

impl BucketId {
    /// Returns the bucket of a key that has only one.
    pub fn of_key(key: KeyId) -> Self {
        Self { key, index: 0 }
    }
}

/// How the bytes of a gradient are laid out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// Every element of the bucket.
    Dense,
    /// Every element of the bucket, compressed.
    Coded(Codec),
    /// The records of a table, or [`byte_ranges`](gradmill_common::byte_ranges) of an ordinary key.
    Rows,
}

impl Form {
    /// Returns the form of a whole gradient that is compressed with `codec`, if there is one.
    pub fn dense(codec: Option<Codec>) -> Self {
        codec.map_or(Self::Dense, Self::Coded)
    }

    /// Returns the codec, if the gradient is compressed.
    pub fn codec(self) -> Option<Codec> {
        if let Self::Coded(codec) = self { Some(codec) } else { None }
    }
}

/// What a round does with its sum.
#[derive(Debug, Clone, PartialEq)]
pub enum Update {
    /// Run the server's own updater. If the server has none, the sum replaces the value.
    Default,
    /// The sum replaces the value.
    Replace,
    /// Like `Replace`, but it is an error if all workers abstain.
    Broadcast,
    /// Run an optimizer with these settings.
    Optimizer(Arc<Settings>),
}

impl Update {
    /// Describes the kind of update, which all pushes of one round must agree on.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Default => "no optimizer",
            Self::Replace => "the key opted out of optimizers",
            Self::Broadcast => "broadcast",
            Self::Optimizer(settings) => settings.rule.name(),
        }
    }

    /// The optimizer's settings, if they clip the norm.
    pub fn norm_clipping(&self) -> Option<&Arc<Settings>> {
        match self {
            Self::Optimizer(settings) if settings.clip_norm.is_some() => Some(settings),
            _ => None,
        }
    }
}

/// What all buckets must agree on when they apply a prepared round.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Commit {
    /// The factor of norm clipping.
    pub scale: f64,
    /// A bound on the magnitude of the whole key's new weights.
    pub bound: f64,
}

/// What has become of a request.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Outcome {
    /// The request took effect.
    #[default]
    Done,
    /// The round was prepared, and then committed.
    Committed(Commit),
    /// A quorum had closed the round before this push arrived.
    Dropped,
    /// The round changed nothing, because its sum or its update was not finite.
    NotFinite {
        /// The lowest rank whose gradient for this key was not finite, if there is one.
        worker: Option<u32>,
    },
    /// The round changed nothing, for this reason.
    Skipped(String),
    /// The request is invalid, for this reason. It changed nothing.
    Rejected(String),
    /// The request took effect, but the value does not fit the codec of the pull.
    OutOfRange,
    /// The pull has waited for an attempt that changed nothing, so the reply has no value.
    Unchanged,
    /// The shard no longer has the version that a read asks for. The text says why.
    Expired(String),
    /// The request took effect, except for some new rows of a table for which there was no room.
    Full {
        /// How many rows were left out.
        rows: u64,
        /// The decision, if the round was prepared.
        commit: Option<Commit>,
    },
}

impl Outcome {
    /// Turns a success into [`Outcome::Full`] if any `rows` were left out.
    pub fn with_refused_rows(self, rows: u64) -> Self {
        match self {
            Self::Done if rows > 0 => Self::Full { rows, commit: None },
            Self::Committed(commit) if rows > 0 => Self::Full { rows, commit: Some(commit) },
            other => other,
        }
    }
}

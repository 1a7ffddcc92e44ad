//! Between a worker and a server: `server.proto`.

mod scan;
pub(crate) mod wire;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::codec::Codec;
use gradmill_common::error::Failure;
use gradmill_common::key::KeySpec;
pub use gradmill_common::key::{KeyId, MAX_COMMAND_BYTES};
use gradmill_common::optim::Settings;

pub use self::scan::{Scan, Scanned};
pub use self::wire::{
    Opening, decode_opening, decode_replies, decode_requests, encode_replies, encode_requests,
};
use super::collective::{SegmentId, SegmentReply, SegmentRequest};
use super::job::Job;
use super::journal::{JournalReply, JournalRequest};
use super::log::Entry;
use super::magnitude::Magnitude;
use super::step::{SeriesId, StepReply, StepRequest};
use super::version::{VersionReply, VersionRequest};
pub use crate::cluster::row_request::Verb as RowVerb;

/// The most streams between a worker and a shard.
pub const MAX_STREAMS: usize = 16;

/// The content of one message.
#[derive(Debug, PartialEq)]
pub struct Batch<P> {
    /// The most urgent parcels.
    pub parcels: Vec<P>,
    /// The receipt for the other direction.
    pub received_bytes: u64,
    /// Whether this opens the stream. The first batch comes at once, even if it is empty.
    pub is_first: bool,
}

/// Names a slice of a key, the small keys that start with `key`, or a range of a table's partitions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BucketId {
    pub key: KeyId,
    pub index: u32,
}

impl BucketId {
    /// That of a key which has only one.
    pub fn of_key(key: KeyId) -> Self {
        Self { key, index: 0 }
    }
}

/// Who is at the other end of a shard's stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Worker(u32),
    /// The server gives each reader's stream a number.
    Reader(u64),
    /// The shard's primary, as its backup sees it.
    Primary,
}

/// Who opens a stream, and to which shard.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sender {
    pub job: u64,
    pub term: u64,
    pub shard: u32,
    pub peer: Peer,
    pub incarnation: u64,
}

impl Sender {
    /// The identity of the worker or reader that `job` was sent to.
    pub fn worker(job: &Job, shard: u32) -> Self {
        let incarnation = job.workers.get(job.rank as usize).map_or(0, |own| own.incarnation);
        let peer = if job.is_for_reader() { Peer::Reader(0) } else { Peer::Worker(job.rank) };
        Self { job: job.id, term: 0, shard, peer, incarnation }
    }
}

/// What a shard is sent.
#[derive(Debug, Clone, PartialEq)]
pub enum Request {
    /// `keys` is 1, unless it pushes or pulls a run of small keys.
    Bucket {
        bucket: BucketId,
        keys: u32,
        ticket: u64,
        priority: i32,
        op: Operation,
    },
    Decision {
        bucket: BucketId,
        round: u64,
        decision: Decision,
    },
    Step {
        series: SeriesId,
        attempt: u64,
        request: StepRequest,
    },
    Linger,
    Segment(SegmentRequest),
    Journal(Box<JournalRequest>),
    Version(Box<VersionRequest>),
    Finished {
        group: u64,
        below: u64,
    },
    Attend {
        version: u64,
        attendance: Attendance,
    },
    Command {
        sequence: u64,
        recipient: Recipient,
        body: Bytes,
    },
    Log {
        term: u64,
        sequence: u64,
        entry: Box<Entry>,
    },
    Fragment(Fragment),
}

/// The start of a payload that does not fit a message. Only the network layer sees it.
#[derive(Debug, Clone, PartialEq)]
pub struct Fragment {
    pub bucket: BucketId,
    pub ticket: u64,
    pub bytes: Bytes,
}

/// What a bucket says of a round that it has prepared. One that cannot apply the round does not vote:
/// it ends the round at once, and its outcome tells the coordinator.
#[derive(Debug, Clone, PartialEq)]
pub struct Vote {
    /// Those of its slice or of its partitions, if the round clips the norm.
    pub squared_norms: Vec<f64>,
    /// A bound on the magnitude of its new weights.
    pub bound: f64,
}

/// What becomes of a prepared round, on all its buckets.
#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    Commit(Commit),
    Skip(Outcome),
}

/// What all buckets must agree on when they apply a prepared round.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Commit {
    /// The factor of norm clipping.
    pub scale: f64,
    /// On the magnitude of the whole key's new weights.
    pub bound: f64,
}

/// Which rounds wait for a worker.
#[derive(Debug, Clone, PartialEq)]
pub enum Attendance {
    Absent,
    From { rounds: BTreeMap<KeyId, u64>, position: u64 },
    Until(BTreeMap<KeyId, u64>),
}

impl Attendance {
    pub const FULL: Self = Self::From { rounds: BTreeMap::new(), position: 0 };

    /// `position` is that of a collective.
    pub fn covers(&self, key: KeyId, round: u64, position: Option<u64>) -> bool {
        match self {
            Self::Absent => false,
            Self::From { rounds, position: first } => {
                rounds.get(&key).is_none_or(|&first| round >= first)
                    && position.is_none_or(|position| position >= *first)
            }
            Self::Until(unfinished) => unfinished.get(&key).is_some_and(|&pushes| round < pushes),
        }
    }

    /// Whether it says the same of all these keys.
    pub fn is_uniform(&self, mut keys: Range<KeyId>) -> bool {
        let (Self::From { rounds, .. } | Self::Until(rounds)) = self else { return true };
        let first = rounds.get(&keys.start);
        rounds.is_empty() || keys.all(|key| rounds.get(&key) == first)
    }
}

/// Where a worker stands at a bucket: the answer to [`Operation::Survey`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Turn {
    pub round: u64,
    pub step: u64,
    pub is_loaded: bool,
}

impl Turn {
    pub fn encode(self) -> Bytes {
        [&self.round.to_le_bytes()[..], &self.step.to_le_bytes(), &[self.is_loaded.into()]]
            .concat()
            .into()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[round, step], &[is_loaded]) = bytes.as_chunks() else { return None };
        let [round, step] = [round, step].map(|word| u64::from_le_bytes(word).min(u64::MAX / 2));
        Some(Self { round, step, is_loaded: is_loaded != 0 })
    }
}

/// What carries out a command.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recipient {
    /// The user's, which is given this number.
    Controller(i32),
    /// The body is an `Order` of `gradmill_checkpoint`.
    Checkpoints,
}

/// What a request asks of a bucket.
#[derive(Debug, Clone, PartialEq)]
pub enum Operation {
    Init { spec: Arc<KeySpec>, value: Bytes, state_slots: u32 },
    Push(Push),
    Pull { codec: Option<Codec>, when: When },
    Survey { reach: u64 },
    Remove,
    Rows { verb: RowVerb, payload: Bytes, magnitude: f64, when: When },
}

impl Operation {
    /// Whether it may be for several keys at once.
    pub fn suits_runs(&self) -> bool {
        match self {
            Self::Pull { codec, .. } => codec.is_none(),
            Self::Push(Push { form, pull_codec, update, .. }) => {
                *form == Form::Dense && pull_codec.is_none() && update.norm_clipping().is_none()
            }
            _ => false,
        }
    }

    /// Which value it wants, if it only reads.
    pub fn when(&self) -> Option<&When> {
        match self {
            Self::Pull { when, .. } => Some(when),
            Self::Rows { verb, when, .. } if verb.reads() => Some(when),
            _ => None,
        }
    }

    /// The part of it that is for these bytes of a run.
    pub fn part(&self, bytes: Range<usize>) -> Self {
        let mut part = self.clone();
        if let Self::Push(Push { gradient: Some(gradient), .. }) = &mut part {
            *gradient = gradient.slice(bytes);
        }
        part
    }
}

/// Which value a pull wants.
#[derive(Debug, Clone, PartialEq)]
pub enum When {
    Now,
    BeforeRound(u64),
    /// The index of each step, by the clock of its series.
    BeforeSteps(BTreeMap<KeyId, u64>),
    After {
        series: SeriesId,
        attempt: u64,
        assumed: Option<Update>,
    },
    Held(u64),
}

impl RowVerb {
    /// Whether it changes nothing, and its reply has a value.
    pub fn reads(self) -> bool {
        matches!(self, Self::Pull | Self::PullStored | Self::Scan)
    }
}

/// One worker's part in a round.
#[derive(Debug, Clone, PartialEq)]
pub struct Push {
    pub round: u64,
    pub step: u64,
    pub position: Option<u64>,
    /// `None` in an abstention.
    pub gradient: Option<Bytes>,
    pub form: Form,
    /// `None` if the request has all of each key's gradient, which the server then looks at itself.
    pub magnitude: Option<Magnitude>,
    pub weight: f64,
    pub update: Update,
    pub pull: bool,
    pub pull_codec: Option<Codec>,
}

/// What the bytes of a gradient are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// Every element of the bucket.
    Dense,
    /// The same, compressed.
    Coded(Codec),
    /// The records of a table, or [`runs`](gradmill_common::runs) of an ordinary key.
    Rows,
}

impl Form {
    pub fn dense(codec: Option<Codec>) -> Self {
        codec.map_or(Self::Dense, Self::Coded)
    }

    pub fn codec(self) -> Option<Codec> {
        if let Self::Coded(codec) = self { Some(codec) } else { None }
    }
}

/// What a round does with its sum.
#[derive(Debug, Clone, PartialEq)]
pub enum Update {
    Default,
    Replace,
    Broadcast,
    Optimizer(Arc<Settings>),
}

impl Update {
    /// What the pushes of one round must agree on, in words.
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

/// What a shard answers.
#[derive(Debug, Clone, PartialEq)]
pub enum Reply {
    /// `priority` orders the server's outbox, and does not travel.
    Bucket {
        bucket: BucketId,
        keys: u32,
        ticket: u64,
        priority: i32,
        outcome: Outcome,
        value: Option<Bytes>,
    },
    Prepared {
        bucket: BucketId,
        ticket: u64,
        vote: Vote,
    },
    Step {
        series: SeriesId,
        attempt: u64,
        reply: StepReply,
    },
    AllLeaving,
    Segment(SegmentId, SegmentReply),
    Journal(Box<JournalReply>),
    Version(Box<VersionReply>),
    Fragment(Fragment),
    Attended(u64),
    Logged {
        term: u64,
        next: u64,
    },
    Command {
        sequence: u64,
        result: Result<Bytes, String>,
    },
    Failed(Failure),
}

/// What has become of a request.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Outcome {
    #[default]
    Done,
    /// It was prepared, and then committed.
    Committed(Commit),
    Dropped,
    NotFinite {
        worker: Option<u32>,
    },
    Skipped(String),
    Rejected(String),
    /// The request took effect, but the value does not fit the codec of the pull.
    OutOfRange,
    /// The attempt that a pull has waited for has changed nothing, so the reply has no value.
    Unchanged,
    /// The shard no longer has the version that a read wants.
    Expired(String),
    /// It took effect without so many new rows of a table. `commit` is there if it was prepared.
    Full {
        rows: u64,
        commit: Option<Commit>,
    },
}

impl Outcome {
    /// The same for what has taken effect without so many `rows`, if that is any.
    pub fn without(self, rows: u64) -> Self {
        match self {
            Self::Done if rows > 0 => Self::Full { rows, commit: None },
            Self::Committed(commit) if rows > 0 => Self::Full { rows, commit: Some(commit) },
            other => other,
        }
    }
}

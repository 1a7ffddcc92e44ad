//! Between a worker and a server: `server.proto`.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use super::job::Job;
use super::log::Entry;
use crate::codec::Codec;
use crate::error::Failure;
use crate::key::KeySpec;
use crate::optim::Settings;

/// The largest body of a command or of its reply.
pub const MAX_COMMAND_BYTES: usize = 1 << 20;

/// The number by which the scheduler and the servers know a key.
pub type KeyId = u32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SliceId {
    pub key: KeyId,
    pub index: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sender {
    pub job: u64,
    pub term: u64,
    pub share: u32,
    pub rank: u32,
    pub incarnation: u64,
}

impl Sender {
    /// The rank under which a primary dials its backup.
    pub const PRIMARY: u32 = u32::MAX - 1;

    /// The identity of the worker that `job` was sent to. Readers share theirs.
    pub fn worker(job: &Job, share: u32) -> Self {
        let incarnation = job.workers.get(job.rank as usize).map_or(0, |own| own.incarnation);
        Self { job: job.id, term: 0, share, rank: job.rank, incarnation }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Request {
    Slice { slice: SliceId, ticket: u64, priority: i32, op: SliceOp },
    Release { slice: SliceId, round: u64, scale: Option<f64> },
    Attend { version: u64, attendance: Attendance },
    Command { sequence: u64, recipient: Recipient, body: Bytes },
    Log { term: u64, sequence: u64, entry: Box<Entry> },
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
}

/// Where a worker stands at a slice: the answer to [`SliceOp::Survey`].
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
    /// The body is an [`Order`](super::checkpoint::Order).
    Checkpoints,
}

#[derive(Debug, Clone, PartialEq)]
pub enum SliceOp {
    Init { spec: Arc<KeySpec>, value: Bytes, state_slots: u32 },
    Push(Push),
    Pull { codec: Option<Codec>, before: Option<u64> },
    Survey { reach: u64 },
    Remove,
    Rows { verb: RowVerb, payload: Bytes },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowVerb {
    Pull,
    Set,
    Seed,
    Stage { is_first: bool },
}

#[derive(Debug, Clone, PartialEq)]
pub struct Push {
    pub round: u64,
    pub step: u64,
    pub position: Option<u64>,
    /// `None` in an abstention.
    pub gradient: Option<Bytes>,
    pub form: Form,
    pub weight: f64,
    pub update: Update,
    pub pull: bool,
    pub pull_codec: Option<Codec>,
}

/// What the bytes of a gradient are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// Every element of the slice.
    Dense,
    /// The same, compressed.
    Coded(Codec),
    /// The records of a table, or [`runs`](crate::runs) of an ordinary key.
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

    /// The optimizer's settings, if they hold the round for norm clipping.
    pub fn norm_clipping(&self) -> Option<&Arc<Settings>> {
        match self {
            Self::Optimizer(settings) if settings.clip_norm.is_some() => Some(settings),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Reply {
    /// `priority` orders the server's outbox, and does not travel.
    Slice {
        slice: SliceId,
        ticket: u64,
        priority: i32,
        outcome: Outcome,
        value: Option<Bytes>,
    },
    Held {
        slice: SliceId,
        ticket: u64,
        squared_norm: f64,
    },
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

#[derive(Debug, Clone, Default, PartialEq)]
pub enum Outcome {
    #[default]
    Done,
    Clipped {
        squared_norm: f64,
    },
    Dropped,
    NotFinite {
        worker: Option<u32>,
    },
    Skipped(String),
    Rejected(String),
}

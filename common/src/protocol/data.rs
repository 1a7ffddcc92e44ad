//! Between a worker and a server: `server.proto`.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use super::control::Job;
use crate::codec::Codec;
use crate::error::Failure;
use crate::key::KeySpec;
use crate::node::NodeId;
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
    pub epoch: u64,
    pub generation: u64,
    pub rank: u32,
    pub incarnation: u64,
}

impl Sender {
    /// The identity of the worker of this rank, if the job has one. Readers share theirs.
    pub fn of(job: &Job, rank: u32) -> Option<Self> {
        let incarnation =
            if rank == NodeId::READER.rank { 0 } else { *job.workers.get(rank as usize)? };
        Some(Self { job: job.id, epoch: job.epoch, generation: job.generation, rank, incarnation })
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Request {
    Slice { slice: SliceId, ticket: u64, priority: i32, op: SliceOp },
    Release { slice: SliceId, round: u64, scale: Option<f64> },
    Leave { unfinished: BTreeMap<KeyId, u64> },
    Command { sequence: u64, recipient: Recipient, body: Bytes },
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
    Pull(Option<Codec>),
    Remove,
    Rows { verb: RowVerb, payload: Bytes },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowVerb {
    Pull,
    Set,
    Stage,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Push {
    pub round: u64,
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
    Left,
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
    Dropped,
    NotFinite {
        worker: Option<u32>,
    },
    Skipped(String),
    Rejected(String),
}

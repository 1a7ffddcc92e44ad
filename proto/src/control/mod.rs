//! Between a node and the scheduler: `scheduler.proto`.

pub(crate) mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gradmill_common::error::Failure;
use gradmill_common::key::{KeySpec, MAX_SLICES};
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::node::{NodeId, Role, name_all};
use serde::Serialize;

pub use self::wire::encode_to_scheduler;
use super::data::KeyId;
use super::job::{Job, LogId};
use super::status::seconds;
use crate::figures::Figures;

/// Keeps a message within its limit, however long the names.
pub const KEYS_PER_MESSAGE: usize = 512;

/// What a node sends in its session.
#[derive(Debug, Clone, PartialEq)]
pub enum ToScheduler {
    Hello(Hello),
    Heartbeat(Activity),
    Ask { id: u64, ask: Ask },
    Bye,
    Recall(Vec<KeyRecord>),
    Figures(Box<Figures>),
}

/// What the scheduler sends in a session.
#[derive(Debug, Clone, PartialEq)]
pub enum ToNode {
    View(View),
    Pulse(Pulse),
    Answer { id: u64, answer: Answer },
    Refusal(String),
    Probe,
    Keep(Vec<KeyRecord>),
}

/// The first message of a session: who the node is, and what it expects of the job.
#[derive(Debug, Clone, PartialEq)]
pub struct Hello {
    pub role: Role,
    pub is_reader: bool,
    pub job_name: Option<String>,
    pub rank: Option<u32>,
    pub preferred_rank: Option<u32>,
    pub incarnation: u64,
    pub memory: Option<Box<Memory>>,
    pub num_workers: Option<u32>,
    pub num_servers: Option<u32>,
    pub max_workers: Option<u32>,
    pub max_servers: Option<u32>,
    pub memory_limit: u64,
    pub address: String,
    pub threads: Option<u32>,
    pub cores: u32,
    pub process: String,
    pub replicas: Option<u32>,
    pub on_worker_loss: Option<OnWorkerLoss>,
}

impl Hello {
    /// One that asks for nothing, and has nothing to tell.
    pub fn new(role: Role, incarnation: u64) -> Self {
        Self {
            role,
            is_reader: false,
            job_name: None,
            rank: None,
            preferred_rank: None,
            incarnation,
            memory: None,
            num_workers: None,
            num_servers: None,
            max_workers: None,
            max_servers: None,
            memory_limit: u64::MAX,
            address: String::new(),
            threads: None,
            cores: 1,
            process: String::new(),
            replicas: None,
            on_worker_loss: None,
        }
    }
}

/// What a node knows of its job, from which a restarted scheduler rebuilds it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Memory {
    pub job: Job,
    pub reached: Option<Mark>,
    pub standing: Standing,
    pub departed: BTreeSet<u32>,
    pub keys: usize,
}

/// How far a worker has got with closing. It only ever rises.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    #[default]
    Present,
    Leaving,
    Left,
}

/// A key as the scheduler has registered it. Servers keep a copy for the scheduler's successor.
#[derive(Debug, Clone, PartialEq)]
pub struct KeyRecord {
    pub id: KeyId,
    pub spec: Arc<KeySpec>,
    pub shards: Vec<u32>,
    pub owner: u32,
    pub state: KeyState,
}

/// It only ever rises.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyState {
    Placed,
    Published(u64),
    Withdrawn,
}

impl KeyRecord {
    /// Adds it to `known`, unless that has later news of the key.
    pub fn merge_into(self, known: &mut BTreeMap<KeyId, Self>) {
        if known.get(&self.id).is_none_or(|earlier| earlier.state <= self.state) {
            known.insert(self.id, self);
        }
    }

    /// Lists that each fit a message.
    pub fn in_batches(records: impl IntoIterator<Item = Self>) -> Vec<Vec<Self>> {
        let (mut batches, mut slices) = (Vec::<Vec<Self>>::new(), 0);
        for record in records {
            slices += record.shards.len();
            match batches.last_mut() {
                Some(last) if last.len() < KEYS_PER_MESSAGE && slices <= MAX_SLICES => {
                    last.push(record)
                }
                _ => {
                    slices = record.shards.len();
                    batches.push(vec![record]);
                }
            }
        }
        batches
    }
}

/// Names a barrier by its place in the script that all workers run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub position: u64,
    pub count: u64,
}

impl Mark {
    /// It opens once every worker has called `resume_round`.
    pub const END_OF_SETUP: Self = Self { position: 0, count: u64::MAX };

    /// The position before the first iteration of a script's first loop of steps. Each loop has so many.
    pub const FIRST_LOOP: u64 = 1 << 41;

    pub const fn first_at(position: u64) -> Self {
        Self { position, count: 0 }
    }

    pub fn next(self) -> Self {
        match self.count.checked_add(1) {
            Some(count) => Self { count, ..self },
            None => Self::first_at(self.position.saturating_add(1)),
        }
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::END_OF_SETUP => f.write_str("resume_round"),
            Self { position: 0, count } => write!(f, "barrier {count}"),
            Self { position: Self::FIRST_LOOP.., count } => write!(f, "barrier {count} of a step"),
            Self { position, count } => write!(f, "barrier {count} before round {}", position - 1),
        }
    }
}

/// What a heartbeat reports.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Activity {
    pub progress: u64,
    pub waits: Vec<Wait>,
    pub call: Option<String>,
    pub blocked_on: Option<u64>,
    pub parked: BTreeMap<u32, u64>,
    pub shard_bytes: BTreeMap<u32, u64>,
    pub epoch: u64,
}

/// Some nodes that wait for others.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Wait {
    pub waiting: Vec<NodeId>,
    pub awaited: Vec<NodeId>,
    pub what: String,
    #[serde(rename = "seconds", serialize_with = "seconds")]
    pub duration: Duration,
}

impl Wait {
    /// The most waits that a message lists: the longest ones.
    pub const MAX_LISTED: usize = 16;

    /// What a wait is at, if its key is one of gradmill's own. Whoever knows the user's call puts
    /// that in its place.
    pub const COLLECTIVE: &str = "a collective";

    /// All the waits in one line.
    pub fn describe(waits: &[Self]) -> String {
        waits.iter().map(Self::to_string).collect::<Vec<_>>().join("; ")
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.waiting.len() == 1 { "waits" } else { "wait" };
        let (waiting, awaited) = (name_all(&self.waiting), name_all(&self.awaited));
        write!(f, "{waiting} {verb} for {awaited} at {}", self.what)
    }
}

/// The scheduler's answer to a heartbeat.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pulse {
    pub idle: Duration,
    pub waits: Vec<Wait>,
    pub silent: Vec<(NodeId, Duration)>,
}

/// Where the job stands.
#[derive(Debug, Clone, PartialEq)]
pub enum View {
    Forming { missing: Vec<NodeId> },
    Running(Job),
    Finished,
    Failed(Failure),
    Recovering,
    Expelled(String),
}

/// A request to the scheduler. Asking twice has the effect of asking once.
#[derive(Debug, Clone, PartialEq)]
pub enum Ask {
    Register { call: u64, specs: Vec<Arc<KeySpec>> },
    Publish(Vec<KeyId>),
    Withdraw { ids: Vec<KeyId>, reason: String },
    Barrier(Mark),
    Leaving,
    Left,
    Fail(Failure),
    ListKeys { from: u64 },
    Pass(Mark),
    Suspect { incarnation: u64, cause: String },
    Copied { shard: u32, log: LogId },
    Yielded { shard: u32, epoch: u64 },
}

/// The reply to an [`Ask`].
#[derive(Debug, Clone, PartialEq)]
pub enum Answer {
    Done,
    Placed(Vec<Placement>),
    Listed(Vec<(Arc<KeySpec>, Placement)>),
    Conflict { owner: u32, expected: Arc<KeySpec>, got: Arc<KeySpec> },
    Withdrawn { spec: Arc<KeySpec>, reason: String },
    Refused(String),
    Reached(Mark),
}

/// The id of a key, and the shard of each of its buckets.
#[derive(Debug, Clone, PartialEq)]
pub struct Placement {
    pub id: KeyId,
    /// The shard of each of its buckets.
    pub shards: Vec<u32>,
    pub owned: bool,
}

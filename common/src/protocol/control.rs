//! Between a node and the scheduler: `scheduler.proto`.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::data::KeyId;
use super::status::seconds;
use crate::config::Heartbeats;
use crate::error::Failure;
use crate::key::KeySpec;
use crate::node::{NodeId, Role, name_all};

/// Keeps a message within its limit, however long the names.
pub const KEYS_PER_MESSAGE: usize = 512;

#[derive(Debug, Clone, PartialEq)]
pub enum ToScheduler {
    Hello(Hello),
    Heartbeat(Activity),
    Ask { id: u64, ask: Ask },
    Bye,
}

#[derive(Debug, Clone, PartialEq)]
pub enum ToNode {
    View(View),
    Pulse(Pulse),
    Answer { id: u64, answer: Answer },
    Refusal(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Hello {
    pub role: Role,
    pub is_reader: bool,
    pub rank: Option<u32>,
    pub incarnation: u64,
    pub job: Option<u64>,
    pub num_workers: Option<u32>,
    pub num_servers: Option<u32>,
    pub address: String,
    pub process: String,
}

/// What a heartbeat reports.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Activity {
    pub progress: u64,
    pub waits: Vec<Wait>,
}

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

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pulse {
    pub idle: Duration,
    pub waits: Vec<Wait>,
    pub silent: Vec<(NodeId, Duration)>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum View {
    Forming { missing: Vec<NodeId> },
    Running(Job),
    Finished,
    Failed(Failure),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Job {
    pub id: u64,
    pub rank: u32,
    pub epoch: u64,
    pub generation: u64,
    /// Incarnations, by rank.
    pub workers: Vec<u64>,
    /// Addresses, by rank.
    pub servers: Vec<String>,
    pub heartbeats: Heartbeats,
}

impl Job {
    pub fn is_for_reader(&self) -> bool {
        self.rank == NodeId::READER.rank
    }

    pub fn num_workers(&self) -> u32 {
        self.workers.len() as u32
    }

    pub fn num_servers(&self) -> u32 {
        self.servers.len() as u32
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Ask {
    Register { call: u64, specs: Vec<Arc<KeySpec>> },
    Publish(Vec<KeyId>),
    Withdraw { ids: Vec<KeyId>, reason: String },
    Barrier(u64),
    Leaving,
    Left,
    Fail(Failure),
    ListKeys { from: u64 },
}

#[derive(Debug, Clone, PartialEq)]
pub enum Answer {
    Done,
    Placed(Vec<Placement>),
    Listed(Vec<(Arc<KeySpec>, Placement)>),
    Conflict { owner: u32, expected: Arc<KeySpec>, got: Arc<KeySpec> },
    Withdrawn { spec: Arc<KeySpec>, reason: String },
    Refused(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Placement {
    pub id: KeyId,
    /// The server of each slice.
    pub servers: Vec<u32>,
    pub owned: bool,
}

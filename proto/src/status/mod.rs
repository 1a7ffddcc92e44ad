//! The state of a job, as `gradmill status` shows it.

pub(crate) mod wire;

use std::time::Duration;

use gradmill_common::error::Failure;
use gradmill_common::node::NodeId;
use serde::{Serialize, Serializer};

use super::control::Wait;
use super::figures::RowCounts;

/// What `gradmill status` shows.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct JobStatus {
    pub phase: Phase,
    /// Why the job failed, if it did.
    pub failure: Option<String>,
    pub members: Vec<MemberStatus>,
    pub waits: Vec<Wait>,
    pub keys: u64,
    pub replicas_missing: u32,
    pub expects_replacements: bool,
    pub rows: RowCounts,
    pub moves: Vec<Move>,
    #[serde(rename = "idle_seconds", serialize_with = "seconds")]
    pub idle: Duration,
}

/// A shard that is being copied or handed over from one server to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Move {
    pub shard: u32,
    pub from: u32,
    pub to: u32,
}

/// How a job has ended.
#[derive(Debug, Clone, PartialEq)]
pub struct Verdict {
    pub failure: Option<Failure>,
    pub absent: Vec<NodeId>,
}

/// How far a job has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Forming,
    Running,
    Recovering,
    Finished,
    Failed,
}

/// One node, as the scheduler sees it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct MemberStatus {
    #[serde(flatten)]
    pub node: NodeId,
    pub state: MemberState,
    pub address: String,
    pub process: String,
    #[serde(rename = "silent_seconds", serialize_with = "seconds")]
    pub silent: Duration,
    pub bytes: u64,
    pub shards: u32,
    pub parts: u64,
}

/// Whether a node is there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MemberState {
    Missing,
    Alive,
    Disconnected,
    Leaving,
    Left,
    Lost,
}

pub(super) fn seconds<S: Serializer>(
    duration: &Duration,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    duration.as_secs_f64().serialize(serializer)
}
